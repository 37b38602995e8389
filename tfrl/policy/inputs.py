"""Bringing what callers pass to a policy into the layouts that its tensor functions take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tree

from tfrl.data.checks import as_array
from tfrl.data.sample_batch import SampleBatch, map_leaves, to_rows
from tfrl.errors import DataError

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy


def observations(policy: "Policy", obs: Any, state: Any) -> tuple[Any, list[np.ndarray]]:
    """Checked (obs, state) with one leading axis. No state means the start of an episode."""
    obs = policy.codec.check_obs(obs)
    initial = policy._initial_state
    if state is None or not len(state):
        rows = len(tree.flatten(obs)[0]) if initial else 0
        return obs, [np.repeat(part[None], rows, 0) for part in initial]
    state = [as_array(part, "state", np.float32) for part in state]
    check_state(policy, state, "state", len(tree.flatten(obs)[0]))
    return obs, state


def check_state(policy: "Policy", state: list[np.ndarray], name: str, *lead: int) -> None:
    found, wanted = [part.shape for part in state], [(*lead, *part.shape) for part in policy._initial_state]
    if found != wanted:
        raise DataError(f"{name} must be a list of arrays with the shapes {wanted}, not {found}.")


def _lead(batch: Mapping[str, Any]) -> int:
    """2 for a fragment or for sequences, and 1 for rows."""
    if not isinstance(batch, Mapping):
        raise DataError(f"A batch is a tfrl.SampleBatch or a dict of columns, not {type(batch).__name__}.")
    for name in ("loss_mask", "terminateds"):
        if name in batch:
            return 2 if np.ndim(batch[name]) == 2 else 1
    return 1


def fragment(policy: "Policy", batch: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """(a checked fragment [T, N, ...] with all its flags, whether `batch` was one trajectory [T, ...])."""
    lead = max(_lead(batch), 2 if "rewards" in batch and np.ndim(batch["rewards"]) == 2 else 1)
    columns = policy.codec.check_batch(SampleBatch(batch), lead)
    if lead == 1:
        columns = map_leaves(lambda leaf: leaf[:, None], columns)
    shape = tree.flatten(columns)[0].shape[:2]
    flags = {"terminateds": False, "truncateds": False, "loss_mask": True}
    return {name: np.full(shape, value) for name, value in flags.items()} | columns, lead == 1


def rows(policy: "Policy", batch: Mapping[str, Any]) -> dict[str, Any]:
    """Checked rows [B, ...] without padding, from rows, a fragment [T, N, ...] or sequences [B, T, ...]."""
    lead, recurrent = _lead(batch), policy.is_recurrent
    batch = SampleBatch(batch)
    if recurrent and lead == 2 and np.ndim(batch["state_in"][0]) == policy._initial_state[0].ndim + 1:
        batch = _sequences_as_fragment(policy, batch)
    if "loss_mask" in batch or lead == 2:
        batch = _without_padding(batch, lead, recurrent)
    columns = policy.codec.check_batch(batch)
    if recurrent:
        check_state(policy, SampleBatch(columns)["state_in"], "state_in", SampleBatch(columns).count)
    return columns


def _without_padding(batch: SampleBatch, lead: int, recurrent: bool) -> SampleBatch:
    columns = map_leaves(np.asarray, {name: column for name, column in batch.items() if name != "infos"})
    shape = np.shape(columns.get("loss_mask", columns.get("terminateds")))
    columns["loss_mask"] = as_array(columns.get("loss_mask", np.ones(shape)), "loss_mask", bool)
    for name, column in columns.items():
        if any(leaf.shape[:lead] != shape for leaf in tree.flatten(column)):
            raise DataError(f"The batch's columns differ in their number of rows: {name} does not have {shape}.")
    if lead == 2:
        return to_rows(columns, recurrent)
    valid = columns.pop("loss_mask")
    return SampleBatch(columns).rows(valid)


def _sequences_as_fragment(policy: "Policy", batch: SampleBatch) -> SampleBatch:
    columns = {name: column for name, column in batch.items() if name not in ("state_in", "state_out", "infos")}
    columns = map_leaves(lambda leaf: np.asarray(leaf).swapaxes(0, 1), columns)
    steps, limit = len(tree.flatten(columns)[0]), policy.config.model["max_seq_len"]
    if steps > limit:
        raise DataError(f"The batch has sequences of {steps} steps, but the model's max_seq_len is {limit}.")
    # Only the state at a sequence's first step is read.
    return SampleBatch(columns, state_in=[np.repeat(np.asarray(part)[None], steps, 0) for part in batch["state_in"]])
