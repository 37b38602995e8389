"""What a service asks of a bandit: probabilities, masks, candidates, new arms, bad input and threads."""

import concurrent.futures
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from bandit_support import TS, UCB, after_99_rewards, bandit, box, learn, quiet, same_state
from gymnasium import spaces

import tfrl

pytestmark = quiet
KINDS = [(UCB, {}), (TS, {}), ("EpsilonGreedy", {"epsilon": 0.5}), ("Greedy", {"random_timesteps": 5})]
MASKED = spaces.Dict({"x": box(2), "action_mask": spaces.MultiBinary(3)})
ITEMS = spaces.Dict({"item": box(2, 2), "user": box(2)})


def in_tf1_loader(path, signature, **inputs):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        found = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def[signature]
        feed = {found.inputs[name].name: value for name, value in inputs.items()}
        return session.run({name: output.name for name, output in found.outputs.items()}, feed)


@pytest.mark.medium
def test_thompson_reports_its_true_probability_live_restored_and_exported(tmp_path):
    policy, obs = after_99_rewards(TS), np.ones((20_000, 1))
    policy.save(tmp_path / "saved")
    policy.export_model(tmp_path / "export")
    served = in_tf1_loader(tmp_path / "export", "explore", obs=obs)
    results = [each.compute_actions(obs) for each in (policy, tfrl.load_policy(tmp_path / "saved"))]
    for actions, _, extra in [*results, (served["actions"], [], served)]:
        assert (actions == 0).mean() == pytest.approx(0.838, abs=0.015)
        np.testing.assert_allclose(extra["action_prob"], np.where(actions, 0.16229, 0.83771), atol=1e-4)
    np.testing.assert_allclose(np.exp(policy.compute_log_likelihoods([0, 1], obs[:2])), [0.8377, 0.1623], atol=1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
        in_tf1_loader(tmp_path / "export", "serving_default", obs=[[np.nan]])


def test_epsilon_greedy_reports_the_same_probability_however_the_best_arm_came_up():
    policy = bandit(box(1), 5, "EpsilonGreedy", epsilon=0.2)
    learn(policy, [[1], [1]], [3, 0], [1, 0])
    actions, _, extra = policy.compute_actions(np.ones((10_000, 1)))
    np.testing.assert_allclose(extra["action_prob"], np.where(actions == 3, 0.84, 0.04), rtol=1e-6)
    np.testing.assert_allclose(np.bincount(actions) / 10_000, [0.04, 0.04, 0.04, 0.84, 0.04], atol=0.015)


@pytest.mark.parametrize(("kind", "settings"), KINDS)
def test_masks_and_the_floor(kind, settings):
    policy = bandit(MASKED, 3, kind, floor=0.1, **settings)
    # Far below the logit that masks actions elsewhere.
    learn(policy, {"x": np.ones((90, 2)), "action_mask": np.ones((90, 3))}, [0, 1, 2] * 30, [0, -2e12, -1e12] * 30)
    obs = {"x": np.ones((4000, 2)), "action_mask": np.tile([0, 1, 1], (4000, 1))}
    probs, (actions, _, extra) = policy.action_probabilities(obs)[0], policy.compute_actions(obs)
    assert probs[0] == 0 and probs[1:].min() >= 0.1 and probs.sum() == pytest.approx(1)
    assert kind != UCB or probs.tolist() == pytest.approx([0, 0.1, 0.9])
    np.testing.assert_allclose(extra["action_prob"], probs[actions])
    np.testing.assert_allclose(np.bincount(actions) / 4000, probs, atol=0.03)
    assert (policy.compute_actions(obs, explore=False)[0] == 2).all()
    assert policy.top_k(obs, 2)[0].tolist() == [2, 1]
    with pytest.raises(tfrl.DataError, match="only 2 candidates in row 0"):
        policy.top_k(obs, 3)


@pytest.mark.parametrize(("kind", "settings"), KINDS)
def test_shorter_lists_are_padded_and_padding_is_never_chosen(kind, settings):
    policy = bandit(ITEMS, 2, kind, **settings)
    rows = [{"item": [[1, 1]] * count, "user": [1, 0]} for count in (1, 5, 3)] * 20
    learn(policy, rows, [0, 4, 2] * 20, [-5] * 60)  # The padding, all zeros, now looks best.
    probs = policy.action_probabilities(rows)
    assert probs.shape == (60, 5) and not probs[0, 1:].any() and not probs[2, 3:].any()
    assert (policy.compute_actions(rows)[0] < [1, 5, 3] * 20).all()
    with pytest.raises(tfrl.DataError, match="actions has 3 in row 2.*padding"):
        learn(policy, rows[:3], [0, 0, 3], [1, 1, 1])
    with pytest.raises(tfrl.DataError, match=r"obs\['item'\] has no candidates in row 1"):
        policy.scores({"item": [[[1, 1]], []], "user": np.ones((2, 2))})


@pytest.mark.medium
def test_users_with_opposite_tastes_get_their_own_item_among_any_number(tmp_path):
    rng = np.random.default_rng(0)
    policy = bandit(spaces.Dict({**ITEMS.spaces, "action_mask": spaces.MultiBinary(2)}), 2, TS, compile="auto")
    kinds, arms = rng.integers(2, size=(2, 200))
    learn(policy, {"item": np.tile(np.eye(2), (200, 1, 1)), "user": np.eye(2)[kinds]}, arms, kinds == arms)
    policy.export_model(tmp_path / "export")
    serve = (loaded := tf.saved_model.load(tmp_path / "export")).signatures
    for count in (3, 9, 40):
        items = np.tile(np.vstack([np.full((count - 3, 2), 0.5), np.eye(2), [9, -9]]), (2, 1, 1))
        obs = {"item": items, "user": np.eye(2), "action_mask": np.tile(np.arange(count) < count - 1, (2, 1))}
        inputs = {"obs_item": items, "obs_user": np.eye(2), "obs_action_mask": obs["action_mask"].astype(np.int8)}
        best = [count - 3, count - 2]
        assert policy.compute_actions(obs, explore=False)[0].tolist() == best
        assert serve["serving_default"](**inputs)["actions"].numpy().tolist() == best
        np.testing.assert_allclose(serve["scores"](**inputs)["scores"], policy.scores(obs))
        drawn = serve["explore"](**inputs)
        np.testing.assert_allclose(drawn["action_prob"], policy.action_probabilities(obs)[[0, 1], drawn["actions"]])
    assert len(policy._Bandit__calls._functions) <= 5  # Not one for each number of items.
    del loaded


@pytest.mark.medium
def test_a_new_arm_starts_from_the_prior_and_survives_everything(tmp_path):
    policy = bandit(MASKED, 3, model={"lambda_": 4, "intercept": False}, alpha=1, compile="auto")
    replica = bandit(MASKED, 3, model={"lambda_": 4, "intercept": False}, alpha=1)
    obs = {"x": [[3, 4]], "action_mask": [[1, 1, 1]]}
    learn(policy, obs, [1], [-2])
    before = policy.compute_actions(obs)[2]["action_dist_inputs"][0]
    assert policy.add_arm() == 3 and policy.action_space == spaces.Discrete(4)
    obs["action_mask"] = [[0, 0, 0, 1]]
    actions, _, extra = policy.compute_actions(obs)
    np.testing.assert_allclose(extra["action_dist_inputs"][0], [*before, 2.5])
    learn(policy, obs, actions, [29])
    policy.save(tmp_path / "saved")
    policy.export_model(tmp_path / "export")
    replica.set_weights(policy.get_weights())
    served = in_tf1_loader(tmp_path / "export", "scores", obs_x=obs["x"], obs_action_mask=obs["action_mask"])
    for scores in (served["scores"], replica.scores(obs), tfrl.load_policy(tmp_path / "saved").scores(obs)):
        np.testing.assert_allclose(scores, [[0, -50 / 29, 0, 25]])
    with pytest.raises(tfrl.CheckpointError, match="lambda_=4"):
        bandit(MASKED, 3, model={"intercept": False}).set_weights(policy.get_weights())


def test_regret_accumulates_or_its_absence_warns_once():
    policy, columns = bandit(box(1), 2), ([[1], [2]], [0, 1], [1, 0])
    learn(policy, *columns, infos=[{"regret": 0.5}, {"regret": 2}])
    (restored := bandit(box(1), 2)).set_state(policy.get_state())
    stats = learn(restored, *columns, infos={"regret": [1, 0]})["learner_stats"]
    assert stats["cumulative_regret"] == 3.5 and stats["update_latency"] > 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [learn(policy, *columns) for _ in range(3)]
    assert sum("regret" in str(each.message) for each in caught) == 1
    assert "cumulative_regret" not in results[0]["learner_stats"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": [[1, 2], [np.nan, 0]]}, "obs has nan in row 1"),
        ({"obs": [[1, 2], [3]]}, "obs is ragged: row 1"),
        ({"rewards": [1, np.inf]}, "rewards has inf in row 1"),
        ({"rewards": [1]}, "rewards has 1"),
        ({"actions": [0, 2]}, "actions has 2 in row 1"),
        ({"actions": [0, 0.5]}, "actions has 0.5 in row 1"),
        ({"action_prob": [1, 0]}, "action_prob has 0.0 in row 1"),
        ({"action_prob": [1.5, 1]}, "action_prob has 1.5 in row 0"),
        ({"weights": [1, -1]}, "weights has -1.0 in row 1"),
        ({"infos": [{"regret": 0}, {"regret": np.nan}]}, "regret.* in row 1"),
        ({"obs": [[1, 2], [1e200, 0]]}, "overflowed"),
        ({"obs": [[1e200, 0]], "actions": [0], "rewards": [1]}, "overflowed"),
        ({"rewards": [1, 1e200]}, "overflowed"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    policy, good = bandit(box(2), 2), {"obs": [[1, 2], [3, 4]], "actions": [0, 1], "rewards": [1, 0]}
    before = policy.get_state()
    with pytest.raises(tfrl.TfrlError, match=message):
        policy.learn_on_batch(good | change)
    assert same_state(before, policy.get_state())


@pytest.mark.parametrize("kind", [UCB, TS])
@pytest.mark.parametrize("has_items", [False, True])
def test_a_score_that_overflows_never_becomes_arm_0(kind, has_items):
    obs = {"item": np.full((1, 2, 2), 1e300), "user": np.full((1, 2), 1e300)} if has_items else [[1e300, 1e300]]
    with pytest.raises(tfrl.NonFiniteError, match="row 0"):
        bandit(ITEMS if has_items else box(2), 2, kind).compute_actions(obs)


def test_what_cannot_work_is_refused_up_front():
    with pytest.raises(tfrl.UnsupportedSpaceError, match="MultiDiscreteToDiscreteActionWrapper"):
        tfrl.BanditTFPolicy(box(2), spaces.MultiDiscrete([2, 2]))
    with pytest.raises(tfrl.ConfigError, match="lambda_ must be above 0"):
        bandit(box(2), 2, model={"lambda_": 0})
    with pytest.raises(tfrl.ConfigError, match="8,000.2 GB"):
        bandit(box(100_000), 100)
    with pytest.raises(tfrl.ConfigError, match="alpha must be at least 0"):
        bandit(box(2), 2, alpha=-1)
    with pytest.raises(tfrl.ConfigError, match="cannot explore by StochasticSampling"):
        bandit(box(2), 2, "StochasticSampling")
    with pytest.raises(tfrl.ConfigError, match="at most 0.25"):
        bandit(box(2), 4, floor=0.3)
    with pytest.raises(tfrl.ConfigError, match="no use for lr"):
        tfrl.LinUCBConfig(lr=0.1)


def test_pandas_columns_and_categories():
    frame = pd.DataFrame({"kind": [1, 2, 1], "arm": [0, 1, 0], "click": [True, False, True]}, index=[7, 3, 5])
    policy = bandit(spaces.Discrete(2, start=1), 2, model={"intercept": False})
    policy.learn_on_batch({"obs": frame.kind, "actions": frame.arm, "rewards": frame.click})
    np.testing.assert_allclose(policy.scores(frame.kind[:2]), [[2 / 3, 0], [0, 0]])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_table_fills_a_box_by_the_names_of_the_first(is_nested, tmp_path):
    def obs(values):
        return {"x": values, "action_mask": np.ones((*values.shape[:-1], 3))} if is_nested else values

    rng, policy = np.random.default_rng(0), bandit(MASKED if is_nested else box(2), 3)
    frame = pd.DataFrame(rng.normal(size=(30, 2)), columns=["kg", "euros"])
    with pytest.raises(tfrl.DataError, match="has 3 columns, but needs 2"):
        policy.scores(obs(frame.assign(spare=0)))
    policy.learn_on_batch({"obs": obs(frame), "actions": np.arange(30) % 3, "rewards": frame.kg})
    policy.save(tmp_path)
    wanted, swapped = policy.scores(obs(frame.to_numpy())), frame.assign(spare=0)[["spare", "euros", "kg"]]
    for each in (policy, tfrl.load_policy(tmp_path)):
        np.testing.assert_array_equal(each.scores(obs(swapped)), wanted)
        np.testing.assert_array_equal(each.scores(obs(pd.DataFrame(frame.to_numpy()))), wanted)
        extra = each.compute_single_action(obs(swapped.iloc[0]), explore=False)[2]
        np.testing.assert_allclose(extra["action_dist_inputs"], wanted[0])
        with pytest.raises(tfrl.DataError, match="no column 'kg'"):
            each.scores(obs(frame.rename(columns={"kg": "lb"})))


@pytest.mark.medium
def test_threads_never_see_a_half_made_update():
    """After n updates every arm's bound is n / (1 + n) + 3 / sqrt(1 + n). A mix of two states gives no such number."""
    arms, size, updates = 20, 40, 60
    policy = bandit(box(size), arms, model={"intercept": False}, alpha=3, compile="auto")
    x, done = np.eye(size)[[0] * arms], threading.Event()
    whole = np.array([n / (1 + n) + 3 / (1 + n) ** 0.5 for n in range(updates + 1)])

    def serve(rows):
        seen = set()
        while not done.is_set():
            bounds = policy.compute_actions(x[:rows])[2]["action_dist_inputs"]
            seen.add(n := abs(whole - bounds[0, 0]).argmin())
            np.testing.assert_allclose(bounds, whole[n], rtol=1e-9)
            weights = policy.get_weights()
            np.testing.assert_allclose(weights["model/0"][:, 0, 0] ** 2 + weights["model/1"][:, 0], 1, rtol=1e-9)
        return seen

    with concurrent.futures.ThreadPoolExecutor() as pool:
        readers = [pool.submit(serve, rows) for rows in (1, 5, 5)]
        try:
            for _ in range(updates):
                learn(policy, x, np.arange(arms), np.ones(arms))
        finally:
            done.set()
    assert len(set.union(*(reader.result() for reader in readers))) > 3


def test_a_hook_may_set_attributes_of_any_ordinary_name():
    def set_attributes(policy, obs_space, action_space, config):
        for name in ("_lock", "_calls", "_regression", "_regret", "_update", "_answer", "_resize", "_write"):
            setattr(policy, name, "mine")

    policy_class = tfrl.BanditTFPolicy.with_updates(before_loss_init=set_attributes)
    policy = policy_class(box(1), spaces.Discrete(2), {"compile": "eager"})
    learn(policy, [[1], [1]], [0, 1], [0, 1])
    policy.set_state(policy.get_state())
    assert policy.top_k([[1]], 1).tolist() == [[1]] and policy.add_arm() == 2
