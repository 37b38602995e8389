"""Each shortcut that is taken for speed gives what the plain way gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrl.graph.compilation import Compiler
from tfrl.models.lstm import run_sequences
from tfrl.policy.minibatches import permutation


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


@pytest.mark.parametrize("size", [1, 63, 64, 101, 200, 1024])
def test_a_shuffle_holds_every_index_once(size):
    for seed in range(3):
        assert sorted(permutation(size, tf.constant([7, seed])).numpy()) == list(range(size))


def test_a_shuffle_without_sorting_favours_no_place_and_no_pair():
    size, draws = 64, 4000
    shuffle = tf.function(lambda: tf.map_fn(lambda n: permutation(size, tf.stack([3, n])), tf.range(draws)))
    places = shuffle().numpy().argsort(1)  # [draws, size]
    counts = np.stack([np.bincount(column, minlength=size) for column in places.T])
    assert np.abs(counts - draws / size).max() < 5.5 * np.sqrt(draws / size)
    quarter = places // 16
    together = (quarter[:, :, None] == quarter[:, None, :]).mean(0)[np.triu_indices(size, 1)]
    np.testing.assert_allclose(together, 15 / 63, atol=0.04)


@pytest.mark.parametrize("mode", ["auto", "graph", "xla"])
def test_an_argument_that_only_feeds_a_side_effect_is_still_passed(mode):
    total = tf.Variable(0.0)

    def function(added, unused, doubled):
        total.assign_add(tf.reduce_sum(added))
        return {"out": (doubled * 2,)}

    ones = np.ones(3, np.float32)
    compiler = Compiler(mode)
    for _ in range(2):
        result = compiler.run("key", function, ones, ones, 5 * ones)
    assert total.numpy() == 6
    np.testing.assert_array_equal(result["out"][0], [10, 10, 10])
