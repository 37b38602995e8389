"""`LoggedSteps`, which holds a data set's rows in memory, and the statistics of their episodes."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from tfrl import nests
from tfrl.data.costs import COSTS, summed_in
from tfrl.nests import Columns, Nest

UNKNOWN = -1


def take(nest: Nest, index: np.ndarray | Sequence[int]) -> Nest:
    """The rows at `index` of each array in `nest`."""
    return nests.map_leaves(lambda leaf: leaf.take(index, 0), nest)


def joined(parts: Sequence[Nest]) -> Nest:
    """Concatenates nests of arrays along their first axis. A single one is not copied."""
    return parts[0] if len(parts) == 1 else nests.map_leaves(lambda *leaves: np.concatenate(leaves), *parts)


def equal_rows(first: Nest, second: Nest) -> np.ndarray:
    """[N]: whether each row is the same in two nests of arrays [N, ...]."""
    pairs = zip(nests.flatten(first), nests.flatten(second), strict=True)
    return np.logical_and.reduce([(mine == theirs).all(tuple(range(1, mine.ndim))) for mine, theirs in pairs])


@dataclasses.dataclass(frozen=True, eq=False)
class LoggedSteps:
    """N validated rows in time order. An observation that is one row's `new_obs` and the next's `obs` is held once."""

    observations: Nest  # [N + F, ...]: each row's `obs`, then the F `new_obs` that are no next row's `obs`.
    next_index: np.ndarray  # [N]: where in `observations` each row's `new_obs` is, or UNKNOWN.
    episodes: np.ndarray  # [N]: the number of each row's episode, rising. It counts on through a stream.
    columns: Columns  # [N, ...]: actions, rewards, terminateds, truncateds, and what postprocessing adds.

    @classmethod
    def of(cls, obs: Nest, new_obs: Nest | None, episodes: np.ndarray, columns: Columns) -> Self:
        """Builds it from columns [N, ...]. Without `new_obs`, a row's successor is the next row of its episode."""
        next_index = np.arange(1, len(episodes) + 1)
        continues = np.append(episodes[1:] == episodes[:-1], False)
        if new_obs is None:
            return cls(obs, np.where(continues, next_index, UNKNOWN), episodes, columns)
        continues[:-1] &= equal_rows(
            nests.map_leaves(lambda leaf: leaf[:-1], new_obs), nests.map_leaves(lambda leaf: leaf[1:], obs)
        )
        separate = np.flatnonzero(~continues)
        next_index[separate] = len(episodes) + np.arange(len(separate))
        return cls(joined([obs, take(new_obs, separate)]), next_index, episodes, columns)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Joins consecutive `parts`, whose episode numbers count on from one to the next."""
        if len(parts) == 1:
            return parts[0]
        own, extra, next_indices = [], [], []
        start, extra_start = 0, sum(map(len, parts))
        for part, after in zip(parts, [*parts[1:], None], strict=True):
            size, next_index = len(part), part.next_index.copy()
            is_extra = next_index >= size
            if after is not None and after.episodes[0] == part.episodes[-1]:  # The cut is inside an episode.
                last_new_obs, first_obs = take(part.observations, next_index[-1:]), take(after.observations, [0])
                if equal_rows(last_new_obs, first_obs).all():
                    next_index[-1], is_extra[-1] = size, False
            own.append(nests.map_leaves(lambda leaf, size=size: leaf[:size], part.observations))
            extra.append(take(part.observations, next_index[is_extra]))
            moved = np.where(is_extra, extra_start + is_extra.cumsum() - 1, start + next_index)
            next_indices.append(np.where(next_index == UNKNOWN, UNKNOWN, moved))
            start, extra_start = start + size, extra_start + int(is_extra.sum())
        episodes, columns = joined([part.episodes for part in parts]), joined([part.columns for part in parts])
        return cls(joined(own + extra), np.concatenate(next_indices), episodes, columns)

    def __len__(self) -> int:
        return len(self.episodes)

    def head(self, count: int) -> Self:
        """The first `count` rows. The last of them keeps its next observation."""
        kept = nests.map_leaves(lambda leaf: leaf[:count], [self.next_index, self.episodes, self.columns])
        return type(self)(self.observations, *kept)

    def without(self, is_dropped: np.ndarray) -> Self:
        """Leaves out some rows [N]. Their observations still are the outcomes of the rows before them."""
        kept, others = np.flatnonzero(~is_dropped), np.arange(len(self), len(nests.flatten(self.observations)[0]))
        order = np.concatenate([kept, np.flatnonzero(is_dropped), others])
        next_index = np.where(self.next_index == UNKNOWN, UNKNOWN, np.argsort(order)[self.next_index])[kept]
        episodes, columns = np.unique(self.episodes[kept], return_inverse=True)[1], take(self.columns, kept)
        columns["truncateds"] |= (np.diff(episodes, append=-1) != 0) & ~columns["terminateds"]
        return type(self)(take(self.observations, order), next_index, episodes, columns)

    def with_columns(self, columns: Columns) -> Self:
        """The same rows, with `columns` added or replaced."""
        return dataclasses.replace(self, columns=self.columns | columns)

    def with_costs(self, names: Collection[str]) -> Self:
        """The same rows, with only these of their costs."""
        if COSTS not in self.columns:
            return self
        columns = {name: column for name, column in self.columns.items() if name != COSTS}
        kept = {COSTS: {name: self.columns[COSTS][name] for name in names}} if names else {}
        return dataclasses.replace(self, columns=columns | kept)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in nests.flatten([self.observations, self.columns])) + 16 * len(self)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.flatnonzero(np.diff(self.episodes, prepend=-1))

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of rows in each episode."""
        return np.diff(self.starts, append=len(self))

    @functools.cached_property
    def is_usable(self) -> np.ndarray:
        """[N]: whether a row makes a transition, for which it must terminate or have a next observation."""
        return self.columns["terminateds"] | (self.next_index != UNKNOWN)

    @functools.cached_property
    def is_contiguous(self) -> np.ndarray:
        """[N]: whether a row's `new_obs` is the `obs` of the next row, in the same episode."""
        return np.append(self.next_index[:-1] == np.arange(1, len(self)), False)

    @property
    def num_breaks(self) -> int:
        """The number of rows whose `new_obs` is not the `obs` of the next row of their episode."""
        return len(self) - len(self.starts) - int(np.count_nonzero(self.is_contiguous))

    def digest(self) -> str:
        """A hash of these rows, which does not depend on the dtype of their observations."""
        some = take(self.observations, np.arange(0, len(self), len(self) // 256 + 1))
        leaves = nests.flatten([some, self.episodes, self.columns])
        return hashlib.sha256(b"".join(leaf.astype(np.float32).tobytes() for leaf in leaves)).hexdigest()

    def rows(self, index: np.ndarray) -> Columns:
        """All columns but `new_obs`, for the rows at `index`."""
        return {"obs": take(self.observations, index), **take(self.columns, index)}

    def new_obs(self, index: np.ndarray) -> Nest:
        """`new_obs` for the rows at `index`. One that has none repeats its `obs`, so no other episode leaks in."""
        next_index = self.next_index.take(index)
        return take(self.observations, np.where(next_index == UNKNOWN, index, next_index))

    def transitions(self, index: np.ndarray, n_step: int, gamma: float) -> tuple[Columns, np.ndarray]:
        """The n-step transitions that start at some rows, as replay holds them.

        Args:
            index: [B], rows that are `is_usable`.
            n_step: The most rewards to sum. A sum stops early at an episode's end or a break.
            gamma: The discount.

        Returns:
            The columns [B, ...], and the index [B] of the last row in each sum.
        """
        rows, last, discounts = self.rows(index), index, np.full(len(index), gamma)
        summed = {name: self.columns[name] for name in summed_in(self.columns)}
        sums = [leaf[index].astype(np.float64) for leaf in nests.flatten(summed)]
        for _ in range(n_step - 1):
            continues = self.is_contiguous[last] & self.is_usable.take(last + 1, mode="clip")
            last = last + continues
            for total, leaf in zip(sums, nests.flatten(summed), strict=True):
                total += continues * discounts * leaf[last]
            discounts = np.where(continues, discounts * gamma, discounts)
        rows |= {name: self.columns[name].take(last) for name in ("terminateds", "truncateds")}
        rows |= nests.unflatten_as(summed, [total.astype(np.float32) for total in sums])
        rows["discounts"] = discounts.astype(np.float32)
        return rows | {"new_obs": self.new_obs(last)}, last


class EpisodeOutcomes(NamedTuple):
    """The return of each of E episodes, and how it ended. Each field is [E]."""

    returns: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # And not terminated.

    @property
    def finished_returns(self) -> np.ndarray:
        return self.returns[self.terminated | self.truncated]


def episodes_in(pieces: Iterable[LoggedSteps]) -> Iterator[EpisodeOutcomes]:
    """Yields the outcomes of the episodes in `pieces`. One that spans several pieces comes once."""
    pending, number = None, None  # The last episode so far, which the next piece may continue, and its number.
    for steps in pieces:
        lasts, columns = steps.starts + steps.lengths - 1, steps.columns
        returns = np.add.reduceat(columns["rewards"], steps.starts, dtype=np.float64)
        if pending is not None and number == steps.episodes[0]:
            returns[0] += pending.returns[0]
        elif pending is not None:
            yield pending
        terminated = columns["terminateds"][lasts]
        found = EpisodeOutcomes(returns, terminated, columns["truncateds"][lasts] & ~terminated)
        yield EpisodeOutcomes(*(each[:-1] for each in found))
        pending, number = EpisodeOutcomes(*(each[-1:] for each in found)), steps.episodes[-1]
    if pending is not None:
        yield pending


class DatasetSummary:
    """The counts and the statistics of returns that `print(data)` shows, from one pass over `pieces`."""

    def __init__(self, pieces: Iterable[LoggedSteps]) -> None:
        self.rows = self.transitions = self.breaks = self.episodes = self.terminated = self.truncated = 0
        self._total = self._squares = 0.0
        self._least, self._most = math.inf, -math.inf
        for found in episodes_in(map(self._count, pieces)):
            returns = found.finished_returns
            self.episodes += len(found.returns)
            self.terminated += int(found.terminated.sum())
            self.truncated += int(found.truncated.sum())
            self._total, self._squares = self._total + returns.sum(), self._squares + returns @ returns
            self._least, self._most = returns.min(initial=self._least), returns.max(initial=self._most)

    def _count(self, steps: LoggedSteps) -> LoggedSteps:
        self.rows += len(steps)
        self.transitions += int(steps.is_usable.sum())
        self.breaks += steps.num_breaks
        return steps

    def lines(self) -> Iterator[str]:
        finished = self.terminated + self.truncated
        yield f"{self.transitions:,} transitions in {self.episodes:,} episodes"
        yield (
            f"ends: {self.terminated:,} terminated, {self.truncated:,} truncated, "
            f"{self.episodes - finished:,} unfinished"
        )
        if finished:
            mean = self._total / finished
            spread = math.sqrt(max(self._squares / finished - mean**2, 0))
            yield f"returns: mean {mean:g}, standard deviation {spread:g}, from {self._least:g} to {self._most:g}"
        yield f"mean length: {self.rows / self.episodes:,.1f}"
        if self.rows > self.transitions:
            yield f"{self.rows - self.transitions:,} more rows have no next observation, and serve only for cloning"
        if self.breaks:
            yield f"in {self.breaks:,} rows new_obs is not the next row's obs: they are out of order, or lack an end"
