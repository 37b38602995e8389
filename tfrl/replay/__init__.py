"""Replay, in NumPy alone so that a shard's process stays light. A trainer knows it through two interfaces."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from tfrl.nests import Columns
from tfrl.storage.state import Array


class Adder(Protocol):
    """The interface that turns fragments `[T, N, ...]` into the rows `[B, ...]` that a replay stores.

    The built-in ones sum n-step returns or gather episodes. Give your own from `OffPolicyTrainer.build_adder`.
    """

    def push(self, fragment: Columns) -> Columns | None:
        """Gives the rows that a fragment completes, or None.

        Args:
            fragment: New steps `[T, N, ...]`. They go on from the last fragment, unless `flush` came in between.
        """

    def waiting(self) -> Columns | None:
        """Gives the incomplete rows as they stand, for a checkpoint. They go on waiting."""

    def flush(self) -> Columns | None:
        """Gives the incomplete rows and forgets them, because the environments have been reset."""


class Replay(Protocol):
    """The interface of what stores rows and draws from them. Give your own from `OffPolicyTrainer.build_replay`.

    It is often enough to subclass `ReplayBuffer` and override `sample`. A run with any other replay resumes under
    another `gamma` or `clip_rewards` only with `keep_replay=False`.
    """

    def __len__(self) -> int:
        """How many rows it holds."""

    @property
    def can_sample(self) -> bool:
        """Whether there is anything to draw."""

    def add(self, rows: Columns) -> None:
        """Stores rows.

        Args:
            rows: What an `Adder` gave. By default that is a fragment's columns as `[B, ...]`, and their `discounts`.
        """

    def sample(self, num_rows: int, beta: float = 0.0) -> Columns:
        """Draws rows for one or more updates. With priorities it adds the columns `row_ids` and `weights`.

        Args:
            num_rows: How many.
            beta: The exponent on the importance weights.
        """

    def update_priorities(self, row_ids: np.ndarray, td_errors: np.ndarray) -> None:
        """Takes the errors of rows that were drawn. It is called only with `prioritized_replay`.

        Args:
            row_ids: That column of the draw.
            td_errors: Each row's error.
        """

    def get_state(self) -> Mapping[str, np.ndarray]:
        """Gives all that a checkpoint must hold, as named arrays. That includes any random stream."""

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Replaces the contents with those of a checkpoint.

        Args:
            state: What `get_state` gave. A large array may still lie in its file, and `array[:]` reads it.
        """
