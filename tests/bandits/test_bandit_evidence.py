"""The default model, whose penalties follow the evidence, against a dense Gaussian process over the rows."""

import numpy as np
import pytest
import tensorflow as tf
from bandit_support import TS, UCB, bandit, box, learn, linear_regret, quiet, same_state, with_one
from gymnasium import spaces

import tfrl
from tfrl.bandits import evidence

pytestmark = quiet
slow, medium = pytest.mark.slow, pytest.mark.medium


def task(rows=400, arms=6, size=3, seed=0):
    """(x, arms, rewards, weights), with slopes that arms partly share. The last arm is never played."""
    rng = np.random.default_rng(seed)
    x, played = rng.uniform(0, 3, (rows, size)), rng.integers(arms - 1, size=rows)
    theta = rng.normal(0, 0.5, size + 1) + rng.normal(0, 0.25, (arms, size + 1))
    return x, played, (with_one(x) * theta[played]).sum(1) + rng.normal(7, 1, rows), rng.uniform(0.5, 2, rows)


class Process:
    """Rewards, less their mean, as one normal vector: z^T (shared + own part of the row's arm) + noise."""

    def __init__(self, z, arms, rewards, weights, groups, shares=True):
        self.z, self.arms, self.weights, self.groups, self.shares = z, arms, weights, np.array(groups), shares
        self.level = np.average(rewards, weights=weights)
        self.targets = rewards - self.level

    def kernel(self, z, arms, penalties):
        own, shared = penalties[:, self.groups]
        return (z / own) @ self.z.T * (arms[:, None] == self.arms) + self.shares * (z / shared) @ self.z.T

    def covariance(self, penalties):
        return self.kernel(self.z, self.arms, penalties) + np.diag(1 / self.weights)

    def objective(self, penalties):
        """The log evidence at the best noise, plus the logarithm of each prior deviation."""
        covariance = self.covariance(penalties)
        errors = self.targets @ np.linalg.solve(covariance, self.targets)
        logs = np.log(penalties[: 1 + self.shares]).sum()
        return -0.5 * (self.weights.sum() * np.log(errors) + np.linalg.slogdet(covariance)[1] + logs)

    def best_penalties(self):
        """By a search along each penalty in turn."""
        penalties = np.ones((2, self.groups.max() + 1))
        for step in 2.0 ** np.repeat(np.arange(2, -9, -1), 2):
            for place in np.ndindex(1 + self.shares, penalties.shape[1]):
                tries = [penalties.copy() for _ in range(3)]
                for each, factor in zip(tries, np.exp([0, -step, step]), strict=True):
                    each[place] = max(each[place] * factor, 1)
                penalties = max(tries, key=self.objective)
        return penalties

    def predict(self, z, arm, penalties):
        kernel = self.kernel(z, np.full(len(z), arm), penalties)
        return self.level + kernel @ np.linalg.solve(self.covariance(penalties), self.targets)


def centred(x, weights):
    return with_one(x - np.average(x, 0, weights))


@pytest.mark.parametrize("shares", [True, False])
def test_the_penalties_maximise_the_evidence(shares):
    x, arms, rewards, weights = task(rows=150)
    process = Process(z := centred(x, weights), arms, rewards, weights, [0, 0, 0, 1], shares)
    rows = np.column_stack([z, process.targets])
    sums = np.einsum("nk,n,ni,nj->kij", np.eye(6)[arms], weights, rows, rows)
    moments = evidence.Moments(sums[:, :-1, :-1], sums[:, :-1, -1], sums[:, -1, -1], np.bincount(arms, weights, 6))
    found, best = evidence.choose_penalties(moments, process.groups, shares)[:, [0, -1]], process.best_penalties()
    np.testing.assert_allclose(found, best, rtol=0.03)
    assert best[0].min() > 1 and process.objective(found) > process.objective(best) - 1e-3


def own_penalty(policy):
    return (root := policy.model.learned_prior.root.numpy()) @ root.T


@medium
@pytest.mark.parametrize(("mode", "half_life"), [("eager", None), ("graph", 200)])
def test_the_posterior_is_that_of_the_process_after_a_choice_and_a_ridge_regression_until_the_next(mode, half_life):
    x, arms, rewards, given = task(rows=165)
    policy = bandit(box(3), 6, compile=mode, config={"half_life": half_life})

    def learned(start, ends):
        for rows in np.split(np.arange(start, ends[-1]), np.array(ends[:-1]) - start):
            learn(policy, x[rows], arms[rows], rewards[rows], weights=given[rows])
        return given[: ends[-1]] * 0.5 ** (np.arange(ends[-1])[::-1] / (half_life or np.inf))

    weights = learned(0, [1, 30, 31, 80, 150])
    process = Process(z := centred(x[:150], weights), arms[:150], rewards[:150], weights, [0, 0, 0, 1])
    best = process.best_penalties()
    wanted = np.transpose([process.predict(z, arm, best) for arm in range(6)])
    np.testing.assert_allclose(policy.scores(x[:150]), wanted, atol=3e-3)
    frame = np.linalg.lstsq(z, with_one(x[:150]), rcond=None)[0]
    np.testing.assert_allclose(penalty := own_penalty(policy), frame.T * best[0, process.groups] @ frame, rtol=0.03)

    shared, weights, features = policy.model.learned_prior.shared.numpy(), learned(150, [151, 165]), with_one(x)
    np.testing.assert_array_equal(own_penalty(policy), penalty)
    expected = features @ shared + np.average(rewards, weights=weights)
    for arm in range(6):
        own, errors = weights * (arms == arm), rewards - expected
        covariance = np.linalg.inv(features.T * own @ features + penalty)
        theta = covariance @ (cross := features.T @ (own * errors))
        width = np.einsum("ni,ij,nj->n", features, covariance, features) ** 0.5
        np.testing.assert_allclose(policy.scores(x)[:, arm], expected + features @ theta, atol=1e-8)
        np.testing.assert_allclose((policy.model.uncertainty(x) / policy.model.alpha())[:, arm], width, atol=1e-8)
        tallies = [own.sum(), own @ errors**2 - cross @ theta]
        np.testing.assert_allclose(policy.model.ridge.tallies.numpy()[arm], tallies, atol=1e-7)


def test_items_have_a_penalty_for_products_and_one_for_each_sides_own_effects():
    rng = np.random.default_rng(0)
    users, items, arms = rng.uniform(0, 2, (120, 2)), rng.uniform(1, 4, (120, 3, 2)), rng.integers(3, size=120)
    played = items[np.arange(120), arms]
    rewards = 1e3 + 0.5 * played[:, 0] + 0.2 * users[:, 0] * played[:, 1] + rng.normal(size=120)
    policy = bandit(spaces.Dict({"item": box(3, 2), "user": box(2)}), 3)
    learn(policy, obs := {"item": items, "user": users}, arms, rewards)
    z = np.einsum("nu,nd->nud", centred(users, None), centred(played, None)).reshape(120, -1)
    process = Process(z, 0 * arms, rewards, np.ones(120), [0, 0, 1, 0, 0, 1, 2, 2, 3], shares=False)
    wanted = process.predict(z, 0, process.best_penalties())
    np.testing.assert_allclose(policy.scores(obs)[np.arange(120), arms], wanted, atol=3e-3)


def test_batches_that_end_in_a_choice_give_the_same_model_in_any_order():
    (x, arms, rewards, _), whole, parts = task(), bandit(box(3), 6), bandit(box(3), 6)
    learn(whole, x, arms, rewards)
    for rows in np.split(np.argsort(rewards), [3, 20, 21, 100, 250]):
        learn(parts, x[rows], arms[rows], rewards[rows])
    np.testing.assert_allclose(parts.model(x), whole.model(x), atol=1e-7)


@pytest.mark.filterwarnings("error:.*small scale")
@pytest.mark.parametrize(
    ("scale", "shift"), [(1e-4, 0), (1e5, 0), ([1e-3, 1, 1e4], 0), ([1e3, 1, 1], [1.7e9, -300, 0]), (1, 1e4)]
)
def test_features_in_any_units_predict_as_well(scale, shift):
    (x, arms, rewards, _), errors = task(rows=1400), []
    for obs in (np.column_stack([each, np.full(1400, 5), np.zeros(1400)]) for each in (x, x * scale + shift)):
        policy = bandit(box(5), 6)
        for rows in np.split(np.arange(400), [1, 20, 100]):
            learn(policy, obs[rows], arms[rows], rewards[rows])
        errors.append(np.square(policy.scores(obs)[np.arange(1400), arms] - rewards)[400:].mean())
    assert errors[1] < 1.04 * errors[0] < 0.8 * rewards.var()


@pytest.mark.parametrize("settings", [{"model": {"lambda_": 1}}, {"alpha": 1}])
def test_a_given_penalty_or_alpha_keeps_the_textbook_model_and_a_default_one_can_go_on_from_it(settings):
    (x, arms, rewards, _), textbook, default = task(), bandit(box(3), 6, **settings), bandit(box(3), 6)
    learn(textbook, x[:200], arms[:200], rewards[:200])
    own = with_one(x[:200][arms[:200] == 0])
    root = textbook.model.ridge.root.numpy()[0]
    np.testing.assert_allclose(np.linalg.inv(root.T @ root), own.T @ own + np.eye(4), rtol=1e-8)
    default.set_weights(textbook.get_weights())
    np.testing.assert_array_equal(default.scores(x), textbook.scores(x))
    learn(default, x[200:], arms[200:], rewards[200:])
    learn(fresh := bandit(box(3), 6), x, arms, rewards)
    np.testing.assert_allclose(
        default.scores(x)[:, :5], fresh.scores(x)[:, :5], atol=0.15 if "alpha" in settings else 1e-7
    )


@medium
def test_a_loaded_bandit_chooses_at_the_same_rows_and_its_export_agrees(tmp_path):
    (x, arms, rewards, _), policy = task(), bandit(box(3), 6, TS)
    for rows in np.split(np.arange(220), [200]):
        learn(policy, x[rows], arms[rows], rewards[rows])
    policy.save(tmp_path / "saved")
    loaded, before = tfrl.load_policy(tmp_path / "saved", seed=0), own_penalty(policy)
    for rows in np.split(np.arange(220, 280), 6):
        for each in (policy, loaded):
            learn(each, x[rows], arms[rows], rewards[rows])
    assert same_state(policy.get_weights(), loaded.get_weights()) and (own_penalty(policy) != before).any()
    policy.export_model(tmp_path / "export")
    serve = (served := tf.saved_model.load(tmp_path / "export")).signatures
    np.testing.assert_allclose(serve["scores"](obs=x)["scores"], policy.scores(x))
    drawn = serve["explore"](obs=x)
    odds = policy.action_probabilities(x)[np.arange(400), drawn["actions"]]
    np.testing.assert_allclose(drawn["action_prob"], odds, rtol=1e-4)
    del served


def area_under_curve(scores, clicks):
    """Ties count as half."""
    others = np.sort(scores[~clicks])
    return np.mean([np.searchsorted(others, scores[clicks], side) for side in ("left", "right")]) / len(others)


@slow
@pytest.mark.parametrize(("kind", "mode", "half_life"), [(UCB, "eager", None), (TS, "graph", 300)])
def test_an_items_offset_is_the_ridge_estimate_of_its_mean_error(kind, mode, half_life, tmp_path):
    rng, items = np.random.default_rng(0), np.arange(8)
    catalogue, item, age = {"item": items, "price": items % 2 * 1.0}, rng.integers(7, size=400), rng.normal(size=400)
    log = {"age": age, "item": item, "spent": rng.normal(rng.normal(size=8)[item] + age * (item % 2), 2)}
    config = {"exploration_config": {"type": kind}, "compile": mode, "half_life": half_life}
    first, later = ({name: column[part] for name, column in log.items()} for part in (slice(100), slice(100, None)))
    policy = tfrl.BanditTFPolicy.from_logs(first, ["age"], "item", "spent", config=config, catalogue=catalogue)
    policy.learn_on_batch(later)
    model, weights = policy.model, 0.5 ** (np.arange(400)[::-1] / (half_life or np.inf))
    users, described = (
        with_one((age[:, None] - age[:100].mean()) / age[:100].std()),
        with_one(2.0 * (items[:, None] % 2) - 1),
    )
    by_features = users @ model.ridge.theta.numpy().reshape(2, 2) @ described.T
    errors, penalty = log["spent"] - by_features[np.arange(400), item], 1 / model.offsets.variance.numpy()
    counts = penalty + np.bincount(item, weights, 8)
    offsets = np.bincount(item, weights * errors, 8) / counts
    assert 1 < penalty < 30
    np.testing.assert_allclose(policy.scores(log), by_features + offsets, atol=1e-8)
    x = np.einsum("u,kd->kud", users[0], described).reshape(8, 4) @ model.ridge.root.numpy()[0].T
    covariance = float(model.alpha()[0]) ** 2 * (x @ x.T + np.diag(1 / counts))
    np.testing.assert_allclose(model.uncertainty({"user": users[:1, :1]})[0], np.diag(covariance) ** 0.5)
    if kind == TS:
        draws = rng.multivariate_normal(policy.scores(log)[0], covariance, 50_000)
        np.testing.assert_allclose(policy.action_probabilities(log)[0], np.eye(8)[draws.argmax(1)].mean(0), atol=0.05)
        policy.export_model(tmp_path)
        served = tf.saved_model.load(tmp_path)
        np.testing.assert_allclose(served.signatures["scores"](obs_age=age)["scores"], policy.scores(log))


@pytest.mark.parametrize("has_catalogue", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    ("items", "each", "shared", "own", "gain"),
    [
        pytest.param(200, 170, 0.04, 0.01, 0.005, marks=medium),
        pytest.param(200, 170, 0, 0, -0.002, marks=slow),
        pytest.param(20, 500, 0, 0, -0.005, marks=slow),
        pytest.param(20, 1000, 0, 0.15, 0.05, marks=slow),
    ],
)
def test_from_logs_ranks_held_out_rows_as_well_as_each_items_mean(items, each, shared, own, gain, has_catalogue):
    rng, rows = np.random.default_rng(0), items * each
    x, item = rng.normal(size=(2 * rows, 32)), rng.integers(items, size=2 * rows)
    slopes = rng.normal(0, shared, 32) + rng.normal(0, own, (items, 32))
    logits = rng.normal(-2.5, 0.7, items)[item] + (x * slopes[item]).sum(1)
    clicks = rng.random(2 * rows) < 1 / (1 + np.exp(-logits))
    log = {f"x{index}": column for index, column in enumerate(x.T)} | {"item": item, "click": clicks}
    first, later = ({name: column[part] for name, column in log.items()} for part in (slice(rows), slice(rows, None)))
    catalogue = {"item": np.arange(items), "price": rng.random(items)} if has_catalogue else None  # It says nothing.
    names, gain = (list(log)[:32], "item", "click"), -0.005 if has_catalogue and own > shared else gain
    policy = tfrl.BanditTFPolicy.from_logs(first, *names, config={"compile": "eager"}, catalogue=catalogue)
    means = np.bincount(first["item"], first["click"]) / np.bincount(first["item"])
    scores = policy.scores(later)[np.arange(rows), later["item"]]
    assert area_under_curve(scores, later["click"]) > area_under_curve(means[later["item"]], later["click"]) + gain


@slow
@pytest.mark.parametrize("kind", [UCB, TS])
def test_tiny_features_cost_no_regret(kind):
    assert linear_regret(kind, scale=1e-3) < 1.1 * linear_regret(kind)


@slow
def test_many_noisy_features_cost_fewer_mistakes_than_under_the_textbook_penalty():
    """Ten classes of 64 standardised features, as handwritten digits have."""
    mistakes = np.zeros(2)
    for seed, (index, lambda_) in zip([0, 0, 1, 1], [*enumerate([None, 1])] * 2, strict=True):
        rng, policy = np.random.default_rng(seed), bandit(box(64), 10, TS, model={"lambda_": lambda_})
        centres = rng.normal(0, 0.55, (10, 64))
        for labels in rng.integers(10, size=(75, 20)):
            arms = policy.compute_actions(x := centres[labels] + rng.normal(0, 0.83, (20, 64)))[0]
            learn(policy, x, arms, arms == labels)
            mistakes[index] += (arms != labels).sum()
    assert mistakes[0] < 0.85 * mistakes[1]
