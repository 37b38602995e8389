"""The CPU time and the memory that `Dataset.from_table` takes for a table of shuffled rows.

Usage: python benchmarks/table_loading.py FOLDER [ROWS ...]
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet


def write(folder, rows):
    """Stores with 100 days each, three features that are numbers and one of text."""
    rng = np.random.default_rng(0)
    store, day = np.divmod(rng.permutation(rows), 100)
    columns = {"store": pa.array([f"s{n}" for n in range(store.max() + 1)]).take(store)}
    columns |= {"date": np.datetime64("2026-01-05") + day, "region": pa.array(["north", "south"]).take(store % 2)}
    columns |= {name: rng.uniform(0, 2000, rows).round(2) for name in ("a", "b", "c", "order", "profit")}
    pa.csv.write_csv(table := pa.table(columns), folder / "log.csv")
    pa.parquet.write_table(table, folder / "log.parquet")


def load(file):
    from tfrl import Dataset

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    start, before = time.process_time(), peak()
    data = Dataset.from_table(file, ["a", "b", "c", "region"], "order", "profit", episode="store", time="date")
    seconds, size = time.process_time() - start, file.stat().st_size / 1e6
    print(f"| {100 * len(data.returns):,} | {file.suffix} | {size:,.0f} | {seconds:.1f} | {peak() - before:,.0f} |")


if __name__ == "__main__":
    # Each part has a process of its own, since a peak of memory never falls.
    if sys.argv[1] == "--write":
        write(Path(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1] == "--load":
        load(Path(sys.argv[2]))
    else:
        (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
        print("| Rows | Format | File, MB | CPU seconds | Rise in peak memory, MB |", flush=True)
        for rows in sys.argv[2:] or ["1000000", "10000000"]:
            for words in (
                ["--write", folder, rows],
                ["--load", folder / "log.csv"],
                ["--load", folder / "log.parquet"],
            ):
                subprocess.run([sys.executable, __file__, *words], check=True)
