"""What `make test-gpu` runs. With `--device virtual`, as tests/test_devices.py runs it, CPU:1 stands in for the GPU."""

import contextlib
import re
import subprocess
import sys
import traceback
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from device_runs import BANDITS, FILTERS, PICTURES, algorithm_of, observations, use_bandit
from games import Cues
from gymnasium import spaces
from on_replicas import LOGS, ON_POLICY, REPLAY
from probes import TINY, assert_identical, box, differ, transitions
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework import constant_op, op_callbacks

import tfrl
from tfrl import cli
from tfrl.graph import devices
from tfrl.graph.compilation import Compiler

pytestmark = pytest.mark.skipif("config.getoption('--device') is None", reason="needs a GPU: make test-gpu")

SPACES = box(2), spaces.Discrete(3)
LARGE = {"model": {"fcnet_hiddens": [512, 512]}, "train_batch_size": 256}


@pytest.fixture
def is_real(request):
    return request.config.getoption("--device") == "gpu"


@pytest.fixture
def gpu(is_real, monkeypatch):
    """The GPU's name. The stand-in gets a GPU's rules."""
    if is_real:
        return "GPU:0"
    monkeypatch.setattr(devices, "is_cpu", lambda name: name.endswith("CPU:0"))
    return "CPU:1"


@pytest.fixture
def unscoped(gpu, is_real, monkeypatch):
    """A context in which TensorFlow's choice is the GPU, although no scope says so."""
    if is_real:
        return contextlib.nullcontext()
    with tf.device("CPU:0"):
        cpu = devices.Device.by_default()
    monkeypatch.setattr(devices.Device, "in_scope", lambda: cpu)
    return tf.device(gpu)


@pytest.fixture
def aside(is_real, monkeypatch):
    """The CPU on which a small policy stays, and which is not TensorFlow's choice."""
    if is_real:
        return "CPU:0"
    with tf.device("CPU:1"):
        cpu = devices.Device.by_default()
    monkeypatch.setattr(devices.Device, "in_scope", lambda: cpu)
    return "CPU:1"


@pytest.fixture
def exact():
    tf.config.experimental.enable_tensor_float_32_execution(False)
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.fixture
def compiled(monkeypatch):
    """The functions that are compiled. One that XLA fails on is compiled twice, and the last is what runs."""
    found, compile = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *args: found.append(compile(*args)) or found[-1])
    return found


def is_one_xla_call(made):
    calls = [node for node in made.function.graph.as_graph_def().node if node.op.endswith("PartitionedCall")]
    return [node.attr["_XlaMustCompile"].b for node in calls] == [True]


def devices_of(policy):
    return policy.parts.variables.devices()


def assert_exports_for_any_device(policy, folder, **options):
    policy.export_model(folder, **options)  # This compares its answers with the policy's.
    graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    assert {node.device for node in nodes} <= {"", "/device:CPU:0", "/device:CPU:*"}  # For saving and restoring.


@pytest.mark.parametrize("title", ["PPO with an LSTM", "PPO on tensor images", "DQN", "DQN on tensors", "FlashSAC"])
def test_a_run_trains_acts_resumes_and_exports_after_its_scope(title, gpu, exact, tmp_path):
    with tf.device(gpu):
        algorithm = algorithm_of(title)
    first = algorithm.policy.model.get_weights()
    algorithm.learn(14, progress=False).save(tmp_path / "saved")
    assert devices_of(algorithm.policy) == [gpu]
    assert differ(first, algorithm.policy.model.get_weights())
    assert_exports_for_any_device(algorithm.policy, tmp_path / "export")

    env, obs = algorithm.config.env, observations(algorithm.policy, 3)
    with tf.device("CPU:0"):
        moved = tfrl.load_policy(tmp_path / "saved")
    assert devices_of(moved) == ["CPU:0"]
    wanted, found = (each.compute_actions(obs, explore=False)[2] for each in (algorithm.policy, moved))
    np.testing.assert_allclose(found["action_dist_inputs"], wanted["action_dist_inputs"], atol=1e-4)

    with tf.device(gpu):
        resumed = tfrl.load(tmp_path / "saved", env, **({"data": algorithm.data} if env is None else {}))
    assert_identical(resumed.policy.get_state(), algorithm.policy.get_state())
    resumed.learn(14, progress=False)
    assert devices_of(resumed.policy) == [gpu]
    assert differ(resumed.policy.model.get_weights(), algorithm.policy.model.get_weights())


@pytest.mark.parametrize("kind", ["images", "sequences"])
def test_xla_takes_convolutions_and_loops_off_the_cpu_and_learns_the_same(kind, gpu, exact, compiled):
    observed = PICTURES if kind == "images" else box(2)
    model = FILTERS if kind == "images" else TINY | {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
    config = {"seed": 0, "model": model, "rollout_fragment_length": 16, "lr": 0.01}
    batch, policies = transitions(observed, SPACES[1]), []
    for device in ("CPU:0", gpu):
        with tf.device(device):
            policies.append(
                policy := tfrl.PPOPolicy(observed, SPACES[1], config | {"num_envs": 1, "minibatch_size": 8})
            )
        if len(policies) == 1:
            first = policy.get_state()
            _, state, columns = policy.compute_actions(batch["obs"])
            batch = policy.postprocess_trajectory(
                batch | columns | ({"state_in": state, "state_out": state} if state else {})
            )
        policy.set_state(first)
        policy.learn_on_batch(batch, minibatch_size=8, shuffle=False)
        assert is_one_xla_call(compiled[-1]) == (device == gpu)
    assert differ(first, policy.get_state())
    for ours, theirs in zip(*(each.model.get_weights() for each in policies), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_one_image_needs_no_trace_of_its_own(gpu, compiled):
    with tf.device(gpu):
        policy = tfrl.DQNPolicy(PICTURES, SPACES[1], {"model": FILTERS})
    for rows in (1, 2):
        policy.compute_actions(observations(policy, rows))
    assert len(compiled) == 1


def test_images_cross_as_bytes_once_for_all_the_updates_of_a_call(gpu, monkeypatch):
    with tf.device(gpu):
        policy = tfrl.DQNPolicy(PICTURES, SPACES[1], {"model": FILTERS, "train_batch_size": 4})
    sent, call = [], tf.raw_ops.StatefulPartitionedCall
    monkeypatch.setattr(tf.raw_ops, "StatefulPartitionedCall", lambda **k: sent.extend(k["args"]) or call(**k))
    policy.learn_on_batch(transitions(PICTURES, SPACES[1]), num_epochs=2, minibatch_size=4)
    images = [(each.dtype, each.shape) for each in sent if isinstance(each, np.ndarray) and each.ndim > 2]
    assert images == [(np.uint8, (16, *PICTURES.shape))] * 2  # obs and new_obs
    assert policy.parts.learner.count_updates() == 8


@pytest.mark.parametrize("title", ["Thompson", "network"])
def test_a_bandit_learns_grows_and_exports_after_its_scope(title, gpu, exact, tmp_path):
    keras.utils.set_random_seed(0)
    with tf.device(gpu):
        bandit = BANDITS[title]()
    use_bandit(bandit)
    bandit.add_arm()
    use_bandit(bandit)
    assert devices_of(bandit) == [gpu]
    assert_exports_for_any_device(bandit, tmp_path / "export")
    with tf.device("CPU:0"):
        other = BANDITS[title]()
    other.set_state(bandit.get_state())
    obs = observations(bandit, 5)
    assert bandit.scores(obs).any()
    np.testing.assert_allclose(other.scores(obs), bandit.scores(obs), atol=1e-4)


class Pinned(keras.layers.Dense):
    def call(self, inputs):
        with tf.device(self.kernel.value.device):
            return super().call(inputs)


def two_layers(device):
    def make_model(policy, obs_space, action_space, config):
        with tf.device(device):
            (first := Pinned(4, "tanh")).build((None, 2))
        return keras.Sequential([first, keras.layers.Dense(3)])

    return tfrl.DQNPolicy.with_updates(make_model=make_model)


@pytest.mark.parametrize("is_home", [True, False])
def test_a_model_with_a_layer_on_another_device_learns_as_on_one(is_home, gpu, exact, tmp_path):
    own, other = ("CPU:0", gpu) if is_home else (gpu, "CPU:0")
    config, batch = {"seed": 0, "train_batch_size": 4, "lr": 0.01}, transitions(*SPACES)
    with tf.device(own):
        whole, split = (two_layers(each)(*SPACES, config) for each in (own, other))
    assert (devices_of(whole), devices_of(split)) == ([own], [own, other])
    split.set_state(first := whole.get_state())
    for policy in (whole, split):
        policy.learn_on_batch(batch, minibatch_size=4)
    assert differ(first["model/0"], split.get_state()["model/0"])
    for ours, theirs in zip(whole.model.get_weights(), split.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert_exports_for_any_device(split, tmp_path)
    with tf.device(own), pytest.raises(tfrl.ConfigError, match=f"has variables on {own} and {other}"):
        two_layers(other)(*SPACES, config | {"compile": "xla"}).learn_on_batch(batch)


def test_an_int32_variable_keeps_its_dtype_and_counts(gpu):
    class Counting:
        def setup(self):
            self.n = self.add_variable("n", np.int32(0))

        def after_updates(self, stats):
            return super().after_updates(stats) | {"n": self.n.assign_add(tf.constant(1, tf.int32))}

    kind = tfrl.DQNPolicy.with_updates(mixins=[*tfrl.DQNPolicy._hooks.mixins, Counting])
    with tf.device(gpu):
        policy = kind(*SPACES, {"model": TINY, "train_batch_size": 16})
    assert [policy.learn_on_batch(transitions(*SPACES))["learner_stats"]["n"] for _ in range(2)] == [1, 2]
    assert devices_of(policy) == [gpu, "CPU:0"]
    assert policy.get_state()["n"].dtype == np.int32


def test_without_a_scope_only_a_large_policy_takes_the_gpu(gpu, unscoped):
    with unscoped:
        small, large = tfrl.DQNPolicy(*SPACES), tfrl.DQNPolicy(*SPACES, LARGE | {"seed": 0})
        seeing, bandit = tfrl.DQNPolicy(PICTURES, SPACES[1], {"model": FILTERS}), BANDITS["UCB"]()
    assert list(map(devices_of, (small, large, seeing, bandit))) == [["CPU:0"], [gpu], [gpu], ["CPU:0"]]
    with tf.device(gpu):  # The model that was made to see its size has used up no seeds.
        assert_identical(large.get_state(), tfrl.DQNPolicy(*SPACES, LARGE | {"seed": 0}).get_state())


def test_a_scope_overrules_the_size(gpu):
    with tf.device("CPU"):
        assert devices_of(tfrl.DQNPolicy(*SPACES, LARGE)) == ["CPU:0"]
    with tf.device(gpu):
        assert devices_of(tfrl.DQNPolicy(*SPACES)) == [gpu]


def test_a_policy_joins_a_model_that_is_on_the_gpu_and_warns_of_one_left_on_the_cpu(gpu, unscoped):
    def around(model):
        return tfrl.build_tf_policy("Given", make_model=lambda *_: model)(*SPACES, {"rollout_fragment_length": 512})

    with unscoped:
        assert devices_of(around(keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]))) == [gpu]
        with pytest.warns(UserWarning, match="all of its model's weights are on the CPU"):
            around(keras.Sequential([keras.layers.Dense(size) for size in (256, 256, 3)]))


def use_algorithm(algorithm, folder):
    algorithm.learn(14, progress=False).save(folder)
    if algorithm.config.env is not None:
        algorithm.evaluate(1, max_episode_steps=5)
    data = {"data": algorithm.data} if algorithm.config.env is None else {}
    tfrl.load(folder, algorithm.config.env, **data, lr=0.02).close()
    for policy in algorithm.policies.values():
        policy.set_weights(policy.get_weights())
        policy.compute_actions(observations(policy, 2))
    algorithm.close()


def use_agents(algorithm, folder):
    algorithm.add_policy("old", copy_of=next(iter(algorithm.policies)))
    use_algorithm(algorithm, folder)


def use_alone(policy, folder):
    policy.learn_on_batch(batch := transitions(*SPACES))
    policy.apply_gradients(policy.compute_gradients(policy.observe(batch))[0])
    policy.save(folder)
    tfrl.load_policy(folder)


def use_live(learner, folder):
    with tfrl.Live(learner, folder) as live:
        for _ in range(12):
            live.reward(live.act(np.zeros(2, np.float32), episode="a").id, 1.0)
        live.learn()
        live.act(np.zeros(2, np.float32), episode="a")


def use_table(bandit, folder):
    bandit.learn_on_batch(pd.DataFrame({"x": [0.5], "item": ["new"], "click": [1.0]}))
    bandit.remove_arm("a")
    bandit.compute_actions(pd.DataFrame({"x": [0.5]}))
    bandit.set_state(bandit.get_state())
    bandit.save(folder)


def bandit_from_table():
    log = pd.DataFrame({"x": np.arange(8.0), "item": list("abababab"), "click": np.arange(8.0) % 3})
    return tfrl.BanditTFPolicy.from_logs(log, ["x"], "item", "click")


USES = {
    "PPO on tensors": (lambda: algorithm_of("PPO on tensors"), use_algorithm),
    "DQN": (lambda: algorithm_of("DQN"), use_algorithm),
    "DQN on tensors": (lambda: algorithm_of("DQN on tensors"), use_algorithm),
    "constraints": (lambda: algorithm_of("DQN with constraints"), use_algorithm),
    "offline": (lambda: algorithm_of("TD3BC"), use_algorithm),
    "with data": (lambda: algorithm_of("TD3", data=LOGS["data"]), use_algorithm),
    "agents": (lambda: tfrl.PPO(Cues, **ON_POLICY), use_agents),
    "alone": (lambda: tfrl.DQNPolicy(*SPACES, {"model": TINY}), use_alone),
    "live": (lambda: tfrl.DQN(observation_space=SPACES[0], action_space=SPACES[1], **REPLAY), use_live),
    "live offline": (lambda: algorithm_of("TD3BC"), use_live),
    "bandit": (BANDITS["kernel"], lambda bandit, _: use_bandit(bandit)),
    "bandit from a table": (bandit_from_table, use_table),
}


@contextlib.contextmanager
def strays_from(device):
    """Gives the lines of tfrl's whose eager ops and constants land on any other device."""
    found, convert = set(), constant_op.convert_to_eager_tensor

    def note(tensor):
        if not tf.is_symbolic_tensor(tensor) and not tensor.device.endswith(device):
            own = [each for each in traceback.extract_stack() if each.filename.startswith(tfrl.__path__[0])]
            found.update(f"{each.filename}:{each.lineno}" for each in own[-1:])
        return tensor

    def after_op(op_type, inputs, attrs, outputs, *_, **__):
        list(map(note, outputs or ()))

    op_callbacks.add_op_callback(after_op)
    try:
        with mock.patch.object(constant_op, "convert_to_eager_tensor", lambda *args: note(convert(*args))):
            yield found
    finally:
        op_callbacks.remove_op_callback(after_op)


@pytest.mark.parametrize("title", USES)
def test_no_op_of_a_small_policy_strays_to_the_default_device(title, aside, monkeypatch, tmp_path):
    """On a GPU, a single one would take all of its memory."""
    monkeypatch.setattr("tfrl.graph.compilation.suits_xla", lambda *_: False)  # It would only cost time.
    make, use = USES[title]
    with strays_from(aside) as found:
        use(make(), tmp_path / "saved")
    assert not found, "\n".join(sorted(found))


def test_a_stray_op_would_be_noticed(aside, monkeypatch):
    policy = tfrl.RandomPolicy(*SPACES)
    monkeypatch.setattr(devices.Device, "scope", lambda self: contextlib.nullcontext())
    with strays_from(aside) as found:
        policy.get_state()
    assert found


SMALL_RUN = """
import sys, tensorflow as tf, tfrl
dqn = tfrl.DQN("CartPole-v1", learning_starts=100).learn(300)
dqn.save(sys.argv[1] + "/saved")
tfrl.load(sys.argv[1] + "/saved").export(sys.argv[1] + "/export")
print([tf.config.experimental.get_memory_info(each.name)["peak"] for each in tf.config.list_logical_devices("GPU")])
"""


def test_a_small_run_says_that_it_is_on_the_cpu_and_takes_no_gpu_memory(is_real, tmp_path):
    done = subprocess.run([sys.executable, "-c", SMALL_RUN, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "steps/s  on CPU:0\n" in done.stderr
    peaks = list(map(int, re.findall(r"\d+", done.stdout)))
    assert peaks or not is_real
    assert max(peaks, default=0) < 2**16  # TensorFlow may keep some scratch bytes of its own.


def test_the_command_line_takes_a_device(gpu, capfd, monkeypatch, tmp_path):
    words = f"train vpg CartPole-v1 --no-preset --total-steps 1 --eval-episodes 0 --out {tmp_path}"
    assert cli.main([*words.split(), "--device", gpu.lower()]) == 0
    assert f"steps/s  on {gpu}\n" in capfd.readouterr().err
    loaded, load = [], tfrl.load_policy
    monkeypatch.setattr(tfrl, "load_policy", lambda *args, **k: loaded.append(load(*args, **k)) or loaded[-1])
    for words in ("evaluate --episodes 1", "export", f"record --steps 5 --out {tmp_path / 'data'}"):
        assert cli.main([*words.split(), str(tmp_path), "--device", gpu]) == 0
    assert list(map(devices_of, loaded)) == [[gpu]] * 3


def test_remote_runners_need_no_such_device(gpu):
    pytest.importorskip("ray")
    with tf.device(gpu):
        ppo = tfrl.PPO("CartPole-v1", **ON_POLICY, num_env_runners=1)
    with ppo:
        first = ppo.policy.model.get_weights()
        assert differ(first, ppo.learn(40, progress=False).policy.model.get_weights())
        assert devices_of(ppo.policy) == [gpu]
