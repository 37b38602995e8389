"""The scripts in examples/ run, and learn."""

import ast
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import TINY, AnySpaces, box, transitions

import tfrl
from tfrl.graph import compilation

pytestmark = pytest.mark.slow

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


def test_self_play_fills_its_pool_and_beats_random_moves(returns_of):
    first, second = returns_of("self_play.py", 20_000)
    assert first > 0.6  # Random moves earn 0.3 as the first player, and -0.3 as the second.
    assert second > 0.1


def test_tuning_prunes_and_finds_a_rate_that_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tune.py", "7", "4000"])
    runpy.run_path(str(EXAMPLES / "tune.py"), run_name="__main__")
    pruned, best = re.search(r"(\d) of 7 trials pruned. Best: mean return (\d+)", capsys.readouterr().out).groups()
    assert int(pruned) > 0
    assert int(best) > 60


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


def test_a_loop_of_the_users_own_learns(returns_of):
    (mean,) = returns_of("own_loop.py", 10_000)
    assert mean > 60


def test_quantile_regression_learns(returns_of):
    (mean,) = returns_of("qr_dqn.py", 10_000)
    assert mean > 60


@pytest.fixture(scope="module")
def qr_dqn():
    return runpy.run_path(str(EXAMPLES / "qr_dqn.py"), run_name="qr_dqn")


def test_the_quantile_loss_is_the_papers(qr_dqn):
    space, config = box(3), {"num_quantiles": 3, "kappa": 0.5, "gamma": 0.9, "model": TINY, "compile": "eager"}
    policy = qr_dqn["QRDQNPolicy"](space, spaces.Discrete(2), config)
    rows = transitions(space, policy.action_space, 6)
    now, following = (policy.model.quantiles(rows[name]).numpy() for name in ("obs", "new_obs"))
    expected = np.zeros(6)
    for row, i, j in np.ndindex(6, 3, 3):
        future = 0 if rows["terminateds"][row] else following[row, following[row].mean(1).argmax(), j]
        error = rows["rewards"][row] + 0.9 * future - now[row, rows["actions"][row], i]
        huber = error**2 / 2 if abs(error) <= 0.5 else 0.5 * (abs(error) - 0.25)
        expected[row] += abs((i + 0.5) / 3 - (error < 0)) * huber / 0.5 / 3
    np.testing.assert_allclose(policy.compute_td_error(rows), expected, rtol=1e-4)


def test_quantile_regression_takes_masks_and_priorities_resumes_as_itself_and_exports(qr_dqn, tmp_path):
    space = spaces.Dict(x=box(2), action_mask=spaces.MultiBinary(3))
    settings = {"prioritized_replay": True, "learning_starts": 16, "model": TINY, "compile": "graph", "seed": 0}

    def env():
        return AnySpaces(space, spaces.Discrete(3))  # It refuses a masked action.

    qr_dqn["QRDQN"](env, **settings).learn(64, progress=False).save(tmp_path / "saved")
    resumed = tfrl.load(tmp_path / "saved", env).learn(32, progress=False)
    assert (type(resumed), resumed.env_steps) == (qr_dqn["QRDQN"], 96)
    assert np.ptp(resumed.replay.probabilities()) > 0
    resumed.export(tmp_path / "served")
    obs = {"x": np.zeros((3, 2), np.float32), "action_mask": np.eye(3, dtype=np.int8)}
    served = tf.saved_model.load(tmp_path / "served").signatures
    inputs = {f"obs_{name}": tf.constant(part) for name, part in obs.items()}
    assert served["serving_default"](**inputs)["actions"].numpy().tolist() == [0, 1, 2]
    np.testing.assert_allclose(served["scores"](**inputs)["scores"], resumed.policy.scores(obs), atol=1e-6)


def test_the_curriculum_reaches_the_end_of_the_longest_corridor(returns_of):
    assert returns_of("curriculum.py") == [1.0]


def test_a_policy_learns_on_a_backbone(returns_of):
    assert min(returns_of("fine_tune.py", 6_000)) > 60


def test_clones_start_ppo_and_sac_and_are_not_lost(returns_of):
    found = returns_of("from_logs_onward.py", 1_000)
    assert len(found) == 4
    assert min(found) > -500  # Acting at random scores -1,200.
