"""`tfrl train --seeds`: one process for each seed, as many at once as there are cores."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

from tfrl.cli import run_groups
from tfrl.cli.autosave import RunFolder, handling_signals
from tfrl.cli.console import note, say
from tfrl.cli.run_results import SavedRun
from tfrl.memory import num_cores
from tfrl.metrics import readable
from tfrl.storage.checkpoint import MANIFEST


class MultiSeedRun:
    """Runs one command for each seed.

    Args:
        words: The words after `tfrl train`, with `--seeds` among them.
        seeds: The values of `--seeds`.
        folder: Each seed's run and logs go to `seed-N` in it.
    """

    def __init__(self, words: list[str], seeds: list[int], folder: RunFolder) -> None:
        flag = next(index for index, word in enumerate(words) if word.partition("=")[0] == "--seeds")
        self._words = words[:flag] + words[flag + 1 + (0 if "=" in words[flag] else len(seeds)) :]
        self._seeds, self._out, self._logs = seeds, folder.out, folder.logs
        # A stop may have come before some seeds' turn, and those cannot resume. If none can, each says so.
        begun = {seed for seed in seeds if (folder.out / f"seed-{seed}" / "checkpoint" / MANIFEST).exists()}
        self._not_begun = set(seeds) - begun if begun else set()
        self._width = min(len(seeds), num_cores())
        threads = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"), str(num_cores() // self._width))
        shared_gpu = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}  # Or the first process would take all of its memory.
        self._environment = threads | shared_gpu | dict(os.environ) | {"PYTHONUNBUFFERED": "1"}
        self._running: set[subprocess.Popen[str]] = set()
        self._signal: int | None = None

    def run(self) -> int:
        """Trains all the seeds, and returns the exit status: 0 only if every seed's is."""
        with handling_signals(self._pass_on), ThreadPoolExecutor(self._width) as pool:
            statuses = list(pool.map(self._train, self._seeds))
        if self._signal is not None:
            say("Stopped. Each seed that had begun is saved. To go on with all, repeat the command with --resume.")
            return 128 + self._signal
        failed = [seed for seed, status in zip(self._seeds, statuses, strict=True) if status]
        self._sum_up([seed for seed in self._seeds if seed not in failed], is_all=not failed)
        if failed:
            note(f"tfrl: error: these seeds failed: {', '.join(map(str, failed))}.")
            return 1
        say(f"To draw their spread: tfrl plot {self._logs}")
        say(f"To compare them with other runs: tfrl compare {self._out} OTHER")
        return 0

    def _sum_up(self, seeds: list[int], is_all: bool) -> None:
        runs = [SavedRun.read(self._out / f"seed-{seed}" / "checkpoint") for seed in seeds]
        if not (scored := [(run, run.score) for run in runs if run.score is not None]):
            if runs:
                say(f"\nFinished seeds: {', '.join(map(str, seeds))}. None has an evaluation to sum up.")
            return
        say("\nSummary:" if is_all else "\nSummary, without the seeds that failed, which may flatter it:")
        for run, score in scored:
            say(f"Seed {run.seed}: mean return {readable(score.mean_return)} after {run.steps:,} steps")
        say(f"\n{run_groups.report(run_groups.grouped([[run for run, _ in scored]], include_unfinished=False))}\n")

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
