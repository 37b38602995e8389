"""What a policy sees of one PettingZoo agent, and what a centralised critic sees of all."""

import itertools
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import gymnasium
import numpy as np

from tfrl import nests, spaces
from tfrl.envs.stepping import each_row
from tfrl.envs.wrappers import InfoMask
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY, Leaves, lists
from tfrl.spaces.checks import SpaceChecker
from tfrl.spaces.masks import has_mask, num_choices

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

AgentId: TypeAlias = Hashable


class AgentView:
    """One agent's spaces and observations as its policy sees them: with lists padded, and any mask from `info` joined.

    Args:
        agent: The agent's id.
        env: A PettingZoo environment that knows the agent's spaces.
        mask_from_info: Whether `info["action_mask"]` joins an observation that has no mask.
        max_lengths: The length to which each `Sequence` is padded, as in `model.max_lengths`.
    """

    def __init__(
        self, agent: AgentId, env: "AECEnv | ParallelEnv", mask_from_info: bool, max_lengths: Mapping[str, int]
    ) -> None:
        self.given_space, self.action_space = env.observation_space(agent), env.action_space(agent)
        self._name, space = f"The observation of {agent!r}", self.given_space
        action_leaves = [leaf for _, leaf in spaces.leaves(self.action_space, f"action space of {agent!r}")]
        self._info_mask = None
        if mask_from_info and not has_mask(space) and num_choices(self.action_space):
            self._info_mask = InfoMask(space, self.action_space, MASK_KEY)
            space = self._info_mask.space
        self.observation_space = lists.with_padding(space, max_lengths)
        self._lists = list(lists.lists_in(self.observation_space))
        self._checker = SpaceChecker(self.observation_space, f"observation space of {agent!r}")
        self.is_mask = [path[:1] == (MASK_KEY,) for path, _ in self._checker.leaves]  # For each leaf.
        self._idle_action = spaces.pack(self.action_space, map(_first_action, action_leaves))

    def observe(self, obs: Nest, info: Columns) -> Leaves:
        """A copy of the environment's `obs`, as the leaves of `observation_space`. A mask may come from `info`."""
        if self._info_mask is not None:
            obs = self._info_mask.joined(obs, info, may_lack=True)
        if self._lists:
            obs = lists.pad(self._lists, obs, self._name, 0)
        return self._checker.copy_leaves(obs, self._name)

    def must_wait(self, obs: Leaves) -> bool:
        """Whether `obs` has a mask that allows nothing."""
        return any(self.is_mask) and not any(map(np.count_nonzero, itertools.compress(obs, self.is_mask)))

    def idle_action(self) -> Nest:
        """The filler for an agent that has nothing to choose, in an environment that wants an action from each."""
        return each_row(self._idle_action)[0]


def _first_action(leaf: spaces.Leaf) -> np.ndarray:
    """The first choice, or the point of a `Box` that is nearest to 0, as a batch of one."""
    zeros = spaces.zeros(leaf, 1)
    return np.clip(zeros, leaf.low, leaf.high) if isinstance(leaf, gymnasium.spaces.Box) else zeros


class JointObservation:
    """The global state where there is no `state()`: each agent's observation, and which agents are present."""

    def __init__(self, views: Mapping[AgentId, AgentView]) -> None:
        self._views = dict(views)
        parts = [_without_mask(view.observation_space) for view in views.values()]
        self.space = gymnasium.spaces.Tuple([*parts, gymnasium.spaces.MultiBinary(len(parts))])
        self._blanks = {agent: nests.flatten(spaces.zeros(part)) for agent, part in zip(views, parts, strict=True)}

    def joined(self, observations: Mapping[AgentId, Leaves]) -> Leaves:
        """The leaves of `space`, from the `observations` of the agents that are present."""
        leaves: list[np.ndarray] = []
        for agent, view in self._views.items():
            if agent in observations:
                leaves += [leaf for leaf, is_mask in zip(observations[agent], view.is_mask, strict=True) if not is_mask]
            else:
                leaves += self._blanks[agent]
        return *leaves, np.array([agent in observations for agent in self._views], np.int8)


def _without_mask(space: gymnasium.Space) -> gymnasium.Space:
    if not (isinstance(space, gymnasium.spaces.Dict) and has_mask(space)):
        return space
    return gymnasium.spaces.Dict({key: part for key, part in space.spaces.items() if key != MASK_KEY})
