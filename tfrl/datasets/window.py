"""`Window`: the rows that can be drawn now. That is all of a data set in memory, and a changing part of a stream."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfrl.datasets.dataset import Dataset
from tfrl.datasets.steps import Steps
from tfrl.errors import DataError

_MOST_ROWS, _MOST_BYTES = 200_000, 64 * 2**20
_DRAWS_OF_A_ROW = 4  # On average, before it makes way. Fewer would leave the learner waiting for the stream.
_GOLDEN = (5**0.5 - 1) / 2
_FIRST_HELD = 9


def is_held_out(episodes: np.ndarray, fraction: float) -> np.ndarray:
    """The tenth episode, and others that are spread evenly through the log but follow no period that it may have.

    No seed has a say, so a run that is resumed with another one is still judged on rows that it has not seen.
    """
    return ((episodes - _FIRST_HELD) * _GOLDEN % 1 < fraction) & (episodes >= _FIRST_HELD)


class Piece(NamedTuple):
    steps: Steps
    rows: np.ndarray  # The rows that may be drawn, in order.


class Window:
    """`prepare` postprocesses a piece. With `needs_next`, only usable transitions are drawn."""

    def __init__(
        self,
        data: Dataset,
        prepare: Callable[[Steps], Steps],
        held_out_fraction: float,
        needs_next: bool,
        capacity: int | None,
        seed: int,
    ) -> None:
        self._data, self._prepare, self._fraction, self._needs_next = data, prepare, held_out_fraction, needs_next
        self._rng = np.random.default_rng(seed)
        self.pieces: list[Piece] = []
        self.held_out: list[Piece] = []  # Those of the first rows, in a stream.
        self._coming: Iterator[Piece] | None = None
        self._owed = rows = size = 0
        first_pass = data.pieces(for_ever=True)
        for steps in map(prepare, first_pass):
            self.pieces += self._split(steps, False)
            self.held_out += self._split(steps, True)
            rows, size = rows + len(steps), size + steps.nbytes
            is_full = rows >= capacity if capacity else rows >= _MOST_ROWS or size >= _MOST_BYTES
            if is_full and data.is_streamed:
                self._coming = self._for_ever(first_pass)
                break
        if not self.pieces:
            raise DataError(
                "The data has no transition to learn from: no row terminates or has a next observation. Give new_obs."
            )

    def _split(self, steps: Steps, held: bool) -> list[Piece]:
        chosen = is_held_out(steps.episodes, self._fraction) == held
        index = np.flatnonzero(chosen & steps.is_usable if self._needs_next else chosen)
        return [Piece(steps, index)] if len(index) else []

    def _for_ever(self, rest: Iterator[Steps]) -> Iterator[Piece]:
        passes = itertools.chain([rest], (self._data.pieces(for_ever=True) for _ in itertools.count()))
        for steps in itertools.chain.from_iterable(passes):
            yield from self._split(self._prepare(steps), False)

    def __len__(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def move_on(self, rows_drawn: int) -> None:
        """Reads on in a stream that did not fit. Each new piece takes the place of one at random."""
        self._owed += rows_drawn // _DRAWS_OF_A_ROW + 1
        while self._coming is not None and self._owed > 0:
            try:
                piece = next(self._coming)
            except BaseException:  # That has ended the generator, and the caller may mend the cause and go on.
                self._coming = self._for_ever(iter(()))
                raise
            self.pieces[self._rng.integers(len(self.pieces))] = piece
            self._owed -= len(piece.rows)
