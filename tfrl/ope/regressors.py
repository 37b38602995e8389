"""The models that estimates need, of rewards and of propensities. Both are cross-fitted: no row predicts itself."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

# Ridge penalties for standardised features. Each model takes the one that predicts held-out rows best.
_PENALTIES = np.array([1.0, 30.0, 1000.0])
_MAX_FEATURES = 1024  # Of a regression. Beyond these it takes principal components.

_MAX_ARMS = 500  # Beyond these, the context is left out.
_MAX_LOGITS = 2**19  # In one fit.
_UNIFORM = 0.01  # The share of uniform choice in fitted propensities, which bounds the importance weights.


class ArmChoices(NamedTuple):
    """What the log and the target chose, among fixed arms."""

    logged: np.ndarray  # [N]: arms.
    target: np.ndarray  # [N, K]: probabilities.


class ItemChoices(NamedTuple):
    """The features of the logged item, and the target's mean item. That is enough for a model linear in the item."""

    logged: np.ndarray  # [N, d]
    target: np.ndarray  # [N, d]


def predict_rewards(
    context: np.ndarray, choices: ArmChoices | ItemChoices, rewards: np.ndarray, fold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predicts rewards by a ridge regression for each arm, or with items by one on user-by-item products.

    Args:
        context: Each row's features, [N, u].
        choices: What the log and the target chose.
        rewards: The logged rewards, [N].
        fold: Each row's fold, [N]. It is predicted from the other folds.

    Returns:
        The predicted reward of the logged action, and that of the target policy. Both are [N].
    """
    if isinstance(choices, ArmChoices):
        users = _standardised(context, context)
        logged, target = np.zeros((2, len(rewards), len(_PENALTIES)))
        for arm in range(choices.target.shape[1]):
            predicted, _ = _one_regression(rewards, fold, users, choices.logged == arm, users)
            logged += (choices.logged == arm)[:, None] * predicted
            target += choices.target[:, arm, None] * predicted
    else:
        is_wide = (context.shape[1] + 1) * (choices.logged.shape[1] + 1) > _MAX_FEATURES
        most = int(_MAX_FEATURES**0.5) if is_wide else _MAX_FEATURES
        users = _standardised(context, context, most)
        played, mean = (_products(users, _standardised(each, choices.logged, most)) for each in choices)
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


def _standardised(values: np.ndarray, like: np.ndarray, most: int = _MAX_FEATURES) -> np.ndarray:
    """Standardises [N, d] by the rows `like`, and adds an intercept: [N, at most `most` + 1]."""
    mean, std = like.mean(0, np.float64), like.std(0, np.float64)
    std = np.where(std > 1e-12 * abs(mean), std, 1)
    values = (values - mean) / std
    if values.shape[1] > most:
        sample = (like[:: 1 + len(like) // _MAX_FEATURES] - mean) / std
        values = values @ np.linalg.svd(sample, full_matrices=False)[2][:most].T
    return np.column_stack([values, np.ones(len(values))])


def _products(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return (users[:, :, None] * items[:, None]).reshape(len(users), -1)


def fit_propensities(
    context: np.ndarray, items: np.ndarray | None, allowed: np.ndarray, actions: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """Estimates the propensities [N] of a log that lacks them, by multinomial logistic regression.

    Args:
        context: Each row's features, [N, u].
        items: The candidates' features [N, K, d], if they vary from row to row.
        allowed: Which arms the logging policy could choose, [N, K].
        actions: The zero-based arms that it chose, [N].
        fold: Each row's fold, [N]. It is predicted from the other folds.
    """
    rows, arms = np.arange(len(actions)), allowed.shape[1]
    if arms > _MAX_ARMS:
        counts = np.bincount(actions, minlength=arms)
        return counts[actions] / np.einsum("nk,k->n", allowed, counts)
    users = _standardised(context, context)
    if items is not None:
        played = items[rows, actions]
        items = _standardised(items.reshape(-1, items.shape[2]), played)[:, :-1].reshape(len(rows), arms, -1)
    shape = users.shape[1], arms if items is None else items.shape[2]

    def logps(weights: tf.Tensor, picked: tf.Tensor) -> tf.Tensor:
        logits = tf.gather(users, picked) @ tf.reshape(weights, shape)
        if items is not None:
            logits = tf.linalg.matvec(tf.gather(items, picked), logits)
        logits = tf.nn.log_softmax(tf.where(tf.gather(allowed, picked), logits, np.float64(-1e9)))
        return tf.gather(logits, tf.gather(actions, picked), batch_dims=1)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64), tf.TensorSpec([], tf.float64)], autograph=False)
    def fit(picked: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
        def loss(weights: tf.Tensor) -> tf.Tensor:
            squares = tf.square(tf.reshape(weights, shape))
            prior = penalty * tf.reduce_sum(squares[:-1]) + tf.reduce_sum(squares[-1])  # The intercept's is last.
            return (0.5 * prior - tf.reduce_sum(logps(weights, picked))) / tf.cast(tf.size(picked) + 1, tf.float64)

        start = tf.zeros([shape[0] * shape[1]], tf.float64)
        return tfp.optimizer.lbfgs_minimize(
            lambda at: tfp.math.value_and_gradient(loss, at), start, tolerance=1e-4
        ).position

    def held_out(number: int, penalty: float) -> np.ndarray:
        others = rows[fold != number]
        return logps(fit(others[:: 1 + len(others) * arms // _MAX_LOGITS], penalty), rows[fold == number]).numpy()

    best, found = max(_PENALTIES.tolist(), key=lambda penalty: held_out(0, penalty).sum()), np.zeros(len(rows))
    for number in np.unique(fold):
        found[fold == number] = np.exp(held_out(number, best))
    return (1 - _UNIFORM) * found + _UNIFORM / allowed.sum(1)
