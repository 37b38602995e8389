"""Trains one library with its own defaults until its greedy policy earns a set return. All have the same judge."""

import time
from collections.abc import Callable

import gymnasium
import numpy as np

from . import stopwatch

MakeEnv = Callable[[], gymnasium.Env]
Act = Callable[[np.ndarray], np.ndarray]  # From a batch of observations to greedy actions.
FIRST_SEED = 10_000


def with_tfrl(job: stopwatch.Job, make_env: MakeEnv) -> tuple[stopwatch.Learn, Act]:
    import tfrl

    algorithm = getattr(tfrl, job["algorithm"])(make_env, seed=job["seed"])
    return (
        lambda steps: algorithm.learn(steps, progress=False).env_steps,
        lambda obs: algorithm.policy.compute_actions(obs, explore=False)[0],
    )


def with_peer(job: stopwatch.Job, make_env: MakeEnv) -> tuple[stopwatch.Learn, Act]:
    import stable_baselines3 as library
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    if job["library"] == "sbx":
        import sbx as library
    if job["algorithm"] == "PPO":  # PyTorch is quicker so with networks this small.
        torch.set_num_threads(1)
    envs = VecNormalize(make_vec_env(make_env, 1, job["seed"]), norm_reward=not job["raw_rewards"])
    algorithm = getattr(library, job["algorithm"])("MlpPolicy", envs, seed=job["seed"])
    return (
        lambda steps: algorithm.learn(steps, reset_num_timesteps=False).num_timesteps,
        lambda obs: algorithm.predict(envs.normalize_obs(obs), deterministic=True)[0],
    )


def mean_return(envs: list[gymnasium.Env], act: Act) -> float:
    """Of one episode in each environment, from the same seeds each time."""
    obs = np.stack([env.reset(seed=FIRST_SEED + index)[0] for index, env in enumerate(envs)])
    total, playing = 0.0, set(range(len(envs)))
    while playing:
        actions = act(obs)
        for index in sorted(playing):
            obs[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total += float(reward)
            if terminated or truncated:
                playing.remove(index)
    return total / len(envs)


def make_env(name: str) -> gymnasium.Env:
    if name != "inventory":
        return gymnasium.make(name)
    from real_units import inventory

    return inventory.make()


def main() -> None:
    job = stopwatch.read_job()
    start, package = (with_tfrl, "tfrl") if job["library"] == "tfrl" else (with_peer, "stable-baselines3")
    learn, act = start(job, lambda: make_env(job["env"]))
    seconds, steps, earned, envs = time.time() - job["launched"], 0, -np.inf, []
    while earned < job["goal"] and seconds < job["limit"]:
        before = time.perf_counter()
        steps = int(learn(job["interval"]))
        seconds += time.perf_counter() - before  # Judging is the same work for all, and is not counted.
        envs = envs or [make_env(job["env"]) for _ in range(job["episodes"])]
        earned = mean_return(envs, act)
    result = {"seconds": seconds, "steps": steps, "return": earned, "reached": earned >= job["goal"]}
    stopwatch.report(result, [package, "gymnasium"])


if __name__ == "__main__":
    main()
