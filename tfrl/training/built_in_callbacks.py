"""The callbacks that come with tfrl."""

import math
from typing import Literal, NamedTuple, Self

import tfrl
from tfrl.config import Option
from tfrl.data.costs import as_number
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import CheckpointError, ConfigError
from tfrl.metrics import Metrics, Results
from tfrl.storage import checkpoint
from tfrl.storage.paths import PathLike, locate
from tfrl.storage.state import State
from tfrl.training import scores
from tfrl.training.callbacks import Callback

_COUNT = Option(None, kind=int | None, low=1)
_EPISODES_TO_CONFIRM = 10  # For each that an evaluation has.
_EVALUATED = "episode_return_mean", "best_return_mean", "violation", "best_violation"  # What `Evaluate` measures.


class Evaluate(Callback):
    """Evaluates the greedy policy now and then, logs its return under "evaluation", and can keep the best checkpoint.

    Args:
        every: The steps or iterations between evaluations. They happen at the end of an iteration.
        episodes: How many episodes each one plays.
        best_path: A folder for the run's best checkpoint. That holds its own score, so a resumed run replaces it only
            by a better one. A new run replaces it at its first evaluation, and so does one that is resumed with
            another id or class of environment, `env_config` or limit. With `constraints`, a policy that keeps its
            limits is better than any that does not, and of those that do not, the nearest is best. Before a
            policy is kept as within its limits, it is judged again on ten times as many episodes.
        seed: Picks the episodes, which are the same each time.
        unit: What `every` counts.
        max_episode_steps: Cuts the episodes, as in `Algorithm.evaluate`.

    Example:
        ```python
        evaluate = tfrl.callbacks.Evaluate(every=2_000, best_path="best")
        tfrl.PPO("CartPole-v1").learn(4_000, callbacks=[evaluate])
        policy = tfrl.load_policy("best")
        ```
    """

    def __init__(
        self,
        every: int,
        episodes: int = 10,
        *,
        best_path: PathLike | None = None,
        seed: int = 0,
        unit: Literal["steps", "iterations"] = "steps",
        max_episode_steps: int | None = None,
    ) -> None:
        self.every, self.episodes = _COUNT.check(every, "every"), _COUNT.check(episodes, "episodes")
        self.best_path = None if best_path is None else str(locate(best_path))
        self.seed = Option(None, kind=int, low=0).check(seed, "seed")
        self.unit = Option(None, kind=Literal["steps", "iterations"]).check(unit, "unit")
        self.max_episode_steps = _COUNT.check(max_episode_steps, "max_episode_steps")
        if best_path is not None:
            checkpoint.check_replaceable(best_path)

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        metrics, now = algorithm.metrics, algorithm.env_steps
        # Another `Evaluate` may have just logged this step.
        before = min(metrics.peek(("evaluation", "env_steps"), 0), algorithm.steps_before_iteration)
        if not (
            now // self.every > before // self.every if self.unit == "steps" else algorithm.iteration % self.every == 0
        ):
            return
        if self.best_path is not None:
            scores.refuse_zero_sum(algorithm, "Keeping the best checkpoint", "save from there")
        best = _Score.logged(metrics, "best_violation", "best_return_mean")
        kept = best if self.best_path is None else _kept_score(self.best_path, algorithm, best)
        score, has_limits = self._play(algorithm, self.episodes)
        # The policies that earn most are those that break a limit, and one of them soon has a few lucky episodes.
        if has_limits and not score.compliance and score > kept and self.best_path is not None:
            score, _ = self._play(algorithm, _EPISODES_TO_CONFIRM * self.episodes)
        best = max(best, kept, score)
        figures = {"env_steps": now, "episode_return_mean": score.mean_return, "best_return_mean": best.mean_return}
        if has_limits:
            figures |= {"violation": -score.compliance, "best_violation": -best.compliance}
        for name, value in figures.items():
            metrics.log_value(("evaluation", name), value, reduce="max", window=1)
        if score > kept and self.best_path is not None:
            algorithm.save(self.best_path)

    def _play(self, algorithm: "tfrl.Algorithm", episodes: int) -> tuple["_Score", bool]:
        """The score, and whether the run has limits."""
        played = algorithm.evaluate(episodes, self.seed, max_episode_steps=self.max_episode_steps)
        violation = scores.evaluated_violation(algorithm, played)
        return _Score(-violation, scores.evaluated_return(algorithm, played)), bool(played.limits)


class _Score(NamedTuple):
    """Of two evaluations, the better is nearer to keeping its limits, and only then has the higher return."""

    compliance: float  # Minus the violation.
    mean_return: float

    @classmethod
    def logged(cls, metrics: Metrics, violation: str, mean_return: str) -> Self:
        mean = metrics.peek(("evaluation", mean_return), -math.inf)
        return cls(-metrics.peek(("evaluation", violation), 0.0) if math.isfinite(mean) else -math.inf, mean)


def _kept_score(path: str, algorithm: "tfrl.Algorithm", if_unknown: _Score) -> _Score:
    """The score of the checkpoint in `path`. Another run's or task's need not be comparable, and does not count."""
    try:
        manifest = checkpoint.read_manifest(path) if (locate(path) / checkpoint.MANIFEST).is_file() else {}
    except (CheckpointError, OSError):
        return if_unknown
    saved, metrics = manifest.get("counters", {}), Metrics()
    if saved.get("run_id") == algorithm.run_id:
        if scores.is_other_task(manifest, algorithm.config):
            return if_unknown
        metrics.set_state(saved.get("metrics", []))
    return _Score.logged(metrics, "violation", "episode_return_mean")


class EarlyStopping(Callback):
    """Stops `learn` when a metric reaches a target, or has not improved for some time.

    By default the metric is the mean return: that of an `Evaluate` if one is among the callbacks (put it first), and
    otherwise that of training. A return that was earned by breaking one of the `constraints` does not count.

    Args:
        target: Stop once the metric is at least this. Give this, `patience` or both.
        patience: Stop after this many environment steps without a new best value. With an `Evaluate`, it also waits
            for a further evaluation.
        key: Another metric to watch, such as `("held_out", "critic_loss")` or `"held_out/critic_loss"`.
        minimize: Whether the metric should fall instead, as a loss should.

    Example:
        ```python
        callbacks = [tfrl.callbacks.Evaluate(every=2_000), tfrl.callbacks.EarlyStopping(200, patience=10_000)]
        tfrl.PPO("CartPole-v1").learn(100_000, callbacks=callbacks)
        ```
    """

    def __init__(
        self,
        target: float | None = None,
        *,
        patience: int | None = None,
        key: tuple[str, ...] | str | None = None,
        minimize: bool = False,
    ) -> None:
        self.target = Option(None, kind=float | None if patience else float).check(target, "target")
        self.patience, self.key = _COUNT.check(patience, "patience"), tuple(key) if isinstance(key, list) else key
        self.minimize = Option(None, kind=bool).check(minimize, "minimize")
        self._sign = -1 if minimize else 1
        self._best, self._best_at = -math.inf, 0
        self._watched: list[object] = []  # The run and the metric that those are of.

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        evaluates = any(isinstance(each, Evaluate) for each in algorithm.running_callbacks)
        key = self.key or ("evaluation" if evaluates else "env_runners", "episode_return_mean")
        if self.key is None and key[0] not in ("evaluation", *result):
            raise ConfigError(
                "Learning from data plays no episodes, so EarlyStopping needs an Evaluate before it, or a key, as in "
                'key=("held_out", "total_loss"), minimize=True. For IQL and TD3BC, that loss is "critic_loss".'
            )
        value, measured_at = _reading(algorithm, key)
        if self.key is None:
            scores.refuse_zero_sum(algorithm, "EarlyStopping", "give the key under which you log that")
            value = value if evaluates else scores.training_return(algorithm)
            if (
                algorithm.metrics.peek(("evaluation", "violation"), 0)
                if evaluates
                else scores.training_violation(algorithm)
            ):
                return
        if math.isnan(value := self._sign * value):
            return
        watched, self._watched = self._watched, [algorithm.run_id, self._sign, *key]
        if value > self._best or watched != self._watched:
            self._best, self._best_at = value, algorithm.env_steps
        is_stale = self.patience is not None and algorithm.env_steps - self._best_at >= self.patience
        is_stale &= measured_at > self._best_at
        if is_stale or (self.target is not None and value >= self._sign * self.target):
            algorithm.stop()

    def get_state(self) -> State:
        return {"best": self._best, "best_at": self._best_at, "watched": self._watched}

    def set_state(self, state: State) -> None:
        self._best, self._best_at, self._watched = state["best"], state["best_at"], state.get("watched", [])


def _reading(algorithm: "tfrl.Algorithm", key: tuple[str, ...] | str) -> tuple[float, float]:
    """A metric, and the step at which it was last measured. One of evaluations is NaN before the first."""
    peek = algorithm.metrics.peek
    if isinstance(key, str):  # A name of the user's may itself have a slash.
        key = (key,) if key in peek() else tuple(key.split("/"))
    if key[0] == "held_out" and not peek("held_out", None):
        raise ConfigError("No episodes are held out. That takes at least ten of them, and a held_out_fraction above 0.")
    if key[0] != "evaluation":
        return peek(key), math.inf
    running, evaluated_at = algorithm.running_callbacks, peek(("evaluation", "env_steps"), None)
    if evaluated_at is None or not any(isinstance(each, Evaluate) for each in running):
        return peek(key, math.nan), math.inf
    if key[-1] in _EVALUATED:
        return peek(key), evaluated_at
    may_come = any(type(each).__module__ != __name__ for each in running)  # A callback of the user's may log it later.
    return peek(key, math.nan) if may_come else peek(key), math.inf


class InfoMetrics(Callback):
    """Logs the means of numbers in the environment's `info` during training, under "info".

    Args:
        *keys: The keys of `info` to log. With none, it logs every number.
        window: How many of the latest values each mean covers.
        at_episode_end: Whether to read only the last step of each episode, as for a flag of success.

    Example:
        ```python
        vpg = tfrl.VPG("FrozenLake-v1").learn(500, callbacks=[tfrl.callbacks.InfoMetrics("prob")])
        print(vpg.metrics.peek(("info", "prob")))
        ```
    """

    def __init__(self, *keys: str, window: int = 100, at_episode_end: bool = False) -> None:
        self.keys, self.window, self.at_episode_end = keys, _COUNT.check(window, "window"), bool(at_episode_end)

    def on_sample(self, algorithm: "tfrl.Algorithm", fragment: SampleBatch) -> None:
        if "infos" not in fragment:
            return
        wanted = fragment["terminateds"] | fragment["truncateds"] if self.at_episode_end else fragment["loss_mask"]
        for info in fragment["infos"][wanted]:
            for key in filter(info.__contains__, self.keys or info):
                number = as_number(info[key])
                if number is not None or self.keys:  # A key that was asked for and holds no number is an error.
                    algorithm.metrics.log_value(
                        ("info", key), info[key] if number is None else number, window=self.window
                    )


class Export(Callback):
    """Exports the policy now and then, each time as the next version in a folder that TF Serving watches.

    Args:
        path: The model's folder. Its versions are `path/1`, `path/2` and so on, after any that are there.
        every: The steps between exports. Under `tfrl.Live`, a step is a decision that has been learned.
        keep: Deletes the versions that this run has made, but for the latest so many. None: it deletes none.
        slate_size: For a bandit, as in `export_model`.

    Example:
        ```python
        tfrl.PPO("CartPole-v1").learn(4_000, callbacks=[tfrl.callbacks.Export("models/cartpole", 2_000, keep=3)])
        ```
    """

    def __init__(self, path: PathLike, every: int, *, keep: int | None = None, slate_size: int | None = None) -> None:
        self.path, self.every = str(locate(path)), Option(None, kind=int, low=1).check(every, "every")
        self.keep, self.slate_size = _COUNT.check(keep, "keep"), _COUNT.check(slate_size, "slate_size")
        self._made: list[int] = []  # The versions that it may yet delete.

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        if algorithm.env_steps // self.every == algorithm.steps_before_iteration // self.every:
            return
        from tfrl.export import saved_model  # It loads TensorFlow, which `tfrl --help` must not.

        folder, options = locate(self.path), {} if self.slate_size is None else {"slate_size": self.slate_size}
        names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
        version = max((int(name) for name in names if name.isascii() and name.isdigit()), default=0) + 1
        algorithm.policy.export_model(folder / str(version), **options)
        algorithm.metrics.log_value(("export", "version"), version, reduce="max", window=1)
        # The folder may have been emptied since a checkpoint noted its versions.
        self._made = [*(each for each in self._made if each < version), version] if self.keep else []
        while len(self._made) > (self.keep or 0):
            saved_model.remove(folder / str(self._made.pop(0)))

    def get_state(self) -> State:
        return {"path": self.path, "made": list(self._made)} if self._made else {}

    def set_state(self, state: State) -> None:
        self._made = list(state["made"]) if state["path"] == self.path and self.keep else []
