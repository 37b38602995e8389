"""`Column`: one column of a table, read as numbers, categories, ids or arrays. Errors name the column and the row."""

import contextlib
import decimal
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.spaces.named import ColumnName, RawValue, key_of, loose_key

_EXACT_IN_FLOAT64 = 2**53
_NUMBER = r"^-?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_CODE = r"^(0\d+|\d{19,})$"  # As a number it would lose its zeros, or its last digits.
_SPELLED_OUT = r"^(\+\d{4,}|\d+[eE]\d+)$"  # A number, but no program writes one so.
_GROUPED = r"^(\d+|[1-9]\d{0,2}(\.\d{3})+)$"  # Whole numbers, as a German spreadsheet formats them.
_FLAGS, _MISSING = ["false", "true"], ["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
_NO_NUMBER = "it must hold numbers, with a decimal point and no commas or units"
_FEW_IDS = 10_000  # Among more, random ones may well differ in case alone.


class Column:
    """The values of one column.

    Args:
        name: What errors call it.
        values: A list, an array, or a column of pandas, Polars or Arrow.
        is_untyped: Whether it is the text of a CSV file, which may stand for numbers or flags.
    """

    def __init__(self, name: ColumnName, values: Nest, is_untyped: bool = False) -> None:
        self.name, self.is_untyped, self.values = name, is_untyped, _as_arrow(values)

    @classmethod
    def of(cls, values: Nest, name: ColumnName) -> Self:
        """`values` if it is a column already, and otherwise one called `name`."""
        return values if isinstance(values, cls) else cls(name, values)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_categorical(self) -> bool:
        """Whether its type declares it categorical, as that of numeric codes may."""
        return bool(pa.types.is_dictionary(self.values.type))

    @property
    def is_text(self) -> bool:
        return self.values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())

    @property
    def is_numeric(self) -> bool:
        return bool(pa.types.is_integer(self.values.type) or pa.types.is_floating(self.values.type))

    def plain(self) -> pa.ChunkedArray:
        """The values, with those of a categorical column written out."""
        return self.values.cast(self.values.type.value_type) if self.is_categorical else self.values

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raises a `DataError` that tells of the `problem` in the first row that is `bad` [N], if there is one."""
        if bad.any():
            value = self.values[row := int(bad.argmax())].as_py()
            shown = "nan" if value is None else repr(value) if isinstance(value, str) else value
            raise DataError(f"The column {self.name!r} has {shown!s:.80} in row {row}: {problem}.")

    def is_blank(self) -> np.ndarray:
        """[N]: where a value is missing, or is only spaces."""
        blank = pc.is_null(self.values, nan_is_null=True)
        if self.values.type in (pa.string(), pa.large_string()):
            blank = pc.or_kleene(blank, pc.or_(pc.equal(self.values, ""), pc.utf8_is_space(self.values)))
        return blank.to_numpy()

    def refuse_dotted_thousands(self, separator: str) -> None:
        """Raises if the text may well mean 1200 by "1.200".

        It may in any file with semicolons, which spreadsheets write where the comma is the decimal mark. Elsewhere it
        takes a last 0 beside a number with no dot, such as "950", since no format writes decimals in both ways.
        """

        def are_grouped(text: pa.ChunkedArray) -> bool:
            return bool(
                pc.all(pc.match_substring_regex(pc.utf8_ltrim(_cleaned(text), "-"), _GROUPED)).as_py() is not False
            )

        if not are_grouped(self.values.slice(0, 100)):  # Most columns end here.
            return
        is_dotted = pc.equal(pc.count_substring(self.values, "."), 1).fill_null(False).to_numpy()
        if not is_dotted.any() or not are_grouped(self.values):
            return
        has_both = pc.any(pc.match_substring_regex(self.values, r"^-?[1-9]\d*$")).as_py()
        if separator == ";" or (has_both and pc.any(pc.match_substring_regex(self.values, r"\.\d\d0$")).as_py()):
            self.refuse(
                is_dotted,
                "its dots seem to separate thousands. Save the numbers without those. If they are decimal points, "
                "write another number of decimals than three",
            )

    def typed(self) -> "Column":
        """A file's text as the numbers, flags or times that all of it stands for. Codes such as 007 stay text."""
        if not self.is_untyped or pc.any(pc.match_substring_regex(self.values, _CODE)).as_py():
            return self
        for kind in (pa.int64(), pa.float64(), pa.bool_(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with contextlib.suppress(pa.ArrowInvalid):
                self.values.slice(0, 100).cast(kind)  # A failure is slow to find in a long column.
                if kind != pa.int64() or not pc.any(pc.match_substring(self.values, "x", ignore_case=True)).as_py():
                    return Column(self.name, self.values.cast(kind))
        if (
            _are_numbers(_cleaned(self.values.slice(0, 100))).all()
            and _are_numbers(text := _cleaned(self.values)).all()
        ):
            return Column(self.name, text.cast(pa.float64()))
        return self

    def typed_as_ids(self) -> "Column":
        """`typed`, for names of things. Such as +49301 and 12E4 stay text, and no two may become one number."""
        if (typed := self.typed()) is self:
            return self
        texts = Column(self.name, pc.unique(self.values).drop_null(), is_untyped=True)
        if pc.any(pc.match_substring_regex(texts.values, _SPELLED_OUT)).as_py():
            return self
        if not pa.types.is_floating(typed.values.type):
            return typed
        first: dict[float, str] = {}
        for text, number in zip(texts.values.to_pylist(), texts.typed().values.to_pylist(), strict=True):
            if number is not None and loose_key(other := first.setdefault(number, text)) != loose_key(text):
                raise DataError(
                    f"{self.name!r} has the ids {other!r} and {text!r}, which are the same number. Spell them alike. "
                    "If they do differ, give a DataFrame in which the column is text."
                )
        return typed

    def numbers(self, may_be_missing: bool = True, problem: str = _NO_NUMBER) -> np.ndarray:
        """A numeric array [N], with NaN where a value is missing. Refuses infinity, and other text with `problem`."""
        self._refuse_other_kinds()
        values = self.plain()
        if values.type in (pa.string(), pa.large_string()):
            if not self.is_untyped:  # A file's text has been checked, by its separator too.
                Column(self.name, values).refuse_dotted_thousands("")
            try:
                values.slice(0, 100).cast(pa.float64())
                values = values.cast(pa.float64())
            except pa.ArrowInvalid:
                values = _cleaned(values)
                self.refuse(~_are_numbers(values), problem)
        elif pa.types.is_decimal(values.type):
            values = values.cast(pa.string())  # Its direct cast is off in the last digit.
        is_numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or values.type == pa.bool_()
        array = (values if is_numeric and not values.null_count else values.cast(pa.float64(), safe=False)).to_numpy()
        if array.dtype.kind == "f":
            self.refuse(np.isinf(array), "a number must be finite")
            self.refuse(np.isnan(array) & (not may_be_missing), "it cannot be missing")
        return array

    def flags(self) -> np.ndarray:
        """A boolean array [N]. Anything but true, false, 1 and 0 is refused."""
        problem = "it must be true or false, or 1 or 0"
        values = self.numbers(may_be_missing=False, problem=problem)
        self.refuse((values != 0) & (values != 1), problem)
        return values != 0

    def categories(self) -> tuple[np.ndarray, list[RawValue]]:
        """Each row's index [N] into the distinct values, and those. Two may be equal, as None and NaN are."""
        self._refuse_other_kinds()
        places, values = self.distinct()
        if values.type == pa.float32():
            values = values.cast(pa.string()).cast(pa.float64())  # So that 9.99 is 9.99 in either precision.
        return places, [python_value(each) for each in values.to_pylist()]

    def distinct(self) -> tuple[np.ndarray, pa.Array]:
        """`categories` as Arrow's own values, of any type."""
        if self.is_categorical:
            whole = self.values.unify_dictionaries().combine_chunks()
            places, used = Column(self.name, whole.indices).distinct()
            return places, whole.dictionary.take(used)
        plain = self.values.cast(pa.bool_()) if self.values.type == pa.null() else self.values
        return pc.index_in(plain, values := pc.unique(plain)).to_numpy(), values

    def ids(self) -> tuple[np.ndarray, list[RawValue]]:
        """`categories` that name things, so that none may be missing or inexact."""
        places, values = self.categories()
        for place, value in enumerate(values):
            if value is None or (isinstance(value, str) and value.isspace()):
                raise DataError(f"{self.name!r} has no id in row {(places == place).argmax()}.")
            if not isinstance(value, str) and abs(value) >= (_EXACT_IN_FLOAT64 if isinstance(value, float) else 2**63):
                raise DataError(f"{self.name!r} has the id {value}, which is too large to be exact. Read ids as text.")
        return places, [int(each) if isinstance(each, bool) else each for each in values]

    def sorted_ids(self) -> tuple[np.ndarray, list[RawValue]]:
        """`ids` of a first log: in order, all text or all numbers, and each in one spelling."""
        places, values = self.ids()
        if isinstance(values[0], str):
            self.refuse_respelled(values)
        order = {value: place for place, value in enumerate(sorted(set(values)))}  # type: ignore[type-var]
        return np.array([order[value] for value in values], places.dtype)[places], list(order)

    def refuse_respelled(self, ids: Sequence[RawValue], known: Iterable[RawValue] = ()) -> None:
        """Raises if some of this column's `ids` seem to be other spellings of each other, or of the `known` ones."""
        new = {key_of(each): each for each in ids}
        every = {key_of(each): each for each in known} | new
        alike: dict[str, list[str]] = {}
        for key in every:
            alike.setdefault(
                key.strip() if self.is_categorical or len(every) > _FEW_IDS else loose_key(key), []
            ).append(key)
        for keys in alike.values():
            if len(keys) > 1 and any(key in new for key in keys):
                raise DataError(
                    f"{self.name!r} has the ids {', '.join(repr(every[key]) for key in sorted(keys))}, which seem "
                    "to be one. Spell them alike, as text with no outer spaces. If they do differ, make the column "
                    'categorical, as with astype("category").'
                )

    def arrays(self) -> Nest:
        """A column of lists as an array [N, ...], and one of structs as a dict of those. Ragged lists stay lists."""
        values = self.plain()
        if pa.types.is_struct(values.type):
            return {each.name: Column(self.name, pc.struct_field(values, [each.name])).arrays() for each in values.type}
        if not pa.types.is_nested(values.type):
            return values.to_numpy()
        lengths = pc.unique(pc.list_value_length(values))
        inner = Column(self.name, pc.list_flatten(values)).arrays()
        is_regular = len(lengths) == 1 and not values.null_count and isinstance(inner, np.ndarray)
        return inner.reshape(len(values), lengths[0].as_py(), *inner.shape[1:]) if is_regular else values.to_pylist()

    def _refuse_other_kinds(self) -> None:
        kind = self.values.type.value_type if self.is_categorical else self.values.type
        if pa.types.is_temporal(kind):
            raise DataError(f"The column {self.name!r} holds times. Give what matters: the hour, say, or days.")
        if pa.types.is_nested(kind):
            raise DataError(f"The column {self.name!r} must hold one number, text or flag in each row, not {kind}.")


def _as_arrow(values: Nest) -> pa.ChunkedArray:
    if hasattr(values, "to_arrow"):  # Polars.
        values = values.to_arrow()
    elif hasattr(getattr(values, "dtype", None), "categories"):  # pandas, whose categories may be intervals.
        values = getattr(values, "array", values)
        categories = _as_arrow(list(values.categories) if values.categories.dtype.kind == "O" else values.categories)
        values = pa.DictionaryArray.from_arrays(
            pa.array(values.codes, mask=values.codes < 0), categories.combine_chunks()
        )
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        given = values.numpy() if hasattr(values, "numpy") else values
        try:
            values = pa.array(given, from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):
            values = None
        if values is None or isinstance(values.type, pa.BaseExtensionType):  # Mixed values, or ones that Arrow lacks.
            values = _of_cells([python_value(each) for each in given])
    values = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
    if values.type in (pa.string_view(), pa.binary(), pa.large_binary()):
        with contextlib.suppress(pa.ArrowInvalid):  # Bytes that are no text, such as a picture's.
            return values.cast(pa.large_string())
    return values.cast(pa.float32()) if values.type == pa.float16() else values


def _of_cells(cells: list[RawValue]) -> pa.Array:
    """Python's values as numbers if they all are, and otherwise as text."""
    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.array([int(each) if isinstance(each, bool) else each for each in cells])
    return pa.array([key_of(each) or None for each in cells], pa.string())


def python_value(value: object) -> RawValue:
    """One cell of any library's table as a plain value."""
    if type(value) is str:
        return value or None
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        if math.isnan(number := float(str(value)) if isinstance(value, np.float32) else float(value)):
            return None
        is_exact = abs(number) < _EXACT_IN_FLOAT64 or isinstance(value, decimal.Decimal)
        return int(math.trunc(value)) if number.is_integer() and is_exact else number
    return (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)) or None


def _cleaned(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text in the form that Arrow casts to numbers: flags are digits, and words for a missing value are null."""
    text = pc.utf8_lower(pc.utf8_ltrim(pc.utf8_trim_whitespace(text), "+"))
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    flags = pc.index_in(text, pa.array(_FLAGS, text.type)).cast(text.type)
    return pc.if_else(pc.is_in(text, pa.array(["", *_MISSING], text.type)), None, pc.coalesce(flags, text))


def _are_numbers(cleaned: pa.ChunkedArray) -> np.ndarray:
    return pc.match_substring_regex(cleaned, _NUMBER).fill_null(True).to_numpy()
