"""`tfrl train --seeds`: one process for each seed, as many at once as there are cores."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

from tfrl.cli.keeping import say
from tfrl.cli.quiet import ENDING_SIGNALS
from tfrl.memory import num_cores
from tfrl.storage.checkpoint import MANIFEST
from tfrl.storage.paths import AnyPath


def without_flag(words: list[str], count: int) -> list[str]:
    """A command line less `--seeds` and its `count` values."""
    place = next(index for index, word in enumerate(words) if word.partition("=")[0] == "--seeds")
    return words[:place] + words[place + 1 + (0 if "=" in words[place] else count) :]


class SideBySide:
    """Each seed is the run that `words` would be, in `seed-N` under `out`, and under `logs`."""

    def __init__(self, words: list[str], out: AnyPath, logs: AnyPath) -> None:
        self._words, self._out, self._logs = words, out, logs
        self._running: set[subprocess.Popen[str]] = set()
        self._signal: int | None = None

    def run(self, seeds: list[int]) -> int:
        """Gives the exit status: 0 only if every seed's is."""
        # A stop may have come before some seeds' turn. If none has a checkpoint, each says so.
        begun = {seed for seed in seeds if (self._out / f"seed-{seed}" / "checkpoint" / MANIFEST).exists()}
        self._not_begun = set(seeds) - begun if begun else set()
        cores = num_cores()
        width = min(len(seeds), cores)
        threads = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"), str(cores // width))
        self._environment = threads | dict(os.environ) | {"PYTHONUNBUFFERED": "1"}
        with contextlib.ExitStack() as stack:
            for number in ENDING_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, self._pass_on))
            statuses = list(stack.enter_context(ThreadPoolExecutor(width)).map(self._train, seeds))
        if self._signal is not None:
            say("Stopped. Each seed that had begun is saved. To go on with all, repeat the command with --resume.")
            return 128 + self._signal
        if failed := [str(seed) for seed, status in zip(seeds, statuses, strict=True) if status]:
            say(f"tfrl: error: these seeds failed: {', '.join(failed)}.", is_result=False)
            return 1
        say(f"To draw their spread: tfrl plot {self._logs}")
        return 0

    def _train(self, seed: int) -> int | None:
        if self._signal is not None:
            return None
        own = ["--seed", seed, "--out", self._out / f"seed-{seed}", "--log-dir", self._logs / f"seed-{seed}"]
        words = [word for word in self._words if word != "--resume" or seed not in self._not_begun]
        command = [sys.executable, "-m", "tfrl", "train", *words, *map(str, own)]
        # In a session of its own, so that a terminal's Ctrl-C reaches it once, by way of this process.
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment,
            errors="replace",
            start_new_session=True,
        ) as process:
            self._running.add(process)
            if self._signal is not None:
                process.send_signal(self._signal)
            for line in process.stdout or ():
                say(f"[seed {seed}] {line.rstrip()}")
        self._running.discard(process)
        return process.returncode

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        self._signal = self._signal or number
        for process in list(self._running):
            process.send_signal(number)
