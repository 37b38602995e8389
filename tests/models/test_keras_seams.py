"""Where a Keras habit meets a policy, it takes effect or is named."""

import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers, optimizers, regularizers
from keras_support import SETTINGS, actions_of, keras_settings, policy_class, rows_for
from probes import RAW, TINY, TINY_LSTM, Counter, assert_identical, box, differ, samples, transitions

import tfrl

OBS, ACTIONS = box(4), spaces.Discrete(2)
ROWS = transitions(OBS, ACTIONS, 8)


def dqn(make, compile="eager", config=None, **hooks):
    cls = tfrl.DQNPolicy.with_updates(make_model=lambda *_: make(), **hooks)
    return cls(OBS, ACTIONS, {"seed": 0, "compile": compile, "grad_clip": None} | (config or {}))


def total_loss(policy):
    return policy.learn_on_batch(ROWS)["learner_stats"]["total_loss"]


def ones(**settings):
    return lambda: layers.Dense(2, kernel_initializer="ones", **settings)


@pytest.mark.parametrize("compile", ["eager", "auto"])
def test_a_regulariser_joins_the_loss(compile):
    regularized = dqn(ones(kernel_regularizer=regularizers.L2(1000)), compile)
    assert total_loss(regularized) - total_loss(dqn(ones(), compile)) == pytest.approx(8000)


@pytest.mark.parametrize("compile", ["eager", "graph"])
@pytest.mark.parametrize(
    ("own", "share"),
    [(lambda model: 0.0, 1), (lambda model: sum(model.losses), 1), (lambda model: sum(model.losses) / 2, 0.5)],
    ids=["leaves them out", "adds them", "adds half"],
)
def test_a_users_loss_has_each_penalty_once(own, share, compile):
    def loss_fn(policy, model, dist_class, batch):
        value = tf.reduce_sum(model(batch["obs"], training=True) * 0.0) + own(model)
        return tfrl.Loss(value, {"reported": sum(model.losses)})

    make = ones(kernel_regularizer=regularizers.L2(1), activity_regularizer=regularizers.L1(1.0))
    stats = dqn(make, compile, loss_fn=loss_fn).learn_on_batch(ROWS)["learner_stats"]
    assert stats["reported"] > 8.1
    assert stats["total_loss"] == pytest.approx(share * stats["reported"])


@pytest.mark.medium
@pytest.mark.parametrize("compile", ["eager", "auto"])
def test_loss_scaling_takes_the_same_steps_and_gives_the_same_gradients(compile):
    scaled, plain = (
        dqn(
            ones(),
            compile,
            {"grad_clip": 0.5, "train_batch_size": 8},
            optimizer_fn=lambda *_, wrap=wrap: wrap(optimizers.SGD(0.1)),
        )
        for wrap in (optimizers.LossScaleOptimizer, lambda optimizer: optimizer)
    )
    for policy in (scaled, plain):
        policy.learn_on_batch(ROWS)
        policy.apply_gradients(policy.compute_gradients(ROWS)[0])
    np.testing.assert_allclose(scaled.compute_gradients(ROWS)[0][0], plain.compute_gradients(ROWS)[0][0], atol=1e-6)
    np.testing.assert_allclose(scaled.model.get_weights()[0], plain.model.get_weights()[0], atol=1e-6)


def test_an_overflow_lowers_the_scale_and_is_no_error_but_a_nan_loss_is():
    with keras_settings("mixed_float16"):
        policy = dqn(ones(), "graph", RAW)
    optimizer, first = policy.optimizers["loss"], policy.model.get_weights()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        policy.learn_on_batch(ROWS | {"rewards": np.full(8, 1000.0)})
    assert float(optimizer.dynamic_scale.numpy()) == 2**14
    assert_identical(policy.model.get_weights(), first)
    with pytest.raises(tfrl.NonFiniteError):
        policy.learn_on_batch(ROWS | {"obs": np.full((8, 4), 1e30)})


def noisy():
    return [layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.5)]


@pytest.mark.parametrize("is_plain", [False, True])
def test_only_learning_is_in_training_mode(is_plain):
    if is_plain:
        policy = dqn(lambda: keras.Sequential([*noisy(), layers.Dense(2)]), "graph")
    else:
        policy = policy_class("DQN", noisy, optimizers.SGD)(OBS, ACTIONS, {"compile": "graph"})
    first = policy.get_weights()
    assert_identical(policy.compute_td_error(ROWS), policy.compute_td_error(ROWS))
    assert_identical(*(policy.compute_actions(ROWS["obs"])[2]["action_dist_inputs"] for _ in range(2)))
    assert_identical(policy.get_weights(), first)
    target = [each.numpy() for each in policy.target_model.variables]
    policy.learn_on_batch(ROWS)
    assert policy.model.non_trainable_weights[0].numpy().any()
    assert_identical([each.numpy() for each in policy.target_model.variables], target)


def test_a_pass_that_fails_leaves_no_trace_in_the_statistics():
    policy = dqn(lambda: keras.Sequential([*noisy(), layers.Dense(2)]), "graph")
    first = policy.model.get_weights()
    with pytest.raises(tfrl.NonFiniteError):
        policy.learn_on_batch(ROWS | {"obs": 3e38 * np.sign(ROWS["obs"])})
    assert_identical(policy.model.get_weights(), first)


class Stubborn(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, layers.Dense(2)

    def call(self, obs):
        return self.head(self.layer(obs, training=True))


class Stepping(keras.Sequential):
    def train_step(self, data): ...


def compiled():
    model = keras.Sequential([layers.Dense(2)])
    model.compile("sgd")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stubborn(layers.Dropout(0.5)), "training=True"),
        (lambda: Stubborn(layers.BatchNormalization()), "training=True"),
        (
            lambda: keras.Sequential(
                [layers.Lambda(lambda x: tf.nn.dropout(x, 0.1) + tf.random.normal([4])), layers.Dense(2)]
            ),
            "random",
        ),
        (lambda: Stepping([layers.Dense(2)]), "train_step would never run"),
    ],
)
def test_what_a_policy_cannot_honour_is_refused(make, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        dqn(make)


def test_a_backbone_may_have_been_compiled():
    with pytest.warns(UserWarning, match="model.compile has no effect"):
        dqn(compiled)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_dropout_inside_a_recurrent_layer_is_no_cause_for_a_warning(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        dqn(lambda: keras.Sequential([layers.Reshape((2, 2)), kind(2, dropout=0.5, recurrent_dropout=0.5)]))


@pytest.mark.slow
def test_a_vocabulary_is_exported(tmp_path):
    def make_model(*_):
        scores = layers.Embedding(4, 4, embeddings_initializer="identity")
        return keras.Sequential([layers.IntegerLookup(vocabulary=[70, 30, 50]), scores])

    config = {"model": {"embeddings": {"obs": 1}}}
    policy = tfrl.DQNPolicy.with_updates(make_model=make_model)(spaces.Discrete(100), spaces.Discrete(4), config)
    policy.export_model(tmp_path)
    serve = tf.saved_model.load(tmp_path).signatures["serving_default"]
    assert serve(obs=tf.constant([30, 31, 50, 70], tf.int64))["actions"].numpy().tolist() == [2, 0, 3, 1]


def test_a_stateful_layer_is_refused():
    with pytest.raises(tfrl.ConfigError, match="stateful=True.*get_initial_state"):
        dqn(lambda: keras.Sequential([layers.Reshape([4, 1]), layers.GRU(2, stateful=True)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"groups": 2}, {"data_format": "channels_first", "strides": 2, "padding": "same"}]
)
def test_a_convolution_that_keras_compiles_is_exported_without_xla(settings, tmp_path):
    model = [lambda: layers.Conv2D(4, 3, **settings), layers.Flatten, lambda: layers.Dense(2)]
    cls = tfrl.DQNPolicy.with_updates(make_model=lambda *_: keras.Sequential([make() for make in model]))
    policy, obs = cls(box(6, 7, 2), ACTIONS), samples(box(6, 7, 2), 3)
    expected = policy.scores(obs)
    policy.export_model(tmp_path)
    served = tf.saved_model.load(tmp_path).signatures["scores"](obs=tf.constant(obs))
    np.testing.assert_allclose(served["scores"], expected, atol=1e-5)


def test_two_objectives_cannot_share_an_optimizer():
    optimizer = optimizers.SGD()
    with pytest.raises(tfrl.ConfigError, match="shares its optimizer"):
        policy_class("DDPG", noisy, lambda: optimizer)(OBS, box(1))


def test_learn_ends_on_the_moving_averages_as_fit_does():
    cls = tfrl.VPGPolicy.with_updates(optimizer_fn=lambda policy, _: policy.adam(use_ema=True, ema_momentum=0.75))
    learned, trained = (
        tfrl.VPG("CartPole-v1", policy_class=cls, model=TINY, seed=0, compile="graph") for _ in range(2)
    )
    first = learned.policy.model.get_weights()
    assert_identical(learned.learn(0, progress=False).policy.model.get_weights(), first)
    history = [trained.train() and trained.policy.model.get_weights()[0] for _ in range(2)]
    learned.learn(trained.env_steps, progress=False)
    np.testing.assert_allclose(learned.policy.model.get_weights()[0], 0.75 * history[0] + 0.25 * history[1], atol=1e-6)


@pytest.mark.medium
@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.SGD(0.1, momentum=0.9, nesterov=True, clipvalue=0.05, weight_decay=0.1),
        lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.1, 4), amsgrad=True, global_clipnorm=0.1),
        lambda: optimizers.RMSprop(0.01, centered=True, clipnorm=0.1, gradient_accumulation_steps=2),
        lambda: optimizers.Lion(0.01),
        lambda: optimizers.Adafactor(0.01),
        lambda: optimizers.Nadam(0.01),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_an_optimizers_arguments_act_as_in_keras_also_across_a_checkpoint(make, tmp_path):
    policy, plain, optimizer = (
        dqn(ones(), "auto", RAW | {"train_batch_size": 8, "huber_threshold": 1.0}, optimizer_fn=lambda *_: make()),
        ones()(),
        make(),
    )
    plain.build([8, 4])
    rows = ROWS | {"terminateds": np.ones(8, bool)}
    for update in range(4):
        if update == 1:
            state, policy = policy.get_state(), type(policy)(OBS, ACTIONS, policy.config)
            policy.set_state(state)
        policy.learn_on_batch(rows)
        with tf.GradientTape() as tape:
            taken = tf.gather(plain(rows["obs"]), rows["actions"], batch_dims=1)
            loss = keras.losses.huber(rows["rewards"], taken)
        optimizer.apply(tape.gradient(loss, plain.weights), plain.weights)
    np.testing.assert_allclose(policy.model.get_weights()[0], plain.get_weights()[0], atol=1e-5)


@pytest.mark.parametrize("family", ["DQN", "DDPG"])
def test_a_backbone_from_outside_does_not_move_the_target(family, tmp_path):
    backbone = keras.Sequential([keras.Input([4]), layers.Dense(3), layers.BatchNormalization()])
    cls = policy_class(family, lambda: [backbone], lambda: optimizers.SGD(0.1))
    config = {"compile": "graph", "tau": 0.5, "target_network_update_freq": 2} | SETTINGS[family]
    policy, rows = cls(OBS, actions_of(family), config), rows_for(family, OBS)

    def of_target(policy):
        target = policy.target_model
        return [target(rows["obs"]).numpy(), target.q_values(rows["obs"], np.ones((8, 1)))[0].numpy()]

    before, first = of_target(policy), backbone.get_weights()[0]
    policy.learn_on_batch(rows)
    assert differ(backbone.get_weights()[0], first)
    assert_identical(of_target(policy), before)
    policy.learn_on_batch(rows)
    np.testing.assert_allclose(policy.target_model.get_weights()[0], (first + backbone.get_weights()[0]) / 2, atol=1e-6)
    policy.save(tmp_path)
    assert_identical(of_target(tfrl.load_policy(tmp_path, policy_class=cls)), of_target(policy))


def test_a_frozen_backbone_is_shared_and_stays_as_it_is():
    backbone = keras.Sequential([keras.Input([4]), *noisy()])
    backbone.trainable = False
    policy = dqn(
        lambda: keras.Sequential([backbone, layers.Dense(2)]), config={"target_network_update_freq": 0, "tau": 0.3}
    )
    first = backbone.get_weights()
    policy.learn_on_batch(ROWS)
    assert policy.target_model.layers[0] is backbone
    assert_identical(backbone.get_weights(), first)
    backbone.trainable = True
    with pytest.raises(tfrl.ConfigError, match="was frozen when the policy was built"):
        policy.learn_on_batch(ROWS)


def test_a_layer_can_be_frozen_and_unfrozen_between_updates():
    policy = dqn(lambda: keras.Sequential([*noisy(), layers.Dense(2)]), "graph")
    for trainable in (True, False, True):
        for layer in policy.model.layers[:2]:
            layer.trainable = trainable
        before = policy.model.get_weights()
        policy.learn_on_batch(ROWS)
        moved = [differ(old, new) for old, new in zip(before, policy.model.get_weights(), strict=True)]
        assert (moved[0], moved[4], moved[-1]) == (trainable, trainable, True)  # A kernel, a moving mean, the head.
    policy.model.trainable = False
    with pytest.raises(tfrl.ConfigError, match="frozen"):
        policy.learn_on_batch(ROWS)


def test_an_adapted_normalization_layer_comes_back_from_a_checkpoint(tmp_path):
    data = [np.float32([[0] * 4, [10] * 4])]

    def make():
        normalization = layers.Normalization()
        normalization.adapt(data[0])
        return keras.Sequential([normalization, layers.Dense(2)])

    policy = dqn(make, "graph")
    policy.save(tmp_path)
    data[0] = data[0] - 7  # Another process may have other data, or none.
    loaded = tfrl.load_policy(tmp_path, policy_class=type(policy))
    assert_identical(loaded.scores(ROWS["obs"]), policy.scores(ROWS["obs"]))
    assert_identical(loaded.compute_td_error(ROWS), policy.compute_td_error(ROWS))


def test_the_value_bootstrap_sees_the_raw_observation():
    class FromRaw(tfrl.models.ActorCritic):
        def compute_values(self, batch):
            return batch.raw["obs"][:, 0]

    cls = tfrl.PPOPolicy.with_updates(make_model=lambda policy, obs, actions, config: FromRaw(obs, actions))
    settings = {"num_envs": 1, "rollout_fragment_length": 2, "gamma": 0.5, "lambda_": 0, "compile": "graph"}
    settings["normalize_rewards"] = False
    group = tfrl.PPO(
        lambda: Counter(lengths=[99]), policy_class=cls, normalize_observations=True, **settings
    ).env_runner_group
    group.sample(), group.sync_weights()
    assert group.sample()["value_targets"][-1] == pytest.approx(1 + 0.5 * 4)


NESTED = spaces.Dict(image=box(6, 6, 1), id=spaces.Discrete(9), recent=spaces.Sequence(box(2)))
FEATURES = TINY | {"embeddings": {"id": 2}, "max_lengths": {"recent": 3}}


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "space", "model"),
    [("PPO", OBS, TINY_LSTM), ("VPG", OBS, TINY), ("DQN", NESTED, FEATURES), ("SAC", OBS, TINY), ("BanditTF", OBS, {})],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_built_in_model_is_whole_in_a_keras_file(name, space, model, tmp_path):
    policy = getattr(tfrl, f"{name}Policy")(space, actions_of(name), {"model": model, "compile": "eager"})
    rng = np.random.default_rng(0)
    policy.model.set_weights([rng.normal(size=each.shape) for each in policy.model.get_weights()])
    policy.model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(policy.model)
    assert_identical(loaded.get_weights(), policy.model.get_weights())
    batch = {"obs": policy.codec.encode_obs(samples(policy.observation_space, 3))}
    assert_identical(*(each.forward_inference(batch)["action_dist_inputs"].numpy() for each in (loaded, policy.model)))


@pytest.mark.slow
def test_a_keras_file_loads_in_a_new_process(tmp_path):
    tfrl.DQNPolicy(OBS, ACTIONS).model.save(tmp_path / "model.keras")
    script = "import keras, sys, tfrl; print(keras.models.load_model(sys.argv[1])(keras.ops.ones([1, 4])).shape)"
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "model.keras"], capture_output=True, text=True)
    assert result.stdout == "(1, 2)\n", result.stderr
