"""A traced function in NumPy gives what TensorFlow gives, or is refused."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import threadpoolctl
import tree

from tfrl.graph import kernels, numpy_function, seeds
from tfrl.graph.compilation import Compiler, nodes_of

M = tf.math
UNARY = (
    *(tf.negative, tf.square, tf.sqrt, tf.abs, tf.sign, M.reciprocal, tf.round, tf.floor, M.ceil, tf.sin, tf.cos),
    *(tf.tanh, tf.exp, M.expm1, M.log, M.log1p, tf.atanh, M.is_finite, M.is_nan, M.is_inf, M.rsqrt, tf.sigmoid),
    *(M.softplus, tf.nn.softsign, tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.selu, tf.nn.leaky_relu, tf.nn.softmax),
    *(tf.nn.log_softmax, tf.identity, tf.stop_gradient, tf.transpose),
)
BINARY = (
    *(tf.add, tf.subtract, tf.multiply, tf.divide, M.floordiv, M.floormod, tf.pow, tf.maximum, tf.minimum, tf.equal),
    *(tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal, M.squared_difference, M.divide_no_nan),
    M.multiply_no_nan,
)
REDUCTIONS = (tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min)
# Functions of x [3, 4] and y [4], which hold quarters: ties, zeros and halves are common.
CASES = {
    "unary": lambda x, y: [each(x) for each in UNARY],
    "binary": lambda x, y: [each(x, y) for each in BINARY],
    "integers": lambda x, y: [
        each(tf.cast(4 * x, tf.int32), tf.cast(tf.abs(y), tf.int32) + 1) for each in (M.floordiv, M.floormod, tf.add)
    ],
    "logic": lambda x, y: [(x > 0) & (y > 0), (x > 0) | ~(y > 0), tf.where(y > 0, x, y), tf.add_n([x, x * y, x])],
    "reductions": lambda x, y: [
        each(x, axis, keep) for each in REDUCTIONS for axis, keep in ((None, False), (-1, True), ([0], False))
    ],
    "positions": lambda x, y: [
        *(tf.argmax(x, -1, tf.int32), tf.argmin(x, 0), tf.reduce_all(x > -1, 0), tf.reduce_any(x > 1, 1)),
        tf.one_hot(tf.cast(y, tf.int32), 3, 2.0, -1.0),
        tf.gather(x, tf.cast(tf.abs(y), tf.int32), axis=1),
    ],
    "shapes": lambda x, y: [
        *(tf.reshape(x, [2, -1]), tf.squeeze(tf.expand_dims(x, 1)), tf.ensure_shape(x, [3, 4]), tf.tile(x, [2, 1])),
        *(tf.broadcast_to(y, [2, 4]), tf.fill([2], y[0]), tf.stack([x, 2 * x], -1), tf.concat([x, y[None]], 0)),
        *tf.identity_n([x, y]),
    ],
    "pieces": lambda x, y: [
        *(*tf.split(x, 2, -1), *tf.split(x, [1, -1], 1), *tf.unstack(x, axis=-1), tf.slice(x, [1, 1], [-1, 2])),
        *(x[1], x[:, -1], x[..., 1:3], x[None, ::-1, ..., None], x[-2:, ::2]),
    ],
    "products": lambda x, y: [
        *(x @ y[:, None], tf.matmul(x, x, transpose_a=True), tf.matmul(x, x, transpose_b=True), tf.nn.bias_add(x, y)),
        tf.matmul(tf.stack([x, -x]), tf.stack([x, x * y]), adjoint_b=True),
        tf.nn.conv2d(tf.reshape(tf.stack([x, x * y], -1), [1, 3, 4, 2]), tf.reshape(x, [2, 1, 2, 3]), [1, 2], "VALID"),
    ],
}


def quarters(rng):
    return [(rng.integers(-8, 9, shape) / 4).astype(np.float32) for shape in ((3, 4), (4,))]


def in_numpy(function, *examples):
    return numpy_function.NumpyFunction(Compiler("auto"), "key", lambda *args: (function(*args), {}), *examples)


def bound(made, stream=None):
    split = made.bound(itertools.repeat((0, 0)) if stream is None else stream)
    return lambda *args: split.call(*args)[0]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_kernels_agree_with_tensorflow_on_other_inputs_than_they_were_checked_on(case):
    rng = np.random.default_rng(0)
    call = bound(in_numpy(lambda seed, x, y: case(x, y), *quarters(rng)))
    for _ in range(20):
        given = quarters(rng)
        for place, (ours, theirs) in enumerate(zip(call(*given), case(*map(tf.constant, given)), strict=True)):
            assert (ours.dtype, ours.shape) == (theirs.numpy().dtype, theirs.shape), place
            np.testing.assert_allclose(np.float64(ours), np.float64(theirs), 1e-5, 1e-6, err_msg=str(place))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_deferred_outputs_are_those_of_each_call_to_the_bit(case):
    rng = np.random.default_rng(0)
    at_once = bound(in_numpy(lambda seed, x, y: case(x, y), *quarters(rng)))
    made = numpy_function.NumpyFunction(Compiler("auto"), "key", lambda seed, x, y: (x + 1, case(x, y)), *quarters(rng))
    split, calls = made.bound(itertools.repeat((0, 0))), [quarters(rng) for _ in range(5)]
    for count in (1, 3, 4, 5):  # As many calls as an axis is long would hide a wrong broadcast.
        found = split.finish([split.call(*given)[1] for given in calls[:count]])
        for ours, each in zip(found, zip(*(at_once(*given) for given in calls[:count]), strict=True), strict=True):
            np.testing.assert_array_equal(ours, np.array(each), strict=True)


def test_only_what_the_first_outputs_need_is_computed_at_each_call(monkeypatch):
    shapes, scale, x = [], tf.Variable([1.0, 2.0]), np.zeros(2, np.float32)
    monkeypatch.setitem(kernels._DIRECT, "Exp", lambda x: shapes.append(x.shape) or np.exp(x))

    def function(seed, x):
        return tf.exp(x), {"late": tf.exp(x + scale), "drawn": seeds.uniform([], seed), "fixed": tf.ones([1])}

    made = numpy_function.NumpyFunction(Compiler("auto"), "key", function, x)
    split = made.bound(zip(itertools.repeat(7), itertools.count()))
    shapes.clear()
    later = split.finish([split.call(x + step)[1] for step in range(3)])
    assert shapes == [(2,), (2,), (2,), (3, 2)]
    np.testing.assert_allclose(later["late"], np.exp([[1, 2], [2, 3], [3, 4]]), 1e-6)
    assert (later["fixed"].tolist(), len(set(later["drawn"]))) == ([[1.0]] * 3, 3)


def test_deferred_outputs_use_the_variables_as_they_were_bound():
    scale, x = tf.Variable(2.0), np.ones(2, np.float32)
    made = numpy_function.NumpyFunction(
        Compiler("auto"), "key", lambda seed, x: (x * (scale + 1), x * tf.square(scale)), x
    )
    split = made.bound(itertools.repeat((0, 0)))
    scale.assign(5.0)
    first, notes = zip(*(split.call(x) for _ in range(3)), strict=True)
    assert np.array(first)[:, 0].tolist() == [3, 3, 3]
    assert split.finish(notes)[:, 0].tolist() == [4, 4, 4]


def test_those_cases_reach_every_kernel():
    specs = tf.TensorSpec([3, 4]), tf.TensorSpec([4])
    traces = (tf.function(case, autograph=False).get_concrete_function(*specs) for case in CASES.values())
    assert {*kernels._DIRECT, *kernels._FACTORIES} - {node.op for each in traces for node in nodes_of(each)} == set()


def test_variables_are_those_of_the_last_read_and_draws_those_of_each_seed(monkeypatch):
    monkeypatch.setattr(numpy_function, "_MAX_STEPS_DRAWN", 4)
    scale, stream, x = tf.Variable(2.0), tf.Variable([7, 0], dtype=tf.int64), np.ones(3, np.float32)

    def function(seed, x):
        return {"noisy": (x * tf.exp(scale) + seeds.normal([3], seed),), "flat": seeds.uniform([], seed)}

    made, under_xla = in_numpy(function, x), tf.function(function, jit_compile=True)
    before = bound(made, seeds.taken(stream, 6))
    scale.assign(0.0)
    found = [before(x) for _ in range(9)]
    assert stream.numpy().tolist() == [7, 9]
    found += [bound(made, seeds.taken(stream, 1))(x)]
    for count, each in enumerate(found, 1):
        scale.assign(2.0 if count < 10 else 0.0)
        wanted = under_xla(tf.constant([7, count]), x)
        tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), each, wanted)


def test_what_it_cannot_do_is_refused_with_the_reason(monkeypatch):
    total, x = tf.Variable(0.0), np.float32([[1, -2]])
    refused = {
        "no kernel for Lgamma": lambda x: M.lgamma(x),
        "AssignAddVariableOp has state": lambda x: x + total.assign_add(1.0),
        "RandomUniform has state": lambda x: x + tf.random.uniform([]),
        "a dtype": lambda x: tf.cast(x, tf.float16) * 2,
        "no fixed shape": lambda x: tf.reduce_sum(x * [[1.0], [2]], tf.argmin(x[0])),
        "large enough": lambda x: tf.reduce_sum(tf.tile(x, [1000, 500])),
    }
    for reason, function in refused.items():
        with pytest.raises(kernels.Unsupported, match=reason):
            in_numpy(lambda seed, x, function=function: function(x), x)
    assert total.numpy() == 0
    monkeypatch.setitem(kernels._DIRECT, "Tanh", np.sin)
    with pytest.raises(kernels.Unsupported, match="Tanh gives another result"):
        in_numpy(lambda seed, x: tf.tanh(x), x)


def test_a_large_product_runs_on_one_thread_and_leaves_blas_as_it_was(monkeypatch):
    def counts():
        return {each.num_threads for each in numpy_function._blas().lib_controllers}

    seen, x = [], np.ones((8, 256), np.float32)
    monkeypatch.setitem(kernels._DIRECT, "Tanh", lambda x: seen.append(counts()) or np.tanh(x))
    with threadpoolctl.threadpool_limits(2, "blas"):
        bound(in_numpy(lambda seed, x: tf.tanh(x @ tf.ones([256, 256])), x))(x)
        assert (seen[-1], counts()) == ({1}, {2})
