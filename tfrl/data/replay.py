"""Uniform and prioritised experience replay, in NumPy alone."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.data.frames import FRAME_OVERHEAD, FrameLayout, FramePool
from tfrl.data.memory import machine_memory
from tfrl.data.sum_tree import SumTree
from tfrl.errors import CheckpointError, ConfigError, DataError

Rows = Mapping[str, Any]
_Path = tuple[Any, ...]  # A column's name, then the keys down to one array of its nest.
_Leaves = dict[_Path, np.ndarray]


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
        self._table: _Table | None = None
        self._tree: SumTree | None = None
        self._num_added = 0
        # Row `id` lives in slot `(id - origin) % capacity`. The origin moves only when a state is loaded
        # into another capacity, so that the filled slots always start at 0.
        self._origin = 0
        self._max_priority = 0.0  # Zero until a row has had one.

    def __len__(self) -> int:
        return min(self._num_added - self._origin, self.capacity)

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
            leaves, _ = _flatten_rows(example_rows)
            self._table, self._tree = self._allocate(_outline_rows(example_rows), leaves)

    def add(self, rows: Rows, priorities: np.ndarray | None = None) -> None:
        """Stores rows over the oldest. An error leaves the buffer unchanged.

        `priorities` [B] count by their magnitude, and as at least epsilon. A row with none, or with one
        that is not finite, gets the largest so far.
        """
        leaves, count = _flatten_rows(rows)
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

    def sample(self, num_rows: int, beta: float = 0.0) -> dict[str, Any]:
        """Draws rows independently, so any slice of them is itself a fair sample.

        Sets the column `row_ids` and, if prioritised, `weights`, whose largest possible value is 1.
        """
        size = len(self)
        if self._table is None or not size:
            raise DataError("The replay buffer is empty, so there is nothing to sample.")
        if self._tree is None:
            slots = (self._rng.random(num_rows) * size).astype(np.int64)  # Faster than `integers`.
        else:
            slots = self._tree.draw(num_rows, self._rng)
        rows = self._table.read(slots)
        oldest = self._num_added - size
        rows["row_ids"] = (slots + (self._origin - oldest)) % self.capacity + oldest
        if self._tree is not None:
            rows["weights"] = self._tree.weights(slots, beta)
        return rows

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
            self._tree.set((ids - self._origin) % self.capacity, priorities)

    def probabilities(self) -> np.ndarray:
        """The chance that one draw gives each stored row, oldest first."""
        size = len(self)
        if self._tree is None:
            return np.ones(size) / size
        ids = np.arange(self._num_added - size, self._num_added)
        return self._tree.probabilities((ids - self._origin) % self.capacity)

    def rows(self) -> dict[str, Any]:
        """A copy of all stored rows, oldest first."""
        ids = np.arange(self._num_added - len(self), self._num_added)
        return {} if self._table is None else self._table.read((ids - self._origin) % self.capacity)

    def get_state(self) -> dict[str, np.ndarray]:
        """Everything, as plain arrays. Most are views: write them out before the buffer next changes."""
        header: dict[str, Any] = {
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
        return {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **state}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Replaces the contents with a copy of `state`, or of its newest rows if it does not fit."""
        try:
            self._restore(json.loads(state["header"].tobytes()), state)
        except ConfigError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"The saved replay buffer is incomplete or damaged: {error!r}.") from error

    def _restore(self, header: dict[str, Any], state: Mapping[str, np.ndarray]) -> None:
        num_added, origin, max_priority = header["num_added"], header["origin"], header["max_priority"]
        size = min(num_added - origin, header["capacity"], self.capacity)
        if header["capacity"] == self.capacity:
            sources = np.arange(size)  # Rows keep their slots, so the same draws give the same rows.
        else:
            sources = (np.arange(num_added - size, num_added) - origin) % header["capacity"]
            origin = num_added - size
        table, tree = None, None
        if size:
            table, tree = self._allocate(*_Table.saved_layout(header["table"]))
            table.load(header["table"], state, sources)
            if tree is not None:
                max_priority = max_priority or 1.0
                tree.set(np.arange(size), state["priorities"][sources] if "priorities" in state else 1.0)
        self._rng.bit_generator.state = header["rng"]
        self._table, self._tree = table, tree
        self._num_added, self._origin, self._max_priority = num_added, origin, max_priority

    def _allocate(self, outline: Any, leaves: _Leaves) -> tuple["_Table", SumTree | None]:
        _check_size(self.capacity, _row_bytes(leaves) + (SumTree.BYTES_PER_SLOT if self.alpha else 0))
        tree = SumTree(self.capacity, self.alpha) if self.alpha else None
        return _Table(self.capacity, outline, leaves), tree


def check_fits(capacity: int, example_rows: Rows) -> None:
    """Raises ConfigError if `capacity` rows like these [B, ...] exceed this machine's memory."""
    _check_size(capacity, _row_bytes(_flatten_rows(example_rows)[0]))


def _check_size(capacity: int, row_bytes: int) -> None:
    limit, _ = machine_memory()
    if capacity * row_bytes > limit:
        raise ConfigError(
            f"replay_capacity={capacity:,} needs {capacity * row_bytes / 1e9:,.1f} GB ({row_bytes:,} bytes a "
            f"row), but this machine has {limit / 1e9:,.1f} GB of memory. Lower replay_capacity to well "
            f"under {int(limit // row_bytes):,}."
        )


def _row_bytes(leaves: _Leaves) -> int:
    """What one row takes, supposing that each step brings one new picture."""
    total, pictures = 0, {}
    for path, leaf in leaves.items():
        if layout := _frame_layout(path, leaf):
            total += 8 * layout.count
            # Keyed without the column, as obs and new_obs show the same pictures.
            pictures[path[1:]] = layout.frames_per_step * (layout.frame_bytes + FRAME_OVERHEAD)
        else:
            total += math.prod(leaf.shape[1:]) * leaf.itemsize
    return total + sum(pictures.values())


def _frame_layout(path: _Path, leaf: np.ndarray) -> FrameLayout | None:
    return FrameLayout.guess(leaf.shape[1:], leaf.dtype) if path[0] in ("obs", "new_obs") else None


def _magnitudes(values: np.ndarray, count: int, name: str) -> np.ndarray:
    flat = np.abs(np.asarray(values, np.float64)).ravel()
    if len(flat) != count:
        raise DataError(f"Replay needs one of {name} for each of {count} rows, but got {len(flat)}.")
    return flat


class _Table:
    """An array [capacity, ...] for each leaf. That of an image holds its frames' slots in a pool."""

    def __init__(self, capacity: int, outline: Any, leaves: _Leaves) -> None:
        self._outline = outline
        self._specs = {path: (leaf.shape[1:], leaf.dtype) for path, leaf in leaves.items()}
        self._arrays: _Leaves = {}
        self._images: dict[_Path, tuple[FrameLayout, FramePool]] = {}
        self._pools: dict[int, FramePool] = {}
        for path, leaf in leaves.items():  # `empty` touches no page until a row is written to it.
            if layout := _frame_layout(path, leaf):
                pool = self._pools.setdefault(layout.frame_bytes, FramePool(layout.frame_bytes))
                self._images[path] = layout, pool
                self._arrays[path] = np.empty((capacity, layout.count), np.int64)
            else:
                self._arrays[path] = np.empty((capacity, *leaf.shape[1:]), leaf.dtype)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values()) + sum(pool.nbytes for pool in self._pools.values())

    def write(self, slots: np.ndarray, leaves: _Leaves, num_filled: int) -> None:
        """Writes to consecutive `slots`, which may wrap. All that can fail comes before any change."""
        leaves = self._conform(leaves)
        if self._images:
            leaves.update(self._acquire_frames(leaves))
            overwritten = slots[slots < num_filled]
            for path, (_, pool) in self._images.items():
                pool.release(self._arrays[path][overwritten].ravel().tolist())
        first, last = int(slots[0]), int(slots[-1])
        where = slice(first, last + 1) if first <= last else slots
        for path, array in self._arrays.items():
            array[where] = leaves[path]

    def read(self, slots: np.ndarray) -> dict[str, Any]:
        leaves = {path: array.take(slots, axis=0) for path, array in self._arrays.items()}
        for path, (layout, pool) in self._images.items():
            leaves[path] = layout.join(pool.read(leaves[path]))
        return _fill(self._outline, leaves, ())

    def get_state(self, num_filled: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description fit for JSON, and views of the filled part."""
        state = {f"leaf_{index}": array[:num_filled] for index, array in enumerate(self._arrays.values())}
        num_blocks = {}
        for size, pool in self._pools.items():
            blocks = pool.blocks()
            num_blocks[str(size)] = len(blocks)
            state.update({f"frames_{size}_{index}": block for index, block in enumerate(blocks)})
        specs = [(path, shape, dtype.str) for path, (shape, dtype) in self._specs.items()]
        return {"outline": self._outline, "specs": specs, "num_blocks": num_blocks}, state

    @staticmethod
    def saved_layout(description: dict[str, Any]) -> tuple[Any, _Leaves]:
        """The outline and example leaves of the table that gave `description`."""
        leaves = {tuple(path): np.empty((0, *shape), dtype) for path, shape, dtype in description["specs"]}
        return description["outline"], leaves

    def load(self, description: dict[str, Any], state: Mapping[str, np.ndarray], sources: np.ndarray) -> None:
        """Fills an empty table's first slots from the saved slots `sources`."""
        blocks = {
            int(size): [state[f"frames_{size}_{index}"] for index in range(count)]
            for size, count in description["num_blocks"].items()
        }
        for index, (path, array) in enumerate(self._arrays.items()):
            saved, target = state[f"leaf_{index}"], array[: len(sources)]
            if sources.max() >= len(saved):
                raise ValueError(f"{_name(path)} has only {len(saved)} rows")
            saved.take(sources, axis=0, out=target, mode="clip")  # The default mode copies twice.
            if path in self._images:
                layout, pool = self._images[path]
                target[:] = pool.adopt(blocks[layout.frame_bytes], target)

    def _conform(self, leaves: _Leaves) -> _Leaves:
        if leaves.keys() != self._specs.keys():
            missing = [_name(path) for path in self._specs if path not in leaves]
            extra = [_name(path) for path in leaves if path not in self._specs]
            raise DataError(f"Replay needs the same columns every time. Missing: {missing}; new: {extra}.")
        conformed = {}
        for path, (shape, dtype) in self._specs.items():
            leaf = leaves[path]
            if leaf.shape[1:] != shape:
                raise DataError(f"Replay holds {_name(path)} with shape {shape} a row, not {leaf.shape[1:]}.")
            if leaf.dtype != dtype:
                with np.errstate(invalid="ignore"):
                    cast = leaf.astype(dtype)
                # Rounding a float is harmless; wrapping or truncating to an integer is not.
                if dtype.kind != "f" and not np.array_equal(cast, leaf):
                    raise DataError(f"Replay holds {_name(path)} as {dtype}; these {leaf.dtype} do not fit.")
                leaf = cast
            conformed[path] = leaf
        return conformed

    def _acquire_frames(self, leaves: _Leaves) -> _Leaves:
        held: _Leaves = {}
        try:
            for path, (layout, pool) in self._images.items():
                held[path] = np.array(pool.acquire(layout.split(leaves[path]))).reshape(-1, layout.count)
        except BaseException:
            for path, slots in held.items():
                self._images[path][1].release(slots.ravel().tolist())
            raise
        return held


# Nests are walked by hand here: dm-tree would take longer than all the rest of an add or a sample.


def _flatten_rows(rows: Rows) -> tuple[_Leaves, int]:
    """The arrays to store, and how many rows they have."""
    leaves: _Leaves = {}
    for name, column in rows.items():
        if name != "infos":
            _flatten(column, (name,), leaves)
    counts = {len(leaf) for leaf in leaves.values()}
    if len(counts) != 1:
        lengths = {_name(path): len(leaf) for path, leaf in leaves.items()}
        raise DataError(f"Replay needs columns of one length, but got {lengths}.")
    return leaves, counts.pop()


def _flatten(nest: Any, path: _Path, leaves: _Leaves) -> None:
    if not isinstance(nest, np.ndarray) and isinstance(nest, Mapping | tuple | list):
        for key, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            _flatten(child, (*path, key), leaves)
        return
    leaf = leaves[path] = np.asarray(nest)
    if not leaf.ndim or leaf.dtype.kind not in "biuf":
        raise DataError(f"Replay needs {_name(path)} as numbers [rows, ...], not {leaf.dtype} {leaf.shape}.")


def _outline_rows(rows: Rows) -> Any:
    return _outline({name: column for name, column in rows.items() if name != "infos"})


def _outline(nest: Any) -> Any:
    """A nest's structure, fit for JSON: None for an array, or else (kind, [(key, outline), ...])."""
    if isinstance(nest, Mapping):
        return "dict", [(key, _outline(child)) for key, child in nest.items()]
    if isinstance(nest, tuple | list):
        return "list" if isinstance(nest, list) else "tuple", list(enumerate(map(_outline, nest)))
    return None


def _fill(outline: Any, leaves: _Leaves, path: _Path) -> Any:
    if outline is None:
        return leaves[path]
    kind, children = outline
    filled = {key: _fill(child, leaves, (*path, key)) for key, child in children}
    return filled if kind == "dict" else (list if kind == "list" else tuple)(filled.values())


def _name(path: _Path) -> str:
    return "/".join(map(str, path))
