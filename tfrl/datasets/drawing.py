"""Batches from a `Window`, as rows or as sequences.

What an update draws follows from the seed and its number alone, so a resumed run draws the same.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfrl import nests
from tfrl.datasets.steps import Steps, joined, take
from tfrl.datasets.window import Piece, Window
from tfrl.nests import Columns, Nest
from tfrl.storage.state import Arrays

_HELD_OUT_BATCHES = 8
_LONGEST_SPAN = 512  # A longer episode is cut, and its state starts anew, so that one draw's cost has a bound.


class RowDraws:
    """Rows are drawn with replacement. `gather` gives the columns of some of a piece's rows."""

    def __init__(
        self, window: Window, gather: Callable[[Steps, np.ndarray], Columns], batch_size: int, seed: int
    ) -> None:
        self._window, self._gather, self._size, self._seed = window, gather, batch_size, seed

    def draw(self, first: int, count: int) -> Columns:
        """The batches of the updates `first` to `first + count`, one after another."""
        # Each number takes one step of the generator.
        shares = np.random.Generator(np.random.PCG64(self._seed).advance(first * self._size)).random(count * self._size)
        return self._rows(self._window.pieces, shares)

    def held_out(self) -> Columns | None:
        """The same rows each time."""
        count = min(sum(len(piece.rows) for piece in self._window.held_out), _HELD_OUT_BATCHES * self._size)
        return self._rows(self._window.held_out, (np.arange(count) + 0.5) / count) if count else None

    def _rows(self, pieces: list[Piece], shares: np.ndarray) -> Columns:
        edges = np.cumsum([0, *(len(piece.rows) for piece in pieces)])
        places = (shares * edges[-1]).astype(np.int64)
        if len(pieces) == 1:
            return self._gather(pieces[0].steps, pieces[0].rows.take(places))
        homes = np.searchsorted(edges, places, "right") - 1
        parts = [
            self._gather(pieces[home].steps, pieces[home].rows.take(places[homes == home] - edges[home]))
            for home in np.unique(homes)
        ]
        return take(joined(parts), np.argsort(np.argsort(homes, kind="stable")))

    def get_state(self) -> Arrays:
        return {}

    def set_state(self, arrays: Arrays) -> None:
        pass


class _Pool(NamedTuple):
    number: int
    rows: Columns  # Those of whole spans, in order.
    starts: np.ndarray  # [S]: each sequence's first row,
    lengths: np.ndarray  # [S]: its length,
    states: list[np.ndarray]  # [S, ...]: and the state before it.
    digest: np.ndarray


class SequenceDraws:
    """For a recurrent model: sequences of up to `length` steps, each with the state that acting would have before it.

    Every `period` updates, episodes are drawn, and `roll` (obs, starts, lengths) runs the model through them.
    """

    def __init__(
        self,
        window: Window,
        gather: Callable[[Steps, np.ndarray], Columns],
        roll: Callable[[Nest, np.ndarray, np.ndarray], list[np.ndarray]],
        batch_size: int,
        length: int,
        period: int,
        seed: int,
    ) -> None:
        self._window, self._gather, self._roll, self._seed = window, gather, roll, seed
        self._length, self._width, self._period = length, max(batch_size // length, 1), period
        self._pool: _Pool | None = None
        self._saved: dict[str, np.ndarray] = {}

    def draw(self, first: int, count: int) -> Columns:
        """The sequences of the updates `first` to `first + count`, which lie within one period."""
        number, done = divmod(first, self._period)
        if self._pool is None or self._pool.number != number:
            self._pool = self._new_pool(self._window.pieces, number, self._period * self._width)
        chosen = np.arange(done * self._width, (done + count) * self._width).reshape(count, self._width)
        return _rows_of(self._pool, chosen.T.ravel())  # The learner deals them out to its updates in turn.

    def held_out(self) -> Columns | None:
        if not self._window.held_out:
            return None
        count = _HELD_OUT_BATCHES * self._width
        return _rows_of(self._new_pool(self._window.held_out, -1, count), np.arange(count))

    def _new_pool(self, pieces: list[Piece], number: int, count: int) -> _Pool:
        rng = np.random.default_rng([self._seed, number + 1])
        spans = np.concatenate([self._spans(piece, home) for home, piece in enumerate(pieces)])
        drawn = spans[rng.integers(len(spans), size=count)]
        counts = -(-drawn[:, 2] // self._length)
        needed = np.searchsorted(counts.cumsum(), count) + 1
        drawn, counts = drawn[:needed], counts[:needed]
        rows = joined([self._gather(pieces[home].steps, np.arange(start, start + size)) for home, start, size in drawn])
        ends = drawn[:, 2].cumsum()
        firsts = ends - drawn[:, 2]
        starts = np.concatenate([np.arange(first, end, self._length) for first, end in zip(firsts, ends, strict=True)])
        lengths = np.diff(starts, append=ends[-1])
        order = rng.permutation(len(starts))[:count]
        content = [np.array([number, self._length]), order, *nests.flatten(rows)]
        digest = np.frombuffer(hashlib.sha256(b"".join(leaf.tobytes() for leaf in content)).digest(), np.uint8)
        if np.array_equal(self._saved.get("digest", ()), digest):
            states = [self._saved[f"state/{index}"] for index in range(len(self._saved) - 1)]
        else:
            states = take(self._roll(rows["obs"], firsts, (counts - 1) * self._length + 1), starts[order])
        return _Pool(number, rows, starts[order], lengths[order], states, digest)

    def _spans(self, piece: Piece, home: int) -> np.ndarray:
        """[spans, 3]: the piece, the first row and the length of each run of rows in one episode."""
        index, longest = piece.rows, max(_LONGEST_SPAN // self._length, 1) * self._length
        begins = (np.diff(piece.steps.episodes[index], prepend=-1) != 0) | ~piece.steps.leads_on[index - 1]
        places = np.arange(len(index))
        firsts = np.flatnonzero((places - np.maximum.accumulate(places * begins)) % longest == 0)
        return np.stack([np.full(len(firsts), home), index[firsts], np.diff(firsts, append=len(index))], 1)

    def get_state(self) -> Arrays:
        """The states came from earlier weights, so a run that is resumed within a period cannot compute them again."""
        if self._pool is None:
            return dict(self._saved)
        return {"digest": self._pool.digest, **{f"state/{i}": part for i, part in enumerate(self._pool.states)}}

    def set_state(self, arrays: Arrays) -> None:
        self._pool, self._saved = None, {name: array[:] for name, array in arrays.items()}


def _rows_of(pool: _Pool, chosen: np.ndarray) -> Columns:
    lengths = pool.lengths[chosen]
    steps = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    rows = take(pool.rows, np.repeat(pool.starts[chosen], lengths) + steps)
    return rows | {"state_in": take(pool.states, np.repeat(chosen, lengths)), "sequence_starts": steps == 0}
