"""`Replica`: a runner's copy of a policy, and what the learner must send it."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.graph import seeds
from tfrl.graph.compilation import ops_in_use
from tfrl.graph.variables import first_copy
from tfrl.nests import Nest
from tfrl.policy.parts import Parts
from tfrl.storage.state import Json


def confine_tensorflow() -> None:
    """For a runner's process, before any tensor arrives that could start TensorFlow with its defaults."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.set_visible_devices([], "GPU")


def own_variables(parts: Parts) -> list[str]:
    """The variables that only a runner knows. Its schedules and its seeds follow from the count of steps."""
    variables = parts.variables
    derived = {id(parts.actor.stream), *(id(variable) for variable, _ in parts.clock.schedules)}
    return [name for name in variables.names("runner") if id(variables.by_name[name]) not in derived]


def act_once(parts: Parts, obs: Nest) -> Nest:
    return parts.actor.step(obs, parts.actor.initial_carry(1), tf.constant([True]), True)


def needed_variables(parts: Parts, rehearse: Callable[[Nest], Nest]) -> list[str]:
    """Those that a trace of a runner's work on one observation depends on: an actor without its critic, say."""
    compiler, variables = parts.compiler, parts.variables
    shared = variables.names("shared")
    if not compiler.is_eager:
        traced = compiler.trace(rehearse, nests.map_leaves(tf.constant, spaces.zeros(parts.codec.observation_space, 1)))
        if b"PyFunc" not in traced.graph.as_graph_def().SerializeToString():
            in_use = ops_in_use(traced.graph, with_reads=False)
            captured = {id(outer) for outer, inner in traced.graph.captures if inner.op in in_use}
            return [
                name
                for name in variables.names("shared", "learner")
                if id(first_copy(variables.by_name[name]).handle) in captured
                or (name in shared and not name.startswith("model/"))
            ]
    # No trace shows what Python code reads.
    return shared + [name for name in variables.names("learner") if name.startswith("target/")]


class Replica:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._variables = parts, parts.variables
        self._first_values = self._variables.read(own_variables(parts))

    def take(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, value in weights.items():
            self._variables.by_name[name].assign(np.array(value))  # Ray's buffer is read-only, and on loan.
        self.set_timestep(int(weights["timestep"]))

    def set_timestep(self, timestep: int) -> None:
        """Moves the schedules to the learner's count of steps."""
        clock = self._parts.clock

        def move(to: tf.Tensor) -> tf.Tensor:
            clock.advance(to - clock.timestep)
            return to

        self._parts.compiler.run("set_timestep", move, np.array(timestep, np.int64))

    def seed(self, seed: int) -> None:
        self._parts.actor.stream.assign([seeds.derive(seed, 0), 0])

    def get_state(self) -> Json:
        """The variables of the "runner" scope that have moved. The rest follow from the config and the index."""
        now = self._variables.read(self._first_values)
        return {name: now[name].tolist() for name in now if not np.array_equal(now[name], self._first_values[name])}

    def set_state(self, state: Json) -> None:
        for name in state.keys() & self._first_values.keys():
            self._variables.by_name[name].assign(np.array(state[name], self._first_values[name].dtype))
