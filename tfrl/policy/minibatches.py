"""Cutting rows into minibatches, in tensor ops whose shapes are fixed wherever the batch's are."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfrl import nests
from tfrl.data.sample_batch import STATE_COLUMNS
from tfrl.graph import seeds
from tfrl.graph.chunks import size_of
from tfrl.graph.compilation import shuffled_order

_ROUNDS = 3


def _num_rows(rows: Mapping[str, Any]) -> Any:
    """A Python int if the trace knows it, or else a tensor."""
    return size_of(nests.flatten(dict(rows))[0], 0)


def permutation(size: Any, seed: tf.Tensor) -> tf.Tensor:
    """A random order of range(size).

    Sorting is slow under XLA. So where the indices make a broad grid, its rows and its columns are each turned
    by random amounts, in alternation: a Feistel network (Black and Rogaway 2002) with true random tables.
    """
    sides = range(math.isqrt(size), 7, -1) if isinstance(size, int) else ()
    height = next((side for side in sides if size % side == 0), None)
    if height is None:
        return shuffled_order(seeds.uniform([size], seed))
    width, index = size // height, tf.range(size)
    turns = tf.cast(seeds.uniform([_ROUNDS, 2, width], seed) * 2**23, tf.int32)
    row, column = index // width, index % width
    for each in tf.unstack(turns):
        row = (row + tf.gather(each[0], column)) % height
        column = (column + tf.gather(each[1], row)) % width
    return row * width + column


class RowMinibatches:
    """Every row once in each epoch. If `size` does not divide them, the last minibatch is smaller.

    `count` minibatches come from `pick`, and `remainder`, unless it is None, picks one more.
    """

    def __init__(self, rows: Mapping[str, Any], size: int | None) -> None:
        self.num_rows = _num_rows(rows)
        fixed = isinstance(self.num_rows, int)
        self.is_whole = size is None or (fixed and size >= self.num_rows)
        self._size = self.num_rows if size is None or self.is_whole else size
        # With a free number of rows, `pick` itself cuts the last minibatch short.
        rounding = 0 if fixed else self._size - 1
        self.count = 1 if self.is_whole else (self.num_rows + rounding) // self._size
        self.has_remainder = fixed and self.num_rows % self._size > 0

    def order(self, seed: tf.Tensor | None) -> tf.Tensor:
        if seed is None or self.is_whole:
            return tf.range(self.num_rows)
        return permutation(self.num_rows, seed)

    def pick(self, order: tf.Tensor, index: Any) -> Any:
        if isinstance(self.num_rows, int):
            return tf.slice(order, [index * self._size], [self._size])
        return order[index * self._size : (index + 1) * self._size]

    def remainder(self, order: tf.Tensor) -> Any:
        return order[self.count * self._size :]

    def gather(self, rows: Mapping[str, Any], picked: Any) -> dict[str, Any]:
        columns = {name: column for name, column in rows.items() if name != "sequence_starts"}
        return columns if self.is_whole else nests.map_leaves(lambda leaf: tf.gather(leaf, picked), columns)


class SequenceMinibatches:
    """Minibatches [S, length, ...] of consecutive steps, for a recurrent model.

    No sequence crosses the end of an episode or passes to another environment. Short ones are padded with
    their last step, under a false `loss_mask`. Sequences are dealt out in turn, so minibatches are equally full.
    """

    has_remainder = is_whole = False

    def __init__(self, rows: Mapping[str, Any], size: int | None, length: int, fixed_shapes: bool) -> None:
        self.num_rows = total = _num_rows(rows)
        self._length = length
        index = tf.range(total)
        ended = rows.get("terminateds", index < 0) | rows.get("truncateds", index < 0)
        begins = tf.concat([[True], ended[:-1]], 0) | rows.get("sequence_starts", False)
        run = tf.cumsum(tf.cast(begins, tf.int32)) - 1
        position = index - tf.gather(tf.math.unsorted_segment_min(index, run, total), run)
        sequence = tf.cumsum(tf.cast(position % length == 0, tf.int32)) - 1
        # There are at most as many sequences as rows. The unused entries have length 0.
        self._lengths = tf.math.unsorted_segment_sum(tf.ones_like(index), sequence, total)
        self._starts = tf.cumsum(self._lengths, exclusive=True)
        self._num_sequences = sequence[-1] + 1
        self._width: Any
        if size is not None and (not isinstance(total, int) or size < total):
            self._width = max(size // length, 1)
            if not isinstance(total, int):
                self._width = tf.where(size < total, self._width, self._num_sequences)
        else:
            # `tf.where` also tells "auto" that this size varies.
            self._width = total if fixed_shapes else tf.size(tf.where(self._lengths > 0))
        self.count = (self._num_sequences + self._width - 1) // self._width

    def order(self, seed: tf.Tensor | None) -> tf.Tensor:
        if seed is None:
            return tf.range(self.num_rows)
        keys = seeds.uniform([self.num_rows], seed)
        return shuffled_order(tf.where(self._lengths > 0, keys, 2.0))

    def pick(self, order: tf.Tensor, index: Any) -> Any:
        """(the first row, the length) of each sequence: [S] each."""
        turns = index + tf.range(self._width) * self.count
        is_real = turns < self._num_sequences
        chosen = tf.gather(order, tf.where(is_real, turns, index))
        return tf.gather(self._starts, chosen), tf.where(is_real, tf.gather(self._lengths, chosen), 0)

    def gather(self, rows: Mapping[str, Any], picked: Any) -> dict[str, Any]:
        starts, lengths = picked
        steps = tf.range(self._length)[None]
        index = starts[:, None] + tf.minimum(steps, tf.maximum(lengths[:, None] - 1, 0))  # [S, length]
        columns = {name: each for name, each in rows.items() if name not in (*STATE_COLUMNS, "sequence_starts")}
        batch = nests.map_leaves(lambda leaf: tf.gather(leaf, index), columns)
        batch["state_in"] = [tf.gather(part, starts) for part in rows["state_in"]]
        batch["loss_mask"] = steps < lengths[:, None]
        return batch

    def remainder(self, order: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError("Sequences are dealt out evenly, so none remain.")
