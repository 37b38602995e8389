"""`Recipe`: all that another process needs to rebuild a policy and its environments."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import keras
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfrl.config import Config
from tfrl.config.base import newer_field
from tfrl.envs import making
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.exploration.factory import exploration_class
from tfrl.policy.policy import Policy


class Recipe:
    """Ray sends importable classes and functions by name, and those of `__main__` whole."""

    def __init__(self, policy: Policy) -> None:
        self.policy_class, self.config = type(policy), portable(policy.config)
        self._spaces = policy.observation_space, policy.action_space
        self._env_spec = _portable_spec(self.config.env) if making.is_id(self.config.env) else None
        self._keras = keras.config.floatx(), keras.config.dtype_policy().name, keras.config.image_data_format()
        # A class that the config only names is found there once it has arrived.
        self._explorations = list(_exploration_classes(self.config.exploration_config))

    def make_envs(self) -> Envs | making.TensorEnvs:
        config = self.config
        if self._env_spec is not None:
            with contextlib.suppress(ConfigError):  # Lets the id's own package register first.
                making.spec_of(config.env)
            gymnasium.registry[self._env_spec.id] = self._env_spec
        return making.make_envs(config, config.num_envs, config.gym_env_vectorize_mode == "async")

    def make_policy(self, runner_index: int) -> Policy:
        """Under the driver's Keras settings, which decide what `make_model` makes."""
        floatx, dtype_policy, data_format = self._keras
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(dtype_policy)
        keras.config.set_image_data_format(data_format)
        return self.policy_class(*self._spaces, self.config, runner_index=runner_index)


def portable(config: Config) -> Config:
    """Without what runs on the driver alone, and need not be fit to send: callbacks, and a mapping of agents."""
    has_mapping = newer_field(config, "policy_mapping_fn") is not None
    if not (config.attached_callbacks or has_mapping):
        return config
    return (
        config.copy().without_callbacks().set_fields({"policy_mapping_fn": None} if has_mapping else {}).frozen_copy()
    )


def _portable_spec(env_id: str) -> EnvSpec:
    """The id may be registered in this process alone, and "__main__:Name" means something else elsewhere."""
    spec = making.spec_of(env_id)
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _exploration_classes(config: Mapping[str, Any]) -> Iterator[type]:
    if "type" in config:
        yield exploration_class(config["type"])
    if isinstance(inner := config.get("sub_exploration"), Mapping):
        yield from _exploration_classes(inner)
