"""results/speed.json, into which speed.py and time_to_return.py merge their figures."""

import datetime
import json
import os
import platform
from pathlib import Path
from typing import Any

from contestants.launch import CORES

PATH = Path(__file__).resolve().parent / "results" / "speed.json"


def _hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.processor()),
        "cores": CORES,
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def save(path: Path, experiment: str, key: str, entry: dict[str, Any]) -> None:
    """Row by row, so that an interrupted run keeps its work. Each row names its own day and hardware."""
    results = json.loads(path.read_text()) if path.exists() else {}
    stamp = {"date": datetime.date.today().isoformat(), "hardware": _hardware()}
    results.setdefault(experiment, {})[key] = entry | stamp
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_text(json.dumps(results, indent=1) + "\n")
    path.with_suffix(".tmp").replace(path)
