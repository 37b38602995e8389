"""`RemoteRunner`: the runner's side of sampling on Ray."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.graph import seeds
from tfrl.graph.compilation import ops_in_use
from tfrl.policy.parts import Parts
from tfrl.policy.policy import parts_of
from tfrl.runners.episodes import Rollout
from tfrl.runners.group import env_seed, make_runner
from tfrl.runners.remote.recipe import Recipe

Weights = Mapping[str, np.ndarray] | None  # None: the runner's are up to date.


def own_variables(parts: Parts) -> list[str]:
    """The variables that only a runner knows. Its schedules and its seeds follow from the count of steps."""
    variables = parts.variables
    derived = {id(parts.actor.stream), *(id(variable) for variable, _ in parts.clock.schedules)}
    return [name for name in variables.names("runner") if id(variables.by_name[name]) not in derived]


class RemoteRunner:
    """A local runner with a copy of the policy. Weights arrive with the requests that need them."""

    def __init__(self, index: int, life: int) -> None:
        # This comes before the recipe arrives, whose tensors could start TensorFlow with its defaults.
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.set_visible_devices([], "GPU")
        self._index, self._life = index, life

    def set_up(self, recipe: Recipe) -> list[str]:
        """Builds the policy and the environments. Returns the names of the variables that it needs sent."""
        self.policy = recipe.make_policy(self._index)
        self._parts = parts_of(self.policy)
        self.runner = make_runner(self.policy, recipe.make_envs(), None)
        self._first_values = self._own_values()
        self._is_seeded = False
        return self._needed_variables()

    def sample_steps(self, weights: Weights, steps_per_env: int) -> Rollout:
        self._take(weights)
        return self.runner.sample_steps(steps_per_env)

    def sample_episodes(self, weights: Weights, count: int) -> Rollout:
        self._take(weights)
        return self.runner.sample_episodes(count)

    def apply(self, weights: Weights, function: Callable[[Any], Any]) -> Any:
        self._take(weights)
        return function(self.runner)

    def get_state(self, weights: Weights) -> dict[str, Any]:
        """The variables of the "runner" scope that have moved. The rest follow from the config and the index."""
        self._take(weights)
        return {
            name: value.tolist()
            for name, value in self._own_values().items()
            if not np.array_equal(value, self._first_values[name])
        }

    def resume(self, weights: Weights, state: Mapping[str, Any]) -> None:
        self._is_seeded = False
        self._take(weights)
        for name in state.keys() & self._first_values.keys():
            self._parts.variables.by_name[name].assign(np.array(state[name], self._first_values[name].dtype))

    def end_iteration(self) -> None:
        self.policy.exploration.end_iteration()

    def close(self) -> None:
        self.runner.close()

    def _take(self, weights: Weights) -> None:
        variables = self._parts.variables
        if weights is not None:
            for name, value in weights.items():
                variables.by_name[name].assign(np.array(value))  # Ray's buffer is read-only, and on loan.
            self._set_timestep(int(weights["timestep"]))
        if not self._is_seeded:
            # Neither a replacement nor a resumed run plays an earlier runner's random numbers again.
            stream = seeds.derive(env_seed(self.policy, self._index), self._life)
            self._parts.actor.stream.assign([seeds.derive(stream, 0), 0])
            self.runner.restart(seeds.derive(stream, 1))
            self._is_seeded = True

    def _set_timestep(self, timestep: int) -> None:
        """Moves the schedules to the learner's count of steps."""
        clock = self._parts.clock

        def move(to: tf.Tensor) -> tf.Tensor:
            clock.advance(to - clock.timestep)
            return to

        self._parts.compiler.run("set_timestep", move, np.array(timestep, np.int64))

    def _own_values(self) -> dict[str, np.ndarray]:
        return self._parts.variables.read(own_variables(self._parts))

    def _needed_variables(self) -> list[str]:
        """Those that a trace of this runner's work depends on: an actor without its critic, for instance."""
        compiler, variables = self._parts.compiler, self._parts.variables
        shared = variables.names("shared")
        if not compiler.is_eager:
            obs = nests.map_leaves(tf.constant, spaces.zeros(self.policy.observation_space, 1))
            traced = compiler.trace(self._rehearse, obs)
            if b"PyFunc" not in traced.graph.as_graph_def().SerializeToString():
                in_use = ops_in_use(traced.graph, with_reads=False)
                captured = {id(outer) for outer, inner in traced.graph.captures if inner.op in in_use}
                return [
                    name
                    for name in variables.names("shared", "learner")
                    if id(variables.by_name[name].handle) in captured
                    or (name in shared and not name.startswith("model/"))
                ]
        # No trace shows what Python code reads.
        return shared + [name for name in variables.names("learner") if name.startswith("target/")]

    def _rehearse(self, obs: Any) -> Any:
        """All that this runner does with the policy, on one observation, as a tensor function. It never runs."""
        return self._parts.actor.step(obs, self._parts.actor.initial_carry(1), tf.constant([True]), True)
