"""Where exports, checkpoints and logs go, and what they leave alone there."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from logs_support import event_steps
from probes import TINY, assert_identical

import tfrl
from tfrl.export import saved_model
from tfrl.storage import atomic
from tfrl.storage.paths import files_in, locate, read_bytes

pytestmark = pytest.mark.slow

OBS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def leaving_nothing_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert os.listdir() in ([], ["root"])


@pytest.fixture(scope="module")
def dqn():
    return tfrl.DQN("CartPole-v1", model=TINY, compile="graph")


def contents(folder):
    return {name: read_bytes(folder / name) for name in files_in(folder)}


def served(folder):
    with tempfile.TemporaryDirectory() as copy:  # TensorFlow's loader does not know the mocks.
        for name in files_in(folder):
            atomic.copy(folder / name, Path(copy, name))
        (scores,) = tf.saved_model.load(copy).signatures["scores"](obs=tf.constant(OBS)).values()
    return scores.numpy()


def test_an_export_replaces_the_model_and_keeps_all_else(dqn, root, monkeypatch):
    dqn.export(str(root))
    dqn.save(str(root / "checkpoint"))
    for name in (
        "notes.md",
        "saved_model.pb.bak",
        "model.onnx",
        "assets.extra/labels",
        "assets/words",
        "variables/mine",
        saved_model.WARMUP_FILE,
    ):
        atomic.replace_file(root / name, name.encode())
    before, old = contents(root), served(root)
    dqn.policy.model.set_weights([each + 0.5 for each in dqn.policy.model.get_weights()])
    with monkeypatch.context() as patch, pytest.raises(tfrl.CheckpointError, match="No space"):
        patch.setattr(atomic, "copy", lambda *_: (_ for _ in ()).throw(OSError(28, "No space")))
        dqn.export(str(root))
    assert contents(root) == before
    dqn.export(str(root))
    after = contents(root)
    changed = {name for name in before if after[name] != before[name]}
    assert after.keys() == before.keys()
    assert changed <= {"saved_model.pb", "fingerprint.pb", *(name for name in after if "/variables." in name)}
    np.testing.assert_allclose(served(root), dqn.policy.scores(OBS), rtol=1e-5)
    assert not np.allclose(served(root), old)


def test_an_export_knows_its_own_warm_up_requests(dqn, root):
    dqn.export(str(root))
    saved_model.remove(root)
    assert not root.exists() or not contents(root).keys() - {".tfrl-export"}


def test_a_saved_model_of_somebody_elses_is_left_alone(dqn, tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path / "root"))
    before = contents(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="left alone"):
        dqn.export(tmp_path / "root")
    assert contents(tmp_path) == before


def test_a_killed_remote_export_can_be_repeated_but_frees_nobody_elses_model(store):
    for name in (f".1.tfrl-{'0' * 16}/new/saved_model.pb", "1/variables/variables.index"):
        atomic.replace_file(store.root / name, b"left")
    saved_model.check_replaceable(store.root / "1")
    atomic.replace_file(store.root / "1/saved_model.pb", b"theirs")
    with pytest.raises(tfrl.CheckpointError, match="left alone"):
        saved_model.check_replaceable(store.root / "1")


def test_a_policy_does_not_replace_its_algorithms_checkpoint(dqn, root):
    dqn.policy.save(root)
    dqn.policy.save(root)
    dqn.save(root)
    with pytest.raises(tfrl.CheckpointError, match="algorithm's checkpoint"):
        dqn.policy.save(root)
    assert tfrl.load(root).env_steps == 0


def test_a_run_lives_on_any_file_system(root):
    run = str(root)
    settings = {"model": TINY, "compile": "graph", "min_sample_timesteps_per_reporting": 0, "checkpoint_every": 4}
    # With longer returns, a checkpoint also holds the rows that still wait for their rewards.
    with tfrl.DQN("CartPole-v1", log_dir=run, n_step=1, rollout_fragment_length=4, **settings) as live:
        live.learn(8, progress=False).export(f"{run}/model.tflite")
    with tfrl.load(f"{run}/checkpoint") as resumed:
        assert_identical(resumed.replay.rows(), live.replay.rows())
        resumed.learn(4, progress=False)
    found = contents(locate(run))
    assert [json.loads(line)["training_iteration"] for line in found["metrics.jsonl"].splitlines()] == [1, 2, 3]
    assert event_steps(root) == [4, 8, 12]
    assert found["model.tflite"][4:8] == b"TFL3"
    for act in (live.save, live.export, tfrl.load, lambda path: tfrl.DQN("CartPole-v1", log_dir=path)):
        with pytest.raises(tfrl.TfrlError, match="nowhere://"):
            act("nowhere://x")
