"""A critic that sees more than its agent does (Yu et al. 2022, arXiv:2103.01955)."""

from collections.abc import Mapping

import keras
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec.features import state_settings
from tfrl.models.encoders import Encoder, Stack, blank_obs, dense_layers, features_in, orthogonal
from tfrl.nests import Nest


class CentralCritic(keras.Layer):
    """Values from the whole environment's state and the agent's own observation, which tells agents apart."""

    def __init__(self, observation_space: gym_spaces.Space, config: Mapping[str, Nest]) -> None:
        super().__init__()
        state_space, settings = spaces.from_json(config["state_space"]), state_settings(config)
        # Vectors are only joined, so that the dense layers see them together. Images are convolved first.
        bare = {**config, "fcnet_hiddens": []}
        self.own = Encoder(features_in(observation_space, config), bare, orthogonal)
        self.whole = Encoder(features_in(state_space, settings), bare | {"conv_filters": None}, orthogonal)
        self.hidden = Stack(dense_layers(config["fcnet_hiddens"], config["fcnet_activation"], orthogonal))
        self.head = keras.layers.Dense(1, kernel_initializer=orthogonal(1.0), dtype="float32")
        self.values(blank_obs(observation_space, config), blank_obs(state_space, settings))

    def values(self, obs: Nest, state: Nest) -> tf.Tensor:
        """Nests of [..., *leaf] -> [...]."""
        features = tf.concat([self.own.encode(obs), self.whole.encode(state)], -1)
        return tf.squeeze(self.head(self.hidden(features)), -1)
