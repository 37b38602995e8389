"""`DeviceReplay`: a uniform replay whose rows lie in variables, so that a compiled loop can add and draw them."""

import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.nests import Columns, Nest, Path
from tfrl.replay.buffer import ReplayBuffer
from tfrl.replay.table import Leaves, Table
from tfrl.storage.state import Array, Json

Scope = Callable[[], AbstractContextManager[object]]


def _wide(dtype: np.dtype) -> type:
    """A dtype that holds this one exactly, and that every device can gather and scatter."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64 if dtype.kind == "f" else np.int64


class VariableTable(Table):
    """Each row's leaves side by side, in one matrix for each of a few dtypes: a draw is then one gather, not ten.

    A matrix has one spare row, to which steps that are not to be stored are written. The `Table`'s own arrays are
    never touched, so they take no memory.
    """

    def __init__(self, capacity: int, skeleton: Nest, leaves: Leaves, scope: Scope) -> None:
        super().__init__(capacity, skeleton, leaves)
        self._capacity, self._scope, self._example = capacity, scope, {path: each[:0] for path, each in leaves.items()}
        self._groups: dict[type, list[Path]] = {}
        for path, leaf in leaves.items():
            self._groups.setdefault(_wide(leaf.dtype), []).append(path)
        shapes = {dtype: [capacity + 1, sum(map(self._size, paths))] for dtype, paths in self._groups.items()}
        with scope():  # No row is read before it is written. Without zeros, a host takes the memory as it fills.
            self._matrices = {
                dtype: tf.Variable(tf.raw_ops.Empty(shape=shape, dtype=dtype, init=False), trainable=False)
                for dtype, shape in shapes.items()
            }

    def _size(self, path: Path) -> int:
        return math.prod(self._specs[path][0])

    @property
    def nbytes(self) -> int:
        return sum(math.prod(each.shape) * each.dtype.size for each in self._matrices.values())

    def scatter(self, slots: tf.Tensor, leaves: Mapping[Path, Nest]) -> None:
        for dtype, paths in self._groups.items():
            parts = [tf.reshape(tf.cast(leaves[path], dtype), [slots.shape[0], self._size(path)]) for path in paths]
            self._matrices[dtype].scatter_update(tf.IndexedSlices(tf.concat(parts, 1), slots))

    def gather(self, slots: tf.Tensor) -> Columns:
        found = {}
        for dtype, paths in self._groups.items():
            rows, ends = self._matrices[dtype].sparse_read(slots), itertools.accumulate(map(self._size, paths))
            for path, end in zip(paths, ends, strict=True):
                shape, own = self._specs[path]
                found[path] = tf.cast(tf.reshape(rows[:, end - self._size(path) : end], [slots.shape[0], *shape]), own)
        return self._as_columns([found[path] for path in self._specs])

    def write(self, slots: np.ndarray, leaves: Leaves, num_filled: int) -> None:
        with self._scope():
            self.scatter(tf.constant(slots), self._conform(leaves))

    def read(self, slots: np.ndarray) -> Columns:
        with self._scope():
            return nests.map_leaves(np.array, self.gather(tf.constant(slots, tf.int64)))

    def get_state(self, num_filled: int) -> tuple[Json, dict[str, np.ndarray]]:
        host, slots = Table(num_filled, self._skeleton, self._example), np.arange(num_filled)
        host.write(slots, dict(nests.with_paths(self.read(slots))), 0)
        return host.get_state(num_filled)

    def load(self, description: Json, state: Mapping[str, Array], sources: list[range]) -> None:
        slots = np.arange(sum(map(len, sources)))
        (host := Table(len(slots), self._skeleton, self._example)).load(description, state, sources)
        self.write(slots, dict(nests.with_paths(host.read(slots))), 0)


class DeviceReplay(ReplayBuffer):
    """A `ReplayBuffer` in all that it does and saves. `store` and `draw` do its work inside a trace.

    A trace counts the rows itself, from `position`, and `count` then tells the buffer of them.

    Args:
        capacity: The most rows that it holds.
        seed: Seeds its draws.
        scope: Enters the device of its variables.
    """

    _table: VariableTable | None

    def __init__(self, capacity: int, seed: int, scope: Scope) -> None:
        super().__init__(capacity, seed=seed)
        self._seed, self._scope = seed, scope

    def _new_table(self, skeleton: Nest, leaves: Leaves) -> Table:
        return VariableTable(self.capacity, skeleton, leaves, self._scope)

    @property
    def trace_key(self) -> object:
        """What a trace depends on: None until `reserve` or the first rows, and another after `set_state`."""
        return self._table

    @property
    def position(self) -> np.ndarray:
        """The slots that have been written, counting each time round."""
        return np.array(self._num_added - self._origin, np.int64)

    def count(self, position: int) -> int:
        """Takes the `position` at which a trace ended, and gives how many rows it stored."""
        before, self._num_added = self._num_added, position + self._origin
        return self._num_added - before

    def store(self, rows: Columns, is_kept: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        """Writes those of `rows` [B, ...] that are marked, in order. Gives the next position."""
        assert self._table is not None
        ends = position + tf.cumsum(tf.cast(is_kept, tf.int64))
        is_kept &= ends > ends[-1] - self.capacity  # Or two would race for one slot.
        self._table.scatter(tf.where(is_kept, (ends - 1) % self.capacity, self.capacity), dict(nests.with_paths(rows)))
        return ends[-1]

    def draw(self, num_rows: int, position: tf.Tensor, number: tf.Tensor) -> Columns:
        """Draws rows independently. They depend on the seed and on the draw's `number` alone."""
        assert self._table is not None
        seed = tf.stack([self._seed, tf.cast(number, tf.int32)])
        size = tf.cast(tf.minimum(position, self.capacity), tf.int32)
        slots = tf.random.stateless_uniform([num_rows], seed, 0, size, tf.int32, alg="philox")
        slots, oldest = tf.cast(slots, tf.int64), position - tf.cast(size, tf.int64)
        return self._table.gather(slots) | {"row_ids": (slots - oldest) % self.capacity + oldest + self._origin}
