"""Non-linear rewards: kernel features, and a Keras model as the features."""

import keras
import numpy as np
import pytest
from bandit_support import TS, UCB, bandit, box, learn, mean_and_width, quiet, ridge, same_state, with_one
from gymnasium import spaces
from loaders import in_session

import tfrl

pytestmark = [quiet, pytest.mark.slow]
MASKED = spaces.Dict({"x": box(2), "action_mask": spaces.MultiBinary(3)})
ITEMS = spaces.Dict({"item": box(4, 2), "user": box(2)})


def quadrants(rows, seed=0):
    """(x, arms, rewards, the best arms). No linear model beats chance."""
    rng = np.random.default_rng(seed)
    x, arms = rng.normal(size=(rows, 2)), rng.integers(2, size=rows)
    best = (x[:, 0] * x[:, 1] > 0).astype(int)
    return x, arms, (arms == best).astype(float), best


def network(*layers, trainable=True, activation="relu"):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(16, activation), *layers])
    model.trainable = trainable
    return model


def test_kernel_features_give_kernel_ridge_regression_while_every_row_is_a_landmark():
    (x, _, rewards, _), query = quadrants(64), quadrants(5, 1)[0]
    policy = bandit(box(2), 1, model={"features": "kernel"}, alpha=1)
    for rows in np.split(np.arange(64), [1, 2, 3, 20]):
        learn(policy, x[rows], 0 * rows, rewards[rows])

    def kernel(first, second):
        first, second = ((each - x.mean(0)) / x.var(0).sum() ** 0.5 for each in (first, second))
        return (np.exp(-np.square(first[:, None] - second).sum(2)) + first @ second.T) / 0.6 + 1

    expected = kernel(query, x) @ np.linalg.solve(kernel(x, x) + np.eye(64), rewards)
    np.testing.assert_allclose(policy.scores(query)[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize(("features", "scales"), [("kernel", [1, 1]), ("kernel", [1e4, 1e-2]), (network, [1, 1])])
def test_what_no_line_can_is_learned(features, scales):
    (x, arms, rewards, _), (query, _, _, best) = quadrants(1500), quadrants(500, 1)
    policy = bandit(box(2), 2, model={"features": features if features == "kernel" else features()})
    for rows in np.split(np.arange(1500), [50, 300]):
        learn(policy, x[rows] * scales, arms[rows], rewards[rows])
    assert (policy.compute_actions(query * scales, explore=False)[0] == best).mean() > 0.85


def test_a_frozen_model_is_the_regression_on_its_outputs():
    x, arms, rewards, _ = quadrants(300)
    model = network(keras.layers.Dropout(0.5), trainable=False)
    learn(policy := bandit(box(2), 2, model={"features": model}, alpha=2), x, arms, rewards)
    phi = with_one(model(x).numpy().astype(float))
    mean, width = mean_and_width(phi, ridge(phi[arms == 1], rewards[arms == 1], np.ones(arms.sum())))
    np.testing.assert_allclose(policy.model(x[:99])[:, 1], (mean + 2 * width)[:99], atol=1e-5)
    model.trainable = True
    with pytest.raises(tfrl.ConfigError, match="frozen while 300 rows"):
        learn(policy, x, arms, rewards)


def test_a_model_that_xla_cannot_compile_serves_and_learns_single_rows():
    model = keras.Sequential([keras.layers.IntegerLookup(vocabulary=[7, 9], output_mode="multi_hot")])
    policy = bandit(spaces.Box(0, 9, (1,), np.int64), 2, model={"features": model, "intercept": False}, compile="auto")
    learn(policy, [[9]], [1], [4])
    np.testing.assert_allclose([policy.scores([[each]])[0] for each in (7, 9)], [[0, 0], [0, 2]], atol=1e-9)


def dropping():
    layers = (
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(8, kernel_regularizer="l2"),
    )
    return keras.Sequential([keras.layers.Lambda(lambda obs: obs["x"]), keras.layers.Dense(8, "relu"), *layers])


@pytest.mark.parametrize(("kind", "make"), [(UCB, lambda: "kernel"), (TS, dropping)])
def test_features_keep_masks_propensities_new_arms_checkpoints_and_exports(kind, make, tmp_path):
    x, arms, rewards, _ = quadrants(400)
    policy = bandit(MASKED, 3, kind, floor=0.05, model={"features": (given := make())}, config={"half_life": 900})
    before, obs = [] if kind == UCB else given.get_weights(), {"x": x, "action_mask": np.ones((400, 3))}

    def more(policy, rows):
        learn(policy, {key: part[rows] for key, part in obs.items()}, arms[rows], rewards[rows])

    more(policy, slice(120))
    policy.add_arm()
    policy.save(tmp_path / "saved")
    loaded = tfrl.load_policy(tmp_path / "saved", features=None if kind == UCB else make())
    for each in (policy, loaded):  # Both refit, from the rows that they kept.
        more(each, slice(120, None))
    assert same_state(policy.get_state(), loaded.get_state())
    assert kind == UCB or all(map(np.array_equal, before, given.get_weights()))
    query = {"x": np.repeat(x[:1], 2000, 0), "action_mask": np.tile([1, 0, 1, 1], (2000, 1))}
    probs = policy.action_probabilities({key: part[:1] for key, part in query.items()})[0]
    assert probs[1] == 0 and probs[3] > 0.25
    policy.export_model(path := tmp_path / "export")
    inputs = {f"obs_{key}": part for key, part in query.items()}
    drawn, refusal = in_session({path: [("explore", inputs), ("scores", inputs | {"obs_x": np.nan * query["x"]})]})[
        path
    ]
    np.testing.assert_allclose(drawn["action_prob"], probs[drawn["actions"]], atol=1e-4)
    np.testing.assert_allclose(np.bincount(drawn["actions"]) / 2000, probs, atol=0.05)
    assert "NaN" in refusal


def towers(item_shape, are_joined=False):
    keras.utils.set_random_seed(0)
    inputs = {"user": keras.Input((2,), name="user"), "item": keras.Input(item_shape, name="item")}
    outputs = {key: keras.layers.Dense(6, "tanh")(keras.layers.Dense(16, "relu")(each)) for key, each in inputs.items()}
    return keras.Model(inputs, outputs["user"] * outputs["item"] if are_joined else outputs)


@pytest.mark.parametrize("make", [lambda: towers((None, 2)), lambda: towers((2,)), lambda: towers((2,), True)])
def test_frozen_towers_are_the_regression_on_their_products(make):
    rng, model = np.random.default_rng(0), make()
    model.trainable = False
    obs = {"user": rng.normal(size=(40, 2)), "item": rng.normal(size=(40, 5, 2))}
    arms, rewards, rank = rng.integers(5, size=40), rng.normal(size=40), len(model.input["item"].shape)
    outputs = model({"user": obs["user"].repeat(5, 0), "item": obs["item"].reshape(200, *[1] * (rank - 2), 2)})
    if isinstance(outputs, dict):
        phi = np.einsum("bu,bd->bud", *(with_one(outputs[key].numpy().reshape(200, 6)) for key in ("user", "item")))
    phi = (phi if isinstance(outputs, dict) else with_one(outputs.numpy())).reshape(40, 5, -1)
    learn(policy := bandit(ITEMS, 4, model={"features": model}, alpha=1), obs, arms, rewards)
    mean, width = mean_and_width(phi, ridge(phi[np.arange(40), arms], rewards, np.ones(40)))
    np.testing.assert_allclose(policy.model(obs), mean + width, atol=1e-4)


@pytest.mark.parametrize("has_catalogue", [False, True])
@pytest.mark.parametrize("make", [lambda: "kernel", lambda: towers((None, 2))])
def test_items_with_non_linear_rewards(make, has_catalogue, tmp_path):
    rng = np.random.default_rng(0)
    users, items, shown = rng.normal(size=(1500, 2)), rng.normal(size=(12, 2)), rng.integers(12, size=1500)
    means = np.outer(abs(users[:, 0]) - 0.8, abs(items[:, 0]) - 0.8)
    config = {"seed": 0, "compile": "eager", "model": {"features": make()}}
    if has_catalogue:
        obs = {"a": users[:, 0], "b": users[:, 1]}
        frame, catalogue = (
            obs | {"id": shown, "r": means[range(1500), shown]},
            {"id": range(12), "c": items[:, 0], "d": items[:, 1]},
        )
        policy = tfrl.BanditTFPolicy.from_logs(frame, ["a", "b"], "id", "r", config=config, catalogue=catalogue)
    else:
        obs, policy = {"user": users, "item": np.tile(items, (1500, 1, 1))}, bandit(ITEMS, 4, TS, config=config)
        learn(policy, obs, shown, means[range(1500), shown])
    obs, means = {key: part[:60] for key, part in obs.items()}, means[:60]
    assert means[range(60), policy.compute_actions(obs)[0]].sum() > 0.75 * means.max(1).sum()
    if has_catalogue:
        policy.export_model(tmp_path)
        (reply,) = in_session({tmp_path: [("scores", {f"obs_{key}": part for key, part in obs.items()})]})[tmp_path]
        np.testing.assert_allclose(reply["scores"], policy.scores(obs), atol=1e-4)


def test_features_that_cannot_work_are_refused(tmp_path):
    bandit(box(2), 2, model={"features": network()}).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="Pass that model.*features="):
        tfrl.load_policy(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="other outputs"):
        tfrl.load_policy(tmp_path, features=network(activation="sigmoid"))
    with pytest.raises(tfrl.ConfigError, match='must be "kernel"'):
        bandit(box(2), 2, model={"features": "rbf"})
    with pytest.raises(tfrl.ConfigError, match="cannot take an observation of the shape"):
        bandit(box(3), 2, model={"features": network()})
    with pytest.raises(tfrl.ConfigError, match="Only a BanditTFPolicy"):
        tfrl.models.DiscreteLinearModel(box(1), spaces.Discrete(2), {"features": "kernel"}).partial_fit([[1]], [1], [0])


def test_an_algorithm_with_a_keras_model_resumes(tmp_path):
    settings = {"seed": 0, "num_envs": 10, "compile": "eager", "model": {"features": network(), "refit_every": 500}}
    with tfrl.LinUCB("tfrl/WheelBandit-v0", reward_range=(0, 50), **settings) as algorithm:
        algorithm.learn(20, progress=False).save(tmp_path)
    with tfrl.load(tmp_path, features=network(), total_steps=9) as resumed:
        assert same_state(resumed.policy.get_state(), algorithm.policy.get_state())
