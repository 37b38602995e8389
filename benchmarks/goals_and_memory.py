"""Trains the presets for hindsight and for recurrent replay, and writes results/goals_and_memory.json.

python benchmarks/goals_and_memory.py bits memory       # about 5 minutes
python benchmarks/goals_and_memory.py fetch --sb3 DIR   # DIR: a virtual environment with Stable-Baselines3

For `fetch`, both environments need gymnasium-robotics and a MuJoCo that suits it. The two libraries run at the same
time on one core, with one thread each, so that other work on the machine slows both alike.

gymnasium-robotics 1.4.2 fails to start on MuJoCo 4.2.0, so the stored figures are for MuJoCo 3.3.7. Success is judged
every 1,000 steps. Seconds count from the start of the process, without evaluation, so importing TensorFlow and
compiling are most of tfrl's time to 95%. Go by CPU time: the slower run has more of the core once the other has ended.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import tfrl
from tfrl.training.presets import get_preset

HERE = Path(__file__).parent
RESULTS = HERE / "results" / "goals_and_memory.json"
SEEDS, EPISODES, EVALUATION_SEED = (0, 1, 2), 100, 10_000
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")


def trained(preset: str, seed: int, **fields: Any) -> dict[str, Any]:
    start = time.process_time()
    with tfrl.DQN.from_preset(preset, seed=seed, **fields) as dqn:
        dqn.learn(progress=False)
        took = round(time.process_time() - start)
        played = dqn.evaluate(EPISODES, seed=EVALUATION_SEED)
        row = {"steps": dqn.env_steps, "cpu_seconds": took, "return": round(played.mean_return, 2)}
        if "Bit" in preset:  # Only the step that reaches the goal is free.
            row["success"] = sum(map(lambda total, steps: total > -steps, played.returns, played.lengths)) / EPISODES
        return row | {"replay_bytes_per_step": dqn.replay.nbytes / dqn.replay.capacity}


def bits(seed: int) -> dict[str, Any]:
    return {name: trained("tfrl/BitFlipping-v0", seed, hindsight=name == "with") for name in ("with", "without")}


def memory(seed: int) -> dict[str, Any]:
    return trained("tfrl/CartPoleNoVelocity-v1", seed)


def fetch(seed: int, sb3: Path) -> dict[str, Any]:
    preset = get_preset(tfrl.SAC, "FetchReach-v4")
    config = tfrl.SACConfig(**preset)
    names = (*preset, "num_envs", "train_batch_size", "learning_starts", "tau", "n_step")
    job = {"settings": {name: config[name] for name in names}, "seed": seed, "launched": time.time()}
    core, running = str(max(os.sched_getaffinity(0))), {}
    for name, python in (("tfrl", sys.executable), ("sb3", sb3.absolute() / "bin" / "python")):
        command = ["taskset", "-c", core, python, "-m", "contestants.reach", json.dumps(job | {"library": name})]
        running[name] = subprocess.Popen(command, cwd=HERE, env=os.environ | ONE_THREAD, stdout=subprocess.PIPE)
    return {name: json.loads(process.communicate()[0].splitlines()[-1]) for name, process in running.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=["bits", "memory", "fetch"])
    parser.add_argument("--sb3", type=Path)
    arguments = parser.parse_args()
    if "fetch" in arguments.tasks and arguments.sb3 is None:
        parser.error("fetch needs --sb3")
    tasks = {"bits": bits, "memory": memory, "fetch": lambda seed: fetch(seed, arguments.sb3)}
    for task in arguments.tasks:
        rows = []
        for seed in SEEDS:
            rows.append({"seed": seed} | tasks[task](seed))
            print(task, rows[-1], flush=True)
        earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(earlier | {task: rows}) + "\n")


if __name__ == "__main__":
    main()
