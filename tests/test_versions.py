"""What tfrl asks of the packages around it."""

import configparser
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import keras
import pytest
from gymnasium import spaces
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

import tfrl

ROOT = Path(__file__).parents[1]


def requirements(text):
    return [Requirement(line) for line in text.splitlines() if line and not line.startswith("#")]


def unmet(lock, python, wanted):
    """Those of the requirements `wanted` that the lock does not pin to one fitting version on that Python."""

    def on_python(text):
        environment = {"python_version": python, "python_full_version": f"{python}.0"}
        return [each for each in requirements(text) if not each.marker or each.marker.evaluate(environment)]

    pins = on_python((ROOT / "locks" / lock).read_text())

    def is_met(each):
        found = [
            bound
            for pin in pins
            if canonicalize_name(pin.name) == canonicalize_name(each.name)
            for bound in pin.specifier
        ]
        return len(found) == 1 and found[0].operator == "==" and found[0].version in each.specifier

    return [str(each) for each in on_python("\n".join(wanted)) if not is_met(each)]


@pytest.fixture
def setup_cfg():
    parser = configparser.ConfigParser()
    parser.read(ROOT / "setup.cfg")
    return parser


@pytest.fixture
def required(setup_cfg):
    return setup_cfg["options"]["install_requires"]


@pytest.fixture
def to_build():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]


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


def test_each_supported_python_has_a_lock_that_meets_every_requirement(setup_cfg, required, to_build):
    pythons = list(SpecifierSet(setup_cfg["options"]["python_requires"]).filter(f"3.{minor}" for minor in range(100)))
    assert {path.stem for path in (ROOT / "locks").glob("*.txt")} == {*pythons, "oldest"}
    wanted = [required, *to_build, *setup_cfg["options.extras_require"].values()]
    for python in pythons:
        assert not unmet(f"{python}.txt", python, wanted), f"The lock for {python} is out of date: run `make lock`."


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_the_oldest_lock_holds_the_lower_bounds_and_all_that_the_tests_need(setup_cfg, required, to_build, python):
    wanted = [required, *to_build, setup_cfg["options.extras_require"]["test"], (ROOT / ".ci/oldest.txt").read_text()]
    assert not unmet("oldest.txt", python, wanted), "The oldest lock is out of date: run `make lock`."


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
