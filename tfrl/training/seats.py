"""`Seats`: lets a loop that was written for one policy serve several, by giving each attributes of its own."""

import contextlib
import copy
from collections.abc import Iterator

from tfrl.nests import Columns
from tfrl.replay.buffer import ReplayBuffer


class Seats:
    """`namespace` is an algorithm's. What it gains while a policy is seated belongs to that policy.

    Between times the first seat stays, so that a subclass finds its attributes, under those of `lobby`. The names
    in `hidden` are then absent.
    """

    def __init__(self, namespace: Columns) -> None:
        self._namespace = namespace
        self._own: dict[str, Columns] = {}
        self._blank_replays: dict[str, ReplayBuffer] = {}
        self.lobby: Columns = {}
        self.hidden: set[str] = set()
        self.seated: str | None = None

    def add(self, policy_id: str, attributes: Columns) -> None:
        self._own[policy_id] = attributes | copy.deepcopy(self._blank_replays)

    @contextlib.contextmanager
    def seating(self, policy_id: str) -> Iterator[None]:
        outer = self.seated
        self._switch(policy_id)
        known = set(self._namespace)
        try:
            yield
        finally:
            self._own[policy_id].update(dict.fromkeys(self._namespace.keys() - known))
            self._switch(outer)

    def adopt_replays(self) -> None:
        """Gives each policy a replay of its own for any that a subclass has made in its `__init__`."""
        first, *others = self._own.values()
        for name, value in self._namespace.items():
            if isinstance(value, ReplayBuffer) and name not in first:
                first[name] = value
                self._blank_replays[name] = copy.deepcopy(value)
                for own in others:
                    own[name] = copy.deepcopy(value)

    def _switch(self, policy_id: str | None) -> None:
        namespace, first = self._namespace, next(iter(self._own.values()))
        leaving = first if self.seated is None else self._own[self.seated]
        for name in [*leaving]:
            if self.seated is None and name in self.lobby:
                self.lobby[name] = namespace.pop(name, self.lobby[name])
            elif name in namespace:
                leaving[name] = namespace.pop(name)
        self.seated = policy_id
        if policy_id is None:
            namespace.update({name: value for name, value in first.items() if name not in self.hidden} | self.lobby)
        else:
            namespace.update(self._own[policy_id])
