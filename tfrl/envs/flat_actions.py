"""`MultiDiscrete` actions for algorithms that need `Discrete` ones."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfrl.errors import DataError, UnsupportedSpaceError
from tfrl.spaces import MASK_KEY


class MultiDiscreteToDiscreteActionWrapper(gymnasium.ActionWrapper, gymnasium.utils.RecordConstructorArgs):
    """One `Discrete` action for each combination of a `MultiDiscrete`'s parts. The last part varies fastest.

    An `action_mask` in the observation, one vector or a tuple of one for each part, becomes a mask of combinations.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        if not isinstance(env.action_space, spaces.MultiDiscrete):
            raise UnsupportedSpaceError(f"This wrapper needs a MultiDiscrete action space, not {env.action_space}.")
        self._parts = env.action_space
        self._sizes = self._parts.nvec.ravel().tolist()
        self._count = math.prod(self._sizes)
        if self._count >= 2**31:
            raise UnsupportedSpaceError(f"{self._parts} has {self._count:,} combinations: too many to list. Use PPO.")
        self.action_space = spaces.Discrete(self._count)
        seen = env.observation_space
        self._has_mask = isinstance(seen, spaces.Dict) and MASK_KEY in seen.spaces
        if isinstance(seen, spaces.Dict) and self._has_mask:
            self.observation_space = spaces.Dict({**seen.spaces, MASK_KEY: spaces.MultiBinary(self._count)})

    def action(self, action: Any) -> np.ndarray:
        if not 0 <= action < self._count:
            raise DataError(f"The action {action} is outside {self.action_space}.")
        parts = np.reshape(np.unravel_index(int(action), self._sizes), self._parts.shape)
        return (parts + self._parts.start).astype(self._parts.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return self._with_joint_mask(obs), info

    def step(self, action: Any) -> Any:
        obs, *rest = super().step(action)
        return self._with_joint_mask(obs), *rest

    def _with_joint_mask(self, obs: Any) -> Any:
        if not self._has_mask:
            return obs
        joint: np.ndarray = np.ones(1, np.int8)
        for allowed in np.split(np.hstack(obs[MASK_KEY]) > 0, np.cumsum(self._sizes)[:-1]):
            joint = np.outer(joint, allowed).ravel()
        return {**obs, MASK_KEY: joint}
