"""How tensor functions run: eagerly, as a graph or under XLA, and with little overhead per call."""

import functools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf
import tree

from tfrl.data import control_flow
from tfrl.data.sample_batch import map_leaves
from tfrl.models.lstm import tracing_for_xla

# Ops that XLA cannot compile or whose seeds it ignores, and ops that it makes much slower on a CPU.
_NOT_FOR_XLA = {
    *("EagerPyFunc", "PyFunc", "PyFuncStateless", "PrintV2", "StringFormat", "WriteSummary", "CheckNumerics"),
    *("Where", "Unique", "UniqueV2", "DynamicPartition", "Timestamp"),
    *("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "RandomShuffle", "Multinomial"),
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"),
    *("Cholesky", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "Qr", "Svd", "SelfAdjointEigV2"),
    *("TopKV2", "BlockLSTM"),
    *("TensorListPushBack", "OptionalFromValue"),  # Gradients through a loop or a branch, as in a Keras RNN.
}
_SORT_SCOPE = "shuffle"  # Sorting one vector for a shuffle is cheap enough.


def suits_xla(function: Any) -> bool:
    """Whether a concrete function, with all that it calls, is free of ops that are better off outside XLA."""
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return not any(node.op in _NOT_FOR_XLA and f"{_SORT_SCOPE}/" not in node.name for node in nodes)


def shuffled_order(keys: tf.Tensor) -> tf.Tensor:
    """The order that sorts a vector of random keys."""
    with tf.name_scope(_SORT_SCOPE):
        return tf.math.top_k(-keys, tf.shape(keys)[0]).indices


class Compiler:
    """Traces a policy's functions under its `compile` mode.

    In "auto", a function goes to XLA if its shapes are fixed and its ops suit XLA. If they do not, the stages
    inside it are each judged in the same way.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._autograph = False
        self._xla_failed = False
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._lock = threading.RLock()

    @property
    def is_eager(self) -> bool:
        return self.mode == "eager" or tf.config.functions_run_eagerly()

    def run(self, key: Hashable, function: Callable[..., Any], *args: Any, free_axes: int = 0) -> Any:
        """`function(*args)`, from nests of arrays to a nest of arrays.

        One trace serves each `key` and set of shapes, and any sizes of the first `free_axes` axes. The key
        must tell apart whatever else the trace depends on, such as the names of columns.
        """
        if self.is_eager:
            outputs = function(*tree.map_structure(tf.convert_to_tensor, args))
            return map_leaves(lambda leaf: tf.convert_to_tensor(leaf).numpy(), outputs)
        free_axes = 0 if self.mode == "xla" else free_axes
        flat = tree.flatten(args)
        key = self._key(key, free_axes, flat)
        compiled = self._functions.get(key)
        if compiled is not None:
            return compiled(flat)
        with self._lock:
            specs = [tf.TensorSpec([None] * free_axes + [*leaf.shape[free_axes:]], leaf.dtype) for leaf in flat]

            def of_flat(*leaves: tf.Tensor) -> Any:
                return function(*tree.unflatten_as(args, list(leaves)))

            compiled = self._functions.get(key) or self.compile(of_flat, specs)
            try:
                outputs = compiled(flat)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                if self.mode != "auto" or self._xla_failed or "XLA" not in error.message:
                    raise
                self._xla_failed = True  # A hook uses an op that XLA turns out to lack.
                compiled = self.compile(of_flat, specs)
                outputs = compiled(flat)
            self._functions[key] = compiled
            return outputs

    def bind(self, key: Hashable, function: Callable[..., Any], *args: Any) -> tuple[Any, Callable[..., Any]]:
        """(`run(...)`, a callable for further arguments of the same shapes, which skips the look-up)."""
        outputs = self.run(key, function, *args)
        if self.is_eager:
            return outputs, functools.partial(self.run, key, function)
        compiled = self._functions[self._key(key, 0, tree.flatten(args))]
        return outputs, lambda *more: compiled(tree.flatten(more))

    @staticmethod
    def _key(key: Hashable, free_axes: int, flat: list[Any]) -> Hashable:
        return (key, free_axes, *[(leaf.shape[free_axes:], leaf.dtype) for leaf in flat])

    def compile(self, function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Callable[[list[Any]], Any]:
        """`function(*tensors)` as a callable from a flat list of arrays to a nest of arrays."""
        inner = self.trace(function, *specs, jit=self.mode == "xla")
        # Each argument costs some 10 us a call, so those that nothing reads are not passed.
        used = _used_inputs(inner, len(specs))

        def outer(*tensors: tf.Tensor) -> Any:
            given = dict(zip(used, tensors, strict=True))
            for index in set(range(len(specs))) - given.keys():
                given[index] = tf.zeros([size or 0 for size in specs[index].shape], specs[index].dtype)
            return self._as_stage(inner, specs)(*(given[index] for index in range(len(specs))))

        # The call below goes by a function's name, and XLA takes effect only on one that is called from a graph.
        concrete = self.trace(outer, *(specs[index] for index in used))
        concrete.add_to_graph()
        captured, dtypes = list(concrete.captured_inputs), [output.dtype for output in concrete.outputs]
        assemble = _assembler(tf.nest.pack_sequence_as(concrete.structured_outputs, list(range(len(dtypes)))))

        def call(flat: list[Any]) -> Any:
            # Calling the concrete function itself spends some 60 us on matching arguments to its signature.
            args = [flat[index] for index in used] + captured
            outputs = tf.raw_ops.StatefulPartitionedCall(args=args, Tout=dtypes, f=concrete)
            return assemble([output.numpy() for output in outputs] if dtypes else [])

        return call

    def trace(self, function: Callable[..., Any], *args: Any, jit: bool = False) -> Any:
        """The concrete function for nests of tensors or their specs."""
        specs = tf.nest.map_structure(_spec, args)
        xla_token, flow_token = tracing_for_xla.set(jit), control_flow.converting.set(self._autograph)
        try:
            return tf.function(function, autograph=False, jit_compile=jit or None).get_concrete_function(*specs)
        except tf.errors.OperatorNotAllowedInGraphError:
            if self._autograph:
                raise
            self._autograph = True
            return self.trace(function, *args, jit=jit)
        finally:
            tracing_for_xla.reset(xla_token)
            control_flow.converting.reset(flow_token)

    def stage(self, function: Callable[..., Any], *examples: Any) -> "Stage":
        """A part of a larger trace, for arguments like `examples`, under XLA if that suits it."""
        if tf.executing_eagerly():
            return Stage(function, None)
        return self._as_stage(self.trace(function, *examples, jit=self.mode == "xla"), examples)

    def _as_stage(self, concrete: Any, examples: Any) -> "Stage":
        fixed = all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(examples))
        if self.mode == "auto" and fixed and not self._xla_failed and suits_xla(concrete):
            jitted = tf.function(lambda *args: concrete(*args), jit_compile=True, autograph=False)
            return Stage(jitted, concrete.structured_outputs)
        return Stage(concrete, concrete.structured_outputs)

    def clear(self) -> None:
        """Forgets all traces, after the shape of a variable or a space has changed."""
        self._functions.clear()


class Stage:
    """A function to call inside a trace. `outputs` shows what it returns; when running eagerly it is None."""

    def __init__(self, function: Callable[..., Any], outputs: Any) -> None:
        self._function, self.outputs = function, outputs

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


def _spec(leaf: Any) -> tf.TensorSpec:
    return leaf if isinstance(leaf, tf.TensorSpec) else tf.TensorSpec(leaf.shape, leaf.dtype)


def _used_inputs(function: Any, count: int) -> list[int]:
    """Which of a concrete function's first `count` inputs its outputs or side effects depend on."""
    graph = function.graph
    waiting = [output.op for output in graph.outputs] + [op for op in graph.get_operations() if op.op_def.is_stateful]
    reached = set()
    while waiting:
        if (op := waiting.pop()) not in reached:
            reached.add(op)
            waiting += [tensor.op for tensor in op.inputs] + op.control_inputs
    return [index for index in range(count) if graph.inputs[index].op in reached]


def _assembler(layout: Any) -> Callable[[list[Any]], Any]:
    """A function that builds the nest `layout`, whose leaves are indices, from a flat list."""
    if isinstance(layout, int):
        return operator.itemgetter(layout)
    if isinstance(layout, dict):
        entries = [(key, _assembler(value)) for key, value in layout.items()]
        return lambda flat: {key: part(flat) for key, part in entries}
    kind, parts = type(layout), [_assembler(value) for value in layout]
    return lambda flat: kind([part(flat) for part in parts])
