"""The variables that hold a bandit's ridge regressions and the level of its rewards, and their update by a batch."""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfrl.bandits.posterior import Posterior, Prior, add_row, add_rows, decays, forget
from tfrl.errors import ConfigError
from tfrl.graph.compilation import BUDGET, size_of
from tfrl.graph.variables import as_tf
from tfrl.memory import machine_memory

# The entries of `RewardLevel.summary`. IS_ON is 0 in weights that were learned without a level.
IS_ON, WEIGHT, MEAN, LOW, HIGH = range(5)
_WORKING_COPIES = 8  # Of the roots, during an update that touches all of them.


class RewardLevel(keras.Layer):
    """The running mean of all rewards, which makes regressions indifferent to an offset.

    The penalty pulls each intercept towards this mean, and not towards 0. When the mean moves, the regressions are
    moved with it exactly, so the result is the same in any order of the rows.

    Args:
        count: The number of regressions.
        size: The number of their features.
        has_intercept: Whether the last feature is the intercept.
        is_on: Whether the mean has any effect.
    """

    def __init__(self, count: int, size: int, has_intercept: bool, is_on: bool) -> None:
        super().__init__(dtype="float64")
        self.has_intercept = has_intercept
        self._intercept = np.eye(size)[-1] * has_intercept
        self.summary = self.add_weight((5,), "zeros", name="summary", trainable=False)
        # A^-1 penalty e: how each theta follows the prior mean of its intercept. Kept, to save reading all roots.
        self.pull = self.add_weight((count, size), "zeros", name="pull", trainable=False)
        self.summary.assign(np.eye(5)[IS_ON] * is_on)
        self.clear()
        self.built = True

    def clear(self) -> None:
        """Forgets every row."""
        self.summary.assign(self.summary.numpy() * np.eye(5)[IS_ON])
        self.pull.assign(np.broadcast_to(self._intercept, self.pull.shape))

    def prior_mean(self) -> tf.Tensor:
        """What the level adds to the prior mean of each theta, [D]."""
        summary = self.summary.value
        return summary[IS_ON] * summary[MEAN] * self._intercept

    def pull_of(self, root: tf.Tensor, prior: Prior) -> tf.Tensor:
        """The value of `pull` [K, D] for the roots [K, D, D]."""
        whitened = tf.reduce_sum(root * prior.penalised(tf.constant(self._intercept[None])), 2, keepdims=True)
        return tf.reduce_sum(root * whitened, 1)

    def summary_after(
        self, rewards: tf.Tensor, weights: tf.Tensor | None, row_decay: tf.Tensor | None, old_decay: tf.Tensor | None
    ) -> tf.Tensor:
        """The `summary` after a batch. `row_decay` [B] and `old_decay` discount its rows and all earlier ones."""
        is_on, weight, mean, low, high = tf.unstack(self.summary.value)
        weights = tf.ones_like(rewards) if weights is None else weights
        is_first, weight = weight == 0, (weight if old_decay is None else old_decay * weight) + tf.reduce_sum(weights)
        # Offsets from one of the rewards make the mean of equal rewards exact.
        start = tf.where(is_first, rewards[tf.argmax(weights)], mean)
        mean = start + tf.math.divide_no_nan(tf.reduce_sum(weights * (rewards - start)), weight)
        # An extreme fades towards the mean as an error would, so that it is forgotten too.
        new = rewards - mean if row_decay is None else tf.sqrt(row_decay) * (rewards - mean)
        old = tf.where(is_first, tf.zeros_like(mean), tf.stack([low, high]) - mean)
        gaps = tf.concat([new, old if old_decay is None else tf.sqrt(old_decay) * old], 0)
        return tf.stack([is_on, weight, mean, mean + tf.reduce_min(gaps), mean + tf.reduce_max(gaps)])

    def recentred(self, old: Posterior, pull: tf.Tensor, summary: tf.Tensor, prior: Prior) -> Posterior:
        """The regressions that the same rows would have given under the mean in `summary`."""
        if not self.has_intercept:
            return old
        shift = summary[IS_ON] * (summary[MEAN] - self.summary.value[MEAN])
        weight, errors = tf.unstack(old.tallies, 2, axis=1)
        force = prior.penalised(tf.constant(self._intercept[None]))
        more = shift * tf.reduce_sum(force * (shift * (self._intercept - pull) - 2 * (old.theta - prior.mean)), 1)
        errors = tf.where(weight > 0, tf.nn.relu(errors + more), errors)
        return Posterior(old.root, old.theta + shift * pull, tf.stack([weight, errors], 1))

    def reward_range(self, summary: tf.Tensor, largest: tf.Tensor) -> tf.Tensor:
        """The range of the rewards in `summary`. Without a level or an intercept, the `largest` reward."""
        return tf.where(summary[IS_ON] > 0, summary[HIGH] - summary[LOW], largest) if self.has_intercept else largest


class BayesianRidge(keras.Layer):
    """`count` independent regressions on `size` features that start at the penalty `lambda_`, in float64."""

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
        # With a `RewardLevel` it holds the range of the rewards instead.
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

    def restart(self, first: int, prior: Prior) -> None:
        """Puts the regressions from `first` on, which have no rows, at the `prior`."""
        root = np.linalg.inv(prior.scaled(tf.eye(self.size, dtype=tf.float64)))
        for variable, value in ((self.root, root), (self.theta, prior.mean)):
            variable.value[first:].assign(np.broadcast_to(value, (self.count - first, *value.shape)))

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
        prior: Prior,
        level: RewardLevel | None = None,
    ) -> tf.Tensor:
        """Adds B rows, all of them or none. A tensor function.

        Args:
            features: Gives the features [b, D] of a slice of the rows, so that they need not all be in memory.
            rewards: Their rewards, [B].
            index: The regression of each, [B].
            weights: Their weights, [B], or None for 1.
            prior: The prior that the regressions have now.
            level: The reward level to keep up to date, if there is one.

        Returns:
            Whether the result was finite. If not, nothing has changed.
        """
        variables = Posterior(*map(as_tf, (self.root, self.theta, self.tallies)))
        whole, rows, largest = variables, size_of(rewards, 0), self.largest_reward.value
        # How much of its weight each row has left after this batch, and how much all earlier rows have.
        row_decay, old_decay = None if weights is None else tf.cast(weights > 0, tf.float64), None
        if self.half_life is not None:
            row_decay, halvings = decays(tf.ones_like(rewards) if row_decay is None else row_decay, self.half_life)
            weights = row_decay if weights is None else row_decay * weights
            most = rows if isinstance(rows, int) else math.inf
            whole = forget(Posterior(*map(tf.identity, whole)), halvings, most / self.half_life, prior)
            old_decay = 0.5**halvings
            largest = largest * tf.sqrt(old_decay)
        largest = tf.maximum(
            largest, tf.reduce_max(tf.abs(rewards if row_decay is None else rewards * tf.sqrt(row_decay)))
        )
        if level is not None:
            summary = level.summary_after(rewards, weights, row_decay, old_decay)
            pull = as_tf(level.pull) if old_decay is None else level.pull_of(whole.root, prior)
            whole, largest = level.recentred(whole, pull, summary, prior), level.reward_range(summary, largest)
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
            commit_rows(as_tf(level.pull), pull, tf.gather(pull, touched), level.pull_of(new.root, prior))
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
    """The rows in a chunk: as many as `BUDGET` allows, and enough that factorising costs less than reading them."""
    return max(BUDGET // size, 8 * size)


def _check_fits(count: int, size: int) -> None:
    needed, available = 8 * count * size * size, machine_memory()[0]
    if needed * _WORKING_COPIES > available:
        raise ConfigError(
            f"{size:,} features need {count:,} float64 matrices of {size:,} x {size:,}: {needed / 1e9:,.1f} GB, and "
            f"{_WORKING_COPIES} times that during an update. This machine has {available / 1e9:,.1f} GB of memory. "
            "Use fewer features, by hashing or an embedding."
        )
