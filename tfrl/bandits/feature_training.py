"""Trains a Keras model's features to predict rewards: neural-linear (Riquelme et al. 2018, arXiv:1802.09127)."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.linear import LinearModel
from tfrl.nests import Nest

_BATCH, _STEPS_IN_A_ROUND, _MOST_ROUNDS = 128, 50, 100
_PATIENCE = 4  # Rounds without a better error on the rows that are held out.
_HELD_OUT, _MOST_HELD_OUT = 8, 4096  # One row in so many, and so many at most.


class FeatureTrainer:
    """Each training starts from the present weights, with a new optimizer's state, so it has none to save."""

    def __init__(self, model: LinearModel) -> None:
        self._model = model
        self._traced_for: list[int] | None = None

    def _prepare(self, features: NetworkFeatures) -> None:
        model, learned = self._model, features.learned()
        self._traced_for = list(map(id, learned))
        self._head = head = keras.Variable(np.zeros(model.ridge.theta.shape), dtype="float64")
        given = getattr(features.network(), "optimizer", None)
        optimizer = keras.optimizers.Adam(3e-3) if given is None else type(given).from_config(given.get_config())
        optimizer.build(moved := [*learned, head])
        self._fresh = [(each, each.numpy()) for each in optimizer.variables]

        def error(rows: Nest, picked: tf.Tensor, losses: list[tf.Tensor] | None = None) -> tf.Tensor:
            obs, arms, targets, weights = nests.map_leaves(lambda leaf: tf.gather(leaf, picked), rows)
            heads = tf.gather(tf.identity(head.value), arms % model.ridge.count)
            predicted = tf.reduce_sum(model.design.played(obs, arms, losses) * heads, 1)
            return tf.reduce_mean(weights * tf.square(predicted - targets))

        def run_round(rows: Nest, batches: tf.Tensor, held_out: tf.Tensor) -> tf.Tensor:
            def step(number: tf.Tensor) -> tuple[tf.Tensor]:
                losses: list[tf.Tensor] = []
                with tf.GradientTape() as tape:
                    tape.watch(values := [each.value for each in moved])
                    loss = error(rows, batches[number], losses)
                    loss += sum(tf.cast(tf.reduce_sum(each), tf.float64) for each in losses)
                    loss = optimizer.scale_loss(loss)
                optimizer.apply(tape.gradient(loss, values, unconnected_gradients="zero"), moved)
                return (number + 1,)

            tf.while_loop(lambda number: number < _STEPS_IN_A_ROUND, step, (0,), parallel_iterations=1)
            return error(rows, held_out)

        self._run_round: Callable[..., tf.Tensor] = run_round
        self._traced: Callable[..., tf.Tensor] | None = None

    def train(
        self, obs: Nest, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> None:
        """On encoded rows, until the error on some that are held out stops falling."""
        features, level = self._model.features, self._model.level
        assert isinstance(features, NetworkFeatures)
        if self._traced_for != list(map(id, features.learned())):
            self._prepare(features)
        mean, scale = rewards.mean() * self._model.model_config["intercept"], rewards.std()
        if not scale or not weights.any():
            return
        for variable, value in self._fresh:
            variable.assign(value)
        head = self._model.ridge.theta.numpy().copy()
        head[:, -1] -= mean if level is not None or head.any() else 0
        self._head.assign(head / scale)
        columns = obs, arms, (rewards - mean) / scale, weights / weights.mean()
        rows = nests.map_leaves(tf.convert_to_tensor, columns)
        if self._traced is None:
            free = nests.map_leaves(lambda leaf: tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype), rows)
            specs = [free, tf.TensorSpec([_STEPS_IN_A_ROUND, _BATCH], tf.int64), tf.TensorSpec([None], tf.int64)]
            self._traced = tf.function(self._run_round, input_signature=specs, autograph=False)
        # A row that was held out before is held out again, for as long as none has been dropped.
        numbers = np.arange(len(arms))
        is_held = numbers % max(_HELD_OUT, len(arms) // _MOST_HELD_OUT) == 1
        least, best, waited = np.inf, features.get_weights(), 0
        for _ in range(_MOST_ROUNDS):
            batches = rng.choice(numbers[~is_held], (_STEPS_IN_A_ROUND, _BATCH))
            found = float(self._traced(rows, batches, numbers[is_held]))
            if found < least:
                least, best, waited = found, features.get_weights(), 0
            elif (waited := waited + 1) == _PATIENCE:
                break
        features.set_weights(best)
        features.note_weights()
