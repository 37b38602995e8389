"""Learning under `tf.distribute`. Devices and clusters are fixed when TensorFlow starts, so these run in processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import on_replicas
import pytest
from probes import assert_identical, differ

import tfrl
from tfrl.storage.state import under

pytestmark = pytest.mark.slow


def run(command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    run([sys.executable, on_replicas.__file__, "mirrored", folder])
    return json.loads((folder / "faults.json").read_text())


@pytest.mark.parametrize("check", on_replicas.CHECKS)
def test_on_two_virtual_devices(faults, check):
    assert faults[check] is None, faults[check]


def test_two_workers_sample_apart_learn_alike_and_one_writes(tmp_path):
    # TensorFlow's server listens on every interface, so the workers get a network that has only loopback.
    apart = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this system cannot make a network namespace")
    run([*apart, sys.executable, Path(on_replicas.__file__).with_name("two_workers.py"), tmp_path])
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
