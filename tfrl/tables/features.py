"""A table's features: `infer_columns` finds their kinds, scales and vocabularies, and `Cells` reads later tables so.

A cell is one float64: a number as it is, with NaN if it is missing, or a category's index in its vocabulary.
"""

import collections
import dataclasses
import re
import warnings
from collections.abc import Sequence

import numpy as np

from tfrl.errors import ConfigError, DataError
from tfrl.spaces.named import ColumnName, ColumnSpec, RawValue, folded, key_of, kind_of
from tfrl.tables.column import Column
from tfrl.tables.table import Table, column_name
from tfrl.tables.times import are_dates

MAX_FEATURES = 512
_LIKE_A_NUMBER = re.compile(r"\W{0,3}\d[\d.,'\s]*(e[-+]?\d+)?(\W{0,3}|\s[a-z]{1,3})", re.IGNORECASE)
# A few such values may be the names of sizes, as "500g" is. So are 32S and 32M, hence the units in lower case alone.
_WITH_A_UNIT = re.compile(
    r"(eur|usd|gbp|chf|jpy|cny|inr|[acr]\$)\.?\s?-?\d[\d.,'\s]*|"
    r"-?\d[\d.,'\s]*((?-i:[ghmst])|[mk]g|lbs?|[mck]m|[mck]?m[23²³]|m?l|k?wh?|min|ms|eur|usd|[€$£]|°[cf])"
    r"(/[^\W\d]\w{0,3})?|"
    r"(?!\d\d?:(00|15|30|45)(:00)?$)\d+(:\d\d){1,2}",  # A duration. Quarters of an hour are slots of a day.
    re.IGNORECASE,
)
_DATES = 'it holds dates. Give what matters, such as the weekday, or for categories use astype("category")'
# A fit takes rows x features^2 steps. To bound that, a long log drops rare categories from columns that have many.
_MAX_WORK, _FEW_FEATURES, _FEW_CATEGORIES = 2**36, 256, 50
_FAR = 30  # Standard deviations from the first log at which numbers get a warning.
# So many rows with no value mean that a column has been lost, unless more than that share of the first log had none.
_MANY_ROWS, _SPARSE = 100, 0.85


def feature_names(table: Table, features: Sequence[object], **others: Sequence[object]) -> list[ColumnName]:
    """The names in a user's `features`. They, and those of the `others` by their argument, must be in `table` once."""
    names = [] if isinstance(features, str | int) else list(map(column_name, features))
    if not names:
        raise ConfigError(f"features must list at least one column, not {features!r}. With no context, add a constant.")
    for name in (used := names + [column_name(each) for named in others.values() for each in named]):
        if used.count(name) > 1:
            raise ConfigError(f"The column {name!r} is named twice among {', '.join(['features', *others])}.")
        table.given(name)
    return names


def infer_columns(table: Table, names: Sequence[ColumnName], max_features: int) -> list[ColumnSpec]:
    """Infers the specs of the columns `names`. To fit `max_features`, the largest vocabularies are cut."""
    found = [_infer_column(table[name].typed()) for name in names]
    sizes = np.array([len(counts) for _, counts in found if counts])
    plain = len(names) + sum(column.has_gaps for column, _ in found)

    def max_categories(features: int) -> int:
        return max((n for n in range(features + 1) if plain + np.minimum(sizes, n).sum() <= features), default=0)

    in_time = max_categories(int(np.clip((_MAX_WORK / len(table.given(names[0]))) ** 0.5, _FEW_FEATURES, max_features)))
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


def _infer_column(column: Column) -> tuple[ColumnSpec, collections.Counter[str]]:
    """Returns a column's spec without its vocabulary, and the count of each category if it has any."""
    counts: collections.Counter[str] = collections.Counter()
    if column.is_categorical or column.is_text:
        places, values = column.categories()
        spellings: dict[str, str] = {}  # The most frequent stands for the others, unless the type declares them all.
        for count, key in sorted(zip(np.bincount(places).tolist(), map(key_of, values), strict=True), reverse=True):
            counts[key if column.is_categorical else spellings.setdefault(folded(key), key)] += count
        if not column.is_categorical:
            if are_dates([key for key in map(key_of, values[:100]) if key.strip()]):  # Later ones would all be new.
                column.refuse(~column.is_blank(), _DATES)
            check_is_no_quantity(column, places, values)
        if any(counts) or column.is_categorical:
            types = set(map(type, values))
            dtype = "bool" if types == {bool} else "int64" if types == {int} else "string"
            return ColumnSpec(column.name, dtype, is_sparse=counts[""] > _SPARSE * len(column)), counts
    array = column.numbers()
    known = array[~np.isnan(array)].astype(np.float64, copy=False)
    if not len(known):
        warnings.warn(
            f"The column {column.name!r} has no values, so it is taken to hold numbers of about unit size. Text in it "
            "will be refused. Leave it out until a log has some.",
            stacklevel=5,
        )
        return ColumnSpec(column.name, "float64", has_gaps=True, is_sparse=True), counts
    mean, scale = float(known.mean()), float(known.std())
    if ((known == 0) | (known == 1)).all():
        scale = 0.5  # By its own spread, a rare flag would be a huge feature.
    elif scale <= 1e-14 * abs(mean):
        scale = abs(mean)
    gaps = len(known) < len(array), len(known) < (1 - _SPARSE) * len(array)
    return ColumnSpec(column.name, "bool" if array.dtype == bool else "float64", None, mean, scale, *gaps), counts


def check_is_no_quantity(column: Column, places: np.ndarray, values: list[RawValue]) -> None:
    """Raises for text that is mostly numbers, which as categories would lose their order. Codes may be digits."""
    keys = [key_of(each) for each in values[:1000] if each is not None]
    others = [key for key in keys if not _LIKE_A_NUMBER.fullmatch(key)]
    others = [key for key in others if len(values) <= _FEW_CATEGORIES or not _WITH_A_UNIT.fullmatch(key)]
    # A stray 00 among decimals, or 085 among hundreds of plain numbers of any length, makes no codes of them.
    codes = [key for key in keys if re.fullmatch(r"0\d+|\d{19,}", key)]
    as_long = [key for key in keys if codes and key.isdecimal() and len(key) == len(codes[0])]
    is_stray = len(codes) < len(keys) / _FEW_CATEGORIES and len(as_long) < 0.9 * len(keys)
    if len(keys) < 3 or len(others) > len(keys) / 3 or (codes and not is_stray):
        return
    if len(values) <= _FEW_CATEGORIES and all(map(str.isdecimal, keys)):
        return
    odd = next(iter(others + codes + [key for key in keys if kind_of(key) != "number"] + keys))
    column.refuse(
        places == values.index(odd),
        "it looks like numbers, but is text. Write numbers with a decimal point, and with no commas, units or words. "
        'If they are categories, give a DataFrame in which the column is astype("category")',
    )


class Cells:
    """The cells [N, C] of a `table` under some `columns`. They are stacked only for the rows that are indexed."""

    def __init__(self, columns: Sequence[ColumnSpec], table: Table) -> None:
        self._columns = columns
        self.arrays = [(_numbers if each.vocabulary is None else _codes)(each, table[each.name]) for each in columns]
        self._table = table

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.stack([each[rows] for each in self.arrays], 1, dtype=np.float64)

    def check_for_learning(self) -> None:
        """Raises if a column has gone missing. Acting never asks, since no row's answer may depend on the others."""
        for spec, cells in zip(self._columns, self.arrays, strict=True):
            if len(cells) < _MANY_ROWS or spec.is_sparse:
                continue
            if spec.vocabulary is None:
                is_lost = np.isnan(cells).all()
            else:
                is_lost = cells[0] == cells[-1] and not any(map(key_of, self._table[spec.name].categories()[1]))
            if is_lost:
                raise DataError(f"The column {spec.name!r} has no value in any of {len(cells):,} rows, as it once had.")


def _numbers(spec: ColumnSpec, column: Column) -> np.ndarray:
    numbers = column.numbers()
    some = numbers[:: max(len(numbers) // 1000, 1)]
    if np.count_nonzero(abs(some - spec.mean) > _FAR * spec.scale) > len(some) / 4:
        warnings.warn(
            f"The column {spec.name!r} is far from what it was in the first log (mean {spec.mean:g}, standard "
            f"deviation {spec.scale:g}), so it outweighs the others. Check its unit, or learn anew from a later log.",
            stacklevel=2,
        )
    return numbers


def _codes(spec: ColumnSpec, column: Column) -> np.ndarray:
    """Each row's index in the vocabulary, in as small a dtype as will do."""
    (places, values), known, other = column.categories(), spec.places, len(spec.vocabulary or ())
    codes = [known[key] if key in known else known.get(folded(key), other) for key in map(key_of, values)]
    for place in [place for place, code in enumerate(codes) if code == other]:
        if is_of_another_type(values[place], spec.kinds, column):
            example = next(key for key in spec.vocabulary or () if key)
            column.refuse(places == place, f"its type has changed, since the first log had such values as {example!r}")
        if code := spec.without_zeros.get(key_of(values[place])):
            column.refuse(places == place, f"it seems to be {code!r} without its zeros. Read the column as text")
    return np.array(codes, np.min_scalar_type(other))[places]


def is_of_another_type(value: RawValue, kinds: set[str], column: Column) -> bool:
    """Whether a new `value` of `column` cannot be a further one among categories or ids of these `kinds`."""
    if value is None or not kinds or (isinstance(value, str) and kinds & {"text", "code"} and not column.is_untyped):
        return False
    is_code = column.is_untyped and "code" in kinds  # Beside 007, a file's 123 is text too.
    return kind_of(key_of(value)) not in kinds and not is_code
