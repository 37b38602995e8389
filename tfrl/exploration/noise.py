"""Noise on continuous actions. Its size is in encoded units, where a bounded action spans [-1, 1]."""

import math
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.errors import ConfigError, UnsupportedSpaceError
from tfrl.exploration.base import Draw, Exploration, Explorer, choose, per_worker_level, setting
from tfrl.graph import seeds
from tfrl.models.distributions import ActionDistribution, Gaussian
from tfrl.schedules import Schedule
from tfrl.spaces import is_bounded


class ActionNoise(Exploration):
    """Adds scale x some noise to the best action.

    Args:
        policy: The policy that explores.
        initial_scale: Where a linear change of the scale starts.
        final_scale: Where it ends. By default the scale is constant.
        scale_timesteps: How many steps it takes.
        scale_schedule: A number or a schedule, in place of those three.
        random_timesteps: For this many steps at the start, actions are uniform.
    """

    def __init__(
        self,
        policy: Explorer,
        *,
        initial_scale: float = 1.0,
        final_scale: float | None = None,
        scale_timesteps: int = 10_000,
        scale_schedule: Schedule | None = None,
        random_timesteps: int = 0,
    ) -> None:
        super().__init__(policy, random_timesteps=random_timesteps)
        space = policy.action_space
        if not isinstance(space, gym_spaces.Box):
            raise UnsupportedSpaceError(
                f"{type(self).__name__} needs Box actions, not {space}. Use EpsilonGreedy or StochasticSampling."
            )
        self._limit = np.where(is_bounded(space), 1, np.inf).astype(np.float32).ravel()
        first = setting("initial_scale", initial_scale, float, low=0)
        last = setting("final_scale", final_scale, float | None, low=0)
        steps = setting("scale_timesteps", scale_timesteps, int, low=1)
        schedule = setting("scale_schedule", scale_schedule, Schedule | None, low=0)
        if schedule is None:
            schedule = first if last is None else [[0, first], [steps, last]]
        elif (first, last, steps) != (1.0, None, 10_000):
            raise ConfigError("exploration_config has scale_schedule and also initial_scale or final_scale. Keep one.")
        self.scale = policy.add_schedule("noise_scale", schedule, "runner")

    def _add(self, best: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(best + self.scale * noise, -self._limit, self._limit)

    def stats(self) -> dict[str, tf.Tensor]:
        return {"noise_scale": self.scale}


class GaussianNoise(ActionNoise):
    """Adds independent normal noise to the best `Box` action (Fujimoto et al. 2018, arXiv:1802.09477).

    The noise is in encoded units, where a bounded action spans [-1, 1], and is multiplied by a scale.

    Args:
        policy: The policy that explores.
        stddev: The standard deviation before scaling, a number or a schedule.
        **settings: The scale is `initial_scale` (1). Given a `final_scale`, it moves there over `scale_timesteps`
            (10,000). `scale_schedule` is a number or a schedule in place of those three. For the first
            `random_timesteps`, actions are uniform.

    Example:
        ```python
        td3 = tfrl.TD3("Pendulum-v1", exploration_config={"stddev": 0.2, "final_scale": 0.1})
        ```
    """

    def __init__(self, policy: Explorer, *, stddev: Schedule = 0.1, **settings: Any) -> None:
        super().__init__(policy, **settings)
        self.stddev = policy.add_schedule("noise_stddev", setting("stddev", stddev, Schedule, low=0), "runner")

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        best = dist.mode()
        return Draw(self._add(best, self.stddev * seeds.normal(tf.shape(best), seed)))


class OrnsteinUhlenbeckNoise(ActionNoise):
    """Adds noise that is correlated in time to the best `Box` action (Lillicrap et al. 2016, arXiv:1509.02971).

    x <- (1 - ou_theta) x + ou_sigma N(0, 1), from 0 in each episode. Where nothing carries x, as in `compute_actions`
    or a SavedModel, it is drawn from its stationary distribution.

    Args:
        policy: The policy that explores.
        ou_theta: The rate at which x returns to 0.
        ou_sigma: The standard deviation of each step.
        ou_base_scale: A further constant factor on the noise.
        **settings: The scale's settings and `random_timesteps`, as in `GaussianNoise`.
    """

    def __init__(
        self,
        policy: Explorer,
        *,
        ou_theta: float = 0.15,
        ou_sigma: float = 0.2,
        ou_base_scale: float = 1.0,
        **settings: Any,
    ) -> None:
        super().__init__(policy, **settings)
        self.theta = setting("ou_theta", ou_theta, float, above=0, high=1)
        self.sigma = setting("ou_sigma", ou_sigma, float, low=0)
        self.base_scale = setting("ou_base_scale", ou_base_scale, float, low=0)

    def initial_state(self) -> list[np.ndarray]:
        return [np.zeros_like(self._limit)]

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        best = dist.mode()
        kick = self.sigma * seeds.normal(tf.shape(best), seed)
        noise = (1 - self.theta) * state[0] + kick if state else kick / math.sqrt(1 - (1 - self.theta) ** 2)
        return Draw(self._add(best, self.base_scale * noise), state=[noise])


class PerWorkerOrnsteinUhlenbeckNoise(OrnsteinUhlenbeckNoise):
    """Correlated noise with a constant scale for each runner, as in Ape-X (Horgan et al. 2018, arXiv:1803.00933).

    Runner i of N has the scale 0.4 ** (1 + 7 i / max(N - 1, 1)), from 0.4 on the first down to 0.00066 on the last.
    With one or two runners, the first is the only one that explores.

    Args:
        policy: The policy that explores.
        ou_theta: The rate at which the noise returns to 0.
        ou_sigma: The standard deviation of each step.
        ou_base_scale: A further constant factor. The default, 1 / 0.4, gives the first runner as much noise as DDPG.
        random_timesteps: For this many steps at the start, actions are uniform.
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
            initial_scale=per_worker_level(policy),
            random_timesteps=random_timesteps,
        )

    def stats(self) -> dict[str, tf.Tensor]:
        return {}  # The learner's scale says nothing about the runners'.


class HeldNoise(Exploration):
    """Samples from a Gaussian policy, but holds each draw of its noise for k steps (Kim et al. 2026).

    k is drawn with odds of 1 / k ** exponent (Dabney et al. 2021, arXiv:2006.01782), so the policy mostly samples as
    usual, and now and then leans one way for long enough to get somewhere. Where nothing carries the noise, as in
    `compute_actions` or a SavedModel, each action has a draw of its own.

    Args:
        policy: The policy that explores.
        max_steps: The largest k.
        exponent: The higher it is, the rarer a large k.
        random_timesteps: For this many steps at the start, actions are uniform. "auto": 1,000 for each number of an
            action, up to 4,000. A quick learner with many joints may otherwise settle on the first gait that it meets.
    """

    def __init__(
        self,
        policy: Explorer,
        *,
        max_steps: int = 16,
        exponent: float = 2.0,
        random_timesteps: int | Literal["auto"] = 0,
    ) -> None:
        if not isinstance(policy.action_space, gym_spaces.Box):
            raise UnsupportedSpaceError(f"HeldNoise needs Box actions, not {policy.action_space}.")
        self._size = policy.action_space.low.size
        super().__init__(
            policy, random_timesteps=1000 * min(self._size, 4) if random_timesteps == "auto" else random_timesteps
        )
        lengths = np.arange(1, setting("max_steps", max_steps, int, low=1, high=10_000) + 1)
        odds = lengths ** -float(setting("exponent", exponent, float, low=0))
        self._thresholds = (odds.cumsum() / odds.sum())[:-1].astype(np.float32)

    def initial_state(self) -> list[np.ndarray]:
        """The noise, and for how many more steps it is held."""
        return [np.zeros(self._size, np.float32), np.zeros((), np.float32)]

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        if not isinstance(dist, Gaussian):
            raise ConfigError("HeldNoise needs a Gaussian policy, such as SAC's. Use OrnsteinUhlenbeckNoise.")
        noise = seeds.normal(tf.shape(dist.mean), seed)
        if state:
            chance = seeds.uniform(tf.shape(state[1]), seeds.fold(seed, 0))
            further = tf.reduce_sum(tf.cast(chance[:, None] >= self._thresholds, tf.float32), -1)
            state = choose(state[1] > 0, [state[0], state[1] - 1], [noise, further])
            noise = state[0]
        return Draw(*dist.at_noise(noise), state)
