"""`Turns`: lets threads share a bandit, and keeps it whole when a call is interrupted."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Turns:
    """A fair, re-entrant lock, taken as `with turns.wait():`, under which a change is made whole or not at all.

    Ctrl-C can land anywhere in Python code, also in an `__enter__` or an `__exit__`. So no such method is written here:
    each lock is a built-in one, and is held by a `with` statement alone.
    """

    def __init__(self) -> None:
        self._queue, self._lock = threading.Lock(), threading.RLock()
        self._condition = threading.Condition(self._lock)
        self._pending_repair: Callable[[], None] | None = None

    def wait(self) -> contextlib.AbstractContextManager[bool]:
        """Waits for this thread's turn, and returns the lock to hold.

        Without the queue, a thread that serves without pause would starve the one that learns.
        """
        try:
            self._condition.notify(0)  # Only the lock's holder may, and it must not queue behind those who wait for it.
            return self._lock
        except RuntimeError:
            pass
        with self._queue, self._lock:
            self._repair()
        return self._lock

    def run(self, change: Callable[[], T], repair: Callable[[], None]) -> T:
        """Returns `change()`, for a caller that holds the lock. If that raises, `repair` is run first.

        A repair that is itself interrupted starts again at the next turn, so it must be safe to repeat.
        """
        try:
            self._pending_repair = repair
            result = change()
            self._pending_repair = None
        except BaseException:
            self._repair()
            raise
        return result

    def _repair(self) -> None:
        if self._pending_repair is not None:
            self._pending_repair()
            self._pending_repair = None
