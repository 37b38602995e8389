"""The contestant's side of a run: every library is timed and judged by this same code."""

import importlib.metadata
import json
import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

Job = dict[str, Any]
# Trains for at least that many more steps, waits for the work to end, and gives the lifetime step count.
Learn = Callable[[int], int]

EVALUATION_EPISODES = 20
EVALUATION_INTERVAL = 4_096
SOLVED_RETURN = 475


def read_job() -> Job:
    return json.loads(sys.argv[1])


def report(result: dict[str, Any], packages: list[str]) -> None:
    """Hands the result to the launcher, as the last line of output."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, otherwise KiB
    peak_mb = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
    versions = {package: importlib.metadata.version(package) for package in packages}
    print("\n" + json.dumps({**result, "peak_mb": peak_mb, "versions": versions}), flush=True)


def time_learning(job: Job, learn: Learn) -> dict[str, Any]:
    """Warms up, then times one call of `learn` that lasts about `job["seconds"]`."""
    settings = job["settings"]
    iteration = settings.get("num_envs", 1) * settings.get("rollout_fragment_length", 256)
    steps = learn(settings.get("learning_starts", 0 if job["peers"] else 1_000) + iteration)
    for _ in range(job["warm_up_iterations"] - 1):
        steps = learn(iteration)
    startup = time.time() - job["launched"]

    def timed(iterations: int) -> tuple[int, float]:
        nonlocal steps
        before, start = steps, time.perf_counter()
        steps = learn(iterations * iteration)
        return steps - before, time.perf_counter() - start

    # Short calls only size the long one, in which the fixed cost of a call no longer counts.
    count, seconds = timed(1)
    while seconds < job["seconds"] / 20:
        count, seconds = timed(3 * math.ceil(count / iteration))
    if seconds < job["seconds"] * 2 / 3:
        count, seconds = timed(math.ceil(count / iteration * job["seconds"] / seconds))
    return {"steps_per_s": count / seconds, "steps": count, "startup_s": startup}


def time_solving(job: Job, learn: Learn, act: Callable[[Any], Any], limit: int) -> dict[str, Any]:
    """Seconds from process start until `act` solves Gymnasium's CartPole; None if `limit` steps do not."""
    steps = 0
    while steps < limit:
        steps = learn(EVALUATION_INTERVAL)
        if _mean_return(act, seed=steps) >= SOLVED_RETURN:
            return {"solved_s": time.time() - job["launched"], "steps": steps}
    return {"solved_s": None, "steps": steps}


def _mean_return(act: Callable[[Any], Any], seed: int) -> float:
    envs = gymnasium.make_vec("CartPole-v1", EVALUATION_EPISODES)
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(EVALUATION_EPISODES), np.ones(EVALUATION_EPISODES, bool)
    while playing.any():  # Only each environment's first episode counts, so short ones are not favoured.
        obs, rewards, terminateds, truncateds, _ = envs.step(act(obs))
        returns += rewards * playing
        playing &= ~(terminateds | truncateds)
    return float(returns.mean())
