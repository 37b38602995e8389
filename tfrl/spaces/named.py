"""What a policy remembers of the table that it learned from: its columns and their categories."""

import collections
import dataclasses
import functools
import re
import unicodedata
from typing import TypeAlias

ColumnName: TypeAlias = str | int
RawValue: TypeAlias = str | bool | int | float | None  # An entry of a table, as a Python value. None is missing.

# The ".0" that a whole number gains beside a missing one, also in pandas' intervals. An export applies it too.
NEEDLESS_ZERO = r"\.0([,\])]|$)"


def key_of(value: RawValue) -> str:
    """A category's name, as an export gets it. 7, 7.0 and "7" are one category, since a CSV file may give any."""
    return "" if value is None else str(value)


def folded(key: str) -> str:
    """A category's name without outer spaces, capitals and `NEEDLESS_ZERO`. Like TensorFlow, it minds only ASCII."""
    return re.sub(NEEDLESS_ZERO, r"\1", key.encode().strip().lower().decode())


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
        """The `kind_of` its categories."""
        return {kind_of(key) for key in self.vocabulary or () if key}

    def to_json(self) -> dict[str, object]:
        """Its fields. `is_sparse` is left out unless it is set, so that what an earlier release saved stays equal."""
        return {name: each for name, each in dataclasses.asdict(self).items() if name != "is_sparse" or each}
