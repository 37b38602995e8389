"""Between a table's columns and the observations of a `table_space`, and between actions and their ids."""

import os
from collections.abc import Mapping
from typing import TypeGuard

import numpy as np
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.nests import Nest
from tfrl.spaces.checks import SpaceChecker
from tfrl.spaces.named import CATEGORIES, NUMBERS, UNSEEN, ColumnName, ColumnSpec, IdSpace, columns_of, key_of
from tfrl.tables.column import Column
from tfrl.tables.features import Cells
from tfrl.tables.table import Table


def from_cells(space: Space, cells: list[np.ndarray], rows: np.ndarray | slice = slice(None)) -> Nest:
    """The observations in a `table_space` for some `rows` of the cells [N] of each column."""
    pairs = list(zip(columns_of(space), cells, strict=True))
    numbers = [(spec, each) for spec, each in pairs if spec.vocabulary is None]
    gaps = [np.isnan(each[rows]) for spec, each in numbers if spec.has_gaps]
    # Column by column, so that a long table is held only once more.
    filled = np.empty((len(cells[0][rows]), len(numbers) + len(gaps)))
    for place, (spec, each) in enumerate(numbers):
        filled[:, place] = np.nan_to_num(each[rows], nan=spec.mean)
    for place, each in enumerate(gaps, len(numbers)):
        filled[:, place] = each
    if isinstance(space, gym_spaces.Box):
        return filled
    codes = np.stack([each[rows] for spec, each in pairs if spec.vocabulary is not None], 1, dtype=np.int32)
    return {CATEGORIES: codes} | ({NUMBERS: filled} if numbers else {})


def by_name(space: Space, obs: Nest) -> Nest:
    """Observations in a `table_space` as a dict of the table's columns. Those of any other space stay as they are."""
    if not (columns := columns_of(space)):
        return obs
    parts = obs if isinstance(obs, dict) else {NUMBERS: obs}
    numbers, codes = (iter(parts[key].T if key in parts else ()) for key in (NUMBERS, CATEGORIES))
    found: dict[ColumnName, np.ndarray] = {
        spec.name: next(numbers).copy() if spec.vocabulary is None else _categories(spec)[next(codes)]
        for spec in columns
    }
    for spec in columns:
        if spec.has_gaps:
            found[spec.name][next(numbers) > 0] = np.nan
        elif spec.dtype == "bool":
            found[spec.name] = found[spec.name].astype(bool)
    return found


def _categories(spec: ColumnSpec) -> np.ndarray:
    """Each category's value, and last one for those that the vocabulary lacks."""
    keys = spec.vocabulary or []
    if spec.dtype == "string":
        return np.array([*(key or None for key in keys), UNSEEN], object)
    return np.array([key == "True" if spec.dtype == "bool" else int(key) for key in (*keys, UNSEEN)])


def with_ids(space: Space, actions: Nest) -> Nest:
    """Actions in `space`, with the id in place of the index wherever it is an `IdSpace` of text or fractions."""
    leaves = ((leaf, spaces.pick(actions, path)) for path, leaf in spaces.leaves(space))
    return spaces.pack(space, (leaf.names[each] if holds_indices(leaf) else each for leaf, each in leaves))


def holds_indices(leaf: Space) -> TypeGuard[IdSpace]:
    """Whether the values of `leaf` only stand for ids, which are no whole numbers."""
    return isinstance(leaf, IdSpace) and not leaf.are_whole


class NamedChecker(SpaceChecker):
    """Also takes a table for a `table_space`, and ids for an `IdSpace`."""

    def __call__(self, value: Nest, name: str, lead: int = 1) -> Nest:
        if (columns := columns_of(self.space)) and is_table(value):
            row = {key: [each] for key, each in value.items()} if not lead and hasattr(value, "items") else value
            value = from_cells(self.space, Cells(columns, Table.of(row, name)).arrays)
            value = value if lead else nests.map_leaves(lambda leaf: leaf[0], value)
        return super().__call__(value, name, lead)

    def check_leaf(self, value: Nest, path: spaces.Path, leaf: Nest, name: str, lead: int) -> np.ndarray:
        if holds_indices(leaf) and (given := np.asarray(value)).dtype.kind not in "iu":
            places, ids = (column := Column(name, given.ravel())).categories()
            known = {key_of(each): index for index, each in enumerate(leaf.ids)}
            indices = np.array([known.get(key_of(each), -1) for each in ids])[places]
            column.refuse(indices < 0, f"that is none of {leaf}")
            value = indices.reshape(given.shape)
        return super().check_leaf(value, path, leaf, name, lead)


def is_table(value: Nest) -> bool:
    """Whether `value` has columns by name, and is not already in the layout of its space."""
    if isinstance(value, Mapping):
        return CATEGORIES not in value
    if isinstance(value, np.ndarray) and value.dtype.names:
        return True
    if isinstance(value, list | tuple | np.ndarray):
        return bool(np.ndim(value[:0]) and len(value)) and isinstance(value[0], Mapping | str | os.PathLike)
    return not hasattr(value, "numpy")  # A tensor.
