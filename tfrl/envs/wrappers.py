"""Wrappers that change a single Gymnasium environment's observations or actions."""

import math
from collections.abc import Mapping
from typing import SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.wrappers import TransformObservation

from tfrl import nests, spaces
from tfrl.errors import DataError, UnsupportedSpaceError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY, lists
from tfrl.spaces.masks import has_mask, num_choices


class InfoMask:
    """Joins the action mask in `info[key]` to observations of `obs_space`. The results lie in `space`."""

    def __init__(self, obs_space: gymnasium.Space, action_space: gymnasium.Space, key: str) -> None:
        self._key, self._size = key, num_choices(action_space)
        if not self._size:
            raise UnsupportedSpaceError(f"An action mask needs discrete actions, not {action_space}.")
        self._is_dict = isinstance(obs_space, Dict)
        parts = obs_space.spaces if isinstance(obs_space, Dict) else {"observation": obs_space}
        self.space = Dict({**parts, MASK_KEY: MultiBinary(self._size)})

    def joined(self, obs: Nest, info: Columns, may_lack: bool) -> Columns:
        """`obs` with the mask from `info`. A missing mask is an error, or with `may_lack` allows all actions."""
        if (given := info.get(self._key)) is None:
            if not may_lack:
                raise DataError(f"The environment's info has no {self._key!r}; it has {list(info)}.")
            given = np.ones(self._size)
        mask = np.concatenate([np.ravel(part) for part in nests.flatten(given)]) > 0
        if mask.size != self._size:
            raise DataError(f"info[{self._key!r}] has {mask.size} entries, but the actions have {self._size} choices.")
        return {**(obs if self._is_dict else {"observation": obs}), MASK_KEY: mask.astype(np.int8)}


class ActionMaskFromInfo(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Moves an action mask from `info` into the observation, as "action_mask", where a policy obeys it.

    tfrl does this by itself for a mask in `info["action_mask"]`. Use the wrapper for another key, in a loop of your
    own, or for each environment inside a `VectorEnv`.

    A `Dict` observation gains the key. Any other becomes a `Dict` that holds it under "observation".

    Args:
        env: An environment with discrete actions.
        key: The key of the mask in `info`. The mask has an entry for each choice, above 0 if it is allowed. Only an
            episode's last step may lack it.

    Raises:
        UnsupportedSpaceError: If the actions have no discrete part.

    Example:
        ```python
        dqn = tfrl.DQN(lambda: tfrl.envs.ActionMaskFromInfo(MyEnv(), key="allowed"))
        ```
    """

    def __init__(self, env: gymnasium.Env, key: str = MASK_KEY) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, key=key)
        super().__init__(env)
        self._mask = InfoMask(env.observation_space, env.action_space, key)
        self.observation_space = self._mask.space

    def reset(self, *, seed: int | None = None, options: Columns | None = None) -> tuple[Nest, Columns]:
        """Starts an episode, and adds the mask to its first observation.

        Args:
            seed: Seeds the environment first.
            options: Passed on to the environment.
        """
        obs, info = self.env.reset(seed=seed, options=options)
        return self._mask.joined(obs, info, False), info

    def step(self, action: Nest) -> tuple[Nest, SupportsFloat, bool, bool, Columns]:
        """Takes a step, and adds the mask to its observation.

        Args:
            action: Passed on to the environment.
        """
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._mask.joined(obs, info, terminated or truncated), reward, terminated, truncated, info


class MultiDiscreteToDiscreteActionWrapper(gymnasium.ActionWrapper, gymnasium.utils.RecordConstructorArgs):
    """Turns a `MultiDiscrete` action into a `Discrete` one, with a choice for each combination of its parts.

    That lets SAC, CQL and the bandits, which take no `MultiDiscrete`, play the environment. The last part varies
    fastest, and a policy and its exports give the number of the combination.

    An `action_mask` in the observation, one vector or a tuple of one for each part, becomes a mask of combinations.

    Args:
        env: An environment with a `MultiDiscrete` action space.

    Raises:
        UnsupportedSpaceError: If it has another action space, or 2**31 combinations or more.

    Example:
        ```python
        sac = tfrl.SAC(lambda: tfrl.envs.MultiDiscreteToDiscreteActionWrapper(MyEnv()))
        ```
    """

    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        if not isinstance(env.action_space, MultiDiscrete):
            raise UnsupportedSpaceError(f"This wrapper needs a MultiDiscrete action space, not {env.action_space}.")
        self._original_space = env.action_space
        self._sizes = self._original_space.nvec.ravel().tolist()
        self._count = math.prod(self._sizes)
        if self._count >= 2**31:
            raise UnsupportedSpaceError(
                f"{self._original_space} has {self._count:,} combinations: too many to list. Use PPO."
            )
        self.action_space = Discrete(self._count)
        obs_space = env.observation_space
        self._has_mask = has_mask(obs_space)
        if isinstance(obs_space, Dict) and self._has_mask:
            self.observation_space = Dict({**obs_space.spaces, MASK_KEY: MultiBinary(self._count)})

    def action(self, action: Nest) -> np.ndarray:
        """Gives the `MultiDiscrete` action that a combination stands for.

        Args:
            action: The number of the combination.
        """
        if not 0 <= action < self._count:
            raise DataError(f"The action {action} is outside {self.action_space}.")
        parts = np.reshape(np.unravel_index(int(action), self._sizes), self._original_space.shape)
        return (parts + self._original_space.start).astype(self._original_space.dtype)

    def reset(self, *, seed: int | None = None, options: Columns | None = None) -> tuple[Nest, Columns]:
        """Starts an episode. Any mask in its first observation becomes one of combinations.

        Args:
            seed: Seeds the environment first.
            options: Passed on to the environment.
        """
        obs, info = super().reset(seed=seed, options=options)
        return self._with_joint_mask(obs), info

    def step(self, action: Nest) -> tuple[Nest, SupportsFloat, bool, bool, Columns]:
        """Takes a step. Any mask in its observation becomes one of combinations.

        Args:
            action: The number of a combination.
        """
        obs, reward, terminated, truncated, info = super().step(action)
        return self._with_joint_mask(obs), reward, terminated, truncated, info

    def _with_joint_mask(self, obs: Nest) -> Nest:
        if not self._has_mask:
            return obs
        joint: np.ndarray = np.ones(1, np.int8)
        for allowed in np.split(np.hstack(obs[MASK_KEY]) > 0, np.cumsum(self._sizes)[:-1]):
            joint = np.outer(joint, allowed).ravel()
        return {**obs, MASK_KEY: joint}


def cartpole_without_velocity(render_mode: str | None = None) -> gymnasium.Env:
    """Gymnasium's CartPole-v1 with both velocities zeroed, so that only a policy with memory can solve it."""
    env = gymnasium.make("CartPole-v1", render_mode=render_mode)
    positions = np.array([1, 0, 1, 0], np.float32)
    return TransformObservation(env, lambda obs: obs * positions, env.observation_space)


def without_mission(env: gymnasium.Env) -> gymnasium.Env:
    """A MiniGrid environment without its mission string. Any other environment is returned as it is."""
    space = env.observation_space
    mission = space.spaces.get("mission") if isinstance(space, Dict) else None
    if not isinstance(space, Dict) or not type(mission).__module__.startswith("minigrid"):
        return env
    parts: Columns = {key: part for key, part in space.spaces.items() if key != "mission"}
    if parts.get("image") is spaces.pick(env.unwrapped.observation_space, ("image",)):
        # Its codes for object, colour and state are declared to reach 255; scaled by that they would vanish.
        shape = parts["image"].shape
        parts["image"] = Box(0, np.broadcast_to(np.array([10, 5, 3], np.uint8), shape), shape, np.uint8)
    return TransformObservation(env, lambda obs: {key: obs[key] for key in parts}, Dict(parts))


def with_padded_lists(env: gymnasium.Env, max_lengths: Mapping[str, int]) -> gymnasium.Env:
    """`env` with each `Sequence` in its observations padded to `max_lengths`. Without any, it is returned as it is."""
    space = lists.with_padding(env.observation_space, max_lengths)
    if space is env.observation_space:
        return env
    found = list(lists.lists_in(space))
    return TransformObservation(env, lambda obs: lists.pad(found, obs, "The environment's observation", 0), space)
