"""Checkpoints in a released format open for good. Never regenerate those in `checkpoints/`; only add to them.

Beside each lies a JSON file with observations, the greedy actions and model outputs that they gave when it was saved,
and its step count.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import tfrl

FOLDER = Path(__file__).parent / "checkpoints" / "format-1"
FAMILIES = ["vpg", "ppo", "ppo-lstm", "ppo-re3", "dqn", "td3", "sac", "linucb", "lints", "apex-dqn"]


def expected(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_policy_gives_the_same_actions(name):
    saved = expected(name)
    actions, _, extra = tfrl.load_policy(FOLDER / name).compute_actions(saved["obs"], explore=False)
    np.testing.assert_allclose(actions, saved["actions"], atol=1e-5)
    np.testing.assert_allclose(extra["action_dist_inputs"], saved["outputs"], atol=1e-5)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "apex-dqn"])  # That one needs Ray.
def test_the_run_resumes(name):
    saved = expected(name)
    with tfrl.load(FOLDER / name) as algorithm:
        assert algorithm.env_steps == saved["env_steps"]
        assert len(getattr(algorithm, "replay", ())) == saved["replay_rows"]
        algorithm.learn(8, progress=False)
        assert algorithm.env_steps > saved["env_steps"]
