"""PettingZoo's parallel and turn-based environments (Terry et al. 2021, arXiv:2009.14471), stepped alike."""

import itertools
import math
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import gymnasium
import numpy as np

from tfrl import nests, spaces
from tfrl.envs.stepping import as_reward, call_member, copied_info, each_row
from tfrl.envs.wrappers import InfoMask
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY, lists
from tfrl.spaces.checks import SpaceChecker
from tfrl.spaces.masks import choices

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

AgentId: TypeAlias = Hashable
Leaves: TypeAlias = tuple[np.ndarray, ...]  # A copy of each leaf of one value, in the order of `spaces.leaves`.
_ALL = "__all__"  # As in RLlib, the key of a flag that holds for every agent.
_MOVES_AUDITED = 100
_MOST_VIEWS = 10_000  # Where an environment makes up new ids for ever.


class AgentView:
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


class JointObservation:
    """The state of an environment that gives none: what each of its agents sees, and which of them are there."""

    def __init__(self, views: Mapping[AgentId, AgentView]) -> None:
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


class AgentStep(NamedTuple):
    """What one agent is told. With an observation, it must now act, unless this is its end."""

    agent: AgentId
    reward: float
    obs: Leaves | None
    info: Columns
    terminated: bool = False
    truncated: bool = False


class MultiAgentStep(NamedTuple):
    """What a reset or a step brought."""

    events: list[AgentStep]  # In order: an id may end and return.
    is_over: bool
    state: Leaves | None


def is_pettingzoo_env(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


class PettingZooAdapter:
    """One environment. An agent whose mask allows nothing waits: it is not asked, and the environment gets a filler."""

    _is_parallel = False

    def __init__(self, env: "AECEnv | ParallelEnv", view: Callable[[AgentId], AgentView]) -> None:
        self.env, self._view = env, view
        self._possible = set(getattr(env, "possible_agents", ()))
        self.read_state: Callable[[PettingZooAdapter], Leaves] | None = None
        self._unplayed: int | None = None  # The seed of the last reset, until its news is taken.
        self._live: dict[AgentId, Leaves] = {}  # Each one's latest observation.
        self._ended: set[AgentId] = set()
        self._idle: list[AgentId] = []

    def peek(self, seed: int | None) -> Mapping[AgentId, Columns]:
        """Resets, and gives each agent's `info`. A `reset` with that seed goes on from here."""
        self._unplayed = seed
        return self._reset(seed)

    def reset(self, seed: int | None) -> MultiAgentStep:
        if seed is None or seed != self._unplayed:
            self._reset(seed)
        self._unplayed, self._live, self._ended = None, {}, set()
        return self._first_news()

    def step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        """With an action for each agent that was asked for one."""
        for agent in self._idle:
            actions[agent] = self._view(agent).idle_action()
        return self._step(actions)

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        raise NotImplementedError

    def _first_news(self) -> MultiAgentStep:
        raise NotImplementedError

    def _step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        raise NotImplementedError

    def observations(self) -> Mapping[AgentId, Leaves]:
        """Of the agents that are there, or have just ended."""
        raise NotImplementedError

    def _event(
        self, agent: AgentId, obs: Nest, reward: object, terminated: bool, truncated: bool, info: Nest
    ) -> AgentStep:
        """For an agent that is live, or was until now. One that has no observation waits, or keeps its last."""
        view, info = self._view(agent), copied_info(info) if info else {}
        seen = None if obs is None else view.see(obs, info)
        if terminated or truncated:
            self._ended.add(agent)
            last = self._live.pop(agent, None)
            return AgentStep(agent, _reward(agent, reward), seen or last, info, bool(terminated), bool(truncated))
        if seen is not None:
            self._ended.discard(agent)
            self._live[agent] = seen
            # PettingZoo's `turn_based_aec_to_parallel` names the one agent whose action counts.
            if view.must_wait(seen) or (info and self._is_parallel and info.get("active_agent", agent) != agent):
                self._idle.append(agent)
                seen = None
        return AgentStep(agent, _reward(agent, reward), seen, info)

    def _state(self) -> Leaves | None:
        return None if self.read_state is None else self.read_state(self)


class ParallelEnvAdapter(PettingZooAdapter):
    _is_parallel = True

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(each, Mapping) for each in result)):
            raise DataError("A parallel environment's reset() must return (observations, infos), each by agent.")
        self._start = result
        return result[1]

    def _first_news(self) -> MultiAgentStep:
        return self._news(self._start[0], {}, {}, {}, self._start[1])

    def _step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        result = self.env.step(actions)
        if len(result) != 5 or not all(isinstance(each, Mapping) for each in result):
            raise DataError(
                "A parallel environment's step() must return (observations, rewards, terminations, truncations, "
                "infos), each by agent."
            )
        return self._news(*result)

    def _news(self, obs: Nest, rewards: Nest, terminations: Nest, truncations: Nest, infos: Nest) -> MultiAgentStep:
        present, events, self._idle = dict.fromkeys(self.env.agents), [], []
        self._check_keys(obs, rewards, present, terminations)
        everybody = terminations.get(_ALL, False), truncations.get(_ALL, False)
        for agent in {**self._live, **present, **rewards}:
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if not (terminated or truncated):
                terminated, truncated = everybody
            is_here, reward = agent in present, rewards.get(agent, 0.0)
            if agent in self._live or (is_here and not (agent in self._ended and (terminated or truncated))):
                truncated = truncated or not (is_here or terminated)  # It left, and nothing says that its value is 0.
                events.append(self._event(agent, obs.get(agent), reward, terminated, truncated, infos.get(agent)))
            elif reward:
                events.append(AgentStep(agent, _reward(agent, reward), None, {}))
            if is_here and agent in self._ended:  # Some environments keep an agent, and its action, to the last.
                self._idle.append(agent)
        self._just_ended = {each.agent: each.obs for each in events if each.obs and each.agent in self._ended}
        return MultiAgentStep(events, self._ended.issuperset(present), self._state())

    def _check_keys(self, obs: Nest, rewards: Nest, present: Nest, flagged: Nest) -> None:
        """What stands under a key that is no agent would reach no policy."""
        unknown = [key for key in rewards if key not in present and rewards[key]]
        if not present.keys() <= obs.keys():
            unknown += obs.keys() - present.keys() - {"common"}
        for key in unknown:
            is_known = key in self._possible if self._possible else key in flagged and key != _ALL
            if not (is_known or key in self._live or key in self._ended):
                agents = [*{**self._live, **present}]
                raise DataError(f"The environment has a reward or an observation for {key!r}. Its agents are {agents}.")

    def observations(self) -> Mapping[AgentId, Leaves]:
        return self._just_ended | self._live


class AECEnvAdapter(PettingZooAdapter):
    """A step is a live agent's move. The empty moves with which ended agents leave are made here."""

    _moves_to_audit = _MOVES_AUDITED

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        self.env.reset() if seed is None else self.env.reset(seed=seed)
        self._due = dict(self.env.rewards)
        return self.env.infos

    def _step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        self.env.step(actions[self._mover])
        if not self._moves_to_audit:
            return self._first_news()
        self._due[self._mover] = 0
        for agent, reward in self.env.rewards.items():
            self._due[agent] = self._due.get(agent, 0) + reward
        return self._audited(self._first_news())

    def _audited(self, news: MultiAgentStep) -> MultiAgentStep:
        """In the first moves, `last` is compared with `rewards`: it is easy to keep up only one of them."""
        self._moves_to_audit -= 1
        for event in news.events:
            due = as_reward(self._due.pop(event.agent, 0))
            if self._moves_to_audit and not math.isclose(event.reward, due, rel_tol=1e-4, abs_tol=1e-6):
                self._moves_to_audit = 0
                warnings.warn(
                    f"env.last() gives {event.agent!r} a reward of {event.reward:g}, which is learned from, but its "
                    f"env.rewards since its move add up to {due:g}. Each step must zero the mover's "
                    "_cumulative_rewards, set all rewards anew, and call _accumulate_rewards().",
                    stacklevel=2,
                )
        return news

    def _first_news(self) -> MultiAgentStep:
        env, events, state, self._idle = self.env, [], self._state(), []
        left_again: set[AgentId] = set()
        # Each attribute is read as seldom as may be: through PettingZoo's wrappers, that is a twentieth of a move.
        while present := env.agents:
            agent = self._mover = env.agent_selection
            # The reward is all that has reached it since its last move.
            obs, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                if obs is None:
                    raise DataError(f"It is the turn of {agent!r}, but the environment gives it no observation.")
                events.append(self._event(agent, obs, reward, False, False, info))
                break
            if agent not in self._ended:
                events.append(self._event(agent, obs, reward, terminated, truncated, info))
            elif agent in left_again:
                raise DataError(f"{agent!r} has ended, but step(None) neither removes it nor passes the turn on.")
            else:
                left_again.add(agent)
            env.step(None)
        for agent in list(itertools.filterfalse(present.__contains__, self._live)):  # Removed with no last turn.
            terminated = env.terminations.get(agent, False)
            reward = env._cumulative_rewards.get(agent, 0.0)  # noqa: SLF001  Despite its name, part of the API.
            events.append(self._event(agent, None, reward, terminated, not terminated, None))
        self._ended.intersection_update(present)
        return MultiAgentStep(events, not present, state)

    def observations(self) -> Mapping[AgentId, Leaves]:
        env = self.env
        raw = {agent: env.observe(agent) for agent in env.agents}
        return {agent: self._view(agent).see(obs, {}) for agent, obs in raw.items() if obs is not None}


class MultiAgentEnvs:
    """N copies of a PettingZoo environment. `prepare` must come first."""

    def __init__(self, envs: "list[AECEnv | ParallelEnv]", owned: bool, max_lengths: Mapping[str, int]) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ConfigError("The environment's callable returns the same object twice. Make a new one each time.")
        self.envs, self.num_envs, self.owned = envs, len(envs), owned
        kind = AECEnvAdapter if isinstance(envs[0], sys.modules["pettingzoo"].AECEnv) else ParallelEnvAdapter
        self.adapters: list[PettingZooAdapter] = [kind(env, self.view) for env in envs]
        self.state_space: gymnasium.Space | None = None
        self._max_lengths = max_lengths
        self._views: dict[AgentId, AgentView] = {}

    def prepare(self, seed: int | None, mask_from_info: bool | None, with_state: bool) -> None:
        """Looks at the first environment's first episode, for what only that shows: masks in `info`, and the state."""
        env, infos = self.envs[0], self.adapters[0].peek(seed)
        for name in ("observation_space", "action_space", *["state"] * with_state):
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
            for game in self.adapters:
                game.read_state = read

    def view(self, agent: AgentId) -> AgentView:
        if (view := self._views.get(agent)) is None:
            # A generated agent may be known only to the copy that it has joined.
            env = next((each for each in self.envs if agent in getattr(each, "agents", ())), self.envs[0])
            given = env.observation_space(agent), env.action_space(agent)
            if not self.lists_its_agents and len(self._views) > _MOST_VIEWS:
                self._views.clear()
            view = self._views[agent] = AgentView(agent, given, self.has_masks_in_info, self._max_lengths)
        return view

    def _state_reader(self) -> tuple[gymnasium.Space, Callable[[PettingZooAdapter], Leaves]]:
        env = self.envs[0]
        try:
            example = env.state()
        except NotImplementedError:
            if not self.lists_its_agents:
                raise ConfigError(
                    "centralized_critic needs the environment's state(), or its possible_agents."
                ) from None
            everybody = JointObservation({agent: self.view(agent) for agent in self.agents})
            return everybody.space, lambda game: everybody.joined(game.observations())
        space = getattr(env, "state_space", None)
        if space is None:
            space = gymnasium.spaces.Box(-np.inf, np.inf, np.shape(example), np.float32)
        checker = SpaceChecker(space, "state space")
        checker(example, "The environment's state", 0)
        return space, lambda game: tuple(checker.parts(game.env.state(), "The environment's state"))

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        return [call_member(env if hasattr(env, name) else env.unwrapped, name, *args, **kwargs) for env in self.envs]

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            env.close()


def _reward(agent: AgentId, given: object) -> float:
    reward = float(given) if type(given) is float or type(given) is int else as_reward(given)
    if not math.isfinite(reward):
        raise DataError(f"The reward of {agent!r} is {reward}: it must be finite, not NaN or infinite.")
    return reward
