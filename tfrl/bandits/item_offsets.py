"""`ItemOffsets`: what each item of a catalogue earns beyond what its features predict."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfrl.bandits.evidence import Moments, choose_penalties
from tfrl.bandits.posterior import decays
from tfrl.bandits.ridge import BayesianRidge, rows_at_once
from tfrl.graph.compilation import size_of


class ItemOffsets(keras.Layer):
    """A ridge estimate of each item's mean error under the regression, with a penalty that the evidence chooses.

    Without it, items whose features are alike would score alike, however their own rows went. Errors are always those
    of the present coefficients, since each item's sums of features and rewards are kept.

    Args:
        capacity: The number of items that there is room for.
        size: The number of the regression's features.
    """

    def __init__(self, capacity: int, size: int) -> None:
        super().__init__(dtype="float64")
        # Over each item's rows, the weighted sums of the features, of the rewards, and of 1.
        self.sums = self.add_weight((capacity, size + 2), "zeros", name="sums", trainable=False)
        self.variance = self.add_weight((), "zeros", name="variance", trainable=False)  # 1 / penalty. 0 until chosen.
        self.built = True

    def clear(self) -> None:
        """Forgets every row."""
        self.set_weights([np.zeros(each.shape) for each in self.variables])

    def add(
        self,
        features: Callable[[slice], tf.Tensor],
        rewards: tf.Tensor,
        items: tf.Tensor,
        weights: tf.Tensor | None,
        half_life: float | None,
    ) -> tf.Tensor:
        """Adds rows, which are given as to `BayesianRidge.fit`, and returns true. A tensor function."""
        sums, step = self.sums.value, rows_at_once(self.sums.shape[1])
        weights = tf.ones_like(rewards) if weights is None else weights
        if half_life is not None:
            row_decay, halvings = decays(tf.cast(weights > 0, tf.float64), half_life)
            weights *= row_decay
            sums.assign(sums * 0.5**halvings)

        def add_chunk(start: tf.Tensor) -> tuple[tf.Tensor]:
            own = rewards[(part := slice(start, start + step))][:, None]
            rows = tf.concat([features(part), own, tf.ones_like(own)], 1)
            sums.scatter_nd_add(items[part][:, None], weights[part][:, None] * rows)
            return (start + step,)

        tf.while_loop(lambda start: start < size_of(rewards, 0), add_chunk, (0,), parallel_iterations=1)
        return tf.constant(True)

    def _errors(self, ridge: BayesianRidge) -> tf.Tensor:
        """The weighted sum of each item's errors, [capacity]."""
        to_error = tf.concat([-ridge.theta.value[0], np.array([1.0, 0.0])], 0)
        return tf.reduce_sum(self.sums.value * to_error, 1)

    def variances(self) -> tf.Tensor:
        """The posterior variances [capacity], in units of the noise."""
        return self.variance.value / (1 + self.variance.value * tf.maximum(self.sums.value[:, -1], 0))

    def means(self, ridge: BayesianRidge) -> tf.Tensor:
        """The posterior means [capacity]."""
        return self._errors(ridge) * self.variances()

    def choose(self, ridge: BayesianRidge) -> None:
        """Chooses the penalty anew."""
        weights, (total, squares) = self.sums.numpy()[:, -1], ridge.tallies.numpy()[0]
        if weights.any() and ridge.largest_reward.numpy():
            errors = self._errors(ridge).numpy()
            moments = Moments(weights[:, None, None], errors[:, None], squares * weights / total, weights)
            self.variance.assign(1 / choose_penalties(moments, np.zeros(1, int), shares=False)[0, 0])
