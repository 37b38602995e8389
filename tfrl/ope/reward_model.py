"""Cross-fitted predictions of rewards: no row is predicted by a model that has seen it."""

from typing import NamedTuple

import numpy as np

# Of standardised features. The one whose held-out error is least is used.
_PENALTIES = np.array([1.0, 30.0, 1000.0])
_MOST_FEATURES = 1024  # Of a regression. Beyond these it takes principal components.


class Choices(NamedTuple):
    logged: np.ndarray  # [N]: arms.
    target: np.ndarray  # [N, K]: probabilities.


class ItemChoices(NamedTuple):
    """The model is linear in the item, so the target's mean reward is the reward of its mean item."""

    logged: np.ndarray  # [N, d]
    target: np.ndarray  # [N, d]


def cross_fit(
    context: np.ndarray, choices: Choices | ItemChoices, rewards: np.ndarray, fold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(the predicted reward of the logged action, the predicted reward of the target policy), [N] each.

    The model is a ridge regression for each arm, or one over user-by-item products where there are items.
    """
    if isinstance(choices, Choices):
        users = standardised(context, context)
        logged, target = np.zeros((2, len(rewards), len(_PENALTIES)))
        for arm in range(choices.target.shape[1]):
            predicted, _ = _one_regression(rewards, fold, users, choices.logged == arm, users)
            logged += (choices.logged == arm)[:, None] * predicted
            target += choices.target[:, arm, None] * predicted
    else:
        is_wide = (context.shape[1] + 1) * (choices.logged.shape[1] + 1) > _MOST_FEATURES
        most = int(_MOST_FEATURES**0.5) if is_wide else _MOST_FEATURES
        users = standardised(context, context, most)
        played, mean = (_products(users, standardised(each, choices.logged, most)) for each in choices)
        logged, target = _one_regression(rewards, fold, played, fold >= 0, mean)
    best = np.square(logged - rewards[:, None]).sum(0).argmin()
    return logged[:, best], target[:, best]


def _one_regression(
    rewards: np.ndarray, fold: np.ndarray, x: np.ndarray, fitted: np.ndarray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fits the rows `fitted` of x [N, D]. Gives held-out predictions for `x` and for `others`, [N, penalties] each."""
    penalties = np.eye(x.shape[1]) * _PENALTIES[:, None, None]
    penalties[:, -1, -1] = 1  # The intercept's.
    own_x, own_rewards, own_fold = x[fitted], rewards[fitted], fold[fitted]
    of_x = np.zeros((len(x), len(_PENALTIES)))
    of_others = of_x if others is x else np.zeros_like(of_x)
    for number in range(fold.max() + 1):
        held, kept = fold == number, own_fold != number
        # An arm with few rows falls back on the mean of all rewards, not on 0.
        base = rewards[~held].mean() if not held.all() else 0.0
        train = own_x[kept]
        moments = (train.T @ (own_rewards[kept] - base))[None, :, None]  # NumPy 1 does not broadcast a bare vector.
        theta = np.linalg.solve(train.T @ train + penalties, moments)[..., 0].T
        of_x[held] = base + x[held] @ theta
        if others is not x:
            of_others[held] = base + others[held] @ theta
    return of_x, of_others


def standardised(values: np.ndarray, like: np.ndarray, most: int = _MOST_FEATURES) -> np.ndarray:
    """[N, d] -> [N, at most `most` + 1], with an intercept last."""
    mean, std = like.mean(0, np.float64), like.std(0, np.float64)
    std = np.where(std > 1e-12 * abs(mean), std, 1)
    values = (values - mean) / std
    if values.shape[1] > most:
        sample = (like[:: 1 + len(like) // _MOST_FEATURES] - mean) / std
        values = values @ np.linalg.svd(sample, full_matrices=False)[2][:most].T
    return np.column_stack([values, np.ones(len(values))])


def _products(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return (users[:, :, None] * items[:, None]).reshape(len(users), -1)
