"""SAC with hindsight on FetchReach, in tfrl or in Stable-Baselines3, under the same settings and the same judge.

Policies are copied during training and judged afterwards, so that judging takes no time from the other library's run.
"""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from . import stopwatch

INTERVAL, EPISODES, GOAL = 1_000, 100, 0.95
# After each interval of training: a function from a batch of observations to greedy actions, as the policy is then.
Snapshots = Iterator[Callable[[dict[str, np.ndarray]], np.ndarray]]


def with_tfrl(settings: dict[str, Any], seed: int) -> Snapshots:
    import tfrl

    sac = tfrl.SAC(seed=seed, **settings)
    while sac.env_steps < settings["total_steps"]:
        weights = sac.learn(INTERVAL, progress=False).policy.get_weights()

        def act(obs: dict[str, np.ndarray], weights: dict[str, np.ndarray] = weights) -> np.ndarray:
            sac.policy.set_weights(weights)
            return sac.policy.compute_actions(obs, explore=False)[0]

        yield act


def with_sb3(settings: dict[str, Any], seed: int) -> Snapshots:
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    from .run_sb3 import off_policy_arguments

    torch.set_num_threads(1)
    envs = VecNormalize(make_vec_env(lambda: gymnasium.make(settings["env"]), 1, seed), norm_reward=False)
    sac = sb3.SAC(
        "MultiInputPolicy",
        envs,
        replay_buffer_class=sb3.HerReplayBuffer,
        policy_kwargs={"net_arch": settings["model"]["fcnet_hiddens"]},
        seed=seed,
        **off_policy_arguments(settings | {"training_intensity": int(settings["training_intensity"])}),
    )
    while sac.num_timesteps < settings["total_steps"]:
        sac.learn(INTERVAL, reset_num_timesteps=False)
        kept = copy.deepcopy((sac.policy.state_dict(), envs.obs_rms))

        def act(obs: dict[str, np.ndarray], kept: tuple[Any, Any] = kept) -> np.ndarray:
            sac.policy.load_state_dict(kept[0])
            envs.obs_rms = kept[1]
            return sac.predict(envs.normalize_obs(obs), deterministic=True)[0]

        yield act


def success_rate(envs: gymnasium.vector.VectorEnv, act: Callable[[Any], np.ndarray]) -> float:
    """The share of episodes that end at the goal. All of them last equally long."""
    successes = []
    for first in range(0, EPISODES, envs.num_envs):
        (obs, _), is_over = envs.reset(seed=10_000 + first), False
        while not is_over:
            obs, _, _, truncateds, info = envs.step(act(obs))
            is_over = truncateds.all()
        successes.append(info["is_success"])
    return float(np.mean(successes, dtype=float))


def main() -> None:
    job = stopwatch.read_job()
    train, package = (with_tfrl, "tensorflow") if job["library"] == "tfrl" else (with_sb3, "stable-baselines3")
    marks = [(act, time.time() - job["launched"], time.process_time()) for act in train(job["settings"], job["seed"])]
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(job["settings"]["env"])] * 10)
    curve: list[dict[str, float]] = []
    for number, (act, seconds, cpu_seconds) in enumerate(marks, 1):
        curve.append({"steps": number * INTERVAL, "seconds": round(seconds, 1), "cpu_seconds": round(cpu_seconds, 1)})
        if number == len(marks) or all(each.get("success", 0) < GOAL for each in curve):
            curve[-1]["success"] = success_rate(envs, act)
    stopwatch.report({"curve": curve}, [package, "gymnasium-robotics", "mujoco"])


if __name__ == "__main__":
    main()
