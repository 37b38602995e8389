"""Trains each Ape-X preset to its end, and adds the runs to results/ray_learning.json.

Times include starting Ray and the runners. The score is that of the final policy, over 20 episodes.
"""

import argparse
import json
import time

from ray_measuring import RESULTS, cpu_seconds, write

import tfrl

TASKS = [(tfrl.ApexDDPG, "Pendulum-v1", -200), (tfrl.ApexDQN, "CartPole-v1", 450)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    file = RESULTS / "ray_learning.json"
    runs = json.loads(file.read_text())["runs"] if file.exists() else []
    for seed in parser.parse_args().seeds:
        for algorithm_class, task, target in TASKS:
            start, cpu_before = time.perf_counter(), cpu_seconds()["learner"]
            with algorithm_class.from_preset(task, seed=seed) as algorithm:
                algorithm.learn(progress=False)
                run = {"algorithm": algorithm_class.__name__, "task": task, "seed": seed, "target": target}
                run["steps"] = algorithm.env_steps
                run["wall_s"] = round(time.perf_counter() - start)
                run["cpu_s"] = round(sum(cpu_seconds().values()) - cpu_before)
                run["mean_return"] = round(algorithm.evaluate(episodes=20).mean_return, 1)
            print(run, flush=True)
            runs = [each for each in runs if (each["task"], each["seed"]) != (task, seed)] + [run]
            write("ray_learning", {"runs": runs})


if __name__ == "__main__":
    main()
