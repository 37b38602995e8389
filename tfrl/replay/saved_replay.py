"""`SavedReplay`: the state of a replay buffer, read a piece at a time."""

import json
from collections.abc import Iterator, Mapping

import numpy as np

from tfrl.errors import CheckpointError
from tfrl.nests import Columns
from tfrl.replay.table import Table
from tfrl.storage.state import Array, Arrays, Json, pieces, row_bytes


def encoded(header: Json) -> np.ndarray:
    return np.frombuffer(json.dumps(header).encode(), np.uint8)


class SavedReplay:
    """What `ReplayBuffer.get_state` gave. Its arrays may still lie in a file."""

    def __init__(self, state: Mapping[str, Array]) -> None:
        self.state: Arrays = dict(state)
        try:
            self.header: Json = json.loads(state["header"][:].tobytes())
            self._size = min(self.header["num_added"] - self.header["origin"], self.header["capacity"])
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"The saved replay buffer is incomplete or damaged: {error!r}.") from error

    def __len__(self) -> int:
        return self._size

    def slots(self, capacity: int | None) -> list[range]:
        """The saved slots that fill a buffer of `capacity`, in the order of its own. None: all, oldest first."""
        if capacity == self.header["capacity"]:
            return [range(self._size)]  # Rows keep their slots, so the same draws give the same rows.
        size = min(self._size, capacity or self._size)
        first = (self.header["num_added"] - size - self.header["origin"]) % self.header["capacity"]
        wrapped = max(first + size - self.header["capacity"], 0)
        return [range(first, first + size - wrapped), range(wrapped)]

    def priorities(self, slots: slice) -> np.ndarray | None:
        return self.state["priorities"][slots] if "priorities" in self.state else None

    def batches(self, capacity: int | None) -> Iterator[tuple[Columns, np.ndarray | None]]:
        """(rows, their priorities) for all of `slots(capacity)`."""
        if not self._size:
            return
        skeleton, leaves = Table.saved_layout(self.header["table"])
        for run in self.slots(capacity):
            for piece in pieces(run, sum(map(row_bytes, leaves.values()))):
                table = Table(count := piece.stop - piece.start, skeleton, leaves)
                table.load(self.header["table"], self.state, [range(piece.start, piece.stop)])
                yield table.read(np.arange(count)), self.priorities(piece)

    def set_discounts(self, gamma: float) -> None:
        """For rows of single steps, whose rewards do not depend on it."""
        for index, (path, _, dtype) in enumerate(self.header["table"]["specs"] if self._size else ()):
            if path == ["discounts"]:
                # A view of one number, which takes no memory.
                self.state[f"leaf_{index}"] = np.broadcast_to(np.array(gamma, dtype), self._size)

    def forget_random_state(self) -> None:
        self.header.pop("rng", None)
        self.state["header"] = encoded(self.header)
