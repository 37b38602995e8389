"""What tfrl asks of the packages around it."""

import configparser
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from gymnasium import spaces
from packaging.requirements import Requirement
from packaging.version import Version

import tfrl

ROOT = Path(__file__).parents[1]


def requirements(text):
    return [Requirement(line) for line in text.splitlines() if line and not line.startswith("#")]


@pytest.fixture
def required():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return setup["options"]["install_requires"]


def test_the_commands_for_tensorflow_cpu_install_all_that_it_does_not_bring(required):
    commands = re.findall(r"^pip install (?:--no-deps \. )?(.*)", (ROOT / "docs/installing.md").read_text(), re.M)
    named = {Requirement(word).name for command in commands for word in shlex.split(command)}
    brought = {"tensorflow", "keras", "numpy", "rich", "typing-extensions"}
    assert named == {each.name for each in requirements(required)} - brought


def test_every_lower_bound_is_one_that_the_oldest_set_runs(required):
    def versions(text, operator):
        return {
            each.name: [Version(bound.version) for bound in each.specifier if bound.operator == operator]
            for each in requirements(text)
        }

    assert versions(required, ">=") == versions((ROOT / ".ci/oldest.txt").read_text(), "==")


@pytest.mark.parametrize("name", ["PPOPolicy", "BanditTFPolicy"])
def test_another_keras_backend_is_refused(monkeypatch, name):
    policy_class = getattr(tfrl, name)
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(tfrl.ConfigError, match="'torch'.*KERAS_BACKEND=tensorflow"):
        policy_class(spaces.Box(-1, 1, (2,)), spaces.Discrete(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["-c", "import tfrl; tfrl.PPO('CartPole-v1')"], ["-m", "tfrl", "train", "ppo", "CartPole-v1"]]
)
def test_another_keras_backend_is_refused_whether_or_not_it_is_installed(tmp_path, command):
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    done = subprocess.run([sys.executable, *command], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Keras's backend is 'jax'" in done.stderr.splitlines()[-1], done.stderr
