"""Checkpoints in a released format open for good. Never regenerate those in `checkpoints/`; only add to them.

Beside each of release 0.1.0 lies a JSON file with observations, the greedy actions and model outputs that they gave
when it was saved, and its step count. `families` has the later ones.
"""

import json

import families
import gymnasium
import numpy as np
import pytest
from next_updates import CHECKPOINTS as FOLDER, RECORDS, observed

import tfrl
from tfrl import migrations

FAMILIES = ["vpg", "ppo", "ppo-lstm", "ppo-re3", "dqn", "td3", "sac", "linucb", "lints", "apex-dqn"]
FAMILIES += ["ddpg", "dqn-normalised"]


def expected(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.mark.medium
@pytest.mark.parametrize("name", FAMILIES)
def test_the_policy_gives_the_same_actions(name):
    saved = expected(name)
    actions, _, extra = tfrl.load_policy(FOLDER / name).compute_actions(saved["obs"], explore=False)
    np.testing.assert_allclose(actions, saved["actions"], atol=1e-5)
    np.testing.assert_allclose(extra["action_dist_inputs"], saved["outputs"], atol=1e-5)


@pytest.mark.medium
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "apex-dqn"])  # That one needs Ray.
def test_the_run_resumes(name):
    saved = expected(name)
    with tfrl.load(FOLDER / name) as algorithm:
        assert algorithm.env_steps == saved["env_steps"]
        assert len(getattr(algorithm, "replay", ())) == saved["replay_rows"]
        algorithm.learn(8, progress=False)
        assert algorithm.env_steps > saved["env_steps"]


def test_stacked_colour_frames_keep_their_dense_layer_also_when_saved_again(tmp_path):
    saved, policy = expected("dqn-frames"), tfrl.load_policy(FOLDER / "dqn-frames")
    policy.save(tmp_path)
    for each in (policy, tfrl.load_policy(tmp_path)):
        assert each.model.weights[0].shape == (2 * 5 * 5 * 3, 4)
        np.testing.assert_allclose(each.scores(saved["obs"]), saved["outputs"], atol=1e-5)


@pytest.mark.medium
@pytest.mark.parametrize("name", FAMILIES)
def test_the_next_updates_are_those_of_the_release(name):
    found = observed(name)
    with np.load(RECORDS / f"{name}.npz") as released:
        for key in released.files:
            np.testing.assert_allclose(found[key], released[key], rtol=1e-3, atol=1e-4, err_msg=key)


@pytest.mark.medium
@pytest.mark.parametrize("name", [*families.RUNS, *families.BANDITS, *families.TABLES])
def test_a_later_family_answers_and_learns_as_it_did(name):
    found = families.observed(name)
    with np.load(RECORDS / f"{name}.npz") as released:
        for key, wanted in released.items():
            expected = wanted.tolist() if wanted.dtype.kind == "U" else pytest.approx(wanted, 1e-3, 1e-4)
            assert (found[key].tolist() if wanted.dtype.kind == "U" else found[key]) == expected, key


def test_a_data_set_from_a_table_keeps_its_names_ids_and_costs():
    data, table = tfrl.Dataset.load(FOLDER / "cql-table-data"), families.log(0)
    rows, has_next = data.transitions(), np.arange(40) % 10 < 9
    assert data.returns.tolist() == table["click"].reshape(4, 10).sum(1).tolist()
    assert rows["costs"]["weight"].tolist() == np.arange(40)[has_next].tolist()
    assert rows["obs"]["country"].tolist() == table["country"][has_next].tolist()
    assert rows["actions"].tolist() == table["item"][has_next].tolist()
    np.testing.assert_allclose(rows["new_obs"]["age"], table["age"][np.roll(has_next, 1)], rtol=1e-6)


@pytest.mark.parametrize("name", ["ppo", "dqn", "td3", "sac", "dqn-normalised"])
def test_a_changed_default_changes_no_saved_run_also_when_it_is_saved_again(name, tmp_path):
    saved = json.loads((FOLDER / name / "manifest.json").read_text())["config"]
    tfrl.load_policy(FOLDER / name).save(tmp_path)
    for path in (FOLDER / name, tmp_path):
        config = tfrl.load_policy(path).config
        now = json.loads(json.dumps(config.to_dict() | {"policy_class": None}))
        assert saved.pop("model", {}).items() <= now["model"].items()
        assert saved.pop("exploration_config", {}).items() <= now["exploration_config"].items()
        assert {key: now[key] for key in saved} == saved
        assert not (config.separate_critic_clip or config.get("saturation_penalty"))
        assert config.legacy_normalizers == (config.normalize_observations or config.normalize_rewards)
        assert config.exploration_config.get("stddev", 0.1) == 0.1


def test_quantities_keep_their_columns_and_their_range():
    policy, data = tfrl.load_policy(FOLDER / "iql-action-range"), tfrl.Dataset.load(FOLDER / "iql-action-range-data")
    assert policy.action_space.names == data.action_space.names == ["kg", "eur"]
    assert policy.config.action_range == [[0, 195], [0, 20]]


def test_a_saved_appo_keeps_its_clip_around_the_learner():
    assert tfrl.load_policy(FOLDER / "appo").config.clip_around == "learner" != tfrl.APPOConfig().clip_around


def test_a_run_that_ignored_a_mask_in_info_keeps_its_spaces(tmp_path):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    tfrl.PPO(taxi, action_mask_from_info=False, model={"fcnet_hiddens": [2]}, num_envs=1).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["revision"]
    manifest["config"]["action_mask_from_info"] = None  # The default of release 0.2.0, which only warned.
    fields = migrations.migrated(manifest)["config"]
    with tfrl.PPO(**fields) as resumed:
        assert resumed.policy.observation_space == gymnasium.spaces.Discrete(500)


def test_a_run_on_an_older_atari_id_goes_on_unclipped():
    manifest = json.loads((FOLDER / "dqn-frames" / "manifest.json").read_text())
    manifest["config"]["env"] = "Breakout-v4"
    assert manifest["config"]["clip_rewards"] is None
    assert migrations.migrated(manifest)["config"]["clip_rewards"] is False


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["ppo-lstm", "ddpg"])
def test_an_earlier_default_is_not_taken_for_an_idle_choice(name):
    assert tfrl.load_policy(FOLDER / name).config.seed == tfrl.load(FOLDER / name, lr=0.5).config.seed
