"""Recurrent layers, and the inputs that a recurrent model needs to learn from replayed sequences."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import DataError
from tfrl.graph.compilation import tracing_for_xla
from tfrl.models.encoders import Encoder, Stack, dense_layers, orthogonal
from tfrl.nests import Columns, Nest
from tfrl.replay.sequences import BRIDGE_OBS, STEPS_SUMMED

TARGET_STATE = "target_state_in"
BRIDGE_MASK = "bridge_action_mask"
_GAIN = 30.0  # A simulator's step is often some 1 / 30 of a second, so this makes a change a velocity.


class MemoryOutput(NamedTuple):
    """What `Memory` computes. Each field is [B, F] or [B, T, F]."""

    inputs: tf.Tensor  # The first layer's input.
    present: tf.Tensor  # The first layer's output.
    past: tf.Tensor  # The LSTM's output.


# `.keras` files name the items of a list after their class, so this class cannot be renamed.
class Memory(keras.Layer):
    """The recurrent part of a Q-network: the first layer of `fcnet_hiddens`, and an LSTM on it.

    It gives the outputs of both, as a skip connection around the LSTM. If the `encoder` only concatenates the
    observation, the first layer also sees each number's change since the last step: an LSTM is slow to find so small a
    signal from TD errors, and velocities are what a task most often hides. The state is [h, c], and in that case also
    the last observation, followed by a flag that is 0 at the start of an episode.
    """

    def __init__(self, encoder: Encoder, config: Mapping[str, Nest], blank: Nest) -> None:
        super().__init__()
        self.encoder, width = encoder, encoder.encode(blank).shape[-1]
        self.dense = Stack(dense_layers(config["fcnet_hiddens"][:1], config["fcnet_activation"], orthogonal))
        self.cell = keras.layers.LSTMCell(config["lstm_cell_size"], dtype="float32")
        self.state_sizes = (self.cell.units, self.cell.units, *(() if encoder.weights else (width + 1,)))

    def features(self, obs: Nest, state: list[tf.Tensor]) -> tuple[MemoryOutput, list[tf.Tensor]]:
        """(outputs, the state after the last step) for steps or sequences. An empty `state` is the initial one."""
        inputs, kept = tf.cast(self.encoder.encode(obs), tf.float32), list[tf.Tensor]()
        state = [tf.cast(part, tf.float32) for part in state]
        state = state or [tf.zeros([tf.shape(inputs)[0], size]) for size in self.state_sizes]
        if len(state) > 2:
            inputs, *kept = _with_changes(inputs, state[2])
        present = tf.cast(self.dense(inputs), tf.float32)
        past, state = run_cell(self.cell, present, state[:2])
        return MemoryOutput(inputs, present, past), [*state, *kept]

    def initial_state(self) -> list[np.ndarray]:
        return [np.zeros(size, np.float32) for size in self.state_sizes]


def _with_changes(inputs: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """(`inputs` beside their changes, the next `last`). The changes are compressed, since their scale is unknown."""
    marked, is_step = tf.concat([inputs, tf.ones_like(inputs[..., :1])], -1), inputs.shape.rank == 2
    before = last if is_step else tf.concat([last[:, None], marked[:, :-1]], 1)
    changes = _GAIN * before[..., -1:] * (inputs - before[..., :-1])
    return tf.concat([inputs, changes / tf.sqrt(1 + tf.abs(changes))], -1), marked if is_step else marked[:, -1]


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
    """Reorders the gates from Keras's (i, f, c, o) to BlockLSTM's (i, c, f, o)."""
    keep_input, forget, candidate, output = tf.split(weights, 4, -1)
    return tf.concat([keep_input, candidate, forget, output], -1)


@dataclasses.dataclass(frozen=True)
class History:
    """Sequences with their initial state. A recurrent `RLModule` is called on one in place of observations."""

    batch: SampleBatch  # For a `forward_` method: `obs` [B, T', ...] and `state_in`.
    places: tf.Tensor | None = None  # [B, T]: which of the T' steps are asked about. None: all.

    def pick(self, outputs: tf.Tensor) -> tf.Tensor:
        """[B, T', ...] -> [B, T, ...]."""
        return outputs if self.places is None else tf.gather(outputs, self.places, batch_dims=1)


def history(batch: SampleBatch, column: str, *, target: bool = False) -> Nest:
    """Gives what to call a model on, for its outputs at each row's "obs" or "new_obs", whether it is recurrent or not.

    For rows that is the column itself, and the outputs are `[B, ...]`. For sequences it also holds the state, and the
    steps that an n-step `new_obs` skips, and the outputs are `[B, T, ...]`.

    For DDPG, TD3 and SAC, a recurrent model's `q_values(seen, actions)` gets what this gives. `seen.batch` has the
    `obs` and `state_in` to run on, and `seen.pick(outputs)` keeps the steps that `actions` belong to.

    Args:
        batch: The batch that a loss gets.
        column: "obs" or "new_obs".
        target: Whether the model is `policy.target_model`, which has a burnt-in state of its own.

    Example:
        ```python
        from tfrl.models import history

        def loss_fn(policy, model, dist_class, batch):
            best = tf.reduce_max(policy.target_model(history(batch, "new_obs", target=True)), -1)
            targets = tfrl.losses.td_targets(batch, best, policy.config.gamma)
            values = tfrl.losses.value_of(model(history(batch, "obs"), training=True), batch["actions"])
            return tfrl.masked_mean(tf.square(values - targets), batch)
        ```
    """
    if column not in ("obs", "new_obs"):
        raise DataError(f'history takes the column "obs" or "new_obs", not {column!r}.')
    if "state_in" not in batch or "loss_mask" not in batch:
        return batch[column]
    state = batch[TARGET_STATE if target and TARGET_STATE in batch else "state_in"]
    if column == "obs":
        seen = batch.copy()
        seen["state_in"] = state
        return History(seen)
    seen = SampleBatch(obs=_joined(batch, "obs", BRIDGE_OBS, "new_obs"), state_in=state)
    if "new_action_mask" in batch:
        seen["action_mask"] = _joined(batch, "action_mask", BRIDGE_MASK, "new_action_mask")
    if batch.raw is not None:
        seen.raw = {"obs": _joined(batch.raw, "obs", BRIDGE_OBS, "new_obs"), "state_in": state}
    is_real = tf.cast(batch["loss_mask"], tf.int32)
    return History(seen, tf.cumsum(is_real, 1) - is_real[:, :1] + batch.get(STEPS_SUMMED, is_real[:, :1]))


def _joined(columns: Columns, first: str, bridge: str, new: str) -> Nest:
    """All that was observed from a sequence's start to its last `new_obs`."""
    start = nests.map_leaves(lambda leaf: leaf[:, :1], columns[first])
    parts = [start, *([columns[bridge]] if bridge in columns else []), columns[new]]
    return nests.map_leaves(lambda *leaves: tf.concat(leaves, 1), *parts)
