"""What `tfrl.callbacks` offers."""

import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

import tfrl
from tfrl.config import Option
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, suggest
from tfrl.metrics import Results
from tfrl.runners.episodes import Episode
from tfrl.storage.checkpoint import check_replaceable
from tfrl.storage.paths import PathLike
from tfrl.storage.state import State

_COUNT = Option(None, kind=int | None, low=1)


class Callback:
    """Override any of its methods. Each may log to `algorithm.metrics`, and call `algorithm.stop()`."""

    def on_sample(self, algorithm: "tfrl.Algorithm", fragment: SampleBatch) -> None:
        """After each sample, with the postprocessed fragment [T, N, ...] in the environment's terms."""

    def on_episode_end(self, algorithm: "tfrl.Algorithm", episode: Episode) -> None:
        """Once for each episode of training, after the sample in which it ended."""

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        """After each iteration. What it logs joins the result before that is written."""

    def get_state(self) -> State:
        """Gives what the algorithm's checkpoints are to hold of it, as a dict that nests JSON values and arrays."""
        return {}

    def set_state(self, state: State) -> None:
        """Takes that back, when a resumed run is first given a callback of this class."""


def listens(callback: Callback, event: str) -> bool:
    """Whether a callback has a method of its own for an event. With none that does, a compiled loop need not stop."""
    return getattr(getattr(callback, event), "__func__", None) is not getattr(Callback, event)


class Callbacks:
    """An algorithm's callbacks: its config's, and those of the `learn` that is running.

    Each one's state is saved under its class's name and its place among those of that class.
    """

    def __init__(self, attached: Iterable[object]) -> None:
        self._attached = [each() if isinstance(each, type) else each for each in attached]
        self.running: list[Callback] = []
        self._latest: dict[str, Callback] = {}  # Also of a `learn` that has returned.
        self._unclaimed: State = {}  # From a checkpoint, for callbacks that have yet to be given.

    def use(self, given: list[Callback], check: Callable[[list[Callback]], None]) -> None:
        """Makes `given` run after the config's, once `check` has passed those that were not running."""
        callbacks = [each for each in (*self._attached, *given) if isinstance(each, Callback)]
        if len(callbacks) < len(self._attached) + len(given):
            raise ConfigError(f"callbacks must be instances of tfrl.callbacks.Callback, not {given!r}.")
        check(new := callbacks[len(self._attached) if self.running else 0 :])
        for callback in new:
            _check_events(callback)
        self.running = callbacks
        self._claim_states()

    def _claim_states(self) -> None:
        for index, callback in enumerate(self.running):
            place = sum(type(each) is type(callback) for each in self.running[:index])
            self._latest[key := f"{type(callback).__name__} {place}"] = callback
            if key in self._unclaimed:
                callback.set_state(self._unclaimed.pop(key))

    def listeners(self, event: str, algorithm: object) -> list[Callable[..., None]]:
        return [functools.partial(getattr(each, event), algorithm) for each in self.running if listens(each, event)]

    def get_state(self) -> State:
        states = {key: callback.get_state() for key, callback in self._latest.items()}
        return {key: state for key, state in states.items() if state} | self._unclaimed

    def set_state(self, state: State) -> None:
        self._unclaimed = dict(state)
        self._claim_states()


def _check_events(callback: Callback) -> None:
    known, owner = [name for name in vars(Callback) if name.startswith("on_")], type(callback).__name__
    for name in dir(callback):
        if name.startswith("on_") and name not in known and callable(getattr(type(callback), name, None)):
            warnings.warn(f"{owner}.{name} is never called. {suggest(name, known)}", stacklevel=2)
    for name in known:
        try:
            inspect.signature(getattr(callback, name)).bind(None, None)
        except TypeError:
            wanted = ", ".join(inspect.signature(getattr(Callback, name)).parameters)
            raise ConfigError(f"{owner}.{name} must take ({wanted}).") from None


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
        self._longest = _COUNT.check(max_episode_steps, "max_episode_steps")
        if best_path is not None:
            check_replaceable(best_path)

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        metrics, now = algorithm.metrics, algorithm.env_steps
        # Kept in the metrics, and so in checkpoints: a resumed run does not replace a better "best".
        is_due = now // self._every > metrics.peek(("evaluation", "env_steps"), 0) // self._every
        if not (is_due if self._unit == "steps" else algorithm.iteration % self._every == 0):
            return
        mean = algorithm.evaluate(self._episodes, self._seed, max_episode_steps=self._longest).mean_return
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
        self._sign = -1 if Option(None, kind=bool).check(minimize, "minimize") else 1
        self._best, self._best_at = -math.inf, 0

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        evaluates = any(isinstance(each, Evaluate) for each in algorithm.running_callbacks)
        key = self._key or ("evaluation" if evaluates else "env_runners", "episode_return_mean")
        if self._key is None and key[0] not in ("evaluation", *result):
            raise ConfigError(
                "Learning from data plays no episodes, so EarlyStopping needs an Evaluate before it, or a key, as in "
                'key=("held_out", "total_loss"), minimize=True.'
            )
        value = algorithm.metrics.peek(key, math.nan) if key[0] == "evaluation" else algorithm.metrics.peek(key)
        if math.isnan(value := self._sign * value):
            return
        if value > self._best:
            self._best, self._best_at = value, algorithm.env_steps
        is_stale = self._patience is not None and algorithm.env_steps - self._best_at >= self._patience
        if is_stale or (self._target is not None and value >= self._sign * self._target):
            algorithm.stop()

    def get_state(self) -> State:
        return {"best": self._best, "best_at": self._best_at}

    def set_state(self, state: State) -> None:
        self._best, self._best_at = state["best"], state["best_at"]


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
