"""Tables with a data set's own names, also those that have been through a CSV file."""

import decimal
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from gymnasium import spaces
from logged import random_rows
from probes import box

from tfrl import DataError, Dataset

WIDE = random_rows(box(11), spaces.Discrete(3), 10)
FLAT = {name: WIDE[name] for name in WIDE if name != "obs"}


def spread(pattern, first=0):
    return pd.DataFrame(FLAT | {pattern.format(i + first): WIDE["obs"][:, i] for i in range(11)})


def through_csv(frame, tmp_path, **options):
    frame.to_csv(tmp_path / "log.csv", **options)
    return pd.read_csv(tmp_path / "log.csv")


def edited(frame, edit):
    return pd.read_csv(io.StringIO(edit(frame.to_csv(index=False))))


FRAMES = {
    "arrays in cells": lambda _: pd.DataFrame(FLAT | {"obs": list(WIDE["obs"])}),
    "lists in cells": lambda _: pd.DataFrame(FLAT | {"obs": WIDE["obs"].tolist()}),
    "sorted by name": lambda _: spread("obs_{}").sort_index(axis=1),
    "from one": lambda _: spread("obs[{}]", 1),
    "another index": lambda _: spread("obs{}").set_axis(range(10, 0, -1)),
    "nullable": lambda _: spread("obs.{}").convert_dtypes(),
    "flags as numbers": lambda _: spread("obs_{}").astype(float),
    "padded names": lambda _: spread("obs_{}").rename(columns=" {} ".format),
    "capitals": lambda _: spread("obs_{}").rename(columns=str.title),
    "csv": lambda folder: through_csv(spread("obs_{}"), folder, index=False),
    "csv with its index": lambda folder: through_csv(spread("obs_{}"), folder),
    "csv of lists": lambda folder: through_csv(FRAMES["lists in cells"](folder), folder, index=False),
    "csv of arrays": lambda folder: through_csv(FRAMES["arrays in cells"](folder), folder, index=False),
    "csv of lists of NumPy's numbers": lambda _: edited(pd.DataFrame(FLAT | {"obs": map(list, WIDE["obs"])}), str),
    "spaces after commas": lambda _: edited(spread("obs_{}"), lambda text: text.replace(",", ", ")),
    "blank last rows": lambda _: edited(spread("obs_{}"), lambda text: text + 2 * ("," * 14 + "\n")),
    "a blank last column": lambda _: edited(spread("obs_{}"), lambda text: text.replace("\n", ",\n")),
    "minus signs": lambda _: edited(spread("obs_{}"), lambda text: text.replace(",-", ",\N{MINUS SIGN}")),
    "Arrow": lambda _: pa.table(FLAT | {"obs": WIDE["obs"].tolist()}),
    "Polars": lambda _: pl.DataFrame(FLAT | {"obs": WIDE["obs"]}),
    "a dict by index": lambda _: spread("obs_{}").to_dict(),
    "rows": lambda _: spread("obs_{}").to_dict("records"),
    "decimals": lambda _: spread("obs_{}").assign(rewards=list(map(decimal.Decimal, WIDE["rewards"]))),
    "a CSV file": lambda folder: spread("obs_{}").to_csv(folder / "log.csv", sep=";") or folder / "log.csv",
    "a Parquet file": lambda folder: FRAMES["arrays in cells"](folder).to_parquet(folder / "a.parquet") or folder,
    "all as text": lambda _: spread("obs_{}").astype(str),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FRAMES)
def test_a_frame_reads_as_the_arrays_do(name, tmp_path):
    found, expected = (
        Dataset(each, box(11), spaces.Discrete(3)).transitions() for each in (FRAMES[name](tmp_path), WIDE)
    )
    for column in expected:
        np.testing.assert_allclose(found[column], expected[column], atol=1e-6)
    guessed = Dataset(FRAMES[name](tmp_path))
    assert (guessed.observation_space.shape, guessed.action_space) == ((11,), spaces.Discrete(3))


def test_a_frame_fills_a_dict_by_name():
    frame = pd.DataFrame(FLAT | {"obs.Speed": np.arange(10.0), "obs.place_1": -1.0, "obs.place_0": 1.0})
    for space in (None, spaces.Dict(Speed=box(high=99), place=box(2))):
        obs = Dataset(frame, space).transitions()["obs"]
        assert (obs["Speed"][3], obs["place"][3].tolist()) == (3, [1, -1])


def test_numbers_in_names_size_nothing():
    with pytest.raises(DataError, match="obs needs 2 columns.*obs_1 is missing"):
        Dataset(pd.DataFrame(FLAT | {"obs_202401010000": 1.0, "obs_202401020000": 2.0}))


def test_a_key_may_end_in_a_number():
    frame = pd.DataFrame(FLAT | {"obs.co2": 1.0, "obs.pm10": 2.0, "obs.pm25": 3.0, "obs.x1": 4.0, "obs.x2": 5.0})
    obs = Dataset(frame).transitions()["obs"]
    assert {key: part[0].tolist() for key, part in obs.items()} == {"co2": 1, "pm10": 2, "pm25": 3, "x": [4, 5]}


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (spread("obs_{}").drop(columns="obs_4"), "obs_4 is missing"),
        (spread("obs_{}").assign(obs_2=[0.0] * 6 + [None] * 4), "'obs_2' has nan in row 6"),
        (spread("obs_{}").assign(obs_2=["0.5"] * 6 + ["#DIV/0!"] * 4), "'obs_2' has '#DIV/0!' in row 6"),
        (spread("obs_{}").assign(rewards=["1"] * 7 + ["1,5"] * 3), "'rewards' has '1,5' in row 7"),
        (edited(spread("obs_{}"), lambda text: text.replace(",", ";")), "read_csv the sep="),
        (edited(spread("obs_{}"), lambda text: "Title" + "," * 14 + "\n" + text), "title above the real header"),
        (spread("obs_{}").assign(**{"obs.2": 0.0}), "twice"),
        (pd.DataFrame(FLAT | {"obs": ["[1 2]"] * 9 + ["[1 ... 2]"]}), r"obs has \[1 ... 2\] in row 9"),
    ],
)
def test_a_faulty_frame(frame, message):
    with pytest.raises(DataError, match=message):
        Dataset(frame, box(11), spaces.Discrete(3))
