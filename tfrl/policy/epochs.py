"""The loop over epochs and minibatches, as one tensor function."""

import math
from collections.abc import Callable

import tensorflow as tf

from tfrl.graph.compilation import Stage
from tfrl.nests import Columns, Nest
from tfrl.policy.minibatches import RowMinibatches, SequenceMinibatches
from tfrl.policy.reports import UPDATES, Stats


def run_epochs(
    staged: Callable[[Nest], Stage],
    rows: Columns,
    minibatches: RowMinibatches | SequenceMinibatches,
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
    has_rows = isinstance(minibatches, RowMinibatches)

    def tally(totals: Columns, stage: Stage, picked: Nest) -> Columns:
        out = stage.call(rows, picked)
        stats, totals = dict(out["stats"]), totals | {"stop": out["stop"]}
        if (errors := stats.pop("td_error", None)) is not None and has_rows:
            so_far = totals.get("td_error", tf.zeros([minibatches.num_rows]))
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
        totals["td_error"] = tf.zeros([minibatches.num_rows])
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
