"""Exact distances to the k-th nearest neighbour, within a batch and in a memory of past embeddings.

A matrix product ranks neighbours fast, but its rounding grows with the square of the points' norms and can
swamp a small distance. So it only nominates candidates, whose distances are then measured by subtraction. A row
for which the rounding could have hidden a nearer point is searched again in float64, and at last by subtraction
alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfrl.config.options import Option
from tfrl.errors import DataError
from tfrl.graph.compilation import size_of
from tfrl.graph.variables import AddVariable, first_copy

_MAX_SCORES = 2**23  # In one block: 32 MB of float32.
_MAX_ROWS = 256  # In one block.
_GROUP = 16  # Scores in one group of `_highest`.
_SPARE = 2  # Candidates beyond the k-th. The gap to the last of them is what proves the k-th right.
_TIE = 1e-5  # Squared distances that differ by less than this share count as equal.
_POSITIVE = Option(None, kind=int, low=1)
_EMPTY = np.iinfo(np.int64).min
# One observation gives embeddings this far apart, as a share of their norm, in batches of different sizes.
_RESOLUTION = 1e-5

_Size: TypeAlias = tf.Tensor | int  # A Python int where the trace knows it.
# Indices of rows [B] -> (their squared distances [B], whether each is proved right [B]).
_Search: TypeAlias = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def compute_states_entropy(obs_embeds: tf.Tensor | npt.ArrayLike, embed_dim: int, k_nn: int) -> tf.Tensor | np.ndarray:
    """Gives each row's Euclidean distance to its `k_nn`-th nearest other row, `[rows]`.

    State entropy is estimated from these distances (Seo et al. 2021, arXiv:2102.09430). They are exact to rounding,
    also for duplicates and far from the origin. A tensor gives a tensor, and anything else an array.

    Args:
        obs_embeds: `[..., embed_dim]`. The leading axes are flattened into rows.
        embed_dim: The size of an embedding.
        k_nn: Which neighbour counts, from 1. With too few rows the farthest stands in, and a lone row gets 0.

    Example:
        ```python
        distances = tfrl.exploration.compute_states_entropy([[0.0], [1.0], [3.0]], embed_dim=1, k_nn=2)
        assert distances.tolist() == [3, 2, 3]
        ```
    """
    width, k = _POSITIVE.check(embed_dim, "embed_dim"), _POSITIVE.check(k_nn, "k_nn")
    if tf.is_symbolic_tensor(obs_embeds):
        tensor = tf.convert_to_tensor(obs_embeds)
        _check_shape(tensor.shape, width)
        dtype = tf.float32 if tensor.dtype == tf.float32 else tf.float64
        return _among_themselves(dtype)(tf.reshape(tf.cast(tensor, dtype), [-1, width]), k)
    points = _as_points(obs_embeds, width)
    distances = _among_themselves(tf.as_dtype(points.dtype))(tf.constant(points), tf.constant(k))
    return distances if tf.is_tensor(obs_embeds) else distances.numpy()


def _as_points(given: npt.ArrayLike, width: int) -> np.ndarray:
    try:
        points = np.asarray(given)
        points = points if points.dtype == np.float32 else points.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"obs_embeds must be an array of numbers: {error}") from None
    _check_shape(points.shape, width)
    if not np.isfinite(points).all():
        raise DataError("obs_embeds holds NaN or infinity.")
    largest = max(points.max(initial=0), -points.min(initial=0))
    # Beyond this range, squares overflow or vanish in float32.
    return (points if 1e-10 < largest < 1e15 else points.astype(np.float64)).reshape(-1, width)


def _check_shape(shape: Sequence[int | None], width: int) -> None:
    last = shape[-1] if len(shape) else 1
    if last is not None and (last != width if len(shape) > 1 else last % width):
        raise DataError(f"obs_embeds has the shape {tuple(shape)}, but embed_dim is {width}.")


@functools.cache
def _among_themselves(dtype: tf.DType) -> Callable[..., tf.Tensor]:
    """The search of points among themselves, as one trace for every shape and k."""

    def search(points: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
        count = tf.shape(points)[0]
        return kth_distances(points, tf.ones([count], tf.bool), count, k)

    specs = tf.TensorSpec([None, None], dtype), tf.TensorSpec([], tf.int32)
    return tf.function(search, input_signature=specs, autograph=False)


def kth_distances(
    points: tf.Tensor, counted: tf.Tensor, num_queries: _Size, k: _Size, resolution: float = 0.0
) -> tf.Tensor:
    """For each of the first `num_queries` of `points` [R, D], the distance to its k-th nearest other point.

    Only points where `counted` [R] is true are neighbours, and the rest get 0. All must be finite. Where
    there are too few, the farthest stands in. A distance below `resolution` x the point's norm is not refined.
    Every shape inside follows from those of the arguments, so XLA can compile it.
    """
    total, width = size_of(points, 0), size_of(points, 1)
    queries, wanted = points[:num_queries], counted[:num_queries]
    rank = tf.minimum(k, tf.reduce_sum(tf.cast(counted, tf.int32)) - 1)  # k, or as many others as there are.
    num_candidates = _at_most(k + 1 + _SPARE, total)  # A row nominates itself too.
    floor = resolution**2 * _squared_norms(queries)

    def measure(rows: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
        """The rank-th smallest squared distance [B] from `rows` [B] to their `candidates` [B, C]."""
        squares = tf.math.squared_difference(tf.gather(points, candidates), tf.gather(points, rows)[:, None])
        is_other = tf.gather(counted, candidates) & (candidates != rows[:, None])
        nearness = tf.where(is_other, -tf.reduce_sum(squares, -1), points.dtype.min)
        return -tf.gather(tf.math.top_k(nearness, num_candidates).values, rank - 1, axis=1)

    def by_product(dtype: tf.DType) -> _Search:
        weights = tf.cast(wanted, points.dtype)[:, None]
        centre = tf.reduce_sum(weights * queries, 0) / tf.reduce_sum(weights)
        wide = tf.float64 if tf.float64 in (dtype, points.dtype) else tf.float32
        padding = [0, -total % _GROUP]
        centred = tf.pad(tf.cast(tf.cast(points, wide) - tf.cast(centre, wide), dtype), [padding, [0, 0]])
        norms = _squared_norms(centred)
        offsets = tf.where(tf.pad(counted, [padding]), -norms / 2, dtype.min / 4)
        # The worst case for a sum of D products, with room for centring and for the few steps below.
        terms, limits = tf.cast(width + 8, dtype), np.finfo(dtype.as_numpy_dtype)
        fits = tf.reduce_all(norms < dtype.max / 64)  # If not, scores may overflow, and prove nothing.

        def search(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # q.r - |r|^2 / 2 = (|q|^2 - |q - r|^2) / 2, [B, R]
            scores = tf.nn.bias_add(tf.matmul(tf.gather(centred, rows), centred, transpose_b=True), offsets)
            best, candidates = _highest(scores, num_candidates)
            found, own_norms = measure(rows, tf.minimum(candidates, total - 1)), tf.gather(norms, rows)
            squares = tf.cast(found, dtype)
            # A nearer point would have a norm below |q| + distance, which bounds the error in its score.
            error = terms * (limits.epsneg * tf.square(2 * tf.sqrt(own_norms) + tf.sqrt(squares)) + 4 * limits.tiny)
            nearest_unseen = own_norms - 2 * best[:, -1] - error
            return found, fits & ((nearest_unseen >= (1 - _TIE) * squares) | (found <= tf.gather(floor, rows)))

        return search

    def by_subtraction(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        squares = tf.reduce_sum(tf.math.squared_difference(points, tf.gather(points, rows)), -1)  # One row.
        nearest = tf.math.top_k(tf.where(counted, -squares, points.dtype.min)[None], num_candidates)
        return measure(rows, nearest.indices), tf.constant([True])

    # A block holds a score for each point, and then a difference for each candidate.
    block = _at_most(_at_most(_MAX_SCORES // (total + num_candidates * width + 1) + 1, _MAX_ROWS), num_queries)
    state = tf.zeros([num_queries], points.dtype), wanted & (rank > 0)
    # A GPU may multiply float32 with 10 bits of precision, for which the bound above does not hold.
    for dtype in [tf.float64] if tf.config.get_visible_devices("GPU") else [tf.float32, tf.float64]:
        state = _refine(functools.partial(by_product, dtype), block, *state)
        block = _at_most(block, _MAX_ROWS // 4)  # Few rows are left, and a block costs the same however full.
    return tf.sqrt(_refine(lambda: by_subtraction, 1, *state)[0])


def _refine(
    make_search: Callable[[], _Search], block: _Size, squares: tf.Tensor, pending: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Searches for the `pending` [Q] rows, `block` at a time. Gives `squares` and `pending` after that."""
    count = tf.reduce_sum(tf.cast(pending, tf.int32))

    def run() -> tuple[tf.Tensor, tf.Tensor]:
        search, queue = make_search(), _true_indices(pending, size_of(pending, 0))

        def step(start: tf.Tensor, squares: tf.Tensor, pending: tf.Tensor) -> tuple[tf.Tensor, ...]:
            rows = tf.gather(queue, tf.minimum(start + tf.range(block), count - 1))  # The last may repeat.
            found, is_proved = search(rows)
            return (
                start + block,
                tf.tensor_scatter_nd_update(squares, rows[:, None], found),
                tf.tensor_scatter_nd_update(pending, rows[:, None], tf.cast(~is_proved, tf.float32)),
            )

        # Two blocks at a time keep two cores busy; the default of ten would hold ten in memory.
        first = 0, squares, tf.cast(pending, tf.float32)  # A GPU cannot scatter flags.
        loop = tf.while_loop(lambda start, *_: start < count, step, first, parallel_iterations=2)
        return loop[1], loop[2] > 0

    return tf.cond(count > 0, run, lambda: (squares, pending))


def _highest(scores: tf.Tensor, count: _Size) -> tuple[tf.Tensor, tf.Tensor]:
    """`top_k` of [B, R], for R a multiple of `_GROUP`, several times as fast.

    `top_k` reads one number at a time, and a maximum many. The best `count` lie in the `count` groups with the
    highest maxima, so `top_k` need read only the maxima and then those groups.
    """
    rows, num_groups = size_of(scores, 0), size_of(scores, 1) // _GROUP
    groups = tf.reshape(scores, [-1, _GROUP])
    maxima, chosen = tf.math.top_k(tf.reshape(tf.reduce_max(groups, 1), [rows, -1]), _at_most(count, num_groups))
    members = tf.reshape(tf.gather(groups, chosen + num_groups * tf.range(rows)[:, None]), [rows, -1])
    # `count` members reach the lowest of those maxima. Levelling the rest spares `top_k` most of its swaps.
    bar = tf.where(count <= num_groups, maxima[:, -1:], scores.dtype.min)
    best, places = tf.math.top_k(tf.where(members < bar, scores.dtype.min, members), count)
    return best, tf.gather(chosen, places // _GROUP, batch_dims=1) * _GROUP + places % _GROUP


def _squared_norms(points: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(points), -1)


def _true_indices(flags: tf.Tensor, size: _Size) -> tf.Tensor:
    """Where the last `size` true `flags` are, in order, and then zeros: `tf.where` with a fixed shape."""
    ones = tf.cast(flags, tf.int32)
    places = tf.cumsum(ones, exclusive=True) - tf.maximum(tf.reduce_sum(ones) - size, 0)
    # A negative segment is dropped.
    return tf.math.unsorted_segment_sum(tf.range(size_of(flags, 0)), tf.where(flags, places, -1), size)


def _at_most(size: _Size, limit: _Size) -> _Size:
    """The smaller of two sizes, as a Python int if both are."""
    return min(size, limit) if isinstance(size, int) and isinstance(limit, int) else tf.minimum(size, limit)


class EmbeddingMemory:
    """A ring buffer of the newest `size` embeddings, each with the id of its row.

    Ids keep a row from being its own neighbour when replay draws it twice, or while it is still in the memory. Two rows
    with equal embeddings but different ids are two visits, and each other's neighbours.

    Args:
        add_variable: Registers the variables.
        name: Their prefix.
        size: How many embeddings it keeps. With 0, only a batch's own rows are neighbours.
        width: The size of an embedding.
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
        span = _at_most(size_of(embeds, 0), self.size)
        rows, steps = _true_indices(wanted, span), tf.range(span, dtype=tf.int64)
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
