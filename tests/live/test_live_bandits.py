"""A bandit behind a `Live`: tables, catalogues, slates, new arms, and decisions that an export made."""

import threading

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces
from live_support import CHOICE, OBS, Clock, plain_bandit, shop, shop_log
from probes import assert_identical

import tfrl
from tfrl import Live
from tfrl.callbacks import Callback, Export

pytestmark = pytest.mark.filterwarnings("error:The batch's infos")
ITEMS = pd.DataFrame({"item": ["bag", "hat", "scarf"], "kind": ["hand", "head", "neck"], "price": [60, 20, 15]})
USER = {"country": "de", "age": 30}


def test_it_learns_what_one_batch_of_the_final_rewards_would_teach(tmp_path):
    rng = np.random.default_rng(0)
    contexts, rewards = rng.normal(size=(200, 2)).astype(np.float32), rng.normal(size=200)
    with Live(bandit := plain_bandit(), tmp_path) as live:
        decisions = [live.act(each) for each in contexts]
        for count, row in enumerate(rng.permutation(200)):
            live.reward(decisions[row].id, 99.0)
            live.reward(decisions[row].id, rewards[row])
            if count % 37 == 0:
                live.learn()
        assert live.learn()["num_learned_lifetime"] == 200 and live.policy is bandit
    batch = {"obs": contexts, "actions": [each.action for each in decisions], "rewards": rewards}
    (reference := plain_bandit()).learn_on_batch(batch | {"infos": {"regret": np.zeros(200)}})
    np.testing.assert_allclose(bandit.scores(contexts), reference.scores(contexts), atol=1e-9)


def test_propensities_are_those_of_the_policy_as_it_was(tmp_path):
    with Live(bandit := shop(), tmp_path) as live:
        for _ in range(2):
            probs = dict(zip(bandit.arm_ids(), bandit.action_probabilities([USER])[0], strict=True))
            decisions = [live.act(USER) for _ in range(400)]
            assert all(each.action_prob == pytest.approx(probs[each.action], rel=1e-5) for each in decisions)
            assert np.mean([each.action == "hat" for each in decisions]) == pytest.approx(probs["hat"], abs=0.08)
            live.reward([each.id for each in decisions], [each.action == "bag" for each in decisions])
            live.learn()


def test_an_algorithm_from_spaces_alone(tmp_path):
    with Live(tfrl.LinTS(observation_space=OBS, action_space=CHOICE), tmp_path) as live:
        live.reward(live.act([1, 2]).id, 1)
        assert live.learn()["num_learned_lifetime"] == 1
    with Live(tfrl.load(tmp_path / "checkpoint"), tmp_path) as live:
        assert live.learn()["num_learned_lifetime"] == 1


@pytest.mark.parametrize("catalogue", [None, ITEMS], ids=["arms", "catalogue"])
def test_changed_arms_take_effect_at_once_and_survive_a_kill(tmp_path, catalogue):
    live = Live(bandit := shop(catalogue, probability_floor=0.2), tmp_path)
    if catalogue is None:
        bandit.add_arm("cap")
    else:
        bandit.add_items({"item": ["cap"], "kind": ["head"], "price": [18]})
    bandit.remove_arm("hat")
    decisions = [live.act(USER) for _ in range(60)]
    assert {each.action for each in decisions} == {"bag", "cap", "scarf"}
    live.reward([each.id for each in decisions], np.ones(60))
    live._learning._resources.close()  # As a kill would, with no last checkpoint.
    with Live(shop(catalogue, probability_floor=0.2), tmp_path) as live:
        assert live.learn()["num_learned_lifetime"] == 60
        assert {live.act(USER).action for _ in range(60)} == {"bag", "cap", "scarf"}


def test_a_bandit_with_other_arms_or_features_is_refused_and_left_as_it_was(tmp_path):
    Live(shop(), tmp_path).close()
    (grown := shop()).add_arm("cap")
    with pytest.raises(tfrl.CheckpointError, match="has the arm 'cap'"):
        Live(grown, tmp_path)
    assert "cap" in grown.arm_ids()
    with pytest.raises(tfrl.CheckpointError, match="takes .'age'"):
        Live(tfrl.BanditTFPolicy.from_logs(shop_log(), ["age"], "item", "click"), tmp_path)


def test_slates_are_learned_slot_by_slot(tmp_path):
    fixed = {"model": {"lambda_": 1.0}}
    with Live(bandit := shop(**fixed), tmp_path, 5, 0.25, clock := Clock()) as live:
        pair, short, single = live.act(USER, slate_size=2), live.act(USER, slate_size=4), live.act(USER)
        assert short.action[3] == "" and short.action_prob[3] == 0
        with pytest.raises(tfrl.DataError, match="each of its 2 slots"):
            live.reward(pair.id, 1.0)
        with pytest.raises(tfrl.DataError, match="one number"):
            live.reward(single.id, [1.0, 0.0])
        live.reward(pair, [1, 0])
        live.reward(short.id, [0.25] * 3)
        clock.now += 5
        assert live.learn()["num_learned_lifetime"] == 3
        log = live.log()
    assert log["slot"].tolist() == [0, 1, 0, 1, 2, 0] and log["click"].tolist() == [1, 0, 0.25, 0.25, 0.25, 0.25]
    assert log["item"].tolist() == [*pair.action, *short.action[:3], single.action]
    (reference := shop(**fixed)).learn_on_batch(log)
    np.testing.assert_allclose(bandit.scores([USER]), reference.scores([USER]), atol=1e-9)


def test_candidates_that_vary(tmp_path):
    def make():
        space = spaces.Dict({"item": spaces.Box(-1, 1, (3, 2)), "user": spaces.Box(-1, 1, (1,))})
        return tfrl.BanditTFPolicy(space, spaces.Discrete(3), {"model": {"lambda_": 1.0}, "seed": 0})

    rng = np.random.default_rng(0)
    requests = [{"user": rng.random(1), "item": rng.random((rng.integers(1, 6), 2))} for _ in range(40)]
    with Live(bandit := make(), tmp_path) as live:
        decisions = [live.act(each) for each in requests]
        live.reward([each.id for each in decisions], rewards := rng.random(40))
        live.learn()
        assert tfrl.ope.estimate(make(), live.log()).effective_sample_size > 1
    batch = {"obs": requests, "actions": [each.action for each in decisions], "rewards": rewards}
    (reference := make()).learn_on_batch(batch | {"infos": {"regret": np.zeros(40)}})
    np.testing.assert_allclose(bandit.scores(requests[:1]), reference.scores(requests[:1]), atol=1e-9)


def test_a_column_that_goes_missing_does_not_block_learning(tmp_path):
    with Live(shop(), tmp_path) as live:
        ids = live.record([{"country": None, "age": None}] * 150, ["hat"] * 150)
        live.reward(ids, np.zeros(150))
        assert live.learn()["num_learned_lifetime"] == 150


@pytest.mark.medium
def test_the_way_round_through_an_export(tmp_path):
    export = Export(tmp_path / "model", every=50, keep=2)
    with Live(bandit := shop(), tmp_path / "live", callbacks=export) as live:
        bandit.export_model(tmp_path / "model" / "1")
        for day in range(3):
            latest = max((tmp_path / "model").iterdir(), key=lambda each: int(each.name))
            asked = {"obs_country": ["de", "xx"] * 25, "obs_age": np.full(50, 30.0)}
            served = tf.saved_model.load(str(latest)).signatures["explore"](
                **{k: tf.constant(v) for k, v in asked.items()}
            )
            table = pd.DataFrame(asked | {name: served[name].numpy() for name in ("actions", "action_prob")})
            table["request"] = ids = [f"{day}/{row}" for row in range(50)]
            assert live.record(table, id="request") == live.record(table, id="request") == ids
            live.reward(table["request"], table["actions"] == b"bag")
            assert live.learn()["export"]["version"] == day + 2
        log = live.log()
    assert sorted(each.name for each in (tmp_path / "model").iterdir()) == ["1", "3", "4"]
    assert len(log) == 150 and log["country"][:2].tolist() == ["de", "xx"]
    np.testing.assert_allclose(log["prob"][100:], table["action_prob"])
    scores = tf.saved_model.load(str(tmp_path / "model/4")).signatures["scores"](obs_country=["de"], obs_age=[30.0])
    np.testing.assert_allclose(scores["scores"], bandit.scores([USER]), rtol=1e-5)


def test_a_table_is_recorded_whole_or_not_at_all(tmp_path):
    table = shop_log(5).assign(id=[7, 8, 9, 10, 11])
    with Live(shop(ITEMS), tmp_path) as live:
        with pytest.raises(tfrl.DataError, match="Row 3 .*'cap' is not in the catalogue"):
            live.record(table.assign(item=["hat", "hat", "hat", "cap", "hat"]))
        assert live.log().empty
        table.to_csv(tmp_path / "made.csv")
        assert live.record(tmp_path / "made.csv") == [7, 8, 9, 10, 11]
        with pytest.raises(tfrl.DataError, match="id 7 is already that of another"):
            live.record(USER | {"age": 1}, "hat", id=7)
        log = live.log()
    pd.testing.assert_frame_equal(
        log[["id", "item", "age", "prob"]], table[["id", "item", "age", "prob"]], check_dtype=False
    )


def test_a_recorded_id_may_be_a_new_arm(tmp_path):
    with Live(bandit := shop(probability_floor=0.25), tmp_path) as live:
        live.reward(live.record(USER, "cap", action_prob=0.5), 1)
        for id, message in [("Cap", "seem to be one"), ("boots", "5 arms can have at most")]:
            with pytest.raises(tfrl.TfrlError, match=message):
                live.record(USER, id)
        assert live.learn()["live"]["num_decisions_lifetime"] == 1
        assert "cap" in bandit.arm_ids() and "cap" in live.act(USER, slate_size=4).action


@pytest.mark.medium
@pytest.mark.parametrize("has_network", [False, True])
def test_a_bandit_with_no_seed_reopens_also_with_another_setting_or_through_load(tmp_path, has_network):
    def features():
        return {"features": keras.Sequential([keras.layers.Dense(3)])} if has_network else {}

    def make(**config):
        return shop(seed=None, model=features(), **config)

    makers = [make, make, lambda: make(probability_floor=0.1), lambda: tfrl.load(tmp_path / "checkpoint", **features())]
    scores = None
    for count, each in enumerate(makers, 1):
        with Live(each(), tmp_path) as live:
            assert scores is None or np.array_equal(live.policy.scores([USER]), scores)
            live.policy.add_arm(f"new {count}")
            live.reward(live.act(USER).id, count)
            assert live.learn()["num_learned_lifetime"] == count
            scores = live.policy.scores([USER])
    assert live.policy.action_probabilities([USER]).min() >= 0.1 - 1e-9


def test_a_step_that_fails_keeps_edits_to_arms_and_counts_nothing(tmp_path):
    class Failing(Callback):
        def on_sample(self, algorithm, fragment):
            bandit.remove_arm("hat")
            raise KeyboardInterrupt

    with Live(bandit := shop(), tmp_path) as live:
        live.reward(live.act(USER).id, 1)
        before = int(bandit.timestep)
        with pytest.raises(KeyboardInterrupt):
            live.learn(callbacks=Failing())
        assert "hat" not in live.act(USER, slate_size=3).action
        assert live.learn()["num_learned_lifetime"] == int(bandit.timestep) - before == 1
    assert bandit.model.ridge.tallies.numpy()[:, 0].sum() == 301


def test_after_an_edit_to_arms_a_decision_waits_only_for_the_iteration(tmp_path):
    slates = []
    thread = threading.Thread(target=lambda: slates.append(live.act(USER, slate_size=4).action))

    class Editing(Callback):
        def on_sample(self, algorithm, fragment):
            if thread.ident is None:
                bandit.add_arm("cap")
                thread.start()
            else:
                thread.join(60)
                assert "cap" in slates[0]

    with Live(bandit := shop(), tmp_path) as live:
        live.reward(live.record([USER] * 300, ["hat"] * 300), np.ones(300))
        assert live.learn(callbacks=Editing())["training_iteration"] == 2


def test_a_row_and_an_id_may_hold_tensors(tmp_path):
    with Live(shop(), tmp_path) as live:
        decision = live.act({"country": tf.constant("de"), "age": tf.constant(30.0)})
        live.reward(tf.constant(decision.id), tf.constant(1.0))
        assert live.record(shop_log()[:0]) == []
        assert live.log()[["country", "age", "reward"]].to_numpy().tolist() == [["de", 30, 1]]


def test_an_old_folder_does_not_replace_a_bandit_that_has_learned_more(tmp_path):
    Live(plain_bandit(), tmp_path).close()
    batch = {"obs": np.ones((30, 2)), "actions": [1] * 30, "rewards": [5.0] * 30, "infos": {"regret": np.zeros(30)}}
    (bandit := plain_bandit()).learn_on_batch(batch)
    scores = bandit.scores(np.ones((1, 2)))
    with pytest.raises(tfrl.CheckpointError, match="learned from 30 steps, and the one in .* from only 0"):
        Live(bandit, tmp_path)
    np.testing.assert_array_equal(bandit.scores(np.ones((1, 2))), scores)
    Live(plain_bandit(), tmp_path).close()


@pytest.mark.parametrize("rows", [30, 3000])
def test_an_old_folder_does_not_replace_a_bandit_that_has_learned_as_many_other_rows(rows, tmp_path):
    def fitted(reward):
        log = {"age": np.arange(rows), "item": np.arange(rows) % 2, "reward": np.full(rows, reward)}
        return tfrl.BanditTFPolicy.from_logs(log, ["age"], "item", "reward", config={"compile": "eager"})

    for _ in range(2):
        with Live(fitted(1.0), tmp_path) as live:
            live.reward([live.act({"age": age}).id for age in range(20)], [2.0] * 20)
            live.learn()
    scores = (retrained := fitted(100.0)).scores({"age": [5]})
    with pytest.raises(tfrl.CheckpointError, match="has learned from rows that .* give a new folder"):
        Live(retrained, tmp_path)
    np.testing.assert_array_equal(retrained.scores({"age": [5]}), scores)


def test_a_reward_that_is_repeated_in_another_precision_is_not_late(tmp_path):
    with Live(shop(), tmp_path) as live:
        ids = [live.act(USER).id for _ in range(30)]
        live.reward(ids, [0.1] * 30)
        live.learn()
        live.reward(ids, np.full(30, 0.1, np.float32))
        assert len(tfrl.Dataset.from_table(live.log(), list(USER), "action", "reward")) == 29


def live_for_ten_days(folder, delay_in_days, reward):
    """400 decisions. Each gets its `reward` after its delay, if that has passed by the end."""
    now, rng = 0.0, np.random.default_rng(0)
    with Live(shop(), folder, clock=lambda: now) as live:
        for day in np.linspace(0, 10, 400):
            now = day * 86_400
            id = live.act(USER).id
            if day + delay_in_days(rng) < 10:
                live.reward(id, reward(rng))
        return live.policy, live.log()


def reopened(folder, **options):
    return Live(shop(), folder, clock=lambda: 11 * 86_400, **options)


def at_once_or_never(rng):
    return rng.choice([0, np.inf], p=[0.3, 0.7])


def test_learning_from_successes_alone_is_refused_and_a_wait_then_learns_every_decision(tmp_path):
    _, log = live_for_ten_days(tmp_path, at_once_or_never, lambda rng: 2.5)
    with reopened(tmp_path) as live:
        for _ in range(2):
            with pytest.raises(tfrl.DataError, match="Open the Live with wait="):
                live.learn()
        assert_identical(live.policy.get_weights(), shop().get_weights())
    with reopened(tmp_path, wait=3600) as live:
        assert live.learn()["num_learned_lifetime"] == 400
        assert live.log().reward.tolist() == log.reward.fillna(0).tolist()


def test_pruning_unrewarded_decisions_says_that_they_are_no_failures(tmp_path):
    _, log = live_for_ten_days(tmp_path, at_once_or_never, lambda rng: 2.5)
    with reopened(tmp_path) as live:
        assert live.prune(10.5 * 86_400, unrewarded=True) == log[log.time < 43_200].reward_pending.sum() > 0
        assert live.learn()["num_learned_lifetime"] == (~log.reward_pending).sum()


@pytest.mark.parametrize(("is_pruned", "outage"), [(True, 0), (False, 30)])
def test_a_few_lost_rewards_or_an_outage_stop_no_learning(is_pruned, outage, tmp_path):
    now = 0.0
    with Live(shop(), tmp_path, clock=lambda: now) as live:
        for number in range(600):
            now = number * 86_400 / 30
            id = live.act(USER).id
            if number % 10 and number >= outage:
                live.reward(id, 2.5)
            if number % 30 == 29:
                learned = live.learn()["num_learned_lifetime"]
                live.prune(3 * 86_400 if is_pruned else 1e9)
        assert learned == 0.9 * (600 - outage)
        assert tfrl.ope.estimate(live.policy, live.log()).snips.value == pytest.approx(2.5)


def test_pruning_hides_no_successes_alone(tmp_path):
    now = 0.0
    with Live(shop(), tmp_path, clock=lambda: now) as live, pytest.raises(tfrl.DataError, match="with wait="):
        for number in range(200):
            now = number * 864
            id = live.act(USER).id
            if number % 3 == 0:
                live.reward(id, 1.0)
            if number % 50 == 49:
                live.learn()
                live.prune(3600)


def test_a_log_of_successes_alone_is_refused(tmp_path):
    bandit, log = live_for_ten_days(tmp_path, at_once_or_never, lambda rng: 2.5)
    log.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv")
    for read in (
        lambda: tfrl.ope.estimate(bandit, log),
        lambda: tfrl.BanditTFPolicy.from_logs(tmp_path / "log.csv", list(USER), "action", "reward"),
        lambda: tfrl.Dataset.from_table(log, list(USER), "action", "reward"),
    ):
        with pytest.raises(tfrl.DataError, match="Many old decisions have no reward"):
            read()
    assert tfrl.ope.estimate(bandit, log[~log.reward_pending]).snips.value == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("delay_in_days", "reward"),
    [
        (lambda rng: rng.uniform(0, 30), lambda rng: 2.5),
        (lambda rng: rng.choice([0, np.inf]), lambda rng: float(rng.integers(2))),
    ],
    ids=["slow", "lost whatever they were"],
)
def test_rewards_that_are_missing_for_other_reasons_are_only_skipped(delay_in_days, reward, tmp_path):
    _, log = live_for_ten_days(tmp_path, delay_in_days, reward)
    with reopened(tmp_path) as live:
        assert live.learn()["num_learned_lifetime"] == (~log.reward_pending).sum() < 240
    data = tfrl.Dataset.from_table(log.assign(done=True), list(USER), "action", "reward", terminated="done")
    assert len(data) == (~log.reward_pending).sum()


@pytest.mark.parametrize("late", [3, 40])
def test_many_rewards_after_the_wait_are_pointed_out_in_learning_and_in_estimates(late, tmp_path, recwarn):
    now = 0.0
    with Live(shop(), tmp_path, wait=60, clock=lambda: now) as live:
        ids = [live.act(USER).id for _ in range(100)]
        now += 61
        live.learn()
        live.reward(ids[:late], [-9.0] * late)
        live.learn()
        live.learn()
        log = live.log()
    said = [str(each.message).partition(" ")[0] for each in recwarn if "had earned" in str(each.message)]
    assert said == ([] if late == 3 else ["40"])
    if late == 40:
        for read in (
            lambda: tfrl.ope.estimate(live.policy, log),
            lambda: tfrl.BanditTFPolicy.from_logs(log, list(USER), "action", "reward"),
            lambda: tfrl.Dataset.from_table(log, list(USER), "action", "reward"),
        ):
            with pytest.raises(tfrl.DataError, match="40 of 100 decisions .* Fill it from 'late_reward'"):
                read()
        earned = log.assign(earned=log.late_reward.fillna(0))
        assert len(tfrl.Dataset.from_table(earned, list(USER), "action", "earned")) == 99
        assert tfrl.ope.estimate(live.policy, log.assign(reward=log.late_reward.fillna(log.reward))).ips.value < 0
        log = log.drop(columns="late_reward")
    assert tfrl.ope.estimate(live.policy, log).ips.value == 0
