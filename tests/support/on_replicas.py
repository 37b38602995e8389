"""Programs for tests/training/test_strategies.py. Virtual devices must be set up before TensorFlow starts."""

import contextlib
import functools
import json
import sys
import traceback
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from games import Cues
from gymnasium import spaces
from probes import TINY, TINY_LSTM, AnySpaces, assert_identical, box, differ, transitions

import tfrl

MASKED = spaces.Dict(seen=box(2), user=spaces.Discrete(5), action_mask=spaces.MultiBinary(3))
DISCRETE = functools.partial(AnySpaces, MASKED, spaces.Discrete(3))
BOXED = functools.partial(AnySpaces, box(2), box(1))
SMALL = {"model": TINY, "seed": 0, "lr": 0.01, "grad_clip": 0.1}
ON_POLICY = SMALL | {"num_envs": 3, "rollout_fragment_length": 7, "num_epochs": 2, "minibatch_size": 10}
REPLAY = SMALL | {"learning_starts": 8, "train_batch_size": 5, "min_sample_timesteps_per_reporting": 14}
REPLAY |= {"training_intensity": 5.0}
LOGS = {"data": tfrl.Dataset(transitions(box(2), box(1), 40), box(2), box(1))}
LOGS |= {"n_step": 1, "model": TINY, "seed": 0, "train_batch_size": 5, "min_sample_timesteps_per_reporting": 4}
NORMALISED = {"normalize_observations": True, "normalize_rewards": True}
RE3 = {"exploration_config": {"type": "RE3", "beta": "auto", "embeds_dim": 4, "memory_size": 16}}
RUNS = {
    "PPO": ("PPO", DISCRETE, ON_POLICY | NORMALISED | {"kl_coeff": 0.2, "model": TINY | {"embeddings": {"user": 2}}}),
    "PPO with an LSTM": ("PPO", BOXED, ON_POLICY | {"model": TINY_LSTM, "minibatch_size": 12}),
    "PPO on tensors": ("PPO", "tfrl/CartPole-v1", ON_POLICY | {"lr": [[0, 0.01], [100, 0]], "minibatch_size": 7}),
    "MAPPO": ("PPO", Cues, ON_POLICY | {"centralized_critic": True}),
    "DQN": ("DQN", DISCRETE, REPLAY | RE3 | {"prioritized_replay": True, "target_network_update_freq": 4}),
    "TD3": ("TD3", BOXED, REPLAY | {"smooth_target_policy": False}),
    "TD3BC": ("TD3BC", None, LOGS | {"target_noise": 0.0}),
}


def assert_close(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-5, atol=1e-5, err_msg=name)


def same_as_one_device(strategy, folder, title):
    name, env, settings = RUNS[title]
    found = []
    for scope in (contextlib.nullcontext(), strategy.scope()):
        with scope:
            algorithm = getattr(tfrl, name)(env, **settings)
        first, stats = algorithm.policy.get_weights(), algorithm.train()["learners"]
        state = algorithm.policy.get_state()
        if name == "TD3BC":  # Each replica draws its noise, though this is then multiplied by 0.
            del state["learning_seeds"]
        found.append((state, stats))
    assert differ(first, algorithm.policy.get_weights())
    for one, two in zip(*found, strict=True):
        assert_close(one, two)
    for variable in algorithm.policy.model.weights:
        assert_identical(*strategy.experimental_local_results(variable.value))


def checkpoints_and_exports(strategy, folder):
    with strategy.scope():
        sac = tfrl.SAC(BOXED, **REPLAY | {"normalize_observations": True}).learn(10, progress=False)
        sac.evaluate(1)
        sac.save(folder / "saved")
        sac.export(folder / "served")
        again = tfrl.load(folder / "saved", BOXED)
    alone = tfrl.load(folder / "saved", BOXED)
    for resumed in (again, alone):
        assert_identical(resumed.policy.get_state(), sac.policy.get_state())
        assert resumed.train()["learners"]["num_updates"] > 0
    obs = np.float32([[0.5, -0.5]])
    served = tf.saved_model.load(str(folder / "served"))
    wanted = sac.policy.compute_actions(obs, explore=False)[0]
    assert served.signatures["serving_default"](obs=obs)["actions"].numpy() == pytest.approx(wanted, abs=1e-6)
    assert b"CPU:1" not in (folder / "served" / "saved_model.pb").read_bytes()


def lone_policy(loss_fn, layer=None, mode="graph", **hooks):
    def make_model(*_):
        return keras.Sequential([layer() if layer else keras.layers.Dense(2)])

    policy_class = tfrl.build_tf_policy("Lone", make_model=make_model, loss_fn=loss_fn, **hooks)
    return policy_class(box(1, low=-np.inf, high=np.inf), spaces.Discrete(2), {"seed": 0, "compile": mode})


def shares_and_draws(strategy, folder):
    seen = []

    def loss_fn(policy, model, dist_class, batch):
        draw = tf.random.stateless_uniform([], policy.next_seed())
        tf.numpy_function(lambda *values: seen.append(values) or 0, [batch["obs"][:, 0], draw], tf.int64)
        values = batch["obs"][:, 0]
        stats = {"mean": tfrl.masked_mean(values, batch), "num_rows": tf.size(values)}
        return tfrl.Loss(tf.reduce_mean(model(batch["obs"])), stats, tfrl.losses.standardized(values, batch))

    with strategy.scope():
        policy = lone_policy(loss_fn)
    result = policy.learn_on_batch({"obs": np.arange(5.0)[:, None]})
    assert sorted(rows.tolist() for rows, _ in seen) == [[0, 1, 2], [3, 4]]
    assert seen[0][1] != seen[1][1]
    assert (result["learner_stats"]["mean"], result["learner_stats"]["num_rows"]) == (pytest.approx(2), 5)
    assert result["td_error"] == pytest.approx((np.arange(5) - 2) / np.sqrt(2), abs=1e-6)
    one = policy.learn_on_batch({"obs": [[7.0]]})["learner_stats"]  # The second replica has no row.
    assert (one["mean"], one["num_rows"]) == (7, 1)


def one_replicas_nan(strategy, folder):
    with strategy.scope():
        policy = lone_policy(lambda policy, model, _, batch: tf.reduce_mean(model(tf.sqrt(batch["obs"]))))
    before = policy.model.get_weights()
    with pytest.raises(tfrl.NonFiniteError):
        policy.learn_on_batch({"obs": [[1.0], [-1.0]]})
    for variable, value in zip(policy.model.weights, before, strict=True):
        assert_identical(strategy.experimental_local_results(variable.value), (value, value))


def losses_that_divide_by_the_replicas_themselves(strategy, folder):
    """Weight 1, input 1, target 0 and a rate of 0.1 give 0.8, as on one device."""
    squared_errors = [
        lambda out: keras.losses.MeanSquaredError()(0 * out, out),
        lambda out: tf.nn.compute_average_loss(out[:, 0] ** 2),
        lambda out: (keras.losses.MeanSquaredError()(0 * out, out) + tf.reduce_mean(out**2)) / 2,
    ]
    for error, rows in zip(squared_errors, (2, 3, 1), strict=True):
        policy_class = tfrl.build_tf_policy(
            "Squared",
            make_model=lambda *_: keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")]),
            loss_fn=lambda policy, model, _, batch, error=error: error(model(batch["obs"])),
            optimizer_fn=lambda *_: keras.optimizers.SGD(0.1),
        )
        with strategy.scope():
            policy = policy_class(box(1), spaces.Discrete(1))
        assert policy.learn_on_batch({"obs": np.ones((rows, 1))})["learner_stats"]["total_loss"] == pytest.approx(1)
        assert policy.model.get_weights()[0].item() == pytest.approx(0.8)
    assert strategy.num_replicas_in_sync == 2


def penalties_and_the_optimizers_clipping(strategy, folder):
    class Penalised(keras.layers.Dense):
        def call(self, inputs):
            self.add_loss(tf.reduce_mean(tf.square(outputs := super().call(inputs))))
            return outputs

    def loss_fn(policy, model, dist_class, batch):
        return tfrl.masked_mean(tf.exp(model(batch["obs"], training=True)[:, 0]), batch) ** 2

    found = []
    for scope in (contextlib.nullcontext(), strategy.scope()):
        with scope:
            layer = functools.partial(Penalised, 2, kernel_regularizer=keras.regularizers.L2(0.5))
            policy = lone_policy(loss_fn, layer, optimizer_fn=lambda *_: keras.optimizers.SGD(1.0, global_clipnorm=0.5))
        stats = policy.learn_on_batch({"obs": [[1.0], [-2.0], [0.5]]})["learner_stats"]
        found.append(policy.get_weights() | stats)
    assert_close(*found)


def batch_statistics_and_eager_mode(strategy, folder):
    def loss_fn(policy, model, dist_class, batch):
        return tf.reduce_mean(tf.square(model(batch["obs"], training=True)))

    def layers():
        return keras.Sequential([keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(2)])

    for mode in ("auto", "eager"):
        with strategy.scope():
            policy = lone_policy(loss_fn, layers, mode)
            policy.learn_on_batch({"obs": [[1.0], [3.0], [5.0], [7.0]]})
        mean = policy.model.layers[0].layers[0].moving_mean.value
        assert np.mean(strategy.experimental_local_results(mean)) == 2  # Halfway from 0 to the mean of all rows.


def a_residual_trunk_normalises_over_all_replicas(strategy, folder):
    def loss_fn(policy, model, dist_class, batch):
        return tfrl.masked_mean(tf.exp(model(batch["obs"], training=True)[:, 0]), batch)

    def layers():
        return keras.Sequential([tfrl.models.ResidualTrunk(4), keras.layers.Dense(2)])

    found = []
    for scope in (contextlib.nullcontext(), strategy.scope()):
        with scope:
            policy = lone_policy(loss_fn, layers, optimizer_fn=lambda *_: keras.optimizers.SGD(0.1))
        for rows in ([1.0, -2.0, 0.5, 7.0, 3.0], [2.0, 0.0, 1.0]):  # The shares are uneven.
            stats = policy.learn_on_batch({"obs": np.float32(rows)[:, None]})["learner_stats"]
        found.append(policy.get_weights() | stats)
    assert_close(*found)
    for variable in policy.model.weights:
        assert_identical(*strategy.experimental_local_results(variable.value))


def dropout_differs_by_replica(strategy, folder):
    masks = []

    def loss_fn(policy, model, dist_class, batch):
        kept = model.layers[0].layers[0](tf.ones([1, 64]), training=True)
        tf.numpy_function(lambda mask: masks.append(mask.tobytes()) or 0, [kept], tf.int64)
        return tf.reduce_mean(model(batch["obs"]))

    with strategy.scope():
        policy = lone_policy(loss_fn, lambda: keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(2)]))
    for _ in range(2):
        policy.learn_on_batch({"obs": [[1.0], [2.0]]})
    assert len(set(masks)) == len(masks) == 4
    for variable in policy.model.variables:
        assert_identical(*strategy.experimental_local_results(variable.value))


def what_is_made_later_follows_the_strategy(strategy, folder):
    with strategy.scope():
        team, student = tfrl.PPO(Cues, **ON_POLICY), tfrl.PPO(BOXED, **ON_POLICY)
    added = team.add_policy("new", train=True)
    assert len(strategy.experimental_local_results(added.model.weights[0].value)) == 2
    before = student.policy.get_weights()
    tfrl.BC.into(student, LOGS["data"], train_batch_size=5, min_sample_timesteps_per_reporting=1).train()
    assert differ(before, student.policy.get_weights())


def a_device_that_is_not_the_default(strategy, folder):
    with tf.distribute.OneDeviceStrategy("CPU:1").scope():
        ppo = tfrl.PPO("tfrl/CartPole-v1", **ON_POLICY | {"minibatch_size": None, "num_epochs": 1})
    assert ppo.train()["learners"]["num_updates"] == 1
    assert ppo.policy.model.weights[0].value.device.endswith("CPU:1")


def refusals(strategy, folder):
    def loss_fn(policy, model, dist_class, batch):
        return tf.reduce_mean(model(batch["obs"]))

    plain = lone_policy(loss_fn)
    with strategy.scope():
        (inside := keras.layers.Dense(2)).build((None, 1))
        with pytest.raises(tfrl.ConfigError, match="policy was made outside"):
            plain.learn_on_batch({"obs": [[1.0]]})
        with pytest.raises(tfrl.ConfigError, match="gradient_accumulation_steps"):
            lone_policy(loss_fn, optimizer_fn=lambda policy, _: policy.adam(gradient_accumulation_steps=2))
    with pytest.raises(tfrl.ConfigError, match="Make the policy inside"):
        lone_policy(loss_fn, lambda: inside)
    outside = keras.layers.Dense(2)
    outside.build((None, 1))
    with strategy.scope():
        with pytest.raises(tfrl.ConfigError, match="xla.*MirroredStrategy"):
            tfrl.PPO(BOXED, compile="xla")
        with pytest.raises(tfrl.ConfigError, match="no loss_fn for a MirroredStrategy"):
            tfrl.BanditTFPolicy(box(2), spaces.Discrete(2))
        with pytest.raises(tfrl.ConfigError, match="outside the strategy's scope"):
            lone_policy(lambda *_: 0.0, lambda: outside)
    with (
        tf.distribute.experimental.CentralStorageStrategy(["CPU:0"]).scope(),
        pytest.raises(tfrl.ConfigError, match="CentralStorageStrategy"),
    ):
        tfrl.PPO(BOXED)


CHECKS = {title: functools.partial(same_as_one_device, title=title) for title in RUNS} | {
    each.__name__: each
    for each in (
        checkpoints_and_exports,
        shares_and_draws,
        one_replicas_nan,
        losses_that_divide_by_the_replicas_themselves,
        penalties_and_the_optimizers_clipping,
        batch_statistics_and_eager_mode,
        a_residual_trunk_normalises_over_all_replicas,
        dropout_differs_by_replica,
        what_is_made_later_follows_the_strategy,
        a_device_that_is_not_the_default,
        refusals,
    )
}


def mirrored(folder, names):
    """Writes what each check raised, or None."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy, faults = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), {}
    for name in names or CHECKS:
        try:
            faults[name] = CHECKS[name](strategy, folder)
        except BaseException:
            faults[name] = traceback.format_exc()
    (folder / "faults.json").write_text(json.dumps(faults))


def worker(folder, index):
    """Trains, and writes what this worker sampled and what it ended with."""

    class Fragments(tfrl.callbacks.Callback):
        def on_sample(self, algorithm, fragment):
            found.setdefault(f"{type(algorithm).__name__}/obs", fragment["obs"]["seen"])

    found, strategy = {}, tf.distribute.MultiWorkerMirroredStrategy()
    runs = {"PPO": ON_POLICY | {"model": TINY_LSTM, "normalize_observations": True}, "DQN": REPLAY | {"seed": None}}
    for name, settings in runs.items():
        with strategy.scope():
            algorithm = getattr(tfrl, name)(DISCRETE, **settings, log_dir=folder / f"{name}-logs-{index}")
        algorithm.learn(14, callbacks=Fragments(), progress=False).save(folder / f"{name}-saved-{index}")
        found |= {f"{name}/state/{key}": value for key, value in algorithm.policy.get_state().items()}
        algorithm.close()
    with strategy.scope(), pytest.raises(tfrl.ConfigError, match="workers differ in lr"):
        tfrl.PPO(DISCRETE, lr=0.1 + int(index))
    np.savez(folder / f"worker-{index}.npz", **found)


if __name__ == "__main__":
    program, folder, *rest = sys.argv[1:]
    mirrored(Path(folder), rest) if program == "mirrored" else worker(Path(folder), *rest)
