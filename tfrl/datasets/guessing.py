"""Spaces for data that states none."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from gymnasium import Space, spaces as gym_spaces

from tfrl import spaces
from tfrl.datasets.columns import Spaces
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import as_array

_EXACT_IN_FLOAT32 = 2**24
_MANY_CATEGORIES, _MOST_CATEGORIES = 64, 100_000


def completed(columns: Mapping[str, Nest], observed: Space | None, chosen: Space | None) -> Spaces:
    observed = _observation_space(columns) if observed is None else observed
    return Spaces(observed, _action_space(columns, observed) if chosen is None else chosen)


def _are_whole(array: np.ndarray) -> bool:
    """Whether they are floats that may stand for integers."""
    return array.dtype.kind == "f" and bool(((array == np.round(array)) & (abs(array) <= _EXACT_IN_FLOAT32)).all())


def choices_as_integers(actions: Nest) -> Nest:
    """For a source that may hold choices as floats, and does not say which they are."""
    if isinstance(actions, Mapping):
        return {key: choices_as_integers(part) for key, part in actions.items()}
    is_choice = isinstance(actions, np.ndarray) and _are_whole(actions) and (actions >= 0).all()
    return actions.astype(np.int64) if is_choice else actions


def doubts(stated: Spaces, guessed: list[str], actions: Nest) -> Iterator[str]:
    """Where a guess could well have gone the other way. One that would exhaust memory is refused."""
    for column, name, space in zip(("obs", "actions"), ("observation_space", "action_space"), stated, strict=True):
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
        if _are_whole(spaces.pick(actions, path)):
            yield (
                f"{spaces.describe('actions', path)} holds whole numbers as floats, so it is taken for {leaf}, and the "
                "policy will act between them. If they are choices, give them as integers. If not, give the data set "
                "its action_space."
            )


def _observation_space(columns: Mapping[str, Nest]) -> Space:
    """One whole number a row is a category. All else is an unbounded `Box`, or bytes."""
    names = [name for name in ("obs", "new_obs") if name in columns]
    return _nested({name: columns[name] for name in names}, (), _observed)


def _action_space(columns: Mapping[str, Nest], observed: Space) -> Space:
    """Integers are choices. Floats are a `Box` that reaches from the least to the greatest."""
    space = _nested({"actions": columns["actions"]}, (), _chosen)
    mask = observed.get(MASK_KEY) if isinstance(observed, gym_spaces.Dict) else None
    if isinstance(space, gym_spaces.Discrete) and mask is not None and mask.shape:
        return gym_spaces.Discrete(mask.shape[-1], start=int(space.start))
    return space


def _nested(columns: dict[str, Nest], path: spaces.Path, of_leaf: Callable[[list[np.ndarray]], Space]) -> Space:
    columns = {name: _by_part(column, spaces.describe(name, path)) for name, column in columns.items()}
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
        parts[key] = _nested(inner, (*path, key), of_leaf)
    return gym_spaces.Dict(parts) if isinstance(first, Mapping) else gym_spaces.Tuple(parts.values())


def _by_part(column: Nest, name: str) -> Nest:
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


def _observed(arrays: list[np.ndarray]) -> Space:
    shape, dtype = arrays[0].shape[1:], arrays[0].dtype
    if dtype.kind == "f":
        return gym_spaces.Box(-np.inf, np.inf, shape, np.float64 if dtype == np.float64 else np.float32)
    low, high = min(int(array.min()) for array in arrays), max(int(array.max()) for array in arrays)
    if not shape and low >= 0:
        return gym_spaces.Discrete(high + 1)
    if dtype == np.uint8:
        return gym_spaces.Box(0, 255, shape, np.uint8)
    return gym_spaces.Box(-np.inf, np.inf, shape, np.float32 if max(high, -low) <= _EXACT_IN_FLOAT32 else np.float64)


def _chosen(arrays: list[np.ndarray]) -> Space:
    actions = arrays[0].reshape(-1, *arrays[0].shape[1:] or (1,))
    if actions.dtype.kind == "f":
        return gym_spaces.Box(actions.min(0).astype(np.float32), actions.max(0).astype(np.float32))
    start = np.minimum(actions.min(0).astype(np.int64), 0)
    counts = actions.max(0).astype(np.int64) + 1 - start
    if counts.size == 1:
        return gym_spaces.Discrete(counts.item(), start=start.item())
    return gym_spaces.MultiDiscrete(counts, start=start)
