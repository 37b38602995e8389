"""`ReplayWriter`: a remote runner that turns its own steps into replay rows, as in Ape-X."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.data.sample_batch import SampleBatch
from tfrl.nests import Columns
from tfrl.runners.episodes import Episode, Rollout
from tfrl.runners.remote.cluster import ray
from tfrl.runners.remote.recipe import Recipe
from tfrl.runners.remote.runner import RemoteRunner, Weights
from tfrl.runners.replay_plan import ReplayPlan


class Report(NamedTuple):
    """What the learner hears of a fragment whose rows went to a shard."""

    steps: int
    episodes: list[Episode]
    restarted: bool = False
    num_rows: int = 0
    shard_size: int | None = None  # After the rows went in. None: the shard did not answer.
    counted: Columns | None = None  # [T, N, ...]: the columns that the normalisers count, if there are any.
    fragment: Columns | None = None  # [T, N, ...]: all columns, if a callback wants them.


class ReplayWriter(RemoteRunner):
    """Postprocesses, sums n-step returns and computes first priorities, all of which spares the learner."""

    def __init__(self, stored_columns: Callable[[Columns], Columns], index: int, life: int) -> None:
        super().__init__(index, life)
        self._stored_columns = stored_columns
        self._shards: list[Any] = []
        self._resources = contextlib.ExitStack()
        self._has_gap = False  # Steps were taken that replay did not get.

    def set_up(self, recipe: Recipe) -> list[str]:
        needed = super().set_up(recipe)
        plan = ReplayPlan(self.policy, self.runner.envs, self._resources)
        self._n_step = plan.adder((self._index << 44) + (self._life << 32))
        return needed

    def close(self) -> None:
        with self._resources:
            super().close()

    @property
    def _prioritizes(self) -> bool:
        """A sequence's error needs the steps around it, which only its shard has."""
        config = self.policy.config
        return config["prioritized_replay"] and config["worker_side_prioritization"] and not self.policy.is_recurrent

    def sample_steps(self, weights: Weights, steps_per_env: int) -> Rollout:
        self._has_gap = True
        return super().sample_steps(weights, steps_per_env)

    def sample_episodes(self, weights: Weights, count: int) -> Rollout:
        self._has_gap = True
        return super().sample_episodes(weights, count)

    def write(
        self, weights: Weights, shards: list[Any] | None, shard_index: int, timestep: int, with_fragment: bool
    ) -> Report:
        """Samples one fragment into a shard. `shards` is None unless they have changed."""
        self._take(weights)
        self._set_timestep(timestep)
        self._shards = shards or self._shards
        has_gap, self._has_gap = self._has_gap, True
        raw, episodes, restarted = self.runner.sample_steps(self.policy.config.rollout_fragment_length)
        fragment = self.policy.postprocess_trajectory(raw)
        cut_short = self._n_step.flush() if restarted or has_gap else None
        parts = [part for part in (cut_short, self._n_step.push(self._stored_columns(fragment))) if part]
        self._has_gap = False
        report = Report(int(np.count_nonzero(raw["loss_mask"])), episodes, restarted or has_gap)
        report = report._replace(
            counted=self._parts.ingestor.counted_columns(raw), fragment=dict(fragment) if with_fragment else None
        )
        if not parts:
            return report
        rows = parts[0] if len(parts) == 1 else dict(SampleBatch.concat(parts))
        return report._replace(num_rows=len(rows["rewards"]), shard_size=self._store(rows, shard_index))

    def _store(self, rows: Columns, shard_index: int) -> int | None:
        priorities = None
        if self._prioritizes:
            priorities = np.abs(self.policy.compute_td_error(rows)) + self.policy.config["prioritized_replay_eps"]
        stored = self._shards[shard_index].call.remote("add", rows, priorities)
        try:
            # Waiting bounds the shard's queue. Giving up in time keeps this runner from seeming the hung one.
            return ray.get(stored, timeout=self.policy.config.sample_timeout_s / 2)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            return None

    def _rehearse(self, obs: Any) -> Any:
        step, carry = super()._rehearse(obs)
        step |= {"obs": obs, "new_obs": obs, "rewards": tf.zeros([1])}
        step |= {name: tf.constant([True]) for name in ("terminateds", "truncateds", "loss_mask")}
        fragment = nests.map_leaves(lambda leaf: leaf[None], step)  # [1, 1, ...]
        fragment |= self._parts.ingestor.added_columns(fragment)
        if not self._prioritizes:
            return fragment, carry
        rows = nests.map_leaves(lambda leaf: leaf[0], self._stored_columns(fragment)) | {"discounts": tf.ones([1])}
        del rows["loss_mask"]
        return fragment, carry, self._parts.learner.td_error(rows)
