"""`Summary`: what a data set holds, counted in one pass."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfrl.datasets.steps import Steps


class Episodes(NamedTuple):
    """[E] each."""

    returns: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # And not terminated.

    @property
    def finished_returns(self) -> np.ndarray:
        return self.returns[self.terminated | self.truncated]


def episodes_in(pieces: Iterable[Steps]) -> Iterator[Episodes]:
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
        found = Episodes(returns, terminated, columns["truncateds"][lasts] & ~terminated)
        yield Episodes(*(each[:-1] for each in found))
        held, number = Episodes(*(each[-1:] for each in found)), steps.episodes[-1]
    if held is not None:
        yield held


class Summary:
    def __init__(self, pieces: Iterable[Steps]) -> None:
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

    def _count(self, steps: Steps) -> Steps:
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
