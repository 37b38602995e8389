"""A `TensorEnv` as a Gymnasium environment."""

import pickle

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from tfrl.envs import classic_control
from tfrl.envs.tensor_env import TensorEnv
from tfrl.errors import ConfigError, DataError

pytestmark = pytest.mark.slow


class Walk(TensorEnv):
    """Nested everywhere, random in its step, and with no time limit."""

    observation_space = spaces.Dict(cell=spaces.Discrete(9), noise=spaces.Tuple([spaces.Box(0, 1, ())]))
    action_space = spaces.Dict(move=spaces.Discrete(3, start=-1))

    def reset(self, num_envs, seed):
        cell = tf.fill([num_envs], np.int64(4))
        return {"cell": cell}, {"cell": cell, "noise": (tf.random.stateless_uniform([num_envs], seed),)}

    def step(self, state, actions, seed):
        cell = state["cell"] + actions["move"]
        obs = {"cell": cell, "noise": (tf.random.stateless_uniform(cell.shape, seed),)}
        return {"cell": cell}, obs, tf.cast(cell, tf.float32), cell % 8 == 0


def test_the_view_of_a_nested_random_environment():
    env = Walk().as_gymnasium()
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    steps = [env.step({"move": -1}) for _ in range(4)]
    assert [step[1:4] for step in steps] == [
        (3, False, False),
        (2, False, False),
        (1, False, False),
        (0, True, False),
    ]
    assert len({float(step[0]["noise"][0]) for step in steps}) == 4


def test_the_view_runs_a_step_that_xla_cannot():
    class Textual(Walk):
        def step(self, state, actions, seed):
            state, obs, rewards, terminateds = super().step(state, actions, seed)
            return state, obs, tf.strings.to_number(tf.strings.as_string(rewards)), terminateds

    env = Textual().as_gymnasium()
    env.reset()
    assert [env.step({"move": 1})[1] for _ in range(2)] == [5, 6]


def test_a_pickled_view_carries_on_where_the_original_was():
    env = Walk().as_gymnasium()
    env.reset(seed=0)
    env.step({"move": 1})
    assert pickle.loads(pickle.dumps(env)).step({"move": 1}) == env.step({"move": 1})


def test_the_view_names_what_is_wrong():
    env = classic_control.CartPole().as_gymnasium()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    with pytest.raises(ConfigError, match="options"):
        env.reset(options={"low": 0})
    env.reset()
    for action in (2, 0.5, [0]):
        with pytest.raises(DataError, match="not in Discrete"):
            env.step(action)
    with pytest.raises(ConfigError, match=r"render\(state\)"):
        Walk().as_gymnasium("rgb_array")
    mistyped = classic_control.CartPole()
    mistyped.observation_space = spaces.Box(-1, 1, (4,), np.float64)
    with pytest.raises(DataError, match="gave float32"):
        mistyped.as_gymnasium().reset()
