"""Tiny runs that between them trace all the built-in graphs, for the tests of devices."""

import functools

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from on_replicas import BOXED, DISCRETE, LOGS, ON_POLICY, REPLAY, RUNS as REPLICATED
from probes import TINY, TINY_LSTM, AnySpaces, Counter, box, samples, transitions

import tfrl
from tfrl.codec.samples import sample_observations

PICTURES = spaces.Box(0, 255, (4, 36, 36), np.uint8)
SEEING = functools.partial(AnySpaces, PICTURES, spaces.Discrete(3))
FILTERS = {"conv_filters": [[2, 8, 4], [2, 4, 2]], "post_fcnet_hiddens": [4]}
ASSORTED = functools.partial(
    AnySpaces,
    spaces.Dict(flags=spaces.MultiBinary(2), ids=spaces.MultiDiscrete([2, 3]), wide=box(2, dtype=np.float64)),
    spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), box(1)]),
)
CHOICES = box(2), spaces.Discrete(3)


class Flicker(tfrl.envs.TensorEnv):
    """Shows an image of one brightness, which the action changes."""

    observation_space, action_space, max_episode_steps = PICTURES, spaces.Discrete(3), 5

    def reset(self, num_envs, seed):
        return self._shown(tf.zeros([num_envs]))

    def step(self, state, actions, seed):
        return *self._shown(state + tf.cast(actions, tf.float32)), state, state > 5

    def _shown(self, state):
        return state, tf.cast(state[:, None, None, None] + tf.zeros(PICTURES.shape), tf.uint8)


RUNS = REPLICATED | {
    "PPO on tensor images": ("PPO", Flicker(), ON_POLICY | {"model": FILTERS}),
    "PPO on images": ("PPO", SEEING, ON_POLICY | {"model": FILTERS}),
    "PPO on assorted spaces": ("PPO", ASSORTED, ON_POLICY),
    "PPO on a tensor pendulum": ("PPO", "tfrl/Pendulum-v1", ON_POLICY | {"num_envs": 8, "rollout_fragment_length": 8}),
    "APPO": ("APPO", DISCRETE, {"model": TINY, "seed": 0, "num_env_runners": 0, "rollout_fragment_length": 8}),
    "VPG": ("VPG", BOXED, {"model": TINY, "seed": 0}),
    "DQN on images": ("DQN", SEEING, REPLAY | {"model": FILTERS}),
    "DQN with an LSTM": ("DQN", DISCRETE, REPLAY | {"model": TINY_LSTM, "train_batch_size": 8, "burn_in": 2}),
    "DDPG": ("DDPG", BOXED, REPLAY),
    "DQN on tensors": ("DQN", "tfrl/CartPole-v1", REPLAY | {"rollout_fragment_length": 7}),
    "SAC": ("SAC", BOXED, REPLAY),
    "SAC on discrete actions": ("SAC", DISCRETE, REPLAY),
    "FlashSAC": ("FlashSAC", BOXED, REPLAY),
    "PPO with constraints": ("PPO", Counter, ON_POLICY | {"constraints": {"step": 1.5}}),
    "DQN with constraints": ("DQN", Counter, REPLAY | {"constraints": {"step": 1.5}}),
    "BC": ("BC", None, {name: each for name, each in LOGS.items() if name != "n_step"}),
    "CQL": ("CQL", None, LOGS | {"data": tfrl.Dataset(transitions(*CHOICES, 40), *CHOICES)}),
    "IQL": ("IQL", None, LOGS),
}


def algorithm_of(title, **changes):
    name, env, settings = RUNS[title]
    return getattr(tfrl, name)(env, **settings | changes)


def observations(policy, rows):
    """Made-up ones, whose masks allow an action."""
    with policy.parts.device.scope():
        return sample_observations(policy.codec, rows, np.random.default_rng(0))


def _bandit(exploration, observed=None, **model):
    config = {"seed": 0, "exploration_config": {"type": exploration}, "model": model}
    return tfrl.BanditTFPolicy(observed or box(3), spaces.Discrete(3), config)


BANDITS = {
    "UCB": lambda: _bandit("UpperConfidenceBound"),
    "Thompson": lambda: _bandit("ThompsonSampling"),
    "items": lambda: _bandit("ThompsonSampling", spaces.Dict(user=box(2), item=box(3, 2))),
    "kernel": lambda: _bandit("UpperConfidenceBound", features="kernel"),
    "network": lambda: _bandit("UpperConfidenceBound", features=keras.Sequential([keras.layers.Dense(2)])),
}


def use_bandit(bandit):
    """Chooses and learns, one row at a time and many."""
    bandit.expect_no_regret()
    for rows in (1, 40):
        obs = samples(bandit.observation_space, rows)
        actions = bandit.compute_actions(obs)[0]
        bandit.learn_on_batch({"obs": obs, "actions": actions, "rewards": np.cos(np.arange(rows) + actions)})
    bandit.compute_slates(obs, 2)
    return bandit.action_probabilities(obs)
