"""`tfrl compare`: whether one group of runs earns more than another, beyond the luck of their seeds."""

import argparse
import collections

from tfrl.cli import console, playing, run_groups
from tfrl.cli.console import Parser, note, number, say
from tfrl.cli.run_results import SavedRun, Score, Task, find_runs
from tfrl.envs.tasks import shares_env_config
from tfrl.storage import run_logs
from tfrl.storage.paths import AnyPath
from tfrl.storage.state import Json

_EPISODES = 10


def parser() -> Parser:
    """The arguments of `tfrl compare`."""
    parser = Parser(
        "tfrl compare",
        f"""{compare.__doc__}

Runs that differ only in their seed form a group. Each group is compared with the first that was evaluated on the
same task, and needs three seeds or more. Two folders with the same settings stay apart if you name each, or if they
hold the same seeds, as after a change to your code.

A run of `tfrl train` holds its final evaluation. Any other checkpoint is played now, and so is one whose evaluation
was not what the flags ask for. Each seed plays episodes of its own. With several agents, only the trained policies'
return counts.""",
        ["tfrl compare runs/small runs/large", "tfrl compare runs --episodes 100"],
    )
    parser.add_argument(
        "paths", type=console.path, nargs="+", metavar="DIR", help="A run, a checkpoint, or a folder with any of those."
    )
    flag = parser.flag
    flag(
        "--episodes",
        type=number(int, 1),
        metavar="N",
        help=f"Episodes for each run. (default: those that it holds, or else {_EPISODES})",
    )
    flag(
        "--env",
        metavar="ENV",
        help=f"The environment on which to play every run. {console.OTHER_ENV_HELP} (default: each run's own)",
    )
    flag(
        "--env-config",
        metavar="DICT",
        help="Play every run with these settings of the environment, as in '{size: 5}'. It is needed where a "
        "checkpoint could not hold them.",
    )
    flag("--max-episode-steps", type=number(int, 1), metavar="N", help=console.EPISODE_LIMIT_HELP)
    flag(
        "--include-unfinished",
        action="store_true",
        help="Also count runs that were cut short of total_steps, and runs from Python that have under 90%% of the "
        "steps of their group's longest. A run that --stop-at-return or --patience ended is finished. A `best` "
        "checkpoint is finished if its run is, or if you name it.",
    )
    playing.add_loading_flags(parser)
    return parser


def compare(words: list[str]) -> int:
    """Compare groups of runs by their evaluated return, with intervals over seeds."""
    args = parser().read(words)
    env_config = playing.read_env_config(args.env_config)
    found, unsaved = _distinct_runs(args.paths)
    groups = run_groups.grouped(found, args.include_unfinished, unsaved)
    for run in [run for group in groups for run in group.runs if env_config is None]:
        playing.check_has_env_config(run.manifest, run.folder, args.env)
    for group in groups:
        # Seeds of one group that were cut at different lengths are all played as most of them were.
        cuts = collections.Counter(score.task.max_episode_steps for score in group.scores)
        longest = args.max_episode_steps or max(cuts, key=cuts.__getitem__, default=None)
        for run in group.runs:
            run.score = _score(run, args, env_config, longest)
    lines = [
        run_groups.report(groups),
        *(
            f"{folder} is left out: its run has begun, but has no checkpoint. Finish it, or remove the folder."
            for folder in unsaved
        ),
    ]
    say("\n".join(filter(None, lines)))
    if not any(group.runs for group in groups):
        note("tfrl: error: there is no finished run to compare.")
        return 1
    return 0


def _distinct_runs(paths: list[AnyPath]) -> tuple[list[list[SavedRun]], list[AnyPath]]:
    """The runs in each path that no earlier path has, and the folders that have only logs."""
    found, seen, unsaved = [], set[AnyPath](), dict[AnyPath, AnyPath]()
    for path in paths:
        runs, folders = find_runs(path)
        found.append([run for run in runs if run.checkpoint.resolve() not in seen])
        seen.update(run.checkpoint.resolve() for run in runs)
        unsaved |= {folder.resolve(): folder for folder in folders}
    saved = {run.run_id for runs in found for run in runs}  # A run's logs need not be beside its checkpoint.
    return found, [folder for folder in unsaved.values() if not run_logs.run_ids(folder) & saved]


def _score(run: SavedRun, args: argparse.Namespace, env_config: Json | None, longest: int | None) -> Score:
    """The evaluation that `run` holds if it is the one that is asked for, and otherwise a new one."""
    saved = run.manifest["config"]
    env = args.env or saved.get("env") or ""
    if env_config is None:
        env_config = saved.get("env_config", {}) if shares_env_config(saved.get("env"), env) else {}
    task = Task.of(env, env_config, longest)
    if run.score is not None and run.score.task == task and args.episodes in (None, run.score.episodes):
        return run.score
    episodes = args.episodes or (_EPISODES if run.score is None else run.score.episodes)
    note(f"Evaluating {run.folder}")
    loader = playing.Loader.from_flags(args, run.checkpoint, run.manifest)
    if "policies" not in run.manifest and run.manifest["policy"]["built_in"]:
        loader = loader._replace(policy_class=None)  # So that a policy of your own can be compared with tfrl's.
    return run.scored(playing.play(loader, playing.Episodes(episodes, args.env, env_config, longest)), task)
