"""Checks a user's columns against their spaces. Errors name the column and the row."""

import dataclasses
import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.data.costs import COSTS
from tfrl.datasets import episodes
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import as_array, refuse
from tfrl.spaces.masks import MaskLayout, choices, has_mask
from tfrl.tables.column import Column
from tfrl.tables.observations import NamedChecker, holds_indices

REQUIRED_COLUMNS = ("obs", "actions", "rewards", "terminateds", "truncateds")
EPISODE_ID = "episode_id"
KNOWN_COLUMNS = (*REQUIRED_COLUMNS, "new_obs", EPISODE_ID)
_ALIASES = {
    "obs": "observation observations state states",
    "new_obs": "next_obs next_observation next_observations next_state next_states",
    "actions": "action act",
    "rewards": "reward rew",
    "terminateds": "terminated terminal terminals terminations done dones",
    "truncateds": "truncated timeout timeouts truncations",
    EPISODE_ID: "episode eps_id",
}
_NAME_OF_ALIAS = {other: name for name, others in _ALIASES.items() for other in others.split()}
_LARGEST = 1e15  # Beyond it, a number's square swamps the statistics of all others.
_ROUNDING = 1e-4  # Of a bounded action's range: logs that passed through text overshoot by about this much.


class Spaces(NamedTuple):
    """An observation space and an action space."""

    observation_space: Space
    action_space: Space


def check_names(names: Collection[str]) -> None:
    """Raises if the column `names` lack a required one, or seem to have one under another name. Warns of spare ones."""
    others = [name for name in names if name not in KNOWN_COLUMNS]
    meant = {name: _NAME_OF_ALIAS.get(re.sub(r"_?\d+$", "", str(name).lower())) for name in reversed(others)}
    renames = {ours: theirs for theirs, ours in meant.items() if ours and ours not in names}
    hints = "".join(f" Rename {theirs!r} to {ours!r}, if it is that." for ours, theirs in renames.items())
    if missing := [name for name in REQUIRED_COLUMNS if name not in names]:
        if "truncateds" in missing and "truncateds" not in renames:
            hints += " truncateds is true where a time limit ended an episode; if none did, it is all false."
        if "obs" in missing and "obs" not in renames:
            hints += " For a table with names of its own, use Dataset.from_table."
        raise DataError(f"The data has no column {', '.join(missing)}; it has {', '.join(map(str, names))}.{hints}")
    if renames:  # Each says which row follows which.
        raise DataError(f"A data set reads {', '.join(KNOWN_COLUMNS)}.{hints} If not, leave it out.")
    if others:
        message = f"The data's columns {others} are not used. A data set reads {', '.join(KNOWN_COLUMNS)}."
        warnings.warn(message, stacklevel=4)


def as_column(value: Nest, name: str, shape: tuple[int, ...], dtype: type | None = None) -> np.ndarray:
    """A finite array of rows of `shape`. A column with one number in each row may come as [N] or as [N, 1]."""
    array = as_array(value, name, dtype)
    if array.ndim and math.prod(array.shape[1:]) == math.prod(shape) == 1:
        array = array.reshape(len(array), *shape)
    if array.dtype.kind == "f" and array.size and float(max(array.max(), -array.min())) > _LARGEST:
        refuse(np.abs(array) > _LARGEST, array, name, "that is too large to learn from")
    return array


class _ColumnChecker(NamedChecker):
    def check_leaf(self, value: Nest, path: spaces.Path, leaf: spaces.Leaf, name: str, lead: int) -> np.ndarray:
        column = np.ravel(value) if holds_indices(leaf) else as_column(value, name, leaf.shape or ())
        return super().check_leaf(column, path, leaf, name, lead)


class ActionChecker(_ColumnChecker):
    """Also refuses actions outside a `Box`, and clips those that only rounding has moved outside."""

    def check_leaf(self, value: Nest, path: spaces.Path, leaf: spaces.Leaf, name: str, lead: int) -> np.ndarray:
        array = super().check_leaf(value, path, leaf, name, lead)
        if not isinstance(leaf, gym_spaces.Box):
            return array
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        slack = np.where(spaces.is_bounded(leaf), _ROUNDING * (high - low), 0)
        problem = f"that is outside {leaf}. If the environment clipped it, clip the logged actions too"
        refuse((array < low - slack) | (array > high + slack), array, name, problem)
        return np.clip(array, leaf.low, leaf.high)


class ColumnValidator:
    """Checks columns against the `given` spaces, and turns them into `LoggedSteps`."""

    def __init__(self, given: Spaces) -> None:
        for name, space in zip(given._fields, given, strict=True):
            if not isinstance(space, Space):
                raise DataError(f"{name} must be a Gymnasium space, not {space!r}.")
        self._obs = _ColumnChecker(given.observation_space, "observation space")
        self._actions = ActionChecker(given.action_space, "action space")
        self._mask = None
        if has_mask(given.observation_space):
            self._mask = MaskLayout(spaces.pick(given.observation_space, (MASK_KEY,)), given.action_space)

    def steps(
        self, given: Mapping[str, Nest], first_episode: int = 0, unended: set[object] | None = None
    ) -> LoggedSteps:
        """Checks the `given` columns, drops their padding, and numbers their episodes from `first_episode`.

        A stream passes the same set as `unended` for each piece, in which the ids that have broken off are kept.
        """
        columns: Columns = {}
        for name, dtype in (("rewards", np.float32), ("terminateds", bool), ("truncateds", bool)):
            columns[name] = array = as_column(given[name], name, (), dtype)
            if array.ndim != 1:
                raise DataError(f"{name} must hold one number for each row, but has shape {array.shape}.")
        if not (count := len(columns["rewards"])):
            raise DataError("The data is empty: rewards has no rows.")
        columns["actions"] = self._actions(given["actions"], "actions")
        for name, column in given.get(COSTS, {}).items():
            costs = columns.setdefault(COSTS, {})[str(name)] = as_column(column, f"The cost {name!r}", (), np.float32)
            if costs.shape != (count,):
                raise DataError(f"The cost {name!r} has shape {costs.shape}, but rewards has {count:,} rows.")
        seen = {name: self._obs(given[name], name) for name in ("obs", "new_obs") if name in given}
        ids = {EPISODE_ID: id_column(given[EPISODE_ID])} if EPISODE_ID in given else {}
        for name, column in (columns | seen | ids).items():
            if (found := len(column if name in ids else nests.flatten(column)[0])) != count:
                hint = " Give the observation after each step as new_obs." * (name == "obs" and found > count)
                raise DataError(f"{name} has {found:,} rows, but rewards has {count:,}.{hint}")
        ends = columns["terminateds"] | columns["truncateds"]
        self._check_masks(seen, columns["actions"], ends)
        if ids:
            ends, padding = episodes.ends_by_ids(ends, ids[EPISODE_ID], set() if unended is None else unended)
        else:
            ends, padding = episodes.ends_by_flags(columns["terminateds"], columns["truncateds"])
        if padding.any():
            seen, columns, ends = take((seen, columns, ends), np.flatnonzero(~padding))
        return LoggedSteps.of(seen["obs"], seen.get("new_obs"), first_episode + ends.cumsum() - ends, columns)

    def converted(self, steps: LoggedSteps) -> LoggedSteps:
        """Checks and casts `steps` that were validated under other spaces."""
        obs = self._obs(take(steps.observations, np.arange(len(steps))), "obs")
        others = self._obs(nests.map_leaves(lambda leaf: leaf[len(steps) :], steps.observations), "new_obs")
        actions = self.allowed_actions(obs, steps.columns["actions"])
        return dataclasses.replace(steps, observations=joined([obs, others])).with_columns({"actions": actions})

    def allowed_actions(self, obs: Nest, actions: Nest) -> Nest:
        """Checked `actions` [N, ...], which must lie in their space and be allowed by the checked `obs`."""
        self._check_masks({"obs": obs}, actions := self._actions(actions, "actions"), None)
        return actions

    def _check_masks(self, seen: Columns, actions: Nest, ends: np.ndarray | None) -> None:
        """Refuses a mask that allows nothing, except after an episode's end, and an action that its mask forbids."""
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


def id_column(ids: Nest) -> Column:
    """The column `episode_id`, which may come as [N] or as [N, 1]."""
    return ids if isinstance(ids, Column) else Column(EPISODE_ID, np.ravel(ids))


class TextRemover:
    """Leaves the text out of observations, if it is the same in all, as is a mission that never changes.

    Args:
        drops_any: Whether text that varies is left out too, as when the caller has stated a space without it.
    """

    def __init__(self, drops_any: bool) -> None:
        self._drops_any = drops_any
        self._first: dict[spaces.Path, object] = {}

    def __call__(self, obs: Nest, path: spaces.Path = ()) -> Nest:
        """`obs`, a nest of arrays [T, ...], without the keys that hold text."""
        if not isinstance(obs, dict):
            return obs
        texts = {key for key, part in obs.items() if isinstance(part, np.ndarray) and part.dtype.kind in "OSU"}
        for key in () if self._drops_any else texts:
            if (obs[key] != self._first.setdefault((*path, key), obs[key][0])).any():
                raise DataError(
                    f"{spaces.describe('obs', (*path, key))} holds text that varies, which a policy cannot see. "
                    "Turn it into numbers. To learn without it, give an observation_space that lacks it."
                )
        return {key: self(part, (*path, key)) for key, part in obs.items() if key not in texts}
