"""Guesses the spaces that nobody stated from a data set's columns, and says which guesses are doubtful."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.datasets.validation import Spaces
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import as_array
from tfrl.spaces.named import id_space
from tfrl.tables.observations import holds_indices

_EXACT_IN_FLOAT32 = 2**24
_MANY_CATEGORIES, _MOST_CATEGORIES = 64, 100_000
MOST_IDS = 50  # Whole numbers with more values than this are a quantity.


def infer_spaces(columns: Mapping[str, Nest], observation_space: Space | None, action_space: Space | None) -> Spaces:
    """The two spaces, with each one that is None guessed from `columns`."""
    if observation_space is None:
        observations = {name: columns[name] for name in ("obs", "new_obs") if name in columns}
        observation_space = _infer_nest(observations, (), _observation_leaf)
    if action_space is None:
        action_space = _infer_nest({"actions": columns["actions"]}, (), _action_leaf)
        mask = observation_space.get(MASK_KEY) if isinstance(observation_space, gym_spaces.Dict) else None
        if isinstance(action_space, gym_spaces.Discrete) and mask is not None and mask.shape:
            action_space = gym_spaces.Discrete(mask.shape[-1], start=min(int(action_space.start), 0))
    return Spaces(observation_space, action_space)


def are_whole(array: np.ndarray) -> bool:
    """Whether they are floats that may stand for integers."""
    return array.dtype.kind == "f" and bool(((array == np.round(array)) & (abs(array) <= _EXACT_IN_FLOAT32)).all())


def choices_as_integers(actions: Nest) -> Nest:
    """Casts `actions` that are whole, non-negative floats to integers, for sources whose dtypes mean nothing."""
    if isinstance(actions, Mapping):
        return {key: choices_as_integers(part) for key, part in actions.items()}
    is_choice = isinstance(actions, np.ndarray) and are_whole(actions) and (actions >= 0).all()
    return actions.astype(np.int64) if is_choice else actions


def doubts_about_guess(stated: Spaces, guessed: list[str], pieces: Iterator[Nest]) -> Iterator[str]:
    """Yields a warning's text for each guess that may well be wrong. One that could spoil the policy is an error.

    Args:
        stated: The data set's spaces.
        guessed: The names of those that were guessed.
        pieces: The logged actions, piece by piece.
    """
    for column, name, space in zip(("obs", "actions"), stated._fields, stated, strict=True):
        for path, leaf in spaces.leaves(space) if name in guessed else ():
            if isinstance(leaf, gym_spaces.Discrete) and leaf.n > _MANY_CATEGORIES and not holds_indices(leaf):
                doubt = (
                    f"{spaces.describe(column, path)} holds integers, so it is taken for one of {leaf.n:,} categories. "
                    f"Give the data set its {name}, with a Box for a quantity."
                )
                if leaf.n > _MOST_CATEGORIES:
                    raise DataError(doubt)
                yield doubt
    if "action_space" not in guessed:
        return
    actions = _enough_of(pieces, stated.action_space)
    for path, leaf in spaces.leaves(stated.action_space):
        if _are_few_and_whole(logged := spaces.pick(actions, path)):
            raise DataError(
                f"{spaces.describe('actions', path)} holds a few whole numbers as floats. If they are choices, give "
                f"them as integers. If the policy may act between them, give the data set an action_space, as {leaf}."
            )
        parts = logged.reshape(len(logged), -1).T if isinstance(leaf, gym_spaces.MultiDiscrete) else ()
        if sum(len(np.unique(part)) for part in parts) < np.sum(getattr(leaf, "nvec", 0)):
            raise DataError(
                f"{spaces.describe('actions', path)} skips some values of {leaf}, which a policy could then choose. If "
                "it may, give the data set that action_space. If not, Dataset.from_table keeps each column's own ids."
            )


def _are_few_and_whole(array: np.ndarray) -> bool:
    return are_whole(array) and len(np.unique(array)) <= MOST_IDS


def _enough_of(pieces: Iterator[Nest], space: Space) -> Nest:
    """As many of the logged actions as it takes to judge their guessed `space`. A log may begin idle."""
    needs_all = any(isinstance(leaf, gym_spaces.MultiDiscrete) for _, leaf in spaces.leaves(space))
    actions = next(pieces)
    for more in pieces:
        if not (needs_all or any(map(_are_few_and_whole, nests.flatten(actions)))):
            break
        actions = nests.map_leaves(lambda *parts: np.unique(np.concatenate(parts), axis=0), actions, more)
    return actions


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
    """Integers are choices among those that were logged. Floats get a `Box` from the least to the greatest."""
    actions = arrays[0].reshape(-1, *arrays[0].shape[1:] or (1,))
    if actions.dtype.kind == "f":
        return gym_spaces.Box(actions.min(0).astype(np.float32), actions.max(0).astype(np.float32))
    if actions[0].size == 1:
        return id_space(np.unique(actions).astype(np.int64).tolist())
    start = actions.min(0).astype(np.int64)
    return gym_spaces.MultiDiscrete(actions.max(0).astype(np.int64) + 1 - start, start=start)
