"""Checks on values from outside. Each returns plain arrays, or raises an error that names the column and the row."""

import decimal
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from numpy.typing import DTypeLike

from tfrl import spaces
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.spaces.lists import lists_in, pad
from tfrl.spaces.named import whole_ids


def refuse(bad: np.ndarray, values: np.ndarray, name: str, problem: str) -> None:
    """Raises a `DataError` for the first true entry of `bad`, if there is one.

    Args:
        bad: A bool array with the shape of `values`.
        values: The values, with rows on the first axis.
        name: What the error calls them.
        problem: Why that value is refused.
    """
    if bad.any():
        index = tuple(np.argwhere(bad)[0])
        where = f" in row {index[0]}" if index else ""
        raise DataError(f"{name} has {values[index]}{where}: {problem}.")


def as_array(value: Nest, name: str, dtype: DTypeLike | None = None) -> np.ndarray:
    """`value` as a finite array of numbers, cast to `dtype` if that loses nothing but precision."""
    array = value if type(value) is np.ndarray else _convert(value, name)
    if array.dtype.kind not in "fiub":
        array = _convert(array.tolist(), name)
        if array.dtype.kind not in "fiub":
            array = _from_objects(value, name)
    if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) != array.size:
        refuse(~np.isfinite(array), array, name, "values must be finite, not NaN or infinite")
    if dtype is None or array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    lost = ~np.isfinite(cast) if cast.dtype.kind == "f" else cast != array
    refuse(lost, array, name, f"it does not fit the dtype {cast.dtype}")
    return cast


def _convert(value: Nest, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        shapes = [np.shape(np.array(row, object)) for row in value]
        row = next((index for index, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise DataError(f"{name} is ragged: row {row} has shape {shapes[row]}, row 0 has {shapes[0]}.") from None


def _from_objects(value: Nest, name: str) -> np.ndarray:
    # From the value as given, since one string makes NumPy turn all its neighbours into strings.
    entries = np.array(value, object)
    is_number = np.vectorize(lambda each: isinstance(each, numbers.Real | np.bool_ | decimal.Decimal), otypes=[bool])(
        entries
    )
    refuse(~is_number, entries, name, "values must be numbers")
    return entries.astype(np.float64)


def check_state(state: Sequence[Nest], initial: list[np.ndarray], name: str, *lead: int) -> list[np.ndarray]:
    """A recurrent state as arrays, which must be shaped like `initial` after their `lead` axes."""
    arrays = [as_array(part, name, np.float32) for part in state]
    found, wanted = [part.shape for part in arrays], [(*lead, *part.shape) for part in initial]
    if found != wanted:
        raise DataError(f"{name} must be a list of arrays with the shapes {wanted}, not {found}.")
    return arrays


class SpaceChecker:
    """Converts batches to the structure and dtypes of a space, and refuses those that do not fit.

    `Dict` keys are matched by name, and spare ones are dropped.

    Args:
        space: The space of one row.
        name: What an error calls the space, if tfrl does not support it.
    """

    def __init__(self, space: gym_spaces.Space, name: str) -> None:
        self.space = space
        self.leaves, self._lists = list(spaces.leaves(space, name)), list(lists_in(space))
        self.ids: set[spaces.Path] = set()  # The `Box` leaves that pick rows of a table, and must keep their bounds.

    def __call__(self, value: Nest, name: str, lead: int = 1) -> Nest:
        """`value`, which has `lead` leading axes, as a nest of checked arrays. Errors call it `name`."""
        if self._lists and lead == 1 and self._lists[0][0] and self._is_list_of_rows(value):
            value = [pad(self._lists, row, name, 0) for row in value]
        elif self._lists:
            value = pad(self._lists, value, name, lead)
        if not self.leaves[0][0]:
            return self.check_leaf(value, (), self.leaves[0][1], name, lead)
        if lead == 1 and self._is_list_of_rows(value):
            found = [[self._pick(row, path, name) for row in value] for path, _ in self.leaves]
        else:
            found = [self._pick(value, path, name) for path, _ in self.leaves]
        arrays = [
            self.check_leaf(each, path, leaf, spaces.describe(name, path), lead)
            for each, (path, leaf) in zip(found, self.leaves, strict=True)
        ]
        for array, (path, _) in zip(arrays, self.leaves, strict=True):
            if array.shape[:lead] != arrays[0].shape[:lead]:
                raise DataError(
                    f"{spaces.describe(name, path)} has {array.shape[:lead]} rows, but "
                    f"{spaces.describe(name, self.leaves[0][0])} has {arrays[0].shape[:lead]}."
                )
        return spaces.pack(self.space, iter(arrays))

    def copy_leaves(self, value: Nest, name: str) -> spaces.Leaves:
        """A copy of each leaf of one unbatched `value`. Only its structure is checked."""
        return tuple([np.array(self._pick(value, path, name)) for path, _ in self.leaves])

    def check_leaf(self, value: Nest, path: spaces.Path, leaf: Any, name: str, lead: int) -> np.ndarray:
        """Checks the array for the `leaf` at `path`. Subclasses add their own rules here."""
        array = as_array(value, name, leaf.dtype)
        if array.shape[lead:] != leaf.shape or array.ndim < lead:
            wanted = ", ".join(map(str, (*(["T", "N"] if lead == 2 else ["batch"] * lead), *leaf.shape)))
            raise DataError(f"{name} has shape {array.shape}, but {leaf} needs shape ({wanted}).")
        if (ids := whole_ids(leaf)) is not None:
            refuse(~np.isin(array, ids), array, name, f"that is none of {leaf}")
        elif not isinstance(leaf, gym_spaces.Box):
            low = getattr(leaf, "start", 0)
            count = 2 if isinstance(leaf, gym_spaces.MultiBinary) else getattr(leaf, "nvec", None)
            high = low + ((leaf.n if count is None else count) - 1)
            refuse((array < low) | (array > high), array, name, f"that is outside {leaf}")
        elif path in self.ids:
            refuse((array < leaf.low) | (array > leaf.high), array, name, f"that id is outside {leaf}")
        return array

    def _is_list_of_rows(self, value: Nest) -> bool:
        if not isinstance(value, list | np.ndarray) or not np.ndim(value[:0]) or not len(value):
            return False
        return isinstance(value[0], Mapping if isinstance(self.space, gym_spaces.Dict) else tuple)

    def _pick(self, value: Nest, path: spaces.Path, name: str) -> Nest:
        space: Nest = self.space
        for depth, key in enumerate(path):
            if type(value) is dict and type(key) is str and key in value:  # The usual case, met at every step.
                value, space = value[key], space.spaces[key]
                continue
            here = spaces.describe(name, path[:depth])
            if isinstance(key, str):
                if not isinstance(value, Mapping):
                    hint = " Give a table as a dict of its columns." if hasattr(value, "ndim") else ""
                    raise DataError(f"{here} must be a dict with {list(space)}, not {type(value).__name__}.{hint}")
                if key not in value:
                    raise DataError(f"{here} lacks the key {key!r}; it has {list(value)}.")
            elif isinstance(value, Mapping) or not hasattr(value, "__len__") or len(value) != len(space):
                raise DataError(f"{here} must be a tuple of {len(space)} parts, as its space is.")
            value, space = value[key], space[key]
        return value
