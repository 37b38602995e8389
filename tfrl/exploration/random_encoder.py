"""RE3's encoder: a network with fixed random weights that embeds raw observations."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec.features import Feature, features_of, seen_space
from tfrl.codec.leaf_codecs import arranged
from tfrl.codec.normalizers import ObservationNormalizer
from tfrl.graph.variables import AddVariable
from tfrl.models.encoders import Encoder, blank_obs, orthogonal
from tfrl.nests import Nest


class RandomEncoder:
    """The built-in encoder, followed by a linear layer: raw nest of [..., *leaf] -> [..., width].

    It scales a leaf by its bounds where it can, because running statistics move the embeddings that are already stored.

    Args:
        space: The raw observations.
        config: A config's `model`.
        width: The size of an embedding.
        add_variable: Registers statistics for the leaves without bounds. With None, those stay in their own units.
    """

    def __init__(
        self, space: gym_spaces.Space, config: Mapping[str, Any], width: int, add_variable: AddVariable | None = None
    ) -> None:
        self._space = seen_space(space, config)
        self._features = features_of(self._space, config)
        self._body = Encoder(self._features, config, orthogonal, "float32")  # Distances need all its digits.
        self._head = keras.layers.Dense(width, use_bias=False, kernel_initializer=orthogonal(1.0), dtype="float32")
        self._head(self._body.encode(blank_obs(space, config)))
        self.variables = [*self._body.variables, *self._head.variables]
        self.idle_settings = self._body.idle_settings()
        self._normalizer = None
        if add_variable is not None and any(map(_lacks_bounds, self._features)):
            self._normalizer = ObservationNormalizer(self._features, _lacks_bounds, add_variable)

    @property
    def is_fixed(self) -> bool:
        """Whether an observation's embedding never changes."""
        return self._normalizer is None

    def observe(self, batch: Mapping[str, tf.Tensor], is_real: tf.Tensor) -> None:
        """Counts a raw batch's observations, with effect at once. `is_real` has their leading axes."""
        if self._normalizer is not None:
            self._normalizer.observe({"obs": batch["obs"], "loss_mask": is_real})
            self._normalizer.commit()

    def __call__(self, obs: Nest) -> tf.Tensor:
        features = (self._encode(each, spaces.pick(obs, each.path)) for each in self._features)
        return tf.stop_gradient(self._head(self._body.encode(spaces.pack(self._space, features))))

    def _encode(self, feature: Feature, values: tf.Tensor) -> tf.Tensor:
        if self._normalizer is not None and feature.path in self._normalizer.moments:
            return arranged(feature.leaf, self._normalizer(feature.path, values), feature.channels)
        return feature.encode(_within_one(feature, values))


def _lacks_bounds(feature: Feature) -> bool:
    leaf = feature.leaf
    return feature.is_normalizable and isinstance(leaf, gym_spaces.Box) and not spaces.is_bounded(leaf).all()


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
