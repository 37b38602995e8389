"""Each public name is in the reference, with a docstring that describes its arguments, and examples that are sound."""

import ast
import contextlib
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import yaml

import tfrl
from tfrl.config.rllib import ALIASES
from tfrl.registry import ALGORITHMS, OFFLINE_ALGORITHMS

MODULES = ("tfrl", "tfrl.callbacks", "tfrl.envs", "tfrl.exploration", "tfrl.losses", "tfrl.models", "tfrl.ope")
NAMES = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
NAMES = [name for name in NAMES if name not in MODULES]
ROOT = Path(__file__).parents[1]
PAGES = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
HIDDEN = "|".join(re.findall(r'- "!(.*)"', (ROOT / "mkdocs.yml").read_text()))  # Members that the reference leaves out.
# Name -> the options of mkdocstrings that stand under it.
ENTRIES = {
    name: (yaml.safe_load(below) or {}).get("options", {})
    for name, below in re.findall(r"^::: (\S+)\n((?: .*\n)*)", PAGES, re.MULTILINE)
}
MAIN = [*ALGORITHMS, *OFFLINE_ALGORITHMS, "Algorithm", "Config", "Policy", "build_tf_policy", "SampleBatch", "RLModule"]
MAIN += ["Dataset", "Dataset.from_table", "Live", "BanditTFPolicy", "BanditTFPolicy.from_logs", "load", "load_policy"]
MAIN += ["ReplayBuffer", "callbacks.Callback", "callbacks.Evaluate", "ope.compare", "ope.estimate", "ope.fitted_q"]


def found(name):
    return functools.reduce(getattr, name.split(".")[1:], tfrl)


def is_ours(subject):
    return subject.__module__.partition(".")[0] == "tfrl"


def function_of(member):
    """The function behind a method or a property. None for any other attribute."""
    for wrapped in ("fget", "func", "__func__"):
        member = getattr(member, wrapped, member)
    return inspect.unwrap(member) if inspect.isfunction(member) else None


def undescribed(function, docstrings):
    """The parameters that are under no `Args:` or `Attributes:` of these docstrings."""
    text = "\n\n".join(inspect.cleandoc(each or "") for each in docstrings)
    sections = "".join(re.findall(r"^(?:Args|Attributes):\n((?:(?: .*)?(?:\n|\Z))*)", text, re.MULTILINE))
    described = {"self", "cls", *re.findall(r"^    \**(\w+):\s+\S", sections, re.MULTILINE)}
    return [name for name in inspect.signature(function).parameters if name not in described]


def members_of(cls, options):
    """For each member that the reference would show, its function in each class that has it, the nearest first."""
    names = [*options.get("members", vars(cls)), *options.get("inherited_members", ())]
    names = [name for name in names if not re.search(HIDDEN, name)]
    every = {name: [function_of(vars(base)[name]) for base in cls.__mro__ if name in vars(base)] for name in names}
    return {name: list(filter(None, functions)) for name, functions in every.items() if functions[0]}


def faults_of(subject, options):
    if not (inspect.isclass(subject) or inspect.isfunction(subject)):
        return
    if not (subject.__doc__ or "").partition("Settings, with their defaults:")[0].strip():
        yield "no docstring"
    if inspect.isfunction(subject):
        yield from (f"argument {name}" for name in undescribed(subject, [subject.__doc__]))
        return
    if inspect.isfunction(subject.__init__) and is_ours(subject.__init__):
        docstrings = [base.__doc__ for base in subject.__mro__ if is_ours(base)]
        yield from (f"argument {name}" for name in undescribed(subject.__init__, docstrings))
    for name, functions in members_of(subject, options).items():
        # A method that overrides another is described there, also if that one is Keras's or Gymnasium's.
        if all(map(is_ours, functions)):
            docstrings = [each.__doc__ for each in functions]
            if not any(docstrings):
                yield f"{name}: no docstring"
            yield from (f"{name}: argument {each}" for each in undescribed(functions[0], docstrings))


def examples_of(subject, options):
    members = members_of(subject, options).values() if inspect.isclass(subject) else ()
    text = "\n".join(each.__doc__ or "" for each in (subject, *(functions[0] for functions in members)))
    return [textwrap.dedent(code) for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


def slips_in(code):
    """The names of tfrl's that this code uses and that do not exist, and the calls of them that would be refused."""
    tree = ast.parse(code)
    compile(tree, "example", "exec")
    # After `ppo = tfrl.PPO(...)`, `ppo.learn` is checked as `tfrl.PPO.learn`.
    made = dict(re.findall(r"(\w+) = (tfrl\.[A-Z]\w*)\([^()]*\)$", code, re.MULTILINE))
    for node in ast.walk(tree):
        name = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        owner, _, method = name.partition(".")
        if isinstance(node, ast.Call) and owner in made and method.isidentifier():
            name = f"{made[owner]}.{method}"
        if not re.fullmatch(r"tfrl(\.\w+)+", name):
            continue
        try:
            subject = found(name)
        except AttributeError:
            yield name
            continue
        if isinstance(node, ast.Call):
            yield from (f"{name}({each.arg}=)" for each in node.keywords if each.arg and not takes(subject, each.arg))


def takes(subject, keyword):
    config = getattr(subject, "config_class", subject)
    with contextlib.suppress(ValueError):  # A class of Python's own has no signature.
        parameters = inspect.signature(subject).parameters
        if keyword in parameters:
            return True
        if inspect.isclass(config) and issubclass(config, tfrl.Config):
            return ALIASES.get(keyword, keyword) in config.options
        return any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return False


def test_every_public_name_is_in_the_reference():
    assert [name for name in NAMES if name not in ENTRIES] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_and_its_members_are_described_with_their_arguments(name):
    assert list(faults_of(found(name), ENTRIES.get(name, {}))) == []


def test_the_main_names_have_an_example():
    assert [name for name in MAIN if "```python" not in found(f"tfrl.{name}").__doc__] == []


def test_examples_compile_and_name_what_exists():
    slips = {
        (name, slip)
        for name in NAMES
        for code in examples_of(found(name), ENTRIES.get(name, {}))
        for slip in slips_in(code)
    }
    assert sorted(slips) == []


def test_the_check_of_docstrings_finds_what_is_missing():
    class Thing:
        """A thing.

        Args:
            size: Its size.
        """

        def __init__(self, size, colour): ...

        def grow(self, by):
            """Grows by: some."""

        @property
        def weight(self): ...

    for each in (Thing, Thing.__init__, Thing.grow, Thing.weight.fget):
        each.__module__ = "tfrl.things"
    assert list(faults_of(Thing, {})) == ["argument colour", "grow: argument by", "weight: no docstring"]


@pytest.mark.parametrize(
    "code", ["tfrl.PP0", "tfrl.PPO(clip_parm=1)", "tfrl.load('a').x(tfrl.ope.fit)", "a = tfrl.PPO()\na.lern(1)"]
)
def test_the_check_of_examples_finds_each_slip(code):
    assert len(set(slips_in(code))) == 1
