"""The level of the rewards, which makes regressions indifferent to an offset.

The penalty pulls each intercept towards the mean of all rewards, and not towards 0. That mean moves with every batch,
and the regressions are moved with it exactly, so the result is still the same in any order of the rows.
"""

import keras
import numpy as np
import tensorflow as tf

from tfrl.bandits.posterior import Posterior

# The entries of `summary`. Weights that were learned without a level have the first at 0, and go on without one.
IS_ON, WEIGHT, MEAN, LOW, HIGH = range(5)


class RewardLevel(keras.Layer):
    """For `count` regressions on `size` features, of which the last is the intercept if there is one."""

    def __init__(self, count: int, size: int, lambda_: float, has_intercept: bool, is_on: bool) -> None:
        super().__init__(dtype="float64")
        self._penalty, self.has_intercept = lambda_, has_intercept
        self._intercept = np.eye(size)[-1] * has_intercept
        self.summary = self.add_weight((5,), "zeros", name="summary", trainable=False)
        # lambda A^-1 e: how each theta follows the prior mean of its intercept. Kept, to save reading all roots.
        self.pull = self.add_weight((count, size), "zeros", name="pull", trainable=False)
        self.summary.assign(np.eye(5)[IS_ON] * is_on)
        self.clear()
        self.built = True

    def clear(self) -> None:
        """Forgets every row."""
        self.summary.assign(self.summary.numpy() * np.eye(5)[IS_ON])
        self.pull.assign(np.broadcast_to(self._intercept, self.pull.shape))

    def prior_mean(self) -> tf.Tensor:
        """Of each theta, [D]."""
        summary = self.summary.value
        return summary[IS_ON] * summary[MEAN] * self._intercept

    def pull_of(self, root: tf.Tensor) -> tf.Tensor:
        """[K, D], from roots [K, D, D]."""
        return (self._penalty * self.has_intercept) * tf.reduce_sum(root * root[:, :, -1:], 1)

    def summary_after(
        self, rewards: tf.Tensor, weights: tf.Tensor | None, fading: tf.Tensor | None, kept: tf.Tensor | None
    ) -> tf.Tensor:
        """`fading` [B] and `kept` are the shares of their weights that these rows and the earlier ones have left."""
        is_on, weight, mean, low, high = tf.unstack(self.summary.value)
        weights = tf.ones_like(rewards) if weights is None else weights
        is_first, weight = weight == 0, (weight if kept is None else kept * weight) + tf.reduce_sum(weights)
        # Counted from one of the rewards, equal ones have exactly their own mean.
        start = tf.where(is_first, rewards[tf.argmax(weights)], mean)
        mean = start + tf.math.divide_no_nan(tf.reduce_sum(weights * (rewards - start)), weight)
        # An extreme fades towards the mean as an error would, so that it is forgotten too.
        new = rewards - mean if fading is None else tf.sqrt(fading) * (rewards - mean)
        old = tf.where(is_first, tf.zeros_like(mean), tf.stack([low, high]) - mean)
        gaps = tf.concat([new, old if kept is None else tf.sqrt(kept) * old], 0)
        return tf.stack([is_on, weight, mean, mean + tf.reduce_min(gaps), mean + tf.reduce_max(gaps)])

    def recentred(self, old: Posterior, pull: tf.Tensor, summary: tf.Tensor) -> Posterior:
        """The regressions that the same rows would have given under the mean in `summary`."""
        if not self.has_intercept:
            return old
        before = self.summary.value[MEAN]
        shift = summary[IS_ON] * (summary[MEAN] - before)
        weight, errors = tf.unstack(old.tallies, 2, axis=1)
        more = self._penalty * shift * (shift * (1 - pull[:, -1]) - 2 * (old.theta[:, -1] - before))
        errors = tf.where(weight > 0, tf.nn.relu(errors + more), errors)
        return Posterior(old.root, old.theta + shift * pull, tf.stack([weight, errors], 1))

    def spread(self, summary: tf.Tensor, largest: tf.Tensor) -> tf.Tensor:
        """What stands for the `largest` reward where 0 means nothing."""
        return tf.where(summary[IS_ON] > 0, summary[HIGH] - summary[LOW], largest) if self.has_intercept else largest
