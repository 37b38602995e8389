"""What a server meets: requests of the wrong shape, and requests that it merged into one batch."""

import numpy as np
import pytest
from gymnasium import spaces
from loaders import in_cpp_loader, in_session, in_tf2

import tfrl

pytestmark = pytest.mark.parametrize("serve", [in_tf2, in_session, in_cpp_loader])

SMALL = {"compile": "graph", "normalize_observations": True, "model": {"fcnet_hiddens": [4]}}
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def ones(*shape):
    return np.ones(shape, np.int8)


def fitted_bandit(space, arms, obs):
    policy = tfrl.BanditTFPolicy(space, arms, {"exploration_config": {"type": "ThompsonSampling"}})
    actions = arms.start + RNG.integers(arms.n, size=30)
    policy.learn_on_batch({"obs": obs, "actions": actions, "rewards": normal(30), "infos": {"regret": np.zeros(30)}})
    return policy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    vector, three, mask = spaces.Box(-9, 9, (4,)), spaces.Discrete(3), spaces.MultiBinary(3)
    masked, items = (
        spaces.Dict(x=vector, action_mask=mask),
        spaces.Dict(item=spaces.Box(-9, 9, (3, 2)), action_mask=mask),
    )
    recurrent = SMALL | {"model": {"use_lstm": True, "lstm_cell_size": 2, "fcnet_hiddens": [4]}}
    policies = {
        "plain": tfrl.DQNPolicy(vector, three, SMALL),
        "recurrent": tfrl.PPOPolicy(masked, three, recurrent),
        "arms": fitted_bandit(masked, spaces.Discrete(3, start=-1), {"x": normal(30, 4), "action_mask": ones(30, 3)}),
        "items": fitted_bandit(items, three, {"item": normal(30, 3, 2), "action_mask": ones(30, 3)}),
    }
    folder = tmp_path_factory.mktemp("models")
    for name, policy in policies.items():
        policy.export_model(folder / name)
    return folder


def request(model, rows):
    masked = {"obs_x": normal(rows, 4), "obs_action_mask": ones(rows, 3)}
    return {
        "plain": {"obs": normal(rows, 4)},
        "recurrent": masked | {f"state_in_{index}": normal(rows, 2) for index in range(4)},
        "arms": masked,
        "items": {"obs_item": normal(rows, 5, 2), "obs_action_mask": ones(rows, 5)},
    }[model]


NAMES = [name + ending for name in ("serving_default", "explore", "scores", "slate") for ending in ("", "_by_row")]
SIGNATURES = {"plain": NAMES[:6], "recurrent": NAMES[:4], "arms": NAMES, "items": NAMES}


@pytest.mark.medium
@pytest.mark.parametrize("model", SIGNATURES)
def test_an_input_of_the_wrong_shape_is_refused_by_name(folder, serve, model):
    good, wrong = request(model, 3), []
    for key, value in good.items():
        shapes = [value[..., :1], value[0], value[:, None], *([value[:1]] if len(good) > 1 else [])]
        wrong += [(key, good | {key: each}) for each in shapes]
    calls = [(name, inputs) for name in SIGNATURES[model] for inputs in (good, *(inputs for _, inputs in wrong))]
    replies = iter(serve({folder / model: calls})[folder / model])
    for name in SIGNATURES[model]:
        assert isinstance(next(replies), dict)
        for key, inputs in wrong:
            reply = next(replies)
            assert isinstance(reply, str) and key in reply, (name, key, inputs[key].shape, reply)


@pytest.mark.medium
@pytest.mark.parametrize("model", SIGNATURES)
def test_merged_requests_get_the_answers_that_each_would_alone(folder, serve, model):
    parts = [request(model, rows) for rows in (1, 3)]
    calls = [(name, parts) for name in SIGNATURES[model]]
    if model == "recurrent":
        calls.append(("initial_state_by_row", [{"rows": np.zeros(rows, np.int32)} for rows in (1, 3)]))
    calls = [
        (name, inputs)
        for name, (first, second) in calls
        for inputs in (first, second, {key: np.concatenate([first[key], second[key]]) for key in first})
    ]
    replies = serve({folder / model: calls})[folder / model]
    for (name, _), first, second, merged in zip(calls[::3], replies[::3], replies[1::3], replies[2::3], strict=True):
        for key, value in merged.items():
            assert (len(first[key]), len(second[key]), len(value)) == (1, 3, 4)
            if not (name.startswith(("explore", "slate")) and key.startswith("action")):
                np.testing.assert_allclose(value, np.concatenate([first[key], second[key]]), atol=1e-6)


@pytest.mark.medium
@pytest.mark.parametrize(("model", "key", "no_arm"), [("arms", "obs_x", -2), ("items", "obs_item", -1)])
def test_a_bad_row_costs_a_bandits_other_rows_nothing(folder, serve, model, key, no_arm):
    good = request(model, 5)
    good["obs_action_mask"][4, 1:] = 0
    bad = {name: value.copy() for name, value in good.items()}
    bad[key][1, 0], bad[key][2, 0], bad["obs_action_mask"][3] = np.nan, np.inf, 0
    names = ("serving_default", "scores", "explore")
    calls = [call for name in names for call in ((name, good), (name, bad), (f"{name}_by_row", bad))]
    replies = serve({folder / model: calls})[folder / model]
    (greedy, scores, _), refusals, by_row = replies[::3], replies[1::3], replies[2::3]
    valid = np.array([True, False, False, False, True])
    assert all("NaN or infinity" in each or "no candidates" in each for each in refusals)
    assert all(each["valid"].tolist() == valid.tolist() for each in by_row)
    np.testing.assert_array_equal(by_row[0]["actions"], np.where(valid, greedy["actions"], no_arm))
    np.testing.assert_allclose(by_row[1]["scores"], np.where(valid[:, None], scores["scores"], 0))
    drawn = by_row[2]
    assert drawn["actions"][0] > no_arm and drawn["actions"][1:].tolist() == [no_arm] * 3 + [no_arm + 1]
    assert drawn["action_prob"][0] > 0 and drawn["action_prob"][1:].tolist() == pytest.approx([0, 0, 0, 1])
    np.testing.assert_allclose(np.exp(drawn["action_logp"]), drawn["action_prob"])
