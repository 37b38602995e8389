"""Checks on logged decisions, whose observations may list their own candidates: "item" [K, d], for any K."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import as_array, refuse

ITEM_KEY = "item"


def has_items(space: gym_spaces.Space) -> TypeGuard[gym_spaces.Dict]:
    item = space.spaces.get(ITEM_KEY) if isinstance(space, gym_spaces.Dict) else None
    return isinstance(item, gym_spaces.Box) and len(item.shape) == 2


def as_log(batch: Nest) -> Mapping[str, Nest]:
    """A caller's batch, which must have the columns that any use of a log needs."""
    if not isinstance(batch, Mapping):
        hint = " A table needs a bandit from BanditTFPolicy.from_logs." if hasattr(batch, "columns") else ""
        raise DataError(f"A batch is a tfrl.SampleBatch or a dict of columns, not {type(batch).__name__}.{hint}")
    for name in ("obs", "actions", "rewards"):
        if name not in batch:
            raise DataError(f"The batch has no column {name!r}; a log needs obs, actions and rewards.")
    return batch


def as_columns(obs: Any, name: str) -> Any:
    """A list of one dict for each row as a dict of columns. Anything else is returned as it is."""
    if not (isinstance(obs, list | tuple | np.ndarray) and np.ndim(obs[:0]) and len(obs)):
        return obs
    if not isinstance(obs[0], Mapping):
        return obs
    for index, row in enumerate(obs):
        if not isinstance(row, Mapping) or row.keys() != obs[0].keys():
            raise DataError(f"{name} is ragged: row {index} does not have the keys of row 0, {list(obs[0])}.")
    return {key: as_columns([row[key] for row in obs], name) for key in obs[0]}


def check_candidates(obs: Mapping[str, Any], name: str, lead: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """(items [..., K, d], bool mask [..., K]). Rows with fewer items than the longest are padded and masked."""
    item_name, mask_name = f"{name}[{ITEM_KEY!r}]", f"{name}[{MASK_KEY!r}]"
    items, lengths = _padded(obs[ITEM_KEY], item_name) if lead == 1 else (obs[ITEM_KEY], None)
    items = as_array(items, item_name, dtype)
    if items.ndim > lead and items.shape[lead] == 0:
        raise DataError(f"{item_name} has no candidates{' in row 0' if lead else ''}: give at least one item.")
    if items.ndim != lead + 2:
        axes = ", ".join(["batch"] * lead + ["items", "features"])
        raise DataError(f"{item_name} has shape {items.shape}, but needs shape ({axes}).")
    present = np.ones(items.shape[:-1], bool) if lengths is None else np.arange(items.shape[1]) < lengths[:, None]
    if MASK_KEY not in obs:
        return items, present
    mask, mask_lengths = _padded(obs[MASK_KEY], mask_name) if lead == 1 else (obs[MASK_KEY], None)
    mask = as_array(mask, mask_name)
    if mask.shape != present.shape:
        raise DataError(f"{mask_name} has shape {mask.shape}, but needs one entry for each item: {present.shape}.")
    if mask_lengths is not None:
        refuse(mask_lengths != present.sum(1), mask_lengths, f"The length of {mask_name}", "give one for each item")
    return items, present & (mask > 0)


def _padded(rows: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """(rows filled with zeros to one length, their own lengths), or (`rows`, None) if they have one already."""
    if hasattr(rows, "to_numpy"):
        rows = rows.to_numpy()
    if not (isinstance(rows, list | tuple) or (isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim)):
        return rows, None
    if not all(hasattr(row, "__len__") for row in rows) or len({len(row) for row in rows}) < 2:
        return rows, None
    lengths = np.array([len(row) for row in rows])
    if not lengths.all():
        raise DataError(f"{name} has no candidates in row {lengths.argmin()}: give at least one item.")
    tail = np.shape(rows[0][0])
    padded = np.zeros((len(rows), lengths.max(), *tail))
    for index, row in enumerate(rows):
        try:
            padded[index, : len(row)] = np.asarray(row, float).reshape(len(row), *tail)
        except (TypeError, ValueError):
            raise DataError(f"{name} is ragged: row {index} does not hold numbers of shape (items, *{tail}).") from None
    return padded, lengths


def with_whole_mask(obs: Nest, arms: int) -> Nest:
    """Logged observations, in which a mask that dates from before some arms were added forbids those."""
    obs = as_columns(obs, "obs")
    if not (isinstance(obs, Mapping) and MASK_KEY in obs):
        return obs
    mask = as_array(_padded(obs[MASK_KEY], f"obs[{MASK_KEY!r}]")[0], f"obs[{MASK_KEY!r}]")
    if mask.ndim == 2 and 0 < mask.shape[1] < arms:
        mask = np.pad(mask, [(0, 0), (0, arms - mask.shape[1])])
    return {**obs, MASK_KEY: mask}


def refuse_unknown_items(actions: np.ndarray, mask: np.ndarray, start: int) -> None:
    """Raises unless each action [...] points at one of its row's candidates, which `mask` [..., K] marks."""
    index, count = actions - start, mask.shape[-1]
    refuse((index < 0) | (index >= count), actions, "actions", f"that is outside the {count} items, from {start}")
    offered = np.take_along_axis(mask, index[..., None], -1)[..., 0]
    refuse(~offered, actions, "actions", "the row's own action_mask forbids that, or it is padding")


def check_propensities(probs: np.ndarray) -> None:
    refuse((probs <= 0) | (probs > 1), probs, "action_prob", "a probability must be in (0, 1]")
