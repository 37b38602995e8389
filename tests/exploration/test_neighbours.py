"""The neighbour search, against brute force in float64."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

from tfrl.errors import ConfigError, DataError
from tfrl.exploration import compute_states_entropy
from tfrl.exploration.neighbours import kth_distances

pytestmark = pytest.mark.slow


def brute_force(points, k):
    points = np.asarray(points, np.float64)
    others = (np.delete(np.linalg.norm(points - row, axis=1), index) for index, row in enumerate(points))
    return np.array([np.sort(each)[:k][-1] if len(each) else 0.0 for each in others])


def check(points, k):
    found = compute_states_entropy(points, points.shape[1], k)
    np.testing.assert_allclose(found, brute_force(points, k), rtol=1e-5, atol=0)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(("k", "expected"), [(1, [1, 1, 2]), (2, [3, 2, 3]), (3, [3, 2, 3]), (50, [3, 2, 3])])
def test_it_gives_distances_to_other_rows(k, expected):
    assert compute_states_entropy([[0], [1], [3]], 1, k).tolist() == expected


def test_a_lone_row_gets_zero_and_no_rows_get_nothing():
    assert compute_states_entropy([[5.0, 2.0]], 2, 3).tolist() == [0]
    assert compute_states_entropy(np.zeros((0, 2)), 2, 3).shape == (0,)


@pytest.mark.parametrize("k", [1, 5, 50])
def test_many_blocks(k):
    check(normal(777, 24).astype(np.float32), k)


@pytest.mark.parametrize("k", [1, 3, 20])
def test_duplicates_are_at_exactly_zero(k):
    rng = np.random.default_rng(1)
    points = (100 + normal(40, 16)).astype(np.float32)[rng.geometric(0.1, 400) % 40]
    assert 0 < np.count_nonzero(brute_force(points, k)) < 400
    check(points, k)


@pytest.mark.parametrize("offset", [1e3, 1e6])
def test_far_from_the_origin(offset):
    check((offset + normal(300, 32)).astype(np.float32), 3)


@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 1e4), (np.float64, 1e4), (np.float64, 1e11)])
def test_tight_clusters_far_apart(dtype, gap):
    """No centre is near both. The first gap defeats a product in float32, and the second one in float64."""
    check((normal(300, 8) + gap * (np.arange(300) % 2)[:, None]).astype(dtype), 3)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_values_whose_squares_do_not_fit_float32(scale):
    check((scale * normal(50, 4)).astype(np.float32), 2)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(1, 200),
    width=st.integers(1, 9),
    k=st.integers(1, 20),
    levels=st.sampled_from([2, 5, 1000]),
    gap=st.sampled_from([0, 1e2, 1e5]),
)
def test_grids_full_of_ties(rows, width, k, levels, gap):
    rng = np.random.default_rng([rows, width, k])
    points = rng.integers(levels, size=(rows, width)) / 8 + gap * rng.integers(3, size=(rows, 1))
    check(points.astype(np.float32), k)


@pytest.mark.parametrize("xla", [False, True])
def test_queries_are_the_first_points_and_uncounted_points_take_no_part(xla):
    points = (normal(90, 4) + 1e4 * (np.arange(90) % 2)[:, None]).astype(np.float32)
    counted = np.arange(90) % 3 > 0
    expected = np.zeros(90)
    expected[counted] = brute_force(points[counted], 2)
    search = tf.function(lambda *args: kth_distances(*args, 20, 2), jit_compile=xla, autograph=False)
    np.testing.assert_allclose(search(points, counted), expected[:20], rtol=1e-5)


def test_tensors_traces_and_leading_axes():
    points = normal(4, 5, 3).astype(np.float32)
    expected = brute_force(points.reshape(20, 3), 2)
    traced = tf.function(lambda each: compute_states_entropy(each, 3, 2), autograph=False)
    for found in (compute_states_entropy(tf.constant(points), 3, 2), traced(points)):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5)
    np.testing.assert_allclose(compute_states_entropy(points.ravel(), 3, 2), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([[0.0], [1.0]], 1, 0), ConfigError, "k_nn must be at least 1"),
        (([[0.0], [1.0]], 1, 1.5), ConfigError, "k_nn must be a whole number"),
        (([[0.0], [1.0]], 0, 1), ConfigError, "embed_dim must be at least 1"),
        ((np.zeros((4, 6)), 3, 1), DataError, "embed_dim is 3"),
        (([[0.0], [np.nan]], 1, 1), DataError, "NaN"),
        (([[0.0], [1.0, 2.0]], 1, 1), DataError, "array of numbers"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        compute_states_entropy(*arguments)
