"""A traced function in NumPy gives what TensorFlow gives, or is refused."""

import itertools

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import threadpoolctl
import tree

import tfrl
from tfrl.graph import kernels, numpy_function, seeds
from tfrl.graph.compilation import Compiler, nodes_of

M = tf.math
UNARY = (
    *(tf.negative, tf.square, tf.sqrt, tf.abs, tf.sign, tf.round, tf.tanh, tf.exp, M.log, M.log1p, M.rsqrt, tf.sigmoid),
    *(M.softplus, tf.nn.softsign, tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.selu, tf.nn.leaky_relu, tf.nn.softmax),
    *(tf.nn.log_softmax, tf.identity, tf.stop_gradient, tf.transpose),
)
BINARY = (
    *(tf.add, tf.subtract, tf.multiply, tf.divide, tf.pow, tf.maximum, tf.minimum, tf.equal, tf.not_equal, tf.less),
    *(tf.less_equal, tf.greater, tf.greater_equal, M.squared_difference, M.divide_no_nan, M.multiply_no_nan),
)
REDUCTIONS = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max)
SIGNED = (tf.int8, tf.int16, tf.int32, tf.int64)
# Functions of x [3, 4] and y [4], which hold quarters: ties, zeros and halves are common.
CASES = {
    "unary": lambda x, y: [each(x) for each in UNARY],
    "binary": lambda x, y: [each(x, y) for each in BINARY],
    "casts": lambda x, y: [
        *(tf.cast(x * y, each) for each in (*SIGNED, tf.bool, tf.float64)),
        *(tf.cast(tf.abs(x), each) for each in (tf.uint8, tf.uint16, tf.uint32)),
    ],
    "integers": lambda x, y: [
        *(each(tf.cast(4 * x, tf.int32), tf.cast(y, tf.int32)) for each in (tf.add, tf.multiply, tf.maximum, tf.less)),
        *(tf.cast(tf.cast(x, tf.int64), each) for each in (tf.uint8, tf.int32, tf.float32)),
    ],
    "logic": lambda x, y: [(x > 0) & (y > 0), (x > 0) | ~(y > 0), tf.where(y > 0, x, y)],
    "reductions": lambda x, y: [
        each(x, axis, keep) for each in REDUCTIONS for axis, keep in ((None, False), (-1, True), ([0], False))
    ],
    "positions": lambda x, y: [
        *(tf.argmax(x, -1, tf.int32), tf.argmax(x, 0), tf.reduce_all(x > -1, 0), tf.reduce_any(x > 1, 1)),
        tf.one_hot(tf.cast(y, tf.int32), 3, 2.0, -1.0),
        tf.gather(x, tf.cast(y > 0, tf.int32) + 2 * tf.cast(tf.abs(y) > 1, tf.int32), axis=1),
    ],
    "shapes": lambda x, y: [
        *(tf.reshape(x, [2, -1]), tf.squeeze(tf.expand_dims(x, 1)), tf.ensure_shape(x, [3, 4])),
        *(tf.broadcast_to(y, [2, 4]), tf.fill([2], y[0]), tf.stack([x, 2 * x], -1), tf.concat([x, y[None]], 0)),
        *tf.identity_n([x, y]),
    ],
    "pieces": lambda x, y: [
        *(*tf.split(x, 2, -1), *tf.split(x, [1, -1], 1), *tf.unstack(x, axis=-1)),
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


EDGES = np.float32([np.nan, np.inf, 0, 0.1, 0.5, 1, 2.5, 20, 89, 104, 128, 300.7, 7e4, 2**31, 2**63, 1e-18, 3e38])
EDGES = np.concatenate([EDGES, -EDGES[1:]])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernels_agree_with_tensorflow_on_edge_values(name):
    """Its kernels and XLA's differ where a result is undefined, as the argmax of NaN is. Then either will do."""
    rng, case = np.random.default_rng(0), CASES[name]
    call, under_xla = (
        bound(in_numpy(lambda seed, x, y: case(x, y), *quarters(rng))),
        tf.function(case, jit_compile=True),
    )
    references = [under_xla] if name in ("casts", "integers") else [under_xla, tf.function(case)]
    # Each value meets each other one. The products get just one in a sum, whose order would otherwise matter.
    for first in range(0, len(EDGES), 3):
        for second in range(0, len(EDGES), 4):
            x, y = np.repeat(EDGES[first : first + 3, None], 4, 1), EDGES.take(range(second, second + 4), mode="wrap")
            x = np.where(np.eye(3, 4), x, quarters(rng)[0]) if name in ("products", "reductions") else x
            for given in ([x, y], [np.where(rng.random((3, 4)) < 0.5, x, quarters(rng)[0]), y]):
                for place, (ours, *theirs) in enumerate(
                    zip(call(*given), *(f(*given) for f in references), strict=True)
                ):
                    agree = [np.isclose(np.float64(ours), np.float64(each), 1e-5, 1e-6, True) for each in theirs]
                    assert np.any(agree, 0).all(), (place, given, ours, theirs)


@pytest.mark.parametrize("bad", [-1, 3])
def test_an_id_out_of_range_is_an_error_as_in_tensorflow(bad):
    table, ids = tf.constant([10.0, 20, 30]), np.int32([0, 2])
    call = bound(in_numpy(lambda seed, ids: tf.gather(table, ids), ids))
    assert call(ids).tolist() == [10, 30]
    with pytest.raises(tfrl.DataError, match=f"id {bad} in a table of 3 rows"):
        call(np.int32([0, bad]))


@pytest.mark.parametrize(
    ("activation", "error", "cause"),
    [
        (None, tfrl.DataError, "id 4 in a table of 4 rows"),
        (tf.sin, tf.errors.InvalidArgumentError, r"4 is not in \[0, 4\)"),
    ],
    ids=["in-numpy", "in-tensorflow"],
)
def test_an_embedding_that_is_too_small_stops_the_run(activation, error, cause):
    class Counting(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.count = np.zeros(1, np.float32)
            return self.count, {}

        def step(self, action):
            self.count = self.count + 1
            return self.count, 0.0, bool(self.count[0] == 9), False, {}

    layers = [keras.layers.Embedding(4, 2), keras.layers.Reshape([2]), keras.layers.Activation(activation)]
    policy_class = tfrl.build_tf_policy("Small", make_model=lambda *_: keras.Sequential(layers))
    with pytest.raises(error, match=cause):
        tfrl.Dataset.record(policy_class(Counting.observation_space, Counting.action_space, {}), Counting, 8)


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
        "no kernel for FloorDiv": lambda x: x // 0.1,  # NumPy's 1 // 0.1 is 9, and TensorFlow's is 10.
        "an empty tensor": lambda x: tf.reduce_max(x[:, :0], 1),
        "a dtype": lambda x: tf.cast(x, tf.float16) * 2,
        "no fixed shape": lambda x: tf.reduce_sum(x * [[1.0], [2]], tf.argmax(x[0])),
        "large enough": lambda x: tf.reduce_sum(tf.broadcast_to(x, [500_000, 2])),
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
