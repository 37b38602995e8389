"""APPO beside PPO on runners of uneven speed, and APPO's returns. Merges the figures into results/appo.json."""

import argparse
import json
import time
from pathlib import Path

import gymnasium
import numpy as np

import tfrl

RUNNERS = 8
SETTINGS = {"num_env_runners": RUNNERS, "num_envs": 1, "rollout_fragment_length": 64, "seed": 0}
SETTINGS |= {"num_epochs": 5, "minibatch_size": 128, "lr": 1e-3}
TASKS = {
    "CartPole-v1, preset": lambda seed: tfrl.APPO.from_preset("CartPole-v1", seed=seed),
    "CartPole-v1, IMPALA": lambda seed: tfrl.APPO("CartPole-v1", clip_param=None, total_steps=150_000, seed=seed),
    "CartPole-v1, defaults": lambda seed: tfrl.APPO("CartPole-v1", seed=seed),
    "Acrobot-v1, defaults": lambda seed: tfrl.APPO("Acrobot-v1", seed=seed),
}


class Sleepy(gymnasium.Wrapper):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.seconds = 0.0

    def step(self, action: int) -> tuple:
        time.sleep(self.seconds)
        return self.env.step(action)


def rate(name: str, seconds: float) -> dict[str, float]:
    """Runner i sleeps for the i-th of eight even steps from 1 to 20 ms."""

    def slow_down(runner: object) -> None:
        runner.envs.envs[0].seconds = np.linspace(0.001, 0.02, RUNNERS)[runner.policy.runner_index]

    with getattr(tfrl, name)(Sleepy, **SETTINGS) as algorithm:
        algorithm.env_runner_group.foreach_env_runner(slow_down)
        algorithm.learn(12 * 64 * RUNNERS, progress=False)
        steps, began, lag = algorithm.env_steps, time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            lag = max(lag, algorithm.train()["env_runners"].get("policy_lag_max", 0))
        return {"steps_per_s": round((algorithm.env_steps - steps) / (time.perf_counter() - began)), "lag": lag}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["speed", "returns"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="for returns")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "appo.json")
    args = parser.parse_args()
    found: dict[str, object] = {}
    if args.experiment == "speed":
        found = {name: rate(name, 20) for name in ("PPO", "APPO")}
    for title in args.tasks if args.experiment == "returns" else ():
        found[title] = returns = []
        for seed in args.seeds:
            with TASKS[title](seed) as appo:
                returns.append(round(appo.learn(progress=False).evaluate(20).mean_return, 1))
            print(title, returns, flush=True)
    print(found)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    results.setdefault(args.experiment, {}).update(found)
    args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
