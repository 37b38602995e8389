"""Adders for steps that come late and in any order, from any number of episodes at once.

Each step of a fragment says where it belongs, so that a gap between fragments means nothing, and `flush` gives nothing.
A step is held until those that it needs have come. If they do not, it is given up after `patience` seconds, and makes
a shorter row. Time is that of the steps' own `DUE`, so the same steps always give the same rows.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from tfrl import nests
from tfrl.data.costs import summed_in
from tfrl.errors import ConfigError
from tfrl.nests import Columns, Nest
from tfrl.replay import Adder
from tfrl.replay.adders import EPISODE, STEP, NStepAdder, RunAdder, window_sums
from tfrl.replay.buffer import ReplayBuffer
from tfrl.storage.state import State

DUE = "due"  # When a step could first be learned, in seconds.
IS_CUT = "is_cut"  # Marks a lane of padding whose place is the last of an episode that was cut off.

_PLACE = (EPISODE, STEP, DUE, IS_CUT)
_FROM_LAST_STEP = ("new_obs", "terminateds", "truncateds", "new_actions", "has_new_action")
_MOST_HELD = 50_000  # Steps. Beyond that, those that have waited longest are given up early.


def late_adder(usual: Adder, patience: float) -> "LateAdder":
    """One that gives the same rows as `usual` would, if it had each episode's steps in order."""
    if type(usual) is NStepAdder:
        return LateNStepAdder(usual.n, usual.gamma, patience)
    if isinstance(usual, RunAdder):
        return LateRunAdder(usual, patience)
    raise ConfigError(f"A {type(usual).__name__} needs steps in order, and a live system's come due in any order.")


class LateAdder:
    """What both kinds share. A step is a dict of columns with no leading axis."""

    def __init__(self, patience: float) -> None:
        self._patience = patience

    def push(self, fragment: Mapping[str, Nest]) -> Columns | None:
        """Gives the rows that a fragment [T, N, ...] completes, and those that have waited too long."""
        columns = {name: column for name, column in fragment.items() if name not in ("loss_mask", "infos")}
        is_step = np.array(fragment["loss_mask"])
        is_step[0] |= fragment[IS_CUT][0]
        places, found = np.argwhere(is_step), list[Columns]()
        for place in places[np.argsort(fragment[DUE][is_step], kind="stable")].tolist():
            step = nests.map_leaves(lambda leaf, place=tuple(place): np.array(leaf[place]), columns)
            found += self._take(step)
            found += self._give_up(float(step[DUE]) - self._patience)
        return nests.map_leaves(lambda *leaves: np.concatenate(leaves), *found) if found else None

    def waiting(self) -> None:
        """Nothing: `get_state` keeps the steps whole, since their episodes go on after a resume."""

    def flush(self) -> None:
        """Nothing: no episode was reset."""

    def _take(self, step: Columns) -> Iterator[Columns]:
        raise NotImplementedError

    def _give_up(self, before: float) -> Iterator[Columns]:
        raise NotImplementedError

    def get_state(self) -> State:
        raise NotImplementedError

    def set_state(self, state: State) -> None:
        raise NotImplementedError


@dataclasses.dataclass
class _Held:
    step: Columns
    uses: int  # How many rows have yet to sum it, or to stop at it.
    is_out: bool  # Whether its own row has been given.


class LateNStepAdder(LateAdder):
    """The rows of `NStepAdder`. Each comes out as soon as its own `n` steps are here, whatever else is missing."""

    def __init__(self, n: int, gamma: float, patience: float) -> None:
        super().__init__(patience)
        self._n, self._gamma = n, gamma
        self._held = collections.OrderedDict[tuple[int, int], _Held]()  # By (episode, place), the oldest first.

    def _take(self, step: Columns) -> Iterator[Columns]:
        episode, place, is_cut = int(step[EPISODE]), int(step[STEP]), bool(step[IS_CUT])
        firsts = range(max(place + 1 - self._n, 0), place + (not is_cut))
        if firsts:
            self._held[episode, place] = _Held(step, len(firsts), is_cut)
        for first in firsts:
            window = self._window(episode, first)
            if window and not window[0].is_out and (len(window) == self._n or _is_last(window[-1].step)):
                yield self._row(window)

    def _give_up(self, before: float) -> Iterator[Columns]:
        while self._held:
            key, oldest = next(iter(self._held.items()))
            if oldest.step[DUE] > before and len(self._held) <= _MOST_HELD:
                return
            if not oldest.is_out:
                yield self._row(self._window(*key))
            self._held.pop(key, None)

    def _window(self, episode: int, first: int) -> list[_Held]:
        """The consecutive steps that are here from `first` on, up to `n`."""
        window = list[_Held]()
        while len(window) < self._n and (held := self._held.get((episode, first + len(window)))):
            window.append(held)
        return window

    def _row(self, window: list[_Held]) -> Columns:
        steps = [each.step for each in window if not each.step[IS_CUT]]
        row = {name: steps[-1 if name in _FROM_LAST_STEP else 0][name] for name in steps[0] if name not in _PLACE}
        windows = nests.stack([{name: step[name] for name in summed_in(step)} for step in steps])
        row |= window_sums(windows, np.ones(len(steps), bool), self._gamma)
        window[0].is_out = True
        for each in window:
            each.uses -= 1
            if not each.uses:
                del self._held[int(each.step[EPISODE]), int(each.step[STEP])]
        return nests.stack([row])

    def get_state(self) -> State:
        return _saved([each.step | {"uses": each.uses, "is_out": each.is_out} for each in self._held.values()])

    def set_state(self, state: State) -> None:
        self._held.clear()
        for step in _restored(state):
            counts = int(step.pop("uses")), bool(step.pop("is_out"))
            self._held[int(step[EPISODE]), int(step[STEP])] = _Held(step, *counts)


@dataclasses.dataclass
class _Progress:
    """How far one episode has come. The steps from `start` up to `end` are all here."""

    start: int  # Of the next run.
    end: int
    shift: int  # From a place to the number that replay knows it by. A run after a gap must not seem to follow on.
    time: float  # When `end` last moved.
    steps: dict[int, Columns] = dataclasses.field(default_factory=dict)


class LateRunAdder(LateAdder):
    """Puts each episode's steps back in order for a `RunAdder`, and hands it one whole run at a time."""

    def __init__(self, inner: RunAdder, patience: float) -> None:
        super().__init__(patience)
        self._inner, self._num_held = inner, 0
        self._episodes = collections.OrderedDict[int, _Progress]()  # The one that has stood still longest is first.

    def _take(self, step: Columns) -> Iterator[Columns]:
        episode, place, now = int(step[EPISODE]), int(step[STEP]), float(step[DUE])
        own = self._episodes.setdefault(episode, _Progress(0, 0, 0, now))
        if place < own.start:  # It had been given up.
            yield from self._run([step], -episode, self._inner.length, is_cut=True)
            return
        own.steps[place] = step
        self._num_held += 1
        yield from self._advance(episode, own, now)

    def _advance(self, episode: int, own: _Progress, now: float) -> Iterator[Columns]:
        while own.end in own.steps:
            is_last, own.end, own.time = _is_last(own.steps[own.end]), own.end + 1, now
            self._episodes.move_to_end(episode)
            if is_last or own.end - own.start == self._inner.length:
                yield from self._release(episode, own, is_cut=False)
            if is_last:
                del self._episodes[episode]

    def _give_up(self, before: float) -> Iterator[Columns]:
        while self._episodes:
            episode, own = next(iter(self._episodes.items()))
            if own.time > before and max(self._num_held, len(self._episodes)) <= _MOST_HELD:
                return
            yield from self._release(episode, own, is_cut=True)
            if not own.steps:
                del self._episodes[episode]
                continue
            number, length = own.start + own.shift, self._inner.length
            own.start = own.end = min(own.steps)
            own.shift = (number // length + 2) * length - own.start
            yield from self._advance(episode, own, before + self._patience)

    def _release(self, episode: int, own: _Progress, is_cut: bool) -> Iterator[Columns]:
        steps = [own.steps.pop(place) for place in range(own.start, own.end)]
        number, own.start, self._num_held = own.start + own.shift, own.end, self._num_held - len(steps)
        return self._run(steps, episode, number, is_cut)

    def _run(self, steps: list[Columns], episode: int, number: int, is_cut: bool) -> Iterator[Columns]:
        if real := [{name: step[name] for name in step if name not in _PLACE} for step in steps if not step[IS_CUT]]:
            fragment = nests.map_leaves(lambda leaf: leaf[:, None], nests.stack(real))
            fragment["truncateds"][-1] |= (is_cut or len(real) < len(steps)) & ~fragment["terminateds"][-1]
            yield self._inner.whole_run(fragment, episode, number) or {}

    def get_state(self) -> State:
        episodes = self._episodes
        numbers = [(episode, own.start, own.end, own.shift) for episode, own in episodes.items()]
        state = _saved([step for own in episodes.values() for step in own.steps.values()])
        return state | {"episodes": np.array(numbers, np.int64), "times": np.array([e.time for e in episodes.values()])}

    def set_state(self, state: State) -> None:
        self._episodes.clear()
        for (episode, start, end, shift), time in zip(state["episodes"].tolist(), state["times"].tolist(), strict=True):
            self._episodes[episode] = _Progress(start, end, shift, time)
        steps = _restored(state)
        for step in steps:
            self._episodes[int(step[EPISODE])].steps[int(step[STEP])] = step
        self._num_held = len(steps)


def _is_last(step: Columns) -> bool:
    return bool(step["terminateds"] or step["truncateds"] or step[IS_CUT])


def _saved(steps: list[Columns]) -> State:
    """Steps as a few arrays, however many they are."""
    table = ReplayBuffer(max(len(steps), 1), seed=0)
    if steps:
        table.add(nests.stack(steps))
    return {"count": len(steps), "steps": table.get_state()}


def _restored(state: State) -> list[Columns]:
    table = ReplayBuffer(max(state["count"], 1))
    table.set_state(state["steps"])
    rows = dict(table.rows())
    return [nests.map_leaves(lambda leaf, row=row: np.array(leaf[row]), rows) for row in range(len(table))]
