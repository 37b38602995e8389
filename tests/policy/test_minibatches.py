"""Shuffles are permutations, and favour no order."""

import numpy as np
import pytest
import tensorflow as tf

from tfrl.policy.minibatches import permutation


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
