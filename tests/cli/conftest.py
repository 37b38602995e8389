import shlex
import shutil
import sys
from pathlib import Path

import pytest
from cli_support import SMALL

from tfrl.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a scratch folder, checks its exit status, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        got = main(shlex.split(line))
        printed = "".join(capsys.readouterr())
        assert got == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert main(shlex.split(f"train ppo CartPole-v1 {SMALL} --total-steps 32 --out {folder}")) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    """A finished run in ./run."""
    return Path(shutil.copytree(trained, tmp_path / "run"))
