"""A table's cells, as a CSV file gives them back: numbers, flags and arrays may all be text."""

import ast
import contextlib
import re

import numpy as np

from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.spaces.checks import as_array

_GAP = re.compile(r"(?<=[\w.\]])\s+(?=[-\w.\[])")  # NumPy prints no commas.
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # And in a list, a number of its own as np.float32(0.5).
_NOTHING = ("None", "nan", "<NA>", "NaT")  # By their text, since pandas' own cannot be compared.
_FLAGS = {"true": True, "false": False}


def is_blank(cell: object) -> bool:
    return _text(cell) == "" if isinstance(cell, str) else not hasattr(cell, "__len__") and str(cell) in _NOTHING


def parsed(column: np.ndarray, name: str) -> Nest:
    """One bad cell turns a whole column into text. It alone stays text here, so that the error names its row."""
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
