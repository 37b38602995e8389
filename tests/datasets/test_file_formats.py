"""Files in the layouts of d3rlpy, D4RL and Minari."""

import json

import h5py
import numpy as np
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
        (minari(tmp_path / "arrow", data_format="arrow"), "in the format 'arrow'"),
    ]:
        with pytest.raises(DataError, match=message):
            Dataset.load(path)
