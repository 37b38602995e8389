"""Learning curves: read from runs' logs, and grouped into runs that differ only in their seed."""

import dataclasses
import io
import json
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrl.cli.run_folder import METRICS
from tfrl.errors import CheckpointError, DataError, suggest
from tfrl.metrics import flatten
from tfrl.storage import checkpoint
from tfrl.storage.paths import AnyPath, files_in

_STEPS = "env_runners/num_env_steps_sampled_lifetime"
_UPDATES = "learners/num_updates_lifetime"  # The steps of a run that learns from data.
# Runs that differ only in these fields are repeats of one experiment.
_INCIDENTAL = ("seed", "log_dir", "checkpoint_every", "total_steps", "env")


@dataclasses.dataclass(frozen=True)
class Curve:
    """One run's values of a metric, against rising steps."""

    steps: np.ndarray
    values: np.ndarray


def find_logs(paths: Sequence[AnyPath]) -> list[AnyPath]:
    """Each path is a run's folder, a folder of runs at any depth, or a log itself."""
    logs: dict[AnyPath, AnyPath] = {}
    for path in paths:
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        found = (
            [path]
            if path.is_file()
            else sorted(path / name for name in files_in(path) if name.rpartition("/")[2] == METRICS)
        )
        if not found:
            raise DataError(f"There is no {METRICS} in {path}. Give the --out of `tfrl train`, or a log_dir.")
        logs |= {log.resolve(): log for log in found}
    return list(logs.values())


def read(log: AnyPath, metric: str) -> Curve:
    """A resumed run repeats the steps after its checkpoint. The later values replace those that were lost."""
    points: list[tuple[float, float]] = []
    names: set[str] = set()
    damaged = []
    with io.TextIOWrapper(log.open("rb"), encoding="utf-8-sig", errors="replace") as lines:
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
        print(f"{log}: skipped {len(damaged)} unreadable line(s), from line {damaged[0]}.", file=sys.stderr)
    if not points:
        hint = f" {suggest(metric, names)}" if names and metric not in names else ""
        raise DataError(f"{log} has no values of {metric}.{hint}")
    return Curve(*np.array(points, float).T)


def group(logs: Sequence[AnyPath]) -> dict[str, dict[str, list[AnyPath]]]:
    """{environment: {label: logs}}. A label names the algorithm, and the fields that set its runs apart."""
    runs = {log: _identity(log) for log in logs}
    groups: dict[str, dict[str, list[AnyPath]]] = {}
    for log, (env, name, settings) in runs.items():
        peers = [theirs for other_env, other, theirs in runs.values() if (other_env, other) == (env, name)]
        differences = [f"{key}={value}" for key, value in settings.items() if any(p.get(key) != value for p in peers)]
        groups.setdefault(env, {}).setdefault(", ".join([name, *differences]), []).append(log)
    return groups


def _identity(log: AnyPath) -> tuple[str, str, dict[str, Any]]:
    """(environment, algorithm, settings). Without a checkpoint, the folder's name, less its seed, must do."""
    folder = log.resolve().parent
    try:
        manifest = checkpoint.read_manifest(folder / "checkpoint")
    except CheckpointError:
        return "", re.sub(r"(^|[-_ .]+|(?=seed))(seed|s)?[-_=]?\d+$", "", folder.name) or folder.parent.name, {}
    config = manifest["config"]
    settings = {".".join(path): value for path, value in flatten(config) if path[0] not in _INCIDENTAL}
    return config.get("env") or "", (manifest.get("algorithm") or manifest["policy"])["name"], settings


def across(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """(steps [S], values [runs, S]) over the steps that all runs cover, so that no mean jumps where a run ends."""
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[(first <= steps) & (steps <= last)]
    return steps, np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])
