"""Draws an offline algorithm's batches from a data set, as transitions or as sequences.

For data in memory, what an update draws follows from the seed and the update's number, so a resumed run draws the same.
"""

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

# A run is the updates that share one compiled call.
_LONGEST_RUN, _MOST_BYTES_IN_A_RUN = 50, 64 * 2**20
_MOST_ROWS, _MOST_BYTES = 200_000, 64 * 2**20  # The default capacity of a stream's buffer.
_DRAWS_OF_A_ROW = 4  # On average, before it is replaced. With fewer, the learner would wait for the stream.
_GOLDEN = (5**0.5 - 1) / 2
_FIRST_HELD_OUT = 9
_HELD_OUT_BATCHES = 8
_LONGEST_SPAN = 512  # A longer episode is cut, and its state starts anew, so that one draw's cost has a bound.


class DataSource:
    """Gives a policy its batches, and measures its losses on held-out episodes.

    Args:
        policy: The policy that learns. Its normalisers are fitted to the data here.
        data: The data, in the policy's spaces.
        config: An `OfflineConfig`.
    """

    def __init__(self, policy: Policy, data: Dataset, config: Config) -> None:
        self._policy, self._config, self._batch_size = policy, config, config["train_batch_size"]
        self._bootstraps = "n_step" in config
        preprocessing.fit_normalizers(policy.codec, data.pieces(), config.get("clip_rewards"))
        seed, capacity = seeds.derive(config.drawn_seed, 4), config["replay_capacity"]
        if capacity is not None and not data.is_streamed:
            warn_idle("replay_capacity", "the data is in memory, and all of it is drawn from")
        self._buffer = ShuffleBuffer(
            data, self._prepared, self._held_out_fraction(data), self._bootstraps, capacity, seed
        )
        self.digest = None if data.is_streamed else next(data.pieces()).digest()
        if config.was_chosen("held_out_fraction") and config["held_out_fraction"] and not self._buffer.held_out:
            warn_idle(
                "held_out_fraction", "it takes ten episodes or more, each once and in the same order on each pass"
            )
        if policy.is_recurrent or config["n_step"] > 1:
            preprocessing.warn_of_breaks(self._buffer.pieces[0].steps, "An LSTM" if policy.is_recurrent else "n_step")
        row_bytes = 2 * spaces.nbytes(policy.observation_space)
        self._run_length = int(np.clip(_MOST_BYTES_IN_A_RUN // (row_bytes * self._batch_size), 1, _LONGEST_RUN))
        self.draws: TransitionSampler | SequenceSampler = TransitionSampler(
            self._buffer, self._gather, self._batch_size, seed
        )
        if policy.is_recurrent:
            if config.compile == "xla":
                raise ConfigError('compile="xla" would compile anew for each batch of sequences. Use "auto".')
            unroll, length = functools.partial(preprocessing.states_before, policy), config.model["max_seq_len"]
            self.draws = SequenceSampler(
                self._buffer, self._gather, unroll, self._batch_size, length, self._run_length, seed
            )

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
        return steps.with_columns({"new_actions": nests.map_leaves(np.asarray, encoded)})  # `_gather` shifts them.

    def _gather(self, steps: LoggedSteps, index: np.ndarray) -> Columns:
        if not self._bootstraps:
            return steps.rows(index)
        rows, last = steps.transitions(index, self._config["n_step"], self._config.gamma)
        is_known = steps.is_contiguous[last]
        return rows | {"new_actions": take(steps.columns["new_actions"], last + is_known), "has_new_action": is_known}

    def __len__(self) -> int:
        return len(self._buffer)

    def next_run(self, done: int, most: int) -> tuple[Columns, int]:
        """The batches of the next few updates, which share one compiled call.

        Args:
            done: The number of updates so far.
            most: The most updates to draw for.

        Returns:
            The rows of all the batches, and the number of updates that they are for.
        """
        if self._policy.is_recurrent:
            count = min(most, self._run_length - done % self._run_length)
            if len((rows := self.draws.draw(done, count))["rewards"]) <= self._batch_size:  # They would be one batch.
                rows = self.draws.draw(done, count := 1)
        else:
            # Each length of run is compiled anew, so only two are used: the full one, and 1 for what is left over.
            length = min(self._run_length, max(self._config["min_sample_timesteps_per_reporting"], 1))
            rows = self.draws.draw(done, count := length if most >= length else 1)
        self._buffer.advance(count * self._batch_size)
        return rows, count

    def held_out_losses(self) -> dict[str, float]:
        """Each objective's loss on the held-out episodes, in inference mode. No weight or seed changes."""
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


def is_held_out(episodes: np.ndarray, fraction: float) -> np.ndarray:
    """Which of the episode numbers in `episodes` are held out: about `fraction` of them, from the tenth on.

    Steps of the golden ratio spread them evenly, and follow no period that the log may have. No seed is used, so
    a run that is resumed with another seed is still judged on rows that it has not seen.
    """
    return ((episodes - _FIRST_HELD_OUT) * _GOLDEN % 1 < fraction) & (episodes >= _FIRST_HELD_OUT)


class _Piece(NamedTuple):
    steps: LoggedSteps
    rows: np.ndarray  # The rows that may be drawn, in order.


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
        self.pieces: list[_Piece] = []
        self.held_out: list[_Piece] = []  # For a stream, only from the rows that first filled the buffer.
        self._upcoming: Iterator[_Piece] | None = None
        self._rows_due = rows = size = 0
        first_pass = data.pieces(endless=True)
        for steps in map(prepare, first_pass):
            self.pieces += self._split(steps, False)
            self.held_out += self._split(steps, True)
            rows, size = rows + len(steps), size + steps.nbytes
            is_full = rows >= capacity if capacity else rows >= _MOST_ROWS or size >= _MOST_BYTES
            if is_full and data.is_streamed:
                self._upcoming = self._endless_pieces(first_pass)
                break
        if not self.pieces:
            raise DataError(
                "The data has no transition to learn from: no row terminates or has a next observation. Give new_obs."
            )

    def _split(self, steps: LoggedSteps, held: bool) -> list[_Piece]:
        chosen = is_held_out(steps.episodes, self._fraction) == held
        index = np.flatnonzero(chosen & steps.is_usable if self._needs_next else chosen)
        return [_Piece(steps, index)] if len(index) else []

    def _endless_pieces(self, rest: Iterator[LoggedSteps]) -> Iterator[_Piece]:
        passes = itertools.chain([rest], (self._data.pieces(endless=True) for _ in itertools.count()))
        for steps in itertools.chain.from_iterable(passes):
            yield from self._split(self._prepare(steps), False)

    def __len__(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def advance(self, rows_drawn: int) -> None:
        """Reads on in a stream that did not fit, in proportion to `rows_drawn`. New pieces replace random ones."""
        self._rows_due += rows_drawn // _DRAWS_OF_A_ROW + 1
        while self._upcoming is not None and self._rows_due > 0:
            try:
                piece = next(self._upcoming)
            except BaseException:  # That has ended the generator, and the caller may mend the cause and go on.
                self._upcoming = self._endless_pieces(iter(()))
                raise
            self.pieces[self._rng.integers(len(self.pieces))] = piece
            self._rows_due -= len(piece.rows)


class TransitionSampler:
    """Draws rows uniformly, with replacement.

    Args:
        buffer: The rows to draw from.
        gather: Gives the columns of a piece's rows at some indices.
        batch_size: The rows for each update.
        seed: Seeds the draws.
    """

    def __init__(
        self, buffer: ShuffleBuffer, gather: Callable[[LoggedSteps, np.ndarray], Columns], batch_size: int, seed: int
    ) -> None:
        self._buffer, self._gather, self._batch_size, self._seed = buffer, gather, batch_size, seed

    def draw(self, first: int, count: int) -> Columns:
        """The batches of the updates `first` to `first + count`, one after another."""
        # Each number takes one step of the generator, so it can skip those of earlier updates.
        fractions = np.random.Generator(np.random.PCG64(self._seed).advance(first * self._batch_size)).random(
            count * self._batch_size
        )
        return self._rows(self._buffer.pieces, fractions)

    def held_out(self) -> Columns | None:
        """Evenly spaced held-out rows, the same each time. None if nothing is held out."""
        count = min(sum(len(piece.rows) for piece in self._buffer.held_out), _HELD_OUT_BATCHES * self._batch_size)
        return self._rows(self._buffer.held_out, (np.arange(count) + 0.5) / count) if count else None

    def _rows(self, pieces: list[_Piece], fractions: np.ndarray) -> Columns:
        """The rows that lie at `fractions` [B], each in [0, 1), of the way through `pieces`."""
        edges = np.cumsum([0, *(len(piece.rows) for piece in pieces)])
        places = (fractions * edges[-1]).astype(np.int64)
        if len(pieces) == 1:
            return self._gather(pieces[0].steps, pieces[0].rows.take(places))
        piece_indices = np.searchsorted(edges, places, "right") - 1
        parts = [
            self._gather(
                pieces[piece_index].steps,
                pieces[piece_index].rows.take(places[piece_indices == piece_index] - edges[piece_index]),
            )
            for piece_index in np.unique(piece_indices)
        ]
        return take(joined(parts), np.argsort(np.argsort(piece_indices, kind="stable")))

    def get_state(self) -> Arrays:
        return {}

    def set_state(self, arrays: Arrays) -> None:
        pass


class _SequencePool(NamedTuple):
    """The S sequences of one period of updates."""

    number: int
    rows: Columns  # Those of whole spans, in order.
    starts: np.ndarray  # [S]: each sequence's first row.
    lengths: np.ndarray  # [S]: its length.
    states: list[np.ndarray]  # [S, ...]: the recurrent state before it.
    digest: np.ndarray  # Tells whether saved states belong to these sequences.


class SequenceSampler:
    """Draws sequences for a recurrent model, each with the state that acting would have had before it.

    Args:
        buffer: The rows to draw from.
        gather: Gives the columns of a piece's rows at some indices.
        unroll: Runs the model through episodes, as `preprocessing.states_before` does.
        batch_size: The rows for each update.
        length: The most steps in a sequence.
        period: After this many updates, new episodes are drawn and unrolled.
        seed: Seeds the draws.
    """

    def __init__(
        self,
        buffer: ShuffleBuffer,
        gather: Callable[[LoggedSteps, np.ndarray], Columns],
        unroll: Callable[[Nest, np.ndarray, np.ndarray], list[np.ndarray]],
        batch_size: int,
        length: int,
        period: int,
        seed: int,
    ) -> None:
        self._buffer, self._gather, self._unroll, self._seed = buffer, gather, unroll, seed
        self._length, self._num_sequences, self._period = length, max(batch_size // length, 1), period
        self._pool: _SequencePool | None = None
        self._saved: dict[str, np.ndarray] = {}

    def draw(self, first: int, count: int) -> Columns:
        """The sequences of the updates `first` to `first + count`, which lie within one period."""
        number, done = divmod(first, self._period)
        if self._pool is None or self._pool.number != number:
            self._pool = self._new_pool(self._buffer.pieces, number, self._period * self._num_sequences)
        chosen = np.arange(done * self._num_sequences, (done + count) * self._num_sequences).reshape(
            count, self._num_sequences
        )
        return _sequence_rows(self._pool, chosen.T.ravel())  # The learner deals them out to its updates in turn.

    def held_out(self) -> Columns | None:
        """Held-out sequences, the same each time. None if nothing is held out."""
        if not self._buffer.held_out:
            return None
        count = _HELD_OUT_BATCHES * self._num_sequences
        return _sequence_rows(self._new_pool(self._buffer.held_out, -1, count), np.arange(count))

    def _new_pool(self, pieces: list[_Piece], number: int, count: int) -> _SequencePool:
        rng = np.random.default_rng([self._seed, number + 1])
        spans = np.concatenate([self._spans(piece, piece_index) for piece_index, piece in enumerate(pieces)])
        drawn = spans[rng.integers(len(spans), size=count)]
        counts = -(-drawn[:, 2] // self._length)
        needed = np.searchsorted(counts.cumsum(), count) + 1
        drawn, counts = drawn[:needed], counts[:needed]
        rows = joined(
            [
                self._gather(pieces[piece_index].steps, np.arange(start, start + size))
                for piece_index, start, size in drawn
            ]
        )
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
            states = take(self._unroll(rows["obs"], firsts, (counts - 1) * self._length + 1), starts[order])
        return _SequencePool(number, rows, starts[order], lengths[order], states, digest)

    def _spans(self, piece: _Piece, piece_index: int) -> np.ndarray:
        """[spans, 3]: the piece, the first row and the length of each run of rows in one episode."""
        index, longest = piece.rows, max(_LONGEST_SPAN // self._length, 1) * self._length
        begins = (np.diff(piece.steps.episodes[index], prepend=-1) != 0) | ~piece.steps.is_contiguous[index - 1]
        places = np.arange(len(index))
        firsts = np.flatnonzero((places - np.maximum.accumulate(places * begins)) % longest == 0)
        return np.stack([np.full(len(firsts), piece_index), index[firsts], np.diff(firsts, append=len(index))], 1)

    def get_state(self) -> Arrays:
        """The states came from earlier weights, so a run that is resumed within a period cannot compute them again."""
        if self._pool is None:
            return dict(self._saved)
        return {"digest": self._pool.digest, **{f"state/{i}": part for i, part in enumerate(self._pool.states)}}

    def set_state(self, arrays: Arrays) -> None:
        self._pool, self._saved = None, {name: array[:] for name, array in arrays.items()}


def _sequence_rows(pool: _SequencePool, chosen: np.ndarray) -> Columns:
    lengths = pool.lengths[chosen]
    steps = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    rows = take(pool.rows, np.repeat(pool.starts[chosen], lengths) + steps)
    return rows | {"state_in": take(pool.states, np.repeat(chosen, lengths)), "sequence_starts": steps == 0}
