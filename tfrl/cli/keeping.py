"""Keeps a run's training: a checkpoint every few minutes, and one however the run ends."""

import contextlib
import shlex
import sys
import tempfile
import time
from typing import TYPE_CHECKING, Any

from tfrl.callbacks import Callback
from tfrl.cli.run_folder import RunFolder
from tfrl.errors import TfrlError
from tfrl.storage import atomic, checkpoint
from tfrl.storage.paths import AnyPath, locate

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

MINUTES = 3.0


def say(message: str, *, is_result: bool = True) -> None:
    """Prints if it can. The terminal may be gone, or the pipe closed, and the run must still be saved."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stdout if is_result else sys.stderr, flush=True)


class Keeper(Callback):
    """`command` resumes the run, once it is given the folder."""

    def __init__(self, algorithm: "Algorithm", folder: RunFolder, minutes: float, command: list[str]) -> None:
        self._algorithm, self._folder, self._seconds, self._command = algorithm, folder, 60 * minutes, command
        self._first_step, self._saved_at = algorithm.env_steps, time.monotonic()
        self._out = folder.out

    def on_train_result(self, algorithm: "Algorithm", result: dict[str, Any]) -> None:
        if self._seconds and time.monotonic() - self._saved_at >= self._seconds:
            try:
                algorithm.save(self._folder.checkpoint)
            except OSError as error:
                say(f"tfrl: warning: {error} Training goes on.", is_result=False)
            self._saved_at = time.monotonic()

    def save(self) -> None:
        """The last save. If the run's folder refuses it, a temporary one may still take it."""
        try:
            self._save_in(self._folder.out)
        except atomic.WriteError:
            rescue = None
            try:
                self._save_in(rescue := locate(tempfile.mkdtemp(prefix="tfrl-run-")))
            except OSError:
                if rescue is not None:
                    atomic.prune(rescue)
            raise

    def _save_in(self, out: AnyPath) -> None:
        self._algorithm.save(out / "checkpoint")
        self._out = out
        say(f"Checkpoint at step {self._algorithm.env_steps:,}: {out / 'checkpoint'}")

    def save_after_failure(self) -> None:
        """Its own failure must not hide the one that ended the run."""
        if self._algorithm.env_steps > self._first_step:
            try:
                self.save()
            except (TfrlError, OSError, MemoryError) as error:
                say(f"tfrl: warning: {error}", is_result=False)

    def say_how_to_resume(self) -> None:
        with contextlib.suppress(OSError):
            if (self._out / "checkpoint" / checkpoint.MANIFEST).exists():
                say(f"To resume: {shlex.join([*self._command, '--out', str(self._out), '--resume'])}")
