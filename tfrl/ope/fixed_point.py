"""Where fitted Q iteration ends on fixed features (Lagoudakis and Parr 2003, LSTDQ), solved for directly."""

import functools

import numpy as np

_RIDGE = 1e-4  # In rows: it only decides what the data leaves open.
_RESAMPLES = 400


class FixedPoint:
    """The equations are summed apart for each group of episodes, so that a resample of groups is solved anew.

    `prior` [D] are the weights that stand where the rows say nothing. They also stand in directions where a change of
    the values moves the TD errors by less than `least_effect` times as much: solving there magnifies the features' own
    error, unless they prove to have little. All rows are added before anything is solved.
    """

    def __init__(self, prior: np.ndarray, num_groups: int, least_effect: float) -> None:
        size, self._least_effect = len(prior), least_effect
        self._prior, self._ridge = prior, _RIDGE * np.eye(size)
        self._matrices, self._errors = np.zeros((num_groups, size, size)), np.zeros((num_groups, size))
        self._firsts, self._counts = np.zeros((num_groups, size)), np.zeros(num_groups)
        self._gram = np.zeros((size, size))
        self._squares = np.zeros((size + 1, size + 1))  # They give the sum of squared TD errors after any change.

    def add(self, groups: np.ndarray, features: np.ndarray, ahead: np.ndarray, rewards: np.ndarray) -> None:
        """Transitions. `ahead` [B, D] are the next features, discounted: 0 after a termination."""
        gaps = features - ahead
        errors = rewards - gaps @ self._prior
        for group in np.unique(groups):
            own = groups == group
            self._matrices[group] += features[own].T @ gaps[own]
            self._errors[group] += features[own].T @ errors[own]
        self._gram += features.T @ features
        terms = np.column_stack([gaps, errors])
        self._squares += terms.T @ terms

    def add_firsts(self, groups: np.ndarray, features: np.ndarray) -> None:
        np.add.at(self._firsts, groups, features)
        np.add.at(self._counts, groups, 1)

    @functools.cached_property
    def _directions(self) -> tuple[np.ndarray, np.ndarray]:
        """([K, D] that pick the equations to solve, [D, K] in which the weights may change)."""
        whitening = np.linalg.inv(np.linalg.cholesky(self._gram + self._ridge))
        left, effects, right = np.linalg.svd(whitening @ (self._matrices.sum(0) + self._ridge) @ whitening.T)
        left, right = left.T @ whitening, whitening.T @ right.T
        amounts, kept = left @ self._errors.sum(0) / np.maximum(effects, 1e-30), effects >= self._least_effect
        with_all, with_kept = (np.append(-right @ each, 1) for each in (amounts, amounts * kept))
        kept |= with_all @ self._squares @ with_all < with_kept @ self._squares @ with_kept / 2
        return left[kept], right[:, kept]

    def value(self, counts: np.ndarray | None = None) -> float:
        """The mean value of the first states, with each group counted so many times."""
        counts = np.ones(len(self._counts)) if counts is None else counts
        left, right = self._directions
        matrix = left @ (np.tensordot(counts, self._matrices, 1) + self._ridge) @ right
        change = right @ np.linalg.solve(matrix, left @ (counts @ self._errors))
        return float(counts @ self._firsts @ (self._prior + change) / (counts @ self._counts))

    def resampled_values(self, rng: np.random.Generator) -> np.ndarray:
        """The bootstrap, over episodes and with a new fit for each resample (Hao et al. 2021, arXiv:2102.03607)."""
        size = len(self._counts)
        return np.array([self.value(counts) for counts in rng.multinomial(size, np.ones(size) / size, _RESAMPLES)])

    @property
    def prior_value(self) -> float:
        return float(self._firsts.sum(0) @ self._prior / self._counts.sum())

    def contraction(self) -> float:
        """By how much one more iteration shrinks the error, in the long run. From 1 up, iterating would never end."""
        carried = self._gram - self._matrices.sum(0)
        factors = np.linalg.eigvals(np.linalg.solve(self._gram + self._ridge, carried))
        return float(np.abs(factors[np.abs(1 - factors) >= self._least_effect]).max(initial=0))

    def leverages(self, features: np.ndarray) -> np.ndarray:
        """[B]: about one over the number of logged rows that are like each of these."""
        return (features * np.linalg.solve(self._gram + self._ridge, features.T).T).sum(1)

    def visits(self, features: np.ndarray) -> np.ndarray:
        """[B]: how often, with discounts, the policy would pass through each of these logged rows in an episode."""
        first = self._firsts.sum(0) / self._counts.sum()
        return features @ np.linalg.solve((self._matrices.sum(0) + self._ridge).T, first)
