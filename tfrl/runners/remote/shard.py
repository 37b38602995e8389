"""`Shard`: one part of Ape-X's replay. Its process never loads TensorFlow."""

import functools
from collections.abc import Callable

import numpy as np

from tfrl.nests import Columns
from tfrl.replay.buffer import ReplayBuffer, Rows
from tfrl.storage.state import PIECE_BYTES, Json

_ID_BITS = 40  # A row's id is its shard's serial number, then this many bits of its place in that shard.

Priorities = list[tuple[np.ndarray, np.ndarray]]  # (row ids [B], TD errors [B]) of each run of updates.
Layout = tuple[tuple[int, ...], np.dtype]


class Shard:
    """A replay buffer whose row ids no other shard has, or ever had."""

    def __init__(
        self,
        serial: int,
        capacity: int,
        alpha: float,
        epsilon: float,
        seed: int,
        buffer_class: Callable[..., ReplayBuffer] = ReplayBuffer,
    ) -> None:
        self._new_buffer = functools.partial(buffer_class, capacity, alpha=alpha, epsilon=epsilon, seed=seed)
        self.start_over(serial)

    def _size(self) -> int:
        """The size to report: 0 until a draw can succeed, since the learner asks any shard that has rows."""
        return len(self._buffer) if self._buffer.can_sample else 0

    def add(self, rows: Rows, priorities: np.ndarray | None) -> int:
        """Stores rows, and returns how many it now holds."""
        self._buffer.add(rows, priorities)
        return self._size()

    def update(self, priorities: Priorities) -> int:
        """Sets priorities, except those of rows that are overwritten or another shard's. Returns its size."""
        for ids, errors in priorities:
            self._buffer.update_priorities(ids - (self._serial << _ID_BITS), errors)
        return self._size()

    def sample(self, priorities: Priorities, num_rows: int, beta: float) -> Columns:
        self.update(priorities)
        rows = self._buffer.sample(num_rows, beta)
        rows["row_ids"] += self._serial << _ID_BITS
        return rows

    def get_state(self, priorities: Priorities) -> dict[str, np.ndarray]:
        self.update(priorities)
        return self._buffer.get_state()

    # A state travels in pieces, so that neither side holds a second copy of it.

    def outline(self, priorities: Priorities) -> tuple[int, dict[str, np.ndarray | Layout]]:
        """(how many rows were ever added; each array of the state if it is small, and otherwise its layout)."""
        state = self.get_state(priorities)
        small = {name: array.copy() for name, array in state.items() if array.nbytes <= PIECE_BYTES}
        return self._buffer.num_added, {name: (array.shape, array.dtype) for name, array in state.items()} | small

    def piece(self, num_added: int, name: str, start: int, stop: int) -> np.ndarray | None:
        """Rows of one array of the state that `outline` described. None if that is no longer the state."""
        return self._buffer.get_state()[name][start:stop] if num_added == self._buffer.num_added else None

    def start_over(self, serial: int) -> None:
        self._serial, self._buffer = serial, self._new_buffer()

    def count_on_from(self, header: Json) -> int:
        self._buffer.count_on_from(header)
        return self._size()
