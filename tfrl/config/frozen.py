"""Dicts and lists that cannot change, so that a frozen config is frozen all the way down. Copies of them can."""

from collections.abc import Mapping
from typing import NoReturn, TypeVar, cast

import numpy as np

from tfrl.errors import ConfigError

T = TypeVar("T")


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


class FrozenDict(dict):
    chosen: frozenset[str] | None = None  # In a dict of settings, those that are someone's choice and no default.

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = refuse_change
    copy = copy_plain

    def __reduce__(self) -> tuple[type, tuple[dict]]:
        return dict, (copy_plain(self),)


class FrozenList(list):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = refuse_change

    def __reduce__(self) -> tuple[type, tuple[list]]:
        return list, (list(self),)


def freeze(value: object) -> object:
    if type(value) is dict:
        return FrozenDict({key: freeze(each) for key, each in value.items()})
    return FrozenList(map(freeze, value)) if type(value) is list else value
