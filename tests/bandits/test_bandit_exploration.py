"""Ties, the probability floor, and replicas' draws."""

import numpy as np
import pytest
from bandit_support import (
    TS,
    UCB,
    bandit,
    box,
    quiet,
)
from gymnasium import spaces

import tfrl

pytestmark = quiet
slow = pytest.mark.slow
MASKED = spaces.Dict({"x": box(2), "action_mask": spaces.MultiBinary(3)})


@pytest.mark.parametrize(("kind", "settings"), [(UCB, {}), (UCB, {"alpha": 1}), ("Greedy", {})])
def test_ties_are_drawn_at_random_with_true_propensities(kind, settings):
    policy = bandit(MASKED, 3, kind, **settings)
    obs = {"x": np.random.default_rng(0).normal(size=(3000, 2)), "action_mask": np.tile([0, 1, 1], (3000, 1))}
    actions, _, extra = policy.compute_actions(obs)
    np.testing.assert_allclose(np.bincount(actions) / 3000, [0, 0.5, 0.5], atol=0.03)
    np.testing.assert_allclose(extra["action_prob"], 0.5)
    assert (policy.compute_actions(obs, explore=False)[0] == 1).all() and (policy.top_k(obs, 2) == [1, 2]).all()


def test_a_floor_that_the_candidates_cannot_have_is_refused_where_it_would_apply():
    policy, many = bandit(spaces.Dict({"item": box(5, 2)}), 5, floor=0.02), {"item": np.ones((1, 60, 2))}
    np.testing.assert_allclose(policy.action_probabilities({"item": np.ones((1, 50, 2))}), 0.02)
    for explore in (policy.compute_actions, policy.action_probabilities, lambda obs: policy.compute_slates(obs, 2)):
        with pytest.raises(tfrl.DataError, match="probability_floor is 0.02, which allows 50 .* 60 in row 0"):
            explore(many)
    assert policy.compute_actions(many, explore=False)[0] == policy.top_k(many, 1) == 0


@slow
def test_replicas_draw_apart_unless_they_have_one_seed(tmp_path):
    bandit(box(1), 9, TS).save(tmp_path)
    draws = [
        tfrl.load_policy(tmp_path, seed=seed).compute_actions(np.ones((40, 1)))[0] for seed in (None, None, 1, 1, 2)
    ]
    assert [np.array_equal(*pair) for pair in zip(draws, draws[1:], strict=False)] == [False, False, True, False]
