"""Seconds from process start to a set return: tfrl, Stable-Baselines3 and SBX, each with its own defaults.

The peers get their usual normalising wrapper, VecNormalize. For each seed the libraries run in turn, alone on the
machine. A run is judged at fixed numbers of steps, on the same greedy episodes, and the clock stops meanwhile.
The figures are merged into results/speed.json, from which speed_report.py writes the manual's table.
"""

import argparse
import dataclasses
import math
import statistics
from pathlib import Path

import speed_results
from contestants.launch import Launcher, Result

LIBRARIES = ("tfrl", "sb3", "sbx")


@dataclasses.dataclass(frozen=True)
class Task:
    algorithm: str
    goal: float
    interval: int  # Steps between looks. For PPO it is a multiple of each library's batch.
    episodes: int


TASKS = {
    "CartPole-v1": Task("PPO", 475, 2_048, 20),
    "Pendulum-v1": Task("SAC", -200, 500, 20),
    "LunarLander-v3": Task("PPO", 200, 20_480, 10),
    "inventory": Task("SAC", -236_000, 1_000, 100),
}


def summary(runs: list[Result]) -> dict[str, float | None]:
    """The median is None if most runs were stopped short of the goal."""
    median = statistics.median(run["seconds"] if run["reached"] else math.inf for run in runs)
    return {"seconds": median if median < math.inf else None, "reached": sum(run["reached"] for run in runs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    add("--seeds", type=int, default=5, help="how many, from 0 (default: %(default)s)")
    add("--limit", type=float, default=60, help="seconds after which a run is stopped (default: %(default)s)")
    add("--raw-rewards", action="store_true", help="the peers' wrapper normalises observations alone")
    add("--peers", type=Path, default=Path(__file__).parents[1] / ".peers", help="folder of the environments")
    add("--results", type=Path, default=speed_results.PATH, help="file to merge results into")
    args = parser.parse_args()
    launcher = Launcher(args.peers, timeout=10 * args.limit)
    title = "to_return_raw_rewards" if args.raw_rewards else "to_return"
    for name in args.tasks:
        job = dataclasses.asdict(TASKS[name]) | {"env": name, "limit": args.limit, "raw_rewards": args.raw_rewards}
        runs: dict[str, list[Result]] = {library: [] for library in args.libraries}
        for seed in range(args.seeds):
            for library, own in runs.items():
                own.append(
                    run := launcher.run(library, job | {"module": "to_return", "library": library, "seed": seed})
                )
                print(f"{name}, {library}, seed {seed}: {run['return']:,.0f} after {run['seconds']:.1f} s", end="")
                print(f" and {run['steps']:,} steps", flush=True)
                speed_results.save(args.results, title, f"{name}/{library}", job | summary(own) | {"runs": own})


if __name__ == "__main__":
    main()
