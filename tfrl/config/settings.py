"""The machinery that turns annotated class attributes into a validated dataclass."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import typing
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tfrl.config import listing, rllib
from tfrl.config.options import FrozenDict, Option, copy_plain, freeze, inferred, refuse_change
from tfrl.config.rllib import RLlibCalls
from tfrl.errors import ConfigError, suggest

_reads: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("reads", default=None)


@contextlib.contextmanager
def noting_reads(names: set[str]) -> Iterator[None]:
    """Adds to `names` each field that is read inside the block, from any config."""
    token = _reads.set(names)
    try:
        yield
    finally:
        _reads.reset(token)


class Settings(RLlibCalls):
    """Every subclass is a dataclass whose fields are checked whenever they are set.

    A subclass that only gives an inherited field a new default keeps its type, range and help. A class's defaults
    count as its author's choices unless it is declared with `soft_defaults=True`: see `hard_defaults`.
    """

    options: dict[str, Option] = {}  # Those of the class, and on an object also its `added_options`.
    added_options: dict[str, Option]
    # Inherited fields that this class has no use for, each with what to do instead. Setting one is an error.
    unused: ClassVar[dict[str, str]] = {}
    _all: ClassVar[dict[str, Option]] = {}  # With the unused ones, which keep their defaults.
    _declared: ClassVar[dict[str, Option]] = {}
    _is_soft: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]
    given_fields: set[str]  # Those that were set, rather than left at their defaults.
    _named: set[str]  # Those of them, and of the keys of `model`, that a caller spelt out and did not just copy.
    is_frozen = False

    def __init_subclass__(cls, soft_defaults: bool = False) -> None:
        inherited: dict[str, Option] = {}
        for base in reversed(cls.__mro__[1:]):
            inherited |= vars(base).get("_declared", {})
            cls.unused = vars(base).get("unused", {}) | cls.unused
        declared = _declared_options(cls, inherited)
        cls._declared, cls._is_soft = declared, soft_defaults
        cls._all = inherited | declared
        cls.options = {name: each for name, each in cls._all.items() if name not in cls.unused}
        cls.__annotations__ = {name: each.kind for name, each in declared.items()}

        def as_fields() -> None:
            for name, each in declared.items():
                factory = functools.partial(copy_plain, each.default)
                setattr(cls, name, dataclasses.field(default_factory=factory, metadata={"help": each.help}))

        as_fields()
        docstring = cls.__doc__  # Where there is none, `dataclass` makes one up.
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=True)
        listing.list_settings_in_doc(cls, docstring, _listed)
        # A `@dataclass` on the subclass then finds the same fields, and leaves these methods alone.
        as_fields()
        for method in ("__init__", "__repr__", "__eq__"):
            setattr(cls, method, getattr(cls, method))

    def __init__(self, **fields: Any) -> None:
        defaults = {name: copy_plain(each.default) for name, each in self._all.items()}
        vars(self).update(defaults, given_fields=set(), _named=set(), added_options={}, attached_callbacks={})
        # `dataclasses.replace` passes every field, the added and the unused ones too.
        self.add_fields(fields.pop("added_options", {}))
        self.set_fields({name: value for name, value in fields.items() if not self._is_idle(name, value)})
        self.__post_init__()

    def __post_init__(self) -> None:
        """As in any dataclass. Checks that must also hold after later changes belong in `validate`."""

    def validate(self) -> None:
        """Checks the fields against each other, once they all have their last values."""

    def conditional_defaults(self) -> dict[str, object]:
        """Other defaults that suit the present values of the fields. They apply where a field is not set."""
        return {}

    def _is_idle(self, name: str, value: Any) -> bool:
        return name in self.unused and name in self._all and value == self._all[name].default

    def set_fields(self, given: Mapping[str, object]) -> Self:
        """Sets all of `given`, or none of it."""
        if self.is_frozen:
            refuse_change()
        owner, checked, named = type(self).__name__, {}, set()
        for name, value in rllib.translate(given, self.options).items():
            if name in self.unused:
                raise ConfigError(f"{owner} has no use for {name}. {self.unused[name]}")
            if name not in self.options:
                advice = rllib.advice(name, self.options, self.get("model") or ())
                raise ConfigError(f"{owner} has no field {name!r}. {advice}")
            checked[name] = self.options[name].check(value, name, getattr(self, name))
            if isinstance(value, Mapping) and len(value) < len(self.options[name].keys or ()):  # All of them: a copy.
                named |= {f"{name}.{key}" for key in value if value[key] is not None}
        vars(self).update(checked)
        self.given_fields.update(checked)
        self._named.update(checked, named)
        return self

    def add_fields(self, fields: Mapping[str, object]) -> None:
        """Gives this object further fields, each from an `Option` or a default."""
        new = {name: inferred(each) for name, each in fields.items()}
        new = {name: _with_default(each, each.default, name, None) for name, each in new.items()}
        vars(self).update({name: copy_plain(each.default) for name, each in new.items()})
        self._show_options(self.added_options | new)

    def _show_options(self, added: dict[str, Option]) -> None:
        """Makes `options` and the functions of `dataclasses` see these beside those of the class."""
        options = type(self).options | {name: each for name, each in added.items() if name not in self.unused}
        vars(self).update(added_options=added, options=options)
        if added:
            kinds = {"added_options": dataclasses.InitVar} | {name: each.kind for name, each in added.items()}
            holder = type("Added", (), {"__annotations__": kinds, "added_options": None})
            more = vars(dataclasses.dataclass(holder, init=False, repr=False, eq=False))["__dataclass_fields__"]
            vars(self)["__dataclass_fields__"] = type(self).__dataclass_fields__ | more

    def with_defaults_from(self, defaults: Mapping[str, object]) -> Self:
        """Sets the fields that exist and adds the rest. All then count as given."""
        known = {name: value for name, value in defaults.items() if name in self}
        self.add_fields({name: value for name, value in defaults.items() if name not in known})
        self.given_fields.update(defaults)
        return self.set_fields(known)

    def with_saved_fields(self, saved: Mapping[str, object]) -> Self:
        """Takes a checkpoint's fields, including those of an algorithm whose class is not at hand."""
        self.add_fields({name: Option(None) for name in saved if name not in (*self.options, *self.unused)})
        named = set(self._named)
        self.set_fields({name: value for name, value in saved.items() if name in self.options})
        self._named.intersection_update(named)
        return self

    @classmethod
    def hard_defaults(cls) -> set[str]:
        """The fields whose defaults overrule another algorithm's, when a policy with this config runs in it."""
        classes = [vars(base) for base in cls.__mro__]
        return {
            name for own in classes if not own.get("_is_soft") for name in own.get("_declared", ())
        } & cls.options.keys()

    def is_set(self, name: str) -> bool:
        """Whether a field has a value from a caller, a preset, a checkpoint or a hard default."""
        return name in self.given_fields or name in self.hard_defaults() or self.was_chosen(name)

    def was_chosen(self, name: str, key: str | None = None) -> bool:
        """Whether somebody chose a field, or a key of one, so that it must not go unused in silence."""
        soft = next(base for base in type(self).__mro__ if vars(base).get("_is_soft") or base is Settings)
        usual = (vars(soft)["options"].get(name) or self.options[name]).default
        if key is None:
            return name in self._named or self[name] != usual
        return f"{name}.{key}" in self._named or self[name][key] != usual.get(key)

    if not TYPE_CHECKING:  # A type checker would take these to mean that any name is a field.

        def __setattr__(self, name, value):
            self.set_fields({name: value})

        def __getattribute__(self, name):
            if (reads := _reads.get()) is not None:
                reads.add(name)
            return object.__getattribute__(self, name)

    def __setitem__(self, name: str, value: object) -> None:
        self.set_fields({name: value})

    def __getitem__(self, name: str) -> Any:
        if name not in self.options and name not in self.unused:
            raise KeyError(f"{type(self).__name__} has no field {name!r}. {suggest(name, self.options)}")
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return name in self.options

    def get(self, name: str, default: Any = None) -> Any:
        """Gives a setting's value.

        Args:
            name: The setting.
            default: What to give if this config has no such setting.
        """
        return getattr(self, name) if name in self else default

    def to_dict(self) -> dict[str, Any]:
        """A copy of every field."""
        return {name: copy_plain(getattr(self, name)) for name in self.options}

    def copy(self) -> Self:
        """A copy that can be changed."""
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__() | {"is_frozen": False})
        return twin

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("options", "__dataclass_fields__")}
        return copy_plain(state) | {"given_fields": set(self.given_fields), "_named": set(self._named)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._show_options(self.added_options)
        for name, option in self.options.items() if self.is_frozen else ():
            value = vars(self)[name] = freeze(vars(self)[name])
            if option.keys is not None and isinstance(value, FrozenDict):
                value.chosen = frozenset(key for key in value if self.was_chosen(name, key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"


def _listed(cls: type[Settings]) -> Iterator[listing.Setting]:
    return listing.settings_of(listing.own_first(cls.options, cls))


def _declared_options(cls: type, inherited: Mapping[str, Option]) -> dict[str, Option]:
    """The options that the body of `cls` adds or gives new defaults."""
    try:
        kinds = inspect.get_annotations(cls, eval_str=True)
    except NameError:  # A postponed annotation names something local.
        kinds = dict.fromkeys(inspect.get_annotations(cls), Any)
    kinds = {name: kind for name, kind in kinds.items() if typing.get_origin(kind) is not ClassVar}
    declared = {}
    for name in [*kinds, *(name for name in vars(cls) if name in inherited and name not in kinds)]:
        if name not in vars(cls):
            raise ConfigError(f"The field {cls.__name__}.{name} needs a default.")
        value = vars(cls)[name]
        if isinstance(value, dataclasses.Field):
            value = value.default_factory() if callable(value.default_factory) else value.default
        if isinstance(value, Option):
            each = dataclasses.replace(value, kind=kinds.get(name, value.kind))
            default, current = each.default, None
        elif name in inherited:
            each, default = inherited[name], value
            current = each.default if each.keys is not None else None
        elif _is_method(cls.__mro__[1], name) and (name in ("build", "set_fields") or not hasattr(RLlibCalls, name)):
            raise ConfigError(f"{name!r} cannot name a field of {cls.__name__}: it names a method.")
        else:
            each, default, current = Option(value, kind=kinds[name]), value, None
        declared[name] = _with_default(each, default, name, current)
    return declared


def _is_method(cls: type, name: str) -> bool:
    return hasattr(cls, name) and not isinstance(getattr(cls, name), dataclasses.Field)


def _with_default(option: Option, default: object, name: str, current: object) -> Option:
    return dataclasses.replace(option, default=None if default is None else option.check(default, name, current))
