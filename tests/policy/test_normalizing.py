"""Who gets which normaliser, and where its statistics come from."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import TINY, assert_identical, box, transitions
from units import LARGE, SMALL, SPACE

import tfrl
from tfrl.algorithms import dqn
from tfrl.models import ActorCritic

ACTIONS = spaces.Discrete(2)
EAGER = {"model": TINY, "compile": "eager", "seed": 0}


def rows_in(units=None, seed=0):
    rows = transitions(SPACE, ACTIONS, 32, seed)
    if units is not None:
        rows |= {name: units.obs(rows[name]) for name in ("obs", "new_obs")}
        rows["rewards"] = units.rewards(rows["rewards"])
    return rows


def seen_by_loss(mark_model, mark_loss, postprocess_fn=None, **settings):
    seen = {}

    def loss_fn(policy, model, dist_class, batch):
        seen.update(obs=batch["obs"].numpy(), rewards=batch["rewards"].numpy())
        return tf.reduce_mean(model(batch["obs"]))

    policy_class = tfrl.build_tf_policy(
        "Own",
        make_model=lambda *_: mark_model(keras.Sequential([keras.layers.Dense(2)])),
        loss_fn=mark_loss(loss_fn),
        postprocess_fn=postprocess_fn,
    )
    policy_class(SPACE, ACTIONS, {"compile": "eager"} | settings).learn_on_batch(rows_in(LARGE), shuffle=False)
    return seen


def as_it_is(each):
    return each


@pytest.mark.parametrize("mark_model", [as_it_is, tfrl.normalized])
@pytest.mark.parametrize("mark_loss", [as_it_is, tfrl.normalized])
def test_a_model_and_a_loss_each_see_raw_values_unless_marked(mark_model, mark_loss):
    seen, rows = seen_by_loss(mark_model, mark_loss), rows_in(LARGE)
    obs = rows["obs"] if mark_model is as_it_is else (rows["obs"] - rows["obs"].mean(0)) / rows["obs"].std(0)
    np.testing.assert_allclose(seen["obs"], obs, rtol=1e-5)
    if mark_loss is as_it_is:
        np.testing.assert_array_equal(seen["rewards"], rows["rewards"])
    else:
        assert abs(seen["rewards"].mean()) < 1e-6
        assert 0.1 < seen["rewards"].std() < 1


def test_an_unmarked_postprocess_fn_keeps_rewards_raw():
    seen = seen_by_loss(as_it_is, tfrl.normalized, lambda policy, batch: batch)
    np.testing.assert_array_equal(seen["rewards"], rows_in(LARGE)["rewards"])


def test_true_only_divides_rewards_and_needs_no_mark():
    seen = seen_by_loss(as_it_is, as_it_is, normalize_observations=True, normalize_rewards=True)
    ratios = rows_in(LARGE)["rewards"] / seen["rewards"]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-5)
    assert ratios[0] > 1e3
    np.testing.assert_allclose(seen["obs"].std(0), 1, rtol=1e-5)


def test_a_subclass_of_a_built_in_model_is_not_marked():
    class Own(ActorCritic):
        pass

    policy_class = tfrl.PPOPolicy.with_updates(make_model=lambda _, *given: Own(*given[:2], given[2].model))
    assert policy_class(SPACE, ACTIONS, EAGER).codec.obs_normalizer is None


@pytest.mark.parametrize("setting", ["auto", False])
def test_a_keras_file_remembers_whether_its_weights_saw_raw_observations(tmp_path, setting):
    tfrl.PPOPolicy(SPACE, ACTIONS, EAGER | {"normalize_observations": setting}).model.save(tmp_path / "m.keras")
    policy_class = tfrl.PPOPolicy.with_updates(make_model=lambda *_: keras.saving.load_model(tmp_path / "m.keras"))
    assert (policy_class(SPACE, ACTIONS, {}).codec.obs_normalizer is None) == (setting is False)


@pytest.mark.parametrize(
    ("image", "is_standardised"),
    [(box(8, 8, 1, low=0), False), (box(8, 8, 1, low=0, high=255), False), (box(8, 8, 1, low=250, high=320), True)],
)
def test_an_image_is_left_alone_if_its_bounds_scale_it(image, is_standardised):
    assert (tfrl.PPOPolicy(image, ACTIONS, EAGER).codec.obs_normalizer is not None) == is_standardised


def test_a_feature_is_0_while_it_is_constant_and_counts_once_it_has_moved():
    policy, rows = tfrl.DQNPolicy(SPACE, ACTIONS, EAGER), rows_in()
    rows["obs"][:, 0] = 1e-5
    policy.observe(rows)
    moved = np.array([[2e-5, 0, 0]])
    assert policy.codec.encode_obs(moved)[0, 0] == 0
    rows["obs"][:, 0] = 2e-5
    policy.observe(rows)
    assert policy.codec.encode_obs(moved)[0, 0].numpy() == pytest.approx(1)


@pytest.mark.parametrize("units", [SMALL, LARGE])
@pytest.mark.parametrize("compile", ["eager", "xla"])
def test_a_policy_alone_learns_the_same_from_batches_in_any_units(units, compile):
    plain, other = (tfrl.DQNPolicy(SPACE, ACTIONS, EAGER | {"compile": compile}) for _ in range(2))
    for seed in range(3):
        expected = plain.learn_on_batch(rows_in(None, seed))["learner_stats"]
        stats = other.learn_on_batch(rows_in(units, seed))["learner_stats"]
        assert stats["total_loss"] == pytest.approx(expected["total_loss"], rel=1e-4)
    obs = rows_in()["obs"]
    np.testing.assert_allclose(other.scores(units.obs(obs)) / units.reward_scale, plain.scores(obs), atol=1e-3)


def test_on_policy_rows_are_learned_under_the_statistics_that_they_were_sampled_with():
    policy, rows = tfrl.PPOPolicy(SPACE, ACTIONS, EAGER), rows_in(LARGE)
    for count in (32, 64):
        actions, _, extra = policy.compute_actions(rows["obs"])
        batch = policy.postprocess_trajectory(rows | extra | {"actions": actions})
        assert policy.learn_on_batch(batch)["learner_stats"]["approx_kl"] < 1e-10
        assert policy.get_weights()["obs_moments/0/count"] == count


def test_gradients_in_two_calls_count_the_batch_once_and_only_when_applied():
    whole, split = (tfrl.DQNPolicy(SPACE, ACTIONS, EAGER) for _ in range(2))
    whole.learn_on_batch(rows_in(LARGE), shuffle=False)
    before = split.get_state()
    gradients, _ = split.compute_gradients(rows_in(LARGE))
    assert_identical(split.get_state(), before)
    split.apply_gradients(gradients)
    for name, expected in whole.get_weights().items():
        np.testing.assert_allclose(split.get_weights()[name], expected, rtol=1e-5, atol=1e-7, err_msg=name)


def test_batches_do_not_count_once_experience_has_been_observed_even_after_a_load(tmp_path):
    policy = tfrl.DQNPolicy(SPACE, ACTIONS, EAGER)
    policy.observe(rows_in())
    policy.save(tmp_path / "policy")
    for each in (policy, tfrl.load_policy(tmp_path / "policy")):
        each.learn_on_batch(rows_in(LARGE))
        weights = each.get_weights()
        assert weights["obs_moments/0/count"] == weights["reward_ongoing/count"] + weights["reward_final/count"] == 32


def test_a_copy_of_a_built_in_loss_carries_the_mark():
    policy_class = tfrl.DQNPolicy.with_updates(loss_fn=dqn.dqn_loss)
    assert policy_class(SPACE, ACTIONS, EAGER).codec.centers_rewards


@pytest.mark.parametrize(("setting", "alpha"), [("auto", 0.01), (True, 0.01), (False, 1.0)])
def test_the_first_temperature_suits_the_rewards(setting, alpha):
    policy = tfrl.SACPolicy(SPACE, box(1), EAGER | {"normalize_rewards": setting})
    assert np.exp(policy.log_alpha.numpy()) == pytest.approx(alpha)


def test_an_actor_gets_no_advantage_until_some_reward_stands_out():
    policy, rows = tfrl.PPOPolicy(SPACE, ACTIONS, EAGER), rows_in()
    flat = rows | {"rewards": np.full(32, -3.0), "terminateds": np.zeros(32, bool)}
    batch = policy.observe(flat)
    assert not batch["advantages"].any()
    assert (batch["value_targets"] != batch["vf_preds"]).all()
    policy.observe(rows)
    batch = policy.observe(flat)
    np.testing.assert_allclose(batch["advantages"], batch["value_targets"] - batch["vf_preds"], atol=1e-5)


@pytest.mark.parametrize("is_separate", [True, False])
def test_a_critics_large_gradient_does_not_shrink_the_actors_step(is_separate):
    policy_class = tfrl.PPOPolicy.with_updates(optimizer_fn=lambda *_: keras.optimizers.SGD(1.0))
    settings = {"normalize_rewards": False, "separate_critic_clip": is_separate, "grad_clip": 0.01}
    policy = policy_class(SPACE, ACTIONS, EAGER | settings)
    actions, _, extra = policy.compute_actions((rows := rows_in(LARGE))["obs"])
    batch = policy.observe(rows | extra | {"actions": actions})
    gradients, before = policy.compute_gradients(batch)[0], policy.model.get_weights()
    policy.learn_on_batch(batch)
    with tf.GradientTape() as tape:
        values = policy.model.compute_values({"obs": tf.ones([1, 3])})
    of_critic = [each is not None for each in tape.gradient(values, policy.model.trainable_variables)]
    assert tf.linalg.global_norm(gradients) > 100
    assert sum(of_critic) == len(gradients) / 2
    for is_critic, gradient, old, new in zip(of_critic, gradients, before, policy.model.get_weights(), strict=True):
        group = [each for each, its in zip(gradients, of_critic, strict=True) if its == is_critic or not is_separate]
        np.testing.assert_allclose(old - new, 0.01 * gradient / tf.linalg.global_norm(group), atol=2e-7)


def test_an_actor_deep_in_its_tanh_is_drawn_back():
    policy = tfrl.DDPGPolicy(SPACE, box(1), EAGER)
    *_, kernel, bias = policy.model.actor_variables
    kernel.assign(tf.zeros_like(kernel))
    for depth, pull in ((5.0, 4.0), (-5.0, -4.0), (2.0, 0.0)):
        bias.assign([depth])
        assert policy.compute_gradients(transitions(SPACE, box(1)))[0]["actor"][-1] == pytest.approx(pull, abs=0.05)
