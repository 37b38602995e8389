"""PettingZoo's parallel and turn-based environments (Terry et al. 2021, arXiv:2009.14471), behind one interface."""

import abc
import itertools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfrl.envs.agent_views import AgentId, AgentView
from tfrl.envs.stepping import as_reward, copied_info
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import Leaves

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

_ALL = "__all__"  # As in RLlib, the key of a flag that holds for every agent.
_REWARDS_AUDITED = 100


class AgentStep(NamedTuple):
    """What one agent gets from a reset or a step. With an observation it must now act, unless it has ended."""

    agent: AgentId
    reward: float
    obs: Leaves | None
    info: Columns
    terminated: bool = False
    truncated: bool = False


class MultiAgentStep(NamedTuple):
    """The result of a reset or a step of one environment."""

    events: list[AgentStep]  # In order, since an id may end and then return.
    is_over: bool
    state: Leaves | None  # For a centralised critic.


class PettingZooAdapter(abc.ABC):
    """Steps one PettingZoo environment. An agent whose mask allows nothing waits, and the environment gets a filler.

    Args:
        env: The environment.
        view: Gives the `AgentView` of an agent.
    """

    def __init__(self, env: "AECEnv | ParallelEnv", view: Callable[[AgentId], AgentView]) -> None:
        self.env, self._view = env, view
        self._possible = set(getattr(env, "possible_agents", ()))
        self.read_state: Callable[[PettingZooAdapter], Leaves] | None = None
        self._peeked_seed: int | None = None  # The seed of a `peek` that no `reset` has used yet.
        self._live: dict[AgentId, Leaves] = {}  # The latest observation of each agent that has not ended.
        self._ended: set[AgentId] = set()
        self._idle: list[AgentId] = []  # The agents that get a filler in the next step.
        self._last_state: Leaves | None = None

    def peek(self, seed: int | None) -> Mapping[AgentId, Columns]:
        """Resets early, and returns each agent's `info`. The next `reset` with the same `seed` reuses that episode."""
        self._peeked_seed = seed
        return self._reset(seed)

    def reset(self, seed: int | None) -> MultiAgentStep:
        """Starts an episode, under `seed` if it is not None."""
        if seed is None or seed != self._peeked_seed:
            self._reset(seed)
        self._peeked_seed, self._live, self._ended, self._last_state = None, {}, set(), None
        self._has_lost_agent = False
        return self._observe()

    def step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        """Takes `actions`, which has one for each agent that the last step asked to act."""
        for agent in self._idle:
            actions[agent] = self._view(agent).idle_action()
        return self._step(actions)

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        """Resets the environment, and returns each agent's `info`."""

    @abc.abstractmethod
    def _observe(self) -> MultiAgentStep:
        """What the agents are told after `_reset`."""

    @abc.abstractmethod
    def _step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        """Steps the environment. `actions` includes the fillers."""

    @abc.abstractmethod
    def observations(self) -> Mapping[AgentId, Leaves]:
        """The observations of the agents that are present, or have just ended."""

    def _agent_step(
        self, agent: AgentId, obs: Nest, reward: object, terminated: bool, truncated: bool, info: Nest
    ) -> AgentStep:
        """Updates the record of an agent that is or was live. Without an observation it waits, or ends on its last."""
        view, info = self._view(agent), copied_info(info) if info else {}
        observed = None if obs is None else view.observe(obs, info)
        if terminated or truncated:
            self._ended.add(agent)
            self._has_lost_agent = True
            last = self._live.pop(agent, None)
            return AgentStep(agent, _reward(agent, reward), observed or last, info, bool(terminated), bool(truncated))
        if observed is not None:
            self._ended.discard(agent)
            self._live[agent] = observed
            if self._must_wait(agent, observed, info):
                self._idle.append(agent)
                observed = None
        return AgentStep(agent, _reward(agent, reward), observed, info)

    def _must_wait(self, agent: AgentId, obs: Leaves, info: Columns) -> bool:
        return self._view(agent).must_wait(obs)

    def _state(self, is_over: bool) -> Leaves | None:
        """The global state. Many a `state()` fails once an agent is gone, and then the last one stands in for it."""
        if self.read_state is None:
            return None
        try:
            self._last_state = self.read_state(self)
        except Exception as error:
            # While the game goes on, a state that does not fit its space is a fault like any other.
            is_excused = is_over or (self._has_lost_agent and not isinstance(error, DataError))
            if self._last_state is None or not is_excused:
                raise
        return self._last_state


class ParallelEnvAdapter(PettingZooAdapter):
    """Steps a `ParallelEnv`, in which all agents act at once.

    An agent that is flagged as ended but stays in `agents` may be starting a new life, or be kept there to the last.
    Only the next step tells, so its policy acts either way, and that move makes a row if the agent did play on.
    """

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(each, Mapping) for each in result)):
            raise DataError("A parallel environment's reset() must return (observations, infos), each by agent.")
        self._start = result
        return result[1]

    def _observe(self) -> MultiAgentStep:
        self._in_doubt: dict[AgentId, AgentStep] = {}  # The latest end of each such agent, and what it then acted on.
        self._revived: set[AgentId] = set()  # Those that have played on in this episode.
        return self._as_step(self._start[0], {}, {}, {}, self._start[1])

    def _step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        result = self.env.step(actions)
        if len(result) != 5 or not all(isinstance(each, Mapping) for each in result):
            raise DataError(
                "A parallel environment's step() must return (observations, rewards, terminations, truncations, "
                "infos), each by agent."
            )
        return self._as_step(*result)

    def _as_step(self, obs: Nest, rewards: Nest, terminations: Nest, truncations: Nest, infos: Nest) -> MultiAgentStep:
        present, events, self._idle = dict.fromkeys(self.env.agents), [], []
        self._check_keys(obs, rewards, present, terminations)
        for_all = terminations.get(_ALL, False), truncations.get(_ALL, False)
        in_doubt, self._in_doubt = self._in_doubt, {}
        for agent in {**self._live, **in_doubt, **present, **rewards}:
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if not (terminated or truncated):
                terminated, truncated = for_all
            is_here, reward, info = agent in present, rewards.get(agent, 0.0), infos.get(agent)
            goes_on = is_here and not (terminated or truncated)
            end = in_doubt.get(agent)
            if end is not None and end.obs is not None and self._has_played(end, goes_on, obs.get(agent), reward, info):
                self._revived.add(agent)
                self._ended.remove(agent)
                self._live[agent], end = end.obs, None
            if end is not None:  # An end with no observation makes no row.
                events.append(end._replace(reward=_reward(agent, reward), obs=None))
            elif agent in self._live or goes_on or (is_here and agent not in self._ended):
                truncated = truncated or not (is_here or terminated)  # It left, and nothing says that its value is 0.
                events.append(self._agent_step(agent, obs.get(agent), reward, terminated, truncated, info))
            elif reward:
                events.append(AgentStep(agent, _reward(agent, reward), None, {}))
        self._just_ended = {each.agent: each.obs for each in events if each.obs and each.agent in self._ended}
        if not (is_over := self._ended.issuperset(present)):
            events += self._turns_of_ended([agent for agent in present if agent in self._ended], events, obs, infos)
        return MultiAgentStep(events, is_over, self._state(is_over))

    def _turns_of_ended(
        self, agents: list[AgentId], events: list[AgentStep], obs: Nest, infos: Nest
    ) -> list[AgentStep]:
        """Asks those to act that have ended but are still listed, if they see anything and have a choice."""
        turns = []
        for agent in agents:
            info = copied_info(infos.get(agent) or {})
            seen = None if obs.get(agent) is None else self._view(agent).observe(obs[agent], info)
            if seen is None or self._must_wait(agent, seen, info):
                self._idle.append(agent)
                continue
            end = next((each for each in events if each.agent == agent), AgentStep(agent, 0.0, None, {}))
            self._in_doubt[agent] = end._replace(obs=seen, terminated=not end.truncated)
            turns.append(AgentStep(agent, 0.0, seen, end.info))
        return turns

    def _has_played(self, end: AgentStep, goes_on: bool, obs: Nest, reward: object, info: Nest) -> bool:
        """Whether an agent lived in the step after its `end`. A second flag is a life of one step, or the same end."""
        if goes_on or end.agent not in self._revived or obs is None:
            return goes_on
        seen = self._view(end.agent).observe(obs, info or {})
        return _reward(end.agent, reward) != 0 or not all(map(np.array_equal, seen, end.obs or ()))

    def _must_wait(self, agent: AgentId, obs: Leaves, info: Columns) -> bool:
        # PettingZoo's `turn_based_aec_to_parallel` names the one agent whose action counts.
        return super()._must_wait(agent, obs, info) or info.get("active_agent", agent) != agent

    def _check_keys(self, obs: Nest, rewards: Nest, present: Nest, flagged: Nest) -> None:
        """Refuses a reward or an observation under a key that is no agent, since it would reach no policy."""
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
    """Steps a turn-based `AECEnv`, one live agent's move at a time. Ended agents get their `step(None)` here."""

    _rewards_to_audit = _REWARDS_AUDITED

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        self.env.reset() if seed is None else self.env.reset(seed=seed)
        self._expected_rewards = dict(self.env.rewards)
        return self.env.infos

    def _step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        self.env.step(actions[self._mover])
        if self._rewards_to_audit <= 0:
            return self._observe()
        self._expected_rewards[self._mover] = 0
        for agent, reward in self.env.rewards.items():
            self._expected_rewards[agent] = self._expected_rewards.get(agent, 0) + reward
        return self._audited(self._observe())

    def _audited(self, step: MultiAgentStep) -> MultiAgentStep:
        """Refuses first rewards on which `last()` and `rewards` disagree. Nothing says which of them was meant."""
        for event in step.events:
            expected = as_reward(self._expected_rewards.pop(event.agent, 0))
            if not math.isclose(event.reward, expected, rel_tol=1e-4, abs_tol=1e-6):
                raise DataError(
                    f"env.last() gives {event.agent!r} a reward of {event.reward:g}, but its env.rewards since its "
                    f"move add up to {expected:g}. Each step must zero the mover's _cumulative_rewards, set all "
                    "rewards anew, and call _accumulate_rewards()."
                )
            self._rewards_to_audit -= expected != 0
        return step

    def _observe(self) -> MultiAgentStep:
        """Removes the agents that have ended, until it is a live agent's turn or the episode is over."""
        env, events, state, self._idle = self.env, [], None, []
        if self.read_state is not None:  # Before any agent is removed.
            ends = [env.terminations.get(agent) or env.truncations.get(agent) for agent in env.agents]
            self._has_lost_agent |= any(ends) or not self._live.keys() <= set(env.agents)
            state = self._state(all(ends))
        left_again: set[AgentId] = set()
        # Attributes are read once each: a read through PettingZoo's wrappers costs a twentieth of a move.
        while present := env.agents:
            agent = self._mover = env.agent_selection
            # The reward is all that has reached it since its last move.
            obs, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                if obs is None:
                    raise DataError(f"It is the turn of {agent!r}, but the environment gives it no observation.")
                events.append(self._agent_step(agent, obs, reward, False, False, info))
                break
            if agent not in self._ended:
                events.append(self._agent_step(agent, obs, reward, terminated, truncated, info))
            elif agent in left_again:
                raise DataError(f"{agent!r} has ended, but step(None) neither removes it nor passes the turn on.")
            else:
                left_again.add(agent)
            env.step(None)
        for agent in list(itertools.filterfalse(present.__contains__, self._live)):  # Removed with no last turn.
            terminated = env.terminations.get(agent, False)
            reward = env._cumulative_rewards.get(agent, 0.0)  # noqa: SLF001  Despite its name, part of the API.
            events.append(self._agent_step(agent, None, reward, terminated, not terminated, None))
        self._ended.intersection_update(present)
        return MultiAgentStep(events, not present, state)

    def observations(self) -> Mapping[AgentId, Leaves]:
        env = self.env
        raw = {agent: env.observe(agent) for agent in env.agents}
        return {agent: self._view(agent).observe(obs, {}) for agent, obs in raw.items() if obs is not None}


def _reward(agent: AgentId, given: object) -> float:
    reward = as_reward(given)
    if not math.isfinite(reward):
        raise DataError(f"The reward of {agent!r} is {reward}: it must be finite, not NaN or infinite.")
    return reward
