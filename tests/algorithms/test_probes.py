"""Training on environments so small that the right values and actions are known."""

import numpy as np
import pytest
from probes import RAW, Constant, Cue, box

import tfrl

pytestmark = pytest.mark.slow

MODEL = {"fcnet_hiddens": [16], "fcnet_activation": "tanh"}
ON_POLICY = {"num_envs": 8, "rollout_fragment_length": 4, "num_epochs": 8, "minibatch_size": None}
OFF_POLICY = {"num_envs": 8, "rollout_fragment_length": 4, "learning_starts": 0, "replay_capacity": 2000}
OFF_POLICY |= {"train_batch_size": 32, "training_intensity": 24, "tau": 0.2, "target_network_update_freq": 0}
CUES = [[-1.0], [1.0]]


def trained(name, env, steps, **settings):
    settings = {"PPO": ON_POLICY, "VPG": {"num_envs": 8}}.get(name, OFF_POLICY) | settings
    defaults = {"model": MODEL, "lr": [[0, 0.02], [steps, 0.001]], "compile": "graph", "seed": 0}
    return getattr(tfrl, name)(env, **defaults | settings).learn(steps, progress=False).policy


def values(policy, obs):
    """What the critic expects of the greedy action."""
    obs = np.float32(obs)
    if isinstance(policy, tfrl.PPOPolicy):
        return policy.model.compute_values({"obs": obs}).numpy()
    if isinstance(policy, tfrl.DQNPolicy):
        return policy.scores(obs).max(-1)
    return policy.model.q_values(obs, policy.compute_actions(obs, explore=False)[0])[0].numpy()


@pytest.mark.parametrize("name", ["PPO", "DQN", "TD3", "SAC"])
def test_values_reach_one_over_one_minus_gamma_under_a_time_limit(name):
    action_space = box(1) if name in ("TD3", "SAC") else None
    settings = {"initial_alpha": 1e-6, "alpha_lr": 0.0} if name == "SAC" else {}
    env = lambda: Constant(lengths=[2], end="truncated", action_space=action_space)  # noqa: E731
    policy = trained(name, env, 1500, gamma=0.75, **settings, **RAW)
    # Taking the limit for the end of the world would give less than 1.75.
    assert values(policy, [[1.0]]) == pytest.approx([4], abs=0.2)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_delayed_reward_is_discounted_and_nothing_follows_the_end(name):
    class Late(Cue):
        def step(self, action):
            return super().step(self.cue > 0)

    policy = trained(name, lambda: Late(delay=1), 1200, gamma=0.5, **RAW)
    assert values(policy, [[-1.0], [1.0], [0.0]]) == pytest.approx([0.5, 0.5, 1], abs=0.1)


@pytest.mark.parametrize("name", ["VPG", "PPO", "DQN"])
def test_the_action_follows_the_observation(name):
    policy = trained(name, Cue, 800)
    assert policy.compute_actions(CUES, explore=False)[0].tolist() == [0, 1]
    if name == "DQN":
        np.testing.assert_allclose(policy.scores(CUES), np.eye(2), atol=0.1)
    else:
        assert np.exp(policy.compute_log_likelihoods([0, 1], CUES)).min() > 0.75


@pytest.mark.parametrize("name", ["PPO", "DDPG", "SAC"])
def test_a_continuous_action_follows_the_observation(name):
    # A deterministic actor that outruns its critic saturates its tanh, and then has no gradient to come back by.
    settings = {"actor_lr": 0.002} if name == "DDPG" else {}
    env = lambda: Cue(action_space=box(1, low=-1.5, high=1.5))  # noqa: E731
    policy = trained(name, env, 3000 if name == "PPO" else 1500, **settings)
    assert policy.compute_actions(CUES, explore=False)[0][:, 0] == pytest.approx([-0.5, 0.5], abs=0.25)


def test_an_lstm_remembers_a_cue():
    model = MODEL | {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 3}
    policy = trained("PPO", lambda: Cue(delay=2), 1500, model=model, rollout_fragment_length=6, num_epochs=4)
    _, state, _ = policy.compute_actions(CUES)
    _, state, _ = policy.compute_actions([[0.0]] * 2, state)
    assert np.exp(policy.compute_log_likelihoods([0, 1], [[0.0]] * 2, state)).min() > 0.75
