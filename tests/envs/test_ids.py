"""Ids of PettingZoo's registry and of ale-py's games."""

import subprocess
import sys

import gymnasium
import numpy as np
import pettingzoo
import pytest
from games import Cues
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from probes import TINY

import tfrl
from tfrl.envs.ids import is_atari
from tfrl.envs.making import make_any_envs
from tfrl.training.presets import find_preset

SMALL = {"model": TINY, "num_envs": 2, "rollout_fragment_length": 8, "compile": "graph", "seed": 0}


def made(env, **env_config):
    return make_any_envs(tfrl.Config(env=env, env_config=env_config), 1, False)


@pytest.mark.filterwarnings("error:.*registry:DeprecationWarning")
@pytest.mark.parametrize(
    ("env_id", "kind"),
    [
        ("classic/tictactoe-v3", pettingzoo.AECEnv),
        ("classic/connect_four_v3", pettingzoo.AECEnv),
        ("classic/rps-v2", pettingzoo.ParallelEnv),
        ("mpe/simple_adversary-v3", pettingzoo.ParallelEnv),
    ],
)
def test_a_game_is_made_in_parallel_form_if_it_has_one(env_id, kind):
    assert isinstance(made(env_id).envs[0], kind)


def test_a_game_of_ones_own_takes_its_settings_and_resumes_by_its_id(monkeypatch, tmp_path):
    spec = pettingzoo.EnvSpec("mine/cues-v0", Cues, {"delay": 2, "hidden": 1.0})
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    with tfrl.PPO("games:mine/cues-v0", env_config={"hidden": 5.0}, **SMALL) as ppo:
        ppo.save(tmp_path / "saved")
    with tfrl.load(tmp_path / "saved") as resumed:
        assert [resumed.env_runner_group.call_envs(name) for name in ("delay", "hidden")] == [[2, 2], [5, 5]]


@pytest.mark.parametrize(
    ("env_id", "env_config", "message"),
    [
        ("classic/tictacto-v3", {}, "Did you mean 'classic/tictactoe-v3'"),
        ("classic/tictactoe-v1", {}, "Did you mean 'classic/tictactoe-v3'"),
        ("classic/tictactoe-v3", {"size": 4}, "env_config does not suit classic/tictactoe-v3.*size"),
    ],
)
def test_a_wrong_game_or_setting_is_named(env_id, env_config, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        made(env_id, **env_config)


@pytest.mark.parametrize(
    ("env", "preset"),
    [
        ("classic/tictactoe-v3", "tictactoe_v3"),
        ("pettingzoo.classic.tictactoe_v3:env", "tictactoe_v3"),
        ("mpe/simple_spread-v4", "simple_spread_v4"),
        ("Breakout-v4", "Atari"),
    ],
)
def test_each_name_of_a_game_finds_its_preset(env, preset):
    assert find_preset(tfrl.PPO, env) == find_preset(tfrl.PPO, preset) | {"env": env}


def own_game(monkeypatch, max_episode_steps=None, **kwargs):
    spec = EnvSpec("Mine-v0", "ale_py.env:AtariEnv", max_episode_steps=max_episode_steps, kwargs=kwargs)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


def test_an_atari_id_of_ones_own_is_the_game_that_was_registered(monkeypatch):
    env_id = own_game(monkeypatch, 7, game="breakout", obs_type="ram", mode=4, frameskip=2)
    envs, reference = made(env_id), gymnasium.make(env_id)
    np.testing.assert_array_equal(envs.reset(3)[0], reference.reset(seed=3)[0])
    for count in range(1, 8):
        step = envs.step(np.ones(1, int))
        np.testing.assert_array_equal(step.new_obs[0], reference.step(1)[0])
        assert step.truncateds[0] == (count == 7)


@pytest.mark.parametrize(
    "asked", [{"mode": 0}, {"difficulty": 1}, {"obs_type": "grayscale"}, {"frameskip": 1}, {"max_episode_steps": 9}]
)
def test_any_setting_that_the_preprocessing_would_replace_turns_it_off(asked, monkeypatch):
    assert is_atari(own_game(monkeypatch, game="pong", full_action_space=True))
    assert not is_atari(own_game(monkeypatch, game="pong", **asked))


def test_an_older_atari_id_is_like_the_newer_and_changes_no_other_vector_env():
    before = dict(VectorEnv.metadata)
    assert all(map(is_atari, ["Breakout-v0", "ale_py:Breakout-v4", "PongNoFrameskip-v4", "ALE/Breakout-v5"]))
    with tfrl.PPO("Breakout-v4", **SMALL | {"model": {"conv_filters": [[2, 8, 8]], "post_fcnet_hiddens": [4]}}) as ppo:
        assert (ppo.config.clip_rewards, ppo.policy.observation_space.shape) == (True, (4, 84, 84))
    assert VectorEnv.metadata == before


@pytest.mark.slow
def test_these_ids_need_no_import():
    program = """
import tfrl
from tfrl.envs.making import make_any_envs
for env in ("classic/tictactoe-v3", "mpe/simple-v3", "Breakout-v4"):
    make_any_envs(tfrl.Config(env=env), 1, False).close()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
