"""What a run reports: its results in `log_dir`, as JSON lines and for TensorBoard, and its progress."""

import contextlib
import json
import logging
import math
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import tensorflow as tf
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from tfrl.metrics import Results, flatten, readable
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import AnyPath, locate

_WRITE_ERRORS = (OSError, tf.errors.OpError)
_MAX_WAITING_LINES = 10_000
_WAIT_PER_SECOND_WRITING = 20  # An object store uploads the whole file for each append.
_RETRY_EVENTS_S = 60.0  # Each try leaves a file.
_LOGGER = logging.getLogger("tfrl")


class LogFolder:
    """Writes `metrics.jsonl`, one line for each iteration, and TensorBoard events, in the folder `path`."""

    def __init__(self, path: str) -> None:
        self._folder = locate(path)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lines, self._events = _JsonLinesWriter(self._folder / "metrics.jsonl"), _EventWriter(self._folder)
        except _WRITE_ERRORS as error:
            raise WriteError(self._describe(error)) from error
        self._has_warned = False

    def write(self, result: Mapping[str, object], step: int) -> None:
        """Logs an iteration's `result`. `step` is its place on TensorBoard's x axis."""
        with self._warning_on_failure():
            self._lines.write(result)
        with self._warning_on_failure():
            self._events.write(result, step)

    def flush(self) -> None:
        for writer in (self._lines, self._events):
            with self._warning_on_failure():
                writer.flush()

    def close(self) -> None:
        self.flush()
        self._events.close()

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except _WRITE_ERRORS as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"{self._describe(error)} Training goes on, and logging when it can."
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _describe(self, error: Exception) -> str:
        text = error.message if isinstance(error, tf.errors.OpError) else getattr(error, "strerror", None) or str(error)
        return f"Could not write to log_dir {self._folder}: {' '.join(text.split())}."


class _JsonLinesWriter:
    """Appends results to a JSON Lines file. Lines that could not be written wait for the next try."""

    def __init__(self, file: AnyPath) -> None:
        file.open("ab").close()
        self._file = file
        self._waiting: deque[bytes] = deque(maxlen=_MAX_WAITING_LINES)
        self._next_append = -math.inf  # Only a remote file ever waits.

    def write(self, result: Mapping[str, object]) -> None:
        self._waiting.append(json.dumps(_without_nan(result)).encode() + b"\n")
        if time.monotonic() >= self._next_append:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        if isinstance(self._file, Path):
            self._append_locally(self._file)
            return
        start = time.monotonic()
        try:
            with self._file.open("ab") as stream:
                stream.write(b"".join(self._waiting))
            self._waiting.clear()
        finally:
            self._next_append = time.monotonic() + _WAIT_PER_SECOND_WRITING * (time.monotonic() - start)

    def _append_locally(self, file: Path) -> None:
        with file.open("a+b", buffering=0) as stream:
            if stream.tell():  # A run that was killed may have left half a line, which would spoil the next too.
                stream.seek(-1, 2)
                if stream.read(1) != b"\n":
                    stream.write(b"\n")
            while self._waiting:
                if (written := stream.write(self._waiting[0])) < len(self._waiting[0]):
                    stream.truncate(stream.tell() - written)
                    raise OSError("there is no room for another line")
                self._waiting.popleft()


class _EventWriter:
    """Writes TensorBoard events. It begins a new file after a failure, since TensorBoard stops at a torn record."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._retry_at = folder, -math.inf
        self._writer: tf.summary.SummaryWriter | None = self._new_writer()

    def _new_writer(self) -> tf.summary.SummaryWriter:
        return tf.summary.create_file_writer(str(self._folder), max_queue=100, flush_millis=2000)

    def write(self, result: Mapping[str, object], step: int) -> None:
        if self._writer is None and time.monotonic() < self._retry_at:
            return
        # One record for all the scalars: `tf.summary.scalar` on each would take longer than a quick iteration.
        summary = tf.compat.v1.Summary()
        for path, value in flatten(result):
            if math.isfinite(value):
                summary.value.add(tag="/".join(path), simple_value=value)
        with self._closing_on_failure():
            self._writer = self._writer or self._new_writer()
            with self._writer.as_default():
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)

    def flush(self) -> None:
        if self._writer is not None:
            with self._closing_on_failure():
                self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(*_WRITE_ERRORS):
                writer.close()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except _WRITE_ERRORS:
            self._retry_at = time.monotonic() + _RETRY_EVENTS_S
            self.close()
            raise


def _without_nan(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _without_nan(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _losses(result: Results) -> str:
    """For learning from data, which plays no episodes."""
    learned, held_out = result.get("learners", {}), result.get("held_out", {})
    name = next((name for name in ("total_loss", "critic_loss", *held_out) if name in learned), None)
    text = "" if name is None else f"{name.removeprefix('total_').replace('_', ' ')} {learned[name]:.3g}"
    return f"{text} (held out {held_out[name]:.3g})" if name in held_out else text


class ProgressReport:
    """A line every few seconds: to the logger "tfrl" once that is set up, and until then on standard error.

    There, a terminal gets a live bar instead.
    """

    _SECONDS_BETWEEN_LINES = 5.0

    def __init__(self, name: str, start: int, target: int) -> None:
        self._name, self._target = name, target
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
            self._bar.start()

    def write(self, result: Results, step: int) -> None:
        if "env_runners" in result:
            mean = result["env_runners"]["episode_return_mean"]
            status = f"return {readable(mean)}" if math.isfinite(mean) else "no episode yet"
        else:
            status = _losses(result)
        status += f"  {result['timers']['env_steps_per_second']:,.0f} steps/s"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=status)
            return
        self._waiting = f"{self._name}  {step:,}/{self._target:,} steps  {status}"
        if time.monotonic() - self._last_line >= self._SECONDS_BETWEEN_LINES:
            self._print()

    def _print(self) -> None:
        if self._logs:
            _LOGGER.info(self._waiting)
        else:
            with contextlib.suppress(OSError):  # A full disk, a closed pipe or a lost terminal must not end training.
                print(self._waiting, file=sys.stderr, flush=True)
        self._last_line, self._waiting = time.monotonic(), ""

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
        elif self._waiting:
            self._print()
