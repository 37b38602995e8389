"""The bit-flipping task for hindsight replay (Andrychowicz et al. 2017, arXiv:1707.01495, section 3.1)."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tfrl.config import Option


class BitFlipping(gymnasium.Env):
    """Each action flips one of `bits` bits. A step costs 1 unless it matches the goal, and there are `bits` steps."""

    def __init__(self, bits: int = 15) -> None:
        self._size = Option(None, kind=int, low=1).check(bits, "bits")
        keys = ("achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(self._size) for key in keys})
        self.action_space = spaces.Discrete(self._size)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict[str, np.ndarray], dict]:
        super().reset(seed=seed)
        self._bits = self._goal = self.np_random.integers(2, size=self._size, dtype=np.int8)
        while np.array_equal(self._bits, self._goal):
            self._goal = self.np_random.integers(2, size=self._size, dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict]:
        self._bits[action] ^= 1
        self._steps += 1
        is_success = bool(self.compute_terminated(self._bits, self._goal, {}))
        is_late = self._steps == self._size and not is_success
        return self._observe(), is_success - 1.0, is_success, is_late, {"is_success": is_success}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        return self.compute_terminated(achieved_goal, desired_goal, info) - np.float32(1)

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
