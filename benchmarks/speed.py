"""Times tfrl beside its peers on this machine's CPU, and merges the figures into results/speed.json.

Each library has a process of its own, and after warm-up they take short turns, so that a change in load touches both
sides of a ratio. Ratios are medians over the rounds. Start-up runs from process start to the end of warm-up, and so
includes imports and compilation. tfrl's process has TensorFlow's defaults, but for Breakout's, which is set up as
`tfrl train` sets up its own. The LSTM's peer is sb3-contrib's RecurrentPPO.
"""

import argparse
import dataclasses
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import speed_results
from contestants.launch import THREAD_COUNTS, Launcher, Result, RunFailed, TimedOut
from contestants.stopwatch import Job
from rich.console import Console
from rich.table import Table
from workloads import DEFAULTS, WORKLOADS

HERE = Path(__file__).resolve().parent
MODES = ("auto", "xla", "graph")

# Each experiment yields rows: a key in the results file, the printed columns, and the runs behind them.
Rows = Iterator[tuple[str, dict[str, Any], dict[str, Result]]]
Experiment = Callable[[str, Launcher, argparse.Namespace], Rows]


def versus_peer(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    job, (peer,) = _job(name, args), WORKLOADS[name].peers
    tries = {f"{peer}/{count}": (peer, job | {"threads": count}) for count in THREAD_COUNTS}
    own = {"tfrl": ("tfrl", job), "single": ("tfrl", job | {"switches": {"TF_NUM_INTRAOP_THREADS": "1"}})}
    runs = _all_of(launcher, args, own | tries)
    ours, single = runs.pop("tfrl"), runs.pop("single")
    theirs = max(runs.values(), key=lambda run: run["steps_per_s"])
    sizes = ours["parameters"], theirs["parameters"]
    if abs(sizes[0] / sizes[1] - 1) > 0.02:  # PyTorch's LSTM has a second bias.
        print(f"Warning: tfrl trains {sizes[0]:,} parameters and {peer} {sizes[1]:,}", file=sys.stderr)
    row = _ratio(ours, theirs) | {"on_one_thread": _ratio(single, theirs)["ratio"]} | _costs(ours)
    row |= _costs(theirs, "peer_") | {"peer_threads": theirs["threads"]}
    yield f"{name}/{peer}", row, {"tfrl": ours, "tfrl on one thread": single, peer: theirs}


def compile_modes(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    runs = launcher.take_turns({mode: ("tfrl", _job(name, args, compile=mode)) for mode in MODES}, args.rounds)
    if "auto" not in runs:
        raise TimedOut(f"tfrl took more than {args.timeout:g} s; see --timeout")
    row = {mode: _ratio(runs[mode], runs["auto"])["ratio"] if mode in runs else "timed out" for mode in MODES[1:]}
    yield name, row, runs


def normalizers(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    off = _job(name, args, normalize_observations=False, normalize_rewards=False)
    runs = _all_of(launcher, args, {"on": ("tfrl", _job(name, args)), "off": ("tfrl", off)})
    yield name, _ratio(runs["on"], runs["off"]) | _costs(runs["on"]) | _costs(runs["off"], "off_"), runs


def versus_checkout(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    folders = {"here": HERE.parent, "there": args.against.resolve()}
    jobs = {label: _job(name, args) | {"switches": {"PYTHONPATH": str(each)}} for label, each in folders.items()}
    runs = _all_of(launcher, args, {label: ("tfrl", job) for label, job in jobs.items()})
    yield name, _ratio(runs["here"], runs["there"]) | _costs(runs["here"]) | _costs(runs["there"], "their_"), runs


def versus_cpu(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    launcher.use_own_python("tfrl")  # It has CUDA's libraries, which a new environment would lack.
    # Both processes see the GPU at once, and TensorFlow would give all its memory to the first that asks.
    job = _job(name, args) | {"switches": {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}}
    devices = {"device": args.device, "cpu": "cpu"}
    runs = _all_of(launcher, args, {label: ("tfrl", job | {"device": each}) for label, each in devices.items()})
    row = {"ran_on": " ".join(runs["device"]["devices"]), "by_default": "CPU" if runs["cpu"]["suits_cpu"] else "GPU"}
    yield name, row | _ratio(runs["device"], runs["cpu"]) | _costs(runs["device"]) | _costs(runs["cpu"], "cpu_"), runs


def scaling(name: str, launcher: Launcher, args: argparse.Namespace) -> Rows:
    settings = WORKLOADS[name].settings
    fields = ["replay_capacity"] if "replay_capacity" in settings else ["num_envs", "rollout_fragment_length"]
    changes = {"1x": {}} | {f"10x {field}": {field: 10 * settings[field]} for field in fields}
    runs = _all_of(launcher, args, {label: ("tfrl", _job(name, args, **each)) for label, each in changes.items()})
    for label, run in runs.items():
        yield f"{name}/{label}", _costs(run), {"tfrl": run}


# name: the experiment, and what it runs on when no workload is named
EXPERIMENTS: dict[str, tuple[Experiment, list[str]]] = {
    "peers": (versus_peer, list(WORKLOADS)),
    "modes": (compile_modes, list(WORKLOADS)),
    "normalizers": (normalizers, ["ppo-default", "dqn-default", "td3-default", "sac-default"]),
    "against": (versus_checkout, list(DEFAULTS)),
    "device": (versus_cpu, ["ppo-4-epochs", "ppo-lstm", "ppo-tensor-wide", "sac-small", "sac", "ppo-breakout"]),
    "scale": (scaling, ["ppo-tensor", "ppo-4-epochs", "dqn"]),
}


def _job(name: str, args: argparse.Namespace, **changes: object) -> Job:
    job = dataclasses.asdict((WORKLOADS | DEFAULTS)[name])
    return job | {"seed": 0, "seconds": args.seconds, "settings": job["settings"] | changes}


def _all_of(launcher: Launcher, args: argparse.Namespace, entries: dict[str, tuple[str, Job]]) -> dict[str, Result]:
    runs = launcher.take_turns(entries, args.rounds)
    if late := entries.keys() - runs.keys():
        raise TimedOut(f"{' and '.join(sorted(late))} took more than {args.timeout:g} s; see --timeout")
    return runs


def _ratio(ours: Result, theirs: Result) -> dict[str, float]:
    ratios = [own / other for own, other in zip(ours["rates"], theirs["rates"], strict=True)]
    return {"ratio": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}


def _costs(run: Result, prefix: str = "") -> dict[str, float]:
    return {prefix + figure: run[figure] for figure in ("steps_per_s", "startup_s", "peak_mb")}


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
    add("--rounds", type=int, default=21, help="turns of each contestant (default: %(default)s)")
    add("--seconds", type=float, default=0.25, help="length of each turn (default: %(default)s)")
    add("--timeout", type=float, default=180, help="seconds allowed for a warm-up or a turn (default: %(default)s)")
    add("--peers", type=Path, default=HERE.parent / ".peers", help="folder of the libraries' environments")
    add("--results", type=Path, default=speed_results.PATH, help="file to merge results into")
    add("--modes", action="store_true", help=f"instead, time tfrl alone with compile={'/'.join(MODES)}")
    add("--against", type=Path, metavar="DIR", help="instead, time tfrl beside another checkout; nothing is saved")
    add("--device", metavar="NAME", help="instead, time tfrl on this device, such as gpu, beside itself on the CPU")
    add("--scale", action="store_true", help="instead, time tfrl alone at 1x and 10x the sizes")
    add("--normalizers", action="store_true", help="instead, time tfrl's defaults with and without the normalisers")
    args = parser.parse_args()
    known = DEFAULTS if args.normalizers else WORKLOADS | DEFAULTS if args.against else WORKLOADS
    if unknown := [name for name in args.workloads if name not in known]:
        parser.error(f"no workload {unknown[0]!r}; choose from {', '.join(known)}")
    if min(args.rounds, args.seconds, args.timeout) <= 0:
        parser.error("--rounds, --seconds and --timeout must be positive")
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
    for title in [flag for flag in EXPERIMENTS if flag != "peers" and getattr(args, flag)] or ["peers"]:
        experiment, defaults = EXPERIMENTS[title]
        rows = {}
        for name in args.workloads or defaults:
            print(f"{title}: {name}", file=sys.stderr)
            try:
                for key, row, runs in experiment(name, launcher, args):
                    rows[key] = row
                    if title != "against":
                        speed_results.save(args.results, title, key, row | {"runs": runs})
            except RunFailed as error:  # The other workloads are still worth their time.
                print(error, file=sys.stderr)
                failed = True
        if rows:
            _print_table(rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
