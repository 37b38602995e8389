"""What each algorithm earns from few steps, with nothing set. Rewrites a table and a chart of docs/results.md.

python benchmarks/few_steps.py FlashSAC SAC      # about two hours of one core
python benchmarks/few_steps.py CrossQ --seeds 0  # SBX's: run it where sbx-rl is installed
python benchmarks/few_steps.py                   # only the table and the chart, from the stored results

The MuJoCo tasks need the `mujoco` extra. Minutes are CPU time, so keep a run to one thread.

CrossQ has SBX's defaults, and is stopped at the first look after 8 minutes. For scale, published means on
HalfCheetah-v4 after 25,000 and 50,000 steps are 3,562 and 6,345 for CrossQ, and about 1,500 and 4,212 for SAC, with
larger networks than our default. On a shared machine an update of FlashSAC takes from 10 to 22 ms of one core, so the
minutes differ between seeds.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
from real_units import TASKS, Controller, score

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "few_steps"
STEPS = {"HalfCheetah-v5": 50_000, "Walker2d-v5": 50_000, "inventory": 10_000}
OF_SBX = ("CrossQ",)
LOOKS, EPISODES = 10, 10

Learner = tuple[Callable[[int], object], Controller]  # Learns up to a step; acts greedily.


def ours(name: str, make: Callable[[], gymnasium.Env], seed: int) -> Learner:
    import tfrl

    algorithm = getattr(tfrl, name)(make, seed=seed)
    return (
        lambda step: algorithm.learn(step - algorithm.env_steps, progress=False),
        lambda observations: algorithm.policy.compute_actions(observations, explore=False)[0],
    )


def theirs(name: str, make: Callable[[], gymnasium.Env], seed: int) -> Learner:
    import sbx

    algorithm = getattr(sbx, name)("MlpPolicy", make(), seed=seed)
    return (
        lambda step: algorithm.learn(step - algorithm.num_timesteps, reset_num_timesteps=False),
        lambda observations: algorithm.predict(observations, deterministic=True)[0],
    )


def mean_return(task: str, controller: Controller) -> float:
    if task in TASKS:
        return score(TASKS[task], controller)
    envs = gymnasium.make_vec(task, EPISODES, vectorization_mode="sync")
    observations, totals, running = envs.reset(seed=10_000)[0], np.zeros(EPISODES), np.ones(EPISODES, bool)
    while running.any():
        observations, rewards, terminated, truncated, _ = envs.step(controller(observations))
        totals += rewards * running
        running &= ~(terminated | truncated)
    return float(totals.mean())


def train(name: str, task: str, seed: int, most_minutes: float) -> None:
    """Stores [steps, minutes, return] at each look. Evaluating is not counted in the minutes, and compiling is."""
    make = TASKS[task].make if task in TASKS else functools.partial(gymnasium.make, task)
    curve, minutes, began = [], 0.0, time.process_time()
    learn, controller = (theirs if name in OF_SBX else ours)(name, make, seed)
    for step in range(STEPS[task] // LOOKS, STEPS[task] + 1, STEPS[task] // LOOKS):
        learn(step)
        minutes += (time.process_time() - began) / 60
        curve.append([step, round(minutes, 2), round(mean_return(task, controller))])
        (RESULTS / f"{name}_{task}_{seed}.json").write_text(json.dumps(curve) + "\n")
        print(name, task, seed, *curve[-1], flush=True)
        if minutes >= most_minutes:
            return
        began = time.process_time()


def report() -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, len(STEPS), figsize=(12, 6), sharey="col", layout="constrained")
    lines = ["| Task | Algorithm | Steps | Return of each seed | Mean | Minutes |", "|---|---|--:|---|--:|--:|"]
    for (task, steps), column in zip(STEPS.items(), axes.T, strict=True):
        for colour, name in enumerate(("FlashSAC", "SAC", *OF_SBX)):
            curves = [json.loads(each.read_text()) for each in sorted(RESULTS.glob(f"{name}_{task}_*.json"))]
            label = f"{name} (SBX)" if name in OF_SBX else name
            for index, curve in enumerate(np.array(each) for each in curves):
                for axis, spent in zip(column, (curve[:, 0] / 1000, curve[:, 1]), strict=True):
                    axis.plot(spent, curve[:, 2], f"C{colour}", linewidth=1, label=None if index else label)
            last = min((each[-1][0] for each in curves), default=0)
            for step in sorted({min(steps // 2, last), last} - {0}) if task not in TASKS else {last} - {0}:
                _, minutes, returns = zip(
                    *(point for each in curves for point in each if point[0] == step), strict=True
                )
                cells = [task, label, f"{step // 1000}k", "; ".join(f"{each:,}" for each in returns)]
                lines.append(
                    f"| {' | '.join(cells)} | {statistics.fmean(returns):,.0f} | {statistics.median(minutes):.1f} |"
                )
        column[0].set(title=task, xlabel="thousand steps")
        column[1].set(xlabel="minutes of one core")
        if task in TASKS:
            column[0].set_ylim(bottom=1.15 * score(TASKS[task], TASKS[task].rule))
    axes[0, 0].legend()
    figure.savefig(ROOT / "docs" / "img" / "few_steps.png", dpi=80)
    page = ROOT / "docs" / "results.md"
    before, _, after = page.read_text().split(marker := "<!-- few steps -->")
    page.write_text("\n".join([before + marker, *lines, marker + after]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithms", nargs="*")
    parser.add_argument("--tasks", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=30, help="stop a run at the first look after so many")
    arguments = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in arguments.algorithms:
        for task in arguments.tasks:
            for seed in arguments.seeds:
                train(name, task, seed, arguments.minutes)
    if not arguments.algorithms:
        report()


if __name__ == "__main__":
    main()
