"""`LearnedPrior`: the penalties and shared coefficients that the evidence chose, and the move to new ones.

Between two choices, each arm is an ordinary ridge regression under this prior, so an update costs what it would under
a fixed penalty. No rows are kept for the next choice: their moments are what a posterior holds beyond its prior.
"""

import functools
import math

import keras
import numpy as np
import tensorflow as tf
import threadpoolctl

from tfrl.bandits.evidence import Moments, choose_penalties, shared_coefficients
from tfrl.bandits.posterior import Prior
from tfrl.bandits.ridge import HIGH, IS_ON, LOW, BayesianRidge, RewardLevel

_FIRST_CHOICE, _GROWTH = 10.0, 0.25  # Rows, and then the share by which they grow from one choice to the next.
_ROWS_PER_COEFFICIENT = 256  # So many rows cost several times as much to learn as a choice does.
_USUAL_RANGES = (1.0, 8.0)  # Of a flag, and of a standardised number.
_MAX_RATIO = 10.0  # A feature whose range is further from the typical one is penalised as if it were that near.
_ROUNDING = 1e-12  # Added to a Gram matrix's diagonal, so that huge collinear features leave it positive.
_FEW_FOR_THREADS = 1024  # Features.
SMALLEST_SCALE = 1e-6  # Relative to the first penalty, which would round the moments of smaller features away.


class LearnedPrior(keras.Layer):
    """The prior of a bandit's regressions when no `lambda_` is given. It starts as the penalty 1, around 0.

    Args:
        factors: The features are all products of one from each of these many: the context's, and perhaps an item's.
        has_intercept: Whether the last of each factor is a constant.
    """

    def __init__(self, factors: tuple[int, ...], has_intercept: bool) -> None:
        super().__init__(dtype="float64")
        size, self._has_intercept = math.prod(factors), has_intercept
        self._factors = factors if has_intercept else (size,)
        self.rescales = False  # Whether the features come in a user's units.
        self.root = self.add_weight((size, size), "zeros", name="root", trainable=False)  # As in `Prior`.
        self.shared = self.add_weight((size,), "zeros", name="shared", trainable=False)
        self.ends = self.add_weight((2, size), "zeros", name="ends", trainable=False)  # Of each feature: -least, most.
        self.weight_left = self.add_weight((), "zeros", name="weight_left", trainable=False)  # Until the next choice.
        self.clear()
        self.built = True

    def initial_values(self) -> list[np.ndarray]:
        """The values of the variables before any row."""
        size = self.shared.shape[0]
        return [np.eye(size), np.zeros(size), np.full((2, size), -np.finfo(np.float64).max), np.array(_FIRST_CHOICE)]

    def clear(self) -> None:
        """Forgets every row."""
        self.set_weights(self.initial_values())

    def measure(self, x: tf.Tensor) -> tf.Tensor:
        """Notes the range of the features `x` [B, D], and returns them. A tensor function."""
        if self.rescales:
            self.ends.assign(tf.maximum(self.ends.value, tf.stack([-tf.reduce_min(x, 0), tf.reduce_max(x, 0)])))
        return x

    def count(self, is_learned: tf.Tensor, weight: tf.Tensor, old_ends: tf.Tensor) -> None:
        """Counts a batch of this total `weight`, or if it was not learned takes back what `measure` noted of it."""
        self.weight_left.assign_sub(tf.where(is_learned, weight, tf.zeros_like(weight)))
        if self.rescales:
            self.ends.assign(tf.where(is_learned, self.ends.value, old_ends))

    def is_due(self, weight: float) -> bool:
        """Whether to `choose` once rows of this total `weight` are learned."""
        return bool(weight >= self.weight_left.value.value().numpy())  # Half the cost of `Variable.numpy`.

    def choose(self, ridge: BayesianRidge, level: RewardLevel) -> None:
        """Chooses the prior anew, and moves the regressions to what all their rows give under it."""
        weight = ridge.tallies.numpy()[:, 0].sum()
        self.weight_left.assign(max(min(_GROWTH * weight, _ROWS_PER_COEFFICIENT * ridge.count * ridge.size), 1.0))
        summary = level.summary.numpy()
        spread = summary[HIGH] - summary[LOW] if self._has_intercept else ridge.largest_reward.numpy()
        if not (weight and spread):
            return  # Rewards that are all alike are no evidence.
        old_baseline = level.prior_mean().numpy()
        level.summary.value[IS_ON].assign(1.0)
        ridge.largest_reward.assign(spread)
        # BLAS's threads gain nothing on small matrices, and then spin while TensorFlow needs the cores.
        with _blas().limit(limits=1 if ridge.size < _FEW_FOR_THREADS else None):
            self._move(ridge, level, old_baseline + self.shared.numpy())

    def _move(self, ridge: BayesianRidge, level: RewardLevel, old_mean: np.ndarray) -> None:
        root, theta, (weights, errors) = ridge.root.numpy(), ridge.theta.numpy(), ridge.tallies.numpy().T
        baseline, old_root = level.prior_mean().numpy(), self.root.numpy()
        factor = np.linalg.inv(root)  # A = factor factor^T
        means = (np.einsum("kij,kj->i", factor, factor[:, -1]) - len(root) * old_root @ old_root[-1]) / weights.sum()
        frame, groups = self._frame(means)
        # From here on features are standardised: x = frame z. Only then is it accurate to multiply factors out.
        standardise = np.linalg.inv(frame)
        gaps = np.einsum("kij,ki->kj", factor, theta - old_mean)
        factor, old_root = standardise @ factor, standardise @ old_root
        gram, cross = factor @ factor.transpose(0, 2, 1) - old_root @ old_root.T, np.einsum("kij,kj->ki", factor, gaps)
        del factor
        gram *= 1 + _ROUNDING * np.eye(ridge.size)
        moments = Moments(gram, cross, errors + np.square(gaps).sum(1), weights).around((baseline - old_mean) @ frame)

        penalties = choose_penalties(moments, groups, shares := len(root) > 1)
        shared = shared_coefficients(moments, penalties) if shares else np.zeros(len(frame))
        moments = moments.around(shared)
        root = np.linalg.inv(np.linalg.cholesky(gram + np.diag(penalties[0])))
        explained = np.einsum("kij,kj->ki", root, moments.cross)
        root = root @ standardise
        ridge.root.assign(root)
        ridge.theta.assign(baseline + shared @ standardise + np.einsum("kij,ki->kj", root, explained))
        errors = np.maximum(moments.squares - np.square(explained).sum(1), 0)
        ridge.tallies.assign(np.column_stack([weights, np.where(weights > 0, errors, 0)]))
        self.root.assign(frame * penalties[0] ** 0.5)
        self.shared.assign(shared @ standardise)
        level.pull.assign(level.pull_of(ridge.root.value, self.around(baseline)))

    def around(self, baseline: tf.Tensor | np.ndarray) -> Prior:
        """This prior, with its mean moved by the coefficients `baseline` [D]."""
        return Prior(tf.convert_to_tensor(self.root.value), self.shared.value + baseline)

    def _frame(self, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the matrix [D, D] that turns standardised features into the given ones, and each one's group [D].

        The groups are the slopes and the intercept, or with two factors: their products, each one's own slopes, and
        the intercept.
        """
        whole: np.ndarray = np.eye(1)
        groups, ends = np.zeros(1, int), self.ends.numpy()
        places = np.arange(len(means)).reshape(self._factors)
        for axis, size in enumerate(self._factors):
            own = np.moveaxis(places, axis, 0).reshape(size, -1)[: size - self._has_intercept, -1]
            frame = np.eye(size)
            if self.rescales:
                frame[: len(own), : len(own)] *= _scales(ends[:, own])
            if self._has_intercept:
                frame[:-1, -1] = means[own]
            whole = np.kron(whole, frame)
            groups = np.add.outer(2 * groups, np.arange(size) >= len(own)).ravel()
        return whole, np.unique(groups, return_inverse=True)[1]


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _scales(ends: np.ndarray) -> np.ndarray:
    """The unit of each feature, from its negated least value and its greatest, [2, n].

    Features of a like range share one unit: by its own spread, one that hardly moves would get large coefficients.
    """
    ranges, sizes = ends.sum(0), ends.max(0)
    moves = ranges > 0
    typical = float(np.median(ranges[moves])) if moves.any() else 1.0
    ranges = np.where(moves, ranges, np.maximum(sizes, typical))
    own = ranges / np.clip(ranges, typical / _MAX_RATIO, typical * _MAX_RATIO)
    return np.maximum(own * typical / np.clip(typical, *_USUAL_RANGES), SMALLEST_SCALE * np.maximum(sizes, 1.0))
