"""What the tests of the command line share."""

import json
from pathlib import Path

from tfrl.storage import checkpoint

MATCH = "cli_envs:Match-v0"
SMALL = "--compile graph --seed 0 --num-envs 1 --rollout-fragment-length 16 --num-epochs 1 --model.fcnet-hiddens 4"


def saved_steps(folder="run"):
    return checkpoint.read_manifest(Path(folder, "checkpoint"))["counters"]["env_steps"]


def logged_steps(folder="run"):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["env_runners"]["num_env_steps_sampled_lifetime"] for line in lines]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
