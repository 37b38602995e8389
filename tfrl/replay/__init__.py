"""Replay, in NumPy alone so that a shard's process stays light. A trainer knows it through two interfaces."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from tfrl.nests import Columns
from tfrl.storage.state import Array


class Adder(Protocol):
    """Turns fragments [T, N, ...] into the rows [B, ...] that a replay stores, such as n-step sums or episodes."""

    def push(self, fragment: Columns) -> Columns | None:
        """Gives the rows that a fragment completes, if any. It goes on from the last fragment, or follows a `flush`."""

    def waiting(self) -> Columns | None:
        """Gives the incomplete rows as they stand, for a checkpoint. They go on waiting."""

    def flush(self) -> Columns | None:
        """Gives the incomplete rows and forgets them, because the environments have been reset."""


class Replay(Protocol):
    """Stores rows and draws from them. `ReplayBuffer` is the usual one, whose `sample` a subclass may override."""

    def __len__(self) -> int:
        """How many rows it holds."""

    @property
    def can_sample(self) -> bool:
        """Whether there is anything to draw."""

    def add(self, rows: Columns) -> None:
        """Stores what an `Adder` gave: by default a fragment's columns as rows [B, ...], and their `discounts`."""

    def sample(self, num_rows: int, beta: float = 0.0) -> Columns:
        """Draws rows for one or more updates. With priorities it adds `row_ids`, and `weights` under `beta`."""

    def update_priorities(self, row_ids: np.ndarray, td_errors: np.ndarray) -> None:
        """Takes the errors of the rows that were drawn. It is called only with `prioritized_replay`."""

    def get_state(self) -> Mapping[str, np.ndarray]:
        """Gives all that a checkpoint must hold, as named arrays."""

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Takes that back. A large array may still lie in its file: `array[:]` reads all of one that has an axis."""
