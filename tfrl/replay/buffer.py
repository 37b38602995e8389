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
    """A store of the newest rows of experience, from which it draws random batches, with replacement.

    Rows are a dict of columns, each an array `[B, ...]` or dicts and tuples of those. `len(replay)` counts them.

    Args:
        capacity: How many rows it holds. New ones then replace the oldest.
        alpha: 0 draws evenly. Above 0, a row is drawn in proportion to `priority ** alpha` (Schaul et al. 2016,
            "Prioritized Experience Replay").
        epsilon: The least priority, so that every row can be drawn.
        seed: Seeds the draws.

    Example:
        ```python
        replay = tfrl.ReplayBuffer(10_000, alpha=0.6, seed=0)
        replay.add({"obs": np.zeros((100, 4), np.float32), "rewards": np.ones(100, np.float32)})
        batch = replay.sample(32, beta=0.4)
        replay.update_priorities(batch["row_ids"], td_errors=np.ones(32))
        ```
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
        """Allocates the memory now, which the first `add` would otherwise do. That `add` still settles the columns.

        Args:
            example_rows: Rows `[B, ...]` like those to come.

        Raises:
            ConfigError: If a full buffer would not fit in this machine's memory.
        """
        if not len(self):
            leaves, _ = leaves_of(columns := stored_part(example_rows))
            self._table, self._tree = self._allocate(nests.unflatten_as(columns, list(range(len(leaves)))), leaves)

    def add(self, rows: Rows, priorities: np.ndarray | None = None) -> None:
        """Stores rows, over the oldest once it is full. An error leaves the buffer unchanged.

        Args:
            rows: Rows `[B, ...]` with the same columns each time. Or a fragment with a `loss_mask` `[T, N]`, whose
                real steps are stored.
            priorities: `[B]` or `[T, N]`. They count by their magnitude, and as at least `epsilon`. A row with none, or
                with one that is not finite, gets the largest so far.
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

        Args:
            num_rows: How many.
            beta: How far `weights` correct for drawing by priority, from 0 (not at all) to 1 (fully).

        Returns:
            The rows, with the column `row_ids`, and with priorities also `weights`, which are at most 1.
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
        """Sets priorities to `|td_errors| + epsilon`. It skips overwritten rows and errors that are not finite.

        Args:
            row_ids: That column of a `sample`.
            td_errors: Each row's error, such as the "td_error" of `learn_on_batch`.
        """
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
        """Gives a copy of the stored rows, oldest first.

        Args:
            index: A slice or an array of places in that order. By default all.
        """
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
        """Replaces the contents with a copy of saved ones, or of their newest rows if they do not fit.

        Args:
            state: What `get_state` gave.
        """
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
        """Makes a buffer that was given saved rows through `add` the same as one that loaded their state.

        Args:
            header: The saved buffer's counters and random state.
        """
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
