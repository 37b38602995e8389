"""A bandit that is updated once a day: ties, offsets, new arms, outliers, drift, and arms that go."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from bandit_support import TS, UCB, LinearTask, bandit, box, learn, mean_and_width, quiet, ridge, same_state, with_one
from gymnasium import spaces

import tfrl
from tfrl.bandits.diagnostics import OutlierDetector

pytestmark = quiet
slow = pytest.mark.slow
MASKED = spaces.Dict({"x": box(2), "action_mask": spaces.MultiBinary(3)})


def regret(kind=UCB, seed=0, days=10, config=None, **task):
    return LinearTask(seed, **task).play(bandit(box(5), 10, kind, config=config), days)


@pytest.mark.parametrize(("kind", "settings"), [(UCB, {}), (UCB, {"alpha": 1}), ("Greedy", {})])
def test_ties_are_drawn_at_random_with_true_propensities(kind, settings):
    policy = bandit(MASKED, 3, kind, **settings)
    obs = {"x": np.random.default_rng(0).normal(size=(3000, 2)), "action_mask": np.tile([0, 1, 1], (3000, 1))}
    actions, _, extra = policy.compute_actions(obs)
    np.testing.assert_allclose(np.bincount(actions) / 3000, [0, 0.5, 0.5], atol=0.03)
    np.testing.assert_allclose(extra["action_prob"], 0.5)
    assert (policy.compute_actions(obs, explore=False)[0] == 1).all() and (policy.top_k(obs, 2) == [1, 2]).all()


@slow
@pytest.mark.parametrize("kind", [UCB, TS])
def test_ten_daily_updates_learn_the_linear_task_at_any_offset(kind):
    plain, shifted = (regret(kind, offset=offset) for offset in (0, 1000))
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
def test_small_features_warn():
    with pytest.warns(UserWarning, match="small scale.*lambda_.*from_logs"):
        regret(days=1, scale=0.01)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*small scale")
        learn(bandit(box(300), 2), np.eye(300), np.zeros(300, int), np.ones(300))
        learn(bandit(box(1), 2, model={"lambda_": 1e-4}), np.full((300, 1), 0.01), np.zeros(300, int), np.ones(300))


@slow
@pytest.mark.parametrize("kind", [UCB, TS])
def test_new_arms_start_from_their_peers_share_traffic_and_are_found_if_best(kind):
    rng, policy = np.random.default_rng(0), bandit(box(5), 10, kind)
    rates = np.r_[np.full(11, 0.005), 0.02]

    def day(rows, arms=None):
        x = rng.normal(size=(rows, 5))
        arms = policy.compute_actions(x)[0] if arms is None else arms
        learn(policy, x, arms, rng.random(rows) < rates[arms])
        return x[:500]

    x = day(50_000, rng.integers(10, size=50_000))
    assert [policy.add_arm(), policy.add_arm()] == [10, 11]
    scores, shares = policy.scores(x), policy.action_probabilities(x).mean(0)
    np.testing.assert_allclose(scores[:, 10:], scores[:, :10].mean(1, keepdims=True).repeat(2, 1), atol=1e-4)
    assert shares[10] == pytest.approx(shares[11]) and 1 / 12 - 1e-9 <= shares[10] < 2 / 12
    for _ in range(8):
        day(5000)
    assert policy.action_probabilities(x).mean(0)[11] > 0.6


@slow
def test_a_trial_that_clearly_costs_ends_early():
    rng, policy = np.random.default_rng(0), bandit(box(1), 4)
    learn(policy, np.zeros((40_000, 1)), rng.integers(4, size=40_000), rng.normal(size=40_000))
    policy.add_arm()
    learn(policy, np.zeros((20, 1)), [4] * 20, rng.normal(size=20))
    assert policy.action_probabilities([[0]])[0, 4] >= 0.2
    learn(policy, np.zeros((20, 1)), [4] * 20, rng.normal(-20, size=20))
    assert policy.action_probabilities([[0]])[0, 4] == 0


@slow
def test_an_outlier_warns_and_a_reward_range_bounds_it():
    with pytest.warns(UserWarning, match="100000 is an outlier.*reward_range"):
        regret(days=3, offset=10, outlier=1e5)
    task, policy = LinearTask(0, offset=10, outlier=1e5), bandit(box(5), 10, config={"reward_range": (0, 20)})
    task.play(policy, 10)
    assert task.play(policy, 4) < 2


@pytest.mark.parametrize(
    ("batches", "count"),
    [
        ([[0] * 5000, [0, 1], [1]], 0),
        ([[0, 5] * 100, [-35]], 0),
        ([[1000] * 200, [1001]], 0),
        ([[9, 11] * 100, [-1e4], [10], [-1e4]], 2),
        ([[1e4], [9, 11] * 100, [10]], 1),
        ([[10] * 200 + [1e5] * 3], 1),
    ],
)
def test_what_counts_as_an_outlier(batches, count):
    watch = OutlierDetector()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rewards in batches:
            watch.accept(*watch.check(np.array(rewards, float)))
    assert len(caught) == count


@pytest.mark.parametrize("given", [(1, 1), (2, 1), (0, 1, 2), 5, (0, np.nan)])
def test_a_senseless_reward_range_is_refused(given):
    with pytest.raises(tfrl.ConfigError, match="reward_range"):
        tfrl.LinUCBConfig(reward_range=given)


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


@slow
@pytest.mark.parametrize("kind", [UCB, TS, "EpsilonGreedy"])
def test_a_removed_arm_is_never_chosen_anywhere_and_nothing_is_renumbered(kind, tmp_path):
    policy, replica = (bandit(box(1), 3, kind, start=5, floor=0.3, compile="graph") for _ in range(2))
    x = np.ones((300, 1))
    learn(policy, x, [5, 6, 7] * 100, [0, 2, 1] * 100)
    before = policy.scores(x)
    assert policy.compute_actions(x, explore=False)[0][0] == replica.compute_actions(x, explore=False)[0][0] + 1 == 6
    policy.remove_arm(6)
    np.testing.assert_array_equal(policy.scores(x), before)
    assert policy.add_arm() == 8  # Three arms still fit the floor.
    learn(policy, x[:1], [6], [2])
    policy.save(tmp_path / "saved")
    replica.set_weights(policy.get_weights())
    for each in (policy, replica, tfrl.load_policy(tmp_path / "saved")):
        assert set(each.compute_actions(x)[0]) == {5, 7, 8} == set(each.top_k(x, 3)[0])
        assert not each.action_probabilities(x)[:, 1].any()
    if kind == UCB:
        policy.export_model(tmp_path / "export")
        serve = (loaded := tf.saved_model.load(tmp_path / "export")).signatures
        assert set(serve["explore"](obs=x)["actions"].numpy()) == {5, 7, 8}
        assert set(serve["slate"](obs=x)["actions"].numpy().flat) == {5, 7, 8, -1}
        del loaded
    with pytest.raises(tfrl.ConfigError, match="4 arms can have at most"):
        policy.add_arm(6)
    policy.remove_arm(8)
    assert policy.add_arm(6) == 6 and policy.compute_actions(x, explore=False)[0][0] == 6


@slow
def test_late_rows_are_learned_across_added_and_removed_arms():
    late, prompt = (bandit(MASKED, 3, alpha=1, config={"half_life": 5}) for _ in range(2))
    rows = [{"x": [1, 2], "action_mask": [0, 1, 0]}, {"x": [3, 1], "action_mask": [1, 1, 1]}]
    newer = {"x": [0, 1], "action_mask": [0, 0, 0, 1]}
    learn(prompt, rows, [1, 2], [1, 5])
    for policy in (late, prompt):
        policy.add_arm()
        policy.remove_arm(1)
    learn(prompt, [newer], [3], [2])
    learn(late, [*rows, newer], [1, 2, 3], [1, 5, 2])
    np.testing.assert_allclose(late.scores([newer]), prompt.scores([newer]))
    state = late.get_state()
    for obs, arm in ((rows[:1], 0), (rows[1:], 3)):
        with pytest.raises(tfrl.DataError, match=f"actions has {arm} in row 0.*action_mask forbids"):
            learn(late, obs, [arm], [1])
    with pytest.raises(tfrl.DataError, match="row 0.*only arms that have been removed"):
        late.compute_actions([{"x": [1, 2], "action_mask": [0, 1, 0, 0]}])
    with pytest.raises(tfrl.DataError, match="9 is not one of the arms"):
        late.remove_arm(9)
    assert same_state(state, late.get_state())
    late.remove_arm(0), late.remove_arm(2)
    with pytest.raises(tfrl.DataError, match="last arm"):
        late.remove_arm(3)


@slow
def test_an_algorithm_trains_and_resumes_without_a_removed_arm(tmp_path):
    with tfrl.LinTS("tfrl/LinearBandit-v0", seed=0, num_envs=20, compile="graph", half_life=100) as algorithm:
        algorithm.learn(20, progress=False)
        algorithm.policy.remove_arm(0)
        assert set(algorithm.env_runner_group.sample(num_steps=200)["actions"]) == {1, 2, 3}
        algorithm.save(tmp_path)
    with tfrl.load(tmp_path) as resumed:
        assert set(resumed.env_runner_group.sample(num_steps=200)["actions"]) == {1, 2, 3}


def test_a_floor_that_the_candidates_cannot_have_warns():
    policy = bandit(spaces.Dict({"item": box(5, 2)}), 5, floor=0.02)
    with warnings.catch_warnings(action="error"):
        policy.compute_actions({"item": np.ones((1, 50, 2))})
    with pytest.warns(UserWarning, match="probability_floor is 0.02, which allows 50"):
        policy.compute_actions({"item": np.ones((1, 60, 2))})


@slow
def test_replicas_draw_alike_unless_they_have_seeds(tmp_path):
    bandit(box(1), 9, TS).save(tmp_path)
    draws = [
        tfrl.load_policy(tmp_path, seed=seed).compute_actions(np.ones((40, 1)))[0] for seed in (None, None, 1, 1, 2)
    ]
    assert [np.array_equal(*pair) for pair in zip(draws, draws[1:], strict=False)] == [True, False, True, False]
