"""Dicts and lists that cannot change, so that a frozen config is frozen all the way down. Copies of them can."""

from collections.abc import Mapping
from typing import NoReturn, TypeVar, cast

import numpy as np
import yaml

from tfrl.errors import ConfigError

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
