"""One sample serves all policies: `SharedSampler` takes it, and a `PolicyShare` hands each policy its rows."""

import collections
import functools
import statistics
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias, TypeVar

from tfrl.config import Config
from tfrl.envs.multi_agent import MultiAgentEnvs
from tfrl.errors import ConfigError, DataError
from tfrl.metrics import Metrics
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector, Rollout, env_seed
from tfrl.runners.episodes import Episode, SamplingLog, renumbered, shares
from tfrl.runners.multi_agent import rows
from tfrl.runners.multi_agent.collector import MultiAgentCollector, MultiAgentRollout
from tfrl.runners.multi_agent.mapping import MappingSchedule, PolicyMapping
from tfrl.runners.value_checks import ValueChecks
from tfrl.storage.state import Json

T = TypeVar("T")
Unit: TypeAlias = Literal["steps", "episodes"]

_PATIENCE = 1000  # Episodes, or samples, without a row for a policy.


class NoRows(BaseException):
    """Ends a policy's `training_step` when a sample has nothing for it. No handler of a user's should catch it."""


class SharedSampler(Collector):
    """Samples for all policies, and counts the steps and episodes once.

    Of R runners, runner i plays the episodes i, i + R, i + 2 R and so on.

    Args:
        collector: A `MultiAgentCollector`, here or on Ray.
        mapping: Says which policy plays each agent.
        envs: Tell which agents there are.
        config: The run's.
        metrics: The run's.
    """

    def __init__(
        self, collector: Collector, mapping: PolicyMapping, envs: MultiAgentEnvs, config: Config, metrics: Metrics
    ) -> None:
        self.collector, self.mapping, self._envs, self._config, self._metrics = (
            collector,
            mapping,
            envs,
            config,
            metrics,
        )
        self.log = SamplingLog(metrics, config.metrics_num_episodes_for_smoothing)
        self.shares: dict[str, PolicyShare] = {}  # Of the trained policies.
        self.episode_listeners: list[Callable[[Episode], None]] = []
        self._untold: list[Episode] = []
        self._has_gap = False  # Whether the last sample was refused.
        self._numbers = list(range(max(config.num_env_runners, 1)))  # Each runner's next episode.
        for agent in envs.agents:
            self.declare("agents", str(agent))

    def declare(self, kind: Literal["agents", "policies"], name: str) -> None:
        """Makes the mean return of an agent or a policy appear in the metrics."""
        window = self._config.metrics_num_episodes_for_smoothing
        self._metrics.declare((kind, name, "episode_return_mean"), window=window)

    def sample(self, unit: Unit, amount: int) -> None:
        """Takes so many steps in each environment, or so many episodes in all, and queues them in every share."""
        count = len(self._numbers)
        amounts = [amount] * count if unit == "steps" else shares(amount, count).tolist()
        most = self._config.num_envs if unit == "steps" else 1  # Episodes that may begin, for each of the amount.
        asked = {i: (n, self._schedule(i, n * most), list(self.shares)) for i, n in enumerate(amounts) if n}
        self.collector.sync()
        by_runner = dict(zip(asked, self.collector.on_each(f"play_{unit}", asked), strict=True))
        for index, each in by_runner.items():
            self._numbers[index] += each.num_begun * count
        rollout = _joined(by_runner, self._config.num_envs)
        self._check(rollout)
        self.log.add(rollout.steps, rollout.episodes)
        for episode in rollout.episodes:
            self._log_returns(episode)
        self._untold += rollout.episodes
        rollout, self._has_gap = rollout._replace(restarted=rollout.restarted or self._has_gap), False
        for share in self.shares.values():
            share.waiting.append((f"{amount} {unit}", rollout))

    def _check(self, rollout: MultiAgentRollout) -> None:
        """A sample that is refused for one policy is counted and learned by none, and its episodes cannot go on."""
        try:
            for name, part in rollout.parts.items():
                self.shares[name].checks.check(part.columns)
        except DataError:
            self._has_gap = True
            self.collector.restart()
            raise

    def _schedule(self, index: int, most: int) -> MappingSchedule:
        first, count = self._numbers[index], self._config.num_env_runners
        if not count:
            return self.mapping.lazily(first)
        if callable(self.mapping.rule) and not self._envs.lists_its_agents:
            raise ConfigError("With num_env_runners, policy_mapping_fn needs the environment's possible_agents.")
        return self.mapping.ahead(range(first, first + most * count, count), self._envs.agents)

    def _log_returns(self, episode: Episode) -> None:
        by_policy = collections.defaultdict[str, list[float]](list)
        for agent, total in episode.agent_returns.items():
            by_policy[episode.policy_ids[agent]].append(total)
        for name, totals in by_policy.items():
            self._metrics.log_values(("policies", name, "episode_return_mean"), [statistics.fmean(totals)])
        for agent in filter(episode.agent_returns.__contains__, self._envs.agents):
            self._metrics.log_values(("agents", str(agent), "episode_return_mean"), [episode.agent_returns[agent]])

    def tell_of_episodes(self) -> None:
        """Calls the episode listeners. It waits until every policy has had its step, since they may change any."""
        untold, self._untold = self._untold, []
        for episode in untold:
            for listener in self.episode_listeners:
                listener(episode)

    def collect(self, num_steps: int) -> Rollout:
        raise ConfigError("Several policies are trained, so sample in training_step, which runs once for each.")

    collect_episodes = collect  # type: ignore[assignment]

    def sync(self) -> None:
        for share in self.shares.values():
            share.policy.parts.ingestor.commit()

    def apply(self, function: Callable[..., T]) -> list[T]:
        self.collector.sync()
        return self.collector.apply(function)

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        return self.collector.call_envs(name, *args, **kwargs)

    def get_state(self) -> Json:
        next_episode = max(number - index for index, number in enumerate(self._numbers))
        return self.log.get_state() | self.collector.get_state() | {"next_episode": next_episode}

    def set_state(self, state: Json) -> None:
        self.log.set_state(state)
        self._numbers = [state["next_episode"] + index for index in range(len(self._numbers))]
        self.collector.set_state(state)
        self.collector.restart(env_seed(self._config.drawn_seed, 0, self.log.env_steps))


def _joined(by_runner: Mapping[int, MultiAgentRollout], num_envs: int) -> MultiAgentRollout:
    parts, every = collections.defaultdict[str, list[rows.PolicyRows]](list), by_runner.values()
    for index, each in by_runner.items():
        for name, part in each.parts.items():
            parts[name].append(part._replace(envs=part.envs + index * num_envs))
    return MultiAgentRollout(
        {name: rows.joined(own) for name, own in parts.items()},
        sum(each.steps for each in every),
        [one for index, each in by_runner.items() for one in renumbered(each.episodes, index * num_envs)],
        any(each.restarted for each in every),
        {name for each in every for name in each.playing},
        sum(each.num_begun for each in every),
    )


class PolicyShare(Collector):
    """One trained policy's collector. The first share that is asked for a sample takes it for all.

    Its `log` counts only the steps that its trainer has been told of, and reports to nobody.
    """

    def __init__(self, sampler: SharedSampler, policy_id: str, policy: Policy, metrics: Metrics) -> None:
        self._sampler, self._id, self.policy, self._metrics = sampler, policy_id, policy, metrics
        self.log = SamplingLog(Metrics(), 1)
        self.waiting: collections.deque[tuple[str, MultiAgentRollout]] = collections.deque()  # With what was asked.
        self.is_in_step = False  # Otherwise a user's own code is sampling, and must get rows.
        self.checks = ValueChecks(policy.observation_space, policy)
        self._width = 1  # The most agents that it has played at once in one environment.
        self._untold_steps, self._has_gap = 0, False
        self._episodes_missed: int | None = 0  # None once it has had a row.

    def collect(self, num_steps: int) -> Rollout:
        return self._take("steps", num_steps)

    def collect_episodes(self, count: int) -> Rollout:
        return self._take("episodes", count)

    def _take(self, unit: Unit, amount: int) -> Rollout:
        for _ in range(_PATIENCE):
            if not self.waiting:
                self._sampler.sample(unit, amount)
            if self.waiting[0][0] != f"{amount} {unit}":
                raise ConfigError(
                    f"All policies share each sample, but {self._id!r} asks for {amount} {unit} where another asked "
                    f"for {self.waiting[0][0]}. Give them the same settings for sampling."
                )
            _, rollout = self.waiting.popleft()
            self._has_gap |= rollout.restarted
            if not self.is_in_step:
                self._sampler.tell_of_episodes()
            if self._id in rollout.parts:
                return self._own_rows(rollout.parts[self._id], rollout.steps)
            self._pass_over(rollout)
            if self.is_in_step:
                raise NoRows
        raise ConfigError(f"{_PATIENCE} samples in a row had no step of {self._id!r}. Check policy_mapping_fn.")

    def _own_rows(self, part: rows.PolicyRows, steps: int) -> Rollout:
        has_gap, self._has_gap, self._episodes_missed = self._has_gap, False, None
        self._width = max(self._width, int(part.slots.max()) + 1)
        self.log.env_steps, self._untold_steps = self.log.env_steps + self._untold_steps, 0
        self._metrics.aggregate([{"num_agent_steps_sampled": len(part.envs)}], key="env_runners")
        return Rollout(rows.as_fragment(part, self.policy.config.fragment_shape[1], self._width), (), has_gap, steps)

    def _pass_over(self, rollout: MultiAgentRollout) -> None:
        self.policy.parts.ingestor.ingest_counts({}, None, rollout.steps)
        # Steps between its turns earn it updates. Those of games that it had no part in do not.
        if self._id in rollout.playing:
            self._untold_steps += rollout.steps
        else:
            self.log.env_steps += rollout.steps
        if self._episodes_missed is not None:
            self._episodes_missed += len(rollout.episodes)
            if self._episodes_missed >= _PATIENCE:
                self._episodes_missed = None
                warnings.warn(
                    f"The policy {self._id!r} is to be trained, but has not acted in {_PATIENCE} episodes. "
                    "Check policy_mapping_fn.",
                    stacklevel=2,
                )

    def end_iteration(self, policy: Policy) -> None:
        self._sampler.collector.end_iteration(policy)

    def apply(self, function: Callable[..., T]) -> list[T]:
        return self._sampler.apply(functools.partial(_with_one_policy, function, self._id))

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        return self._sampler.call_envs(name, *args, **kwargs)

    def get_state(self) -> Json:
        return {"untold_steps": self._untold_steps, "width": self._width}

    def set_state(self, state: Json) -> None:
        self._untold_steps, self._width = state["untold_steps"], state["width"]


def _with_one_policy(function: Callable[..., T], policy_id: str, runner: MultiAgentCollector) -> T:
    """A `training_step` that was written for one agent expects a runner to have that step's `policy`."""
    shown = {name: getattr(runner, name) for name in ("policies", "envs", "call_envs")}
    return function(types.SimpleNamespace(policy=runner.policies[policy_id], **shown))
