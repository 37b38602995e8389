"""`EnvRunnerGroup`: what a `training_step` samples from, whichever collector is behind it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tfrl.config import Option
from tfrl.data.sample_batch import SampleBatch, to_rows
from tfrl.envs.making import TensorEnvs, may_have_info_mask
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.metrics import Metrics
from tfrl.nests import Nest
from tfrl.policy.policy import Policy
from tfrl.policy.reports import LearnResult
from tfrl.runners.collector import Collector, Rollout, join
from tfrl.runners.episodes import Episode, SamplingLog
from tfrl.runners.gymnasium_collector import GymnasiumCollector
from tfrl.runners.tensor_collector import TensorCollector, fused_iteration
from tfrl.spaces import MASK_KEY

T = TypeVar("T")

_POSITIVE = Option(None, kind=int, low=1)


class EnvRunnerGroup:
    """Takes a collector's rollouts, counts each of them once, and postprocesses it.

    That happens here, on the learner, so there is one set of normaliser statistics, schedules and novelty memory
    however many runners sample.

    Args:
        policy: The policy that learns.
        collector: The source of experience.
        metrics: Gets the timers and the mean exploration bonus.
        log: Counts the steps and the episodes.
    """

    def __init__(self, policy: Policy, collector: Collector, metrics: Metrics, log: SamplingLog) -> None:
        self.policy, self.collector, self.log, self._metrics = policy, collector, log, metrics
        self.restarted = True  # Whether the last fragment did not go on from the one before it.
        self._last_source = 0
        self.listeners: list[Callable[[SampleBatch], None]] = []
        self._looks_for_mask = may_have_info_mask(policy.config, policy.observation_space, policy.action_space)
        self._returns: dict[int, np.ndarray] = {}  # By source: running returns [N], for the reward normaliser.

    @property
    def env_steps(self) -> int:
        """Environment steps sampled so far."""
        return self.log.env_steps

    def sample(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        """Gives postprocessed rows without padding, each environment's in order, and logs their episodes.

        Args:
            num_steps: Steps over all environments, rounded up to the same number from each. By default, each takes
                `rollout_fragment_length`.
            num_episodes: Exactly so many whole episodes instead.
        """
        fragment = self.sample_fragment(num_steps=num_steps, num_episodes=num_episodes)
        return to_rows(fragment, self.policy.parts.learner.layout.is_sequential)

    def sample_fragment(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        """Like `sample`, but time-major, [T, N, ...], with a `loss_mask` that is false on padding."""
        if num_episodes is not None:
            if num_steps is not None:
                raise ConfigError("sample takes num_steps or num_episodes, not both.")
            return self._ingest(self.collector.collect_episodes(_POSITIVE.check(num_episodes, "num_episodes")), False)
        steps, num_envs = self.policy.config.fragment_shape
        if num_steps is not None:
            steps = math.ceil(_POSITIVE.check(num_steps, "num_steps") / (num_envs * self.collector.num_workers))
        first, *others = (self._ingest(rollout, True) for rollout in self.collector.collect_apart(steps))
        self.restarted |= bool(others)  # A lane may then be another environment's in each sample.
        return SampleBatch(join([first, *others])) if others else first

    def sample_and_learn(self, *, num_epochs: int = 1, minibatch_size: int | None = None) -> LearnResult:
        """`policy.learn_on_batch(sample(), ...)`, timed. On a tensor environment it is one compiled call."""
        is_watched = self.listeners or type(self.policy).learn_on_batch is not Policy.learn_on_batch
        if isinstance(self.collector, TensorCollector) and not is_watched:
            return self._sample_and_learn_fused(self.collector, num_epochs, minibatch_size)
        with self._metrics.log_time(("timers", "sample")):
            batch = self.sample()
        with self._metrics.log_time(("timers", "learn")):
            return self.policy.learn_on_batch(batch, num_epochs=num_epochs, minibatch_size=minibatch_size)

    def _sample_and_learn_fused(self, collector: TensorCollector, epochs: int, size: int | None) -> LearnResult:
        returns = self.running_returns(0, collector.begin(), collector.envs.num_envs)
        with self._metrics.log_time(("timers", "sample_and_learn")):
            done = fused_iteration(collector, returns, epochs, size)
        self._metrics.aggregate([done.sampling_stats], key="env_runners")
        self.count_fused(done.steps, done.episodes, done.returns)
        return done.report()

    def count_fused(self, steps: int, episodes: Sequence[Episode], returns: np.ndarray) -> None:
        """Logs what a compiled call has sampled and counted. It began from the `running_returns`, and left these."""
        self._returns[0] = returns
        self.log.add(steps, episodes)

    def sync_weights(self) -> None:
        """Ends a round of learning: the normaliser takes in what was sampled, and runners get the weights."""
        self.policy.parts.ingestor.commit()
        self.collector.sync()

    def foreach_env_runner(self, function: Callable[[Collector], T]) -> list[T]:
        """Gives `function(runner)`, run where each runner lives. A runner has `.policy` and `.envs`."""
        return self.collector.apply(function)

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[Nest]:
        """Calls a method of every training environment, wherever it lives, and gives each one's result."""
        if name in ("reset", "step", "close"):
            raise ConfigError(f"call_envs cannot call {name}: the runners would lose track of their episodes.")
        return self.collector.call_envs(name, *args, **kwargs)

    def count(self, rollout: Rollout) -> None:
        """Counts a rollout that was postprocessed elsewhere. Its fragment needs only the `counted_columns`."""
        returns, steps = None if rollout.restarted else self._returns.get(rollout.source), rollout.steps or 0
        self._returns[rollout.source] = self.policy.parts.ingestor.ingest_counts(rollout.fragment, returns, steps)
        self._log(steps, rollout)

    def _ingest(self, rollout: Rollout, may_recur: bool) -> SampleBatch:
        if not isinstance(rollout, Rollout) or "loss_mask" not in rollout.fragment:
            raise ConfigError(
                f"{type(self.collector).__name__} must give a tfrl.Rollout whose fragment has a loss_mask."
            )
        config, valid = self.policy.config, rollout.fragment["loss_mask"]
        returns = self.running_returns(rollout.source, rollout.restarted, valid.shape[1])
        costs = self.policy.codec.cost_columns(rollout.fragment)
        raw = {name: column for name, column in rollout.fragment.items() if name != "infos"} | costs
        is_usual = may_recur and valid.shape in (config.fragment_shape, (config.fragment_shape[0], config.num_envs))
        added, self._returns[rollout.source] = self.policy.parts.ingestor.ingest(raw, returns, is_usual, rollout.steps)
        fragment = SampleBatch(rollout.fragment, **costs | added)
        if "infos" in fragment:
            self._look_for_mask(fragment["infos"][0, 0])
        if "intrinsic_rewards" in fragment and valid.any():
            bonus = fragment["intrinsic_rewards"][valid].mean()
            self._metrics.aggregate([{"intrinsic_reward_mean": bonus}], key="env_runners")
        self._log(int(np.count_nonzero(valid)) if rollout.steps is None else rollout.steps, rollout)
        for listener in self.listeners:
            listener(fragment)
        return fragment

    def running_returns(self, source: int, restarted: bool, num_envs: int) -> np.ndarray | None:
        """Those that a source's next fragment goes on from, if any. It sets `restarted`."""
        is_new = restarted or len(self._returns.get(source, ())) != num_envs
        self.restarted, self._last_source = is_new or source != self._last_source, source
        return None if is_new else self._returns[source]

    def _log(self, steps: int, rollout: Rollout) -> None:
        self.log.add(steps, rollout.episodes)
        if rollout.episodes:
            self._look_for_mask(rollout.episodes[0].info)

    def _look_for_mask(self, info: Mapping[str, object]) -> None:
        if self._looks_for_mask and MASK_KEY in info:
            raise ConfigError(
                "The environment's info has an action_mask that did not show at the start, so the policy would take "
                "forbidden actions. Give it from reset() too, and wrap each environment of a VectorEnv in "
                "tfrl.envs.ActionMaskFromInfo. To ignore it, set action_mask_from_info=False."
            )


def local_collector(
    policy: Policy, envs: Envs | TensorEnvs, seed: int | None, explore: bool = True
) -> GymnasiumCollector | TensorCollector:
    if isinstance(envs, TensorEnvs):
        return TensorCollector(policy, envs, seed, explore)
    return GymnasiumCollector(policy, envs, seed, explore)
