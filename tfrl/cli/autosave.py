"""A run's folder, and what keeps the run in it: saves every few minutes, and a clean stop on a signal."""

import contextlib
import os
import shlex
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import tfrl
from tfrl.callbacks import Callback
from tfrl.cli.console import note, say
from tfrl.cli.run_results import RESULT, saved_flags
from tfrl.errors import CheckpointError, TfrlError
from tfrl.metrics import Results
from tfrl.storage import checkpoint, run_logs
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import AnyPath
from tfrl.storage.state import Json, State
from tfrl.training.interrupts import is_sampling

# The signals that ask a process to end and can be caught: from a terminal, a user, a scheduler or a limit.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGBREAK")
# How long a step may take to finish after a signal. A scheduler sends one, and kills half a minute later.
_PATIENCE_S = 10.0


class RunFolder:
    """The paths of a run. It refuses folders in which a run could not be saved.

    Args:
        out: The folder for checkpoints and the SavedModel.
        logs: The folder for logs, which is `out` unless the config names another `log_dir`.
    """

    def __init__(self, out: AnyPath, logs: AnyPath) -> None:
        from tfrl.export import saved_model  # It imports TensorFlow.

        self.out, self.logs = out, logs
        self.checkpoint, self.best, self.saved_model = out / "checkpoint", out / "best", out / "saved_model"
        for folder in (out, logs):
            if folder.exists() and not folder.is_dir():
                raise CheckpointError(f"{folder} is a file. A run needs a folder.")
        if (out / checkpoint.MANIFEST).exists() or (out / saved_model.GRAPH).exists():
            raise CheckpointError(f"{out} is part of a run. Give the run's own folder, such as {out.parent}.")
        checkpoint.check_replaceable(self.checkpoint)
        # Several policies have a folder each.
        inner = self.saved_model.iterdir() if self.saved_model.is_dir() else ()
        self._exports = [each for each in inner if saved_model.holds_export(each)]
        if not (self._exports and _holds_several(self.checkpoint)):
            saved_model.check_replaceable(self.saved_model)

    def saved_flags(self) -> Json:
        """The flags that `Autosave` left in the run's checkpoint, if there is one."""
        if not (self.checkpoint / checkpoint.MANIFEST).is_file():
            return {}
        return saved_flags(checkpoint.read_manifest(self.checkpoint))

    def earlier_run(self) -> dict[AnyPath, Callable[[AnyPath], None]]:
        """The parts of an earlier run, each with what removes it. One that failed before it began has none."""
        from tfrl.export import saved_model

        found: dict[AnyPath, Callable[[AnyPath], None]] = {}
        for folder in (self.checkpoint, self.best):
            if (folder / checkpoint.MANIFEST).exists():
                checkpoint.check_replaceable(folder)
                found[folder] = checkpoint.remove
        if saved_model.holds_export(self.saved_model):
            found[self.saved_model] = saved_model.remove
        found |= dict.fromkeys(self._exports, saved_model.remove)
        metrics = self.logs / run_logs.METRICS
        if metrics.is_file() and metrics.stat().st_size:
            if not run_logs.is_own_log(metrics):
                raise CheckpointError(f"{metrics} is not a log of tfrl's, so it is left alone. Choose another --out.")
            found |= dict.fromkeys([metrics, *run_logs.log_files(self.logs)], lambda file: file.unlink())
        if found and (self.out / RESULT).is_file():
            found[self.out / RESULT] = lambda file: file.unlink()
        return found


def _holds_several(folder: AnyPath) -> bool:
    return (folder / checkpoint.MANIFEST).is_file() and "policies" in checkpoint.read_manifest(folder)


class Autosave(Callback):
    """As a callback, it saves periodically. As a context manager, it saves when the block ends.

    Args:
        algorithm: What to save.
        out: The run's folder.
        minutes: The time between periodic saves. 0: none.
        command: The command line that resumes the run, without its folder.
        flags: Those that are no config fields. Each checkpoint of the run holds them, for `RunFolder.saved_flags`.
    """

    def __init__(
        self, algorithm: "tfrl.Algorithm", out: AnyPath, minutes: float, command: list[str], flags: Json
    ) -> None:
        self._flags = flags
        self._algorithm, self._out, self._seconds, self._command = algorithm, out, 60 * minutes, command
        self._first_step, self._saved_at = algorithm.env_steps, time.monotonic()

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        if self._seconds and time.monotonic() - self._saved_at >= self._seconds:
            try:
                algorithm.save(self._out / "checkpoint")
            except OSError as error:
                note(f"tfrl: warning: {error} Training goes on.")
            self._saved_at = time.monotonic()

    def get_state(self) -> State:
        return {"flags": self._flags}

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._save_last()
        elif self._algorithm.env_steps > self._first_step:
            try:
                self._save_last()
            except (TfrlError, OSError, MemoryError) as error:  # It must not hide the failure that ended the run.
                note(f"tfrl: warning: {error}")

    def _save_last(self) -> None:
        try:
            self._save_in(self._out)
        except WriteError:
            with contextlib.suppress(OSError):  # A temporary folder may still have room.
                self._save_in(Path(tempfile.mkdtemp(prefix="tfrl-run-")))
            raise

    def _save_in(self, out: AnyPath) -> None:
        self._algorithm.save(out / "checkpoint")
        self._out = out
        say(f"Checkpoint at step {self._algorithm.env_steps:,}: {out / 'checkpoint'}")

    def say_how_to_resume(self) -> None:
        """Prints the command that resumes from the latest checkpoint, if there is one."""
        with contextlib.suppress(OSError):
            if (self._out / "checkpoint" / checkpoint.MANIFEST).exists():
                say(f"To resume: {shlex.join([*self._command, '--out', str(self._out), '--resume'])}")


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Calls `handler` for the signals that would end the process. Only the main thread can, so elsewhere nothing."""
    with contextlib.ExitStack() as restore:
        for name in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name, None)
            # The rarer ones stay with whoever has a use for them, as `nohup` has for SIGHUP.
            if number and (name in ("SIGINT", "SIGTERM") or signal.getsignal(number) == signal.SIG_DFL):
                restore.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


class GracefulStop(Callback):
    """Stops training on a signal, at a point where it can be saved.

    The first signal lets the training step finish. A second, or a long wait, abandons the step if it is sampling.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._algorithm: tfrl.Algorithm | None = None
        self._is_learning = False
        self._reminder: threading.Timer | None = None

    def learn(self, algorithm: "tfrl.Algorithm", callbacks: list[Callback]) -> None:
        """Runs `algorithm.learn` with `callbacks`, until it is done or a signal comes."""
        self._algorithm, self._is_learning = algorithm, True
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

    def on_train_result(self, algorithm: "tfrl.Algorithm", result: Results) -> None:
        if self.signal is not None:  # It came just before `learn` began, when `stop` had nothing to stop.
            algorithm.stop()

    def handle(self, number: int, frame: FrameType | None) -> None:
        """The signal handler."""
        is_first, self.signal = self.signal is None, self.signal or number
        if is_first:
            _note_from_handler("Stopping after this step, then saving.")
            if self._is_learning and hasattr(signal, "pthread_kill"):
                self._reminder = threading.Timer(_PATIENCE_S, signal.pthread_kill, (threading.get_ident(), number))
                self._reminder.daemon = True
                self._reminder.start()
        elif self._algorithm is None or is_sampling(frame):
            raise KeyboardInterrupt
        else:
            _note_from_handler("Still stopping: the checkpoint comes first.")
        if self._algorithm is not None:
            self._algorithm.stop()


def _note_from_handler(message: str) -> None:
    # Not `print`: the signal may have come in the middle of another write to the same buffer.
    with contextlib.suppress(OSError):
        os.write(2, f"\n{message}\n".encode())
