"""Every op in the built-in graphs has a GPU kernel. TensorFlow's registry lists those on a machine without a GPU too.

An op that lacks one does not fail there: it runs on the CPU, with a copy each way at every update.
"""

import functools

import numpy as np
import pytest
import tensorflow as tf
from device_runs import BANDITS, RUNS, algorithm_of, observations, use_bandit
from tensorflow.python.framework import kernels, op_def_registry

from tfrl.graph import devices
from tfrl.graph.compilation import Compiler, nodes_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels"),
]

# TensorFlow replaces these before it places anything.
STRUCTURE = {"Placeholder", "PartitionedCall", "StatefulPartitionedCall"}


@functools.cache
def gpu_kernels(op):
    found = kernels.get_registered_kernels_for_op(op).kernel
    return [each for each in found if each.device_type in ("GPU", "DEFAULT") and not each.label]


def lacking(function):
    """The ops, with their dtypes, for which no GPU kernel is registered."""
    found = set()
    for node in nodes_of(function):
        if node.op in STRUCTURE:
            continue
        attrs = [each for each in op_def_registry.get(node.op).attr if each.type == "type"]
        types = {each.name: (node.attr.get(each.name) or each.default_value).type for each in attrs}
        if not any(
            all(types[each.name] in each.allowed_values.list.type for each in kernel.constraint)
            for kernel in gpu_kernels(node.op)
        ):
            found.add((node.op, *(tf.as_dtype(each).name for each in types.values())))
    return found


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda: tf.argmax(tf.range(3)), {"ArgMax"}),
        (lambda: tf.argmax(tf.range(3.0)), set()),
        (lambda: tf.gather(np.zeros(3, np.uint8), [0]), {"GatherV2"}),
        (lambda: tf.while_loop(lambda i: i < 2, lambda i: [i + tf.argmax([i], 0, tf.int32)], [0]), {"ArgMax"}),
    ],
)
def test_the_check_tells_dtypes_apart_and_looks_into_loops(function, wanted):
    assert {op for op, *_ in lacking(tf.function(function, autograph=False).get_concrete_function())} == wanted


@pytest.fixture
def compiled(monkeypatch):
    """The functions that are compiled, traced as for a GPU. They run as graphs, since XLA would only cost time."""
    found, compile = [], Compiler.compile

    def noting(*args):
        found.append(compile(*args))
        return found[-1]

    monkeypatch.setattr(Compiler, "compile", noting)
    monkeypatch.setattr(devices, "is_cpu", lambda name: False)
    monkeypatch.setattr("tfrl.graph.compilation.suits_xla", lambda *_: False)
    return found


def assert_all_have_kernels(compiled):
    assert compiled
    missing = set().union(*(lacking(each.function) for each in compiled))
    held = [variable for each in compiled for variable in each.at_risk]  # Outside XLA, that is all of them.
    assert held
    missing |= {("VarHandleOp", "int32") for each in held if each.dtype == tf.int32}
    assert not missing, sorted(missing)


@pytest.mark.parametrize("title", RUNS)
def test_an_algorithms_ops_have_gpu_kernels(title, compiled):
    with algorithm_of(title) as algorithm:
        algorithm.train()
        for policy in algorithm.policies.values():
            assert policy.parts.learner.count_updates()
            for explore in (False, True):
                policy.compute_actions(observations(policy, 1), explore=explore)
    assert_all_have_kernels(compiled)


@pytest.mark.parametrize("title", BANDITS)
def test_a_bandits_ops_have_gpu_kernels(title, compiled):
    use_bandit(BANDITS[title]())
    assert_all_have_kernels(compiled)
