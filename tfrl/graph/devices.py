"""Where a policy runs: the device of the caller's scope, or else the one that suits the shapes of its model."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import tensorflow as tf

# Weights times the rows of one update. An estimate of where a GPU repays its launches and copies, not a measurement.
SMALL_UPDATE = 2**24
# A GPU can neither gather these dtypes nor stack them in a loop. Each has one that it can, and that loses nothing.
_WIDER = {tf.int8: tf.float16, tf.uint8: tf.float16, tf.int16: tf.float32, tf.uint16: tf.float32}
_WIDER |= {tf.uint32: tf.int64, tf.uint64: tf.int64}

tracing_for_gpu = contextvars.ContextVar("tracing_for_gpu", default=False)


def is_small(weight_shapes: Sequence[Sequence[int]], rows: int) -> bool:
    """Whether an update on `rows` rows, of a model with weights of these shapes, is better off on a CPU."""
    if any(len(shape) > 3 for shape in weight_shapes):  # A convolution uses each weight again at every pixel.
        return False
    return rows * sum(map(math.prod, weight_shapes)) < SMALL_UPDATE


@dataclasses.dataclass(frozen=True)
class Device:
    """One of TensorFlow's devices.

    Attributes:
        name: Its full name, as a variable's `device` has it.
        needs_scope: False if it is the only device, or if a strategy places the ops.
    """

    name: str
    needs_scope: bool

    @classmethod
    def by_default(cls) -> Self:
        """Where TensorFlow would put a variable now. On a GPU, asking takes memory."""
        if tf.distribute.has_strategy():
            return cls(tf.distribute.get_strategy().extended.worker_devices[0], False)
        with tf.init_scope():
            return cls(tf.Variable(0.0, trainable=False).device, len(tf.config.list_logical_devices()) > 1)

    @classmethod
    def in_scope(cls) -> Self:
        """The device of the caller's `tf.device`, and without one the CPU."""
        # TensorFlow does not tell whether there is a scope. But it completes a name from the scope, or else the CPU's.
        with contextlib.nullcontext() if tf.distribute.has_strategy() else tf.device(""):
            return cls.by_default()

    @functools.cached_property
    def is_cpu(self) -> bool:
        return is_cpu(self.name)

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Inside, ops run here. Outside, even reading a variable would run on a GPU, and take all of its memory."""
        # A trace runs where it is called, so no device is written into it.
        return tf.device(self.name) if self.needs_scope and tf.executing_eagerly() else contextlib.nullcontext()


def is_cpu(name: str) -> bool:
    return tf.DeviceSpec.from_string(name).device_type == "CPU"


def short_names(names: Iterable[str]) -> list[str]:
    """Each device once, as in "GPU:0"."""
    specs = map(tf.DeviceSpec.from_string, dict.fromkeys(names))
    return list(dict.fromkeys(f"{spec.device_type}:{spec.device_index}" for spec in specs))


def movable(dtype: tf.DType) -> tf.DType:
    """The dtype in which the present trace's device can gather and stack values of `dtype`."""
    return _WIDER.get(dtype, dtype) if tracing_for_gpu.get() else dtype


def gather(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather` for a column of any dtype, such as images, which then need not go back to the host for it."""
    dtype = movable(values.dtype)
    if dtype == values.dtype:
        return tf.gather(values, indices)
    return tf.cast(tf.gather(tf.cast(values, dtype), indices), values.dtype)


def unplaced() -> contextlib.AbstractContextManager[object]:
    """For use in a trace: the ops made inside name no device, whatever `tf.device` a layer enters."""
    return tf.compat.v1.get_default_graph().device(lambda op: "")  # The outermost function has the last word.
