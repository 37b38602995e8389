"""Off-policy estimates: their arithmetic, their coverage, and their honesty where logs are thin."""

import numpy as np
import pytest
from bandit_support import TS, bandit, box, learn, quiet
from gymnasium import spaces

import tfrl

NAMES = ("ips", "snips", "dm", "dr")


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def simulate(rng, rows, sharpness, offset):
    """(the target's probabilities, logs, each row's true value). Clicks are not linear in the features."""
    x = rng.normal(size=(rows, 2))
    tastes = np.column_stack([x[:, 0], -x[:, 0], x[:, 1] ** 2 - 1, np.sin(3 * x[:, 1])])
    means, logging, target = 1 / (1 + np.exp(offset - tastes)), softmax(-sharpness * np.tanh(tastes)), softmax(tastes)
    arms, each = (logging.cumsum(1) > rng.random((rows, 1))).argmax(1), np.arange(rows)
    logs = {"obs": x, "actions": arms, "rewards": rng.random(rows) < means[each, arms]}
    return target, logs | {"action_prob": logging[each, arms]}, (target * means).sum(1)


def test_arithmetic_and_table():
    logs = {"obs": [[0], [1], [2], [3]], "actions": [0, 1, 0, 1], "rewards": [1, 0, 0, 2]}
    result = tfrl.ope.estimate([[0.5, 0.5]] * 4, logs | {"action_prob": [0.5, 0.25, 1, 0.125]})  # Weights 1, 2, 0.5, 4.
    assert (result.ips.value, result.snips.value) == pytest.approx((9 / 4, 9 / 7.5))
    assert result.effective_sample_size == pytest.approx(7.5**2 / 21.25)
    assert str(result).splitlines()[1].split()[:2] == ["IPS", "2.25"] and "Warning: The effective" in str(result)


@pytest.mark.parametrize(
    ("rows", "sharpness", "offset", "widest"), [(1000, 0, 0, 0.13), (400, 2, 0, 0.9), (400, 1, 5, 0.3)]
)
def test_intervals_cover_the_truth(rows, sharpness, offset, widest):
    rng = np.random.default_rng(0)
    truth = simulate(rng, 200_000, sharpness, offset)[2].mean()
    results = [tfrl.ope.estimate(*simulate(rng, rows, sharpness, offset)[:2]) for _ in range(150)]
    for name in NAMES:
        low, high = np.array([(getattr(each, name).low, getattr(each, name).high) for each in results]).T
        assert ((low <= truth) & (truth <= high)).mean() >= 0.9, name
        assert np.median(high - low) < widest, name
    assert sharpness or not any(each.warnings for each in results)


@pytest.mark.parametrize("rewards", [[0, 1] * 100, [0] * 200])
@pytest.mark.parametrize("target", [[1, 0, 0], [0, 0, 1]])
def test_no_false_certainty_when_no_rewarded_row_matches(target, rewards):
    logs = {"obs": np.zeros((200, 1)), "actions": [0, 1] * 100, "rewards": rewards, "action_prob": [0.5] * 200}
    result = tfrl.ope.estimate([target] * 200, logs)
    assert result.ips.value == 0 and any("No rewarded row" in warning for warning in result.warnings)
    # Arm 0 failed 100 times; arm 2 was never tried, and could pay anything.
    assert all(getattr(result, name).high > (0.99 if target[2] else 0.025) for name in NAMES)


def test_the_reward_model_is_cross_fitted():
    """With nearly as many features as rows, a model that saw its own rows would predict their pure noise."""
    rng = np.random.default_rng(0)
    arms, noise = rng.integers(2, size=200), rng.normal(size=200)
    logs = {"obs": rng.normal(size=(200, 90)), "actions": arms, "rewards": noise, "action_prob": [0.5] * 200}
    assert abs(tfrl.ope.estimate(np.eye(2)[np.where(noise > 0, arms, 1 - arms)], logs).dm.value) < 0.15


@quiet
@pytest.mark.parametrize("has_items", [False, True])
def test_a_policy_is_judged_as_its_probabilities_and_the_model_narrows_the_interval(has_items):
    rng = np.random.default_rng(0)
    user, items = rng.normal(size=(1000, 2)), rng.normal(size=(1000 if has_items else 1, 3, 2))
    means, arms = (items * user[:, None]).sum(2), rng.integers(3, size=1000)
    obs = {"item": items, "user": user} if has_items else user
    space = spaces.Dict({"item": box(3, 2), "user": box(2)}) if has_items else box(2)
    logs = {"obs": obs, "actions": arms, "rewards": means[np.arange(1000), arms], "action_prob": np.full(1000, 1 / 3)}
    policy = bandit(space, 3, TS, start=5, floor=0.05)
    learn(policy, obs | {"user": 2 * user} if has_items else 2 * user, arms + 5, 2 * logs["rewards"])  # Other rows.
    probs, result = policy.action_probabilities(obs), tfrl.ope.estimate(policy, logs | {"actions": arms + 5})
    assert result == tfrl.ope.estimate(probs, logs)
    assert (result.dm.value, result.dr.value) == pytest.approx([(probs * means).sum(1).mean()] * 2, abs=0.01)
    assert result.dr.high - result.dr.low < result.ips.high - result.ips.low


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action_prob": [0.5, 0]}, "action_prob has 0.0 in row 1"),
        ({"rewards": [np.nan, 0]}, "rewards has nan in row 0"),
        ({"obs": [[0], [np.inf]]}, "obs has inf in row 1"),
        ({"obs": [[0]]}, "obs has 1"),
        ({"actions": [0, 2]}, "actions has 2 in row 1"),
        ({"target": [[1, 0], [1, 1]]}, "target has 2.0 in row 1"),
        ({"target": [[1, 0]]}, r"\[2, K\]"),
    ],
)
def test_bad_input_is_named(change, message):
    logs = {
        "target": np.eye(2),
        "obs": [[0], [1]],
        "actions": [0, 1],
        "rewards": [1, 0],
        "action_prob": [1, 1],
    } | change
    with pytest.raises(tfrl.DataError, match=message):
        tfrl.ope.estimate(logs.pop("target"), logs)
