"""The flags of `tfrl train` that name a table's columns, for `Dataset.from_table` or a bandit's `from_logs`."""

import argparse

from tfrl.cli.console import Parser, dashed, number
from tfrl.storage.state import Json

_NEEDED = ("features", "action", "reward")
_OF_EPISODES = ("episode", "time", "time_format", "terminated", "action_low", "action_high")
_OF_BANDITS = ("propensity", "catalogue")


def add(parser: Parser) -> None:
    """Adds the flags to `parser`."""

    def flag(name: str, help: str, nargs: str | None = None) -> None:
        parser.flag(name, nargs=nargs, metavar="COLUMN", help=help)

    flag(
        "--features",
        "With a CSV or Parquet table as --data: the columns that were known when acting, parted by spaces or commas.",
        "+",
    )
    flag("--action", "The table's column of what was done, or several.", "+")
    flag("--reward", "The table's column of what that earned.")
    flag("--episode", "The column or columns that tell episodes apart.", "+")
    flag("--time", "The column that puts an episode's rows in order.")
    parser.flag("--time-format", metavar="FORMAT", help="That of ambiguous dates, such as %%d/%%m/%%Y.")
    flag("--terminated", "The column that is true where nothing more could be earned.")
    parser.flag("--action-low", type=number(float), metavar="X", help="The least action. (default: as logged)")
    parser.flag("--action-high", type=number(float), metavar="X", help="The greatest action. (default: as logged)")
    flag("--propensity", "For a bandit: the column of the probabilities with which actions were chosen.")
    parser.flag("--catalogue", metavar="PATH", help="For a bandit: a table with each item's id and features.")


def read(parser: Parser, args: argparse.Namespace, path: object, is_bandit: bool) -> Json | None:
    """The table at `path` and its columns, as the config field `data` holds them. None if no column is named."""
    own, others = (_OF_BANDITS, _OF_EPISODES) if is_bandit else (_OF_EPISODES, _OF_BANDITS)
    given = {name: value for name in (*_NEEDED, *own, *others) if (value := getattr(args, name)) is not None}
    if not given and not (is_bandit and path):
        return None
    for name in given.keys() & others:
        parser.error(f"{dashed(f'--{name}')} is {'not' if is_bandit else 'only'} for a bandit.")
    if not isinstance(path, str) or given.keys() & _NEEDED != set(_NEEDED):
        parser.error("a table needs --data, --features, --action and --reward.")
    for name in given.keys() & {"features", "action", "episode"}:
        names = given[name][0].split(",") if len(given[name]) == 1 else given[name]
        given[name] = names if name == "features" or len(names) > 1 else names[0]
    if (args.action_low is None) != (args.action_high is None):
        parser.error("give both --action-low and --action-high.")
    if args.action_low is not None:
        given["action_bounds"] = [given.pop("action_low"), given.pop("action_high")]
    return {"table": path} | given
