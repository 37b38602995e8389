"""Ctrl-C waits until the policy, replay and the counts agree with each other."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

# While these modules run, the policy and replay are only read, so the work can be dropped at any point.
_SAMPLING = (
    "tfrl.runners.gymnasium_collector",
    "tfrl.runners.multi_agent.collector",
    "tfrl.envs.stepping",
    "tfrl.envs.vector_env",
)


def is_sampling(frame: FrameType | None) -> bool:
    """Whether the code that a signal has interrupted is stepping environments."""
    return frame is not None and any(
        each.f_globals.get("__name__") in _SAMPLING for each, _ in traceback.walk_stack(frame)
    )


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Raises a `KeyboardInterrupt` only once the block has ended, unless it is sampling or Ctrl-C comes twice."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    is_held = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal is_held
        if is_held or is_sampling(frame):
            is_held = False
            raise KeyboardInterrupt
        is_held = True

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_held:
            raise KeyboardInterrupt
