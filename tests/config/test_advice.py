"""A newcomer's mistakes are answered with the cause, or with what was probably meant."""

import io
import re
import sys

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfrl
from tfrl.training.reporting import ProgressReport

BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("config", "given", "advice"),
    [
        (tfrl.PPOConfig, "learning_rate", "Did you mean 'lr'"),
        (tfrl.PPOConfig, "n_steps", "Did you mean 'rollout_fragment_length'"),
        (tfrl.DQNConfig, "n_steps", "Did you mean 'n_step'"),
        (tfrl.PPOConfig, "batch_size", "Did you mean 'minibatch_size'"),
        (tfrl.DQNConfig, "batch_size", "Did you mean 'train_batch_size'"),
        (tfrl.PPOConfig, "use_lstm", "model={'use_lstm': ...}"),
    ],
)
def test_an_unknown_field_points_to_its_counterpart(config, given, advice):
    with pytest.raises(tfrl.ConfigError, match=re.escape(advice)):
        config().training(**{given: 1})


@pytest.mark.parametrize("obs", [pd.DataFrame({"a": [0.5, 0.5], "b": [1, "ios"]}), [[0.5, 1], [0.5, "ios"]]])
def test_text_among_numbers_is_named(obs):
    bandit = tfrl.BanditTFPolicy(BOX, spaces.Discrete(2))
    with pytest.raises(tfrl.DataError, match="obs has ios in row 1"):
        bandit.scores(obs)
    with pytest.raises(tfrl.DataError, match="has ios in row 1"):
        bandit.learn_on_batch({"obs": obs, "actions": [0, 1], "rewards": [0, 1]})


def test_a_table_fills_a_dict_space_by_its_columns():
    space, frame = spaces.Dict(a=spaces.Box(-1, 1, ()), b=spaces.Discrete(2)), pd.DataFrame({"b": [1], "a": [0.5]})
    bandit = tfrl.BanditTFPolicy(space, spaces.Discrete(2))
    with pytest.raises(tfrl.DataError, match="dict of its columns"):
        bandit.scores(frame)
    assert bandit.scores({key: frame[key] for key in space}).shape == (1, 2)


def test_a_single_state_is_judged_without_a_batch_axis():
    policy = tfrl.VPGPolicy(BOX, spaces.Discrete(2), {"model": {"use_lstm": True, "lstm_cell_size": 8}})
    with pytest.raises(tfrl.DataError, match=re.escape("[(8,), (8,)], not [(3,)]")):
        policy.compute_single_action([0, 0], [np.zeros(3)])


def test_an_export_takes_its_format_from_its_name(tmp_path):
    policy = tfrl.VPGPolicy(BOX, spaces.Discrete(2))
    for name in ("m.onnx", "m.tflite", "m.v1"):
        policy.export_model(tmp_path / name)
    assert (tmp_path / "m.onnx").read_bytes()[:1] == b"\x08"
    assert (tmp_path / "m.tflite").read_bytes()[4:8] == b"TFL3"
    assert (tmp_path / "m.v1" / "saved_model.pb").is_file()


@pytest.mark.parametrize("wrong", ["saved_model", "checkpoint/manifest.json"])
def test_a_path_near_a_checkpoint_points_to_it(wrong, tmp_path):
    tfrl.VPGPolicy(BOX, spaces.Discrete(2)).save(tmp_path / "checkpoint")
    (tmp_path / "saved_model").mkdir()
    with pytest.raises(tfrl.CheckpointError, match=re.escape(f"Did you mean {tmp_path / 'checkpoint'}?")):
        tfrl.load_policy(tmp_path / wrong)


def test_a_narrow_terminal_shows_the_whole_step_count(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("COLUMNS", "64")
    report = ProgressReport("PPO", 0, 100_000_000)
    report.write({"env_runners": {"episode_return_mean": 500.0}, "timers": {"env_steps_per_second": 1e5}}, 12_544_000)
    report.close()
    assert "12544000/100000000" in terminal.getvalue()
