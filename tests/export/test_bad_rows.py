"""Values that the live policy would refuse, and answers that are none, in every format."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from loaders import in_cpp_loader, in_session, in_tf2, load_edge

import tfrl

GRAPH = {"compile": "graph", "seed": 0}
EDGES = ["model.onnx", "model.tflite"]
THREE = spaces.Discrete(3)
MASKED = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (1,)), action_mask=spaces.MultiBinary(3))

OBS = spaces.Dict(
    bits=spaces.MultiBinary(2),
    item=spaces.Box(0, 9, (1,), np.int64),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4]), spaces.Box(-5, 5, (), np.float64)]),
    x=spaces.Box(-5, 5, (2,)),
    action_mask=spaces.Box(0, 1, (10,)),
)
ACTIONS = spaces.Dict(
    flags=spaces.MultiBinary(2),
    gear=spaces.Discrete(3, start=-1),
    pair=spaces.MultiDiscrete([2, 3], start=[5, 0]),
    thrust=spaces.Box(10, 20, (2,)),
)
MASK = [0, 0, 0, 0, 1, 0, 1, 0, 1, 1]  # No flag, gear 1, and the pairs (6, 1) and (6, 2).
# Each is a row: (the input, the place in its row, the value, a part of the error).
FAULTS = [
    ("obs_x", 0, np.nan, "NaN or infinity"),
    ("obs_x", 1, -np.inf, "NaN or infinity"),  # The normaliser would clip it.
    ("obs_parts_2", (), 1e200, "too large"),
    ("obs_parts_0", (), 2, "outside Discrete(3, start=-1)"),
    ("obs_parts_0", (), 2**32, "outside Discrete(3, start=-1)"),  # As int32 it would be 0.
    ("obs_parts_1", 0, 2, "outside MultiDiscrete"),
    ("obs_parts_1", 1, -1, "outside MultiDiscrete"),
    ("obs_bits", 1, 2, "outside MultiBinary"),
    ("obs_item", 0, 10, "outside Box"),  # The embedding would fail the whole batch.
    ("obs_action_mask", 2, np.nan, "NaN or infinity"),
    ("state_in_1", 0, np.nan, "state_in holds NaN"),
    ("obs_action_mask", 6, 0, "allows nothing"),  # For the first of the pair alone.
]
BAD = len(FAULTS)


@pytest.fixture(scope="module")
def policy():
    model = {"use_lstm": True, "lstm_cell_size": 2, "fcnet_hiddens": [4], "embeddings": {"item": 2}}
    return tfrl.PPOPolicy(OBS, ACTIONS, GRAPH | {"model": model})


@pytest.fixture(scope="module")
def requests(policy):
    """(a good request; the same with a fault in each row but the last; the live policy's outputs for the good one)."""
    rng, rows = np.random.default_rng(0), BAD + 1
    parts = rng.integers(-1, 2, rows), rng.integers(0, 2, (rows, 2)), rng.normal(size=rows)
    obs = {"bits": np.ones((rows, 2), np.int8), "item": rng.integers(0, 10, (rows, 1)), "parts": parts}
    obs |= {"x": np.float32(rng.normal(size=(rows, 2))), "action_mask": np.float32([MASK] * rows)}
    state = [np.float32(rng.normal(size=(rows, 2))) for _ in policy.get_initial_state()]
    good = {f"obs_{key}": value for key, value in obs.items() if key != "parts"}
    good |= {f"obs_parts_{at}": each for at, each in enumerate(parts)}
    good |= {f"state_in_{at}": each for at, each in enumerate(state)}
    bad = {name: value.copy() for name, value in good.items()}
    for row, (name, place, value, _) in enumerate(FAULTS):
        bad[name][(row, *np.ravel(place).astype(int))] = value
    actions, state, _ = policy.compute_actions(obs, state, explore=False)
    live = {f"actions_{key}": value for key, value in actions.items()}
    return good, bad, live | {f"state_out_{at}": each for at, each in enumerate(state)}


@pytest.fixture(scope="module")
def saved(policy, tmp_path_factory):
    policy.export_model(path := tmp_path_factory.mktemp("saved") / "model")
    return path


def assert_only_the_last_row_is_answered(reply, bad):
    assert reply["valid"].tolist() == [False] * BAD + [True]
    assert not reply["actions_flags"].any() and (reply["actions_thrust"][:BAD] == 15).all()
    kept = bad["state_in_0"][:BAD].copy()
    kept[-2] = 0  # The row whose state is bad starts anew.
    np.testing.assert_array_equal(reply["state_out_0"][:BAD], kept)


@pytest.mark.medium
@pytest.mark.parametrize(
    "serve", [in_tf2, *(pytest.param(each, marks=pytest.mark.slow) for each in (in_session, in_cpp_loader))]
)
def test_a_saved_model_refuses_each_fault_or_marks_its_row(saved, requests, serve):
    _, bad, live = requests
    pairs = [{name: value[[BAD, row]] for name, value in bad.items()} for row in range(BAD)]
    calls = [(name, each) for name in ("serving_default", "explore") for each in pairs]
    *refusals, greedy, drawn = serve({saved: [*calls, ("serving_default_by_row", bad), ("explore_by_row", bad)]})[saved]
    for refusal, (*_, cause) in zip(refusals, FAULTS * 2, strict=True):
        assert isinstance(refusal, str) and cause in refusal and "[Rows:] [1]" in refusal
    for reply in (greedy, drawn):
        assert_only_the_last_row_is_answered(reply, bad)
        assert reply["actions_gear"].tolist() == [-2] * BAD + [1] and (reply["actions_pair"][:BAD] == -1).all()
    assert np.isneginf(drawn["action_logp"]).tolist() == [True] * BAD + [False]
    for name, value in live.items():
        np.testing.assert_allclose(greedy[name][BAD], value[BAD], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", EDGES)
def test_onnx_and_litert_mark_each_fault_and_give_no_masked_action(policy, requests, tmp_path, name):
    _, bad, live = requests
    policy.export_model(tmp_path / name)
    reply = load_edge(tmp_path / name)(bad)
    assert_only_the_last_row_is_answered(reply, bad)
    assert (reply["actions_gear"] == 1).all()
    assert reply["actions_pair"][:BAD].tolist() == [[6, 1]] * (BAD - 1) + [[-1, 1]]
    for key, value in live.items():
        np.testing.assert_allclose(reply[key][BAD], value[BAD], atol=1e-5)


def through(function, obs_space=MASKED, action_space=THREE):
    class Module(tfrl.RLModule):
        def forward_inference(self, batch):
            return {"action_dist_inputs": function(batch["obs"]["x"])}

    return tfrl.build_tf_policy("Through", make_model=lambda *_: Module())(obs_space, action_space, GRAPH)


def by_row(policy, path, inputs, signature="serving_default_by_row"):
    policy.export_model(path)
    return load_edge(path)(inputs) if path.suffix else in_tf2({path: [(signature, inputs)]})[path][0]


FORMATS = ["model", *(pytest.param(name, marks=pytest.mark.slow) for name in EDGES)]


@pytest.mark.parametrize("name", FORMATS)
def test_logits_that_overflow_or_sink_below_the_mask_are_no_answer(tmp_path, name):
    policy = through(lambda x: x * [1.0, 2.0, 3.0])
    x = np.float32([[np.nan], [3e38], [-1e20], [-1], [1]])
    inputs = {"obs_x": x, "obs_action_mask": np.int8([[0, 0, 1]] * 4 + [[0, 0, 0]])}
    reply = by_row(policy, tmp_path / name, inputs)
    assert reply["valid"].tolist() == [False, False, False, True, False]
    assert reply["actions"].tolist() == ([-1, -1, -1, 2, -1] if name == "model" else [2, 2, 2, 2, -1])


def test_a_model_may_rule_out_actions_by_minus_infinity_and_need_positive_inputs(tmp_path):
    policy = through(lambda x: tf.math.log(x * [0.0, 1.0, 2.0]))
    inputs = {"obs_x": np.float32([[1], [0], [-1]]), "obs_action_mask": np.ones((3, 3), np.int8)}
    reply = by_row(policy, tmp_path / "model", inputs)
    assert reply["valid"].tolist() == [True, False, False] and reply["actions"].tolist() == [2, -1, -1]


def test_a_request_may_have_no_rows(tmp_path):
    inputs = {"obs_x": np.zeros((0, 1), np.float32), "obs_action_mask": np.zeros((0, 3), np.int8)}
    reply = by_row(through(lambda x: x * [1.0, 2.0, 3.0]), tmp_path / "model", inputs, "serving_default")
    assert reply["actions"].shape == (0,)


def test_a_policy_that_answers_nothing_is_not_exported(tmp_path):
    with pytest.raises(tfrl.CheckpointError, match="For every made-up observation"):
        through(lambda x: x * [np.nan, 1.0, 2.0]).export_model(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_an_overflow_is_no_answer_though_its_action_would_be_clipped(tmp_path):
    policy = through(lambda x: x * [-2.0, 0.0], spaces.Dict(x=MASKED["x"]), spaces.Box(0, 4, (1,)))
    reply = by_row(policy, tmp_path / "model", {"obs_x": np.float32([[3e38], [0.25]])})
    assert reply["valid"].tolist() == [False, True] and reply["actions"].tolist() == [[2], [1]]


@pytest.mark.medium
@pytest.mark.parametrize("kind", ["UpperConfidenceBound", pytest.param("ThompsonSampling", marks=pytest.mark.slow)])
def test_a_bandit_does_not_answer_features_whose_squares_overflow(tmp_path, kind):
    space, rng = spaces.Box(-np.inf, np.inf, (2,), np.float64), np.random.default_rng(0)
    policy = tfrl.BanditTFPolicy(space, THREE, GRAPH | {"exploration_config": {"type": kind}})
    log = {"obs": rng.normal(0, 1e-6, (30, 2)), "actions": np.arange(30) % 3, "rewards": rng.normal(size=30)}
    policy.learn_on_batch(log | {"infos": {"regret": np.zeros(30)}})
    policy.export_model(path := tmp_path / "model")
    inputs = {"obs": np.array([[1e200, 0], [0, 1e-6], [9e149, 9e149]])}
    names = ["serving_default", "scores", "explore", "slate"]
    replies = in_tf2({path: [(name + ending, inputs) for ending in ("", "_by_row") for name in names]})[path]
    assert all("too large" in each for each in replies[:4])
    for reply in replies[4:]:
        assert reply["valid"][:2].tolist() == [False, True]
        assert all(np.isfinite(each[reply["valid"]]).all() for each in reply.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model", *EDGES])
def test_a_bandit_does_not_answer_more_candidates_than_its_floor_allows(tmp_path, name):
    space = spaces.Dict(item=spaces.Box(-9, 9, (3, 2)), action_mask=spaces.MultiBinary(3))
    policy = tfrl.BanditTFPolicy(space, THREE, GRAPH | {"probability_floor": 0.3})
    masks = np.int8([[0, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]])
    reply = by_row(policy, tmp_path / name, {"obs_item": np.ones((3, 4, 2), np.float32), "obs_action_mask": masks})
    assert reply["valid"].tolist() == [True, False, False]
    assert reply["actions"].tolist() == [1, -1 if name == "model" else 0, -1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model", *EDGES])
def test_in_a_tables_column_nan_is_missing_and_infinity_is_bad(tmp_path, name):
    x = np.random.default_rng(0).normal(size=60)
    log = {"x": np.where(x > 1, np.nan, x), "item": 7 + np.arange(60) % 2, "reward": x * (np.arange(60) % 2)}
    policy = tfrl.BanditTFPolicy.from_logs(log, features=["x"], action="item", reward="reward")
    asked = np.array([-1, 0.9, np.nan])
    reply = by_row(policy, tmp_path / name, {"obs_x": np.append(asked, [np.inf, 1e200])})
    assert reply["valid"].tolist() == [True, True, True, False, False]
    live = policy.compute_actions({"x": asked}, explore=False)[0].tolist()
    assert reply["actions"].tolist() == live + [-1 if name == "model" else 7] * 2 and live[:2] == [7, 8]


@pytest.mark.slow
def test_a_saved_model_that_a_user_converts_keeps_its_checks(tmp_path):
    through(lambda x: x * [1.0, 2.0, 3.0]).export_model(tmp_path / "model")
    inputs = {"obs_x": np.float32([[np.nan], [1]]), "obs_action_mask": np.int8([[0, 0, 1], [1, 1, 0]])}
    for key in ("serving_default", "serving_default_by_row"):
        converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "model"), signature_keys=[key])
        (tmp_path / "own.tflite").write_bytes(converter.convert())
        reply = load_edge(tmp_path / "own.tflite")(inputs)
        assert reply["actions"].tolist() == [-1, 1]
    assert reply["valid"].tolist() == [False, True]


@pytest.mark.parametrize("name", FORMATS)
def test_keys_that_would_share_a_name_are_told_apart_by_their_places(tmp_path, name):
    keys, number = ["T", "t", "温度", "速度"], spaces.Box(-9, 9, (1,))

    class Echo(tfrl.RLModule):
        def forward_inference(self, batch):
            parts = [part for key in keys for part in (batch["obs"][key], batch["obs"][key])]
            return {"action_dist_inputs": keras.ops.concatenate(parts, 1) / 9}

    space = spaces.Dict(dict.fromkeys(keys, number))
    policy = tfrl.build_tf_policy("Echo", make_model=lambda *_: Echo())(space, space, GRAPH)
    endings = ["T_0", "t_1", "___2", "___3"]
    reply = by_row(policy, tmp_path / name, {f"obs_{each}": np.float32([[at]]) for at, each in enumerate(endings)})
    assert [reply[f"actions_{each}"].item() for each in ("T", "t", *endings[2:])] == pytest.approx([0, 1, 2, 3])
