"""`DataSource`: gives a policy its batches from a data set, as runners would from environments."""

import functools
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.config import Config
from tfrl.datasets import preprocessing
from tfrl.datasets.dataset import Dataset
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.errors import ConfigError, DataError, warn_idle
from tfrl.graph import seeds
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy
from tfrl.storage.state import Arrays

_LONGEST_RUN, _MOST_BYTES_IN_A_RUN = 50, 64 * 2**20
_MOST_ROWS, _MOST_BYTES = 200_000, 64 * 2**20
_DRAWS_OF_A_ROW = 4  # On average, before it makes way. Fewer would leave the learner waiting for the stream.
_GOLDEN = (5**0.5 - 1) / 2
_FIRST_HELD = 9
_HELD_OUT_BATCHES = 8
_LONGEST_SPAN = 512  # A longer episode is cut, and its state starts anew, so that one draw's cost has a bound.


class DataSource:
    """Making one fits the policy's normalisers. `config` has the fields of an `OfflineConfig`."""

    def __init__(self, policy: Policy, data: Dataset, config: Config) -> None:
        self._policy, self._config, self._size = policy, config, config["train_batch_size"]
        self._bootstraps = "n_step" in config
        preprocessing.fit_normalizers(policy.codec, data.pieces(), config.get("clip_rewards"))
        seed, capacity = seeds.derive(config.drawn_seed, 4), config["replay_capacity"]
        if capacity is not None and not data.is_streamed:
            warn_idle("replay_capacity", "the data is in memory, and all of it is drawn from")
        self._buffer = ShuffleBuffer(
            data, self._prepared, self._held_out_fraction(data), self._bootstraps, capacity, seed
        )
        first = self._buffer.pieces[0].steps
        self.digest = None if data.is_streamed else next(data.pieces()).digest()
        if config.was_chosen("held_out_fraction") and config["held_out_fraction"] and not self._buffer.held_out:
            warn_idle(
                "held_out_fraction", "it takes ten episodes or more, each once and in the same order on each pass"
            )
        if policy.is_recurrent or config["n_step"] > 1:
            warn_of_breaks(first, "An LSTM" if policy.is_recurrent else "n_step")
        row_bytes = 2 * sum(leaf.nbytes for leaf in nests.flatten(spaces.zeros(policy.observation_space)))
        self._run = int(np.clip(_MOST_BYTES_IN_A_RUN // (row_bytes * self._size), 1, _LONGEST_RUN))
        self.draws: TransitionSampler | SequenceSampler = TransitionSampler(
            self._buffer, self._gather, self._size, seed
        )
        if policy.is_recurrent:
            if config.compile == "xla":
                raise ConfigError('compile="xla" would compile anew for each batch of sequences. Use "auto".')
            roll, length = functools.partial(preprocessing.states_before, policy), config.model["max_seq_len"]
            self.draws = SequenceSampler(self._buffer, self._gather, roll, self._size, length, self._run, seed)

    def _held_out_fraction(self, data: Dataset) -> float:
        if data.is_endless:  # Its episodes come again under other numbers.
            return 0.0
        if not data.is_reordered():
            return self._config["held_out_fraction"]
        warnings.warn(
            "The tf.data.Dataset gives its rows in another order on each pass, so no episodes can be held out. Each "
            "episode's rows must stay together and in time order. tfrl shuffles them itself.",
            stacklevel=2,
        )
        return 0.0

    def _prepared(self, steps: LoggedSteps) -> LoggedSteps:
        steps = preprocessing.postprocessed(self._policy, steps)
        if not self._bootstraps:
            return steps
        encoded = self._policy.codec.encode_actions(nests.map_leaves(tf.constant, steps.columns["actions"]))
        return steps.with_columns({"new_actions": nests.map_leaves(np.asarray, encoded)})  # `_gather` moves them up.

    def _gather(self, steps: LoggedSteps, index: np.ndarray) -> Columns:
        if not self._bootstraps:
            return steps.rows(index)
        rows, last = steps.transitions(index, self._config["n_step"], self._config.gamma)
        is_known = steps.is_contiguous[last]
        return rows | {"new_actions": take(steps.columns["new_actions"], last + is_known), "has_new_action": is_known}

    def __len__(self) -> int:
        return len(self._buffer)

    def next_run(self, done: int, most: int) -> tuple[Columns, int]:
        """(rows, the number of updates that they are for), after `done` updates. It is at most `most`."""
        if self._policy.is_recurrent:
            count = min(most, self._run - done % self._run)
            if len((rows := self.draws.draw(done, count))["rewards"]) <= self._size:  # They would be one batch.
                rows = self.draws.draw(done, count := 1)
        else:
            # Each length of run is compiled anew, so there are two. Short iterations have a shorter one.
            length = min(self._run, max(self._config["min_sample_timesteps_per_reporting"], 1))
            rows = self.draws.draw(done, count := length if most >= length else 1)
        self._buffer.move_on(count * self._size)
        return rows, count

    def held_out_losses(self) -> dict[str, float]:
        """Each objective's loss on the held-out episodes, in inference mode. Nothing moves."""
        parts, rows = self._policy.parts, self.draws.held_out()
        if rows is None or not parts.learner.descents:
            return {}
        layout, stream = parts.learner.layout, parts.variables.by_name["learning_seeds"]

        def losses(rows: Columns) -> dict[str, tf.Tensor]:
            whole, position = layout.minibatches(rows, None), stream.read_value()
            batch = parts.codec.encode(whole.gather(rows, whole.pick(whole.order(None), 0)))
            found = {f"{each.name or 'total'}_loss": each.loss(batch)[0].value for each in parts.learner.descents}
            stream.assign(position)
            return found

        found = parts.compiler.run("held_out", losses, layout.checked(rows), free_axes=1)
        return {name: float(value) for name, value in found.items()}


def warn_of_breaks(steps: LoggedSteps, what: str) -> None:
    if steps.num_breaks > len(steps) // 100:
        warnings.warn(
            f"{what} needs rows in time order, but in {steps.num_breaks:,} of {len(steps):,} rows new_obs is not the "
            "next row's obs, and no episode ends. Sort the rows, or mark the ends in truncateds.",
            stacklevel=3,
        )


def is_held_out(episodes: np.ndarray, fraction: float) -> np.ndarray:
    """The tenth episode, and others that are spread evenly through the log but follow no period that it may have.

    No seed has a say, so a run that is resumed with another one is still judged on rows that it has not seen.
    """
    return ((episodes - _FIRST_HELD) * _GOLDEN % 1 < fraction) & (episodes >= _FIRST_HELD)


class _Piece(NamedTuple):
    steps: LoggedSteps
    rows: np.ndarray  # The rows that may be drawn, in order.


class ShuffleBuffer:
    """`prepare` postprocesses a piece. With `needs_next`, only usable transitions are drawn."""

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
        self.pieces: list[_Piece] = []
        self.held_out: list[_Piece] = []  # Those of the first rows, in a stream.
        self._coming: Iterator[_Piece] | None = None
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

    def _split(self, steps: LoggedSteps, held: bool) -> list[_Piece]:
        chosen = is_held_out(steps.episodes, self._fraction) == held
        index = np.flatnonzero(chosen & steps.is_usable if self._needs_next else chosen)
        return [_Piece(steps, index)] if len(index) else []

    def _for_ever(self, rest: Iterator[LoggedSteps]) -> Iterator[_Piece]:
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


class TransitionSampler:
    """Rows are drawn with replacement. `gather` gives the columns of some of a piece's rows."""

    def __init__(
        self, buffer: ShuffleBuffer, gather: Callable[[LoggedSteps, np.ndarray], Columns], batch_size: int, seed: int
    ) -> None:
        self._buffer, self._gather, self._size, self._seed = buffer, gather, batch_size, seed

    def draw(self, first: int, count: int) -> Columns:
        """The batches of the updates `first` to `first + count`, one after another."""
        # Each number takes one step of the generator.
        shares = np.random.Generator(np.random.PCG64(self._seed).advance(first * self._size)).random(count * self._size)
        return self._rows(self._buffer.pieces, shares)

    def held_out(self) -> Columns | None:
        """The same rows each time."""
        count = min(sum(len(piece.rows) for piece in self._buffer.held_out), _HELD_OUT_BATCHES * self._size)
        return self._rows(self._buffer.held_out, (np.arange(count) + 0.5) / count) if count else None

    def _rows(self, pieces: list[_Piece], shares: np.ndarray) -> Columns:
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


class _SequencePool(NamedTuple):
    number: int
    rows: Columns  # Those of whole spans, in order.
    starts: np.ndarray  # [S]: each sequence's first row,
    lengths: np.ndarray  # [S]: its length,
    states: list[np.ndarray]  # [S, ...]: and the state before it.
    digest: np.ndarray


class SequenceSampler:
    """For a recurrent model: sequences of up to `length` steps, each with the state that acting would have before it.

    Every `period` updates, episodes are drawn, and `roll` (obs, starts, lengths) runs the model through them.
    """

    def __init__(
        self,
        buffer: ShuffleBuffer,
        gather: Callable[[LoggedSteps, np.ndarray], Columns],
        roll: Callable[[Nest, np.ndarray, np.ndarray], list[np.ndarray]],
        batch_size: int,
        length: int,
        period: int,
        seed: int,
    ) -> None:
        self._buffer, self._gather, self._roll, self._seed = buffer, gather, roll, seed
        self._length, self._width, self._period = length, max(batch_size // length, 1), period
        self._pool: _SequencePool | None = None
        self._saved: dict[str, np.ndarray] = {}

    def draw(self, first: int, count: int) -> Columns:
        """The sequences of the updates `first` to `first + count`, which lie within one period."""
        number, done = divmod(first, self._period)
        if self._pool is None or self._pool.number != number:
            self._pool = self._new_pool(self._buffer.pieces, number, self._period * self._width)
        chosen = np.arange(done * self._width, (done + count) * self._width).reshape(count, self._width)
        return _rows_of(self._pool, chosen.T.ravel())  # The learner deals them out to its updates in turn.

    def held_out(self) -> Columns | None:
        if not self._buffer.held_out:
            return None
        count = _HELD_OUT_BATCHES * self._width
        return _rows_of(self._new_pool(self._buffer.held_out, -1, count), np.arange(count))

    def _new_pool(self, pieces: list[_Piece], number: int, count: int) -> _SequencePool:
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
        return _SequencePool(number, rows, starts[order], lengths[order], states, digest)

    def _spans(self, piece: _Piece, home: int) -> np.ndarray:
        """[spans, 3]: the piece, the first row and the length of each run of rows in one episode."""
        index, longest = piece.rows, max(_LONGEST_SPAN // self._length, 1) * self._length
        begins = (np.diff(piece.steps.episodes[index], prepend=-1) != 0) | ~piece.steps.is_contiguous[index - 1]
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


def _rows_of(pool: _SequencePool, chosen: np.ndarray) -> Columns:
    lengths = pool.lengths[chosen]
    steps = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    rows = take(pool.rows, np.repeat(pool.starts[chosen], lengths) + steps)
    return rows | {"state_in": take(pool.states, np.repeat(chosen, lengths)), "sequence_starts": steps == 0}
