"""`Shard`: one part of Ape-X's replay. Its process never loads TensorFlow."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.replay.buffer import ReplayBuffer, Rows

_ID_BITS = 40  # A row's id is its shard's serial number, then this many bits of its place in that shard.
_ROWS_AT_ONCE = 1024  # Rows share their image frames only while they are stored.

Priorities = list[tuple[np.ndarray, np.ndarray]]  # (row ids [B], TD errors [B]) of each run of updates.


class Shard:
    """A replay buffer whose row ids no other shard has, or ever had."""

    def __init__(self, serial: int, capacity: int, alpha: float, epsilon: float, seed: int) -> None:
        self._serial = serial
        self._buffer = ReplayBuffer(capacity, alpha=alpha, epsilon=epsilon, seed=seed)

    def add(self, rows: Rows, priorities: np.ndarray | None) -> int:
        """Returns how many rows it now holds."""
        self._buffer.add(rows, priorities)
        return len(self._buffer)

    def update(self, priorities: Priorities) -> int:
        """Sets priorities, except those of rows that are overwritten or another shard's. Returns its size."""
        for ids, errors in priorities:
            self._buffer.update_priorities(ids - (self._serial << _ID_BITS), errors)
        return len(self._buffer)

    def sample(self, priorities: Priorities, num_rows: int, beta: float) -> dict[str, Any]:
        self.update(priorities)
        rows = self._buffer.sample(num_rows, beta)
        rows["row_ids"] += self._serial << _ID_BITS
        return rows

    def get_state(self, priorities: Priorities) -> dict[str, np.ndarray]:
        self.update(priorities)
        return self._buffer.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> int:
        """Returns its size."""
        self._buffer.set_state(state)
        return len(self._buffer)

    def renumber(self, serial: int) -> None:
        self._serial = serial

    def take_share(self, state: Mapping[str, np.ndarray], first: int, stride: int) -> int:
        """Adds every `stride`th row of a saved shard, with its priority. Returns its size."""
        # In a buffer of another capacity, the slots run from the oldest row to the newest.
        saved = ReplayBuffer(json.loads(state["header"].tobytes())["capacity"] + 1, alpha=self._buffer.alpha)
        saved.set_state(state)
        priorities, slots = saved.get_state().get("priorities"), np.arange(first, len(saved), stride)
        for start in range(0, len(slots), _ROWS_AT_ONCE):
            part = slots[start : start + _ROWS_AT_ONCE]
            self._buffer.add(saved.rows(part), None if priorities is None else priorities[part])
        return len(self._buffer)
