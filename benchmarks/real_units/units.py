"""Puts an environment's observations and rewards in other units."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from real_units.task import Controller

SCALES = (1e-3, 1e3)
LARGEST_SHIFT = 30.0  # This counts in a feature's own scale. It costs a feature of size 1 five of float32's 24 bits.


class OtherUnits(gym.Wrapper):
    """An environment whose observations are `scales * observation + shifts`, and whose rewards are mapped likewise.

    The scales are evenly spaced in their logarithm from 1e-3 to 1e3, and dealt to the features in a random order. A
    single feature gets the smallest.

    Args:
        env: An environment with Box observations.
        reward_scale: The factor on each reward.
        reward_shift: What is added to each reward after that. Where the actions decide how long an episode lasts, this
            changes which actions are best.
        seed: Decides the order of the scales, and the shifts.
    """

    def __init__(self, env: gym.Env, reward_scale: float = 1.0, reward_shift: float = 0.0, seed: int = 0) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box):
            raise TypeError(f"Only Box observations can be put in other units, but the environment has {space}.")
        rng = np.random.default_rng(seed)
        self.scales = rng.permutation(np.geomspace(*SCALES, space.low.size)).reshape(space.shape)
        self.shifts = self.scales * rng.uniform(-LARGEST_SHIFT, LARGEST_SHIFT, space.shape)
        self.reward_scale, self.reward_shift = reward_scale, reward_shift
        self.observation_space = gym.spaces.Box(self.convert(space.low), self.convert(space.high))

    def convert(self, observations: np.ndarray) -> np.ndarray:
        """Returns `observations`, one or a batch, in the other units."""
        return (self.scales * observations + self.shifts).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, object] | None = None) -> tuple[np.ndarray, dict]:
        """Resets the inner environment with `seed` and `options`."""
        observation, info = self.env.reset(seed=seed, options=options)
        return self.convert(observation), info

    def step(self, action: np.ndarray | int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Takes `action` in the inner environment. The action and the info keep their units."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = self.reward_scale * float(reward) + self.reward_shift
        return self.convert(observation), reward, terminated, truncated, info


@dataclass(frozen=True)
class InOtherUnits:
    """A callable without arguments that makes an environment in other units. It can be pickled if `make` can.

    Args:
        make: Makes the environment in its own units.
        reward_scale: The factor on each reward.
        reward_shift: What is added to each reward after that.
        seed: Decides the units of the observations, which are the same in every environment made.
    """

    make: Callable[[], gym.Env]
    reward_scale: float = 1.0
    reward_shift: float = 0.0
    seed: int = 0

    def __call__(self) -> OtherUnits:
        return OtherUnits(self.make(), self.reward_scale, self.reward_shift, self.seed)

    def adapt(self, controller: Controller) -> Controller:
        """Returns `controller`, which expects the other units, as one that can be scored on the task in its own."""
        with self() as env:
            convert = env.convert
        return lambda observations: controller(convert(observations))
