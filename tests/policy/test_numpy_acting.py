"""Runners act in NumPy where they can, and take the steps that the traced function would."""

import logging
import operator

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces
from hypothesis import Phase, given, settings, strategies as st
from probes import TINY, TINY_LSTM, Counter, box, samples
from strategies import any_space, seeds

import tfrl


def assert_acts_as_traced(policy, seed, explore=True, obs_of=samples):
    """Over three steps of three environments, with random weights, in which some episodes start anew."""
    rng, actor = np.random.default_rng(seed), policy.parts.actor
    policy.model.set_weights([each + rng.normal(0, 0.2, each.shape) for each in policy.model.get_weights()])
    policy.parts.compiler._xla_failed = True  # XLA makes other draws of a seed than the eager step below.
    carry = tree.map_structure(np.asarray, actor.initial_carry(3))
    key, count = actor.stream.numpy().tolist()
    stepper = actor.stepper(explore, obs_of(policy.observation_space, 3, seed), carry, 2, waits=seed % 3 != 1)
    assert all(policy.parts.compiler._derived.values()), "it fell back on TensorFlow"
    steps = []
    for step in range(1, 4):
        obs, starts = obs_of(policy.observation_space, 3, seed + step), rng.random(3) < 0.4
        tensors = tree.map_structure(tf.constant, (obs, carry, starts))
        wanted = tree.map_structure(np.asarray, actor.step(*tensors, explore, tf.constant([key, count + step])))
        (actions, carry), note = stepper.call(obs, carry, starts)
        steps.append((wanted, actions, carry, note))
    columns = stepper.finish([note for *_, note in steps])
    for step, (wanted, actions, carry, _) in enumerate(steps):
        found = tree.map_structure(operator.itemgetter(step), columns) | {"actions": actions}, carry
        tree.assert_same_structure(found, wanted, check_types=False)
        for (path, ours), theirs in zip(tree.flatten_with_path(found), tree.flatten(wanted), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
            np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4, err_msg=str(path))
    assert actor.stream.numpy().tolist() == [key, count + 3 * explore]


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])
@given(any_space, any_space, st.sampled_from([TINY, TINY_LSTM]), st.booleans(), seeds)
def test_any_spaces_with_or_without_memory(obs_space, action_space, model, explore, seed):
    policy = tfrl.PPOPolicy(obs_space, action_space, {"seed": seed, "model": model})
    assert_acts_as_traced(policy, seed, explore)


def masked(space, count, seed):
    obs = samples(space, count, seed)
    obs["action_mask"][:, [seed % 2, -1]] = 1
    return obs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "action_space", "exploration"),
    [
        ("DQN", spaces.Discrete(5, start=2), {"type": "EpsilonGreedy", "epsilon": 0.5}),
        ("DQN", spaces.Discrete(5), {"type": "StochasticSampling", "random_timesteps": 5}),
        ("DQN", spaces.Discrete(5), {"type": "Greedy"}),
        ("PPO", spaces.MultiDiscrete([2, 3]), {"type": "StochasticSampling"}),
        ("PPO", spaces.Discrete(5), {"type": "RE3"}),
        ("SAC", box(2, low=10, high=20), {"type": "StochasticSampling", "random_timesteps": 0}),
        ("SAC", box(2), {"type": "StochasticSampling", "random_timesteps": 5}),
        ("FlashSAC", box(2), {"type": "HeldNoise", "random_timesteps": 0}),
        ("TD3", box(2), {"type": "GaussianNoise", "random_timesteps": 0}),
        ("DDPG", box(2), {"type": "OrnsteinUhlenbeckNoise", "random_timesteps": 0}),
    ],
)
def test_each_exploration_under_masks_and_a_normaliser(name, action_space, exploration):
    is_masked = not isinstance(action_space, spaces.Box)
    obs_space = spaces.Dict({"x": box(3)} | ({"action_mask": spaces.MultiBinary(5)} if is_masked else {}))
    config = {"seed": 0, "model": TINY, "exploration_config": exploration, "normalize_observations": True}
    policy = getattr(tfrl, f"{name}Policy")(obs_space, action_space, config)
    obs_of = masked if is_masked else samples
    policy.codec.obs_normalizer.observe({"obs": obs_of(obs_space, 9, 0) | {"x": np.eye(9, 3, dtype="f")}, **_all(9)})
    policy.codec.obs_normalizer.commit()
    for seed in range(3):
        assert_acts_as_traced(policy, seed, obs_of=obs_of)


def _all(count):
    return {"loss_mask": np.ones(count, bool)}


def with_layers(*layers):
    return tfrl.VPGPolicy.with_updates(make_model=lambda *_: keras.Sequential([*layers, keras.layers.Dense(2)]))


def test_a_users_keras_model():
    layers = keras.layers
    middle = layers.Dense(6, "swish"), layers.LayerNormalization(), layers.Dropout(0.5), layers.BatchNormalization()
    assert_acts_as_traced(with_layers(*middle)(box(3), spaces.Discrete(2), {"seed": 0}), 0)


@pytest.mark.slow
def test_a_model_with_an_op_that_has_no_kernel_acts_in_tensorflow(caplog):
    policy_class = with_layers(keras.layers.Lambda(lambda x: tf.math.lgamma(x + 1)))
    with caplog.at_level(logging.DEBUG, "tfrl"):
        batch = tfrl.VPG(Counter, policy_class=policy_class).env_runner_group.sample(num_steps=4)
    assert "no kernel for Lgamma" in caplog.text
    assert batch.count >= 4


@pytest.mark.slow
def test_the_next_sample_and_compute_actions_see_loaded_weights(tmp_path):
    algorithm = tfrl.VPG(Counter, policy_class=with_layers(), num_envs=1, seed=0)
    policy, group, file = algorithm.policy, algorithm.env_runner_group, tmp_path / "other.weights.h5"
    policy.model.set_weights([np.zeros((1, 2)), np.array([-50, 50])])
    policy.model.save_weights(file)
    policy.model.set_weights([np.zeros((1, 2)), np.array([50, -50])])
    for action in (0, 1):
        assert group.sample(num_steps=5)["actions"].tolist() == [action] * 5
        assert policy.compute_actions([[1.0]])[0].tolist() == [action]
        assert algorithm.evaluate(1).mean_return == 3
        policy.model.load_weights(file)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_sample_is_the_one_that_xla_takes(env):
    in_numpy, traced = (tfrl.PPO(env, seed=0, model=TINY, compile=mode).env_runner_group for mode in ("auto", "xla"))
    ours, theirs = in_numpy.sample(num_steps=64), traced.sample(num_steps=64)
    assert ours.keys() == theirs.keys()
    for name, column in ours.items():
        np.testing.assert_allclose(np.float64(column), np.float64(theirs[name]), rtol=1e-3, atol=1e-4, err_msg=name)
