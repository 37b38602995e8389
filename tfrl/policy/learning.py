"""A whole run of updates, all epochs and minibatches, as one tensor function."""

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfrl.data import control_flow
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, DataError, NonFiniteError
from tfrl.policy.minibatches import RowMinibatches, SequenceMinibatches
from tfrl.policy.objectives import SKIPPED, Descent
from tfrl.policy.variables import as_tf

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy

UPDATES = "num_updates"
_ADVICE = "Look for a division by zero, a log of zero or a huge value in the loss, or lower lr."


def minibatches_of(policy: "Policy", rows: Mapping[str, Any], size: int | None) -> Any:
    if not policy.is_recurrent:
        return RowMinibatches(rows, size)
    return SequenceMinibatches(rows, size, policy.config.model["max_seq_len"], policy._compiler.mode == "xla")


def ready_for_loss(policy: "Policy", raw: Mapping[str, Any], updating: bool = False) -> SampleBatch:
    batch, exploration = policy.codec.encode(raw), policy.exploration
    batch.update((exploration._before_update if updating else exploration.before_loss)(batch.copy()))
    return batch


def whole_batch(policy: "Policy", rows: Mapping[str, Any]) -> SampleBatch:
    """All of `rows` as the one batch that a loss would see."""
    minibatches = minibatches_of(policy, rows, None)
    return ready_for_loss(policy, minibatches.gather(rows, minibatches.pick(minibatches.order(None), 0)))


def run_updates(
    policy: "Policy", rows: dict[str, Any], num_epochs: int, minibatch_size: int | None, shuffle: bool
) -> dict[str, Any]:
    """Calls `policy.update` on each minibatch of raw `rows`.

    Returns {"stats": their means over the updates, "td_error": [B], if the loss gives it}.
    """
    minibatches = minibatches_of(policy, rows, minibatch_size)

    def update(rows: dict[str, Any], picked: Any) -> dict[str, Any]:
        batch = ready_for_loss(policy, minibatches.gather(rows, picked), updating=True)
        stats = policy._hook_stats(batch) | as_stats(control_flow.call(policy.update, batch) or {})
        return {"stats": stats, "stop": tf.convert_to_tensor(control_flow.call(policy.should_stop, dict(stats)))}

    if num_epochs == 1 and getattr(minibatches, "is_whole", False):
        stats = update(rows, None)["stats"] | {UPDATES: tf.constant(1.0)}
    else:
        stats = _loop(policy, update, rows, minibatches, num_epochs, shuffle)
    result = {"td_error": stats.pop("td_error")} if "td_error" in stats else {}
    stats |= as_stats(control_flow.call(policy.after_updates, dict(stats)) or {})
    return result | {"stats": stats | as_stats(policy.exploration.stats())}


def _loop(
    policy: "Policy", update: Any, rows: dict[str, Any], minibatches: Any, num_epochs: int, shuffle: bool
) -> dict[str, tf.Tensor]:
    order = minibatches.order(None)
    # The loop is outside the stage, so a convolution in it is never inside an XLA loop, which is very slow.
    stage = policy._compiler.stage(update, rows, minibatches.pick(order, 0))
    names = [] if stage.outputs is None else list(stage.outputs["stats"])

    def tally(totals: dict[str, Any], function: Any, picked: Any) -> dict[str, Any]:
        out = function(rows, picked)
        totals = totals | {"stop": out["stop"], UPDATES: totals[UPDATES] + 1}
        sums, counts = dict(totals["sums"]), dict(totals["counts"])
        for name, value in out["stats"].items():
            if name != "td_error":
                absent = tf.math.is_nan(value)
                sums[name] = sums.get(name, 0.0) + tf.where(absent, 0.0, value)
                counts[name] = counts.get(name, 0.0) + tf.where(absent, 0.0, 1.0)
            elif not policy.is_recurrent:
                errors = totals.get(name, tf.zeros([minibatches.num_rows]))
                totals[name] = tf.tensor_scatter_nd_update(errors, picked[:, None], value)
        return totals | {"sums": sums, "counts": counts}

    def epoch(totals: dict[str, Any]) -> dict[str, Any]:
        order = minibatches.order(policy.next_seed() if shuffle else None)
        totals = _repeat(minibatches.count, lambda i, so_far: tally(so_far, stage, minibatches.pick(order, i)), totals)
        if not minibatches.has_remainder:
            return totals
        picked = minibatches.remainder(order)
        last = policy._compiler.stage(update, rows, picked)
        return tf.cond(totals["stop"], lambda: totals, lambda: tally(totals, last, picked))

    zeros = {name: tf.constant(0.0) for name in names if name != "td_error"}
    totals = {"stop": tf.constant(False), UPDATES: tf.constant(0.0), "sums": zeros, "counts": zeros}
    if "td_error" in names and not policy.is_recurrent:
        totals["td_error"] = tf.zeros([minibatches.num_rows])
    totals = _repeat(num_epochs, lambda _, so_far: epoch(so_far), totals)
    stats = {
        name: total if name.startswith("num_") else total / totals["counts"][name]
        for name, total in totals["sums"].items()
    }
    return stats | {name: totals[name] for name in (UPDATES, "td_error") if name in totals}


def _repeat(times: Any, body: Any, totals: dict[str, Any]) -> dict[str, Any]:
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


def as_stats(given: Any) -> dict[str, tf.Tensor]:
    if not isinstance(given, Mapping):
        raise ConfigError(f"update and stats_fn must return a dict of scalars, not {given!r}.")
    stats = {name: tf.cast(value, tf.float32) for name, value in given.items()}
    for name, value in stats.items():
        if name != "td_error" and value.shape.rank != 0:
            raise ConfigError(f"The statistic {name!r} must be a scalar, but has shape {value.shape}.")
    return stats


def packed(result: dict[str, Any]) -> dict[str, Any]:
    """`run_updates`' result with its stats in one tensor, since each output of a compiled call costs time.

    The names travel as the keys of a dict whose values are empty.
    """
    names = sorted(result["stats"])
    stats = tf.stack([result["stats"][name] for name in names])
    return result | {"stats": stats, "names": dict.fromkeys(names, ())}


def report(result: Mapping[str, Any], num_rows: int) -> dict[str, Any]:
    """What `learn_on_batch` returns, from the arrays of a `packed` result."""
    values = dict(zip(sorted(result["names"]), result["stats"].tolist(), strict=True))
    stats = {
        name: int(value) if name.startswith("num_") else value for name, value in values.items() if math.isfinite(value)
    }
    if stats.get(SKIPPED, 0) >= stats[UPDATES]:
        raise NonFiniteError(f"A gradient was not finite (NaN or infinite), so it was not applied. {_ADVICE}")
    if stats.get(SKIPPED):
        warnings.warn(f"Updates with a non-finite gradient were skipped. {_ADVICE}", RuntimeWarning, stacklevel=2)
    stats.setdefault("count", num_rows)
    return {"learner_stats": stats} | {name: result[name] for name in ("td_error",) if name in result}


def td_error(policy: "Policy", rows: Mapping[str, Any]) -> tf.Tensor:
    """Each row's error. The random stream is put back, so that asking does not change later updates."""
    batch, position = whole_batch(policy, rows), policy._learning_seeds.read_value()
    for descent in policy._descents:
        if (errors := descent.loss(batch).td_error) is not None:
            policy._learning_seeds.assign(position)
            return errors
    raise ConfigError(f"No loss of {type(policy).__name__} returns a tfrl.Loss with a td_error.")


def checked_gradients(descents: list[Descent], gradients: Any) -> dict[str, list[np.ndarray]]:
    """What `compute_gradients` gave, by the name of each objective."""
    by_name = dict(gradients) if isinstance(gradients, Mapping) else {"": gradients}
    found = {name: [np.shape(gradient) for gradient in each] for name, each in by_name.items()}
    wanted = {descent.name: [tuple(variable.shape) for variable in descent.variables] for descent in descents}
    if found != wanted:
        raise DataError(f"The gradients must have the shapes {wanted.get('', wanted)}, not {found.get('', found)}.")
    if not all(np.isfinite(gradient).all() for each in by_name.values() for gradient in each):
        raise NonFiniteError("A gradient is not finite (NaN or infinite), so none was applied.")
    return {
        descent.name: [
            np.asarray(gradient, as_tf(variable).dtype.as_numpy_dtype)
            for gradient, variable in zip(by_name[descent.name], descent.variables, strict=True)
        ]
        for descent in descents
    }
