"""The arithmetic that losses share, as pure tensor functions."""

from collections.abc import Mapping
from typing import Protocol

import tensorflow as tf

from tfrl.data.returns import advantages, masked_mean, masked_variance, returns_to_go, standardized, td_targets

__all__ = [
    "advantages",
    "critic_errors",
    "expectile",
    "huber",
    "masked_mean",
    "masked_variance",
    "returns_to_go",
    "reward_scale",
    "standardized",
    "td_targets",
]


def huber(errors: tf.Tensor, threshold: float | None) -> tf.Tensor:
    """Half the square of each error, which goes on as a straight line beyond `threshold` (Huber 1964)."""
    size = tf.abs(errors)
    inner = size if threshold is None else tf.minimum(size, threshold)
    return inner * (size - 0.5 * inner)


def expectile(errors: tf.Tensor, level: float) -> tf.Tensor:
    """Each error's square, times `level` if it is positive and otherwise 1 - `level` (Newey and Powell 1987)."""
    return tf.where(errors > 0, level, 1 - level) * tf.square(errors)


class _Scaler(Protocol):
    def scale(self) -> tf.Tensor: ...


class _Codec(Protocol):
    @property
    def reward_normalizer(self) -> _Scaler | None: ...


class _Policy(Protocol):
    @property
    def codec(self) -> _Codec: ...


def reward_scale(policy: _Policy) -> tf.Tensor:
    """What `normalize_rewards` divides a policy's rewards by, and so its values: 1 if that is off."""
    normalizer = policy.codec.reward_normalizer
    return tf.constant(1.0) if normalizer is None else normalizer.scale()


def critic_errors(
    q_values: tf.Tensor, targets: tf.Tensor, batch: Mapping[str, tf.Tensor]
) -> tuple[tf.Tensor, dict[str, tf.Tensor], tf.Tensor]:
    """Fits critics' `q_values` [critics, B] to `targets` [B] (Fujimoto et al. 2018, arXiv:1802.09477).

    Gives the arguments of a `tfrl.Loss`: the sum of each critic's mean squared error under the batch's `weights`,
    statistics, and each row's mean absolute error [B].
    """
    q_values = tf.cast(tf.convert_to_tensor(q_values), tf.float32)
    errors = q_values - targets
    loss = tf.reduce_sum(tf.reduce_mean(batch.get("weights", 1.0) * tf.square(errors), 1))
    sizes = tf.reduce_mean(tf.abs(errors), 0)
    return loss, {"q_mean": tf.reduce_mean(q_values), "td_error_mean": tf.reduce_mean(sizes)}, sizes
