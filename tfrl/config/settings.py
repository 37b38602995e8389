"""The machinery that turns annotated class attributes into a validated dataclass."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from tfrl.config import aliases
from tfrl.config.options import Option, copy_plain, inferred
from tfrl.errors import ConfigError, suggest


class Settings:
    """Every subclass is a dataclass whose fields are checked whenever they are set.

    A subclass that only gives an inherited field a new default keeps its type, range and help.
    """

    options: ClassVar[dict[str, Option]] = {}
    # Inherited fields that this class has no use for, each with what to do instead. Setting one is an error.
    unused: ClassVar[dict[str, str]] = {}
    _all: ClassVar[dict[str, Option]] = {}  # With the unused ones, which keep their defaults.
    _given: set[str]  # The fields that were set, rather than left at their defaults.
    _frozen = False

    def __init_subclass__(cls) -> None:
        inherited: dict[str, Option] = {}
        for base in reversed(cls.__mro__[1:]):
            inherited |= vars(base).get("_declared", {})
            cls.unused = vars(base).get("unused", {}) | cls.unused
        declared = _declared_options(cls, inherited)
        cls._declared = declared  # type: ignore[attr-defined]
        cls._all = inherited | declared
        cls.options = {name: each for name, each in cls._all.items() if name not in cls.unused}
        cls.__annotations__ = {name: each.kind for name, each in declared.items()}

        def as_fields() -> None:
            for name, each in declared.items():
                factory = functools.partial(copy_plain, each.default)
                setattr(cls, name, dataclasses.field(default_factory=factory, metadata={"help": each.help}))

        as_fields()
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=True)
        # A `@dataclass` on the subclass then finds the same fields, and leaves these methods alone.
        as_fields()
        for method in ("__init__", "__repr__", "__eq__"):
            setattr(cls, method, getattr(cls, method))

    def __init__(self, **fields: Any) -> None:
        vars(self).update({name: copy_plain(each.default) for name, each in self._all.items()}, _given=set())
        # `dataclasses.replace` passes every field, the unused ones too.
        self._set({name: value for name, value in fields.items() if not self._is_idle(name, value)})
        self.__post_init__()

    def __post_init__(self) -> None:
        """As in any dataclass. Checks that must also hold after later changes belong in `validate`."""

    def _is_idle(self, name: str, value: Any) -> bool:
        return name in self.unused and name in self._all and value == self._all[name].default

    def _set(self, given: Mapping[str, Any]) -> Self:
        """Sets all of `given`, or none of it."""
        if self._frozen:
            raise ConfigError("An algorithm's config is frozen. Change a copy(), or pass overrides to tfrl.load().")
        owner, checked = type(self).__name__, {}
        for name, value in aliases.translate(given, self.options).items():
            if name in self.unused:
                raise ConfigError(f"{owner} has no use for {name}. {self.unused[name]}")
            if name not in self.options:
                advice = aliases.advice(name, self.options, self.get("model") or ())
                raise ConfigError(f"{owner} has no field {name!r}. {advice}")
            checked[name] = self.options[name].check(value, name, getattr(self, name))
        vars(self).update(checked)
        self._given.update(checked)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        self._set({name: value})

    __setitem__ = __setattr__

    def __getitem__(self, name: str) -> Any:
        if name not in self.options and name not in self.unused:
            raise KeyError(f"{type(self).__name__} has no field {name!r}. {suggest(name, self.options)}")
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return name in self.options

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name) if name in self.options else default

    def to_dict(self) -> dict[str, Any]:
        """A copy of every field."""
        return {name: copy_plain(getattr(self, name)) for name in self.options}

    def copy(self) -> Self:
        """A copy that can be changed."""
        twin = object.__new__(type(self))
        vars(twin).update(copy_plain(vars(self)), _given=set(self._given), _frozen=False)
        return twin

    __copy__ = copy

    def _declare(self, fields: Mapping[str, Any]) -> None:
        """Gives this object further fields, each from an `Option` or a default."""
        new = {name: inferred(each) for name, each in fields.items()}
        if new:
            base = type(self)
            annotations = {name: each.kind for name, each in new.items()}
            namespace = {**new, "__annotations__": annotations, "__module__": base.__module__}
            object.__setattr__(self, "__class__", type(base.__name__, (base,), namespace))
            vars(self).update({name: copy_plain(each.default) for name, each in new.items()})

    def _extend(self, defaults: Mapping[str, Any]) -> Self:
        """Sets the fields that exist and declares the rest. All then count as given."""
        known = {name: value for name, value in defaults.items() if name in self}
        self._declare({name: value for name, value in defaults.items() if name not in known})
        self._given.update(defaults)
        return self._set(known)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"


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
        elif hasattr(cls.__mro__[1], name):
            raise ConfigError(f"{name!r} cannot name a field of {cls.__name__}: it names a method.")
        else:
            each, default, current = Option(value, kind=kinds[name]), value, None
        checked = None if default is None else each.check(default, name, current)
        declared[name] = dataclasses.replace(each, default=checked)
    return declared
