"""The harness's side of a run: installs the contestants and starts each in a fresh process."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import venv
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from .stopwatch import WAITING, Job

Result = dict[str, Any]

_TASKS = ["gymnasium==1.4.0", "box2d==2.3.10", "pygame-ce==2.5.9", "scipy==1.17.1"]
PEERS = {
    "d3rlpy": [
        "torch==2.13.0",
        "d3rlpy==2.8.1",
        "mujoco==4.2.0",
        "imageio==2.39.0",
        "pygame-ce==2.5.9",
    ],
    "sb3": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.2",
        *_TASKS,
        "ale-py==0.12.1",
        "opencv-python-headless==5.1.0.95",
    ],
    "sbx": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        "sbx-rl==0.28.0",
        "jax==0.10.2",
        "flax==0.12.8",
        *_TASKS,
    ],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2", "flax==0.12.8", "gymnasium==1.4.0"],
}
# As a user gets it, with SciPy for the tasks in real units. Keras loads that too, and would load Matplotlib.
_TFRL = ["--editable", f"{Path(__file__).resolve().parents[2]}[atari,box2d]", "scipy"]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREAD_COUNTS = sorted({1, max(CORES // 2, 1), CORES})

_LIST_INSTALLED = (
    "import importlib.metadata as m\n"
    "for d in m.distributions(): print(f\"{d.name.replace('_', '-').lower()}=={d.version.split('+')[0]}\")"
)


class RunFailed(Exception):
    """A contestant could not be installed, or crashed."""


class TimedOut(RunFailed):
    """A contestant ran out of time."""


@dataclass
class _Process:
    """A contestant that has been started. `timeout` is how long it may take over each answer."""

    name: str
    job: Job
    process: subprocess.Popen[str]
    errors: IO[str]
    timeout: float

    def wait_for_turn(self) -> None:
        self._read_until(lambda line: line.strip() == WAITING)

    def take_turn(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.wait_for_turn()

    def finish(self) -> Result:
        self.process.stdin.close()
        return json.loads(self._read_until(lambda line: line.startswith('{"'))) | {"threads": self.job.get("threads")}

    def _read_until(self, is_wanted: Callable[[str], bool]) -> str:
        deadline, watchdog = time.monotonic() + self.timeout, threading.Timer(self.timeout, self.process.kill)
        watchdog.start()
        try:
            if line := next(filter(is_wanted, self.process.stdout), None):
                return line
        finally:
            watchdog.cancel()
        if time.monotonic() >= deadline:
            raise TimedOut(f"{self.name} took more than {self.timeout:g} s; see --timeout")
        code = self.process.wait()
        self.errors.seek(0)
        raise RunFailed(f"{self.name} exited with {code}:\n{self.errors.read()[-3000:]}")


@dataclass
class Launcher:
    peers: Path
    timeout: float
    _pythons: dict[str, Path] = field(default_factory=dict)

    def use_own_python(self, contestant: str) -> None:
        """Installs nothing for it, and runs it in this process's environment."""
        self._pythons[contestant] = Path(sys.executable)

    def run(self, contestant: str, job: Job) -> Result:
        """One job in one process. The result is what the contestant passed to `stopwatch.report`."""
        with self._started(contestant, job) as process:
            return process.finish()

    def run_peer(self, peer: str, job: Job, earlier: list[Result]) -> Result:
        """The first round tries several thread counts and keeps the best; later ones reuse that count."""
        counts = [earlier[0]["threads"]] if earlier else THREAD_COUNTS
        return max((self.run(peer, {**job, "threads": count}) for count in counts), key=lambda run: run["steps_per_s"])

    def take_turns(self, entries: dict[str, tuple[str, Job]], rounds: int) -> dict[str, Result]:
        """Warms up a process for each (contestant, job), and gives each a turn in every round.

        A shared host's speed can halve within a minute, so only turns that are seconds apart can be compared.
        An entry that runs out of time as it warms up has no result.
        """
        with contextlib.ExitStack() as stack:
            ready = {}
            for label, entry in entries.items():
                process = stack.enter_context(self._started(*entry))
                with contextlib.suppress(TimedOut):
                    process.wait_for_turn()
                    ready[label] = process
            for number in range(rounds):
                for label in sorted(ready, reverse=number % 2 == 1):  # None always goes first.
                    ready[label].take_turn()
            return {label: process.finish() for label, process in ready.items()}

    @contextlib.contextmanager
    def _started(self, contestant: str, job: Job) -> Iterator["_Process"]:
        if contestant not in self._pythons:
            self._pythons[contestant] = self._install(contestant)
        command = [str(self._pythons[contestant]), "-m", f"contestants.{job.get('module', f'run_{contestant}')}"]
        # A GPU that only some of the libraries can use would decide the comparison.
        hidden = {} if "device" in job else {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(
                [*command, json.dumps({**job, "launched": time.time()})],
                cwd=Path(__file__).parents[1],
                env={**os.environ, **hidden, **job.get("switches", {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            ) as process,
        ):
            try:
                yield _Process(contestant, job, process, errors, self.timeout)
            finally:
                process.kill()

    def _install(self, peer: str) -> Path:
        folder = self.peers.absolute() / peer
        python = folder / "bin" / "python"
        if not python.exists():
            print(f"Creating {folder}", file=sys.stderr)
            venv.create(folder, with_pip=True, symlinks=True)
        # Asking the interpreter also catches an interrupted installation and a changed pin.
        installed = subprocess.check_output([python, "-c", _LIST_INSTALLED], text=True).split()
        wanted = _TFRL if peer == "tfrl" else PEERS[peer]
        install = [str(python), "-m", "pip", "install", "-qq", *wanted]
        if not set(wanted) <= set(installed) and subprocess.call(install, stdout=sys.stderr):
            raise RunFailed(f"Could not install {peer} in {folder}")
        return python
