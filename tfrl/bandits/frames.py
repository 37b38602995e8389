"""Reading the columns of a table, whatever holds them: pandas, Arrow, Polars, NumPy, or dicts and lists."""

import datetime
import decimal
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tfrl.bandits.candidates import as_columns
from tfrl.errors import DataError, suggest
from tfrl.nests import Nest
from tfrl.spaces.checks import refuse

Name: TypeAlias = str | int
Value: TypeAlias = str | bool | int | float | None  # A cell, in plain form. None is missing.

_TRUTHS = {"true": 1.0, "false": 0.0}
_EXACT_IN_FLOAT64 = 2**53


class Frame:
    """A table's columns, by name. `title` names it in errors."""

    def __init__(self, table: Nest, title: str) -> None:
        self.as_given: Nest = table.as_given if isinstance(table, Frame) else as_columns(table, title)
        table = self.as_given
        self.title = title
        if isinstance(table, Mapping):
            self.names = list(table)
        elif isinstance(table, np.ndarray):
            self.names = list(table.dtype.names or ())
        else:
            self.names = list(getattr(table, "column_names", getattr(table, "columns", ())))
        if not self.names:
            hint = " A SampleBatch drops a DataFrame's names: use a dict." if isinstance(table, np.ndarray) else ""
            raise DataError(f"{title} must be a DataFrame or a dict of columns, not {type(table).__name__}.{hint}")
        self._first: tuple[Name, int] | None = None

    def __getitem__(self, name: Name) -> Nest:
        if self.names.count(name) > 1:
            raise DataError(f"{self.title} has {self.names.count(name)} columns named {name!r}. Keep one.")
        if name not in self.names:
            raise DataError(f"{self.title} has no column {name!r}. {suggest(name, map(str, self.names))}")
        column = self.as_given[name]
        if isinstance(column, str | bytes) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) != 1:
            raise DataError(f"The column {name!r} must hold one value for each row, not {column!r:.60}.")
        first, rows = self._first = self._first or (name, len(column))
        if len(column) != rows:
            raise DataError(f"The column {name!r} has {len(column)} rows, but {first!r} has {rows}.")
        if not rows:
            raise DataError(f"{self.title} has no rows.")
        return column


def is_categorical(column: Nest) -> bool:
    """Whether its owner has declared that it holds categories, as numbers may."""
    kind = str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    return kind.startswith(("categor", "dictionary", "enum"))


def plain_numbers(column: Nest) -> np.ndarray | None:
    """The column as an array if NumPy has a dtype for it, which usually needs no copy."""
    if isinstance(column, Sequence):
        return np.asarray(column) if all(type(each) in (float, int) for each in column) else None
    if is_categorical(column) or getattr(getattr(column, "dtype", None), "kind", "f") not in "fiub":
        return None
    array = np.asarray(column)
    return array if array.dtype.kind in "fiub" else None


def distinct(column: Nest, name: Name) -> tuple[np.ndarray, list[Value]]:
    """(for each row, which of the values it holds; those values). Two of them may be equal in plain form."""
    try:
        if hasattr(column, "factorize"):
            places, found = column.factorize(use_na_sentinel=False)
        elif isinstance(column, np.ndarray) and column.dtype.kind != "O":
            found, places = np.unique(column, return_inverse=True)
        else:
            # Through Python's own values, since NumPy would turn whole numbers beside a null into floats.
            method = next((each for each in ("to_pylist", "to_list", "numpy") if hasattr(column, each)), None)
            seen: dict[object, int] = {}
            cells = column if method is None else getattr(column, method)()
            places, found = np.fromiter((seen.setdefault(each, len(seen)) for each in cells), np.int64), list(seen)
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"The column {name!r} must hold one number, text or flag in each row ({error}).") from None
    return places, [_plain(each, name) for each in found]


def _plain(value: object, name: Name) -> Value:
    if type(value) is str:
        return value or None
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64):
        raise DataError(f"The column {name!r} holds times, such as {value}. Give what matters: the hour, say, or days.")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        number = float(str(value)) if isinstance(value, np.float32) else float(value)
        if math.isnan(number):
            return None
        return int(number) if number.is_integer() and abs(number) < _EXACT_IN_FLOAT64 else number
    return (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)) or None


def key_of(value: Value) -> str:
    """A category's name, as an export gets it. 7, 7.0 and "7" are one category, since a CSV file may give any."""
    return "" if value is None else str(value)


def as_number(value: Value) -> float | None:
    """NaN if it is missing, and None if it is no number."""
    if not isinstance(value, str):
        return math.nan if value is None else float(value)
    try:
        return float(value.strip() or "nan")
    except ValueError:
        return _TRUTHS.get(value.strip().lower())


def read_numbers(column: Nest, name: Name, may_be_missing: bool = True) -> np.ndarray:
    """[N], of any dtype that holds numbers, with NaN where one is missing."""
    array, title = plain_numbers(column), f"The column {name!r}"
    if array is None or array.dtype.kind == "O":
        places, values = distinct(column, name)
        found = [as_number(each) for each in values]
        if None in found:
            is_text = np.array([each is None for each in found])
            refuse(is_text[places], np.array(list(map(repr, values)))[places], title, "it must hold numbers")
        array = np.array(found, np.float64)[places]
    if array.dtype.kind == "f":
        refuse(np.isinf(array), array, title, "a number must be finite")
        refuse(np.isnan(array) & (not may_be_missing), array, title, "it cannot be missing")
    return array
