"""Logged quantities that fill little of their bounds, because those are generous or one number was mistyped."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from probes import TINY, assert_identical, box

import tfrl
from tfrl import loading
from tfrl.datasets import dataset, stream
from tfrl.datasets.action_ranges import are_stray, narrowed
from tfrl.storage import checkpoint

QUICK = {"model": TINY, "compile": "graph", "seed": 0, "train_batch_size": 16}
WIDE = box(1, low=0.0, high=10_000.0)


def log(rows=201):
    """Orders of 20 to 120 kg, of which the best is 40 more than the stock."""
    stock, order = np.random.default_rng(0).uniform(0, 60, rows), np.linspace(20, 120, rows)
    return pd.DataFrame({"stock": stock, "order": order, "profit": -abs(order - stock - 40), "done": True})


def read(frame, action="order", **options):
    return tfrl.Dataset.from_table(frame, ["stock"], action, "profit", terminated="done", **options)


def test_a_mistyped_action_is_left_out_by_its_row_and_sets_no_bound():
    frame = log().assign(waste=lambda rows: rows.order / 2 + 0.1)
    frame.loc[7, "order"] *= 1000
    with pytest.warns(UserWarning, match="'order' has 23500 in row 7, .* left out, 1 in all"):
        data = read(frame, ["waste", "order"])
    np.testing.assert_allclose(data.transitions()["actions"], frame.drop(7)[["waste", "order"]], rtol=1e-6)
    np.testing.assert_allclose(data.action_space.high, [60.1, 120])
    assert data.action_space.names == ["waste", "order"]
    assert len(read(frame, action_space=box(1, low=0.0, high=1e5))) == 201


def test_a_mistyped_action_that_a_larger_one_hid_is_left_out_in_training():
    frame = log(51).assign(waste=lambda rows: rows.order / 2 + 0.1)
    frame.loc[[7, 9], "order"] *= [1000, 1e6]
    with pytest.warns(UserWarning, match="far beyond"):
        space = tfrl.BC(data=read(frame, ["waste", "order"]), **QUICK).policy.action_space
    assert (space.names, space.high[1]) == (["waste", "order"], 120)


def columns(frame):
    flags = {"terminateds": frame.done.to_numpy(), "truncateds": ~frame.done.to_numpy()}
    return flags | {"obs": frame[["stock"]].to_numpy(), "actions": frame[["order"]].to_numpy(), "rewards": frame.profit}


def test_a_mistyped_action_in_arrays_is_left_out_where_it_would_set_the_bounds(tmp_path):
    frame = log()
    frame.loc[7, "order"] *= 1000
    data = tfrl.Dataset(columns(frame))
    with pytest.warns(UserWarning, match="actions has 23500 in row 7, .* left out, 1 in all"):
        bc = tfrl.BC(data=data, **QUICK)
    np.testing.assert_allclose(bc.data.transitions()["rewards"], frame.drop(7).profit, rtol=1e-6)
    assert bc.policy.action_space == box(1, low=20.0, high=120.0) and len(data) == 201
    with pytest.warns(UserWarning, match="actions has 23500 in row 7"):
        assert np.isfinite(tfrl.ope.fitted_q(bc.policy, data, steps=2).value)
    bc.save(tmp_path / "guessed")
    with pytest.warns(UserWarning, match="1 of 201 rows") as caught:
        assert len(tfrl.load(tmp_path / "guessed", data=data).data) == 200
    assert not any("other data" in str(each.message) for each in caught)
    tfrl.BC(data=tfrl.Dataset(columns(frame), action_space=data.action_space), **QUICK).save(tmp_path / "stated")
    assert len(tfrl.load(tmp_path / "stated", data=data).data) == 201


def test_a_stream_that_is_not_read_to_its_end_keeps_the_whole_bounds(monkeypatch):
    monkeypatch.setattr(stream, "_PIECE_ROWS", 16)
    monkeypatch.setattr(dataset, "_ROWS_OF_UNKNOWN", 100)
    rows, spaces = tf.data.Dataset.from_tensor_slices(columns(log())), (box(1, low=0.0, high=60.0), WIDE)
    with pytest.warns(UserWarning, match="may never end"):
        assert tfrl.BC(data=tfrl.Dataset(rows.filter(lambda _: True), *spaces), **QUICK).config.action_range is None


def test_a_stream_gets_the_range_of_all_its_rows_and_is_held_to_it(monkeypatch):
    monkeypatch.setattr(stream, "_PIECE_ROWS", 16)
    data = tfrl.Dataset(tf.data.Dataset.from_tensor_slices(columns(log())), action_space=WIDE)
    assert tfrl.BC(data=data, **QUICK).config.action_range == [[0, 500]]
    with pytest.raises(tfrl.DataError, match="20% of the logged actions lie outside"):
        tfrl.BC(data=data, action_range=[0, 100], **QUICK)


@pytest.mark.parametrize("seed", range(5))
def test_long_tails_rare_orders_and_a_common_large_one_are_not_stray(seed):
    rng = np.random.default_rng(seed)
    rare = np.where(rng.random(6000) < 0.008, rng.uniform(1, 500, 6000), 0)
    for values in (rng.lognormal(0, 1, 6000), rare, np.where(rng.random(6000) < 0.005, 5000, rng.random(6000))):
        assert not are_stray(values[:, None]).any()
    assert not are_stray(rng.random((6000, 12)) + 5000 * np.eye(6000, 12)).any()  # One in each column adds up.


@pytest.mark.parametrize(
    ("low", "high", "found"),
    [(0, 999, None), (0, 1001, [0, 500]), (-5000, 5000, [-180, 320]), (-5000, 130, [-370, 130])],
)
def test_the_range_is_five_times_the_logged_one_and_within_the_bounds(low, high, found):
    bounds, order = box(2, low=float(low), high=float(high)), np.append(log().order, 20)
    assert narrowed(bounds, [np.stack([order, np.full(202, 50.0)], 1)]) == (found and [found, [low, high]])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [tfrl.BC, tfrl.IQL, tfrl.TD3BC])
def test_generous_bounds_give_the_policy_of_fitting_ones_in_a_checkpoint_and_an_export_too(algorithm, tmp_path):
    wide, fitting = (
        algorithm(data=read(log(), action_space=space), **QUICK).learn(3, progress=False)
        for space in (WIDE, box(1, low=0.0, high=500.0))
    )
    assert (wide.config.action_range, fitting.config.action_range) == ([[0, 500]], None)
    wide.save(tmp_path / "run")
    wide.export(tmp_path / "model")
    obs = {"stock": np.array([5.0, 50.0])}
    wanted = fitting.policy.compute_actions(obs, explore=False)[0]
    resumed = tfrl.load(tmp_path / "run", data=wide.data)
    for policy in (wide.policy, resumed.policy, tfrl.load_policy(tmp_path / "run")):
        np.testing.assert_allclose(policy.compute_actions(obs, explore=False)[0], wanted, rtol=1e-5)
    serve = tf.saved_model.load(tmp_path / "model").signatures["serving_default"]
    np.testing.assert_allclose(serve(obs_stock=obs["stock"])["actions"], wanted, rtol=1e-5)


def test_the_range_holds_every_logged_action_of_a_space_that_was_given():
    frame = log()
    frame.loc[7, "order"] = 5000
    assert tfrl.BC(data=read(frame, action_space=WIDE), **QUICK).config.action_range is None
    for seed in range(50):
        rng = np.random.default_rng(seed)
        values = np.float32(rng.normal() + rng.random((30, 1))) * np.float32(10 ** rng.uniform(-4, 4))
        bounds = box(1, low=float(values.min()), high=float(values.min() + 100 * np.ptp(values)))
        ((low, high),) = narrowed(bounds, np.split(values, 3))
        assert low == values.min() and 5 * np.ptp(values) * 0.999 < high - low < 5.2 * np.ptp(values)


def test_weights_go_only_to_a_policy_with_the_same_range():
    data = read(log(), action_space=WIDE)
    source, same = (tfrl.BC(data=data, **QUICK | {"seed": seed}).policy for seed in range(2))
    same.set_weights(source.get_weights())
    assert_identical(same.get_weights(), source.get_weights())
    for other in (None, [0, 600]):
        policy = tfrl.BC(data=data, action_range=other, **QUICK).policy
        for giver, taker in ((source, policy), (policy, source)):
            with pytest.raises(tfrl.CheckpointError, match="Make both with the same action_range"):
                taker.set_state(giver.get_state())


def test_a_field_of_that_name_in_another_policy_is_the_users():
    own = tfrl.TD3Policy.with_updates(get_default_config=lambda: {"action_range": 2.0})
    codec = own(box(1), WIDE, {"model": TINY}).codec
    assert codec.decode_actions(tf.ones([1, 1]))[0].numpy().tolist() == [[10_000]]


def test_a_clone_acts_in_its_students_range():
    student, obs = tfrl.TD3BC(data=read(log(), action_space=WIDE), **QUICK), {"stock": [5.0, 50.0]}
    clone = tfrl.BC.into(student, student.data, compile="graph").learn(2, progress=False)
    np.testing.assert_allclose(*(each.policy.compute_actions(obs, explore=False)[0] for each in (clone, student)), 1e-5)


def test_a_saved_run_and_a_policy_of_the_users_keep_the_whole_bounds(tmp_path):
    data = read(log(), action_space=WIDE)
    tfrl.IQL(data=data, action_range=None, **QUICK).save(tmp_path)
    own = tfrl.IQL(data=data, policy_class=tfrl.IQLPolicy.with_updates(name="Own"), **QUICK)
    for algorithm in (tfrl.load(tmp_path, data=data), own):
        assert algorithm.policy.codec.decode_actions(tf.ones([1, 1]))[0].numpy().tolist() == [[10_000]]


def test_a_checkpoint_from_before_the_setting_keeps_the_whole_bounds(tmp_path):
    data = read(log(), action_space=WIDE)
    tfrl.IQL(data=data, action_range=None, **QUICK).save(tmp_path / "new")
    with checkpoint.opened(tmp_path / "new") as (manifest, archive):
        del manifest["config"]["action_range"]
        arrays = {name: archive.whole(name) for name in archive.names}
        checkpoint.write(tmp_path / "old", manifest | {"revision": 1}, arrays)
    assert tfrl.load(tmp_path / "old", data=data).config.action_range is None
    with pytest.raises(tfrl.CheckpointError, match="cannot change action_range from None"):
        loading.restore(tfrl.IQL(data=data, **QUICK), tmp_path / "old")  # As a Live does.


def test_later_actions_beyond_the_range_are_refused(tmp_path):
    tfrl.IQL(data=read(log(), action_space=WIDE), **QUICK).save(tmp_path)
    later = read(log().assign(order=lambda rows: rows.order * 10), action_space=WIDE)
    with pytest.raises(tfrl.DataError, match="70% of the logged actions lie outside"):
        tfrl.load(tmp_path, data=later)


def test_a_live_policy_explores_within_its_range_and_resumes(tmp_path):
    for _ in range(2):
        with tfrl.Live(tfrl.IQL(data=read(log(), action_space=WIDE), **QUICK), tmp_path) as live:
            decisions = [live.act({"stock": 30}, episode=1) for _ in range(20)]
            live.reward([each.id for each in decisions], [1.0] * 20)
            live.learn()
        assert max(np.max(each.action) for each in decisions) <= 500


@pytest.mark.parametrize("given", [[5, 1], [-1, 5], [[0, 1], [0, 1]], [1, 2, 3], "wide", [0, np.nan]])
def test_a_bad_range_is_refused_by_name(given):
    with pytest.raises(tfrl.ConfigError, match="action_range"):
        tfrl.IQL(data=read(log(), action_space=WIDE), action_range=given, **QUICK)
