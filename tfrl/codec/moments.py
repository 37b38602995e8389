"""Running mean and variance, as variables."""

import numpy as np
import tensorflow as tf

from tfrl.graph.variables import AddVariable


class Moments:
    """The mean and variance of all values seen, in float64, merged as by Chan, Golub and LeVeque (1979).

    Before any value they are 0 and 1.
    """

    def __init__(self, add_variable: AddVariable, name: str, shape: tuple[int, ...], scope: str) -> None:
        self.count = add_variable(f"{name}/count", np.float64(0), scope)
        self.mean = add_variable(f"{name}/mean", np.zeros(shape), scope)
        self.variance = add_variable(f"{name}/variance", np.ones(shape), scope)
        self.variables = [self.count, self.mean, self.variance]

    def update(self, values: tf.Tensor, mask: tf.Tensor | None = None) -> None:
        """Adds `values` [..., *shape], where `mask` [...] is true."""
        shape = self.mean.shape
        values = tf.reshape(tf.cast(values, tf.float64), [-1, *shape])
        mask = tf.ones(tf.shape(values)[:1], tf.bool) if mask is None else mask
        # A compiled loop reports a NaN only afterwards, and it must not have stuck here.
        is_finite = tf.reduce_all(tf.math.is_finite(values), list(range(1, len(shape) + 1)))
        mask = tf.reshape(tf.reshape(mask, [-1]) & is_finite, [-1] + [1] * len(shape))
        count = tf.reduce_sum(tf.cast(mask, tf.float64))
        zero = tf.zeros((), tf.float64)
        mean = tf.math.divide_no_nan(tf.reduce_sum(tf.where(mask, values, zero), 0), count)
        squares = tf.reduce_sum(tf.where(mask, tf.square(values - mean), zero), 0)
        self._merge(count, mean, tf.math.divide_no_nan(squares, count))

    def absorb(self, other: "Moments") -> None:
        """Moves all that `other` has seen into these."""
        self._merge(other.count, other.mean, other.variance)
        other.clear()

    def clear(self) -> None:
        self.count.assign(0.0)
        self.mean.assign(tf.zeros_like(self.mean))
        self.variance.assign(tf.ones_like(self.variance))

    def _merge(self, count: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> None:
        share = tf.math.divide_no_nan(count, self.count + count)
        gap = mean - self.mean
        self.variance.assign((1 - share) * self.variance + share * variance + share * (1 - share) * gap**2)
        self.mean.assign_add(share * gap)
        self.count.assign_add(count)
