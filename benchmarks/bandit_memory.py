"""The time, and on Linux the rise in peak memory, of fitting a million rows in one batch: arrays, then raw tables.

Each case has a process of its own, so that it finds no memory that another has freed, and includes its tracing.
"""

import argparse
import functools
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

ROWS = 1_000_000


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


# Each case gives (what fits the rows, their bytes).


def arrays(arms, rng):
    from gymnasium import spaces

    import tfrl

    policy = tfrl.BanditTFPolicy(spaces.Box(0, 1, (32,)), spaces.Discrete(arms))
    batch = {"obs": rng.random((ROWS, 32), np.float32), "actions": rng.integers(arms, size=ROWS)}
    batch["rewards"] = rng.random(ROWS)
    return lambda: policy.learn_on_batch(batch), sum(column.nbytes for column in batch.values())


def table(texts, kinds, arms, rng):
    """`texts` columns with `kinds` categories each, and the rest numbers, of which one in 20 is missing."""
    import pandas as pd

    import tfrl

    names = np.array([f"category {number}" for number in range(max(kinds, arms))], object)
    columns = {f"text{number}": names[rng.integers(kinds, size=ROWS)] for number in range(texts)}
    for number in range(20 - texts):
        columns[f"number{number}"] = np.where(rng.random(ROWS) < 0.05, np.nan, rng.normal(size=ROWS))
    frame = pd.DataFrame(columns | {"item": names[rng.integers(arms, size=ROWS)], "click": rng.random(ROWS) < 0.05})
    from_logs = tfrl.BanditTFPolicy.from_logs
    # Rows share their strings, so these are not counted.
    return lambda: from_logs(frame, list(columns), "item", "click"), frame.memory_usage().sum()


CASES = {
    "32 float32 features, 10 arms": functools.partial(arrays, 10),
    "32 float32 features, 100 arms": functools.partial(arrays, 100),
    "`from_logs`: 20 columns of numbers, 10 items": functools.partial(table, 0, 0, 10),
    "`from_logs`: 10 of them with 20 categories, 50 items": functools.partial(table, 10, 20, 50),
    "`from_logs`: 3 of them with 5,000 categories, 50 items": functools.partial(table, 3, 5000, 50),
    "`from_logs`: all with 20 categories, 50 items": functools.partial(table, 20, 20, 50),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", type=int, help="only this one, from 0")
    number = parser.parse_args().case
    if number is None:
        print("| Rows | Input, MB | Seconds | Rise in peak memory, MB |\n|---|--:|--:|--:|", flush=True)
        for number in range(len(CASES)):
            subprocess.run([sys.executable, __file__, "--case", str(number)], check=True)
        return
    warnings.filterwarnings("ignore", message=".*(regret|categories)")
    name, case = list(CASES.items())[number]
    fit, size = case(np.random.default_rng(0))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = megabytes("VmRSS"), time.perf_counter()
    fit()
    print(f"| {name} | {size / 1e6:.0f} | {time.perf_counter() - start:.1f} | {megabytes('VmHWM') - before:.0f} |")


if __name__ == "__main__":
    main()
