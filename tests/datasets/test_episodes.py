"""Where episodes end: rows out of order, padding, and the episodes of RLDS and TF-Agents."""

import collections
import functools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces
from logged import counting
from probes import assert_identical, box

import tfrl
from tfrl import DataError, Dataset
from tfrl.datasets import stream, trajectories

SPACES = box(1, high=1e6), spaces.Discrete(2)
sliced = tf.data.Dataset.from_tensor_slices
pytestmark = pytest.mark.filterwarnings("ignore:The data's columns")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(stream, "_PIECE_ROWS", 16)
    monkeypatch.setattr(trajectories, "_STEPS_AT_ONCE", 7)


def frame(ends):
    rows = counting([100] * 20, ends * 20)
    return pd.DataFrame(rows | {"obs": rows["obs"][:, 0], "episode_id": np.arange(2000) // 100})


@pytest.mark.parametrize("disorder", [lambda rows: rows[::-1], lambda rows: rows.sample(frac=1, random_state=0)])
def test_rows_out_of_order_within_their_episodes_are_refused(disorder):
    def misordered(rows):
        return disorder(rows).sort_values("episode_id", kind="stable")

    with pytest.raises(DataError, match="episode has ended in an earlier row"):
        Dataset(misordered(frame("C")))
    days = pd.Timestamp("2026-01-05") + pd.to_timedelta(np.arange(2000) % 100, "D")
    months = [f"01/{n % 12 + 1:02}/{2010 + n // 12}" for n in range(100)] * 20  # Both of these have two readings.
    ambiguous = {"date": months}, {"date": days.strftime("%d.%m.%y")}
    for times in ({"step": np.arange(2000) % 100}, {"when": days}, {"order_date": days.astype(str)}, *ambiguous):
        assert len(Dataset(frame("-").assign(**times, lead_time=np.arange(2000) % 3))) == 1980
        with pytest.raises(DataError, match=f"'{next(iter(times))}' runs backwards"):
            Dataset(misordered(frame("-").assign(**times)))
    assert len(Dataset(frame("-").assign(day=np.arange(2000) % 7))) == 1980


def test_a_stray_space_in_an_id_is_named():
    with pytest.raises(DataError, match="ids 'a', 'a ', which seem to be one"):
        Dataset(counting([3]) | {"episode_id": ["a", "a", "a "]})


def test_an_id_may_come_again_for_another_whole_episode():
    assert Dataset(counting([2, 1, 2]) | {"episode_id": [0, 0, 1, 0, 0]}).returns.tolist() == [3, 1, 3]


def maze(has_ids, has_limit=True):
    """30 episodes of 20 rows, whose goal is 3 steps away and then goes on paying."""
    step = np.arange(600) % 20
    rows = {"obs": np.minimum(step, 3.0)[:, None], "actions": np.where(step > 3, 9, 0), "rewards": step >= 3}
    rows |= {"terminateds": step >= 3, "truncateds": (step == 19) & has_limit}
    return rows | ({"episode_id": np.arange(600) // 20} if has_ids else {})


@pytest.mark.parametrize("form", [dict, sliced])
@pytest.mark.parametrize("kind", [(True, True), (True, False), (False, True)])
def test_rows_that_keep_an_end_flag_are_padding(form, kind):
    data = Dataset(form(maze(*kind)))
    assert (len(data), data.returns.tolist()) == (120, [1] * 30)
    assert form is sliced or data.action_space == spaces.Discrete(1)


def test_padding_that_nothing_marks_is_refused_and_episodes_of_one_step_are_kept():
    with pytest.raises(DataError, match="blocks of 20.*episode_id"):
        Dataset(maze(False, False))
    for form in (dict, sliced):
        assert len(Dataset(form(counting([1] * 40) | {"episode_id": np.arange(40) // 9}))) == 40
        assert Dataset(form(counting([2, 1, 1, 1], "TTTC"))).returns.tolist() == [3, 1, 1, 1]


@pytest.mark.slow
def test_the_value_of_a_padded_maze():
    data = Dataset(maze(False))
    found = tfrl.ope.fitted_q(tfrl.BCPolicy(data.observation_space, data.action_space), data, 0.9, steps=400)
    assert (found.value, found.episodes) == (pytest.approx(0.729, abs=0.01), 30)


def test_a_stream_whose_episodes_come_in_two_parts_is_refused():
    rows = counting([4] * 20) | {"episode_id": np.arange(80) // 4}
    order = np.argsort(np.arange(80) % 4 // 2, kind="stable")
    for form in (dict, sliced):
        with pytest.raises(DataError, match="episode_id 0 breaks off, and comes back up to row 41"):
            len(Dataset(form({name: column[order] for name, column in rows.items()}), *SPACES))


def test_deep_nesting_is_refused():
    obs = functools.reduce(lambda inner, _: {"a": inner}, range(5000), np.zeros(3))
    with pytest.raises(DataError, match="nested too deeply"):
        Dataset(counting([3]) | {"obs": obs})


EXPECTED = counting([3] * 20, "TTTC" * 5, new_obs=True)
# The last of an episode's four steps has only its observation.
STEP, EPISODE = np.tile(np.arange(4), (20, 1)), np.arange(20)[:, None]
COMMON = {
    "observation": np.float32(100 * EPISODE + STEP)[..., None],
    "action": np.where(STEP < 3, STEP % 2, -7),
    "reward": np.where(STEP < 3, STEP + 1.0, np.nan),
}
RLDS = COMMON | {"is_first": STEP == 0, "is_last": STEP == 3, "is_terminal": (STEP == 3) & (EPISODE % 4 < 3)}
Trajectory = collections.namedtuple(
    "Trajectory", "step_type observation action policy_info next_step_type reward discount"
)
TF_AGENTS = Trajectory(
    **COMMON,
    step_type=np.array([0, 1, 1, 2])[STEP],
    next_step_type=np.array([1, 1, 2, 0])[STEP],
    discount=1.0 - ((STEP == 2) & (EPISODE % 4 < 3)),
    policy_info=(),
)


def each(function, nest):
    return tf.nest.map_structure(function, nest)


def unstacked(nest):
    return [each(lambda leaf, row=row: leaf[row], nest) for row in range(len(tf.nest.flatten(nest)[0]))]


def shaped(nest, *lead):
    return each(lambda leaf: leaf.reshape(*lead, *leaf.shape[2:]), nest)


SOURCES = {
    "RLDS: nested data sets": lambda: sliced(RLDS).map(lambda steps: {"steps": sliced(steps), "episode_id": "a"}),
    "RLDS: a data set of arrays": lambda: sliced({"steps": RLDS}),
    "RLDS: a data set of steps": lambda: sliced(shaped(RLDS, 80)),
    "RLDS: a list of arrays": lambda: [{"steps": steps} for steps in unstacked(RLDS)],
    "RLDS: a list of lists": lambda: [{"steps": unstacked(steps)} for steps in unstacked(RLDS)],
    "RLDS: a list of data sets": lambda: [{"steps": sliced(steps)} for steps in unstacked(RLDS)],
    "TF-Agents: one run": lambda: each(tf.constant, shaped(TF_AGENTS, 80)),
    "TF-Agents: a batch of runs": lambda: shaped(TF_AGENTS, 2, 40),
    "TF-Agents: episodes": lambda: unstacked(TF_AGENTS),
    "TF-Agents: steps": lambda: unstacked(shaped(TF_AGENTS, 80)),
    "TF-Agents: a driver's": lambda: unstacked(each(lambda leaf: leaf.swapaxes(0, 1), shaped(TF_AGENTS, 2, 40))),
    "TF-Agents: a data set": lambda: sliced(shaped(TF_AGENTS, 80, 1)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_episodes_of_other_libraries_load_as_they_are(name):
    data = Dataset(SOURCES[name]())
    assert_identical(dict(data.transitions()), dict(Dataset(EXPECTED).transitions()))
    assert (len(data), data.transitions()["terminateds"].sum(), data.action_space) == (60, 15, spaces.Discrete(2))


def test_trajectories_with_no_final_steps_or_in_the_wrong_order():
    short = Dataset(unstacked(each(lambda leaf: leaf[:, :3], TF_AGENTS)))
    assert (len(short), short.returns.tolist()) == (55, [6] * 20)
    with pytest.raises(DataError, match="time order"):
        Dataset(each(lambda leaf: leaf.swapaxes(0, 1), TF_AGENTS))


def test_text_in_an_observation_is_left_out_only_if_it_never_changes():
    def episodes(texts):
        return sliced({"steps": RLDS | {"observation": {"x": RLDS["observation"], "task": texts}}})

    assert list(Dataset(episodes(np.full((20, 4), "go"))).observation_space) == ["x"]
    with pytest.raises(DataError, match="text that varies"):
        Dataset(episodes(np.where(EPISODE + 0 * STEP < 9, "go", "stop")))
