"""`RLModule`: a Keras model that has more to give than distribution inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.config.frozen import copy_plain
from tfrl.config.options import check_keys, chosen_keys
from tfrl.config.sections import MODEL_OPTIONS
from tfrl.errors import ConfigError, warn_idle
from tfrl.graph import control_flow
from tfrl.models.distributions import ActionDistribution, distribution_class
from tfrl.nests import Columns, Nest

_FORWARDS = ("forward_exploration", "forward_inference", "forward_train")


class RLModule(keras.Model):
    """Maps a dict of columns to a dict of columns, and remembers nothing between calls.

    In: `obs`, encoded, and for a recurrent model `state_in`, a list of [B, ...] tensors. Out:
    `action_dist_inputs`, and where they apply `vf_preds` and `state_out`. While acting, `obs` is [B, ...]. A
    recurrent model trains on [B, T, ...], with the state before each sequence, and no sequence crosses the end
    of an episode. Write any one of the three `forward_` methods, and the others follow it.
    """

    def __init__(
        self,
        observation_space: gym_spaces.Space | None = None,
        action_space: gym_spaces.Space | None = None,
        model_config: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.observation_space, self.action_space = observation_space, action_space
        self.model_config = copy_plain(dict(model_config or {}))

    def forward_inference(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For acting without exploration, and for serving."""
        return self._forward(batch)

    def forward_exploration(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For sampling."""
        return self._forward(batch)

    def forward_train(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For losses."""
        return self._forward(batch)

    def _forward(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        for name in _FORWARDS:
            if overrides(self, name):
                return control_flow.call(getattr(self, name), batch)
        if overrides(self, "call"):
            return {"action_dist_inputs": self(batch["obs"])}
        raise ConfigError(f"{type(self).__name__} must define one of {', '.join(_FORWARDS)}.")

    def get_actor_pass(self) -> Callable[[Mapping[str, Nest]], Columns] | None:
        """A cheaper pass for sampling, without values, if `compute_values` can make up for them afterwards."""
        return None

    def compute_values(self, batch: Mapping[str, Any]) -> tf.Tensor:
        """The value of each observation: [B], or [B, T] for sequences. By default the `vf_preds` of a pass."""
        for name in _FORWARDS:
            if "vf_preds" in (out := control_flow.call(getattr(self, name), batch)):
                return out["vf_preds"]
        raise ConfigError(f"{type(self).__name__} gives no values. Define compute_values, or return vf_preds.")

    def get_initial_state(self) -> list[np.ndarray]:
        """The state at the start of an episode, without a batch axis. Empty unless the model is recurrent."""
        return []

    def get_inference_action_dist_cls(self) -> type[ActionDistribution]:
        return self.get_train_action_dist_cls()

    def get_exploration_action_dist_cls(self) -> type[ActionDistribution]:
        return self.get_train_action_dist_cls()

    def get_train_action_dist_cls(self) -> type[ActionDistribution]:
        if self.action_space is None:
            raise ConfigError(f"Pass the action space to {type(self).__name__}'s super().__init__().")
        return distribution_class(self.action_space)

    def build(self, input_shape: Any) -> None:
        """Each layer builds itself when it is first called."""

    def call(self, obs: Any, training: bool = False) -> tf.Tensor:
        """The distribution inputs for encoded observations, as a plain Keras model gives them."""
        if len(self.get_initial_state()):
            raise ConfigError(
                "A recurrent model needs its state as well as observations. "
                'Use model.forward_train(train_batch)["action_dist_inputs"].'
            )
        forward = self.forward_train if training else self.forward_inference
        return control_flow.call(forward, {"obs": obs})["action_dist_inputs"]


class TrainPassModule(RLModule):
    """Its other passes always follow `forward_train`, so a subclass can extend one of them through `super()`."""

    def _forward(self, batch: Mapping[str, Nest]) -> Columns:
        return control_flow.call(self.forward_train, batch)


def overrides(model: RLModule, name: str, base: type[RLModule] = RLModule) -> bool:
    return getattr(type(model), name) is not getattr(base, name)


def mark_built(model: RLModule) -> None:
    """Keras notes this only in `__call__`, which the `forward_` methods go around. `summary` needs it."""
    for layer in (model, *model.layers):
        layer.built = layer.built or layer is model or bool(layer.weights)


def full_model_config(given: Mapping[str, Nest] | None) -> dict[str, Nest]:
    """A partial `model` dict, checked and merged with the defaults."""
    return check_keys(MODEL_OPTIONS, given or {}, "model")


def warn_of_idle(given: Mapping[str, Nest] | None, reasons: Mapping[str, str]) -> None:
    """Warns of each setting in `reasons` that somebody chose."""
    for name in sorted(chosen_keys(given or {}, MODEL_OPTIONS) & reasons.keys()):
        warn_idle(f"model.{name}", reasons[name])
