"""`ProgressReport`: how far `learn` has come."""

import contextlib
import logging
import math
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from tfrl.metrics import Results, readable

_LOGGER = logging.getLogger("tfrl")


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
