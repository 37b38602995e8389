"""`MultiAgentEnvs`: the copies of a PettingZoo environment, with their agents and their global state."""

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import gymnasium
import numpy as np

from tfrl.envs.agent_stepping import AECEnvAdapter, ParallelEnvAdapter, PettingZooAdapter
from tfrl.envs.agent_views import AgentId, AgentView, JointObservation
from tfrl.envs.stepping import call_member
from tfrl.errors import ConfigError
from tfrl.nests import Nest
from tfrl.spaces import MASK_KEY, Leaves
from tfrl.spaces.checks import SpaceChecker
from tfrl.spaces.masks import has_mask

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

_MOST_VIEWS = 10_000  # Bounds the cache of views, where an environment keeps making up new ids.


def is_pettingzoo_env(env: object) -> bool:
    """Whether `env` is an `AECEnv` or a `ParallelEnv`. It does not import PettingZoo, which is optional."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


class MultiAgentEnvs:
    """N copies of a PettingZoo environment. Call `prepare` before anything else.

    Args:
        envs: The copies.
        owned: Whether `close` closes them. False for an object that the user passed in.
        max_lengths: The length to which each `Sequence` is padded, as in `model.max_lengths`.
    """

    def __init__(self, envs: "list[AECEnv | ParallelEnv]", owned: bool, max_lengths: Mapping[str, int]) -> None:
        self.envs, self.num_envs, self.owned = envs, len(envs), owned
        kind = AECEnvAdapter if isinstance(envs[0], sys.modules["pettingzoo"].AECEnv) else ParallelEnvAdapter
        self.adapters: list[PettingZooAdapter] = [kind(env, self.view) for env in envs]
        self.state_space: gymnasium.Space | None = None
        self._max_lengths = max_lengths
        self._views: dict[AgentId, AgentView] = {}

    def prepare(self, seed: int | None, mask_from_info: bool | None, with_state: bool) -> None:
        """Resets the first environment, to find its agents, any masks in `info`, and the space of its state.

        Args:
            seed: The seed that its first episode will have, so that this reset is not wasted.
            mask_from_info: Whether to use masks in `info`. None: if the first reset shows one.
            with_state: Whether each step also reads the global state, for a centralised critic.
        """
        env, infos = self.envs[0], self.adapters[0].peek(seed)
        for name in ("observation_space", "action_space"):
            if not callable(getattr(env, name)):
                raise ConfigError(
                    f"The environment's {name} must be a method, as in PettingZoo. Rename that attribute."
                )
        self.lists_its_agents = hasattr(env, "possible_agents")
        self.agents: list[AgentId] = list(env.possible_agents if self.lists_its_agents else env.agents)
        if not self.agents:
            raise ConfigError("The environment has no agents. List them in its possible_agents.")
        is_shown = any(isinstance(info, Mapping) and info.get(MASK_KEY) is not None for info in infos.values())
        is_needed = not all(has_mask(env.observation_space(agent)) for agent in self.agents)
        self.has_masks_in_info = is_needed and (is_shown if mask_from_info is None else mask_from_info)
        if self.has_masks_in_info and not is_shown:
            message = f"action_mask_from_info is set, but no agent's first info has an {MASK_KEY!r}."
            warnings.warn(f"{message} Wherever there is none, all actions are allowed.", stacklevel=2)
        if with_state:
            self.state_space, read = self._state_reader()
            for adapter in self.adapters:
                adapter.read_state = read

    def view(self, agent: AgentId) -> AgentView:
        """The spaces of `agent`, as its policy sees them."""
        if (view := self._views.get(agent)) is None:
            # A generated agent may be known only to the copy that it has joined.
            env = next((each for each in self.envs if agent in getattr(each, "agents", ())), self.envs[0])
            if not self.lists_its_agents and len(self._views) > _MOST_VIEWS:
                self._views.clear()
            view = self._views[agent] = AgentView(agent, env, self.has_masks_in_info, self._max_lengths)
        return view

    def _state_reader(self) -> tuple[gymnasium.Space, Callable[[PettingZooAdapter], Leaves]]:
        """The space of the global state, and a function that reads the state of one environment."""
        env = self.envs[0]
        if (example := _own_state(env)) is None:
            if not self.lists_its_agents:
                raise ConfigError("centralized_critic needs the environment's state(), or its possible_agents.")
            joint = JointObservation({agent: self.view(agent) for agent in self.agents})
            return joint.space, lambda adapter: joint.joined(adapter.observations())
        space = getattr(env, "state_space", None)
        if space is None:
            space = gymnasium.spaces.Box(-np.inf, np.inf, np.shape(example), np.float32)
        checker = SpaceChecker(space, "state space")
        checker(example, "The environment's state", 0)
        return space, lambda adapter: checker.copy_leaves(adapter.env.state(), "The environment's state")

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        """Calls the method `name` of each environment, or reads that attribute, and returns the N results."""
        return [call_member(env if hasattr(env, name) else env.unwrapped, name, *args, **kwargs) for env in self.envs]

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            env.close()


def _own_state(env: "AECEnv | ParallelEnv") -> Nest:
    """What `env.state()` gives. None if that is not implemented, or if the name is taken by a plain attribute."""
    try:
        return env.state()
    except NotImplementedError:
        return None
    except TypeError:
        if callable(env.state) and callable(env.unwrapped.state):
            raise
        return None
