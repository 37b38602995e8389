"""A user's Keras model learns as under a plain Keras training step, in each family, through checkpoint and export."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers, regularizers
from keras_support import FAMILIES, SETTINGS, PlainKeras, actions_of, keras_settings, policy_class, rows_for
from probes import RAW, AnySpaces, assert_identical, box, differ

import tfrl

pytestmark = pytest.mark.slow


class Costly(keras.Layer):
    def call(self, features):
        self.add_loss(0.3 * keras.ops.mean(keras.ops.abs(features)))
        return features


def everything():
    dense = layers.Dense(
        6,
        kernel_regularizer=regularizers.L2(0.1),
        activity_regularizer=regularizers.L1(0.01),
        kernel_constraint=keras.constraints.MaxNorm(0.5),
    )
    return [
        layers.Dense(5, trainable=False),
        dense,
        layers.BatchNormalization(momentum=0.5),
        layers.Dropout(0.3),
        Costly(),
    ]


def small():
    return [layers.Dense(6, "tanh", kernel_regularizer=regularizers.L2(0.1))]


def convolutions():
    return [layers.Conv2D(2, 3, activation="tanh"), layers.Flatten()]


def sgd(**settings):
    return lambda: optimizers.SGD(0.1, **settings)


# name: (layers, optimizer, Keras's global settings, observations, tolerance)
CASES = {
    "layers": (everything, sgd(use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2), {}, box(4), 1e-5),
    "float16": (small, sgd(), {"dtype_policy": "mixed_float16"}, box(4), 2e-3),
    "bfloat16": (
        small,
        lambda: optimizers.LossScaleOptimizer(sgd()()),
        {"dtype_policy": "mixed_bfloat16"},
        box(4),
        1e-2,
    ),
    "channels_first": (
        convolutions,
        sgd(loss_scale_factor=64.0),
        {"data_format": "channels_first"},
        box(2, 6, 5),
        1e-5,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("case", CASES)
def test_three_updates_with_a_checkpoint_between_and_then_an_export(case, family, tmp_path):
    body, optimizer, settings, space, tolerance = CASES[case]
    with keras_settings(**settings), warnings.catch_warnings(action="error", category=UserWarning):
        cls, rows = policy_class(family, body, optimizer), rows_for(family, space)
        config = {"seed": 0, "compile": "graph", "grad_clip": None} | RAW | SETTINGS[family]
        policy = cls(space, actions_of(family), config)
        plain, first = PlainKeras(policy, body, optimizer), policy.model.get_weights()
        for update in range(3):
            policy.learn_on_batch(rows), plain.step(rows)
            if update == 0:
                policy.save(tmp_path / "saved")
                policy = tfrl.load_policy(tmp_path / "saved", policy_class=cls)
        assert differ(policy.model.get_weights(), first)
        for ours, theirs in zip(plain.compared(policy.model), plain.compared(plain.net), strict=True):
            for mine, reference in zip(ours.weights, theirs.weights, strict=True):
                np.testing.assert_allclose(mine.numpy(), reference.numpy(), atol=tolerance, err_msg=mine.path)
        policy.export_model(tmp_path / "served")
        served = tf.saved_model.load(tmp_path / "served").signatures["serving_default"](obs=tf.constant(rows["obs"]))
        actions, _, extra = policy.compute_actions(rows["obs"], explore=False)
        np.testing.assert_allclose(served["actions"], actions, atol=tolerance)
        at_rest = tf.cast(policy.model.actor(rows["obs"], training=False), tf.float32)
        np.testing.assert_allclose(extra["action_dist_inputs"], at_rest, atol=tolerance)
        assert extra["action_dist_inputs"].dtype == np.float32


@pytest.mark.parametrize(
    ("family", "model"), [("PPO", {"use_lstm": True, "lstm_cell_size": 4}), ("DQN", {}), ("SAC", {})], ids=str
)
@pytest.mark.parametrize(
    "settings",
    [{"dtype_policy": "mixed_float16", "data_format": "channels_first"}, {"dtype_policy": "mixed_bfloat16"}],
    ids=["float16-channels_first", "bfloat16"],
)
def test_built_in_models_train_and_export_under_global_settings(settings, family, model, tmp_path):
    env = AnySpaces(box(3, 6, 6), actions_of(family))
    loop = (
        {"num_epochs": 3} if family == "PPO" else {"learning_starts": 8, "train_batch_size": 4, "replay_capacity": 99}
    )
    with keras_settings(**settings):
        algorithm = getattr(tfrl, family)(env, model=model, rollout_fragment_length=16, seed=0, **loop)
        first = algorithm.policy.model.get_weights()
        algorithm.learn(16, progress=False).export(tmp_path / "served")
        algorithm.save(tmp_path / "saved")
    assert differ(algorithm.policy.model.get_weights(), first)
    assert {each.dtype for each in algorithm.policy.model.weights} == {"float32"}
    in_float32 = tfrl.load_policy(tmp_path / "saved")
    assert_identical(in_float32.model.get_weights(), algorithm.policy.model.get_weights())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_floatx_of_float64_is_honoured(family):
    with keras_settings("float64", floatx="float64"):
        for cls in (policy_class(family, small, sgd()), getattr(tfrl, f"{family}Policy")):
            policy = cls(box(4), actions_of(family), {"compile": "eager"})
            rows, first = rows_for(family, box(4)), policy.model.get_weights()
            policy.compute_actions(rows["obs"])
            policy.learn_on_batch(policy.postprocess_trajectory(rows))
            assert policy.model.weights[0].dtype == "float64" and differ(policy.model.get_weights(), first)
