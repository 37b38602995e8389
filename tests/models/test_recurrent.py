"""The fused LSTM against the Keras cell that holds its weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrl.models.recurrent import run_sequences


@pytest.mark.parametrize("features", [1, 4, 24])
def test_the_fused_lstm_has_the_values_and_gradients_of_its_cell(features):
    rng = np.random.default_rng(0)
    inputs, weights, hidden, memory = (
        tf.constant(rng.normal(size=shape), tf.float32) for shape in ((3, 7, features), (3, 7, 8), (3, 8), (3, 8))
    )
    memory *= 5  # Beyond the fused op's default clip.
    cell = keras.layers.LSTMCell(8)
    cell(inputs[:, 0], [hidden, memory])

    def step_by_step(cell, inputs, state):
        outputs = []
        for step in tf.unstack(inputs, axis=1):
            output, state = cell(step, state)
            outputs.append(output)
        return tf.stack(outputs, 1), state

    def results(run):
        with tf.GradientTape() as tape:
            tape.watch([inputs, hidden, memory])
            outputs, state = run(cell, inputs, [hidden, memory])
            loss = tf.reduce_sum(outputs * weights)
        return [outputs, *state, *tape.gradient(loss, [inputs, hidden, memory, *cell.trainable_variables])]

    for fused, plain in zip(results(run_sequences), results(step_by_step), strict=True):
        np.testing.assert_allclose(fused, plain, atol=2e-5)
