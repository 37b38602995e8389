"""What holds for all the commands: help, errors in one line, and remote paths."""

import os
import shlex
import subprocess
import sys

import pytest
from cli_support import MATCH, SMALL, contents
from logs_support import event_steps, line_steps

from tfrl.cli import main
from tfrl.storage import atomic
from tfrl.storage.paths import locate, read_bytes

pytestmark = pytest.mark.slow


def test_help_needs_no_tensorflow():
    script = (
        "import sys; from tfrl.cli import main\n"
        "for line in ('--help', 'train --help', 'evaluate -h', 'export -h', 'compare -h', 'plot -h'):\n"
        "    assert not main(line.split())\n"
        "assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--keep-best" in done.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "name an algorithm"),
        ("train pppo CartPole-v1", "Did you mean 'ppo'"),
        ("train CartPole-v1 ppo", "algorithm comes first"),
        ("train ppo", "Name an environment"),
        ("train ppo CartPol-v1", "Unknown environment"),
        ("train dqn Pendulum-v1", "needs a Discrete action space"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean 'gamma'"),
        ("train ppo CartPole-v1 --resum", "Did you mean --resume"),
        ("train ppo CartPole-v1 --use-lstm", "Did you mean --model.use-lstm"),
        ("train ppo CartPole-v1 --model.use-lstn", "Did you mean 'use_lstm'"),
        ("train ppo CartPole-v1 --num-gpus 1", "CUDA_VISIBLE_DEVICES"),
        ("train ppo CartPole-v1 --device gpu:99", "--device is gpu:99, but TensorFlow sees only CPU:0"),
        ("train ppo CartPole-v1 --gamma 2", "at most 1"),
        ("train ppo CartPole-v1 --lr fast", "lr must be a finite number"),
        ("train ppo CartPole-v1 --lr", "--lr needs a value"),
        ("train ppo CartPole-v1 --lr [[0,", "--lr is not valid YAML"),
        ("train ppo CartPole-v1 --normalize-rewards maybe", "maybe"),
        ("train ppo CartPole-v1 --config absent.yaml", "Could not read absent.yaml"),
        ("train ppo CartPole-v1 --preset CartPole", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --policy-class absent:Policy", "Could not find the policy class"),
        ("train ppo CartPole-v1 --keep-best", "needs --eval-every"),
        ("train ppo CartPole-v1 --eval-every 0", "at least 1"),
        ("train ppo CartPole-v1 --out new --resume", "no checkpoint to resume"),
        ("train ppo CartPole-v1 --out run", "--resume, replace it with --overwrite"),
        ("train ppo CartPole-v1 --out new --log-dir run", "run already holds a run"),
        ("train ppo CartPole-v1 --out run/metrics.jsonl", "is a file"),
        ("train ppo CartPole-v1 --out run/checkpoint", "part of a run"),
        ("train ppo CartPol-v1 --out run --overwrite", "Unknown environment"),
        ("train dqn CartPole-v1 --out run --resume", "holds PPO on CartPole-v1"),
        ("train ppo Acrobot-v1 --out run --resume", "holds PPO on CartPole-v1"),
        ("evaluate absent", "does not exist"),
        ("evaluate run --episodes 0", "at least 1"),
        ("evaluate run --episode 3", "Did you mean '--episodes'"),
        ("evaluate run --env Acrobot-v1", "observation_space of Acrobot-v1"),
        ("evaluate run --video clip.txt", ".mp4, .webm or .gif"),
        ("export run --format pickle", "onnx"),
        ("export run run", "left alone"),
    ],
)
def test_a_mistake_gets_one_line_and_costs_nothing(run, tmp_path, monkeypatch, capsys, line, cause):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert main(shlex.split(line)) in (1, 2)
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert contents(tmp_path) == before


@pytest.mark.parametrize("root", ["ram", "gcs", "s3"], indirect=True)
def test_every_command_works_on_a_remote_file_system(cli, root):
    run = str(root)
    atomic.replace_file(locate(f"{run}/c.json"), b'{\n\t"total_steps":\t16\n}')
    cli(f"train ppo {MATCH} {SMALL} --config {run}/c.json --eval-episodes 0 --out {run}")
    assert "at step 16" in cli(f"train ppo {MATCH} --out {run} --resume --total-steps 32 --eval-episodes 0")
    assert "mean length 2" in cli(f"evaluate {run} --episodes 1 --max-episode-steps 2")
    cli(f"plot {run} --out {run}/curves.png")
    assert read_bytes(locate(f"{run}/curves.png"), 4) == b"\x89PNG" and not os.listdir()
    cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --eval-episodes 0 --out {run} --overwrite")
    assert event_steps(root) == line_steps(root) == [16]
    assert "nowhere://" in cli("evaluate nowhere://run", 2)
