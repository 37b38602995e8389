"""`Live.log` as the table that estimates, bandits and data sets take."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from live_support import AMOUNT, OBS, SMALL, Clock, dqn, plain_bandit, shop, shop_log

import tfrl
from tfrl import Live, ope


def ips(target, obs, log, actions):
    probs = target.action_probabilities(obs)[np.arange(len(log)), actions]
    return np.mean(probs / log["action_prob"] * log["reward"])


@pytest.fixture(scope="module")
def shop_live_log(tmp_path_factory):
    """Every tenth reward is still to come."""
    with Live(shop(probability_floor=0.1), tmp_path_factory.mktemp("live")) as live:
        for row, user in enumerate(shop_log(200, seed=1)[["country", "age"]].to_dict("records")):
            decision = live.act(user)
            if row % 10:
                live.reward(decision.id, float(decision.action == "bag"))
        return live.log()


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_table_bandits_log_is_taken_as_it_is(shop_live_log, tmp_path, form):
    log = given = shop_live_log
    if form != "frame":
        getattr(log, f"to_{form}")(given := tmp_path / f"log.{form}")
    known, target = log.dropna(subset=["reward"]), shop(seed=1)
    assert len(known) == 180 and log["reward_pending"].sum() == 20
    arms = np.searchsorted(target.arm_ids(), known["item"])
    assert ope.estimate(target, given).ips.value == pytest.approx(ips(target, known, known, arms))
    found = ope.compare({"rule": lambda obs: ["bag"] * len(obs["age"]), "shop": target}, given)
    assert found.estimates["logged"].value == pytest.approx(known["reward"].mean()) and found["rule"].low > 0
    fitted, reference = (
        tfrl.BanditTFPolicy.from_logs(each, ["country", "age"], "item", "click", "prob")
        for each in (given, known.drop(columns="reward_pending"))
    )
    np.testing.assert_allclose(fitted.scores(known), reference.scores(known))


def test_a_missing_reward_is_refused_in_any_other_table(shop_live_log):
    with pytest.raises(tfrl.DataError, match="cannot be missing"):
        ope.estimate(shop(), shop_live_log.drop(columns="reward_pending"))


def test_a_click_that_came_early_does_not_count_before_its_wait_is_over(tmp_path):
    with Live(plain_bandit(), tmp_path, wait=10, clock=(clock := Clock())) as live:
        for _ in range(20):
            live.act([1, 1])
        clock.now += 10
        live.reward(live.act([1, 1]).id, 1.0)
        assert live.log()["reward"].sum() == 1 and len(live.log(since=clock.now)) == 1
        assert ope.estimate(plain_bandit(), live.log()).ips.value == 0


def test_a_plain_bandits_log(tmp_path):
    rng, target = np.random.default_rng(0), plain_bandit(exploration_config={"type": "ThompsonSampling"})
    with Live(plain_bandit(), tmp_path) as live:
        for obs in (contexts := rng.normal(size=(100, 2))):
            live.reward(live.act(obs).id, rng.random())
        log = live.log()
    assert ope.estimate(target, log).ips.value == pytest.approx(ips(target, contexts, log, log["action"]))
    rule = ope.compare({"first": lambda obs: np.zeros(len(obs), int)}, log)
    assert rule.estimates["logged"].value == pytest.approx(log["reward"].mean())
    tfrl.BanditTFPolicy.from_logs(log, ["obs_0", "obs_1"], "action", "reward", "action_prob")


def test_slates_are_judged_whole(tmp_path):
    users, target, rng = shop_log(80, seed=1)[["country", "age"]], shop(seed=1), np.random.default_rng(0)
    with Live(shop(probability_floor=0.1), tmp_path) as live:
        decisions = [live.act(user, slate_size=2) for user in users.to_dict("records")]
        live.reward([each.id for each in decisions], rewards := rng.random((80, 2)))
        log = live.log()
    batch = {"obs": users, "actions": [each.action for each in decisions], "rewards": rewards}
    wanted = ope.estimate(target, batch | {"action_prob": [each.action_prob for each in decisions]})
    assert ope.estimate(target, log.sample(frac=1, random_state=0)).ips.value == pytest.approx(wanted.ips.value)


def test_a_feature_keeps_a_name_that_the_log_has_too(tmp_path):
    table = shop_log().rename(columns={"age": "time", "country": "slot"})
    with Live(bandit := tfrl.BanditTFPolicy.from_logs(table, ["slot", "time"], "item", "click"), tmp_path) as live:
        for _ in range(10):
            live.reward(live.act({"slot": "de", "time": 20}).id, 1)
        log = live.log()
    assert set(log["time"]) == {20} and log["live_time"].min() > 1e9
    assert ope.estimate(bandit, log).snips.value == pytest.approx(1)


def test_a_data_set_joins_no_steps_across_a_pending_reward_or_a_reused_name(tmp_path):
    learner = tfrl.TD3(observation_space=OBS, action_space=AMOUNT, **SMALL)
    with Live(learner, tmp_path, clock=Clock()) as live:
        for episode in range(2):
            for step in range(5):
                decision = live.act([episode, step], episode="store")
                if (episode, step) != (0, 2):
                    live.reward(decision.id, step)
            live.end("store", [episode, 5], terminated=bool(episode))
        log = live.log()
    names = {"episode": "episode", "time": "step", "terminated": "terminated"}
    rows = tfrl.Dataset.from_table(log, ["obs_0", "obs_1"], "action", "reward", **names).transitions()
    found = list(zip(rows["obs"]["obs_0"], rows["obs"]["obs_1"], rows["new_obs"]["obs_1"], strict=True))
    assert found[:-1] == [(0, 0, 1), (0, 1, 2), (0, 3, 4), (1, 0, 1), (1, 1, 2), (1, 2, 3), (1, 3, 4)]
    assert rows["terminateds"].tolist() == [False] * 7 + [True] and rows["rewards"].tolist() == [0, 1, 3, 0, 1, 2, 3, 4]


def test_a_policy_from_a_table_takes_rows_and_logs_them_by_name(tmp_path):
    table = shop_log(60).assign(store=np.arange(60) // 20)
    data = tfrl.Dataset.from_table(table, ["country", "age"], "item", "click", episode="store")
    with Live(learner := tfrl.CQL(data=data, **SMALL), tmp_path) as live:
        for country in ("de", None, "xx"):
            decision = live.act({"country": country, "age": 31.5, "spare": 1}, episode=4)
            live.reward(decision.id, 1.0)
        assert decision.action in ("bag", "hat", "scarf") and live.learn()["num_learned_lifetime"] == 2
        log = live.log()
    assert log["country"].fillna("none").tolist() == ["de", "none", "xx"] and set(log["age"]) == {31.5}
    assert log["action"][2] == decision.action and log["episode"].tolist() == [4, 4, 4]
    assert ope.estimate(learner.policy, log).snips.value == pytest.approx(1)


def test_a_log_of_nested_observations_can_be_recorded_elsewhere_in_any_order(tmp_path):
    space = spaces.Dict({"image": spaces.Box(0, 9, (2, 2)), "parts": spaces.Tuple([spaces.Discrete(3), OBS])})
    space.seed(0)
    with Live(dqn(observation_space=space), tmp_path / "first") as live:
        for step in range(12):
            live.act(space.sample(), episode=step % 2)
        log = live.log()
    with Live(dqn(observation_space=space), tmp_path / "second") as live:
        with pytest.raises(tfrl.DataError, match="backwards"):
            live.record(log[::-1].drop(columns="time").rename(columns={"step": "timestep"}))
        live.record(log.sample(frac=1, random_state=0))
        again = live.log().set_index("id").loc[log["id"]].reset_index()
    pd.testing.assert_frame_equal(again.drop(columns="time"), log.drop(columns="time"))


@pytest.mark.slow
@pytest.mark.parametrize("make", [dqn, lambda: tfrl.TD3(observation_space=OBS, action_space=AMOUNT, **SMALL)])
def test_a_log_of_episodes_is_judged_by_its_episodes(tmp_path, make):
    with Live(learner := make(), tmp_path) as live:
        for episode in range(30):
            for step in range(3):
                live.reward(live.act([0, step], episode=episode).id, 1.0)
            live.end(episode, terminated=True)
        live.act([0, 0], episode="still open")
        log = live.log()
    found = ope.compare({"live": learner.policy}, log, gamma=0.5, steps=200, explore=True)
    assert [each.value for each in found.estimates.values()] == pytest.approx([1.75, 1.75], abs=0.05)
    assert ope.fitted_q(learner.policy, log, gamma=0.5, steps=200).episodes == 30


def test_a_single_action_is_a_plain_value_that_json_takes(tmp_path):
    with Live(dqn(), tmp_path) as live:
        assert type(live.act(OBS.sample(), episode=1).action) is int


def test_a_live_shows_where_it_stands(tmp_path):
    with Live(shop(), tmp_path) as live:
        live.reward(live.act({"country": "de", "age": 30}), 1.0)
        live.learn()
        assert repr(live) == f"<Live in {tmp_path}: BanditTFPolicy; 1 decisions learned>"
    assert repr(live).endswith("learned; closed>")
