"""What `tfrl.callbacks` offers."""

import inspect
import math
import numbers
import warnings
from typing import Any, Literal

import numpy as np

import tfrl
from tfrl.config import Option
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, suggest
from tfrl.runners.episodes import Episode
from tfrl.storage.checkpoint import check_replaceable
from tfrl.storage.paths import PathLike

_COUNT = Option(None, kind=int | None, low=1)


class Callback:
    """Override any of its methods. Each may log to `algorithm.metrics`, and call `algorithm.stop()`."""

    def on_sample(self, algorithm: "tfrl.Algorithm", fragment: SampleBatch) -> None:
        """After each sample, with the postprocessed fragment [T, N, ...] in the environment's terms."""

    def on_episode_end(self, algorithm: "tfrl.Algorithm", episode: Episode) -> None:
        """Once for each episode of training, after the sample in which it ended."""

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: dict[str, Any]) -> None:
        """After each iteration. What it logs joins the result before that is written."""


def listens(callback: Callback, name: str) -> bool:
    """Whether a callback has a method of its own for an event, which can be called as the base's is."""
    if getattr(method := getattr(callback, name), "__func__", None) is getattr(Callback, name):
        return False
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        wanted = ", ".join(inspect.signature(getattr(Callback, name)).parameters)
        warnings.warn(f"{type(callback).__name__}.{name} is never called: it must take ({wanted}).", stacklevel=2)
        return False
    return True


def warn_of_unknown_events(callback: Callback) -> None:
    known = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(callback):
        if name.startswith("on_") and name not in known and callable(getattr(type(callback), name, None)):
            warnings.warn(f"{type(callback).__name__}.{name} is never called. {suggest(name, known)}", stacklevel=2)


class Evaluate(Callback):
    """Evaluates every `every` steps or iterations, logging under "evaluation". `best_path` keeps the best."""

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
        self._every, self._episodes = _COUNT.check(every, "every"), _COUNT.check(episodes, "episodes")
        self._best_path, self._seed = best_path, seed
        self._unit = Option(None, kind=Literal["steps", "iterations"]).check(unit, "unit")
        longest = _COUNT.check(max_episode_steps, "max_episode_steps")
        self._limit = {} if longest is None else {"max_episode_steps": longest}  # A user's `evaluate` may not take it.
        if best_path is not None:
            check_replaceable(best_path)

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: dict[str, Any]) -> None:
        metrics, now = algorithm.metrics, algorithm.env_steps
        # Kept in the metrics, and so in checkpoints: a resumed run does not replace a better "best".
        is_due = now // self._every > metrics.peek(("evaluation", "env_steps"), 0) // self._every
        if not (is_due if self._unit == "steps" else algorithm.iteration % self._every == 0):
            return
        mean = algorithm.evaluate(self._episodes, self._seed, **self._limit).mean_return
        best = metrics.peek(("evaluation", "best_return_mean"), -math.inf)
        for name, value in (
            ("env_steps", now),
            ("episode_return_mean", mean),
            ("best_return_mean", max(best, mean)),
        ):
            metrics.log_value(("evaluation", name), value, reduce="max", window=1)
        if mean > best and self._best_path is not None:
            algorithm.save(self._best_path)


class EarlyStopping(Callback):
    """Stops when a metric reaches `target`, or has not risen for `patience` steps.

    By default the metric is the mean return: that of an `Evaluate` if one is among the callbacks (put it
    first), and otherwise that of training. With `minimize`, as for a loss, it must fall instead.
    """

    def __init__(
        self,
        target: float | None = None,
        *,
        patience: int | None = None,
        key: tuple[str, ...] | None = None,
        minimize: bool = False,
    ) -> None:
        self._target = Option(None, kind=float | None if patience else float).check(target, "target")
        self._patience, self._key = _COUNT.check(patience, "patience"), key
        self._tfrl_sign = -1 if Option(None, kind=bool).check(minimize, "minimize") else 1
        self._best, self._best_at = -math.inf, 0

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: dict[str, Any]) -> None:
        evaluates = any(isinstance(each, Evaluate) for each in algorithm.running_callbacks)
        key = self._key or ("evaluation" if evaluates else "env_runners", "episode_return_mean")
        if self._key is None and key[0] not in ("evaluation", *result):
            raise ConfigError(
                "Learning from data plays no episodes, so EarlyStopping needs an Evaluate before it, or a key, as in "
                'key=("held_out", "total_loss"), minimize=True.'
            )
        value = algorithm.metrics.peek(key, math.nan) if key[0] == "evaluation" else algorithm.metrics.peek(key)
        if math.isnan(value := self._tfrl_sign * value):
            return
        if value > self._best:
            self._best, self._best_at = value, algorithm.env_steps
        is_stale = self._patience is not None and algorithm.env_steps - self._best_at >= self._patience
        if is_stale or (self._target is not None and value >= self._tfrl_sign * self._target):
            algorithm.stop()


class InfoMetrics(Callback):
    """Logs the mean of the last `window` values of each named number in `info`, under "info"."""

    def __init__(self, *keys: str, window: int = 100, at_episode_end: bool = False) -> None:
        self._keys, self._window, self._at_episode_end = keys, _COUNT.check(window, "window"), at_episode_end

    def on_sample(self, algorithm: "tfrl.Algorithm", fragment: SampleBatch) -> None:
        if "infos" not in fragment:
            return
        wanted = fragment["terminateds"] | fragment["truncateds"] if self._at_episode_end else fragment["loss_mask"]
        for info in fragment["infos"][wanted]:
            for key in self._keys or [key for key in info if isinstance(info[key], numbers.Real | np.bool_)]:
                if key in info:
                    algorithm.metrics.log_value(("info", key), info[key], window=self._window)
