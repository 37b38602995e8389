"""Measuring the policies of several agents."""

import contextlib
import itertools
import math
from collections.abc import Mapping

from tfrl.config import Config
from tfrl.envs.making import fixed_num_envs, make_games
from tfrl.graph import seeds
from tfrl.policy.policy import Policy, parts_of
from tfrl.policy.random_policy import RandomPolicy
from tfrl.runners.agents.casting import Casting
from tfrl.runners.agents.runner import AgentRunner
from tfrl.runners.episodes import Episode
from tfrl.training.evaluation import Evaluation, num_envs_for, play


class TeamEvaluator:
    """As `Evaluator`: it leaves training as it was, unless there is only the one environment object to play on."""

    def __init__(
        self, policies: Mapping[str, Policy], config: Config, training_runner: AgentRunner | None = None
    ) -> None:
        self._policies, self._config = policies, config
        self._shared = training_runner if fixed_num_envs(config.env) is not None else None
        self._runner: AgentRunner | None = None

    def __call__(self, episodes: int, seed: int, max_episode_steps: int | None, casting: Casting) -> Evaluation:
        def sample(count: int, seed: int, longest: int | None) -> list[Episode]:
            runner = self._restarted(seed)
            with contextlib.ExitStack() as stack:
                for index, policy in enumerate(self._policies.values()):
                    if isinstance(policy, RandomPolicy):  # It draws from this seed, and afterwards as it would have.
                        stream = parts_of(policy).actor.stream
                        stack.callback(stream.assign, stream.numpy())
                        stream.assign(seeds.new_stream(seed, index))
                return runner.sample_episodes(count, casting.casts(itertools.count()), (), longest or math.inf).episodes

        played = play(sample, episodes, seed, max_episode_steps, has_time_limit=False)
        return Evaluation([each.total_reward for each in played], [each.length for each in played], played)

    def _restarted(self, seed: int) -> AgentRunner:
        if self._runner is None:
            envs = self._shared.envs if self._shared else make_games(self._config, num_envs_for(self._config), False)
            self._runner = AgentRunner(self._policies, envs, None, explore=False)
        if self._shared is not None:
            self._shared.restart()
        self._runner.restart(seed)
        return self._runner

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
