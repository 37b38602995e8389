"""Small tasks whose observations and rewards come in any units, and whose course does not depend on the actions."""

import dataclasses

import gymnasium
import numpy as np
from gymnasium import spaces


@dataclasses.dataclass(frozen=True)
class Units:
    scales: tuple[float, ...] = (1.0, 1.0, 1.0)
    shifts: tuple[float, ...] = (0.0, 0.0, 0.0)
    reward_scale: float = 1.0
    reward_shift: float = 0.0

    def obs(self, plain):
        return plain * np.array(self.scales) + np.array(self.shifts)

    def rewards(self, plain):
        return plain * self.reward_scale + self.reward_shift


PLAIN = Units()
SMALL = Units((1e-6, 1e3, 1.0), (3e-5, -2e4, 50.0), 1e-7)
LARGE = Units((1e3, 1e-3, 30.0), (1e4, 0.0, -90.0), 1e4)
SHIFTED = dataclasses.replace(LARGE, reward_shift=-3e5)  # Only for episodes that never terminate.
SPACE = spaces.Box(-np.inf, np.inf, (3,), np.float64)


class Drift(gymnasium.Env):
    """Pays for an action that matches the first feature. Episodes have five steps."""

    observation_space = SPACE

    def __init__(self, units=PLAIN, is_discrete=False, terminates=True):
        self.units, self.terminates = units, terminates
        self.action_space = spaces.Discrete(3) if is_discrete else spaces.Box(0, 2, (1,))

    def _observe(self):
        self.state = self.np_random.normal(size=3)
        return self.units.obs(self.state)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        reward = self.units.rewards(-abs(float(np.ravel(action)[0]) - 1 - self.state[0]))
        self.steps += 1
        is_over = self.steps == 5
        return self._observe(), reward, is_over and self.terminates, is_over and not self.terminates, {}


class Goals(Drift):
    """Pays only where the sign of each feature is that of the goal, which never happens by itself."""

    observation_space = spaces.Dict({"achieved_goal": SPACE, "desired_goal": SPACE})

    def _observe(self):
        return {"achieved_goal": super()._observe(), "desired_goal": self.units.obs(np.full(3, 4.0))}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.units.rewards(1.0 * (achieved_goal == desired_goal).all(-1))

    def step(self, action):
        obs, _, _, truncated, info = super().step(action)
        return obs, float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)), False, truncated, info
