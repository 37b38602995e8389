"""The manual of release 0.1.0 told users to copy `vpg.py` and `dqn.py`. `programs/` holds those files, unchanged."""

import runpy
from pathlib import Path

import pytest
from probes import TINY, assert_identical, differ

import tfrl

SETTINGS = {"VPG": {}, "DQN": {"learning_starts": 8, "min_sample_timesteps_per_reporting": 32}}


@pytest.mark.medium
@pytest.mark.parametrize("name", SETTINGS)
def test_a_copy_trains_as_the_built_in_algorithm_does_and_exports(name, tmp_path):
    copy = runpy.run_path(str(Path(__file__).with_name("programs") / f"{name.lower()}.py"), run_name="a_copy")[name]
    theirs, ours = (
        each("CartPole-v1", seed=0, model=TINY, compile="graph", **SETTINGS[name])
        for each in (copy, getattr(tfrl, name))
    )
    before = theirs.policy.get_weights()["model/0"]
    theirs.train(), ours.train()
    assert differ(theirs.policy.get_weights()["model/0"], before)
    assert_identical(theirs.policy.get_state(), ours.policy.get_state())
    theirs.export(tmp_path)
    assert (tmp_path / "saved_model.pb").exists()
