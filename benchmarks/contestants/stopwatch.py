"""The contestant's side of a run: every library is timed by this same code."""

import importlib.metadata
import json
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

Job = dict[str, Any]
# Trains for at least that many more steps, waits for the work to end, and gives the lifetime step count.
Learn = Callable[[int], int]

WAITING = "Waiting for a turn."


def read_job() -> Job:
    return json.loads(sys.argv[1])


def report(result: dict[str, Any], packages: list[str]) -> None:
    """Hands the result to the launcher, as the last line of output."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, otherwise KiB
    peak_mb = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
    versions = {package: importlib.metadata.version(package) for package in packages}
    print("\n" + json.dumps({**result, "peak_mb": peak_mb, "versions": versions}), flush=True)


def time_learning(job: Job, learn: Learn) -> dict[str, Any]:
    """Warms up. Then for each line of standard input, times a call of `learn` that lasts about `job["seconds"]`."""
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

    # Short calls only size the long ones, in which the fixed cost of a call no longer counts.
    count, seconds = timed(1)
    while seconds < job["seconds"] / 10:
        count, seconds = timed(3 * math.ceil(count / iteration))
    iterations, rates = math.ceil(count / iteration * job["seconds"] / seconds), []
    print(f"\n{WAITING}", flush=True)
    for _ in sys.stdin:
        count, seconds = timed(iterations)
        rates.append(count / seconds)
        print(f"\n{WAITING}", flush=True)
    return {"steps_per_s": statistics.median(rates), "rates": rates, "startup_s": startup}
