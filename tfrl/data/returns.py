"""Returns, advantages and masked statistics of batches. Truncation bootstraps; termination does not."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.nests import Columns

# Set while a loss sees only one replica's share of a batch.
_replica_sum = contextvars.ContextVar[Callable[[tf.Tensor], tf.Tensor] | None]("replica_sum", default=None)


def discounted_sums(values: tf.Tensor, discounts: tf.Tensor) -> tf.Tensor:
    """y[t] = values[t] + discounts[t] y[t + 1], with nothing after the end. All are [T, N]."""
    values, discounts = tf.convert_to_tensor(values), tf.convert_to_tensor(discounts)
    values.shape.assert_is_compatible_with(discounts.shape)
    steps = values.shape[0]
    if steps is None:
        start = tf.zeros_like(values[0])
        return tf.scan(lambda later, now: now[0] + now[1] * later, (values, discounts), start, reverse=True)
    # Each pass doubles the reach of every sum (Hillis and Steele 1986): log T wide steps, not T narrow ones.
    reach = 1
    while reach < steps:
        values += discounts * _shifted(values, reach)
        discounts *= _shifted(discounts, reach)
        reach *= 2
    return values


def _shifted(values: tf.Tensor, by: int) -> tf.Tensor:
    return tf.concat([values[by:], tf.zeros_like(values[:by])], 0)


def continues(fragment: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Whether the fragment holds the next step of each row's episode. [T, N], bool."""
    valid = fragment["loss_mask"]
    return valid & _shifted(valid, 1) & ~(fragment["terminateds"] | fragment["truncateds"])


def returns_to_go(fragment: Mapping[str, tf.Tensor], gamma: float) -> tf.Tensor:
    """Gives each step's return `[T, N]`: its discounted rewards up to the end of its episode, or of the fragment.

    Args:
        fragment: The time-major batch that `postprocess_fn` gets.
        gamma: The discount for each step.

    Example:
        ```python
        def add_returns(policy, fragment):
            return {**fragment, "returns": tfrl.returns_to_go(fragment, policy.config.gamma)}
        ```
    """
    rewards = tf.where(fragment["loss_mask"], fragment["rewards"], 0.0)
    return discounted_sums(rewards, gamma * tf.cast(continues(fragment), rewards.dtype))


def n_step_rows(steps: Columns, live: tf.Tensor, n: int, gamma: float) -> tuple[Columns, tf.Tensor]:
    """The rows of `NStepAdder` for the `live` ones of `steps` [T, N, ...], and which have all their steps already."""
    rows, goes_on = dict(steps), ~(steps["terminateds"] | steps["truncateds"])
    total, discounts = tf.cast(steps["rewards"], tf.float64), tf.fill(live.shape, np.float32(gamma))
    is_growing, is_whole = live & goes_on, live
    for ahead in range(1, n):
        has_next = _shifted(live, ahead)
        is_whole, is_growing = is_whole & (has_next | ~is_growing), is_growing & has_next

        def extended(now: tf.Tensor, leaf: tf.Tensor, ahead: int = ahead, mask: tf.Tensor = is_growing) -> tf.Tensor:
            return tf.where(mask[(..., *[None] * (now.shape.rank - 2))], _shifted(leaf, ahead), now)

        for name in ("new_obs", "terminateds", "truncateds"):
            rows[name] = nests.map_leaves(extended, rows[name], steps[name])
        total += gamma**ahead * tf.cast(extended(tf.zeros_like(discounts), steps["rewards"]), tf.float64)
        discounts = tf.where(is_growing, np.float32(gamma ** (ahead + 1)), discounts)
        is_growing &= _shifted(goes_on, ahead)
    return rows | {"rewards": tf.cast(total, tf.float32), "discounts": discounts}, is_whole


def _td_errors(fragment: Mapping[str, tf.Tensor], values: tf.Tensor, next_values: tf.Tensor, gamma: float) -> tf.Tensor:
    """One-step TD errors [T, N], which are 0 on padding."""
    errors = fragment["rewards"] + gamma * tf.where(fragment["terminateds"], 0.0, next_values) - values
    return tf.where(fragment["loss_mask"], errors, 0.0)


def advantages(
    fragment: Mapping[str, tf.Tensor], values: tf.Tensor, next_values: tf.Tensor, gamma: float, lambda_: float
) -> tf.Tensor:
    """Estimates how much better each action did than the critic expected, `[T, N]`.

    These are generalised advantage estimates, or GAE (Schulman et al. 2016, arXiv:1506.02438).

    Args:
        fragment: The time-major batch that `postprocess_fn` gets.
        values: The critic's values of `obs`, `[T, N]`.
        next_values: Its values of `new_obs`, so at a truncation those of the true final observation.
        gamma: The discount for each step.
        lambda_: From 0, which trusts the critic after one step, to 1, which uses all the rewards that followed.

    Example:
        ```python
        def add_advantages(policy, fragment):
            values, next_values = tfrl.models.fragment_values(policy.model, fragment)
            found = tfrl.losses.advantages(fragment, values, next_values, policy.config.gamma, 0.95)
            return {**fragment, "advantages": found, "value_targets": values + found}
        ```
    """
    errors = _td_errors(fragment, values, next_values, gamma)
    return discounted_sums(errors, gamma * lambda_ * tf.cast(continues(fragment), errors.dtype))


def vtrace(
    fragment: Mapping[str, tf.Tensor],
    log_ratios: tf.Tensor,
    values: tf.Tensor,
    next_values: tf.Tensor,
    gamma: float,
    lambda_: float = 1.0,
    rho_clip: float = 1.0,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives value targets and advantages, `[T, N]` each, for steps that an older policy took.

    This is V-trace (Espeholt et al. 2018, arXiv:1802.01561). Where `log_ratios` are 0, the advantages are those of
    `advantages`, and with `lambda_` 1 the targets are n-step returns.

    Args:
        fragment: The time-major batch that `postprocess_fn` gets.
        log_ratios: Each action's log-probability under the learner's policy, less that under the one which acted.
        values: The critic's values of `obs`, `[T, N]`.
        next_values: Its values of `new_obs`.
        gamma: The discount for each step.
        lambda_: As in `advantages`.
        rho_clip: The largest importance weight of a step's own error.
    """
    ratios = tf.exp(tf.where(fragment["loss_mask"], log_ratios, 0.0))
    weights, traces = tf.minimum(ratios, rho_clip), tf.minimum(ratios, min(rho_clip, 1.0))
    errors = _td_errors(fragment, values, next_values, gamma)
    reach = gamma * lambda_ * tf.cast(continues(fragment), errors.dtype)
    corrections = discounted_sums(weights * errors, reach * traces)
    return values + corrections, weights * (errors + reach * _shifted(corrections, 1))


def masked_mean(values: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Gives the mean over the steps that are not padding, on all replicas. It serves for rows and sequences alike.

    Args:
        values: One number for each step, `[B]` or `[B, T]`.
        batch: The batch that they belong to. If it has no `loss_mask`, every step counts.
    """
    sum_over_replicas = _replica_sum.get()
    if sum_over_replicas is not None:
        is_real = tf.broadcast_to(batch.get("loss_mask", True), tf.shape(values))
        own = [tf.reduce_sum(tf.where(is_real, values, 0.0)), tf.reduce_sum(tf.cast(is_real, values.dtype))]
        total, count = tf.unstack(sum_over_replicas(tf.stack(own)), 2)
        return total / tf.maximum(count, 1.0)
    if "loss_mask" not in batch:
        return tf.reduce_mean(values)
    total = tf.reduce_sum(tf.where(batch["loss_mask"], values, 0.0))
    return total / tf.maximum(tf.reduce_sum(tf.cast(batch["loss_mask"], total.dtype)), 1.0)


def column_means(features: tf.Tensor) -> tf.Tensor:
    """The mean [F] of `features` [..., F] over all rows, on all replicas."""
    rows = tf.reshape(features, [-1, features.shape[-1]])
    sum_over_replicas = _replica_sum.get()
    if sum_over_replicas is None:
        return tf.reduce_mean(rows, 0)
    totals = sum_over_replicas(tf.concat([tf.reduce_sum(rows, 0), tf.cast(tf.shape(rows)[:1], rows.dtype)], 0))
    return totals[:-1] / totals[-1]


def masked_variance(values: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Gives the variance over the steps that are not padding, on all replicas.

    Args:
        values: One number for each step, `[B]` or `[B, T]`.
        batch: The batch that they belong to.
    """
    return masked_mean(tf.square(values - masked_mean(values, batch)), batch)


def standardized(values: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Shifts and scales values to a mean of 0 and a standard deviation of 1, over the steps that are not padding.

    Args:
        values: One number for each step, `[B]` or `[B, T]`.
        batch: The batch that they belong to.
    """
    return (values - masked_mean(values, batch)) / (tf.sqrt(masked_variance(values, batch)) + 1e-8)


def td_targets(batch: Mapping[str, tf.Tensor], next_values: tf.Tensor, gamma: float) -> tf.Tensor:
    """Gives the targets of Q-learning: each row's reward, plus the discounted value of `new_obs` unless it terminated.

    They have the shape of `next_values`, and pass no gradient.

    Args:
        batch: The batch that a loss gets. If it has `discounts`, as rows from replay do, they replace `gamma`.
        next_values: The values of `new_obs`: `[B]`, or `[B, ...]` for several in each row, such as quantiles.
        gamma: The discount for each step.
    """
    rank = batch["rewards"].shape.rank
    next_values.shape[:rank].assert_is_compatible_with(batch["rewards"].shape)
    if next_values.shape[rank:].as_list() == [1]:  # Most likely a critic's output, which would broadcast to [B, B].
        raise ValueError(f"next_values has the shape {next_values.shape}. Give one value for each row as [B].")
    each = (..., *[None] * (next_values.shape.rank - rank))
    future = tf.where(batch["terminateds"][each], 0.0, tf.cast(next_values, batch["rewards"].dtype))
    return tf.stop_gradient(
        batch["rewards"][each] + (batch["discounts"][each] if "discounts" in batch else gamma) * future
    )


@contextlib.contextmanager
def replicated(total: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    """Makes `masked_mean` average over all replicas. `total` sums a tensor over them, and passes gradients."""
    token = _replica_sum.set(total)
    try:
        yield
    finally:
        _replica_sum.reset(token)


def is_replicated() -> bool:
    """Whether the running loss sees only one replica's share of its batch."""
    return _replica_sum.get() is not None
