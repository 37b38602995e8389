"""Runs tensor functions eagerly, as a graph or under XLA, and chooses among those."""

import contextvars
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.errors import ConfigError
from tfrl.graph import reuse
from tfrl.graph.devices import Device, movable, short_names, tracing_for_gpu
from tfrl.nests import Nest

T = TypeVar("T")
Concrete: TypeAlias = tf.types.experimental.ConcreteFunction

# True while a trace is meant for XLA, loops and all: under compile="xla", and for fixed shapes on a GPU.
tracing_for_xla = contextvars.ContextVar("tracing_for_xla", default=False)
# AutoGraph slows tracing and rewords errors, so it is on only for a second try at a trace that needs it.
_use_autograph = contextvars.ContextVar("converting", default=False)

_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
# Ops that XLA cannot compile or whose seeds it ignores, and ops for which it has only slow, general expansions.
_NOT_FOR_XLA = {
    *("EagerPyFunc", "PyFunc", "PyFuncStateless", "PrintV2", "StringFormat", "WriteSummary", "CheckNumerics"),
    *("Where", "Unique", "UniqueV2", "DynamicPartition", "Timestamp", "LookupTableFindV2"),
    *("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "RandomShuffle", "Multinomial"),
    *("Cholesky", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "Qr", "Svd", "SelfAdjointEigV2"),
    *("TopKV2", "BlockLSTM", "CudnnRNN", "CudnnRNNV3"),
    "OptionalFromValue",  # Gradients through a branch.
}
# Ops that XLA makes much slower on a CPU. The last is in gradients through a loop, as in a Keras RNN.
# To compile the encoding and the optimizer's step around a convolution gains 6% on Breakout, but costs 180 MB.
_SLOW_ON_A_CPU = {*_CONVOLUTIONS, "Conv2DBackpropInput", "TensorListPushBack"}
_MIN_IMAGE_SIZE = 1024  # A row of two axes or more counts as an image from this many numbers.
_CUDA_TOOLS = ("libdevice", "ptxas", "nvlink", "ptx compilation")
_SORT_SCOPE = "shuffle"  # Sorting one vector for a shuffle is cheap enough.
# Numbers in the largest temporary of one chunk.
BUDGET = 2**20


def nodes_of(function: Concrete) -> list[tf.compat.v1.NodeDef]:
    """The nodes of a function, and of all that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def suits_xla(function: Concrete, on_cpu: bool, is_one_image: bool) -> bool:
    """Whether a concrete function, with all that it calls, is free of ops that are better off outside XLA."""
    unsuited = _NOT_FOR_XLA
    if on_cpu:
        unsuited = unsuited | (_SLOW_ON_A_CPU - _CONVOLUTIONS if is_one_image else _SLOW_ON_A_CPU)
    return not any(node.op in unsuited and f"{_SORT_SCOPE}/" not in node.name for node in nodes_of(function))


def _is_one_image(leaves: Sequence[Nest]) -> bool:
    """Whether arrays or specs are a batch of one image, which oneDNN convolves some 70 times as slowly as two.

    So XLA convolves it, which costs 50 to 130 MB on Breakout.
    """
    has_image = any(len(leaf.shape) > 2 and math.prod(leaf.shape[1:]) >= _MIN_IMAGE_SIZE for leaf in leaves)
    return has_image and all(leaf.shape[:1] == (1,) for leaf in leaves)


def _is_fixed(nest: Nest) -> bool:
    return all(leaf.shape.is_fully_defined() for leaf in nests.flatten(nest))


def shuffled_order(keys: tf.Tensor) -> tf.Tensor:
    """The order that sorts a vector of random keys."""
    with tf.name_scope(_SORT_SCOPE):
        return tf.math.top_k(-keys, tf.shape(keys)[0]).indices


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A traced function, ready to be called on arrays."""

    call: Callable[[list[np.ndarray]], Nest]  # From the leaves of the arguments to a nest of arrays.
    at_risk: Sequence[tf.Variable]  # Those that it may have moved by the time XLA fails to compile a part of it.
    function: Concrete  # Kept alive, because `call` finds it by name.


@dataclasses.dataclass(frozen=True)
class Stage:
    """A traced part of a larger function, which may run under XLA although the whole does not."""

    call: Callable[..., Nest]
    outputs: Nest  # Symbolic, for their shapes and dtypes. None when running eagerly.
    missed_xla: bool = False  # True if only its use of several devices keeps it from XLA.


class Compiler:
    """Traces and caches a policy's tensor functions.

    Args:
        mode: The config's `compile`. Under "auto", a function goes to XLA if its shapes are fixed and its ops suit XLA.
            If not, each stage inside it is judged in the same way.
        device: Where the functions run, whatever the caller's scope. By default, where TensorFlow would put them now.
    """

    def __init__(self, mode: str, device: Device | None = None) -> None:
        self.mode, self.device = mode, device or Device.by_default()
        self.is_distributed = tf.distribute.has_strategy()
        self._autograph = False
        self._xla_failed = False
        self._functions: dict[Hashable, Compiled] = {}
        self._derived: dict[Hashable, object] = {}
        self._lock = threading.RLock()

    @property
    def is_eager(self) -> bool:
        return self.mode == "eager" or tf.config.functions_run_eagerly()

    def run(
        self, key: Hashable, function: Callable[..., Nest], *args: Nest, free_axes: int = 0, is_rare: bool = False
    ) -> Nest:
        """Calls `function(*args)`, from nests of arrays to a nest of arrays.

        Args:
            key: One trace serves each key and set of shapes. It must tell apart whatever else the trace depends on,
                such as the names of columns.
            function: A tensor function.
            *args: Its arguments.
            free_axes: How many leading axes may change their size without a new trace.
            is_rare: Whether it runs too seldom for XLA to earn back the time that it takes to compile.
        """
        if self.is_eager:
            with self.device.scope():
                return _arrays(function(*nests.map_leaves(tf.convert_to_tensor, args)))
        flat = nests.flatten(args)
        if self.mode == "xla" or (
            self.mode == "auto" and free_axes == 1 and self.device.is_cpu and _is_one_image(flat)
        ):
            free_axes = 0
        key = (key, free_axes, *[(leaf.shape[free_axes:], leaf.dtype) for leaf in flat])
        compiled = self._functions.get(key)
        if compiled is not None:
            return compiled.call(flat)
        with self._lock, self.device.scope():
            specs = [tf.TensorSpec([None] * free_axes + [*leaf.shape[free_axes:]], leaf.dtype) for leaf in flat]

            def of_flat(*leaves: tf.Tensor) -> Nest:
                return function(*nests.unflatten_as(args, list(leaves)))

            compiled = self._functions.get(key) or self.compile(of_flat, specs, is_rare)
            # XLA compiles each stage as the run reaches it, so one may fail after others have moved variables.
            before = [(each, each.read_value()) for each in compiled.at_risk] if self.mode == "auto" else []
            try:
                outputs = compiled.call(flat)
            except tf.errors.OpError as error:
                if self.mode != "auto" or self._xla_failed or not _is_xlas_fault(error):
                    raise
                self._xla_failed = True
                for variable, value in before:
                    variable.assign(value)
                try:
                    compiled = self.compile(of_flat, specs)
                finally:  # Only missing CUDA tools rule XLA out for other functions too.
                    self._xla_failed = _lacks_cuda_tools(error)
                outputs = compiled.call(flat)
            self._functions[key] = compiled
            return outputs

    def repeated(self, key: Hashable, function: Callable[..., Nest], avoids_xla: bool = False) -> Callable[..., Nest]:
        """`run` with its `key` and `function` filled in. If it `avoids_xla`, only compile="xla" sends it there."""
        return functools.partial(self.run, key, function, is_rare=avoids_xla)

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, cached under `key` until the traces are cleared."""
        if key not in self._derived:
            with self._lock:
                self._derived[key] = make()
        return cast(T, self._derived[key])

    def compile(self, function: Callable[..., Nest], specs: list[tf.TensorSpec], is_rare: bool = False) -> Compiled:
        """`function(*tensors)`, ready to be called on arrays."""
        inner = self.trace(function, *specs, jit=self.mode == "xla")
        staged = inner if is_rare else self._as_stage(inner, specs).call
        # `call` below bypasses `jit_compile` on the outermost function, so XLA must be one level down.
        concrete = self.trace(lambda *tensors: staged(*tensors), *specs)
        # As one stage it runs whole or not at all. To keep the values of a replay would double its memory.
        at_risk = concrete.variables if staged is inner else ()
        scope = self.device.scope

        def call_itself(flat: list[np.ndarray]) -> Nest:
            with scope():
                return _arrays(concrete(*flat))

        if self.is_distributed or self._spans_devices(concrete):
            if self.mode == "xla":
                names = " and ".join(short_names([self.device.name, *(each.device for each in concrete.variables)]))
                raise ConfigError(
                    f'compile="xla" compiles for one device, but this policy has variables on {names}. Use "auto", or '
                    "make them all on one. A GPU holds no int32 variable, so use int64 there."
                )
            # A call by name would pull the replicas' unplaced ops onto one device. And a function that is shared by
            # name keeps the places of the variables that it was first given.
            return Compiled(call_itself, at_risk, concrete)
        shared = reuse.registered(concrete)
        name = shared.name  # If the op looked the name up itself, it could swallow a Ctrl-C.
        captured, dtypes = list(concrete.captured_inputs), [output.dtype for output in concrete.outputs]
        as_nest = nests.picker(nests.unflatten_as(concrete.structured_outputs, list(range(len(dtypes)))))

        def call(flat: list[np.ndarray]) -> Nest:
            # Calling the concrete function itself spends some 60 us on matching arguments to its signature.
            with scope():
                outputs = tf.raw_ops.StatefulPartitionedCall(args=[*flat, *captured], Tout=dtypes, f=name)
            return as_nest([each.numpy() for each in outputs] if dtypes else [])

        return Compiled(call, at_risk, shared)

    def trace(self, function: Callable[..., Nest], *args: Nest, jit: bool = False) -> Concrete:
        """The concrete function for nests of tensors or specs. If Python control flow fails, it tries AutoGraph."""
        specs = nests.map_leaves(_spec, args)
        is_for_xla = jit or (not (self.device.is_cpu or self.is_distributed) and self._may_choose_xla(specs))
        xla_token, flow_token = tracing_for_xla.set(is_for_xla), _use_autograph.set(self._autograph)
        gpu_token = tracing_for_gpu.set(not self.device.is_cpu)
        try:
            with self.device.scope():  # A trace evaluates some constants eagerly.
                return tf.function(function, autograph=False, jit_compile=jit or None).get_concrete_function(*specs)
        except tf.errors.OperatorNotAllowedInGraphError:
            if self._autograph:
                raise
            self._autograph = True
            return self.trace(function, *args, jit=jit)
        finally:
            tracing_for_xla.reset(xla_token)
            _use_autograph.reset(flow_token)
            tracing_for_gpu.reset(gpu_token)

    def stage(self, function: Callable[..., Nest], *examples: Nest) -> Stage:
        """A part of a larger trace, for arguments like `examples`, under XLA if that suits it."""
        if tf.executing_eagerly():
            return Stage(function, None)
        return self._as_stage(self.trace(function, *examples, jit=self.mode == "xla"), examples)

    def _as_stage(self, concrete: Concrete, examples: Nest) -> Stage:
        leaves = nests.flatten(examples)
        if self._may_choose_xla(leaves) and suits_xla(concrete, self.device.is_cpu, _is_one_image(leaves)):
            if self._spans_devices(concrete):
                return Stage(concrete, concrete.structured_outputs, missed_xla=True)
            jitted = tf.function(lambda *args: concrete(*args), jit_compile=True, autograph=False)
            if self.is_distributed and concrete.variables:  # A strategy's first device need not be the default one.
                jitted = functools.partial(_call_on, concrete.variables[0].device, jitted)
            return Stage(jitted, concrete.structured_outputs)
        return Stage(concrete, concrete.structured_outputs)

    def _may_choose_xla(self, examples: Nest) -> bool:
        return self.mode == "auto" and not self._xla_failed and _is_fixed(examples)

    def _spans_devices(self, function: Concrete) -> bool:
        """Whether a function uses several devices. XLA compiles for one only."""
        used = {each.device for each in function.variables}
        if self.is_distributed:
            return len(used) > 1 or any(node.op.startswith("Collective") for node in nodes_of(function))
        return bool(used - {self.device.name})

    def clear(self) -> None:
        """Forgets all traces, after the shape of a variable or a space has changed."""
        self._functions.clear()
        self._derived.clear()


def _call_on(device: str, function: Callable[..., Nest], *args: Nest) -> Nest:
    with tf.device(device):
        return function(*args)


def _arrays(outputs: Nest) -> Nest:
    return nests.map_leaves(lambda leaf: tf.convert_to_tensor(leaf).numpy(), outputs)


def _is_xlas_fault(error: tf.errors.OpError) -> bool:
    """Whether XLA lacks an op, or on a GPU the parts of CUDA that it compiles with."""
    if isinstance(error, tf.errors.InvalidArgumentError | tf.errors.UnimplementedError) and "XLA" in error.message:
        return True
    return _lacks_cuda_tools(error)


def _lacks_cuda_tools(error: tf.errors.OpError) -> bool:
    return any(tool in error.message.lower() for tool in _CUDA_TOOLS)


def _spec(leaf: Nest) -> tf.TensorSpec:
    return leaf if isinstance(leaf, tf.TensorSpec) else tf.TensorSpec(leaf.shape, leaf.dtype)


def ops_in_use(graph: tf.Graph) -> set[tf.Operation]:
    """The ops whose values a function's outputs or side effects depend on. Reading a variable is no side effect."""
    waiting = [output.op for output in graph.outputs]
    waiting += [op for op in graph.get_operations() if op.op_def.is_stateful and op.type != "ReadVariableOp"]
    reached = set()
    while waiting:
        if (op := waiting.pop()) not in reached:
            reached.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return reached


def call_traced(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that a user may have written, through AutoGraph if the trace has Python control flow."""
    if not _use_autograph.get():
        return function(*args)
    return _converted()(function, args)


def _apply(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return function(*args)


@functools.cache
def _converted() -> Callable[..., Any]:
    return tf.autograph.to_graph(_apply, recursive=True)


def scan(step: Stage, carry: Nest, count: tf.Tensor | int, max_count: int) -> tuple[Nest, Nest]:
    """Runs `outputs, carry = step(carry)` in a loop. Gives (the stacked outputs [max_count, ...], the last carry).

    Rows from `count` on are zero.
    """
    if step.outputs is None:
        rows = []
        for _ in range(int(count)):
            outputs, carry = step.call(carry)
            rows.append(outputs)
        rows += [nests.map_leaves(tf.zeros_like, rows[0])] * (max_count - len(rows))
        return nests.map_leaves(lambda *leaves: tf.stack(leaves), *rows), carry

    def body(index: tf.Tensor, arrays: Nest, carry: Nest) -> tuple[tf.Tensor, Nest, Nest]:
        outputs, carry = step.call(carry)
        arrays = nests.map_leaves(lambda array, leaf: array.write(index, tf.cast(leaf, array.dtype)), arrays, outputs)
        return index + 1, arrays, carry

    arrays = nests.map_leaves(
        lambda leaf: tf.TensorArray(movable(leaf.dtype), max_count, element_shape=leaf.shape), step.outputs[0]
    )
    _, arrays, carry = tf.while_loop(lambda index, *_: index < count, body, (0, arrays, carry), parallel_iterations=1)
    return nests.map_leaves(lambda array, leaf: tf.cast(array.stack(), leaf.dtype), arrays, step.outputs[0]), carry


def size_of(tensor: tf.Tensor, axis: int) -> tf.Tensor | int:
    """The size of an axis: a Python int if it is static, or else a tensor."""
    return tf.shape(tensor)[axis] if tensor.shape[axis] is None else tensor.shape[axis]


def in_chunks(function: Callable[..., tf.Tensor], cost_per_row: tf.Tensor | int, *columns: tf.Tensor) -> tf.Tensor:
    """`function(*columns)`, a float64 [B, K], computed on as many rows at a time as `BUDGET` allows.

    `cost_per_row` is how many numbers one row adds to the largest temporary.
    """
    rows = size_of(columns[0], 0)
    if isinstance(rows, int) and isinstance(cost_per_row, int):
        step = max(BUDGET // cost_per_row, 1)
        if rows <= step:
            return function(*columns)
        if tf.executing_eagerly() or rows <= 64 * step:  # XLA cannot loop over slices of differing size.
            starts = range(0, rows, step)
            return tf.concat([function(*(each[start : start + step] for each in columns)) for start in starts], 0)
    step = tf.maximum(BUDGET // cost_per_row, 1)
    count = tf.maximum((rows + step - 1) // step, 1)

    def body(index: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        return index + 1, parts.write(index, function(*(each[index * step : (index + 1) * step] for each in columns)))

    parts = tf.TensorArray(tf.float64, count, infer_shape=False, element_shape=[None, None])
    return tf.while_loop(lambda index, _: index < count, body, (0, parts), parallel_iterations=1)[1].concat()
