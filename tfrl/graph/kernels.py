"""NumPy kernels for TensorFlow's ops, on tensors of fixed shape. Axes and other constants are bound in advance.

Only the ops of usual models are here. A model with any other acts in TensorFlow, which is slower and never differs.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np
import tensorflow as tf

from tfrl.errors import DataError
from tfrl.nests import Nest

# From a node's `passed` inputs to its output. None stands for the identity.
Kernel: TypeAlias = Callable[..., np.ndarray] | None


class Unsupported(Exception):
    """A function cannot run in NumPy. The message says why."""


class Node:
    """One output of an op, from which a kernel is made. `passed` holds the inputs that the kernel gets at each call.

    Args:
        tensor: The output.
        constant: Gives a tensor's value, or None if that may change.
    """

    def __init__(self, tensor: tf.Tensor, constant: Callable[[tf.Tensor], np.ndarray | None]) -> None:
        self.op, self.index, self.attr = tensor.op, tensor.value_index, tensor.op.get_attr
        self.shape, self.dtype = tuple(tensor.shape), np.dtype(tensor.dtype.as_numpy_dtype)
        self.passed = dict(enumerate(tensor.op.inputs))
        self._constant = constant

    def fixed(self, index: int) -> Nest:
        """Takes a constant input, such as an axis, out of `passed`, and gives it as Python numbers."""
        value = self._constant(self.passed.pop(index % len(self.op.inputs)))
        if value is None:
            raise Unsupported(f"input {index} of {self.op.type} is no constant")
        return value.tolist()

    def from_end(self, axis: int, rank: int | None = None) -> int:
        """An axis as a negative number, which holds under more leading axes. `rank` defaults to the first input's."""
        rank = self.op.inputs[0].shape.rank if rank is None else rank
        return axis % rank - rank

    def only(self, index: int) -> None:
        """Passes just this input, where the output's shape already implies the others."""
        self.passed = {index: self.passed[index]}

    def need(self, **attrs: object) -> None:
        """Raises `Unsupported` unless the op's attributes have these values."""
        for name, wanted in attrs.items():
            if self.attr(name) != wanted:
                raise Unsupported(f"{self.op.type} has {name}={self.attr(name)}")


def kernel_for(node: Node) -> Kernel:
    if node.op.type in _DIRECT:
        return _DIRECT[node.op.type]
    return _FACTORIES[node.op.type](node)


def batched_kernel(node: Node, kernel: Callable[..., np.ndarray]) -> Callable[..., np.ndarray] | None:
    """A kernel for the stacked inputs of many calls, [calls, ...] each. None if this op has no such form."""
    if node.op.type in _RESHAPES:
        return lambda x: x.reshape(len(x), *node.shape)
    if node.op.type in _COUNT_FROM_THE_END:
        return kernel
    if node.op.type not in (*_DIRECT, "BiasAdd", "Cast", "Relu", "LeakyRelu"):
        return None
    missing = [len(node.shape) - each.shape.rank for each in node.passed.values()]
    if not any(missing):
        return kernel
    places = [(slice(None), *[None] * count) for count in missing]
    return lambda *inputs: kernel(*map(operator.getitem, inputs, places))


def has_kernel(op: tf.Operation) -> bool:
    return op.type in _DIRECT or op.type in _FACTORIES


def multiplications(tensor: tf.Tensor) -> int:
    """How many multiplications a matrix product or a convolution makes; 0 for any other op."""
    op, size = tensor.op, tensor.shape.num_elements()
    if op.type == "Conv2D":
        return size * math.prod(op.inputs[1].shape[:3])
    if op.type in ("MatMul", "BatchMatMulV2"):
        return size * op.inputs[0].shape[-2 if op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x") else -1]
    return 0


def _same(node: Node) -> Kernel:
    node.only(node.index)
    return None


def _reshape(node: Node) -> Kernel:
    node.only(0)
    return None if node.op.inputs[0].shape == node.shape else operator.methodcaller("reshape", node.shape)


def _broadcast(node: Node) -> Kernel:
    node.only(int(node.op.type == "Fill"))
    return lambda x: np.full(node.shape, x)


def _product(first: str, second: str) -> Callable[[Node], Kernel]:
    def make(node: Node) -> Kernel:
        transposes_a, transposes_b = node.attr(first), node.attr(second)
        if not (transposes_a or transposes_b):
            return np.ndarray.dot if node.op.type == "MatMul" else np.matmul
        return lambda a, b: (a.swapaxes(-1, -2) if transposes_a else a) @ (b.swapaxes(-1, -2) if transposes_b else b)

    return make


def _convolution(node: Node) -> Kernel:
    node.need(data_format=b"NHWC", padding=b"VALID", dilations=[1, 1, 1, 1])
    (_, down, across, _), (height, width, depth, _) = node.attr("strides"), node.op.inputs[1].shape
    if depth != node.op.inputs[0].shape[-1]:
        raise Unsupported("Conv2D has groups")

    def convolve(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
        patches = np.lib.stride_tricks.sliding_window_view(images, (height, width), (1, 2))  # [B, H, W, C, h, w]
        return np.tensordot(patches[:, ::down, ::across].transpose(0, 1, 2, 4, 5, 3), filters, 3)

    return convolve


def _bias(node: Node) -> Kernel:
    node.need(data_format=b"NHWC")
    return np.add


def _reduction(function: np.ufunc) -> Callable[[Node], Kernel]:
    def make(node: Node) -> Kernel:
        if not node.op.inputs[0].shape.num_elements():
            raise Unsupported(f"{node.op.type} is of an empty tensor")
        axes = tuple(map(node.from_end, np.ravel(node.fixed(1)).tolist()))
        total = functools.partial(function.reduce, axis=axes, dtype=node.dtype, keepdims=node.attr("keep_dims"))
        if node.op.type != "Mean":
            return total
        count = node.dtype.type(math.prod(node.op.inputs[0].shape[axis] for axis in axes))
        return lambda x: total(x) / count

    return make


def _argmax(node: Node) -> Kernel:
    axis, dtype = node.from_end(node.fixed(1)), node.dtype
    if not (source := node.op.inputs[0].dtype).is_floating:
        return lambda x: x.argmax(axis).astype(dtype)
    least = np.array(-np.inf, source.as_numpy_dtype)  # TensorFlow passes over NaN, which NumPy takes for the largest.
    return lambda x: np.fmax(x, least).argmax(axis).astype(dtype)


def _cast(node: Node) -> Kernel:
    """From floats to integers it saturates, and NaN gives 0, as under XLA. NumPy would wrap around."""
    source, dtype = node.op.inputs[0].dtype, node.dtype
    if not source.is_floating or dtype.kind not in "iu":
        return operator.methodcaller("astype", dtype)
    low, high = (dtype.type(each) for each in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    least, beyond = float(low), float(int(high) + 1)  # Powers of 2, which a float holds exactly.
    return lambda x: np.where(x >= beyond, high, np.where(x <= least, low, np.where(x == x, x, 0).astype(dtype)))


def _one_hot(node: Node) -> Kernel:
    node.need(axis=-1)
    places, on, off = np.arange(node.fixed(1)), node.dtype.type(node.fixed(2)), node.dtype.type(node.fixed(3))
    return lambda ids: np.where(ids[..., None] == places, on, off)


def _piece(node: Node) -> Kernel:
    if node.op.type == "Unpack":
        axis, place = node.attr("axis"), node.index
    else:
        axis = node.fixed(0 if node.op.type == "Split" else 2)
        start = sum(each.shape[axis] for each in node.op.outputs[: node.index])
        place = slice(start, start + node.shape[axis])
    node.only(source := int(node.op.type == "Split"))
    axes_after = -1 - node.from_end(axis, node.passed[source].shape.rank)
    return operator.itemgetter((..., place, *[slice(None)] * axes_after))


def _strided_slice(node: Node) -> Kernel:
    def has(mask: str, bit: int) -> bool:
        return bool(node.attr(f"{mask}_mask") >> bit & 1)

    def entry(bit: int, begin: int, end: int, step: int) -> object:
        if has("ellipsis", bit) or has("new_axis", bit):
            return ... if has("ellipsis", bit) else None
        if has("shrink_axis", bit):
            return begin
        return slice(None if has("begin", bit) else begin, None if has("end", bit) else end, step)

    bounds = zip(node.fixed(1), node.fixed(2), node.fixed(3), strict=True)
    return operator.itemgetter(tuple(entry(bit, *each) for bit, each in enumerate(bounds)))


def _gather(node: Node) -> Kernel:
    node.need(batch_dims=0)
    axis = node.fixed(2)
    count = node.op.inputs[0].shape[axis]

    def gather(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if (is_outside := (ids < 0) | (ids >= count)).any():
            raise DataError(
                f"The model looks up the id {np.asarray(ids)[is_outside][0]} in a table of {count} rows. If that is "
                "an Embedding, its input_dim must be above every id of the observations."
            )
        return np.take(table, ids, axis)

    return gather


def _join(node: Node) -> Kernel:
    join, axis = (np.stack, node.attr("axis")) if node.op.type == "Pack" else (np.concatenate, node.fixed(-1))
    axis = node.from_end(axis, len(node.shape))
    return lambda *parts: join(parts, axis)


def _relu(node: Node) -> Kernel:
    zero = np.zeros((), node.dtype)  # An array, which NumPy need not convert.
    return lambda x: np.maximum(x, zero)


def _leaky_relu(node: Node) -> Kernel:
    slope = node.dtype.type(node.attr("alpha"))
    return lambda x: np.where(x > 0, x, slope * x)


def _elu(x: np.ndarray, depth: float = 1.0) -> np.ndarray:
    return np.where(x > 0, x, depth * np.expm1(x))


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - np.maximum.reduce(x, -1, keepdims=True)
    return x - np.log(np.add.reduce(np.exp(x), -1, keepdims=True))


# Ops whose kernel depends on no attribute or constant.
_DIRECT: dict[str, Kernel] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
    "Pow": np.power,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Abs": np.abs,
    "Sign": np.sign,
    "Round": np.round,
    "Tanh": np.tanh,
    "Exp": np.exp,
    "Log": np.log,
    "Log1p": np.log1p,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "SelectV2": cast(Kernel, np.where),
    "SquaredDifference": lambda a, b: np.square(a - b),
    "DivNoNan": lambda a, b: np.where(b == 0, b, a / b),
    "MulNoNan": lambda a, b: np.where(b == 0, b, a * b),
    "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Relu6": lambda x: np.minimum(np.maximum(x, 0), 6),
    "Elu": _elu,
    "Selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "LogSoftmax": _log_softmax,
    "Softmax": lambda x: np.exp(_log_softmax(x)),
}
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_COUNT_FROM_THE_END = (
    *("Sum", "Mean", "Max", "All", "Any", "ArgMax"),
    *("Split", "SplitV", "Unpack", "Pack", "ConcatV2", "OneHot"),
)
# Ops whose kernel is made for each node.
_FACTORIES: dict[str, Callable[[Node], Kernel]] = {
    **dict.fromkeys(("Identity", "IdentityN", "StopGradient", "EnsureShape"), _same),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(("Split", "SplitV", "Unpack"), _piece),
    "BroadcastTo": _broadcast,
    "Fill": _broadcast,
    "Pack": _join,
    "ConcatV2": _join,
    "StridedSlice": _strided_slice,
    "GatherV2": _gather,
    "OneHot": _one_hot,
    "Sum": _reduction(np.add),
    "Mean": _reduction(np.add),
    "Max": _reduction(np.maximum),
    "All": _reduction(np.logical_and),
    "Any": _reduction(np.logical_or),
    "ArgMax": _argmax,
    "Relu": _relu,
    "LeakyRelu": _leaky_relu,
    "MatMul": _product("transpose_a", "transpose_b"),
    "BatchMatMulV2": _product("adj_x", "adj_y"),
    "Conv2D": _convolution,
    "BiasAdd": _bias,
    "Cast": _cast,
    "Transpose": lambda node: operator.methodcaller("transpose", node.fixed(1)),
}
