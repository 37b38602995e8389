"""Measuring a policy: whole episodes, the environment's own rewards, no exploration."""

import dataclasses
import statistics

from tfrl.config import Config, Option
from tfrl.envs.making import TensorEnvs, fixed_num_envs, has_no_time_limit, make_envs
from tfrl.envs.stepping import Envs
from tfrl.policy.policy import Policy
from tfrl.runners.group import Runner, make_runner

_WIDTH = 10  # Environments made from an id. The same for every config, so that a seed means the same episodes.
_LONGEST = 10_000  # Steps, for an id with no time limit: a greedy policy may walk into a wall for ever.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The return and length of each episode."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    def __str__(self) -> str:
        return (
            f"mean return {self.mean_return:.1f} +- {statistics.pstdev(self.returns):.1f} over "
            f"{len(self.returns)} episodes (mean length {statistics.fmean(self.lengths):.0f})"
        )


class Evaluator:
    """Plays on environments of its own, made when first needed. Training is left exactly as it was.

    The exception is an `Env` or `VectorEnv` object, of which there is only one: its episodes start anew.
    """

    def __init__(self, policy: Policy, config: Config, training_runner: Runner | None = None) -> None:
        self._policy, self._config = policy, config
        self._shared = training_runner if fixed_num_envs(config.env) is not None else None
        self._runner: Runner | None = None

    def __call__(self, episodes: int, seed: int) -> Evaluation:
        episodes = Option(None, kind=int, low=1).check(episodes, "episodes")
        self._runner = self._runner or make_runner(self._policy, self._make_envs(), None, explore=False)
        self._runner.restart(Option(None, kind=int, low=0).check(seed, "seed"))
        if self._shared is not None:
            self._shared.restart()
        played = self._runner.sample_episodes(episodes, keep_steps=False).episodes
        return Evaluation([float(each.total_reward) for each in played], [int(each.length) for each in played])

    def _make_envs(self) -> Envs | TensorEnvs:
        config = self._config
        if self._shared is not None:
            return self._shared.envs
        if has_no_time_limit(config):
            config = config.copy().environment(env_config=config.env_config | {"max_episode_steps": _LONGEST})
        # A callable may be costly to call, so it makes no more than training did.
        return make_envs(config, _WIDTH if isinstance(config.env, str) else min(config.num_envs, _WIDTH), False)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
