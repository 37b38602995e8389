"""What the contestants that learn from logs share: how their updates are timed, and how their policies are judged."""

import time
from collections.abc import Callable

import gymnasium
import numpy as np

from contestants.stopwatch import Job

_WARM_UP = 100  # Updates, which include compiling.

Act = Callable[[np.ndarray], np.ndarray]  # Greedy actions for a batch of observations.
Start = Callable[[int], tuple[Callable[[int], object], Act]]  # A seed -> (what makes n more updates, an `Act`).


def run(job: Job, start: Start) -> dict[str, float | list[float]]:
    if job["task"] == "speed":
        learn, _ = start(0)
        learn(_WARM_UP)
        began = time.perf_counter()
        learn(job["updates"])
        return {"steps_per_s": job["updates"] / (time.perf_counter() - began)}
    returns = []
    for learn, act in map(start, range(job["seeds"])):
        learn(job["updates"])
        returns.append(mean_return(act, job["env"]))
    return {"returns": returns}


def mean_return(act: Act, env: str, gamma: float = 1.0, episodes: int = 30, **env_config: int) -> float:
    """Over the same first states for everybody."""
    envs = [gymnasium.make(env, **env_config) for _ in range(episodes)]
    obs = np.stack([each.reset(seed=1000 + index)[0] for index, each in enumerate(envs)])
    returns, playing, discount = np.zeros(episodes), set(range(episodes)), 1.0
    while playing:
        actions = act(obs)
        for index in sorted(playing):
            obs[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            returns[index] += discount * reward
            playing -= {index} if terminated or truncated else set()
        discount *= gamma
    return float(returns.mean())
