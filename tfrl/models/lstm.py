"""A Keras LSTM cell, run over whole sequences."""

import keras
import tensorflow as tf

from tfrl.graph.compilation import tracing_for_xla


def run_cell(
    cell: keras.layers.LSTMCell, inputs: tf.Tensor, state: list[tf.Tensor]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """(outputs, the last [h, c]) for steps [B, F] or sequences [B, T, F]. An empty `state` is the initial one."""
    inputs, *state = (tf.cast(part, tf.float32) for part in (inputs, *state))
    state = state or [tf.zeros([tf.shape(inputs)[0], cell.units])] * 2
    return cell(inputs, state) if inputs.shape.rank == 2 else run_sequences(cell, inputs, state)


def run_sequences(
    cell: keras.layers.LSTMCell, inputs: tf.Tensor, state: list[tf.Tensor]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """(outputs [B, T, H], the last [h, c]) for `inputs` [B, T, F] and the [h, c] before them."""
    steps = tf.transpose(inputs, [1, 0, 2])
    if tracing_for_xla.get():
        outputs, memories = tf.scan(lambda last, step: tuple(cell(step, last)[1]), steps, tuple(state))
    else:
        # One fused op trains several times faster than a loop, but XLA lacks it. Not BlockLSTMV2: that has Keras's
        # order of gates, but TensorFlow gives it this op's gradient, which is then silently wrong.
        no_peephole = tf.zeros([cell.units])
        block = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.shape(steps, tf.int64)[0],
            x=steps,
            h_prev=state[0],
            cs_prev=state[1],
            w=_in_block_order(tf.concat([cell.kernel, cell.recurrent_kernel], 0)),
            b=_in_block_order(cell.bias),
            forget_bias=0.0,
            cell_clip=-1.0,
            wci=no_peephole,
            wcf=no_peephole,
            wco=no_peephole,
        )
        outputs, memories = block.h, block.cs
    return tf.transpose(outputs, [1, 0, 2]), [outputs[-1], memories[-1]]


def _in_block_order(weights: tf.Tensor) -> tf.Tensor:
    keep_input, forget, candidate, output = tf.split(weights, 4, -1)
    return tf.concat([keep_input, candidate, forget, output], -1)
