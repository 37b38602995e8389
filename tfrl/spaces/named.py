"""What a policy remembers of the table that it learned from: its columns, their categories, and its actions' ids."""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

ColumnName: TypeAlias = str | int
RawValue: TypeAlias = str | bool | int | float | None  # An entry of a table, as a Python value. None is missing.

NUMBERS, CATEGORIES = "tfrl numbers", "tfrl categories"  # The parts of a `TableDict`.
UNSEEN = "-987654321"  # Stands for any category that a vocabulary lacks, of text or of numbers.
# The ".0" that a whole number gains beside a missing one, also in pandas' intervals. An export applies it too.
NEEDLESS_ZERO = r"\.0([,\])]|$)"


def key_of(value: RawValue) -> str:
    """A category's name, as an export gets it. 7, 7.0 and "7" are one category, since a CSV file may give any."""
    return "" if value is None else str(value)


def folded(key: str) -> str:
    """A category's name without outer spaces, capitals and `NEEDLESS_ZERO`. Like TensorFlow, it minds only ASCII."""
    return re.sub(NEEDLESS_ZERO, r"\1", key.encode().strip().lower().decode())


def plain_names(names: Iterable[str], are_inputs: bool = True) -> list[str]:
    """`names` with `_` for each character that a tensor's name cannot hold. Those that clash end in their index.

    If they `are_inputs`, they also clash where they differ only in case, which TensorFlow ignores in arguments.
    """
    plain = [re.sub(r"\W", "_", name, flags=re.ASCII) for name in names]
    fold: Callable[[str], str] = str.lower if are_inputs else str
    while (counts := collections.Counter(map(fold, plain))).total() > len(counts):
        plain = [f"{name}_{place}" if counts[fold(name)] > 1 else name for place, name in enumerate(plain)]
    return plain


def loose_key(key: str) -> str:
    """An id without all that a file or its reader may change, such as leading zeros, and flags as digits."""
    key = unicodedata.normalize("NFKC", key).strip().casefold()
    return {"true": "1", "false": "0"}.get(key, key).removesuffix(".0").lstrip("0")


def kind_of(key: str) -> str:
    """Whether a category's name is that of a "flag", a "number", a "code" such as 007, or "text"."""
    if key.lower() in ("true", "false"):
        return "flag"
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?", key):
        return "number"
    return "code" if key.isdecimal() else "text"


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
    is_sparse: bool = False  # Whether so many were missing that a long run of rows may have none.

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """The index of each category, also under its `folded` name if no other has that."""
        exact = {key: place for place, key in enumerate(self.vocabulary or ())}
        counts = collections.Counter(map(folded, exact))
        return {folded(key): place for key, place in exact.items() if counts[folded(key)] == 1} | exact

    @functools.cached_property
    def kinds(self) -> set[str]:
        """The `kind_of` its categories. Digits that were text may be followed by other text, as sizes are by XL."""
        keys = self.vocabulary or []
        was_text = self.dtype == "string" and any(keys) and all(keys)  # Categories of any type are text beside a gap.
        return {kind_of(key) for key in keys if key} | ({"text"} if was_text else set())

    @functools.cached_property
    def without_zeros(self) -> dict[str, str]:
        """Each code such as 007, under what is left of it once it has been read as a number."""
        return {key.lstrip("0") or "0": key for key in self.vocabulary or () if kind_of(key) == "code"}

    def to_json(self) -> dict[str, object]:
        """Its fields. `is_sparse` is left out unless it is set, so that what an earlier release saved stays equal."""
        return {name: each for name, each in dataclasses.asdict(self).items() if name != "is_sparse" or each}


class TableBox(spaces.Box):
    """The observations of a table with no categories. See `table_space`."""

    columns: list[ColumnSpec]


class TableDict(spaces.Dict):
    """The observations of a table with categories. See `table_space`."""

    columns: list[ColumnSpec]


def table_space(columns: list[ColumnSpec], like: spaces.Space | None = None) -> TableBox | TableDict:
    """The space of a table's `columns`, as a model sees them. A `Box` that it is `like` gives the bounds and dtype.

    One vector holds the numbers, with the mean for a missing one, and then a flag for each column that has gaps. If
    there are categories, that is the part `NUMBERS`, and `CATEGORIES` holds their indices.
    """
    width = sum(1 + each.has_gaps for each in columns if each.vocabulary is None)
    sizes = [len(each.vocabulary) + 1 for each in columns if each.vocabulary is not None]
    box = like if isinstance(like, spaces.Box) else spaces.Box(-np.inf, np.inf, (width,), np.float64)
    parts: dict[str, spaces.Space] = {NUMBERS: box} if width else {}
    space = (
        TableDict(parts | {CATEGORIES: spaces.MultiDiscrete(sizes, np.int32)})
        if sizes
        else TableBox(box.low, box.high, box.shape, box.dtype.type)
    )
    space.columns = columns
    return space


def columns_of(space: spaces.Space) -> list[ColumnSpec]:
    """The columns of a `table_space`. Any other has none."""
    return space.columns if isinstance(space, TableBox | TableDict) else []


class NamedBox(spaces.Box):
    """Actions that are quantities from several columns of a table, whose `names` it keeps in order."""

    def __init__(self, box: spaces.Box, names: Iterable[str]) -> None:
        super().__init__(box.low, box.high, box.shape, box.dtype.type)
        self.names = list(names)


class IdSpace(spaces.Discrete):
    """A choice among sorted `ids`. If they are whole numbers, they are its values. Otherwise their indices are."""

    def __init__(self, ids: Sequence[RawValue]) -> None:
        self.ids, self.are_whole = list(ids), all(isinstance(each, int) for each in ids)
        self.names = id_array(ids)
        super().__init__(len(ids), start=self.names[0] if self.are_whole else 0)

    def contains(self, x: object) -> bool:
        return x in self.ids if self.are_whole or isinstance(x, str | float) else super().contains(x)

    def sample(self, *args: np.ndarray | None, **options: np.ndarray | None) -> np.int64:
        index = super().sample(*args, **options) - self.start
        return self.names[index] if self.are_whole else index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdSpace) and self.ids == other.ids

    def __repr__(self) -> str:
        return f"Ids({', '.join(map(repr, self.ids[:12]))}{', ...' * (len(self.ids) > 12)})"


def id_array(ids: Sequence[RawValue]) -> np.ndarray:
    """[K + 1]: `ids` that are all text or all numbers, and then the one that stands for no choice."""
    if isinstance(ids[0], str):
        return np.array([*ids, ""], object)
    return np.array([*ids, -1], np.int64 if all(isinstance(each, int) for each in ids) else np.float64)


def id_space(ids: Sequence[RawValue]) -> spaces.Discrete:
    """The space of sorted `ids`: a plain `Discrete` if they are whole numbers with no gap."""
    space = IdSpace(ids)
    has_no_gap = space.are_whole and int(space.names[-2]) - int(space.start) == space.n - 1
    return spaces.Discrete(space.n, start=space.start) if has_no_gap else space


def whole_ids(leaf: spaces.Space) -> np.ndarray | None:
    """The values [K] of an `IdSpace` of whole numbers. None for any other space."""
    return leaf.names[:-1] if isinstance(leaf, IdSpace) and leaf.are_whole else None
