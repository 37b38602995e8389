"""The default models of Q-learning, for discrete and for continuous actions."""

from collections.abc import Mapping
from typing import Any, cast

import keras
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import UnsupportedSpaceError
from tfrl.models.distributions import ActionDistribution, Deterministic, SquashedGaussian
from tfrl.models.encoders import Encoder, Stack, blank_obs, dense_layers, fan_in_uniform, features_in
from tfrl.models.rl_module import TrainPassModule, full_model_config, mark_built, warn_of_idle
from tfrl.nests import Nest


def _linear(width: int) -> keras.Layer:
    return keras.layers.Dense(width, kernel_initializer=fan_in_uniform(), dtype="float32")


@keras.saving.register_keras_serializable("tfrl")
class QNetwork(TrainPassModule):
    """Gives each discrete action's Q-value as its distribution input.

    With `dueling`, as a state's value plus centred advantages (Wang et al. 2016, arXiv:1511.06581).
    """

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        model_config: Mapping[str, Any] | None = None,
        *,
        dueling: bool = False,
    ) -> None:
        config = full_model_config(model_config)
        super().__init__(observation_space, action_space, config, arguments={"dueling": dueling})
        self.encoder = Encoder(features_in(observation_space, config), config, fan_in_uniform)
        self.action_head = _linear(int(cast(gym_spaces.Discrete, action_space).n))
        self.value_head = _linear(1) if dueling else None
        warn_of_idle(model_config, self.encoder.idle_settings())
        QNetwork.forward_train(self, {"obs": blank_obs(observation_space, config)})
        mark_built(self)

    def forward_train(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        features = self.encoder.encode(batch["obs"])
        q_values = self.action_head(features)
        if self.value_head is not None:
            q_values += self.value_head(features) - tf.reduce_mean(q_values, -1, keepdims=True)
        return {"action_dist_inputs": q_values}


class Network(keras.Layer):
    """Dense layers over all the leaves of an observation, images after convolutions, and perhaps an action."""

    def __init__(
        self, space: gym_spaces.Space, config: Mapping[str, Any], outputs: int, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.encoder = Encoder(features_in(space, config), {**config, "fcnet_hiddens": []}, fan_in_uniform)
        hidden = dense_layers(config["fcnet_hiddens"], config["fcnet_activation"], fan_in_uniform)
        if layer_norm:
            hidden = [each for layer in hidden for each in (layer, keras.layers.LayerNormalization(epsilon=1e-6))]
        self.dense = Stack([*hidden, _linear(outputs)])

    def outputs(self, obs: Any, *actions: tf.Tensor) -> tf.Tensor:
        features = self.encoder.encode(obs)
        return self.dense(tf.concat([features, *(tf.cast(each, features.dtype) for each in actions)], -1))


@keras.saving.register_keras_serializable("tfrl")
class ActorQCritics(TrainPassModule):
    """An actor for actions in [-1, 1], deterministic or a squashed Gaussian, and critics of its actions.

    `layer_norm` follows each hidden layer of the critics. `state_values` adds a network of observations' values.
    """

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        model_config: Mapping[str, Any] | None = None,
        *,
        num_critics: int = 2,
        stochastic: bool = False,
        layer_norm: bool = False,
        state_values: bool = False,
    ) -> None:
        config = full_model_config(model_config)
        arguments = {"num_critics": num_critics, "stochastic": stochastic}
        arguments |= {"layer_norm": layer_norm, "state_values": state_values}
        super().__init__(observation_space, action_space, config, arguments=arguments)
        self.stochastic = stochastic
        self.actor = Network(observation_space, config, self.get_train_action_dist_cls().input_size())
        self.critics = [Network(observation_space, config, 1, layer_norm) for _ in range(num_critics)]
        self.value_network = Network(observation_space, config, 1, layer_norm) if state_values else None
        idle = self.actor.encoder.idle_settings()
        warn_of_idle(model_config, {name: idle[name] for name in idle if not name.startswith("fcnet")})
        obs = blank_obs(observation_space, config)
        ActorQCritics.forward_train(self, {"obs": obs})
        self.q_values(obs, tf.zeros([1, spaces.zeros(action_space).size]))
        if self.value_network is not None:
            self.state_values(obs)
        mark_built(self)

    def forward_train(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        outputs = self.actor.outputs(batch["obs"])
        return {"action_dist_inputs": outputs if self.stochastic else tf.tanh(outputs)}

    def q_values(self, obs: Any, actions: tf.Tensor) -> list[tf.Tensor]:
        """Each critic's value [B] of `actions` [B, d]."""
        return [tf.squeeze(critic.outputs(obs, actions), -1) for critic in self.critics]

    def state_values(self, obs: Nest) -> tf.Tensor:
        """[B], from a model that was made with `state_values`."""
        return tf.squeeze(cast(Network, self.value_network).outputs(obs), -1)

    @property
    def value_variables(self) -> list[keras.Variable]:
        return cast(Network, self.value_network).trainable_variables

    @property
    def actor_variables(self) -> list[keras.Variable]:
        return self.actor.trainable_variables

    @property
    def critic_variables(self) -> list[keras.Variable]:
        return [variable for critic in self.critics for variable in critic.trainable_variables]

    def get_train_action_dist_cls(self) -> type[ActionDistribution]:
        assert self.action_space is not None
        return (SquashedGaussian if self.stochastic else Deterministic).for_space(self.action_space)


def need_bounded_box(policy: object, obs_space: object, action_space: gym_spaces.Space, config: object) -> None:
    """A `validate_spaces` for policies whose actor gives actions in [-1, 1]."""
    if not isinstance(action_space, gym_spaces.Box):
        is_discrete = isinstance(action_space, gym_spaces.Discrete)
        advice = "Use DQN or PPO. From data, use CQL or BC." if is_discrete else "Use PPO. From data, use BC."
        raise UnsupportedSpaceError(f"DDPG, TD3, SAC, IQL and TD3BC need Box actions, not {action_space}. {advice}")
    if not spaces.is_bounded(action_space).all():
        raise UnsupportedSpaceError(
            f"DDPG, TD3, SAC, IQL and TD3BC need finite action bounds, and {action_space} is unbounded. "
            "Give the space bounds in a wrapper, or use PPO."
        )
