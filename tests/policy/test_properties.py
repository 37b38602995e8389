"""What must hold for any space, batch and fragment."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tree
from hypothesis import given, settings, strategies as st
from probes import assert_identical, samples
from strategies import any_space, seeds

import tfrl
from tfrl import spaces as space_json
from tfrl.data import returns


@pytest.mark.medium
@settings(max_examples=30)
@given(any_space, any_space, seeds)
def test_any_spaces_give_legal_actions_whose_probabilities_can_be_recomputed(obs_space, action_space, seed):
    policy = tfrl.VPGPolicy(obs_space, action_space, {"compile": "eager", "seed": seed, "model": {"fcnet_hiddens": []}})
    obs = samples(obs_space, 3, seed)
    actions, _, extra = policy.compute_actions(obs)
    for row in range(3):
        assert tree.map_structure(lambda leaf, row=row: leaf[row, ...], actions) in action_space
    logp = policy.compute_log_likelihoods(extra.get("sampled_actions", actions), obs)
    np.testing.assert_allclose(logp, extra["action_logp"], atol=2e-3)
    single = policy.compute_single_action(tree.map_structure(lambda leaf: leaf[1], obs), explore=False)[2]
    np.testing.assert_allclose(single["action_dist_inputs"], extra["action_dist_inputs"][1], atol=1e-4)


@settings(max_examples=100)
@given(any_space)
def test_a_space_survives_json(space):
    assert space_json.from_json(json.loads(json.dumps(space_json.to_json(space), allow_nan=False))) == space


@settings(max_examples=50)
@given(any_space, st.integers(1, 9), st.integers(0, 9))
def test_splitting_and_joining_a_batch_restores_it(space, count, cut):
    batch = tfrl.SampleBatch(obs=samples(space, count), rewards=list(range(count)), infos=[{"a": 1}] * count)
    joined = tfrl.SampleBatch.concat([batch.rows(slice(cut)), batch.rows(slice(cut, None))])
    assert joined.count == count
    assert_identical(dict(joined), dict(batch))


def test_a_missing_column_is_named_and_is_a_key_error():
    with pytest.raises(KeyError, match="'returns'.*rewards"):
        tfrl.SampleBatch(rewards=[1])["returns"]
    with pytest.raises(tfrl.DataError, match="same columns"):
        tfrl.SampleBatch.concat([{"a": [1]}, {"b": [1]}])


def random_fragment(steps, num_envs, seed):
    rng = np.random.default_rng(seed)
    terminateds, truncateds, dummy_follows = rng.random((3, steps, num_envs)) < [[[0.15]], [[0.15]], [[0.5]]]
    valid = np.arange(steps)[:, None] < rng.integers(0, 2 * steps, num_envs)
    valid[1:] &= ~((terminateds | truncateds) & dummy_follows)[:-1]
    rewards, values, next_values = np.where(valid, rng.normal(size=(3, steps, num_envs)), np.nan).astype("f")
    flags = {"terminateds": terminateds, "truncateds": truncateds, "loss_mask": valid}
    return flags | {"rewards": rewards}, values, next_values


def rest_of_episode(fragment, start, env):
    for step in range(start, len(fragment["rewards"])):
        if not fragment["loss_mask"][step, env]:
            return
        yield step - start, (step, env)
        if fragment["terminateds"][step, env] or fragment["truncateds"][step, env]:
            return


rates = st.sampled_from([0.0, 0.5, 0.97, 1.0])


@pytest.mark.medium
@settings(max_examples=100)
@given(st.integers(1, 20), st.integers(1, 3), seeds, rates, rates)
def test_returns_and_advantages_equal_their_definitions(steps, num_envs, seed, gamma, lambda_):
    fragment, values, next_values = random_fragment(steps, num_envs, seed)
    errors = fragment["rewards"] + gamma * ~fragment["terminateds"] * next_values - values
    to_go, gae = np.zeros((2, steps, num_envs))
    for index in np.ndindex(steps, num_envs):
        for delay, later in rest_of_episode(fragment, *index):
            to_go[index] += gamma**delay * fragment["rewards"][later]
            gae[index] += (gamma * lambda_) ** delay * errors[later]
    tensors = tree.map_structure(tf.constant, fragment)
    np.testing.assert_allclose(tfrl.returns_to_go(tensors, gamma), to_go, atol=1e-4)
    np.testing.assert_allclose(returns.advantages(tensors, values, next_values, gamma, lambda_), gae, atol=1e-4)
    np.testing.assert_allclose(returns_of_any_length(tensors, gamma), to_go, atol=1e-4)


@tf.function(
    input_signature=[
        {name: tf.TensorSpec([None, None], tf.bool) for name in ("terminateds", "truncateds", "loss_mask")}
        | {"rewards": tf.TensorSpec([None, None])},
        tf.TensorSpec([]),
    ],
    autograph=False,
)
def returns_of_any_length(fragment, gamma):
    return tfrl.returns_to_go(fragment, gamma)


@settings(max_examples=30)
@given(st.integers(1, 8), st.integers(1, 3), seeds)
def test_a_masked_mean_ignores_padding(steps, num_envs, seed):
    fragment, values, _ = random_fragment(steps, num_envs, seed)
    real = values[fragment["loss_mask"]]
    assert float(tfrl.masked_mean(values, fragment)) == pytest.approx(real.sum() / max(len(real), 1), abs=1e-5)
