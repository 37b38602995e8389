"""The linear models' mathematics, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from bandit_support import TS, UCB, after_99_rewards, bandit, box, learn, mean_and_width, quiet, ridge, with_one
from gymnasium import spaces

import tfrl
from tfrl.bandits import ridge as ridge_module, thompson
from tfrl.graph import compilation

pytestmark = quiet
ITEMS = spaces.Dict({"item": box(4, 3), "user": box(2)})


@pytest.mark.parametrize(
    ("space", "kind", "name"),
    [
        (box(3), UCB, "DiscreteLinearModelUCB"),
        (box(3), TS, "DiscreteLinearModelThompsonSampling"),
        (box(3), "EpsilonGreedy", "DiscreteLinearModel"),
        (box(3), "Greedy", "DiscreteLinearModel"),
        (ITEMS, UCB, "ParametricLinearModelUCB"),
        (ITEMS, TS, "ParametricLinearModelThompsonSampling"),
    ],
)
def test_the_model_follows_exploration_and_observation(space, kind, name):
    assert type(bandit(space, 4, kind).model) is getattr(tfrl.models, name)


def test_mean_and_upper_bound_after_99_rewards():
    policy = after_99_rewards(UCB)
    np.testing.assert_allclose(policy.scores([[1]]), [[0.99, 0]], atol=1e-9)
    np.testing.assert_allclose(policy.model([[1]]), [[1.09, 1]], atol=1e-9)
    np.testing.assert_allclose(policy.compute_actions([[1]])[2]["action_dist_inputs"], [[1.09, 1]], atol=1e-9)


@pytest.mark.medium
@pytest.mark.parametrize(("mode", "is_released"), [("eager", False), ("auto", False), ("xla", False), ("eager", True)])
def test_weighted_rows_in_any_order_and_batches_give_the_ridge_solution(mode, is_released):
    rng = np.random.default_rng(0)
    x, rewards, weights = rng.normal(size=(300, 4)), rng.normal(size=300), rng.uniform(0, 3, 300)
    arms = rng.choice(4, 300, p=[0.8, 0.17, 0.03, 0])
    weights[::7] = 0
    policy = bandit(box(4), 4, start=-1, model={"lambda_": 2.5}, compile=mode)
    if is_released:  # Its weights have no level, so the penalty pulls towards 0 and not towards the mean.
        policy.set_weights({name: each for name, each in policy.get_weights().items() if name[-2:] not in ("/5", "/6")})
    level, counted = 0 if is_released else np.average(rewards, weights=weights), rewards[weights > 0]
    for rows in np.split(rng.permutation(300), [1, 2, 5, 261, 262]):
        learn(policy, x[rows], arms[rows] - 1, rewards[rows], weights=weights[rows])
    query, fits, errors = rng.normal(size=(5, 4)), [], []
    for arm in range(4):
        own = (with_one(x)[arms == arm], rewards[arms == arm] - level, weights[arms == arm])
        fits.append(ridge(*own, 2.5))
        errors.append(own[2] @ (own[1] - own[0] @ fits[-1][0]) ** 2 + 2.5 * (fits[-1][0] ** 2).sum())
    mean, width = np.transpose([mean_and_width(with_one(query), fit) for fit in fits], (1, 2, 0))
    mean += level
    first, counts = (abs(counted).max() if is_released else np.ptp(counted)) ** 2, np.bincount(arms, weights, 4)
    own_first = np.where(counts, first, 4 * first)
    alpha = np.maximum((first + sum(errors)) / (1 + counts.sum()), (own_first + errors) / (1 + counts)) ** 0.5
    np.testing.assert_allclose(policy.scores(query), mean, atol=1e-10)
    actions, _, extra = policy.compute_actions(query)
    np.testing.assert_allclose(extra["action_dist_inputs"], mean + alpha * width, atol=1e-9)
    assert (actions == (mean + alpha * width).argmax(1) - 1).all()
    assert (policy.compute_actions(query, explore=False)[0] == mean.argmax(1) - 1).all()


def test_a_million_ill_scaled_and_collinear_rows_stay_accurate():
    rng = np.random.default_rng(0)
    base = rng.normal(size=(1_000_000, 3))
    # A tiny feature, a huge one twice over, and a timestamp, which is nearly the intercept.
    x = np.column_stack([1e-2 * base[:, 0], 1e7 * base[:, 1], 1e7 * base[:, 1], 1.7e9 + 1e3 * base[:, 2]])
    rewards, arms = base.sum(1) + rng.normal(size=len(x)), rng.integers(2, size=len(x))
    policy = bandit(box(4), 2, alpha=1)
    for rows in np.split(np.arange(len(x)), [1, 2, 3, 600_000]):
        learn(policy, x[rows], arms[rows], rewards[rows])
    fit = ridge(with_one(x[arms == 1]), rewards[arms == 1], np.ones(arms.sum()))
    mean, width = mean_and_width(with_one(x[:50]), fit)
    np.testing.assert_allclose(policy.scores(x[:50])[:, 1], mean, atol=1e-5)
    np.testing.assert_allclose(policy.model.uncertainty(x[:50])[:, 1], width, rtol=1e-3)


def test_partial_fit_has_one_trace_and_chunks_change_nothing(monkeypatch):
    monkeypatch.setattr(compilation, "BUDGET", 64)
    monkeypatch.setattr(ridge_module, "BUDGET", 64)
    rng = np.random.default_rng(0)
    x, rewards, arms = rng.normal(size=(200, 3)), rng.normal(size=200), np.sort(rng.integers(3, size=200))
    model = tfrl.models.DiscreteLinearModelUCB(box(3), spaces.Discrete(3), {"intercept": False}, alpha=2)
    rows = tf.TensorSpec([None, 3], tf.float64)
    specs = [rows, tf.TensorSpec([None], tf.float64), tf.TensorSpec([None], tf.int64)]
    fit = tf.function(model.partial_fit, input_signature=specs, autograph=False)
    assert fit(x[:1], rewards[:1], arms[:1]) and fit(x[1:], rewards[1:], arms[1:])
    mean, width = mean_and_width(x, ridge(x[arms == 2], rewards[arms == 2], np.ones((arms == 2).sum())))
    bounds = tf.function(model.call, input_signature=[rows], autograph=False)(x)
    np.testing.assert_allclose(bounds[:, 2], mean + 2 * width, atol=1e-9)


@pytest.mark.parametrize("has_user", [False, True])
def test_item_models_match_the_regression_on_explicit_products(has_user):
    rng = np.random.default_rng(0)

    def requests(rows, count):
        obs = {"item": rng.normal(size=(rows, count, 3)), "user": rng.normal(size=(rows, 2))}
        users = with_one(obs["user"]) if has_user else np.ones((rows, 1))
        return obs, np.einsum("bu,bkd->bkud", users, with_one(obs["item"])).reshape(rows, count, -1)

    (obs, x), arms, rewards = requests(30, 7), rng.integers(7, size=30), rng.normal(size=30)
    space = ITEMS if has_user else spaces.Dict({"item": box(4, 3)})
    ucb, sampler = (bandit(space, 4, kind, alpha=1.5) for kind in (UCB, TS))
    for policy in (ucb, sampler):
        learn(policy, obs, arms, rewards)
    theta, factor = fit = ridge(x[np.arange(30), arms], rewards, np.ones(30))
    query, x = requests(3, 5)
    mean, width = mean_and_width(x, fit)
    np.testing.assert_allclose(ucb.scores(query), mean, atol=1e-9)
    np.testing.assert_allclose(ucb.model(query), mean + 1.5 * width, atol=1e-9)
    draws = theta[:, None] + 1.5 * np.linalg.solve(factor, rng.normal(size=(len(theta), 40_000)))
    odds = np.eye(5)[(x @ draws).argmax(1)].mean(1)
    np.testing.assert_allclose(sampler.action_probabilities(query), odds, atol=0.03)
    scores = sampler.model({key: np.repeat(part[:1], 20_000, 0) for key, part in query.items()})
    np.testing.assert_allclose(np.std(scores, 0), 1.5 * width[0], rtol=0.05)


def test_odds_of_independent_normal_scores():
    odds = thompson.probability_of_largest(tf.constant([[1.0, 0]], tf.float64), tf.ones([1, 2], tf.float64), None)
    np.testing.assert_allclose(odds, [[0.760250, 0.239750]], atol=1e-5)
    rng = np.random.default_rng(0)
    mean, std = 0.3 * rng.normal(size=(6, 8)), 10 ** rng.uniform(-4, 0.5, (6, 8))
    std[0], std[1, :4], mean[2], mask = 0, 0, 1e6 + 1e-3 * mean[2], rng.random((6, 8)) < 0.8
    draws = np.where(mask, mean + std * rng.normal(size=(50_000, 6, 8)), -np.inf).argmax(2)
    odds = thompson.probability_of_largest(tf.constant(mean), tf.constant(std), tf.constant(mask)).numpy()
    np.testing.assert_allclose(odds, np.eye(8)[draws].mean(0), atol=0.01)
    assert not odds[~mask].any()


def test_thompson_draws_each_row_from_the_posterior():
    draws = after_99_rewards(TS).model(np.ones((40_000, 1))).numpy()
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [[0.99, 0], [0.1, 1]], atol=0.03)


@pytest.mark.parametrize("kind", [UCB, TS])
def test_default_alpha_makes_choices_independent_of_the_reward_scale(kind):
    rng = np.random.default_rng(0)
    x, arms, rewards = rng.normal(size=(60, 3)), rng.integers(3, size=60), rng.normal(size=60)
    found = []
    for scale in (1e-9, 1e12):
        learn(policy := bandit(box(3), 3, kind), x, arms, scale * rewards)
        found.append(policy.action_probabilities(x))
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.medium
def test_the_first_arm_does_not_keep_its_lead_where_all_rewards_are_high():
    policy, chosen = bandit(box(1), 3, compile="auto"), []
    for _ in range(150):
        chosen.append(policy.compute_single_action([0.0])[0])
        learn(policy, [[0.0]], chosen[-1:], [100.0 + 10 * chosen[-1]])
    assert np.bincount(chosen).argmax() == 2


def test_a_large_batch_gets_the_bounds_of_small_ones_even_where_features_cancel():
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=(300, 2)), 1e5 * rng.normal(size=(300, 1)).repeat(2, 1)):
        learn(policy := bandit(box(2), 2), x, rng.integers(2, size=300), rng.normal(size=300))
        np.testing.assert_allclose(policy.model.uncertainty(x)[:9], policy.model.uncertainty(x[:9]), rtol=1e-5)
