"""The default model of the policy-gradient algorithms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec.features import state_settings
from tfrl.marker import normalized
from tfrl.models.encoders import Encoder, Stack, blank_obs, dense_layers, features_in, orthogonal
from tfrl.models.recurrent import run_cell
from tfrl.models.rl_module import TrainPassModule, full_model_config, mark_built, overrides, warn_of_idle
from tfrl.nests import Columns, Nest
from tfrl.spaces import masks


class Tower(keras.Layer):
    """An encoder, with an LSTM on top of it if the config asks for one."""

    def __init__(self, space: gym_spaces.Space, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder = Encoder(features_in(space, config), config, orthogonal)
        self.cell = keras.layers.LSTMCell(config["lstm_cell_size"], dtype="float32") if config["use_lstm"] else None

    def features(self, obs: Nest, state: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """(features [B, F] or [B, T, F], the state after the last step). An empty `state` is the initial one."""
        features = self.encoder.encode(obs)
        return (features, []) if self.cell is None else run_cell(self.cell, features, state)


class ActionHead(keras.Layer):
    """Features -> distribution inputs. The log standard deviation of `Box` actions is a free parameter."""

    def __init__(self, space: gym_spaces.Space, log_std_init: float) -> None:
        super().__init__(dtype="float32")
        leaves = [leaf for _, leaf in spaces.leaves(space, "action space")]
        self._is_box = tuple(isinstance(leaf, gym_spaces.Box) for leaf in leaves)
        self._widths = tuple(sum(masks.choices(leaf)) or math.prod(leaf.shape or ()) for leaf in leaves)
        # Small first weights make the first policy nearly uniform.
        self.dense = keras.layers.Dense(sum(self._widths), kernel_initializer=orthogonal(0.01), dtype="float32")
        self.log_stds = [
            self.add_weight(shape=(width,), initializer=keras.initializers.Constant(log_std_init))
            for width, is_box in zip(self._widths, self._is_box, strict=True)
            if is_box
        ]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.dense.build(input_shape)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        outputs = self.dense(features)
        if not self.log_stds:
            return outputs
        pieces, log_stds = [], iter(self.log_stds)
        for part, is_box in zip(tf.split(outputs, list(self._widths), -1), self._is_box, strict=True):
            pieces += [part, tf.zeros_like(part) + next(log_stds)] if is_box else [part]
        return tf.concat(pieces, -1)


class CentralCritic(keras.Layer):
    """The centralised critic of MAPPO (Yu et al. 2022, arXiv:2103.01955).

    It sees the whole environment's state, and the agent's own observation, which tells agents apart.
    """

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


@normalized
@keras.saving.register_keras_serializable("tfrl")
class ActorCritic(TrainPassModule):
    """The default model of VPG, PPO, APPO and BC: an actor that chooses actions, and a critic that predicts returns.

    It takes any supported spaces. The two heads stand on one tower or two, as `vf_share_layers` says. With an LSTM,
    every pass takes steps `[B, ...]` or sequences `[B, T, ...]`, and the state is `[h, c]` for each tower.

    Args:
        observation_space: The environment's observations.
        action_space: The environment's actions.
        model_config: A config's `model` dict, or a part of it.
        critic: Whether it has a value head.

    Example:
        ```python
        env = gymnasium.make("CartPole-v1")
        model = tfrl.models.ActorCritic(env.observation_space, env.action_space, {"fcnet_hiddens": [32]})
        out = model.forward_inference({"obs": tf.zeros([5, 4])})
        assert out["action_dist_inputs"].shape == (5, 2) and out["vf_preds"].shape == (5,)
        ```
    """

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        model_config: Mapping[str, Any] | None = None,
        *,
        critic: bool = True,
    ) -> None:
        config = full_model_config(model_config)
        super().__init__(observation_space, action_space, config, arguments={"critic": critic})
        self.actor_tower = Tower(observation_space, config)
        is_central = critic and config["state_space"] is not None
        self.central_critic = CentralCritic(observation_space, config) if is_central else None
        critic = critic and not is_central
        shared = self.actor_tower.encoder.has_images if config["vf_share_layers"] is None else config["vf_share_layers"]
        self.action_head = ActionHead(action_space, config["log_std_init"])
        self.critic_tower = Tower(observation_space, config) if critic and not shared else None
        self.value_head = keras.layers.Dense(1, kernel_initializer=orthogonal(1.0), dtype="float32") if critic else None
        idle = {} if config["use_lstm"] else dict.fromkeys(("lstm_cell_size", "max_seq_len"), "use_lstm is off")
        idle |= {} if self.action_head.log_stds else {"log_std_init": "there are no Box actions"}
        idle |= (
            {} if critic else {"vf_share_layers": "the critic is centralised" if is_central else "there is no critic"}
        )
        idle |= {} if is_central else self.actor_tower.encoder.idle_settings()
        warn_of_idle(model_config, idle)
        ActorCritic.forward_train(self, {"obs": blank_obs(observation_space, config)})
        mark_built(self)

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        state = nests.flatten(batch.get("state_in", []))
        features, state_out = self.actor_tower.features(batch["obs"], state[:2])
        out = {"action_dist_inputs": self.action_head(features)}
        if self.critic_tower is not None:
            features, critic_state = self.critic_tower.features(batch["obs"], state[2:])
            state_out = [*state_out, *critic_state]
        if self.value_head is not None:
            out["vf_preds"] = tf.squeeze(self.value_head(features), -1)
        return out | {"state_out": list(state_out)} if state_out else out

    def compute_values(self, batch: Mapping[str, Nest]) -> tf.Tensor:
        if self.central_critic is None:
            return super().compute_values(batch)
        return self.central_critic.values(batch["obs"], batch["global_state"])

    def get_actor_pass(self) -> Callable[[Mapping[str, Nest]], Columns] | None:
        """The actor alone, if the critic has layers of its own and no state.

        A subclass that overrides a pass gets None, since this shortcut would go around its method.
        """
        passes = ("forward_train", "forward_exploration", "forward_inference", "compute_values", "get_initial_state")
        if self.critic_tower is None or self.critic_tower.cell or any(overrides(self, n, ActorCritic) for n in passes):
            return None
        return self._forward_actor

    def _forward_actor(self, batch: Mapping[str, Nest]) -> Columns:
        return {"action_dist_inputs": self.action_head(self.actor_tower.features(batch["obs"], [])[0])}

    def get_initial_state(self) -> list[np.ndarray]:
        cells = [tower.cell for tower in (self.actor_tower, self.critic_tower) if tower and tower.cell]
        return [np.zeros(cell.units, np.float32) for cell in cells for _ in "hc"]
