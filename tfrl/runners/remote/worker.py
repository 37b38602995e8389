"""The side of sampling that lives in a Ray actor: `RemoteWorker`, and the recipes for its policies and environments."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfrl import nests, spaces
from tfrl.config import Config, resolve
from tfrl.envs import ids, making
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.exploration.base import exploration_class
from tfrl.graph import seeds
from tfrl.graph.compilation import ops_in_use
from tfrl.graph.variables import first_copy
from tfrl.nests import Nest
from tfrl.policy.parts import Parts
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector, env_seed
from tfrl.runners.group import local_collector
from tfrl.runners.multi_agent.collector import MultiAgentCollector
from tfrl.storage.state import Json

Weights: TypeAlias = Mapping[str, np.ndarray]
MakeCollector: TypeAlias = Callable[[Mapping[str, Policy], int], Collector]  # From the policies and the worker's life.
Rehearse: TypeAlias = Callable[[Parts, Nest], Nest]  # All that a runner does with a policy, on one observation.


class EnvRecipe:
    """Makes a runner's environments. Ray sends importable classes and functions by name, and others whole."""

    def __init__(self, config: Config) -> None:
        self._config = portable(config)
        self._spec = None
        if ids.is_id(config.env):  # It may be registered in this process alone.
            if make := ids.pettingzoo_maker(config.env):
                self._config = resolve(self._config.copy(), found={"env": make})
            else:
                self._spec = _portable_spec(config.env)

    def make_envs(self) -> Envs | making.TensorEnvs:
        config = self._config
        if self._spec is not None:
            with contextlib.suppress(ConfigError):  # Lets the id's own package register first.
                ids.spec_of(config.env)
            gymnasium.registry[self._spec.id] = self._spec
        return making.make_envs(config, config.num_envs, config.gym_env_vectorize_mode == "async")

    def collector(self, policies: Mapping[str, Policy], life: int) -> Collector:
        """For one agent. `life` counts the runner's replacements."""
        (policy,) = policies.values()
        return local_collector(policy, self.make_envs(), None)

    def multi_agent_collector(self, with_state: bool, policies: Mapping[str, Policy], life: int) -> Collector:
        return MultiAgentCollector(
            policies, making.make_multi_agent_envs(self._config, self._config.num_envs, with_state), None
        )


class PolicyRecipe:
    """Makes a runner's copy of a policy."""

    def __init__(self, policy: Policy) -> None:
        self._class, self._config = type(policy), portable(policy.config)
        self._spaces = policy.observation_space, policy.action_space
        self._keras = policy.parts.keras_settings
        # A class that the config only names is found there once it has arrived.
        self._explorations = list(_exploration_classes(self._config.exploration_config))

    def make(self, runner_index: int) -> Policy:
        """Under the driver's Keras settings, which decide what `make_model` makes."""
        self._keras.apply()
        return self._class(*self._spaces, self._config, runner_index=runner_index)


def portable(config: Config) -> Config:
    """Without what runs on the driver alone, and need not be fit to send: callbacks, and a mapping of agents."""
    if not (config.all_callbacks or config.policy_mapping_fn):
        return config
    return resolve(config.copy().without_callbacks(), found={"policy_mapping_fn": None})


def _portable_spec(env_id: str) -> EnvSpec:
    """The id may be registered in this process alone, and "__main__:Name" means something else elsewhere."""
    spec = ids.spec_of(env_id)
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _exploration_classes(config: Mapping[str, Nest]) -> Iterator[type]:
    if "type" in config:
        yield exploration_class(config["type"])
    if isinstance(inner := config.get("sub_exploration"), Mapping):
        yield from _exploration_classes(inner)


class RemoteWorker:
    """Weights arrive with the requests that need them. `life` counts those that had this `index` before it."""

    def __init__(self, index: int, life: int) -> None:
        # Before any tensor arrives that could start TensorFlow with its defaults.
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.set_visible_devices([], "GPU")
        self._index, self._life = index, life
        self._policies: dict[str, Policy] = {}
        self._first_values: dict[str, Weights] = {}  # Of each policy's `own_variables`.
        self._seed: int | None = None
        self._seeded: set[str] = set()

    def add_policy(self, name: str, recipe: PolicyRecipe, rehearse: Rehearse) -> list[str]:
        """Builds a policy, and gives the names of the variables that it must be sent."""
        if name not in self._policies:
            self._policies[name] = policy = recipe.make(self._index)
            self._first_values[name] = policy.parts.variables.read(own_variables(policy.parts))
        return _needed_variables(self._policies[name].parts, rehearse)

    def start(self, make_collector: MakeCollector, calls: Sequence[Callable[[Collector], object]]) -> None:
        """Makes the collector. The `calls` set its environments as those of its forerunner were set."""
        self._collector = make_collector(self._policies, self._life)
        for call in calls:
            self._collector.apply(call)

    def run(self, method: str, arguments: tuple[object, ...], names: Sequence[str], *weights: Weights) -> Nest:
        """Takes new weights for the policies in `names`, and then calls a method of the collector."""
        for name, values in zip(names, weights, strict=True):
            parts = self._policies[name].parts
            for key, value in values.items():
                parts.variables.by_name[key].assign(np.array(value))  # Ray's buffer is read-only, and on loan.
            set_timestep(parts, int(values["timestep"]))
        self._seed_streams()
        return getattr(self._collector, method)(*arguments)

    def _seed_streams(self) -> None:
        """Neither a replacement nor a resumed run plays an earlier runner's random numbers again."""
        if self._seed is None:
            first, *_ = policies = self._policies.values()
            step = max(int(each.timestep) for each in policies)
            self._seed = seeds.derive(env_seed(first.config.drawn_seed, self._index, step), self._life)
            self._collector.restart(seeds.derive(self._seed, 1))
        for place, (name, policy) in enumerate(self._policies.items()):
            if name not in self._seeded:
                self._seeded.add(name)
                seed = seeds.derive(self._seed, 2, place) if place else self._seed
                policy.parts.actor.stream.assign([seeds.derive(seed, 0), 0])

    def end_iteration(self, name: str) -> None:
        self._policies[name].exploration.end_iteration()

    def get_state(self) -> Json:
        """Each policy's `own_variables` that have moved. The rest follow from the config and the index."""
        state = {}
        for name, first in self._first_values.items():
            now = self._policies[name].parts.variables.read(first)
            state[name] = {key: now[key].tolist() for key in now if not np.array_equal(now[key], first[key])}
        return state

    def set_state(self, state: Json) -> None:
        self._seed, self._seeded = None, set()
        for name in state.keys() & self._policies.keys():
            first, variables = self._first_values[name], self._policies[name].parts.variables
            for key in state[name].keys() & first.keys():
                variables.by_name[key].assign(np.array(state[name][key], first[key].dtype))

    def close(self) -> None:
        self._collector.close()


def own_variables(parts: Parts) -> list[str]:
    """The variables that only a runner knows. Its schedules and its seeds follow from the count of steps."""
    variables = parts.variables
    derived = {id(parts.actor.stream), *(id(variable) for variable, _ in parts.clock.schedules)}
    return [name for name in variables.names("runner") if id(variables.by_name[name]) not in derived]


def act_once(parts: Parts, obs: Nest) -> Nest:
    return parts.actor.step(obs, parts.actor.initial_carry(1), tf.constant([True]), True)


def _needed_variables(parts: Parts, rehearse: Rehearse) -> list[str]:
    """Those that a trace of a runner's work on one observation depends on: an actor without its critic, say."""
    compiler, variables = parts.compiler, parts.variables
    shared = variables.names("shared")
    if not compiler.is_eager:
        obs = nests.map_leaves(tf.constant, spaces.zeros(parts.codec.observation_space, 1))
        traced = compiler.trace(functools.partial(rehearse, parts), obs)
        if b"PyFunc" not in traced.graph.as_graph_def().SerializeToString():
            in_use = ops_in_use(traced.graph)
            captured = {id(outer) for outer, inner in traced.graph.captures if inner.op in in_use}
            return [
                name
                for name in variables.names("shared", "learner")
                if id(first_copy(variables.by_name[name]).handle) in captured
                or (name in shared and not name.startswith("model/"))
            ]
    # No trace shows what Python code reads.
    return shared + [name for name in variables.names("learner") if name.startswith("target/")]


def set_timestep(parts: Parts, timestep: int) -> None:
    """Moves a runner's schedules to the learner's count of steps."""

    def move(to: tf.Tensor) -> tf.Tensor:
        parts.clock.advance(to - parts.clock.timestep)
        return to

    parts.compiler.run("set_timestep", move, np.array(timestep, np.int64))
