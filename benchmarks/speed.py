"""Times tfrl beside its peers on this machine's CPU, and merges the figures into results/speed.json.

The libraries take turns, one process each, so that a change in load touches both sides of a ratio.
Steps per second are measured after warm-up. Start-up runs from process start to the end of warm-up, and so
includes imports and compilation. Figures are medians over the rounds.
"""

import argparse
import dataclasses
import datetime
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from contestants.launch import CORES, Launcher, RunFailed, TimedOut
from rich.console import Console
from rich.table import Table
from workloads import DEFAULTS, WORKLOADS

HERE = Path(__file__).resolve().parent
MODES = ("auto", "xla", "graph")

Runs = list[dict[str, Any]]
# Each experiment yields rows: a key in the results file, the printed columns, and the runs behind them.
Rows = Iterator[tuple[str, dict[str, Any], dict[str, Runs]]]
Experiment = Callable[[str, Launcher, argparse.Namespace], Rows]


def versus_peers(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    job, peers = _job(name, args), WORKLOADS[name].peers
    runs: dict[str, Runs] = {contestant: [] for contestant in ("tfrl", *peers)}
    for _ in range(args.rounds):
        runs["tfrl"].append(launcher.run("tfrl", job))
        for peer in peers:
            runs[peer].append(launcher.run_peer(peer, job, runs[peer]))
    for peer in peers:
        ours, theirs = runs["tfrl"], runs[peer]
        sizes = ours[0]["parameters"], theirs[0]["parameters"]
        if abs(sizes[0] / sizes[1] - 1) > 0.02:  # PyTorch's LSTM has a second bias.
            print(f"Warning: tfrl trains {sizes[0]:,} parameters and {peer} {sizes[1]:,}", file=sys.stderr)
        ratios = _ratios(ours, theirs)
        row = {"ratio": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}
        row |= _costs(ours) | _costs(theirs, "peer_") | {"peer_threads": theirs[0]["threads"]}
        yield f"{name}/{peer}", row, {"tfrl": ours, peer: theirs}


def compile_modes(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    runs: dict[str, Runs] = {mode: [] for mode in MODES}
    hopeless = set()
    for _ in range(args.rounds):
        for mode in [mode for mode in MODES if mode not in hopeless]:
            try:
                runs[mode].append(launcher.run("tfrl", _job(name, args, compile=mode)))
            except TimedOut:
                if mode == "auto":
                    raise
                hopeless.add(mode)
    speeds = {mode: _median(runs[mode], "steps_per_s") for mode in MODES if runs[mode]}
    row = {f"{mode}_steps_per_s": speeds.get(mode, "timed out") for mode in MODES}
    yield name, row | {"auto_share_of_best": speeds["auto"] / max(speeds.values())}, runs


def versus_checkout(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    folders = {"here": HERE.parent, "there": args.against.resolve()}
    runs: dict[str, Runs] = {label: [] for label in folders}
    for number in range(args.rounds):
        for label in sorted(folders, reverse=number % 2 == 1):  # Neither always goes first.
            job = _job(name, args) | {"switches": {"PYTHONPATH": str(folders[label])}}
            runs[label].append(launcher.run("tfrl", job))
    ratios = _ratios(runs["here"], runs["there"])
    row = {"ratio": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}
    yield name, row | _costs(runs["here"]) | _costs(runs["there"], "their_"), runs


def versus_cpu(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    launcher.use_own_python("tfrl")  # It has CUDA's libraries, which a new environment would lack.
    devices = {"device": args.device, "cpu": "cpu"}
    runs: dict[str, Runs] = {label: [] for label in devices}
    for _ in range(args.rounds):
        for label, device in devices.items():
            runs[label].append(launcher.run("tfrl", _job(name, args) | {"device": device}))
    row = {
        "ran_on": " ".join(runs["device"][0]["devices"]),
        "by_default": "CPU" if runs["cpu"][0]["suits_cpu"] else "GPU",
    }
    ratio = {"ratio": statistics.median(_ratios(runs["device"], runs["cpu"]))}
    yield name, row | ratio | _costs(runs["device"]) | _costs(runs["cpu"], "cpu_"), runs


def scaling(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    settings = WORKLOADS[name].settings
    fields = ["replay_capacity"] if "replay_capacity" in settings else ["num_envs", "rollout_fragment_length"]
    changes: dict[str, dict[str, int]] = {"1x": {}}
    changes |= {f"10x {field}": {field: 10 * settings[field]} for field in fields}
    runs: dict[str, Runs] = {label: [] for label in changes}
    for _ in range(args.rounds):
        for label, change in changes.items():
            runs[label].append(launcher.run("tfrl", _job(name, args, **change)))
    for label in changes:
        yield f"{name}/{label}", _costs(runs[label]), {"tfrl": runs[label]}


def time_to_solve(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    runs: dict[str, Runs] = {"tfrl": [], "tfrl-tensor": [], "sb3": []}
    for seed in range(args.rounds):
        job = {"task": "solve", "algorithm": "PPO", "env": name, "seed": seed}
        runs["tfrl"].append(launcher.run("tfrl", job))
        runs["tfrl-tensor"].append(launcher.run("tfrl", job | {"env": f"tfrl/{name}"}))
        runs["sb3"].append(launcher.run_peer("sb3", job | {"settings": runs["tfrl"][0]["settings"]}, runs["sb3"]))
    for label, attempts in runs.items():
        solved = [run for run in attempts if run["solved_s"] is not None]
        times = [run["solved_s"] for run in solved]
        row = {
            "seeds_solved": len(solved),
            "seeds": len(attempts),
            "seconds": statistics.median(times) if solved else None,
            "min": min(times, default=None),
            "max": max(times, default=None),
            "steps": _median(solved, "steps") if solved else None,
        }
        yield f"{name}/{label}", row, {label: attempts}


# name: the experiment, and what it runs on when no workload is named
EXPERIMENTS: dict[str, tuple[Experiment, list[str]]] = {
    "peers": (versus_peers, list(WORKLOADS)),
    "modes": (compile_modes, list(WORKLOADS)),
    "against": (versus_checkout, list(DEFAULTS)),
    "device": (versus_cpu, ["ppo-4-epochs", "ppo-lstm", "ppo-tensor-wide", "sac-small", "sac", "ppo-breakout"]),
    "scale": (scaling, ["ppo-tensor", "ppo-4-epochs", "dqn"]),
    "solve": (time_to_solve, ["CartPole-v1"]),
}


def _job(name: str, args: argparse.Namespace, **changes: Any) -> dict[str, Any]:
    job = dataclasses.asdict((WORKLOADS | DEFAULTS)[name])
    return job | {"task": "speed", "seed": 0, "seconds": args.seconds, "settings": job["settings"] | changes}


def _ratios(ours: Runs, theirs: Runs) -> list[float]:
    return [own["steps_per_s"] / other["steps_per_s"] for own, other in zip(ours, theirs, strict=True)]


def _median(runs: Runs, figure: str) -> float:
    return statistics.median(run[figure] for run in runs)


def _costs(runs: Runs, prefix: str = "") -> dict[str, float]:
    return {prefix + figure: _median(runs, figure) for figure in ("steps_per_s", "startup_s", "peak_mb")}


def _hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.processor()),
        "cores": CORES,
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def _save(path: Path, experiment: str, key: str, entry: dict[str, Any]) -> None:
    """Row by row, so that an interrupted run keeps its work. Each row names its own day and hardware."""
    results = json.loads(path.read_text()) if path.exists() else {}
    stamp = {"date": datetime.date.today().isoformat(), "hardware": _hardware()}
    results.setdefault(experiment, {})[key] = entry | stamp
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_text(json.dumps(results, indent=1) + "\n")
    path.with_suffix(".tmp").replace(path)


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return value or "-"


def _print_table(rows: dict[str, dict[str, Any]]) -> None:
    table = Table("", box=None)
    for column in next(iter(rows.values())):
        table.add_column(column.replace("_per_", "/").replace("_", "\n"), justify="right")
    for key, row in rows.items():
        table.add_row(key, *map(_cell, row.values()))
    Console(width=160).print(table)  # A narrow terminal should wrap the lines, not cut the figures.


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS | DEFAULTS)}")
    add("--rounds", type=int, help="runs of each contestant (default: 3, and with --device 1)")
    add("--seconds", type=float, default=3, help="length of each timing (default: %(default)s)")
    add("--timeout", type=float, default=180, help="seconds allowed for one process (default: %(default)s)")
    add("--peers", type=Path, default=HERE.parent / ".peers", help="folder of the libraries' environments")
    add("--results", type=Path, default=HERE / "results" / "speed.json", help="file to merge results into")
    add("--modes", action="store_true", help=f"instead, time tfrl alone with compile={'/'.join(MODES)}")
    add("--against", type=Path, metavar="DIR", help="instead, time tfrl beside another checkout; nothing is saved")
    add("--device", metavar="NAME", help="instead, time tfrl on this device, such as gpu, beside itself on the CPU")
    add("--scale", action="store_true", help="instead, time tfrl alone at 1x and 10x the sizes")
    add("--solve", action="store_true", help="instead, time from process start to a solved CartPole")
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 1 if args.device else 3
    if unknown := [
        name for name in args.workloads if name not in (WORKLOADS | DEFAULTS if args.against else WORKLOADS)
    ]:
        parser.error(f"no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if min(args.rounds, args.seconds, args.timeout) <= 0:
        parser.error("--rounds, --seconds and --timeout must be positive")
    if args.solve and args.workloads:
        parser.error("--solve runs the CartPole preset, and takes no workload")
    if args.device and (fault := _fault_of(args.device)):
        parser.error(fault)
    return args


def _fault_of(device: str) -> str | None:
    """Why tfrl cannot run there. Another process asks, so that this one holds none of a GPU's memory."""
    code = "import sys; from tfrl import backend; backend.device_scope(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, device], capture_output=True, text=True)
    return (
        done.stderr.strip().rpartition("\n")[2].removeprefix("tfrl.errors.ConfigError: ") if done.returncode else None
    )


def main() -> int:
    args = _parse_arguments()
    launcher, failed = Launcher(args.peers, args.timeout), False
    for title in [flag for flag in ("modes", "against", "device", "scale", "solve") if getattr(args, flag)] or [
        "peers"
    ]:
        experiment, defaults = EXPERIMENTS[title]
        rows = {}
        for name in args.workloads or defaults:
            print(f"{title}: {name}", file=sys.stderr)
            try:
                for key, row, runs in experiment(name, launcher, args):
                    rows[key] = row
                    if title != "against":
                        _save(args.results, title, key, row | {"runs": runs})
            except RunFailed as error:  # The other workloads are still worth their time.
                print(error, file=sys.stderr)
                failed = True
        if rows:
            _print_table(rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
