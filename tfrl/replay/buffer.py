"""Uniform and prioritised experience replay, in NumPy alone."""

import math
from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.data.sample_batch import SampleBatch, to_rows
from tfrl.errors import CheckpointError, ConfigError, DataError
from tfrl.memory import machine_memory
from tfrl.nests import Nest
from tfrl.replay.frames import FRAME_OVERHEAD
from tfrl.replay.sum_tree import SumTree
from tfrl.replay.table import Leaves, SavedReplay, Table, encoded, frame_layout, leaves_of, stored_part
from tfrl.storage.state import Array, Json, pieces

Rows = Mapping[str, Nest]


class ReplayBuffer:
    """The newest `capacity` rows, drawn with replacement.

    With `alpha > 0` a row is drawn in proportion to `priority ** alpha` (Schaul et al. 2016, "Prioritized
    Experience Replay"). Rows are a dict of columns, each a nest of arrays [B, ...].
    """

    def __init__(self, capacity: int, *, alpha: float = 0.0, epsilon: float = 1e-6, seed: int | None = None) -> None:
        if capacity < 1:
            raise ConfigError(f"replay_capacity must be at least 1, not {capacity}.")
        if not (0 <= alpha < math.inf and 0 <= epsilon < math.inf):
            raise ConfigError(f"Replay's alpha and epsilon must be 0 or more, not {alpha} and {epsilon}.")
        self.capacity = int(capacity)
        self.alpha = float(alpha)
        self.epsilon = float(epsilon)
        self._rng = np.random.default_rng(seed)
        self._table: Table | None = None
        self._tree: SumTree | None = None
        self._num_added = 0
        # Row `id` lives in slot `(id - origin) % capacity`. The origin moves only when a state is loaded
        # into another capacity, so that the filled slots always start at 0.
        self._origin = 0
        self._max_priority = 0.0  # Zero until a row has had one.

    def __len__(self) -> int:
        return min(self._num_added - self._origin, self.capacity)

    @property
    def can_sample(self) -> bool:
        """Whether there is anything to draw."""
        return len(self) > 0

    @property
    def num_added(self) -> int:
        """How many rows were ever added, which is the next row's id."""
        return self._num_added

    @property
    def nbytes(self) -> int:
        """Bytes reserved for columns and priorities, plus those of the image frames stored so far."""
        return sum(part.nbytes for part in (self._table, self._tree) if part is not None)

    def reserve(self, example_rows: Rows) -> None:
        """Allocates for rows like these, or raises ConfigError. The first `add` settles the columns."""
        if not len(self):
            leaves, _ = leaves_of(columns := stored_part(example_rows))
            self._table, self._tree = self._allocate(nests.unflatten_as(columns, list(range(len(leaves)))), leaves)

    def add(self, rows: Rows, priorities: np.ndarray | None = None) -> None:
        """Stores rows, or the real steps of a fragment with a `loss_mask` [T, N], over the oldest.

        `priorities`, [B] or [T, N], count by their magnitude, and as at least epsilon. A row with none, or with one
        that is not finite, gets the largest so far. An error leaves the buffer unchanged.
        """
        if "loss_mask" in rows and np.ndim(rows["loss_mask"]) == 2:
            if priorities is not None and np.shape(priorities) == np.shape(rows["loss_mask"]):
                beside = {"loss_mask": np.asarray(rows["loss_mask"]), "priorities": np.asarray(priorities)}
                priorities = to_rows(beside, recurrent=False)["priorities"]
            rows = to_rows(nests.map_leaves(np.asarray, stored_part(rows)), recurrent=False)
        leaves, count = leaves_of(stored_part(rows))
        if priorities is not None:
            priorities = _magnitudes(priorities, count, "priorities")
        if not count:
            return
        self.reserve(rows)
        assert self._table is not None
        if count > self.capacity:
            leaves = {path: leaf[-self.capacity :] for path, leaf in leaves.items()}
        end = self._num_added + count - self._origin
        slots = np.arange(end - min(count, self.capacity), end) % self.capacity
        self._table.write(slots, leaves, len(self))
        self._num_added += count
        if self._tree is None:
            return
        largest = self._max_priority or 1.0
        if priorities is None:
            self._max_priority = largest
            self._tree.set(slots, largest)
        else:
            priorities = np.where(np.isfinite(priorities), np.maximum(priorities, self.epsilon), largest)
            self._max_priority = max(self._max_priority, float(priorities.max()))
            self._tree.set(slots, priorities[-self.capacity :])

    def sample(self, num_rows: int, beta: float = 0.0) -> SampleBatch:
        """Draws rows independently, so any slice of them is itself a fair sample.

        Sets the column `row_ids` and, if prioritised, `weights`, whose largest possible value is 1.
        """
        slots = self._draw_slots(num_rows)
        assert self._table is not None
        rows = SampleBatch(self._table.read(slots))
        rows["row_ids"] = self._ids(slots)
        if self._tree is not None:
            rows["weights"] = self._tree.weights(slots, beta)
        return rows

    def _draw_slots(self, count: int) -> np.ndarray:
        if not len(self):
            raise DataError("The replay buffer is empty, so there is nothing to sample.")
        if self._tree is None:
            return (self._rng.random(count) * len(self)).astype(np.int64)  # Faster than `integers`.
        return self._tree.draw(count, self._rng)

    @property
    def _oldest(self) -> int:
        return self._num_added - len(self)

    def _ids(self, slots: np.ndarray) -> np.ndarray:
        oldest = self._oldest
        return (slots + (self._origin - oldest)) % self.capacity + oldest

    def _slots(self, ids: np.ndarray) -> np.ndarray:
        return (ids - self._origin) % self.capacity

    def _read(self, ids: np.ndarray, *keys: str) -> Nest:
        assert self._table is not None
        return self._table.read_part(self._slots(ids), keys)

    def update_priorities(self, row_ids: np.ndarray, td_errors: np.ndarray) -> None:
        """Sets priorities to `|td_errors| + epsilon`, skipping overwritten rows and non-finite errors."""
        if self._tree is None:
            return
        ids = np.asarray(row_ids, np.int64).ravel()
        priorities = _magnitudes(td_errors, len(ids), "td_errors") + self.epsilon
        keep = (ids >= self._num_added - len(self)) & (ids < self._num_added) & np.isfinite(priorities)
        ids, priorities = ids[keep], priorities[keep]
        if len(ids):
            self._max_priority = max(self._max_priority, float(priorities.max()))
            self._tree.set(self._slots(ids), priorities)

    def probabilities(self) -> np.ndarray:
        """The chance that one draw gives each stored row, oldest first."""
        size = len(self)
        if self._tree is None:
            return np.ones(size) / size
        ids = np.arange(self._num_added - size, self._num_added)
        return self._tree.probabilities(self._slots(ids))

    def rows(self, index: slice | np.ndarray = slice(None)) -> SampleBatch:
        """A copy of the stored rows, oldest first, or of those at `index` in that order."""
        ids = np.arange(self._num_added - len(self), self._num_added)[index]
        return SampleBatch({} if self._table is None else self._table.read(self._slots(ids)))

    def get_state(self) -> dict[str, np.ndarray]:
        """Everything, as plain arrays. Most are views: write them out before the buffer next changes."""
        header: Json = {
            "capacity": self.capacity,
            "num_added": self._num_added,
            "origin": self._origin,
            "max_priority": self._max_priority,
            "rng": self._rng.bit_generator.state,
        }
        state: dict[str, np.ndarray] = {}
        if self._table is not None and len(self):
            header["table"], state = self._table.get_state(len(self))
            if self._tree is not None:
                state["priorities"] = self._tree.priorities[: len(self)]
        return {"header": encoded(header), **state}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Replaces the contents with a copy of `state`, or of its newest rows if it does not fit."""
        try:
            self._restore(SavedReplay(state))
        except (CheckpointError, ConfigError):
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"The saved replay buffer is incomplete or damaged: {error!r}.") from error

    def _restore(self, saved: SavedReplay) -> None:
        table, tree, runs = None, None, saved.slots(self.capacity)
        if len(saved):
            table, tree = self._allocate(*Table.saved_layout(saved.header["table"]))
            table.load(saved.header["table"], saved.state, runs)
        filled = 0
        # Setting a priority takes some ten numbers of scratch space.
        for piece in (piece for run in runs for piece in pieces(run, 80)):
            slots, priorities = np.arange(filled, filled := filled + piece.stop - piece.start), saved.priorities(piece)
            if tree is not None:
                tree.set(slots, 1.0 if priorities is None else priorities)
        self._take_counters(saved.header, filled)
        self._table, self._tree = table, tree

    def count_on_from(self, header: Json) -> None:
        """Makes a buffer that was given a `SavedReplay`'s `batches` the same as one that loaded its state."""
        self._take_counters(header, len(self))

    def _take_counters(self, header: Json, size: int) -> None:
        num_added, max_priority = header["num_added"], header["max_priority"]
        origin = header["origin"] if header["capacity"] == self.capacity else num_added - size
        if "rng" in header:
            self._rng.bit_generator.state = header["rng"]
        self._num_added, self._origin = num_added, origin
        self._max_priority = max_priority or float(bool(size and self.alpha))

    def _allocate(self, skeleton: Nest, leaves: Leaves) -> tuple[Table, SumTree | None]:
        _check_size(self.capacity, _row_bytes(leaves) + (SumTree.BYTES_PER_SLOT if self.alpha else 0))
        tree = SumTree(self.capacity, self.alpha) if self.alpha else None
        return self._new_table(skeleton, leaves), tree

    def _new_table(self, skeleton: Nest, leaves: Leaves) -> Table:
        return Table(self.capacity, skeleton, leaves)


def check_fits(capacity: int, example_rows: Rows) -> None:
    """Raises ConfigError if `capacity` rows like these [B, ...] exceed this machine's memory."""
    _check_size(capacity, _row_bytes(leaves_of(stored_part(example_rows))[0]))


def _check_size(capacity: int, row_bytes: int) -> None:
    limit, _ = machine_memory()
    if capacity * row_bytes > limit:
        raise ConfigError(
            f"replay_capacity={capacity:,} needs {capacity * row_bytes / 1e9:,.1f} GB ({row_bytes:,} bytes a "
            f"row), but this machine has {limit / 1e9:,.1f} GB of memory. Lower replay_capacity to well "
            f"under {int(limit // row_bytes):,}."
        )


def _row_bytes(leaves: Leaves) -> int:
    """What one row takes, supposing that each step brings one new picture."""
    total, pictures = 0, {}
    for path, leaf in leaves.items():
        if layout := frame_layout(path, leaf):
            total += 8 * layout.count
            # Keyed without the column, as obs and new_obs show the same pictures.
            pictures[path[1:]] = layout.frames_per_step * (layout.frame_bytes + FRAME_OVERHEAD)
        else:
            total += math.prod(leaf.shape[1:]) * leaf.itemsize
    return total + sum(pictures.values())


def _magnitudes(values: np.ndarray, count: int, name: str) -> np.ndarray:
    flat = np.abs(np.asarray(values, np.float64)).ravel()
    if len(flat) != count:
        raise DataError(f"Replay needs one of {name} for each of {count} rows, but got {len(flat)}.")
    return flat
