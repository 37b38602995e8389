"""Sampling from Gymnasium environments: a Python loop around one acting step."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from tfrl import nests
from tfrl.envs.stepping import EnvError, Envs, EnvStep, EpisodeReport
from tfrl.graph.numpy_function import SplitFunction
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector, Rollout, env_seed
from tfrl.runners.episodes import EpisodeTracker, shares
from tfrl.runners.value_checks import ValueChecks
from tfrl.spaces import MASK_KEY
from tfrl.storage.state import Json


class GymnasiumCollector(Collector):
    """Steps environments with a policy, and carries what belongs to each one's episode."""

    def __init__(self, policy: Policy, envs: Envs, seed: int | None, explore: bool = True) -> None:
        self.policy, self.envs = policy, envs
        self._actor, self._explore = policy.parts.actor, explore
        self._seed, self._no_starts = seed, np.zeros(envs.num_envs, bool)
        self._checks = ValueChecks(envs.observation_space, policy)
        self._obs: Nest = None  # None: the environments must be reset first.

    def restart(self, seed: int | None = None) -> None:
        self._obs, self._seed = None, self._seed if seed is None else seed

    def _begin(self) -> bool:
        if self._obs is not None:
            return False
        self._obs, self._seed = self.envs.reset(self._seed), None
        self._starts = np.ones(self.envs.num_envs, bool)
        self._carry = self._actor.first_carry(self.envs.num_envs)
        self._tracker = EpisodeTracker(self.envs.num_envs)
        self._check_mask(None)
        return True

    def collect(self, num_steps: int) -> Rollout:
        """At least this many real steps for each environment, on average. Dummy reset steps do not count."""
        restarted = self._begin()
        record = _Record(self._actor.stepper(self._explore, self._obs, self._carry, num_steps))
        wanted = num_steps * self.envs.num_envs
        while wanted > 0:
            step = self._step(record, None)
            wanted -= self.envs.num_envs if step.valid is None else int(step.valid.sum())
        return self._finish(record, restarted)

    def _finish(self, record: "_Record", restarted: bool) -> Rollout:
        obs, self._obs = self._obs, None  # If these steps are refused, the episodes cannot go on.
        rollout = record.finish(self._tracker, restarted, self._actor.codec.float_dtype)
        if rollout.fragment:
            self._checks.check(rollout.fragment)
        self._obs = obs
        return rollout

    def collect_episodes(
        self,
        count: int,
        keep_steps: bool = True,
        longest: float = math.inf,
        on_info: Callable[[Columns], None] | None = None,
    ) -> Rollout:
        """Exactly `count` episodes, cut at `longest` steps. Without `keep_steps`, only their returns and lengths.

        `on_info` gets the `info` of each of their steps.
        """
        if self._obs is not None and not self._starts.all():
            self.restart()
        restarted = self._begin()
        record = _Record(self._actor.stepper(self._explore, self._obs, self._carry), keep_steps)
        left = shares(count, self.envs.num_envs)
        ages = np.zeros_like(left)
        while left.any():
            # A vector environment cannot be reset in part, so one that was cut waits for the others.
            if not (active := (left > 0) & (ages < longest)).any():
                tracker, self._obs, ages[:] = self._tracker, None, 0
                self._begin()
                self._tracker = tracker
                continue
            step = self._step(record, active)
            ended = np.logical_or(step.terminateds, step.truncateds) & step.valid
            if on_info is not None:
                for info in itertools.compress(step.infos, np.asarray(step.valid)):
                    on_info(info)
            if not keep_steps:  # A score is that of a whole game, with all its lives.
                ended[[env for env, report in step.reports.items() if report is None]] = False
            ages = (ages + step.valid) * ~ended
            if (cut := step.valid & (ages >= longest)).any():
                record.cut(cut)
            left -= ended | cut
        rollout = self._finish(record, restarted)
        if not self._starts.all():
            self.restart()
        return rollout

    def _step(self, record: "_Record", active: np.ndarray | None) -> EnvStep:
        obs, self._obs = self._obs, None  # If anything below fails, the episodes cannot go on.
        (actions, self._carry), note = record.act(obs, self._carry, self._starts)
        step = self.envs.step(actions, active)
        has_ends = any(step.terminateds) or any(step.truncateds)
        self._starts = np.logical_or(step.terminateds, step.truncateds) if has_ends else self._no_starts
        if step.valid is not None:
            self._starts = self._starts | ~step.valid
        self._obs = step.obs
        self._check_mask(self._starts if step.new_obs is step.obs else None)
        if active is not None:
            step = step._replace(valid=active if step.valid is None else step.valid & active)
        record.add(obs, actions, note, step)
        return step

    def _check_mask(self, final: np.ndarray | None) -> None:
        if (mask := self._actor.codec.mask) is not None:
            mask.check(self._obs[MASK_KEY], "The environment's observation", final)

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        try:
            return self.envs.call(name, *args, **kwargs)
        except (EnvError, KeyboardInterrupt):  # Subprocesses may have been replaced.
            self.restart()
            raise

    def set_state(self, state: Json) -> None:
        self.restart(env_seed(self.policy.config.drawn_seed, 0, self.policy.parts.clock.now()))

    def close(self) -> None:
        self.envs.close()


class _Record:
    """The steps of one sample, until it is complete.

    Each is tuples of arrays and numbers, which Python's collector leaves alone. Enough lists or dicts would have it
    search all of TensorFlow's objects.
    """

    def __init__(self, stepper: SplitFunction, keep_steps: bool = True) -> None:
        self.act, self._other_columns, self._keep_steps = stepper.call, stepper.finish, keep_steps
        self._outcomes: list[tuple[Nest, ...]] = []
        self._data: list[tuple[Nest, ...]] = []
        self._reports: dict[tuple[int, int], EpisodeReport] = {}
        self._infos: dict[int, list[dict[str, object]]] = {}  # Of the steps that had any.

    def add(self, obs: Nest, actions: Nest, note: Nest, step: EnvStep) -> None:
        for env, report in step.reports.items():
            self._reports[len(self._outcomes), env] = report
        self._outcomes.append((step.rewards, step.terminateds, step.truncateds, step.valid))
        if self._keep_steps:
            if any(step.infos):
                self._infos[len(self._data)] = step.infos
            self._data.append((obs, step.new_obs, actions, note))

    def cut(self, envs: np.ndarray) -> None:
        """Marks the last step as truncated, where `envs` [N] is true."""
        rewards, terminateds, truncateds, valid = self._outcomes[-1]
        self._outcomes[-1] = rewards, terminateds, envs | truncateds, valid
        for env in np.flatnonzero(envs).tolist():
            self._reports.pop((len(self._outcomes) - 1, env), None)

    def finish(self, tracker: EpisodeTracker, restarted: bool, reward_dtype: type) -> Rollout:
        *outcomes, masks = zip(*self._outcomes, strict=True)
        rewards, terminateds, truncateds = (np.array(column) for column in outcomes)
        valid = np.ones(rewards.shape, bool)
        for step, mask in enumerate(masks):
            if mask is not None:
                valid[step] = mask
        steps = range(len(valid)) if self._infos else ()
        infos = [self._infos.get(step) or [{} for _ in valid[step]] for step in steps]
        episodes = tracker.update(rewards, terminateds, truncateds, valid, self._reports, infos)
        if not self._keep_steps:
            return Rollout({}, episodes, restarted)
        obs, new_obs, actions, notes = zip(*self._data, strict=True)
        fragment = self._other_columns(notes) | {
            "obs": nests.stack(obs),
            "new_obs": nests.stack(new_obs),
            "actions": nests.stack(actions),
        }
        fragment["rewards"] = np.where(valid, rewards, 0).astype(reward_dtype)
        fragment |= {"terminateds": terminateds & valid, "truncateds": truncateds & valid, "loss_mask": valid}
        if infos:
            fragment["infos"] = np.array(infos, object)
        return Rollout(fragment, episodes, restarted)
