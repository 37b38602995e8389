"""The few formulas of probability that built-in algorithms need at each step.

TensorFlow Probability has them too, but takes a quarter of TensorFlow's own time to import. It is loaded for the rest.
"""

import importlib
import math
from typing import Self, TypeAlias

import tensorflow as tf

from tfrl.nests import Nest

TfpDistribution: TypeAlias = Nest  # It has no type stubs.

# Not -inf, which makes p log p NaN, nor the smallest float, whose gradients overflow.
MASKED_LOGIT = -1e9
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class _OnFirstUse:
    def __getattr__(self, name: str) -> TfpDistribution:
        if name.startswith("__"):  # As `inspect` and `doctest` ask of all that a module holds.
            raise AttributeError(name)
        with tf.init_scope():  # The first use may be in a trace.
            return getattr(importlib.import_module("tensorflow_probability").distributions, name)


tfd = _OnFirstUse()


class Law:
    """Stands in for one of TensorFlow Probability's distributions, under the same names. The last axis is the event."""

    def as_tfp(self) -> TfpDistribution:
        raise NotImplementedError

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.as_tfp(), name)


class CategoricalLaw(Law):
    def __init__(self, logits: tf.Tensor) -> None:
        self.logits = logits

    def as_tfp(self) -> TfpDistribution:
        return tfd.Categorical(self.logits)

    def mode(self) -> tf.Tensor:
        return tf.argmax(self.logits, -1, tf.int32)

    def entropy(self) -> tf.Tensor:
        logs = self.finite_logs()
        return -tf.reduce_sum(tf.exp(logs) * logs, -1)

    def kl_divergence(self, other: Self) -> tf.Tensor:
        logs = self.finite_logs()
        return tf.reduce_sum(tf.exp(logs) * (logs - other.finite_logs()), -1)

    def finite_logs(self) -> tf.Tensor:
        """The log-probabilities, even if a model masks with -inf. NaN stays NaN."""
        logs = tf.nn.log_softmax(self.logits)
        return tf.where(logs < MASKED_LOGIT, tf.constant(MASKED_LOGIT, logs.dtype), logs)


class NormalLaw(Law):
    def __init__(self, loc: tf.Tensor, log_scale: tf.Tensor) -> None:
        self.loc, self.log_scale, self.scale, self.dtype = loc, log_scale, tf.exp(log_scale), loc.dtype

    def as_tfp(self) -> TfpDistribution:
        return tfd.Independent(tfd.Normal(self.loc, self.scale), 1)

    def log_prob(self, values: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(0.5 * tf.square((values - self.loc) / self.scale) + self.log_scale + _HALF_LOG_TWO_PI, -1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.log_scale + (0.5 + _HALF_LOG_TWO_PI), -1)

    def kl_divergence(self, other: Self) -> tf.Tensor:
        log_ratio, gap = self.log_scale - other.log_scale, (self.loc - other.loc) / other.scale
        return tf.reduce_sum(0.5 * (tf.square(gap) + tf.math.expm1(2 * log_ratio)) - log_ratio, -1)


class PointLaw(Law):
    def __init__(self, loc: tf.Tensor) -> None:
        self.loc = loc

    def as_tfp(self) -> TfpDistribution:
        return tfd.Independent(tfd.Deterministic(self.loc), 1)


class UniformLaw(Law):
    """On [-1, 1], in the shape of `like`."""

    def __init__(self, like: tf.Tensor) -> None:
        self.ones = tf.ones_like(like)

    def as_tfp(self) -> TfpDistribution:
        return tfd.Independent(tfd.Uniform(-self.ones, self.ones), 1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.ones * math.log(2), -1)
