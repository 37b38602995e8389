"""`tfrl plot`: draws learning curves across seeds."""

import dataclasses
import io
import json
import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfrl.cli import console
from tfrl.cli.console import Parser, note, say
from tfrl.cli.run_results import STOPPING_FLAGS, SavedRun, differences
from tfrl.errors import CheckpointError, ConfigError, DataError, import_extra, suggest
from tfrl.metrics import flatten
from tfrl.storage import atomic
from tfrl.storage.paths import AnyPath, files_in, read_bytes
from tfrl.storage.run_logs import METRICS, SET_ASIDE, read_metrics
from tfrl.storage.state import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RETURN = "env_runners/episode_return_mean"
_KEY = "Line: mean of the runs. Band: lowest to highest run."
_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_STEPS = "env_runners/num_env_steps_sampled_lifetime"
_UPDATES = "learners/num_updates_lifetime"  # The steps of a run that learns from data.
_LENGTH = ("total_steps", *STOPPING_FLAGS)  # Runs that differ only in these settings share a curve.


@dataclasses.dataclass(frozen=True)
class Curve:
    """One run's values of a metric, against rising steps."""

    steps: np.ndarray
    values: np.ndarray


def parser() -> Parser:
    """The arguments of `tfrl plot`."""
    parser = Parser(
        "tfrl plot",
        f"""{plot.__doc__}

It needs the extra `plot`. Each environment has a panel. Runs whose checkpoints differ only in seed and length share a
curve: their mean over the steps that all of them cover. The band runs from the lowest to the highest of them, so it is
no confidence interval, and each run is also a thin line.

Runs without a checkpoint are grouped by their folder's name, less a trailing number. A run that was moved aside has a
curve of its own. Steps that a resumed run superseded are drawn only if you name their folder.""",
        examples=["tfrl plot runs/ppo-0 runs/ppo-1 runs/dqn-0", "tfrl plot runs --metric learners/entropy"],
    )
    parser.add_argument(
        "paths", type=console.path, nargs="+", metavar="DIR", help="A run, or a folder with runs at any depth."
    )
    parser.flag(
        "-o",
        "--out",
        type=console.path,
        default=Path("learning_curves.png"),
        metavar="FILE",
        help="A .png, .svg, .pdf or .jpg file. (default: learning_curves.png)",
    )
    parser.flag(
        "--metric",
        default=_RETURN,
        metavar="KEY",
        help="Any key of metrics.jsonl, such as evaluation/episode_return_mean. A run on data has no training return, "
        f"so it needs one. (default: {_RETURN})",
    )
    return parser


def plot(words: list[str]) -> int:
    """Draw learning curves, with the mean and range across seeds."""
    args = parser().read(words)
    if args.out.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--out takes a file that ends in .png, .svg, .pdf or .jpg, not {args.out}.")
    by_log = _read_all(find_logs(args.paths), args.metric)
    panels = group_runs(list(by_log))
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = import_extra("matplotlib.figure", "plot", "tfrl plot").Figure(
        (6.4 * columns, 4.2 * rows), dpi=130, layout="constrained"
    )
    for index, (env, groups) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for label, logs in groups.items():
            runs = [by_log[log] for log in logs]
            label = f"{label} ({len(runs)} run{'s' * (len(runs) > 1)})"
            _draw(axes, runs, label)
            last = sorted(each.values[-1] for each in runs)
            spread = f", from {last[0]:.4g} to {last[-1]:.4g}" if len(runs) > 1 else ""
            say(f"{env} {label}: ends at {sum(last) / len(last):.4g}{spread}".strip())
        name = "Mean episode return while training" if args.metric == _RETURN else args.metric
        axes.set(title=env.replace("$", r"\$"), xlabel="Environment steps", ylabel=name, xlim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params("x", nbins=6)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        key = _KEY if any(len(logs) > 1 for logs in groups.values()) else None
        axes.legend(frameon=False, fontsize="small", title=key, title_fontsize="small", alignment="left")
    figure.savefig(picture := io.BytesIO(), format=args.out.suffix[1:].lower())
    atomic.replace_file(args.out, picture.getvalue())
    say(f"Wrote {args.out}")
    return 0


def find_logs(paths: Sequence[AnyPath]) -> list[AnyPath]:
    """The logs in `paths`, each of which is a run's folder, a folder of runs at any depth, or a log itself.

    The steps that a resumed run gave up are left out, unless their folder is one of `paths`.
    """
    logs: dict[AnyPath, AnyPath] = {}
    for path in paths:
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        names = [] if path.is_file() else files_in(path)
        files = sorted(path / name for name in names if not re.search(r"(^|/)superseded-\d+/", name))
        found = [path] if path.is_file() else [file for file in files if file.name == METRICS]
        if not found:
            raise DataError(f"There is no {METRICS} in {path}. Give the --out of `tfrl train`, or a log_dir.")
        logs |= {log.resolve(): log for log in found}
    return list(logs.values())


def read_curve(log: AnyPath, metric: str) -> Curve:
    """The curve of `metric` in `log`. Where a resumed run repeats steps, the later values count."""
    points: list[tuple[float, float]] = []
    names: set[str] = set()
    damaged = []
    content = read_metrics(log.parent)[0] if log.name == METRICS else read_bytes(log)
    with io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = {"/".join(path): value for path, value in flatten(json.loads(line))}
                step, value = float(row[_STEPS if _STEPS in row else _UPDATES]), row.get(metric)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                damaged += [number] if line.strip() else []
                continue
            names.update(row)
            while points and points[-1][0] >= step:
                points.pop()
            # An evaluation's figures are repeated in each line until the next one.
            is_fresh = not metric.startswith("evaluation/") or row.get("evaluation/env_steps", step) == step
            if isinstance(value, int | float) and math.isfinite(value) and is_fresh:
                points.append((step, value))
    if damaged:
        note(f"{log}: skipped {len(damaged)} unreadable line(s), from line {damaged[0]}.")
    if not points:
        hint = f" {suggest(metric, names)}" if names and metric not in names else ""
        raise DataError(f"{log} has no values of {metric}.{hint}")
    return Curve(*np.array(points, float).T)


def group_runs(logs: Sequence[AnyPath]) -> dict[str, dict[str, list[AnyPath]]]:
    """Groups `logs` by environment and then by label: the algorithm, and the fields that set its runs apart."""
    runs = {log: _identity(log) for log in logs}
    groups: dict[str, dict[str, list[AnyPath]]] = {}
    for log, (env, name, settings) in runs.items():
        peers = [theirs for other_env, other, theirs in runs.values() if (other_env, other) == (env, name)]
        groups.setdefault(env, {}).setdefault(", ".join([name, *differences(settings, peers)]), []).append(log)
    return groups


def _identity(log: AnyPath) -> tuple[str, str, Json]:
    """A run's environment, algorithm and settings. Without a checkpoint, its folder's name less its seed must do."""
    folder = log.resolve().parent
    # What a later run moved aside may have had other code, so it is no repeat of anything.
    own_name = str(log.parent) if SET_ASIDE.fullmatch(folder.name) else None
    try:
        run = SavedRun.read(folder / "checkpoint")
    except CheckpointError:
        stem = re.sub(r"(^|[-_ .]+|(?=seed))(seed|s)?[-_=]?\d+$", "", folder.name)
        return "", own_name or stem or folder.parent.name, {}
    settings = {name: value for name, value in run.settings.items() if name not in _LENGTH}
    return run.manifest["config"].get("env") or "", own_name or run.algorithm, settings


def align(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Interpolates `curves` as steps [S] and values [runs, S], over the steps that all cover so that no mean jumps."""
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[(first <= steps) & (steps <= last)]
    return steps, np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])


def _read_all(logs: list[AnyPath], metric: str) -> dict[AnyPath, Curve]:
    """Each log's curve. A run that has no values yet is left out, unless all are."""
    by_log, failures = {}, []
    for log in logs:
        try:
            by_log[log] = read_curve(log, metric)
        except DataError as error:
            failures.append(error)
    if not by_log:
        raise failures[0]
    for failure in failures:
        note(f"Left out: {failure}")
    return by_log


def _draw(axes: "Axes", runs: list[Curve], label: str) -> None:
    steps, values = align(runs)
    legend = textwrap.fill(label, 60).replace("$", r"\$")
    (mean,) = axes.plot(steps, values.mean(0), marker="o" if len(steps) == 1 else None, label=f" {legend}")
    if len(runs) > 1:
        axes.fill_between(steps, values.min(0), values.max(0), color=mean.get_color(), alpha=0.15, linewidth=0)
        for each in runs:
            axes.plot(each.steps, each.values, color=mean.get_color(), alpha=0.4, linewidth=0.6)
