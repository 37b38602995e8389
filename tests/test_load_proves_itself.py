"""A load gives the policy that was saved, with whatever its layers hold, or it is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras_support import keras_settings
from probes import RAW, TINY, AnySpaces, assert_identical, box, differ, transitions

import tfrl
from tfrl.policy import probes
from tfrl.storage import checkpoint

layers = keras.layers
IDS = box(1, low=0, high=np.inf)
OBS = np.float32([[3], [40_000], [70_000], [12]])
QUICK = {"seed": 0, "compile": "graph"}


class Apply(layers.Layer):
    def __init__(self, function, *held):
        super().__init__()
        self.function, self.held = function, list(held)

    def call(self, inputs):
        return tf.cast(self.function(inputs, *self.held), tf.float32)


def as_text(inputs):
    return tf.strings.as_string(tf.cast(inputs[:, 0], tf.int64))


def ids(order):
    return [3, 40_000, 70_000][::order]


def tf_idf(order):
    words = list(map(str, ids(order)))
    return layers.TextVectorization(vocabulary=words, output_mode="tf_idf", idf_weights=[1.0, 2.0, 4.0][::order])


def adapted(order):
    layer = layers.Normalization()
    layer.adapt(OBS * order)
    return layer


# Each makes a layer otherwise for the orders 1 and -1.
RESTORED = {
    "IntegerLookup": lambda order: Apply(
        lambda x, lookup: lookup(tf.cast(x, tf.int64)), layers.IntegerLookup(vocabulary=ids(order))
    ),
    "StringLookup": lambda order: Apply(
        lambda x, lookup: lookup(as_text(x)),
        layers.StringLookup(vocabulary=list(map(str, ids(order))), output_mode="one_hot", mask_token=""),
    ),
    "TextVectorization": lambda order: Apply(lambda x, text: text(as_text(x)), tf_idf(order)),
    "Discretization": lambda order: Apply(lambda x, bins: bins(x), layers.Discretization([10.0, 5e4 + order * 3e4])),
    "given Normalization": lambda order: layers.Normalization(mean=order * 1e4, variance=2e8 + order * 1e8),
    "adapted Normalization": adapted,
    "bare variable": lambda order: Apply(lambda x, factor: x * factor, tf.Variable(order * 1e-4)),
}


def table(order):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64(ids(order)), np.int64([1, 2, 3])), 0)


class Table(layers.Layer):
    def __init__(self, order):
        super().__init__()
        self.table = table(order)

    def call(self, inputs):
        return tf.cast(self.table.lookup(tf.cast(inputs, tf.int64)), tf.float32)


REFUSED = {
    "a constant": lambda order: layers.Rescaling(1 + order / 50),
    "a threshold far from 0": lambda order: Apply(lambda x: x > 5e4 + order * 4e4),
    "a bare table": Table,
}


def policy_class(first_layer, base=tfrl.DQNPolicy):
    return base.with_updates("Own", make_model=lambda *_: keras.Sequential([first_layer(), layers.Dense(2)]))


def made(first_layer, space=IDS, **config):
    return policy_class(first_layer)(space, spaces.Discrete(2), QUICK | config)


@pytest.mark.parametrize("kind", RESTORED)
def test_what_make_model_makes_otherwise_is_restored_in_both_networks(kind, tmp_path):
    live, other = (made(lambda order=order: RESTORED[kind](order)) for order in (1, -1))
    rows = transitions(IDS, spaces.Discrete(2), 4) | {"obs": OBS, "new_obs": OBS[::-1]}
    assert differ(other.scores(OBS), live.scores(OBS))
    live.save(tmp_path)
    loaded = tfrl.load_policy(tmp_path, policy_class=type(other))
    other.set_weights(live.get_weights())  # As a runner gets them, after it has traced its acting.
    for policy in (loaded, other):
        assert_identical(policy.scores(OBS), live.scores(OBS))
    assert_identical(loaded.compute_td_error(rows), live.compute_td_error(rows))


def test_a_vocabulary_of_another_size_is_named(tmp_path):
    def one_hot(count):
        return Apply(
            lambda x, lookup: lookup(tf.cast(x[:, 0], tf.int64)),
            layers.IntegerLookup(vocabulary=list(range(1, count + 1)), output_mode="one_hot"),
        )

    made(lambda: one_hot(3)).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="vocabulary had 3 entries.*gives it 4"):
        tfrl.load_policy(tmp_path, policy_class=policy_class(lambda: one_hot(4)))


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_restored_is_refused(kind, tmp_path):
    same, other = (policy_class(lambda order=order: REFUSED[kind](order)) for order in (1, -1))
    env = AnySpaces(IDS, spaces.Discrete(2))
    tfrl.DQN(env, policy_class=same, **QUICK).save(tmp_path)
    for load in (tfrl.load_policy, lambda *args, **more: tfrl.load(*args, env, lr=0.5, **more).policy):
        with pytest.raises(tfrl.CheckpointError, match="not the one that was saved.*make_model"):
            load(tmp_path, policy_class=other)
        assert differ(*(load(tmp_path, policy_class=each, verify=each is same).scores(OBS) for each in (same, other)))


def test_a_critic_that_acting_leaves_out_is_probed_too(tmp_path):
    def with_critic_factor(factor):
        class Model(tfrl.models.ActorQCritics):
            def q_values(self, obs, actions):
                return super().q_values(obs * factor, actions)

        return tfrl.DDPGPolicy.with_updates(
            make_model=lambda _, obs, actions, config: Model(obs, actions, config.model)
        )

    with_critic_factor(1)(box(2), box(1), QUICK | {"model": TINY}).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="q_values"):
        tfrl.load_policy(tmp_path, policy_class=with_critic_factor(2))


@pytest.mark.parametrize(
    ("error", "is_coarse", "loads"), [(1e-4, False, True), (1e-2, False, False), (1e-2, True, True), (0.2, True, False)]
)
def test_the_rounding_of_another_version_or_device_is_allowed_for(error, is_coarse, loads, tmp_path):
    tfrl.DQNPolicy(box(3), spaces.Discrete(2), QUICK | {"model": TINY}).save(tmp_path)
    manifest = checkpoint.read_manifest(tmp_path)
    arrays = checkpoint.read_arrays(tmp_path, manifest) | {"probes/0/is_coarse": np.array(is_coarse)}
    checkpoint.write(
        tmp_path, manifest, {k: v * np.float32(1 + error) if "/outputs/" in k else v for k, v in arrays.items()}
    )
    if loads:
        assert tfrl.load_policy(tmp_path).config.model["fcnet_hiddens"] == [8]
    else:
        with pytest.raises(tfrl.CheckpointError, match=r"differs for \d+ of 32"):
            tfrl.load_policy(tmp_path)


def test_a_setting_that_changes_the_outputs_may_be_overridden(tmp_path):
    def distribution(policy, model, batch):
        return policy.distribution(model(batch["obs"]) / policy.config.temperature)

    def make_model(*_):
        return keras.Sequential([layers.Dense(2)])

    hooks = {"make_model": make_model, "action_distribution_fn": distribution}
    own = tfrl.build_tf_policy("Own", get_default_config=lambda: {"temperature": 1.0}, **hooks)
    tfrl.VPG("CartPole-v1", policy_class=own, **QUICK).save(tmp_path)
    assert tfrl.load(tmp_path, policy_class=own, temperature=9.0).config.temperature == 9


def test_probes_move_nothing_and_never_cost_a_checkpoint(tmp_path):
    def distribution(policy, model, batch):
        tf.debugging.assert_less(batch["obs"], 100.0)
        policy.calls.assign_add(1)
        return policy.distribution(model(batch["obs"]) + tf.random.stateless_normal([2], policy.next_seed()))

    own = tfrl.build_tf_policy(
        "Noisy",
        make_model=lambda *_: keras.Sequential([layers.Dense(2)]),
        before_init=lambda policy, *_: setattr(policy, "calls", policy.add_variable("calls", 0)),
        action_distribution_fn=distribution,
    )
    live = own(IDS, spaces.Discrete(2), QUICK)
    before = live.get_state()
    live.save(tmp_path)
    assert_identical(live.get_state(), before)
    assert_identical(tfrl.load_policy(tmp_path, policy_class=own).get_state(), before)
    assert tfrl.load_policy(tmp_path, policy_class=own, seed=5).config.seed == 5


@pytest.mark.parametrize("starts_frozen", [False, True])
def test_frozen_layers_are_as_they_were_saved(starts_frozen, tmp_path):
    def freeze(policy, *_):
        policy.model.layers[0].trainable = not starts_frozen

    own = policy_class(lambda: keras.Sequential([layers.Dense(3), layers.BatchNormalization()]))
    own = own.with_updates(after_init=freeze)
    live, rows = own(box(2), spaces.Discrete(2), QUICK), transitions(box(2), spaces.Discrete(2))
    live.model.layers[0].trainable = starts_frozen
    live.save(tmp_path)
    loaded, before = tfrl.load_policy(tmp_path, policy_class=own), live.model.layers[0].get_weights()
    for policy in (live, loaded):
        policy.learn_on_batch(rows)
    assert differ(loaded.model.layers[0].get_weights(), before) == starts_frozen
    assert_identical(loaded.get_state(), live.get_state())


@pytest.mark.parametrize(
    "settings", [{"dtype_policy": "mixed_bfloat16"}, {"dtype_policy": "float64", "floatx": "float64"}]
)
def test_precision_is_as_it_was_saved(settings, tmp_path):
    with keras_settings(**settings):
        live = tfrl.DQN("CartPole-v1", model=TINY, **QUICK, **RAW)
    live.save(tmp_path)
    rows = transitions(box(4), spaces.Discrete(2))
    policies = [live.policy, tfrl.load_policy(tmp_path), tfrl.load(tmp_path).policy]
    assert (keras.config.dtype_policy().name, keras.config.floatx()) == ("float32", "float32")
    for policy in policies:
        policy.learn_on_batch(rows)
        assert policy.model.dtype_policy.name == settings["dtype_policy"]
        assert_identical(policy.model.get_weights(), live.policy.model.get_weights())


@pytest.mark.parametrize("name", ["LinTS", "PPO"])
def test_replicas_explore_apart_unless_they_share_a_seed(name, tmp_path):
    live = getattr(tfrl, name)(env := AnySpaces(box(2), spaces.Discrete(9)), **QUICK)
    live.save(tmp_path)
    saved, restored = live.policy.get_state(), type(live.policy)(box(2), spaces.Discrete(9), live.config)

    def draws(policy):
        return policy.compute_actions(np.ones((40, 2)))[0]

    first, second = tfrl.load_policy(tmp_path), tfrl.load_policy(tmp_path)
    assert_identical(first.get_state(), saved)
    restored.set_state(first.get_state())
    expected = draws(live.policy)
    assert differ(drawn := draws(first), draws(second)) and differ(drawn, expected)
    assert_identical(*(draws(tfrl.load_policy(tmp_path, seed=7)) for _ in range(2)))
    assert_identical(draws(tfrl.load(tmp_path, env).policy), expected)
    assert_identical(draws(restored), expected)


@pytest.mark.parametrize(
    "noise",
    [lambda x: x + keras.random.normal(tf.shape(x)), lambda x: tf.where(tf.random.uniform(tf.shape(x)) < 0.01, 0.0, x)],
)
def test_a_random_critic_is_no_reason_to_refuse(noise, tmp_path):
    class Noisy(tfrl.models.ActorCritic):
        def compute_values(self, batch):
            return noise(super().compute_values(batch))

    own = tfrl.PPOPolicy.with_updates(make_model=lambda _, obs, actions, config: Noisy(obs, actions, config.model))
    own(box(2), spaces.Discrete(2), QUICK | {"model": TINY}).save(tmp_path)
    probed = [
        name for name in checkpoint.read_arrays(tmp_path, checkpoint.read_manifest(tmp_path)) if "outputs" in name
    ]
    assert probed and not any("critic/" in name for name in probed)
    assert tfrl.load_policy(tmp_path, policy_class=own).config.seed == 0


def test_a_save_assigns_to_no_variable_so_it_rewinds_no_other_thread(tmp_path, monkeypatch):
    ppo, outputs = tfrl.PPO("CartPole-v1", model=TINY, **QUICK), probes._outputs

    def serving_meanwhile(*args):
        drawn.append(ppo.policy.compute_actions(np.zeros((1, 4))))
        return outputs(*args)

    drawn = []
    monkeypatch.setattr(probes, "_outputs", serving_meanwhile)
    ppo.save(tmp_path)
    assert ppo.policy.get_state()["acting_seeds"][1] == len(drawn) > 0


def test_a_backbone_from_outside_that_was_frozen_later_loads_again_and_again(tmp_path):
    backbone = layers.Dense(3)
    live = made(lambda: backbone, box(2))
    backbone.trainable = False
    live.save(tmp_path)
    for _ in range(2):
        assert_identical(tfrl.load_policy(tmp_path, policy_class=type(live)).get_state(), live.get_state())
        assert not backbone.trainable


def test_a_new_seed_is_no_excuse_for_another_model(tmp_path):
    def make_model(policy, obs_space, action_space, config):
        return keras.Sequential([layers.Rescaling(1.0 + config.seed), layers.Dense(2)])

    own = tfrl.VPGPolicy.with_updates("Own", make_model=make_model)
    tfrl.VPG("CartPole-v1", policy_class=own, **QUICK).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="not the one"):
        tfrl.load(tmp_path, policy_class=own, seed=1)


def test_numbers_of_16_bits_are_probed_within_their_range(tmp_path):
    space = box(2, low=-np.inf, high=np.inf, dtype=np.float16)
    made(lambda: layers.Rescaling(1.0), space).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="not the one"):
        tfrl.load_policy(tmp_path, policy_class=policy_class(lambda: layers.Rescaling(2.0)))


def test_noise_that_a_hook_draws_while_acting_differs_between_replicas(tmp_path):
    def distribution(policy, model, batch):
        return policy.distribution(model(batch["obs"]) + tf.random.stateless_normal([2], policy.next_seed()))

    own = policy_class(layers.Identity).with_updates(action_distribution_fn=distribution)
    own(IDS, spaces.Discrete(2), QUICK).save(tmp_path)
    assert differ(
        *(tfrl.load_policy(tmp_path, policy_class=own).compute_actions(OBS)[2]["action_dist_inputs"] for _ in "ab")
    )
