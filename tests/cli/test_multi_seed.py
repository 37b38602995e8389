"""`tfrl train --seeds`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from probes import assert_identical, differ

import tfrl

pytestmark = pytest.mark.slow

TRAIN = "train vpg CartPole-v1 --compile graph --model.fcnet-hiddens 4 --eval-episodes 0"


def weights(folder):
    return tfrl.load_policy(Path(folder, "checkpoint")).get_weights()


def test_each_seed_is_the_run_that_it_would_be_alone_and_plot_draws_their_spread(cli):
    printed = cli(f"{TRAIN} --seeds 3 7 --total-steps 300 --out runs --eval-episodes 2")
    assert "[seed 7] Training VPG" in printed
    means = dict(re.findall(r"\[seed (\d)\] Final evaluation: mean return (\S+)", printed))
    assert dict(re.findall(r"Seed (\d): mean return (\S+)", printed.partition("Summary:")[2])) == means
    assert len(means) == 2 and cli("compare runs") in printed and "too few seeds" in printed
    alone = f"{TRAIN} --seed 7 --total-steps 300 --out alone"  # A process of its own chooses its kernels.
    subprocess.run([sys.executable, "-m", "tfrl", *alone.split()], check=True, capture_output=True)
    assert_identical(weights("runs/seed-7"), weights("alone"))
    assert differ(weights("runs/seed-3"), weights("alone"))
    assert "VPG (2 runs): ends at" in cli("plot runs")
    assert "these seeds failed: 3" in cli(f"{TRAIN} --seeds=3 --out runs", 1)  # It holds a run.
    printed = cli(f"{TRAIN} --seeds 3 4 --total-steps 600 --out runs --resume")  # One goes on, and the other begins.
    assert "Finished seeds: 3, 4. None has an evaluation" in printed
    assert min(int(weights(f"runs/seed-{seed}")["timestep"]) for seed in (3, 4)) >= 600


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--seeds 1 1", "twice"), ("--seeds 1 --seeds 2", "once"), ("--seeds 1 --seed 2", "not both")],
)
def test_doubtful_seeds_are_refused(cli, flags, message):
    assert message in cli(f"{TRAIN} {flags}", 2)


def test_a_signal_reaches_the_run_which_saves(tmp_path):
    command = [sys.executable, "-m", "tfrl", *TRAIN.split(), "--seeds", "5", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "steps/s" in line)
        os.kill(process.pid, signal.SIGTERM)
        assert "--resume" in process.stdout.read()
    assert process.returncode == 143
    assert tfrl.load(tmp_path / "seed-5" / "checkpoint").env_steps > 0
