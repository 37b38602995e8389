"""`RLModule`: a Keras model that has more to give than distribution inputs."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.config.options import check_keys
from tfrl.config.sections import MODEL_OPTIONS
from tfrl.data import control_flow
from tfrl.errors import ConfigError, warn_idle
from tfrl.models.distributions import ActionDistribution, distribution_class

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
        self.model_config = dict(model_config or {})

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
        # Ours define `forward_train`, and a subclass's other passes may come back here through `super()`.
        is_ours = any(cls.__module__.startswith("tfrl.") and "forward_train" in vars(cls) for cls in self._parents())
        for name in ["forward_train"] if is_ours else _FORWARDS:
            if self._overrides(name):
                return control_flow.call(getattr(self, name), batch)
        if self._overrides("call"):
            return {"action_dist_inputs": self(batch["obs"])}
        raise ConfigError(f"{type(self).__name__} must define one of {', '.join(_FORWARDS)}.")

    def _parents(self) -> list[type]:
        return [cls for cls in type(self).__mro__ if cls is not RLModule and issubclass(cls, RLModule)]

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(RLModule, name)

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

    def _mark_built(self) -> None:
        """Keras notes this only in `__call__`, which the `forward_` methods go around. `summary` needs it."""
        for layer in (self, *self.layers):
            layer.built = layer.built or layer is self or bool(layer.weights)

    def call(self, obs: Any, training: bool = False) -> tf.Tensor:
        """The distribution inputs for encoded observations, as a plain Keras model gives them."""
        if len(self.get_initial_state()):
            raise ConfigError(
                "A recurrent model needs its state as well as observations. "
                'Use model.forward_train(train_batch)["action_dist_inputs"].'
            )
        forward = self.forward_train if training else self.forward_inference
        return control_flow.call(forward, {"obs": obs})["action_dist_inputs"]


def full_model_config(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A partial `model` dict, checked and merged with the defaults."""
    return check_keys(MODEL_OPTIONS, given or {}, "model")


def warn_of_idle(config: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
    """Warns of each setting in `reasons` that is at neither its default nor one that an algorithm gives it."""
    usual = {"fcnet_hiddens": ([64], [256, 256]), "fcnet_activation": ("relu",)}
    for name, reason in reasons.items():
        if config[name] not in (MODEL_OPTIONS[name].default, *usual.get(name, ())):
            warn_idle(f"model.{name}", reason)
