"""`ShuffleBuffer`: the rows of a data set that updates draw from, and the episodes that are held out."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfrl.datasets.dataset import Dataset
from tfrl.datasets.logged_steps import LoggedSteps
from tfrl.errors import DataError
from tfrl.storage.state import Json

_MOST_ROWS, _MOST_BYTES = 200_000, 64 * 2**20  # The default capacity of a stream's buffer.
_DRAWS_OF_A_ROW = 4  # On average, before it is replaced. With fewer, the learner would wait for the stream.
_GOLDEN = (5**0.5 - 1) / 2
_FIRST_HELD_OUT = 9


def is_held_out(episodes: np.ndarray, fraction: float) -> np.ndarray:
    """Which of the episode numbers in `episodes` are held out: about `fraction` of them, from the tenth on.

    Steps of the golden ratio spread them evenly, and follow no period that the log may have. No seed is used, so
    a run that is resumed with another seed is still judged on rows that it has not seen.
    """
    return ((episodes - _FIRST_HELD_OUT) * _GOLDEN % 1 < fraction) & (episodes >= _FIRST_HELD_OUT)


class Piece(NamedTuple):
    """A part of the data that was read at once."""

    steps: LoggedSteps
    rows: np.ndarray  # The rows that may be drawn, in order.
    number: int  # Its place in a pass over the data.


class ShuffleBuffer:
    """The rows that can be drawn now: all of a data set in memory, or a changing part of a stream.

    Args:
        data: The data set.
        prepare: Postprocesses each piece as it is read.
        held_out_fraction: The share of episodes that go to `held_out`, and are never in `pieces`.
        needs_next: Whether to draw only rows that terminate or have a next observation.
        capacity: The rows of a stream to hold. None for the default.
        seed: Decides which piece a new one replaces.
    """

    def __init__(
        self,
        data: Dataset,
        prepare: Callable[[LoggedSteps], LoggedSteps],
        held_out_fraction: float,
        needs_next: bool,
        capacity: int | None,
        seed: int,
    ) -> None:
        self._data, self._prepare, self._fraction, self._needs_next = data, prepare, held_out_fraction, needs_next
        self._rng = np.random.default_rng(seed)
        self.pieces: list[Piece] = []
        self.held_out: list[Piece] = []  # For a stream, only from the rows that first filled the buffer.
        self._upcoming: Iterator[Piece] | None = None
        self._rows_due = self._next_number = rows = size = 0
        first_pass = self._numbered()
        for number, steps in first_pass:
            steps = prepare(steps)
            self.pieces += self._split(steps, number, False)
            self.held_out += self._split(steps, number, True)
            rows, size = rows + len(steps), size + steps.nbytes
            is_full = rows >= capacity if capacity else rows >= _MOST_ROWS or size >= _MOST_BYTES
            if is_full and data.is_streamed:
                self._upcoming, self._next_number = self._endless_pieces(first_pass), number + 1
                break
        if not self.pieces:
            raise DataError(
                "The data has no transition to learn from: no row terminates or has a next observation. Give new_obs."
            )

    def _numbered(self) -> Iterator[tuple[int, LoggedSteps]]:
        return enumerate(self._data.pieces(endless=True))

    def _split(self, steps: LoggedSteps, number: int, held: bool) -> list[Piece]:
        chosen = is_held_out(steps.episodes, self._fraction) == held
        index = np.flatnonzero(chosen & steps.is_usable if self._needs_next else chosen)
        return [Piece(steps, index, number)] if len(index) else []

    def _endless_pieces(self, rest: Iterable[tuple[int, LoggedSteps]]) -> Iterator[Piece]:
        passes = itertools.chain([rest], (self._numbered() for _ in itertools.count()))
        for number, steps in itertools.chain.from_iterable(passes):
            self._next_number = number + 1
            yield from self._split(self._prepare(steps), number, False)

    def __len__(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def advance(self, rows_drawn: int) -> None:
        """Reads on in a stream that did not fit, in proportion to `rows_drawn`. New pieces replace random ones."""
        self._rows_due += rows_drawn // _DRAWS_OF_A_ROW + 1
        while self._upcoming is not None and self._rows_due > 0:
            try:
                piece = next(self._upcoming)
            except BaseException:  # That has ended the generator, and the caller may mend the cause and go on.
                self._upcoming = self._endless_pieces(itertools.islice(self._numbered(), self._next_number, None))
                raise
            self.pieces[self._rng.integers(len(self.pieces))] = piece
            self._rows_due -= len(piece.rows)

    def get_state(self) -> Json | None:
        """Where it stands in a stream that did not fit, without any rows. Otherwise None."""
        if self._upcoming is None:
            return None
        position = {"next": self._next_number, "rows_due": self._rows_due, "rng": self._rng.bit_generator.state}
        return position | {"pieces": [piece.number for piece in self.pieces]}

    def set_state(self, state: Json | None) -> None:
        """Reads the stream up to where it stood. A run that began it anew at each resume might never see its end."""
        if state is None or self._upcoming is None:
            return
        wanted, found = set(state["pieces"]), {}
        for number, steps in itertools.islice(self._numbered(), max(wanted) + 1):
            if number in wanted:
                found[number] = self._split(self._prepare(steps), number, False)
        for slot, number in enumerate(state["pieces"][: len(self.pieces)]):
            self.pieces[slot : slot + 1] = found.get(number) or [self.pieces[slot]]  # The stream may be another now.
        self._next_number, self._rows_due, self._rng.bit_generator.state = (
            state["next"],
            state["rows_due"],
            state["rng"],
        )
        self._upcoming = self._endless_pieces(itertools.islice(self._numbered(), self._next_number, None))
