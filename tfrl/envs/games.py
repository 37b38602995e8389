"""PettingZoo's parallel and turn-based environments (Terry et al. 2021, arXiv:2009.14471), stepped alike."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import gymnasium
import numpy as np

from tfrl.envs.members import call_member
from tfrl.envs.stepping import as_reward, copied_info
from tfrl.envs.views import AgentId, AllObservations, Leaves, View, has_mask
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

_MOST_VIEWS = 10_000  # Where an environment makes up new ids for ever.


class Event(NamedTuple):
    """What one agent is told. With an observation, it must now act, unless this is its end."""

    agent: AgentId
    reward: float
    obs: Leaves | None
    info: Columns
    terminated: bool = False
    truncated: bool = False


class News(NamedTuple):
    """What a reset or a step brought."""

    events: list[Event]  # In order: an id may end and return.
    is_over: bool
    state: Leaves | None


def is_game(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


class Game:
    """One environment. An agent whose mask allows nothing waits: it is not asked, and the environment gets a filler."""

    def __init__(self, env: "AECEnv | ParallelEnv", view: Callable[[AgentId], View]) -> None:
        self.env, self._view = env, view
        self.read_state: Callable[[Game], Leaves] | None = None
        self._unplayed: int | None = None  # The seed of the last reset, until its news is taken.
        self._live: dict[AgentId, Leaves] = {}  # Each one's latest observation.
        self._ended: set[AgentId] = set()
        self._idle: list[AgentId] = []

    def peek(self, seed: int | None) -> Mapping[AgentId, Columns]:
        """Resets, and gives each agent's `info`. A `reset` with that seed goes on from here."""
        self._unplayed = seed
        return self._reset(seed)

    def reset(self, seed: int | None) -> News:
        if seed is None or seed != self._unplayed:
            self._reset(seed)
        self._unplayed, self._live, self._ended = None, {}, set()
        return self._first_news()

    def step(self, actions: dict[AgentId, Nest]) -> News:
        """With an action for each agent that was asked for one."""
        for agent in self._idle:
            actions[agent] = self._view(agent).idle_action()
        return self._step(actions)

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        raise NotImplementedError

    def _first_news(self) -> News:
        raise NotImplementedError

    def _step(self, actions: dict[AgentId, Nest]) -> News:
        raise NotImplementedError

    def observations(self) -> Mapping[AgentId, Leaves]:
        """Of the agents that are there, or have just ended."""
        raise NotImplementedError

    def _event(self, agent: AgentId, obs: Nest, reward: object, terminated: bool, truncated: bool, info: Nest) -> Event:
        """For an agent that is live, or was until now. One that has no observation waits, or keeps its last."""
        view, info = self._view(agent), copied_info(info) if info else {}
        seen = None if obs is None else view.see(obs, info)
        if terminated or truncated:
            self._ended.add(agent)
            last = self._live.pop(agent, None)
            return Event(agent, _reward(agent, reward), seen or last, info, bool(terminated), bool(truncated))
        if seen is not None:
            self._ended.discard(agent)
            self._live[agent] = seen
            if view.must_wait(seen):
                self._idle.append(agent)
                seen = None
        return Event(agent, _reward(agent, reward), seen, info)

    def _state(self) -> Leaves | None:
        return None if self.read_state is None else self.read_state(self)


class ParallelGame(Game):
    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(each, Mapping) for each in result)):
            raise DataError("A parallel environment's reset() must return (observations, infos), each by agent.")
        self._start = result
        return result[1]

    def _first_news(self) -> News:
        return self._news(self._start[0], {}, {}, {}, self._start[1])

    def _step(self, actions: dict[AgentId, Nest]) -> News:
        result = self.env.step(actions)
        if len(result) != 5 or not all(isinstance(each, Mapping) for each in result):
            raise DataError(
                "A parallel environment's step() must return (observations, rewards, terminations, truncations, "
                "infos), each by agent."
            )
        return self._news(*result)

    def _news(self, obs: Nest, rewards: Nest, terminations: Nest, truncations: Nest, infos: Nest) -> News:
        present, events, self._idle = dict.fromkeys(self.env.agents), [], []
        for agent in {**self._live, **present, **rewards}:
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            is_here, reward = agent in present, rewards.get(agent, 0.0)
            if agent in self._live or (is_here and not (agent in self._ended and (terminated or truncated))):
                truncated = truncated or not (is_here or terminated)  # It left, and nothing says that its value is 0.
                events.append(self._event(agent, obs.get(agent), reward, terminated, truncated, infos.get(agent)))
            elif reward:
                events.append(Event(agent, _reward(agent, reward), None, {}))
            if is_here and agent in self._ended:  # Some environments keep an agent, and its action, to the last.
                self._idle.append(agent)
        self._just_ended = {each.agent: each.obs for each in events if each.obs and each.agent in self._ended}
        return News(events, self._ended.issuperset(present), self._state())

    def observations(self) -> Mapping[AgentId, Leaves]:
        return self._just_ended | self._live


class TurnGame(Game):
    """A step is a live agent's move. The empty moves with which ended agents leave are made here."""

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        self.env.reset() if seed is None else self.env.reset(seed=seed)
        return self.env.infos

    def _step(self, actions: dict[AgentId, Nest]) -> News:
        self.env.step(actions[self._mover])
        return self._first_news()

    def _first_news(self) -> News:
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
        for agent in [each for each in self._live if each not in present]:  # Removed with no last turn.
            terminated = env.terminations.get(agent, False)
            events.append(self._event(agent, None, env.rewards.get(agent, 0.0), terminated, not terminated, None))
        self._ended.intersection_update(present)
        return News(events, not present, state)

    def observations(self) -> Mapping[AgentId, Leaves]:
        env = self.env
        raw = {agent: env.observe(agent) for agent in env.agents}
        return {agent: self._view(agent).see(obs, {}) for agent, obs in raw.items() if obs is not None}


class Games:
    """N copies of a PettingZoo environment. `prepare` must come first."""

    def __init__(self, envs: "list[AECEnv | ParallelEnv]", owned: bool, max_lengths: Mapping[str, int]) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ConfigError("The environment's callable returns the same object twice. Make a new one each time.")
        self.envs, self.num_envs, self.owned = envs, len(envs), owned
        kind = TurnGame if isinstance(envs[0], sys.modules["pettingzoo"].AECEnv) else ParallelGame
        self.games: list[Game] = [kind(env, self.view) for env in envs]
        self.state_space: gymnasium.Space | None = None
        self._max_lengths = max_lengths
        self._views: dict[AgentId, View] = {}

    def prepare(self, seed: int | None, mask_from_info: bool | None, with_state: bool) -> None:
        """Looks at the first environment's first episode, for what only that shows: masks in `info`, and the state."""
        env, infos = self.envs[0], self.games[0].peek(seed)
        self.lists_its_agents = hasattr(env, "possible_agents")
        self.agents: list[AgentId] = list(env.possible_agents if self.lists_its_agents else env.agents)
        if not self.agents:
            raise ConfigError("The environment has no agents. List them in its possible_agents.")
        is_shown = any(isinstance(info, Mapping) and info.get(MASK_KEY) is not None for info in infos.values())
        is_needed = not all(has_mask(env.observation_space(agent)) for agent in self.agents)
        self.has_masks_in_info = is_needed and (is_shown if mask_from_info is None else mask_from_info)
        if self.has_masks_in_info and not is_shown:
            raise DataError(f"action_mask_from_info is set, but no agent's first info has an {MASK_KEY!r}.")
        if with_state:
            self.state_space, read = self._state_reader()
            for game in self.games:
                game.read_state = read

    def view(self, agent: AgentId) -> View:
        if (view := self._views.get(agent)) is None:
            # A generated agent may be known only to the copy that it has joined.
            env = next((each for each in self.envs if agent in getattr(each, "agents", ())), self.envs[0])
            given = env.observation_space(agent), env.action_space(agent)
            if not self.lists_its_agents and len(self._views) > _MOST_VIEWS:
                self._views.clear()
            view = self._views[agent] = View(agent, given, self.has_masks_in_info, self._max_lengths)
        return view

    def _state_reader(self) -> tuple[gymnasium.Space, Callable[[Game], Leaves]]:
        env = self.envs[0]
        try:
            example = env.state()
        except NotImplementedError:
            if not self.lists_its_agents:
                raise ConfigError(
                    "centralized_critic needs the environment's state(), or its possible_agents."
                ) from None
            everybody = AllObservations({agent: self.view(agent) for agent in self.agents})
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
