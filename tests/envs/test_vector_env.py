"""A user's own `VectorEnv`."""

import functools

import numpy as np
import psutil
import pytest
from faulty_envs import Faulty
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from probes import Counter, box

import tfrl
from tfrl.envs.making import make_envs


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", [RecordEpisodeStatistics, DictInfoToList])
def test_the_last_observation_and_info_are_kept_under_wrappers(mode, wrapper):
    envs = make_envs(tfrl.Config(env=wrapper(SyncVectorEnv([lambda: Counter([2])], autoreset_mode=mode))), 1, False)
    assert envs.reset(0).tolist() == [[0]]
    *_, last = [envs.step(np.zeros(1, int)) for _ in range(2)]
    assert (last.new_obs.tolist(), last.terminateds.tolist(), last.infos[0]["step"]) == ([[2]], [True], 2)


class Homemade(VectorEnv):
    """Two episodes of 5 steps at a time, from random starts, with no metadata. An observation gains 1 at each step."""

    num_envs, single_observation_space, single_action_space = 2, box(1, low=0, high=6), spaces.Discrete(2)

    def __init__(self, at_once, pay=1.0, spread=1.0, truncates=False, info=lambda final: {}):
        self.at_once, self.pay, self.spread, self.truncates, self.info = at_once, pay, spread, truncates, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.start = 0, self.spread * self.np_random.random((2, 1), np.float32)
        return self.start, {}

    def step(self, actions):
        if self.steps == 5:
            return self.reset()[0], np.zeros(2), np.zeros(2, bool), np.zeros(2, bool), {}
        self.steps += 1
        obs, ended, info = self.start + self.steps, np.full(2, self.steps == 5), {}
        if self.steps == 5 and self.at_once:
            info, obs = self.info(obs), self.reset()[0]
        return obs, np.where(ended, 1, self.pay), ended & (not self.truncates), ended & self.truncates, info


def lengths_and_gains(env):
    """Over 30 steps: the lengths that episodes had, and by how much a real step moved the observation."""
    envs, ages, lengths, gains = make_envs(tfrl.Config(env=env), 2, False), np.zeros(2, int), set(), set()
    obs = envs.reset(0)
    for _ in range(30):
        step = envs.step(np.zeros(2, int))
        valid, ended = np.ones(2, bool) if step.valid is None else step.valid, step.terminateds | step.truncateds
        gains.update((step.new_obs - obs)[valid, 0].round().tolist())
        lengths.update((ages + valid)[ended].tolist())
        obs, ages = step.obs, (ages + valid) * ~ended
    return lengths, gains


@pytest.mark.parametrize(
    "info",
    [
        lambda final: {"final_obs": final},
        lambda final: {"final_observation": final, "final_info": np.array([{}, {}])},
        lambda final: [{"terminal_observation": each} for each in final],
    ],
)
def test_a_last_observation_in_info_shows_that_it_resets_at_once(info):
    assert lengths_and_gains(Homemade(True, truncates=True, info=info)) == ({5}, {1})


def test_spaces_may_be_those_of_one_environment_as_in_supersuit():
    members = {name: vars(Homemade)[name] for name in ("num_envs", "__init__", "step")}
    members |= {"observation_space": box(1, low=0, high=6), "action_space": spaces.Discrete(2)}

    def reset(self, seed=None):
        self.steps, self.start = 0, np.zeros((2, 1), np.float32)
        return self.start, [{}, {}]

    kind = type("Suit", (VectorEnv,), members | {"reset": reset})
    assert lengths_and_gains(kind(True, info=lambda final: {"final_obs": final})) == ({5}, {1})


@pytest.mark.parametrize(("pay", "spread"), [(1, 1), (0, 1), (0, 0)])
def test_with_no_sign_of_its_mode_it_resets_in_the_next_step_or_is_refused(pay, spread, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.SAME_STEP)  # As ale-py leaves it.
    assert lengths_and_gains(Homemade(False, pay, spread)) == ({5}, {1})
    with pytest.raises(tfrl.DataError, match=r"declares no autoreset mode.*SAME_STEP.*final_obs"):
        lengths_and_gains(Homemade(True, pay, spread))


def test_only_a_truncation_needs_the_last_observation():
    class Declared(Homemade):
        metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    assert lengths_and_gains(Declared(True))[0] == {5}
    with pytest.raises(tfrl.DataError, match=r'Give it as info\["final_obs"\]'):
        lengths_and_gains(Declared(True, truncates=True))


def test_a_member_is_found_in_each_environment_or_on_the_whole():
    envs = make_envs(tfrl.Config(env=SyncVectorEnv([lambda: Counter([2]), lambda: Counter([5])])), 2, False)
    assert [envs.has(name) for name in ("lengths", "num_envs", "absent")] == [True, True, False]
    assert (envs.call("lengths"), envs.call("num_envs")) == ([[2], [5]], [2, 2])
    with pytest.raises(tfrl.ConfigError, match="no method 'absent'"):
        envs.call("absent")


def test_a_reset_that_takes_no_seed_gets_advice():
    class OldReset(Counter):
        def reset(self):
            return super().reset()

    with pytest.raises(tfrl.DataError, match=r"reset\(\) must take `seed`"):
        make_envs(tfrl.Config(env=SyncVectorEnv([OldReset])), 1, False).reset(0)


@pytest.mark.slow
def test_a_users_own_async_vector_env_is_replaced_too(tmp_path):
    orders = tmp_path / "orders"

    def make():
        return AsyncVectorEnv([functools.partial(Faulty, orders)], context="spawn")

    envs = make_envs(tfrl.Config(env=make, sample_timeout_s=3), 1, False)
    for order, message in (("die", "died in step"), ("hang", "hung in step")):
        envs.reset(0)
        assert envs.call("rewards") == [(1.0,) if order == "die" else (3.0,)]
        envs.call("set_wrapper_attr", "rewards", (3.0,))
        ((pid, _, _),) = envs.call("whereabouts")
        orders.write_text(order)
        with pytest.raises(tfrl.TfrlError, match=message):
            envs.step(np.zeros(1, int))
        assert not psutil.pid_exists(pid)
    envs.close()
