"""Action masks that an environment gives in its `info`."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, MultiBinary

from tfrl import nests, spaces
from tfrl.errors import DataError, UnsupportedSpaceError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.masks import choices


class InfoMask:
    """Joins `info[key]` to observations, which then lie in `space`."""

    def __init__(self, seen: gymnasium.Space, action_space: gymnasium.Space, key: str) -> None:
        self._key, self._size = key, sum(sum(choices(leaf)) for _, leaf in spaces.leaves(action_space))
        if not self._size:
            raise UnsupportedSpaceError(f"An action mask needs discrete actions, not {action_space}.")
        self._is_dict = isinstance(seen, Dict)
        parts = seen.spaces if isinstance(seen, Dict) else {"observation": seen}
        self.space = Dict({**parts, MASK_KEY: MultiBinary(self._size)})

    def joined(self, obs: Nest, info: Columns, may_lack: bool) -> Columns:
        """Where the mask `may_lack` and does, all actions are allowed."""
        if (given := info.get(self._key)) is None:
            if not may_lack:
                raise DataError(f"The environment's info has no {self._key!r}; it has {list(info)}.")
            given = np.ones(self._size)
        mask = np.concatenate([np.ravel(part) for part in nests.flatten(given)]) > 0
        if mask.size != self._size:
            raise DataError(f"info[{self._key!r}] has {mask.size} entries, but the actions have {self._size} choices.")
        return {**(obs if self._is_dict else {"observation": obs}), MASK_KEY: mask.astype(np.int8)}


class ActionMaskFromInfo(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Moves `info[key]` into the observation, as "action_mask", where a policy obeys it.

    A `Dict` observation gains that key. Any other becomes a `Dict` that holds it under "observation".
    """

    def __init__(self, env: gymnasium.Env, key: str = MASK_KEY) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, key=key)
        super().__init__(env)
        self._mask = InfoMask(env.observation_space, env.action_space, key)
        self.observation_space = self._mask.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._mask.joined(obs, info, False), info

    def step(self, action: Nest) -> tuple[Nest, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._mask.joined(obs, info, terminated or truncated), reward, terminated, truncated, info
