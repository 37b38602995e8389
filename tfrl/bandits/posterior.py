"""Bayesian ridge regressions in square-root form, as pure functions: adding rows, and forgetting them.

With A = penalty + sum of w x x^T, each keeps the posterior mean theta and a `root` with root^T root = A^-1. A itself is
never formed: its condition number is the square of the root's, and large or collinear features would round the penalty
away. New rows are whitened by the root, and the root is corrected by their Cholesky factor.
"""

import math
from typing import NamedTuple

import tensorflow as tf

_MAX_PASSES = 6
# Forgetting factorises a matrix whose condition number is up to 2 ** halvings, so it goes in steps.
_HALVINGS_IN_A_STEP = 20.0
_MAX_STEPS = 10


class Posterior(NamedTuple):
    """The posteriors of K regressions on D features."""

    root: tf.Tensor  # [K, D, D]
    theta: tf.Tensor  # [K, D]
    tallies: tf.Tensor  # [K, 2]: the sums of the weights, and of squared standardised prediction errors.


class Prior(NamedTuple):
    """The prior that K regressions share. Its penalty is the matrix root root^T."""

    root: tf.Tensor | float  # [D, D], or a number that stands for a multiple of the identity.
    mean: tf.Tensor  # [D]

    def scaled(self, vectors: tf.Tensor) -> tf.Tensor:
        """Coefficients [..., n, D] in the units in which the penalty is their squared length."""
        return vectors * self.root if isinstance(self.root, float) else tf.matmul(vectors, self.root)

    def penalised(self, vectors: tf.Tensor) -> tf.Tensor:
        """The product of `vectors` [n, D] and the penalty."""
        scaled = self.scaled(vectors)
        return scaled * self.root if isinstance(self.root, float) else tf.matmul(scaled, self.root, transpose_b=True)


def forget(old: Posterior, halvings: tf.Tensor, most: float, prior: Prior) -> Posterior:
    """Halves the weight of every row so far `halvings` times, which is at most `most`. In O(K D^3).

    The penalty keeps its strength, so what no row renews returns to the `prior`, and never beyond
    (Russac et al. 2019, arXiv:1909.09146).
    """
    identity = tf.eye(old.theta.shape[1], dtype=tf.float64)

    def fade(state: Posterior, halvings: tf.Tensor) -> Posterior:
        # The new A, which is old_decay A + renewed penalty, whitened by the old root.
        old_decay, renewed = tf.exp(-math.log(2) * halvings), -tf.math.expm1(-math.log(2) * halvings)
        scaled = prior.scaled(state.root)
        factor = tf.linalg.cholesky(old_decay * identity + renewed * tf.matmul(scaled, scaled, transpose_b=True))
        root = tf.linalg.triangular_solve(factor, state.root)
        gap = state.theta - prior.mean
        force = renewed * prior.penalised(gap)
        lost = tf.linalg.matvec(root, tf.linalg.matvec(root, force), transpose_a=True)
        errors = tf.nn.relu(tf.reduce_sum(force * (gap - lost), 1))
        return Posterior(root, state.theta - lost, old_decay * state.tallies + tf.stack([0 * errors, errors], 1))

    if most <= _HALVINGS_IN_A_STEP:
        return fade(old, halvings)

    def step(left: tf.Tensor, state: Posterior) -> tuple[tf.Tensor, Posterior]:
        return left - _HALVINGS_IN_A_STEP, fade(state, tf.minimum(left, _HALVINGS_IN_A_STEP))

    return tf.while_loop(lambda left, _: left > 0, step, (halvings, old), maximum_iterations=_MAX_STEPS)[1]


def decays(counted: tf.Tensor, half_life: float) -> tuple[tf.Tensor, tf.Tensor]:
    """For a batch whose rows count 0 or 1, [B]: (the weight that each has left after it, its number of halvings)."""
    later = tf.cumsum(counted, exclusive=True, reverse=True)
    return counted * 0.5 ** (later / half_life), tf.reduce_sum(counted) / half_life


def add_row(old: Posterior, x: tf.Tensor, reward: tf.Tensor, weight: tf.Tensor) -> Posterior:
    """Potter's square-root update of one regression by one row x [1, D], in O(D^2) and with no factorisation."""
    scale = tf.sqrt(weight)
    x = x * scale
    z = tf.reduce_sum(old.root * x[:, None], 2)  # [1, D]
    gain = tf.reduce_sum(old.root * z[:, :, None], 1)  # A^-1 x
    variance = 1 + tf.reduce_sum(z * z)
    error = scale * reward - tf.reduce_sum(x * old.theta)
    # An infinite variance would silently drop the row. NaN makes the update fail.
    variance = tf.where(tf.math.is_finite(variance), variance, tf.constant(math.nan, tf.float64))
    return Posterior(
        old.root - (z / (variance + tf.sqrt(variance)))[:, :, None] * gain[:, None],
        old.theta + gain * (error / variance),
        old.tallies + tf.stack([weight, error * error / variance], 1),
    )


def add_rows(
    old: Posterior, x: tf.Tensor, rewards: tf.Tensor, index: tf.Tensor, weights: tf.Tensor | None
) -> Posterior:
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
        is_ill_conditioned = tf.reduce_min(tf.square(tf.linalg.diag_part(factor)) / diagonal) < 1e-3
        solved = tf.linalg.triangular_solve(factor, tf.concat([root, moments[:, :size, size:]], 2))
        # An infinite pivot leaves a finite root, so the overflow is passed on through the errors.
        squared_errors = tf.where(tf.reduce_sum(diagonal, 1) < math.inf, moments[:, size, size], math.inf)
        return is_ill_conditioned, factor, solved, squared_errors

    def refine() -> tf.Tensor:
        def again(_: tf.Tensor, factor: tf.Tensor, solved: tf.Tensor, change: tf.Tensor) -> tuple[tf.Tensor, ...]:
            change = tf.linalg.triangular_solve(factor, change)
            return *whiten(solved[..., :size], tf.matmul(change, change, transpose_b=True))[:3], change

        start = (is_ill_conditioned, factor, solved, tf.eye(size, batch_shape=[count], dtype=tf.float64))
        return tf.while_loop(lambda rough, *_: rough, again, start, maximum_iterations=_MAX_PASSES)[2]

    is_ill_conditioned, factor, solved, squared_errors = whiten(
        old.root, tf.eye(size, batch_shape=[1], dtype=tf.float64)
    )
    root, explained = tf.split(tf.cond(is_ill_conditioned, refine, lambda: solved), [size, 1], 2)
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
