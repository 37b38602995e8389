"""Environments and probes for the tests on Ray. It loads no TensorFlow, so light actors can import it."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil


class Counter(gymnasium.Env):
    """Observes (steps so far, a random number) and pays 3 a step, for episodes of `length` steps.

    A file in `orders` gives it a fault: "fail" makes every step raise, and "hang" stops one environment.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=7, orders=None):
        self._length, self._orders = length, orders and Path(orders)

    def _observe(self):
        return np.float32([self._steps, self.np_random.normal(100, 10)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        if self._orders and (self._orders / "fail").exists():
            raise ZeroDivisionError("the simulator broke")
        if self._orders and (self._orders / f"hang-{os.getpid()}").exists():
            time.sleep(1000)
        self._steps += 1
        return self._observe(), 3.0, self._steps == self._length, False, {"pid": os.getpid()}


class Guest:
    """Something to host that starts quickly."""

    def pid(self):
        return os.getpid()

    def die(self):
        os._exit(1)


def runner_pids(algorithm):
    return algorithm.env_runner_group.foreach_env_runner(lambda runner: os.getpid())


def shard_pid(member):
    import ray

    return ray.get(member.actor.__ray_call__.remote(lambda host: os.getpid()))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, step=lambda: time.sleep(0.05), seconds=200):
    """Repeats `step` until `condition` holds."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        step()
