"""Draws an offline algorithm's batches from a data set, as transitions or as sequences.

A draw follows from the seed, the update's number and a stream's position, so a resumed run draws the same.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.config import Config
from tfrl.datasets import preprocessing
from tfrl.datasets.dataset import Dataset
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.datasets.shuffle_buffer import Piece, ShuffleBuffer
from tfrl.errors import ConfigError, warn_idle
from tfrl.graph import seeds
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy
from tfrl.storage.state import Arrays

# A run is the updates that share one compiled call.
_LONGEST_RUN, _MOST_BYTES_IN_A_RUN = 50, 64 * 2**20
_HELD_OUT_BATCHES = 8
_LONGEST_SPAN = 512  # A longer episode is cut, and its state starts anew, so that one draw's cost has a bound.


def _longest_run(policy: Policy) -> int:
    batch_bytes = 2 * spaces.nbytes(policy.observation_space) * policy.config["train_batch_size"]
    return int(np.clip(_MOST_BYTES_IN_A_RUN // batch_bytes, 1, _LONGEST_RUN))


def run_length(policy: Policy, most: int) -> int:
    """How many of at `most` updates share the next call. Each length is compiled anew, so it is the full one, or 1."""
    length = min(_longest_run(policy), max(policy.config["min_sample_timesteps_per_reporting"], 1))
    return length if most >= length else 1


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
        with policy.parts.device.scope():
            preprocessing.fit_normalizers(policy.codec, data.survey(), config.get("clip_rewards"))
        seed, capacity = seeds.derive(config.drawn_seed, 4), config["replay_capacity"]
        if capacity is not None and not data.is_streamed:
            warn_idle("replay_capacity", "the data is in memory, and all of it is drawn from")
        # Where episodes come again under other numbers, those that were held out would be learned from after all.
        fraction = 0.0 if data.is_endless or data.is_reordered else config["held_out_fraction"]
        self.buffer = ShuffleBuffer(data, self._prepared, fraction, self._bootstraps, capacity, seed)
        self.digest = None if data.is_streamed else next(data.pieces()).digest()
        if config.was_chosen("held_out_fraction") and config["held_out_fraction"] and not self.buffer.held_out:
            warn_idle(
                "held_out_fraction", "it takes ten episodes or more, each once and in the same order on each pass"
            )
        self._run_length = _longest_run(policy)
        self.draws: TransitionSampler | SequenceSampler = TransitionSampler(
            self.buffer, self._gather, self._batch_size, seed
        )
        if policy.is_recurrent:
            if config.compile == "xla":
                raise ConfigError('compile="xla" would compile anew for each batch of sequences. Use "auto".')
            preprocessing.refuse_breaks(self.buffer.pieces[0].steps, "An LSTM")
            unroll, length = functools.partial(preprocessing.states_before, policy), config.model["max_seq_len"]
            self.draws = SequenceSampler(
                self.buffer, self._gather, unroll, self._batch_size, length, self._run_length, seed
            )

    def _prepared(self, steps: LoggedSteps) -> LoggedSteps:
        steps = preprocessing.postprocessed(self._policy, steps)
        if not self._bootstraps:
            return steps
        with self._policy.parts.device.scope():
            encoded = self._policy.codec.encode_actions(nests.map_leaves(tf.constant, steps.columns["actions"]))
        return steps.with_columns({"new_actions": nests.map_leaves(np.asarray, encoded)})  # `_gather` shifts them.

    def _gather(self, steps: LoggedSteps, index: np.ndarray) -> Columns:
        if not self._bootstraps:
            return steps.rows(index)
        rows, last = steps.transitions(index, self._config["n_step"], self._config.gamma)
        is_known = steps.is_contiguous[last]
        return rows | {"new_actions": take(steps.columns["new_actions"], last + is_known), "has_new_action": is_known}

    def __len__(self) -> int:
        return len(self.buffer)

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
            rows = self.draws.draw(done, count := run_length(self._policy, most))
        self.buffer.advance(count * self._batch_size)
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

    def _rows(self, pieces: list[Piece], fractions: np.ndarray) -> Columns:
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

    def _new_pool(self, pieces: list[Piece], number: int, count: int) -> _SequencePool:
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

    def _spans(self, piece: Piece, piece_index: int) -> np.ndarray:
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
