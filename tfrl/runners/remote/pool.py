"""`Pool`: a fixed number of Ray actors, of which any that dies, hangs or fails is replaced."""

import contextlib
import functools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from tfrl.envs.stepping import EnvError
from tfrl.errors import TfrlError
from tfrl.runners.remote.cluster import Connection, ray
from tfrl.runners.remote.host import Host

_CHECK_EVERY_S = 0.2  # The longest wait between looks at the clocks.
_PLACEMENT_S = 20.0  # An actor that waits this long for its CPUs shares those in use instead.
_START_S = 300.0  # Loading TensorFlow on a busy node is slow, and no sign of a hang.

_actor_class: Any = functools.cache(ray.remote)


class _Request(NamedTuple):
    ref: Any
    on_reply: Callable[[Any], object] | None
    may_fail: bool  # An exception from it gets the actor replaced. Otherwise it is the caller's.


class Member:
    """One actor, from its start to its end. Its replacement is a new `Member` with the same index."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.actor: Any = None
        self.cpus = 0.0
        self.is_placed = False  # Its process runs.
        self.is_ready = False  # It has been set up.
        self.failures = 0  # In a row, by those before it.
        self.follows_exception = False
        self.requests: deque[_Request] = deque()
        self.started_at = self.silent_since = time.monotonic()
        self.grace_s = 0.0

    def send(
        self, method: str, *args: Any, on_reply: Callable[[Any], object] | None = None, may_fail: bool = False
    ) -> None:
        """Calls a method of the hosted object. A later `poll` passes the result to `on_reply`."""
        self.expect(self.actor.call.remote(method, *args), on_reply, may_fail)

    def expect(self, ref: Any, on_reply: Callable[[Any], object] | None, may_fail: bool) -> None:
        if not self.requests:
            self.silent_since = time.monotonic()
        self.requests.append(_Request(ref, on_reply, may_fail))

    def note_progress(self, finished_episode: bool = True) -> None:
        """Resets the count of failures in a row. After an exception, that takes a finished episode."""
        if finished_episode or not self.follows_exception:
            self.failures = 0


M = TypeVar("M", bound=Member)


class Replacement(NamedTuple):
    old: Any
    new: Any
    reason: str


class Pool(Generic[M]):
    """Starts, asks and replaces actors; subclasses say what they host. There is no thread between calls."""

    noun: str
    host: type[Host]

    def __init__(self, connection: Connection, timeout_s: float, max_restarts: int) -> None:
        self.connection, self._timeout_s, self._max_restarts = connection, timeout_s, max_restarts
        self.members: list[M] = []
        self.has_given_up = False
        self._replaced: list[Replacement] = []

    def _new_member(self, index: int) -> M:
        raise NotImplementedError

    def _set_up(self, member: M) -> None:
        """Sends a new actor the requests that make it ready."""
        raise NotImplementedError

    def _strategy(self) -> Any:
        return "SPREAD"

    def _cpus(self, count: int) -> float:
        return 0

    def start(self, count: int) -> None:
        cpus = self._cpus(count)
        for index in range(count):
            self.members.append(self._new_member(index))
            self._launch(self.members[-1], cpus)

    def _launch(self, member: M, cpus: float) -> None:
        home = os.path.expanduser("~") if self.connection.is_private else None
        # Ray would keep a record of every request, which costs memory for as long as the run lasts.
        options = _actor_class(self.host).options(
            num_cpus=cpus, scheduling_strategy=self._strategy(), enable_task_events=False
        )
        member.actor, member.cpus = options.remote([os.path.abspath(each) for each in sys.path], home), cpus
        member.requests.clear()
        member.expect(member.actor.__ray_ready__.remote(), lambda _: setattr(member, "is_placed", True), True)
        self._set_up(member)

    def wait_until_ready(self) -> None:
        while not all(member.is_ready for member in self.members):
            self.poll(_CHECK_EVERY_S, for_all=False)

    def gather(
        self, send: Callable[[M, Callable[[Any], None]], object], indices: Iterable[int] | None = None
    ) -> list[Any]:
        """The replies to `send(member, on_reply)`, by index. A replacement is asked again."""
        self.connection.check_open()
        wanted = list(range(len(self.members)) if indices is None else indices)
        asked: dict[int, M] = {}
        replies: dict[int, Any] = {}
        while len(replies) < len(wanted):
            for index in wanted:
                member = self.members[index]
                if index not in replies and member.is_ready and asked.get(index) is not member:
                    asked[index] = member
                    send(member, functools.partial(replies.__setitem__, index))
            self.poll(_CHECK_EVERY_S, for_all=False)
        return [replies[index] for index in wanted]

    def poll(self, timeout_s: float, for_all: bool = True) -> None:
        """Waits up to `timeout_s` for all replies, or for the first. Hands them on, and replaces what failed."""
        self.connection.check_open()
        refs = [request.ref for member in self.members for request in member.requests]
        if not refs:
            return
        if not for_all:
            wait_for_any([self], timeout_s)
        done = set(ray.wait(refs, num_returns=len(refs), timeout=timeout_s if for_all else 0)[0])
        now = time.monotonic()
        for member in list(self.members):
            if member.requests and member.requests[0].ref in done:
                self._receive(member, done)
            elif member.requests:
                self._check_clock(member, now - member.silent_since)

    def _receive(self, member: M, done: set[Any]) -> None:
        while member.requests and member.requests[0].ref in done:
            request = member.requests[0]
            try:
                reply = ray.get(request.ref)
            except ray.exceptions.RayError as error:
                is_raised = isinstance(error, ray.exceptions.RayTaskError)
                # tfrl's own errors name a cause that the user must mend, and a restart would not.
                is_lasting = isinstance(error, TfrlError) and not isinstance(error, EnvError)
                if is_raised and (is_lasting or not request.may_fail):
                    if member.is_ready:  # Otherwise it never will be, and the error must stay.
                        member.requests.popleft()
                    raise
                self._replace(member, f"raised {error.cause!r}" if is_raised else "died", error)
                return
            member.requests.popleft()
            member.silent_since, member.grace_s = time.monotonic(), 0.0
            if request.on_reply is not None:
                request.on_reply(reply)
            if not (member.is_ready or member.requests):
                # Its first request traces and compiles, which is slow wherever starting was.
                member.is_ready, member.grace_s = True, member.silent_since - member.started_at

    def _check_clock(self, member: M, silent_s: float) -> None:
        if not member.is_placed and member.cpus and silent_s > _PLACEMENT_S:
            ray.kill(member.actor)
            self._launch(member, 0)
        elif member.is_ready and silent_s > self._timeout_s + member.grace_s:
            self._replace(member, f"was silent for over sample_timeout_s={self._timeout_s:g}", None)
        elif not member.is_ready and silent_s > max(self._timeout_s, _START_S):
            if not member.is_placed:
                raise TfrlError(f"Ray found no node for {self.noun} {member.index} in {silent_s:.0f} seconds.")
            self._replace(member, f"did not start in {silent_s:.0f} seconds", None)

    def _replace(self, old: M, reason: str, error: Exception | None) -> None:
        is_raised = isinstance(error, ray.exceptions.RayTaskError)
        if old.failures >= self._max_restarts:
            # The request stays in its queue, so a caller who goes on gets the same error and never a hang.
            self.has_given_up = True
            message = (
                f"The {self.noun} {old.index} {reason}, after {old.failures} restarts in a row "
                f"(max_num_env_runner_restarts={self._max_restarts})."
            )
            if error is None or not is_raised:
                raise TfrlError(message) from error
            error.add_note(message)
            raise error  # It has the type and the traceback of the original.
        ray.kill(old.actor)
        new = self._new_member(old.index)
        new.failures, new.follows_exception = old.failures + 1, is_raised
        self._launch(new, self._cpus(1))
        self.members[old.index] = new
        self._replaced.append(Replacement(old, new, reason))

    def take_replacements(self) -> list[Replacement]:
        replaced, self._replaced = self._replaced, []
        return replaced

    def close(self, farewell: str | None = None, patience_s: float = 5.0) -> None:
        """Ends the actors, after giving each a moment for its method `farewell`."""
        members, self.members = [member for member in self.members if member.actor is not None], []
        if not self.connection.is_open:
            return
        try:
            refs = [each.actor.call.remote(farewell) for each in members if farewell and each.is_ready]
            if refs:
                ray.wait(refs, num_returns=len(refs), timeout=patience_s)
        finally:
            for member in members:
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.kill(member.actor)


def wait_for_any(pools: Iterable[Pool[Any]], timeout_s: float = _CHECK_EVERY_S) -> None:
    """Sleeps until one of the pools has a reply for `poll`."""
    refs = [member.requests[0].ref for pool in pools for member in pool.members if member.requests]
    if refs:
        ray.wait(refs, timeout=timeout_s)
