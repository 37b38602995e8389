"""How a loss sees a batch: as rows, or as sequences. Either way the learner is given rows, in time order."""

import itertools
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.data.sample_batch import SampleBatch, has_unflagged_episodes, to_rows
from tfrl.errors import DataError
from tfrl.exploration.base import choose
from tfrl.graph.compilation import call_traced
from tfrl.models.recurrent import BRIDGE_MASK
from tfrl.nests import Columns, Nest
from tfrl.policy.minibatches import RowMinibatches, SequenceMinibatches
from tfrl.replay.sequences import BRIDGE_OBS, BURN_IN_OBS, BURN_IN_STEPS, STEPS_SUMMED
from tfrl.spaces.checks import as_array, check_state

_SHARE_OF_LARGEST = 0.9


class RowLayout:
    """A loss gets [B, ...], shuffled and without padding."""

    is_sequential = False

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def checked(self, batch: Mapping[str, Nest]) -> Columns:
        """Checked rows [B, ...] without padding, from a caller's rows or fragment [T, N, ...]."""
        lead, codec = leading_axes(batch), self._codec
        # A `SampleBatch` would drop a DataFrame's names.
        tables = {
            name: codec.check_obs(batch[name], name, final=np.True_)
            for name in ("obs", "new_obs")
            if hasattr(batch.get(name), "columns")
        }
        columns = SampleBatch({**batch, **tables})
        return codec.check_batch(self._unpadded(columns, lead) if "loss_mask" in batch or lead == 2 else columns)

    def minibatches(self, rows: Columns, size: int | None) -> RowMinibatches | SequenceMinibatches:
        return RowMinibatches(rows, size)

    def num_steps(self, rows: Columns) -> int:
        return len(nests.flatten(rows)[0])

    def errors_to_report(self, errors: tf.Tensor, batch: SampleBatch) -> tf.Tensor:
        """From a loss's `td_error`, one for each of the learner's rows."""
        return errors

    def _unpadded(self, batch: SampleBatch, lead: int) -> SampleBatch:
        columns = nests.map_leaves(np.asarray, {name: column for name, column in batch.items() if name != "infos"})
        shape = np.shape(columns.get("loss_mask", columns.get("terminateds")))
        columns["loss_mask"] = as_array(columns.get("loss_mask", np.ones(shape)), "loss_mask", bool)
        for name, column in columns.items():
            if any(leaf.shape[:lead] != shape for leaf in nests.flatten(column)):
                raise DataError(f"The batch's columns differ in their number of rows: {name} does not have {shape}.")
        if lead == 2:
            return to_rows(columns, self.is_sequential)
        valid = columns.pop("loss_mask")
        return SampleBatch(columns).rows(valid)


class SequenceLayout(RowLayout):
    """A loss gets [B, `length`, ...], with the state before each sequence. Callers may bring such sequences too.

    Replay's draws come cut already, and stay as they are: each of the learner's rows is then a whole sequence.
    """

    is_sequential = True

    def __init__(
        self, codec: Codec, initial_state: list[np.ndarray], length: int, fixed_shapes: bool, burns_in: bool
    ) -> None:
        super().__init__(codec)
        self._burns_in = burns_in
        self._initial_state, self._length, self._fixed_shapes = initial_state, length, fixed_shapes

    def checked(self, batch: Mapping[str, Nest]) -> Columns:
        if leading_axes(batch) == 2 and STEPS_SUMMED in batch:
            return self._checked_draw(SampleBatch(batch))
        if "row_ids" in batch and (np.diff(batch["row_ids"]) < 0).any():
            raise DataError(
                "A recurrent model learns from consecutive steps, and a ReplayBuffer draws single rows. Give it "
                "trajectories, or train it in a tfrl.OffPolicyAlgorithm, whose replay draws sequences."
            )
        if self._burns_in:
            raise DataError(
                "burn_in needs sequences from an algorithm's replay, and this batch is not one. Set it to 0."
            )
        if has_unflagged_episodes(batch):
            raise DataError(
                "A recurrent model learns from consecutive steps, but episode_id changes where no episode has ended. "
                "Sort the rows by episode, and set truncateds on the last row of each that goes on."
            )
        if leading_axes(batch) == 2 and np.ndim(SampleBatch(batch)["state_in"][0]) == self._initial_state[0].ndim + 1:
            batch = self._as_fragment(SampleBatch(batch))
        rows = SampleBatch(super().checked(batch))
        check_state(rows["state_in"], self._initial_state, "state_in", rows.count)
        return dict(rows)

    def minibatches(self, rows: Columns, size: int | None) -> RowMinibatches | SequenceMinibatches:
        if STEPS_SUMMED in rows:
            return RowMinibatches(rows, size and max(size // self._length, 1))
        return SequenceMinibatches(rows, size, self._length, self._fixed_shapes)

    def num_steps(self, rows: Columns) -> int:
        return int(np.count_nonzero(rows["loss_mask"])) if STEPS_SUMMED in rows else super().num_steps(rows)

    def errors_to_report(self, errors: tf.Tensor, batch: SampleBatch) -> tf.Tensor:
        """A sequence's is mostly its largest, since a mean would wash that out (Kapturowski et al. 2019)."""
        if errors.shape.rank != 2 or STEPS_SUMMED not in batch:
            return errors
        sizes = tf.where(batch["loss_mask"], tf.abs(tf.cast(errors, tf.float32)), 0.0)
        mean = tf.reduce_sum(sizes, 1) / tf.reduce_sum(tf.cast(batch["loss_mask"], tf.float32), 1)
        return _SHARE_OF_LARGEST * tf.reduce_max(sizes, 1) + (1 - _SHARE_OF_LARGEST) * mean

    def _checked_draw(self, batch: SampleBatch) -> Columns:
        apart = {
            name: batch.pop(name) for name in ("state_in", BURN_IN_STEPS, BURN_IN_OBS, BRIDGE_OBS) if name in batch
        }
        rows = self._codec.check_batch(batch, 2)
        apart["state_in"] = check_state(apart["state_in"], self._initial_state, "state_in", batch.count)
        for name in apart.keys() & {BURN_IN_OBS, BRIDGE_OBS}:
            apart[name] = self._codec.check_batch({"new_obs": apart[name]}, 2)["new_obs"]
        return rows | apart

    def _as_fragment(self, batch: SampleBatch) -> SampleBatch:
        columns = {name: column for name, column in batch.items() if name not in ("state_in", "state_out", "infos")}
        columns = nests.map_leaves(lambda leaf: np.asarray(leaf).swapaxes(0, 1), columns)
        if (steps := len(nests.flatten(columns)[0])) > self._length:
            raise DataError(f"The batch has sequences of {steps} steps, but the model's max_seq_len is {self._length}.")
        # Only the state at a sequence's first step is read.
        return SampleBatch(
            columns, state_in=[np.repeat(np.asarray(part)[None], steps, 0) for part in batch["state_in"]]
        )


def leading_axes(batch: Mapping[str, Nest]) -> int:
    """2 for a fragment or for sequences, and 1 for rows."""
    if not isinstance(batch, Mapping):
        raise DataError(f"A batch is a tfrl.SampleBatch or a dict of columns, not {type(batch).__name__}.")
    for name in ("loss_mask", "terminateds"):
        if name in batch:
            return 2 if np.ndim(batch[name]) == 2 else 1
    return 1


def prepared_columns(raw: Columns, codec: Codec, models: Mapping[str, keras.Model]) -> Columns:
    """For sequences from replay: the steps after them, encoded, and under each name in `models` its burnt-in state.

    Burn-in refreshes a stored state on the steps before a sequence (Kapturowski et al. 2019).
    No loss is running yet, so these passes are in inference mode, and no tape sees them.
    """
    columns = {}
    if BRIDGE_OBS in raw:
        bridge = codec.encode({"obs": raw[BRIDGE_OBS]})
        columns[BRIDGE_OBS] = bridge["obs"]
        columns |= {BRIDGE_MASK: bridge["action_mask"]} if "action_mask" in bridge else {}
    if BURN_IN_OBS in raw:
        columns |= {name: _burnt_in(model, raw, codec) for name, model in models.items()}
    return columns


def _burnt_in(model: keras.Model, raw: Columns, codec: Codec) -> list[tf.Tensor]:
    steps, length = nests.flatten(raw[BURN_IN_OBS])[0].shape[1], raw["loss_mask"].shape[1]
    state = list(raw["state_in"])
    # A model gives only its last state, and near an episode's start fewer steps are real. Those are whole blocks.
    for start, stop in itertools.pairwise(sorted({0, *range(steps, 0, -length)})):
        obs = nests.map_leaves(lambda leaf, part=slice(start, stop): leaf[:, part], raw[BURN_IN_OBS])
        after = call_traced(model.forward_train, codec.encode_step(obs, state))["state_out"]
        state = choose(raw[BURN_IN_STEPS] >= steps - start, nests.flatten(after), state)
    return [tf.stop_gradient(part) for part in state]
