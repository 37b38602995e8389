"""Runs Ape-X DQN for 10 minutes, and writes each process's memory to results/ray_memory.json.

The environment sleeps, so the run needs little CPU. Replay is full within the first two minutes.
"""

import time

import numpy as np
from ray_measuring import Sleepy, processes_by_role, write

import tfrl

MINUTES = 10
CAPACITY = 10_000


def main() -> None:
    settings = {"num_env_runners": 2, "num_replay_buffer_shards": 2, "replay_capacity": CAPACITY, "seed": 0}
    settings |= {"model": {"fcnet_hiddens": [64, 64]}, "training_intensity": 8}
    samples = []
    with tfrl.ApexDQN(lambda: Sleepy(0.01), **settings, min_time_s_per_reporting=15) as apex:
        start = time.perf_counter()
        while time.perf_counter() - start < 60 * MINUTES:
            result = apex.train()
            sample = {"minute": round((time.perf_counter() - start) / 60, 2), "steps": apex.env_steps}
            sample |= {"updates": result["learners"]["num_updates_lifetime"], "rows": result["replay"]["size"]}
            for role, processes in processes_by_role().items():
                sample[f"{role}_mb"] = round(sum(each.memory_info().rss for each in processes) / 1e6, 1)
            samples.append(sample)
            print(sample, flush=True)
    full = [sample for sample in samples if sample["rows"] == CAPACITY]
    slopes = {
        name: round(np.polyfit([each["minute"] for each in full], [each[name] for each in full], 1)[0], 2)
        for name in full[0]
        if name.endswith("_mb")
    }
    print("Growth a minute once replay is full:", slopes)
    write("ray_memory", {"growth_per_minute_when_full": slopes, "samples": samples})


if __name__ == "__main__":
    main()
