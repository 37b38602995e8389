"""`RemoteAgentRunner`: the runner's side of sampling several agents on Ray."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from tfrl.config import Config
from tfrl.envs.making import make_games
from tfrl.graph import seeds
from tfrl.policy.policy import Policy, parts_of
from tfrl.runners.agents.casting import Schedule
from tfrl.runners.agents.runner import AgentRunner, RunnerOf, Sample
from tfrl.runners.group import env_seed_at
from tfrl.runners.remote.recipe import Recipe
from tfrl.runners.remote.replica import Replica, confine_tensorflow
from tfrl.storage.state import Json

T = TypeVar("T")


class Shipment(NamedTuple):
    """What a runner lacks."""

    env_steps: int
    recipes: Mapping[str, Recipe]
    weights: Mapping[str, Mapping[str, np.ndarray]]


class RemoteAgentRunner:
    """A local runner with a copy of each policy. Policies and weights arrive with the requests."""

    def __init__(self, index: int, life: int) -> None:
        confine_tensorflow()
        self._index, self._life = index, life
        self._policies: dict[str, Policy] = {}
        self._replicas: dict[str, Replica] = {}
        self._seed: int | None = None

    def set_up(self, recipe: tuple[Config, bool]) -> list[str]:
        """`recipe` is the config, and whether any critic needs the state."""
        self._config, with_state = recipe
        envs = make_games(self._config, self._config.num_envs, with_state)
        self.runner = AgentRunner(self._policies, envs, None)
        return []

    def sample_steps(self, shipment: Shipment, steps_per_env: int, schedule: Schedule, recorded: list[str]) -> Sample:
        self._take(shipment)
        return self.runner.sample_steps(steps_per_env, schedule.casts(), recorded)

    def sample_episodes(self, shipment: Shipment, count: int, schedule: Schedule, recorded: list[str]) -> Sample:
        self._take(shipment)
        return self.runner.sample_episodes(count, schedule.casts(), recorded)

    def apply(self, shipment: Shipment, function: Callable[[RunnerOf], T], policy_id: str | None) -> T:
        self._take(shipment)
        return function(RunnerOf(self.runner, policy_id))

    def get_state(self, shipment: Shipment) -> Json:
        self._take(shipment)
        return {name: replica.get_state() for name, replica in self._replicas.items()}

    def resume(self, shipment: Shipment, state: Json) -> None:
        self._seed = None
        self._take(shipment)
        for name in state.keys() & self._replicas.keys():
            self._replicas[name].set_state(state[name])

    def end_iteration(self, trained: list[str]) -> None:
        for name in self._policies.keys() & set(trained):
            self._policies[name].exploration.end_iteration()

    def close(self) -> None:
        self.runner.close()

    def _take(self, shipment: Shipment) -> None:
        new = [name for name in shipment.recipes if name not in self._policies]
        for name in new:
            self._policies[name] = shipment.recipes[name].make_policy(self._index)
            self._replicas[name] = Replica(parts_of(self._policies[name]))
        for name, weights in shipment.weights.items():
            self._replicas[name].take(weights)
        if self._seed is None:
            # Neither a replacement nor a resumed run plays an earlier runner's random numbers again.
            start = env_seed_at(self._config.drawn_seed, self._index, shipment.env_steps)
            self._seed, new = seeds.derive(start, self._life), list(self._policies)
            self.runner.restart(seeds.derive(self._seed, 1))
        for name in new:
            self._replicas[name].seed(seeds.derive(self._seed, 2, list(self._policies).index(name)))
