"""`ReplayWriter`: a runner's collector that turns its own steps into replay rows, as in Ape-X."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.data.costs import COSTS
from tfrl.data.sample_batch import SampleBatch
from tfrl.nests import Columns, Nest
from tfrl.policy.parts import Parts
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector, Rollout
from tfrl.runners.episodes import renumbered
from tfrl.runners.group import local_collector
from tfrl.runners.remote.cluster import ray
from tfrl.runners.remote.worker import EnvRecipe, act_once, set_timestep
from tfrl.runners.replay_kinds import replay_kind, stored_columns

T = TypeVar("T")


class Report(NamedTuple):
    """What the learner hears of a fragment whose rows went to a shard."""

    rollout: Rollout  # With only the columns that the normalisers count.
    num_rows: int = 0
    shard_size: int | None = None  # After the rows went in. None: the shard did not answer.
    fragment: Columns | None = None  # [T, N, ...]: all columns, if a callback wants them.


class ReplayWriter(Collector):
    """Postprocesses, sums n-step returns and computes first priorities, all of which spares the learner."""

    def __init__(self, recipe: EnvRecipe, policies: Mapping[str, Policy], life: int) -> None:
        (self._policy,), self._resources = policies.values(), contextlib.ExitStack()
        self._index, self._own = self._policy.runner_index or 0, local_collector(self._policy, recipe.make_envs(), None)
        self._resources.callback(self._own.close)
        self._adder = replay_kind(self._policy, self._own.envs, self._resources).adder(
            (self._index << 44) + (life << 32)
        )
        self._shards: list[Nest] = []
        self._has_gap = False  # Steps were taken that replay did not get.

    def collect(self, num_steps: int) -> Rollout:
        self._has_gap = True
        return self._own.collect(num_steps)

    def collect_episodes(self, count: int) -> Rollout:
        self._has_gap = True
        return self._own.collect_episodes(count)

    def write(self, shards: list[Nest] | None, shard_index: int, timestep: int, with_fragment: bool) -> Report:
        """Samples one fragment into a shard. `shards` are their actors, or None unless those have changed."""
        policy, config, has_gap = self._policy, self._policy.config, self._has_gap
        set_timestep(policy.parts, timestep)
        self._shards = shards or self._shards
        raw, episodes, restarted, *_ = self.collect(config.rollout_fragment_length)
        raw |= policy.codec.cost_columns(raw)
        fragment = policy.postprocess_trajectory(raw)
        cut_short = self._adder.flush() if restarted or has_gap else None
        pieces = [each for each in (cut_short, self._adder.push(stored_columns(fragment))) if each]
        self._has_gap = False
        counted, steps = policy.parts.ingestor.counted_columns(raw), int(np.count_nonzero(raw["loss_mask"]))
        episodes = renumbered(episodes, self._index * config.num_envs)
        rollout = Rollout(counted, episodes, restarted or has_gap, steps, self._index)
        report = Report(rollout, fragment=dict(fragment) if with_fragment else None)
        if not pieces:
            return report
        rows = dict(SampleBatch.concat(pieces))
        return report._replace(num_rows=len(rows["rewards"]), shard_size=self._store(rows, shard_index))

    def _store(self, rows: Columns, shard_index: int) -> int | None:
        priorities = None
        if _prioritizes(self._policy.parts):
            priorities = np.abs(self._policy.compute_td_error(rows)) + self._policy.config["prioritized_replay_eps"]
        stored = self._shards[shard_index].call.remote("add", rows, priorities)
        try:
            # Waiting bounds the shard's queue. Giving up in time keeps this runner from seeming the hung one.
            return ray.get(stored, timeout=self._policy.config.sample_timeout_s / 2)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            return None

    def restart(self, seed: int | None = None) -> None:
        self._own.restart(seed)

    def apply(self, function: Callable[..., T]) -> list[T]:
        return [function(self._own)]

    def close(self) -> None:
        self._resources.close()


def _prioritizes(parts: Parts) -> bool:
    """A sequence's error needs the steps around it, which only its shard has."""
    is_wanted = parts.config["prioritized_replay"] and parts.config["worker_side_prioritization"]
    return is_wanted and not parts.network.initial_state


def write_once(parts: Parts, obs: Nest) -> Nest:
    """All that a writer does with its policy, on one observation, as a tensor function. It is traced and never run."""
    step, carry = act_once(parts, obs)
    step |= {"obs": obs, "new_obs": obs, "rewards": tf.zeros([1])}
    step |= {name: tf.constant([True]) for name in ("terminateds", "truncateds", "loss_mask")}
    if (constraints := parts.codec.constraints) is not None:
        step[COSTS] = dict.fromkeys(constraints.limits, step["rewards"])
    fragment = nests.map_leaves(lambda leaf: leaf[None], step)  # [1, 1, ...]
    fragment |= parts.ingestor.added_columns(fragment)
    if not _prioritizes(parts):
        return fragment, carry
    rows = nests.map_leaves(lambda leaf: leaf[0], stored_columns(fragment)) | {"discounts": tf.ones([1])}
    del rows["loss_mask"]
    return fragment, carry, parts.learner.td_error(rows)
