"""What a run reports: its results in `log_dir`, as JSON lines and for TensorBoard, and its progress."""

import atexit
import contextlib
import json
import logging
import math
import queue
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

import tensorflow as tf
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from tfrl.errors import CheckpointError
from tfrl.metrics import Results, flatten, readable
from tfrl.storage import atomic
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import AnyPath, locate
from tfrl.storage.run_logs import Position, RunLog
from tfrl.storage.state import Json

_LOGGER = logging.getLogger("tfrl")
# The pause between uploads is a twentieth of the run's age, within these bounds. A failed write waits as long.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 300.0
# How long training waits for an upload, counted from its start: to flush, and to save a checkpoint or to close.
_SHORT_WAIT_S, _LONG_WAIT_S = 5.0, 30.0
# How many times its size `metrics.jsonl` may have cost in uploads: while training, and at a flush.
_TRAINING_BUDGET, _FLUSH_BUDGET = 2.0, 6.0


class LogFolder:
    """Writes `metrics.jsonl`, one line for each iteration, and TensorBoard events. A thread uploads remote ones.

    What the folder holds stays as it is until `start` or `write`, so to load a checkpoint disturbs nothing.

    Args:
        path: The `log_dir`.
        run_id: The run's id, unless it will `resume` another.
        saves_checkpoints: Whether the run will save to `checkpoint_folder` unasked.
        hparams: The serialised `Event` with the run's settings, for TensorBoard.
    """

    def __init__(
        self, path: str, run_id: str | None = None, saves_checkpoints: bool = False, hparams: bytes = b""
    ) -> None:
        self._hparams = hparams
        self._root, self._saves_checkpoints = locate(path).resolve(), saves_checkpoints
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            (probe := self._root / f".tfrl-{atomic.new_token()}.tmp").open("xb").close()
            probe.unlink()
        except OSError as error:
            raise WriteError(self._describe(error)) from error
        # The last is the present one. Any before it were left behind by `resume`, and still have lines that wait.
        self._logs = [RunLog(self._root, saves_checkpoints, {"run_id": run_id}, Position(), hparams)]
        self._has_started = self._has_warned = False
        self._error: Exception | None = None
        self._made_at, self._sent_at, self._send_at = time.monotonic(), -math.inf, -math.inf
        self._requests: queue.SimpleQueue[tuple[float, bool, threading.Event] | None] = queue.SimpleQueue()
        self._uploader = threading.Thread(target=self._upload, name="tfrl-logs", daemon=True)
        self._done = threading.Event()
        self._done.set()

    def saved_session(self) -> str:
        """A state's `log_session`, for `resume`. The next `write` is sent at once, so that the logs keep up."""
        self._send_at = -math.inf
        return self._logs[-1].saved_session()

    def resume(self, state: Json, position: Position) -> None:
        """Makes what follows go on from `position` in the logs of the run that gave `state`."""
        self._logs.append(RunLog(self._root, self._saves_checkpoints, state, position, self._hparams))
        self._has_started = False

    def start(self) -> None:
        """Takes over the folder, before a callback can save there. Later calls do nothing."""
        if not self._has_started:
            self._has_started = True
            self._send(_TRAINING_BUDGET, _SHORT_WAIT_S, claim=True)
            self._send_at = -math.inf

    def write(self, result: Mapping[str, object], step: int) -> None:
        """Logs an iteration's `result`. `step` is its place on TensorBoard's x axis."""
        log, event = self._logs[-1], tf.compat.v1.Event(wall_time=time.time(), step=step)
        for path, value in flatten(result):
            if math.isfinite(value):
                event.summary.value.add(tag="/".join(path), simple_value=value)
        position = Position(cast(int, result.get("training_iteration", 0)), step)
        log.lines.append((json.dumps(_without_nan(result)).encode() + b"\n", position))
        log.events.append(event.SerializeToString())
        if time.monotonic() >= self._send_at or (isinstance(self._root, Path) and self._error is None):
            self._send(_TRAINING_BUDGET, 0.0)

    def flush(self) -> None:
        self._send(_FLUSH_BUDGET, _SHORT_WAIT_S)

    def checkpoint_folder(self) -> AnyPath:
        """Where this run's periodic checkpoint belongs: beside its logs, even if another run has moved those."""
        is_done = self._send(_TRAINING_BUDGET, _LONG_WAIT_S, claim=True)
        if not is_done or (folder := self._logs[-1].folder) is None:
            raise WriteError(f"Could not save a checkpoint. {self._describe(self._error)}")
        return folder / "checkpoint"

    def close(self) -> None:
        """Writes what waits. Lines that `log_dir` does not take go to a temporary file."""
        self._send(math.inf, _LONG_WAIT_S)
        self._requests.put(None)
        atexit.unregister(self.close)
        if lines := b"".join(line for log in self._logs[:] for line, _ in log.lines[:]):
            fate = "are lost"
            with contextlib.suppress(OSError):
                with tempfile.NamedTemporaryFile(prefix="tfrl-metrics-", suffix=".jsonl", delete=False) as file:
                    file.write(lines)
                fate = f"are in {file.name}"
            warnings.warn(f"{self._describe(self._error)} Its last lines {fate}.", RuntimeWarning, stacklevel=2)

    def _send(self, upload_budget: float, wait_s: float, claim: bool = False) -> bool:
        """Has what waits delivered. False if an upload is still under way `wait_s` after it began."""
        if not self._done.wait(max(self._sent_at + wait_s - time.monotonic(), 0)):
            return False
        self._sent_at = now = time.monotonic()
        self._send_at = now + min(max((now - self._made_at) / 20, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        if isinstance(self._root, Path):
            self._deliver(upload_budget, claim)
        elif self._uploader.ident or claim or self._logs[-1].lines:
            if self._uploader.ident is None:
                self._uploader.start()
                atexit.register(self.close)
            self._requests.put((upload_budget, claim, done := threading.Event()))
            self._done = done
            done.wait(wait_s)
        if (error := self._error) is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self._describe(error)} Training goes on, and logging when it can.", RuntimeWarning, 3)
        return self._done.is_set()

    def _upload(self) -> None:
        for upload_budget, claim, done in iter(self._requests.get, None):
            self._deliver(upload_budget, claim)
            done.set()

    def _deliver(self, upload_budget: float, claim: bool) -> None:
        try:
            while len(self._logs) > 1:
                self._logs[0].deliver(math.inf)
                del self._logs[0]
            self._logs[0].deliver(upload_budget, claim)
            self._error = None
        except (OSError, CheckpointError) as error:
            self._error = error

    def _describe(self, error: Exception | None) -> str:
        text = "it does not answer" if error is None else getattr(error, "strerror", None) or str(error)
        return f"Could not write to log_dir {self._root}: {' '.join(text.split()).rstrip('.')}."


def _without_nan(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _without_nan(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def status_of(result: Results) -> str:
    """How a run is doing, in a few words: its mean return, or its loss where it learns from data and plays nothing."""
    if "env_runners" in result:
        mean = result["env_runners"].get("episode_return_mean", math.nan)
        return f"return {readable(mean)}" if math.isfinite(mean) else "no episode yet"
    learned, held_out = result.get("learners", {}), result.get("held_out", {})
    name = next((name for name in ("total_loss", "critic_loss", *held_out) if name in learned), None)
    text = "" if name is None else f"{name.removeprefix('total_').replace('_', ' ')} {learned[name]:.3g}"
    return f"{text} (held out {held_out[name]:.3g})" if name in held_out else text


class ProgressReport:
    """A line every few seconds: to the logger "tfrl" once that is set up, and until then on standard error.

    There, a terminal gets a live bar instead. The first line names the `devices` that the run is on.
    """

    _SECONDS_BETWEEN_LINES = 5.0

    def __init__(self, name: str, start: int, target: int, devices: Iterable[str] = ()) -> None:
        self._name, self._target = name, target
        self._where = f"  on {names}" if (names := ", ".join(dict.fromkeys(devices))) else ""
        self._last_line = -math.inf
        self._waiting = ""
        self._bar: Progress | None = None
        self._logs = _LOGGER.level > logging.INFO or (_LOGGER.isEnabledFor(logging.INFO) and _LOGGER.hasHandlers())
        if not self._logs and sys.stderr is not None and sys.stderr.isatty():
            columns = (
                BarColumn(),  # On a narrow terminal the bar gives way, and the figures stay whole.
                MofNCompleteColumn(table_column=Column(no_wrap=True)),
                TimeRemainingColumn(table_column=Column(no_wrap=True)),
                TextColumn("{task.description}"),
            )
            self._bar = Progress(TextColumn(name), *columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("compiling", total=target, completed=start)
            self._bar.console.print(name + self._where, markup=False, highlight=False)
            self._bar.start()

    def write(self, result: Results, step: int) -> None:
        status = f"{status_of(result)}  {result['timers']['env_steps_per_second']:,.0f} steps/s"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=status)
            return
        self._waiting = f"{self._name}  {step:,}/{self._target:,} steps  {status}{self._where}"
        if time.monotonic() - self._last_line >= self._SECONDS_BETWEEN_LINES:
            self._print()

    def _print(self) -> None:
        if self._logs:
            _LOGGER.info(self._waiting)
        else:
            with contextlib.suppress(OSError):  # A full disk, a closed pipe or a lost terminal must not end training.
                print(self._waiting, file=sys.stderr, flush=True)
        self._last_line, self._waiting, self._where = time.monotonic(), "", ""

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
        elif self._waiting:
            self._print()
