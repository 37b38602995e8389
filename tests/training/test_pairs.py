"""Every pair of features, in every algorithm, works or is refused by name, as the README's table says."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tree
from features import ALGORITHMS, SETTINGS, env_for, make
from probes import assert_identical, differ, samples

import tfrl
from tfrl.storage.state import under

README = (Path(__file__).parents[2] / "README.md").read_text()
COLUMNS = {
    "Action masks": ["masks"],
    "LSTM": ["lstm"],
    "RE3": ["re3"],
    "n-step": ["n steps"],
    "Priorities, hindsight": ["priorities", "hindsight"],
    "`data=`": ["data"],
    "`constraints`": ["constraints"],
    "Several agents": ["agents"],
    "`tf.distribute`": ["strategy"],
}
# What a refusal must name.
WORDS = {name: "|".join(settings) for name, settings in SETTINGS.items()}
WORDS |= {"masks": "action_mask", "lstm": "use_lstm", "re3": "RE3", "data": "'data'", "agents": "PettingZoo|agents"}
CONFLICTS = [{"hindsight", "lstm"}, {"hindsight", "agents"}]


def allowed(title):
    """The features that the README promises an algorithm."""
    name, actions, _ = ALGORITHMS[title]
    header, _, *rows = (line.split("|")[1:-1] for line in re.findall(r"^\|.*", README.split("## What works")[1], re.M))
    (row,) = (row for row in rows if len(row) == len(header) and name in re.findall(r"\w+", row[0]))
    cells = {column.strip(): cell.strip() for column, cell in zip(header, row, strict=True)}
    found = set(SETTINGS).difference(*(features for column, features in COLUMNS.items() if not cells[column]))
    found -= {"agents"} if "in process" in cells["Several agents"] and "Ray" in title else set()
    found -= set() if "agents" in found and "MAPPO" in cells["Several agents"] else {"central critic"}
    return found - ({"masks"} if actions.shape else set()) - ({"reward scaling"} if name == "BC" else set())


def largest_sets(title):
    """Between them they hold each pair that goes together."""
    features = allowed(title)
    return [features - {"hindsight"}, features - {"lstm", "agents"}] if "hindsight" in features else [features]


CASES = [(title, features) for title in ALGORITHMS for features in largest_sets(title)]


def test_the_cases_hold_every_pair():
    for title in ALGORITHMS:
        for pair in map(set, itertools.combinations(allowed(title), 2)):
            assert any(pair <= features for features in largest_sets(title)) != (pair in CONFLICTS), (title, pair)


@pytest.mark.slow
@pytest.mark.parametrize("title", ALGORITHMS)
def test_all_else_is_refused_by_name(title):
    for feature in set(SETTINGS) - allowed(title) - ({"central critic"} if title == "APPO on Ray" else set()):
        with pytest.raises(tfrl.TfrlError, match=WORDS[feature]):
            make(title, {feature})
    for pair in (pair for pair in CONFLICTS if pair <= allowed(title)):
        with pytest.raises(tfrl.ConfigError, match=rf"hindsight.*({WORDS[min(pair - {'hindsight'})]})"):
            make(title, pair)


def assert_each_took_effect(algorithm, features, result):
    policy, stats = algorithm.policy, result["learners"]
    state = policy.get_state()
    counts = {name: value for name, value in state.items() if name.endswith("/count")}
    signs = {
        "ids": lambda: any(each.shape == (7, 2) for each in policy.model.weights),
        "lstm": lambda: policy.is_recurrent,
        "normalising": lambda: any(under("obs_moments", counts).values()),
        "reward scaling": lambda: counts["return_moments/count"] > 0,
        "re3": lambda: stats["intrinsic_reward_mean"] > 0 and stats["re3_beta"] != pytest.approx(0.005),
        "agents": lambda: algorithm.evaluate(1).agent_returns.keys() == {"one", "two"},
        "constraints": lambda: result["constraints"]["wear"]["mean"] > 1,
        "central critic": lambda: policy.codec.state_codec is not None,
        "strategy": lambda: isinstance(policy.model.weights[0].value, tf.distribute.DistributedValues),
        "mixed precision": lambda: any(name.startswith("loss_scale/") for name in state),
    }
    if isinstance(algorithm, tfrl.OffPolicyAlgorithm):
        signs["priorities"] = lambda: np.ptp(algorithm.replay.probabilities()) > 0
        signs["hindsight"] = lambda: (algorithm.replay.sample(50)["obs"]["desired_goal"] < 50).any()
        signs["data"] = lambda: len(algorithm.replay) > 60
        signs["n steps"] = lambda: "lstm" in features or algorithm.replay.sample(50)["discounts"].min() < 0.985
    assert [name for name in features & signs.keys() if not signs[name]()] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("title", "features"), CASES, ids=[f"{t}{' with goals' * ('hindsight' in f)}" for t, f in CASES]
)
def test_all_that_goes_together_learns_resumes_and_serves(title, features, tmp_path):
    with make(title, features) as algorithm:
        policy, before = algorithm.policy, algorithm.policy.model.get_weights()
        for _ in range(4):  # A loss scale skips its first steps.
            result = algorithm.train()
        assert differ(before, policy.model.get_weights())
        assert_each_took_effect(algorithm, features, result)
        algorithm.save(remote := f"ram://pairs/{tmp_path.name}")
        algorithm.export(tmp_path)
    more = {"data": algorithm.config.data} if isinstance(algorithm, tfrl.OfflineAlgorithm) else {}
    more |= {"num_env_runners": 0} if "Ray" in title else {}
    with tfrl.load(remote, env_for(title, features), **more) as resumed:  # With no strategy, at the saved precision.
        assert_identical(resumed.policy.get_state(), policy.get_state())
    obs = samples(policy.observation_space, 4) | {"action_mask": np.int8([[0, 1, 1]] * 4)}
    obs = {name: obs[name] for name in policy.observation_space}
    inputs = {"_".join(("obs", *path)): leaf for path, leaf in tree.flatten_with_path(obs)}
    inputs |= {f"state_in_{i}": np.stack([part] * 4) for i, part in enumerate(policy.get_initial_state())}
    served = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](**inputs)
    np.testing.assert_allclose(served["actions"], policy.compute_actions(obs, explore=False)[0], atol=1e-2)
