"""What a run came to: the file that `tfrl train` leaves when it finishes, and finding runs again. No TensorFlow."""

import contextlib
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, Self

from tfrl import migrations
from tfrl.errors import DataError
from tfrl.metrics import flatten
from tfrl.storage import atomic, checkpoint
from tfrl.storage.paths import AnyPath, files_in, read_bytes
from tfrl.storage.run_logs import METRICS, SET_ASIDE
from tfrl.storage.state import Json

if TYPE_CHECKING:
    from tfrl.training.evaluation import Evaluation

RESULT = "tfrl-result.json"
_INCIDENTAL = ("seed", "log_dir", "checkpoint_every", "ray_address")  # Settings that do not change what is learned.
_STOPPING_FLAGS = ("stop_at_return", "patience")
_AUTOSAVE = "Autosave 0"  # The callback whose state shows that `tfrl train` made a checkpoint.


class Task(NamedTuple):
    """What a policy was evaluated on. Only returns from the same task can be compared."""

    env: str
    env_config: str  # As JSON.
    max_episode_steps: int | None

    @classmethod
    def of(cls, env: str, env_config: Json, max_episode_steps: int | None) -> Self:
        return cls(env, json.dumps(env_config, sort_keys=True), max_episode_steps)

    def __str__(self) -> str:
        settings = "" if self.env_config == "{}" else f" with {self.env_config}"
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
    """

    folder: AnyPath
    checkpoint: AnyPath
    manifest: Json
    score: Score | None = None
    has_result: bool = False

    @classmethod
    def read(cls, path: AnyPath) -> Self:
        """The run of the checkpoint in `path`. A result that is damaged, or is of an earlier checkpoint, is ignored."""
        manifest = migrations.migrated(checkpoint.read_manifest(path))
        run = cls(path.parent if path.name == "checkpoint" else path, path, manifest)
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            result = json.loads(read_bytes(path.parent / RESULT))
            if result["checkpoint_sha256"] == manifest["arrays"]["sha256"]:
                run.has_result, played = True, result["evaluation"]
                task = Task.of(played["env"], played["env_config"], played["max_episode_steps"])
                if math.isfinite(played["mean_return"]):
                    run.score = Score(task, len(played["returns"]), played["mean_return"], played["keeps_limits"])
        return run

    @property
    def seed(self) -> int | None:
        return self.manifest["config"].get("seed")

    @property
    def steps(self) -> int:
        return self.manifest.get("counters", {}).get("env_steps", 0)

    @property
    def total_steps(self) -> int:
        return self.manifest["config"].get("total_steps", 0)

    @property
    def is_finished(self) -> bool | None:
        """None if there is no telling: in Python, `learn(steps)` need not heed `total_steps`."""
        if self.has_result or self.steps >= self.total_steps or self.checkpoint.name == "best":
            return True
        return False if _AUTOSAVE in self._callbacks else None

    @property
    def algorithm(self) -> str:
        return (self.manifest.get("algorithm") or self.manifest["policy"])["name"]

    @property
    def settings(self) -> Json:
        """All that sets this run apart from another seed of the same algorithm, by dotted names."""
        found = {
            ".".join(path): value for path, value in flatten(self.manifest["config"]) if path[0] not in _INCIDENTAL
        }
        flags = self._callbacks.get(_AUTOSAVE, {}).get("flags", {})
        found |= {name: flags[name] for name in _STOPPING_FLAGS if flags.get(name) is not None}
        return found | {"policy_class": self.manifest["policy"]["name"]}

    @property
    def _callbacks(self) -> Json:
        return self.manifest.get("counters", {}).get("callbacks", {})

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


def write_result(path: AnyPath, played: "Evaluation | None", max_episode_steps: int | None) -> None:
    """Records that a run has finished, beside its checkpoint in `path`, with its final evaluation if it had one."""
    run, evaluation = SavedRun.read(path), None
    if played is not None:
        config = run.manifest["config"]
        task = {
            "env": config["env"],
            "env_config": config.get("env_config", {}),
            "max_episode_steps": max_episode_steps,
        }
        score = run.scored(played, Task.of(**task))
        evaluation = task | {"mean_return": score.mean_return, "keeps_limits": score.keeps_limits}
        evaluation |= {"returns": played.returns, "lengths": played.lengths}
    result = {"checkpoint_sha256": run.manifest["arrays"]["sha256"], "env_steps": run.steps, "evaluation": evaluation}
    atomic.replace_file(path.parent / RESULT, json.dumps(result, indent=1).encode())


def find_runs(path: AnyPath) -> tuple[list[SavedRun], list[AnyPath]]:
    """The runs in `path` at any depth, and the folders that have logs and no checkpoint.

    What a later run moved aside, and the `best` beside a `checkpoint`, count only if `path` is that folder.
    """
    if not path.is_dir():
        raise DataError(f"{path} {'is no folder' if path.exists() else 'does not exist'}.")
    files = [PurePosixPath(name) for name in sorted(files_in(path))]
    files = [file for file in files if not any(map(SET_ASIDE.fullmatch, file.parts))]
    saved = list(_checkpoints(path, files))
    wanted = [each for each in saved if each.name != "best" or each.parent / "checkpoint" not in saved]
    logged = [file.parent for file in files if file.name == METRICS]
    unsaved = [_inside(path, each) for each in logged if not any(own.is_relative_to(each) for own in saved)]
    if not wanted and not unsaved:
        raise DataError(f"There is no checkpoint in {path}. Give the --out of `tfrl train`, or a folder of such runs.")
    return [SavedRun.read(_inside(path, each)) for each in wanted], unsaved


def _checkpoints(path: AnyPath, files: list[PurePosixPath]) -> Iterator[PurePosixPath]:
    for file in files:  # A data set has a manifest too, and so may anything of the user's.
        if file.name == checkpoint.MANIFEST and (
            file.parent.name == "checkpoint"
            or checkpoint.CHECKPOINT.format.encode() in read_bytes(path / str(file), 64)
        ):
            yield file.parent


def _inside(path: AnyPath, relative: PurePosixPath) -> AnyPath:
    return path / str(relative) if relative.name else path
