"""Exports, judged where they are served: in a process without tfrl, and in the edge runtimes."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from loaders import in_cpp_loader, load_edge

import tfrl
from tfrl import registry
from tfrl.export import edge

pytestmark = pytest.mark.slow

GRAPH = {"compile": "graph", "seed": 0}
VECTOR, THREE, TORQUE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3, start=-1), spaces.Box(10, 20, (2,))
NESTED_OBS = spaces.Dict(
    image=spaces.Box(0, 255, (7, 7, 3), np.uint8),
    parts=spaces.Tuple([THREE, spaces.Box(-5, 5, (2,), np.float64)]),
    action_mask=spaces.MultiBinary(3),
)
NESTED_ACTIONS = spaces.Dict(gear=THREE, thrust=spaces.Box(10, 20, (2,), np.float64))
STEPS = 5


class DropoutLSTM(tfrl.RLModule):
    def __init__(self):
        super().__init__()
        self.dropout, self.cell, self.head = keras.layers.Dropout(0.5), keras.layers.LSTMCell(4), keras.layers.Dense(3)

    def forward_inference(self, batch):
        features, state = self.cell(self.dropout(batch["obs"]), batch["state_in"])
        return {"action_dist_inputs": self.head(features), "state_out": state}

    def get_initial_state(self):
        return [np.full(4, 0.5, np.float32), np.zeros(4, np.float32)]


def custom(make_model, obs_space=VECTOR, action_space=THREE, **config):
    policy_class = tfrl.build_tf_policy("Custom", make_model=lambda *_: make_model())
    return policy_class(obs_space, action_space, GRAPH | config)


def linear(*weights):
    """A model of one input that gives `weights` times it."""
    kernel = keras.initializers.Constant(np.float32([weights]))
    return lambda: keras.Sequential([keras.layers.Dense(len(weights), use_bias=False, kernel_initializer=kernel)])


def shaken(policy):
    """New weights make outputs that are nearly constant, which would match almost anything."""
    rng = np.random.default_rng(0)
    for variable in policy.model.trainable_variables:
        variable.assign(variable + rng.normal(0, 0.2, variable.shape).astype(np.float32))
    return policy


def built_in(name):
    algorithm = getattr(tfrl, name)
    config = algorithm.get_default_config().training(**GRAPH)
    if name.startswith("Lin"):
        policy, rng = algorithm.policy_class(VECTOR, THREE, config), np.random.default_rng(0)
        obs, actions = rng.uniform(-1, 1, (60, 3)), rng.integers(-1, 2, 60)
        policy.learn_on_batch(tfrl.SampleBatch(obs=obs, actions=actions, rewards=obs[np.arange(60), actions]))
        return policy
    action_space = TORQUE if name in ("DDPG", "TD3", "SAC", "FlashSAC", "ApexDDPG") else THREE
    return shaken(algorithm.policy_class(VECTOR, action_space, config.training(model={"fcnet_hiddens": [8]})))


def normalising():
    """Statistics of mean 100 and deviation 10, before a network that halves what it sees."""
    policy = custom(linear(0.5, 0), spaces.Box(0, 200, (1,)), spaces.Box(10, 20, (1,)), normalize_observations=True)
    normalizer = policy.codec.obs_normalizer
    normalizer.observe({"obs": tf.constant([[[90.0], [110.0]]]), "loss_mask": tf.constant([[True, True]])})
    normalizer.commit()
    return policy


def nested():
    model = {"use_lstm": True, "lstm_cell_size": 4, "fcnet_hiddens": [8], "conv_filters": [[2, 3, 2]]}
    return shaken(tfrl.PPOPolicy(NESTED_OBS, NESTED_ACTIONS, GRAPH | {"model": model, "normalize_observations": True}))


def named(name, nest):
    return {"_".join(map(str, (name, *path))): leaf for path, leaf in tree.flatten_with_path(nest)}


def episode(policy, size):
    """(the inputs of each step, without the state; what the live policy gives for them, with the state fed back)."""
    space, inputs, outputs, state = batch_space(policy.observation_space, size), [], [], None
    space.seed(size)
    for step in range(STEPS):
        obs = space.sample()
        if isinstance(obs, dict):
            obs["action_mask"] = np.eye(3, dtype=np.int8)[(step + np.arange(size)) % 3]
        actions, state, _ = policy.compute_actions(obs, state or None, explore=False)
        inputs.append(named("obs", obs))
        outputs.append(named("actions", actions) | named("state_out", state))
    return inputs, outputs


def assert_same(got, expected):
    for step_got, step_expected in zip(got, expected, strict=True):
        assert step_got.keys() == step_expected.keys()
        for name, value in step_expected.items():
            assert (step_got[name].dtype, step_got[name].shape) == (value.dtype, value.shape)
            np.testing.assert_allclose(step_got[name], value, rtol=0, atol=1e-5, err_msg=name)


MAKERS = {name: lambda name=name: built_in(name) for name in registry.ALGORITHMS} | {
    "dropout_lstm": lambda: shaken(custom(DropoutLSTM)),
    "nested": nested,
    "normalising": normalising,
    "uniform": lambda: custom(linear(0, 0), spaces.Box(-1, 1, (1,)), spaces.Discrete(2)),
}


@pytest.fixture(scope="module")
def policies():
    return {name: make() for name, make in MAKERS.items()}


@pytest.fixture(scope="module")
def episodes(policies):
    return {name: [episode(policy, size) for size in (1, 3)] for name, policy in policies.items()}


@pytest.fixture(scope="module")
def folder(policies, tmp_path_factory):
    """Holds a SavedModel of every policy."""
    folder = tmp_path_factory.mktemp("served")
    tf.random.set_seed(7)  # A global seed must not find its way into an export.
    try:
        for name, policy in policies.items():
            policy.export_model(folder / name)
    finally:
        tf.random.set_seed(None)
    return folder


@pytest.fixture(scope="module")
def served(folder, episodes):
    """What one fresh process, which cannot import tfrl, made of every SavedModel."""
    inputs = {name: [steps for steps, _ in runs] for name, runs in episodes.items()}
    inputs["normalising"].append([{"obs": np.float32([[110], [160]])}])
    (folder / "inputs.pickle").write_bytes(pickle.dumps(inputs))
    server = Path(__file__).parents[1] / "support" / "export_server.py"
    done = subprocess.run([sys.executable, server, folder], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "results.pickle").read_bytes())


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("loader", ["tf2", "tf1"])
def test_both_loaders_match_the_live_policy(served, episodes, name, loader):
    for got, (_, expected) in zip(served[name][loader][:2], episodes[name], strict=True):
        assert_same(got, expected)


def test_the_cpp_loader_matches_the_live_policy(policies, episodes, folder):
    calls, expected = {}, {}
    for name, policy in policies.items():
        calls[folder / name], expected[name] = [], []
        for size, (steps, outputs) in zip((1, 3), episodes[name], strict=True):
            state = named("state_in", [np.repeat(part[None], size, 0) for part in policy.get_initial_state()])
            if state:
                calls[folder / name] += [("initial_state", {"batch_size": np.array(size, np.int32)})]
                calls[folder / name] += [("initial_state_by_row", {"rows": np.zeros(size, np.int32)})]
                expected[name] += [state, state]
            for inputs, output in zip(steps, outputs, strict=True):
                calls[folder / name].append(("serving_default", inputs | state))
                state = {key: output[key.replace("_in_", "_out_")] for key in state}
            expected[name] += outputs
        calls[folder / name].append(("explore", inputs | state))
    replies = in_cpp_loader(calls)
    for name, policy in policies.items():
        *greedy, explored = replies[folder / name]
        assert_same(greedy, expected[name])
        for path, leaf in tree.flatten_with_path(batch_space(policy.action_space, 3).sample()):
            assert explored["_".join(("actions", *path))].shape == leaf.shape


@pytest.mark.parametrize("name", MAKERS)
def test_there_is_no_python_op_and_no_xla_attribute(served, name):
    assert "MatMul" in served[name]["ops"] or name.startswith("Lin")
    assert not [op for op in served[name]["ops"] if "PyFunc" in op]
    assert not [attribute for attribute in served[name]["attributes"] if "xla" in attribute.lower()]


def with_by_row(layouts):
    return layouts | {f"{name}_by_row": (inputs, [*outputs, "valid"]) for name, (inputs, outputs) in layouts.items()}


def test_signatures_and_their_tensors_have_the_promised_names(served):
    layouts = {name: result["signatures"] for name, result in served.items()}
    plain = {"serving_default": (["obs"], ["actions"]), "explore": (["obs"], ["action_logp", "action_prob", "actions"])}
    assert layouts["PPO"] == layouts["VPG"] == with_by_row(plain)
    scoring = plain | {"scores": (["obs"], ["scores"])}
    assert layouts["DQN"] == layouts["ApexDQN"] == with_by_row(scoring)
    scoring["slate"] = (["obs"], ["action_prob", "actions"])
    assert layouts["LinUCB"] == layouts["LinTS"] == with_by_row(scoring)
    assert layouts["SAC"]["explore"] == (["obs"], ["action_logp", "actions"])
    state_in, state_out = ([f"state_{way}_{index}" for index in range(2)] for way in ("in", "out"))
    inputs = ["obs_action_mask", "obs_image", "obs_parts_0", "obs_parts_1", *state_in]
    acting = {
        "serving_default": (inputs, ["actions_gear", "actions_thrust", *state_out]),
        "explore": (inputs, ["action_logp", "actions_gear", "actions_thrust", *state_out]),
    }
    assert layouts["nested"] == with_by_row(acting) | {
        "initial_state": (["batch_size"], state_in),
        "initial_state_by_row": (["rows"], state_in),
    }


@pytest.mark.parametrize("loader", ["tf2", "tf1"])
def test_the_normaliser_and_the_rescaling_are_inside(served, loader):
    # The network sees 1 and 6, and so gives 0.5 and 3.
    np.testing.assert_allclose(served["normalising"][loader][2][0]["actions"], [[17.5], [20.0]], atol=1e-4)


def test_a_mask_holds_with_and_without_exploration(served, episodes):
    steps = episodes["nested"][1][0]
    allowed = [step["obs_action_mask"].argmax(1) - 1 for step in steps]
    for outputs in (served["nested"]["tf2"][1], served["nested"]["explored"]):
        np.testing.assert_array_equal([step["actions_gear"] for step in outputs], allowed)
        assert all(((step["actions_thrust"] >= 10) & (step["actions_thrust"] <= 20)).all() for step in outputs)


def test_exploration_is_fair_and_differs_between_loads(served):
    first, second = served["uniform"]["draws"]
    assert len(first) == 10_000
    assert np.mean(first) == pytest.approx(0.5, abs=0.02)
    assert first[: len(second)] != second


# Ape-X and DDPG act with the same networks as DQN and TD3.
@pytest.mark.parametrize("name", [name for name in MAKERS if name not in ("ApexDQN", "ApexDDPG", "DDPG", "uniform")])
@pytest.mark.parametrize(("format", "suffix"), [("onnx", ".onnx"), ("litert", ".tflite")])
def test_edge_runtimes_match_the_live_policy(policies, episodes, tmp_path, name, format, suffix):
    policies[name].export_model(tmp_path, format=format)
    run = load_edge(tmp_path / f"model{suffix}")
    for size, (steps, expected) in zip((1, 3), episodes[name], strict=True):
        state = named("state_in", [np.repeat(part[None], size, 0) for part in policies[name].get_initial_state()])
        got = []
        for inputs in steps:
            got.append(run(inputs | state))
            assert got[-1].pop("valid").tolist() == [True] * size
            state = {key: got[-1][key.replace("_in_", "_out_")] for key in state}
        assert_same(got, expected)


def test_exporting_changes_nothing_in_the_policy(policies, tmp_path):
    policy = policies["dropout_lstm"]
    before = policy.get_state()
    policy.export_model(tmp_path / "model")
    np.testing.assert_equal(policy.get_state(), before)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("SAC", lambda out: out | {"actions": out["actions"] + np.float32(0.01)}),
        ("SAC", lambda out: out | {"actions": out["actions"] * np.float32("nan")}),
        ("PPO", lambda out: out | {"actions": np.zeros_like(out["actions"])}),
        ("dropout_lstm", lambda out: out | {"state_out_0": out["state_out_1"]}),
    ],
    ids=["offset", "nan", "other-actions", "mixed-up-state"],
)
def test_a_wrong_conversion_is_not_written(policies, tmp_path, monkeypatch, name, spoil):
    real, file = edge.FORMATS["onnx"], tmp_path / "model.onnx"
    file.write_bytes(b"\x08 an earlier model")

    def load(content):
        run = real.load(content)
        return lambda inputs: spoil(run(inputs))

    monkeypatch.setitem(edge.FORMATS, "onnx", edge.Format(**vars(real) | {"load": load}))
    with pytest.raises(tfrl.CheckpointError, match="does not match the policy"):
        policies[name].export_model(file, format="onnx")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"\x08 an earlier model"]


def test_another_choice_among_equal_actions_is_no_fault(policies, tmp_path, monkeypatch):
    real = edge.FORMATS["onnx"]
    last_of_equals = {"load": lambda content: lambda inputs: {"actions": np.ones(len(inputs["obs"]), np.int64)}}
    monkeypatch.setitem(edge.FORMATS, "onnx", edge.Format(**vars(real) | last_of_equals))
    policies["uniform"].export_model(tmp_path / "model.onnx", format="onnx")
    assert (tmp_path / "model.onnx").exists()


def through(function):
    return custom(lambda: keras.Sequential([keras.layers.Lambda(function, output_shape=(3,)), keras.layers.Dense(3)]))


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_an_op_that_a_runtime_lacks_is_named(tmp_path, format):
    with pytest.raises(tfrl.CheckpointError, match="lacks the ops Digamma"):
        through(lambda obs: tf.math.digamma(obs + 2)).export_model(tmp_path / "model", format=format)
    assert not list(tmp_path.iterdir())


def test_a_signal_that_float32_would_round_away_is_refused_for_litert(tmp_path):
    clock = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    policy = custom(linear(0.5, 0), clock, spaces.Box(10, 20, (1,)), normalize_observations=True)
    normalizer = policy.codec.obs_normalizer
    normalizer.observe({"obs": tf.constant(1e9 + np.array([[[-1], [1]]])), "loss_mask": tf.constant([[True, True]])})
    normalizer.commit()
    with pytest.raises(tfrl.CheckpointError, match="does not match the policy"):
        policy.export_model(tmp_path / "model.tflite")
    policy.export_model(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda obs: tf.ensure_shape(tf.numpy_function(np.sin, [obs], tf.float32), obs.shape), "numpy_function"),
        (tf.function(lambda obs: obs * 2, jit_compile=True, autograph=False), "jit_compile"),
    ],
    ids=["python", "xla"],
)
def test_what_a_server_could_not_run_is_refused(tmp_path, function, cause):
    with pytest.raises(tfrl.ConfigError, match=cause):
        through(function).export_model(tmp_path / "model")


@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_only_an_earlier_export_is_replaced(policies, tmp_path, format):
    notes = tmp_path / "notes.json"
    notes.write_text(json.dumps({"keep": True}))
    with pytest.raises(tfrl.CheckpointError, match="left alone"):
        policies["uniform"].export_model(tmp_path if format == "saved_model" else notes, format=format)
    assert json.loads(notes.read_text()) == {"keep": True}
    for _ in range(2):
        policies["uniform"].export_model(tmp_path / "new" / "model", format=format)
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["model"]


def test_an_unknown_format_and_a_missing_extra_say_what_to_do(policies, tmp_path, monkeypatch):
    with pytest.raises(tfrl.ConfigError, match="Did you mean 'onnx'"):
        policies["PPO"].export_model(tmp_path / "model", format="onx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(tfrl.MissingExtraError, match=r"tfrl\[onnx\]"):
        policies["PPO"].export_model(tmp_path / "model", format="onnx")
