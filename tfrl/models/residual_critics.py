"""`ResidualActorCritics`: FlashSAC's model, a Gaussian actor and critics that give a distribution of returns."""

from collections.abc import Mapping

import keras
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import ConfigError
from tfrl.marker import normalized
from tfrl.models.distributions import ActionDistribution, SquashedGaussian
from tfrl.models.encoders import activation_named, blank_obs
from tfrl.models.q_networks import concatenating_encoder, idle_settings_of
from tfrl.models.residual import ResidualTrunk, unit_dense
from tfrl.models.rl_module import TrainPassModule, full_model_config, mark_built, warn_of_idle
from tfrl.nests import Columns, Nest

_LOWEST_LOG_STD, _HIGHEST_LOG_STD = -10.0, 2.0


class ResidualNetwork(keras.Layer):
    """An actor or a critic: a `ResidualTrunk` over the leaves of an observation and perhaps an action, and a head."""

    def __init__(self, space: gym_spaces.Space, config: Mapping[str, Nest], width: int, outputs: int) -> None:
        super().__init__()
        self.encoder = concatenating_encoder(space, config)
        self.trunk = ResidualTrunk(width, len(config["fcnet_hiddens"]), config["fcnet_activation"])
        self.head = unit_dense(outputs, use_bias=True, dtype="float32")

    def outputs(self, obs: Nest, *actions: tf.Tensor) -> tf.Tensor:
        parts = [tf.cast(each, tf.float32) for each in (self.encoder.encode(obs), *actions)]
        return self.head(self.trunk(tf.concat(parts, -1)))


@normalized
@keras.saving.register_keras_serializable("tfrl")
class ResidualActorCritics(TrainPassModule):
    """FlashSAC's model: a squashed Gaussian actor and categorical critics, each on a `ResidualTrunk` (Kim et al. 2026).

    `fcnet_hiddens` has the critics' width once for each block: [256, 256] is two blocks. The actor has half the width.

    Args:
        observation_space: The environment's observations.
        action_space: The environment's actions, a bounded `Box`.
        model_config: A config's `model` dict, or a part of it.
        num_critics: How many critics there are.
        num_atoms: How many values of the return each one gives a logit for.
    """

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        model_config: Mapping[str, Nest] | None = None,
        *,
        num_critics: int = 2,
        num_atoms: int = 101,
    ) -> None:
        config = full_model_config(model_config)
        arguments = {"num_critics": num_critics, "num_atoms": num_atoms}
        super().__init__(observation_space, action_space, config, arguments=arguments)
        if config["use_lstm"]:
            raise ConfigError("FlashSAC's networks cannot take use_lstm: they normalise over rows. Use SAC.")
        if len(set(widths := config["fcnet_hiddens"])) != 1:
            raise ConfigError(
                f"fcnet_hiddens must have one width, once for each residual block, as in [256, 256], not {widths}."
            )
        activation_named(config["fcnet_activation"])
        size = spaces.zeros(action_space).size
        self.actor = ResidualNetwork(observation_space, config, max(widths[0] // 2, 1), 2 * size)
        self.critics = [ResidualNetwork(observation_space, config, widths[0], num_atoms) for _ in range(num_critics)]
        warn_of_idle(model_config, idle_settings_of(self.actor.encoder))
        obs = blank_obs(observation_space, config)
        ResidualActorCritics.forward_train(self, {"obs": obs})
        self.q_logits(obs, tf.zeros([1, size]))
        mark_built(self)

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        mean, free = tf.split(self.actor.outputs(batch["obs"]), 2, -1)
        log_std = _LOWEST_LOG_STD + (_HIGHEST_LOG_STD - _LOWEST_LOG_STD) / 2 * (1 + tf.tanh(free))
        return {"action_dist_inputs": tf.concat([mean, log_std], -1)}

    def q_logits(self, obs: Nest, actions: tf.Tensor) -> tf.Tensor:
        """Each critic's logits of the return, [critics, B, atoms].

        Args:
            obs: Encoded observations.
            actions: [B, d], in [-1, 1].
        """
        return tf.stack([critic.outputs(obs, actions) for critic in self.critics])

    @property
    def actor_variables(self) -> list[keras.Variable]:
        """The actor's trainable variables, for an `Objective`."""
        return self.actor.trainable_variables

    @property
    def critic_variables(self) -> list[keras.Variable]:
        """The trainable variables of all the critics, for an `Objective`."""
        return [variable for critic in self.critics for variable in critic.trainable_variables]

    def get_train_action_dist_cls(self) -> type[ActionDistribution]:
        assert self.action_space is not None
        return SquashedGaussian.for_space(self.action_space)
