"""Finding things by name: names that load on first use, so that importing tfrl does not load TensorFlow."""

import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


def lazy_names(
    package: str, by_module: dict[str, tuple[str, ...]]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__all__`, `__getattr__` and `__dir__`, from the public names of each of its modules.

    A name that is its module's own, and which that module does not define, stands for the module itself.
    """
    homes = {name: module for module, names in by_module.items() for name in names}

    def __getattr__(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(homes[name], package)
        value = getattr(module, name, module) if homes[name] == f".{name}" else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    return sorted(homes), __getattr__, lambda: sorted(homes)


def subclasses(cls: Any) -> Iterator[Any]:
    """The subclasses that this program has defined so far, parents first."""
    for child in cls.__subclasses__():
        yield child
        yield from subclasses(child)
