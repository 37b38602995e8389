"""Reading tables for `from_logs`: pandas, Arrow, Polars, NumPy, or dicts and lists.

`TableReader` gives a table's columns. `infer_schema` finds their kinds, scales and vocabularies in the first log. Later
tables are read into cells, and `encode_cells` makes features of those. A cell is one float64: a number as it is, with
NaN if it is missing, or a category's index in its vocabulary.
"""

import collections
import dataclasses
import datetime
import decimal
import functools
import json
import math
import numbers
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrl.bandits.encoding import as_columns
from tfrl.errors import CheckpointError, ConfigError, DataError, suggest
from tfrl.export.signatures import plain_names
from tfrl.nests import Nest
from tfrl.spaces.checks import refuse

ColumnName: TypeAlias = str | int
RawValue: TypeAlias = str | bool | int | float | None  # An entry of a table, as a Python value. None is missing.

_BOOLEAN_WORDS = {"true": 1.0, "false": 0.0}
_EXACT_IN_FLOAT64 = 2**53

_LIKE_A_NUMBER = re.compile(r"\W{0,3}\d[\d.,' ]*(e[-+]?\d+)?\W{0,3}", re.IGNORECASE)
# A fit takes rows x features^2 steps. To bound that, a long log drops rare categories from columns that have many.
_MAX_WORK, _FEW_FEATURES, _FEW_CATEGORIES = 2**36, 256, 50
_FAR = 30  # Standard deviations from the first log at which numbers get a warning.
SCHEMA_KEY = "table"  # In a bandit's weights.
_MAX_FEATURES = 512
_MAX_ROOT_ENTRIES = 2**25  # In the roots of all arms together.
_MAX_FACTOR_FEATURES = 48  # Features of the user, and of the item: a catalogue multiplies the two.


class TableReader:
    """Gives the columns of `table` by name, and checks that they are equally long. `title` is for error messages."""

    def __init__(self, table: Nest, title: str) -> None:
        self.as_given: Nest = table.as_given if isinstance(table, TableReader) else as_columns(table, title)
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
        self._first: tuple[ColumnName, int] | None = None

    def __getitem__(self, name: ColumnName) -> Nest:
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
    """Whether a column's dtype declares it categorical, as a column of numeric codes may."""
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


def factorize(column: Nest, name: ColumnName) -> tuple[np.ndarray, list[RawValue]]:
    """Returns each row's index [N] into the column's distinct values, and those. Two may be equal, as 7 and 7.0."""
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
    return places, [_python_value(each, name) for each in found]


def _python_value(value: object, name: ColumnName) -> RawValue:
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


def key_of(value: RawValue) -> str:
    """A category's name, as an export gets it. 7, 7.0 and "7" are one category, since a CSV file may give any."""
    return "" if value is None else str(value)


def as_number(value: RawValue) -> float | None:
    """A value as a float: NaN if it is missing, and None if it is text that holds no number."""
    if not isinstance(value, str):
        return math.nan if value is None else float(value)
    try:
        return float(value.strip() or "nan")
    except ValueError:
        return _BOOLEAN_WORDS.get(value.strip().lower())


def read_numbers(column: Nest, name: ColumnName, may_be_missing: bool = True) -> np.ndarray:
    """A column as a numeric array [N], with NaN where a value is missing. Text and infinity are refused."""
    array, title = plain_numbers(column), f"The column {name!r}"
    if array is None or array.dtype.kind == "O":
        places, values = factorize(column, name)
        found = [as_number(each) for each in values]
        if None in found:
            is_text = np.array([each is None for each in found])
            refuse(is_text[places], np.array(list(map(repr, values)))[places], title, "it must hold numbers")
        array = np.array(found, np.float64)[places]
    if array.dtype.kind == "f":
        refuse(np.isinf(array), array, title, "a number must be finite")
        refuse(np.isnan(array) & (not may_be_missing), array, title, "it cannot be missing")
    return array


@dataclasses.dataclass(frozen=True)
class ColumnSpec:
    """How to read and encode one column. It holds numbers, unless it has a `vocabulary` of categories.

    In a vocabulary, "" stands for a missing value. All categories that it lacks share the index after its last.
    """

    name: ColumnName
    dtype: str  # Of its input in an export.
    vocabulary: list[str] | None = None
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False  # Whether some numbers were missing, so that this is a feature too.

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self.vocabulary or ())}

    def read(self, column: Nest) -> np.ndarray:
        """The cells [N] of a table's `column`, in as small a dtype as will do."""
        if self.vocabulary is None:
            self._warn_of_scale(numbers := read_numbers(column, self.name))
            return numbers
        (places, values), other = factorize(column, self.name), len(self.vocabulary)
        codes = [self._places.get(key_of(each), other) for each in values]
        if other in codes:
            self._warn_of_spelling([each for each, code in zip(values, codes, strict=True) if code == other])
        return np.array(codes, np.min_scalar_type(other))[places]

    @functools.cached_property
    def _by_loose_key(self) -> dict[str, str]:
        return {loose_key(key): key for key in self.vocabulary or () if key}

    def _warn_of_scale(self, numbers: np.ndarray) -> None:
        some = numbers[:: max(len(numbers) // 1000, 1)]
        if np.count_nonzero(abs(some - self.mean) > _FAR * self.scale) > len(some) / 4:
            warnings.warn(
                f"The column {self.name!r} is far from what it was in the first log, about {self.mean:g} +- "
                f"{self.scale:g}, so it outweighs the others. Check its unit, or call from_logs on a newer log.",
                stacklevel=2,
            )

    def _warn_of_spelling(self, unseen: list[RawValue]) -> None:
        for value in unseen[:1000]:
            if value is not None and (known := self._by_loose_key.get(loose_key(key_of(value)))) is not None:
                warnings.warn(
                    f"The column {self.name!r} has {value!r}, which counts as a new category, and not as {known!r}. "
                    "If they are the same, spell them alike: read such columns as text, and strip their spaces.",
                    stacklevel=2,
                )
                return


def loose_key(key: str) -> str:
    """A category without what a file or its reader may change: outer spaces, case, leading zeros, flags as digits."""
    key = key.strip().casefold()
    return {"true": "1", "false": "0"}.get(key, key).removesuffix(".0").lstrip("0")


def infer_columns(frame: TableReader, names: Sequence[ColumnName], max_features: int) -> list[ColumnSpec]:
    """Infers the specs of the columns `names`. To fit `max_features`, the largest vocabularies are cut."""
    found = [_infer_column(name, frame[name]) for name in names]
    sizes = np.array([len(counts) for _, counts in found if counts])
    plain = len(names) + sum(column.has_gaps for column, _ in found)

    def max_categories(features: int) -> int:
        return max((n for n in range(features + 1) if plain + np.minimum(sizes, n).sum() <= features), default=0)

    in_time = max_categories(int(np.clip((_MAX_WORK / len(frame[names[0]])) ** 0.5, _FEW_FEATURES, max_features)))
    limit, columns = max(min(max_categories(max_features), max(in_time, _FEW_CATEGORIES)), 2), []
    for column, counts in found:
        if counts:
            kept = sorted(counts, key=lambda key: (-counts[key], key))
            if len(kept) > limit:
                kept = [key for key in kept[:limit] if counts[key] > 1]
                warnings.warn(
                    f"The column {column.name!r} has {len(counts):,} categories. The {len(kept)} most frequent, in "
                    f"{sum(counts[key] for key in kept) / counts.total():.0%} of its rows, are told apart, and the "
                    "rest count as one. Leave it out if it identifies rows.",
                    stacklevel=4,
                )
            elif len(kept) > max(0.9 * counts.total(), _FEW_CATEGORIES):
                warnings.warn(
                    f"The column {column.name!r} has another category in nearly every row, such as {kept[0]!r}. Leave "
                    "it out if it identifies rows. Of a time, give what matters: the hour, say.",
                    stacklevel=4,
                )
            column = dataclasses.replace(column, vocabulary=sorted(kept))
        columns.append(column)
    return columns


def _infer_column(name: ColumnName, given: Nest) -> tuple[ColumnSpec, collections.Counter[str]]:
    """Returns a column's spec without its vocabulary, and the count of each category if it has any."""
    counts: collections.Counter[str] = collections.Counter()
    array = plain_numbers(given)
    is_flag = array is not None and array.dtype == bool
    if array is None:
        places, values = factorize(given, name)
        is_flag = all(isinstance(each, bool) for each in values)
        if is_categorical(given) or any(isinstance(each, str) for each in values):
            for value, count in zip(values, np.bincount(places).tolist(), strict=True):
                counts[key_of(value)] += count
            if not is_categorical(given):
                _warn_of_numbers(name, [key for key in counts if key])
            dtype = "bool" if is_flag else "int64" if all(type(each) is int for each in values) else "string"
            return ColumnSpec(name, dtype), counts
    array = read_numbers(given, name)
    known = array[~np.isnan(array)].astype(np.float64)
    if not len(known):
        warnings.warn(
            f"The column {name!r} has no values, so it is taken to hold numbers of about unit size. If it will hold "
            "text, leave it out until a log has some, and then call from_logs again.",
            stacklevel=5,
        )
        return ColumnSpec(name, "float64", has_gaps=True), counts
    mean, scale = float(known.mean()), float(known.std())
    if ((known == 0) | (known == 1)).all():
        scale = 0.5  # By its own spread, a rare flag would be a huge feature.
    elif scale <= 1e-14 * abs(mean):
        scale = abs(mean)
    return ColumnSpec(name, "bool" if is_flag else "float64", None, mean, scale, len(known) < len(array)), counts


def _warn_of_numbers(name: ColumnName, keys: list[str]) -> None:
    keys = keys[:1000]
    others = [key for key in keys if not _LIKE_A_NUMBER.fullmatch(key)]
    if len(keys) >= 3 and len(others) <= len(keys) / 3:
        cause = f"it holds text, such as {(others or keys)[0]!r}"
        warnings.warn(
            f"The column {name!r} looks like numbers, but {cause}, so it is read as categories. "
            'Convert it with pandas.to_numeric, or say that it is meant with astype("category").',
            stacklevel=6,
        )


class LazyCells:
    """The cells [N, C] of a table. Columns are stacked only for the rows that are indexed, to save memory."""

    def __init__(self, columns: Sequence[ColumnSpec], frame: TableReader) -> None:
        self._arrays = [column.read(frame[column.name]) for column in columns]

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.stack([each[rows] for each in self._arrays], 1, dtype=np.float64)


def encoded_width(columns: Sequence[ColumnSpec]) -> int:
    """The number of features that `encode_cells` gives."""
    return sum(1 + (each.has_gaps if each.vocabulary is None else len(each.vocabulary)) for each in columns)


def encode_cells(columns: Sequence[ColumnSpec], cells: tf.Tensor) -> tf.Tensor:
    """Features [B, width] of `cells` [B, C]: standardised numbers, missing flags, and then one-hot categories."""
    numbers = [(place, each.mean, each.scale) for place, each in enumerate(columns) if each.vocabulary is None]
    gaps = [place for place, each in enumerate(columns) if each.has_gaps]
    slots = [
        (place, float(code))
        for place, each in enumerate(columns)
        if each.vocabulary is not None
        for code in range(len(each.vocabulary) + 1)
    ]
    parts = []
    if numbers:
        places, mean, scale = map(np.array, zip(*numbers, strict=True))
        values = tf.gather(cells, places, axis=1)
        parts.append(tf.where(tf.math.is_nan(values), np.float64(0), (values - mean) / scale))
    if gaps:
        parts.append(tf.cast(tf.math.is_nan(tf.gather(cells, gaps, axis=1)), tf.float64))
    if slots:
        places, codes = map(np.array, zip(*slots, strict=True))
        parts.append(tf.cast(tf.gather(cells, places, axis=1) == codes, tf.float64))
    return tf.concat(parts, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class LogSchema:
    """All that `from_logs` infers from a log. It is immutable, and is saved with the weights as JSON."""

    columns: list[ColumnSpec]
    action: ColumnName
    reward: ColumnName
    propensity: ColumnName | None
    ids: list[RawValue]  # Of the arms, in their order: all text, or all numbers.
    item_columns: list[ColumnSpec] = dataclasses.field(default_factory=list)  # Those of a catalogue.
    item_cells: list[list[float]] = dataclasses.field(default_factory=list)  # [K, C]

    @functools.cached_property
    def names(self) -> np.ndarray:
        """The ids, followed by the id of an empty slot: [K + 1]."""
        if isinstance(self.ids[0], str):
            return np.array([*self.ids, ""], object)
        return np.array([*self.ids, -1], np.int64 if all(isinstance(each, int) for each in self.ids) else np.float64)

    @functools.cached_property
    def inputs(self) -> dict[str, ColumnSpec]:
        """The columns by their input names in an export. Names that would clash end in the column's index."""
        return dict(zip(plain_names(str(each.name) for each in self.columns), self.columns, strict=True))

    @functools.cached_property
    def _arms(self) -> dict[str, int]:
        return {key_of(each): arm for arm, each in enumerate(self.ids)}

    def arms_of(self, ids: Nest, name: ColumnName) -> tuple[np.ndarray, list[RawValue]]:
        """Returns each row's arm, and the `ids` that are new. Those are numbered after the known arms."""
        places, values = _read_ids(ids, name)
        values = [each if key_of(each) in self._arms else self._as_id(each, name) for each in values]
        new = sorted({each for each in values if key_of(each) not in self._arms})  # type: ignore[type-var]
        more = {key_of(each): arm for arm, each in enumerate(new, len(self.ids))}
        arms = [self._arms[key] if key in self._arms else more[key] for key in map(key_of, values)]
        return np.array(arms, np.int64)[places], new

    @functools.cached_property
    def _by_loose_key(self) -> dict[str, RawValue]:
        return {loose_key(key_of(each)): each for each in self.ids}

    def is_empty(self, key: str) -> bool:
        """Whether `key` marks an empty slot, also after a round trip through a file."""
        return key in ("", "-1", "-1.0") and key not in self._arms and key.removesuffix(".0") not in self._arms

    def _as_id(self, value: RawValue, name: ColumnName) -> RawValue:
        if self.is_empty(key_of(value)):
            raise DataError(f"{name!r} has the id {value!r}, which marks an empty slot. Leave out such rows.")
        if self.names.dtype == object:
            if (known := self._by_loose_key.get(loose_key(key_of(value)))) is not None:
                doubt = f"{name!r} has the id {value!r}, which may be {known!r}."
                if not isinstance(value, str) or value != value.strip():
                    raise DataError(f"{doubt} Read ids as text, unspaced.")
                warnings.warn(f"{doubt} It counts as another item. If they are one, spell them alike.", stacklevel=2)
            return key_of(value)
        try:
            number = value if not isinstance(value, str) else int(value) if value.isdecimal() else float(value)
            if (same := self.names.dtype.type(number).item()) == number:
                return int(same) if same == int(same) else same
        except (ValueError, OverflowError):
            pass
        raise DataError(f"{name!r} has the id {value!r}, but the ids of this bandit are {self.names.dtype} numbers.")

    def with_ids(self, new: list[RawValue]) -> "LogSchema":
        """A copy with the arms `new`."""
        if self.item_columns:
            raise DataError(f"The item {new[0]!r} is not in the catalogue. Give its row to policy.add_items first.")
        return dataclasses.replace(self, ids=[*self.ids, *new])

    def with_items(self, catalogue: TableReader) -> "LogSchema":
        """A copy with the rows of `catalogue`, which replace items of the same id or come after the rest."""
        arms, new = self.arms_of(catalogue[self.action], self.action)
        ids = [*self.ids, *new]
        if (counts := np.bincount(arms)).max() > 1:
            raise DataError(f"The catalogue has {counts.max()} rows for the item {ids[counts.argmax()]!r}. Keep one.")
        cells = np.zeros((len(ids), len(self.item_columns)))
        cells[: len(self.item_cells)] = np.reshape(self.item_cells, (-1, cells.shape[1]))
        cells[arms] = LazyCells(self.item_columns, catalogue)[:]
        return dataclasses.replace(self, ids=ids, item_cells=cells.tolist())

    @functools.cached_property
    def saved(self) -> bytes:
        return json.dumps(
            {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}, default=dataclasses.asdict
        ).encode()

    @classmethod
    def from_saved(cls, array: np.ndarray) -> "LogSchema":
        try:
            fields = json.loads(np.asarray(array).tobytes())
            columns = {key: [ColumnSpec(**each) for each in fields[key]] for key in ("columns", "item_columns")}
            return cls(**fields | columns)
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"The saved description of the bandit's table is damaged: {error!r}.") from None


def infer_schema(
    frame: TableReader,
    features: Sequence[ColumnName],
    action: ColumnName,
    reward: ColumnName,
    propensity: ColumnName | None,
    catalogue: TableReader | None,
) -> LogSchema:
    """Infers the schema of the log `frame`. The arguments are those of `from_logs`."""
    names = [] if isinstance(features, str | int) else list(map(_as_name, features))
    if not names:
        raise ConfigError(f"features must list at least one column, not {features!r}. With no context, add a constant.")
    action, reward = _as_name(action), _as_name(reward)
    propensity = None if propensity is None else _as_name(propensity)
    for name in (used := [*names, action, reward, *([] if propensity is None else [propensity])]):
        if used.count(name) > 1:
            raise ConfigError(f"The column {name!r} is named twice among features, action, reward and propensity.")
        frame[name]
    _, ids = _read_ids((frame if catalogue is None else catalogue)[action], action)
    ids = sorted(set(map(key_of, ids) if any(isinstance(each, str) for each in ids) else ids))  # type: ignore[type-var]
    if catalogue is None:
        most = min(_MAX_FEATURES, int((_MAX_ROOT_ENTRIES / len(ids)) ** 0.5))
        return LogSchema(infer_columns(frame, names, most), action, reward, propensity, ids)
    described = [_as_name(name) for name in catalogue.names if name != action]
    if not described:
        raise DataError(f"The catalogue needs columns that describe its items, beside {action!r}.")
    users, items = (
        infer_columns(frame, names, _MAX_FACTOR_FEATURES),
        infer_columns(catalogue, described, _MAX_FACTOR_FEATURES),
    )
    return LogSchema(users, action, reward, propensity, ids, items).with_items(catalogue)


def _as_name(name: object) -> ColumnName:
    if not isinstance(name, str | int | np.integer):
        raise ConfigError(f"A column is named by text or a whole number, not by {name!r:.60}.")
    return str(name) if isinstance(name, str) else int(name)


def _read_ids(column: Nest, name: ColumnName) -> tuple[np.ndarray, list[RawValue]]:
    places, values = factorize(column, name)
    for place, value in enumerate(values):
        if value is None:
            raise DataError(f"{name!r} has no id in row {(places == place).argmax()}.")
        if not isinstance(value, str) and abs(value) >= (2**53 if isinstance(value, float) else 2**63):
            raise DataError(f"{name!r} has the id {value}, which is too large to be exact. Read the ids as text.")
    return places, [int(each) if isinstance(each, bool) else each for each in values]
