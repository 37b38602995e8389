"""Which arms have been removed, and which were added lately and are still on trial."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

KEY = "roster"
# An arm's entries: whether it is removed; and of its trial, the rows left, the rows had, and what those fell short by.
_REMOVED, _LEFT, _HAD, _SHORTFALL = range(4)
_CLEARLY = 4.0  # Standard errors.


class Roster:
    """Its masks are None while they would be all true or all false, so a trace holds for one `kind` only."""

    def __init__(self, arms: int) -> None:
        self._entries = np.zeros((arms, 4))
        self._flags: tf.Variable | None = None  # [2, K]: available, on trial.
        self.kind = (False, False)  # Whether any is removed, and whether any is on trial.

    @property
    def is_removed(self) -> np.ndarray:
        return self._entries[:, _REMOVED] > 0

    @property
    def is_on_trial(self) -> np.ndarray:
        return self._entries[:, _LEFT] > 0

    def available(self) -> tf.Tensor | None:
        """[K], bool."""
        return self._flags[0] > 0 if self._flags is not None and self.kind[0] else None

    def on_trial(self) -> tf.Tensor | None:
        """[K], 1 or 0."""
        return self._flags[1] if self._flags is not None and self.kind[1] else None

    def resize(self, arms: int) -> None:
        self._entries = np.concatenate([self._entries, np.zeros((arms, 4))])[:arms]
        self._publish()

    def set_removed(self, arm: int, is_removed: bool) -> None:
        self._entries[arm] = [is_removed, 0, 0, 0]
        self._publish()

    def start_trial(self, arms: np.ndarray, rows: float) -> None:
        self._entries[arms, _LEFT] = rows
        self._publish()

    def count(self, arms: np.ndarray, shortfalls: np.ndarray) -> None:
        """Notes rows of zero-based `arms`, whose rewards were below the usual one by `shortfalls` typical errors.

        A trial ends when its rows are in, or sooner if it is clearly costing something.
        """
        entries, was_on_trial = self._entries, self.is_on_trial
        rows, short = (np.bincount(arms, each, len(entries)) for each in (None, shortfalls))
        entries[was_on_trial, _LEFT:] += np.column_stack([-rows, rows, short])[was_on_trial]
        is_over = (entries[:, _LEFT] <= 0) | (entries[:, _SHORTFALL] > _CLEARLY * np.sqrt(entries[:, _HAD] + 10))
        entries[is_over, _LEFT:] = 0
        if (is_over & was_on_trial).any():
            self._publish()

    def _publish(self) -> None:
        self.kind = (bool(self.is_removed.any()), bool(self.is_on_trial.any()))
        flags = np.array([~self.is_removed, self.is_on_trial], np.float64)
        if self._flags is not None and self._flags.shape == flags.shape:
            self._flags.assign(flags)
        elif any(self.kind):
            self._flags = tf.Variable(flags, trainable=False)

    def get_state(self) -> dict[str, np.ndarray]:
        return {KEY: self._entries.copy()} if any(self.kind) else {}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes its own entry of `state`, once it has as many arms as that."""
        self._entries = np.array(state.get(KEY, 0 * self._entries), np.float64).reshape(self._entries.shape)
        self._publish()


def count_removed(state: Mapping[str, np.ndarray]) -> int:
    return int(np.count_nonzero(state[KEY][:, _REMOVED])) if KEY in state else 0
