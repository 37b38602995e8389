"""Reads a DataFrame's columns, also where a CSV file has turned them into text. pandas is not imported."""

import ast
import contextlib
import re
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import numpy as np
from gymnasium import Space

from tfrl import spaces
from tfrl.datasets.validation import EPISODE_ID, KNOWN_COLUMNS, choices_as_integers, is_blank
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces.checks import as_array

# "obs_3", "obs.3", "obs[3]" and "obs3" are one name. So are "obs.speed", "obs/speed" and "obs_speed".
_SEPARATORS = re.compile(r"[\s._/\[\]]+")
_NUMBERED = re.compile(r"(.*?)_?(\d+)")
# What follows may be a Dict's key, so keeps its case.
_KNOWN_START = re.compile(f"^({'|'.join(KNOWN_COLUMNS)})", re.IGNORECASE)
_NAMELESS = "Unnamed:_"  # As `read_csv` calls a column with no name, such as the index that `to_csv` adds.
_GAP = re.compile(r"(?<=[\w.\]])\s+(?=[-\w.\[])")  # NumPy prints no commas.
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # And in a list, a number of its own as np.float32(0.5).
_FLAGS = {"true": True, "false": False}


@runtime_checkable
class DataFrameLike(Protocol):
    """Any table that lists its `columns` and gives each by name."""

    columns: Iterable[object]

    def __getitem__(self, name: object) -> Nest: ...


def _plain(label: object) -> str:
    """A column's label in one spelling, with underscores between its parts."""
    text = "_".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return _KNOWN_START.sub(lambda name: name[0].lower(), _SEPARATORS.sub("_", text).strip("_"))


def _table(frame: DataFrameLike) -> dict[str, np.ndarray]:
    """The frame's columns as arrays, without a saved index, or a spreadsheet's blank columns and last rows."""
    labels, table = list(frame.columns), {}
    for label in labels:
        if _plain(label) in table:
            raise DataError(f"The data has the column {label!r} twice, perhaps under two spellings.")
        table[_plain(label)] = np.asarray(frame[label])
    is_nameless = [name.startswith(_NAMELESS) for name in table]
    if len(labels) == 1 or (any(is_nameless[1:]) and not any(map(_KNOWN_START.match, table))):
        raise DataError(
            f"The table's columns are {labels}. If it came from a CSV file, give read_csv the sep= between its "
            "fields, and skiprows= for any lines above its header."
        )
    table.pop(f"{_NAMELESS}0", None)
    table = {k: v for k, v in table.items() if not (k.startswith(_NAMELESS) and all(map(is_blank, v)))}
    count = max(map(len, table.values()), default=0)
    while count and all(is_blank(column[count - 1]) for column in table.values()):
        count -= 1
    return {name: column[:count] for name, column in table.items()}


def columns_of(frame: DataFrameLike, observation_space: Space | None, action_space: Space | None) -> Columns:
    """The columns of `frame`, with observations and actions gathered into nests of arrays.

    Each lies whole in one column, or is spread over several that begin with its name. `observation_space` and
    `action_space`, if given, say which columns to expect.
    """
    left = _table(frame)
    left |= {name: _parsed(left[name], name) for name in left if _KNOWN_START.match(name) and name != EPISODE_ID}
    found = {}
    for name, space in (("obs", observation_space), ("new_obs", observation_space), ("actions", action_space)):
        if name not in left and any(re.match(rf"{name}[_\d]", each) for each in left):
            found[name] = _gathered(left, name, space)
    columns = left | found
    if action_space is None and "actions" in columns:  # A table's dtypes are accidents: 2 and 2.0 are one action.
        columns["actions"] = choices_as_integers(columns["actions"])
    return columns


def _gathered(left: dict[str, np.ndarray], name: str, space: Space | None) -> Nest:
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


def _leaf(left: dict[str, np.ndarray], name: str, shape: tuple[int, ...] | None) -> np.ndarray:
    """Takes one array's columns out of `left`. They go by their numbers, whatever their order in the frame."""
    if name in left:
        return left.pop(name)
    matches = (match for each in left if (match := re.fullmatch(rf"{re.escape(name)}_?(\d+)", each)))
    labels = dict(sorted((int(match[1]), match[0]) for match in matches))
    if not labels:
        raise DataError(f"The data has no column {name}, and none named {name}_0, {name}_1 and so on.")
    first = min(min(labels), 1)
    count = max(labels) + 1 - first if shape is None else int(np.prod(shape))
    if odd := sorted(labels.keys() ^ set(range(first, first + count))):
        problem = "one too many" if odd[0] in labels else "missing"
        raise DataError(f"{name} takes {count} numbered columns, and {name}_{odd[0]} is {problem}.")
    array = np.stack([as_array(left.pop(label), label) for label in labels.values()], -1)
    return array if shape is None else array.reshape(len(array), *shape)


def _parsed(column: np.ndarray, name: str) -> Nest:
    """Parses the text in a column. A cell that is no number stays text, so that a later check names its row."""
    if column.dtype.kind not in "OU" or not any(isinstance(cell, str) for cell in column):
        return column
    if any((_text(cell) or "").startswith("[") for cell in column):
        return [_array(cell, name, row) for row, cell in enumerate(column)]
    return np.array([_number(cell) for cell in column], object)


def _text(cell: object) -> str | None:
    return cell.strip() if isinstance(cell, str) else None


def _number(cell: object) -> object:
    if (text := _text(cell)) is None:
        return cell
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text.replace("\N{MINUS SIGN}", "-"))
    return _FLAGS.get(text.lower(), cell)


def _array(cell: object, name: str, row: int) -> np.ndarray:
    try:
        return as_array(ast.literal_eval(_GAP.sub(",", _SCALAR.sub(r"\1", str(cell).strip()))), name)
    except (DataError, SyntaxError, TypeError, ValueError):
        raise DataError(f"{name} has {cell} in row {row}: that is no whole array of finite numbers.") from None
