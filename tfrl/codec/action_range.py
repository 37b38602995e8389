"""`ActionRange`: the part of a `Box` for which a network's -1 and 1 stand, where that is not all of it."""

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from tfrl.errors import CheckpointError, ConfigError

ACTION_RANGE_KEY = "action_range"  # In a policy's weights.


class ActionRange:
    """The setting `action_range`. Weights mean other actions under another one, so it goes with them.

    Args:
        space: The policy's action space.
        pairs: A [low, high] for each of its numbers, or None for its bounds.

    Attributes:
        box: Those `pairs` as a space, or None.
    """

    def __init__(self, space: Space, pairs: Sequence[Sequence[float]] | None = None) -> None:
        self._pairs = None if pairs is None else np.array(pairs, float)  # [K, 2]
        self.box = None if self._pairs is None else _as_box(space, self._pairs)

    def get_state(self) -> dict[str, np.ndarray]:
        return {} if self._pairs is None else {ACTION_RANGE_KEY: self._pairs.copy()}

    def check_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Raises unless the weights in `state` were learned under this range."""
        own, theirs = (np.array(each.get(ACTION_RANGE_KEY, []), float) for each in (self.get_state(), state))
        if own.shape != theirs.shape or not np.allclose(own, theirs, atol=0):
            raise CheckpointError(
                f"These weights were learned with action_range={theirs.tolist() or None}, and this policy has "
                f"{own.tolist() or None}, so they would give other actions. Make both with the same action_range."
            )


def _as_box(space: Space, pairs: np.ndarray) -> Box:
    if not (isinstance(space, Box) and space.dtype.kind == "f" and pairs.shape == (space.low.size, 2)):
        raise ConfigError(f"action_range needs a [low, high] for each number of a float Box. The actions are {space}.")
    low, high = (ends.reshape(space.shape).astype(space.dtype) for ends in pairs.T)
    if not ((space.low <= low) & (low <= high) & (high <= space.high)).all():
        raise ConfigError(f"action_range must lie within {space}, each low before its high, unlike {pairs.tolist()}.")
    return Box(low, high, dtype=space.dtype.type)
