"""A ring of past embeddings, and the distances from new ones to it."""

import numpy as np
import tensorflow as tf

from tfrl.exploration.neighbours import at_most, kth_distances, true_indices
from tfrl.graph.chunks import size_of
from tfrl.graph.variables import AddVariable, first_copy

_EMPTY = np.iinfo(np.int64).min
# One observation gives embeddings this far apart, as a share of their norm, in batches of different sizes.
_RESOLUTION = 1e-5


class EmbeddingMemory:
    """The newest `size` embeddings, each under the id of its row.

    Ids tell a row from its copies: replay draws it again while it is still here, or twice in one batch. Two rows
    with equal embeddings are two visits, and each other's neighbours.
    """

    def __init__(self, add_variable: AddVariable, name: str, size: int, width: int) -> None:
        self.size = size
        if size:
            # A mirrored variable takes no scatter of this kind, and only the first device ever searches.
            self._embeds = first_copy(add_variable(f"{name}/embeds", np.zeros((size, width), np.float32), "learner"))
            self._ids = add_variable(f"{name}/ids", np.full(size, _EMPTY), "learner")
            self._num_added = add_variable(f"{name}/num_added", 0, "learner")

    def distances(
        self, embeds: tf.Tensor, is_real: tf.Tensor, ids: tf.Tensor | None, k: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """From each of `embeds` [B, D] to its k-th nearest other row, in the batch or here.

        Without `ids` [B], every row is distinct and new. Rows where `is_real` [B] is false take no part.
        Gives (distances [B], whether each had a neighbour to measure [B]).
        """
        count, counted = size_of(embeds, 0), is_real
        if ids is not None:
            firsts = _first_copies(ids, is_real)
            counted &= firsts == tf.range(count)
        if self.size:
            held = self._ids != _EMPTY
            if ids is not None:  # The copy in the batch stands for the one here.
                held &= ~_is_among(self._ids, tf.where(is_real, ids, _EMPTY))
            embeds, counted = tf.concat([embeds, self._embeds], 0), tf.concat([counted, held], 0)
        found = kth_distances(embeds, counted, count, k, _RESOLUTION)
        is_measured = is_real & (tf.reduce_sum(tf.cast(counted, tf.int32)) > 1)
        return tf.where(is_measured, found if ids is None else tf.gather(found, firsts), 0.0), is_measured

    def lacks(self, ids: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
        """Which rows [B] are neither here nor copies of an earlier row of the batch."""
        is_first = is_real & (_first_copies(ids, is_real) == tf.range(size_of(ids, 0)))
        return is_first & ~_is_among(ids, self._ids) if self.size else is_first

    def add(self, embeds: tf.Tensor, ids: tf.Tensor, wanted: tf.Tensor) -> None:
        """Writes the `wanted` [B] rows over the oldest. If they do not all fit, the last ones stay."""
        if not self.size:
            return
        span = at_most(size_of(embeds, 0), self.size)
        rows, steps = true_indices(wanted, span), tf.range(span, dtype=tf.int64)
        count = tf.minimum(tf.reduce_sum(tf.cast(wanted, tf.int64)), tf.cast(span, tf.int64))
        slots = (self._num_added + steps) % self.size
        # Slots beyond `count` are given what they hold, so that no shape depends on the data.
        for variable, new, is_new in (
            (self._embeds, embeds, steps[:, None] < count),
            (self._ids, ids, steps < count),
        ):
            values = tf.where(is_new, tf.gather(new, rows), tf.gather(variable, slots))
            variable.scatter_nd_update(slots[:, None], values)
        self._num_added.assign_add(count)


def _first_copies(ids: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    """For each row [B], the index of the first real row with its id. Padding gets any index."""
    count = size_of(ids, 0)
    return tf.reduce_min(tf.where((ids[:, None] == ids) & is_real, tf.range(count), count - 1), 1)


def _is_among(ids: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """Whether each of `ids` [A] is one of `others` [B], without an [A, B] table."""
    ordered = tf.math.top_k(others, size_of(others, 0)).values[::-1]
    return tf.gather(ordered, tf.searchsorted(ordered[:-1], ids)) == ids
