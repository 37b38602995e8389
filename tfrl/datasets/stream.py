"""Reads a `tf.data.Dataset` of transitions in pieces that each fit in memory."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.datasets.logged_steps import LoggedSteps, joined
from tfrl.datasets.validation import KNOWN_COLUMNS, ColumnValidator, Spaces, check_names
from tfrl.errors import DataError
from tfrl.nests import Columns

_PIECE_BYTES, _PIECE_ROWS = 2**21, 4096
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


def _with_ranks(source: tf.data.Dataset) -> tf.data.Dataset:
    """`tf.numpy_function` and the like leave shapes open. The first element tells a transition from a batch."""
    try:
        first = next(iter(source), None)
    except tf.errors.OpError as error:
        raise DataError(f"Reading the tf.data.Dataset failed at its start: {error.message}") from error
    if first is None:
        raise DataError(_EMPTY)
    return source.map(
        lambda element: nests.map_leaves(lambda leaf, like: tf.ensure_shape(leaf, [None] * like.ndim), element, first)
    )


def extremes(source: tf.data.Dataset) -> Columns:
    """Two rows, with the least and the greatest of each number in `source`. They suffice to guess the spaces."""
    if _is_endless(source):
        raise DataError("A tf.data.Dataset that repeats for ever needs observation_space= and action_space=.")
    is_single = source.element_spec["rewards"].shape in ([], [1])
    found: list[Columns] = []
    for batch in (source.batch(256) if is_single else source).as_numpy_iterator():
        # A value that is not finite is refused later, with its row.
        rows = nests.map_leaves(lambda leaf: np.nan_to_num(leaf, posinf=0, neginf=0), joined([*found, batch]))
        found = [nests.map_leaves(lambda leaf: np.stack([leaf.min(0), leaf.max(0)]), rows)]
    if not found:
        raise DataError(_EMPTY)
    return found[0]


def _is_endless(source: tf.data.Dataset) -> bool:
    return bool(source.cardinality() == tf.data.INFINITE_CARDINALITY)


class DatasetStream:
    """Yields a `tf.data.Dataset` as `LoggedSteps`, and reads it anew on each pass.

    A piece ends with an episode, unless that episode is longer than a piece.

    Args:
        source: Transitions or batches of them, from `known_columns`.
        given: The spaces to check them against.
    """

    def __init__(self, source: tf.data.Dataset, given: Spaces) -> None:
        self.is_endless = _is_endless(source)
        self._validator = ColumnValidator(given)
        self.converters: list[ColumnValidator] = []
        shape = source.element_spec["rewards"].shape
        is_single = shape.rank == 0 or (shape.rank == 1 and shape[0] == 1 and not _has_batch_axis(source, given))
        rows = int(np.clip(_PIECE_BYTES // spaces.nbytes(given.observation_space), 16, _PIECE_ROWS))
        self._batches = (source if is_single else source.unbatch()).batch(rows)
        self.is_reordered = len({next(iter(self)).digest() for _ in range(3)}) > 1  # Most faults show here too.

    def converted(self, converter: ColumnValidator) -> Self:
        """The same rows in the spaces of `converter`."""
        stream = copy.copy(self)
        stream.converters = [*self.converters, converter]
        next(iter(stream))  # Most faults show in the first rows.
        return stream

    def __iter__(self) -> Iterator[LoggedSteps]:
        pending: Columns | None = None  # The last episode so far, whose end or next row has yet to come.
        offset = episode = 0
        try:
            for batch in self._batches.as_numpy_iterator():
                rows = batch if pending is None else joined([pending, batch])
                steps = self._checked(rows, offset, episode)
                cut = int(steps.starts[-1]) or len(steps) - 1
                pending = nests.map_leaves(lambda leaf, cut=cut: leaf[cut:], rows)
                offset, episode = offset + cut, int(steps.episodes[cut])
                if cut:
                    yield steps.head(cut)
        except tf.errors.OpError as error:
            raise DataError(f"Reading the tf.data.Dataset failed after row {offset}: {error.message}") from error
        if pending is None:
            raise DataError(_EMPTY)
        yield self._checked(pending, offset, episode)

    def _checked(self, rows: Columns, offset: int, episode: int) -> LoggedSteps:
        try:
            steps = self._validator.steps(rows, episode)
            for converter in self.converters:
                steps = converter.converted(steps)
        except DataError as error:  # Its row number counts from the start of the piece.
            raise DataError(re.sub(r"(?<=row )\d+", lambda row: str(offset + int(row[0])), str(error))) from None
        return steps


def _has_batch_axis(source: tf.data.Dataset, given: Spaces) -> bool:
    """Tells from the observations whether rewards of shape [1] are one transition's, or a batch of one."""
    rank = nests.flatten(source.element_spec["obs"])[0].shape.rank
    return rank is not None and rank > nests.flatten(spaces.zeros(given.observation_space))[0].ndim
