"""FlashSAC and its blocks, against slow references in NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from probes import TINY, TINY_LSTM, Constant, Cue, assert_identical, box, differ, transitions
from scipy import special

import tfrl
from tfrl import losses
from tfrl.graph import seeds
from tfrl.models import FixedNorm, ResidualTrunk

OBS, ACTIONS, NOISE = box(3), box(2), 0.5
ATOMS = np.linspace(-5, 5, 11)


def shake(layer, seed=0):
    """Gains, offsets and running statistics start as ones and zeros, which would hide a mix-up."""
    rng = np.random.default_rng(seed)
    for each in layer.weights:
        each.assign(each + rng.uniform(-0.2, 0.2, each.shape))


def trunk_of(trunk, inputs, training, moved=None):
    def norm(layer, x):
        mean, variance = (x.mean(0), x.var(0)) if training else (layer.mean.numpy(), layer.variance.numpy())
        if moved is not None:
            moved.append((layer.mean, 0.99 * layer.mean.numpy() + 0.01 * mean))
            moved.append((layer.variance, 0.99 * layer.variance.numpy() + 0.01 * variance))
        gain, offset = layer.gain_and_offset.numpy()
        return (x - mean) / np.sqrt(variance + 1e-5) * gain + offset

    def block_of(block, x):
        for linear, layer in zip(block.linears, block.norms, strict=True):
            x = np.maximum(norm(layer, x @ linear.kernel.numpy()), 0)
        return x

    x = norm(trunk.first_norm, np.float64(inputs)) @ trunk.first.kernel.numpy()
    for block in trunk.blocks:
        x = x + block_of(block, x)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * trunk.gain.numpy()


def projected(returns, odds, atoms):
    target = np.zeros((len(returns), len(atoms)))
    for (row, column), value in np.ndenumerate(np.clip(returns, atoms[0], atoms[-1])):
        target[row] += odds[row, column] * np.maximum(1 - np.abs(atoms - value) / (atoms[1] - atoms[0]), 0)
    return target


def assert_on_their_spheres(layer):
    for each in layer.trainable_weights:
        if each.name == "kernel":
            np.testing.assert_allclose(np.linalg.norm(each, axis=0), 1, rtol=1e-5)
        elif each.name != "bias":
            assert np.linalg.norm(each) == pytest.approx(np.sqrt(each.shape[-1]), rel=1e-5), each.path


@pytest.mark.parametrize("training", [False, True])
def test_the_trunk_and_its_running_statistics(training):
    trunk, inputs, moved = ResidualTrunk(6, 2), np.random.default_rng(0).normal(2, 3, (9, 4)).astype("f"), []
    trunk.build((None, 4))
    assert [tuple(each.kernel.shape) for each in trunk.blocks[1].linears] == [(6, 24), (24, 6)]
    assert_on_their_spheres(trunk)
    shake(trunk)
    expected = trunk_of(trunk, inputs, training, moved)
    np.testing.assert_allclose(trunk(inputs, training=training), expected, atol=1e-4)
    assert len(moved) == len(trunk.non_trainable_weights)
    for variable, value in moved:
        np.testing.assert_allclose(variable, value, atol=1e-5)


def test_a_keras_optimizer_projects_the_trunk_and_a_keras_file_holds_it(tmp_path):
    model = keras.Sequential([keras.Input((4,)), ResidualTrunk(6, activation="silu")])
    inputs, before = np.random.default_rng(0).normal(size=(9, 4)).astype("f"), model.get_weights()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(inputs, training=True)[:, 0] * inputs[:, 1])
    keras.optimizers.SGD(1.0).apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    assert all(map(differ, before, model.get_weights()))
    assert_on_their_spheres(model)
    model.save(tmp_path / "trunk.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "trunk.keras")(inputs), model(inputs))


def test_a_fixed_norm_of_each_column_or_of_all():
    weights = np.float32([[3, 0], [4, 0]])
    np.testing.assert_allclose(FixedNorm()(weights), [[0.6, 0], [0.8, 0]])
    np.testing.assert_allclose(FixedNorm(10, None)(weights.T), [[6, 8], [0, 0]])


def test_the_categorical_loss_splits_each_return_between_its_neighbours():
    rng = np.random.default_rng(0)
    logits, odds = tf.constant(rng.normal(size=(2, 6, 11)), tf.float32), rng.dirichlet(np.ones(4), 6)
    returns = np.concatenate([rng.uniform(-7, 7, (5, 4)), [[-5, 5, 0, 4]]])  # Beyond the atoms, and on them.
    given = [tf.constant(each, tf.float32) for each in (returns, odds)]
    with tf.GradientTape() as tape:
        tape.watch([logits, *given])
        found = losses.categorical_loss(logits, *given, -5, 5)
    target = projected(returns, odds, ATOMS)
    np.testing.assert_allclose(found, -(target * special.log_softmax(logits, -1)).sum(-1), rtol=1e-5)
    of_logits, *of_target = tape.gradient(found, [logits, *given])
    np.testing.assert_allclose(of_logits, special.softmax(logits, -1) - target, atol=1e-5)
    assert of_target == [None, None]


def policy_with(**config):
    config = {"seed": 0, "model": TINY, "compile": "eager", "num_atoms": 11, "initial_alpha": 0.1} | config
    return tfrl.FlashSACPolicy(OBS, ACTIONS, config)


def outputs_of(network, inputs, training):
    return trunk_of(network.trunk, inputs, training) @ network.head.kernel.numpy() + network.head.bias.numpy()


def draws_of(outputs):
    mean, log_std = outputs[:, :2], -10 + 6 * (1 + np.tanh(outputs[:, 2:]))
    actions = np.tanh(unsquashed := mean + np.exp(log_std) * NOISE)
    return actions, (-(NOISE**2) / 2 - log_std - np.log(2 * np.pi) / 2 + 2 * np.log(np.cosh(unsquashed))).sum(-1)


def test_the_three_losses(monkeypatch):
    monkeypatch.setattr(seeds, "normal", lambda shape, seed, dtype=tf.float32: tf.fill(shape, NOISE))
    policy = policy_with(normalize_observations=False, normalize_rewards=False, value_range=10.0)
    shake(policy.model)
    shake(policy.target_model, 1)
    rows = transitions(OBS, ACTIONS) | {"discounts": np.linspace(0.5, 1, 16), "weights": np.linspace(2, 1, 16)}
    model, both = policy.model, np.concatenate([rows["obs"], rows["new_obs"]])

    def logits_of(model, obs, actions, training):
        return np.stack([outputs_of(each, np.concatenate([obs, actions], 1), training) for each in model.critics])

    def loss_of(name):
        (descent,) = (each for each in policy.parts.learner.descents if each.name == name)
        return descent.gradients(policy.codec.encode({key: tf.constant(each) for key, each in checked.items()}))[1]

    checked = policy.codec.check_batch(rows)
    actions, logp = draws_of(outputs_of(model.actor, both, True)[:16])
    q_values = special.softmax(logits_of(model, rows["obs"], actions, False), -1) @ ATOMS
    assert loss_of("actor")["actor_loss"].numpy() == pytest.approx(np.mean(0.1 * logp - q_values.min(0)), abs=1e-4)

    entropy = -draws_of(outputs_of(model.actor, rows["obs"], False))[1].mean()
    assert loss_of("alpha")["alpha_loss"].numpy() == pytest.approx(np.log(0.1) * (entropy + 2 * 0.4782), abs=1e-3)

    actions, logp = draws_of(outputs_of(model.actor, rows["new_obs"], False))
    actions = np.concatenate([rows["actions"], actions])
    next_odds = special.softmax(logits_of(policy.target_model, both, actions, True)[:, 16:], -1)
    lower = (next_odds @ ATOMS).argmin(0)
    assert 0 < lower.mean() < 1
    future = (rows["discounts"] * ~rows["terminateds"])[:, None] * (ATOMS - 0.1 * logp[:, None])
    target = projected(rows["rewards"][:, None] / 2 + future, next_odds[lower, np.arange(16)], ATOMS)
    log_odds = special.log_softmax(logits_of(model, both, actions, True)[:, :16], -1)
    stats, values = loss_of("critic"), 2 * np.exp(log_odds) @ ATOMS
    expected = np.mean(rows["weights"] * -(target * log_odds).sum((0, 2)))
    assert stats["critic_loss"].numpy() == pytest.approx(expected, rel=1e-4)
    assert stats["q_mean"].numpy() == pytest.approx(values.mean(), abs=1e-4)
    np.testing.assert_allclose(stats["td_error"], np.abs(values - 2 * target @ ATOMS).mean(0), atol=1e-3)


def test_who_moves_at_which_update_and_all_stay_on_their_spheres():
    policy, rows = policy_with(lr=0.1), transitions(OBS, ACTIONS)
    parts = policy.model.critics[1], policy.model.actor, policy.target_model.critics[1]

    def moved():
        before = [[each.numpy() for each in part.trainable_weights] for part in parts]
        policy.learn_on_batch(rows)
        return [
            differ(old, [each.numpy() for each in new.trainable_weights])
            for old, new in zip(before, parts, strict=True)
        ]

    assert [moved(), moved()] == [[True, False, False], [True, True, True]]
    assert_on_their_spheres(policy.model)
    state = policy.get_state()
    policy.compute_td_error(rows)
    assert_identical(policy.get_state(), state)


def test_a_batch_that_overflows_leaves_no_trace_in_any_statistics():
    policy, rows = policy_with(normalize_observations=False), transitions(OBS, ACTIONS)
    with pytest.raises(tfrl.NonFiniteError):
        policy.learn_on_batch(rows | {"obs": np.full((16, 3), 3e38, np.float32)})
    assert all(np.isfinite(each).all() for each in policy.get_state().values())


@pytest.mark.parametrize("end", ["truncated", "terminated"])
def test_the_value_range_holds_the_best_and_the_worst_of_a_run(end):
    """Of ten episodes, the last earns twice as much at each step."""
    policy, last = policy_with(), np.arange(500) % 50 == 49
    rewards = np.where(np.arange(500) < 450, 100.0, 200.0) + np.random.default_rng(0).normal(0, 40, 500)
    policy.observe(transitions(OBS, ACTIONS, 500) | {"rewards": rewards, "terminateds": last & (end == "terminated")})
    furthest = losses.value_range(policy) * losses.reward_scale(policy)
    low, high = (float(losses.reward_offset(policy) + sign * furthest) for sign in (-1, 1))
    worst, best = (100 / 0.01, 200 / 0.01) if end == "truncated" else (100, 200 * (1 - 0.99**50) / 0.01)
    assert low < worst and best < high < low + 4 * (best - worst)


def test_held_noise_is_normal_and_lasts_by_the_zeta_law():
    policy, count = policy_with(exploration_config={"random_timesteps": 0}), 4000
    dist, state = policy.distribution(tf.zeros([count, 4])), [tf.zeros([count, 2]), tf.zeros([count])]
    noises = []
    for step in range(17):
        actions, logp, state = policy.exploration.explore(dist, state, tf.constant([0, step]))
        noises.append(np.arctanh(actions.numpy()))
    np.testing.assert_allclose(logp, dist.logp(actions), atol=2e-2)
    assert (np.mean(noises), np.std(noises)) == pytest.approx((0, 1), abs=0.02)
    lengths, odds = (np.array(noises) != noises[0]).any(-1).argmax(0), 1 / np.arange(1, 17) ** 2
    np.testing.assert_allclose(np.bincount(lengths)[1:] / count, odds / odds.sum(), atol=0.015)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": TINY_LSTM}, "use_lstm"),
        ({"model": {"fcnet_hiddens": [8, 4]}}, "one width"),
        ({"model": {"fcnet_hiddens": []}}, "one width"),
        ({"model": {"fcnet_activation": "rlu"}}, "no Keras activation"),
        ({"normalize_rewards": False}, "value_range"),
    ],
)
def test_what_it_cannot_take(config, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        policy_with(**config)


def test_the_random_start_grows_with_the_size_of_an_action():
    policies = (tfrl.FlashSACPolicy(OBS, box(size), {"model": TINY}) for size in (1, 3, 17))
    assert [each.exploration.random_timesteps for each in policies] == [1000, 3000, 4000]


def test_held_noise_needs_a_gaussian():
    with pytest.raises(tfrl.ConfigError, match="Gaussian"):
        tfrl.TD3Policy(OBS, ACTIONS, {"exploration_config": {"type": "HeldNoise"}}).compute_actions(np.zeros((1, 3)))


def test_the_model_is_saved_as_a_keras_file(tmp_path):
    model, obs = policy_with().model, np.float32([[1, 0, -1]])
    shake(model)
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(again(obs), model(obs))
    np.testing.assert_array_equal(again.q_logits(obs, obs[:, :2]), model.q_logits(obs, obs[:, :2]))


QUICK = {"model": {"fcnet_hiddens": [16]}, "train_batch_size": 32, "learning_starts": 64, "seed": 0, "tau": 0.2}
QUICK |= {"lr": [[0, 0.01], [1024, 2e-4]], "exploration_config": {"random_timesteps": 256}, "compile": "graph"}


@pytest.mark.slow
def test_the_action_follows_the_observation():
    policy = tfrl.FlashSAC(lambda: Cue(action_space=box(1)), **QUICK).learn(1024, progress=False).policy
    assert policy.compute_actions([[-1.0], [1.0]], explore=False)[0][:, 0] == pytest.approx([-0.5, 0.5], abs=0.15)


@pytest.mark.slow
def test_values_are_in_the_users_rewards_and_go_on_past_a_time_limit():
    env = Constant(lengths=[2], rewards=(-3000.0, -1000.0), end="truncated", action_space=box(1))
    result = tfrl.FlashSAC(env, gamma=0.75, **QUICK).learn(1024, progress=False).train()
    assert result["learners"]["q_mean"] == pytest.approx(-2000 / 0.25, rel=0.05)
