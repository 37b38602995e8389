"""Which policy plays which agent."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfrl.envs.agent_views import AgentId
from tfrl.errors import ConfigError

BY_SPACES = "(the first policy with its spaces)"


class EpisodeMapping(NamedTuple):
    """Which policy plays each agent in one episode that has yet to begin."""

    number: int
    policy_of: Callable[[AgentId], str]


@dataclasses.dataclass(frozen=True)
class PolicyMapping:
    """Maps agents to policies, by a function of the agent and the episode's number, a dict, or one id for all."""

    rule: Callable[[AgentId, int], str] | Mapping[AgentId, str | Exception] | str
    goes_by_spaces: bool = False  # An agent that a dict lacks gets `BY_SPACES`.

    def policy_of(self, agent: AgentId, episode: int) -> str:
        if isinstance(self.rule, str):
            return self.rule
        if callable(self.rule):
            return self.rule(agent, episode)
        if agent not in self.rule and self.goes_by_spaces:
            return BY_SPACES
        if agent not in self.rule:
            raise ConfigError(f"policy_mapping_fn names no policy for {agent!r}. It knows {list(self.rule)}.")
        if isinstance(found := self.rule[agent], Exception):
            raise found
        return found

    def lazily(self, first: int = 0) -> "MappingSchedule":
        """A schedule for this process, from episode `first` on. A function is asked as each episode begins."""
        return MappingSchedule(range(first, sys.maxsize), [self])

    def ahead(self, numbers: range, agents: Sequence[AgentId]) -> "MappingSchedule":
        """A schedule for another process. A function is asked now, since it may read this process's variables."""
        if not callable(self.rule):
            return MappingSchedule(numbers, [self])

        def answer(agent: AgentId, number: int) -> str | Exception:
            try:
                return self.policy_of(agent, number)
            except Exception as error:  # Only a fault if that agent comes to play that episode.
                return error

        known: dict[tuple[str | Exception, ...], PolicyMapping] = {}  # Episodes that are alike share one.
        answers = (tuple(answer(agent, number) for agent in agents) for number in numbers)
        return MappingSchedule(
            numbers, [known.setdefault(each, PolicyMapping(dict(zip(agents, each, strict=True)))) for each in answers]
        )


class MappingSchedule(NamedTuple):
    """The mappings of as many episodes as a runner could begin in one sample."""

    numbers: range
    mappings: list[PolicyMapping]  # One for each, or one for all.

    def episodes(self) -> Iterator[EpisodeMapping]:
        for number, mapping in zip(self.numbers, itertools.cycle(self.mappings)):
            yield EpisodeMapping(number, functools.partial(mapping.policy_of, episode=number))
