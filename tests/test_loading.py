"""Loading finds the classes that a checkpoint was saved by, and runs no code that it names."""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from probes import TINY, Counter

import tfrl
from tfrl.storage import checkpoint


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
    [
        (("config_class",), "load"),
        (("observation_space",), {"type": "Graph"}),
        (("observation_space",), {"type": "Box", "dtype": "float32", "shape": [10**6] * 2, "low": 0, "high": 1}),
        (("config",), None),
    ],
    ids=str,
)
def test_a_manifest_that_makes_no_sense_is_a_checkpoint_error(saved, tmp_path, keys, value):
    with pytest.raises(tfrl.CheckpointError):
        tfrl.load_policy(rewritten(saved, tmp_path, keys, value))


def test_state_that_the_arrays_lack_is_a_checkpoint_error(saved, tmp_path):
    with pytest.raises(tfrl.CheckpointError, match="does not fit its arrays"):
        tfrl.load(rewritten(saved, tmp_path, ("array_places",), [{"path": ["absent"], "kind": "array"}]))


def test_a_replay_header_that_nests_deeply_is_a_checkpoint_error():
    with pytest.raises(tfrl.CheckpointError, match="damaged"):
        tfrl.ReplayBuffer(4).set_state({"header": np.frombuffer(b"[" * 100_000, np.uint8)})


@pytest.mark.parametrize("name", ["load", "load_policy"])
def test_both_loaders_report_a_truncated_file(saved, tmp_path, name):
    (file,) = rewritten(saved, tmp_path, ("format_version",), 1).glob("*.npz")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(tfrl.CheckpointError, match="damaged"):
        getattr(tfrl, name)(tmp_path)


def copy_of_vpg(module, source=Path(tfrl.__file__).parent / "algorithms" / "vpg.py"):
    """A user's copy, under the same names, whose defaults and loss differ."""
    text = source.read_text().replace("= 5e-3", "= 0.125").replace('{"entropy":', '{"mine": 1.0, "entropy":')
    exec(text, namespace := {"__name__": module})
    return namespace


@pytest.mark.medium
@pytest.mark.parametrize("module", ["my_vpg", "tfrl.algorithms.my_vpg"])
def test_a_copy_of_a_built_in_file_resumes_as_the_copy(module, tmp_path):
    copy = copy_of_vpg(module)
    copy["VPG"]("CartPole-v1", compile="eager").save(tmp_path)
    later = copy_of_vpg("another_copy")
    resumed = tfrl.load(tmp_path, lr=0.5)
    assert type(resumed) is copy["VPG"] and type(resumed) is not later["VPG"]
    assert resumed.train()["learners"]["mine"] == 1
    assert type(tfrl.load_policy(tmp_path, policy_class=copy["VPGPolicy"]).config) is copy["VPGConfig"]
    with pytest.raises(tfrl.CheckpointError, match="policy_class=VPGPolicy"):
        tfrl.load_policy(tmp_path)


def test_a_copy_that_is_not_defined_is_asked_for(saved, tmp_path):
    with pytest.raises(tfrl.CheckpointError, match="of your own, 'PPO'. Define or import"):
        tfrl.load(rewritten(saved, tmp_path, ("algorithm", "built_in"), False))


def test_a_variant_that_keeps_a_built_in_name_is_asked_for_in_a_users_algorithm_too(tmp_path):
    class Mine(tfrl.VPG):
        pass

    Mine("CartPole-v1", policy_class=tfrl.VPGPolicy.with_updates(stats_fn=lambda *_: {})).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="policy_class=VPGPolicy"):
        tfrl.load(tmp_path)


def test_an_exploration_with_a_built_in_name_resumes_as_itself(tmp_path):
    class Greedy(tfrl.exploration.StochasticSampling):
        pass

    tfrl.VPG("CartPole-v1", exploration_config={"type": Greedy}).save(tmp_path)
    assert type(tfrl.load(tmp_path).policy.exploration) is Greedy


NAMED = "probes:Counter"


@pytest.mark.parametrize(
    ("own", "given", "length"),
    [
        *((own, given, 5) for own in (Counter, NAMED) for given in (Counter, NAMED)),
        (NAMED, lambda: Counter([2]), 2),
        (NAMED, Counter([2]), 2),
        (NAMED, f"{__name__}:Counter", 3),
        (Counter, "Counting-v0", 4),
        ("Counting-v0", Counter, 5),
    ],
)
def test_env_config_follows_a_class_however_that_is_given(own, given, length, tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "Counting-v0", Counter, kwargs={"lengths": [4]}, disable_env_checker=True
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    vpg = tfrl.VPG(own, env_config={"lengths": [5]}, model=TINY, compile="eager", num_envs=1)
    vpg.save(tmp_path)
    assert tfrl.load(tmp_path, given).evaluate(1).lengths == [length]
    for policy in (vpg.policy, tfrl.load_policy(tmp_path)):
        rows = tfrl.Dataset.record(policy, given, 6).transitions()
        assert (rows["terminateds"] | rows["truncateds"]).argmax() + 1 == length
