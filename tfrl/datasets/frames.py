"""From a DataFrame to columns. pandas is never imported: a frame is whatever has `columns`."""

import ast
import re
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import numpy as np
from gymnasium import Space

from tfrl import spaces
from tfrl.datasets.columns import KNOWN
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces.checks import as_array

# "obs_3", "obs.3", "obs[3]" and "obs3" are one name. So are "obs.speed", "obs/speed" and "obs_speed".
_SEPARATORS = re.compile(r"[\s._/\[\]]+")
_NUMBERED = re.compile(r"(.*?)_?(\d+)")
_KNOWN_START = re.compile(
    f"^({'|'.join(KNOWN)})", re.IGNORECASE
)  # What follows may be a Dict's key, so keeps its case.
_SAVED_INDEX = "Unnamed:_0"  # As `read_csv` names what `to_csv` adds.
_GAP = re.compile(r"(?<=[\w.\]])\s+(?=[-\w.\[])")  # NumPy prints no commas.


@runtime_checkable
class Frame(Protocol):
    columns: Iterable[object]

    def __getitem__(self, name: object) -> Nest: ...


def _plain(label: object) -> str:
    text = "_".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return _KNOWN_START.sub(lambda name: name[0].lower(), _SEPARATORS.sub("_", text).strip("_"))


def _parsed(column: np.ndarray, name: str) -> Nest:
    """A CSV file gives back the arrays in a frame's cells as text."""
    if not (len(column) and isinstance(column[0], str) and column[0].startswith("[")):
        return column
    rows = []
    for number, text in enumerate(column):
        try:
            rows.append(as_array(ast.literal_eval(_GAP.sub(",", text)), name))
        except (DataError, SyntaxError, TypeError, ValueError):
            raise DataError(f"{name} has {text} in row {number}: that is no whole array of finite numbers.") from None
    return rows


def columns_of(frame: Frame, observation_space: Space | None, action_space: Space | None) -> Columns:
    """Observations and actions lie whole in one column, or are spread over several that begin with its name."""
    left: dict[str, np.ndarray] = {}
    for label in frame.columns:
        if _plain(label) in left:
            raise DataError(f"The data has the column {label!r} twice, perhaps under two spellings.")
        left[_plain(label)] = np.asarray(frame[label])
    left.pop(_SAVED_INDEX, None)
    left |= {name: _parsed(column, name) for name, column in left.items() if _KNOWN_START.match(name)}
    found = {}
    for name, space in (("obs", observation_space), ("new_obs", observation_space), ("actions", action_space)):
        if name not in left and any(re.match(rf"{name}[_\d]", each) for each in left):
            found[name] = _gathered(left, name, space)
    return left | found


def _gathered(left: dict[str, np.ndarray], name: str, space: Space | None) -> Nest:
    if space is not None:
        parts = (_leaf(left, _plain((name, *path)), leaf.shape) for path, leaf in spaces.leaves(space))
        return spaces.pack(space, parts)
    stems = dict.fromkeys(match[1] if (match := _NUMBERED.fullmatch(each)) else each for each in left)
    if name in stems:
        return _leaf(left, name, None)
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
