"""How much memory and how many cores this process may use. What cannot fit is refused before it is allocated."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from tfrl.errors import ConfigError

_ALWAYS_FITS = 2**27  # Less than TensorFlow itself takes, and not worth reading the limits for.


def refuse_beyond_memory(size: float, what: str, settings: str) -> None:
    """Raises ConfigError if an allocation cannot fit in memory.

    Args:
        size: Its size in bytes.
        what: What it is for, as the subject of a sentence.
        settings: The settings that make it so large.
    """
    if size > _ALWAYS_FITS and size > (limit := machine_memory()[0]):
        raise ConfigError(
            f"{settings} is too large. {what} needs at least {size / 1e9:,.1f} GB, but this machine has "
            f"{limit / 1e9:,.1f} GB of memory."
        )


def machine_memory(root: Path = Path("/")) -> tuple[float, float]:
    """The bytes that this process may use in all, and those still free; infinity where unknown."""
    limit = math.inf
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf.
        limit = max(os.sysconf("SC_PHYS_PAGES"), 0) * os.sysconf("SC_PAGE_SIZE") or math.inf
    free = _numbers(root / "proc/meminfo").get("MemAvailable:", math.inf) * 1024
    for file in _cgroup_limit_files(root):
        text = _read(file).strip()
        if text.isdigit():
            stats = _numbers(file.with_name("memory.stat"))
            # Not the cgroup's whole usage, which counts file cache that the kernel gives back.
            used = stats.get("anon", stats.get("total_rss", 0))
            limit, free = min(limit, int(text)), min(free, int(text) - used)
    return limit, min(free, limit)


def _cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Where cgroups v2 and v1 would state a limit for this process's group and those above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes"


def _numbers(file: Path) -> dict[str, int]:
    lines = (line.split() for line in _read(file).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def num_cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
