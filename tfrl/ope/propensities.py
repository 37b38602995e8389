"""The logging policy's probabilities, for logs that lack them: a cross-fitted logistic regression."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfrl.ope.reward_model import standardised

_PENALTIES = (1.0, 30.0, 1000.0)  # Of standardised features. The one that predicts held-out rows best is used.
_MOST_ARMS = 500  # Beyond these, the context is left out.
_MOST_LOGITS = 2**19  # In one fit.
_UNIFORM = 0.01  # A share that bounds the weights of rows which the model finds surprising.


def fit_propensities(
    context: np.ndarray, items: np.ndarray | None, allowed: np.ndarray, actions: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """[N], from the `context` [N, u], the candidates' features [N, K, d] if they vary, and which were `allowed`."""
    rows, arms = np.arange(len(actions)), allowed.shape[1]
    if arms > _MOST_ARMS:
        counts = np.bincount(actions, minlength=arms)
        return counts[actions] / np.einsum("nk,k->n", allowed, counts)
    users = standardised(context, context)
    if items is not None:
        played = items[rows, actions]
        items = standardised(items.reshape(-1, items.shape[2]), played)[:, :-1].reshape(len(rows), arms, -1)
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
        return logps(fit(others[:: 1 + len(others) * arms // _MOST_LOGITS], penalty), rows[fold == number]).numpy()

    best, found = max(_PENALTIES, key=lambda penalty: held_out(0, penalty).sum()), np.zeros(len(rows))
    for number in np.unique(fold):
        found[fold == number] = np.exp(held_out(number, best))
    return (1 - _UNIFORM) * found + _UNIFORM / allowed.sum(1)
