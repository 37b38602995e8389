"""Where a policy runs, as far as that shows without a GPU."""

import io
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import box

import tfrl
from tfrl.graph import devices
from tfrl.graph.compilation import nodes_of
from tfrl.models.layers import portable_layers
from tfrl.training.reporting import ProgressReport


@pytest.mark.parametrize(
    ("shapes", "rows", "is_small"),
    [
        ([(255, 256), (256,)], 255, True),
        ([(255, 256), (256,)], 256, False),
        ([(2, 64, 64), ()], 256, True),  # Members of an ensemble, side by side.
        ([(2, 2, 1, 1)], 1, False),
        ([(10_000, 100, 100)], 0, True),
    ],
)
def test_an_update_is_small_by_its_weights_and_rows_unless_it_convolves(shapes, rows, is_small):
    assert devices.is_small(shapes, rows) == is_small


@pytest.mark.parametrize(
    ("kind", "config", "suits_cpu"),
    [
        ("SAC", {}, True),
        ("SAC", {"model": {"fcnet_hiddens": [256, 256]}, "train_batch_size": 256}, False),
        ("PPO", {}, True),
        ("PPO", {"num_envs": 64}, True),
        ("PPO", {"num_envs": 64, "minibatch_size": 8192}, False),
    ],
)
def test_the_rows_are_those_of_one_update(kind, config, suits_cpu):
    assert getattr(tfrl, f"{kind}Policy")(box(3), box(1), config).parts.suits_cpu() == suits_cpu


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_a_gpus_way_of_gathering_loses_nothing(dtype):
    values, token = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max - 1], dtype), devices.tracing_for_gpu.set(True)
    try:
        assert devices.movable(tf.as_dtype(dtype)) != dtype
        found = devices.gather(tf.constant(values), [1, 0]).numpy()
    finally:
        devices.tracing_for_gpu.reset(token)
    np.testing.assert_array_equal(found, values[::-1], strict=True)


def test_a_keras_lstm_is_exported_without_cudnn(monkeypatch):
    model = keras.Sequential([keras.Input((2, 3)), keras.layers.LSTM(2)])
    policy = tfrl.DQNPolicy.with_updates(make_model=lambda *_: keras.models.clone_model(model))
    assert not policy(box(2, 3), spaces.Discrete(2)).parts.suits_cpu()

    def uses_cudnn():
        traced = tf.function(lambda obs: model(obs), autograph=False).get_concrete_function(tf.TensorSpec([None, 2, 3]))
        return any("Cudnn" in node.op for node in nodes_of(traced))

    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: [tf.config.LogicalDevice("/device:GPU:0", "GPU")])
    with portable_layers(model):
        assert not uses_cudnn()
    assert uses_cudnn()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_first_line_of_progress_names_the_devices(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})())
    report = ProgressReport("PPO", 0, 2, ["GPU:0", "CPU:0", "GPU:0"])
    for step in (1, 2):
        report.write({"env_runners": {"episode_return_mean": 1.0}, "timers": {"env_steps_per_second": 1.0}}, step)
    report.close()
    first, *others = shown.getvalue().splitlines()
    assert first.endswith("  on GPU:0, CPU:0")
    assert others
    assert not any("GPU" in line for line in others)


def run_gpu_tests(device):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_on_a_gpu.py"), "--device", device]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"})


@pytest.mark.slow
def test_the_gpu_tests_pass_on_a_virtual_device():
    done = run_gpu_tests("virtual")
    assert done.returncode == 0, done.stdout
    assert " passed" in done.stdout


@pytest.mark.slow
def test_the_gpu_tests_fail_without_a_gpu():
    done = run_gpu_tests("gpu")
    assert done.returncode
    assert "TensorFlow sees no GPU" in done.stderr
