"""Cutting rows into minibatches, and the loop over those, in tensor ops whose shapes are fixed if the batch's are."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.data.sample_batch import STATE_COLUMNS
from tfrl.graph import devices, seeds
from tfrl.graph.compilation import Stage, shuffled_order, size_of
from tfrl.nests import Columns, Nest
from tfrl.policy.reports import UPDATES, Stats

Size: TypeAlias = int | tf.Tensor  # A Python int if the trace knows it.
Picked: TypeAlias = Nest  # Row indices, or the starts and lengths of sequences.

_ROUNDS = 3
_MOST_PADDED = 2**22  # Bytes. To copy more would slow a run of one update.


def _num_rows(rows: Mapping[str, Nest]) -> Size:
    return size_of(nests.flatten(dict(rows))[0], 0)


def permutation(size: Size, seed: tf.Tensor) -> tf.Tensor:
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

    def __init__(self, rows: Mapping[str, Nest], size: int | None) -> None:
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

    def pick(self, order: tf.Tensor, index: Size) -> tf.Tensor:
        if isinstance(self.num_rows, int):
            return tf.slice(order, [index * self._size], [self._size])
        return order[index * self._size : (index + 1) * self._size]

    def remainder(self, order: tf.Tensor) -> tf.Tensor:
        return order[self.count * self._size :]

    def gather(self, rows: Mapping[str, Nest], picked: tf.Tensor) -> Columns:
        columns = {name: column for name, column in rows.items() if name != "sequence_starts"}
        return columns if self.is_whole else nests.map_leaves(lambda leaf: devices.gather(leaf, picked), columns)


class PaddedMinibatches(RowMinibatches):
    """The first `count` minibatches of rows that `padded` has lengthened, so that one trace serves any shorter run."""

    def __init__(self, rows: Mapping[str, Nest], size: int, count: tf.Tensor) -> None:
        super().__init__(rows, size)
        self.count = count

    @staticmethod
    def padded(rows: Columns, size: int, most: int) -> Columns | None:
        """Arrays with room for `most` minibatches. None unless they are whole ones, and the room costs little."""
        leaves = nests.flatten(rows)
        given, wanted = len(leaves[0]), size * most
        if given % size or not 0 < given <= wanted or sum(each[:1].nbytes for each in leaves) * wanted > _MOST_PADDED:
            return None
        if given == wanted:
            return rows
        return nests.map_leaves(
            lambda leaf: np.concatenate([leaf, np.zeros((wanted - given, *leaf.shape[1:]), leaf.dtype)]), rows
        )


class SequenceMinibatches:
    """Minibatches [S, length, ...] of consecutive steps, for a recurrent model.

    No sequence crosses the end of an episode or passes to another environment. Short ones are padded with
    their last step, under a false `loss_mask`. Sequences are dealt out in turn, so minibatches are equally full.
    """

    has_remainder = is_whole = False

    def __init__(self, rows: Mapping[str, Nest], size: int | None, length: int, fixed_shapes: bool) -> None:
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
        self._width: Size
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

    def pick(self, order: tf.Tensor, index: Size) -> tuple[tf.Tensor, tf.Tensor]:
        """(the first row, the length) of each sequence: [S] each."""
        turns = index + tf.range(self._width) * self.count
        is_real = turns < self._num_sequences
        chosen = tf.gather(order, tf.where(is_real, turns, index))
        return tf.gather(self._starts, chosen), tf.where(is_real, tf.gather(self._lengths, chosen), 0)

    def gather(self, rows: Mapping[str, Nest], picked: Picked) -> Columns:
        starts, lengths = picked
        steps = tf.range(self._length)[None]
        index = starts[:, None] + tf.minimum(steps, tf.maximum(lengths[:, None] - 1, 0))  # [S, length]
        columns = {name: each for name, each in rows.items() if name not in (*STATE_COLUMNS, "sequence_starts")}
        batch = nests.map_leaves(lambda leaf: devices.gather(leaf, index), columns)
        batch["state_in"] = [tf.gather(part, starts) for part in rows["state_in"]]
        batch["loss_mask"] = steps < lengths[:, None]
        return batch

    def remainder(self, order: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError("Sequences are dealt out evenly, so none remain.")


class DrawnMinibatches:
    """`count` minibatches, each of which `draw` takes from a replay in variables when its turn comes."""

    has_remainder = is_whole = False

    def __init__(self, draw: Callable[..., Columns], count: tf.Tensor) -> None:
        self._draw, self.count = draw, count

    def order(self, seed: tf.Tensor | None) -> tf.Tensor:
        return tf.zeros([], tf.int32)

    def pick(self, order: tf.Tensor, index: Size) -> tf.Tensor:
        return order

    def gather(self, rows: Mapping[str, Nest], picked: Picked) -> Columns:
        """Here `rows` are the arguments of `draw`."""
        return self._draw(**rows)

    def remainder(self, order: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError("Each minibatch is drawn whole, so none remain.")


Minibatches: TypeAlias = RowMinibatches | SequenceMinibatches | DrawnMinibatches


def run_epochs(
    staged: Callable[[Picked], Stage],
    rows: Columns,
    minibatches: Minibatches,
    num_epochs: int,
    next_seed: Callable[[], tf.Tensor] | None,
) -> Stats:
    """The means of the updates' stats, and each row's "td_error" [B] if they have one.

    `staged(picked)` is an update for minibatches like that one: (rows, picked) -> {"stats": ..., "stop": ...}.
    Without `next_seed` nothing is shuffled.
    """
    # The loop is outside the stage, so a convolution in it is never inside an XLA loop, which is very slow.
    stage = staged(minibatches.pick(minibatches.order(None), 0))
    found = {} if stage.outputs is None else stage.outputs["stats"]
    # One vector holds them all, since a compiled loop pays for each value that it carries.
    names = [name for name in found if name != "td_error"]
    num_rows = minibatches.num_rows if isinstance(minibatches, RowMinibatches) else None
    has_rows = num_rows is not None

    def tally(totals: Columns, stage: Stage, picked: Picked) -> Columns:
        out = stage.call(rows, picked)
        stats, totals = dict(out["stats"]), totals | {"stop": out["stop"]}
        if (errors := stats.pop("td_error", None)) is not None and has_rows:
            so_far = totals.get("td_error", tf.zeros([num_rows]))
            totals["td_error"] = tf.tensor_scatter_nd_update(so_far, picked[:, None], errors)
        if stage.outputs is None:  # Run eagerly, each update may bring new names.
            names.extend(name for name in stats if name not in names)
            totals["sums"] = tf.pad(totals["sums"], [[0, 0], [0, 1 + len(names) - totals["sums"].shape[1]]])
        values = tf.stack([1.0, *(stats.get(name, math.nan) for name in names)])
        absent = tf.math.is_nan(values)
        return totals | {"sums": totals["sums"] + tf.where(absent, 0.0, tf.stack([values, tf.ones_like(values)]))}

    # XLA draws other numbers from a seed, and replicas must get the minibatches that one device would.
    shuffled = (
        tf.function(minibatches.order, jit_compile=True, autograph=False) if stage.missed_xla else minibatches.order
    )

    def epoch(totals: Columns) -> Columns:
        order = minibatches.order(None) if next_seed is None else shuffled(next_seed())
        totals = _repeat(minibatches.count, lambda i, so_far: tally(so_far, stage, minibatches.pick(order, i)), totals)
        if not minibatches.has_remainder:
            return totals
        picked = minibatches.remainder(order)
        last = staged(picked)
        # A loop of one turn, since `tf.cond` loses inputs of a function that has mirrored variables.
        return _repeat(tf.constant(1), lambda _, so_far: tally(so_far, last, picked), totals)

    # [2, 1 + names]: the sums of the values, and how many there were. The first column counts the updates.
    totals = {"stop": tf.constant(False), "sums": tf.zeros([2, 1 + len(names)])}
    if "td_error" in found and has_rows:
        totals["td_error"] = tf.zeros([num_rows])
    totals = _repeat(num_epochs, lambda _, so_far: epoch(so_far), totals)
    (sums, counts), labels = tf.unstack(totals["sums"]), [UPDATES, *names]
    means = sums / tf.where([name.startswith("num_") for name in labels], 1.0, counts)
    stats = dict(zip(labels, tf.unstack(means), strict=True))
    return stats | {UPDATES: sums[0]} | ({"td_error": totals["td_error"]} if "td_error" in totals else {})


def _repeat(times: tf.Tensor | int, body: Callable[[tf.Tensor | int, Columns], Columns], totals: Columns) -> Columns:
    """`totals = body(i, totals)` for each i below `times`, until `totals["stop"]`."""
    if isinstance(times, int) and times == 1:
        return body(0, totals)
    if tf.executing_eagerly():  # Here `totals` gains its keys on the way, which `tf.while_loop` forbids.
        for index in range(int(times)):
            totals = totals if totals["stop"] else body(index, totals)
        return totals
    return tf.while_loop(
        lambda index, totals: (index < times) & ~totals["stop"],
        lambda index, totals: (index + 1, body(index, totals)),
        (0, totals),
        parallel_iterations=1,
    )[1]
