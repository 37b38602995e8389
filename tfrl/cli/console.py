"""What the commands share: the argument parser, the types of arguments, and printing."""

import argparse
import contextlib
import math
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tfrl
from tfrl.config import Option, files
from tfrl.errors import ConfigError, printable, suggest
from tfrl.storage.paths import AnyPath, SchemeError, locate

EPISODE_LIMIT_HELP = "Cut evaluation episodes here. (default: 10,000 steps or more, if there is no time limit)"
DEVICE_HELP = (
    "cpu, gpu, or one of several, as in gpu:1. One that TensorFlow does not see is an error, and no checkpoint "
    "remembers it. (default: a GPU if there is one, unless the model is small)"
)
NO_VERIFY_HELP = "Load the policy even if its code now gives other outputs than were saved."
POLICY_CLASS_HELP = (
    "A policy class of your own, from build_tf_policy. Its module is imported. A checkpoint holds no code, so every "
    "command that loads the policy needs this again."
)
OTHER_ENV_HELP = (
    "An id or a MODULE:CALLABLE with the same spaces. The run's env_config applies to its own environment, and to a "
    "MODULE:CALLABLE if it was given a class or a function. If the run's is in a module of yours, name it here "
    "again, since a checkpoint cannot cause an import."
)


def say(message: str) -> None:
    """Prints a result. A closed pipe or a lost terminal is ignored, since the run must still be saved."""
    with contextlib.suppress(OSError):
        print(printable(message), flush=True)


def note(message: str) -> None:
    """Prints progress, a warning or an error to standard error, as `say` does."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


class Parser(argparse.ArgumentParser):
    """A parser whose errors take one line. It accepts no abbreviations, which a new flag could make ambiguous.

    Args:
        prog: The command, such as "tfrl train".
        description: The top of its help.
        examples: Command lines for the end of its help.
        **settings: Other arguments of `ArgumentParser`.
    """

    def __init__(
        self, prog: str, description: str | None = None, examples: Sequence[str] = (), **settings: Any
    ) -> None:
        self.examples, self.arguments = list(examples), list[argparse.Action]()  # The manual lists these.
        super().__init__(
            prog,
            description=description,
            epilog="examples:\n" + "".join(f"  {line}\n" for line in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **settings,
        )
        self.flags = ["--help"]

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        self.arguments.append(action := super().add_argument(*names, **settings))
        return action

    def flag(self, *names: str, **settings: Any) -> None:
        """`add_argument` for a flag, which is then suggested in place of a misspelt one."""
        self.flags += [name for name in self.add_argument(*names, **settings).option_strings if name.startswith("--")]

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parses `words`, in which flags and positional arguments may be mixed."""
        args, unknown = self.parse_known_intermixed_args(words)
        for word in unknown:
            name = word.partition("=")[0]
            if name.startswith("-"):
                self.error(f"there is no flag {name}. {suggest(name, self.flags)}")
        if unknown:
            self.error(f"did not expect {' '.join(unknown)!r}.")
        return args

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def dashed(word: str) -> str:
    """`word` with dashes for the underscores in a flag's name. A dict's key, after a dot, stays as it is."""
    if not word.startswith("--"):
        return word
    name, equals, value = word.partition("=")
    head, dot, keys = name.partition(".")
    return head.replace("_", "-") + dot + keys + equals + value


def number(kind: type | types.UnionType, low: float = -math.inf) -> Callable[[str], float]:
    """An argument type that reads numbers as config fields do, so `1e5` and `100_000` are whole numbers."""

    def convert(text: str) -> float:
        try:
            return Option(None, kind=kind, low=low).check(None if text == "none" else files.parse(text, "it"), "it")
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def path(text: str) -> AnyPath:
    """An argument type for a local or a remote path."""
    if not text:  # Usually a shell variable that is not set. `Path` would take it for the current folder.
        raise argparse.ArgumentTypeError("the path is empty.")
    try:
        return locate(text)
    except SchemeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def allow_local_module(name: str | None) -> None:
    """Lets a name "module:Thing" refer to a file in the current folder, as it would under `python -m`."""
    if name and ":" in name and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def policy_class(name: str | None) -> "type[tfrl.Policy] | None":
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
