"""`Memory`: the recurrent part of the networks of Q-learning."""

from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.models.encoders import Encoder, Stack, dense_layers, orthogonal
from tfrl.models.lstm import run_cell
from tfrl.nests import Nest

_GAIN = 30.0  # A simulator's step is often some 1 / 30 of a second, so this makes a change a velocity.


class Recall(NamedTuple):
    """Each is [B, F] or [B, T, F]."""

    inputs: tf.Tensor  # What the first layer saw.
    present: tf.Tensor  # What it gave.
    past: tf.Tensor  # What the LSTM gave.


class Memory(keras.Layer):
    """The first layer of `fcnet_hiddens` and an LSTM on it. It gives both, so the present need not pass the gates.

    Where the `encoder` only lines up the numbers of an observation, that layer also sees how each has
    changed since the last step. An LSTM is slow to find so small a signal from TD errors, and velocities are what a
    task most often hides. The state is [h, c], and then those numbers with a 1 that says that there was a last step.
    """

    def __init__(self, encoder: Encoder, config: Mapping[str, Nest], blank: Nest) -> None:
        super().__init__()
        self.encoder, width = encoder, encoder.encode(blank).shape[-1]
        self.dense = Stack(dense_layers(config["fcnet_hiddens"][:1], config["fcnet_activation"], orthogonal))
        self.cell = keras.layers.LSTMCell(config["lstm_cell_size"], dtype="float32")
        self.state_sizes = (self.cell.units, self.cell.units, *(() if encoder.weights else (width + 1,)))

    def features(self, obs: Nest, state: list[tf.Tensor]) -> tuple[Recall, list[tf.Tensor]]:
        """For steps or sequences; with the state after the last step. An empty `state` is the initial one."""
        inputs, kept = tf.cast(self.encoder.encode(obs), tf.float32), list[tf.Tensor]()
        state = [tf.cast(part, tf.float32) for part in state]
        state = state or [tf.zeros([tf.shape(inputs)[0], size]) for size in self.state_sizes]
        if len(state) > 2:
            inputs, *kept = _with_changes(inputs, state[2])
        present = tf.cast(self.dense(inputs), tf.float32)
        past, state = run_cell(self.cell, present, state[:2])
        return Recall(inputs, present, past), [*state, *kept]

    def initial_state(self) -> list[np.ndarray]:
        return [np.zeros(size, np.float32) for size in self.state_sizes]


def _with_changes(inputs: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """(`inputs` beside their changes, the next `last`). Those are squashed, since their scale is unknown."""
    marked, is_step = tf.concat([inputs, tf.ones_like(inputs[..., :1])], -1), inputs.shape.rank == 2
    before = last if is_step else tf.concat([last[:, None], marked[:, :-1]], 1)
    changes = _GAIN * before[..., -1:] * (inputs - before[..., :-1])
    return tf.concat([inputs, changes / tf.sqrt(1 + tf.abs(changes))], -1), marked if is_step else marked[:, -1]
