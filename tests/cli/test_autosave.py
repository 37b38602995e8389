"""A run is saved periodically, after an error, and after a signal."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
from cli_support import MATCH, SMALL, saved_steps

import tfrl
from tfrl.cli import autosave
from tfrl.storage import checkpoint
from tfrl.storage.atomic import WriteError

pytestmark = pytest.mark.slow


def test_a_nan_from_the_environment_ends_the_run_with_its_training_saved(cli):
    printed = cli(f"train ppo {MATCH} {SMALL} --env-config '{{at: 38, nan: true}}' --out run", status=1)
    assert "nan" in printed.splitlines()[-1].lower()
    assert saved_steps() == 32


def test_an_exception_saves_and_says_how_to_resume(cli, capsys):
    line = f"train ppo {MATCH} {SMALL} --total-steps 48 --env-config '{{at: 38, fail: true}}' --eval-episodes 1"
    with pytest.raises(RuntimeError, match="the arm fell off"):
        cli(f"{line} --out 'my run'")
    assert saved_steps("my run") == 32
    command = capsys.readouterr().out.partition("To resume: tfrl ")[2].strip()
    assert "over 1 episodes" in cli(command) and saved_steps("my run") == 48


def test_a_checkpoint_is_written_every_few_minutes_by_default(cli, monkeypatch):
    saves, minutes = [], iter(range(0, 1000, 2))
    monkeypatch.setattr(autosave, "time", types.SimpleNamespace(monotonic=lambda: 60 * next(minutes)))
    save = tfrl.Algorithm.save
    monkeypatch.setattr(tfrl.Algorithm, "save", lambda self, path: saves.append(self.env_steps) or save(self, path))
    monkeypatch.setattr(tfrl.Algorithm, "export", lambda *_: None)
    cli(f"train ppo {MATCH} {SMALL} --total-steps 80 --eval-episodes 0 --out run")
    assert saves == [32, 64, 80]


def test_a_last_save_that_fails_goes_to_a_temporary_folder(cli, monkeypatch, tmp_path):
    def write_elsewhere(path, *arguments, write=checkpoint.write):
        if path.parent == Path("run"):
            raise WriteError("No space left.")
        write(path, *arguments)

    monkeypatch.setattr(checkpoint, "write", write_elsewhere)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    printed = cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --out run", 1)
    (rescued,) = tmp_path.glob("tfrl-run-*")
    assert saved_steps(rescued) == 16 and f"--out {rescued} --resume" in printed and "No space left" in printed


# Signals.


@pytest.mark.parametrize(
    ("settings", "status", "steps"),
    [
        ("signals: [SIGTERM]", 143, 32),
        ("signals: [SIGINT, SIGINT], hang: true", 130, 16),
        ("signals: [SIGHUP], hang: true", 129, 16),
    ],
    ids=["the-step-finishes", "a-second-abandons-it", "so-does-a-long-wait"],
)
def test_a_signal_saves_before_the_exit(cli, monkeypatch, request, settings, status, steps):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup it is ignored, which tfrl respects.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    monkeypatch.setattr(autosave, "_PATIENCE_S", 0.1 if "SIGHUP" in settings else 600)
    before = signal.getsignal(signal.SIGINT)
    printed = cli(f"train ppo {MATCH} {SMALL} --env-config '{{at: 20, {settings}}}' --out run", status)
    assert f"To resume: tfrl train ppo {MATCH} --out run --resume" in printed
    assert saved_steps() == steps
    assert signal.getsignal(signal.SIGINT) is before


def test_signals_during_the_save_do_not_spoil_it(cli, monkeypatch):
    write = checkpoint.write

    def write_while_interrupted(*arguments):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        write(*arguments)

    monkeypatch.setattr(checkpoint, "write", write_while_interrupted)
    cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --out run", 130)
    assert saved_steps() == 16


def test_ctrl_c_at_a_terminal_saves_a_run_with_subprocess_environments_quietly(tmp_path):
    settings = "'{at: 20, signals: [SIGINT], to_group: true}'"
    line = f"train ppo {MATCH} {SMALL} --gym-env-vectorize-mode async --env-config {settings} --out {tmp_path}"
    done = subprocess.run(
        [sys.executable, "-m", "tfrl", *shlex.split(line)],
        cwd=Path(__file__).parents[1] / "support",
        env={name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"},
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=600,
    )
    assert done.returncode == 130, done.stderr
    assert saved_steps(tmp_path) == 32
    assert [line for line in done.stderr.splitlines() if line and not line.startswith(("PPO ", "Stopping"))] == []
