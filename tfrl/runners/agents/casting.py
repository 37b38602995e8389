"""Which policy plays which agent."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfrl.envs.views import AgentId
from tfrl.errors import ConfigError

BY_SPACES = "(the first policy with its spaces)"


class Cast(NamedTuple):
    """An episode that has yet to begin."""

    number: int
    policy_of: Callable[[AgentId], str]


@dataclasses.dataclass(frozen=True)
class Casting:
    """`rule` is a function of the agent and the episode's number, a dict by agent, or the one policy of all."""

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

    def casts(self, numbers: Iterable[int]) -> Iterator[Cast]:
        return (Cast(number, functools.partial(self.policy_of, episode=number)) for number in numbers)

    def ahead(self, numbers: range, agents: Sequence[AgentId]) -> "Schedule":
        """For another process. A function is asked here, since it may read what changes here, such as a pool."""
        if not callable(self.rule):
            return Schedule(numbers, [self])

        def answer(agent: AgentId, number: int) -> str | Exception:
            try:
                return self.policy_of(agent, number)
            except Exception as error:  # Only a fault if that agent comes to play that episode.
                return error

        known: dict[tuple[str | Exception, ...], Casting] = {}  # Episodes that are alike share one.
        answers = (tuple(answer(agent, number) for agent in agents) for number in numbers)
        return Schedule(
            numbers, [known.setdefault(each, Casting(dict(zip(agents, each, strict=True)))) for each in answers]
        )


class Schedule(NamedTuple):
    """As many episodes as a remote runner could begin in one sample."""

    numbers: range
    castings: list[Casting]  # One for each, or one for all.

    def casts(self) -> Iterator[Cast]:
        for number, casting in zip(self.numbers, itertools.cycle(self.castings)):
            yield from casting.casts([number])
