"""Residual layers whose weights, features and gradients keep their size, so that they can learn fast without diverging.

They are those of FlashSAC (Kim et al. 2026).
"""

import math
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tfrl.data.returns import column_means
from tfrl.errors import ConfigError

_EPSILON = 1e-5  # Added to a variance.
_MOMENTUM = 0.01  # Share of the way that running statistics move with each batch.
_EXPANSION = 4  # A block's inner width, as a multiple of the trunk's.


@keras.saving.register_keras_serializable("tfrl")
class FixedNorm(keras.constraints.Constraint):
    """Projects weights onto a sphere after each optimizer step (Lyle et al. 2024, arXiv:2407.01800).

    Where a normalisation follows, the weights' size means nothing, but as it grew each step would turn them less.

    Args:
        length: The sphere's radius.
        axis: Each vector along this axis gets that length. For a kernel, 0 is each unit's incoming weights. None: all
            the weights together.
    """

    def __init__(self, length: float = 1.0, axis: int | None = 0) -> None:
        self.length, self.axis = length, axis

    def __call__(self, weights: tf.Tensor) -> tf.Tensor:
        weights = tf.convert_to_tensor(weights)
        squares = tf.reduce_sum(tf.square(weights), self.axis, keepdims=True)
        return weights * (self.length * tf.math.rsqrt(tf.maximum(squares, 1e-16)))

    def get_config(self) -> Mapping[str, float | None]:
        return {"length": self.length, "axis": self.axis}


def unit_dense(units: int, use_bias: bool = False, dtype: keras.DTypePolicy | str | None = None) -> keras.Layer:
    """A linear map in which each unit's incoming weights have length 1, from the start."""
    orthogonal, constraint = keras.initializers.Orthogonal(), FixedNorm()

    def initializer(shape: Sequence[int], dtype: str | None = None) -> tf.Tensor:
        return constraint(orthogonal(shape, dtype))

    return keras.layers.Dense(
        units, use_bias=use_bias, kernel_initializer=initializer, kernel_constraint=constraint, dtype=dtype
    )


class BatchNorm(keras.Layer):
    """Batch normalisation (Ioffe and Szegedy 2015, arXiv:1502.03167), whose gain and offset together keep their length.

    Under a strategy, its statistics are those of all replicas' rows. It computes in float32.
    """

    def __init__(self) -> None:
        super().__init__(dtype="float32")

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        width = input_shape[-1]
        assert width is not None
        self.gain_and_offset = self.add_weight(
            (2, width),
            lambda shape, dtype: tf.stack([tf.ones(width), tf.zeros(width)]),
            constraint=FixedNorm(math.sqrt(width), None),
            name="gain_and_offset",
        )
        self.mean, self.variance = (
            self.add_weight((width,), first, trainable=False, aggregation="only_first_replica", name=name)
            for name, first in (("mean", "zeros"), ("variance", "ones"))
        )

    def call(self, features: tf.Tensor, training: bool = False) -> tf.Tensor:
        gain, offset = tf.unstack(self.gain_and_offset.value)
        if not (training and self.trainable):
            return (features - self.mean) * (gain * tf.math.rsqrt(self.variance + _EPSILON)) + offset
        mean = column_means(features)
        centred = features - mean
        variance = column_means(tf.square(centred))
        for running, found in ((self.mean, mean), (self.variance, variance)):
            # An update on a bad batch is skipped, and must leave nothing behind in a target network either.
            running.assign_add(tf.where(tf.math.is_finite(variance), _MOMENTUM * (found - running), 0.0))
        return centred * (gain * tf.math.rsqrt(variance + _EPSILON)) + offset


class ResidualBlock(keras.Layer):
    """Adds two layers to its input, of which the first is wider. Each is linear, normalised and then activated."""

    def __init__(self, width: int, activation: Callable[[tf.Tensor], tf.Tensor], dtype: keras.DTypePolicy) -> None:
        super().__init__(dtype="float32")
        self.linears = [unit_dense(units, dtype=dtype) for units in (_EXPANSION * width, width)]
        self.norms = [BatchNorm(), BatchNorm()]
        self._activation = activation

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        for linear, norm in zip(self.linears, self.norms, strict=True):
            linear.build(input_shape)
            input_shape = linear.compute_output_shape(input_shape)
            norm.build(input_shape)

    def call(self, features: tf.Tensor, training: bool = False) -> tf.Tensor:
        change = features
        for linear, norm in zip(self.linears, self.norms, strict=True):
            change = self._activation(norm(linear(change), training=training))
        return features + change


@keras.saving.register_keras_serializable("tfrl")
class ResidualTrunk(keras.Layer):
    """FlashSAC's normalised residual network, as one Keras layer from `[..., inputs]` to `[..., width]`.

    It is batch normalisation, a linear map, residual blocks and RMS normalisation (Kim et al. 2026), so a loss must
    call it with `training=True`. Every weight carries a `FixedNorm`, and any Keras optimizer keeps it at its length.
    The output is float32.

    Args:
        width: The size of its output, and of the features that its blocks add to.
        num_blocks: How many residual blocks it has.
        activation: The Keras name of the blocks' activation.
        **kwargs: Those of `keras.Layer`.

    Example:
        ```python
        model = keras.Sequential([tfrl.models.ResidualTrunk(64), keras.layers.Dense(2)])
        assert model(tf.ones([8, 4]), training=True).shape == (8, 2)
        ```
    """

    def __init__(self, width: int = 128, num_blocks: int = 1, activation: str = "relu", **kwargs: object) -> None:
        super().__init__(**(kwargs | {"autocast": False}))
        if width < 1 or num_blocks < 0:
            raise ConfigError(f"A ResidualTrunk cannot have a width of {width} and {num_blocks} blocks.")
        self.width, self.activation = width, activation
        self.first_norm, self.first = BatchNorm(), unit_dense(width, dtype=self.dtype_policy)
        function = keras.activations.get(activation)
        self.blocks = [ResidualBlock(width, function, self.dtype_policy) for _ in range(num_blocks)]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        for layer in (self.first_norm, self.first):
            layer.build(input_shape)
        for block in self.blocks:
            block.build(self.compute_output_shape(input_shape))
        constraint = FixedNorm(math.sqrt(self.width))
        self.gain = self.add_weight((self.width,), "ones", "float32", constraint=constraint, name="gain")

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.width)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        features = tf.cast(self.first(self.first_norm(inputs, training=training)), tf.float32)
        for block in self.blocks:
            features = block(features, training=training)
        squares = tf.reduce_mean(tf.square(features), -1, keepdims=True)
        return features * tf.math.rsqrt(squares + _EPSILON) * tf.cast(self.gain, tf.float32)

    def get_config(self) -> Mapping[str, object]:
        own = {"width": self.width, "num_blocks": len(self.blocks), "activation": self.activation}
        return keras.Layer.get_config(self) | own
