"""What a policy is shown of a PettingZoo environment: one agent's observation, and the state of the whole."""

from collections.abc import Hashable, Mapping
from typing import TypeAlias

import gymnasium
import numpy as np

from tfrl import nests, spaces
from tfrl.envs.info_mask import InfoMask
from tfrl.envs.stepping import each_row
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY, lists
from tfrl.spaces.checks import SpaceChecker
from tfrl.spaces.masks import choices

AgentId: TypeAlias = Hashable
Leaves: TypeAlias = tuple[np.ndarray, ...]  # A copy of each leaf of one value, in the order of `spaces.leaves`.


class View:
    """One agent's spaces as its policy has them: with lists padded, and with the mask from `info` if it is there."""

    def __init__(
        self,
        agent: AgentId,
        given: tuple[gymnasium.Space, gymnasium.Space],
        mask_from_info: bool,
        max_lengths: Mapping[str, int],
    ) -> None:
        self.given_space, self.action_space = given
        self._name, space = f"The observation of {agent!r}", self.given_space
        action_leaves = [leaf for _, leaf in spaces.leaves(self.action_space, f"action space of {agent!r}")]
        self._info_mask = None
        if mask_from_info and not has_mask(space) and any(map(choices, action_leaves)):
            self._info_mask = InfoMask(space, self.action_space, MASK_KEY)
            space = self._info_mask.space
        self.observation_space = lists.with_padding(space, max_lengths)
        self._lists = list(lists.lists_in(self.observation_space))
        self._checker = SpaceChecker(self.observation_space, f"observation space of {agent!r}")
        paths = [path for path, _ in self._checker.leaves]
        is_flat_dict = all(len(path) == 1 and isinstance(path[0], str) for path in paths)
        self._keys = dict.fromkeys(path[0] for path in paths if is_flat_dict).keys()
        self._is_mask = [path[:1] == (MASK_KEY,) for path, _ in self._checker.leaves]
        self._mask_places = np.flatnonzero(self._is_mask).tolist()
        self._idle = spaces.pack(self.action_space, map(_first_action, action_leaves))

    def see(self, obs: Nest, info: Columns) -> Leaves:
        if self._info_mask is not None:
            obs = self._info_mask.joined(obs, info, may_lack=True)
        if self._lists:
            obs = lists.pad(self._lists, obs, self._name, 0)
        if self._keys and type(obs) is dict and self._keys <= obs.keys():  # As in board games, whose moves are quick.
            return tuple(map(np.array, map(obs.__getitem__, self._keys)))
        return tuple(self._checker.parts(obs, self._name))

    def must_wait(self, seen: Leaves) -> bool:
        """Whether it has a mask that allows nothing."""
        for place in self._mask_places:
            if np.count_nonzero(seen[place]):
                return False
        return bool(self._mask_places)

    def idle_action(self) -> Nest:
        """For an agent that has nothing to choose, in an environment that wants an action from each."""
        return each_row(self._idle)[0]

    def without_mask(self, seen: Leaves) -> Leaves:
        return tuple(leaf for leaf, is_mask in zip(seen, self._is_mask, strict=True) if not is_mask)

    @property
    def unmasked_space(self) -> gymnasium.Space:
        space = self.observation_space
        if not (isinstance(space, gymnasium.spaces.Dict) and has_mask(space)):
            return space
        return gymnasium.spaces.Dict({key: part for key, part in space.spaces.items() if key != MASK_KEY})


class AllObservations:
    """The state of an environment that gives none: what each of its agents sees, and which of them are there."""

    def __init__(self, views: Mapping[AgentId, View]) -> None:
        self._views = dict(views)
        parts = [view.unmasked_space for view in views.values()]
        self.space = gymnasium.spaces.Tuple([*parts, gymnasium.spaces.MultiBinary(len(parts))])
        self._blanks = {agent: nests.flatten(spaces.zeros(part)) for agent, part in zip(views, parts, strict=True)}

    def joined(self, seen: Mapping[AgentId, Leaves]) -> Leaves:
        leaves: list[np.ndarray] = []
        for agent, view in self._views.items():
            leaves += view.without_mask(seen[agent]) if agent in seen else self._blanks[agent]
        return *leaves, np.array([agent in seen for agent in self._views], np.int8)


def has_mask(space: gymnasium.Space) -> bool:
    return isinstance(space, gymnasium.spaces.Dict) and MASK_KEY in space.spaces


def stacked(space: gymnasium.Space, rows: list[Leaves]) -> Nest:
    """A nest of lists, for a `SpaceChecker` to make arrays of."""
    return spaces.pack(space, map(list, zip(*rows, strict=True)))


def _first_action(leaf: spaces.Leaf) -> np.ndarray:
    """[1, ...]"""
    zeros = spaces.zeros(leaf, 1)
    return np.clip(zeros, leaf.low, leaf.high) if isinstance(leaf, gymnasium.spaces.Box) else zeros
