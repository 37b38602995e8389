"""The harness's side of a run: installs the contestants and starts each in a fresh process."""

import json
import os
import subprocess
import sys
import time
import venv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
        "gymnasium==1.4.0",
        "ale-py==0.12.1",
        "opencv-python-headless==5.1.0.95",
    ],
    "sbx": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        "sbx-rl==0.28.0",
        "jax==0.10.2",
        "flax==0.12.8",
        "gymnasium==1.4.0",
    ],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2", "flax==0.12.8", "gymnasium==1.4.0"],
}
# As a user gets it. Beside the tools of development, Keras would also load SciPy and Matplotlib.
_TFRL = ["--editable", f"{Path(__file__).resolve().parents[2]}[atari]"]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_LIST_INSTALLED = (
    "import importlib.metadata as m\n"
    "for d in m.distributions(): print(f\"{d.name.replace('_', '-').lower()}=={d.version.split('+')[0]}\")"
)


class RunFailed(Exception):
    """A contestant could not be installed, or crashed."""


class TimedOut(RunFailed):
    """A contestant ran out of time."""


@dataclass
class Launcher:
    peers: Path
    timeout: float
    _pythons: dict[str, Path] = field(default_factory=dict)

    def use_own_python(self, contestant: str) -> None:
        """Installs nothing for it, and runs it in this process's environment."""
        self._pythons[contestant] = Path(sys.executable)

    def run(self, contestant: str, job: dict[str, Any]) -> dict[str, Any]:
        """One job in one process. The result is what the contestant passed to `stopwatch.report`."""
        if contestant not in self._pythons:
            self._pythons[contestant] = self._install(contestant)
        command = [str(self._pythons[contestant]), "-m", f"contestants.run_{contestant}"]
        # A GPU that only some of the libraries can use would decide the comparison.
        hidden = {} if "device" in job else {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}
        try:
            process = subprocess.run(
                [*command, json.dumps({**job, "launched": time.time()})],
                cwd=Path(__file__).parents[1],
                env={**os.environ, **hidden, **job.get("switches", {})},
                capture_output=True,
                text=True,
                timeout=self.timeout,
            )
        except subprocess.TimeoutExpired:
            raise TimedOut(f"{contestant} took more than {self.timeout:g} s; see --timeout") from None
        if process.returncode:
            raise RunFailed(f"{contestant} exited with {process.returncode}:\n{process.stderr[-3000:]}")
        return json.loads(process.stdout.splitlines()[-1]) | {"threads": job.get("threads")}

    def run_peer(self, peer: str, job: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, Any]:
        """The first round tries several thread counts and keeps the best; later ones reuse that count."""
        counts = [earlier[0]["threads"]] if earlier else sorted({1, max(CORES // 2, 1), CORES})
        runs = [self.run(peer, {**job, "threads": count}) for count in counts]
        if job["task"] == "solve":
            return min(runs, key=lambda run: run["solved_s"] or float("inf"))
        return max(runs, key=lambda run: run["steps_per_s"])

    def _install(self, peer: str) -> Path:
        folder = self.peers.absolute() / peer
        python = folder / "bin" / "python"
        if not python.exists():
            print(f"Creating {folder}", file=sys.stderr)
            venv.create(folder, with_pip=True, symlinks=True)
        # Asking the interpreter also catches an interrupted installation and a changed pin.
        installed = subprocess.check_output([python, "-c", _LIST_INSTALLED], text=True).split()
        wanted = _TFRL if peer == "tfrl" else PEERS[peer]
        install = [str(python), "-m", "pip", "install", *wanted]
        if not set(wanted) <= set(installed) and subprocess.call(install, stdout=sys.stderr):
            raise RunFailed(f"Could not install {peer} in {folder}")
        return python
