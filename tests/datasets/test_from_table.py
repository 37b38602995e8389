"""A table with its own names, in any order: to transitions, and on to a policy, its checkpoint and its export."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from logged import counting
from probes import TINY, AnySpaces, assert_identical, box

import tfrl
from tfrl import DataError, Dataset
from tfrl.export import edge

NAMES = {"features": ["kg", "region"], "action": "order", "reward": "profit", "episode": "store", "time": "date"}
QUICK = {"model": TINY, "compile": "graph", "seed": 0, "train_batch_size": 16}


def log(stores=3, days=15):
    """In order. Store s has 100 s + t kg on day t, and earns t + 1."""
    store, day = np.divmod(np.arange(stores * days), days)
    rows = {"store": [f"s{each:02}" for each in store], "date": pd.Timestamp("2026-01-25") + pd.to_timedelta(day, "D")}
    rows |= {"kg": 100.0 * store + day, "region": np.array(["north", "south"])[store % 2]}
    return pd.DataFrame(rows | {"order": day + 0.5, "profit": day + 1})


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def read(table, **changes):
    return Dataset.from_table(table, **NAMES | changes)


def same_rows(first, second):
    first, second = (tf.nest.map_structure(np.ndarray.tolist, dict(each.transitions())) for each in (first, second))
    return first == second


def test_rows_in_any_order_become_episodes_that_were_cut_off():
    data = read(shuffled(log()))
    rows, expected = data.transitions(), [100 * store + day for store in range(3) for day in range(14)]
    assert (rows["obs"]["kg"].tolist(), (rows["new_obs"]["kg"] - 1).tolist()) == (expected, expected)
    assert rows["obs"]["region"].tolist() == ["north"] * 14 + ["south"] * 14 + ["north"] * 14
    np.testing.assert_array_equal(rows["actions"][:, 0] + 0.5, rows["rewards"])
    assert (data.returns.tolist(), rows["terminateds"].any()) == ([120] * 3, False)
    assert data.action_space == box(1, low=0.5, high=14.5) and "features: 'kg', 'region' (2 categories)" in str(data)


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%Y/%m/%d", "%b %d, %Y", "%d %B %Y", "%Y%m%d"]
    + ["%Y-%m-%dT%H:%M:%S+01:00", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%M:%S.%f UTC"],
)
def test_a_file_with_any_unambiguous_dates_reads_as_the_frame(spelling, tmp_path):
    shuffled(log()).to_csv(tmp_path / "log.csv", date_format=spelling, sep=";")
    assert same_rows(read(tmp_path / "log.csv"), read(log()))


def test_other_kinds_of_tables_times_and_episodes(tmp_path):
    frame, expected = shuffled(log()), read(log())
    frame.to_parquet(tmp_path / "log.parquet")
    tables = [pl.from_pandas(frame), frame.to_dict("records"), frame.set_index(["store", "date"]), tmp_path]
    tables += [
        frame.assign(date=frame.date.dt.date),
        frame.assign(date=frame.profit / 2),
        frame.reindex([*frame.index, 99]),
    ]
    assert all(same_rows(read(each), expected) for each in tables)
    assert same_rows(read(frame.assign(a=frame.store > "s01", b=frame.store == "s01"), episode=["a", "b"]), expected)
    assert same_rows(read(log().sort_values("date", kind="stable"), time=None), expected)
    late = ["10/25/2026 02:30 +0200", "10/25/2026 02:15 +0100"]  # The clocks go back between the two.
    assert read(log(1, 2).assign(date=late)).transitions()["obs"]["kg"].tolist() == [0]


def test_dates_that_could_be_read_two_ways_need_their_format():
    frame = log(1, 3).assign(date=["01/02/2026", "02/01/2026", "03/01/2026"])
    with pytest.raises(DataError, match="'01/02/2026', are ambiguous.*time_format"):
        read(frame)
    assert [read(frame, time_format=each).transitions()["obs"]["kg"].tolist() for each in ("%d/%m/%Y", "%m/%d/%Y")] == [
        [1, 2],
        [0, 1],
    ]


def test_what_follows_a_termination_is_padding_or_another_episode():
    frame = log(2, 5).assign(gone=[0, 1, 0, 0, 0] + [0, 0, 1, 1, 1])
    frame.loc[8:, "profit"] = np.nan
    data = read(shuffled(frame), terminated="gone")
    assert (data.returns.tolist(), data.transitions()["terminateds"].tolist()) == ([3, 12, 6], [0, 1, 0, 0, 0, 0, 1])
    with pytest.raises(DataError, match="'s00' in row 2: that episode has terminated"):
        read(frame, terminated="gone", time=None)


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        (lambda frame: frame[::-1], {"time": None}, "'date' runs backwards"),
        (lambda frame: frame, {"episode": None}, "Rows 0 and 15 .* same 'date'"),
        (lambda frame: frame.assign(store=["s00 ", *frame.store[1:]]), {}, "ids 's00', 's00 '"),
        (lambda frame: frame.assign(date=[*frame.date[1:], None]), {}, "'date' has nan in row 44"),
        (lambda frame: frame.assign(date=[*frame.date[1:].astype(str), "soon"]), {}, "'soon' in row 44"),
        (lambda frame: shuffled(frame).assign(profit=[1, 2, None] * 15), {}, "'profit' has nan in row 2"),
        (lambda frame: frame.assign(order=[f"{n},5" for n in range(45)]), {}, "'order' has '0,5'.*looks like numbers"),
        (lambda frame: frame[::-1], {"action_space": box(1, low=0, high=9)}, "'order' has 14.5 in row 0.*outside"),
        (lambda frame: frame.assign(kg=1e300), {}, "'kg' has 1e\\+300 in row 0"),
        (lambda frame: frame, {"terminated": "profit"}, "named twice"),
        (lambda frame: frame.assign(gone=2), {"terminated": "gone"}, "true or false"),
        (lambda frame: frame.assign(gone="no"), {"terminated": "gone"}, "'no' in row 0: it must be true or false"),
        (lambda frame: frame, {"time": "Date"}, "Did you mean 'date'"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*is far from")
def test_a_fault_is_named_in_the_tables_own_terms(change, names, message):
    with pytest.raises(tfrl.TfrlError, match=message):
        read(change(log()), **names)


@pytest.mark.parametrize("form", [dict, tf.data.Dataset.from_tensor_slices])
def test_only_logged_integers_are_chosen_from_arrays_too(form):
    data = Dataset(form(counting([3] * 2) | {"actions": [10, 30, 20] * 2}))
    policy = tfrl.BCPolicy(data.observation_space, data.action_space, {"compile": "eager", "seed": 0})
    assert set(policy.compute_actions(np.zeros((200, 1)))[0]) == {10, 20, 30}
    with pytest.raises(DataError, match="actions has 15 in row 0: that is none of Ids"):
        policy.compute_log_likelihoods([15], [[0]])
    with pytest.raises(DataError, match="skips some values"):
        tfrl.BC(data=Dataset(form(counting([3]) | {"actions": [[0, 10], [1, 30], [0, 20]]})))


def test_a_saved_table_keeps_its_names_and_another_is_read_by_them(tmp_path):
    frame = log().assign(order=lambda frame: np.array(["air", "sea", "rail"])[frame.profit % 3], new=True)
    frame.loc[3, "kg"] = np.nan
    read(frame, features=["kg", "region", "new"]).save(tmp_path)
    first = Dataset.load(tmp_path)
    assert np.isnan(first.transitions()["obs"]["kg"]).nonzero()[0].tolist() == [3]
    later = read(frame[(frame.region == "south") & (frame.order != "air")], features=["new", "region", "kg"])
    assert same_rows(later.fitted_to(first.observation_space, first.action_space, "the policy"), later)
    assert read(frame[frame.order == "sea"], action_space=first.action_space).action_space == first.action_space
    with pytest.raises(DataError, match="'air' in row 2: that is none of Ids"):
        first.fitted_to(later.observation_space, later.action_space, "the policy")


def test_any_policy_reads_a_later_frame_for_a_box_by_the_first_ones_names(tmp_path):
    frame, rows = pd.DataFrame({"a": [1.0, 2], "b": [-3.0, 5]}), {"actions": [[0.5], [0.1]], "rewards": [0, 0]}
    live, twin = (tfrl.BCPolicy(box(2), box(1), {"model": TINY, "compile": "eager", "seed": 0}) for _ in range(2))
    for given in (frame, frame[["b", "a"]]):
        live.learn_on_batch(rows | {"obs": given}), twin.learn_on_batch(rows | {"obs": frame.to_numpy()})
    live.save(tmp_path)
    for policy in (live, tfrl.load_policy(tmp_path)):
        found = policy.compute_actions(frame[["b", "a"]], explore=False)[0]
        assert_identical(found, twin.compute_actions(frame.to_numpy(), explore=False)[0])


def choices(ids):
    """The north does best with the first of `ids`, and the south with the last, whatever their stock."""
    frame, rng = log(40, 10), np.random.default_rng(0)
    chosen = rng.integers(3, size=400)
    frame["order"], frame["profit"] = np.array(ids)[chosen], chosen == 2 * (frame.region == "south")
    return frame.assign(kg=np.where(rng.random(400) < 0.1, np.nan, rng.normal(500, 50, 400)))


@pytest.mark.slow
@pytest.mark.parametrize("ids", [["air", "rail", "sea"], [10, 20, 35]])
def test_names_and_ids_reach_the_policy_its_checkpoint_its_estimate_and_its_export(ids, tmp_path):
    choices(ids).to_csv(tmp_path / "log.csv")
    settings = QUICK | {"model": {"fcnet_hiddens": [32]}, "lr": 5e-3, "train_batch_size": 64, "compile": "auto"}
    cql = tfrl.CQL(data={"table": tmp_path / "log.csv"} | NAMES, gamma=0.5, **settings).learn(400, progress=False)
    cql.save(tmp_path / "saved")
    cql.export(tmp_path / "served")
    today = pd.DataFrame({"spare": 0, "region": ["north", "south", "north", "moon"], "kg": [480, 510, np.nan, 500]})
    best = cql.policy.compute_actions(today, explore=False)[0].tolist()
    assert best[:3] == [ids[0], ids[2], ids[0]]
    for policy in (tfrl.load_policy(tmp_path / "saved"), tfrl.load(tmp_path / "saved").policy):
        assert policy.compute_actions(today.to_dict("records"), explore=False)[0].tolist() == best
        assert policy.compute_single_action(today.iloc[1], explore=False)[0] == best[1]
        assert set(policy.compute_actions(choices(ids))[0]) <= set(ids)
    served = tf.saved_model.load(tmp_path / "served").signatures
    inputs = {"obs_region": tf.constant(today.region.tolist()), "obs_kg": today.kg.to_numpy()}
    assert served["serving_default"](**inputs)["actions"].numpy().astype(type(ids[0])).tolist() == best
    by_row = served["serving_default_by_row"](**inputs | {"obs_kg": today.kg.fillna(np.inf).to_numpy()})
    assert (by_row["valid"].numpy().tolist(), by_row["actions"].numpy()[2] in (b"", -1)) == ([1, 1, 0, 1], True)
    rows = cql.data.transitions()
    assert np.isfinite(cql.policy.compute_log_likelihoods(rows["actions"], rows["obs"])).all()
    south = read(choices(ids).query("region == 'south'"))
    assert tfrl.ope.fitted_q(cql.policy, south, 0.5, steps=600).value == pytest.approx(2, abs=0.2)
    with pytest.raises(tfrl.ConfigError, match="only a SavedModel"):
        cql.export(tmp_path / "model.onnx")


@pytest.mark.slow
def test_several_actions_are_a_box_or_come_back_by_name(tmp_path):
    frame = log().assign(price=lambda frame: frame.order / 3, mode=["air", "sea", "air"] * 15)
    assert read(frame, action=["price", "order"]).action_space.high.tolist() == pytest.approx([14.5 / 3, 14.5])
    bc = tfrl.BC(data=read(frame, action=["order", "mode"]), **QUICK).learn(1, progress=False)
    bc.export(tmp_path)
    actions = bc.policy.compute_actions(frame)[0]
    assert set(actions["mode"]) == {"air", "sea"} and 0.5 <= actions["order"].min() < actions["order"].max() <= 14.5


@pytest.mark.slow
@pytest.mark.parametrize("format", edge.FORMATS)
def test_numbers_by_name_with_missing_ones_and_whole_ids_on_a_device(format, tmp_path):
    frame = choices([10, 20, 35]).assign(south=lambda frame: frame.region == "south")
    bc = tfrl.BC(data=read(frame, features=["kg", "south"]), **QUICK)
    bc.export(file := tmp_path / "model", format=format)
    found = edge.FORMATS[format].load(file.read_bytes())(
        {f"obs_{key}": frame[key].to_numpy() for key in ("kg", "south")}
    )
    assert found["actions"].tolist() == bc.policy.compute_actions(frame, explore=False)[0].tolist()


@pytest.mark.slow
def test_features_fill_an_environments_box_in_order(tmp_path):
    frame = log().assign(price=-1.0)
    env = functools.partial(AnySpaces, box(2, low=-9, high=999), box(1, low=0, high=20))
    data, array = read(frame, features=["kg", "price"]), frame[["kg", "price"]].to_numpy()
    iql = tfrl.IQL(env, data=data, **QUICK).learn(1, progress=False)
    iql.save(tmp_path / "saved"), iql.export(tmp_path / "served")
    sac = tfrl.SAC(env, data=data, **QUICK)
    assert sac.replay.rows()["obs"][:14].tolist() == array[:14].tolist() and np.isfinite(iql.evaluate(1).mean_return)
    for policy in (iql.policy, tfrl.load(tmp_path / "saved", env, data=data).policy, sac.policy):
        assert_identical(*(policy.compute_actions(each, explore=False)[0] for each in (frame[["price", "kg"]], array)))
    for features, message in ((["kg"], "1 features"), (["kg", "region"], "'region' has categories")):
        with pytest.raises(DataError, match=message):
            tfrl.IQL(env, data=read(frame, features=features))


@pytest.mark.parametrize("space", [None, box(2, low=0.0, high=99.0)])
def test_a_later_table_cannot_swap_the_columns_of_the_action(space, tmp_path):
    frame = log().assign(price=lambda rows: 15 - rows.order, cost=lambda rows: rows.price)
    read(frame, action=["order", "price"], action_space=space).save(tmp_path / "data")
    tfrl.IQL(data=tmp_path / "data", **QUICK).save(tmp_path / "run")
    swapped = read(frame, action=["price", "order"], action_space=space)
    problem = r"columns \['price', 'order'\], but those of the .*policy are \['order', 'price'\]"
    with pytest.raises(DataError, match=problem):
        tfrl.load(tmp_path / "run", data=swapped)
    with pytest.raises(DataError, match=problem):
        tfrl.ope.fitted_q(tfrl.load_policy(tmp_path / "run"), swapped)
    renamed = read(frame, action=["order", "cost"], action_space=space)
    assert same_rows(tfrl.load(tmp_path / "run", data=renamed).data, renamed)


def test_an_export_takes_a_code_without_its_zeros_for_that_code(tmp_path):
    frame = log().assign(region=lambda rows: rows.region.map({"north": "01067", "south": "10115"}))
    tfrl.BC(data=read(frame), **QUICK).export(tmp_path)
    serve = tf.saved_model.load(tmp_path).signatures["serving_default"]
    found = serve(obs_region=tf.constant(["01067", "1067", "80331"]), obs_kg=np.ones(3))["actions"].numpy().ravel()
    assert found[0] == pytest.approx(found[1]) != found[2]


def test_an_old_live_folder_does_not_replace_a_retrained_learner(tmp_path):
    tfrl.Live(tfrl.IQL(data=read(log()), **QUICK), tmp_path).close()
    retrained = tfrl.IQL(data=read(log()), **QUICK).learn(2, progress=False)
    weights = retrained.policy.get_weights()
    with pytest.raises(tfrl.CheckpointError, match="give a new folder"):
        tfrl.Live(retrained, tmp_path)
    assert_identical(retrained.policy.get_weights(), weights)
    assert retrained.learn(1, progress=False).env_steps == 3


def test_a_live_folder_does_not_replace_a_learner_that_has_learned_as_long_from_other_data(tmp_path):
    def trained(frame):
        return tfrl.IQL(data=read(frame), **QUICK).learn(2, progress=False)

    for _ in range(2):
        tfrl.Live(trained(log()), tmp_path).close()
    later = log().assign(profit=3)
    with pytest.raises(tfrl.CheckpointError, match="has learned from other data"):
        tfrl.Live(trained(later), tmp_path)
    with pytest.warns(UserWarning, match="goes on with other data"):
        tfrl.Live(tfrl.load(tmp_path / "checkpoint", data=read(later)), tmp_path).close()


def test_a_saved_policy_goes_on_with_the_rows_of_a_later_table_that_are_within_its_bounds(tmp_path):
    tfrl.IQL(data=read(log()), **QUICK).save(tmp_path)
    later = log().assign(order=lambda rows: rows.order.mask(rows.kg == 105, 99.5))
    with pytest.warns(UserWarning, match="1 of 45 rows have an action outside") as caught:
        iql = tfrl.load(tmp_path, data=read(later))
    assert len(caught) == 2  # The other says that the data has changed.
    rows, wanted = iql.data.transitions(), [100 * store + day for store in range(3) for day in range(14)]
    wanted.remove(105)
    assert (rows["obs"]["kg"].tolist(), (rows["new_obs"]["kg"] - 1).tolist()) == (wanted, wanted)
    assert iql.learn(2, progress=False).env_steps == 2
    with pytest.raises(DataError, match="45 of 45 rows have an action outside .* Check their unit"):
        tfrl.load(tmp_path, data=read(log().assign(order=lambda rows: rows.order * 1000 + 0.5)))
    with pytest.raises(DataError, match="45 of 45 rows have an action outside .* Check their unit"):
        tfrl.load(tmp_path, data=read(log().assign(order=lambda rows: rows.order / 1000)))
    with pytest.warns(UserWarning, match="does not take the feature 'price'"):
        tfrl.load(tmp_path, data=read(log().assign(price=1.5), features=["kg", "region", "price"]))


@pytest.mark.parametrize("place", [0, 45])
@pytest.mark.parametrize("order", ["sum", "mean"])
def test_a_row_of_totals_is_refused(place, order):
    frame = log().drop(columns="date")
    total = pd.DataFrame([{"store": "Total", "order": frame.order.agg(order), "profit": frame.profit.sum()}])
    with pytest.raises(DataError, match=f"'profit' has 360 in row {place}: that is the sum of other rows"):
        read(pd.concat([frame[:place], total, frame[place:]]), time=None)
    assert len(read(frame.assign(profit=[1, -1] * 21 + [1, 0, 1]), time=None)) == 42


def test_totals_are_found_in_a_folder_and_where_gains_and_losses_nearly_cancel(tmp_path):
    frame = log()[["kg", "order"]].assign(profit=[9, -9] * 22 + [2])
    for month in ("jan", "feb"):
        pd.concat([frame, frame.sum().to_frame().T]).to_csv(tmp_path / f"{month}.csv", index=False)
    with pytest.raises(DataError, match="'profit' has '2.0' in row 45: that is the sum"):
        Dataset.from_table(tmp_path, ["kg"], "order", "profit")


@pytest.mark.parametrize("profit", [[-1] * 44 + [-44], [44] + [1] * 44, [1, 0, 0, 0] * 11 + [11], [100, 5, 7] * 15])
def test_a_bonus_that_is_the_sum_of_the_other_rewards_is_no_total(profit):
    assert len(read(log().assign(profit=np.int8(profit)))) == 42


def test_a_total_of_varied_rewards_is_found_beside_means():
    frame = log(stores=10)[["kg", "order"]].assign(profit=np.random.default_rng(0).uniform(0, 9, 150))
    total = frame.agg({"kg": "mean", "order": "mean", "profit": "sum"}).to_frame().T
    with pytest.raises(DataError, match="in row 150: that is the sum"):
        Dataset.from_table(pd.concat([frame, total]), ["kg"], "order", "profit")


def test_a_purchase_after_as_many_clicks_is_no_total_though_it_comes_from_a_new_region():
    frame = log().assign(profit=[1] * 15 + [15] + [1] * 29)
    assert frame.region[15] not in set(frame.region[:15]) and len(read(frame)) == 42


def test_a_run_resumes_on_actions_like_its_own_however_wide_its_bounds(tmp_path):
    with_bulk_order = log().assign(order=lambda rows: rows.order.mask(rows.kg == 105, 9000.5))
    tfrl.IQL(data=read(with_bulk_order, action_space=box(1, low=0.0, high=1e4)), **QUICK).save(tmp_path)
    with pytest.warns(UserWarning, match="other data"):
        assert len(tfrl.load(tmp_path, data=read(log())).data) == 42


@pytest.mark.parametrize("algorithm", [tfrl.IQL, tfrl.TD3])
def test_later_actions_are_judged_by_the_first_also_where_the_spaces_were_given(algorithm, tmp_path):
    frame = log().assign(waste=lambda rows: rows.order / 2)
    first = read(frame, action=["order", "waste"])
    given = {"observation_space": first.observation_space, "action_space": box(2, low=0.0, high=2000.0)}
    algorithm(data=first, **given, **QUICK).save(tmp_path)
    with pytest.raises(DataError, match="List them in that order"):
        tfrl.load(tmp_path, data=read(frame, action=["waste", "order"]))
    for factor in (100, 0.001):
        with pytest.raises(DataError, match="Check their unit"):
            tfrl.load(tmp_path, data=read(frame.assign(waste=frame.waste * factor + 1e-4), action=["order", "waste"]))
    assert tfrl.load(tmp_path, data=first).policy.action_space == given["action_space"]


def test_later_actions_in_a_smaller_unit_are_refused_though_they_are_within_the_bounds(tmp_path):
    space, small = box(1, low=0.0, high=20.0), log().assign(order=lambda rows: rows.order / 1000)
    tfrl.IQL(data=read(log(), action_space=space), **QUICK).save(tmp_path)
    with pytest.raises(DataError, match="about 0.0075 in size, where .* about 7.5. Check their unit"):
        tfrl.load(tmp_path, data=read(small))
    assert len(tfrl.load(tmp_path, data=read(small, action_space=space)).data) == 42
