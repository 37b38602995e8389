"""Bounds the memory of a row-wise tensor function. It does so inside the graph, so exports are bounded too."""

from collections.abc import Callable

import tensorflow as tf

# Numbers in the largest temporary of one chunk.
BUDGET = 2**20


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
