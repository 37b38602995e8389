"""`LoggedSteps`: checked rows in time order, and the transitions that they make."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from tfrl import nests
from tfrl.nests import Columns, Nest

UNKNOWN = -1


def take(nest: Nest, index: np.ndarray) -> Nest:
    return nests.map_leaves(lambda leaf: leaf.take(index, 0), nest)


def joined(parts: Sequence[Nest]) -> Nest:
    return parts[0] if len(parts) == 1 else nests.map_leaves(lambda *leaves: np.concatenate(leaves), *parts)


def equal_rows(first: Nest, second: Nest) -> np.ndarray:
    pairs = zip(nests.flatten(first), nests.flatten(second), strict=True)
    return np.logical_and.reduce([(mine == theirs).all(tuple(range(1, mine.ndim))) for mine, theirs in pairs])


@dataclasses.dataclass(frozen=True, eq=False)
class LoggedSteps:
    """N rows. An observation that is both a row's `new_obs` and the next row's `obs` is held once."""

    observations: Nest  # [N + F, ...]: each row's, and then those that are only some row's next.
    following: np.ndarray  # [N]: where among those each row's next observation is, or UNKNOWN.
    episodes: np.ndarray  # [N]: the number of each row's episode, rising. It counts on through a stream.
    columns: Columns  # [N, ...]: actions, rewards, terminateds, truncateds, and what postprocessing adds.

    @classmethod
    def of(cls, obs: Nest, new_obs: Nest | None, episodes: np.ndarray, columns: Columns) -> Self:
        following = np.arange(1, len(episodes) + 1)
        goes_on = np.append(episodes[1:] == episodes[:-1], False)
        if new_obs is None:
            return cls(obs, np.where(goes_on, following, UNKNOWN), episodes, columns)
        goes_on[:-1] &= equal_rows(
            nests.map_leaves(lambda leaf: leaf[:-1], new_obs), nests.map_leaves(lambda leaf: leaf[1:], obs)
        )
        apart = np.flatnonzero(~goes_on)
        following[apart] = len(episodes) + np.arange(len(apart))
        return cls(joined([obs, take(new_obs, apart)]), following, episodes, columns)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Of consecutive pieces, whose episodes are numbered through."""
        if len(parts) == 1:
            return parts[0]
        own, others, followings = [], [], []
        start, spare = 0, sum(map(len, parts))
        for part, after in zip(parts, [*parts[1:], None], strict=True):
            size, following = len(part), part.following
            if after is not None and after.episodes[0] == part.episodes[-1]:  # It was cut inside an episode.
                is_same = equal_rows(take(part.observations, following[-1:]), take(after.observations, np.array([0])))
                following = np.append(following[:-1], np.where(is_same, size, following[-1]))
                is_other = (following >= size) & ~np.append(np.zeros(size - 1, bool), is_same)
            else:
                is_other = following >= size
            own.append(nests.map_leaves(lambda leaf, size=size: leaf[:size], part.observations))
            others.append(take(part.observations, following[is_other]))
            moved = np.where(is_other, spare + is_other.cumsum() - 1, start + following)
            followings.append(np.where(following == UNKNOWN, UNKNOWN, moved))
            start, spare = start + size, spare + int(is_other.sum())
        episodes, columns = joined([part.episodes for part in parts]), joined([part.columns for part in parts])
        return cls(joined(own + others), np.concatenate(followings), episodes, columns)

    def __len__(self) -> int:
        return len(self.episodes)

    def head(self, count: int) -> Self:
        """The first rows. The last of them keeps its next observation."""
        kept = nests.map_leaves(lambda leaf: leaf[:count], [self.following, self.episodes, self.columns])
        return type(self)(self.observations, *kept)

    def with_columns(self, columns: Columns) -> Self:
        return dataclasses.replace(self, columns=self.columns | columns)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in nests.flatten([self.observations, self.columns])) + 16 * len(self)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.flatnonzero(np.diff(self.episodes, prepend=-1))

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self))

    @functools.cached_property
    def is_usable(self) -> np.ndarray:
        """[N]: whether a row makes a transition, for which it must terminate or have a next observation."""
        return self.columns["terminateds"] | (self.following != UNKNOWN)

    @functools.cached_property
    def is_contiguous(self) -> np.ndarray:
        """[N]: whether the next row begins where this one ends."""
        return np.append(self.following[:-1] == np.arange(1, len(self)), False)

    @property
    def num_breaks(self) -> int:
        """The rows whose `new_obs` is not the `obs` of the next row of their episode."""
        return len(self) - len(self.starts) - int(np.count_nonzero(self.is_contiguous))

    def digest(self) -> str:
        """Tells these rows from others, whatever precision their observations have."""
        some = take(self.observations, np.arange(0, len(self), len(self) // 256 + 1))
        leaves = nests.flatten([some, self.episodes, self.columns])
        return hashlib.sha256(b"".join(leaf.astype(np.float32).tobytes() for leaf in leaves)).hexdigest()

    def rows(self, index: np.ndarray) -> Columns:
        """Without `new_obs`."""
        return {"obs": take(self.observations, index), **take(self.columns, index)}

    def new_obs(self, index: np.ndarray) -> Nest:
        """A row with no next observation repeats its own, so that nothing of another episode shows."""
        following = self.following.take(index)
        return take(self.observations, np.where(following == UNKNOWN, index, following))

    def transitions(self, index: np.ndarray, n_step: int, gamma: float) -> tuple[Columns, np.ndarray]:
        """(rows as replay holds them, from usable ones; the last row that each one sums)."""
        rows, last, discounts = self.rows(index), index, np.full(len(index), gamma)
        sums = rows["rewards"].astype(np.float64)
        for _ in range(n_step - 1):
            goes_on = self.is_contiguous[last] & self.is_usable.take(last + 1, mode="clip")
            last = last + goes_on
            sums += goes_on * discounts * self.columns["rewards"][last]
            discounts = np.where(goes_on, discounts * gamma, discounts)
        rows |= {name: self.columns[name].take(last) for name in ("terminateds", "truncateds")}
        rows |= {"rewards": sums.astype(np.float32), "discounts": discounts.astype(np.float32)}
        return rows | {"new_obs": self.new_obs(last)}, last


class EpisodeOutcomes(NamedTuple):
    """[E] each."""

    returns: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # And not terminated.

    @property
    def finished_returns(self) -> np.ndarray:
        return self.returns[self.terminated | self.truncated]


def episodes_in(pieces: Iterable[LoggedSteps]) -> Iterator[EpisodeOutcomes]:
    """Each episode once, though it may span pieces."""
    held, number = None, None  # The last one so far.
    for steps in pieces:
        lasts, columns = steps.starts + steps.lengths - 1, steps.columns
        returns = np.add.reduceat(columns["rewards"], steps.starts, dtype=np.float64)
        if held is not None and number == steps.episodes[0]:
            returns[0] += held.returns[0]
        elif held is not None:
            yield held
        terminated = columns["terminateds"][lasts]
        found = EpisodeOutcomes(returns, terminated, columns["truncateds"][lasts] & ~terminated)
        yield EpisodeOutcomes(*(each[:-1] for each in found))
        held, number = EpisodeOutcomes(*(each[-1:] for each in found)), steps.episodes[-1]
    if held is not None:
        yield held


class DatasetSummary:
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
            yield f"returns: mean {mean:.5g} +- {spread:.4g}, from {self._least:.5g} to {self._most:.5g}"
        yield f"mean length: {self.rows / self.episodes:,.1f}"
        if self.rows > self.transitions:
            yield f"{self.rows - self.transitions:,} more rows have no next observation, and serve only for cloning"
        if self.breaks:
            yield f"in {self.breaks:,} rows new_obs is not the next row's obs: they are out of order, or lack an end"
