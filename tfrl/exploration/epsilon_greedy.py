"""Epsilon-greedy exploration."""

import tensorflow as tf

from tfrl import nests
from tfrl.errors import ConfigError, UnsupportedSpaceError
from tfrl.exploration.base import Draw, Exploration, Explorer, choose, num_rows, per_worker_level, setting
from tfrl.graph import seeds
from tfrl.models.distributions import ActionDistribution, uniform
from tfrl.schedules import Schedule


class EpsilonGreedy(Exploration):
    """Takes a random allowed action with probability epsilon, and otherwise the best one. It is DQN's default.

    Args:
        policy: The policy that explores.
        epsilon: A number or a schedule, in place of the next three.
        initial_epsilon: Where a linear decay starts. By default 1.
        final_epsilon: Where it ends. By default 0.05.
        epsilon_timesteps: How many steps it takes. By default 10,000.
        epsilon_schedule: RLlib's name for `epsilon`.
        random_timesteps: For this many steps at the start, actions are uniform.

    Example:
        ```python
        dqn = tfrl.DQN("CartPole-v1", exploration_config={"final_epsilon": 0.01, "epsilon_timesteps": 50_000})
        ```
    """

    def __init__(
        self,
        policy: Explorer,
        *,
        epsilon: Schedule | None = None,
        initial_epsilon: float | None = None,
        final_epsilon: float | None = None,
        epsilon_timesteps: int | None = None,
        epsilon_schedule: Schedule | None = None,
        random_timesteps: int = 0,
    ) -> None:
        super().__init__(policy, random_timesteps=random_timesteps)
        if not policy.codec.is_discrete:
            raise UnsupportedSpaceError(
                f"EpsilonGreedy needs discrete actions, not {policy.action_space}. Use GaussianNoise."
            )
        if epsilon is not None and epsilon_schedule is not None:
            raise ConfigError("exploration_config has both epsilon and epsilon_schedule. Keep one.")
        schedule = epsilon_schedule if epsilon is None else epsilon
        self.starts_at_random_unasked = schedule is None and initial_epsilon is None
        if schedule is None:
            first = setting("initial_epsilon", initial_epsilon, float | None, low=0, high=1)
            last = setting("final_epsilon", final_epsilon, float | None, low=0, high=1)
            steps = setting("epsilon_timesteps", epsilon_timesteps, int | None, low=0)
            first, last = 1.0 if first is None else first, 0.05 if last is None else last
            schedule = last if steps == 0 else [[0, first], [steps or 10_000, last]]
        elif (initial_epsilon, final_epsilon, epsilon_timesteps) != (None, None, None):
            raise ConfigError(
                "exploration_config sets epsilon twice: as a schedule, and by initial_epsilon, final_epsilon or "
                "epsilon_timesteps. Keep one."
            )
        self.epsilon = policy.add_schedule("epsilon", setting("epsilon", schedule, Schedule, low=0, high=1), "runner")

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        best = dist.mode()
        rows = num_rows(best)
        random = uniform(self.policy.action_space, rows, dist.mask)
        explores = seeds.uniform([rows], seeds.fold(seed, 101)) < self.epsilon
        actions = choose(explores, random.sample(seed), best)
        # The best action can also come up in the uniform draw.
        matches = [
            tf.reduce_all(tf.reshape(mine == theirs, [rows, -1]), 1)
            for mine, theirs in zip(nests.flatten(actions), nests.flatten(best), strict=True)
        ]
        is_best = tf.cast(tf.reduce_all(matches, 0), tf.float32)
        return Draw(actions, tf.math.log(self.epsilon * tf.exp(random.logp(actions)) + (1 - self.epsilon) * is_best))

    def stats(self) -> dict[str, tf.Tensor]:
        return {"epsilon": self.epsilon}


class PerWorkerEpsilonGreedy(EpsilonGreedy):
    """Epsilon-greedy with a constant epsilon for each runner, as in Ape-X (Horgan et al. 2018, arXiv:1803.00933).

    Runner i of N has 0.4 ** (1 + 7 i / max(N - 1, 1)), from 0.4 on the first down to 0.00066 on the last.

    Args:
        policy: The policy that explores.
        random_timesteps: For this many steps at the start, actions are uniform.
    """

    def __init__(self, policy: Explorer, *, random_timesteps: int = 0) -> None:
        super().__init__(policy, epsilon=per_worker_level(policy), random_timesteps=random_timesteps)

    def stats(self) -> dict[str, tf.Tensor]:
        return {}  # The learner's epsilon says nothing about the runners'.
