"""What would end a run late, wrongly or never is named early."""

import functools
import json
import os
import resource
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from probes import TINY, Counter, box

import tfrl
from tfrl import memory
from tfrl.codec.codec import Codec
from tfrl.training import evaluation
from tfrl.training.diagnostics import ValueWatch
from tfrl.training.reporting import LogFolder

SMALL = {"model": TINY, "compile": "eager", "seed": 0}
PPO = SMALL | {"num_epochs": 1, "rollout_fragment_length": 4}
DQN = SMALL | {"learning_starts": 0, "train_batch_size": 4, "training_intensity": 1.0}
DQN |= {"min_sample_timesteps_per_reporting": 0, "rollout_fragment_length": 4, "n_step": 1}


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("PPO", {"num_envs": 10**7}, "num_envs=10,000,000"),
        ("DQN", {"num_envs": 10**7}, "num_envs=10,000,000"),
        ("VPG", {"num_envs": 10**5, "gym_env_vectorize_mode": "async"}, "num_envs=100,000"),
        ("PPO", {"env": "tfrl/CartPole-v1", "num_envs": 10**7}, "num_envs=10,000,000"),
        ("PPO", {"rollout_fragment_length": 10**10}, "rollout_fragment_length=10,000,000,000"),
        ("DQN", {"train_batch_size": 10**10}, "train_batch_size"),
        ("DQN", {"n_step": 10**10}, "n_step"),
        ("PPO", {"model": {"fcnet_hiddens": [10**9]}}, r"fcnet_hiddens=\[1000000000\]"),
        ("DQN", {"model": {"fcnet_hiddens": [10**6, 10**6]}}, "fcnet_hiddens"),
        ("PPO", {"model": {"use_lstm": True, "lstm_cell_size": 10**6}}, "lstm_cell_size"),
        ("PPO", {"model": {"conv_filters": [[8, 10**6, 1]]}}, "conv_filters"),
        ("PPO", {"exploration_config": {"type": "RE3", "memory_size": 10**10}}, "memory_size"),
    ],
    ids=str,
)
def test_an_absurd_size_is_refused_with_its_size(monkeypatch, name, settings, named):
    monkeypatch.setattr(memory, "machine_memory", lambda: (64e9, 64e9))
    with pytest.raises(tfrl.ConfigError, match=rf"{named}.* is too large.* [\d,.]+ GB"):
        getattr(tfrl, name)(**{"env": "CartPole-v1"} | settings)


class Wild(Counter):
    """Its sixth step has the given observation and reward."""

    def __init__(self, obs=0.0, reward=1.0, high=1.0):
        super().__init__(lengths=[100])
        self.observation_space, self.wild = box(1, low=-high, high=high), (obs, reward)

    def step(self, action):
        *_, terminated, truncated, info = super().step(action)
        obs, reward = self.wild if len(self.actions) == 6 else (0.0, 1.0)
        return np.float32([obs]), reward, terminated, truncated, info


@pytest.mark.medium
@pytest.mark.parametrize(
    ("wild", "settings", "message"),
    [
        ({"obs": 1e30}, {}, r"observation has 1e\+30"),
        ({"obs": -1e30}, {"normalize_observations": True, "n_step": 3}, r"observation has -1e\+30"),
        ({"obs": 1e30, "high": np.inf}, {}, r"observation has 1e\+30"),
        ({"obs": 1e7}, {}, r"observation has 1e\+07"),  # It would flatten the statistics.
        ({"reward": 1e30}, {}, r"reward has a size of 1e\+30"),
    ],
)
def test_a_wild_value_is_named_and_never_kept(wild, settings, message):
    dqn = tfrl.DQN(Wild(**wild), **DQN | settings)
    with pytest.raises(tfrl.DataError, match=message):
        dqn.learn(8, progress=False)
    rows = dqn.learn(8, progress=False).replay.rows()
    assert dqn.env_steps == 12 and max(np.abs(rows[name]).max() for name in ("obs", "new_obs", "rewards")) <= 3
    assert dqn.policy.get_state()["obs_moments/0/mean"] == 0


def test_a_value_that_only_strays_trains_on():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*observation has")
        tfrl.DQN(Wild(50.0), **DQN).learn(8, progress=False)
        tfrl.DQN(Wild(1e7, high=np.inf), **DQN).learn(8, progress=False)


def test_a_spike_is_refused_without_a_normaliser_too():
    with pytest.raises(tfrl.DataError, match=r"has 1e\+07"):
        tfrl.DQN(Wild(1e7), **DQN, normalize_observations=False).learn(8, progress=False)


def test_values_that_all_lie_beyond_their_bounds_are_standardised_as_they_are():
    env = gymnasium.wrappers.TransformObservation(Counter([4]), lambda obs: 1e6 + 1e5 * obs, box(1))
    with pytest.warns(RuntimeWarning, match="far outside"):
        state = tfrl.DQN(env, **DQN).learn(8, progress=False).policy.get_state()
    assert state["obs_moments/0/mean"] == pytest.approx([1.15e6])


@pytest.mark.parametrize(
    ("reward", "terminated", "stats", "diverges"),
    [
        (1, False, {"q_mean": 150}, False),
        (1, False, {"q_mean": 300}, True),
        (1, False, {"q_mean": -300}, True),
        (-1, False, {"q_mean": -150}, False),
        (1, True, {"q_mean": 20}, True),
        (0, False, {"q_mean": 1}, False),
        (0, False, {"q_mean": 300, "alpha": 1, "entropy": 3}, False),
        (0, False, {"q_mean": 300, "intrinsic_reward_mean": 3}, False),
    ],
)
def test_values_are_held_to_what_the_rewards_allow(reward, terminated, stats, diverges):
    watch = ValueWatch(0.99, Codec(box(1), box(1)))
    watch.note(
        {"rewards": np.float32([reward]), "discounts": np.float32([0.99]), "terminateds": np.array([terminated])}
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        watch.check(stats, 2)  # Not all of replay has been seen.
        assert not caught
        for _ in range(2):
            watch.check(stats, 1)
    assert len(caught) == diverges


def test_an_algorithm_warns_of_diverging_values():
    dqn = tfrl.DQN(Counter, **DQN | {"training_intensity": 4.0}, gamma=0.9)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        dqn.train()
    dqn.policy.model.set_weights([np.full_like(each, 30) for each in dqn.policy.model.get_weights()])
    with pytest.warns(RuntimeWarning, match=r"diverging.*range 0.0 to 10\. "):
        dqn.train()


# Evaluation.

ENDLESS = functools.partial(Counter, [10**9])
CLIFF = max(name for name in gymnasium.registry if name.startswith("CliffWalking-v"))


@pytest.mark.parametrize(
    "env",
    [ENDLESS, ENDLESS(), SyncVectorEnv([ENDLESS] * 2), CLIFF, lambda: gymnasium.make(CLIFF)],
    ids=["callable", "object", "vector", "id", "made"],
)
def test_evaluation_is_cut_where_there_is_no_time_limit(env, monkeypatch):
    monkeypatch.setattr(evaluation, "_LONGEST", 7)  # The cliff's goal is 13 steps away.
    vpg = tfrl.VPG(env, **SMALL)
    with pytest.warns(UserWarning, match="3 of 3 .* cut at 7 steps.* max_episode_steps"):
        assert vpg.evaluate(3).lengths == [7] * 3
    with warnings.catch_warnings(action="error"):
        assert vpg.evaluate(3, max_episode_steps=9).lengths == [9] * 3


def test_episodes_as_long_as_those_of_training_are_not_cut(monkeypatch):
    monkeypatch.setattr(evaluation, "_LONGEST", 7)
    vpg = tfrl.VPG(functools.partial(Counter, [20], end="truncated"), **SMALL)
    vpg.env_runner_group.sample(num_episodes=1)
    assert vpg.evaluate(2).returns == [20, 20]


def test_only_the_episodes_that_run_over_are_cut(monkeypatch):
    monkeypatch.setattr(evaluation, "_LONGEST", 4)
    vector = SyncVectorEnv([functools.partial(Counter, lengths) for lengths in ([2], [9], [4])])
    played = tfrl.VPG(vector, **SMALL).evaluate(6, max_episode_steps=4)
    assert sorted(played.lengths) == sorted(played.returns) == [2, 2, 4, 4, 4, 4]
    assert tfrl.VPG(lambda: gymnasium.wrappers.TimeLimit(ENDLESS(), 6), **SMALL).evaluate(1).lengths == [6]


@pytest.mark.slow
def test_a_tensor_environment_takes_a_limit_too():
    vpg = tfrl.VPG("tfrl/Pendulum-v1", model=TINY, compile="graph")
    assert [vpg.evaluate(1, max_episode_steps=limit).lengths for limit in (5, None)] == [[5], [200]]


# Environments.


@pytest.mark.medium
@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("wrapper", [RecordEpisodeStatistics, DictInfoToList])
def test_returns_are_whole_under_vector_wrappers(mode, wrapper):
    makers = [functools.partial(Counter, [length], [3 / length]) for length in (2, 3)]
    env = wrapper(SyncVectorEnv(makers, autoreset_mode=mode))
    ppo = tfrl.PPO(env, **PPO)
    fragment = ppo.env_runner_group.sample_fragment(num_steps=40)
    logged = ppo.metrics.peek("env_runners")
    assert logged["episode_return_min"] == logged["episode_return_max"] == 3
    assert wrapper is DictInfoToList or set(env.return_queue) == {3}
    ended = fragment["terminateds"]
    assert set(fragment["new_obs"][ended].ravel()) == {info["step"] for info in fragment["infos"][ended]} == {2, 3}


class OldReset(Counter):
    def reset(self):
        return super().reset()


@pytest.mark.parametrize("env", [OldReset, lambda: SyncVectorEnv([OldReset])], ids=["one", "vector"])
def test_a_reset_without_a_seed_gets_advice(env):
    with pytest.raises(tfrl.DataError, match=r"reset\(\) must take `seed`"):
        tfrl.PPO(env, **PPO).train()


# Logging.


def test_a_full_disk_is_a_warning_and_the_lines_follow_later(tmp_path):
    log, limits = LogFolder(str(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))  # The kernel now refuses longer files.
    try:
        with pytest.warns(RuntimeWarning, match="log_dir.*Training goes on") as caught:
            for step in range(300):
                log.write({"step": step}, step)
            log.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.close()
    assert len(caught) == 1
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [*range(300)]


def test_training_goes_on_with_nowhere_to_write(tmp_path, monkeypatch):
    ppo = tfrl.PPO(Counter, num_envs=1, log_dir=tmp_path, checkpoint_every=4, **PPO)
    limits, (reading, writing) = resource.getrlimit(resource.RLIMIT_FSIZE), os.pipe()
    os.close(reading)
    monkeypatch.setattr(sys, "stderr", open(writing, "w"))  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match="Training goes on") as caught:
            ppo.learn(8).close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        os.dup2(2, writing)
    assert ppo.env_steps == 8
    assert {str(each.message)[:15] for each in caught} >= {"Could not write", "Could not save "}
