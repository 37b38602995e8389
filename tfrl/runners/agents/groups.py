"""One group samples for all policies, and each trained policy has a group of its own that hands it its share."""

import collections
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, TypeVar, cast

from tfrl.data.sample_batch import SampleBatch
from tfrl.envs.games import Games
from tfrl.envs.views import AgentId
from tfrl.errors import ConfigError
from tfrl.metrics import Metrics
from tfrl.policy.policy import Policy
from tfrl.runners.agents.casting import Casting
from tfrl.runners.agents.rows import as_fragment
from tfrl.runners.agents.runner import AgentRunner, RunnerOf, Sample
from tfrl.runners.episodes import Episode, Rollout
from tfrl.runners.group import EnvRunnerGroup, Runner, env_seed_at
from tfrl.runners.wild import WildValues
from tfrl.storage.state import Json

T = TypeVar("T")
Unit: TypeAlias = Literal["steps", "episodes"]

_PATIENCE = 1000  # Episodes, or samples, without a row for a policy.


class NoRows(BaseException):
    """Ends a policy's `training_step` when a sample has nothing for it. No handler of a user's should catch it."""


class AgentsGroup(EnvRunnerGroup):
    """Counts steps and episodes once, for all policies. `policies` is shared with whoever adds to it."""

    def __init__(
        self, policies: dict[str, Policy], casting: Casting, metrics: Metrics, agents: Sequence[AgentId], seed: int
    ) -> None:
        super().__init__(next(iter(policies.values())), metrics)
        self.policies, self.casting, self._agents, self._seed = policies, casting, list(agents), seed
        self.groups: dict[str, PolicyGroup] = {}  # Of the trained policies.
        self._untold: list[Episode] = []
        self._next_episode = 0
        self._looks_for_mask = False  # Each policy's group does.
        for agent in agents:
            self._declare("agents", str(agent))

    def _declare(self, kind: str, name: str) -> None:
        self._metrics.declare((kind, name, "episode_return_mean"), window=self._window)

    def add(self, policy_id: str, metrics: Metrics | None) -> None:
        """For a policy that has joined `policies`. A trained one has `metrics` to log to."""
        self._declare("policies", policy_id)
        if metrics is not None:
            self.groups[policy_id] = PolicyGroup(self, policy_id, metrics)

    def collect(self, unit: Unit, amount: int) -> None:
        """Samples, and gives each trained policy's group its share to take."""
        sample = self._sample(unit, amount)
        listeners, self.episode_listeners = self.episode_listeners, []
        self._log(sample.steps, sample.episodes)
        self.episode_listeners = listeners
        self._untold += sample.episodes if listeners else []
        for episode in sample.episodes:
            by_policy = collections.defaultdict[str, list[float]](list)
            for agent, total in episode.agent_returns.items():
                by_policy[episode.policy_ids[agent]].append(total)
            for name, totals in by_policy.items():
                self._metrics.log_values(("policies", name, "episode_return_mean"), [sum(totals) / len(totals)])
            for agent in filter(episode.agent_returns.__contains__, self._agents):
                self._metrics.log_values(("agents", str(agent), "episode_return_mean"), [episode.agent_returns[agent]])
        for group in self.groups.values():
            group.waiting.append((f"{amount} {unit}", sample))

    def tell_of_episodes(self) -> None:
        """Apart from sampling, so that a callback sees the whole algorithm, not one policy's side of it."""
        untold, self._untold = self._untold, []
        for episode, listener in itertools.product(untold, self.episode_listeners):
            listener(episode)

    def sample_fragment(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        raise ConfigError("Several policies are trained, so sample in training_step, which runs once for each.")

    def sync_weights(self) -> None:
        for group in self.groups.values():
            group.sync_weights()

    def foreach_env_runner(self, function: Callable[[Runner], T]) -> list[T]:
        return self.on_runners(function, None)

    def on_runners(self, function: Callable[[Runner], T], policy_id: str | None) -> list[T]:
        raise NotImplementedError

    def _sample(self, unit: Unit, amount: int) -> Sample:
        raise NotImplementedError

    def get_state(self) -> Json:
        return super().get_state() | {"next_episode": self._next_episode}

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        self._next_episode = state["next_episode"]


class LocalAgents(AgentsGroup):
    def __init__(self, policies: dict[str, Policy], casting: Casting, metrics: Metrics, envs: Games, seed: int) -> None:
        super().__init__(policies, casting, metrics, envs.agents, seed)
        self.runner = AgentRunner(policies, envs, env_seed_at(seed, 0, 0))

    def _sample(self, unit: Unit, amount: int) -> Sample:
        method = self.runner.sample_steps if unit == "steps" else self.runner.sample_episodes
        sample = method(amount, self.casting.casts(itertools.count(self._next_episode)), self.groups)
        self._next_episode += sample.num_begun
        return sample

    def on_runners(self, function: Callable[[Runner], T], policy_id: str | None) -> list[T]:
        return [function(cast(Runner, RunnerOf(self.runner, policy_id)))]

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        self.runner.restart(env_seed_at(self._seed, 0, self.env_steps))

    def close(self) -> None:
        self.runner.close()


class PolicyGroup(EnvRunnerGroup):
    """What a `training_step` samples from. Its `env_steps` are those that its loop has been told of."""

    def __init__(self, source: AgentsGroup, policy_id: str, metrics: Metrics) -> None:
        super().__init__(source.policies[policy_id], metrics)
        self.waiting: collections.deque[tuple[str, Sample]] = collections.deque()  # With what was asked for.
        self.is_in_step = False  # Otherwise a user's own code is sampling, and must get rows.
        self._source, self._id = source, policy_id
        self._wild = WildValues(self.policy.observation_space, self.policy)
        self._width = 1  # The most agents that it has played at once in one environment.
        self._untold_steps = self._sample_size = 0
        self._has_gap = False
        self._episodes_missed: int | None = 0  # None once it has had a row.

    def _declare_metrics(self) -> None:
        """Those of episodes are the source's."""

    def _sample_steps(self, steps_per_env: int) -> Rollout:
        return self._take("steps", steps_per_env)

    def _sample_episodes(self, count: int) -> Rollout:
        return self._take("episodes", count)

    def _take(self, unit: Unit, amount: int) -> Rollout:
        for _ in range(_PATIENCE):
            if not self.waiting:
                self._source.collect(unit, amount)
            if self.waiting[0][0] != f"{amount} {unit}":
                raise ConfigError(
                    f"All policies share each sample, but {self._id!r} asks for {amount} {unit} where another asked "
                    f"for {self.waiting[0][0]}. Give them the same settings for sampling."
                )
            _, sample = self.waiting.popleft()
            self._has_gap |= sample.restarted
            if not self.is_in_step:
                self._source.tell_of_episodes()
            if (part := sample.parts.get(self._id)) is not None:
                has_gap, self._has_gap = self._has_gap, True  # Until these rows have passed the check.
                self._wild.check(part.columns)
                self._has_gap, self._episodes_missed, self._sample_size = False, None, sample.steps
                self._width = max(self._width, int(part.slots.max()) + 1)
                self._metrics.aggregate([{"num_agent_steps_sampled": len(part.envs)}], key="env_runners")
                return Rollout(as_fragment(part, self.policy.config.fragment_shape[1], self._width), [], has_gap)
            self._pass_over(sample)
            if self.is_in_step:
                raise NoRows
        raise ConfigError(f"{_PATIENCE} samples in a row had no step of {self._id!r}. Check policy_mapping_fn.")

    def _pass_over(self, sample: Sample) -> None:
        self._parts.ingestor.ingest_counts({}, None, sample.steps)
        # Steps between its turns earn it updates. Those of games that it had no part in do not.
        if self._id in sample.playing:
            self._untold_steps += sample.steps
        else:
            self.env_steps += sample.steps
        if self._episodes_missed is not None:
            self._episodes_missed += len(sample.episodes)
            if self._episodes_missed >= _PATIENCE:
                self._episodes_missed = None
                warnings.warn(
                    f"The policy {self._id!r} is to be trained, but has not acted in {_PATIENCE} episodes. "
                    "Check policy_mapping_fn.",
                    stacklevel=2,
                )

    def _ingest(self, rollout: Rollout, may_be_usual: bool, env_steps: int | None = None) -> SampleBatch:
        return super()._ingest(rollout, may_be_usual, self._sample_size)

    def _log(self, steps: int, episodes: list[Episode]) -> None:
        self.env_steps, self._untold_steps = self.env_steps + self._untold_steps + steps, 0

    def foreach_env_runner(self, function: Callable[[Runner], T]) -> list[T]:
        return self._source.on_runners(function, self._id)

    def close(self) -> None:
        self._source.close()

    def get_state(self) -> Json:
        return super().get_state() | {"untold_steps": self._untold_steps, "width": self._width}

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        self._untold_steps, self._width = state["untold_steps"], state["width"]
