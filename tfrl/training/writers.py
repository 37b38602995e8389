"""Where results go. A writer is one `write` method."""

import json
import logging
import math
import sys
import time
from pathlib import Path
from typing import Any

import tensorflow as tf
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from tfrl.metrics import flatten
from tfrl.storage.checkpoint import WriteError

_LOGGER = logging.getLogger("tfrl")


class LogFolder:
    """`metrics.jsonl`, one line for each iteration, and TensorBoard events, both against steps sampled."""

    def __init__(self, folder: str) -> None:
        path = Path(folder).expanduser()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lines = (path / "metrics.jsonl").open("a", encoding="utf-8", buffering=1)
        except OSError as error:
            raise WriteError(f"Could not write to log_dir {path}: {error.strerror}.") from error
        self._events = tf.summary.create_file_writer(str(path), max_queue=100, flush_millis=2000)

    def write(self, result: dict[str, Any], step: int) -> None:
        self._lines.write(json.dumps(_without_nan(result)) + "\n")
        # One record for all the scalars: `tf.summary.scalar` on each would take longer than a quick iteration.
        summary = tf.compat.v1.Summary()
        for path, value in flatten(result):
            if math.isfinite(value):
                summary.value.add(tag="/".join(path), simple_value=value)
        with self._events.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    return value if math.isfinite(value) else None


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

    def write(self, result: dict[str, Any], step: int) -> None:
        mean = result["env_runners"]["episode_return_mean"]
        status = f"return {mean:,.1f}" if math.isfinite(mean) else "no episode yet"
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
            print(self._waiting, file=sys.stderr, flush=True)
        self._last_line, self._waiting = time.monotonic(), ""

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._waiting:
            self._print()
