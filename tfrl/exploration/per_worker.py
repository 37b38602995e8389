"""A fixed amount of exploration for each runner (Horgan et al. 2018, arXiv:1803.00933)."""

from typing import Any

from tfrl.exploration.base import Explorer
from tfrl.exploration.epsilon_greedy import EpsilonGreedy
from tfrl.exploration.noise import OrnsteinUhlenbeckNoise


def level(policy: Explorer) -> float:
    """0.4 ** (1 + 7 i / max(N - 1, 1)) for runner i of N. The learner's own policy counts as runner 0."""
    return 0.4 ** (1 + 7 * (policy.runner_index or 0) / max(policy.config.num_env_runners - 1, 1))


class PerWorkerEpsilonGreedy(EpsilonGreedy):
    """Epsilon falls from 0.4 on the first runner to 0.4 ** 8 on the last, and never changes."""

    def __init__(self, policy: Explorer, *, random_timesteps: int = 0) -> None:
        super().__init__(policy, epsilon=level(policy), random_timesteps=random_timesteps)

    def stats(self) -> dict[str, Any]:
        return {}  # The learner's epsilon says nothing about the runners'.


class PerWorkerOrnsteinUhlenbeckNoise(OrnsteinUhlenbeckNoise):
    """The noise's scale falls from 0.4 on the first runner to 0.4 ** 8 on the last, and never changes.

    `ou_base_scale` is 1 / 0.4 unless given, so the first runner explores as much as DDPG does alone. With
    one or two runners it is the only one that explores.
    """

    def __init__(
        self,
        policy: Explorer,
        *,
        ou_theta: float = 0.15,
        ou_sigma: float = 0.2,
        ou_base_scale: float = 2.5,
        random_timesteps: int = 0,
    ) -> None:
        super().__init__(
            policy,
            ou_theta=ou_theta,
            ou_sigma=ou_sigma,
            ou_base_scale=ou_base_scale,
            initial_scale=level(policy),
            random_timesteps=random_timesteps,
        )

    def stats(self) -> dict[str, Any]:
        return {}  # The learner's scale says nothing about the runners'.
