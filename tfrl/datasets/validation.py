"""Checks a user's columns against their spaces, or infers the spaces. Errors name the column and the row."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker, as_array, refuse
from tfrl.spaces.masks import MaskLayout, choices, has_mask
from tfrl.tables.column import Column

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
_EXACT_IN_FLOAT32 = 2**24
_MANY_CATEGORIES, _MOST_CATEGORIES = 64, 100_000
MOST_IDS = 50  # Whole numbers with more values than this are a quantity.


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
        raise DataError(f"The data has no column {', '.join(missing)}; it has {', '.join(map(str, names))}.{hints}")
    if renames:  # Each says which row follows which.
        raise DataError(f"A data set reads {', '.join(KNOWN_COLUMNS)}.{hints} If not, leave it out.")
    if others:
        message = f"The data's columns {others} are not used. A data set reads {', '.join(KNOWN_COLUMNS)}."
        warnings.warn(message, stacklevel=4)


def _as_column(value: Nest, name: str, shape: tuple[int, ...], dtype: type | None = None) -> np.ndarray:
    """A finite array of rows of `shape`. A column with one number in each row may come as [N] or as [N, 1]."""
    array = as_array(value, name, dtype)
    if array.ndim and math.prod(array.shape[1:]) == math.prod(shape) == 1:
        array = array.reshape(len(array), *shape)
    if array.dtype.kind == "f" and array.size and float(max(array.max(), -array.min())) > _LARGEST:
        refuse(np.abs(array) > _LARGEST, array, name, "that is too large to learn from")
    return array


class _ColumnChecker(SpaceChecker):
    def check_leaf(self, value: Nest, path: spaces.Path, leaf: spaces.Leaf, name: str, lead: int) -> np.ndarray:
        return super().check_leaf(_as_column(value, name, leaf.shape or ()), path, leaf, name, lead)


class _ActionChecker(_ColumnChecker):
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
        self._actions = _ActionChecker(given.action_space, "action space")
        self._mask = None
        if has_mask(given.observation_space):
            self._mask = MaskLayout(spaces.pick(given.observation_space, (MASK_KEY,)), given.action_space)

    def steps(self, given: Mapping[str, Nest], first_episode: int = 0) -> LoggedSteps:
        """Checks the `given` columns, and numbers their episodes from `first_episode`."""
        columns: Columns = {}
        for name, dtype in (("rewards", np.float32), ("terminateds", bool), ("truncateds", bool)):
            columns[name] = array = _as_column(given[name], name, (), dtype)
            if array.ndim != 1:
                raise DataError(f"{name} must hold one number for each row, but has shape {array.shape}.")
        if not (count := len(columns["rewards"])):
            raise DataError("The data is empty: rewards has no rows.")
        columns["actions"] = self._actions(given["actions"], "actions")
        seen = {name: self._obs(given[name], name) for name in ("obs", "new_obs") if name in given}
        ids = {EPISODE_ID: given[EPISODE_ID]} if EPISODE_ID in given else {}
        for name, column in (columns | seen | ids).items():
            if (found := len(column if name in ids else nests.flatten(column)[0])) != count:
                hint = " Give the observation after each step as new_obs." * (name == "obs" and found > count)
                raise DataError(f"{name} has {found:,} rows, but rewards has {count:,}.{hint}")
        ends = columns["terminateds"] | columns["truncateds"]
        self._check_masks(seen, columns["actions"], ends)
        if ids:
            ends = ends | _episode_changes(ids[EPISODE_ID], ends)
        return LoggedSteps.of(seen["obs"], seen.get("new_obs"), first_episode + ends.cumsum() - ends, columns)

    def converted(self, steps: LoggedSteps) -> LoggedSteps:
        """Checks and casts `steps` that were validated under other spaces."""
        obs = self._obs(take(steps.observations, np.arange(len(steps))), "obs")
        others = self._obs(nests.map_leaves(lambda leaf: leaf[len(steps) :], steps.observations), "new_obs")
        actions = self._actions(steps.columns["actions"], "actions")
        self._check_masks({"obs": obs}, actions, None)
        return dataclasses.replace(steps, observations=joined([obs, others])).with_columns({"actions": actions})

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


def _episode_changes(given: Nest, ends: np.ndarray) -> np.ndarray:
    """[N]: whether the next row has another id. An episode that has not ended cannot come back."""
    column = given if isinstance(given, Column) else Column(EPISODE_ID, np.ravel(given))
    column.refuse(column.is_blank(), "every row needs one")
    ids = column.distinct()[0]
    changes = np.append(ids[1:] != ids[:-1], True)
    lasts = np.flatnonzero(changes)
    latest = dict(zip(ids[lasts].tolist(), lasts.tolist(), strict=True))
    for row in lasts[~ends[lasts]]:
        if latest[ids.item(row)] > row:
            raise DataError(
                f"{EPISODE_ID} {column.values[row].as_py()!r} breaks off in row {row} and comes back later. "
                "Sort the rows by episode, and within it by time."
            )
    return changes


def infer_spaces(columns: Mapping[str, Nest], observation_space: Space | None, action_space: Space | None) -> Spaces:
    """The two spaces, with each one that is None guessed from `columns`."""
    if observation_space is None:
        observations = {name: columns[name] for name in ("obs", "new_obs") if name in columns}
        observation_space = _infer_nest(observations, (), _observation_leaf)
    if action_space is None:
        action_space = _infer_nest({"actions": columns["actions"]}, (), _action_leaf)
        mask = observation_space.get(MASK_KEY) if isinstance(observation_space, gym_spaces.Dict) else None
        if isinstance(action_space, gym_spaces.Discrete) and mask is not None and mask.shape:
            action_space = gym_spaces.Discrete(mask.shape[-1], start=int(action_space.start))
    return Spaces(observation_space, action_space)


def _are_whole(array: np.ndarray) -> bool:
    """Whether they are floats that may stand for integers."""
    return array.dtype.kind == "f" and bool(((array == np.round(array)) & (abs(array) <= _EXACT_IN_FLOAT32)).all())


def choices_as_integers(actions: Nest) -> Nest:
    """Casts `actions` that are whole, non-negative floats to integers, for sources whose dtypes mean nothing."""
    if isinstance(actions, Mapping):
        return {key: choices_as_integers(part) for key, part in actions.items()}
    is_choice = isinstance(actions, np.ndarray) and _are_whole(actions) and (actions >= 0).all()
    return actions.astype(np.int64) if is_choice else actions


def doubts_about_guess(stated: Spaces, guessed: list[str], actions: Nest) -> Iterator[str]:
    """Yields a warning's text for each guess that may well be wrong. One that could spoil the policy is an error.

    Args:
        stated: The data set's spaces.
        guessed: The names of those that were guessed.
        actions: Some logged actions.
    """
    for column, name, space in zip(("obs", "actions"), stated._fields, stated, strict=True):
        for path, leaf in spaces.leaves(space) if name in guessed else ():
            if isinstance(leaf, gym_spaces.Discrete) and leaf.n > _MANY_CATEGORIES:
                doubt = (
                    f"{spaces.describe(column, path)} holds integers, so it is taken for one of {leaf.n:,} categories. "
                    f"Give the data set its {name}, with a Box for a quantity."
                )
                if leaf.n > _MOST_CATEGORIES:
                    raise DataError(doubt)
                yield doubt
    for path, leaf in spaces.leaves(stated.action_space) if "action_space" in guessed else ():
        if _are_whole(logged := spaces.pick(actions, path)) and len(np.unique(logged)) <= MOST_IDS:
            raise DataError(
                f"{spaces.describe('actions', path)} holds a few whole numbers as floats. If they are choices, give "
                f"them as integers. If the policy may act between them, give the data set an action_space, as {leaf}."
            )


def _infer_nest(columns: dict[str, Nest], path: spaces.Path, of_leaf: Callable[[list[np.ndarray]], Space]) -> Space:
    """The space that all `columns` share at `path`. `of_leaf` infers a leaf from its arrays."""
    columns = {name: _split_parts(column, spaces.describe(name, path)) for name, column in columns.items()}
    first = next(iter(columns.values()))
    if not isinstance(first, Mapping | tuple):
        arrays = [as_array(column, spaces.describe(name, path)) for name, column in columns.items()]
        if not all(array.ndim and len(array) for array in arrays):
            raise DataError(f"The data is empty: {spaces.describe(next(iter(columns)), path)} has no rows.")
        return gym_spaces.MultiBinary(arrays[0].shape[1:]) if path[:1] == (MASK_KEY,) else of_leaf(arrays)
    parts: Columns = {}
    keys: Nest = first if isinstance(first, Mapping) else range(len(first))
    for key in keys:
        try:
            inner = {name: column[key] for name, column in columns.items()}
        except (LookupError, TypeError):
            raise DataError(f"new_obs lacks {spaces.describe('', (*path, key))}, which obs has.") from None
        parts[key] = _infer_nest(inner, (*path, key), of_leaf)
    return gym_spaces.Dict(parts) if isinstance(first, Mapping) else gym_spaces.Tuple(parts.values())


def _split_parts(column: Nest, name: str) -> Nest:
    """Rows that are each a dict, or a tuple that holds arrays, as a dict or tuple of columns."""
    if not isinstance(column, list | np.ndarray) or not np.ndim(column[:0]) or not len(column):
        return column
    try:
        if isinstance(column[0], Mapping):
            return {key: [row[key] for row in column] for key in column[0]}
        if isinstance(column[0], tuple) and not all(map(np.isscalar, column[0])):
            return tuple([row[index] for row in column] for index in range(len(column[0])))
    except (LookupError, TypeError):
        row = next(i for i, each in enumerate(column) if not isinstance(each, type(column[0])) or _lacks(each, column))
        raise DataError(f"{name} has other parts in row {row} than in row 0.") from None
    return column


def _lacks(row: Nest, column: Nest) -> bool:
    return bool(column[0].keys() - row.keys()) if isinstance(row, Mapping) else len(row) < len(column[0])


def _observation_leaf(arrays: list[np.ndarray]) -> Space:
    """One whole number in each row is a category. Bytes stay bytes, and all else is an unbounded `Box`."""
    shape, dtype = arrays[0].shape[1:], arrays[0].dtype
    if dtype.kind == "f":
        return gym_spaces.Box(-np.inf, np.inf, shape, np.float64 if dtype == np.float64 else np.float32)
    low, high = min(int(array.min()) for array in arrays), max(int(array.max()) for array in arrays)
    if not shape and low >= 0:
        return gym_spaces.Discrete(high + 1)
    if dtype == np.uint8:
        return gym_spaces.Box(0, 255, shape, np.uint8)
    return gym_spaces.Box(-np.inf, np.inf, shape, np.float32 if max(high, -low) <= _EXACT_IN_FLOAT32 else np.float64)


def _action_leaf(arrays: list[np.ndarray]) -> Space:
    """Integers are choices. Floats get a `Box` from the least to the greatest."""
    actions = arrays[0].reshape(-1, *arrays[0].shape[1:] or (1,))
    if actions.dtype.kind == "f":
        return gym_spaces.Box(actions.min(0).astype(np.float32), actions.max(0).astype(np.float32))
    start = np.minimum(actions.min(0).astype(np.int64), 0)
    counts = actions.max(0).astype(np.int64) + 1 - start
    if counts.size == 1:
        return gym_spaces.Discrete(counts.item(), start=start.item())
    return gym_spaces.MultiDiscrete(counts, start=start)
