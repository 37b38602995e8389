"""All that another process needs to rebuild a policy and its environments."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import keras
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfrl.config import Config, resolve
from tfrl.envs import making
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.exploration.base import exploration_class
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector
from tfrl.runners.local import local_collector
from tfrl.runners.multi_agent.collector import MultiAgentCollector


class EnvRecipe:
    """Makes a runner's environments. Ray sends importable classes and functions by name, and others whole."""

    def __init__(self, config: Config) -> None:
        self._config = portable(config)
        is_gymnasium_id = making.is_id(config.env) and not config.policies
        self._spec = _portable_spec(config.env) if is_gymnasium_id else None

    def make_envs(self) -> Envs | making.TensorEnvs:
        config = self._config
        if self._spec is not None:
            with contextlib.suppress(ConfigError):  # Lets the id's own package register first.
                making.spec_of(config.env)
            gymnasium.registry[self._spec.id] = self._spec
        return making.make_envs(config, config.num_envs, config.gym_env_vectorize_mode == "async")

    def collector(self, policies: Mapping[str, Policy], life: int) -> Collector:
        """For one agent. `life` counts the runner's replacements."""
        (policy,) = policies.values()
        return local_collector(policy, self.make_envs(), None)

    def multi_agent_collector(self, with_state: bool, policies: Mapping[str, Policy], life: int) -> Collector:
        return MultiAgentCollector(policies, making.make_games(self._config, self._config.num_envs, with_state), None)


class PolicyRecipe:
    """Makes a runner's copy of a policy."""

    def __init__(self, policy: Policy) -> None:
        self._class, self._config = type(policy), portable(policy.config)
        self._spaces = policy.observation_space, policy.action_space
        self._keras = keras.config.floatx(), keras.config.dtype_policy().name, keras.config.image_data_format()
        # A class that the config only names is found there once it has arrived.
        self._explorations = list(_exploration_classes(self._config.exploration_config))

    def make(self, runner_index: int) -> Policy:
        """Under the driver's Keras settings, which decide what `make_model` makes."""
        floatx, dtype_policy, data_format = self._keras
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(dtype_policy)
        keras.config.set_image_data_format(data_format)
        return self._class(*self._spaces, self._config, runner_index=runner_index)


def portable(config: Config) -> Config:
    """Without what runs on the driver alone, and need not be fit to send: callbacks, and a mapping of agents."""
    if not (config.all_callbacks or config.policy_mapping_fn):
        return config
    return resolve(config.copy().without_callbacks(), found={"policy_mapping_fn": None})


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
