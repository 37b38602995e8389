"""From columns to transitions: what is kept, what is refused, and what is saved."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, strategies as st
from logged import counting, random_data, random_rows
from probes import assert_identical, box

import tfrl
from tfrl import DataError, Dataset

NESTED = spaces.Dict(
    action_mask=spaces.MultiBinary(3),
    image=spaces.Box(0, 255, (2, 2, 1), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(4, start=-1), box(2, dtype=np.float64)]),
)


def pairs(data):
    rows = data.transitions()
    return list(zip(rows["obs"][:, 0].tolist(), rows["new_obs"][:, 0].tolist(), strict=True))


def test_one_step_episodes_and_an_unfinished_one_are_kept_and_nothing_joins_two():
    data = Dataset(counting([1, 2, 1, 3], "TCT-"))
    assert pairs(data) == [(0, 0), (100, 101), (200, 200), (300, 301), (301, 302)]
    assert data.transitions()["terminateds"].tolist() == [True, False, True, False, False]
    assert (len(data), data.returns.tolist()) == (5, [1, 3, 1])


def test_with_new_obs_every_row_is_a_transition():
    data = Dataset(counting([1, 2, 2], "CT-", new_obs=True))
    assert pairs(data) == [(0, 1), (100, 101), (101, 102), (200, 201), (201, 202)]


EPISODES = st.lists(st.tuples(st.integers(1, 5), st.sampled_from("TC")), min_size=1, max_size=5)


@given(EPISODES, st.booleans(), st.booleans(), st.integers(1, 4))
def test_n_step_rows_match_a_loop(episodes, is_finished, has_new_obs, n_step):
    lengths, ends = map(list, zip(*episodes, strict=True))
    ends[-1] = ends[-1] if is_finished else "-"
    (steps,) = Dataset(counting(lengths, ends, has_new_obs)).pieces()
    expected = []
    for number, (length, end) in enumerate(zip(lengths, ends, strict=True)):
        usable = length - (end != "T" and not has_new_obs)
        for t in range(usable):
            n = min(n_step, usable - t)
            is_over = end == "T" and t + n == length
            total = sum(0.5**k * (t + k + 1) for k in range(n))
            expected.append((100 * number + t, total, 0.5**n, is_over, 0 if is_over else 100 * number + t + n))
    rows = steps.transitions(np.flatnonzero(steps.is_usable), n_step, 0.5)[0]
    following = np.where(rows["terminateds"], 0, rows["new_obs"][:, 0])
    found = zip(rows["obs"][:, 0], rows["rewards"], rows["discounts"], rows["terminateds"], following, strict=True)
    assert list(found) == expected


def test_episode_ids_part_episodes_that_have_no_end():
    rows = counting([2, 2], "--") | {"episode_id": ["b", "b", "a", "a"]}
    assert pairs(Dataset(rows)) == [(0, 1), (100, 101)]
    with pytest.raises(DataError, match="'b' breaks off, and comes back up to row 2"):
        Dataset(rows | {"episode_id": ["b", "a", "b", "a"]})
    for missing in (None, np.nan, pd.NA):
        with pytest.raises(DataError, match="'episode_id' has .* in row 2: every row needs one"):
            Dataset(rows | {"episode_id": np.array(["b", "b", missing, "a"], object)})


def test_the_summary():
    assert str(Dataset(counting([1, 3, 2, 2], "TCT-"), box(1, high=999), spaces.Discrete(2))).splitlines()[:5] == [
        "Dataset of 6 transitions in 4 episodes",
        "  ends: 2 terminated, 1 truncated, 1 unfinished",
        "  returns: mean 3.33333, standard deviation 2.0548, from 1 to 6",
        "  mean length: 2.0",
        "  2 more rows have no next observation, and serve only for cloning",
    ]


def test_a_data_set_shows_its_columns_ids_and_costs_without_control_codes():
    table = {"kg\x1b[2J": [1.0, 2.0], "item": ["hat\u202e", "bag"], "profit": [3.0, 4.0], "lost_kg": [0.0, 1.0]}
    data = Dataset.from_table(table, ["kg\x1b[2J"], "item", "profit", costs={"lost": "lost_kg"})
    assert repr(data) == str(data)
    assert repr(data).splitlines()[-3:] == [
        r"  features: 'kg\x1b[2J'",
        r"  action_space: Ids('bag', 'hat\u202e'), guessed",
        "  costs: 'lost'",
    ]


def test_a_stream_shows_its_spaces_without_being_read(monkeypatch):
    data = Dataset(tf.data.Dataset.from_tensor_slices(counting([3, 3])), box(1, high=999), spaces.Discrete(2))
    monkeypatch.delattr(Dataset, "pieces")
    assert repr(data).splitlines() == [
        "Dataset, streamed. print() reads it through and counts.",
        f"  observation_space: {box(1, high=999)}",
        "  action_space: Discrete(2)",
    ]


def changed(name, row, value):
    column = counting([3, 3])[name].astype(object if value is None or isinstance(value, str) else float)
    column[row] = value
    return {name: column}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (changed("rewards", 4, np.nan), "rewards has nan in row 4"),
        (changed("rewards", 4, "n/a"), "rewards has n/a in row 4"),
        (changed("rewards", 2, None), "rewards has None in row 2"),
        (changed("obs", 3, np.inf), "obs has inf in row 3"),
        (changed("obs", 3, 1e30), r"obs has 1e\+30 in row 3"),
        (changed("actions", 5, 2), "actions has 2 in row 5"),
        (changed("actions", 1, 0.5), "actions has 0.5 in row 1"),
        (changed("terminateds", 1, 2), "terminateds has 2.0 in row 1"),
        ({"actions": [0] * 5}, "actions has 5 rows, but rewards has 6"),
        ({"obs": np.zeros((7, 1))}, "obs has 7 rows.*new_obs"),
        ({"obs": np.zeros((6, 2))}, r"obs has shape \(6, 2\)"),
        ({"obs": [[0]] * 5 + [[0, 1]]}, "obs is ragged: row 5"),
        ({"rewards": np.zeros((6, 2))}, "rewards must hold one number for each row"),
        ({name: column[:0] for name, column in counting([1]).items()}, "empty"),
    ],
)
def test_a_fault_is_named_with_its_column_and_row(change, message):
    with pytest.raises(DataError, match=message):
        Dataset(counting([3, 3]) | change, box(1, high=999), spaces.Discrete(2))


def test_other_names_get_advice_and_spare_columns_a_warning():
    rows = counting([3])
    with pytest.warns(UserWarning, match="'comment'.* not used"):
        Dataset(rows | {"comment": rows["obs"]})
    for theirs, ours in (("next_obs", "new_obs"), ("Next_State_0", "new_obs"), ("episode", "episode_id")):
        with pytest.raises(DataError, match=f"Rename '{theirs}' to '{ours}'"):
            Dataset(rows | {theirs: rows["obs"]})
    rows["dones"] = rows.pop("terminateds")
    with pytest.raises(DataError, match="no column terminateds.*Rename 'dones'"):
        Dataset(rows)


@pytest.mark.parametrize("name", ["observed_at", "obs_time", "rewards_note", "actions_name"])
@pytest.mark.parametrize("value", [np.datetime64("2026-01-01"), "a", None], ids=["date", "text", "none"])
def test_a_spare_column_may_begin_like_a_known_one(name, value):
    rows = counting([3])
    frame = pd.DataFrame(rows | {"obs": rows["obs"][:, 0]}).rename(columns={"obs": "obs_0"})
    with pytest.warns(UserWarning, match=f"'{name}'.* not used"):
        assert_identical(Dataset(frame.assign(**{name: value})).transitions(), Dataset(frame).transitions())


def test_actions_may_overshoot_only_by_rounding():
    rows, space = counting([3]), box(1, low=10, high=20)
    data = Dataset(rows | {"actions": [10, 15, 20.0001]}, action_space=space)
    assert data.transitions()["actions"].tolist() == [[10], [15], [20]]
    with pytest.raises(DataError, match="actions has 21.0 in row 2"):
        Dataset(rows | {"actions": [10, 15, 21]}, action_space=space)


def test_an_action_that_its_mask_forbids_is_refused():
    rows = random_rows(NESTED, spaces.Discrete(3))
    rows["obs"]["action_mask"][7] = np.arange(3) != rows["actions"][7]
    with pytest.raises(DataError, match="in row 7: that row's action_mask forbids it"):
        Dataset(rows, NESTED, spaces.Discrete(3))


def test_guessed_spaces():
    obs = {"x": np.zeros((3, 2), np.float32), "room": [0, 4, 1], "action_mask": np.ones((3, 5), bool)}
    data = Dataset(counting([3]) | {"obs": obs})
    wanted = {"x": box(2, low=-np.inf, high=np.inf), "room": spaces.Discrete(5), "action_mask": spaces.MultiBinary([5])}
    assert (data.observation_space, data.action_space) == (spaces.Dict(wanted), spaces.Discrete(5))
    assert Dataset(counting([3]) | {"actions": [10.0, 20.0, 12.0]}).action_space == box(1, low=10, high=20)


def test_a_saved_data_set_reads_back(root):
    path = str(root)
    random_data(box(1), box(1)).save(path)
    data = random_data(NESTED, spaces.Tuple([spaces.Discrete(3)]))
    data.save(path)
    loaded = Dataset.load(path)
    assert_identical(dict(loaded.transitions()), dict(data.transitions()))
    assert str(loaded) == str(data)


def test_the_files_have_a_version_and_no_pickle(tmp_path):
    Dataset(counting([3])).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["format"], manifest["format_version"]) == ("tfrl data set", 1)
    with zipfile.ZipFile(tmp_path / manifest["arrays"]["file"]) as archive:
        arrays = [np.load(archive.open(name), allow_pickle=False) for name in archive.namelist()]
    assert {array.dtype.kind for array in arrays} == set("bif")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(DataError, match="format version 2.*Upgrade"):
        Dataset.load(tmp_path)


def test_a_truncated_file_is_noticed(tmp_path):
    Dataset(counting([3])).save(tmp_path)
    (file,) = tmp_path.glob("*.npz")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(DataError, match="damaged"):
        Dataset.load(tmp_path)


def test_a_data_set_and_a_checkpoint_never_replace_each_other(tmp_path):
    data, policy = Dataset(counting([3])), tfrl.BCPolicy(box(1), spaces.Discrete(2))
    data.save(tmp_path / "data"), policy.save(tmp_path / "policy")
    for thing, name in ((data, "policy"), (policy, "data")):
        with pytest.raises(tfrl.CheckpointError, match="left alone"):
            thing.save(tmp_path / name)
    assert len(Dataset.load(tmp_path / "data")) == 3
    assert_identical(tfrl.load_policy(tmp_path / "policy").get_weights(), policy.get_weights())


def test_tensors_and_a_file_of_numpys_are_columns(tmp_path):
    rows = counting([2, 3])
    np.savez(tmp_path / "log.npz", **rows)
    for each in (np.load(tmp_path / "log.npz"), {name: tf.constant(rows[name]) for name in rows}):
        assert pairs(Dataset(each)) == pairs(Dataset(rows))
