"""`MultiAgentCollector`: follows each agent from turn to turn, and so turns a game into rows."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfrl import nests, spaces
from tfrl.envs.agent_stepping import MultiAgentStep
from tfrl.envs.agent_views import AgentId, AgentView
from tfrl.envs.multi_agent import MultiAgentEnvs
from tfrl.envs.stepping import each_row, stacked
from tfrl.errors import ConfigError, DataError, UnsupportedSpaceError, suggest
from tfrl.graph.numpy_function import SplitFunction
from tfrl.nests import Columns, Nest
from tfrl.policy.actor import Actor
from tfrl.policy.policy import Policy
from tfrl.policy.random_policy import RandomPolicy
from tfrl.runners.collector import Collector
from tfrl.runners.episodes import Episode, shares
from tfrl.runners.multi_agent.mapping import BY_SPACES, EpisodeMapping, MappingSchedule
from tfrl.runners.multi_agent.rows import Move, PolicyRows, RowRecorder
from tfrl.spaces import Leaves


@dataclasses.dataclass(slots=True)
class Trajectory:
    """One agent, from its first turn to its end."""

    agent: AgentId
    policy_id: str
    env: int
    slot: int
    obs: Leaves
    state: Leaves | None
    carry: Leaves | None = None  # None until it has acted.
    move: Move | None = None  # Its last, while that waits to become a row.
    reward: float = 0.0  # Since that move.


class Acting:
    """Chooses one policy's actions during one sample, of about `num_steps` steps of `num_envs` environments."""

    def __init__(self, actor: Actor, explore: bool, num_envs: int, num_steps: int, first_carry: Nest) -> None:
        self._actor, self._explore, self._num_envs, self._num_steps = actor, explore, num_envs, num_steps
        self._carry_nest, self._first_carry = first_carry, nests.flatten(first_carry)
        self._steppers: dict[int, SplitFunction] = {}

    def __call__(self, turns: list[Trajectory]) -> list[Nest]:
        """Gives the actions of all the agents whose turn it is, from one call of the policy."""
        # Each size of batch is traced anew, so the first turn is repeated up to one of a few sizes.
        size = self._num_envs << ((len(turns) - 1) // self._num_envs).bit_length()
        filled = turns + turns[:1] * (size - len(turns))
        obs, carry = self._observations(filled), self._carry_nest
        if self._first_carry:
            parts = zip(*(each.carry or self._first_carry for each in filled), strict=True)
            carry = nests.unflatten_as(carry, [np.array(part) for part in parts])
        if size not in self._steppers:
            self._steppers[size] = self._actor.stepper(self._explore, obs, carry, self._num_steps, waits=False)
        starts = np.array([each.carry is None for each in filled])
        (actions, carry), packed = self._steppers[size].call(obs, carry, starts)
        call, carried = {"actions": actions, "packed": packed}, nests.flatten(carry)
        for place, each in enumerate(turns):
            each.move, each.reward = (each.obs, each.state, call, place), 0.0
            each.carry = tuple([leaf[place] for leaf in carried]) if carried else ()
        return each_row(actions)[: len(turns)]

    def _observations(self, turns: list[Trajectory]) -> Nest:
        codec = self._actor.codec
        try:
            return codec.check_obs(stacked(codec.observation_space, [each.obs for each in turns]))
        except DataError:
            for each in turns:  # To say whose it is.
                codec.check_obs(stacked(codec.observation_space, [each.obs]), f"The observation of {each.agent!r}")
            raise


class MultiAgentRollout(NamedTuple):
    """What a `MultiAgentCollector` gives."""

    parts: dict[str, PolicyRows]  # Of each recorded policy that completed a row.
    steps: int
    episodes: list[Episode]  # Those that ended.
    restarted: bool  # The environments were reset first, so no trajectory goes on from the last sample.
    playing: set[str]  # The policies that had an agent.
    num_begun: int  # Episodes.


@dataclasses.dataclass
class _Episode:
    """An episode in progress."""

    mapping: EpisodeMapping
    trajectories: dict[AgentId, Trajectory] = dataclasses.field(default_factory=dict)
    turns: list[Trajectory] = dataclasses.field(default_factory=list)  # Of those that must act now.
    returns: dict[AgentId, float] = dataclasses.field(default_factory=dict)
    policy_ids: dict[AgentId, str] = dataclasses.field(default_factory=dict)
    infos: dict[AgentId, Columns] = dataclasses.field(default_factory=dict)
    length: int = 0
    terminated: bool = False  # Of the agent that ended last.


@dataclasses.dataclass
class _MultiAgentRecord:
    """One sample, while it is taken."""

    upcoming: Iterator[EpisodeMapping]
    rows: dict[str, RowRecorder]
    num_steps: int  # Expected of each environment.
    longest: float = math.inf
    on_info: Callable[[str, Columns], None] | None = None  # Gets a policy's id, and the outcome of a move of its.
    actings: dict[str, Acting] = dataclasses.field(default_factory=dict)
    episodes: list[Episode] = dataclasses.field(default_factory=list)
    steps: int = 0
    num_begun: int = 0


class MultiAgentCollector(Collector):
    """Plays a PettingZoo environment with several policies, and records the rows of each.

    `policies` may gain entries between samples. An episode begins only when its first step is due.
    """

    def __init__(
        self, policies: Mapping[str, Policy], envs: MultiAgentEnvs, seed: int | None, explore: bool = True
    ) -> None:
        self.policies, self.envs, self._explore = policies, envs, explore
        self._plays: list[_Episode | None] | None = None  # None: all must begin anew.
        self._seeds: list[int | None] = []
        self._first_carries: dict[str, Nest] = {}
        self._fitting: set[tuple[int, str]] = set()
        self.restart(seed)

    def restart(self, seed: int | None = None) -> None:
        self._plays = None
        if seed is not None or not self._seeds:
            self._seeds = [None if seed is None else seed + index for index in range(self.envs.num_envs)]

    def play_steps(self, num_steps: int, schedule: MappingSchedule, recorded: Iterable[str] = ()) -> MultiAgentRollout:
        """Takes `num_steps` steps in each environment. Only the `recorded` policies get rows."""
        record = _MultiAgentRecord(schedule.episodes(), {each: RowRecorder() for each in recorded}, num_steps)
        return self._sample(record, itertools.repeat(range(self.envs.num_envs), num_steps))

    def play_episodes(
        self,
        count: int,
        schedule: MappingSchedule,
        recorded: Iterable[str] = (),
        longest: float = math.inf,
        on_info: Callable[[str, Columns], None] | None = None,
    ) -> MultiAgentRollout:
        """Plays exactly `count` whole episodes, cut at `longest` steps."""
        if any(self._plays or ()):
            self.restart()
        record = _MultiAgentRecord(schedule.episodes(), {each: RowRecorder() for each in recorded}, 1, longest, on_info)
        left = shares(count, self.envs.num_envs)

        def active() -> Iterator[list[int]]:
            while left.any():
                known = len(record.episodes)
                yield left.nonzero()[0].tolist()
                left[[each.env_index for each in record.episodes[known:]]] -= 1

        return self._sample(record, active())

    def _sample(self, record: _MultiAgentRecord, steps: Iterable[Iterable[int]]) -> MultiAgentRollout:
        restarted = self._plays is None
        plays: list[_Episode | None] = self._plays or [None] * self.envs.num_envs
        self._plays = None  # If anything below fails, the episodes cannot go on.
        playing = {each.policy_id for play in plays if play for each in play.trajectories.values()}
        for active in steps:
            self._step(plays, active, record)
        parts = {name: own.as_part(self.policies[name].codec) for name, own in record.rows.items() if own.values}
        self._plays = plays
        return MultiAgentRollout(
            parts, record.steps, record.episodes, restarted, playing | set(record.actings), record.num_begun
        )

    def _step(self, plays: list[_Episode | None], active: Iterable[int], record: _MultiAgentRecord) -> None:
        adapters, turns = self.envs.adapters, collections.defaultdict[str, list[Trajectory]](list)
        actions: dict[int, dict[AgentId, Nest]] = {}
        for env in active:
            if plays[env] is None:
                seed, self._seeds[env] = self._seeds[env], None
                record.num_begun += 1
                plays[env] = self._take_step(env, _Episode(next(record.upcoming)), adapters[env].reset(seed), record)
            if (play := plays[env]) is not None:
                actions[env] = {}
                for each in play.turns:
                    turns[each.policy_id].append(each)
        for policy_id, own in turns.items():
            acting = record.actings.get(policy_id) or self._acting(policy_id, record)
            for each, action in zip(own, acting(own), strict=True):
                actions[each.env][each.agent] = action
        for env, chosen in actions.items():
            play = plays[env]
            assert play is not None
            play.length += 1
            plays[env] = self._take_step(env, play, adapters[env].step(chosen), record)
        record.steps += len(actions)

    def _take_step(self, env: int, play: _Episode, step: MultiAgentStep, record: _MultiAgentRecord) -> _Episode | None:
        """Completes the rows that waited for this step's outcome. Gives the episode, unless it is over."""
        play.turns = []
        for event in step.events:
            agent, has_ended = event.agent, event.terminated or event.truncated
            if agent not in play.returns:
                play.returns[agent], play.policy_ids[agent] = 0.0, self._policy_of(agent, play.mapping)
            play.returns[agent] += event.reward
            play.infos[agent] = event.info
            if (trajectory := play.trajectories.get(agent)) is not None:
                trajectory.reward += event.reward
                if event.obs is not None and record.on_info is not None:
                    record.on_info(trajectory.policy_id, event.info)
                if event.obs is not None and (rows := record.rows.get(trajectory.policy_id)) is not None:
                    assert trajectory.move is not None
                    rows.add(env, trajectory.slot, trajectory.move, trajectory.reward, event, step.state)
            if has_ended:
                play.trajectories.pop(agent, None)
                play.terminated = play.terminated if event.obs is None else event.terminated
            elif event.obs is not None:
                trajectory = trajectory or self._open(env, play, agent, event.obs)
                trajectory.obs, trajectory.state = event.obs, step.state
                play.turns.append(trajectory)
        if not step.is_over and play.length < record.longest:
            return play
        mean, terminated = statistics.fmean(play.returns.values() or [0]), step.is_over and play.terminated
        record.episodes.append(Episode(mean, play.length, terminated, env, play.infos, play.returns, play.policy_ids))
        return None

    def _open(self, env: int, play: _Episode, agent: AgentId, obs: Leaves) -> Trajectory:
        policy_id = play.policy_ids[agent]
        taken = {each.slot for each in play.trajectories.values() if each.policy_id == policy_id}
        slot = next(each for each in itertools.count() if each not in taken)
        play.trajectories[agent] = trajectory = Trajectory(agent, policy_id, env, slot, obs, None)
        return trajectory

    def _policy_of(self, agent: AgentId, mapping: EpisodeMapping) -> str:
        policy_id, view = mapping.policy_of(agent), self.envs.view(agent)
        if policy_id == BY_SPACES:  # If none has them, the check below says so.
            policy_id = min(self.policies, key=lambda name: _misfit(view, self.policies[name]) is not None)
        if not isinstance(policy_id, str) or policy_id not in self.policies:
            raise ConfigError(
                f"policy_mapping_fn gives {policy_id!r} for {agent!r} in episode {mapping.number}, and there is no "
                f"such policy. {suggest(policy_id, self.policies)}"
            )
        if (id(view), policy_id) not in self._fitting:
            check_fit(agent, view, policy_id, self.policies[policy_id])
            self._fitting |= {(id(view), policy_id)} if self.envs.lists_its_agents else set()
        return policy_id

    def _acting(self, policy_id: str, record: _MultiAgentRecord) -> Acting:
        policy = self.policies[policy_id]
        actor, explore = policy.parts.actor, self._explore or isinstance(policy, RandomPolicy)
        if policy_id not in self._first_carries:
            self._first_carries[policy_id] = nests.map_leaves(lambda leaf: leaf[0], actor.first_carry(1))
        acting = Acting(actor, explore, self.envs.num_envs, record.num_steps, self._first_carries[policy_id])
        return record.actings.setdefault(policy_id, acting)

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        return self.envs.call(name, *args, **kwargs)

    def close(self) -> None:
        self.envs.close()


def check_fit(agent: AgentId, view: AgentView, policy_id: str, policy: Policy) -> None:
    if name := _misfit(view, policy):
        raise UnsupportedSpaceError(
            f"The {name} of {agent!r} is {getattr(view, name)}, but its policy {policy_id!r} has "
            f"{getattr(policy, name)}. Agents with different spaces need different policies."
        )


def _misfit(view: AgentView, policy: Policy) -> str | None:
    names = ("observation_space", "action_space")
    return next((name for name in names if not spaces.same(getattr(view, name), getattr(policy, name))), None)
