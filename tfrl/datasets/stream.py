"""From a `tf.data.Dataset` of transitions to pieces that each fit in memory."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.datasets.logged_steps import LoggedSteps, joined
from tfrl.datasets.validation import KNOWN, ColumnValidator, Spaces, check_names
from tfrl.errors import DataError
from tfrl.nests import Columns
from tfrl.spaces import zeros

_PIECE_BYTES, _PIECE_ROWS = 2**21, 4096
_EMPTY = "The tf.data.Dataset is empty. It is read many times, so a generator must start anew."


def known_columns(source: tf.data.Dataset) -> tf.data.Dataset:
    if not isinstance(source.element_spec, Mapping):
        raise DataError(
            'Each element of a tf.data.Dataset must be a dict of columns, such as {"obs": ..., "actions": ...}, '
            f"not {source.element_spec}."
        )
    check_names(list(source.element_spec))
    known = source.map(lambda element: {name: element[name] for name in KNOWN if name in element})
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
    """Two rows, of each number's least and greatest. They give the same guess at the spaces as all rows would."""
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
    """Of a source that has only `known_columns`.

    Each pass reads it anew. A piece ends with an episode, unless that episode is longer than a piece.
    """

    def __init__(self, source: tf.data.Dataset, spaces: Spaces) -> None:
        self.is_endless = _is_endless(source)
        self._reader = ColumnValidator(spaces)
        self.converters: list[ColumnValidator] = []
        shape = source.element_spec["rewards"].shape
        row_bytes = sum(leaf.nbytes for leaf in nests.flatten(zeros(spaces.observation_space)))
        rows = int(np.clip(_PIECE_BYTES // row_bytes, 16, _PIECE_ROWS))
        if shape.rank == 0 or (shape.rank == 1 and shape[0] == 1 and not _has_batch_axis(source, spaces)):
            self._batches = source.batch(rows)
        else:
            self._batches = source.unbatch().batch(rows)

    def then(self, converter: ColumnValidator) -> Self:
        """The same rows in other spaces."""
        twin = copy.copy(self)
        twin.converters = [*self.converters, converter]
        next(iter(twin))
        return twin

    def __iter__(self) -> Iterator[LoggedSteps]:
        waiting: Columns | None = None  # The last episode so far, whose end or next row has yet to come.
        offset = episode = 0
        try:
            for batch in self._batches.as_numpy_iterator():
                rows = batch if waiting is None else joined([waiting, batch])
                steps = self._checked(rows, offset, episode)
                cut = int(steps.starts[-1]) or len(steps) - 1
                waiting = nests.map_leaves(lambda leaf, cut=cut: leaf[cut:], rows)
                offset, episode = offset + cut, int(steps.episodes[cut])
                if cut:
                    yield steps.head(cut)
        except tf.errors.OpError as error:
            raise DataError(f"Reading the tf.data.Dataset failed after row {offset}: {error.message}") from error
        if waiting is None:
            raise DataError(_EMPTY)
        yield self._checked(waiting, offset, episode)

    def _checked(self, rows: Columns, offset: int, episode: int) -> LoggedSteps:
        try:
            steps = self._reader.steps(rows, episode)
            for converter in self.converters:
                steps = converter.converted(steps)
        except DataError as error:  # It counts from the start of the piece.
            raise DataError(re.sub(r"(?<=row )\d+", lambda row: str(offset + int(row[0])), str(error))) from None
        return steps


def _has_batch_axis(source: tf.data.Dataset, spaces: Spaces) -> bool:
    """Rewards of shape [1] may be one transition's, or a batch of one."""
    given, own = nests.flatten(source.element_spec["obs"])[0], nests.flatten(zeros(spaces.observation_space))[0]
    return given.shape.rank is not None and given.shape.rank > own.ndim
