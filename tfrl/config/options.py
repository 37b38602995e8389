"""One setting: its type, default, range and help, how a value is checked against them, and how it is frozen."""

import dataclasses
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, TypeVar, cast

import numpy as np
import yaml

from tfrl import schedules
from tfrl.errors import ConfigError, suggest

T = TypeVar("T")

_LIST_CHANGES = "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort"


class FrozenError(ConfigError, TypeError):
    """A change that would have had no effect on the policy or algorithm that was built from the config."""


def refuse_change(*_: object, **__: object) -> NoReturn:
    raise FrozenError("An algorithm's config is frozen. Change a copy(), or pass overrides to tfrl.load().")


def copy_plain(value: T) -> T:
    """Copies containers, and shares whatever else they hold, such as an environment or a class."""
    if isinstance(value, Mapping):
        return cast(T, {key: copy_plain(each) for key, each in value.items()})
    if isinstance(value, list | tuple) and type(value) in (list, FrozenList, tuple):
        return cast(T, (tuple if type(value) is tuple else list)(map(copy_plain, value)))
    return cast(T, value.copy()) if isinstance(value, np.ndarray) else value


def _guarded(base: type, names: str) -> type:
    """A subclass whose methods of these names refuse. Calling it, as libraries do to rebuild one, gives a `base`."""
    namespace: dict[str, object] = dict.fromkeys(names.split(), refuse_change)
    namespace["__new__"] = lambda _, *args, **kwargs: base(*args, **kwargs)
    namespace["__reduce__"] = lambda self: (base, (copy_plain(self),))
    return type(f"Guarded{base.__name__.title()}", (base,), namespace | {"copy": copy_plain})


class FrozenDict(_guarded(dict, "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update")):  # type: ignore[misc]
    chosen: frozenset[str] | None = None  # In a dict of settings, those that are someone's choice and no default.


class FrozenList(_guarded(list, _LIST_CHANGES)):  # type: ignore[misc]
    pass


def freeze(value: object) -> object:
    if type(value) is dict:
        dict.update(mapping := dict.__new__(FrozenDict), {key: freeze(each) for key, each in value.items()})
        return mapping
    if type(value) is list:
        list.extend(sequence := list.__new__(FrozenList), map(freeze, value))
        return sequence
    return value


for _dumper in (yaml.Dumper, yaml.SafeDumper):
    yaml.add_representer(FrozenDict, _dumper.represent_dict, _dumper)
    yaml.add_representer(FrozenList, _dumper.represent_list, _dumper)


@dataclasses.dataclass(frozen=True)
class Option:
    """A setting. `low` and `high` are inclusive bounds, `above` an exclusive one."""

    default: Any
    help: str = ""
    kind: Any = Any
    low: float | None = None
    high: float | None = None
    above: float | None = None
    keys: Mapping[str, "Option"] | None = None  # For a dict of settings, which merges with its defaults.
    parse: Callable[[Any, Any, str], Any] | None = None  # (given, current, name), in place of `kind`.

    @property
    def is_schedule(self) -> bool:
        return list[list[float]] in typing.get_args(self.kind)

    def check(self, value: Any, name: str, current: Any = None) -> Any:
        """`value` in plain form. `current` is what a partial dict merges with."""
        if self.parse is not None:
            return self.parse(value, current, name)
        if self.keys is not None:
            return check_keys(self.keys, value, name, current)
        return self._check_kind(self.kind, value, name)

    def _check_kind(self, kind: Any, value: Any, name: str) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if isinstance(value, np.generic | np.ndarray) and kind is not Any:
            value = value.tolist()
        if origin in (types.UnionType, typing.Union):
            return self._check_union(arguments, value, name)
        if origin is Literal:
            if value not in arguments:
                raise ConfigError(f"{name} cannot be {value!r}. {suggest(value, map(str, arguments))}")
            return value
        if (origin or kind) in (list, tuple):
            if not isinstance(value, list | tuple):
                raise ConfigError(f"{name} must be a list, not {value!r}.")
            item = arguments[0] if origin is list else Any
            return (origin or kind)(self._check_kind(item, each, f"Each entry of {name}") for each in value)
        if kind in (int, float):
            return self._check_number(kind, value, name)
        if kind is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        for plain, words in ((bool, "true or false"), (str, "text"), (dict, "a dict")):
            if (origin or kind) is plain and not isinstance(value, plain):
                raise ConfigError(f"{name} must be {words}, not {value!r}.")
        return copy_plain(value)

    def _check_union(self, kinds: tuple[Any, ...], value: Any, name: str) -> Any:
        if value is None and type(None) in kinds:
            return None
        if list[list[float]] in kinds:
            schedule = schedules.parse(value, name)
            for level in schedules.levels(schedule):
                self._check_number(float, level, name)
            return schedule
        failures = []
        for kind in kinds:
            if kind is not type(None):
                try:
                    return self._check_kind(kind, value, name)
                except ConfigError as error:
                    failures.append(error)
        raise failures[-1]

    def _check_number(self, kind: type, value: Any, name: str) -> float:
        number = schedules.as_number(value, name)
        if kind is int and not number.is_integer():
            raise ConfigError(f"{name} must be a whole number, not {value!r}.")
        if self.low is not None and number < self.low:
            raise ConfigError(f"{name} must be at least {self.low:g}, not {value!r}.")
        if self.high is not None and number > self.high:
            raise ConfigError(f"{name} must be at most {self.high:g}, not {value!r}.")
        if self.above is not None and number <= self.above:
            raise ConfigError(f"{name} must be above {self.above:g}, not {value!r}.")
        return kind(value)


def option(default: Any, help: str, **rules: Any) -> Any:
    """Declares a setting of a `Config` subclass, with a description and a range. Its annotation gives its type.

    Args:
        default: The value that it has unless it is set.
        help: One or two sentences, which `help()` and the command line show.
        **rules: For a number or a schedule, `low` and `high` are inclusive bounds, and `above` is an exclusive one.

    Example:
        ```python
        class MyConfig(tfrl.PPOConfig):
            bonus: tfrl.Schedule = tfrl.option(0.1, "Weight of my bonus.", low=0)
        ```
    """
    return Option(default, help, **rules)


def inferred(default: Any) -> Option:
    """The option for a field that is declared by its default alone."""
    if isinstance(default, Option):
        return default
    if isinstance(default, bool | str):
        return Option(default, kind=type(default))
    if isinstance(default, numbers.Real):
        return Option(default, kind=float if isinstance(default, float) else int | float)
    return Option(default)


def check_keys(options: Mapping[str, Option], given: Any, name: str, current: Any = None) -> dict[str, Any]:
    """A partial dict of settings, checked, over `current` or the defaults."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name} must be a dict, not {given!r}.")
    merged = copy_plain({key: each.default for key, each in options.items()} | (current or {}))
    for key, value in given.items():
        if key not in options:
            raise ConfigError(f"{name} has no setting {key!r}. {suggest(key, options)}")
        merged[key] = options[key].check(value, f"{name}.{key}", merged[key])
    return merged


def chosen_keys(settings: Mapping[str, object], options: Mapping[str, Option]) -> frozenset[str]:
    """Which of a dict of settings somebody chose. A config knows; elsewhere, those that are not at their defaults."""
    if isinstance(settings, FrozenDict) and settings.chosen is not None:
        return settings.chosen
    return frozenset(key for key in settings if settings[key] != options[key].default)


def same_setting(first: object, second: object) -> bool:
    """As JSON would hold them. `True` is not 1: `clip_rewards` takes both."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same_setting(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple | np.ndarray) and isinstance(second, list | tuple | np.ndarray):
        return first is second or (len(first) == len(second) and all(map(same_setting, first, second)))
    return isinstance(first, bool) == isinstance(second, bool) and bool(np.all(first == second))
