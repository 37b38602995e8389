"""Times the neighbour search against NumPy broadcasting, and measures its memory on a large search.

Writes results/re3_search.json, and exits with 1 if a target is missed. Run it on a quiet machine.
"""

import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from tfrl.exploration import compute_states_entropy
from tfrl.exploration.neighbours import kth_distances

K = 5
LEAST_SPEED_UP, MOST_MEGABYTES = 30, 500


def broadcasting(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.sort(np.linalg.norm(queries[:, None] - points, axis=-1))[:, K]


def median_ms(function: Callable[[], Any], repeats: int) -> float:
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def speed(rng: np.random.Generator) -> dict[str, float]:
    points = rng.normal(size=(1024, 128)).astype(np.float32)
    np.testing.assert_allclose(compute_states_entropy(points, 128, K), broadcasting(points, points), rtol=1e-5)
    ours = median_ms(lambda: compute_states_entropy(points, 128, K), 100)
    theirs = median_ms(lambda: broadcasting(points, points), 5)
    return {"tfrl_ms": ours, "numpy_ms": theirs, "speed_up": theirs / ours}


def memory(rng: np.random.Generator) -> dict[str, float]:
    """4,096 queries against themselves and 100,000 more, as RE3 searches a batch and its memory."""
    points = rng.standard_normal((4096 + 100_000, 64), np.float32)
    arguments = tf.constant(points), tf.ones(len(points), tf.bool)
    search = tf.function(lambda *args: kth_distances(*args, 4096, K), autograph=False)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    milliseconds = median_ms(lambda: search(*arguments), 1)
    found = search(*arguments).numpy()
    done.set()
    watcher.join()
    np.testing.assert_allclose(found[:8], broadcasting(points[:8], points), rtol=1e-5)
    return {"large_seconds": milliseconds / 1000, "large_extra_mb": (max(sizes) - sizes[0]) / 1e6}


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    # Memory comes first, before NumPy's large arrays have grown the process.
    figures = memory(generator) | speed(generator) | {"cores": os.cpu_count(), "load": os.getloadavg()[0]}
    text = json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2)
    (Path(__file__).parent / "results/re3_search.json").write_text(text + "\n")
    print(text)
    sys.exit(figures["speed_up"] < LEAST_SPEED_UP or figures["large_extra_mb"] >= MOST_MEGABYTES)
