"""The spaces and the variables of a bandit whose number of arms changes."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl.bandits import roster, table
from tfrl.bandits.linear import LinearModel
from tfrl.bandits.table_codec import TableSpace
from tfrl.nests import Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.serialization import discrete


class ThinnedArms(gym_spaces.Discrete):
    """Arms of which `removed` are no longer offered, and so need no share of `probability_floor`."""

    def __init__(self, like: Nest, removed: int) -> None:
        super().__init__(int(like.n), start=int(like.start))
        self.dtype, self.n, self.start, self.removed = like.dtype, like.n, like.start, removed


def with_arms(
    observation_space: Nest, action_space: Nest, arms: int, removed: int
) -> "tuple[gym_spaces.Space, gym_spaces.Discrete[np.integer]]":
    """The same spaces for another number of arms."""
    actions = discrete(arms, action_space.start, action_space.dtype.type)
    if isinstance(observation_space, gym_spaces.Dict) and MASK_KEY in observation_space.spaces:
        mask = _resized_mask(observation_space[MASK_KEY], arms)
        observation_space = gym_spaces.Dict({**observation_space.spaces, MASK_KEY: mask})
    return observation_space, ThinnedArms(actions, removed) if removed else actions


def saved_spaces(
    observation_space: gym_spaces.Space, action_space: gym_spaces.Space, state: Mapping[str, np.ndarray]
) -> tuple[gym_spaces.Space, gym_spaces.Space]:
    """A checkpoint's spaces, with what only a bandit's `state` says about them."""
    if table.KEY in state:
        observation_space = TableSpace(table.Table.from_saved(state[table.KEY]))
    if (removed := roster.count_removed(state)) and isinstance(action_space, gym_spaces.Discrete):
        action_space = ThinnedArms(action_space, removed)
    return observation_space, action_space


def carry_over(old: LinearModel, new: LinearModel) -> None:
    """Gives `new` what `old` has learned, for the arms that both have."""
    for target, source in zip(new.variables, old.variables, strict=True):
        value = source.numpy()
        if value.shape[1:] != tuple(target.shape)[1:]:
            continue  # Other features, for which weights are about to be restored.
        if value.shape != tuple(target.shape):
            value = np.concatenate([value[: target.shape[0]], target.numpy()[len(value) :]])
        target.assign(value)


def _resized_mask(mask: Nest, arms: int) -> gym_spaces.Space:
    if isinstance(mask, gym_spaces.Box):
        return gym_spaces.Box(mask.low.min(), mask.high.max(), (arms,), mask.dtype.type)
    if isinstance(mask, gym_spaces.MultiDiscrete):
        return gym_spaces.MultiDiscrete([2] * arms, mask.dtype.type)
    return gym_spaces.MultiBinary(arms)
