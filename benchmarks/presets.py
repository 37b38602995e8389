"""Trains presets over seeds, and rewrites a table and a chart of docs/results.md.

python benchmarks/presets.py                       # everything: about an hour and a half on one core
python benchmarks/presets.py ppo/Pendulum-v1 dqn   # the runs whose names start like this
python benchmarks/presets.py --report              # only the page, from the stored results

A policy that is trained on a tensor environment is judged on Gymnasium's, where there is one. A curve is the mean of
the last 20 training episodes, or 100 for Breakout, exploration included. ALE/Breakout-v5 has sticky actions. The
presets of the classic tasks are tuned on seeds from 100 up, so tune on those.
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import tfrl
from tfrl.callbacks import Callback

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "presets"
CURVE_POINTS = 50


class Run(NamedTuple):
    algorithm: str
    env: str
    goal: float | None  # The mean return to reach.
    seeds: int = 5
    episodes: int = 100
    minutes: float = math.inf  # Of processor time, which other work on the machine does not use up. Ends a run early.
    preset: bool = True  # False: the algorithm's defaults.

    @property
    def name(self) -> str:
        return f"{self.algorithm.lower()}/{self.env}{'' if self.preset else '-defaults'}"

    @property
    def file(self) -> Path:
        return RESULTS / f"{self.name.replace('/', '-')}.json"

    @property
    def judged_on(self) -> str:
        """A policy from a tensor environment is judged on Gymnasium's."""
        return self.env if "NoVelocity" in self.env else self.env.removeprefix("tfrl/")


RUNS = [
    Run("PPO", "CartPole-v1", 475),
    Run("PPO", "Pendulum-v1", -200),
    Run("PPO", "tfrl/CartPoleNoVelocity-v1", 450),
    Run("VPG", "CartPole-v1", 250),
    Run("DQN", "CartPole-v1", 475),
    Run("DQN", "Acrobot-v1", -90),
    Run("DDPG", "Pendulum-v1", -175),
    Run("TD3", "Pendulum-v1", -175),
    Run("SAC", "Pendulum-v1", -175),
    Run("PPO", "tfrl/CartPole-v1", 475),
    Run("PPO", "tfrl/Pendulum-v1", -200),
    Run("PPO", "Acrobot-v1", -100, seeds=3, preset=False),
    Run("PPO", "InvertedPendulum-v5", 950, seeds=3, episodes=20, preset=False),
    Run("PPO", "LunarLander-v3", 200, seeds=3),
    Run("PPO", "Hopper-v5", None, seeds=2, episodes=20),
    Run("PPO", "HalfCheetah-v5", None, seeds=2, episodes=20),
    Run("SAC", "HalfCheetah-v5", None, seeds=1, episodes=10, minutes=20),
    Run("PPO", "ALE/Breakout-v5", None, seeds=1, episodes=0, minutes=20),
]


class Curve(Callback):
    """Records the training return against steps, and stops the run when its time is up."""

    def __init__(self, minutes: float) -> None:
        self.points: list[tuple[int, float]] = []
        self.megabytes: list[int] = []  # Resident memory after each iteration.
        self._deadline = time.process_time() + 60 * minutes

    def on_train_result(self, algorithm: Any, result: dict[str, Any]) -> None:
        if math.isfinite(mean := result["env_runners"]["episode_return_mean"]):
            self.points.append((algorithm.env_steps, round(mean, 1)))
        self.megabytes.append(psutil.Process().memory_info().rss >> 20)
        if time.process_time() > self._deadline:
            algorithm.stop()


def train(run: Run, seed: int) -> dict[str, Any]:
    kind, curve = getattr(tfrl, run.algorithm), Curve(run.minutes)
    fields = {"seed": seed, "metrics_num_episodes_for_smoothing": 20 if run.episodes else 100}
    wall, cpu = time.monotonic(), time.process_time()
    with kind.from_preset(run.env, **fields) if run.preset else kind(run.env, **fields) as algorithm:
        algorithm.learn(callbacks=[curve], progress=not math.isinf(run.minutes))
        took: dict[str, Any] = {
            "seconds": round(time.monotonic() - wall),
            "cpu_seconds": round(time.process_time() - cpu),
        }
        took["megabytes_at_a_tenth_and_at_the_end"] = [curve.megabytes[len(curve.megabytes) // 10], curve.megabytes[-1]]
        if not run.episodes:  # A greedy Breakout policy that has not learned to serve waits out the time limit.
            score = curve.points[-1][1]
        elif run.judged_on == run.env:
            score = algorithm.evaluate(run.episodes, seed=10_000).mean_return
        else:
            with kind.from_preset(run.judged_on, **fields) as judge:
                judge.policy.set_weights(algorithm.policy.get_weights())
                score = judge.evaluate(run.episodes, seed=10_000).mean_return
    points = curve.points[:: -max(len(curve.points) // CURVE_POINTS, 1)][::-1]
    return {"seed": seed, "steps": algorithm.env_steps, "return": round(score, 1), **took, "curve": points}


def report() -> None:
    import matplotlib.pyplot as plt

    found = [(run, json.loads(run.file.read_text())) for run in RUNS if run.file.exists()]
    figure, axes = plt.subplots(rows := math.ceil(len(found) / 4), 4, figsize=(13, 2.5 * rows), layout="constrained")
    lines = []
    for axis, (run, seeds) in zip(axes.flat, found, strict=False):
        label = f"{run.env}{'' if run.preset else ' (defaults)'}"
        for each in seeds:
            axis.plot([step / 1000 for step, _ in each["curve"]], [mean for _, mean in each["curve"]], linewidth=1)
        axis.set_title(f"{run.algorithm} {label}", fontsize=9)
        axis.set_xlabel("thousand steps", fontsize=8)
        axis.tick_params(labelsize=8)
        returns = [each["return"] for each in seeds]
        reached = "" if run.goal is None else f"{run.goal:g}: {sum(r >= run.goal for r in returns)} of {len(seeds)}"
        steps, cpu = (statistics.median(each[key] for each in seeds) for key in ("steps", "cpu_seconds"))
        cells = [run.algorithm, label, f"{steps / 1000:,.0f}k", ", ".join(f"{r:.0f}" for r in returns), reached]
        lines.append(f"| {' | '.join(cells)} | {cpu:,.0f} |")
    for axis in axes.flat[len(found) :]:
        axis.remove()
    figure.savefig(ROOT / "docs" / "img" / "results.png", dpi=80)
    header = "| Algorithm | Task | Steps | Return of each seed | Goal: seeds that reach it | CPU seconds |"
    page = ROOT / "docs" / "results.md"
    before, _, after = page.read_text().split(marker := "<!-- presets -->")
    page.write_text("\n".join([before + marker, header, "|---|---|--:|---|---|--:|", *lines, marker + after]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--seeds", type=int, nargs="+", help="train only these, and keep the others' results")
    parser.add_argument("--report", action="store_true", help="train nothing")
    arguments = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for run in (
        [] if arguments.report else [run for name in arguments.names for run in RUNS if run.name.startswith(name)]
    ):
        kept = json.loads(run.file.read_text()) if arguments.seeds and run.file.exists() else []
        results = {each["seed"]: each for each in kept}
        for seed in arguments.seeds or range(run.seeds):
            results[seed] = train(run, seed)
            run.file.write_text(json.dumps([results[each] for each in sorted(results)]) + "\n")
            print(run.name, {key: value for key, value in results[seed].items() if key != "curve"}, flush=True)
    report()


if __name__ == "__main__":
    main()
