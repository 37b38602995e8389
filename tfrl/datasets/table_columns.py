"""Gathers `obs`, `actions` and the rest from a table that has a data set's own names, as in `obs_0` or `obs.speed`."""

import ast
import functools
import math
import re
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from gymnasium import Space

from tfrl import spaces
from tfrl.datasets.guessing import choices_as_integers
from tfrl.datasets.validation import EPISODE_ID, KNOWN_COLUMNS
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces.checks import as_array
from tfrl.spaces.named import ColumnName
from tfrl.tables.table import Table

_Readers: TypeAlias = dict[str, Callable[[], Nest]]  # By a column's plain name.

# "obs_3", "obs.3", "obs[3]" and "obs3" are one name. So are "obs.speed", "obs/speed" and "obs_speed".
_SEPARATORS = re.compile(r"[\s._/\[\]]+")
_NUMBERED = re.compile(r"(.*?)_?(\d+)")
# What follows may be a Dict's key, so keeps its case.
_KNOWN_START = re.compile(f"^({'|'.join(KNOWN_COLUMNS)})", re.IGNORECASE)
_SCALARS = ("rewards", "terminateds", "truncateds")
_GAP = re.compile(r"(?<=[\w.\]])\s+(?=[-\w.\[])")  # NumPy prints no commas.
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # And in a list, a number of its own as np.float32(0.5).


def _plain(label: object) -> str:
    """A column's label in one spelling, with underscores between its parts."""
    text = "_".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return _KNOWN_START.sub(lambda name: name[0].lower(), _SEPARATORS.sub("_", text).strip("_"))


def gathered_columns(table: Table, observation_space: Space | None, action_space: Space | None) -> Columns:
    """The columns of `table`, with observations and actions gathered into nests of arrays.

    Each lies whole in one column, or is spread over several that begin with its name. `observation_space` and
    `action_space`, if given, say which columns to expect. Other columns are as the table holds them.
    """
    labels: dict[str, ColumnName] = {}
    for label in table.names:
        if labels.setdefault(_plain(label), label) != label:
            raise DataError(f"The data has the column {label!r} twice, under two spellings.")
    if len(known := [name for name in labels if _KNOWN_START.match(name)]) < 2 and (hint := table.hint()):
        raise DataError(f"The data has no column obs. {hint}")
    table.drop_blank_rows([labels[name] for name in known if name in _SCALARS or name.startswith("actions")])
    left, found = _readers(table, labels), {}
    for name, space in (("obs", observation_space), ("new_obs", observation_space), ("actions", action_space)):
        if name not in left and any(re.match(rf"{name}[_\d]", each) for each in left):
            found[name] = _gathered(left, name, space)
    columns = {name: read() if name in KNOWN_COLUMNS else table.given(labels[name]) for name, read in left.items()}
    columns |= found
    if action_space is None and "actions" in columns:  # A table's dtypes are accidents: 2 and 2.0 are one action.
        columns["actions"] = choices_as_integers(columns["actions"])
    return columns


def gathered_nest(table: Table, name: str, space: Space | None) -> Nest:
    """The one nest that lies in the column `name` of `table`, or in those that begin with it."""
    labels = {_plain(label): label for label in table.names if _plain(label).startswith(name)}
    left = _readers(table, {plain: label for plain, label in labels.items() if plain != "action_prob"})
    return left[name]() if name in left else _gathered(left, name, space)


def _readers(table: Table, labels: dict[str, ColumnName]) -> _Readers:
    """A column is read only if it is taken, since a spare one such as `obs_time` may hold anything."""
    return {name: functools.partial(_read, table, label, name) for name, label in labels.items()}


def _gathered(left: _Readers, name: str, space: Space | None) -> Nest:
    """Takes the columns that make up `name` out of `left`, and returns them as one nest."""
    if space is not None:
        parts = (_leaf(left, _plain((name, *path)), leaf.shape) for path, leaf in spaces.leaves(space))
        return spaces.pack(space, parts)
    numbered = {each: match for each in left if (match := _NUMBERED.fullmatch(each))}
    # An array's columns count from 0 or 1. So "obs.co2" is a key.
    arrays = {match[1] for match in numbered.values() if int(match[2]) <= 1 or match[1] == name}
    if name in arrays:
        return _leaf(left, name, None)
    stems = dict.fromkeys(
        numbered[each][1] if each in numbered and numbered[each][1] in arrays else each for each in left
    )
    return {each.removeprefix(f"{name}_"): _leaf(left, each, None) for each in stems if each.startswith(f"{name}_")}


def _leaf(left: _Readers, name: str, shape: tuple[int, ...] | None) -> Nest:
    """Takes one array's columns out of `left`. They go by their numbers, whatever their order in the frame."""
    if name in left:
        return left.pop(name)()
    matches = (match for each in left if (match := re.fullmatch(rf"{re.escape(name)}_?(\d+)", each)))
    labels = dict(sorted((int(match[1]), match[0]) for match in matches))
    if not labels:
        raise DataError(f"The data has no column {name}, and none named {name}_0, {name}_1 and so on.")
    first = min(min(labels), 1)
    count = len(labels) if shape is None else math.prod(shape)
    # Nothing is sized by the numbers in the names, which may be dates.
    missing = next((number for number in range(first, first + count) if number not in labels), None)
    if missing is not None or len(labels) > count:
        problem = f"{name}_{max(labels)} is one too many" if missing is None else f"{name}_{missing} is missing"
        raise DataError(f"{name} needs {count} columns that are numbered from 0 or 1, but {problem}.")
    array = np.stack([as_array(left.pop(label)(), label) for label in labels.values()], -1)
    return array if shape is None else array.reshape(len(array), *shape)


def _read(table: Table, label: ColumnName, name: str) -> Nest:
    """One of a data set's columns as an array, or as a nest of them."""
    if name == EPISODE_ID:
        return table[label]
    first = next(iter(table.given(label)))
    if isinstance(first := getattr(first, "as_py", lambda: first)(), str) and first.strip().startswith("["):
        return [_array(cell, name, row) for row, cell in enumerate(table[label].values.to_pylist())]
    if table.holds_arrays(label):
        return table.arrays(label)
    return table[label].typed().numbers(may_be_missing=False)


def _array(cell: object, name: str, row: int) -> np.ndarray:
    try:
        return as_array(ast.literal_eval(_GAP.sub(",", _SCALAR.sub(r"\1", str(cell).strip()))), name)
    except (DataError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise DataError(f"{name} has {cell!s:.80} in row {row}: that is no whole array of finite numbers.") from None
