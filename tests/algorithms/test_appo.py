"""V-trace against its definition, and APPO on real Ray actors."""

import collections
import functools
import os
import signal
import time

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW, TINY, TINY_LSTM, AnySpaces, assert_identical, box, differ
from ray_support import Counter, runner_pids, until

import tfrl
from tfrl import losses

MASKED = spaces.Dict(seen=box(2), action_mask=spaces.MultiBinary(3))


def by_definition(steps, gamma, lambda_, rho_clip):
    """Equation 1 of Espeholt et al. 2018, for one lane of (ratio, reward, value, next value, terminated, ended)."""
    corrections = []
    for first in range(len(steps)):
        total, weight = 0.0, 1.0
        for ratio, reward, value, following, terminated, ended in steps[first:]:
            total += weight * min(ratio, rho_clip) * (reward + gamma * following * (not terminated) - value)
            weight *= gamma * lambda_ * min(ratio, rho_clip, 1) * (not ended)
        corrections.append(total)
    targets, advantages = [], []
    for (ratio, reward, value, following, terminated, ended), own, later in zip(
        steps, corrections, [*corrections[1:], 0], strict=True
    ):
        targets.append(value + own)
        following = following * (not terminated) + lambda_ * later * (not ended)
        advantages.append(min(ratio, rho_clip) * (reward + gamma * following - value))
    return targets, advantages


def reference(fragment, log_ratios, values, next_values, *settings):
    """[2, T, N], with zeros on padding."""
    ended = fragment["terminateds"] | fragment["truncateds"]
    columns = np.exp(log_ratios), fragment["rewards"], values, next_values, fragment["terminateds"], ended
    wanted = np.zeros((2, *ended.shape))
    for lane, length in enumerate(fragment["loss_mask"].sum(0)):
        wanted[:, :length, lane] = by_definition(
            list(zip(*(c[:length, lane] for c in columns), strict=True)), *settings
        )
    return wanted


@pytest.mark.parametrize(("seed", "lambda_", "rho_clip"), [(0, 1.0, 1.0), (1, 0.7, 1.0), (2, 0.9, 2.5), (3, 1.0, 0.5)])
def test_vtrace_follows_its_definition(seed, lambda_, rho_clip):
    rng = np.random.default_rng(seed)
    rewards, *numbers = rng.normal(size=(4, 9, 5)).astype(np.float32)
    fragment = {name: rng.random((9, 5)) < 0.15 for name in ("terminateds", "truncateds")}
    fragment |= {"rewards": rewards, "loss_mask": np.arange(9)[:, None] < [9, 9, 4, 1, 9]}
    found = np.where(fragment["loss_mask"], losses.vtrace(fragment, *numbers, 0.9, lambda_, rho_clip), 0)
    assert found == pytest.approx(reference(fragment, *numbers, 0.9, lambda_, rho_clip), abs=1e-5)


@pytest.mark.parametrize(("end", "last"), [("truncateds", 1 + 0.5 * 8), ("terminateds", 1), (None, 1 + 0.5 * 8)])
def test_on_policy_it_is_the_n_step_return_which_bootstraps_unless_terminated(end, last):
    fragment = {name: np.array([[False], [False], [name == end]]) for name in ("terminateds", "truncateds")}
    fragment |= {"rewards": np.ones((3, 1), np.float32), "loss_mask": np.ones((3, 1), bool)}
    values, next_values = np.float32([[3], [5], [7]]), np.float32([[5], [7], [8]])
    targets, advantages = losses.vtrace(fragment, np.zeros((3, 1), np.float32), values, next_values, 0.5)
    assert targets.numpy().ravel() == pytest.approx([1.5 + last / 4, 1 + last / 2, last])
    assert advantages.numpy() == pytest.approx(targets.numpy() - values)


@pytest.mark.parametrize("model", [TINY, TINY_LSTM], ids=["plain", "lstm"])
def test_an_old_fragment_is_judged_by_the_present_weights(model):
    env = functools.partial(AnySpaces, MASKED, spaces.Discrete(3))
    settings = {"num_env_runners": 0, "num_envs": 2, "rollout_fragment_length": 6, "compile": "eager", "seed": 0}
    with tfrl.APPO(env, model=model, **settings | RAW) as appo:
        policy, old = appo.policy, appo.env_runner_group.sample_fragment()
    assert old["action_logp"] == pytest.approx(old["behaviour_logp"], abs=1e-6)
    rng = np.random.default_rng(0)
    policy.model.set_weights([each + rng.normal(0, 0.3, each.shape) for each in policy.model.get_weights()])
    new = policy.postprocess_trajectory(old)

    def at(step, obs, state):
        obs = {key: leaf[step] for key, leaf in old[obs].items()}
        return obs, [part[step] for part in old.get(state, [])]

    logp = np.array([policy.compute_log_likelihoods(old["actions"][t], *at(t, "obs", "state_in")) for t in range(6)])
    values, following = (
        np.array([policy.compute_actions(*at(t, *names))[2]["vf_preds"] for t in range(6)])
        for names in (("obs", "state_in"), ("new_obs", "state_out"))
    )
    assert np.abs(logp - old["behaviour_logp"]).max() > 0.1
    wanted = reference(old, logp - old["behaviour_logp"], values, following, 0.99, 0.95, 1.0)
    assert np.array([new["value_targets"], new["advantages"]]) == pytest.approx(wanted, abs=1e-4)
    assert new["action_logp"] == pytest.approx(logp, abs=1e-5)


@pytest.mark.parametrize("clip_param", [None, 0.2])
def test_without_clipping_it_is_impalas_policy_gradient_in_one_pass(clip_param):
    settings = {
        "clip_param": clip_param,
        "standardize_advantages": False,
        "vf_loss_coeff": 0,
        "entropy_coeff": 0,
        "compile": "eager",
    }
    settings |= {"num_env_runners": 0, "num_envs": 1, "rollout_fragment_length": 8, "model": TINY, "seed": 0}
    with tfrl.APPO(Counter, **settings | RAW) as appo:
        model, batch = appo.policy.model, appo.env_runner_group.sample()
        batch["action_logp"] = batch["behaviour_logp"] = batch["action_logp"] - 1  # Far beyond the clip.
        batch["advantages"] = np.abs(batch["advantages"])
        with tf.GradientTape() as tape:
            logp = tf.gather(tf.nn.log_softmax(model(batch["obs"])), batch["actions"], batch_dims=1)
            loss = -tf.reduce_mean(logp * batch["advantages"]) * (clip_param is None)
        wanted = tape.gradient(loss, model.trainable_variables)
        for found, each in zip(appo.policy.compute_gradients(batch)[0], wanted, strict=True):
            assert found == pytest.approx(0 if each is None else each.numpy(), abs=1e-5)
        assert appo.train()["learners"]["num_updates"] == (1 if clip_param is None else 5)


@pytest.mark.parametrize(("around", "rho_clip"), [("runner", 1.0), ("runner", 1.3), ("learner", 1.0)])
def test_the_clip_is_around_the_chosen_policy_and_an_old_action_is_weighted_once(around, rho_clip):
    settings = {"clip_around": around, "vtrace_clip_rho_threshold": rho_clip, "lambda_": 0.0, "compile": "eager"}
    settings |= {"num_env_runners": 0, "num_envs": 1, "rollout_fragment_length": 32, "model": TINY, "seed": 0}
    with tfrl.APPO(Counter, **settings | RAW) as appo:
        policy, old = appo.policy, appo.env_runner_group.sample()
    ratios = np.exp(np.random.default_rng(0).normal(0, 0.4, 32)).astype(np.float32)
    old["behaviour_logp"] = old["action_logp"] - np.log(ratios)
    old["rewards"] = np.float32([1, -1] * 16)
    values, following = (policy.compute_actions(old[name])[2]["vf_preds"] for name in ("obs", "new_obs"))
    errors = old["rewards"] + 0.99 * following * ~old["terminateds"] - values
    gains = np.minimum(ratios * errors, ratios.clip(0.8, 1.2) * errors)
    wanted = gains if around == "runner" else np.minimum(ratios, rho_clip) * errors
    stats = policy.learn_on_batch(policy.postprocess_trajectory(old))["learner_stats"]
    assert stats["policy_loss"] == pytest.approx(-wanted.mean(), abs=1e-5)
    assert stats["clip_fraction"] == pytest.approx((abs(ratios - 1) > 0.2).mean() * (around == "runner"))


def test_an_action_that_has_become_impossible_leaves_the_weights_finite():
    with tfrl.APPO(Counter, num_env_runners=0, rollout_fragment_length=4, model=TINY, compile="eager", **RAW) as appo:
        policy, old = appo.policy, appo.env_runner_group.sample()
    old["behaviour_logp"] = old["action_logp"] + 500
    policy.learn_on_batch(policy.postprocess_trajectory(old))
    assert all(np.isfinite(each).all() for each in policy.model.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_with_nothing_set_a_good_policy_survives_the_greatest_lag(seed):
    with tfrl.APPO("CartPole-v1", num_env_runners=0, num_envs=16, seed=seed) as appo:
        collector, under_way = appo.env_runner_group.collector, collections.deque()

        def late(num_steps):
            while len(under_way) <= appo.config.max_policy_lag:
                under_way.append(collector.collect(num_steps))
            return [under_way.popleft()]

        collector.collect_apart = late
        appo.learn(60_000, progress=False)
        assert min(appo.learn(8_000, progress=False).evaluate(3).mean_return for _ in range(5)) > 400


@pytest.mark.slow
def test_a_slow_runner_lags_within_the_bound_and_a_lost_one_is_replaced(tmp_path):
    class Slowed(Counter):
        delay = 0.0

        def step(self, action):
            time.sleep(self.delay)
            return super().step(action)

    def stamp(policy, batch, out):  # The count of steps that came with the runner's weights.
        return {"acted_at": tf.fill(tf.shape(batch["actions"]), policy.timestep)}

    class Watch(tfrl.callbacks.Callback):
        def on_sample(self, algorithm, fragment):
            seen.append((fragment["infos"][0, 0]["pid"], fragment["acted_at"][0, 0], fragment["obs"][:, 0, 0]))

        def on_train_result(self, algorithm, result):
            ages = [len(synced) - 1 - synced.index(stamp) for _, stamp, _ in seen[len(lags) :]]
            assert result["env_runners"]["policy_lag_max"] == max(ages)
            lags.extend(ages)
            synced.append(algorithm.env_steps)

    seen, lags, synced = [], [], [0]
    settings = {"num_envs": 1, "rollout_fragment_length": 4, "max_policy_lag": 3, "num_epochs": 1, "compile": "graph"}
    stamping = tfrl.APPOPolicy.with_updates(extra_action_out_fn=stamp)
    with tfrl.APPO(Slowed, policy_class=stamping, model=TINY_LSTM, normalize_rewards=True, **settings) as appo:
        group, first = appo.env_runner_group, appo.policy.get_weights()
        group.foreach_env_runner(lambda runner: setattr(Slowed, "delay", 0.1 * runner.policy.runner_index))
        quick, slow = runner_pids(appo)
        appo.learn(160, callbacks=Watch(), progress=False)
        assert max(lags) == 3
        assert 4 * len(seen) == appo.env_steps == int(appo.policy.timestep)
        own = {pid: [each for each in seen if each[0] == pid] for pid in (quick, slow)}
        assert len(own[quick]) > 1.5 * len(own[slow])
        for fragments in own.values():  # Each got new weights, and none of its steps was dropped.
            assert len({stamp for _, stamp, _ in fragments}) > 3
            assert_identical(steps := np.concatenate([each[2] for each in fragments]), np.arange(len(steps)) % 7)
        ahead = group.foreach_env_runner(lambda runner: runner.envs.envs[0]._steps)[0]
        assert ahead == 4 * (len(own[quick]) + 2) % 7  # It has stopped two fragments ahead of the learner.

        assert all(group.sample().count >= 8 for _ in range(6))  # With nothing learned, no weights grow old.
        assert group.sample_fragment(num_steps=18)["rewards"].shape == (9, 2)

        os.kill(slow, signal.SIGKILL)
        seen.clear()
        watch = tfrl.callbacks.Callback()
        watch.on_sample = Watch().on_sample
        with pytest.warns(RuntimeWarning, match="runner 1 died"):
            until(
                lambda: {each[0] for each in seen} - {quick, slow},
                lambda: appo.learn(8, callbacks=watch, progress=False) and time.sleep(0.2),
            )
        assert differ(first, appo.policy.get_weights())
        appo.save(tmp_path / "saved")
    with tfrl.load(tmp_path / "saved", Slowed, policy_class=stamping, num_env_runners=0, max_policy_lag=8) as resumed:
        assert_identical(resumed.policy.get_state(), appo.policy.get_state())
