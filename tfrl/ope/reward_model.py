"""Cross-fitted predictions of rewards: no row is predicted by a model that has seen it."""

import numpy as np

from tfrl.ope.logs import Logs

# Of standardised features. The one whose held-out error is least is used.
_PENALTIES = np.array([1.0, 30.0, 1000.0])


def cross_fit(logs: Logs, folds: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """(the predicted reward of the logged action, the predicted reward of the target policy), [N] each.

    The model is a ridge regression for each arm, or one over user-by-item products where there are items.
    """
    rows = np.arange(len(logs.rewards))
    fold = np.random.default_rng(seed).permutation(rows) % folds
    users = _standardised(logs.context, logs.context)
    if logs.items is None:
        arms = logs.target_probs.shape[1]
        parts = (_one_regression(logs, fold, users, logs.actions == arm, users) for arm in range(arms))
        logged, target = np.zeros((2, len(rows), len(_PENALTIES)))
        for arm, (predicted, _) in enumerate(parts):
            logged += (logs.actions == arm)[:, None] * predicted
            target += logs.target_probs[:, arm, None] * predicted
    else:
        played = logs.items[rows, logs.actions]
        # The model is linear in the item, so the target's mean reward is the reward of its mean item.
        mean = np.einsum("nk,nkd->nd", logs.target_probs, logs.items)
        played, mean = (_products(users, _standardised(each, played)) for each in (played, mean))
        logged, target = _one_regression(logs, fold, played, rows >= 0, mean)
    best = np.square(logged - logs.rewards[:, None]).sum(0).argmin()
    return logged[:, best], target[:, best]


def _one_regression(
    logs: Logs, fold: np.ndarray, x: np.ndarray, fitted: np.ndarray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fits the rows `fitted` of x [N, D]. Gives held-out predictions for `x` and for `others`, [N, penalties] each."""
    penalties = np.eye(x.shape[1]) * _PENALTIES[:, None, None]
    penalties[:, -1, -1] = 1  # The intercept's.
    own_x, own_rewards, own_fold = x[fitted], logs.rewards[fitted], fold[fitted]
    of_x = np.zeros((len(x), len(_PENALTIES)))
    of_others = of_x if others is x else np.zeros_like(of_x)
    for number in range(fold.max() + 1):
        held, kept = fold == number, own_fold != number
        # An arm with few rows falls back on the mean of all rewards, not on 0.
        base = logs.rewards[~held].mean() if not held.all() else 0.0
        train = own_x[kept]
        moments = (train.T @ (own_rewards[kept] - base))[None, :, None]  # NumPy 1 does not broadcast a bare vector.
        theta = np.linalg.solve(train.T @ train + penalties, moments)[..., 0].T
        of_x[held] = base + x[held] @ theta
        if others is not x:
            of_others[held] = base + others[held] @ theta
    return of_x, of_others


def _standardised(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """[N, d] -> [N, d + 1], with an intercept last."""
    mean, std = like.mean(0, np.float64), like.std(0, np.float64)
    return np.column_stack([(values - mean) / np.where(std > 1e-12 * abs(mean), std, 1), np.ones(len(values))])


def _products(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return (users[:, :, None] * items[:, None]).reshape(len(users), -1)
