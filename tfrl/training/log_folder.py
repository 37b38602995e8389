"""`LogFolder`: results as JSON lines and for TensorBoard. Once it is open, a failure to write is only a warning."""

import contextlib
import json
import math
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import tensorflow as tf

from tfrl.metrics import flatten
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import AnyPath, locate

_WRITE_ERRORS = (OSError, tf.errors.OpError)
_MAX_WAITING_LINES = 10_000
_WAIT_PER_SECOND_WRITING = 20  # An object store uploads the whole file for each append.
_RETRY_EVENTS_S = 60.0  # Each try leaves a file.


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
