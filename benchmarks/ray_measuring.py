"""What the Ray benchmarks share: a slow environment, process accounting and the results files."""

import datetime
import json
import os
import platform
import time
from pathlib import Path
from typing import Any

import gymnasium
import psutil

RESULTS = Path(__file__).resolve().parent / "results"


class Sleepy(gymnasium.Wrapper):
    """CartPole as a simulator that waits on something else: it takes time, but no CPU."""

    def __init__(self, seconds: float = 0.005) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self._seconds)
        return super().step(action)


def processes_by_role() -> dict[str, list[psutil.Process]]:
    """This process and those of its private Ray."""
    roles = {"learner": [psutil.Process()], "runners": [], "shards": [], "ray": []}
    for process in psutil.Process().children(recursive=True):
        title = " ".join(process.cmdline()[:1])
        roles["runners" if "EnvRunner" in title else "shards" if "ReplayShard" in title else "ray"].append(process)
    return roles


def cpu_seconds() -> dict[str, float]:
    return {role: sum(sum(each.cpu_times()[:2]) for each in found) for role, found in processes_by_role().items()}


def write(name: str, results: dict[str, Any]) -> None:
    """The load average shows whether other work inflated the wall times."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    hardware = {"cpu": next(models, platform.processor()), "cores": os.cpu_count()}
    about = {"date": datetime.date.today().isoformat(), "hardware": hardware, "load_average": os.getloadavg()[1]}
    (RESULTS / f"{name}.json").write_text(json.dumps(about | results, indent=1) + "\n")
