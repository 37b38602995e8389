"""Adam with joined moments takes the steps of Keras's, and is saved as that is."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrl.graph.packing import JoinedAdam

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
