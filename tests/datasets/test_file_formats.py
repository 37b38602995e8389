"""Files in the layouts of d3rlpy, D4RL and Minari."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import box

from tfrl import DataError, Dataset


def written(file, arrays):
    file.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(file, "w") as content:
        for name, array in arrays.items():
            content[name] = array
    return file


OBS = np.arange(6, dtype=np.float32)[:, None]
FLAT = {"observations": OBS, "actions": np.array([0.0, 1, 0, 1, 0, 1]), "rewards": np.ones(6)}
FIRST = FLAT | {"terminals": [0.0, 1, 1, 0, 0, 0], "episode_terminals": [0.0, 0, 1, 0, 0, 1], "discrete_action": True}


def test_episodes_follow_episode_terminals(tmp_path):
    data = Dataset.load(written(tmp_path / "log.h5", FIRST))
    rows = data.transitions()
    assert (data.returns.tolist(), data.action_space) == ([3, 3], spaces.Discrete(2))
    assert rows["obs"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert rows["terminateds"].tolist() == [False, False, True, False, False]


def test_a_remote_file(tmp_path):
    with tf.io.gfile.GFile(path := f"ram://{tmp_path.name}/log.h5", "wb") as file:
        file.write(written(tmp_path / "log.h5", FIRST).read_bytes())
    assert len(Dataset.load(path)) == 5


def test_d4rl(tmp_path):
    ends = {"terminals": np.arange(6) == 1, "timeouts": np.arange(6) == 5, "next_observations": OBS + 0.5}
    data = Dataset.load(written(tmp_path / "log.hdf5", FLAT | ends))
    assert (data.returns.tolist(), data.transitions()["new_obs"].tolist()) == ([2, 4], (OBS + 0.5).tolist())


def test_d4rl_with_no_timeouts_is_cut_where_observations_jump(tmp_path):
    ends = {"terminals": np.arange(6) == 5, "next_observations": OBS + np.array([[1], [9], [1], [1], [1], [1]])}
    assert Dataset.load(written(tmp_path / "log.hdf5", FLAT | ends)).returns.tolist() == [2, 4]


def test_flags_of_d4rl_that_stay_set_to_the_time_limit_are_padding(tmp_path):
    ends = {"terminals": np.arange(6) % 3 > 0, "timeouts": np.arange(6) % 3 == 2}
    assert Dataset.load(written(tmp_path / "log.hdf5", FLAT | ends)).returns.tolist() == [2, 2]


def test_before_d3rlpy_had_versions_a_reward_came_a_row_late(tmp_path):
    arrays = FIRST | {"rewards": [0, 5, 7, 0, 1, 2], "terminals": [0, 0, 1, 0, 0, 0]}
    rows = Dataset.load(written(tmp_path / "old.h5", arrays)).transitions()
    assert (rows["rewards"].tolist(), rows["actions"].tolist()) == ([5, 7, 1, 2], [0, 1, 1, 0])
    assert (rows["obs"][:, 0].tolist(), rows["new_obs"][:, 0].tolist()) == ([0, 1, 3, 4], [1, 2, 4, 5])
    assert (rows["terminateds"].tolist(), rows["truncateds"].tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    assert Dataset.load(written(tmp_path / "new.h5", arrays | {"version": "1.0"})).transitions()["rewards"][0] == 0


def test_d3rlpy_2(tmp_path):
    arrays = {"num_episodes": 2}
    for number, rows in enumerate((slice(0, 2), slice(2, 6))):
        arrays |= {f"{name}_{number}": FLAT[name][rows].reshape(-1, 1) for name in FLAT}
        arrays[f"terminated_{number}"] = number == 0
    data = Dataset.load(written(tmp_path / "log.h5", arrays))
    assert (len(data), data.returns.tolist(), data.action_space) == (5, [2, 4], spaces.Discrete(2))


def minari(folder, lengths=(2,) * 10 + (3,), **metadata):
    arrays = {}
    for number, length in enumerate(lengths):
        steps = np.arange(length + 1)
        columns = {"observations/x": 100.0 * number + steps[:, None], "observations/pair/_index_0": steps % 2}
        columns |= {"actions": steps[:-1], "rewards": 10.0 * steps[:-1], "terminations": np.zeros(length, bool)}
        columns["truncations"] = (steps[1:] == length) & (number > 0)
        arrays |= {f"episode_{number}/{name}": column for name, column in columns.items()}
    written(folder / "data" / "main_data.hdf5", arrays)

    def discrete(n):
        return {"type": "Discrete", "dtype": "int64", "start": 0, "n": n}

    x = {"type": "Box", "dtype": "float64", "shape": [1], "low": [0.0], "high": [9999.0]}
    observed = {"type": "Dict", "subspaces": {"x": x, "pair": {"type": "Tuple", "subspaces": [discrete(2)]}}}
    stated = {"observation_space": json.dumps(observed), "action_space": json.dumps(discrete(3))}
    (folder / "data" / "metadata.json").write_text(json.dumps(stated | metadata))
    return folder


@pytest.mark.parametrize("inside", ["", "data", "data/main_data.hdf5"])
def test_minari_has_one_more_observation_than_steps(inside, tmp_path):
    data = Dataset.load(minari(tmp_path) / inside)
    rows = data.transitions()
    assert rows["obs"]["x"][:, 0].tolist() == [100 * e + t for e in range(11) for t in range(2 + (e == 10))]
    np.testing.assert_array_equal(rows["new_obs"]["x"], rows["obs"]["x"] + 1)
    np.testing.assert_array_equal(rows["rewards"], 10 * rows["actions"])
    assert data.observation_space["x"] == box(1, low=0, high=9999, dtype=np.float64)
    assert "11 episodes" in str(data)


def one_episode(folder, kind, observations, observation_space, actions=(0.5, 3.0)):
    """Two steps in Minari's format `kind`. `observations` has three rows under each key."""
    steps = {"actions": np.float32(actions)[:, None], "rewards": [1.0, 2], "terminations": [False, True]}
    steps["truncations"] = [False, False]
    if kind == "hdf5":
        arrays = steps | {f"observations/{key}": part for key, part in observations.items()}
        written(folder / "main_data.hdf5", {f"episode_0/{name}": each for name, each in arrays.items()})
    else:
        flat = {key: [np.ravel(x) if np.ndim(x) else x for x in part] for key, part in observations.items()}
        columns = {name: [*each, each[0]] for name, each in steps.items()}
        table = pa.table(columns | {"observations": pa.table(flat).to_struct_array()})
        pyarrow.dataset.write_dataset(table, folder / "0", format=kind)
    bounded = {"type": "Box", "dtype": "float32", "shape": [1], "low": [-1], "high": [1]}
    stated = {"observation_space": {"type": "Dict", "subspaces": observation_space}, "action_space": bounded}
    (folder / "metadata.json").write_text(
        json.dumps({k: json.dumps(v) for k, v in stated.items()} | {"data_format": kind})
    )
    return folder


def picture(*shape):
    return {"type": "Box", "dtype": "uint8", "shape": shape, "low": 0, "high": 255}


@pytest.mark.parametrize("kind", ["hdf5", "arrow", "parquet"])
def test_each_of_minaris_formats_with_actions_beyond_their_bounds_and_a_mission(kind, tmp_path):
    grid, stated = (
        np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3),
        {"grid": picture(2, 2, 3), "say": {"type": "Text"}},
    )
    rows = Dataset.load(one_episode(tmp_path / "a", kind, {"grid": grid, "say": ["go"] * 3}, stated)).transitions()
    assert (rows["actions"].tolist(), rows["rewards"].tolist()) == ([[0.5], [1]], [1, 2])
    assert (list(rows["obs"]), rows["new_obs"]["grid"].tolist()) == (["grid"], grid[1:].tolist())
    varied = one_episode(tmp_path / "b", kind, {"grid": grid, "say": ["go", "go", "stop"]}, stated)
    with pytest.raises(DataError, match="'say'.* text that varies"):
        Dataset.load(varied)
    assert len(Dataset.load(varied, spaces.Dict(grid=spaces.Box(0, 255, (2, 2, 3), np.uint8)))) == 2


@pytest.mark.parametrize("kind", ["hdf5", "arrow"])
def test_jpeg_serves_for_pictures_and_never_for_small_grids(kind, tmp_path):
    def folder(size):
        file = tf.io.encode_jpeg(np.full((size, size, 3), 100, np.uint8)).numpy()
        files = np.tile(np.frombuffer(file, np.uint8), (3, 1)) if kind == "hdf5" else [file] * 3
        return one_episode(tmp_path / str(size), kind, {"image": files}, {"image": picture(size, size, 3)})

    assert (Dataset.load(folder(32)).transitions()["obs"]["image"] == np.full((2, 32, 32, 3), 100)).all()
    with pytest.raises(DataError, match="7 x 7 that was stored as JPEG"):
        Dataset.load(folder(7))


def test_what_a_small_file_only_declares_is_refused_at_once(tmp_path):
    with h5py.File(written(tmp_path / "log.h5", FIRST), "a") as content:
        del content["observations"]
        content.create_dataset("observations", (10**9, 10**3), np.float32, chunks=(8, 8))
    deep = '{"type": "Tuple", "subspaces": [' * 5000 + "]}" * 5000
    (minari(tmp_path / "text") / "data" / "metadata.json").write_text("[" * 100_000)
    for path, message in [
        (tmp_path / "log.h5", "log.h5.*declares the shape"),
        (minari(tmp_path / "wide", action_space=json.dumps(picture(10**6, 10**6))), "makes no sense"),
        (minari(tmp_path / "deep", action_space=deep), "makes no sense"),
        (tmp_path / "text", "metadata.json is damaged"),
    ]:
        with pytest.raises(DataError, match=message):
            Dataset.load(path)


def test_faults_name_the_file(tmp_path):
    (tmp_path / "log.txt").write_text("obs,actions\n")
    cut = written(tmp_path / "cut.h5", FIRST)
    cut.write_bytes(cut.read_bytes()[:-99])
    for path, message in [
        (tmp_path / "none", "none.*does not exist"),
        (tmp_path, "holds no data set"),
        (tmp_path / "log.txt", "log.txt is not an HDF5 file"),
        (cut, "cut.h5 is damaged"),
        (written(tmp_path / "other.h5", {"weights": OBS}), "other.h5 has no observations"),
        (written(tmp_path / "nan.h5", FIRST | {"rewards": [0, 0, np.nan] * 2}), "nan.h5, rewards has nan in row 2"),
        (minari(tmp_path / "long", [2, 4]), "episode_1 of .*long.*actions has 3 in row 3"),
        (minari(tmp_path / "zarr", data_format="zarr"), "in the format 'zarr'"),
        (written(tmp_path / "joined.h5", FLAT | {"terminals": np.zeros(6)}), "neither timeouts nor next_observations"),
    ]:
        with pytest.raises(DataError, match=message):
            Dataset.load(path)
