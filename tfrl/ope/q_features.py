"""A network that is fitted to a fixed policy's action values, for the features that it learns on the way."""

import functools
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces as gym_spaces

from tfrl import losses
from tfrl.codec.features import without_mask
from tfrl.config import Config
from tfrl.data.sample_batch import SampleBatch
from tfrl.models.distributions import ActionDistribution
from tfrl.models.encoders import Encoder, blank_obs, fan_in_uniform, features_in
from tfrl.models.rl_module import RLModule, full_model_config
from tfrl.nests import Columns, Nest
from tfrl.policy.mixins import TargetNetwork
from tfrl.policy.policy import Policy
from tfrl.policy.template import build_tf_policy

BATCH_SIZE, RUN = 256, 50  # Rows in an update, and updates in a call.
WIDTH = 128
_WHAT_A_MODEL_SEES = ("embeddings", "max_lengths", "channels", "legacy_images")


class _ValueConfig(Config, soft_defaults=True):
    def is_usual_batch(self, rows: int) -> bool:
        return rows == BATCH_SIZE * RUN


class _Values(RLModule):
    """An observation and a `choice` [B, F] -> one value. A choice is an action, with any recurrent state."""

    def __init__(self, space: Space, settings: Mapping[str, Nest], choice_size: int) -> None:
        super().__init__(space, gym_spaces.Discrete(1))
        settings, self.choice_size = full_model_config({**settings, "fcnet_hiddens": []}), choice_size
        self.encoder = Encoder(features_in(space, settings), settings, fan_in_uniform, "float32")
        self.hidden = [keras.layers.Dense(WIDTH, "relu", dtype="float32") for _ in range(2)]
        # It bounds the values of actions that the data lacks, which keeps the iteration from diverging.
        self.norm = keras.layers.LayerNormalization(center=False, scale=False, dtype="float32")
        self.head = keras.layers.Dense(1, kernel_initializer="zeros", dtype="float32")
        self.forward_train({"obs": blank_obs(space, settings)})

    def features(self, obs: Nest, choices: tf.Tensor) -> tf.Tensor:
        return self.norm(self.hidden[1](self.hidden[0](tf.concat([self.encoder.encode(obs), choices], -1))))

    def value(self, obs: Nest, choices: tf.Tensor) -> tf.Tensor:
        return self.head(self.features(obs, choices))[:, 0]

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        choices = batch["choices"] if "choices" in batch else tf.zeros([1, self.choice_size])
        return {"action_dist_inputs": self.value(batch["obs"], choices)[:, None]}


def _loss(
    limits: np.ndarray, policy: TargetNetwork, model: _Values, dist_class: type[ActionDistribution], batch: SampleBatch
) -> tf.Tensor:
    ahead = policy.target_model.value(batch["new_obs"], batch["new_choices"])
    # An error beyond what the rewards allow would be fed back some 1 / (1 - gamma) times.
    least, most = tf.unstack(tf.constant(limits, tf.float32) / losses.reward_scale(policy))
    targets = losses.td_targets(batch, tf.clip_by_value(ahead, least, most), 0.0)
    return tf.reduce_mean(tf.square(model.value(batch["obs"], batch["choices"]) - targets))


class QFeatures:
    """A policy of one action does the learning, so that observations are read as any policy reads them."""

    def __init__(
        self, judged: Policy, choice_size: int, gamma: float, limits: np.ndarray, steps: int, seed: int
    ) -> None:
        settings = {key: judged.config.model[key] for key in _WHAT_A_MODEL_SEES if key in judged.config.model}
        made = build_tf_policy(
            "QFeatures",
            get_default_config=_ValueConfig,
            make_model=lambda policy, space, actions, config: _Values(space, settings, choice_size),
            loss_fn=functools.partial(_loss, limits),
            mixins=[TargetNetwork],
        )
        fields = {"model": settings, "seed": seed, "gamma": gamma, "tau": 0.1, "normalize_rewards": True}
        fields["lr"] = [[0, 2e-3], [steps, 1e-4]]
        fields["normalize_observations"] = any(each.is_normalizable for each in judged.codec.features)
        self._policy = made(without_mask(judged.observation_space), gym_spaces.Discrete(1), fields)
        self.codec = self._policy.codec

    def learn(self, rows: Columns) -> None:
        self._policy.learn_on_batch(rows, minibatch_size=BATCH_SIZE, shuffle=False)

    def __call__(self, obs: Nest, choices: np.ndarray) -> np.ndarray:
        """[B, WIDTH + 1], of which the last is 1."""

        def features(obs: Nest, choices: tf.Tensor) -> tf.Tensor:
            return self._policy.model.features(self.codec.encode_obs(obs), choices)

        found = self._policy.parts.compiler.run("features", features, obs, choices, free_axes=1)
        return np.concatenate([found, np.ones((len(found), 1))], 1)

    @property
    def weights(self) -> np.ndarray:
        """Those that turn the features into values, in the data's own rewards."""
        kernel, bias = self._policy.model.head.get_weights()
        return np.append(kernel[:, 0], bias).astype(np.float64) * float(losses.reward_scale(self._policy))
