"""Changes to what a single environment shows."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from tfrl.spaces import lists


def cartpole_without_velocity(render_mode: str | None = None) -> gymnasium.Env:
    """Gymnasium's CartPole-v1 with both velocities zeroed, so that only a policy with memory can solve it."""
    env = gymnasium.make("CartPole-v1", render_mode=render_mode)
    positions = np.array([1, 0, 1, 0], np.float32)
    return TransformObservation(env, lambda obs: obs * positions, env.observation_space)


def without_mission(env: gymnasium.Env) -> gymnasium.Env:
    """A MiniGrid environment without its mission string. Any other environment is returned as it is."""
    space = env.observation_space
    mission = space.spaces.get("mission") if isinstance(space, spaces.Dict) else None
    if not isinstance(space, spaces.Dict) or not type(mission).__module__.startswith("minigrid"):
        return env
    parts: dict[str, Any] = {key: part for key, part in space.spaces.items() if key != "mission"}
    unwrapped: Any = env.unwrapped
    if parts.get("image") is unwrapped.observation_space["image"]:
        # Its codes for object, colour and state are declared to reach 255; scaled by that they would vanish.
        shape = parts["image"].shape
        parts["image"] = spaces.Box(0, np.broadcast_to(np.array([10, 5, 3], np.uint8), shape), shape, np.uint8)
    return TransformObservation(env, lambda obs: {key: obs[key] for key in parts}, spaces.Dict(parts))


def with_padded_lists(env: gymnasium.Env, max_lengths: Mapping[str, int]) -> gymnasium.Env:
    """An environment whose `Sequence`s have fixed shapes. One that has none is returned as it is."""
    space = lists.with_padding(env.observation_space, max_lengths)
    if space is env.observation_space:
        return env
    found = list(lists.lists_in(space))
    return TransformObservation(env, lambda obs: lists.pad(found, obs, "The environment's observation", 0), space)
