"""The `tfrl` command. Its modules import TensorFlow only once a command needs it."""

import re
import sys
from collections.abc import Sequence

import tfrl
from tfrl import backend
from tfrl.cli import compare, plot, policy_commands, train
from tfrl.cli.console import Parser, dashed, note
from tfrl.errors import TfrlError, suggest

# Each takes the words after its name. Its docstring is its help.
_COMMANDS = {
    "train": train.train,
    "evaluate": policy_commands.evaluate,
    "export": policy_commands.export,
    "record": policy_commands.record,
    "compare": compare.compare,
    "plot": plot.plot,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, by default this process's, and returns its exit status."""
    words = [dashed(word) for word in (sys.argv[1:] if argv is None else map(str, argv))]
    try:
        if words and words[0] in _COMMANDS:
            with backend.explaining_imports():
                return _COMMANDS[words[0]](words[1:])
        return _overview(words)
    except SystemExit as request:  # How argparse ends after help or a wrong argument.
        if not isinstance(request.code, int):
            raise
        return request.code
    except KeyboardInterrupt:
        note("Interrupted.")
        return 130
    except (TfrlError, OSError, MemoryError) as error:
        for line in getattr(error, "__notes__", ()):  # Such as a traceback from another process.
            note(line)
        note(f"tfrl: error: {_in_terms_of_flags(str(error) or type(error).__name__)}")
        return 1


def _overview(words: list[str]) -> int:
    parser = Parser(
        "tfrl",
        "Reinforcement learning and contextual bandits for TensorFlow.",
        examples=["tfrl train ppo CartPole-v1 --out runs/cartpole", "tfrl train ppo --help"],
    )
    parser.add_argument("--version", action="version", version=f"tfrl {tfrl.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    if words and not words[0].startswith("-"):
        parser.error(f"there is no command {words[0]!r}. {suggest(words[0], _COMMANDS)}")
    parser.parse_args(words)
    parser.print_help(sys.stderr)
    return 2


def _in_terms_of_flags(message: str) -> str:
    """Rewrites the library's advice to pass a keyword argument as advice to pass a flag."""
    message = re.sub(r"\b([Pp]ass) policy_class=", r"\1 --policy-class MODULE:", message)
    message = message.replace("its time_format", "its --time-format").replace("with time_format", "with --time-format")
    return re.sub(r"\b([Pp]ass) (env|data)=", r"\1 --\2 ", message)
