"""With nothing set, a run in other units makes the same updates."""

import functools

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from games import Alone
from probes import TINY, TINY_LSTM
from units import LARGE, PLAIN, SHIFTED, SMALL, SPACE, Drift, Goals

import tfrl

pytestmark = pytest.mark.medium

ON_POLICY = {"num_envs": 2, "rollout_fragment_length": 16, "num_epochs": 1, "minibatch_size": 16}
REPLAY = {"rollout_fragment_length": 16, "learning_starts": 16, "train_batch_size": 16, "training_intensity": 2.0}
REPLAY |= {"min_sample_timesteps_per_reporting": 0}
RE3 = {"exploration_config": {"type": "RE3", "beta": "auto", "embeds_dim": 4, "memory_size": 64}}
DISCRETE = functools.partial(Drift, is_discrete=True)


class TensorDrift(tfrl.envs.TensorEnv):
    observation_space, action_space, max_episode_steps = SPACE, gymnasium.spaces.Box(0, 2, (1,)), 5

    def __init__(self, units):
        self.units = units

    def reset(self, num_envs, seed):
        state = tf.random.stateless_normal([num_envs, 3], seed, dtype=tf.float64)
        return state, self.units.obs(state)

    def step(self, state, actions, seed):
        rewards = self.units.rewards(-tf.abs(actions[:, 0] - 1 - tf.cast(state[:, 0], tf.float32)))
        return *self.reset(state.shape[0], seed), rewards, tf.zeros_like(rewards, tf.bool)


CASES = {
    "VPG": ("VPG", Drift, {}, SMALL),
    "PPO": ("PPO", Drift, ON_POLICY, SMALL),
    "PPO, shifted rewards": ("PPO", functools.partial(Drift, terminates=False), ON_POLICY, SHIFTED),
    "PPO, LSTM and RE3": ("PPO", Drift, ON_POLICY | RE3 | {"model": TINY_LSTM}, LARGE),
    "PPO, tensors": ("PPO", TensorDrift, ON_POLICY, SHIFTED),
    "PPO, agents": ("PPO", lambda units: Alone(Drift(units)), ON_POLICY | {"centralized_critic": True}, LARGE),
    "APPO": ("APPO", Drift, ON_POLICY | {"num_env_runners": 0}, LARGE),
    "DQN": ("DQN", DISCRETE, REPLAY, SMALL),
    "DQN, shifted rewards": ("DQN", functools.partial(DISCRETE, terminates=False), REPLAY, SHIFTED),
    "DQN, LSTM": ("DQN", DISCRETE, REPLAY | {"model": TINY_LSTM}, LARGE),
    "DQN, RE3": ("DQN", DISCRETE, REPLAY | RE3, SMALL),
    "DQN, hindsight": ("DQN", lambda units: Goals(units, True, False), REPLAY | {"hindsight": True}, SMALL),
    "DDPG": ("DDPG", Drift, REPLAY, LARGE),
    "TD3, priorities": ("TD3", Drift, REPLAY | {"prioritized_replay": True}, SMALL),
    "SAC": ("SAC", Drift, REPLAY, LARGE),
    "FlashSAC": ("FlashSAC", Drift, REPLAY, SMALL),
}


def trained(name, make, settings, units):
    """(each weight's change in three iterations, the last result, the policy)."""
    settings = {"model": TINY, "seed": 0, "compile": "graph"} | settings
    with getattr(tfrl, name)(lambda: make(units), **settings) as algorithm:
        policy = algorithm.policy
        # The first fragment is sampled before there are any statistics, so these weights ignore its observations.
        weights = policy.get_weights()
        policy.set_weights(weights | {key: 0 * each for key, each in of_model(weights).items()})
        algorithm.env_runner_group.sample(num_episodes=4)
        algorithm.env_runner_group.sync_weights()
        policy.set_weights(policy.get_weights() | of_model(weights))
        result = [algorithm.train() for _ in range(3)][-1]
    return {key: policy.get_weights()[key] - each for key, each in of_model(weights).items()}, result, policy


def of_model(weights):
    return {key: each for key, each in weights.items() if key.startswith("model/")}


def assert_same_changes(first, second):
    first, second = (np.concatenate([each.ravel() for each in changes.values()]) for changes in (first, second))
    # Adam turns a gradient that is all rounding into a whole step, so a few weights may differ.
    assert np.abs(first).sum() > 0
    assert np.abs(first - second).sum() < 0.01 * np.abs(first).sum()


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow if place % 4 else ()) for place, case in enumerate(CASES)]
)
def test_other_units_change_no_update_and_figures_follow_the_rewards(case):
    *run, units = CASES[case]
    (plain, plain_result, _), (other, result, _) = trained(*run, PLAIN), trained(*run, units)
    assert_same_changes(plain, other)
    if "q_mean" in (stats := plain_result["learners"]):
        expected = stats["q_mean"] * units.reward_scale + units.reward_shift / (1 - 0.99)
        assert result["learners"]["q_mean"] == pytest.approx(expected, rel=1e-3, abs=0)
        error = stats["td_error_mean"] * units.reward_scale
        assert result["learners"]["td_error_mean"] == pytest.approx(error, rel=1e-2, abs=0)


def test_the_comparison_fails_without_the_normalisers():
    for off in ("normalize_observations", "normalize_rewards"):
        run = "SAC", Drift, REPLAY | {off: False}
        with pytest.raises(AssertionError):
            assert_same_changes(trained(*run, PLAIN)[0], trained(*run, LARGE)[0])


@pytest.mark.slow
def test_other_units_change_no_update_on_ray():
    run = "PPO", Drift, ON_POLICY | {"num_env_runners": 1}
    assert_same_changes(trained(*run, PLAIN)[0], trained(*run, LARGE)[0])


def test_scores_are_in_the_users_rewards_also_when_served(tmp_path):
    policy = trained(*CASES["DQN, shifted rewards"])[2]
    obs = SHIFTED.obs(np.random.default_rng(0).normal(size=(4, 3)))
    values = policy.model(policy.codec.encode_obs(obs))
    expected = values * tfrl.losses.reward_scale(policy) + tfrl.losses.reward_offset(policy)
    np.testing.assert_allclose(expected, -3.1e7, rtol=0.05)  # A step costs about 310,000.
    np.testing.assert_allclose(policy.scores(obs), expected, rtol=1e-6)
    policy.export_model(tmp_path / "model")
    served = tf.saved_model.load(tmp_path / "model").signatures["scores"](obs=tf.constant(obs))
    np.testing.assert_allclose(served["scores"], expected, rtol=1e-6)
