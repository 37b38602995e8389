"""Estimates for slates, tables, logs without propensities, policies that are no bandits, and rows that were learned."""

import itertools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from bandit_support import TS, bandit, box, learn, quiet, same_state
from gymnasium import spaces

import tfrl
from tfrl.bandits.diagnostics import Fingerprints, hash_rows
from tfrl.ope.targets import view_of_target

pytestmark = [quiet, pytest.mark.slow]
RATES, LOOKS = np.array([0.1, 0.3, 0.5, 0.8]), np.array([1, 0.6])


@pytest.fixture(scope="module")
def slates():
    """(a policy, how often it shows each ordered pair [4, 4], uniform slates)."""
    policy = bandit(spaces.Dict({"x": box(1), "action_mask": spaces.MultiBinary(4)}), 4, TS, floor=0.05)
    obs = {"x": np.ones((4, 1)), "action_mask": np.ones((4, 4))}
    learn(policy, obs, range(4), RATES)
    pairs = policy.action_probabilities(obs).T * policy.action_probabilities(obs | {"action_mask": 1 - np.eye(4)})
    return policy, pairs, np.random.default_rng(0).random((3000, 4)).argsort(1)[:, :2]


def contexts(rows):
    return {"x": np.ones((rows, 1)), "action_mask": np.ones((rows, 4))}


def test_a_slate_is_judged_whole_even_where_a_click_ends_the_visit(slates):
    """Every ordered pair is logged 100 times, with clicks in exactly their expected numbers."""
    policy, pairs, _ = slates
    shown = np.repeat(list(itertools.permutations(range(4), 2)), 100, 0)
    clicks = np.tile(list(itertools.product(np.arange(0.05, 1, 0.1), repeat=2)), (12, 1)) < RATES[shown]
    clicks[:, 1] &= ~clicks[:, 0]
    logs = {"obs": contexts(1200), "actions": shown, "rewards": clicks, "action_prob": [[1 / 4, 1 / 3]] * 1200}
    found, truth = tfrl.ope.estimate(policy, logs), (pairs * (1 - np.outer(1 - RATES, 1 - RATES))).sum()
    assert (found.ips.value, found.snips.value) == pytest.approx((truth, truth), rel=1e-5)
    assert found.dr.value == pytest.approx(truth, abs=0.01) and found.count == 1200 and not found.warnings
    assert all(each.low < truth < each.high < each.low + 0.15 for each in (found.ips, found.snips, found.dr))
    # Requests for which there was nothing to show are decisions too, and earn nothing.
    more = {"obs": contexts(1500), "actions": np.pad(shown, [(0, 300), (0, 0)], constant_values=-1)}
    more["obs"]["action_mask"][1200:] = 0
    more |= {name: np.pad(logs[name], [(0, 300), (0, 0)]) for name in ("rewards", "action_prob")}
    assert tfrl.ope.estimate(policy, more).ips.value == pytest.approx(0.8 * truth, rel=1e-5)
    with pytest.raises(tfrl.DataError, match="row 0: a slate holds different arms"):
        tfrl.ope.estimate(policy, logs | {"actions": 0 * shown})


@pytest.mark.parametrize("first", [0, 1])
def test_a_row_for_each_position(slates, first):
    policy, pairs, shown = slates
    clicks = np.random.default_rng(1).random(shown.shape) < RATES[shown] * LOOKS
    logs = {"obs": contexts(6000), "actions": shown.ravel(), "rewards": clicks.ravel(), "action_prob": [1 / 4] * 6000}
    found = tfrl.ope.estimate(policy, logs | {"slot": np.arange(6000) % 2 + first}, position="slot")
    truth = (LOOKS[0] * pairs.sum(1) + LOOKS[1] * pairs.sum(0)) @ RATES / 2
    assert all(each.low < truth < each.high < each.low + 0.08 for each in (found.ips, found.snips, found.dr))


def test_rows_of_one_later_slot_need_to_say_where_slots_start(slates):
    policy, pairs, shown = slates
    logs = {"obs": contexts(3000), "actions": shown[:, 1], "rewards": RATES[shown[:, 1]], "action_prob": [1 / 4] * 3000}
    logs["slot"] = np.ones(3000, int)
    with pytest.raises(tfrl.DataError, match="Give first_position"):
        tfrl.ope.estimate(policy, logs, position="slot")
    for first, shares in ((0, pairs.sum(0)), (1, pairs.sum(1))):
        found = tfrl.ope.estimate(policy, logs, position="slot", first_position=first)
        assert found.dr.value == pytest.approx(shares @ RATES, abs=0.005)


def test_a_table_without_propensities_has_them_fitted_and_says_so():
    rng = np.random.default_rng(0)
    country = rng.integers(3, size=6000)
    item = np.where(rng.random(6000) < 0.6, country, rng.integers(3, size=6000))  # Mostly the wrong one.
    frame = pd.DataFrame({"country": np.array(list("xyz"))[country], "item": np.array(list("abc"))[item]})
    frame["click"] = rng.random(6000) < np.where(item == (country + 1) % 3, 0.6, 0.1)
    policy = tfrl.BanditTFPolicy.from_logs(frame[:2000], ["country"], "item", "click", config={"compile": "eager"})
    held_out = frame[2000:].copy()
    held_out.iloc[:20, 1] = "unknown to the policy"
    found = tfrl.ope.estimate(policy, held_out)
    assert [found.ips.value, found.snips.value, found.dr.value] == pytest.approx([0.6] * 3, abs=0.06)
    assert len(found.warnings) == 1 and "fitted to its features" in found.warnings[0]


def noisy_log(rows, seed=0):
    """Arm 0 pays 0.6 where the first of 40 features is positive. All else pays 0.2."""
    rng = np.random.default_rng(seed)
    x, arms = rng.normal(size=(rows, 40)), rng.integers(10, size=rows)
    clicks = rng.random(rows) < 0.2 + 0.4 * (arms == 0) * (x[:, 0] > 0)
    return tfrl.SampleBatch(obs=x, actions=arms, rewards=clicks, action_prob=np.full(rows, 0.1))


@pytest.mark.parametrize(
    ("learned", "judged", "settings"),
    [
        (3000, slice(3000), {}),
        (3000, slice(3000), {"model": {"lambda_": 1}}),
        (1000, slice(3000), {"model": {"lambda_": 1}}),
        (6000, slice(3000, 6000), {"model": {"lambda_": 1}}),
        (6000, slice(4000, 7000), {"model": {"lambda_": 1}}),
        (6000, slice(4000, 6000), {"model": {"lambda_": 1}, "config": {"half_life": 4000}}),
    ],
)
def test_rows_that_were_learned_are_cross_fitted(learned, judged, settings, tmp_path):
    logs, fresh = noisy_log(7000), noisy_log(5000, seed=1)
    (policy := bandit(box(40), 10, TS, **settings)).learn_on_batch(logs.rows(slice(learned)))
    policy.save(tmp_path)
    state, logs = (policy := tfrl.load_policy(tmp_path)).get_state(), logs.rows(judged)
    truth = 0.2 + 0.4 * (policy.action_probabilities(fresh["obs"])[:, 0] * (fresh["obs"][:, 0] > 0)).mean()
    found, flattered = (tfrl.ope.estimate(each, logs) for each in (policy, policy.action_probabilities(logs["obs"])))
    assert found.is_cross_fitted and found.dr.low < truth < found.dr.high < found.dr.low + 0.15
    assert flattered.dr.value > found.dr.value and (flattered.dr.low > truth or not settings)
    assert ["this log alone" in each for each in found.warnings] == [True] * ("config" in settings)
    assert same_state(state, policy.get_state()) and not tfrl.ope.estimate(policy, fresh).is_cross_fitted


@pytest.mark.parametrize("has_catalogue", [False, True])
@pytest.mark.parametrize("judged", [300, 1000])
def test_a_stand_in_is_the_bandit_that_never_saw_the_fold(has_catalogue, judged):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(size=1000), "item": rng.choice(list("abcd"), 1000), "prob": 0.25})
    frame["spent"] = rng.normal(frame.age * (frame.item == "a"))
    catalogue = {"item": list("abcd"), "price": [1.0, 2.0, 4.0, 3.0]} if has_catalogue else None
    config = {"compile": "eager", "model": {"lambda_": 3}, "exploration_config": {"type": TS, "alpha": 2}}
    config["reward_range"] = (-2, 2)

    def fitted(*logs):
        policy = tfrl.BanditTFPolicy.from_logs(logs[0], ["age"], "item", "spent", "prob", config, catalogue=catalogue)
        policy.add_items({"item": ["e"], "price": [2.5]}) if has_catalogue else policy.add_arm("e")
        policy.remove_arm("b")
        policy.learn_on_batch(pd.concat(logs[1:]))
        return policy

    is_held = (frame.index % 5 == 0) & (frame.index >= 700)
    view = view_of_target(fitted(frame[:50], frame[50:]), frame[-judged:], True, rng)
    found = view.without(is_held[-judged:])(np.arange(judged), np.zeros((judged, 0), int))
    wanted = fitted(frame[:50], frame[~is_held][50:]).action_probabilities(frame[-judged:])
    # A catalogue's odds are counted on fixed points, which depend on the root that was chosen.
    np.testing.assert_allclose(found, wanted, atol=(tolerance := 0.03 if has_catalogue else 1e-5))
    assert abs(view.probabilities(np.arange(judged), np.zeros((judged, 0), int)) - wanted).max() > 2 * tolerance
    assert not found[:, 1].any()


def test_later_slots_of_a_catalogue_score_each_row_about_once_for_each_slot_above(monkeypatch):
    rng, scored = np.random.default_rng(0), []
    frame = pd.DataFrame({"age": rng.normal(size=600), "item": rng.integers(46, size=600), "prob": 1 / 46})
    frame = frame.assign(click=rng.random(600) < 0.3, slot=np.arange(600) % 3)
    catalogue = {"item": np.arange(46), "price": rng.random(46)}
    policy = tfrl.BanditTFPolicy.from_logs(frame[:300], ["age"], "item", "click", "prob", catalogue=catalogue)
    original = policy.slot_probabilities
    monkeypatch.setattr(policy, "slot_probabilities", lambda *args: scored.append(len(args[1])) or original(*args))
    found = tfrl.ope.estimate(policy, frame[300:], position="slot")
    assert sum(scored) == 2 * 300 and found.dr.low < 0.3 < found.dr.high


@pytest.mark.parametrize("kinds", [20, 300, 3000, 10**5, 10**9])
def test_rows_that_come_again_by_chance_are_not_taken_for_learned_ones(kinds):
    for seed in range(10):
        learned, fresh = np.random.default_rng(seed).integers(kinds, size=(2, 5000))
        (prints := Fingerprints()).add(hash_rows([learned]))
        assert prints.recognises(hash_rows([learned])) and not prints.recognises(hash_rows([fresh]))


class FirstOrBest(tfrl.exploration.Exploration):
    def explore(self, dist, state, seed):
        return tfrl.exploration.Draw(
            dist.mode() * tf.random.stateless_uniform(tf.shape(dist.mode()), seed, 0, 2, "int32")
        )


@pytest.mark.parametrize(
    ("name", "exploration", "explore"),
    [("PPO", {}, True), ("PPO", {}, False), ("DQN", {"epsilon": 0.3}, True), ("DQN", {"type": FirstOrBest}, True)],
)
def test_any_discrete_policy_is_judged_as_it_acts(name, exploration, explore):
    rng, config = np.random.default_rng(0), {"seed": 0, "compile": "eager", "exploration_config": exploration}
    policy = getattr(tfrl, f"{name}Policy")(box(2), spaces.Discrete(3, start=1), config)
    x, arms = rng.normal(size=(300, 2)), rng.integers(3, size=300)
    logs = {"obs": x, "actions": arms + 1, "rewards": arms + x[:, 0], "action_prob": np.full(300, 1 / 3)}
    state, found = policy.get_state(), tfrl.ope.estimate(policy, logs, explore=explore)
    assert np.array_equal(state["acting_seeds"], policy.get_state()["acting_seeds"])
    drawn = policy.compute_actions(np.tile(x, (400, 1)), explore=explore)[0].reshape(400, 300)
    expected = tfrl.ope.estimate(np.eye(3)[drawn - 1].mean(0), logs | {"actions": arms})
    assert (found.ips.value, found.dm.value) == pytest.approx((expected.ips.value, expected.dm.value), abs=0.03)


def test_several_choices_at_once_count_as_one_and_a_box_is_refused():
    policy = tfrl.PPOPolicy(box(1), spaces.MultiDiscrete([2, 3]), {"compile": "eager"})
    actions, x = np.array(list(itertools.product(range(2), range(3)))), np.ones((6, 1))
    logs = {"obs": x, "actions": actions, "rewards": np.arange(6), "action_prob": np.full(6, 1 / 6)}
    expected = np.exp(policy.compute_log_likelihoods(actions, x)) @ np.arange(6)
    assert tfrl.ope.estimate(policy, logs).ips.value == pytest.approx(expected, rel=1e-5)
    with pytest.raises(tfrl.DataError, match="needs discrete actions"):
        tfrl.ope.estimate(tfrl.PPOPolicy(box(1), spaces.Box(-1, 1, (2,))), logs)
