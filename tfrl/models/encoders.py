"""Layers that turn an encoded observation into one feature vector."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec import leaf_codecs
from tfrl.codec.codec import without_mask
from tfrl.errors import ConfigError

Initializer: TypeAlias = Callable[[], keras.Initializer]


def orthogonal(gain: float = math.sqrt(2)) -> keras.Initializer:
    """For policy gradients (Engstrom et al. 2020, arXiv:2005.12729)."""
    return keras.initializers.Orthogonal(gain)


def fan_in_uniform() -> keras.Initializer:
    """For Q-learning: uniform within 1 / sqrt(fan in) (Lillicrap et al. 2016, arXiv:1509.02971)."""
    return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")


def dense_layers(widths: Sequence[int], activation: str, initializer: Initializer) -> list[keras.Layer]:
    try:
        function = keras.activations.get(activation)
    except ValueError:
        raise ConfigError(
            f"fcnet_activation {activation!r} is no Keras activation. Try tanh, relu, silu or linear."
        ) from None
    return [keras.layers.Dense(width, function, kernel_initializer=initializer()) for width in widths]


def default_filters(height: int, width: int) -> list[list[int]]:
    """[[channels, kernel, stride], ...]: from 36 pixels up those of Mnih et al. (2015), and smaller below."""
    side = min(height, width)
    if side >= 36:
        filters = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
    else:
        filters = [[32, 4, 2], [64, 3, 1]] if side >= 13 else [[16, 2, 1], [32, 2, 1], [32, 2, 1]]
    for _, kernel, stride in filters:
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
    while height * width > 128 and min(height, width) >= 3:  # Keeps the next dense layer small.
        filters.append([64, 3, 2])
        height, width = (height - 1) // 2, (width - 1) // 2
    return filters


class Stack(keras.Layer):
    """Layers in a row. Unlike `keras.Sequential` it may be empty, and takes any leading axes."""

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        super().__init__()
        self.steps = list(layers)

    def build(self, input_shape: Any) -> None:
        """Each layer builds itself when it is first called."""

    def call(self, features: tf.Tensor) -> tf.Tensor:
        for layer in self.steps:
            features = layer(features)
        return features


class LeafEncoder(keras.Layer):
    """Convolutions and then dense layers for an image; dense layers for anything else."""

    def __init__(self, leaf: spaces.Leaf, config: Mapping[str, Any], initializer: Initializer) -> None:
        super().__init__(autocast=False)
        self._leaf, self.is_image = leaf, spaces.is_image(leaf)
        self._shape = tuple(leaf_codecs.encode_observation(leaf, tf.constant(spaces.zeros(leaf))).shape)
        filters = config["conv_filters"] if spaces.is_image(leaf) else []
        filters = default_filters(*self._shape[:2]) if filters is None else filters
        size = np.array(self._shape[:2])
        for _, kernel, stride in filters:
            size = (size - kernel) // stride + 1
            if size.min() < 1:
                raise ConfigError(f"conv_filters {filters} are too large for an image of {self._shape}.")
        self.convolutions = Stack(
            [keras.layers.Conv2D(*layer, activation="relu", kernel_initializer=initializer()) for layer in filters]
        )
        widths, activation = config["fcnet_hiddens"], config["fcnet_activation"]
        if filters:
            usual = [512 if min(self._shape[:2]) >= 36 else 128]
            given = config.get("post_fcnet_hiddens")
            widths, activation = usual if given is None else given, "relu"
        self.dense = Stack(dense_layers(widths, activation, initializer))

    def build(self, input_shape: Any) -> None:
        """Each layer builds itself when it is first called."""

    def call(self, features: tf.Tensor) -> tf.Tensor:
        rank = len(self._shape)
        if not features.dtype.is_floating:  # A raw observation, given to a model that has no policy.
            features = leaf_codecs.encode_observation(self._leaf, features)
        features = tf.cast(features, tf.float32)
        if not self.convolutions.steps:
            return self.dense(leaf_codecs.flatten_tail(features, self._shape))
        maps = self.convolutions(tf.reshape(features, [-1, *self._shape]))  # [B x T, H, W, C]
        flat = self.dense(leaf_codecs.flatten_tail(maps, maps.shape[1:]))
        lead = [tf.shape(features)[axis] for axis in range(features.shape.rank - rank)]
        return tf.reshape(flat, [*lead, flat.shape[-1]])


class Encoder(keras.Layer):
    """One encoder for each leaf of an observation, side by side: nest of [..., *leaf] -> [..., features]."""

    def __init__(self, space: gym_spaces.Space, config: Mapping[str, Any], initializer: Initializer) -> None:
        super().__init__(autocast=False)
        leaves = list(spaces.leaves(without_mask(space), "observation space"))
        self._paths = tuple(path for path, _ in leaves)
        self.leaves = [LeafEncoder(leaf, config, initializer) for _, leaf in leaves]
        # Without a layer across the leaves, a linear head could only add up their separate effects.
        widths = config["fcnet_hiddens"][-1:] if len(leaves) > 1 else []
        self.joint = Stack(dense_layers(widths, config["fcnet_activation"], initializer))

    def idle_settings(self) -> dict[str, str]:
        """The settings that this observation leaves unused, each with the reason."""
        if not any(leaf.is_image for leaf in self.leaves):
            return dict.fromkeys(("conv_filters", "post_fcnet_hiddens"), "the observation has no image")
        if len(self.leaves) == 1 and self.leaves[0].convolutions.steps:
            reason = "the observation is one image, which conv_filters and post_fcnet_hiddens serve"
            return dict.fromkeys(("fcnet_hiddens", "fcnet_activation"), reason)
        return {}

    def encode(self, obs: Any) -> tf.Tensor:
        features = [
            leaf(tf.convert_to_tensor(spaces.pick(obs, path)))
            for path, leaf in zip(self._paths, self.leaves, strict=True)
        ]
        return self.joint(features[0] if len(features) == 1 else tf.concat(features, -1))


def has_images(space: gym_spaces.Space) -> bool:
    return any(spaces.is_image(leaf) for _, leaf in spaces.leaves(space))


def blank_obs(space: gym_spaces.Space, *lead: int) -> Any:
    """An encoded observation of zeros, to build layers with."""
    seen = without_mask(space)
    leaves = (
        leaf_codecs.encode_observation(leaf, tf.constant(spaces.zeros(leaf, *lead)))
        for _, leaf in spaces.leaves(seen, "observation space")
    )
    return spaces.pack(seen, leaves)
