"""TensorBoard's HParams dashboard gets a run's settings, and the manual's callbacks feed MLflow and W&B."""

import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from cli_envs import Match
from logs_support import event_steps
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import tfrl
from tfrl.storage.paths import read_bytes
from tfrl.training.hparams import hparams_event
from tfrl.training.reporting import LogFolder

SMALL = {"compile": "graph", "num_envs": 1, "rollout_fragment_length": 4, "model": {"fcnet_hiddens": [4]}}


def read_back(folder):
    """The hyperparameters and the tags that TensorBoard's own reader finds."""
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.iterdir():
            if file.is_file():
                Path(copy, file.name).write_bytes(read_bytes(file))
        events = EventAccumulator(copy).Reload()
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}, events.Tags()["tensors"]


@pytest.mark.medium
@pytest.mark.parametrize("root", ["local", "ram"], indirect=True)
def test_the_dashboard_shows_the_settings_of_the_run_as_it_last_went_on(root):
    with tfrl.PPO(Match, lr=0.25, seed=3, log_dir=str(root), **SMALL) as first:
        first.learn(4, progress=False).save(root / "checkpoint")
    found, tags = read_back(root)
    assert (found["algorithm"], found["env"], found["lr"], found["seed"]) == ("PPO", "Match", 0.25, 3)
    assert "env_runners/episode_return_mean" in tags
    with tfrl.load(root / "checkpoint", env=Match, lr=0.5) as resumed:
        assert read_back(root)[0]["lr"] == 0.25  # Loading disturbs nothing.
        resumed.learn(4, progress=False)
    assert read_back(root)[0]["lr"] == 0.5 and event_steps(root) == [4, 8]


def log_a_run(root, run_id, config):
    log = LogFolder(str(root), run_id, hparams=hparams_event("PPO", config))
    log.start()
    log.write({"training_iteration": 1, "env_runners": {"num_env_steps_sampled_lifetime": 1}}, 1)
    log.close()


def test_a_run_that_is_moved_aside_keeps_its_own(root):
    for lr in (0.25, 0.5):
        log_a_run(root, f"run{lr}", tfrl.PPOConfig(lr=lr))
    assert [read_back(folder)[0]["lr"] for folder in (root / "earlier-1", root)] == [0.25, 0.5]


def test_a_run_that_fails_before_its_first_metrics_leaves_nothing_to_move_aside(root, caplog):
    failed = LogFolder(str(root), "failed", hparams=hparams_event("PPO", tfrl.PPOConfig()))
    failed.start()
    failed.close()
    log_a_run(root, "retry", tfrl.PPOConfig(lr=0.5))
    assert not (root / "earlier-1").exists() and "Moved" not in caplog.text and read_back(root)[0]["lr"] == 0.5


def test_no_address_is_written_and_no_text_of_the_environments(tmp_path):
    env_config = {"size": 5, "on": True, "far": np.inf, "password": "secret", "db": {"hosts": ["secret"], "pool": 2}}
    config = tfrl.DQNConfig(env_config=env_config, ray_address="secret:6379", data="ram://me:secret@store/data")
    assert b"secret" not in hparams_event("DQN", config)
    log_a_run(tmp_path, "run", config)
    found = {name[11:]: value for name, value in read_back(tmp_path)[0].items() if name.startswith("env_config")}
    assert found == {"size": 5, "on": True, "far": "inf", "db.pool": 2}


def test_what_is_no_scalar_becomes_short_text(tmp_path):
    odd = {"on": np.True_, 1: np.float32(2), "far": np.inf, "huge": 10**400, "env": Match(), "rows": np.zeros(99)}
    odd |= {"deep": {"list": [{"a": None}, np.arange(2)]}, "text": "\ud800"}
    model = {"custom_model_config": odd}
    log_a_run(tmp_path, "run", tfrl.PPOConfig(env=lambda: None, model=model, lr=[[0, 0.5], [100, 0.0]]))
    found = read_back(tmp_path)[0]
    assert {name.split(".", 2)[2]: value for name, value in found.items() if ".custom_model_config." in name} == {
        "on": True,
        "1": 2,
        "far": "inf",
        "huge": str(10**400),
        "env": "Match",
        "rows": "ndarray",
        "deep.list": "[{a: None}, [0, 1]]",
        "text": r"\ud800",
    }
    assert (found["env"], found["lr"], found["log_dir"]) == ("<lambda>", "[[0, 0.5], [100, 0.0]]", "None")
    assert found["model.use_lstm"] is False


@pytest.mark.slow
@pytest.mark.parametrize("package", ["mlflow", "wandb"])
def test_the_manuals_callback_logs_each_iteration(package, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "comparing.md").read_text()
    (code,) = re.findall(rf"<!-- not run: needs {package} -->\n```python\n(.*?)```", page, re.DOTALL)
    stand_in = mock.MagicMock(spec=["start_run", "log_params", "log_metrics"] if package == "mlflow" else ["init"])
    monkeypatch.setitem(sys.modules, package, stand_in)
    ppo = tfrl.PPO(Match, total_steps=8, num_epochs=1, **SMALL)
    monkeypatch.setattr(tfrl, "PPO", lambda *_, **__: ppo)
    exec(code, {})
    if package == "mlflow":
        settings, calls = stand_in.log_params.call_args.args[0], stand_in.log_metrics.call_args_list
        assert all(isinstance(value, int | float) for value in calls[-1].args[0].values())
        logged = calls[-1].args[0]["env_runners/episode_len_mean"]
    else:
        settings, calls = stand_in.init.call_args.kwargs["config"], stand_in.init().__enter__().log.call_args_list
        logged = calls[-1].args[0]["env_runners"]["episode_len_mean"]
    assert (settings["total_steps"], [call.kwargs["step"] for call in calls], logged) == (8, [4, 8], 4)
