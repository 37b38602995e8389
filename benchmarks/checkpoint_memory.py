"""The memory that saving and loading a DQN take beyond its replay itself. Needs Linux, for the peak's reset."""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np

import tfrl

SPACES = {
    "vectors": gymnasium.spaces.Box(0, 255, (64,)),
    "images": gymnasium.spaces.Box(0, 255, (1, 84, 84), np.uint8),
}


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(name: str, act: Callable[[], object], stays: bool) -> None:
    """The peak above the level before. If it makes an algorithm that `stays`, that one's replay does not count."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    made = act()
    level = before + (made.replay.nbytes / 1e6 if stays else 0)
    print(f"  {name}: {resident('VmHWM') - level:.0f} MB extra, {time.perf_counter() - start:.0f} s")


def run(kind: str, gigabytes: float) -> None:
    space, rng = SPACES[kind], np.random.default_rng(0)
    rows = int(gigabytes * 1e9 / (7056 + 190 if kind == "images" else 2 * 256 + 18))
    model = {"fcnet_hiddens": [8]} if kind == "vectors" else {}
    dqn = tfrl.DQN(
        observation_space=space, action_space=gymnasium.spaces.Discrete(2), replay_capacity=rows, model=model
    )
    while len(dqn.replay) < rows:
        obs = rng.integers(256, size=(1001, *space.shape), dtype=np.uint8).astype(space.dtype)
        numbers = {name: np.ones(1000, np.float32) for name in ("rewards", "discounts")}
        flags = {name: np.zeros(1000, bool) for name in ("terminateds", "truncateds")}
        dqn.replay.add({"obs": obs[:-1], "new_obs": obs[1:], "actions": np.zeros(1000, int), **numbers, **flags})
    print(f"{kind}: {len(dqn.replay):,} rows, {dqn.replay.nbytes / 1e9:.2f} GB")
    with tempfile.TemporaryDirectory() as folder:
        measure("save", lambda: dqn.save(folder), stays=False)
        measure("load", lambda: tfrl.load(folder), stays=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SPACES)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    given = parser.parse_args()
    run(given.kind, given.gigabytes)
