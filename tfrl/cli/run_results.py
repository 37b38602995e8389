"""What a run came to: the file that `tfrl train` leaves when it finishes, and finding runs again. No TensorFlow."""

import contextlib
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, Self

from tfrl import migrations
from tfrl.errors import DataError
from tfrl.metrics import flatten
from tfrl.storage import atomic, checkpoint, run_logs
from tfrl.storage.paths import AnyPath, files_in, read_bytes
from tfrl.storage.state import Json

if TYPE_CHECKING:
    from tfrl.training.evaluation import Evaluation

RESULT = "tfrl-result.json"
_INCIDENTAL = ("seed", "log_dir", "checkpoint_every", "ray_address")  # Settings that do not change what is learned.
STOPPING_FLAGS = ("stop_at_return", "patience")
_AUTOSAVE = "Autosave 0"  # The callback whose state shows that `tfrl train` made a checkpoint.
_UNSAVED = "(not saved)"


class Task(NamedTuple):
    """What a policy was evaluated on. Only returns from the same task can be compared."""

    env: str
    env_config: str  # As JSON. It is null if the checkpoint could not hold it.
    max_episode_steps: int | None

    @classmethod
    def of(cls, env: str, env_config: Json | None, max_episode_steps: int | None) -> Self:
        return cls(env, json.dumps(env_config, sort_keys=True), max_episode_steps)

    def __str__(self) -> str:
        special = {"{}": "", "null": " with an env_config that could not be saved"}
        settings = special.get(self.env_config, f" with {self.env_config}")
        limit = "" if self.max_episode_steps is None else f", cut at {self.max_episode_steps:,} steps"
        return self.env + settings + limit


class Score(NamedTuple):
    """One evaluation of a checkpoint."""

    task: Task
    episodes: int
    mean_return: float
    keeps_limits: bool


@dataclasses.dataclass(eq=False)
class SavedRun:
    """A checkpoint, and what is known of the run that made it.

    Attributes:
        folder: The run's folder, or the checkpoint itself if it has a name of its own.
        checkpoint: The checkpoint's folder.
        manifest: The checkpoint's manifest.
        score: Its evaluation, if it has one.
        has_result: Whether `tfrl train` finished with this very checkpoint.
        has_ended: Whether `tfrl train` finished in the folder around it, with whichever checkpoint.
        is_named: Whether the user asked for this very checkpoint.
    """

    folder: AnyPath
    checkpoint: AnyPath
    manifest: Json
    score: Score | None = None
    has_result: bool = False
    has_ended: bool = False
    is_named: bool = False

    @classmethod
    def read(cls, path: AnyPath, is_named: bool = False) -> Self:
        """The run of the checkpoint in `path`. A result that is damaged, or is of an earlier checkpoint, is ignored."""
        manifest = migrations.migrated(checkpoint.read_manifest(path))
        run = cls(path.parent if path.name == "checkpoint" else path, path, manifest, is_named=is_named)
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            result = json.loads(read_bytes(path.parent / RESULT))
            run.has_ended, run.has_result = True, result["checkpoint_sha256"] == manifest["arrays"]["sha256"]
            played = result["evaluation"]
            if run.has_result and math.isfinite(played["mean_return"]):
                task = Task.of(played["env"], played["env_config"], played["max_episode_steps"])
                run.score = Score(task, len(played["returns"]), played["mean_return"], played["keeps_limits"])
        return run

    @property
    def seed(self) -> int | None:
        return self.manifest["config"].get("seed")

    @property
    def run_id(self) -> str | None:
        return self.manifest.get("counters", {}).get("run_id")

    @property
    def steps(self) -> int:
        return self.manifest.get("counters", {}).get("env_steps", 0)

    @property
    def total_steps(self) -> int:
        return self.manifest["config"].get("total_steps", 0)

    @property
    def is_finished(self) -> bool | None:
        """None if there is no telling: in Python, `learn(steps)` need not heed `total_steps`."""
        if self.has_result or self.steps >= self.total_steps:
            return True
        if self.is_best:  # Its steps say nothing of how far the run came.
            return self.is_named or self.has_ended
        return False if _AUTOSAVE in _callbacks(self.manifest) else None

    @property
    def is_best(self) -> bool:
        return self.checkpoint.name == "best"

    @property
    def unsaved_fields(self) -> list[str]:
        """The settings that the checkpoint could not hold."""
        return self.manifest.get("unsaved_fields", [])

    @property
    def algorithm(self) -> str:
        return (self.manifest.get("algorithm") or self.manifest["policy"])["name"]

    @property
    def settings(self) -> Json:
        """All that sets this run apart from another seed of the same algorithm, by dotted names."""
        found = {
            ".".join(path): value for path, value in flatten(self.manifest["config"]) if path[0] not in _INCIDENTAL
        }
        found |= {name: _UNSAVED for name in self.unsaved_fields if name not in _INCIDENTAL}
        flags = saved_flags(self.manifest)
        found |= {name: flags[name] for name in STOPPING_FLAGS if flags.get(name) is not None}
        return found | {"policy_class": self.manifest["policy"]["name"]}

    def scored(self, played: "Evaluation", task: Task) -> Score:
        """The score of `played`. Among several agents, only those count whose policies were trained."""
        states = self.manifest.get("counters", {}).get("policies", ())
        trained = {own["id"] for own in states if "metrics" in own}
        by_episode = (
            [total for agent, total in each.agent_returns.items() if each.policy_ids[agent] in trained]
            for each in played.episodes
        )
        mean = statistics.fmean([statistics.fmean(own) for own in by_episode if own] or played.returns)
        keeps_limits = not any(each.excess for each in played.limits if each.policy_id in (None, *trained))
        return Score(task, len(played.returns), mean, keeps_limits)


def _callbacks(manifest: Json) -> Json:
    return manifest.get("counters", {}).get("callbacks", {})


def saved_flags(manifest: Json) -> Json:
    """The flags of `tfrl train` that a checkpoint holds beside its config."""
    return _callbacks(manifest).get(_AUTOSAVE, {}).get("flags", {})


def differences(own: Json, peers: Sequence[Json]) -> list[str]:
    """The text name=value for each setting in which `own` differs from any of `peers`."""
    names = dict.fromkeys(name for settings in (own, *peers) for name in settings)
    return [f"{name}={own.get(name)}" for name in names if any(peer.get(name) != own.get(name) for peer in peers)]


def write_result(path: AnyPath, played: "Evaluation | None", max_episode_steps: int | None) -> None:
    """Records that a run has finished, beside its checkpoint in `path`, with its final evaluation if it had one."""
    run, evaluation = SavedRun.read(path), None
    if played is not None:
        config = run.manifest["config"]
        task = {
            "env": config["env"],
            "env_config": None if "env_config" in run.unsaved_fields else config.get("env_config", {}),
            "max_episode_steps": max_episode_steps,
        }
        score = run.scored(played, Task.of(**task))
        evaluation = task | {"mean_return": score.mean_return, "keeps_limits": score.keeps_limits}
        evaluation |= {"returns": played.returns, "lengths": played.lengths}
    result = {"checkpoint_sha256": run.manifest["arrays"]["sha256"], "env_steps": run.steps, "evaluation": evaluation}
    atomic.replace_file(path.parent / RESULT, json.dumps(result, indent=1).encode())


def find_runs(path: AnyPath) -> tuple[list[SavedRun], list[AnyPath]]:
    """The runs in `path` at any depth, and the folders where a run has begun but has no checkpoint.

    What a later run moved aside, and the `best` beside a `checkpoint`, count only if `path` is that folder.
    """
    if not path.is_dir():
        raise DataError(f"{path} {'is no folder' if path.exists() else 'does not exist'}.")
    files = [PurePosixPath(name) for name in sorted(files_in(path))]
    files = [file for file in files if not any(map(run_logs.SET_ASIDE.fullmatch, file.parts))]
    saved = list(_checkpoints(path, files))
    wanted = [each for each in saved if each.name != "best" or each.parent / "checkpoint" not in saved]
    logged = dict.fromkeys(file.parent for file in files if run_logs.marks_a_run(file.name))
    unsaved = [_inside(path, each) for each in logged if not any(own.is_relative_to(each) for own in saved)]
    if not wanted and not unsaved:
        raise DataError(f"There is no checkpoint in {path}. Give the --out of `tfrl train`, or a folder of such runs.")
    return [SavedRun.read(_inside(path, each), is_named=not each.name) for each in wanted], unsaved


def _checkpoints(path: AnyPath, files: list[PurePosixPath]) -> Iterator[PurePosixPath]:
    for file in files:  # A data set has a manifest too, and so may anything of the user's.
        if file.name == checkpoint.MANIFEST and (
            file.parent.name == "checkpoint"
            or checkpoint.CHECKPOINT.is_named_in(read_bytes(path / str(file), checkpoint.START_BYTES))
        ):
            yield file.parent


def _inside(path: AnyPath, relative: PurePosixPath) -> AnyPath:
    return path / str(relative) if relative.name else path
