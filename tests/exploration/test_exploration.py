"""Each way to explore, and the schedules that it follows."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import TINY, Counter, assert_identical, box

import tfrl

ROWS = 20_000


def blank(name, action_space, exploration, observation_space=None):
    """A policy whose network gives 0 everywhere."""
    config = {"model": TINY, "exploration_config": exploration, "compile": "graph", "seed": 0}
    policy = getattr(tfrl, name)(observation_space or box(1), action_space, config)
    policy.model.set_weights([np.zeros_like(each) for each in policy.model.get_weights()])
    return policy


def sampler(name, exploration, length=3, **settings):
    action_space = None if name == "DQN" else box(1)
    algorithm = getattr(tfrl, name)(
        lambda: Counter([length], action_space=action_space),
        **{"model": TINY, "exploration_config": exploration, "compile": "graph", "seed": 0} | settings,
    )
    algorithm.policy.model.set_weights([np.zeros_like(each) for each in algorithm.policy.model.get_weights()])
    return algorithm


@pytest.mark.parametrize(
    ("mask", "shares"), [([1] * 5, [0.84, 0.04, 0.04, 0.04, 0.04]), ([0, 1, 0, 1, 0], [0, 0.9, 0, 0.1, 0])]
)
def test_epsilon_greedy_draws_and_reports_the_right_probabilities(mask, shares):
    space = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(5))
    policy = blank("DQNPolicy", spaces.Discrete(5), {"initial_epsilon": 0.2, "final_epsilon": 0.2}, space)
    obs = {"x": np.zeros((ROWS, 1)), "action_mask": np.tile(mask, (ROWS, 1))}
    actions, _, extra = policy.compute_actions(obs)
    np.testing.assert_allclose(np.bincount(actions, minlength=5) / ROWS, shares, atol=0.012)
    np.testing.assert_allclose(extra["action_prob"], np.take(shares, actions), atol=1e-6)
    assert np.take(mask, actions).all()
    assert set(policy.compute_actions(obs, explore=False)[0]) == {np.argmax(shares)}


def test_gaussian_noise_is_independent_scaled_to_the_bounds_and_clipped():
    obs, space = np.zeros((ROWS, 1)), box(2, low=10, high=20)
    policy = blank("TD3Policy", space, {"stddev": 0.1, "random_timesteps": 0})
    actions = policy.compute_actions(obs)[0]
    np.testing.assert_allclose([actions.mean(0), actions.std(0)], [[15, 15], [0.5, 0.5]], atol=0.02)
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.04
    assert (policy.compute_actions(obs, explore=False)[0] == 15).all()
    wild = blank("TD3Policy", space, {"stddev": 5, "random_timesteps": 0}).compute_actions(obs)[0]
    assert (wild.min(), wild.max()) == (10, 20)


def test_ou_noise_has_memory_for_each_environment_and_episode():
    exploration = {"ou_theta": 0.1, "ou_sigma": 0.05, "ou_base_scale": 1.0, "random_timesteps": 0}
    group = sampler("DDPG", exploration, num_envs=1500).env_runner_group
    noise = np.array([group.sample()["actions"][:, 0] for _ in range(6)])  # One step of each at a time.
    kicks = noise - 0.9 * np.roll(noise, 1, 0) * np.array([[0, 1, 1, 0, 1, 1]]).T
    np.testing.assert_allclose(np.cov(kicks / 0.05), np.eye(6), atol=0.16)


@pytest.mark.medium
@pytest.mark.parametrize("name", ["TD3", "DDPG", "SAC"])
def test_actions_are_uniform_for_random_timesteps(name):
    algorithm = sampler(name, {"random_timesteps": 2000}, num_envs=1000)
    policy = algorithm.policy
    last_bias = policy.model.actor_variables[-1]
    last_bias.assign(np.float32([3, -5][: last_bias.shape[0]]))
    early, _, late = (algorithm.env_runner_group.sample()["actions"] for _ in range(3))
    np.testing.assert_allclose(np.quantile(early, [0.1, 0.5, 0.9]), [-0.8, 0, 0.8], atol=0.13)
    assert np.median(late) > 0.9


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (0.3, [0.3] * 4),
        ([[0, 1.0], [20, 0.5], [25, 0.1]], [1, 0.75, 0.5, 0.1]),
        ([[10, 0.5], [20, 0.0]], [0.5, 0.5, 0, 0]),
        ({"type": "PiecewiseSchedule", "endpoints": [(0, 1.0), (20, 0.5)], "outside_value": 0.2}, [1, 0.75, 0.5, 0.2]),
        ({"type": "ExponentialSchedule", "schedule_timesteps": 10, "decay_rate": 0.5}, [1, 0.5, 0.25, 0.125]),
    ],
    ids=["constant", "piecewise", "late start", "dict", "exponential"],
)
def test_schedules_count_the_steps_of_all_environments(schedule, expected):
    dqn, found = sampler("DQN", {"epsilon": schedule}, num_envs=5, compile="eager"), []
    for _ in range(4):
        found.append(float(dqn.policy.exploration.epsilon))
        dqn.evaluate(episodes=1)
        dqn.env_runner_group.sample(num_steps=10)
    assert found == pytest.approx(expected)


def test_the_scale_of_noise_follows_its_schedule():
    exploration = {"initial_scale": 1.0, "final_scale": 0.0, "scale_timesteps": 2000, "random_timesteps": 0}
    group = sampler("TD3", exploration | {"stddev": 0.1}, num_envs=1000).env_runner_group
    assert [group.sample()["actions"].std() for _ in range(3)] == pytest.approx([0.1, 0.05, 0], rel=0.1)


class Cycle(tfrl.exploration.Exploration):
    """Takes the actions in turn, from `first` in each episode."""

    def __init__(self, policy, *, first=0):
        super().__init__(policy)
        self.first = first

    def initial_state(self):
        return [np.int32(self.first)]

    def explore(self, dist, state, seed):
        return tfrl.exploration.Draw(tf.cast(state[0] % 2, tf.int32), state=[state[0] + 1])


def test_a_users_exploration_gets_its_settings_and_state_and_is_restored(tmp_path):
    dqn = sampler("DQN", {"type": Cycle, "first": 1}, compile="auto")
    assert dqn.env_runner_group.sample(num_steps=6)["actions"].tolist() == [1, 0, 1] * 2
    dqn.save(tmp_path)
    restored = tfrl.load_policy(tmp_path)
    assert (type(restored.exploration), restored.exploration.first) == (Cycle, 1)
    assert_identical(restored.get_state(), dqn.policy.get_state())


@pytest.mark.parametrize(
    ("space", "kind"),
    [(box(1), "EpsilonGreedy"), (spaces.Discrete(2), "GaussianNoise"), (spaces.Discrete(2), "OrnsteinUhlenbeckNoise")],
)
def test_an_exploration_that_does_not_suit_the_actions_is_refused(space, kind):
    with pytest.raises(tfrl.UnsupportedSpaceError, match=kind):
        blank("VPGPolicy", space, {"type": kind})


def test_ppo_refuses_noise_that_has_no_probabilities_when_built():
    with pytest.raises(tfrl.ConfigError, match="GaussianNoise"):
        tfrl.PPO(Counter(action_space=box(1)), exploration_config={"type": "GaussianNoise"})
