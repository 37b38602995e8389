"""Sampling from Gymnasium environments: a Python loop around one compiled acting step."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.data.sample_batch import map_leaves
from tfrl.data.spaces import MASK_KEY
from tfrl.envs.stepping import Envs, Report, Step
from tfrl.policy import acting
from tfrl.policy.policy import Policy
from tfrl.runners.episodes import EpisodeTracker, Rollout, shares


class GymnasiumRunner:
    """Steps environments with a policy, and carries what belongs to each one's episode."""

    def __init__(self, policy: Policy, envs: Envs, seed: int | None, explore: bool = True) -> None:
        self.policy, self.envs = policy, envs
        self._explore = explore
        self._seed = seed
        self._obs: Any = None  # None: the environments must be reset first.

    def restart(self, seed: int | None = None) -> None:
        """Makes the next sample begin with new episodes."""
        self._obs, self._seed = None, self._seed if seed is None else seed

    def _begin(self) -> bool:
        if self._obs is not None:
            return False
        self._obs, self._seed = self.envs.reset(self._seed), None
        self._starts = np.ones(self.envs.num_envs, bool)
        self._carry = map_leaves(lambda leaf: leaf.numpy(), acting.initial_carry(self.policy, self.envs.num_envs))
        self._tracker = EpisodeTracker(self.envs.num_envs)
        self._check_mask(None)
        return True

    def sample_steps(self, steps_per_env: int) -> Rollout:
        """At least this many real steps for each environment, on average. Dummy reset steps do not count."""
        restarted, record = self._begin(), _Record()
        wanted = steps_per_env * self.envs.num_envs
        while wanted > 0:
            step = self._step(record, None)
            wanted -= self.envs.num_envs if step.valid is None else int(step.valid.sum())
        return record.finish(self._tracker, restarted)

    def sample_episodes(self, count: int, keep_steps: bool = True) -> Rollout:
        """Exactly `count` whole episodes. Without `keep_steps`, only their returns and lengths."""
        if self._obs is not None and not self._starts.all():
            self.restart()
        restarted, record = self._begin(), _Record(keep_steps)
        left = shares(count, self.envs.num_envs)
        while left.any():
            step = self._step(record, left > 0)
            ended = np.logical_or(step.terminateds, step.truncateds) & step.valid
            if not keep_steps:  # A score is that of a whole game, with all its lives.
                ended[[env for env, report in step.reports.items() if report is None]] = False
            left -= ended
        rollout = record.finish(self._tracker, restarted)
        if not self._starts.all():
            self.restart()
        return rollout

    def _step(self, record: "_Record", active: np.ndarray | None) -> Step:
        obs, self._obs = self._obs, None  # If anything below fails, the episodes cannot go on.
        if record.act is None:
            key = ("step", self._explore)
            outputs, record.act = self.policy._compiler.bind(key, self._act, obs, self._carry, self._starts)
        else:
            outputs = record.act(obs, self._carry, self._starts)
        actions, self._carry, packed = outputs
        step = self.envs.step(actions, active)
        self._starts = np.logical_or(step.terminateds, step.truncateds)
        if step.valid is not None:
            self._starts |= ~step.valid
        self._obs = step.obs
        self._check_mask(self._starts if step.new_obs is step.obs else None)
        if active is not None:
            step = step._replace(valid=active if step.valid is None else step.valid & active)
        record.add(obs, actions, packed, step)
        return step

    def _check_mask(self, final: np.ndarray | None) -> None:
        if (mask := self.policy.codec.mask) is not None:
            mask.check(self._obs[MASK_KEY], "The environment's observation", final)

    def _act(self, obs: Any, carry: Any, starts: tf.Tensor) -> Any:
        columns, carry = acting.step(self.policy, obs, carry, starts, self._explore)
        return columns.pop("actions"), carry, _pack(columns)

    def close(self) -> None:
        self.envs.close()


def _pack(columns: dict[str, Any]) -> dict[Any, Any]:
    """Joins the plain float32 columns into one [N, width] tensor, since each output of a call costs time.

    Its key spells out what it holds: "name:shape;name:shape".
    """
    plain = {
        name: column
        for name, column in columns.items()
        if tf.is_tensor(column)
        and column.dtype == tf.float32
        and column.shape.is_fully_defined()
        and name.isidentifier()
    }
    rest = {name: column for name, column in columns.items() if name not in plain}
    if not plain:
        return rest
    key = "".join(f"{name}:{','.join(map(str, column.shape[1:]))};" for name, column in plain.items())
    return rest | {key: tf.concat([tf.reshape(column, [column.shape[0], -1]) for column in plain.values()], 1)}


def _unpack(packed: dict[str, Any]) -> dict[str, Any]:
    columns = {}
    for key, values in packed.items():
        if not key.endswith(";"):
            columns[key] = values
            continue
        start = 0
        for name, _, sizes in (entry.partition(":") for entry in key[:-1].split(";")):
            shape = [int(size) for size in sizes.split(",") if size]
            columns[name] = values[:, :, start : (start := start + math.prod(shape))].reshape(*values.shape[:2], *shape)
    return columns


class _Record:
    """The steps of one sample, kept as lists until it is complete."""

    def __init__(self, keep_steps: bool = True) -> None:
        self._keep_steps = keep_steps
        self.act: Any = None  # The compiled acting step, looked up once for each sample.
        self._outcomes: list[tuple[Any, ...]] = []
        self._data: list[tuple[Any, ...]] = []
        self._reports: dict[tuple[int, int], Report] = {}

    def add(self, obs: Any, actions: Any, packed: Any, step: Step) -> None:
        for env, report in step.reports.items():
            self._reports[len(self._outcomes), env] = report
        self._outcomes.append((step.rewards, step.terminateds, step.truncateds, step.valid))
        if self._keep_steps:
            self._data.append((obs, step.new_obs, actions, packed, step.infos))

    def finish(self, tracker: EpisodeTracker, restarted: bool) -> Rollout:
        *outcomes, masks = zip(*self._outcomes, strict=True)
        rewards, terminateds, truncateds = (np.array(column) for column in outcomes)
        valid = np.ones(rewards.shape, bool)
        for step, mask in enumerate(masks):
            if mask is not None:
                valid[step] = mask
        episodes = tracker.update(rewards, terminateds | truncateds, valid, self._reports)
        if not self._keep_steps:
            return Rollout({}, episodes, restarted)
        obs, new_obs, actions, packed, infos = zip(*self._data, strict=True)
        fragment = _unpack(_stack(packed)) | {
            "obs": _stack(obs),
            "new_obs": _stack(new_obs),
            "actions": _stack(actions),
        }
        fragment["rewards"] = np.where(valid, rewards, 0).astype(np.float32)
        fragment |= {"terminateds": terminateds & valid, "truncateds": truncateds & valid, "loss_mask": valid}
        if any(map(any, infos)):
            fragment["infos"] = np.array(infos, object)
        return Rollout(fragment, episodes, restarted)


def _stack(nests: tuple[Any, ...]) -> Any:
    first = nests[0]
    if isinstance(first, dict):
        return {key: _stack(tuple(nest[key] for nest in nests)) for key in first}
    if isinstance(first, tuple | list):
        return type(first)(map(_stack, zip(*nests, strict=True)))
    return np.array(nests)
