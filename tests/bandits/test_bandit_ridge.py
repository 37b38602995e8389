"""The regressions under an offset of the rewards, and under a half-life."""

import numpy as np
import pytest
import tensorflow as tf
from bandit_support import (
    TS,
    UCB,
    LinearTask,
    bandit,
    box,
    learn,
    linear_regret,
    mean_and_width,
    quiet,
    ridge,
    with_one,
)

pytestmark = quiet
slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("kind", [UCB, TS])
def test_ten_daily_updates_learn_the_linear_task_at_any_offset(kind):
    plain, shifted = (linear_regret(kind, offset=offset) for offset in (0, 1000))
    assert plain < 20 and shifted == pytest.approx(plain, rel=0.02)


@slow
@pytest.mark.parametrize("half_life", [None, 40])
@pytest.mark.parametrize("kind", [UCB, TS])
def test_an_offset_moves_scores_and_no_probability(kind, half_life):
    rng = np.random.default_rng(0)
    x, arms, rewards = rng.normal(size=(60, 2)), rng.integers(3, size=60), rng.normal(size=60)
    found = []
    for offset in (0, -1e8):
        policy = bandit(box(2), 4, kind, model={"lambda_": 3}, config={"half_life": half_life})
        for rows in np.split(np.arange(60), [1, 2, 30]):
            learn(policy, x[rows], arms[rows], rewards[rows] + offset)
        policy.add_arm()
        found.append(np.hstack([policy.scores(x) - offset, policy.action_probabilities(x)]))
    np.testing.assert_allclose(*found, atol=1e-5)


@slow
@pytest.mark.parametrize(("alpha", "mode", "half_life"), [(2, "eager", 30), (None, "graph", 30), (2, "eager", 2)])
def test_a_half_life_is_the_ridge_regression_with_fading_weights(alpha, mode, half_life):
    rng = np.random.default_rng(0)
    x, arms, rewards = rng.normal(size=(200, 3)), rng.integers(3, size=200), rng.normal(5, size=200)
    arms[100:] %= 2  # An arm that is no longer played ages too.
    weights = rng.uniform(0.5, 2, 200)
    policy = bandit(box(3), 3, model={"lambda_": 2}, config={"half_life": half_life}, alpha=alpha, compile=mode)
    for rows in np.split(np.arange(200), [1, 2, 70, 71, 199]):
        learn(policy, x[rows], arms[rows], rewards[rows], weights=weights[rows])
    weights *= 0.5 ** (np.arange(200)[::-1] / half_life)
    level = np.average(rewards, weights=weights) if alpha is None else 0
    for arm in range(3):
        own = with_one(x)[arms == arm], rewards[arms == arm] - level, weights[arms == arm]
        mean, width = mean_and_width(with_one(x), fit := ridge(*own, 2))
        errors = own[2] @ (own[1] - own[0] @ fit[0]) ** 2 + 2 * fit[0] @ fit[0]
        np.testing.assert_allclose(policy.scores(x)[:, arm], mean + level, atol=1e-8)
        np.testing.assert_allclose((policy.model.uncertainty(x) / policy.model.alpha())[:, arm], width, atol=1e-8)
        np.testing.assert_allclose(policy.model.ridge.tallies.numpy()[arm], [own[2].sum(), errors], atol=1e-7)


@slow
def test_a_half_life_follows_a_change():
    found = []
    for half_life in (None, 500):
        task, policy = LinearTask(0), bandit(box(5), 10, config={"half_life": half_life})
        task.play(policy, 20)
        task.redraw()
        found.append(task.play(policy, 10))
    assert found[0] > 50 and found[1] < 30


@slow
def test_a_million_updates_under_a_half_life_stay_exact():
    """One feature is always 0 and one arm is never played, which is where plain forgetting winds up to infinity."""
    count, policy = 1_000_000, bandit(box(2), 2, config={"half_life": 50})
    rng, model = np.random.default_rng(0), policy.model
    x, rewards = rng.normal(size=(count, 1, 2)) * [1, 0], rng.normal(3, size=(count, 1))

    @tf.function(jit_compile=True, autograph=False)
    def run(x, rewards):
        def step(n):
            model.partial_fit(x[n], rewards[n], tf.zeros([1], tf.int32))
            return (n + 1,)

        tf.while_loop(lambda n: n < count, step, (0,))

    run(x, rewards)
    x, rewards, weights = with_one(x[-3000:, 0]), rewards[-3000:, 0], 0.5 ** (np.arange(3000)[::-1] / 50)
    level, query = np.average(rewards, weights=weights), np.ones((1, 2))
    mean, width = mean_and_width(with_one(query), ridge(x, rewards - level, weights))
    np.testing.assert_allclose(policy.scores(query)[0], [mean[0] + level, level], atol=1e-8)
    np.testing.assert_allclose((model.uncertainty(query) / model.alpha())[0], [width[0], 3**0.5], atol=1e-8)
