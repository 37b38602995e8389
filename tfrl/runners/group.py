"""`EnvRunnerGroup`: what a `training_step` samples from, wherever the runners are."""

import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tfrl.config import Option
from tfrl.data.sample_batch import SampleBatch, to_rows
from tfrl.envs.making import TensorEnvs, may_have_info_mask
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.metrics import Metrics
from tfrl.policy.ingestor import carried
from tfrl.policy.policy import Policy, parts_of
from tfrl.policy.reports import LearnResult
from tfrl.runners.episodes import Episode, Rollout
from tfrl.runners.gymnasium_runner import GymnasiumRunner
from tfrl.runners.tensor_runner import TensorRunner
from tfrl.spaces import MASK_KEY
from tfrl.storage.state import Json

Runner: TypeAlias = GymnasiumRunner | TensorRunner
T = TypeVar("T")

_POSITIVE = Option(None, kind=int, low=1)
_COUNTS = ("num_env_steps_sampled", "num_env_steps_sampled_lifetime", "num_episodes", "num_episodes_lifetime")
_EPISODE_METRICS = {
    "episode_return_mean": ("mean", "total_reward"),
    "episode_return_min": ("min", "total_reward"),
    "episode_return_max": ("max", "total_reward"),
    "episode_len_mean": ("mean", "length"),
}


def make_runner(policy: Policy, envs: Envs | TensorEnvs, seed: int | None, explore: bool = True) -> Runner:
    if isinstance(envs, TensorEnvs):
        return TensorRunner(policy, envs, seed, explore)
    return GymnasiumRunner(policy, envs, seed, explore)


def env_seed(policy: Policy, runner_index: int) -> int:
    return env_seed_at(policy.config.drawn_seed, runner_index, int(policy.timestep))


def env_seed_at(seed: int, runner_index: int, step: int) -> int:
    """Differs between runners, and after a resume, so that no start state is played again."""
    return seeds.derive(seed, 3, runner_index, step)


class EnvRunnerGroup:
    """Runners only act and record. Here, on the learner, each fragment is counted once and postprocessed.

    So there is one set of normaliser statistics, schedules and novelty memory however many runners sample.
    """

    def __init__(self, policy: Policy, metrics: Metrics) -> None:
        self.policy, self._parts, self._metrics = policy, parts_of(policy), metrics
        self.env_steps = 0
        self._num_episodes = 0
        self.restarted = True  # The last fragment did not continue the one before it.
        # Steps that the clock has yet to count. Whoever sets this to 0 takes on counting them, in a call of its own.
        self.uncounted: int | None = None
        self.listeners: list[Callable[[SampleBatch], None]] = []
        self.episode_listeners: list[Callable[[Episode], None]] = []
        self._looks_for_mask = may_have_info_mask(policy.config, policy.observation_space, policy.action_space)
        self._returns: np.ndarray | None = None  # [N]: running returns, for the reward normaliser.
        self._usual_shape = policy.config.fragment_shape  # Of what is ingested at once.
        self._window = policy.config.metrics_num_episodes_for_smoothing
        self._declare_metrics()

    def _declare_metrics(self) -> None:
        for name, (reduce, _) in _EPISODE_METRICS.items():
            self._metrics.declare(("env_runners", name), reduce=reduce, window=self._window)

    def sample(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        """Postprocessed rows without padding, each environment's in order. Episode metrics are logged.

        `num_episodes` gives exactly that many whole episodes. `num_steps` counts over all environments, and is
        rounded up to the same number from each. The default is `rollout_fragment_length` steps from each.
        """
        return to_rows(
            self.sample_fragment(num_steps=num_steps, num_episodes=num_episodes),
            self._parts.learner.layout.is_sequential,
        )

    def sample_fragment(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        """Like `sample`, but time-major, [T, N, ...], with a `loss_mask` that is false on padding."""
        if num_episodes is not None:
            if num_steps is not None:
                raise ConfigError("sample takes num_steps or num_episodes, not both.")
            return self._ingest(self._sample_episodes(_POSITIVE.check(num_episodes, "num_episodes")), False)
        return self._ingest(self._sample_steps(self._steps_per_env(num_steps)), True)

    def _steps_per_env(self, num_steps: int | None) -> int:
        usual, num_envs = self.policy.config.fragment_shape
        return usual if num_steps is None else math.ceil(_POSITIVE.check(num_steps, "num_steps") / num_envs)

    def sample_and_learn(self, *, num_epochs: int = 1, minibatch_size: int | None = None) -> LearnResult:
        """`policy.learn_on_batch(sample(), ...)`, timed. On a tensor environment it is one compiled call."""
        with self._metrics.log_time(("timers", "sample")):
            batch = self.sample()
        with self._metrics.log_time(("timers", "learn")):
            return self.policy.learn_on_batch(batch, num_epochs=num_epochs, minibatch_size=minibatch_size)

    def sync_weights(self) -> None:
        """Ends a round of learning: the normaliser takes in what was sampled, and runners get the weights."""
        self._parts.ingestor.commit()

    def foreach_env_runner(self, function: Callable[[Runner], T]) -> list[T]:
        """`function(runner)` where each runner lives. A runner has `.policy` and `.envs`."""
        raise NotImplementedError

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        """Calls a method of every training environment, wherever it lives, and gives each one's result."""
        if name in ("reset", "step", "close"):
            raise ConfigError(f"call_envs cannot call {name}: the runners would lose track of their episodes.")
        by_runner = self.foreach_env_runner(lambda runner: runner.call_envs(name, *args, **kwargs))
        return [result for results in by_runner for result in results]

    def close(self) -> None:
        raise NotImplementedError

    def _sample_steps(self, steps_per_env: int) -> Rollout:
        raise NotImplementedError

    def _sample_episodes(self, count: int) -> Rollout:
        raise NotImplementedError

    def end_iteration(self) -> None:
        """Called once at the end of each `train()`."""

    def get_state(self) -> Json:
        return {"env_steps": self.env_steps, "num_episodes": self._num_episodes}

    def set_state(self, state: Json) -> None:
        """Called after the policy's state is restored."""
        self.env_steps, self._num_episodes = state["env_steps"], state["num_episodes"]

    def _ingest(self, rollout: Rollout, may_be_usual: bool, env_steps: int | None = None) -> SampleBatch:
        """`env_steps` is for a fragment in which a step is not a row."""
        valid = rollout.fragment["loss_mask"]
        steps = int(np.count_nonzero(valid)) if env_steps is None else env_steps
        self._note_restart(rollout.restarted, valid.shape[1])
        is_heard = self.listeners or (rollout.episodes and self.episode_listeners)
        if self.uncounted is not None and not is_heard and self._parts.ingests_by_counting:
            self.uncounted += steps
            added, self._returns = dict[str, Any](), carried(self._returns, valid.shape[1])
        else:
            raw = {name: column for name, column in rollout.fragment.items() if name != "infos"}
            is_usual = may_be_usual and valid.shape == self._usual_shape
            added, self._returns = self._parts.ingestor.ingest(raw, self._returns, is_usual, env_steps)
        fragment = SampleBatch(rollout.fragment, **added)
        if "infos" in fragment:
            self._look_for_mask(fragment["infos"][0, 0])
        if "intrinsic_rewards" in fragment:
            self._log_bonus(fragment["intrinsic_rewards"][valid].mean())
        self._log(steps, rollout.episodes)
        for listener in self.listeners:
            listener(fragment)
        return fragment

    def _note_restart(self, restarted: bool, num_envs: int) -> None:
        self.restarted = restarted or self._returns is None or len(self._returns) != num_envs
        if self.restarted:
            self._returns = None

    def _log_bonus(self, mean: float) -> None:
        self._metrics.aggregate([{"intrinsic_reward_mean": mean}], key="env_runners")

    def _log(self, steps: int, episodes: list[Episode]) -> None:
        self.env_steps += steps
        self._num_episodes += len(episodes)
        for name, (_, part) in _EPISODE_METRICS.items() if episodes else ():
            self._metrics.log_values(("env_runners", name), map(attrgetter(part), episodes[-self._window :]))
        self._metrics.gather("env_runners", _COUNTS, (steps, self.env_steps, len(episodes), self._num_episodes))
        if episodes:
            self._look_for_mask(episodes[0].info)
        for episode in episodes if self.episode_listeners else ():
            for listener in self.episode_listeners:
                listener(episode)

    def _look_for_mask(self, info: Mapping[str, object]) -> None:
        if self._looks_for_mask and MASK_KEY in info:
            raise ConfigError(
                "The environment's info has an action_mask that did not show at the start, so the policy would take "
                "forbidden actions. Give it from reset() too, and wrap each environment of a VectorEnv in "
                "tfrl.envs.ActionMaskFromInfo. To ignore it, set action_mask_from_info=False."
            )


class LocalGroup(EnvRunnerGroup):
    """One runner in this process, which acts with the learner's own policy."""

    def __init__(self, policy: Policy, metrics: Metrics, envs: Envs | TensorEnvs) -> None:
        super().__init__(policy, metrics)
        self.runner = make_runner(policy, envs, env_seed(policy, 0))

    def foreach_env_runner(self, function: Callable[[Runner], T]) -> list[T]:
        return [function(self.runner)]

    def close(self) -> None:
        self.runner.close()

    def _sample_steps(self, steps_per_env: int) -> Rollout:
        return self.runner.sample_steps(steps_per_env)

    def _sample_episodes(self, count: int) -> Rollout:
        return self.runner.sample_episodes(count)

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        self.runner.restart(env_seed(self.policy, 0))
