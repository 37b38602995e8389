import shlex
import sys

import pytest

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
