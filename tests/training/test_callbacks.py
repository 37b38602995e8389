"""The user's loop: episodes as they end, calls into the environments, and progress through `logging`."""

import logging
import warnings

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from probes import TINY, Counter, box

import tfrl
from tfrl.callbacks import Callback, Episode

QUICK = {"model": TINY, "compile": "eager", "num_epochs": 1, "minibatch_size": None, "rollout_fragment_length": 5}


class Collect(Callback):
    def __init__(self):
        self.episodes = []

    def on_episode_end(self, algorithm, episode):
        self.episodes.append(episode)


class Tensors(tfrl.envs.TensorEnv):
    observation_space, action_space, max_episode_steps = box(1), spaces.Discrete(2), 2
    pay = 1.0

    def set_pay(self, pay):
        self.pay = pay

    def reset(self, num_envs, seed):
        return tf.zeros([num_envs]), tf.zeros([num_envs, 1])

    def step(self, state, actions, seed):
        return state, state[:, None], state + self.pay, state > 0


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_each_episode_is_reported_once_with_its_own_rewards_across_samples(end):
    collect = Collect()
    ppo = tfrl.PPO(lambda: Counter(lengths=(3, 4), rewards=[5.0], end=end), num_envs=2, clip_rewards=True, **QUICK)
    ppo.learn(20, callbacks=collect, progress=False).evaluate(1)
    assert collect.episodes == [
        Episode(5.0 * length, length, end == "terminated", env, {"step": length})
        for length in (3, 4, 3)
        for env in (0, 1)
    ]


@pytest.mark.medium
def test_the_compiled_loop_reports_episodes_and_follows_a_change_of_its_environment():
    collect, ppo = (
        Collect(),
        tfrl.PPO(Tensors(), num_envs=1, **QUICK | {"compile": "graph", "rollout_fragment_length": 4}),
    )
    ppo.learn(4, callbacks=collect, progress=False)
    key = ppo.env_runner_group.collector.trace_key
    assert ppo.env_runner_group.call_envs("pay") == [1.0]
    assert ppo.env_runner_group.collector.trace_key is key
    ppo.env_runner_group.call_envs("set_pay", 3.0)
    ppo.learn(4, callbacks=collect, progress=False)
    assert [episode[:3] for episode in collect.episodes] == [(2, 2, False)] * 2 + [(6, 2, False)] * 2


def test_a_method_that_would_never_be_called_is_named():
    ppo = tfrl.PPO(Counter, num_envs=1, **QUICK)
    with pytest.raises(tfrl.ConfigError, match="on_episode_ends would never be called.*'on_episode_end'"):
        ppo.learn(0, callbacks=type("Mine", (Callback,), {"on_episode_ends": lambda *_: None})())

    class WithHelper(Callback):
        def on_train_result(self, algorithm, result):
            return [self.on_record() for _ in result]

        def on_record(self): ...

    ppo.learn(0, callbacks=WithHelper())
    with pytest.raises(tfrl.ConfigError, match=r"must take \(self, algorithm, episode\)"):
        ppo.learn(0, callbacks=type("Mine", (Callback,), {"on_episode_end": lambda self, *, worker, episode: 0})())


def wrapped():
    return gymnasium.wrappers.TimeLimit(Counter(), 100)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": wrapped, "num_envs": 2},
        {"env": lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([wrapped] * 2)), "num_envs": 2},
        pytest.param({"env": Counter, "num_envs": 2, "gym_env_vectorize_mode": "async"}, marks=pytest.mark.slow),
    ],
    ids=["list", "vector", "subprocesses"],
)
def test_a_call_reaches_every_environment_beneath_its_wrappers(settings):
    with tfrl.PPO(**settings, **QUICK) as ppo:
        group = ppo.env_runner_group
        for name, message in (("set_pace", "no method 'set_pace'"), ("reset", "cannot call reset")):
            with pytest.raises(tfrl.ConfigError, match=message):
                group.call_envs(name)
        group.call_envs("set_wrapper_attr", "rewards", value=[7.0])
        assert set(group.sample()["rewards"]) <= {7.0}
        assert group.call_envs("rewards") == [[7.0]] * 2
        assert np.shape(group.call_envs("observe")) == (2, 1)


def test_progress_and_warnings_go_through_logging_once_that_is_set_up(caplog, capsys):
    ppo = tfrl.PPO(Counter, num_envs=1, **QUICK).learn(5)
    assert "5/5 steps" in capsys.readouterr().err
    with caplog.at_level(logging.INFO, "tfrl"), warnings.catch_warnings(action="always"):
        logging.captureWarnings(True)
        try:
            ppo.learn(5)
            tfrl.PPOConfig(kl_target=0.5).validate()
        finally:
            logging.captureWarnings(False)
    assert "10/10 steps" in caplog.text and "kl_target has no effect" in caplog.text
    with caplog.at_level(logging.WARNING, "tfrl"):
        ppo.learn(5)
    assert "15/15" not in caplog.text and "steps" not in capsys.readouterr().err
