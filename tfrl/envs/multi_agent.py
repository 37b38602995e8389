"""PettingZoo's parallel and turn-based environments (Terry et al. 2021, arXiv:2009.14471), behind one interface."""

import abc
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
from tfrl.spaces import MASK_KEY, Leaves, lists
from tfrl.spaces.checks import SpaceChecker
from tfrl.spaces.masks import has_mask, num_choices

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

AgentId: TypeAlias = Hashable
_ALL = "__all__"  # As in RLlib, the key of a flag that holds for every agent.
_MOVES_AUDITED = 100
_MOST_VIEWS = 10_000  # Bounds the cache of views, where an environment keeps making up new ids.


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


def is_pettingzoo_env(env: object) -> bool:
    """Whether `env` is an `AECEnv` or a `ParallelEnv`. It does not import PettingZoo, which is optional."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


class PettingZooAdapter(abc.ABC):
    """Steps one PettingZoo environment. An agent whose mask allows nothing waits, and the environment gets a filler.

    Args:
        env: The environment.
        view: Gives the `AgentView` of an agent.
    """

    _is_parallel = False

    def __init__(self, env: "AECEnv | ParallelEnv", view: Callable[[AgentId], AgentView]) -> None:
        self.env, self._view = env, view
        self._possible = set(getattr(env, "possible_agents", ()))
        self.read_state: Callable[[PettingZooAdapter], Leaves] | None = None
        self._peeked_seed: int | None = None  # The seed of a `peek` that no `reset` has used yet.
        self._live: dict[AgentId, Leaves] = {}  # The latest observation of each agent that has not ended.
        self._ended: set[AgentId] = set()
        self._idle: list[AgentId] = []  # The agents that get a filler in the next step.

    def peek(self, seed: int | None) -> Mapping[AgentId, Columns]:
        """Resets early, and returns each agent's `info`. The next `reset` with the same `seed` reuses that episode."""
        self._peeked_seed = seed
        return self._reset(seed)

    def reset(self, seed: int | None) -> MultiAgentStep:
        """Starts an episode, under `seed` if it is not None."""
        if seed is None or seed != self._peeked_seed:
            self._reset(seed)
        self._peeked_seed, self._live, self._ended = None, {}, set()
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
            last = self._live.pop(agent, None)
            return AgentStep(agent, _reward(agent, reward), observed or last, info, bool(terminated), bool(truncated))
        if observed is not None:
            self._ended.discard(agent)
            self._live[agent] = observed
            # PettingZoo's `turn_based_aec_to_parallel` names the one agent whose action counts.
            if view.must_wait(observed) or (info and self._is_parallel and info.get("active_agent", agent) != agent):
                self._idle.append(agent)
                observed = None
        return AgentStep(agent, _reward(agent, reward), observed, info)

    def _state(self) -> Leaves | None:
        return None if self.read_state is None else self.read_state(self)


class ParallelEnvAdapter(PettingZooAdapter):
    """Steps a `ParallelEnv`, in which all agents act at once."""

    _is_parallel = True

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(each, Mapping) for each in result)):
            raise DataError("A parallel environment's reset() must return (observations, infos), each by agent.")
        self._start = result
        return result[1]

    def _observe(self) -> MultiAgentStep:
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
        for agent in {**self._live, **present, **rewards}:
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if not (terminated or truncated):
                terminated, truncated = for_all
            is_here, reward = agent in present, rewards.get(agent, 0.0)
            if agent in self._live or (is_here and not (agent in self._ended and (terminated or truncated))):
                truncated = truncated or not (is_here or terminated)  # It left, and nothing says that its value is 0.
                events.append(self._agent_step(agent, obs.get(agent), reward, terminated, truncated, infos.get(agent)))
            elif reward:
                events.append(AgentStep(agent, _reward(agent, reward), None, {}))
            if is_here and agent in self._ended:  # Some environments keep an agent, and its action, to the last.
                self._idle.append(agent)
        self._just_ended = {each.agent: each.obs for each in events if each.obs and each.agent in self._ended}
        return MultiAgentStep(events, self._ended.issuperset(present), self._state())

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

    _moves_to_audit = _MOVES_AUDITED

    def _reset(self, seed: int | None) -> Mapping[AgentId, Columns]:
        self.env.reset() if seed is None else self.env.reset(seed=seed)
        self._expected_rewards = dict(self.env.rewards)
        return self.env.infos

    def _step(self, actions: dict[AgentId, Nest]) -> MultiAgentStep:
        self.env.step(actions[self._mover])
        if not self._moves_to_audit:
            return self._observe()
        self._expected_rewards[self._mover] = 0
        for agent, reward in self.env.rewards.items():
            self._expected_rewards[agent] = self._expected_rewards.get(agent, 0) + reward
        return self._audited(self._observe())

    def _audited(self, step: MultiAgentStep) -> MultiAgentStep:
        """Warns if `last()` and `rewards` disagree in the first moves. Environments often update only one of them."""
        self._moves_to_audit -= 1
        for event in step.events:
            expected = as_reward(self._expected_rewards.pop(event.agent, 0))
            if self._moves_to_audit and not math.isclose(event.reward, expected, rel_tol=1e-4, abs_tol=1e-6):
                self._moves_to_audit = 0
                warnings.warn(
                    f"env.last() gives {event.agent!r} a reward of {event.reward:g}, which is learned from, but its "
                    f"env.rewards since its move add up to {expected:g}. Each step must zero the mover's "
                    "_cumulative_rewards, set all rewards anew, and call _accumulate_rewards().",
                    stacklevel=2,
                )
        return step

    def _observe(self) -> MultiAgentStep:
        """Removes the agents that have ended, until it is a live agent's turn or the episode is over."""
        env, events, state, self._idle = self.env, [], self._state(), []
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
        try:
            example = env.state()
        except NotImplementedError:
            if not self.lists_its_agents:
                raise ConfigError(
                    "centralized_critic needs the environment's state(), or its possible_agents."
                ) from None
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


def _reward(agent: AgentId, given: object) -> float:
    reward = as_reward(given)
    if not math.isfinite(reward):
        raise DataError(f"The reward of {agent!r} is {reward}: it must be finite, not NaN or infinite.")
    return reward
