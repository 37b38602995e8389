"""Made-up observations, on which an export or a loaded policy is compared with the live one."""

from typing import TypeAlias

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec.codec import Codec
from tfrl.errors import DataError
from tfrl.nests import Nest

_Leaf: TypeAlias = gym_spaces.Box | gym_spaces.Discrete | gym_spaces.MultiDiscrete | gym_spaces.MultiBinary


def sample_observations(codec: Codec, size: int, rng: np.random.Generator, largest: float = 1.0) -> Nest:
    """A batch of raw observations that the policy accepts. Numbers of unknown size range from 1 to `largest`."""
    if (own := codec.made_up_requests(size, rng)) is not None:
        return own
    space = codec.observation_space
    obs = spaces.pack(
        space, (_sample_leaf(codec, path, leaf, size, rng, largest) for path, leaf in spaces.leaves(space))
    )
    for row in range(size) if isinstance(obs, dict) and spaces.MASK_KEY in obs else ():
        try:
            codec.check_obs(nests.map_leaves(lambda leaf, row=row: leaf[row : row + 1], obs))
        except DataError:  # The mask that was drawn allows nothing.
            for leaf in nests.flatten(obs[spaces.MASK_KEY]):
                leaf[row] = 1
    return obs


def _sample_leaf(
    codec: Codec, path: spaces.Path, leaf: _Leaf, size: int, rng: np.random.Generator, largest: float
) -> np.ndarray:
    """Values of a plausible size. `Box.sample` would take a bound of 1e38 at its word."""
    shape = (size, *(leaf.shape or ()))
    if path[:1] == (spaces.MASK_KEY,) or isinstance(leaf, gym_spaces.MultiBinary):
        return rng.integers(0, 2, shape).astype(leaf.dtype)
    if not isinstance(leaf, gym_spaces.Box):
        count = leaf.n if isinstance(leaf, gym_spaces.Discrete) else leaf.nvec
        return (leaf.start + rng.integers(0, count, shape)).astype(leaf.dtype)
    normalizer, values = codec.obs_normalizer, rng.normal(size=shape)
    values[::2] = np.abs(values[::2])  # For a model that takes only positive numbers.
    if normalizer is not None and path in normalizer.moments:
        moments = normalizer.moments[path]
        values = moments.mean.numpy() + np.sqrt(moments.variance.numpy()) * values
    else:
        bounded = spaces.is_bounded(leaf) & (leaf.high / 2 - leaf.low / 2 <= 500 * largest)
        uniform = rng.uniform(np.where(bounded, leaf.low, 0), np.where(bounded, leaf.high, 0), shape)
        values = np.where(bounded, uniform, (values.T * np.geomspace(1, largest, size)).T)
    most = float(np.finfo(leaf.dtype.name).max) / 2 if leaf.dtype.kind == "f" else None
    return np.clip(values.clip(-most, most) if most else values.round(), leaf.low, leaf.high).astype(leaf.dtype)
