"""Learning under `tf.distribute`. Devices and clusters are fixed when TensorFlow starts, so these run in processes."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import on_replicas
import pytest
from probes import assert_identical, differ

import tfrl
from tfrl.storage.state import under

pytestmark = pytest.mark.slow


def start(*arguments, **variables):
    command = [sys.executable, on_replicas.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    with start("mirrored", folder) as process:
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return json.loads((folder / "faults.json").read_text())


@pytest.mark.parametrize("check", on_replicas.CHECKS)
def test_on_two_virtual_devices(faults, check):
    assert faults[check] is None, faults[check]


def test_two_workers_sample_apart_learn_alike_and_one_writes(tmp_path):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)]
    workers = [start("worker", tmp_path, index, TF_CONFIG=json.dumps(task)) for index, task in enumerate(tasks)]
    try:
        for each in workers:
            errors = each.communicate(timeout=400)[1]
            assert each.returncode == 0, errors
    finally:
        for each in workers:
            each.kill()
    found = [dict(np.load(tmp_path / f"worker-{index}.npz")) for index in range(2)]
    assert sorted(each.name for each in tmp_path.iterdir() if each.is_dir()) == [
        f"{name}-{part}-0" for name in ("DQN", "PPO") for part in ("logs", "saved")
    ]
    for name, num_envs in (("PPO", 3), ("DQN", 1)):
        obs = found[0][f"{name}/obs"]
        assert obs.shape[1] == 2 * num_envs
        assert differ(obs[:, :num_envs], obs[:, num_envs:])
        states = [under(f"{name}/state", each) for each in found]
        assert states[0]["counters/updates"] > 0
        with tfrl.load(tmp_path / f"{name}-saved-0", on_replicas.DISCRETE, log_dir=None) as alone:
            assert_identical(alone.policy.get_state(), states[0])
        assert differ(*(each.pop("acting_seeds") for each in states))
        assert_identical(*states)
