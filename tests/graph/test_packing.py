"""Packed tensors come apart as they were, and Adam with joined moments takes the steps of Keras's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW

import tfrl
from tfrl.graph.packing import SMALL, JoinedAdam, side_by_side

SHAPES = [((3, 2), "float32"), ((), "float32"), ((200, 100), "float32"), ((2,), "float64"), ((4,), "float32")]


def make_variables():
    rng = np.random.default_rng(0)
    made = [keras.Variable(rng.normal(size=shape), dtype=dtype) for shape, dtype in SHAPES]
    made[0].constraint = keras.constraints.NonNeg()
    return made


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 0.1, "weight_decay": 0.1, "clipvalue": 0.5},
        {"use_ema": True, "ema_overwrite_frequency": 2, "loss_scale_factor": 8.0},
        {"gradient_accumulation_steps": 2},
        {"amsgrad": True},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_it_takes_the_steps_of_keras_with_any_settings_and_any_subset(settings):
    rng, ours, theirs = np.random.default_rng(1), make_variables(), make_variables()
    joined, plain = JoinedAdam(0.1, **settings), keras.optimizers.Adam(0.1, **settings)
    saved = joined.join(ours)
    plain.build(theirs)
    for chosen, missing in (((0, 1, 2, 3, 4), ()), ((4, 0), ()), ((0, 1, 2, 3, 4), (1, 4)), ((2, 3), ())):
        gradients = [None if i in missing else tf.constant(rng.normal(size=SHAPES[i][0]), SHAPES[i][1]) for i in chosen]
        for optimizer, variables in ((joined, ours), (plain, theirs)):
            optimizer.apply(gradients, [variables[i] for i in chosen])
    for mine, other in zip([*ours, *saved], [*theirs, *plain.variables], strict=True):
        assert mine.numpy().shape == other.numpy().shape
        np.testing.assert_allclose(mine.numpy(), other.numpy(), rtol=1e-5, atol=1e-6)


def test_the_rows_of_a_table_count_as_their_dense_gradient():
    tables = [keras.Variable(np.ones((5000, 4), "f")) for _ in range(2)]
    joined, plain = JoinedAdam(0.1), keras.optimizers.Adam(0.1)
    joined.join(tables[:1])
    for row in (3, 9):
        gradient = tf.IndexedSlices(tf.ones([1, 4]), tf.constant([row]), tf.constant([5000, 4]))
        joined.apply([gradient], tables[:1])
        plain.apply([gradient], tables[1:])
    np.testing.assert_allclose(*(each.numpy() for each in tables), rtol=1e-6)


def test_what_is_saved_can_be_put_back_one_variable_at_a_time():
    optimizer = JoinedAdam()
    saved = optimizer.join(make_variables())
    assert len(optimizer.variables) == 2 + 2 * 3  # The small float32 ones, the large one and the float64 one.
    for number, each in enumerate(saved):
        each.assign(np.full(each.shape, number))
    assert [np.unique(each.numpy()).tolist() for each in saved] == [[number] for number in range(12)]


def test_small_tensors_go_side_by_side_and_come_apart_again():
    rng = np.random.default_rng(0)
    small = [tf.constant(rng.normal(size=shape), tf.float32) for shape in ((2, 3), (), (4,))]
    others = [
        tf.ones([SMALL + 1]),
        tf.ones([2], tf.float16),
        tf.IndexedSlices(tf.ones([1, 2]), tf.range(1)),
        tf.ones([0]),
    ]
    mixed = [others[0], small[0], *others[1:3], *small[1:], others[3]]
    (vector, *rest), apart = side_by_side(mixed)
    assert vector.shape == [11] and list(map(id, rest)) == list(map(id, others))
    for found, given in zip(apart([2 * vector, *rest]), mixed, strict=True):
        assert type(found) is type(given)
        wanted = 2 * given if id(given) in map(id, small) else given
        np.testing.assert_array_equal(*(getattr(each, "values", each) for each in (found, wanted)), strict=True)


def test_large_and_small_gradients_that_are_not_clipped_take_one_step():
    rows = {"obs": np.ones((4, 1)), "new_obs": np.ones((4, 1)), "actions": [0] * 4, "rewards": np.ones(4)}
    rows |= {name: np.zeros(4, bool) for name in ("terminateds", "truncateds")}
    settings = {"model": {"fcnet_hiddens": [129, 128]}, "grad_clip": None, "compile": "graph", "seed": 0}
    policy = tfrl.DQNPolicy(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), settings | RAW)
    before = policy.model.get_weights()
    policy.learn_on_batch(rows)
    for old, new in zip(before, policy.model.get_weights(), strict=True):  # Adam's first step is as long as its rate.
        assert np.abs(new - old).max() == pytest.approx(policy.config.lr, rel=0.01)
