"""Loading runs no code that a checkpoint names."""

import json
import sys

import numpy as np
import pytest
from probes import TINY

import tfrl
from tfrl import checkpoint


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    tfrl.PPO("CartPole-v1", model=TINY, num_envs=1).save(path)
    return path


def rewritten(source, target, keys, value):
    """A copy of a checkpoint with one entry of its manifest changed, and checksums to match."""
    branch = manifest = checkpoint.read_manifest(source)
    arrays = checkpoint.read_arrays(source, manifest)
    for key in keys[:-1]:
        branch = branch[key]
    assert keys[-1] in branch
    branch[keys[-1]] = value
    checkpoint.write(target, manifest, arrays)
    return target


def test_a_checkpoint_is_json_and_plain_arrays(saved):
    manifest = json.loads((saved / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert (manifest["format_version"], manifest["config"]["env"]) == (1, "CartPole-v1")
    (file,) = (file for file in saved.iterdir() if file.name != "manifest.json")
    with np.load(file, allow_pickle=False) as archive:
        assert all(archive[name].dtype.kind in "fiub" for name in archive.files)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("config", "env"), "bystander:Thing-v0"),
        (("config", "exploration_config"), {"type": "bystander.Thing"}),
        (("config", "model", "fcnet_activation"), "bystander.Thing"),
        (("policy", "name"), "bystander.Thing"),
        (("algorithm", "name"), "bystander.Thing"),
        (("algorithm", "name"), "bystander:Thing"),
    ],
    ids=str,
)
def test_a_module_named_in_a_manifest_is_not_imported(saved, tmp_path, monkeypatch, keys, value):
    (tmp_path / "bystander.py").write_text("Thing = None")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tfrl.TfrlError, match="bystander"):
        tfrl.load(rewritten(saved, tmp_path / "copy", keys, value))
    assert "bystander" not in sys.modules


def test_env_config_in_a_manifest_cannot_import_a_module_either(saved, tmp_path, monkeypatch):
    (tmp_path / "onlooker.py").write_text("Thing = None")
    monkeypatch.syspath_prepend(tmp_path)
    path = rewritten(saved, tmp_path / "first", ("config", "env"), "tfrl/CartPole-v1")
    path = rewritten(path, tmp_path / "second", ("config", "env_config"), {"tensor_env": "onlooker:Thing"})
    with pytest.raises(tfrl.TfrlError):
        tfrl.load(path)
    assert "onlooker" not in sys.modules


@pytest.mark.parametrize(
    ("keys", "value"),
    [(("config_class",), "load"), (("observation_space",), {"type": "Graph"}), (("config",), None)],
    ids=str,
)
def test_a_manifest_that_makes_no_sense_is_a_checkpoint_error(saved, tmp_path, keys, value):
    with pytest.raises(tfrl.CheckpointError):
        tfrl.load_policy(rewritten(saved, tmp_path, keys, value))


@pytest.mark.parametrize("name", ["load", "load_policy"])
def test_both_loaders_report_a_truncated_file(saved, tmp_path, name):
    (file,) = rewritten(saved, tmp_path, ("format_version",), 1).glob("*.npz")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(tfrl.CheckpointError, match="damaged"):
        getattr(tfrl, name)(tmp_path)
