"""`SampleBatch`: named columns of experience."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from tfrl import nests
from tfrl.errors import DataError
from tfrl.nests import Nest

# In these columns a list holds one array per state tensor, not one entry per row.
STATE_COLUMNS = ("state_in", "state_out")
# For a centralised critic: the column that holds the state of the whole environment, beside each observation.
GLOBAL_STATES = {"obs": "global_state", "new_obs": "new_global_state"}
# Advice for the columns that RLlib records and tfrl does not.
_INSTEAD = {
    "dones": "Use terminateds where a value must not bootstrap, and terminateds | truncateds for an episode's end.",
    "seq_lens": "Sequences are [B, T, ...], and loss_mask is false on their padding.",
    **dict.fromkeys(("prev_actions", "prev_rewards"), "Add it to the observation in a wrapper of the environment."),
    **dict.fromkeys(("eps_id", "t"), "Rows are in time order, and an episode ends where terminateds | truncateds."),
}


class MissingColumnError(DataError, KeyError):
    """A batch lacks a column that something read."""

    __str__ = BaseException.__str__  # KeyError would quote the whole message.


class SampleBatch(dict[str, Nest]):
    """A dict of named columns of experience, such as `obs`, `actions` and `rewards`.

    Each column is an array or a tensor, or dicts and tuples of those, and all have the same leading axes. Lists and
    pandas columns become arrays. `infos` holds one dict for each row, and is never traced.

    Args:
        *args: A mapping of columns, as for `dict`.
        **columns: Further columns, by name.

    Attributes:
        raw: In a hook, the columns as the environment has them, from which this batch was encoded.

    Example:
        ```python
        batch = tfrl.SampleBatch(obs=[[0.1], [0.2], [0.3]], actions=[0, 1, 1], rewards=[0.0, 1.0, 2.0])
        paid = batch.rows(batch["rewards"] > 0)
        assert tfrl.SampleBatch.concat([batch, paid]).count == 5
        ```
    """

    # RLlib's names for columns.
    OBS = CUR_OBS = "obs"
    NEXT_OBS, ACTIONS, REWARDS, INFOS = "new_obs", "actions", "rewards", "infos"
    TERMINATEDS, TRUNCATEDS, DONES = "terminateds", "truncateds", "dones"
    ACTION_LOGP, ACTION_PROB, ACTION_DIST_INPUTS = "action_logp", "action_prob", "action_dist_inputs"
    VF_PREDS, ADVANTAGES, VALUE_TARGETS, OBS_EMBEDS = "vf_preds", "advantages", "value_targets", "obs_embeds"
    PREV_ACTIONS, PREV_REWARDS, EPS_ID, T, SEQ_LENS = "prev_actions", "prev_rewards", "eps_id", "t", "seq_lens"

    # On a network-ready batch: the tensors that it was encoded from, in the environment's terms.
    raw: Nest = None

    def __init__(self, *args: Nest, **columns: Nest) -> None:
        super().__init__(*args, **columns)
        for name, column in self.items():
            if type(column) is not np.ndarray and name not in STATE_COLUMNS:
                self[name] = _as_column(column)

    def __missing__(self, name: str) -> Nest:
        advice = _INSTEAD.get(name, "Add it to the batch, or in postprocess_fn, which postprocess_trajectory runs.")
        raise MissingColumnError(f"The batch has no column {name!r}; it has {', '.join(sorted(self))}. {advice}")

    @property
    def count(self) -> int:
        """The length of the first axis."""
        for name in ("rewards", "terminateds", *self):
            column = self.get(name, ())
            if isinstance(column, list) and name not in STATE_COLUMNS:
                return len(column)
            for leaf in nests.flatten(column):
                return len(leaf)
        return 0

    def copy(self) -> "SampleBatch":
        """Gives a shallow copy, which shares its arrays and `raw` with this batch."""
        copied = SampleBatch(self)
        copied.raw = self.raw
        return copied

    def rows(self, index: slice | ArrayLike) -> "SampleBatch":
        """Gives some of the rows, as a new batch.

        Args:
            index: A slice, a boolean mask or an array of indices.
        """
        return SampleBatch({name: nests.map_leaves(lambda leaf: leaf[index], each) for name, each in self.items()})

    @staticmethod
    def concat(batches: Iterable[Mapping[str, Nest]], axis: int = 0) -> "SampleBatch":
        """Joins batches into one.

        Args:
            batches: Batches or dicts, which must have the same columns.
            axis: The axis to join along.
        """
        parts = [SampleBatch(batch) for batch in batches]
        if not parts or any(part.keys() != parts[0].keys() for part in parts):
            raise DataError(f"concat needs batches with the same columns, not {[sorted(p) for p in parts]}.")
        return SampleBatch(
            {
                name: nests.map_leaves(lambda *leaves: np.concatenate(leaves, axis), *(p[name] for p in parts))
                for name in parts[0]
            }
        )


def to_rows(fragment: Mapping[str, Nest], recurrent: bool) -> SampleBatch:
    """A time-major fragment [T, N, ...] as rows without padding, each environment's steps in order."""
    valid = np.asarray(fragment["loss_mask"]).T  # [N, T]
    columns = {name: column for name, column in fragment.items() if name != "loss_mask"}
    if recurrent:
        # Marks where the rows pass from one environment to the next, which no other column shows.
        columns["sequence_starts"] = (valid & (valid.cumsum(axis=1) == 1)).T
    return SampleBatch(nests.map_leaves(lambda leaf: leaf.swapaxes(0, 1)[valid], columns))


def has_unflagged_episodes(batch: Mapping[str, Nest]) -> bool:
    """Whether the `episode_id` of rows [T] or of a fragment [T, N] changes after a step that ended no episode."""
    if "episode_id" not in batch:
        return False
    ids, valid = np.asarray(batch["episode_id"]), np.asarray(batch.get("loss_mask", True), bool)
    ends = np.logical_or(batch.get("terminateds", False), batch.get("truncateds", False))
    goes_on, valid = (np.broadcast_to(each, ids.shape) for each in (valid & ~ends, valid))
    return bool(((ids[1:] != ids[:-1]) & goes_on[:-1] & valid[1:]).any())


def _as_column(column: Nest) -> Nest:
    if isinstance(column, Mapping):
        return {key: _as_column(value) for key, value in column.items()}
    if isinstance(column, tuple) and column and all(map(np.isscalar, column)):
        return np.asarray(column)
    if isinstance(column, tuple):
        return tuple(_as_column(value) for value in column)
    if hasattr(column, "to_numpy"):
        return column.to_numpy()
    if not isinstance(column, list) or any(hasattr(each, "op") for each in column[:1]):
        return column
    if column and isinstance(column[0], tuple):
        return column  # Rows of a Tuple space, or of plain numbers: only the space can tell.
    try:
        return np.asarray(column)
    except ValueError:  # Ragged: the policy's check names the row.
        return np.fromiter(column, object, len(column))
