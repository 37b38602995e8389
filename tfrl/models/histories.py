"""One way for a loss to ask a model about `obs` or `new_obs`, whether it learns from rows or from sequences."""

import dataclasses

import tensorflow as tf

from tfrl import nests
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.replay.sequences import BRIDGE_OBS, STEPS_SUMMED

TARGET_STATE = "target_state_in"
BRIDGE_MASK = "bridge_action_mask"


@dataclasses.dataclass(frozen=True)
class History:
    """Observations with all that led to them. A recurrent `RLModule` is called on it as another is on observations."""

    batch: SampleBatch  # For a `forward_` method: `obs` [B, T', ...] and `state_in`.
    places: tf.Tensor | None = None  # [B, T]: which of the T' steps are asked about. None: all.

    def pick(self, outputs: tf.Tensor) -> tf.Tensor:
        """[B, T', ...] -> [B, T, ...]."""
        return outputs if self.places is None else tf.gather(outputs, self.places, batch_dims=1)


def history(batch: SampleBatch, column: str, *, target: bool = False) -> Nest:
    """What to call a model on, for its outputs at each row's "obs" or "new_obs": [B, ...], or [B, T, ...].

    For rows it is that column. For sequences it brings the state, and the steps that an n-step `new_obs` skips.
    `target` says that the model is `policy.target_model`, whose state is burnt in apart.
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
