"""The scripts in examples/ run, and learn."""

import ast
import re
import runpy
import sys
from pathlib import Path

import pytest

import tfrl
from tfrl.policy import compilation

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def returns_of(monkeypatch, capsys):
    """Runs a script as `python` would, and gives the mean returns that it prints."""
    monkeypatch.setattr(compilation, "suits_xla", lambda *_: False)  # Compiling would take longer than these runs.

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return [float(each) for each in re.findall(r"[Mm]ean return\D*?(-?\d+\.\d)", capsys.readouterr().out)]

    return run


@pytest.mark.parametrize(
    ("script", "steps"), [("custom_policy.py", 12_000), ("custom_model.py", 4_000), ("custom_algorithm.py", 8_000)]
)
def test_an_example_learns_cartpole(returns_of, script, steps):
    (mean,) = returns_of(script, steps)
    assert mean > 60  # Acting at random scores 22.


def test_the_tensor_environment_is_learned(returns_of):
    before, after = returns_of("tensor_env.py", 6_000)
    assert after > before + 10


def test_the_serving_script_plays_as_the_recurrent_policy_does(returns_of, tmp_path):
    with tfrl.VPG("Blackjack-v1", seed=0, model={"use_lstm": True, "lstm_cell_size": 4}) as vpg:
        vpg.export(tmp_path)
        expected = vpg.evaluate(episodes=10, seed=0).mean_return
    assert returns_of("serve.py", tmp_path, "Blackjack-v1") == [pytest.approx(expected)]


def test_the_serving_script_imports_only_what_a_server_has():
    nodes = list(ast.walk(ast.parse((EXAMPLES / "serve.py").read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"gymnasium", "numpy", "tensorflow"}
