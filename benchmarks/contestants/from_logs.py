"""What the contestants that learn from logs share: how their updates are timed, and how their policies are judged."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from contestants.stopwatch import Job

EPISODES = 50
_WARM_UP = 100  # Updates, which include compiling.


def run(job: Job, learn: Callable[[int], object], act: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    """`learn(n)` makes n more updates, and `act` gives the greedy actions for a batch of observations."""
    if job["task"] == "speed":
        learn(_WARM_UP)
        start = time.perf_counter()
        learn(job["updates"])
        return {"steps_per_s": job["updates"] / (time.perf_counter() - start)}
    learn(job["updates"])
    return {"return": mean_return(act, job["env"])}


def mean_return(act: Callable[[np.ndarray], np.ndarray], env: str, gamma: float = 1.0) -> float:
    """Over the same first states for everybody."""
    envs = gymnasium.make_vec(env, EPISODES, vectorization_mode="sync").envs
    obs = np.stack([each.reset(seed=1000 + index)[0] for index, each in enumerate(envs)])
    returns, playing, discount = np.zeros(EPISODES), set(range(EPISODES)), 1.0
    while playing:
        actions = act(obs)
        for index in sorted(playing):
            obs[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            returns[index] += discount * reward
            playing -= {index} if terminated or truncated else set()
        discount *= gamma
    return float(returns.mean())
