"""Bayesian ridge regressions as variables, which a batch of rows moves all at once or not at all."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from tfrl.bandits.level import RewardLevel
from tfrl.bandits.posterior import Posterior, add_row, add_rows, forget
from tfrl.errors import ConfigError
from tfrl.graph.chunks import BUDGET, size_of
from tfrl.graph.variables import as_tf
from tfrl.memory import machine_memory

_WORKING_COPIES = 8  # Of the roots, during an update that touches all of them.


class BayesianRidge(keras.Layer):
    """`count` independent regressions on `size` features, in float64."""

    def __init__(self, count: int, size: int, lambda_: float) -> None:
        _check_fits(count, size)
        super().__init__(dtype="float64")
        self.count, self.size, self.penalty = count, size, lambda_
        self.half_life: float | None = None

        def weight(name: str, value: tf.Tensor) -> keras.Variable:
            variable = self.add_weight(value.shape, "zeros", name=name, trainable=False)
            variable.assign(value)
            return variable

        self.root, self.theta, self.tallies = map(weight, Posterior._fields, self._prior())
        # Under a `RewardLevel`, the largest counted from the least.
        self.largest_reward = weight("largest_reward", tf.zeros([], tf.float64))
        # Saved, so that statistics gathered under another penalty can be refused.
        self.lambda_ = weight("lambda", tf.constant(lambda_, tf.float64))
        self.built = True

    def _prior(self) -> Posterior:
        root = tf.tile(tf.eye(self.size, dtype=tf.float64)[None] * self.penalty**-0.5, [self.count, 1, 1])
        return Posterior(root, tf.zeros([self.count, self.size], tf.float64), tf.zeros([self.count, 2], tf.float64))

    def clear(self) -> None:
        """Forgets every row."""
        for variable, value in zip((self.root, self.theta, self.tallies), self._prior(), strict=True):
            variable.assign(value)
        self.largest_reward.assign(0.0)

    def reward_scale(self, share: float) -> tf.Tensor:
        """An alpha for each regression, [K], in the units of the rewards: `share` of the model's typical error.

        That is the root mean square of the errors made in predicting each row from those before it, each divided
        by sqrt(1 + x^T A^-1 x), with the largest reward as a first error. It is the same in any order of the rows.
        """
        weight, errors = tf.unstack(self.tallies.value, 2, axis=1)
        largest = tf.square(self.largest_reward.value)
        largest = tf.where(largest > 0, largest, 1.0)
        pooled = (largest + tf.reduce_sum(errors)) / (1 + tf.reduce_sum(weight))
        # By the pooled error alone, a much-played arm with steady rewards starves a noisy one, and where all
        # rewards are far above 0 the first arm played keeps its lead for good.
        own = (tf.where(weight < 0.5, 4 * largest, largest) + errors) / (1 + weight)  # Untried: twice the largest.
        return share * tf.sqrt(tf.maximum(pooled, own))

    def fit(
        self,
        features: Callable[[slice], tf.Tensor],
        rewards: tf.Tensor,
        index: tf.Tensor,
        weights: tf.Tensor | None,
        level: RewardLevel | None = None,
    ) -> tf.Tensor:
        """Adds B rows, each to the regression that `index` names. `features(rows)` gives [b, D] for a slice.

        `weights` is [B] or None. Returns whether the result was finite. If not, nothing changes.
        """
        variables = Posterior(*map(as_tf, (self.root, self.theta, self.tallies)))
        whole, rows, largest = variables, size_of(rewards, 0), self.largest_reward.value
        # How much of its weight each row has left after this batch, and how much all earlier rows have.
        fading, kept = None if weights is None else tf.cast(weights > 0, tf.float64), None
        if self.half_life is not None:
            counted = tf.ones_like(rewards) if fading is None else fading
            fading = counted * 0.5 ** (tf.cumsum(counted, exclusive=True, reverse=True) / self.half_life)
            weights = fading if weights is None else fading * weights
            halvings, most = tf.reduce_sum(counted) / self.half_life, rows if isinstance(rows, int) else math.inf
            prior = tf.zeros([self.size], tf.float64) if level is None else level.prior_mean()
            whole = forget(Posterior(*map(tf.identity, whole)), halvings, most / self.half_life, self.penalty, prior)
            kept = 0.5**halvings
            largest = largest * tf.sqrt(kept)
        largest = tf.maximum(largest, tf.reduce_max(tf.abs(rewards if fading is None else rewards * tf.sqrt(fading))))
        if level is not None:
            summary = level.summary_after(rewards, weights, fading, kept)
            pull = as_tf(level.pull) if kept is None else level.pull_of(whole.root)
            whole, largest = level.recentred(whole, pull, summary), level.spread(summary, largest)
        is_single = isinstance(rows, int) and rows == 1
        touched, local = (index, index) if is_single else tf.unique(index)
        old = Posterior(*(tf.gather(part, touched) for part in whole))
        if is_single:
            new = add_row(old, features(slice(None)), rewards, tf.ones_like(rewards) if weights is None else weights)
        else:
            new = self._with_rows(old, features, rewards, local, weights)
        is_finite = tf.math.is_finite(tf.add_n([tf.square(largest), *(tf.reduce_sum(part) for part in new)]))

        def commit(variable: tf.Variable, value: tf.Tensor) -> None:
            variable.assign(tf.where(is_finite, value, variable))

        def commit_rows(variable: tf.Variable, others: tf.Tensor, before: tf.Tensor, after: tf.Tensor) -> None:
            if others is variable:  # Only the regressions that were touched have changed.
                variable.scatter_nd_update(touched[:, None], tf.where(is_finite, after, before))
            else:
                commit(variable, tf.tensor_scatter_nd_update(others, touched[:, None], after))

        for parts in zip(variables, whole, old, new, strict=True):
            commit_rows(*parts)
        commit(self.largest_reward.value, largest)
        if level is not None:
            commit_rows(as_tf(level.pull), pull, tf.gather(pull, touched), level.pull_of(new.root))
            commit(as_tf(level.summary), summary)
        return is_finite

    def _with_rows(
        self,
        old: Posterior,
        features: Callable[[slice], tf.Tensor],
        rewards: tf.Tensor,
        index: tf.Tensor,
        weights: tf.Tensor | None,
    ) -> Posterior:
        rows = size_of(rewards, 0)
        if isinstance(rows, int) and rows <= rows_at_once(self.size):
            return add_rows(old, features(slice(None)), rewards, index, weights)
        step = tf.maximum(rows_at_once(self.size), tf.shape(old.theta)[0] * self.size)

        def add_chunk(start: tf.Tensor, so_far: Posterior) -> tuple[tf.Tensor, Posterior]:
            part = slice(start, start + step)
            after = add_rows(
                so_far, features(part), rewards[part], index[part], None if weights is None else weights[part]
            )
            return start + step, Posterior(*map(tf.ensure_shape, after, (each.shape for each in old)))

        return tf.while_loop(lambda start, _: start < rows, add_chunk, (0, old), parallel_iterations=1)[1]


def rows_at_once(size: int) -> int:
    """As many rows as the budget allows, but never so few that factorising costs more than reading them."""
    return max(BUDGET // size, 8 * size)


def _check_fits(count: int, size: int) -> None:
    needed, available = 8 * count * size * size, machine_memory()[0]
    if needed * _WORKING_COPIES > available:
        raise ConfigError(
            f"{size:,} features need {count:,} float64 matrices of {size:,} x {size:,}: {needed / 1e9:,.1f} GB, and "
            f"{_WORKING_COPIES} times that during an update. This machine has {available / 1e9:,.1f} GB of memory. "
            "Use fewer features, by hashing or an embedding."
        )
