"""The arithmetic that losses share, as pure tensor functions."""

from collections.abc import Mapping

import tensorflow as tf

from tfrl.data.returns import advantages, masked_mean, masked_variance, returns_to_go, standardized, td_targets

__all__ = [
    "advantages",
    "critic_errors",
    "huber",
    "masked_mean",
    "masked_variance",
    "returns_to_go",
    "standardized",
    "td_targets",
]


def huber(errors: tf.Tensor, threshold: float | None) -> tf.Tensor:
    """Half the square of each error, which goes on as a straight line beyond `threshold` (Huber 1964)."""
    size = tf.abs(errors)
    inner = size if threshold is None else tf.minimum(size, threshold)
    return inner * (size - 0.5 * inner)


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
