"""A `tf.data.Dataset` gives what its arrays would, and is never held whole."""

import gc
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from logged import counting, random_rows
from probes import TINY, assert_identical, box

import tfrl
from tfrl import DataError, Dataset
from tfrl.datasets import dataset, stream

SPACES = box(1, high=1e6), spaces.Discrete(2)
QUICK = {"model": TINY, "compile": "graph", "seed": 0, "train_batch_size": 16}
sliced = tf.data.Dataset.from_tensor_slices


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(stream, "_PIECE_ROWS", 16)


@pytest.mark.parametrize("batch", [None, 1, 7])
@pytest.mark.parametrize("has_new_obs", [False, True])
def test_pieces_add_up_to_the_arrays(small_pieces, batch, has_new_obs, tmp_path):
    rows = counting([1, 15, 40, 1, 1, 16, 3, 20], "TCTCTCT-", has_new_obs)
    whole, streamed = Dataset(rows, *SPACES), Dataset(sliced(rows).batch(batch) if batch else sliced(rows), *SPACES)
    streamed.save(tmp_path)
    for each in (streamed, Dataset.load(tmp_path)):
        assert_identical(dict(each.transitions()), dict(whole.transitions()))
        assert str(each).replace(", streamed", "") == str(whole)
        assert each.returns.tolist() == whole.returns.tolist()


@pytest.mark.parametrize("batch", [None, 4])
def test_shapes_may_be_unknown(batch):
    def shapeless(element):
        return {name: tf.numpy_function(np.copy, [each], each.dtype) for name, each in element.items()}

    rows = counting([3, 4, 2])
    data = Dataset((sliced(rows).batch(batch) if batch else sliced(rows)).map(shapeless))
    assert_identical(dict(data.transitions()), dict(Dataset(rows).transitions()))


def test_a_fault_has_its_row_in_the_whole_stream(small_pieces):
    rows = counting([10] * 9)
    rows["rewards"][77] = np.nan
    with pytest.raises(DataError, match="rewards has nan in row 77"):
        len(Dataset(sliced(rows), *SPACES))


def test_what_is_no_stream_of_transitions():
    rows = counting([3])
    with pytest.raises(DataError, match="must be a dict"):
        Dataset(sliced(tuple(rows.values())), *SPACES)
    with pytest.raises(DataError, match="empty"):
        Dataset(sliced(rows).take(0), *SPACES)


def test_spaces_are_guessed_from_a_whole_pass(small_pieces):
    rows = counting([10] * 9) | {"actions": np.linspace(10, 20, 90)}
    data = Dataset(sliced(rows))
    assert (data.action_space, len(data)) == (box(1, low=10, high=20), 90)
    with pytest.raises(DataError, match="repeats for ever.*observation_space="):
        Dataset(sliced(rows).repeat())


@pytest.mark.medium
def test_an_idle_start_makes_no_choices_of_quantities(small_pieces):
    rows = counting([4] * 60)
    idle, whole = np.float32(np.arange(240) >= 100) * np.linspace(0, 1, 240), np.float32(np.arange(240) // 100)
    assert Dataset(sliced(rows | {"actions": idle})).doubts_about_spaces() == []
    with pytest.raises(DataError, match="a few whole numbers"):
        Dataset(sliced(rows | {"actions": whole})).doubts_about_spaces()


def test_a_small_window_reaches_every_row_but_those_held_out(small_pieces):
    rows, seen = counting([4] * 60), set()
    bc = tfrl.BC(data=Dataset(sliced(rows), *SPACES), replay_capacity=40, held_out_fraction=0.1, **QUICK)
    for done in range(0, 600, 50):
        seen |= set((bc.trainer.source.next_run(done, 50)[0]["obs"][:, 0] // 100).tolist())
        assert len(bc.trainer.source) < 70
    for done in range(600, 1600):
        seen |= set((bc.trainer.source.next_run(done, 1)[0]["obs"][:, 0] // 100).tolist())
    held = set(range(60)) - seen
    assert len(held) == 6
    assert set(bc.trainer.source.draws.held_out()["obs"][:, 0] // 100) <= held


def test_a_stream_that_repeats_or_is_shuffled_holds_nothing_out():
    """Its episodes have other numbers on each pass, so they would be learned from after all."""
    source = sliced(counting([4] * 60, new_obs=True))
    endless = Dataset(source.repeat(), *SPACES)
    with pytest.raises(DataError, match="repeats for ever"):
        len(endless)
    with pytest.warns(UserWarning, match="held_out_fraction"):
        repeated = tfrl.BC(data=endless, replay_capacity=99, held_out_fraction=0.2, **QUICK | {"model": TINY})
    shuffled = tfrl.BC(data=Dataset(source.shuffle(99, seed=0), *SPACES), **QUICK)
    assert [each.trainer.source.held_out_losses() for each in (repeated, shuffled)] == [{}, {}]


def test_a_repeat_that_tensorflow_cannot_see_does_not_keep_a_run_from_starting(small_pieces, monkeypatch):
    monkeypatch.setattr(dataset, "_ROWS_OF_UNKNOWN", 100)
    source = sliced(counting([4] * 60))
    hidden = Dataset(tf.data.Dataset.range(1).repeat().interleave(lambda _: source, 1), *SPACES)
    with pytest.warns(UserWarning, match="may never end, .* its first 100 rows"):
        assert tfrl.BC(data=hidden, replay_capacity=40, **QUICK).learn(2, progress=False).env_steps == 2
        assert 100 <= len(hidden.sample(2**20, seed=0)) <= 116
    unknown = source.filter(lambda _: True)
    assert len(Dataset(unknown, *SPACES)) == len(Dataset(source, *SPACES)) > 116
    stated = Dataset(unknown.apply(tf.data.experimental.assert_cardinality(240)), *SPACES)
    assert len(stated.sample(2**20, seed=0)) == 240


def test_a_shuffled_stream_whose_successors_would_be_wrong_is_refused():
    with pytest.raises(DataError, match="other rows on each pass.*shuffle"):
        Dataset(sliced(counting([4] * 60)).shuffle(99, seed=0), *SPACES)


@pytest.mark.parametrize("updates", [7, 90])
def test_a_resumed_run_goes_on_where_it_stood_in_the_stream(small_pieces, updates, tmp_path):
    data = Dataset(sliced(counting([4] * 60)), *SPACES)
    live = tfrl.BC(data=data, replay_capacity=40, **QUICK)
    for done in range(updates):
        live.trainer.source.next_run(done, 1)
    live.save(tmp_path)
    sources = live.trainer.source, tfrl.load(tmp_path, data=data).trainer.source
    assert_identical(*([source.next_run(done, 1)[0] for done in range(60)] for source in sources))


def test_a_sample_has_whole_episodes_from_all_of_the_stream(small_pieces):
    lengths = [5, 40, 3] * 60
    data = Dataset(sliced(counting(lengths)), *SPACES)
    budget = sum(steps.nbytes for steps in data.pieces()) // 3
    found = data.sample(budget, seed=0)
    obs, episodes = found.observations[: len(found), 0], found.episodes[found.starts]
    np.testing.assert_array_equal(
        obs, 100 * found.episodes + np.arange(len(found)) - found.starts.repeat(found.lengths)
    )
    assert np.count_nonzero(found.lengths != np.take(lengths, episodes)) <= 1  # One may be cut to fit.
    assert found.nbytes <= budget and np.bincount(episodes // 60, minlength=3).min() >= 8


@pytest.mark.slow
def test_normalisers_see_all_of_a_stream_of_over_a_million_rows():
    count = 1_200_000
    rows = counting([100] * (count // 100)) | {"obs": (np.arange(count) >= 1_100_000).astype(np.float32)[:, None]}
    bc = tfrl.BC(data=Dataset(sliced(rows), *SPACES), **QUICK)
    assert bc.policy.get_state()["obs_moments/0/mean"] == pytest.approx(1 / 12)


@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_size():
    rows = random_rows(box(64), box(1), 5000, length=50)

    def peak(copies):
        gc.collect()
        tracemalloc.start()
        data = Dataset(sliced(rows).batch(5000).repeat(copies), box(64), box(1))
        # Its window passes over all of the stream.
        source = tfrl.BC(data=data, replay_capacity=10_000, **QUICK | {"train_batch_size": 256}).trainer.source
        for done in range(2 * copies):
            source.next_run(50 * done, 50)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)  # What is imported on first use is no part of it.
    small, large = peak(6), peak(60)
    assert large < 1.2 * small < 60 * rows["obs"].nbytes / 2
