"""Importing tfrl is light, and neither that nor using it changes global state."""

import random
import subprocess
import sys

import numpy as np
import pytest
from probes import TINY, assert_identical

import tfrl

pytestmark = pytest.mark.slow

SNAPSHOT = """
import gc, logging, os, random, signal, sys, warnings
import numpy as np

def snapshot():
    root = logging.getLogger()
    return {
        "environment": dict(os.environ),
        "random": (random.getstate(), repr(np.random.get_state())),
        "numpy": (np.geterr(), np.get_printoptions()),
        "logging": (root.level, list(root.handlers), list(warnings.filters)),
        "collector": (gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()),
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
    }
"""


def run(script):
    return subprocess.run([sys.executable, "-c", SNAPSHOT + script], capture_output=True, text=True)


def test_importing_loads_nothing_heavy_and_changes_nothing():
    result = run("""
import gymnasium
before = snapshot()
import tfrl, tfrl.envs, tfrl.exploration, tfrl.models
tfrl.Config(lr=0.1), tfrl.SampleBatch(rewards=[1]), tfrl.callbacks.Callback, dir(tfrl)
print([name for name, value in snapshot().items() if value != before[name]])
print(sorted({"tensorflow", "keras", "tensorflow_probability", "ray", "ale_py"} & set(sys.modules)))
""")
    assert (result.stdout, result.stderr) == ("[]\n[]\n", "")


def test_loading_the_algorithms_leaves_tensorflow_as_it_was():
    result = run("""
import gymnasium, keras, tensorflow as tf, tensorflow_probability as tfp
tfp.distributions.Normal

def settings():
    threads = tf.config.threading
    return snapshot() | {
        "threads": (threads.get_intra_op_parallelism_threads(), threads.get_inter_op_parallelism_threads()),
        "execution": (tf.config.functions_run_eagerly(), tf.config.optimizer.get_jit(), tf.get_logger().level),
        "seed": tf.compat.v1.get_seed(None),
        "keras": (keras.config.floatx(), keras.config.is_traceback_filtering_enabled()),
    }

before = settings()
import tfrl
tfrl.PPO, tfrl.VPG, tfrl.DQN, tfrl.SAC, tfrl.load
print([name for name, value in settings().items() if value != before[name]], "ray" in sys.modules)
""")
    assert result.stdout == "[] False\n", result.stderr


def test_training_leaves_the_global_random_streams_alone():
    algorithm_class = tfrl.PPO
    before = random.getstate(), np.random.get_state()
    algorithm_class("CartPole-v1", model=TINY, rollout_fragment_length=2, num_epochs=1, compile="eager").train()
    assert_identical((random.getstate(), np.random.get_state()), before)


@pytest.mark.parametrize("module", ["tfrl", "tfrl.models", "tfrl.exploration", "tfrl.envs"])
def test_every_public_name_resolves_and_no_other(module):
    package = __import__(module, fromlist=["__all__"])
    assert [name for name in package.__all__ if not hasattr(package, name) or name not in dir(package)] == []
    assert not hasattr(package, "Nothing")


def test_training_on_the_usual_spaces_does_not_load_tensorflow_probability():
    result = run("""
import gymnasium, tfrl
small = {"compile": "eager", "rollout_fragment_length": 2, "train_batch_size": 2, "learning_starts": 0}
tfrl.PPO("CartPole-v1", compile="eager", rollout_fragment_length=2, num_epochs=1).learn(2, progress=False)
for kind in (tfrl.SAC, tfrl.TD3):
    kind("Pendulum-v1", **small).learn(2, progress=False)
spaces = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)
for kind in ("UpperConfidenceBound", "ThompsonSampling"):
    tfrl.BanditTFPolicy(*spaces, {"compile": "eager", "exploration_config": {"type": kind}}).compute_actions([[0.5, 1]])
print("tensorflow_probability" in sys.modules)
""")
    assert result.stdout == "False\n", result.stderr


def test_the_command_turns_on_onednn_unless_the_user_has_chosen():
    script = "from tfrl import backend; import gc, platform; platform.machine = lambda: 'x86_64'\n{}\n"
    script += "backend.load_tensorflow(); print(os.environ['TF_ENABLE_ONEDNN_OPTS'], gc.isenabled())"
    assert run(script.format("os.environ.pop('TF_ENABLE_ONEDNN_OPTS', None)")).stdout == "1 True\n"
    assert run(script.format("os.environ['TF_ENABLE_ONEDNN_OPTS'] = '0'")).stdout == "0 True\n"
