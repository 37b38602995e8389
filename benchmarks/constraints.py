"""Trains on the inventory task under limits, with nothing else set, and rewrites a table of docs/results.md.

python benchmarks/constraints.py          # everything: about a quarter of an hour on one core
python benchmarks/constraints.py PPO      # the runs of these algorithms
python benchmarks/constraints.py --report # only the table, from the stored results

With no limit, the best policy fills 95.3% of demand at a return of -230,370.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
from real_units import inventory, returns

import tfrl

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "constraints.json"
STEPS = {"SAC": 40_000, "PPO": 200_000, "TD3": 40_000, "DQN": 100_000}
BINDING, SLACK, IMPOSSIBLE = {"lost": 16.0}, {"lost": 500.0}, {"lost": -1.0}
RUNS = [(name, BINDING) for name in STEPS] + [("PPO", limits) for limits in (None, SLACK, IMPOSSIBLE)]


def train(name: str, limits: dict[str, float] | None, seed: int) -> dict[str, float]:
    make = inventory.make_discrete if name == "DQN" else inventory.make
    algorithm = getattr(tfrl, name)(make, seed=seed, constraints=limits)
    with algorithm, warnings.catch_warnings(record=True, action="always") as caught:
        algorithm.learn(STEPS[name], progress=False)

    def controller(observations: np.ndarray) -> np.ndarray:
        actions = algorithm.policy.compute_actions(observations, explore=False)[0]
        return inventory.TASK.to_continuous(actions) if name == "DQN" else actions

    infos: list[dict[str, float]] = []
    mean_return = returns(inventory.TASK, controller, on_info=infos.append).mean()
    fill_rate = 1 - sum(each["lost"] for each in infos) / sum(each["demand"] for each in infos)
    is_reported = any("is not met" in str(each.message) for each in caught)
    return {"return": round(mean_return), "fill_rate": round(fill_rate, 4), "is_reported": is_reported}


def report(results: dict[str, list[dict[str, float]]]) -> None:
    lines = ["| Algorithm | Steps | Limit | Fill rate, % | Return | Runs that warned |", "|---|--:|--:|---|---|--:|"]
    for name, limits in RUNS:
        seeds = results[f"{name} {limits}"]
        cells = [name, f"{STEPS[name] // 1000}k", f"{limits['lost']:g}" if limits else "none"]
        cells += ["; ".join(f"{100 * each['fill_rate']:.1f}" for each in seeds)]
        cells += ["; ".join(f"{each['return']:,}" for each in seeds), str(sum(each["is_reported"] for each in seeds))]
        lines.append(f"| {' | '.join(cells)} |")
    page = ROOT / "docs" / "results.md"
    before, _, after = page.read_text().split(marker := "<!-- constraints -->")
    page.write_text("\n".join([before + marker, *lines, marker + after]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithms", nargs="*", default=list(STEPS))
    parser.add_argument("--report", action="store_true", help="train nothing")
    arguments = parser.parse_args()
    for name, limits in [] if arguments.report else [run for run in RUNS if run[0] in arguments.algorithms]:
        seeds = [train(name, limits, seed) for seed in range(3)]
        print(name, limits, seeds, flush=True)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(results | {f"{name} {limits}": seeds}) + "\n")
    if arguments.report or arguments.algorithms == list(STEPS):
        report(json.loads(RESULTS.read_text()))


if __name__ == "__main__":
    main()
