"""Released names, arguments and config fields are never withdrawn. `public_api.txt` lists them.

After adding to the public surface, run this file as a script, and check that it only added to the list.
"""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import tfrl
from tfrl.metrics import Metrics
from tfrl.runners.group import EnvRunnerGroup

ROOT = Path(__file__).parent.parent
PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ("tfrl", "tfrl.callbacks", "tfrl.envs", "tfrl.exploration", "tfrl.models", "tfrl.ope")
MANUAL = "".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
WORDS = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", MANUAL, re.DOTALL))))


def arguments(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return re.sub(r"<object object at \w+>", "...", str(inspect.Signature(bare)))


def members(cls, is_public):
    """The methods and properties that tfrl defines for a class, less those that a public parent lists."""
    for base in cls.__mro__:
        if base is not cls and (base in is_public or not base.__module__.startswith("tfrl")):
            continue
        for name, value in vars(base).items():
            if isinstance(value, property) and not name.startswith("_"):
                yield name, ""
            elif inspect.isroutine(value) and (name == "__init__" or not name.startswith("_")):
                yield name, arguments(getattr(cls, name))


def surface(only_documented):
    values = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module in MODULES
        for name in importlib.import_module(module).__all__
    }
    classes = [value for value in values.values() if isinstance(value, type)]
    values |= {"algorithm.metrics": Metrics, "algorithm.env_runner_group": EnvRunnerGroup}
    lines = set()
    for path, value in values.items():
        lines.add(path + arguments(value) if inspect.isfunction(value) else path)
        if isinstance(value, type) and issubclass(value, tfrl.Config):
            inherited = set().union(*(base.options for base in value.__mro__[1:] if base in classes))
            lines |= {f"{path}: {name}" for name in value.options.keys() - inherited}
            lines |= {f"{path}: no {name}" for name in value.unused}
        if isinstance(value, type):
            lines |= {
                f"{path}.{name}{signature}"
                for name, signature in members(value, classes)
                if not only_documented or (path.startswith("tfrl") if name == "__init__" else name in WORDS)
            }
    return lines


def test_nothing_released_is_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - surface(only_documented=False)) == []


def test_nothing_becomes_public_unnoticed():
    assert sorted(surface(only_documented=True) - set(PINNED.read_text().splitlines())) == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_in_the_manual(module):
    assert sorted(set(importlib.import_module(module).__all__) - WORDS) == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted(surface(only_documented=True))) + "\n")
