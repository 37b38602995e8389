"""Environments for the tests of the command line, which names them as `cli_envs:Id`."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Match(gymnasium.Env):
    """Four steps, each paying 1 for action 1. At step `at` it can send signals, hang, raise or give NaN."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, continuous=False, at=None, signals=(), to_group=False, hang=False, nan=False, fail=False):
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)
        self.at, self.signals, self.to_group, self.hang, self.nan = at, signals, to_group, hang, nan
        self.lifetime, self.fail = 0, fail

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        self.steps, self.lifetime = self.steps + 1, self.lifetime + 1
        obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.lifetime == self.at:
            for number in (getattr(signal, name) for name in self.signals):
                if self.to_group:  # As a terminal does. The test gives the command a group of its own.
                    os.killpg(0, number)
                else:
                    signal.raise_signal(number)
            time.sleep(120 * self.hang)
            if self.fail:
                raise RuntimeError("the arm fell off")
            obs[0] = np.nan if self.nan else obs[0]
        return obs, float(np.sum(action)), self.steps == 4, False, {}


gymnasium.register("Match-v0", Match)
