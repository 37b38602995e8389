"""Sorts runs into groups that differ only in their seed, and says in words how the groups compare."""

import collections
import dataclasses
import json
import os
import statistics
import string
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from tfrl.cli import bootstrap
from tfrl.cli.bootstrap import LEAST_SEEDS, Interval
from tfrl.cli.run_results import SavedRun, Score, Task, differences
from tfrl.metrics import readable
from tfrl.ope.display import table
from tfrl.storage.paths import AnyPath

_ENOUGH_SEEDS = 10  # With fewer, a failure of one run in five goes unseen over a tenth of the time.
_ABOUT_AS_LONG = 0.9  # Runs of one length differ a little in their steps, since a last sample may overshoot.
_PERCENT = f"{bootstrap.LEVEL:.0%}"


@dataclasses.dataclass
class Group:
    """Runs that differ only in their seed.

    Attributes:
        runs: Those that count, one for each seed.
        unfinished: Those that stopped short. They are among `runs` only if that was asked for.
        repeats: Those that are left out because another has their seed.
        label: The folder, the algorithm, and the settings in which it differs from other groups.
        name: A letter, by which the report refers to it.
        has_unsaved: Whether a run without a checkpoint may be one of its seeds.
    """

    runs: list[SavedRun]
    unfinished: list[SavedRun] = dataclasses.field(default_factory=list)
    repeats: list[SavedRun] = dataclasses.field(default_factory=list)
    label: str = ""
    name: str = ""
    has_unsaved: bool = False

    @property
    def scores(self) -> list[Score]:
        return [run.score for run in self.runs if run.score is not None]

    @property
    def returns(self) -> list[float]:
        return [score.mean_return for score in self.scores]

    @property
    def steps(self) -> float:
        return statistics.fmean(run.steps for run in self.runs)

    @property
    def lacks_runs(self) -> bool:
        return self.has_unsaved or any(run not in self.runs for run in self.unfinished)


def grouped(
    found: Sequence[Sequence[SavedRun]], include_unfinished: bool, unsaved: Sequence[AnyPath] = ()
) -> list[Group]:
    """Groups runs by their settings.

    Code is not among the settings, so two folders of runs stay apart if each was named, or if they have the same seeds.

    Args:
        found: The runs in each of the paths that were named.
        include_unfinished: Whether runs that stopped short count too.
        unsaved: The folders of runs without a checkpoint. Their settings are not known, so each is held against the
            groups whose runs lie nearest to it.
    """
    alike = collections.defaultdict[tuple[object, ...], list[SavedRun]](list)
    for index, runs in enumerate(found):
        for run in runs:
            alike[index if len(runs) > 1 else None, run.algorithm, json.dumps(run.settings, sort_keys=True)].append(run)
    members = [part for runs in alike.values() for part in _by_folder(runs)]
    groups = [_group(runs, include_unfinished) for runs in members]
    for index, (group, runs) in enumerate(zip(groups, members, strict=True)):
        group.name = string.ascii_uppercase[index % 26] + str(index // 26 or "")
        group.label = _label(runs, [other for other in members if other is not runs])
    for folder in unsaved:
        nearness = [max(len(_around(folder) & _around(run.folder)) for run in runs) for runs in members]
        for group, own in zip(groups, nearness, strict=True):
            group.has_unsaved |= own == max(nearness)
    return groups


def _around(folder: AnyPath) -> set[PurePath]:
    return set(PurePath(str(folder.resolve())).parents)


def _by_folder(runs: list[SavedRun]) -> list[list[SavedRun]]:
    """Parts `runs` by the nearest folder around each that holds several seeds, if two such folders share a seed."""
    around, seeds = {run: _around(run.folder) for run in runs}, collections.defaultdict[PurePath, set[int | None]](set)
    for run, folders in around.items():
        for folder in folders:
            seeds[folder].add(run.seed)
    parts = collections.defaultdict[PurePath | None, list[SavedRun]](list)
    for run, folders in around.items():
        several = [folder for folder in folders if len(seeds[folder]) > 1]
        parts[max(several, key=lambda folder: len(folder.parts), default=None)].append(run)
    is_shared = sum(len({run.seed for run in part}) for part in parts.values()) > len({run.seed for run in runs})
    return list(parts.values()) if is_shared else [runs]


def _group(runs: list[SavedRun], include_unfinished: bool) -> Group:
    longest, by_seed = max(run.steps for run in runs), dict[int | None, SavedRun]()
    for run in runs:
        if run.seed not in by_seed or run.steps > by_seed[run.seed].steps:
            by_seed[run.seed] = run
    unfinished = [
        run
        for run in by_seed.values()
        if (run.steps < _ABOUT_AS_LONG * longest if run.is_finished is None else not run.is_finished)
    ]
    counted = [run for run in by_seed.values() if include_unfinished or run not in unfinished]
    return Group(counted, unfinished, [run for run in runs if run is not by_seed[run.seed]])


def _label(runs: list[SavedRun], others: list[list[SavedRun]]) -> str:
    first = runs[0]
    peers = [other[0].settings for other in others if other[0].algorithm == first.algorithm]
    common = os.path.commonprefix([f"{run.folder}/" for run in runs]).rpartition("/")[0]
    settings = ", ".join([first.algorithm, *differences(first.settings, peers)])
    return f"{common}: {settings}" if common else settings


def report(groups: Sequence[Group]) -> str:
    """A table of the groups for each task, their differences from the first, and all that a reader must bear in mind.

    Each run of the groups must have its score.
    """
    by_task = collections.defaultdict[Task, list[Group]](list)
    for group in groups:
        if group.runs:
            by_task[group.scores[0].task].append(group)
    blocks = ["\n".join([f"On {task}:", *_table(own), *_differences(own)]) for task, own in by_task.items()]
    notes = [note for group in groups for note in _notes(group)]
    if len(by_task) > 1:
        notes.append(
            "Groups that were evaluated on different tasks are not compared. To play them all on one, give --env, "
            "--env-config or --max-episode-steps."
        )
    if any(len(own) > 2 for own in by_task.values()):
        notes.append("Of many differences, about one in twenty shows by chance. Confirm a winner on new seeds.")
    sizes = [len(group.runs) for group in groups if len(group.runs) >= LEAST_SEEDS]
    if sizes:
        notes.append(
            f"A seed's return is its mean over its evaluation episodes. Each interval is a {_PERCENT} bootstrap "
            "interval over seeds, for the mean that very many seeds would give."
        )
    if sizes and min(sizes) < _ENOUGH_SEEDS:
        notes.append(f"It cannot allow for a rare failure that {min(sizes)} seeds did not happen to show.")
    return "\n\n".join([*blocks, *filter(None, ["\n".join(textwrap.fill(note, 100) for note in notes)])])


def _table(groups: list[Group]) -> list[str]:
    rows = [["", "Seeds", "Steps", "Episodes", "Mean return", f"{_PERCENT} interval", "Worst and best seed", "Runs"]]
    for group in groups:
        returns, episodes = group.returns, sorted({score.episodes for score in group.scores})
        span = _span(bootstrap.interval(returns)) if len(returns) >= LEAST_SEEDS else "too few seeds"
        counts = [str(len(returns)), f"{group.steps:,.0f}", " or ".join(map(str, episodes))]
        ends = f"{readable(min(returns))}, {readable(max(returns))}"
        rows.append([group.name, *counts, readable(statistics.fmean(returns)), span, ends, group.label])
    return table(rows)


def _span(interval: Interval) -> str:
    return f"{readable(interval.low)} to {readable(interval.high)}"


def _differences(groups: list[Group]) -> Iterator[str]:
    first = groups[0]
    for group in groups[1:]:
        mean = statistics.fmean(group.returns) - statistics.fmean(first.returns)
        start = f"{group.name} - {first.name}: {'+' * (mean > 0)}{readable(mean)}"
        if min(len(group.runs), len(first.runs)) < LEAST_SEEDS:
            yield f"{start}. There are too few seeds to tell: train at least {LEAST_SEEDS} of each, and 10 if you can."
        else:
            interval = bootstrap.interval(group.returns, first.returns)
            yield f"{start}, {_PERCENT} interval {_span(interval)}. {_verdict(group, first, interval)}"


def _verdict(group: Group, first: Group, difference: Interval) -> str:
    if group.lacks_runs or first.lacks_runs:
        return "No verdict while runs are unfinished: they may be the bad ones."
    if difference.low <= 0 <= difference.high:
        return "These seeds cannot tell them apart."
    winner, loser = (group, first) if difference.low > 0 else (first, group)
    buts = ["it trained for longer"] * (loser.steps < _ABOUT_AS_LONG * winner.steps)
    buts += ["it breaks its limits"] * (not all(score.keeps_limits for score in winner.scores))
    buts += ["unfinished runs are counted"] * bool(group.unfinished or first.unfinished)
    return f"{winner.name} earns more, but {' and '.join(buts)}." if buts else f"{winner.name} is better."


def _notes(group: Group) -> Iterator[str]:
    for run in group.unfinished:
        remedy = "name it" if run.is_best else "resume it"
        fate = "It is counted." if run in group.runs else f"It is left out: {remedy}, or give --include-unfinished."
        if run.is_best:
            yield f"{run.folder} is the best so far of a run that is not known to have finished. {fate}"
        else:
            target = "fewer than its other seeds" if run.is_finished is None else f"of {run.total_steps:,}"
            yield f"{run.folder} is unfinished, with {run.steps:,} steps {target}. {fate}"
    if unsaved := sorted({name for run in group.runs for name in run.unsaved_fields}):
        yield (
            f"The checkpoints of {group.name} could not hold these settings: {', '.join(unsaved)}. Runs that differ "
            "only in them count as seeds of one group, unless you name their folders apart."
        )
    for run in group.repeats:
        yield f"{run.folder} is left out: another run of {group.name} has its seed, {run.seed}."
    if broken := sum(not score.keeps_limits for score in group.scores):
        yield f"{broken} of the {len(group.runs)} seeds of {group.name} broke a limit of their constraints."
    if len(group.runs) >= LEAST_SEEDS and len(set(group.returns)) == 1:
        yield f"All seeds of {group.name} have the same return, so its interval has no width."
