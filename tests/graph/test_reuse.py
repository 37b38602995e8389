"""Traces that are the same program share one function, so that making and closing algorithms costs no memory."""

import gc

import numpy as np
import psutil
import pytest
import tensorflow as tf
from probes import TINY, Counter, assert_identical, differ

import tfrl
from tfrl.graph import reuse
from tfrl.graph.compilation import Compiler


def traced(factor=2.0, order=1, op=tf.abs, name="first", shape=(2,), inner=1.0, size=2):
    weights = [tf.Variable(np.ones(size, np.float32)) for _ in range(2)]

    def function(values):
        with tf.name_scope(name):
            first, second = [op(values) * weights[0], factor * weights[1]][::order]
            return tf.cond(values[0] > 0, lambda: first - second, lambda: first + inner)

    return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape)), weights


def test_only_names_and_variables_may_differ():
    (first, _weights), (second, _others) = traced(), traced(name="second")
    assert reuse.registered(first) is reuse.registered(second)
    for change in ({"factor": 3.0}, {"order": -1}, {"op": tf.square}, {"shape": (None,)}, {"inner": 2.0}, {"size": 1}):
        other, _others = traced(**change)
        assert reuse.registered(other) is other, change


def test_a_stateful_random_op_is_never_shared():
    for _ in range(2):
        function, _weights = traced(op=lambda values: tf.random.normal([2], seed=1))
        assert reuse.registered(function) is function


def test_identical_traces_keep_their_own_variables():
    totals = [tf.Variable(0.0), tf.Variable(10.0)]
    for total in totals:
        Compiler("auto").run("add", lambda step, total=total: total.assign_add(step) + 0, np.float32(1))
    assert [float(each) for each in totals] == [1, 11]


@pytest.mark.slow
def test_memory_is_level_over_algorithms_that_are_made_and_closed():
    sizes, weights = [], []
    for seed in (0, 1, 2, 3, 4, 0):
        with tfrl.PPO(Counter, model=TINY, rollout_fragment_length=16, seed=seed) as ppo:
            weights.append(ppo.learn(1, progress=False).policy.get_weights())
        del ppo
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    assert np.median(np.diff(sizes)) < 5, sizes
    assert differ(weights[0], weights[1])
    assert_identical(weights[0], weights[-1])
