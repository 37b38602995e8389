"""`RemoteRunner`: the runner's side of sampling on Ray."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrl.graph import seeds
from tfrl.policy.policy import parts_of
from tfrl.runners.episodes import Rollout
from tfrl.runners.group import env_seed, make_runner
from tfrl.runners.remote.recipe import Recipe
from tfrl.runners.remote.replica import Replica, act_once, confine_tensorflow, needed_variables

Weights = Mapping[str, np.ndarray] | None  # None: the runner's are up to date.


class RemoteRunner:
    """A local runner with a copy of the policy. Weights arrive with the requests that need them."""

    def __init__(self, index: int, life: int) -> None:
        confine_tensorflow()
        self._index, self._life = index, life

    def set_up(self, recipe: Recipe) -> list[str]:
        """Builds the policy and the environments. Returns the names of the variables that it needs sent."""
        self.policy = recipe.make_policy(self._index)
        self._parts = parts_of(self.policy)
        self.runner = make_runner(self.policy, recipe.make_envs(), None)
        self._replica = Replica(self._parts)
        self._is_seeded = False
        return needed_variables(self._parts, self._rehearse)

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
        self._take(weights)
        return self._replica.get_state()

    def resume(self, weights: Weights, state: dict[str, Any]) -> None:
        self._is_seeded = False
        self._take(weights)
        self._replica.set_state(state)

    def end_iteration(self) -> None:
        self.policy.exploration.end_iteration()

    def close(self) -> None:
        self.runner.close()

    def _take(self, weights: Weights) -> None:
        if weights is not None:
            self._replica.take(weights)
        if not self._is_seeded:
            # Neither a replacement nor a resumed run plays an earlier runner's random numbers again.
            stream = seeds.derive(env_seed(self.policy, self._index), self._life)
            self._replica.seed(stream)
            self.runner.restart(seeds.derive(stream, 1))
            self._is_seeded = True

    def _set_timestep(self, timestep: int) -> None:
        self._replica.set_timestep(timestep)

    def _rehearse(self, obs: Any) -> Any:
        """All that this runner does with the policy, on one observation, as a tensor function. It never runs."""
        return act_once(self._parts, obs)
