"""One environment and one way to make a run, for any set of features at once.

The checkpoints of `released/families.py` resume on these environments, so their spaces and steps must not change.
"""

import contextlib
import functools
import operator

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from pettingzoo import ParallelEnv
from probes import TINY, TINY_LSTM, box

import tfrl

CHOICE, AMOUNT = spaces.Discrete(3), box(1, low=2, high=4)
ON_POLICY = {"num_envs": 2, "rollout_fragment_length": 8, "num_epochs": 1, "minibatch_size": None}
REPLAY = {"num_envs": 2, "rollout_fragment_length": 6, "learning_starts": 0, "train_batch_size": 8}
REPLAY |= {"training_intensity": 2 / 3, "min_sample_timesteps_per_reporting": 24, "replay_capacity": 500}
APEX = {"num_env_runners": 1, "num_replay_buffer_shards": 1, "min_time_s_per_reporting": 0}
LOGS = {"train_batch_size": 8, "min_sample_timesteps_per_reporting": 4}
# By title: (the class, its actions, settings for a short iteration).
ALGORITHMS = {
    "VPG": ("VPG", CHOICE, {"num_envs": 2, "num_episodes_per_train_batch": 2}),
    "PPO": ("PPO", CHOICE, ON_POLICY),
    "APPO": ("APPO", CHOICE, ON_POLICY | {"num_env_runners": 0}),
    "DQN": ("DQN", CHOICE, REPLAY),
    "SAC": ("SAC", AMOUNT, REPLAY),
    "discrete SAC": ("SAC", CHOICE, REPLAY),
    "TD3": ("TD3", AMOUNT, REPLAY),
    "FlashSAC": ("FlashSAC", AMOUNT, REPLAY),
    "APPO on Ray": ("APPO", CHOICE, ON_POLICY | {"num_env_runners": 1}),
    "DQN on Ray": ("DQN", CHOICE, REPLAY | {"num_env_runners": 1}),
    "ApexDQN": ("ApexDQN", CHOICE, REPLAY | APEX),
    "ApexDDPG": ("ApexDDPG", AMOUNT, REPLAY | APEX),
    "BC": ("BC", CHOICE, LOGS),
    "IQL": ("IQL", AMOUNT, LOGS),
    "TD3BC": ("TD3BC", AMOUNT, LOGS),
    "CQL": ("CQL", CHOICE, LOGS),
}
SETTINGS = {
    "masks": {},
    "ids": {},
    "lists": {},
    "lstm": {},
    "normalising": {"normalize_observations": True},
    "reward scaling": {"normalize_rewards": True},
    "re3": {"exploration_config": {"type": "RE3", "beta": "auto", "embeds_dim": 4, "memory_size": 32, "k_nn": 1}},
    "priorities": {"prioritized_replay": True},
    "n steps": {"n_step": 2},
    "hindsight": {"hindsight": True},
    "data": {},
    "constraints": {"constraints": {"wear": 0.25}},
    "agents": {},
    "central critic": {"centralized_critic": True},
    "strategy": {},
    "mixed precision": {},
}


class Walk(gymnasium.Env):
    """Five steps along a line, towards a goal that is out of reach. It refuses an action that is masked or illegal."""

    def __init__(self, features, action_space):
        parts = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), box(1, low=0, high=99))
        extras = {
            "masks": {"action_mask": spaces.MultiBinary(3)},
            "ids": {"user": spaces.Discrete(7)},
            "lists": {"seen": spaces.Sequence(box(2))},
        }
        self.has_costs = "constraints" in features
        for name in extras.keys() & features:
            parts |= extras[name]
        self.observation_space, self.action_space = spaces.Dict(sorted(parts.items())), action_space

    def observe(self):
        rng = self.np_random
        self.mask = np.int8(np.arange(3) != rng.integers(3))
        obs = {"observation": rng.uniform(0, 9, 1), "achieved_goal": [self.steps], "desired_goal": [50]}
        obs = {name: np.float32(part) for name, part in obs.items()}
        obs |= {"action_mask": self.mask, "user": rng.integers(7)}
        obs["seen"] = tuple(rng.uniform(-1, 1, (rng.integers(1, 4), 2)).astype(np.float32))
        return {name: obs[name] for name in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space, action
        assert "action_mask" not in self.observation_space.spaces or self.mask[action], "a masked action"
        self.steps += 1
        obs = self.observe()
        return (
            obs,
            float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})),
            False,
            self.steps == 5,
            {"wear": float(np.sum(action)) + self.steps} if self.has_costs else {},
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal)[..., 0] / 50


class Pair(ParallelEnv):
    """Two agents, each on a `Walk` of its own."""

    metadata = {"render_modes": []}
    possible_agents = ["one", "two"]

    def __init__(self, features, action_space):
        self.walks = {agent: Walk(features, action_space) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.walks[agent].observation_space

    def action_space(self, agent):
        return self.walks[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.walks)
        seeds = (None, None) if seed is None else (seed, seed + 1000)
        return self.by_agent(walk.reset(seed=each) for walk, each in zip(self.walks.values(), seeds, strict=True))

    def step(self, actions):
        result = self.by_agent(walk.step(actions[agent]) for agent, walk in self.walks.items())
        self.agents = [] if any(result[3].values()) else self.agents
        return result

    def by_agent(self, results):
        return tuple(dict(zip(self.walks, column, strict=True)) for column in zip(*results, strict=True))


def env_for(title, features):
    return functools.partial(Pair if "agents" in features else Walk, frozenset(features), ALGORITHMS[title][1])


def model_for(features):
    parts = {"lstm": TINY_LSTM, "ids": {"embeddings": {"user": 2}}, "lists": {"max_lengths": {"seen": 3}}}
    return functools.reduce(operator.or_, (parts[name] for name in parts.keys() & features), TINY)


def data_for(title, features):
    env = Walk(features, ALGORITHMS[title][1])
    config = {"seed": 0, "compile": "graph", "model": {"max_lengths": {"seen": 3}} if "lists" in features else {}}
    player = tfrl.RandomPolicy(env.observation_space, env.action_space, config)
    data = tfrl.Dataset.record(player, env, 60, seed=0)
    if "constraints" not in features:
        return data
    rows = dict(data.transitions()) | {"costs": {"wear": np.arange(60.0) % 7}}
    return tfrl.Dataset(rows, data.observation_space, data.action_space)


@functools.cache
def mirrored():
    """One for the process: a second would number its collective ops as the first did."""
    return tf.distribute.MirroredStrategy([each.name for each in tf.config.list_logical_devices("CPU")])


@contextlib.contextmanager
def surroundings(features):
    """What a user sets around the call that makes an algorithm."""
    keras.config.set_dtype_policy("mixed_float16" if "mixed precision" in features else "float32")
    try:
        with mirrored().scope() if "strategy" in features else contextlib.nullcontext():
            yield
    finally:
        keras.config.set_dtype_policy("float32")


def make(title, features, env=None, **more):
    name, _, sizes = ALGORITHMS[title]
    settings = sizes | {"model": model_for(features), "seed": 0, "compile": "graph"}
    for feature in sorted(features):
        settings |= SETTINGS[feature]
    if "data" in features or sizes is LOGS:
        settings["data"] = data_for(title, features)
    with surroundings(features):
        return getattr(tfrl, name)(env or env_for(title, features), **settings | more)
