"""From a raw table to a served model: columns by name, ids, tables as they really come, and catalogues."""

import decimal
import io

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from bandit_support import quiet, ridge, same_state, with_one
from loaders import in_session

import tfrl
from tfrl.bandits.table_encoding import TableCodec
from tfrl.tables.features import infer_columns
from tfrl.tables.table import Table

pytestmark = pytest.mark.slow
FEATURES = ["country", "age", "member"]
BEST = {"de": "hat", "fr": "scarf", "us": "boots"}


def log(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"country": rng.choice(list(BEST), rows), "age": rng.integers(18, 80, rows).astype(float)})
    frame["member"], frame["item"] = rng.random(rows) < 0.3, rng.choice(list(BEST.values()), rows)
    frame["click"] = (rng.random(rows) < np.where(frame.country.map(BEST) == frame["item"], 0.8, 0.1)).astype(int)
    frame.loc[::7, "age"], frame.loc[::11, "country"], frame["prob"] = np.nan, None, 1 / 3
    return frame


def fitted(frame, features=FEATURES, catalogue=None, **config):
    config = {"seed": 0, "compile": "eager"} | config
    names = {"action": "item", "reward": "click", "propensity": "prob"}
    return tfrl.BanditTFPolicy.from_logs(frame, features=features, **names, config=config, catalogue=catalogue)


@pytest.fixture(scope="module")
def policy():
    return fitted(log())


def test_scores_are_the_regression_on_columns_encoded_by_hand():
    policy = fitted(frame := log(), model={"lambda_": 1})
    age = frame.age.to_numpy()
    numbers = [np.nan_to_num((age - np.nanmean(age)) / np.nanstd(age)), 2 * (frame.member - frame.member.mean())]
    x = with_one(np.column_stack([*numbers, np.isnan(age), pd.get_dummies(frame.country, dummy_na=True)]).astype(float))
    assert policy.arm_ids().tolist() == ["boots", "hat", "scarf"]
    for arm, item in enumerate(policy.arm_ids()):
        own, level = (frame["item"] == item).to_numpy(), frame.click.mean()
        theta, _ = ridge(x[own], frame.click[own] - level, np.ones(own.sum()))
        np.testing.assert_allclose(policy.scores(frame)[:, arm], x @ theta + level, atol=1e-9)


def test_requests_go_by_name_in_any_form_and_get_ids(policy):
    frame = log(30, 1).dropna()
    best = frame.country.map(BEST).tolist()
    forms = frame[frame.columns[::-1]], frame.to_dict("list"), frame.to_dict("records"), frame.to_records()
    assert all(policy.compute_actions(each, explore=False)[0].tolist() == best for each in forms)
    assert policy.compute_single_action(frame.iloc[0], explore=False)[0] == best[0] == policy.top_k(frame, 2)[0, 0]
    items, _, extra = policy.compute_actions(frame)
    np.testing.assert_allclose(policy.compute_log_likelihoods(items, frame), extra["action_logp"])
    assert isinstance(policy.exploration, tfrl.exploration.ThompsonSampling)
    masked = frame.to_dict("list") | {"action_mask": [[0, 1, 0]] * len(frame)}
    assert set(policy.compute_actions(masked)[0]) == {"hat"}


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(object).where(frame.notna(), None),
        lambda frame: frame.astype(object).where(frame.notna(), pd.NA),
        lambda frame: frame.astype({"country": "category", "item": "category", "age": "float32", "member": int}),
        lambda frame: frame.assign(country=frame.country.fillna(""), click=frame.click > 0).set_index(frame.age),
        lambda frame: frame.assign(age=[decimal.Decimal(each) for each in frame.age]),
        lambda frame: pd.read_csv(io.StringIO(frame.to_csv())),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.set_axis(range(len(frame), 0, -1)).to_dict(),
        lambda frame: frame.assign(click=list(map(decimal.Decimal, frame.click))),
        pa.Table.from_pandas,
        pl.from_pandas,
    ],
)
def test_a_table_as_it_really_comes_reads_as_a_clean_one(policy, change):
    frame = log()
    np.testing.assert_allclose(fitted(change(frame)).scores(frame), policy.scores(frame), atol=1e-9)
    np.testing.assert_allclose(policy.scores(change(frame)), policy.scores(frame), atol=1e-9)


def test_what_may_be_misread_is_named(policy):
    frame = log(50)
    np.testing.assert_allclose(policy.scores(pd.read_csv(io.StringIO(frame.to_csv()), dtype=str)), policy.scores(frame))
    with pytest.raises(tfrl.DataError, match="'age' has 'unknown' in row 0: it looks like numbers"):
        fitted(frame.assign(age=frame.age.astype(object).fillna("unknown")))
    with pytest.warns(UserWarning, match="'country' has 600 categories"):
        fitted(log().assign(country=[f"user {n}" for n in range(600)]))
    with pytest.raises(tfrl.DataError, match="id 7, but this bandit's are of the type of '007'"):
        fitted(frame.assign(item="007")).learn_on_batch(frame.assign(item=7))


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_file_serves_for_learning_acting_and_estimates(policy, name, tmp_path):
    for folder, frame in (("first", log()), ("next", log(300, 1))):
        (tmp_path / folder).mkdir()
        getattr(frame, f"to_{name[4:]}")(tmp_path / folder / name)
    found, later = fitted(tmp_path / "first" / name), tmp_path / "next" / name
    np.testing.assert_allclose(found.scores(later), policy.scores(frame), atol=1e-9)
    assert tfrl.ope.estimate(found, later).dr.value == pytest.approx(tfrl.ope.estimate(policy, frame).dr.value)
    found.learn_on_batch(later)
    assert found.arm_ids().tolist() == policy.arm_ids().tolist()


def test_a_category_in_another_spelling_is_the_known_one_in_the_export_too(tmp_path):
    bands = pd.cut(log().age, [0, 30, 99])
    policy = fitted(log().assign(band=bands), ["country", "band"])
    policy.export_model(tmp_path / "export")
    clean = {"country": ["de", "fr"], "band": ["(0, 30]", "(30, 99]"]}
    other = {"country": [" DE", "Fr\t"], "band": ["(0.0, 30.0]", "(30.0, 99]"]}
    served = tf.saved_model.load(tmp_path / "export").signatures["scores"]
    for found in (policy.scores(other), served(**{f"obs_{key}": other[key] for key in other})["scores"]):
        np.testing.assert_allclose(found, policy.scores(clean))


@pytest.mark.parametrize("first", [np.float32, np.float64])
def test_prices_are_the_same_arms_in_any_precision(first):
    prices = np.array([9.99, 14.99] * 10)
    policy = fitted(log(20).assign(item=prices.astype(first)))
    for later in (prices, prices.astype(np.float32), prices.astype(np.float32).astype(float), prices.astype(str)):
        policy.learn_on_batch(log(20).assign(item=later))
    assert policy.arm_ids().tolist() == [9.99, 14.99]


def test_a_lost_column_is_refused_in_learning_and_never_in_acting():
    policy, frame = fitted(log()), log(100)
    for name in ("country", "age"):
        with pytest.raises(tfrl.DataError, match=f"'{name}' has no value in any of 100 rows"):
            policy.learn_on_batch(frame.assign(**{name: None}))
        np.testing.assert_allclose(*(policy.scores(rows.assign(**{name: None}))[:1] for rows in (frame, frame[:1])))
        policy.learn_on_batch(frame[:99].assign(**{name: None}))
    sparse = log().assign(age=lambda frame: frame.age.where(frame.index < 20))
    fitted(sparse).learn_on_batch(sparse[20:])


def test_a_catalogues_saved_index_is_no_feature(tmp_path):
    frame, catalogue = shop(6, 60)
    catalogue.to_csv(tmp_path / "items.csv")
    expected = fitted(frame, ["country"], catalogue).scores(frame)
    for given in (tmp_path / "items.csv", pd.read_csv(tmp_path / "items.csv")):
        np.testing.assert_allclose(fitted(frame, ["country"], given).scores(frame), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.rename(columns={"age": "Age"}), "no column 'age'. Did you mean 'Age'"),
        (lambda frame: frame.assign(age=[1, "old", 3]), "'age' has 'old' in row 1"),
        (lambda frame: frame.assign(age=[1, 2, np.inf]), "'age' has inf in row 2"),
        (lambda frame: frame.assign(age=pd.Timestamp(0)), "'age' holds times"),
        (lambda frame: frame.assign(country=[[1], [2], [3]]), "'country' must hold one"),
        (lambda frame: frame.assign(country=[0, 1, 2]), "'country' has 0 in row 0: its type has changed"),
        (lambda frame: frame.assign(item=[0, 1, 2]), "id 0, but this bandit's are of the type of 'boots'"),
        (lambda frame: frame.assign(click=[1, None, 0]), "'click' has nan in row 1"),
        (lambda frame: frame.assign(item=["new", None, "hat"]), "'item' has no id in row 1"),
        (lambda frame: frame.assign(prob=[1, 0, 1]), "'prob' has 0 in row 1"),
        (lambda frame: pd.concat([frame, frame.age], axis=1), "2 columns named 'age'"),
        (lambda frame: frame[:0], "no rows"),
        (lambda frame: frame.assign(item="new", click=1e200), "overflowed"),
        (lambda frame: tfrl.SampleBatch(obs=frame, actions=frame["item"], rewards=frame.click), "use a dict"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*outlier")
def test_a_bad_table_is_named_and_changes_nothing(policy, change, message):
    before = policy.get_state()
    with pytest.raises(tfrl.TfrlError, match=message):
        policy.learn_on_batch(change(log(3)))
    assert same_state(before, policy.get_state())


@pytest.mark.parametrize(("ids", "new", "empty"), [(["b", "a", "c"], "é", ""), ([30, 2**60 + 1, 10], 7, -1)])
def test_ids_new_and_removed_reach_checkpoints_replicas_and_the_export(ids, new, empty, tmp_path):
    frame = log().assign(item=lambda frame: frame["item"].map(dict(zip(BEST.values(), ids, strict=True))))
    frame["shop"] = pd.Categorical(np.arange(600) % 2 + 5)
    policy, replica = (fitted(each, [*FEATURES, "shop"], half_life=5000) for each in (frame, frame[:99]))
    policy.learn_on_batch(frame.assign(item=new, click=frame.country == "de"))
    policy.remove_arm(ids[1])
    policy.learn_on_batch(frame[:20])  # Late rows do not bring it back.
    policy.save(tmp_path / "saved")
    policy.export_model(tmp_path / "export")
    replica.set_weights(policy.get_weights())
    requests = {
        "country": ["de", "us", "", "mars"],
        "age": [30, np.nan, 5, 5],
        "member": [True] * 4,
        "shop": [5, 6, 5, 9],
    }
    inputs = {f"obs_{name}": np.array(values) for name, values in requests.items()}
    bad = inputs | {"obs_age": np.array([30, np.inf, 5, 5])}
    calls = [*((name, inputs) for name in ("serving_default", "scores", "explore", "slate")), ("explore_by_row", bad)]
    replies = in_session({tmp_path / "export": calls})[tmp_path / "export"]
    greedy, _, drawn, slates, by_row = (
        np.vectorize(lambda id_: id_.decode() if isinstance(id_, bytes) else id_, [object])(each.get("actions", 0))
        for each in replies
    )
    for each in (policy, replica, tfrl.load_policy(tmp_path / "saved")):
        assert each.arm_ids().tolist() == [*sorted(ids), new]
        assert each.compute_actions(requests, explore=False)[0].tolist() == greedy.tolist()
        np.testing.assert_allclose(each.scores(requests), replies[1]["scores"])
        np.testing.assert_allclose(each.compute_log_likelihoods(drawn, requests), replies[2]["action_logp"], atol=1e-6)
    assert greedy[:2].tolist() == [new, ids[2]] and by_row[1] == empty and by_row[0] != empty
    for slate in (*slates, *policy.compute_slates(requests, 4)[0]):
        assert set(slate[:3]) == {ids[0], ids[2], new} and slate[3] == empty


@pytest.mark.parametrize("half_life", [None, 200])
def test_a_long_table_goes_in_pieces_which_change_nothing(monkeypatch, half_life):
    whole = fitted(frame := log(), half_life=half_life)
    monkeypatch.setattr(TableCodec, "rows_at_once", 250)
    pieces = fitted(frame, half_life=half_life)
    np.testing.assert_allclose(pieces.scores(frame), whole.scores(frame), atol=1e-10)
    assert int(pieces.timestep) == pieces.get_state()["counters/updates"] == 1


@quiet
def test_the_scale_of_a_column_changes_nothing_and_a_box_warns_of_a_table(policy):
    frame = log().assign(age=lambda frame: 1e3 + 0.01 * frame.age)
    np.testing.assert_allclose(fitted(frame).action_probabilities(frame), policy.action_probabilities(log()), atol=1e-5)


@pytest.mark.parametrize(("work", "kept"), [(2**36, [40, 470]), (0, [40, 214])])
def test_a_long_log_loses_only_the_long_tail_of_its_categories(monkeypatch, work, kept):
    monkeypatch.setattr("tfrl.tables.features._MAX_WORK", work)
    numbers = np.r_[np.arange(1800) % 600, 599]
    frame = Table({"few": [f"a{n % 40}" for n in numbers], "many": [f"b{n}" for n in numbers]}, "The log")
    with pytest.warns(UserWarning, match=f"'many' has 600 categories. The {kept[1]} most frequent"):
        found = infer_columns(frame, ["few", "many"], 512)
    assert [len(each.vocabulary) for each in found] == kept and "b599" in found[1].vocabulary


def test_formats_without_lookup_tables_are_refused(policy, tmp_path):
    for name, options in (("model.onnx", {}), ("model", {"format": "litert"})):
        with pytest.raises(tfrl.ConfigError, match="only a SavedModel"):
            policy.export_model(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def shop(items=40, rows=1500):
    """Each country likes one colour."""
    rng, colours = np.random.default_rng(0), {"de": "red", "fr": "blue", "us": "green"}
    catalogue = pd.DataFrame({"item": [f"sku{n}" for n in range(items)], "price": rng.uniform(1, 99, items)})
    catalogue["colour"] = np.resize(list(colours.values()), items)
    shown, frame = (
        catalogue.iloc[rng.integers(items, size=rows)],
        pd.DataFrame({"country": rng.choice(list(BEST), rows)}),
    )
    frame["item"], frame["prob"] = shown["item"].to_numpy(), 1 / items
    frame["click"] = (frame.country.map(colours).to_numpy() == shown.colour.to_numpy()) - shown.price.to_numpy() / 100
    return frame, catalogue


@pytest.mark.parametrize("kind", ["ThompsonSampling", "UpperConfidenceBound"])
def test_a_catalogue_is_given_once(kind, tmp_path):
    frame, catalogue = shop()
    policy = fitted(frame, ["country"], catalogue, exploration_config={"type": kind})
    requests, cheapest = {"country": ["de", "fr"]}, catalogue.sort_values("price").groupby("colour")["item"].first()
    assert policy.compute_actions(requests, explore=False)[0].tolist() == [cheapest["red"], cheapest["blue"]]
    with pytest.raises(tfrl.DataError, match="'gift' is not in the catalogue.*add_items"):
        policy.learn_on_batch(frame.assign(item="gift"))
    with pytest.raises(tfrl.DataError, match="2 rows for the item 'sku0'"):
        policy.add_items(catalogue.iloc[[0, 0]])
    policy.add_items({"item": ["gift", "sku0"], "price": [-9, -20], "colour": ["red", "blue"]})
    assert policy.compute_actions(requests, explore=False)[0].tolist() == ["gift", "sku0"]
    policy.remove_arm("sku0")
    policy.save(tmp_path / "saved")
    loaded = tfrl.load_policy(tmp_path / "saved")
    np.testing.assert_allclose(loaded.action_probabilities(requests), policy.action_probabilities(requests))
    found = tfrl.ope.estimate(loaded, frame.assign(click=frame.click + 1e-9))
    assert found.dm.value == pytest.approx(1, abs=0.1)
    if kind == "ThompsonSampling":
        loaded.export_model(path := tmp_path / "export")
        (reply,) = in_session({path: [("serving_default", {"obs_country": ["de", "fr"]})]})[path]
        assert reply["actions"].tolist() == [b"gift", cheapest["blue"].encode()]


class TwoTowers(keras.Model):
    def __init__(self):
        super().__init__()
        self.towers = {name: keras.layers.Dense(4, "tanh") for name in ("user", "item")}

    def call(self, obs):
        return {name: tower(obs[name]) for name, tower in self.towers.items()}


@pytest.mark.parametrize(("features", "rows"), [(lambda: "kernel", 200), (TwoTowers, 400)], ids=["kernel", "towers"])
def test_a_refit_sees_old_rows_with_the_prices_of_their_time(features, rows):
    def day(count, cheap):
        items = np.resize(["a", "b"], count)
        return {"x": np.random.default_rng(count).normal(size=count), "item": items, "click": items == cheap}

    keras.utils.set_random_seed(0)
    catalogue, model = {"item": ["a", "b"], "price": [10, 50]}, {"features": features()}
    policy = fitted(day(rows, "a") | {"prob": [0.5] * rows}, ["x"], catalogue, model=model, compile="auto")
    policy.add_items(catalogue | {"price": [50, 10]})
    policy.set_state(policy.get_state())
    policy.learn_on_batch(day(rows // 3, "b"))
    np.testing.assert_allclose(policy.scores({"x": [0.0]}), [[0, 1]], atol=0.05)


@pytest.mark.parametrize("ids", [[1, 2], ["hat", "bag"]])
@pytest.mark.parametrize("empty", [-1, -1.0, "-1", "", None, np.nan])
def test_an_empty_slot_never_becomes_an_arm(ids, empty):
    frame = log(20).assign(item=ids * 10)
    padded, plain = fitted(frame), fitted(frame)
    with pytest.raises(tfrl.DataError, match=r"empty slot|no id in row 1"):
        padded.learn_on_batch(frame[:2].assign(item=np.array([ids[0], empty], object)))
    padded.learn_on_batch({"obs": frame[:2], "actions": [ids, [ids[0], empty]], "rewards": [[1, 0], [1, 1]]})
    plain.learn_on_batch(frame.iloc[[0, 0, 1]].assign(item=[*ids, ids[0]], click=[1, 0, 1]))
    assert padded.arm_ids().tolist() == sorted(ids)
    np.testing.assert_allclose(padded.scores(frame), plain.scores(frame))


@pytest.mark.parametrize(("known", "new"), [("1", "1.0"), ("001", "1"), ("hat", "Hat"), ("hat ", "hat")])
def test_an_id_in_another_spelling_is_refused_unless_it_is_declared(known, new):
    frame, message = log(20).assign(item=[known, "bag"] * 10), "ids {!r}, {!r}, which".format(*sorted([known, new]))
    policy, both = fitted(frame), frame.assign(item=[known, new] * 10)
    for learn in (fitted, policy.learn_on_batch):
        with pytest.raises(tfrl.DataError, match=message):
            learn(both)
    if known == known.strip():
        assert fitted(both.astype({"item": "category"})).arm_ids().tolist() == sorted([known, new])


def test_ids_that_are_digits_in_text_may_be_followed_by_words():
    policy = fitted(log(50).assign(item=["0", "5"] * 25))
    policy.add_arm("free_shipping")
    assert policy.arm_ids().tolist() == ["0", "5", "free_shipping"]


def test_columns_that_will_mislead_are_warned_of():
    frame = log(100).assign(new=0.0, flag=pd.Categorical([True, False] * 50))
    policy = fitted(frame, ["new", "flag"])
    with pytest.warns(UserWarning, match="'new' is far from what it was"):
        policy.learn_on_batch(frame.assign(new=5.0 * np.arange(100)))
    with pytest.raises(tfrl.DataError, match="'flag' has 1 in row 0: its type has changed"):
        policy.scores(frame.assign(flag=1))
    with pytest.warns(UserWarning, match="'visitor' has another category in nearly every row"):
        fitted(frame.assign(visitor=[f"v{row}" for row in range(100)]), ["visitor"])


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%m/%d/%Y", "%d/%m/%y %H:%M", "%d %b %Y", "%B %d, %Y"]
)
def test_dates_as_text_are_no_categories_unless_their_type_says_so(form):
    frame = log(60).assign(day=pd.date_range("2026-01-01", periods=30).repeat(2).strftime(form))
    frame.loc[0, "day"] = None
    with pytest.raises(tfrl.DataError, match="'day' has .* in row 1: it holds dates"):
        fitted(frame, ["day"])
    with pytest.raises(tfrl.DataError, match="it holds dates"):
        tfrl.Dataset.from_table(frame, ["day"], "item", "click")
    assert len(infer_columns(Table(frame.astype({"day": "category"}), "log"), ["day"], 512)[0].vocabulary) == 31


@pytest.mark.parametrize("names", [["09:00", "12:30", "18:00"], ["10-10-20", "15-05-10", "12-12-17"], ["May", "Jun"]])
def test_a_few_names_that_look_like_times_are_categories(names):
    assert infer_columns(Table({"kind": names * 3}, "log"), ["kind"], 512)[0].vocabulary == sorted(names)


def test_a_row_of_totals_never_becomes_an_arm():
    frame = log(100)
    total = pd.DataFrame([{"item": "Total", "click": frame.click.sum(), "prob": 1.0}])
    policy = fitted(frame)
    for learn in (fitted, policy.learn_on_batch):
        with pytest.raises(tfrl.DataError, match="'click' has .* in row 100: that is the sum of other rows"):
            learn(pd.concat([frame, total]))
    purchase = frame[1:2].assign(click=frame.click.sum())  # It is the sum by chance.
    with pytest.warns(UserWarning, match="outlier"):
        policy.learn_on_batch(pd.concat([frame, purchase]))
    assert policy.arm_ids().tolist() == sorted(BEST.values())


def test_a_loss_mask_is_refused_and_a_mask_names_the_id(policy):
    frame = log(4)
    batch = {"obs": frame, "actions": frame["item"], "rewards": frame.click, "loss_mask": [1, 0, 1, 1]}
    for call in (policy.learn_on_batch, lambda rows: tfrl.ope.estimate(policy, rows)):
        with pytest.raises(tfrl.DataError, match="loss_mask"):
            call(batch)
    with pytest.raises(tfrl.DataError, match=r"has cap in row 0.*add_arm"):
        policy.learn_on_batch(frame.assign(item="cap", action_mask=[[1, 1, 1]] * 4))


def test_a_column_action_prob_is_the_propensity_if_none_was_named():
    frame = log(200).rename(columns={"prob": "action_prob"})
    named, unnamed = (
        tfrl.BanditTFPolicy.from_logs(frame[:100], FEATURES, "item", "click", name, {"compile": "eager"})
        for name in ("action_prob", None)
    )
    assert tfrl.ope.estimate(unnamed, frame[100:]) == tfrl.ope.estimate(named, frame[100:])


def test_columns_whose_names_are_alike_in_an_export_are_told_apart(tmp_path):
    names = ["年齢", "性別", "Age", "age", "a b"]
    frame = log(50).assign(**dict(zip(names, np.random.default_rng(0).normal(size=(5, 50)), strict=True)))
    policy = fitted(frame, names)
    policy.export_model(tmp_path / "model")
    inputs = dict(
        zip(["obs____0", "obs____1", "obs_Age_2", "obs_age_3", "obs_a_b"], frame[names].T.values, strict=True)
    )
    served = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"](**inputs)["actions"]
    assert served.numpy().astype(str).tolist() == policy.compute_actions(frame, explore=False)[0].tolist()
