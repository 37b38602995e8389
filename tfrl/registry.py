"""From the name in a checkpoint to a class, without importing anything that the checkpoint names.

This is the one place that tells tfrl's classes from a user's: a built-in class is one that a public name leads to.
"""

import importlib
import types
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

ALGORITHMS = ("VPG", "PPO", "APPO", "DQN", "DDPG", "TD3", "SAC", "FlashSAC", "ApexDQN", "ApexDDPG", "LinUCB", "LinTS")
OFFLINE_ALGORITHMS = ("BC", "IQL", "TD3BC", "CQL")


def built_in(name: str, base: type[T], package: str = "tfrl") -> type[T] | None:
    """The subclass of `base` that is public under this name, if there is one."""
    module = importlib.import_module(package)
    found = getattr(module, name) if name in module.__all__ else None
    return found if isinstance(found, type) and issubclass(found, base) else None


def is_built_in(cls: type, package: str = "tfrl") -> bool:
    return built_in(cls.__name__, object, package) is cls


def users_own(name: str, base: type[T], module: str | None = None, package: str = "tfrl") -> type[T] | None:
    """The latest subclass of `base` that this program has defined under this name: in `module`, if that has one."""
    found = [cls for cls in subclasses(base) if cls.__name__ == name and not is_built_in(cls, package)]
    return next(reversed([cls for cls in found if cls.__module__ == module] or found), None)


def names_used(cls: type, method: str | None = None) -> set[str]:
    """The attributes and globals that the methods of a user's class name, or one of them does, but for its own name."""

    def names(code: types.CodeType) -> set[str]:
        return set(code.co_names).union(*(names(each) for each in code.co_consts if isinstance(each, types.CodeType)))

    members = [
        each
        for base in cls.__mro__
        if not is_built_in(base)
        for each in vars(base).items()
        if method in (None, each[0])
    ]
    return {
        name for key, each in members if isinstance(each, types.FunctionType) for name in names(each.__code__) - {key}
    }


def subclasses(cls: type[T]) -> Iterator[type[T]]:
    """The subclasses that this program has defined so far, parents first."""
    for child in cls.__subclasses__():
        yield child
        yield from subclasses(child)
