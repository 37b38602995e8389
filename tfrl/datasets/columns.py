"""From a user's columns to `Steps`. Whatever is wrong gets an error with its column and row."""

import dataclasses
import math
import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.datasets.cells import is_blank
from tfrl.datasets.steps import Steps, joined, take
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker, as_array, refuse
from tfrl.spaces.masks import MaskLayout, choices

NEEDED = ("obs", "actions", "rewards", "terminateds", "truncateds")
EPISODE_ID = "episode_id"
KNOWN = (*NEEDED, "new_obs", EPISODE_ID)
_OTHER_NAMES = {
    "obs": "observation observations state states",
    "new_obs": "next_obs next_observation next_observations next_state next_states",
    "actions": "action act",
    "rewards": "reward rew",
    "terminateds": "terminated terminal terminals terminations done dones",
    "truncateds": "truncated timeout timeouts truncations",
    EPISODE_ID: "episode eps_id",
}
_OURS = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}
_LARGEST = 1e15  # Beyond it, a number's square swamps the statistics of all others.
_ROUNDING = 1e-4  # Of a bounded action's range: logs that passed through text overshoot by about this much.


class Spaces(NamedTuple):
    observation_space: Space
    action_space: Space


def check_names(names: Collection[str]) -> None:
    others = [name for name in names if name not in KNOWN]
    renames = {_OURS[name]: name for name in others if name in _OURS and _OURS[name] not in names}
    hints = "".join(f" Rename {theirs!r} to {ours!r}, if it is that." for ours, theirs in renames.items())
    if missing := [name for name in NEEDED if name not in names]:
        if "truncateds" in missing and "truncateds" not in renames:
            hints += " truncateds is true where a time limit ended an episode; if none did, it is all false."
        raise DataError(f"The data has no column {', '.join(missing)}; it has {', '.join(map(str, names))}.{hints}")
    if others:
        message = f"The data's columns {others} are not used. A data set reads {', '.join(KNOWN)}.{hints}"
        warnings.warn(message, stacklevel=4)


def _rows_of(value: Nest, name: str, shape: tuple[int, ...], dtype: object = None) -> np.ndarray:
    """One number a row may come as [N] or as [N, 1]."""
    array = as_array(value, name, dtype)
    if array.ndim and math.prod(array.shape[1:]) == math.prod(shape) == 1:
        array = array.reshape(len(array), *shape)
    if array.dtype.kind == "f" and array.size and float(max(array.max(), -array.min())) > _LARGEST:
        refuse(np.abs(array) > _LARGEST, array, name, "that is too large to learn from")
    return array


class _Checker(SpaceChecker):
    def check_leaf(self, value: Nest, path: spaces.Path, leaf: spaces.Leaf, name: str, lead: int) -> np.ndarray:
        return super().check_leaf(_rows_of(value, name, leaf.shape or ()), path, leaf, name, lead)


class _ActionChecker(_Checker):
    def check_leaf(self, value: Nest, path: spaces.Path, leaf: spaces.Leaf, name: str, lead: int) -> np.ndarray:
        array = super().check_leaf(value, path, leaf, name, lead)
        if not isinstance(leaf, gym_spaces.Box):
            return array
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        slack = np.where(spaces.is_bounded(leaf), _ROUNDING * (high - low), 0)
        problem = f"that is outside {leaf}. If the environment clipped it, clip the logged actions too"
        refuse((array < low - slack) | (array > high + slack), array, name, problem)
        return np.clip(array, leaf.low, leaf.high)


class Reader:
    """Checks columns against a pair of spaces."""

    def __init__(self, given: Spaces) -> None:
        for name, space in zip(("observation_space", "action_space"), given, strict=True):
            if not isinstance(space, Space):
                raise DataError(f"{name} must be a Gymnasium space, not {space!r}.")
        self._obs = _Checker(given.observation_space, "observation space")
        self._actions = _ActionChecker(given.action_space, "action space")
        self._mask = None
        if isinstance(given.observation_space, gym_spaces.Dict) and MASK_KEY in given.observation_space.spaces:
            self._mask = MaskLayout(given.observation_space[MASK_KEY], given.action_space)

    def steps(self, given: Mapping[str, Nest], first_episode: int = 0) -> Steps:
        columns: Columns = {}
        for name, dtype in (("rewards", np.float32), ("terminateds", bool), ("truncateds", bool)):
            columns[name] = array = _rows_of(given[name], name, (), dtype)
            if array.ndim != 1:
                raise DataError(f"{name} must hold one number for each row, but has shape {array.shape}.")
        if not (count := len(columns["rewards"])):
            raise DataError("The data is empty: rewards has no rows.")
        columns["actions"] = self._actions(given["actions"], "actions")
        seen = {name: self._obs(given[name], name) for name in ("obs", "new_obs") if name in given}
        ids = {EPISODE_ID: np.asarray(given[EPISODE_ID]).ravel()} if EPISODE_ID in given else {}
        for name, column in (columns | seen | ids).items():
            if (found := len(nests.flatten(column)[0])) != count:
                hint = " Give the observation after each step as new_obs." * (name == "obs" and found > count)
                raise DataError(f"{name} has {found:,} rows, but rewards has {count:,}.{hint}")
        ends = columns["terminateds"] | columns["truncateds"]
        self._check_masks(seen, columns["actions"], ends)
        if ids:
            ends = ends | _changes(ids[EPISODE_ID], ends)
        return Steps.of(seen["obs"], seen.get("new_obs"), first_episode + ends.cumsum() - ends, columns)

    def converted(self, steps: Steps) -> Steps:
        """Rows that were read under other spaces."""
        obs = self._obs(take(steps.observations, np.arange(len(steps))), "obs")
        others = self._obs(nests.map_leaves(lambda leaf: leaf[len(steps) :], steps.observations), "new_obs")
        actions = self._actions(steps.columns["actions"], "actions")
        self._check_masks({"obs": obs}, actions, None)
        return dataclasses.replace(steps, observations=joined([obs, others])).with_columns({"actions": actions})

    def _check_masks(self, seen: Columns, actions: Nest, ends: np.ndarray | None) -> None:
        if self._mask is None:
            return
        for name, obs in seen.items():
            self._mask.check(obs[MASK_KEY], name, ends if name == "new_obs" else None)
        allowed, start = self._mask.allowed(seen["obs"][MASK_KEY]), 0  # [N, choices]
        for path, leaf in self._actions.leaves:
            if sizes := choices(leaf):
                own, start = allowed[:, start : start + sum(sizes)], start + sum(sizes)
                taken = spaces.pick(actions, path)
                flat = (taken.astype(np.int64) - getattr(leaf, "start", 0)).reshape(len(own), -1)
                if isinstance(leaf, gym_spaces.MultiBinary):
                    is_forbidden = (flat > 0) & ~own
                else:
                    is_forbidden = ~np.take_along_axis(own, flat + np.cumsum(sizes) - sizes, 1)
                name = spaces.describe("actions", path)
                refuse(is_forbidden.reshape(taken.shape), taken, name, "that row's action_mask forbids it")


def _changes(ids: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[N]: whether the next row has another id. An episode that has not ended cannot come back."""
    is_missing = np.array([is_blank(each) for each in ids]) if ids.dtype == object else ids != ids
    refuse(is_missing, ids, EPISODE_ID, "every row needs one")
    changes = np.append(ids[1:] != ids[:-1], True)
    lasts = np.flatnonzero(changes)
    latest = dict(zip(ids[lasts].tolist(), lasts.tolist(), strict=True))
    for row in lasts[~ends[lasts]]:
        if latest[ids.item(row)] > row:
            raise DataError(
                f"{EPISODE_ID} {ids.item(row)!r} breaks off in row {row} and comes back later. Sort the rows by "
                "episode, and within it by time."
            )
    return changes
