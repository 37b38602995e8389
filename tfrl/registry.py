"""Finding a user's class without importing anything, as loading a checkpoint must."""

from collections.abc import Iterator
from typing import Any


def subclasses(cls: Any) -> Iterator[Any]:
    """The subclasses that this program has defined so far, parents first."""
    for child in cls.__subclasses__():
        yield child
        yield from subclasses(child)
