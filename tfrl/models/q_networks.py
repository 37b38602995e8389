"""The default models of Q-learning, for discrete and for continuous actions, and checks of their action spaces."""

from collections.abc import Mapping
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, UnsupportedSpaceError
from tfrl.losses import value_of
from tfrl.marker import normalized
from tfrl.models.distributions import ActionDistribution, Deterministic, SquashedGaussian
from tfrl.models.encoders import Encoder, Stack, blank_obs, dense_layers, fan_in_uniform, features_in
from tfrl.models.recurrent import History, Memory, MemoryOutput
from tfrl.models.rl_module import TrainPassModule, full_model_config, mark_built, warn_of_idle
from tfrl.nests import Columns, Nest
from tfrl.spaces import masks


def _linear(width: int) -> keras.Layer:
    return keras.layers.Dense(width, kernel_initializer=fan_in_uniform(), dtype="float32")


def _trainable(layers: list[keras.Layer]) -> list[keras.Variable]:
    return [variable for layer in layers for variable in layer.trainable_variables]


def concatenating_encoder(space: gym_spaces.Space, config: Mapping[str, Nest]) -> Encoder:
    """An encoder that only concatenates the leaves, images after their convolutions."""
    return Encoder(features_in(space, config), {**config, "fcnet_hiddens": []}, fan_in_uniform)


def _memory(space: gym_spaces.Space, config: Mapping[str, Nest]) -> Memory:
    return Memory(concatenating_encoder(space, config), config, blank_obs(space, config))


def _hidden(config: Mapping[str, Nest]) -> list[keras.Layer]:
    """The layers of `fcnet_hiddens`; with an LSTM, those that follow it."""
    widths = config["fcnet_hiddens"]
    widths = widths[1:] or widths if config["use_lstm"] else widths
    return dense_layers(widths, config["fcnet_activation"], fan_in_uniform)


def idle_settings_of(encoder: Encoder) -> dict[str, str]:
    """The encoder's unused settings, except the `fcnet_` ones, which the layers after it use."""
    return {name: reason for name, reason in encoder.idle_settings().items() if not name.startswith("fcnet")}


@normalized
@keras.saving.register_keras_serializable("tfrl")
class QNetwork(TrainPassModule):
    """The default model of DQN and CQL. It gives each discrete action's Q-value, the return expected after taking it.

    The values are its distribution inputs, with a head for each part of an action.

    Args:
        observation_space: The environment's observations.
        action_space: The environment's actions.
        model_config: A config's `model` dict, or a part of it.
        dueling: Whether Q is a state value plus centred advantages (Wang et al. 2016, arXiv:1511.06581).
        joins_leaves: Whether the first layer sees all leaves of an observation, as it must to compare two goals.

    Example:
        ```python
        env = gymnasium.make("CartPole-v1")
        model = tfrl.models.QNetwork(env.observation_space, env.action_space, dueling=True)
        assert model(tf.zeros([5, 4])).shape == (5, 2)
        ```
    """

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        model_config: Mapping[str, Any] | None = None,
        *,
        dueling: bool = False,
        joins_leaves: bool = False,
    ) -> None:
        config = full_model_config(model_config)
        arguments = {"dueling": dueling, "joins_leaves": joins_leaves}
        super().__init__(observation_space, action_space, config, arguments=arguments)
        self._sizes = tuple(size for _, leaf in spaces.leaves(action_space) for size in masks.choices(leaf))
        self.recurrent_memory = _memory(observation_space, config) if config["use_lstm"] else None
        self.hidden_stack = Stack(_hidden(config)) if joins_leaves or config["use_lstm"] else None
        if self.recurrent_memory is not None:
            idle = idle_settings_of(self.recurrent_memory.encoder)
        elif joins_leaves:
            self.encoder = concatenating_encoder(observation_space, config)
            idle = idle_settings_of(self.encoder)
        else:
            self.encoder = Encoder(features_in(observation_space, config), config, fan_in_uniform)
            idle = self.encoder.idle_settings()
        self.action_head = _linear(sum(self._sizes))
        self.value_head = _linear(1) if dueling else None
        warn_of_idle(model_config, idle)
        QNetwork.forward_train(self, {"obs": blank_obs(observation_space, config)})
        mark_built(self)

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        out = {}
        if self.recurrent_memory is None:
            features = self.encoder.encode(batch["obs"])
        else:
            memory, out["state_out"] = self.recurrent_memory.features(batch["obs"], list(batch.get("state_in", [])))
            features = tf.concat([memory.present, memory.past], -1)
        features = features if self.hidden_stack is None else self.hidden_stack(features)
        q_values = self.action_head(features)
        if self.value_head is not None:
            values, is_one = self.value_head(features), len(self._sizes) == 1
            heads = [q_values] if is_one else tf.split(q_values, list(self._sizes), -1)
            heads = [head + (values - tf.reduce_mean(head, -1, keepdims=True)) for head in heads]
            q_values = heads[0] if is_one else tf.concat(heads, -1)
        return out | {"action_dist_inputs": q_values}

    def get_initial_state(self) -> list[np.ndarray]:
        return [] if self.recurrent_memory is None else self.recurrent_memory.initial_state()


# `.keras` files name the items of a list after their class, so this class cannot be renamed.
class Network(keras.Layer):
    """An actor or a critic: dense layers over the concatenated leaves of an observation, and perhaps an action.

    With an LSTM it gets a `MemoryOutput`. The action then joins in a first layer of its own, where it is not one input
    among hundreds, and the LSTM's output joins after that.
    """

    def __init__(
        self, space: gym_spaces.Space, config: Mapping[str, Any], outputs: int, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.encoder = None if config["use_lstm"] else concatenating_encoder(space, config)
        if config["use_lstm"]:
            self.first = Stack(dense_layers(config["fcnet_hiddens"][:1], config["fcnet_activation"], fan_in_uniform))
        hidden = _hidden(config)
        if layer_norm:
            hidden = [each for layer in hidden for each in (layer, keras.layers.LayerNormalization(epsilon=1e-6))]
        self.dense = Stack([*hidden, _linear(outputs)])

    def outputs(self, obs: Nest, *actions: tf.Tensor) -> tf.Tensor:
        features = obs.inputs if self.encoder is None else self.encoder.encode(obs)
        features = tf.concat([features, *(tf.cast(each, features.dtype) for each in actions)], -1)
        if self.encoder is None:
            features = tf.concat([tf.cast(self.first(features), tf.float32), obs.past], -1)
        return self.dense(features)


@normalized
@keras.saving.register_keras_serializable("tfrl")
class ActorQCritics(TrainPassModule):
    """The default model of DDPG, TD3, SAC, IQL and TD3BC: an actor for actions in [-1, 1], and critics of its Q-values.

    For `Discrete` actions the actor gives logits, and a critic every action's value. With an LSTM the actor has one and
    the critics share another (Ni et al. 2022, arXiv:2110.05038), and each has half of the state.

    Args:
        observation_space: The environment's observations.
        action_space: The environment's actions.
        model_config: A config's `model` dict, or a part of it.
        num_critics: How many Q-networks there are.
        stochastic: Whether the actor is a squashed Gaussian. Otherwise it is deterministic.
        layer_norm: Whether layer normalisation follows each hidden layer of the critics.
        state_values: Whether there is also a network for V(s), as IQL needs.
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
        self._choices = int(action_space.n) if isinstance(action_space, gym_spaces.Discrete) else 0
        self.critics = [Network(observation_space, config, self._choices or 1, layer_norm) for _ in range(num_critics)]
        self.value_network = Network(observation_space, config, 1, layer_norm) if state_values else None
        self.recurrent_memories = [_memory(observation_space, config) for _ in range(2 * config["use_lstm"])]
        warn_of_idle(model_config, idle_settings_of(self.actor.encoder or self.recurrent_memories[0].encoder))
        obs = blank_obs(observation_space, config)
        ActorQCritics.forward_train(self, {"obs": obs})
        obs = History(SampleBatch(obs=obs, state_in=[])) if self.recurrent_memories else obs
        self.q_values(obs, None if self._choices else tf.zeros([1, spaces.zeros(action_space).size]))
        if self.value_network is not None:
            self.state_values(obs)
        mark_built(self)

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        seen, out = batch["obs"], {}
        if self.recurrent_memories:  # Acting moves the critics' memory too, so that replay can store it.
            state = list(batch.get("state_in", []))
            seen, own = self.recurrent_memories[0].features(batch["obs"], state[: len(state) // 2])
            out["state_out"] = own + self.recurrent_memories[1].features(batch["obs"], state[len(state) // 2 :])[1]
        outputs = self.actor.outputs(seen)
        return out | {"action_dist_inputs": outputs if self.stochastic or self._choices else tf.tanh(outputs)}

    def q_values(self, obs: Nest, actions: tf.Tensor | None) -> list[tf.Tensor]:
        """Each critic's Q-values [B]. With an LSTM, arguments and results have a second axis, of time.

        Args:
            obs: Encoded observations; with an LSTM, from `tfrl.models.history`.
            actions: [B, d], or [B] if they are `Discrete`. For those, None asks for every action's value, [B, K].
        """
        seen = self._for_critics(obs)
        if not self._choices:
            return [tf.squeeze(critic.outputs(seen, actions), -1) for critic in self.critics]
        values = [critic.outputs(seen) for critic in self.critics]
        return values if actions is None else [value_of(each, actions) for each in values]

    def _for_critics(self, obs: Nest) -> Nest:
        if not self.recurrent_memories:
            return obs
        if not isinstance(obs, History):
            raise ConfigError('Recurrent critics need more than observations: pass tfrl.models.history(batch, "obs").')
        state = list(obs.batch["state_in"])
        return MemoryOutput(
            *map(obs.pick, self.recurrent_memories[1].features(obs.batch["obs"], state[len(state) // 2 :])[0])
        )

    def get_initial_state(self) -> list[np.ndarray]:
        return [part for memory in self.recurrent_memories for part in memory.initial_state()]

    def state_values(self, obs: Nest) -> tf.Tensor:
        """Gives each observation's value V(s), `[B]`. The model must have been made with `state_values=True`.

        Args:
            obs: Encoded observations; with an LSTM, from `tfrl.models.history`.
        """
        return tf.squeeze(cast(Network, self.value_network).outputs(self._for_critics(obs)), -1)

    @property
    def value_variables(self) -> list[keras.Variable]:
        """The trainable variables of the network for V(s)."""
        return cast(Network, self.value_network).trainable_variables

    @property
    def actor_variables(self) -> list[keras.Variable]:
        """The actor's trainable variables, for an `Objective`."""
        return _trainable([self.actor, *self.recurrent_memories[:1]])

    @property
    def critic_variables(self) -> list[keras.Variable]:
        """The trainable variables of all the critics, for an `Objective`."""
        return _trainable([*self.critics, *self.recurrent_memories[1:]])

    def get_train_action_dist_cls(self) -> type[ActionDistribution]:
        assert self.action_space is not None
        if isinstance(self.action_space, gym_spaces.Discrete):
            return super().get_train_action_dist_cls()
        return (SquashedGaussian if self.stochastic else Deterministic).for_space(self.action_space)


def _are_choices(space: gym_spaces.Space) -> bool:
    return all(isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete) for _, leaf in spaces.leaves(space))


def need_discrete(policy: object, obs_space: object, action_space: gym_spaces.Space, config: object) -> None:
    """A `validate_spaces` hook that accepts `Discrete` and `MultiDiscrete` actions, and nests of them.

    Args:
        policy: Not used.
        obs_space: Not used.
        action_space: The space to check.
        config: Not used.

    Raises:
        UnsupportedSpaceError: For any other space.
    """
    if not _are_choices(action_space):
        advice = "Use PPO, or SAC or TD3 if it has bounds." if isinstance(action_space, gym_spaces.Box) else "Use PPO."
        if isinstance(action_space, gym_spaces.MultiBinary):
            advice = "Declare it as a MultiDiscrete of 2s, or use PPO."
        raise UnsupportedSpaceError(
            f"DQN needs a Discrete action space, a MultiDiscrete or a nest of those, not {action_space}. {advice}"
        )


def need_bounded_box(policy: object, obs_space: object, action_space: gym_spaces.Space, config: object) -> None:
    """A `validate_spaces` hook that accepts a `Box` with finite bounds, for an actor that gives actions in [-1, 1].

    Args:
        policy: Not used.
        obs_space: Not used.
        action_space: The space to check.
        config: Not used.

    Raises:
        UnsupportedSpaceError: For any other space.
    """
    if not isinstance(action_space, gym_spaces.Box):
        advice = f"Use {'DQN or ' if _are_choices(action_space) else ''}PPO. From data, use BC."
        if isinstance(action_space, gym_spaces.Discrete):
            advice = "Use DQN, SAC or PPO. From data, use CQL or BC, or for amounts give it a Box as its action_space."
        raise UnsupportedSpaceError(
            f"DDPG, TD3, FlashSAC, IQL and TD3BC need Box actions, and SAC Box or Discrete ones, "
            f"not {action_space}. {advice}"
        )
    if not spaces.is_bounded(action_space).all():
        raise UnsupportedSpaceError(
            f"DDPG, TD3, SAC, FlashSAC, IQL and TD3BC need finite action bounds, and {action_space} is unbounded. "
            "Give the space the bounds that a real action has."
        )
