"""`Table`: the columns of anything that a user may call a table, by name."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrl.errors import ConfigError, DataError, suggest
from tfrl.nests import Nest
from tfrl.spaces.named import ColumnName
from tfrl.tables.column import Column
from tfrl.tables.files import UNTYPED, read_files

Getter: TypeAlias = Callable[[], Nest]

# What pandas and its files call a column that had no name, such as a saved index.
_NAMELESS = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


class Table:
    """Gives columns by name, and checks that they are equally long. One is converted only when it is asked for.

    Args:
        source: A pandas, Polars or Arrow table, a dict of columns, a list of one dict for each row, a structured array,
            or one or more paths for `files.read_files`. Rows of a CSV file that are blank are left out.
        title: What errors call it.
        only: The columns that will be asked for, if that is known, so that a file's others need not be read.
    """

    def __init__(self, source: Nest, title: str, only: Collection[ColumnName] | None = None) -> None:
        paths = _paths(source)
        source = read_files(paths, only) if paths else as_columns(source, title)
        # pandas and Polars go column by column, since a spare one may hold what Arrow cannot.
        if hasattr(source, "__arrow_c_stream__") and not (hasattr(source, "iloc") or hasattr(source, "get_column")):
            source = pa.table(source)
        self.title, (self._labels, self._columns) = title, _columns_of(source, title)
        marks = {field.name: field.metadata or {} for field in (source.schema if paths else ())}
        self._untyped = {name: own[UNTYPED].decode() for name, own in marks.items() if UNTYPED in own}  # Separators.
        self._first: tuple[ColumnName, int] | None = None
        if self._untyped:
            self.drop_blank_rows()

    @classmethod
    def of(cls, source: Nest, title: str) -> Self:
        """`source` if it is a `Table` already, and otherwise one called `title`."""
        return source if isinstance(source, cls) else cls(source, title)

    @property
    def names(self) -> list[ColumnName]:
        """The columns that have a name. An index that was saved as a column has none."""
        return [name for name in self._labels if not _NAMELESS.fullmatch(str(name))]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __getitem__(self, name: ColumnName) -> Column:
        values = self.given(name)
        if getattr(values, "ndim", 1) != 1:
            raise DataError(f"The column {name!r} must hold one value for each row, not shape {values.shape[1:]}.")
        if name in self._untyped:
            values = pc.utf8_trim_whitespace(values)
            values = pc.if_else(pc.equal(values, ""), None, values)
        column = Column(name, values, name in self._untyped)
        if column.is_untyped:
            column.refuse_dotted_thousands(self._untyped[name])
        return column

    def arrays(self, name: ColumnName) -> Nest:
        """A column that may hold an array or a dict in each row, in a form that `SpaceChecker` takes."""
        values = self.given(name)
        if hasattr(values, "to_arrow") or isinstance(values, pa.Array | pa.ChunkedArray):
            return self[name].arrays()
        return values.to_numpy() if hasattr(values, "to_numpy") else values

    def holds_arrays(self, name: ColumnName) -> bool:
        """Whether a column has an array, a list or a dict in each row."""
        first = next(iter(self.given(name)))
        return hasattr(first := getattr(first, "as_py", lambda: first)(), "__len__") and not isinstance(
            first, str | bytes
        )

    def given(self, name: ColumnName) -> Nest:
        """A column as its table holds it."""
        if self._labels.count(name) > 1:
            raise DataError(f"{self.title} has {self._labels.count(name)} columns named {name!r}. Keep one.")
        if name not in self:
            hint = self.hint() or suggest(name, map(str, self.names), "It has")
            raise DataError(f"{self.title} has no column {name!r}. {hint}")
        values = self._columns[name]()
        is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
        if not is_sized or isinstance(values, str | bytes | Mapping):
            raise DataError(f"The column {name!r} must hold one value for each row, not {values!r:.60}.")
        first, rows = self._first = self._first or (name, len(values))
        if len(values) != rows:
            raise DataError(f"The column {name!r} has {len(values)} rows, but {first!r} has {rows}.")
        if not rows:
            raise DataError(f"{self.title} has no rows.")
        return values

    def hint(self) -> str:
        """A sentence on the likely cause, if the names look like those of a misread CSV file."""
        names = self.names
        if len(self._labels) == 1 and re.search("[,;\t|]", str(self._labels[0])) and not self._untyped:
            return f"Its only column is {names[0]!r:.80}. Give read_csv the sep= between its fields, or pass the path."
        if len(names) <= len(self._labels) / 2 or (self._untyped and len(names) == 1):
            return f"Its header has only {names!r:.80}. If that is a title above the real header, remove it."
        return ""

    def drop_blank_rows(self, names: Collection[ColumnName] | None = None) -> None:
        """Leaves out the rows that have no value under any of `names`, by default in any column."""
        blank = np.True_
        for name in [name for name in self._labels if self._labels.count(name) == 1] if names is None else names:
            if not (blank := blank & Column(name, self.given(name)).is_blank()).any():
                return
        if blank.ndim:
            self.keep_rows(~blank)

    def add_alias(self, alias: ColumnName, name: ColumnName) -> None:
        """Lets the column `name` be asked for as `alias` too."""
        self._columns[alias] = self._columns[name]
        if name in self._untyped:
            self._untyped[alias] = self._untyped[name]

    def keep_rows(self, mask: np.ndarray) -> None:
        """Leaves out the rows in which `mask` [N] is false."""
        self._columns = {name: functools.partial(_kept, get, mask) for name, get in self._columns.items()}
        self._first = None


def column_name(name: object) -> ColumnName:
    """A user's argument that names a column."""
    if not isinstance(name, str | int | np.integer):
        raise ConfigError(f"A column is named by text or a whole number, not by {name!r:.60}.")
    return str(name) if isinstance(name, str) else int(name)


def as_columns(rows: Nest, name: str) -> Nest:
    """Turns a list with a dict for each row into a dict of columns. Anything else is returned as it is."""
    if not (isinstance(rows, list | tuple | np.ndarray) and np.ndim(rows[:0]) and len(rows)):
        return rows
    if not isinstance(rows[0], Mapping):
        return rows
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or row.keys() != rows[0].keys():
            raise DataError(f"{name} is ragged: row {index} does not have the keys of row 0, {list(rows[0])}.")
    return {key: as_columns([row[key] for row in rows], name) for key in rows[0]}


def _paths(source: Nest) -> list[str | os.PathLike[str]]:
    paths = source if isinstance(source, list | tuple) else [source]
    return list(paths) if all(isinstance(each, str | os.PathLike) for each in paths) else []


def _columns_of(source: Nest, title: str) -> tuple[list[ColumnName], dict[ColumnName, Getter]]:
    """A table's labels, and a function that gives each column. pandas' index counts under its names, unlisted."""
    if isinstance(source, Mapping):
        labels, source = list(source), _without_index(source, title)
    elif isinstance(source, np.ndarray):
        labels = list(source.dtype.names or ())
    else:
        labels = list(
            getattr(source, "column_names", getattr(source, "columns", ())) if hasattr(source, "shape") else ()
        )
    if not labels:
        hint = " A SampleBatch drops a DataFrame's names: use a dict." if isinstance(source, np.ndarray) else ""
        raise DataError(
            f"{title} must be a pandas, Polars or Arrow table, a dict of columns, a list of rows or a path, not "
            f"{'an empty ' * isinstance(source, Mapping | list)}{type(source).__name__}.{hint}"
        )
    levels = source.index.names if hasattr(source, "iloc") else ()
    in_index = {name: functools.partial(source.index.get_level_values, name) for name in levels if name is not None}
    return labels, in_index | {name: functools.partial(source.__getitem__, name) for name in labels}


def _without_index(columns: Mapping[ColumnName, Nest], title: str) -> Mapping[ColumnName, Nest]:
    """`frame.to_dict()` gives each column as a dict from the index to the values."""
    if not columns or not all(isinstance(each, Mapping) for each in columns.values()):
        return columns
    index = next(iter(columns.values())).keys()
    if any(each.keys() != index for each in columns.values()):
        raise DataError(f"{title} has columns that are dicts with different keys. Give each as a list.")
    return {name: [each[key] for key in index] for name, each in columns.items()}


def _kept(get: Getter, mask: np.ndarray) -> Nest:
    values = get()
    if isinstance(values, list):
        return list(itertools.compress(values, mask))
    if hasattr(values, "iloc") or isinstance(values, np.ndarray):
        return values[mask]
    return Column("", values).values.filter(mask)
