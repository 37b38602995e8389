"""Trains the algorithms with nothing set on tasks in real and in odd units, and rewrites a table of docs/results.md.

python benchmarks/defaults.py                    # everything: about an hour on one core
python benchmarks/defaults.py sac ppo/heating    # the runs whose names start like this
python benchmarks/defaults.py --report           # only the table, from the stored results

A classic task may take twice its preset's steps, on seeds 0 to 4, each with units of its own. The task without
velocities has `use_lstm`.
"""

import argparse
import functools
import json
import statistics
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from real_units import TASKS, InOtherUnits, score

import tfrl

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "defaults"
REWARD_SCALES = (1e-4, 1e4)
LOOKS = 4  # Evaluations of a classic task, evenly spaced over the steps that it is allowed.


class Run(NamedTuple):
    algorithm: str
    task: str
    steps: int
    goal: float | None = None  # Of a classic task, in its own rewards.

    @property
    def name(self) -> str:
        return f"{self.algorithm.lower()}/{self.task}"

    @property
    def file(self) -> Path:
        return RESULTS / f"{self.name.replace('/', '-')}.json"


REAL_STEPS = {"SAC": 20_000, "TD3": 20_000, "DDPG": 20_000, "PPO": 100_000, "DQN": 30_000}
REAL = [Run(algorithm, task, steps) for algorithm, steps in REAL_STEPS.items() for task in TASKS]
# Each has its preset's goal, and twice its steps.
CLASSIC = [
    Run("PPO", "CartPole-v1", 200_000, 475),
    Run("PPO", "Pendulum-v1", 400_000, -200),
    Run("PPO", "tfrl/CartPoleNoVelocity-v1", 400_000, 450),
    Run("VPG", "CartPole-v1", 1_000_000, 250),
    Run("DQN", "CartPole-v1", 200_000, 475),
    Run("DQN", "Acrobot-v1", 200_000, -90),
    *(Run(algorithm, "Pendulum-v1", 40_000, -175) for algorithm in ("DDPG", "TD3", "SAC")),
]


def train_real(run: Run, seed: int) -> dict[str, float]:
    """The final policy's score on the task's fixed episodes."""
    task, is_discrete = TASKS[run.task], run.algorithm == "DQN"
    with getattr(tfrl, run.algorithm)(task.make_discrete if is_discrete else task.make, seed=seed) as algorithm:
        policy = algorithm.learn(run.steps, progress=False).policy

    def controller(observations: np.ndarray) -> np.ndarray:
        actions = policy.compute_actions(observations, explore=False)[0]
        return task.to_continuous(actions) if is_discrete else actions

    return {"seed": seed, "steps": algorithm.env_steps, "return": score(task, controller)}


def train_classic(run: Run, seed: int) -> dict[str, float]:
    """The first evaluation that reaches the goal, or else the last. Each seed has units of its own."""
    assert run.goal is not None
    scale = REWARD_SCALES[seed % 2]
    make = InOtherUnits(functools.partial(gymnasium.make, run.task), reward_scale=scale, seed=seed)
    memory = {"model": {"use_lstm": True}} if "NoVelocity" in run.task else {}
    with getattr(tfrl, run.algorithm)(make, seed=seed, **memory) as algorithm:
        for look in range(1, LOOKS + 1):
            algorithm.learn(max(run.steps * look // LOOKS - algorithm.env_steps, 0), progress=False)
            if (mean := algorithm.evaluate(100, seed=10_000).mean_return / scale) >= run.goal:
                break
    return {"seed": seed, "steps": algorithm.env_steps, "return": mean}


def real_table() -> list[str]:
    def cell(value: float) -> str:
        return f"{value:,.0f}" if abs(value) > 100 else f"{value:.2f}"

    lines = [f"| | Steps | {' | '.join(TASKS)} |", f"|---|--:|{'--:|' * len(TASKS)}"]
    for label, controller in (
        ("The optimum", lambda task: task.optimal()),
        ("A textbook rule", lambda task: task.rule),
    ):
        lines.append(f"| {label} | | {' | '.join(cell(score(task, controller(task))) for task in TASKS.values())} |")
    for algorithm, steps in REAL_STEPS.items():
        files = [Run(algorithm, task, steps).file for task in TASKS]
        means = [statistics.fmean(each["return"] for each in json.loads(file.read_text())) for file in files]
        lines.append(f"| {algorithm} | {steps // 1000}k | {' | '.join(map(cell, means))} |")
    return lines


def classic_table() -> list[str]:
    lines = ["| Algorithm | Task | Goal | Steps allowed | Thousands of steps that each seed took |"]
    lines.append("|---|---|--:|--:|---|")
    for run in CLASSIC:
        seeds = json.loads(run.file.read_text())
        took = [f"{s['steps'] / 1000:.0f}" if s["return"] >= run.goal else f"missed ({s['return']:.0f})" for s in seeds]
        lines.append(f"| {run.algorithm} | {run.task} | {run.goal:g} | {run.steps // 1000:,}k | {', '.join(took)} |")
    return lines


def report() -> None:
    page = ROOT / "docs" / "results.md"
    for marker, lines in (("<!-- real units -->", real_table()), ("<!-- odd units -->", classic_table())):
        before, _, after = page.read_text().split(marker)
        page.write_text("\n".join([before + marker, *lines, marker + after]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--report", action="store_true", help="train nothing")
    arguments = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for run in (
        [] if arguments.report else [run for run in REAL + CLASSIC if run.name.startswith(tuple(arguments.names))]
    ):
        train, seeds = (train_real, 3) if run.goal is None else (train_classic, 5)
        results = [train(run, seed) for seed in range(seeds)]
        run.file.write_text(json.dumps(results) + "\n")
        print(run.name, results, flush=True)
    if all(run.file.exists() for run in REAL + CLASSIC):
        report()


if __name__ == "__main__":
    main()
