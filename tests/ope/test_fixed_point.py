"""The linear solve of fitted Q evaluation, against iterating, and against counting each row once more."""

import numpy as np
import pytest

from tfrl.ope.fixed_point import Equations, FixedPoint, Transitions

_rng = np.random.default_rng(0)
FEATURES, AHEAD = (np.dstack([np.ones((2, 40, 1)), _rng.normal(size=(2, 40, 3))]) for _ in range(2))
ROWS = Transitions(FEATURES, 0.8 * AHEAD * (_rng.random((40, 1)) < 0.9), _rng.normal(size=40))
FIRST = FEATURES[:, :5].mean(1)


def iterated(member, horizon, counts=1.0):
    """Fitted Q iteration, by weighted least squares."""
    weights, root = np.zeros(4), np.sqrt(counts * np.ones(40))
    for _ in range(horizon or 150):
        targets = ROWS.rewards + ROWS.ahead[member] @ weights
        weights = np.linalg.lstsq(FEATURES[member] * root[:, None], targets * root, rcond=None)[0]
    return FIRST[member] @ weights


@pytest.mark.parametrize("horizon", [None, 1, 5])
def test_values_weights_and_influences(horizon):
    equations = Equations(2, 4)
    for part in (slice(15), slice(15, None)):
        equations.add(Transitions(ROWS.features[:, part], ROWS.ahead[:, part], ROWS.rewards[part]))
    point = FixedPoint(equations, FIRST, np.zeros((2, 4)), 0.8, horizon)
    values = [iterated(member, horizon) for member in range(2)]
    np.testing.assert_allclose((FIRST * point.weights[..., 0]).sum(1), values, rtol=1e-3)
    np.testing.assert_allclose(point.visits(FEATURES) @ ROWS.rewards, values, rtol=1e-3)
    slopes = [(iterated(1, horizon, 1 + 1e-5 * row) - values[1]) / 1e-5 for row in np.eye(40)]
    np.testing.assert_allclose(point.influences(ROWS)[1], slopes, atol=1e-4)
    np.testing.assert_allclose(point.leverages(FEATURES).sum(1), 4, rtol=1e-3)


@pytest.mark.parametrize(("horizon", "value"), [(None, 1 / 0.5 + 1 / 0.1), (2, 1.5 + 1.9)])
def test_a_mode_that_would_grow_fades_as_the_discount_does(horizon, value):
    """Two features that each lead to themselves, with the factors 0.5 and 1.2, and pay 1."""
    equations, features = Equations(1, 2), np.tile(np.eye(2), (1, 500, 1))
    equations.add(Transitions(features, features * [0.5, 1.2], np.ones(1000)))
    assert FixedPoint(equations, np.ones((1, 2)), np.zeros((1, 2)), 0.9, horizon).weights.sum() == pytest.approx(
        value, rel=1e-4
    )
