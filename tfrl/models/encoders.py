"""Layers that turn an encoded observation into one feature vector."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec import leaf_codecs
from tfrl.codec.features import Feature, features_of, seen_space
from tfrl.errors import ConfigError
from tfrl.memory import machine_memory
from tfrl.nests import Nest
from tfrl.spaces.lists import PRESENT

Initializer: TypeAlias = Callable[[], keras.Initializer]


def orthogonal(gain: float = math.sqrt(2)) -> keras.Initializer:
    """The usual initialiser for policy gradients (Engstrom et al. 2020, arXiv:2005.12729)."""
    return keras.initializers.Orthogonal(gain)


def fan_in_uniform() -> keras.Initializer:
    """The usual initialiser for Q-learning: within 1 / sqrt(fan in) (Lillicrap et al. 2016, arXiv:1509.02971)."""
    return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")


def activation_named(name: str) -> Callable[[tf.Tensor], tf.Tensor]:
    try:
        return keras.activations.get(name)
    except ValueError:
        raise ConfigError(
            f"fcnet_activation {name!r} is no Keras activation. Try tanh, relu, silu or linear."
        ) from None


def dense_layers(
    widths: Sequence[int], activation: str, initializer: Initializer, dtype: str | None = None
) -> list[keras.Layer]:
    function = activation_named(activation)
    return [keras.layers.Dense(width, function, kernel_initializer=initializer(), dtype=dtype) for width in widths]


def default_filters(height: int, width: int) -> list[list[int]]:
    """[[channels, kernel, stride], ...] for an image: from 36 pixels up those of Mnih et al. (2015)."""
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
    """Layers in sequence. Unlike `keras.Sequential` it may be empty, and takes any leading axes."""

    def __init__(self, layers: Sequence[keras.Layer], dtype: str | None = None) -> None:
        super().__init__(dtype=dtype)
        self.steps = list(layers)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Each layer builds itself when it is first called."""

    def call(self, features: tf.Tensor) -> tf.Tensor:
        for layer in self.steps:
            features = layer(features)
        return features


class IdEmbedding(keras.layers.Embedding):
    """Ids [..., *leaf] -> [..., elements x width]. The parts of a `MultiDiscrete` have rows of their own."""

    def __init__(self, feature: Feature) -> None:
        leaf, width = feature.leaf, feature.embedding or 0
        if isinstance(leaf, gym_spaces.Box):
            lowest = int(leaf.low.min())
            rows, offsets = int(leaf.high.max()) - lowest + 1, np.array(-max(lowest, -(2**62)))
        else:
            counts = np.array(leaf.n if isinstance(leaf, gym_spaces.Discrete) else getattr(leaf, "nvec", 0), np.int64)
            rows, offsets = (
                int(counts.sum()),
                counts.cumsum().reshape(counts.shape) - counts - getattr(leaf, "start", 0),
            )
        if (size := 4 * rows * width) > machine_memory()[0]:
            raise ConfigError(
                f"The embedding of {feature.key!r} needs {size / 1e9:,.0f} GB: a row for each of the {rows:,} ids in "
                f"{leaf}. Give the space tighter bounds, or hash the ids into fewer."
            )
        super().__init__(rows, width, dtype="float32")
        self._offsets, self._rank = np.asarray(offsets, np.int64), len(leaf.shape or ())

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        # Keras would read the whole table first, which copies it if it gets sparse updates.
        rows = tf.gather(self.embeddings.value, tf.cast(ids, tf.int64) + self._offsets)
        return leaf_codecs.flatten_tail(rows, tuple(rows.shape[-self._rank - 1 :]))


class LeafEncoder(keras.Layer):
    """Convolutions and then dense layers for an image or a stack of frames; dense layers for anything else."""

    def __init__(
        self, feature: Feature, config: Mapping[str, Any], initializer: Initializer, dtype: str | None
    ) -> None:
        super().__init__(autocast=False, dtype=dtype)
        self.feature, self.is_image = feature, feature.is_image or feature.frame is not None
        self.embedding = None if feature.embedding is None else IdEmbedding(feature)
        self._shape = tuple(self._arranged(feature.encode(tf.constant(spaces.zeros(feature.leaf)))).shape)
        filters = config["conv_filters"] if self.is_image else []
        filters = default_filters(*self._shape[:2]) if filters is None else filters
        size = np.array(self._shape[:2])
        for _, kernel, stride in filters:
            size = (size - kernel) // stride + 1
            if size.min() < 1:
                raise ConfigError(f"conv_filters {filters} are too large for an image of {self._shape}.")
        settings = {"activation": "relu", "data_format": "channels_last", "dtype": dtype}
        self.convolutions = Stack(
            [keras.layers.Conv2D(*layer, kernel_initializer=initializer(), **settings) for layer in filters], dtype
        )
        widths, activation = config["fcnet_hiddens"], config["fcnet_activation"]
        if filters:
            usual = [512 if min(self._shape[:2]) >= 36 else 128]
            given = config.get("post_fcnet_hiddens")
            widths, activation = usual if given is None else given, "relu"
        self.dense = Stack(dense_layers(widths, activation, initializer, dtype), dtype)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Each layer builds itself when it is first called."""

    def _arranged(self, features: tf.Tensor) -> tf.Tensor:
        """Embeds ids, and turns a stack of frames into one image [..., H, W, T x C]."""
        if self.embedding is not None:
            return self.embedding(features)
        frame = self.feature.frame
        if frame is None:
            return features
        if spaces.is_channels_first(frame, self.feature.channels):
            features = leaf_codecs.move_axis(features, -3, -1)
        by_pixel = leaf_codecs.move_axis(features, -4, -2)  # [..., H, W, T, C]
        return leaf_codecs.flatten_tail(by_pixel, tuple(by_pixel.shape[-2:]))

    def call(self, features: tf.Tensor) -> tf.Tensor:
        rank = len(self._shape)
        if not features.dtype.is_floating:  # Ids, or a raw observation that is given to a model with no policy.
            features = self.feature.encode(features)
        features = tf.cast(self._arranged(features), tf.float32)
        if not self.convolutions.steps:
            return self.dense(leaf_codecs.flatten_tail(features, self._shape))
        maps = self.convolutions(tf.reshape(features, [-1, *self._shape]))  # [B x T, H, W, C]
        flat = self.dense(leaf_codecs.flatten_tail(maps, maps.shape[1:]))
        lead = [tf.shape(features)[axis] for axis in range(features.shape.rank - rank)]
        return tf.reshape(flat, [*lead, flat.shape[-1]])


class Encoder(keras.Layer):
    """Encodes each leaf or list of an observation, and joins the results: nest of [..., *leaf] -> [..., features].

    Args:
        features: The observation's leaves, from `features_in`.
        config: A config's `model`.
        initializer: Makes each kernel's initialiser.
        dtype: A Keras dtype policy. None: the global one.
    """

    def __init__(
        self, features: list[Feature], config: Mapping[str, Any], initializer: Initializer, dtype: str | None = None
    ) -> None:
        super().__init__(autocast=False, dtype=dtype)
        self.leaves = [LeafEncoder(each, config, initializer, dtype) for each in features if each.list_path is None]
        # Pooling raw items would lose too much, so they always have a layer.
        for_items = {**config, "fcnet_hiddens": config["fcnet_hiddens"] or [64]}
        self._list_paths = tuple(dict.fromkeys(each.list_path for each in features if each.list_path is not None))
        self.lists = []
        for list_path in self._list_paths:
            items = [replace(each, list_path=None) for each in features if each.list_path == list_path and each.is_item]
            self.lists.append(Encoder(items, for_items, initializer, dtype))
        # Without a layer across the leaves, a linear head could only add up their separate effects.
        widths = config["fcnet_hiddens"][-1:] if len(self.leaves) > 1 or self.lists else []
        self.joint = Stack(dense_layers(widths, config["fcnet_activation"], initializer, dtype), dtype)

    @property
    def has_images(self) -> bool:
        return any(leaf.is_image for leaf in self.leaves) or any(each.has_images for each in self.lists)

    def idle_settings(self) -> dict[str, str]:
        """The settings that this observation leaves unused, each with the reason."""
        if not self.has_images:
            return dict.fromkeys(("conv_filters", "post_fcnet_hiddens"), "the observation has no image")
        if len(self.leaves) == 1 and self.leaves[0].convolutions.steps and not self.lists:
            reason = "the observation is one image, which conv_filters and post_fcnet_hiddens serve"
            return dict.fromkeys(("fcnet_hiddens", "fcnet_activation"), reason)
        return {}

    def encode(self, obs: Nest) -> tf.Tensor:
        features = [leaf(tf.convert_to_tensor(spaces.pick(obs, leaf.feature.path))) for leaf in self.leaves]
        for list_path, items in zip(self._list_paths, self.lists, strict=True):
            features.append(_pooled(items.encode(obs), spaces.pick(obs, list_path)[PRESENT]))
        return self.joint(features[0] if len(features) == 1 else tf.concat(features, -1))


def _pooled(items: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """[..., L, F] -> [..., 2 F + 1]: the mean and the maximum of the real items, or 0 of none, and their share of L.

    Their order does not matter (Zaheer et al. 2017, arXiv:1703.06114).
    """
    weights, zero = tf.cast(mask, items.dtype)[..., None], tf.zeros((), items.dtype)
    is_real, count = weights > 0, tf.reduce_sum(weights, -2)
    mean = tf.reduce_sum(tf.where(is_real, items, zero), -2) / tf.maximum(count, 1)
    largest = tf.reduce_max(tf.where(is_real, items, tf.constant(items.dtype.min, items.dtype)), -2)
    return tf.concat([mean, tf.where(count > 0, largest, zero), count / items.shape[-2]], -1)


def blank_obs(space: gym_spaces.Space, config: Mapping[str, Any]) -> Nest:
    """One encoded observation of zeros, to build layers with."""
    seen = seen_space(space, config)
    raw = spaces.zeros(seen, 1)
    return spaces.pack(
        seen, (each.encode(tf.constant(spaces.pick(raw, each.path))) for each in features_of(seen, config))
    )


def features_in(space: gym_spaces.Space, config: Mapping[str, Any]) -> list[Feature]:
    """The leaves that a model sees of an observation space, under a config's `model`."""
    return features_of(seen_space(space, config), config)
