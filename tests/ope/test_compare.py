"""`ope.compare` on logs whose true gains are known."""

import numpy as np
import pandas as pd
import pytest

import tfrl
from tfrl.ope import compare, estimate, fitted_q


def tanks(seed=0, count=60, days=30):
    """Pumping costs 1 a litre, and sells for 2 on the next day. Each tank has a large income of its own."""
    rng = np.random.default_rng(seed)
    litres, income = rng.normal(100, 20, (count, days + 1)), rng.normal(5000, 300, (count, 1))
    table = {"tank": np.arange(count)[:, None], "day": np.arange(days), "level": litres[:, :-1], "income": income}
    table |= {
        "litres": litres[:, 1:],
        "profit": income + 2 * litres[:, :-1] - litres[:, 1:] + rng.normal(0, 20, (count, days)),
    }
    frame = pd.DataFrame({name: np.broadcast_to(each, (count, days)).ravel() for name, each in table.items()})
    return tfrl.Dataset.from_table(frame, ["level", "income"], "litres", "profit", episode="tank", time="day")


def pump(litres):
    return lambda obs: litres + 0 * obs["level"]


@pytest.mark.slow
def test_a_gain_is_clear_though_the_values_intervals_overlap():
    data, settings = tanks(), {"gamma": 1.0, "horizon": 11, "steps": 300}
    policies = {"more": pump(115), "less": pump(85), "far": pump(900), "rule": pump(100)}
    found = compare(policies, data, baseline="rule", **settings)
    for name, litres in (("more", 15), ("less", -15), ("far", 800)):
        assert found[name].low < litres * (2 * 10 - 11) < found[name].high
    assert found["more"].low > 0 > found["less"].high and found["far"].low < 0
    assert found.estimates["more"].low < found.estimates["rule"].high
    assert found.estimates["rule"].value == fitted_q(policies["rule"], data, **settings).value
    verdicts = [line.split("  ")[-1].strip() for line in str(found).splitlines()[1:5]]
    assert verdicts == ["better", "worse", "the data cannot tell", "the baseline"]
    assert [each[:26] for each in found.warnings] == ["far: The policy leaves the"]


@pytest.mark.slow
def test_the_baseline_is_what_made_the_log_unless_it_is_named():
    found = compare({"more": pump(115)}, tanks(), 0.9, steps=300)
    assert (list(found), found.baseline) == (["more", "logged"], "logged")
    assert 0 < found["more"].low < 15 * (0.9 * 2 - 1) / (1 - 0.9) < found["more"].high


def clicks(seed, count=4000):
    """Arm 1 earns 1 more than arm 0 where x is positive, and 1 less elsewhere. Most of a reward is the day's luck."""
    rng = np.random.default_rng(seed)
    x, luck, arms = rng.normal(size=count), rng.normal(size=count), (rng.random(count) < 0.3).astype(int)
    rewards = arms * np.sign(x) + 9 * luck + rng.normal(size=count)
    return {"obs": np.stack([x, luck], 1), "actions": arms, "rewards": rewards, "action_prob": np.where(arms, 0.3, 0.7)}


def test_the_gains_of_single_decisions_hold_the_truth_and_none_is_claimed_that_is_not_there():
    rules = {"good": lambda obs: obs[:, 0] > 0, "no better": lambda obs: np.ones(len(obs), int)}
    found = [compare(rules, clicks(seed, 2000)) for seed in range(60)]
    assert sum(each["good"].low < 0.5 < each["good"].high for each in found) >= 55
    assert sum(each["good"].low > 0 for each in found) >= 55
    assert sum(each["no better"].low > 0 for each in found) <= 3


@pytest.mark.medium
def test_a_bandit_from_a_table_is_compared_with_a_function_of_its_columns():
    def table(log):
        columns = {"x": log["obs"][:, 0], "luck": log["obs"][:, 1], "item": np.array(["hat", "bag"])[log["actions"]]}
        return pd.DataFrame(columns | {"earned": log["rewards"], "chance": log["action_prob"]})

    bandit = tfrl.BanditTFPolicy.from_logs(table(clicks(0)), ["x", "luck"], "item", "earned", "chance", {"seed": 0})
    log, policies = table(clicks(1)), {"bandit": bandit, "hats": lambda obs: ["hat"] * len(obs["x"])}
    found = compare(policies, log, baseline="hats")
    assert found.estimates["bandit"] == estimate(bandit, log).dr
    assert found["bandit"].value == pytest.approx(found.estimates["bandit"].value - found.estimates["hats"].value)
    assert 0 < found["bandit"].low < 0.5 < found["bandit"].high
    assert found.estimates["hats"].low < 0 < found.estimates["hats"].high


def test_a_function_that_was_written_for_one_row_is_told_so():
    with pytest.raises(ValueError, match="gets many observations at once"):
        compare({"refill": lambda obs: 120 if obs["level"] < 90 else 80}, tanks(), gamma=0.9, steps=1)


@pytest.mark.parametrize(
    ("policies", "settings", "message"),
    [
        ([len], {}, "dict by name"),
        ({"rule": len}, {"baseline": "rul"}, "Did you mean 'rule'"),
        ({"logged": len}, {}, "Rename"),
        ({"rule": "path"}, {}, "tfrl.Policy"),
        ({"rule": len}, {"horizon": 5}, "horizon"),
        ({"rule": lambda obs: np.full(len(obs), 2)}, {}, "only the arms 0 to 1"),
        ({"rule": lambda obs: [0]}, {}, "one action for each row"),
    ],
)
def test_refusals(policies, settings, message):
    with pytest.raises(tfrl.TfrlError, match=message):
        compare(policies, clicks(0, 50), **settings)


def test_a_rule_may_give_several_quantities_by_name():
    rng = np.random.default_rng(0)
    table = {"level": rng.random(200), "acid": rng.random(200), "salt": 9 * rng.random(200), "eur": rng.random(200)}
    data = tfrl.Dataset.from_table(table, ["level"], ["acid", "salt"], "eur")

    def value(form):
        return fitted_q(lambda obs: form({"salt": 9 * obs["level"], "acid": obs["level"]}), data, 0.5, steps=10).value

    assert value(dict) == value(pd.DataFrame) == value(lambda named: np.stack([named["acid"], named["salt"]], 1))
