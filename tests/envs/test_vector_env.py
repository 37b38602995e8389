"""A user's own `VectorEnv`."""

import functools

import numpy as np
import psutil
import pytest
from faulty_envs import Faulty
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from probes import Counter

import tfrl
from tfrl.envs.making import make_envs


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", [RecordEpisodeStatistics, DictInfoToList])
def test_the_last_observation_and_info_are_kept_under_wrappers(mode, wrapper):
    envs = make_envs(tfrl.Config(env=wrapper(SyncVectorEnv([lambda: Counter([2])], autoreset_mode=mode))), 1, False)
    assert envs.reset(0).tolist() == [[0]]
    *_, last = [envs.step(np.zeros(1, int)) for _ in range(2)]
    assert (last.new_obs.tolist(), last.terminateds.tolist(), last.infos[0]["step"]) == ([[2]], [True], 2)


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
        ((pid, _, _),) = envs.call("whereabouts")
        orders.write_text(order)
        with pytest.raises(tfrl.TfrlError, match=message):
            envs.step(np.zeros(1, int))
        assert not psutil.pid_exists(pid)
    envs.close()
