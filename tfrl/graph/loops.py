"""A loop in a trace that collects what each turn gives."""

import tensorflow as tf

from tfrl import nests
from tfrl.graph.compilation import Stage
from tfrl.nests import Nest


def scan(turn: Stage, carry: Nest, count: tf.Tensor | int, room: int) -> tuple[Nest, Nest]:
    """Runs `outputs, carry = turn(carry)` so many times. Gives (the outputs [room, ...], the last carry).

    Rows from `count` on are zero.
    """
    if turn.outputs is None:
        rows = []
        for _ in range(int(count)):
            outputs, carry = turn.call(carry)
            rows.append(outputs)
        rows += [nests.map_leaves(tf.zeros_like, rows[0])] * (room - len(rows))
        return nests.map_leaves(lambda *leaves: tf.stack(leaves), *rows), carry

    def body(index: tf.Tensor, arrays: Nest, carry: Nest) -> tuple[tf.Tensor, Nest, Nest]:
        outputs, carry = turn.call(carry)
        return index + 1, nests.map_leaves(lambda array, leaf: array.write(index, leaf), arrays, outputs), carry

    arrays = nests.map_leaves(lambda leaf: tf.TensorArray(leaf.dtype, room, element_shape=leaf.shape), turn.outputs[0])
    _, arrays, carry = tf.while_loop(lambda index, *_: index < count, body, (0, arrays, carry), parallel_iterations=1)
    return nests.map_leaves(lambda array: array.stack(), arrays), carry
