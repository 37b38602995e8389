"""Environments in subprocesses that raise, die or hang."""

import functools
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from faulty_envs import Faulty
from probes import TINY

import tfrl

pytestmark = pytest.mark.slow

SMALL = {"model": TINY, "rollout_fragment_length": 4, "num_epochs": 1, "compile": "eager", "sample_timeout_s": 3}
FAULTS = [
    ("raise", KeyError, r"raised KeyError\('the arm fell off'\) in step"),
    ("odd", tfrl.TfrlError, "raised Odd.*the arm fell off"),
    ("die", tfrl.TfrlError, "died in step.*SIGKILL"),
    ("hang", tfrl.TfrlError, "hung in step.*sample_timeout_s=3"),
]


def pids(algorithm):
    return {pid for pid, _, _ in algorithm.env_runner_group.call_envs("whereabouts")}


def test_each_fault_is_named_and_the_next_learn_has_new_environments(tmp_path):
    orders = tmp_path / "orders"
    with tfrl.PPO(functools.partial(Faulty, orders), num_envs=2, gym_env_vectorize_mode="async", **SMALL) as ppo:
        assert [each[1:] for each in ppo.env_runner_group.call_envs("whereabouts")] == [("true", False)] * 2
        assert "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ
        for name, value in (("rewards", [2.0]), ("lengths", [2]), ("rewards", [3.0])):
            ppo.env_runner_group.call_envs("set_wrapper_attr", name, value)
        for turn, (order, kind, message) in enumerate(FAULTS, 1):
            before = pids(ppo)
            orders.write_text(order)
            with pytest.raises(kind, match=message) as caught:
                ppo.learn(8, progress=False)
            assert isinstance(caught.value, tfrl.TfrlError) and not any(map(psutil.pid_exists, before))
            assert order in ("die", "hang") or "faulty_envs.py" in caught.value.__notes__[0]
            sent = pickle.loads(pickle.dumps(caught.value))  # As from a Ray runner.
            assert isinstance(sent, kind) and str(sent) == str(caught.value)
            assert ppo.learn(8, progress=False).env_steps == 8 * turn
            assert [ppo.env_runner_group.call_envs(name) for name in ("rewards", "lengths")] == [[[3]] * 2, [[2]] * 2]
        last = pids(ppo)
        with pytest.raises(tfrl.ConfigError, match="no method 'absent'"):
            ppo.env_runner_group.call_envs("absent")
        assert pids(ppo) == last
        psutil.Process(min(last)).suspend()
    assert not any(map(psutil.pid_exists, last))


PROGRAM = """
import functools, os, pathlib, signal, sys, threading, time
import numpy as np, tfrl
from faulty_envs import Faulty
from tfrl.envs.making import make_envs

orders = pathlib.Path(sys.argv[1])
envs = make_envs(tfrl.Config(env=functools.partial(Faulty, orders)), 1, True)
envs.reset(0)
print(envs.call("whereabouts")[0][0], flush=True)
orders.write_text("hang")
threading.Thread(target=envs.step, args=[np.zeros(1, int)], daemon=True).start()
while orders.exists():
    time.sleep(0.05)
if sys.argv[2] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_environment_that_hangs_does_not_outlive_the_program(tmp_path):
    programs = []
    for end in ("exits", "killed"):
        (tmp_path / end).mkdir()
        command = [sys.executable, "-c", PROGRAM, tmp_path / end / "orders", end]
        programs.append(subprocess.Popen(command, cwd=Path(__file__).parents[1] / "support", stdout=subprocess.PIPE))
    for program, status in zip(programs, (0, -9), strict=True):
        pid = int(program.stdout.readline())
        assert program.wait(120) == status
        for _ in range(1200):
            time.sleep(0.1 * is_running(pid))
        assert not is_running(pid)
        program.stdout.close()
