"""Environments that fail. Subprocesses import this module, so it loads no TensorFlow."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from probes import Counter


class Odd(Exception):
    """Cannot be made again from its `args`, or even be sent."""

    def __init__(self, part, reason):
        super().__init__(f"the {part} {reason}")
        self.lock = threading.Lock()


class Faulty(Counter):
    """Does what the file `orders` says at its next step, and takes the order away."""

    def __init__(self, orders):
        super().__init__()
        self.orders = Path(orders)

    def step(self, action):
        try:
            order = self.orders.rename(self.orders.with_name("taken")).read_text()
        except FileNotFoundError:
            return super().step(action)
        if order == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if order == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        raise Odd("arm", "fell off") if order == "odd" else KeyError("the arm fell off")

    def whereabouts(self):
        return os.getpid(), os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH"), "tensorflow" in sys.modules
