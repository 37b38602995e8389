"""Logged decisions and a target policy, checked and brought into plain arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfrl import nests, spaces
from tfrl.bandits.candidates import ITEM_KEY, as_columns, check_candidates, check_propensities, refuse_unknown_items
from tfrl.errors import DataError
from tfrl.spaces.checks import as_array, refuse

_COLUMNS = ("obs", "actions", "rewards", "action_prob")
_MOST_CATEGORIES = 64


class Logs(NamedTuple):
    context: np.ndarray  # [N, u]
    items: np.ndarray | None  # [N, K, d]
    actions: np.ndarray  # [N], from 0.
    rewards: np.ndarray  # [N]
    logged_probs: np.ndarray  # [N]
    target_probs: np.ndarray  # [N, K]


def read_logs(target: Any, batch: Mapping[str, Any]) -> Logs:
    if not isinstance(batch, Mapping):
        raise DataError(f"A batch is a tfrl.SampleBatch or a dict of columns, not {type(batch).__name__}.")
    for name in _COLUMNS:
        if name not in batch:
            raise DataError(f"The batch has no column {name!r}; an estimate needs {', '.join(_COLUMNS)}.")
    rewards = _one_each(batch["rewards"], "rewards", np.float64, None)
    count = len(rewards)
    actions = _one_each(batch["actions"], "actions", np.int64, count)
    logged = _one_each(batch["action_prob"], "action_prob", np.float64, count)
    check_propensities(logged)
    if "weights" in batch and np.ptp(_one_each(batch["weights"], "weights", np.float64, count)) > 0:
        raise DataError("An estimate counts each logged decision once, so the batch cannot have differing weights.")
    target, obs, start = getattr(target, "policy", target), batch["obs"], 0
    if hasattr(target, "action_probabilities"):
        if hasattr(target, "codec"):
            obs, start = target.codec.check_obs(obs), int(target.action_space.start)
        target, obs = (
            target.action_probabilities(obs),
            target.codec.encode_obs(obs) if hasattr(target, "codec") else obs,
        )
    elif hasattr(target, "compute_actions"):
        raise DataError(f"{type(target).__name__} is not a bandit. Give its probabilities as an [N, K] array.")
    context, items = _features(obs, count)
    probs = _probabilities(target, count)
    if items is not None and items.shape[1] != probs.shape[1]:
        raise DataError(f"target has {probs.shape[1]} columns, but obs[{ITEM_KEY!r}] has {items.shape[1]} items.")
    refuse_unknown_items(actions, np.ones(probs.shape, bool), start)
    return Logs(context, items, actions - start, rewards, logged, probs)


def _one_each(column: Any, name: str, dtype: Any, count: int | None) -> np.ndarray:
    array = as_array(column, name, dtype)
    if array.ndim != 1 or not len(array):
        raise DataError(f"{name} must hold one number for each row, but has shape {array.shape}.")
    return _with_rows(array, name, count or len(array))


def _with_rows(array: np.ndarray, name: str, count: int) -> np.ndarray:
    if array.shape[:1] != (count,):
        found = len(array) if array.ndim else "none"
        raise DataError(f"The batch's columns differ in their number of rows: rewards has {count}, {name} has {found}.")
    return array


def _probabilities(target: Any, count: int) -> np.ndarray:
    probs = as_array(target, "target", np.float64)
    if probs.ndim != 2 or len(probs) != count:
        raise DataError(f"target must be a bandit policy or probabilities [{count}, K], but has shape {probs.shape}.")
    refuse(probs < 0, probs, "target", "a probability cannot be negative")
    totals = probs.sum(1)
    refuse(abs(totals - 1) > 1e-3, totals, "The sum of target", "each row's probabilities must add up to 1")
    return probs


def _features(obs: Any, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    obs, items = as_columns(obs, "obs"), None
    if isinstance(obs, Mapping):
        if ITEM_KEY in obs and len(obs[ITEM_KEY]) and np.ndim(np.array(next(iter(obs[ITEM_KEY])), object)) == 2:
            items = _with_rows(check_candidates(obs, "obs", 1, None)[0], f"obs[{ITEM_KEY!r}]", count)
        left_out = {spaces.MASK_KEY} if items is None else {spaces.MASK_KEY, ITEM_KEY}
        obs = {key: part for key, part in obs.items() if key not in left_out}
    parts = [np.zeros((count, 0))]
    # A list is a column of rows here, not a nest.
    layout = nests.traverse(lambda part: None if isinstance(part, Mapping | tuple) else 0, obs)
    for path, _ in nests.with_paths(layout):
        name = spaces.describe("obs", path)
        part = _with_rows(as_array(spaces.pick(obs, path), name), name, count)
        if part.ndim == 1 and part.dtype.kind in "iu" and len(kinds := np.unique(part)) <= _MOST_CATEGORIES:
            part = part[:, None] == kinds
        parts.append(part.reshape(count, -1))
    return np.concatenate(parts, 1, dtype=np.float64), items
