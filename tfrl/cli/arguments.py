"""The parser and the kinds of argument that the commands share."""

import argparse
import math
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tfrl
from tfrl.config import Option, files
from tfrl.errors import ConfigError, suggest
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath, SchemeError, locate
from tfrl.storage.state import Json

T = TypeVar("T", str, str | None)


class Parser(argparse.ArgumentParser):
    """Says what is wrong in one line. It takes no abbreviations, which a later flag could make ambiguous."""

    def __init__(self, prog: str, description: str = "", examples: Sequence[str] = (), **settings: Any) -> None:
        super().__init__(
            prog,
            description=description,
            epilog="examples:\n" + "".join(f"  {line}\n" for line in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **settings,
        )
        self.flags = ["--help"]

    def flag(self, *names: str, **settings: Any) -> None:
        self.flags += [name for name in names if name.startswith("--")]
        self.add_argument(*names, **settings)

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        given, unknown = self.parse_known_intermixed_args(words)
        for word in unknown:
            name = word.partition("=")[0]
            if name.startswith("-"):
                self.error(f"there is no flag {name}. {suggest(name, self.flags)}")
        if unknown:
            self.error(f"did not expect {' '.join(unknown)!r}.")
        return given

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def dashed(word: str) -> str:
    """A flag's name may have underscores for dashes. The keys after a dot are not ours to change."""
    if not word.startswith("--"):
        return word
    name, equals, value = word.partition("=")
    head, dot, keys = name.partition(".")
    return head.replace("_", "-") + dot + keys + equals + value


def number(kind: type, low: float = -math.inf) -> Callable[[str], Any]:
    """An argument type that reads numbers as config fields do, so `1e5` and `100_000` are whole numbers."""

    def convert(text: str) -> Any:
        try:
            return Option(None, kind=kind, low=low).check(files.parse(text, "it"), "it")
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def path(text: str) -> AnyPath:
    if not text:  # Usually a shell variable that is not set. `Path` would take it for the current folder.
        raise argparse.ArgumentTypeError("the path is empty.")
    try:
        return locate(text)
    except SchemeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def checkpoint_in(folder: AnyPath) -> AnyPath:
    """A run's checkpoint, or `folder` if that is not a run."""
    is_run = not (folder / checkpoint.MANIFEST).exists() and (folder / "checkpoint").is_dir()
    return folder / "checkpoint" if is_run else folder


def allow_local_module(name: Any) -> None:
    """Lets a name "module:Thing" refer to a file in the current folder, as it would under `python -m`."""
    if isinstance(name, str) and ":" in name and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def policy_class(name: str | None) -> Any:
    """The class that `--policy-class MODULE:NAME` names."""
    if name is None:
        return None
    allow_local_module(f"{name}:")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Could not find the policy class {name!r}: {error}. Write it as MODULE:NAME.") from None
    if not (isinstance(found, type) and hasattr(found, "get_default_config")):
        raise ConfigError(f"{name} is not a class from build_tf_policy. Write it as MODULE:NAME.")
    return found


def policy_ids(manifest: Json) -> list[str]:
    """Those of a checkpoint of several agents; for any other, one that stands for its only policy."""
    return [str(own.get("id")) for own in manifest.get("policies", [{}])]


def load_policies(path: AnyPath, ids: Sequence[T], class_name: str | None) -> "dict[T, tfrl.Policy]":
    """`class_name` is that of `--policy-class`. Among several policies, it is for those that are not built in."""
    members, given = checkpoint.read_manifest(path).get("policies", ()), policy_class(class_name)
    built_in = [own["id"] for own in members if own["policy"]["built_in"]] if len(members) > 1 else []
    return {
        each: tfrl.load_policy(path, policy_class=None if each in built_in else given, policy_id=each) for each in ids
    }


LIMIT_HELP = "Cut evaluation episodes here. (default: 10,000 steps, if the environment has no time limit)"
POLICY_CLASS_HELP = "A policy class of your own, from build_tf_policy. Its module is imported."
