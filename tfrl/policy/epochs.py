"""The loop over epochs and minibatches, as one tensor function."""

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
    names = [] if stage.outputs is None else list(stage.outputs["stats"])
    has_rows = isinstance(minibatches, RowMinibatches)

    def tally(totals: Columns, stage: Stage, picked: Nest) -> Columns:
        out = stage.call(rows, picked)
        totals = totals | {"stop": out["stop"], UPDATES: totals[UPDATES] + 1}
        sums, counts = dict(totals["sums"]), dict(totals["counts"])
        for name, value in out["stats"].items():
            if name != "td_error":
                absent = tf.math.is_nan(value)
                sums[name] = sums.get(name, 0.0) + tf.where(absent, 0.0, value)
                counts[name] = counts.get(name, 0.0) + tf.where(absent, 0.0, 1.0)
            elif has_rows:
                errors = totals.get(name, tf.zeros([minibatches.num_rows]))
                totals[name] = tf.tensor_scatter_nd_update(errors, picked[:, None], value)
        return totals | {"sums": sums, "counts": counts}

    def epoch(totals: Columns) -> Columns:
        order = minibatches.order(None if next_seed is None else next_seed())
        totals = _repeat(minibatches.count, lambda i, so_far: tally(so_far, stage, minibatches.pick(order, i)), totals)
        if not minibatches.has_remainder:
            return totals
        picked = minibatches.remainder(order)
        last = staged(picked)
        return tf.cond(totals["stop"], lambda: totals, lambda: tally(totals, last, picked))

    zeros = {name: tf.constant(0.0) for name in names if name != "td_error"}
    totals = {"stop": tf.constant(False), UPDATES: tf.constant(0.0), "sums": zeros, "counts": zeros}
    if "td_error" in names and has_rows:
        totals["td_error"] = tf.zeros([minibatches.num_rows])
    totals = _repeat(num_epochs, lambda _, so_far: epoch(so_far), totals)
    stats = {
        name: total if name.startswith("num_") else total / totals["counts"][name]
        for name, total in totals["sums"].items()
    }
    return stats | {name: totals[name] for name in (UPDATES, "td_error") if name in totals}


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
