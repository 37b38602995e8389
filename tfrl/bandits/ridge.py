"""Bayesian ridge regressions that learn from batches, in square-root form.

With A = lambda I + sum of w x x^T, each keeps theta = A^-1 sum of w r x and a `root` with root^T root = A^-1.
A itself is never formed: its condition number is the square of the root's, and large or collinear features would
round lambda away. New rows are whitened by the root, and the root is corrected by their Cholesky factor.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.errors import ConfigError
from tfrl.graph.chunks import BUDGET, size_of
from tfrl.memory import machine_memory

_WORKING_COPIES = 8  # Of the roots, during an update that touches all of them.
_MAX_PASSES = 6


class Posterior(NamedTuple):
    """Of K regressions on D features."""

    root: Any  # [K, D, D]
    theta: Any  # [K, D]
    tallies: Any  # [K, 2]: the sums of the weights, and of squared standardised prediction errors.


class BayesianRidge(keras.Layer):
    """`count` independent regressions on `size` features, in float64."""

    def __init__(self, count: int, size: int, lambda_: float) -> None:
        _check_fits(count, size)
        super().__init__(dtype="float64")
        self.count, self.size = count, size

        def weight(name: str, value: tf.Tensor) -> keras.Variable:
            return self.add_weight(value.shape, lambda *_, **__: value, name=name, trainable=False)

        self.root = weight("root", tf.eye(size, batch_shape=[count], dtype=tf.float64) * lambda_**-0.5)
        self.theta = weight("theta", tf.zeros([count, size], tf.float64))
        self.tallies = weight("tallies", tf.zeros([count, 2], tf.float64))
        self.largest_reward = weight("largest_reward", tf.zeros([], tf.float64))
        # Saved, so that statistics gathered under another penalty can be refused.
        self.lambda_ = weight("lambda", tf.constant(lambda_, tf.float64))
        self.built = True

    def reward_scale(self, share: float) -> tf.Tensor:
        """An alpha for each regression, [K], in the units of the rewards: `share` of the model's typical error.

        That is the root mean square of the errors made in predicting each row from those before it, each divided
        by sqrt(1 + x^T A^-1 x), with the largest reward as a first error. It is the same in any order of the rows.
        """
        weight, errors = tf.unstack(self.tallies.value, 2, axis=1)
        largest = tf.square(self.largest_reward.value)
        largest = tf.where(largest > 0, largest, 1.0)
        pooled = (largest + tf.reduce_sum(errors)) / (1 + tf.reduce_sum(weight))
        # By the pooled error alone, a much-played arm with steady rewards starves a noisy one, and where all
        # rewards are far above 0 the first arm played keeps its lead for good.
        own = (tf.where(weight < 0.5, 4 * largest, largest) + errors) / (1 + weight)  # Untried: twice the largest.
        return share * tf.sqrt(tf.maximum(pooled, own))

    def fit(
        self, features: Callable[[Any], tf.Tensor], rewards: tf.Tensor, index: tf.Tensor, weights: Any
    ) -> tf.Tensor:
        """Adds B rows, each to the regression that `index` names. `features(rows)` gives [b, D] for a slice.

        `weights` is [B] or None. Returns whether the result was finite. If not, nothing changes.
        """
        state = Posterior(self.root.value, self.theta.value, self.tallies.value)
        rows = size_of(rewards, 0)
        is_single = isinstance(rows, int) and rows == 1
        touched, local = (index, index) if is_single else tf.unique(index)
        old = Posterior(*(tf.gather(variable, touched) for variable in state))
        if is_single:
            new = _add_row(old, features(slice(None)), rewards, tf.ones_like(rewards) if weights is None else weights)
        elif isinstance(rows, int) and rows * self.size <= BUDGET:
            new = _add_rows(old, features(slice(None)), rewards, local, weights)
        else:
            # Never so few rows that factorising costs more than reading them.
            step = tf.maximum(BUDGET // self.size, tf.size(touched) * self.size)

            def add_chunk(start: tf.Tensor, so_far: Posterior) -> tuple[tf.Tensor, Posterior]:
                part = slice(start, start + step)
                own_weights = None if weights is None else weights[part]
                after = _add_rows(so_far, features(part), rewards[part], local[part], own_weights)
                return start + step, Posterior(*map(tf.ensure_shape, after, (each.shape for each in old)))

            new = tf.while_loop(lambda start, _: start < rows, add_chunk, (0, old), parallel_iterations=1)[1]
        counted = rewards if weights is None else tf.where(weights > 0, rewards, 0.0)
        largest = tf.maximum(self.largest_reward.value, tf.reduce_max(tf.abs(counted)))
        is_finite = tf.math.is_finite(tf.add_n([tf.square(largest), *(tf.reduce_sum(part) for part in new)]))
        for variable, before, after in zip(state, old, new, strict=True):
            variable.scatter_nd_update(touched[:, None], tf.where(is_finite, after, before))
        self.largest_reward.value.assign(tf.where(is_finite, largest, self.largest_reward.value))
        return is_finite


def _add_row(old: Posterior, x: tf.Tensor, reward: tf.Tensor, weight: tf.Tensor) -> Posterior:
    """Potter's square-root update of one regression by one row x [1, D], in O(D^2) and with no factorisation."""
    scale = tf.sqrt(weight)
    x = x * scale
    z = tf.reduce_sum(old.root * x[:, None], 2)  # [1, D]
    gain = tf.reduce_sum(old.root * z[:, :, None], 1)  # A^-1 x
    variance = 1 + tf.reduce_sum(z * z)
    error = scale * reward - tf.reduce_sum(x * old.theta)
    # An infinite variance would pass for a row that says nothing.
    variance = tf.where(tf.math.is_finite(variance), variance, tf.constant(math.nan, tf.float64))
    return Posterior(
        old.root - (z / (variance + tf.sqrt(variance)))[:, :, None] * gain[:, None],
        old.theta + gain * (error / variance),
        old.tallies + tf.stack([weight, error * error / variance], 1),
    )


def _add_rows(old: Posterior, x: tf.Tensor, rewards: tf.Tensor, index: tf.Tensor, weights: Any) -> Posterior:
    """Updates T regressions by rows x [B, D], in O(B D^2 + T D^3).

    Where the whitened rows are ill-conditioned, the factor found serves to whiten them again: shifted Cholesky QR
    (Fukaya et al. 2020, arXiv:1809.11085), which is as accurate as QR and usually needs a single pass.
    """
    count, size = tf.shape(old.theta)[0], x.shape[1]
    picks, owner, sizes = _blocks(index, count)
    rows = tf.concat([x, rewards[:, None]], 1)
    if weights is not None:
        rows *= tf.sqrt(weights)[:, None]
    rows = tf.gather(tf.concat([rows, tf.zeros([1, size + 1], tf.float64)], 0), picks)  # [blocks, m, D + 1]
    to_error = tf.concat([-old.theta, tf.ones([count, 1], tf.float64)], 1)[:, None]
    shift = 2e-14 * max(size, 50)  # Just above the rounding error of a Gram matrix.

    def whiten(root: tf.Tensor, prior: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """`prior` [T, D, D] is the old A, whitened by `root`."""
        # One product gives the whitened features and the prediction errors, and one more all their moments.
        transform = tf.concat([tf.concat([root, tf.zeros([count, size, 1], tf.float64)], 2), to_error], 1)
        z = tf.matmul(rows, tf.gather(transform, owner), transpose_b=True)
        moments = tf.math.unsorted_segment_sum(tf.matmul(z, z, transpose_a=True), owner, count)
        gram = moments[:, :size, :size] + prior
        diagonal = tf.linalg.diag_part(gram) * (1 + shift)
        factor = tf.linalg.cholesky(tf.linalg.set_diag(gram, diagonal))
        is_rough = tf.reduce_min(tf.square(tf.linalg.diag_part(factor)) / diagonal) < 1e-3
        solved = tf.linalg.triangular_solve(factor, tf.concat([root, moments[:, :size, size:]], 2))
        # An infinite pivot would pass for certainty, and leave a finite root.
        squared_errors = tf.where(tf.reduce_sum(diagonal, 1) < math.inf, moments[:, size, size], math.inf)
        return is_rough, factor, solved, squared_errors

    def refine() -> tf.Tensor:
        def again(_: Any, factor: tf.Tensor, solved: tf.Tensor, change: tf.Tensor) -> tuple[tf.Tensor, ...]:
            change = tf.linalg.triangular_solve(factor, change)
            return *whiten(solved[..., :size], tf.matmul(change, change, transpose_b=True))[:3], change

        start = (is_rough, factor, solved, tf.eye(size, batch_shape=[count], dtype=tf.float64))
        return tf.while_loop(lambda rough, *_: rough, again, start, maximum_iterations=_MAX_PASSES)[2]

    is_rough, factor, solved, squared_errors = whiten(old.root, tf.eye(size, batch_shape=[1], dtype=tf.float64))
    root, explained = tf.split(tf.cond(is_rough, refine, lambda: solved), [size, 1], 2)
    unexplained = tf.abs(squared_errors - tf.reduce_sum(explained * explained, [1, 2]))  # Rounding may flip a 0.
    total = tf.cast(sizes, tf.float64) if weights is None else tf.math.unsorted_segment_sum(weights, index, count)
    return Posterior(
        root,
        old.theta + tf.matmul(explained, root, transpose_a=True)[:, 0],
        old.tallies + tf.stack([total, unexplained], 1),
    )


def _blocks(index: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Deals B rows into equal blocks that each belong to one regression, for one batched product over all.

    Returns (rows [blocks, m] with B for padding, each block's regression, each regression's number of rows).
    However unevenly the rows fall, there are at most 2 `count` blocks, and at most about 1.5 B padded rows.
    """
    rows = tf.size(index)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(index), index, count)
    # Nearly equal shares get a block each; the mean as the width would give half of them two.
    width = tf.minimum(tf.reduce_max(sizes), 3 * rows // (2 * count) + 1)
    blocks = (sizes + width - 1) // width
    last_block, ends = tf.cumsum(blocks), tf.cumsum(sizes)
    numbers = tf.range(last_block[-1])
    owner = tf.searchsorted(last_block, numbers, side="right")
    starts = tf.gather(ends - sizes - (last_block - blocks) * width, owner) + numbers * width
    places = starts[:, None] + tf.range(width)
    order = tf.concat([tf.math.top_k(-index, rows).indices, [rows]], 0)
    return tf.gather(order, tf.where(places < tf.gather(ends, owner)[:, None], places, rows)), owner, sizes


def _check_fits(count: int, size: int) -> None:
    needed, available = 8 * count * size * size, machine_memory()[0]
    if needed * _WORKING_COPIES > available:
        raise ConfigError(
            f"{size:,} features need {count:,} float64 matrices of {size:,} x {size:,}: {needed / 1e9:,.1f} GB, and "
            f"{_WORKING_COPIES} times that during an update. This machine has {available / 1e9:,.1f} GB of memory. "
            "Use fewer features, by hashing or an embedding."
        )
