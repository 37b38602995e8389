"""`Callback`, and `Callbacks`, which calls those of an algorithm and keeps their state."""

import functools
import inspect
from collections.abc import Callable, Iterable

import tfrl
from tfrl import registry
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, suggest
from tfrl.metrics import Results
from tfrl.runners.episodes import Episode
from tfrl.storage.state import State


class Callback:
    """The base class of callbacks, which watch or steer a run. Give them to `learn(callbacks=[...])`.

    Override any of its methods. Each may log to `algorithm.metrics`, and call `algorithm.stop()`. Any other method
    whose name begins with `on_` is refused as a misspelling, unless the callback calls it itself.

    Example:
        ```python
        class CountFalls(tfrl.callbacks.Callback):
            def on_episode_end(self, algorithm, episode):
                algorithm.metrics.log_value("falls", episode.terminated, reduce="sum")

        tfrl.PPO("CartPole-v1").learn(2_000, callbacks=[CountFalls()])
        ```
    """

    def on_sample(self, algorithm: "tfrl.Algorithm", fragment: SampleBatch) -> None:
        """Is called after each sample.

        Args:
            algorithm: The run.
            fragment: The postprocessed steps, `[T, N, ...]` for T steps of N environments, in the environment's units.
        """

    def on_episode_end(self, algorithm: "tfrl.Algorithm", episode: Episode) -> None:
        """Is called once for each episode of training, after the sample in which it ended.

        Args:
            algorithm: The run.
            episode: Its return, length and last `info`.
        """

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        """Is called after each iteration. What it logs joins the result before that is written.

        Args:
            algorithm: The run.
            result: The iteration's metrics so far, as a nested dict.
        """

    def get_state(self) -> State:
        """Gives what the algorithm's checkpoints are to hold of it, as a dict that nests JSON values and arrays."""
        return {}

    def set_state(self, state: State) -> None:
        """Restores the callback, when a resumed run is first given one of this class.

        Args:
            state: What `get_state` gave.
        """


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
    for name in {name for name in dir(callback) if name.startswith("on_")} - {
        *known,
        *registry.names_used(type(callback)),
    }:
        if callable(getattr(type(callback), name, None)):
            raise ConfigError(f"{owner}.{name} would never be called. {suggest(name, known)}")
    for name in known:
        try:
            inspect.signature(getattr(callback, name)).bind(None, None)
        except TypeError:
            wanted = ", ".join(inspect.signature(getattr(Callback, name)).parameters)
            raise ConfigError(f"{owner}.{name} must take ({wanted}).") from None
