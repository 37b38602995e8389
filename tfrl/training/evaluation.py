"""Measuring a policy: whole episodes, the environment's own rewards, no exploration."""

import collections
import contextlib
import dataclasses
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from tfrl.config import Config, Option
from tfrl.data.costs import InfoMeans
from tfrl.envs.ids import is_atari, is_id
from tfrl.envs.making import TensorEnvs, fixed_num_envs, make_envs, make_multi_agent_envs
from tfrl.envs.multi_agent import MultiAgentEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.metrics import Metrics, readable
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.policy.random_policy import RandomPolicy
from tfrl.runners.episodes import Episode
from tfrl.runners.group import local_collector
from tfrl.runners.gymnasium_collector import GymnasiumCollector
from tfrl.runners.multi_agent.collector import MultiAgentCollector
from tfrl.runners.multi_agent.mapping import PolicyMapping
from tfrl.runners.tensor_collector import TensorCollector
from tfrl.training.limits import Limit, violation

T = TypeVar("T")

_WIDTH = 10  # Environments made from an id. The same for every config, so that a seed means the same episodes.
_LONGEST = 10_000  # Steps, where there is no time limit: a greedy policy may walk into a wall for ever.
_SIGNS_OF_A_LIMIT = ("_max_episode_steps", "max_episode_steps", "ale")  # `TimeLimit`, a native vector one, Atari.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes that `Algorithm.evaluate` played.

    It prints as `mean return 480.0 +- 25.0 (standard deviation over 10 episodes; mean length 480)`. The number after
    "+-" says how much one episode's return differs from another's. It is no error bar for the mean, whose standard
    error is about that number over the square root of the number of episodes. Nor does it say how a run with another
    seed would do.

    Attributes:
        returns: Each episode's sum of rewards, undiscounted. With several agents, it is their mean.
        lengths: Each episode's number of steps.
        episodes: With several agents, each episode, which has every agent's return and policy.
        info_means: The mean of each number in the environment's `info`, over the steps that have it.
        limits: For each of the `constraints`, its name, its mean and its limit. With several agents, each policy's.
    """

    returns: list[float]
    lengths: list[int]
    episodes: list[Episode] = dataclasses.field(default_factory=list, compare=False, repr=False)
    info_means: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    limits: list[Limit] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @property
    def keeps_limits(self) -> bool:
        """Whether each of the `constraints` held on average in these episodes."""
        return not violation(self.limits)

    @property
    def agent_returns(self) -> dict[Hashable, float]:
        """Each agent's mean return, over the episodes that it was in."""
        agents = dict.fromkeys(agent for each in self.episodes for agent in each.agent_returns)
        return {
            agent: statistics.fmean(each.agent_returns[agent] for each in self.episodes if agent in each.agent_returns)
            for agent in agents
        }

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)

    def __str__(self) -> str:
        names = {agent: str(agent) if str(agent).isprintable() else repr(str(agent)) for agent in self.agent_returns}
        by_agent = "".join(f"; {names[agent]} {readable(mean)}" for agent, mean in self.agent_returns.items())
        limits = "".join(f"; {each}" for each in self.limits)
        return (
            f"mean return {readable(self.mean_return)} +- {readable(statistics.pstdev(self.returns))} "
            f"(standard deviation over {len(self.returns)} episodes; mean length {statistics.fmean(self.lengths):.0f})"
            f"{by_agent}{limits}"
        )

    def __repr__(self) -> str:
        return f"<Evaluation: {self if self.returns else 'no episodes'}>"


def default_seed(run_seed: int) -> int:
    """The seed of the episodes by which a run is judged.

    It is a hash, since environment i gets the seed plus i. Runs with consecutive seeds would otherwise share most of
    their episodes, and an interval over them would leave out the luck of those.
    """
    return seeds.derive(run_seed, 7)


def _limits(policy: Policy, infos: InfoMeans, policy_id: str | None = None) -> list[Limit]:
    means, limits = infos.means(), policy.config.get("constraints") or {}
    return [Limit(name, means.get(name, math.nan), limit, policy_id) for name, limit in limits.items()]


def _play(
    sample: Callable[[int, int, int | None], Sequence[Episode]],
    episodes: int,
    seed: int,
    max_episode_steps: int | None,
    has_time_limit: bool,
    metrics: Metrics,
) -> list[Episode]:
    """`sample(episodes, seed, longest)` with checked arguments, and with a limit where there would be none."""
    episodes = Option(None, kind=int, low=1).check(episodes, "episodes")
    seed = Option(None, kind=int, low=0).check(seed, "seed")
    longest = Option(None, kind=int | None, low=1).check(max_episode_steps, "max_episode_steps")
    is_endless = longest is None and not has_time_limit
    usual = metrics.peek(("env_runners", "episode_len_mean"), math.nan)  # The environment may have a limit of its own.
    limit = math.ceil(2 * usual) if 2 * usual > _LONGEST else _LONGEST
    played = list(sample(episodes, seed, limit if is_endless else longest))
    if is_endless and (cut := sum(each.length >= limit and not each.terminated for each in played)):
        warnings.warn(
            f"{cut} of {episodes} evaluation episodes did not end, and were cut at {limit:,} steps: the "
            "environment has no TimeLimit. Wrap it in one, or set the evaluation's max_episode_steps.",
            stacklevel=4,
        )
    return played


def _num_envs_for(config: Config) -> int:
    """A callable may be costly to call, so it makes no more than training did."""
    return _WIDTH if is_id(config.env) else min(config.num_envs, _WIDTH)


def _shared(config: Config, training_envs: T | None) -> T | None:
    """Training's environments, if the user gave the one object that there is."""
    return training_envs if fixed_num_envs(config.env) is not None else None


class Evaluator:
    """Plays on environments of its own, made when first needed. Training is left exactly as it was.

    The exception is an `Env` or `VectorEnv` object, of which there is only one. It then plays on `training_envs`, and
    calls `restart_training` to make training's episodes start anew.

    The run's `metrics` say how long training's episodes are, so that no episode as long as those is cut.
    """

    def __init__(
        self,
        policy: Policy,
        config: Config,
        metrics: Metrics,
        training_envs: Envs | TensorEnvs | None = None,
        restart_training: Callable[[], None] = lambda: None,
    ) -> None:
        self._policy, self._config, self._restart_training = policy, config, restart_training
        self._metrics = metrics
        self._envs = self._shared = _shared(config, training_envs)
        self._collector: GymnasiumCollector | TensorCollector | None = None

    def __call__(self, episodes: int, seed: int, max_episode_steps: int | None = None) -> Evaluation:
        self._envs = envs = self._envs or self._make_envs()
        infos = InfoMeans()
        played = _play(
            functools.partial(self._collect, envs, infos),
            episodes,
            seed,
            max_episode_steps,
            self._has_time_limit(envs),
            self._metrics,
        )
        returns, lengths = [float(each.total_reward) for each in played], [int(each.length) for each in played]
        return Evaluation(returns, lengths, [], infos.means(), _limits(self._policy, infos))

    def _has_time_limit(self, envs: Envs | TensorEnvs) -> bool:
        if isinstance(envs, TensorEnvs):
            return envs.time_limit is not None
        return is_atari(self._config.env) or any(map(envs.has, _SIGNS_OF_A_LIMIT))

    def _collect(
        self, envs: Envs | TensorEnvs, infos: InfoMeans, episodes: int, seed: int, longest: int | None
    ) -> Sequence[Episode]:
        if isinstance(envs, TensorEnvs):  # Its limit is part of its trace.
            envs = dataclasses.replace(envs, time_limit=min(filter(None, (longest, envs.time_limit)), default=None))
        if self._collector is None or self._collector.envs != envs:
            self._collector = local_collector(self._policy, envs, None, explore=False)
        self._collector.restart(seed)
        if self._shared is not None:
            self._restart_training()
        if isinstance(self._collector, GymnasiumCollector):
            return self._collector.collect_episodes(episodes, False, longest or math.inf, infos.add).episodes
        return self._collector.collect_episodes(episodes, keep_steps=False).episodes

    def _make_envs(self) -> Envs | TensorEnvs:
        config = self._config
        if config.env is None:
            raise ConfigError(
                "evaluate plays episodes, so it needs an environment. Give one as the algorithm's first argument, or "
                "to tfrl.load. Without one, tfrl.ope.fitted_q estimates the policy's value from data."
            )
        return make_envs(config, _num_envs_for(config), False)

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()


class MultiAgentEvaluator:
    """As `Evaluator`, for the policies of several agents."""

    def __init__(
        self,
        policies: Mapping[str, Policy],
        config: Config,
        metrics: Metrics,
        training_envs: MultiAgentEnvs | None = None,
        restart_training: Callable[[], None] = lambda: None,
    ) -> None:
        self._policies, self._config, self._restart_training = policies, config, restart_training
        self._metrics = metrics
        self._shared = _shared(config, training_envs)
        self._collector: MultiAgentCollector | None = None

    def __call__(self, episodes: int, seed: int, max_episode_steps: int | None, mapping: PolicyMapping) -> Evaluation:
        infos, by_policy = InfoMeans(), collections.defaultdict[str, InfoMeans](InfoMeans)

        def on_info(policy_id: str, info: Columns) -> None:
            infos.add(info)
            by_policy[policy_id].add(info)

        collect = functools.partial(self._collect, mapping, on_info)
        played = _play(collect, episodes, seed, max_episode_steps, False, self._metrics)
        returns, lengths = [each.total_reward for each in played], [each.length for each in played]
        limits = [each for name, own in by_policy.items() for each in _limits(self._policies[name], own, name)]
        return Evaluation(returns, lengths, played, infos.means(), limits)

    def _collect(
        self,
        mapping: PolicyMapping,
        on_info: Callable[[str, Columns], None],
        count: int,
        seed: int,
        longest: int | None,
    ) -> list[Episode]:
        if self._collector is None:
            envs = self._shared or make_multi_agent_envs(self._config, _num_envs_for(self._config), False)
            self._collector = MultiAgentCollector(self._policies, envs, None, explore=False)
        if self._shared is not None:
            self._restart_training()
        self._collector.restart(seed)
        with contextlib.ExitStack() as stack:
            for index, policy in enumerate(self._policies.values()):
                if isinstance(policy, RandomPolicy):  # It draws from this seed, and afterwards as it would have.
                    variables, names = policy.parts.variables, ["acting_seeds"]
                    stack.callback(variables.write, variables.read(names), names)
                    variables.write({names[0]: seeds.new_stream(seed, index)}, names)
            return self._collector.play_episodes(count, mapping.lazily(), (), longest or math.inf, on_info).episodes

    def close(self) -> None:
        if self._collector is not None:
            self._collector.close()
