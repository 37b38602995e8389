"""A network that is never trained, and embeds raw observations."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec.features import Feature, features_of, seen_space
from tfrl.models.encoders import Encoder, blank_obs, orthogonal


class RandomEncoder:
    """A policy's kind of encoder under one linear layer: raw nest of [..., *leaf] -> [..., width].

    It takes raw observations, because a running normaliser would move the embeddings that are already stored.
    """

    def __init__(self, space: gym_spaces.Space, config: Mapping[str, Any], width: int) -> None:
        self._space = seen_space(space, config)
        self._features = features_of(self._space, config)
        self._body = Encoder(self._features, config, orthogonal, "float32")  # Distances need all its digits.
        self._head = keras.layers.Dense(width, use_bias=False, kernel_initializer=orthogonal(1.0), dtype="float32")
        self._head(self._body.encode(blank_obs(space, config)))
        self.variables = [*self._body.variables, *self._head.variables]
        self.idle_settings = self._body.idle_settings()

    def __call__(self, obs: Any) -> tf.Tensor:
        features = (each.encode(_within_one(each, spaces.pick(obs, each.path))) for each in self._features)
        return tf.stop_gradient(self._head(self._body.encode(spaces.pack(self._space, features))))


def _within_one(feature: Feature, values: tf.Tensor) -> tf.Tensor:
    """Brings each bounded element of a `Box` into [-1, 1], so that its unit does not decide what is novel."""
    leaf = feature.leaf
    if not isinstance(leaf, gym_spaces.Box) or leaf.dtype == np.uint8 or feature.embedding:  # Encoding scales bytes.
        return values
    bounded = spaces.is_bounded(leaf)
    low, high = np.where(bounded, leaf.low.astype(float), -1), np.where(bounded, leaf.high.astype(float), 1)
    # Not the middle: under a loose bound such as [0, 1e9], that would round small values away.
    origin = np.clip(0, low, high)
    reach = np.where(high > low, np.maximum(high - origin, origin - low), 1)
    dtype = np.float64 if leaf.dtype.itemsize == 8 else np.float32
    return (tf.cast(values, dtype) - np.asarray(origin, dtype)) / np.asarray(reach, dtype)
