"""A machine on which XLA cannot compile."""

import numpy as np
import pytest
import tensorflow as tf

from tfrl.graph.compilation import Compiler, nodes_of

NO_LIBDEVICE = "libdevice not found at ./libdevice.10.bc"


def has_xla(function):
    return any("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b for node in nodes_of(function))


@pytest.fixture
def run(monkeypatch, functions_by_name):
    """Counts once under a compile mode, where any call with XLA in it fails with the given message.

    A function of several stages fails half-way. XLA writes no variable of one that it has not compiled.
    """

    def run(mode, message, has_stages=False):
        count, call, compiler = tf.Variable(0.0), tf.raw_ops.StatefulPartitionedCall, Compiler(mode)

        def add(step):
            if has_stages:
                step = compiler.stage(tf.square, step).call(tf.debugging.check_numerics(step, "not for XLA"))
            return count.assign_add(step)

        def failing(*, args, Tout, f):
            if has_xla(functions_by_name[f]):
                count.assign_add(float(has_stages))
                raise tf.errors.InternalError(None, None, message)
            return call(args=args, Tout=Tout, f=f)

        monkeypatch.setattr(tf.raw_ops, "StatefulPartitionedCall", failing)
        return compiler.run("count", add, np.float32(1))

    return run


@pytest.mark.parametrize("has_stages", [False, True])
def test_without_libdevice_it_runs_as_a_graph(run, has_stages):
    assert run("auto", NO_LIBDEVICE, has_stages) == 1


@pytest.mark.parametrize(("mode", "message"), [("xla", NO_LIBDEVICE), ("auto", "cuBLAS failed")])
def test_other_failures_are_not_hidden(run, mode, message):
    with pytest.raises(tf.errors.InternalError, match=message):
        run(mode, message)


def test_an_op_that_xla_lacks_keeps_no_other_function_from_it(functions_by_name):
    compiler = Compiler("auto")
    assert compiler.run("text", lambda x: tf.strings.to_number(tf.strings.as_string(x)), np.float32(2)) == 2
    functions_by_name.clear()
    assert compiler.run("plain", tf.square, np.float32(3)) == 9
    assert list(map(has_xla, functions_by_name.values())) == [True]
