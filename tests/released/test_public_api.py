"""Released names, arguments and config fields are never withdrawn.

`public_api.txt` lists those of release 0.1.0, and never changes. `added_api.txt` lists what has become public since:
after adding to the public surface, run this file as a script, and read what it added.
"""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import tfrl
from tfrl.metrics import Metrics
from tfrl.runners.group import EnvRunnerGroup

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("public_api.txt").read_text().splitlines()
ADDED = Path(__file__).with_name("added_api.txt")
OF_AN_ALGORITHM = {"algorithm.metrics": Metrics, "algorithm.env_runner_group": EnvRunnerGroup}
MODULES = ("tfrl", "tfrl.callbacks", "tfrl.envs", "tfrl.exploration", "tfrl.losses", "tfrl.models", "tfrl.ope")
PAGES = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.stem != "architecture")]
MANUAL = "".join(page.read_text() for page in PAGES)
# The manual uses these words for members of other classes.
NAMESAKES = re.compile(r"algorithm\.\w+\.[gs]et_state\(|.*Wrapper\.action\(")
WORDS = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", MANUAL, re.DOTALL))))


def arguments(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return re.sub(r"<object object at \w+>", "...", str(inspect.Signature(bare)))


def members(cls, is_public):
    """The methods and properties that tfrl defines for a class, less those that a public parent lists."""
    for base in cls.__mro__:
        is_listed = any(issubclass(parent, base) for parent in cls.__mro__[1:] if parent in is_public)
        if is_listed or not base.__module__.startswith("tfrl"):
            continue
        for name, value in vars(base).items():
            if isinstance(value, property) and not name.startswith("_"):
                yield name, ""
            elif inspect.isroutine(value) and (name == "__init__" or not name.startswith("_")):
                yield name, arguments(getattr(cls, name))


def documented_surface():
    values = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module in MODULES
        for name in importlib.import_module(module).__all__
    }
    classes = [value for value in values.values() if isinstance(value, type)]
    values |= OF_AN_ALGORITHM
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
                if (path.startswith("tfrl") if name == "__init__" else name in WORDS)
            }
    return lines


def additions():
    return sorted(line for line in documented_surface() - set(RELEASED) if not NAMESAKES.match(line))


def resolve(path):
    first, second, *rest = path.split(".")
    return functools.reduce(getattr, rest, OF_AN_ALGORITHM.get(f"{first}.{second}") or getattr(tfrl, second))


def signature_of(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


def faults(old, new):
    """How calls that bound to the signature `old` would fail, or mean something else, under `new`."""
    named = [each for each in old.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    kinds = {each.kind.name for each in old.parameters.values()}
    in_order = [each.name for each in named if each.kind is not each.KEYWORD_ONLY]
    by_name = {each.name: each.name for each in named}
    calls = [
        ([], {each.name: each.name for each in named if each.default is each.empty}),
        ([], by_name | ({"any_name": 0} if "VAR_KEYWORD" in kinds else {})),
        (in_order + [0] * ("VAR_POSITIONAL" in kinds), {name: name for name in by_name if name not in in_order}),
    ]
    for args, keywords in calls:
        try:
            before, after = (each.bind(*args, **keywords) for each in (old, new))
        except TypeError as error:
            yield str(error)
            continue
        before.apply_defaults(), after.apply_defaults()
        yield from (name for name in by_name if after.arguments.get(name, name) != before.arguments[name])


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, b=1, more=2, *, c=None, other=3)", True),
        ("(b, a=1, *, c=None)", False),
        ("(a, b=2, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=None, needed)", False),
    ],
)
def test_the_check_tells_a_break_from_an_addition(new, is_compatible):
    assert (not list(faults(signature_of("(a, b=1, *, c=None)"), signature_of(new)))) == is_compatible


def test_every_released_name_resolves_and_every_released_call_binds():
    for line in RELEASED:
        path, signature, field = re.fullmatch(r"([\w.]+)(\(.*\))?(?:: (.*))?", line).groups()
        value = resolve(path)
        if signature is not None:
            assert list(faults(signature_of(signature), signature_of(arguments(value)))) == [], line
        elif field is not None and not field.startswith("no "):
            assert field in value.options, line


def test_nothing_becomes_public_unnoticed():
    assert additions() == ADDED.read_text().splitlines()


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_in_the_manual(module):
    assert sorted(set(importlib.import_module(module).__all__) - WORDS) == []


if __name__ == "__main__":
    ADDED.write_text("".join(f"{line}\n" for line in additions()))
