"""Ids, lists of varying length, and the layouts of images."""

import warnings

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import TINY, assert_identical, box, differ, samples, transitions

import tfrl

ACTIONS = spaces.Discrete(2)


@pytest.fixture(autouse=True)
def no_other_warning():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


def seen_by_a_model(space, obs, model=None, **config):
    """The encoded observation, as a user's model gets it."""
    cls = tfrl.build_tf_policy(
        "Spy",
        make_model=lambda *_: Blind(),
        extra_action_out_fn=lambda policy, batch, model_out: {"seen": batch["obs"]},
    )
    return cls(space, ACTIONS, {"model": model or {}, "compile": "graph", **config}).compute_actions(obs)[2]["seen"]


class Blind(keras.Model):
    def call(self, obs):
        return tf.zeros([tf.shape(tf.nest.flatten(obs)[0])[0], 2])


def of_kind(policy, kind):
    return [each for each in policy.model.weights if kind in each.path]


def test_ids_reach_a_model_exactly_and_are_never_normalised():
    ids = box(1, low=0, high=2**40, dtype=np.int64)
    space = spaces.Dict(user=ids, kind=spaces.Discrete(10**7, start=1), x=box(1))
    obs = {"user": [[20_000_001]], "kind": [9_999_999], "x": [[0.5]]}
    seen = seen_by_a_model(space, obs, {"embeddings": {"user": 4, "kind": 4}}, normalize_observations=True)
    assert (seen["user"].tolist(), seen["kind"].tolist(), seen["user"].dtype) == ([[20_000_001]], [9_999_999], np.int64)
    with pytest.raises(tfrl.DataError, match="user.*-1.*outside"):
        seen_by_a_model(space, obs | {"user": [[-1]]}, {"embeddings": {"user": 4, "kind": 4}})


@pytest.mark.parametrize(
    ("leaf", "config", "message"),
    [
        (box(1, low=0, high=10**8, dtype=np.int64), {}, "rounded to float32"),
        (box(1, low=0, high=1000, dtype=np.int32), {"normalize_observations": True}, "normalised"),
        (spaces.Discrete(50_000), {}, "50,000 one-hot"),
    ],
)
def test_what_looks_like_ids_is_warned_of(leaf, config, message):
    with pytest.warns(UserWarning, match=f'{message}.*"embeddings": {{"user"'):
        seen_by_a_model(spaces.Dict(user=leaf), {"user": samples(leaf, 1)}, **config)


def test_so_are_categories_that_a_model_would_embed_one_hot():
    embedding = [keras.layers.Embedding(5, 2), keras.layers.Flatten(), keras.layers.Dense(2)]
    with pytest.warns(UserWarning, match='one-hot.*"embeddings": {"obs"'):
        tfrl.VPGPolicy.with_updates(make_model=lambda *_: keras.Sequential(embedding))(spaces.Discrete(5), ACTIONS)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"embeddings": {"usr": 2}}, "'usr'.*'user'"),
        ({"embeddings": {"x": 2}}, "holds no ids"),
        ({"embeddings": {"user": 0}}, "at least 1"),
        ({"embeddings": {"user": 16, "any": 16}}, "GB.*bounds"),
        ({"max_lengths": {"user": 2}}, "no Sequence"),
        ({"channels": "frist"}, "'first'"),
    ],
)
def test_a_setting_that_fits_no_key_is_refused(model, message):
    space = spaces.Dict(user=spaces.Discrete(3), x=box(1), any=box(low=0, high=2**62, dtype=np.int64))
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.PPOPolicy(space, ACTIONS, {"model": model})


def test_each_id_has_its_own_row():
    space = spaces.Dict(
        a=spaces.Discrete(4, start=-1),
        b=spaces.MultiDiscrete([2, 3], start=[5, 0]),
        c=box(2, low=7, high=9, dtype=np.int32),
    )
    policy = tfrl.VPGPolicy(
        space,
        ACTIONS,
        {"model": TINY | {"embeddings": dict.fromkeys("abc", 2)}, "compile": "eager", "standardize_returns": False},
    )
    before = [each.numpy() for each in of_kind(policy, "embeddings")]
    policy.learn_on_batch({"obs": {"a": [2], "b": [[6, 0]], "c": [[9, 7]]}, "actions": [0], "returns": [1.0]})
    moved = [
        np.flatnonzero((old != new.numpy()).any(1)).tolist()
        for old, new in zip(before, of_kind(policy, "embeddings"), strict=True)
    ]
    assert ([len(each) for each in before], moved) == ([4, 5, 3], [[3], [1, 2], [0, 2]])


@pytest.mark.medium
@pytest.mark.parametrize("make", [keras.optimizers.SGD, keras.optimizers.Adagrad, keras.optimizers.Adam])
def test_a_large_table_gets_sparse_gradients_and_the_step_of_dense_ones(make):
    kinds = []

    class Spy(make):
        def update_step(self, gradient, variable, learning_rate):
            kinds.append((variable.shape[0], isinstance(gradient, tf.IndexedSlices)))
            super().update_step(gradient, variable, learning_rate)

    space, config = spaces.Discrete(100_000), {"model": TINY | {"embeddings": {"obs": 2}}, "grad_clip": 0.01, "seed": 0}
    cls = tfrl.DQNPolicy.with_updates(optimizer_fn=lambda *_: Spy(0.1))
    sparse, dense = (cls(space, ACTIONS, config | {"train_batch_size": 8}) for _ in range(2))
    rows = transitions(space, ACTIONS, 8) | {"obs": np.array([5, 5, 5, 99_999, 7, 7, 1, 2])}
    sparse.learn_on_batch(rows)
    assert (100_000, True) in kinds and (100_000, False) not in kinds
    dense.apply_gradients(dense.compute_gradients(rows)[0])
    for ours, theirs in zip(sparse.model.get_weights(), dense.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Basket(gymnasium.Env):
    """Pays for saying whether the list holds item 3, wherever that is."""

    action_space = ACTIONS

    def __init__(self, action_space=ACTIONS, stack=False):
        item = spaces.Dict(id=spaces.Discrete(6), price=box(1, low=0, high=100))
        self.observation_space = spaces.Dict(basket=spaces.Sequence(item, stack=stack), hour=box(1))
        self.action_space, self.stack = action_space, stack

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ids = self.np_random.integers(6, size=self.np_random.integers(5))
        columns = {"id": self.ids, "price": np.full((len(self.ids), 1), 50, np.float32)}
        items = columns if self.stack else tuple({"id": each, "price": np.float32([50])} for each in self.ids)
        return {"basket": items, "hour": np.zeros(1, np.float32)}, {}

    def step(self, action):
        reward = float((np.ravel(action)[0] > 0) == (3 in self.ids))
        return self.reset()[0], reward, True, False, {}


LISTS = {"fcnet_hiddens": [16], "max_lengths": {"basket": 4}, "embeddings": {"basket/id": 4}}


def test_a_list_is_padded_and_masked_in_any_form_that_it_comes():
    space, model = spaces.Sequence(spaces.Discrete(3, start=1)), {"max_lengths": {"obs": 2}}
    seen = seen_by_a_model(space, [(3,), (), [1, 2]], model)
    assert seen["mask"].tolist() == [[1, 0], [0, 0], [1, 1]]
    assert seen["items"][seen["mask"] > 0].tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    assert_identical(seen_by_a_model(space, {"items": [[3, 1], [1, 1], [1, 2]], "mask": seen["mask"]}, model), seen)
    with pytest.raises(tfrl.DataError, match="has 3 items, but model.max_lengths allows 2"):
        seen_by_a_model(space, [(1, 1, 1)], model)
    with pytest.raises(tfrl.UnsupportedSpaceError, match="max_lengths"):
        seen_by_a_model(space, [(1,)])


def test_pooling_minds_neither_order_nor_padding_and_the_normaliser_counts_real_items():
    config = {"model": TINY | {"max_lengths": {"obs": 3}}, "normalize_observations": True, "compile": "eager"}
    policy = tfrl.DQNPolicy(spaces.Sequence(box(1)), ACTIONS, config)
    scores = policy.scores([[[0.1], [0.7]], [[0.7], [0.1]], [[0.1]], []])
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-6)
    assert differ(scores[0], scores[2]) and np.isfinite(scores).all()
    assert_identical(policy.scores({"items": [[[0.1], [9], [9]]], "mask": [[1, 0, 0]]}), policy.scores([[[0.1]]]))
    obs = [[[0.25], [0.75]], [[0.5]]]
    policy.learn_on_batch(policy.observe(transitions(box(1), ACTIONS, 2) | {"obs": obs, "new_obs": obs}))
    assert (policy.get_state()["obs_moments/0/count"], policy.get_state()["obs_moments/0/mean"]) == (3, 0.5)


@pytest.mark.slow
def test_a_policy_learns_what_is_in_a_list():
    # Once every reward is 1, standardised advantages are only the critic's noise, and large steps on them unlearn.
    steady = {"lr": 0.003, "standardize_advantages": False}
    ppo = tfrl.PPO(
        Basket, model=LISTS, num_envs=8, rollout_fragment_length=16, normalize_observations=True, seed=0, **steady
    )
    assert ppo.learn(3_000, progress=False).evaluate(100).mean_return > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env_config", "settings"),
    [
        ("PPO", {}, {"model": LISTS | {"use_lstm": True}, "exploration_config": {"type": "RE3", "memory_size": 8}}),
        ("DQN", {"stack": True}, {"model": LISTS, "learning_starts": 4, "n_step": 2}),
        ("SAC", {"action_space": box(1)}, {"model": LISTS, "learning_starts": 4, "train_batch_size": 4}),
    ],
    ids=["PPO", "DQN", "SAC"],
)
def test_ids_and_lists_go_through_training_checkpoint_and_export(name, env_config, settings, tmp_path):
    def env():
        return Basket(**env_config)

    algorithm = getattr(tfrl, name)(env, num_envs=2, rollout_fragment_length=4, compile="graph", seed=0, **settings)
    algorithm.learn(8, progress=False).save(tmp_path / "saved")
    tfrl.load(tmp_path / "saved", env).learn(8, progress=False)
    policy, obs = tfrl.load_policy(tmp_path / "saved"), [env().reset(seed=seed)[0] for seed in range(4)]
    policy.export_model(tmp_path / "served")  # Which compares the two.
    inputs = tf.saved_model.load(tmp_path / "served").signatures["serving_default"].structured_input_signature[1]
    assert (inputs["obs_basket_items_id"].shape.as_list(), inputs["obs_basket_mask"].shape.as_list()) == (
        [None, 4],
    ) * 2
    expected = [algorithm.policy.compute_single_action(each, explore=False)[0] for each in obs]
    np.testing.assert_allclose(policy.compute_actions(obs, explore=False)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "channels", "depth"),
    [
        ((12, 8, 8), "first", 12),
        ((12, 8, 8), "last", 8),
        ((8, 8, 12), None, 12),
        ((6, 9, 9), None, 6),
        ((4, 9, 9, 3), None, 12),
        ((2, 3, 9, 9), None, 6),
    ],
)
def test_the_built_in_encoder_convolves_over_the_channels(shape, channels, depth):
    policy = tfrl.DQNPolicy(box(*shape), ACTIONS, {"model": {"channels": channels}})
    assert of_kind(policy, "conv2d")[0].shape[2] == depth


@pytest.mark.parametrize("shape", [(12, 8, 8), (8, 8, 8), (5, 6, 7)])
def test_a_doubtful_guess_is_warned_of(shape):
    with pytest.warns(UserWarning, match='is read as . channels.*"channels": "first"'):
        tfrl.DQNPolicy(box(*shape), ACTIONS)


def test_channels_without_an_image_are_idle():
    with pytest.warns(UserWarning, match="channels has no effect"):
        tfrl.DQNPolicy(box(2, 3, 3), ACTIONS, {"model": {"channels": "first"}})


def test_frames_join_pixel_by_pixel_and_a_users_model_sees_them_as_they_are():
    stack, joined = box(2, 6, 7, 3), box(6, 7, 6)
    obs = samples(stack, 2)
    of_stack, of_joined = (
        tfrl.DQNPolicy(each, ACTIONS, {"seed": 0, "model": {"channels": "last"}}) for each in (stack, joined)
    )
    np.testing.assert_allclose(
        of_stack.scores(obs), of_joined.scores(np.concatenate([obs[:, 0], obs[:, 1]], -1)), atol=1e-6
    )
    assert_identical(seen_by_a_model(stack, obs), obs)
    board = samples(box(12, 8, 8), 1)
    assert_identical(seen_by_a_model(box(12, 8, 8), board, {"channels": "first"}), board.transpose(0, 2, 3, 1))


def test_a_model_that_turns_images_round_itself_gets_them_as_any_other():
    def make(*_):
        turned = [keras.layers.Permute([3, 1, 2]), keras.layers.Conv2D(1, 2, data_format="channels_first")]
        return keras.Sequential([*turned, keras.layers.Flatten(), keras.layers.Dense(2)])

    policy = tfrl.VPGPolicy.with_updates(make_model=make)(box(6, 7, 3), ACTIONS)
    assert policy.model.weights[0].shape == (2, 2, 3, 1)


@pytest.mark.parametrize(("dtype", "high", "message"), [(np.uint8, 9, "scaled to"), (np.int64, 2**30, "rounded")])
def test_ids_that_would_reach_an_embedding_changed_are_refused(dtype, high, message):
    layers = [keras.layers.Embedding(10, 2), keras.layers.Flatten(), keras.layers.Dense(2)]
    policy_class = tfrl.VPGPolicy.with_updates(make_model=lambda *_: keras.Sequential(layers))
    with pytest.raises(tfrl.ConfigError, match=f"{message}.*embeddings"):
        policy_class(box(1, low=0, high=high, dtype=dtype), ACTIONS)
