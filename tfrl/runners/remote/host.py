"""The Ray actors themselves: thin hosts that start without TensorFlow or any of the user's code."""

import os
import sys
from collections.abc import Callable
from typing import Any


class Host:
    """Holds one object and runs its methods. Ray delivers one caller's requests in order."""

    def __init__(self, import_path: list[str], home: str | None) -> None:
        # Classes travel by name where they can, so look for them wherever the driver does.
        sys.path += [folder for folder in import_path if folder not in sys.path and os.path.exists(folder)]
        if home is not None:  # A private Ray has a home of its own, and environments need the real one.
            os.environ["HOME"] = home
        # Ray relays each runner's start-up messages, some marked as errors. Real errors reach the driver anyway.
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "2") == "2":
            os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

    def build(self, make: Callable[..., Any], *args: Any) -> None:
        self._guest = make(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._guest, method)(*args)


# Ray shows these names in process lists and logs.
class EnvRunner(Host):
    """Hosts a `RemoteWorker`."""


class ReplayShard(Host):
    """Hosts a `Shard`."""
