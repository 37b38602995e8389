"""Chooses ridge penalties by the evidence, for regressions that share coefficients. Plain NumPy.

Arm k has the coefficients shared + own_k. Both parts are normal around 0, with the variance noise / penalty, and each
group of features has a penalty for either part. The evidence is the likelihood of the rewards with both parts
integrated out (MacKay 1992, "Bayesian interpolation").
"""

from typing import NamedTuple

import numpy as np

LEAST_PENALTY, MOST_PENALTY = 1.0, 1e8
_TOLERANCE, _MAX_STEPS = 1e-4, 30  # The search ends when a step would add less than this to the log evidence.
_LONGEST_STEP = 3.0  # In a penalty's logarithm.
# A step takes some D^3 operations for each arm. Beyond this budget, a sample of the arms chooses the penalties.
_MAX_WORK, _FEWEST_ARMS = 2**30, 16


class Moments(NamedTuple):
    """All that K regressions on D features need to know of their rows, which have features x, rewards r, weights w."""

    gram: np.ndarray  # [K, D, D]: the sum of w x x^T.
    cross: np.ndarray  # [K, D]: of w r x.
    squares: np.ndarray  # [K]: of w r^2.
    weights: np.ndarray  # [K]: of w.

    def around(self, coefficients: np.ndarray) -> "Moments":
        """The moments of the errors that `coefficients` [D] make in predicting the rewards."""
        cross = self.cross - self.gram @ coefficients
        return self._replace(cross=cross, squares=self.squares - (self.cross + cross) @ coefficients)


class _Posterior:
    """The joint posterior of both parts under `penalties` [2, D], found by eliminating each arm's own part."""

    def __init__(self, moments: Moments, penalties: np.ndarray, shares: bool) -> None:
        own, shared = penalties
        # Given the shared part: the covariance of each own part, and how it moves against the shared one. [K, D, D]
        self._own_covariance = np.linalg.inv(moments.gram + np.diag(own))
        self._coupling = np.eye(len(own)) - self._own_covariance * own
        precision = own[:, None] * self._coupling.sum(0) + np.diag(shared)
        self._shared_covariance = np.linalg.inv(precision) if shares else np.zeros_like(precision)
        cross = np.vstack([moments.cross, moments.cross.sum(0)])
        self.mean = self.covariance_times(cross)  # [K + 1, D]: each own part, and then the shared one.
        total = moments.squares.sum()
        self.noise = max(total - (cross * self.mean).sum(), 1e-15 * total) / moments.weights.sum()

    def covariance_times(self, vector: np.ndarray) -> np.ndarray:
        """The product of the covariance, in units of the noise, with a `vector` that is laid out as `mean`."""
        shared = self._shared_covariance @ (vector[-1] - np.einsum("kij,ki->j", self._coupling, vector[:-1]))
        return np.vstack([np.einsum("kij,kj->ki", self._own_covariance, vector[:-1]) - self._coupling @ shared, shared])

    def variances(self) -> np.ndarray:
        """The diagonal of that covariance, laid out as `mean`."""
        through_shared = np.einsum("kij,kij->ki", self._coupling @ self._shared_covariance, self._coupling)
        return np.vstack(
            [np.einsum("kii->ki", self._own_covariance) + through_shared, np.diag(self._shared_covariance)]
        )


def choose_penalties(moments: Moments, groups: np.ndarray, shares: bool) -> np.ndarray:
    """The penalties [2, D], of the own and the shared part, that maximise the evidence times each prior deviation.

    The evidence alone often finds that arms do not differ at all, and a bandit that believes so stops exploring. The
    factor keeps every deviation above 0 (Chung et al. 2013, Psychometrika 78). The search is Newton's, with the
    average information for a Hessian (Gilmour et al. 1995, Biometrics 51).

    Args:
        moments: Those of the rows, on features of about unit scale.
        groups: Each feature's group, [D], from 0.
        shares: Whether there is a shared part.
    """
    played = np.argsort(-moments.weights, kind="stable")[: np.count_nonzero(moments.weights)]
    sample = played[:: 1 + (len(played) - 1) // max(_MAX_WORK // len(groups) ** 3, _FEWEST_ARMS)]
    moments, count = Moments(*(each[sample] for each in moments)), groups.max() + 1
    which = np.vstack([np.tile(groups, (len(sample), 1)), groups + count])  # [K + 1, D]: each coefficient's penalty.
    members = which == np.arange(count * (1 + shares))[:, None, None]
    penalties = np.full(2 * count, LEAST_PENALTY)
    longest, last = np.full(len(members), _LONGEST_STEP), np.zeros(len(members))
    for _ in range(_MAX_STEPS if moments.squares.sum() > 0 else 0):
        posterior, each = _Posterior(moments, penalties[which[-2:]], shares), penalties[which]
        parts = members * posterior.mean / posterior.noise**0.5
        sizes, decided = np.sum(each * parts**2, (1, 2)), np.sum(members * (1 - each * posterior.variances()), (1, 2))
        # Twice the gradient and twice the information of the objective's logarithm, in the relative variances.
        slopes = sizes - decided + 1
        kept = np.array([part - posterior.covariance_times(each * part) for part in parts])
        information = np.einsum("akd,bkd->ab", each * parts, kept) + np.eye(len(parts))
        # A penalty at its bound stays there while it is pushed against that.
        free = penalties[: len(parts)] != np.where(slopes > 0, LEAST_PENALTY, MOST_PENALTY)
        steps = np.linalg.solve(np.where(np.outer(free, free), information, np.eye(len(parts))), free * slopes)
        longest = np.where(steps * last < 0, longest / 2, longest)  # So the search cannot go round in a circle.
        last = np.clip(steps, -longest, longest)
        penalties[: len(parts)] = np.clip(penalties[: len(parts)] * np.exp(-last), LEAST_PENALTY, MOST_PENALTY)
        if steps @ slopes < _TOLERANCE:
            break
    return penalties[which[-2:]]


def shared_coefficients(moments: Moments, penalties: np.ndarray) -> np.ndarray:
    """The posterior mean [D] of the shared part, under what `choose_penalties` gave."""
    return _Posterior(moments, penalties, shares=True).mean[-1]
