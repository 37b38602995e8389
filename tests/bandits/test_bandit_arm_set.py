"""Arms that come and go: cold starts, trials, removal and late rows."""

import numpy as np
import pytest
import tensorflow as tf
from bandit_support import TS, UCB, bandit, box, learn, quiet, same_state
from gymnasium import spaces

import tfrl
from tfrl.graph.compilation import Compiler

pytestmark = quiet
slow = pytest.mark.slow
MASKED = spaces.Dict({"x": box(2), "action_mask": spaces.MultiBinary(3)})


@slow
@pytest.mark.parametrize("kind", [UCB, TS])
def test_new_arms_start_from_their_peers_share_traffic_and_are_found_if_best(kind):
    rng, policy = np.random.default_rng(0), bandit(box(5), 10, kind)
    rates = np.r_[np.full(11, 0.005), 0.02]

    def day(rows, arms=None):
        x = rng.normal(size=(rows, 5))
        arms = policy.compute_actions(x)[0] if arms is None else arms
        learn(policy, x, arms, rng.random(rows) < rates[arms])
        return x[:500]

    x = day(50_000, rng.integers(10, size=50_000))
    assert [policy.add_arm(), policy.add_arm()] == [10, 11]
    scores, shares = policy.scores(x), policy.action_probabilities(x).mean(0)
    np.testing.assert_allclose(scores[:, 10:], scores[:, :10].mean(1, keepdims=True).repeat(2, 1), atol=1e-4)
    assert shares[10] == pytest.approx(shares[11]) and 1 / 12 - 1e-9 <= shares[10] < 2 / 12
    for _ in range(8):
        day(5000)
    assert policy.action_probabilities(x).mean(0)[11] > 0.6


@slow
def test_a_trial_that_clearly_costs_ends_early():
    rng, policy = np.random.default_rng(0), bandit(box(1), 4)
    learn(policy, np.zeros((40_000, 1)), rng.integers(4, size=40_000), rng.normal(size=40_000))
    policy.add_arm()
    learn(policy, np.zeros((20, 1)), [4] * 20, rng.normal(size=20))
    assert policy.action_probabilities([[0]])[0, 4] >= 0.2
    learn(policy, np.zeros((20, 1)), [4] * 20, rng.normal(-20, size=20))
    assert policy.action_probabilities([[0]])[0, 4] == 0


@slow
@pytest.mark.parametrize("kind", [UCB, TS, "EpsilonGreedy"])
def test_a_removed_arm_is_never_chosen_anywhere_and_nothing_is_renumbered(kind, tmp_path):
    policy, replica = (bandit(box(1), 3, kind, start=5, floor=0.3, compile="graph") for _ in range(2))
    x = np.ones((300, 1))
    learn(policy, x, [5, 6, 7] * 100, [0, 2, 1] * 100)
    before = policy.scores(x)
    assert policy.compute_actions(x, explore=False)[0][0] == replica.compute_actions(x, explore=False)[0][0] + 1 == 6
    policy.remove_arm(6)
    np.testing.assert_array_equal(policy.scores(x), before)
    assert policy.add_arm() == 8  # Three arms still fit the floor.
    learn(policy, x[:1], [6], [2])
    policy.save(tmp_path / "saved")
    replica.set_weights(policy.get_weights())
    for each in (policy, replica, tfrl.load_policy(tmp_path / "saved")):
        assert set(each.compute_actions(x)[0]) == {5, 7, 8} == set(each.top_k(x, 3)[0])
        assert not each.action_probabilities(x)[:, 1].any()
    if kind == UCB:
        policy.export_model(tmp_path / "export")
        serve = (loaded := tf.saved_model.load(tmp_path / "export")).signatures
        assert set(serve["explore"](obs=x)["actions"].numpy()) == {5, 7, 8}
        assert set(serve["slate"](obs=x)["actions"].numpy().flat) == {5, 7, 8, -1}
        del loaded
    with pytest.raises(tfrl.ConfigError, match="4 arms can have at most"):
        policy.add_arm(6)
    policy.remove_arm(8)
    assert policy.add_arm(6) == 6 and policy.compute_actions(x, explore=False)[0][0] == 6


@slow
def test_late_rows_are_learned_across_added_and_removed_arms():
    late, prompt = (bandit(MASKED, 3, alpha=1, config={"half_life": 5}) for _ in range(2))
    rows = [{"x": [1, 2], "action_mask": [0, 1, 0]}, {"x": [3, 1], "action_mask": [1, 1, 1]}]
    newer = {"x": [0, 1], "action_mask": [0, 0, 0, 1]}
    learn(prompt, rows, [1, 2], [1, 5])
    for policy in (late, prompt):
        policy.add_arm()
        policy.remove_arm(1)
    learn(prompt, [newer], [3], [2])
    learn(late, [*rows, newer], [1, 2, 3], [1, 5, 2])
    np.testing.assert_allclose(late.scores([newer]), prompt.scores([newer]))
    state = late.get_state()
    for obs, arm in ((rows[:1], 0), (rows[1:], 3)):
        with pytest.raises(tfrl.DataError, match=f"actions has {arm} in row 0.*action_mask forbids"):
            learn(late, obs, [arm], [1])
    with pytest.raises(tfrl.DataError, match="row 0.*only arms that have been removed"):
        late.compute_actions([{"x": [1, 2], "action_mask": [0, 1, 0, 0]}])
    with pytest.raises(tfrl.DataError, match="9 is not one of the arms"):
        late.remove_arm(9)
    assert same_state(state, late.get_state())
    late.remove_arm(0), late.remove_arm(2)
    with pytest.raises(tfrl.DataError, match="last arm"):
        late.remove_arm(3)


@slow
def test_an_algorithm_trains_and_resumes_without_a_removed_arm(tmp_path):
    with tfrl.LinTS("tfrl/LinearBandit-v0", seed=0, num_envs=20, compile="graph", half_life=100) as algorithm:
        algorithm.learn(20, progress=False)
        algorithm.policy.remove_arm(0)
        assert set(algorithm.env_runner_group.sample(num_steps=200)["actions"]) == {1, 2, 3}
        algorithm.save(tmp_path)
    with tfrl.load(tmp_path) as resumed:
        assert set(resumed.env_runner_group.sample(num_steps=200)["actions"]) == {1, 2, 3}


def test_removing_an_arm_and_restoring_weights_reach_existing_traces():
    policy, x = bandit(box(1), 3, compile="graph"), np.ones((5, 1))
    np.testing.assert_allclose(policy.action_probabilities(x)[0], [1 / 3] * 3)
    for arm, expected in ((0, [0, 0.5, 0.5]), (1, [0, 0, 1])):
        policy.remove_arm(arm)
        np.testing.assert_allclose(policy.action_probabilities(x)[0], expected)
    policy.set_weights(bandit(box(1), 3).get_weights())
    np.testing.assert_allclose(policy.action_probabilities(x)[0], [1 / 3] * 3)


@pytest.mark.parametrize(
    ("kind", "config", "has_catalogue"),
    [
        pytest.param(TS, {}, False, marks=pytest.mark.medium),
        pytest.param(UCB, {"model": {"lambda_": 2}, "half_life": 50}, False, marks=slow),
        pytest.param(TS, {}, True, marks=slow),
    ],
)
def test_most_new_items_need_no_new_trace_and_room_for_more_changes_no_answer(
    kind, config, has_catalogue, monkeypatch, tmp_path
):
    rng, traces, compile_ = np.random.default_rng(0), [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *args: traces.append(None) or compile_(*args))

    def log(items):
        return {"age": rng.normal(size=30), "item": rng.integers(items - 3, items, 30), "click": rng.random(30) < 0.3}

    def fitted(mode):
        catalogue = {"item": [0, 1, 2], "price": [1.0, 5.0, 2.0]} if has_catalogue else None
        settings = config | {"exploration_config": {"type": kind}, "compile": mode}
        return tfrl.BanditTFPolicy.from_logs(first, ["age"], "item", "click", config=settings, catalogue=catalogue)

    def grow(policy, item):
        if has_catalogue:
            policy.add_items({"item": [item], "price": [item % 7.0]})
        policy.learn_on_batch(batches[item] | {"item": np.r_[item, batches[item]["item"][1:]]})

    counts, first, batches = [], log(3), {item: log(item + 1) for item in range(3, 10)}
    policy, replica, tight = fitted("auto"), fitted("auto"), fitted("eager")
    monkeypatch.setattr(tight.codec.arm_set, "capacity_for", lambda arms, _: arms)
    for item in range(3, 9):
        grow(policy, item), grow(tight, item)
        replica.set_weights(policy.get_weights())
        request = {"age": [0.5], "action_mask": [np.arange(item + 1) != 1]}
        for each in (policy, replica):
            np.testing.assert_allclose(each.action_probabilities(request), tight.action_probabilities(request), 0, 1e-5)
        counts.append(len(traces))
    assert counts[-1] == counts[0] > 0
    policy.save(tmp_path / "saved")
    for each in (policy, loaded := tfrl.load_policy(tmp_path / "saved")):
        grow(each, 9)
    assert same_state(policy.get_weights(), loaded.get_weights())
    np.testing.assert_array_equal(policy.action_probabilities(first), loaded.action_probabilities(first))


@slow
@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_a_bandit_with_room_to_grow_converts_with_its_own_arms(format, tmp_path):
    policy, x = bandit(box(2), 2), np.random.default_rng(0).normal(size=(40, 2))
    policy.add_arm()
    learn(policy, x, np.arange(40) % 3, x[:, 0] * (np.arange(40) % 3))
    policy.export_model(tmp_path / "model", format=format)  # It compares its answers with the policy's.
    assert policy.model.ridge.count > policy.scores(x).shape[1] == 3
