"""Stops finite numbers that are too large to learn from, before they reach replay or a normaliser."""

import warnings
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import LARGEST, DataError
from tfrl.nests import Nest
from tfrl.policy.policy import Policy

# Many environments stray a little beyond their bounds. These are multiples of a bound, or of 1 if that is larger.
_SUSPECT = 1e3
_RUINOUS = 1e9  # A squared error's gradient is squared again by Adam, and float32 ends at 3e38.
_RUINOUS_TO_STATISTICS = 1e15
LARGEST_IN_ANY_UNIT = 1e24  # Beyond lies a marker for "none", which would flatten a normaliser for good.


def _may_exceed(values: np.ndarray, limit: float) -> bool:
    """By their sum of squares, which takes one quick call: this may run at every step."""
    return float(np.vdot(values, values)) > limit**2


class ValueChecks:
    """Checks each fragment as it is sampled, against the observation space and what float32 can hold."""

    def __init__(self, space: gym_spaces.Space, policy: Policy) -> None:
        self._leaves = [
            (path, leaf)
            for path, leaf in spaces.leaves(space)
            if isinstance(leaf, gym_spaces.Box) and leaf.dtype is not None and leaf.dtype.kind == "f"
        ]
        # Bandits have neither field, and compute in float64.
        config, self._device = policy.config, policy.parts.device
        self._is_normalized = policy.codec.obs_normalizer is not None or "normalize_observations" not in config
        normalizer = policy.codec.obs_normalizer
        self._moments = {} if normalizer is None else normalizer.moments
        self._is_clipped, self._has_warned = bool(config.get("clip_rewards", True)), False

    def check(self, fragment: Mapping[str, Nest]) -> None:
        """For the columns [T, N, ...] that an environment gave."""
        for path, leaf in self._leaves:
            for column in ("obs", "new_obs"):
                values = spaces.pick(fragment[column], path)
                if _may_exceed(values, _SUSPECT):
                    self._judge(values, leaf, path)
        rewards = fragment["rewards"]
        if not self._is_clipped and _may_exceed(rewards, LARGEST) and (largest := np.abs(rewards).max()) > LARGEST:
            raise DataError(
                f"The environment's reward has a size of {largest:g}, which is too large to learn from. Nothing of "
                "this sample was kept. Scale it, or set clip_rewards."
            )

    def _judge(self, values: np.ndarray, leaf: gym_spaces.Box, path: spaces.Path) -> None:
        if float(np.abs(values).max()) <= _SUSPECT:
            return
        name, sizes = spaces.describe("The environment's observation", path), np.abs(values, dtype=np.float64)
        bounds = np.maximum(np.maximum(np.abs(leaf.low, dtype=np.float64), np.abs(leaf.high, dtype=np.float64)), 1)
        excess = sizes / bounds
        is_ruinous = excess > (_RUINOUS_TO_STATISTICS if self._is_normalized else _RUINOUS)
        is_ruinous |= (sizes > LARGEST_IN_ANY_UNIT) & np.isinf(bounds) if self._is_normalized else sizes > LARGEST
        if (excess > _SUSPECT).any():
            # If all values lie there, only the bounds are wrong. One among small ones is a fault: it would swamp the
            # gradients, or widen a normaliser's statistics until the small ones all look alike.
            is_ruinous |= (excess > _SUSPECT) & (sizes > _SUSPECT * self._usual_sizes(path, sizes, leaf))
        if is_ruinous.any():
            raise DataError(
                f"{name} has {values[is_ruinous][0]:g}, which is too large to learn from; its space is {leaf}. "
                "Nothing of this sample was kept. Mend the environment or its bounds, or clip its observations."
            )
        if not self._has_warned and (excess > _SUSPECT).any():
            self._has_warned = True
            message = f"{name} has {values[excess > _SUSPECT][0]:g}, far outside its space {leaf}."
            warnings.warn(f"{message} It is learned from as it is. Check the bounds.", RuntimeWarning, stacklevel=2)

    def _usual_sizes(self, path: spaces.Path, sizes: np.ndarray, leaf: gym_spaces.Box) -> np.ndarray:
        """The size of each element of a leaf so far. Without statistics, its median among `sizes` [..., *shape]."""
        with self._device.scope():
            if (moments := self._moments.get(path)) is not None and moments.count.numpy():
                return np.abs(moments.mean.numpy()) + np.sqrt(moments.variance.numpy())
        return np.median(sizes.reshape(-1, *leaf.shape), 0)
