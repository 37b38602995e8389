"""Measuring a policy: whole episodes, the environment's own rewards, no exploration."""

import dataclasses
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Hashable

from tfrl.config import Config, Option
from tfrl.envs.atari import is_atari
from tfrl.envs.making import TensorEnvs, fixed_num_envs, is_id, make_envs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.metrics import readable
from tfrl.policy.policy import Policy
from tfrl.runners.episodes import Episode
from tfrl.runners.group import Runner, make_runner
from tfrl.runners.gymnasium_runner import GymnasiumRunner

_WIDTH = 10  # Environments made from an id. The same for every config, so that a seed means the same episodes.
_LONGEST = 10_000  # Steps, where there is no time limit: a greedy policy may walk into a wall for ever.
_SIGNS_OF_A_LIMIT = ("_max_episode_steps", "max_episode_steps", "ale")  # `TimeLimit`, a native vector one, Atari.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The return and length of each episode. With several agents, a return is their mean."""

    returns: list[float]
    lengths: list[int]
    # With several agents: each episode, which has every agent's return and policy.
    episodes: list[Episode] = dataclasses.field(default_factory=list, compare=False, repr=False)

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
        return statistics.fmean(self.returns)

    def __str__(self) -> str:
        by_agent = "".join(f"; {agent} {readable(mean)}" for agent, mean in self.agent_returns.items())
        return (
            f"mean return {readable(self.mean_return)} +- {readable(statistics.pstdev(self.returns))} over "
            f"{len(self.returns)} episodes (mean length {statistics.fmean(self.lengths):.0f}){by_agent}"
        )


def play(
    sample: Callable[[int, int, int | None], list[Episode]],
    episodes: int,
    seed: int,
    max_episode_steps: int | None,
    has_time_limit: bool,
) -> list[Episode]:
    """`sample(episodes, seed, longest)` with checked arguments, and with a limit where there would be none."""
    episodes = Option(None, kind=int, low=1).check(episodes, "episodes")
    seed = Option(None, kind=int, low=0).check(seed, "seed")
    longest = Option(None, kind=int | None, low=1).check(max_episode_steps, "max_episode_steps")
    is_endless = longest is None and not has_time_limit
    played = sample(episodes, seed, _LONGEST if is_endless else longest)
    if is_endless and (cut := sum(each.length >= _LONGEST and not each.terminated for each in played)):
        warnings.warn(
            f"{cut} of {episodes} evaluation episodes did not end, and were cut at {_LONGEST:,} steps: the "
            "environment has no TimeLimit. Wrap it in one, or set the evaluation's max_episode_steps.",
            stacklevel=4,
        )
    return played


def num_envs_for(config: Config) -> int:
    """A callable may be costly to call, so it makes no more than training did."""
    return _WIDTH if is_id(config.env) else min(config.num_envs, _WIDTH)


class Evaluator:
    """Plays on environments of its own, made when first needed. Training is left exactly as it was.

    The exception is an `Env` or `VectorEnv` object, of which there is only one: its episodes start anew.
    """

    def __init__(self, policy: Policy, config: Config, training_runner: Runner | None = None) -> None:
        self._policy, self._config = policy, config
        self._shared = training_runner if fixed_num_envs(config.env) is not None else None
        self._envs: Envs | TensorEnvs | None = None
        self._runner: Runner | None = None

    def __call__(self, episodes: int, seed: int, max_episode_steps: int | None = None) -> Evaluation:
        self._envs = envs = self._envs or self._make_envs()
        played = play(
            functools.partial(self._play, envs), episodes, seed, max_episode_steps, self._has_time_limit(envs)
        )
        return Evaluation([float(each.total_reward) for each in played], [int(each.length) for each in played])

    def _has_time_limit(self, envs: Envs | TensorEnvs) -> bool:
        if isinstance(envs, TensorEnvs):
            return envs.time_limit is not None
        return is_atari(self._config.env) or any(map(envs.has, _SIGNS_OF_A_LIMIT))

    def _play(self, envs: Envs | TensorEnvs, episodes: int, seed: int, longest: int | None) -> list[Episode]:
        if isinstance(envs, TensorEnvs):  # Its limit is part of its trace.
            envs = dataclasses.replace(envs, time_limit=min(filter(None, (longest, envs.time_limit)), default=None))
        if self._runner is None or self._runner.envs != envs:
            self._runner = make_runner(self._policy, envs, None, explore=False)
        self._runner.restart(seed)
        if self._shared is not None:
            self._shared.restart()
        if isinstance(self._runner, GymnasiumRunner):
            return self._runner.sample_episodes(episodes, keep_steps=False, longest=longest or math.inf).episodes
        return self._runner.sample_episodes(episodes, keep_steps=False).episodes

    def _make_envs(self) -> Envs | TensorEnvs:
        config = self._config
        if self._shared is not None:
            return self._shared.envs
        if config.env is None:
            raise ConfigError(
                "evaluate plays episodes, so it needs an environment. Give one as the algorithm's first argument, or "
                "to tfrl.load. Without one, tfrl.ope.fitted_q estimates the policy's value from data."
            )
        return make_envs(config, num_envs_for(config), False)

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
