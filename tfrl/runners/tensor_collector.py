"""Sampling from a tensor environment in one compiled loop, alone or joined with postprocessing and learning."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.codec.codec import Codec
from tfrl.config.options import copy_plain
from tfrl.data.sample_batch import SampleBatch
from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import call_member
from tfrl.errors import DataError
from tfrl.exploration.base import choose
from tfrl.graph import seeds
from tfrl.graph.compilation import call_traced, scan
from tfrl.nests import Columns, Nest
from tfrl.policy.ingestor import carried
from tfrl.policy.policy import Policy
from tfrl.policy.reports import LearnResult, report
from tfrl.runners.collector import Collector, Rollout, env_seed
from tfrl.runners.episodes import Episode, EpisodeTracker, shares
from tfrl.runners.value_checks import ValueChecks
from tfrl.spaces.checks import as_array
from tfrl.storage.state import Json

_CHUNK = 128  # Steps in one call while waiting for whole episodes.
_SHOWN = 64  # Most steps, of the first environment, that leave the call for the learner's listener.


class TensorCollector(Collector):
    """Steps a `TensorEnv` with a policy. `unroll` does the same inside a larger trace."""

    def __init__(self, policy: Policy, envs: TensorEnvs, seed: int | None, explore: bool = True) -> None:
        self.policy, self.envs = policy, envs
        parts = policy.parts
        self._actor, self._compiler, self._explore = parts.actor, parts.compiler, explore
        self._checks = ValueChecks(envs.observation_space, policy)
        self._rng = np.random.default_rng(seed)
        self.carry: Nest = None  # All that passes from one step to the next. None: reset first.
        self.trace_key = object()  # The policy keeps the traces, and other runners step other environments.

    def restart(self, seed: int | None = None) -> None:
        self.carry, self._rng = None, self._rng if seed is None else np.random.default_rng(seed)

    def begin(self) -> bool:
        """Resets the environments if they need it, and says whether it did."""
        if self.carry is not None:
            return False
        count, seed = self.envs.num_envs, np.array([self._rng.integers(2**31), 0], np.int32)
        with self._compiler.device.scope():
            state, obs = self.envs.env.reset(count, tf.constant(seed))
        carry = {"env": state, "policy": self._actor.first_carry(count), "seed": seed}
        self.carry = nests.map_leaves(np.asarray, carry) | {
            "obs": self._actor.codec.check_obs(nests.map_leaves(np.asarray, obs), "The environment's observation"),
            "age": np.zeros(count, np.int32),
        }
        self.tracker = EpisodeTracker(count)
        return True

    def _advance(self, carry: Columns) -> tuple[Columns, Columns]:
        """One step of all environments: (its columns, the next carry)."""
        env, limit, seed = self.envs.env, self.envs.time_limit, carry["seed"] + [0, 1]
        columns, memory = self._actor.step(carry["obs"], carry["policy"], carry["age"] == 0, self._explore)
        state, new_obs, rewards, terminateds = call_traced(
            env.step, carry["env"], columns["actions"], seeds.fold(seed, 0)
        )
        new_obs, age = self._conform(new_obs), carry["age"] + 1
        for name, column in (("rewards", rewards), ("terminateds", terminateds)):
            if column.shape != age.shape:
                raise DataError(f"The environment's {name} must have shape {age.shape}, not {column.shape}.")
        terminateds, truncateds = tf.cast(terminateds, tf.bool), age < 0 if limit is None else age >= limit
        ended = terminateds | truncateds
        fresh_state, fresh_obs = call_traced(env.reset, self.envs.num_envs, seeds.fold(seed, 1))
        state, obs = choose(ended, (fresh_state, self._conform(fresh_obs)), (state, new_obs))
        columns |= {"obs": carry["obs"], "new_obs": new_obs, "rewards": tf.cast(rewards, self._actor.codec.float_dtype)}
        columns |= {"terminateds": terminateds, "truncateds": truncateds}
        return columns, {
            "env": state,
            "obs": obs,
            "policy": memory,
            "seed": seed,
            "age": tf.where(ended, 0, age),
        }

    def _conform(self, obs: Nest) -> Nest:
        space, parts = self.envs.observation_space, []
        for path, leaf in spaces.leaves(space):
            part, shape = spaces.pick(obs, path), (self.envs.num_envs, *(leaf.shape or ()))
            if part.shape != shape:
                name = spaces.describe("The environment's observation", path)
                raise DataError(f"{name} must have shape {shape}, not {part.shape}.")
            parts.append(tf.cast(part, leaf.dtype))
        return spaces.pack(space, iter(parts))

    def unroll(self, carry: Columns, steps: int) -> tuple[Columns, Columns]:
        """(a fragment [T, N, ...], the next carry), as a tensor function."""
        fragment, carry = scan(self._compiler.stage(self._advance, carry), carry, steps, steps)
        return fragment | {"loss_mask": tf.ones([steps, self.envs.num_envs], tf.bool)}, carry

    def _sample(self, steps: int) -> Columns:
        key, carry, self.carry = ("unroll", steps, self.trace_key), self.carry, None
        fragment, carry = self._compiler.run(key, lambda carry: self.unroll(carry, steps), carry)
        self.check(fragment)
        self.carry = carry
        return fragment

    def check(self, fragment: Columns) -> None:
        """Refuses the arrays of `unroll` if they are not fit to learn from."""
        self._actor.codec.check_obs(fragment["obs"], "The environment's observation", lead=2)
        nests.map_leaves(lambda leaf: as_array(leaf, "The environment's observation"), fragment["new_obs"])
        as_array(fragment["rewards"].T, "The environment's reward")
        self._checks.check(fragment)

    def _track(self, fragment: Columns) -> list[Episode]:
        return self.tracker.update(*(fragment[name] for name in ("rewards", "terminateds", "truncateds", "loss_mask")))

    def collect(self, num_steps: int) -> Rollout:
        restarted = self.begin()
        fragment = self._sample(num_steps)
        return Rollout(fragment, self._track(fragment), restarted)

    def collect_episodes(self, count: int, keep_steps: bool = True) -> Rollout:
        self.restart()
        self.begin()
        left, parts, episodes = shares(count, self.envs.num_envs), [], []
        while left.any():
            part = self._sample(_CHUNK)
            ended = part["terminateds"] | part["truncateds"]
            valid = part["loss_mask"] = ended.cumsum(0) - ended < left
            part |= {name: part[name] * valid for name in ("rewards", "terminateds", "truncateds")}
            left -= (ended & valid).sum(0)
            episodes += self._track(part)
            if keep_steps:
                parts.append(SampleBatch(part).rows(valid.any(1)))
        self.restart()
        return Rollout(dict(SampleBatch.concat(parts)) if keep_steps else {}, episodes, True)

    def set_state(self, state: Json) -> None:
        self.restart(env_seed(self.policy.config.drawn_seed, 0, self.policy.parts.clock.now()))

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        """One object stands for all the copies. Traces hold its attributes as constants, so a change needs new ones."""
        before = nests.flatten(copy_plain(vars(self.envs.env)))
        result = call_member(self.envs.env, name, *args, **kwargs)
        after = nests.flatten(vars(self.envs.env))
        if len(before) != len(after) or not all(map(_is_same, before, after)):
            self.trace_key = object()
        return [result] * self.envs.num_envs


def _is_same(first: object, second: object) -> bool:
    is_plain = isinstance(first, np.ndarray | np.generic | int | float | str) and type(first) is type(second)
    return first is second or (is_plain and np.array_equal(np.asarray(first), np.asarray(second)))


class FusedResult(NamedTuple):
    steps: int
    episodes: list[Episode]
    returns: np.ndarray  # [N]: the running returns to go on from.
    sampling_stats: dict[str, float]
    report: Callable[[], LearnResult]  # It raises if the updates failed, so the steps are counted first.


def fused_iteration(
    collector: TensorCollector, returns: np.ndarray | None, num_epochs: int, minibatch_size: int | None
) -> FusedResult:
    """Joins the three tensor functions that a group otherwise calls one by one. The collector must have begun."""
    parts = collector.policy.parts
    key = ("fused", num_epochs, minibatch_size, collector.trace_key, parts.learner.trace_key)
    iterate = functools.partial(_iterate, collector, num_epochs, minibatch_size)
    out = parts.compiler.run(key, iterate, collector.carry, carried(returns, collector.envs.num_envs))
    collector.carry = None
    if not out["obs_ok"]:
        raise DataError("The environment gave an observation with NaN, infinity or an all-zero action_mask.")
    terminateds, truncateds = out["ends"]
    episodes = collector.tracker.update(out["rewards"], terminateds, truncateds, np.ones_like(terminateds))
    collector.carry, steps = out["carry"], terminateds.size
    parts.learner.show(out["shown"])
    return FusedResult(steps, episodes, out["returns"], out["stats"], functools.partial(report, out["result"], steps))


def _iterate(
    collector: TensorCollector, num_epochs: int, minibatch_size: int | None, carry: Columns, returns: tf.Tensor
) -> Columns:
    parts, (steps, num_envs) = collector.policy.parts, collector.policy.config.fragment_shape

    def staged(function: Callable[..., Nest], *args: Nest) -> Nest:
        return parts.compiler.stage(function, *args).call(*args)

    def learn(fragment: Columns) -> Columns:
        columns = {name: column for name, column in fragment.items() if name != "loss_mask"}
        if parts.learner.layout.is_sequential:
            columns["sequence_starts"] = tf.repeat(tf.range(steps)[:, None] == 0, num_envs, 1)
        return parts.learner.run_updates(nests.map_leaves(_env_major, columns), num_epochs, minibatch_size, True)

    raw, carry = staged(lambda carry: collector.unroll(carry, steps), carry)
    added, returns = staged(parts.ingestor.count_and_add, raw, returns)
    out = {"result": staged(learn, raw | added), "carry": carry, "returns": returns, "stats": {}}
    if "intrinsic_rewards" in added:
        out["stats"]["intrinsic_reward_mean"] = tf.reduce_mean(added["intrinsic_rewards"])
    shown = {name: raw[name] for name in ("obs", "actions")}
    out["shown"] = nests.map_leaves(lambda leaf: leaf[:: steps // _SHOWN + 1, 0], shown)
    ends = tf.stack([raw["terminateds"], raw["truncateds"]])
    return out | {"rewards": raw["rewards"], "ends": ends, "obs_ok": has_sound_obs(parts.codec, raw)}


def has_sound_obs(codec: Codec, raw: Columns) -> tf.Tensor:
    leaves = [leaf for leaf in nests.flatten([raw["obs"], raw["new_obs"]]) if leaf.dtype.is_floating]
    checks = [tf.reduce_all(tf.math.is_finite(leaf)) for leaf in leaves]
    allowed = codec.encode_mask(raw["obs"])
    if codec.mask is not None and allowed is not None:
        checks += [tf.reduce_all(tf.reduce_any(allowed[..., part], -1)) for part in codec.mask.required]
    return tf.reduce_all([True, *checks])


def _env_major(leaf: tf.Tensor) -> tf.Tensor:
    """[T, N, ...] -> [N x T, ...], as `to_rows` orders them."""
    swapped = tf.transpose(leaf, [1, 0, *range(2, leaf.shape.rank)])
    return tf.reshape(swapped, [-1, *leaf.shape[2:]])
