"""The rise in peak memory, on Linux, from fitting a million rows of 32 float32 features in one batch."""

import re
import warnings
from pathlib import Path

import numpy as np
from gymnasium import spaces

import tfrl


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main():
    warnings.filterwarnings("ignore", message=".*regret")
    rng = np.random.default_rng(0)
    obs, rewards = rng.random((1_000_000, 32), np.float32), rng.random(1_000_000)
    print("| Arms | Input, MB | Rise in peak memory, MB |\n|--:|--:|--:|")
    for arms in (10, 100):
        policy = tfrl.BanditTFPolicy(spaces.Box(0, 1, (32,)), spaces.Discrete(arms))
        batch = tfrl.SampleBatch(obs=obs, actions=rng.integers(arms, size=len(obs)), rewards=rewards)
        policy.learn_on_batch(batch.rows(slice(100)))  # Tracing is not part of the figure.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = megabytes("VmRSS")
        policy.learn_on_batch(batch)
        size = sum(column.nbytes for column in batch.values()) / 1e6
        print(f"| {arms} | {size:.0f} | {megabytes('VmHWM') - before:.0f} |")


if __name__ == "__main__":
    main()
