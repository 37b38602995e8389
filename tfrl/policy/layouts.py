"""How a loss sees a batch: as rows, or as sequences. Either way the learner is given rows, in time order."""

from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.data.sample_batch import SampleBatch, to_rows
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.policy.minibatches import RowMinibatches, SequenceMinibatches
from tfrl.spaces.checks import as_array, check_state


class Rows:
    """A loss gets [B, ...], shuffled and without padding."""

    is_sequential = False

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def checked(self, batch: Mapping[str, Nest]) -> Columns:
        """Checked rows [B, ...] without padding, from a caller's rows or fragment [T, N, ...]."""
        lead, columns = leading_axes(batch), SampleBatch(batch)
        return self._codec.check_batch(self._unpadded(columns, lead) if "loss_mask" in batch or lead == 2 else columns)

    def minibatches(self, rows: Columns, size: int | None) -> RowMinibatches | SequenceMinibatches:
        return RowMinibatches(rows, size)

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


class Sequences(Rows):
    """A loss gets [B, `length`, ...], with the state before each sequence. Callers may bring such sequences too."""

    is_sequential = True

    def __init__(self, codec: Codec, initial_state: list[np.ndarray], length: int, fixed_shapes: bool) -> None:
        super().__init__(codec)
        self._initial_state, self._length, self._fixed_shapes = initial_state, length, fixed_shapes

    def checked(self, batch: Mapping[str, Nest]) -> Columns:
        if leading_axes(batch) == 2 and np.ndim(SampleBatch(batch)["state_in"][0]) == self._initial_state[0].ndim + 1:
            batch = self._as_fragment(SampleBatch(batch))
        rows = SampleBatch(super().checked(batch))
        check_state(rows["state_in"], self._initial_state, "state_in", rows.count)
        return dict(rows)

    def minibatches(self, rows: Columns, size: int | None) -> SequenceMinibatches:
        return SequenceMinibatches(rows, size, self._length, self._fixed_shapes)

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
