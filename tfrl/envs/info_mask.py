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


class ActionMaskFromInfo(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Moves `info[key]` into the observation, as "action_mask", where a policy obeys it.

    A `Dict` observation gains that key. Any other becomes a `Dict` that holds it under "observation".
    """

    def __init__(self, env: gymnasium.Env, key: str = MASK_KEY) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, key=key)
        super().__init__(env)
        self._key, self._size = key, sum(sum(choices(leaf)) for _, leaf in spaces.leaves(env.action_space))
        if not self._size:
            raise UnsupportedSpaceError(f"An action mask needs discrete actions, not {env.action_space}.")
        seen = env.observation_space
        self._is_dict = isinstance(seen, Dict)
        parts = seen.spaces if isinstance(seen, Dict) else {"observation": seen}
        self.observation_space = Dict({**parts, MASK_KEY: MultiBinary(self._size)})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._with_mask(obs, info, False), info

    def step(self, action: Nest) -> tuple[Nest, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._with_mask(obs, info, terminated or truncated), reward, terminated, truncated, info

    def _with_mask(self, obs: Nest, info: dict[str, Any], is_final: bool) -> Columns:
        if self._key not in info and not is_final:
            raise DataError(f"The environment's info has no {self._key!r}; it has {list(info)}.")
        given = info.get(self._key, np.ones(self._size))
        mask = np.concatenate([np.ravel(part) for part in nests.flatten(given)]) > 0
        if mask.size != self._size:
            raise DataError(f"info[{self._key!r}] has {mask.size} entries, but the actions have {self._size} choices.")
        return {**(obs if self._is_dict else {"observation": obs}), MASK_KEY: mask.astype(np.int8)}
