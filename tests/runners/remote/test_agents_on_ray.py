"""Several agents on real Ray actors."""

import functools
import os
import signal
import threading

import pettingzoo
import pytest
from games import NAMES, Cues, Turns, rows_of
from probes import TINY_LSTM, assert_identical
from ray_support import runner_pids

import tfrl

pytestmark = pytest.mark.slow


def test_rows_a_growing_pool_a_lost_runner_and_a_resume(tmp_path):
    pool, lock, rows, episodes = ["main"], threading.Lock(), [], []

    def mapping(agent, episode):
        with lock:  # It could not be sent to a runner.
            return "main" if agent == "a" else pool[episode // 2 % len(pool)]

    class Watch(tfrl.callbacks.Callback):
        def on_sample(self, algorithm, fragment):
            real = fragment["loss_mask"]
            columns = fragment["obs"]["observation"], fragment["actions"], fragment["rewards"]
            rows.extend((tuple(obs), *rest) for obs, *rest in zip(*(each[real] for each in columns), strict=True))

        def on_episode_end(self, algorithm, episode):
            episodes.append(episode)

    class Levels(Turns):
        def set_level(self, level):
            self.level = level

    def held(name):
        return ppo.env_runner_group.foreach_env_runner(lambda runner: runner.policies[name].get_weights())

    env = functools.partial(Levels, masks="info")
    settings = {"model": TINY_LSTM, "num_envs": 2, "rollout_fragment_length": 9, "num_epochs": 1, "compile": "graph"}
    settings |= {"centralized_critic": True, "normalize_observations": True, "seed": 0}
    with tfrl.PPO(env, policies=["main"], policy_mapping_fn=mapping, num_env_runners=2, **settings) as ppo:
        ppo.learn(72, callbacks=Watch(), progress=False)
        journals = ppo.env_runner_group.call_envs("journal")
        assert sorted(rows) == sorted(row[:3] for each in journals for agent in NAMES for row in rows_of(each, agent))
        assert {each.env_index for each in episodes} == {0, 1, 2, 3}
        assert ppo.env_steps == int(ppo.policy.timestep) == 72

        copied = ppo.add_policy("frozen", copy_of="main").get_weights()
        pool.append("frozen")
        ppo.env_runner_group.call_envs("set_level", 3)
        os.kill(runner_pids(ppo)[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="runner 1 died"):
            ppo.learn(144, callbacks=Watch(), progress=False)
        assert {each.env_index // 2 for each in episodes if "frozen" in each.policy_ids.values()} == {0, 1}
        assert ppo.env_runner_group.call_envs("level") == [3] * 4
        assert_identical(held("frozen"), [copied] * 2)
        assert_identical(held("main"), [ppo.policies["main"].get_weights()] * 2)
        ppo.save(tmp_path / "saved")
    with tfrl.load(tmp_path / "saved", env, policy_mapping_fn=mapping, num_env_runners=0) as resumed:
        assert_identical(resumed.policies["main"].get_state(), ppo.policies["main"].get_state())
        assert resumed.train()["env_runners"]["num_env_steps_sampled_lifetime"] == 216 + 18


def test_a_game_that_only_this_process_has_registered(monkeypatch):
    spec = pettingzoo.EnvSpec("mine/cues-v0", Cues, {"delay": 2})
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    with tfrl.PPO(spec.id, env_config={"hidden": 5.0}, num_env_runners=1, num_envs=1, compile="graph") as ppo:
        assert [ppo.env_runner_group.call_envs(name) for name in ("delay", "hidden")] == [[2], [5]]
