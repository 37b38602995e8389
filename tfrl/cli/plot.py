"""`tfrl plot`: draws learning curves across seeds."""

import io
import sys
import textwrap
from pathlib import Path
from typing import Any

from tfrl.cli import arguments, curves
from tfrl.cli.arguments import Parser
from tfrl.errors import ConfigError, DataError, import_extra
from tfrl.storage import atomic
from tfrl.storage.paths import AnyPath

SUMMARY = "Draw learning curves, with the mean and range across seeds."

_RETURN = "env_runners/episode_return_mean"
_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def run(words: list[str]) -> int:
    parser = Parser(
        "tfrl plot",
        f"{SUMMARY}\nRuns that differ only in their seed share a curve, and each environment has a panel.",
        examples=["tfrl plot runs/ppo-0 runs/ppo-1 runs/dqn-0", "tfrl plot runs --metric learners/entropy"],
    )
    parser.add_argument("paths", type=arguments.path, nargs="+", metavar="DIR", help="A run, or a folder of runs.")
    parser.flag(
        "-o",
        "--out",
        type=arguments.path,
        default=Path("learning_curves.png"),
        metavar="FILE",
        help="A .png, .svg, .pdf or .jpg file. (default: learning_curves.png)",
    )
    parser.flag("--metric", default=_RETURN, metavar="KEY", help=f"A key of metrics.jsonl. (default: {_RETURN})")
    given = parser.read(words)
    if given.out.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--out takes a file that ends in .png, .svg, .pdf or .jpg, not {given.out}.")
    by_log = _read_all(curves.find_logs(given.paths), given.metric)
    panels = curves.group(list(by_log))
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = import_extra("matplotlib.figure", "plot", "tfrl plot").Figure(
        (6.4 * columns, 4.2 * rows), dpi=130, layout="constrained"
    )
    for index, (env, groups) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for label, logs in groups.items():
            runs = [by_log[log] for log in logs]
            label = f"{label} ({len(runs)} run{'s' * (len(runs) > 1)})"
            _draw(axes, runs, label)
            last = sorted(each.values[-1] for each in runs)
            spread = f", from {last[0]:.4g} to {last[-1]:.4g}" if len(runs) > 1 else ""
            print(f"{env} {label}: ends at {sum(last) / len(last):.4g}{spread}".strip())
        name = "Mean episode return while training" if given.metric == _RETURN else given.metric
        axes.set(title=env, xlabel="Environment steps", ylabel=name, xlim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params("x", nbins=6)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(picture := io.BytesIO(), format=given.out.suffix[1:].lower())
    atomic.replace_file(given.out, picture.getvalue())
    print(f"Wrote {given.out}")
    return 0


def _read_all(logs: list[AnyPath], metric: str) -> dict[AnyPath, curves.Curve]:
    """A run that has no values yet is left out, unless all are."""
    by_log, failures = {}, []
    for log in logs:
        try:
            by_log[log] = curves.read(log, metric)
        except DataError as error:
            failures.append(error)
    if not by_log:
        raise failures[0]
    for failure in failures:
        print(f"Left out: {failure}", file=sys.stderr)
    return by_log


def _draw(axes: Any, runs: list[curves.Curve], label: str) -> None:
    steps, values = curves.across(runs)
    legend = textwrap.fill(label, 60).replace("$", r"\$")
    (mean,) = axes.plot(steps, values.mean(0), marker="o" if len(steps) == 1 else None, label=f" {legend}")
    if len(runs) > 1:
        axes.fill_between(steps, values.min(0), values.max(0), color=mean.get_color(), alpha=0.15, linewidth=0)
        for each in runs:
            axes.plot(each.steps, each.values, color=mean.get_color(), alpha=0.4, linewidth=0.6)
