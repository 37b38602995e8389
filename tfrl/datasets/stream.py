"""Reads a `tf.data.Dataset` of transitions in pieces that each fit in memory."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.datasets.logged_steps import LoggedSteps, equal_rows, joined
from tfrl.datasets.validation import EPISODE_ID, KNOWN_COLUMNS, ColumnValidator, Spaces, check_names
from tfrl.errors import DataError
from tfrl.nests import Columns

_PIECE_BYTES, _PIECE_ROWS = 2**21, 4096
_MOST_PADDING = 10_000  # After more flagged rows in a row, they are episodes of one step.
_EMPTY = "The tf.data.Dataset is empty. It is read many times, so a generator must start anew."


def known_columns(source: tf.data.Dataset) -> tf.data.Dataset:
    """`source` without the columns that a data set does not read, and with the rank of each column known."""
    if not isinstance(source.element_spec, Mapping):
        raise DataError(
            'Each element of a tf.data.Dataset must be a dict of columns, such as {"obs": ..., "actions": ...}, '
            f"not {source.element_spec}."
        )
    check_names(list(source.element_spec))
    known = source.map(lambda element: {name: element[name] for name in KNOWN_COLUMNS if name in element})
    return _with_ranks(known) if any(spec.shape.rank is None for spec in nests.flatten(known.element_spec)) else known


def _elements(source: tf.data.Dataset) -> Iterator[Columns]:
    try:
        yield from source.as_numpy_iterator()
    except tf.errors.OpError as error:
        raise DataError(f"Reading the tf.data.Dataset failed: {error.message.partition('Traceback')[0]}") from error


def _with_ranks(source: tf.data.Dataset) -> tf.data.Dataset:
    """`tf.numpy_function` and the like leave shapes open. The first element tells a transition from a batch."""
    if (first := next(_elements(source), None)) is None:
        raise DataError(_EMPTY)
    return source.map(
        lambda element: nests.map_leaves(
            lambda leaf, like: tf.ensure_shape(leaf, [None] * np.ndim(like)), element, first
        )
    )


def extremes(source: tf.data.Dataset) -> Columns:
    """The least and the greatest of each number in `source`, and each integer action. They suffice to guess spaces."""
    if _is_endless(source):
        raise DataError("A tf.data.Dataset that repeats for ever needs observation_space= and action_space=.")
    is_single = source.element_spec["rewards"].shape in ([], [1])
    found: list[Columns] = []
    for batch in _elements(source.batch(256) if is_single else source):
        batch.pop(EPISODE_ID, None)
        # A value that is not finite is refused later, with its row.
        rows = nests.map_leaves(lambda leaf: np.nan_to_num(leaf, posinf=0, neginf=0), joined([*found, batch]))
        found = [nests.map_leaves(_bounds, rows) | {"actions": nests.map_leaves(_choices, rows["actions"])}]
    if not found:
        raise DataError(_EMPTY)
    return found[0]


def _bounds(leaf: np.ndarray) -> np.ndarray:
    return np.stack([leaf.min(0), leaf.max(0)])


def _choices(leaf: np.ndarray) -> np.ndarray:
    return _bounds(leaf) if leaf.dtype.kind == "f" else np.unique(leaf, axis=0)


def _is_endless(source: tf.data.Dataset) -> bool:
    return bool(source.cardinality() == tf.data.INFINITE_CARDINALITY)


class DatasetStream:
    """Yields a `tf.data.Dataset` as `LoggedSteps`, and reads it anew on each pass.

    A piece ends with an episode, unless that episode is longer than a piece.

    Args:
        source: Transitions or batches of them, from `known_columns`.
        given: The spaces to check them against.
        may_be_endless: Whether it is unknown if they end. An `interleave` or a `filter` hides a `repeat`.
    """

    def __init__(self, source: tf.data.Dataset, given: Spaces, may_be_endless: bool) -> None:
        self.is_endless = _is_endless(source)
        self.may_be_endless = may_be_endless
        self._validator = ColumnValidator(given)
        self.converters: list[Callable[[LoggedSteps], LoggedSteps]] = []
        shape = source.element_spec["rewards"].shape
        is_single = shape.rank == 0 or (shape.rank == 1 and shape[0] == 1 and not _has_batch_axis(source, given))
        rows = int(np.clip(_PIECE_BYTES // spaces.nbytes(given.observation_space), 16, _PIECE_ROWS))
        self._batches = (source if is_single else source.unbatch()).batch(rows)
        self.is_reordered = len({next(iter(self)).digest() for _ in range(3)}) > 1  # Most faults show here too.

    def converted(self, converter: Callable[[LoggedSteps], LoggedSteps]) -> Self:
        """The same rows, as `converter` changes each piece."""
        stream = copy.copy(self)
        stream.converters = [*self.converters, converter]
        next(iter(stream))  # Most faults show in the first rows.
        return stream

    def __iter__(self) -> Iterator[LoggedSteps]:
        pending: Columns | None = None  # The last episode so far, whose end or next row has yet to come.
        offset = episode = 0
        unended = None if self.is_endless else set[object]()  # An endless stream's ids all come again.
        for batch in _elements(self._batches):
            rows = batch if pending is None else joined([pending, batch])
            cut = _cut(rows)
            pending = nests.map_leaves(lambda leaf, cut=cut: leaf[cut:], rows)
            if cut:  # The row at the cut shows whether the one before it goes on.
                ahead = nests.map_leaves(lambda leaf, cut=cut: leaf[: cut + 1], rows)
                steps = self._checked(ahead, offset, episode, unended)
                offset, episode = offset + cut, int(steps.episodes[-1])
                yield steps.head(len(steps) - 1)
        if pending is None:
            raise DataError(_EMPTY)
        yield self._checked(pending, offset, episode, unended)

    def _checked(self, rows: Columns, offset: int, episode: int, unended: set[object] | None) -> LoggedSteps:
        try:
            steps = self._validator.steps(rows, episode, unended)
            for converter in self.converters:
                steps = converter(steps)
        except DataError as error:  # Its row number counts from the start of the piece.
            raise DataError(re.sub(r"(?<=row )\d+", lambda row: str(offset + int(row[0])), str(error))) from None
        return steps


def _cut(rows: Columns) -> int:
    """Where a piece ends: at the last episode's start, or else inside it, but never among rows that may be padding."""
    count = len(rows["rewards"])
    is_open = ~np.logical_or(*(np.reshape(rows[name], (count, -1))[:, 0] for name in ("terminateds", "truncateds")))
    follows = is_open[:-1]
    if EPISODE_ID in rows:
        follows = follows & equal_rows(rows[EPISODE_ID][:-1], rows[EPISODE_ID][1:])
    if len(starts := np.flatnonzero(is_open[1:] & ~follows) + 1):
        return int(starts[-1])
    last_open = np.flatnonzero(is_open)[-1:]
    return int(last_open[0]) if len(last_open) and count - last_open[0] < _MOST_PADDING else count - 1


def _has_batch_axis(source: tf.data.Dataset, given: Spaces) -> bool:
    """Tells from the observations whether rewards of shape [1] are one transition's, or a batch of one."""
    rank = nests.flatten(source.element_spec["obs"])[0].shape.rank
    return rank is not None and rank > nests.flatten(spaces.zeros(given.observation_space))[0].ndim
