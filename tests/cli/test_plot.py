"""`tfrl plot`, on logs whose curves are known."""

import json
from pathlib import Path

import numpy as np
import pytest

from tfrl import migrations
from tfrl.cli import main, plot
from tfrl.storage import checkpoint

RETURN = "env_runners/episode_return_mean"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(folder, points, **config):
    log = Path(folder, "metrics.jsonl")
    log.parent.mkdir(parents=True)
    rows = [{"num_env_steps_sampled_lifetime": step, "episode_return_mean": value} for step, value in points]
    log.write_text("".join(json.dumps({"env_runners": row}) + "\n" for row in rows))
    if config:
        manifest = {"algorithm": {"name": "PPO"}, "policy": {"name": "PPOPolicy"}, "revision": migrations.REVISION}
        manifest["config"] = {"env": "CartPole-v1", **config}
        checkpoint.write(log.with_name("checkpoint"), manifest, {})
    return log


def test_steps_that_a_resume_repeats_take_their_later_values(capsys):
    log = write_run("run", [(5, None), (10, 1), (20, 2), (30, 3), (20, 7), (25, 8)])
    log.write_text(log.read_text() + '{"env_runn')
    curve = plot.read_curve(log, RETURN)
    assert (curve.steps.tolist(), curve.values.tolist()) == ([10, 20, 25], [1, 7, 8])
    assert "line 7" in capsys.readouterr().err


def test_runs_are_compared_at_the_steps_that_all_cover():
    logs = [write_run("a", [(0, 0), (40, 4)]), write_run("b", [(10, 5), (20, 7)])]
    steps, values = plot.align([plot.read_curve(log, RETURN) for log in logs])
    assert steps.tolist() == [10, 20]
    np.testing.assert_allclose(values, [[1, 2], [5, 7]])


def test_seeds_share_a_curve_and_other_settings_do_not(capsys):
    for name, seed, lr, last in (("a", 0, 0.1, 10), ("b", 1, 0.1, 20), ("c", 0, 0.5, 3)):
        write_run(f"runs/{name}", [(1, 0), (2, last)], seed=seed, lr=lr, ray_address=name, total_steps=last)
    for seed in (0, 1):
        write_run(f"logs/td3_seed{seed}", [(1, 0), (2, seed)])
    write_run("logs/just-begun", [])
    assert main(["plot", "runs", "runs/a", "logs", "--out", "charts/all.svg"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "CartPole-v1 PPO, lr=0.1 (2 runs): ends at 15, from 10 to 20",
        "CartPole-v1 PPO, lr=0.5 (1 run): ends at 3",
        "td3 (2 runs): ends at 0.5, from 0 to 1",
        "Wrote charts/all.svg",
    ]
    assert "PPO, lr=0.1 (2 runs)" in Path("charts/all.svg").read_text()
    assert "Band: lowest to highest run" in Path("charts/all.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent", "does not exist"),
        ("run/checkpoint", "no metrics.jsonl"),
        ("run --metric episode_return_mean", f"Did you mean '{RETURN}'"),
        ("run --out chart.txt", ".png"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, cause):
    write_run("run", [(1, 1)], seed=0)
    assert main(["plot", *arguments.split()]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
