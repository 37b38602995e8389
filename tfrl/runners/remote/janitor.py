"""Ends a private Ray whose driver was killed outright. Ray's own agents would linger, and its folder stay.

This file runs as a process of its own, which the driver ends along with Ray when it closes in order.
"""

import contextlib
import os
import shutil
import sys
import time

import psutil

_LOOK_EVERY_S = 1.0


def started_with(home: str, parent: int) -> list[psutil.Process]:
    """The children of `parent` that have this HOME, and all of theirs."""
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            if child.environ().get("HOME") == home:
                found += [child, *child.children(recursive=True)]
    return found


def _watch(home: str, driver: int) -> None:
    # Once the driver is gone, nothing leads from it to the others, so they are noted while it lives.
    known: set[psutil.Process] = set()
    while os.getppid() == driver:
        with contextlib.suppress(psutil.Error):
            known = {each for each in known if each.is_running()}.union(started_with(home, driver))
        time.sleep(_LOOK_EVERY_S)
    known.discard(psutil.Process())
    for process in list(known):
        with contextlib.suppress(psutil.Error):
            known.update(process.children(recursive=True))
    for process in known:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(known, timeout=_LOOK_EVERY_S)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _watch(os.environ["HOME"], int(sys.argv[1]))
