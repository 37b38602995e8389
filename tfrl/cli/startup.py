"""What only the owner of a process may choose for it."""

import gc
import importlib
import os
import platform
import sys

from tfrl.backend import pausing_collection


def load_tensorflow() -> None:
    """Imports it as suits training. If it is loaded already, the process belongs to another program."""
    if "tensorflow" in sys.modules:
        return
    if platform.machine() in ("x86_64", "AMD64"):  # TensorFlow itself turns it on only for some of Intel's CPUs.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    with pausing_collection():
        importlib.import_module("tensorflow")
        gc.freeze()
