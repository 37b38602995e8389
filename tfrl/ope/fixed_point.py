"""Where fitted Q iteration ends on fixed features, solved directly (LSTDQ; Lagoudakis and Parr 2003).

Everything has a leading axis of K sets of D features. The first feature is a constant 1.
"""

from typing import NamedTuple

import numpy as np

_RIDGE = 1e-4  # In rows: it only decides what the data leaves open.
_SLOWEST = 0.99  # With no discount and no horizon, a mode that would grow fades at this rate instead.


class Transitions(NamedTuple):
    features: np.ndarray  # [K, B, D]
    ahead: np.ndarray  # [K, B, D]: those of the policy's next action, discounted. 0 after a termination.
    rewards: np.ndarray  # [B]


class Equations:
    """The sums over all transitions that the fixed point depends on."""

    def __init__(self, members: int, size: int) -> None:
        self.ridge = _RIDGE * np.eye(size)
        self.gram, self.carried = np.zeros((2, members, size, size))
        self.paid = np.zeros((members, size, 1))

    def add(self, rows: Transitions) -> None:
        turned = rows.features.swapaxes(1, 2)
        self.gram += turned @ rows.features
        self.carried += turned @ rows.ahead
        self.paid += turned @ rows.rewards[:, None]


class FixedPoint:
    """The weights that give values, and how the value of the first states depends on each logged row.

    That value is a weighted sum of the logged rewards. A row's weight says how often, with discounts, the policy would
    pass through it in an episode (Duan, Jia and Wang 2020, arXiv:2002.09516).

    Args:
        equations: The sums.
        first: [K, D]: the mean features of the policy's first actions.
        prior: [K, D]: weights that hold where the rows say nothing, if there is no horizon.
        gamma: The discount.
        horizon: The number of steps that count, or None for all.
    """

    def __init__(
        self, equations: Equations, first: np.ndarray, prior: np.ndarray, gamma: float, horizon: int | None
    ) -> None:
        gram, paid = equations.gram + equations.ridge, equations.paid
        carried = _contracting(gram, equations.carried, gamma, gamma if horizon or gamma < 1 else _SLOWEST)
        self._inverse = np.linalg.inv(gram)
        if horizon is None:
            errors = paid - (equations.gram - equations.carried) @ prior[..., None]
            weights = prior[..., None] + np.linalg.solve(gram - carried, errors)
            duals, now, later = np.linalg.solve((gram - carried).swapaxes(1, 2), first[..., None]), weights, weights
        else:
            by_steps_left, by_step = [np.zeros_like(paid)], [self._inverse @ first[..., None]]
            for _ in range(horizon):
                by_steps_left.append(self._inverse @ (paid + carried @ by_steps_left[-1]))
                by_step.append(self._inverse @ (carried.swapaxes(1, 2) @ by_step[-1]))
            steps, duals = np.concatenate(by_steps_left[::-1], 2), np.concatenate(by_step[:-1], 2)  # [K, D, H + 1 or H]
            weights, now, later = steps[..., :1], steps[..., :-1], steps[..., 1:]
        self.weights = weights  # [K, D, 1]
        self._duals = duals.sum(2, keepdims=True)
        self._now, self._later = (duals @ each.swapaxes(1, 2) for each in (now, later))  # [K, D, D]

    def visits(self, features: np.ndarray) -> np.ndarray:
        """[K, B]: the weights of logged rows. Negative ones show that the value is extrapolated."""
        return (features @ self._duals)[..., 0]

    def influences(self, rows: Transitions) -> np.ndarray:
        """[K, B]: by how much the value would move if a row counted once more: its weight times its TD error."""
        features, ahead, rewards = rows
        return self.visits(features) * rewards + (features @ self._later * ahead - features @ self._now * features).sum(
            2
        )

    def leverages(self, features: np.ndarray) -> np.ndarray:
        """[K, B]: about one over the number of logged rows that are like each of these."""
        return (features @ self._inverse * features).sum(2)


def _contracting(gram: np.ndarray, carried: np.ndarray, gamma: float, rate: float) -> np.ndarray:
    """`carried`, with each mode that fades more slowly than `gamma` made to fade at `rate`.

    No real one does, so such a mode is a flaw of the features, which solving would magnify without bound.
    """
    root = np.linalg.cholesky(gram)
    whitening = np.linalg.inv(root)
    factors, modes = np.linalg.eig(whitening @ carried @ whitening.swapaxes(1, 2))
    sizes = np.maximum(abs(factors), 1e-12)
    changes = np.where(sizes > gamma + 1e-6, factors * (rate / sizes - 1), 0)
    return carried + root @ (modes * changes[:, None] @ np.linalg.pinv(modes)).real @ root.swapaxes(1, 2)
