"""Turns the signals that would end the process into an orderly end of training, so that what is saved is whole."""

import contextlib
import os
import signal
import threading
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from tfrl.callbacks import Callback
from tfrl.cli.quiet import ENDING_SIGNALS

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

# While these run, the policy and replay are only read, so the work can be dropped at any point.
_SAMPLING = (
    "tfrl.runners.gymnasium_collector",
    "tfrl.runners.multi_agent.collector",
    "tfrl.envs.stepping",
    "tfrl.envs.vector_env",
)
# A scheduler sends one signal, and kills half a minute later.
_PATIENCE_S = 10.0


class Interruption(Callback):
    """The first signal lets the training step finish. Another, or a long wait, abandons it if it is sampling."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._algorithm: Algorithm | None = None
        self._before: dict[int, Any] = {}
        self._is_learning = False
        self._reminder: threading.Timer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # The rarer ones stay with whoever has a use for them, as `nohup` has for SIGHUP.
            usual = (signal.SIGINT, signal.SIGTERM)
            free = [each for each in ENDING_SIGNALS if each in usual or signal.getsignal(each) == signal.SIG_DFL]
            self._before = {number: signal.signal(number, self._handle) for number in free}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def learn(self, algorithm: "Algorithm", callbacks: list[Callback]) -> None:
        """`algorithm.learn`, until it is done or a signal comes."""
        self._algorithm, self._is_learning = algorithm, True
        for number in self._before:  # Starting Ray replaces the handler of SIGTERM.
            signal.signal(number, self._handle)
        try:
            if self.signal is None:
                algorithm.learn(callbacks=[*callbacks, self])
        except (Exception, KeyboardInterrupt):
            # A signal to the whole process group also ends the processes that were sampling.
            if self.signal is None:
                raise
        finally:
            self._is_learning = False
            if self._reminder is not None:
                self._reminder.cancel()

    def on_train_result(self, algorithm: "Algorithm", result: dict[str, Any]) -> None:
        if self.signal is not None:  # It came just before `learn` began, when `stop` had nothing to stop.
            algorithm.stop()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, self.signal = self.signal is None, self.signal or number
        if is_first:
            _say("Stopping after this step, then saving.")
            if self._is_learning and hasattr(signal, "pthread_kill"):
                self._reminder = threading.Timer(_PATIENCE_S, signal.pthread_kill, (threading.get_ident(), number))
                self._reminder.daemon = True
                self._reminder.start()
        elif self._algorithm is None or _is_sampling(frame):
            raise KeyboardInterrupt
        else:
            _say("Still stopping: the checkpoint comes first.")
        if self._algorithm is not None:
            self._algorithm.stop()


def _is_sampling(frame: FrameType | None) -> bool:
    return frame is not None and any(
        each.f_globals.get("__name__") in _SAMPLING for each, _ in traceback.walk_stack(frame)
    )


def _say(message: str) -> None:
    # Not `print`: the signal may have come in the middle of another write to the same buffer.
    with contextlib.suppress(OSError):
        os.write(2, f"\n{message}\n".encode())
