"""What a table's columns are, found once from its rows, and how their cells become a model's features.

A cell is one float64: a number as it is, with NaN if it is missing, or a category's place in its vocabulary.
"""

import collections
import dataclasses
import functools
import re
import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfrl.bandits.frames import Frame, Name, Value, distinct, is_categorical, key_of, plain_numbers, read_numbers
from tfrl.nests import Nest

_LIKE_A_NUMBER = re.compile(r"\W{0,3}\d[\d.,' ]*(e[-+]?\d+)?\W{0,3}", re.IGNORECASE)
# A fit takes rows x features^2 steps. In a long log that bounds the long tails of categories, and only those.
_MOST_WORK, _FEW_FEATURES, _FEW_CATEGORIES = 2**36, 256, 50
_FAR = 30  # Standard deviations.


@dataclasses.dataclass(frozen=True)
class Column:
    """Of numbers, unless it has a `vocabulary`. In that, "" is missing, and all other categories share a last place."""

    name: Name
    dtype: str  # Of its input in an export.
    vocabulary: list[str] | None = None
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False  # Whether some numbers were missing, so that this is a feature too.

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self.vocabulary or ())}

    def read(self, column: Nest) -> np.ndarray:
        """Its cells [N], in as small a dtype as will do."""
        if self.vocabulary is None:
            self._warn_of_scale(numbers := read_numbers(column, self.name))
            return numbers
        (places, values), other = distinct(column, self.name), len(self.vocabulary)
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

    def _warn_of_spelling(self, unseen: list[Value]) -> None:
        for value in unseen[:1000]:
            if value is not None and (known := self._by_loose_key.get(loose_key(key_of(value)))) is not None:
                warnings.warn(
                    f"The column {self.name!r} has {value!r}, which counts as a new category, and not as {known!r}. "
                    "If they are the same, spell them alike: read such columns as text, and strip their spaces.",
                    stacklevel=2,
                )
                return


def loose_key(key: str) -> str:
    """Without what a file or its reader may change: spaces around it, capitals, zeros before it, flags as digits."""
    key = key.strip().casefold()
    return {"true": "1", "false": "0"}.get(key, key).removesuffix(".0").lstrip("0")


def find_columns(frame: Frame, names: Sequence[Name], most_features: int) -> list[Column]:
    """If the categories would make over `most_features`, the columns that have most lose their rarest."""
    found = [_find(name, frame[name]) for name in names]
    sizes = np.array([len(counts) for _, counts in found if counts])
    plain = len(names) + sum(column.has_gaps for column, _ in found)

    def most_categories(features: int) -> int:
        return max((n for n in range(features + 1) if plain + np.minimum(sizes, n).sum() <= features), default=0)

    in_time = most_categories(int(np.clip((_MOST_WORK / len(frame[names[0]])) ** 0.5, _FEW_FEATURES, most_features)))
    limit, columns = max(min(most_categories(most_features), max(in_time, _FEW_CATEGORIES)), 2), []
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


def _find(name: Name, given: Nest) -> tuple[Column, collections.Counter[str]]:
    """The column without its vocabulary, and how often each category comes, if it has any."""
    counts: collections.Counter[str] = collections.Counter()
    array = plain_numbers(given)
    is_flag = array is not None and array.dtype == bool
    if array is None:
        places, values = distinct(given, name)
        is_flag = all(isinstance(each, bool) for each in values)
        if is_categorical(given) or any(isinstance(each, str) for each in values):
            for value, count in zip(values, np.bincount(places).tolist(), strict=True):
                counts[key_of(value)] += count
            if not is_categorical(given):
                _warn_of_numbers(name, [key for key in counts if key])
            dtype = "bool" if is_flag else "int64" if all(type(each) is int for each in values) else "string"
            return Column(name, dtype), counts
    array = read_numbers(given, name)
    known = array[~np.isnan(array)].astype(np.float64)
    if not len(known):
        warnings.warn(
            f"The column {name!r} has no values, so it is taken to hold numbers of about unit size. If it will hold "
            "text, leave it out until a log has some, and then call from_logs again.",
            stacklevel=5,
        )
        return Column(name, "float64", has_gaps=True), counts
    mean, scale = float(known.mean()), float(known.std())
    if ((known == 0) | (known == 1)).all():
        scale = 0.5  # By its own spread, a rare flag would be a huge feature.
    elif scale <= 1e-14 * abs(mean):
        scale = abs(mean)
    return Column(name, "bool" if is_flag else "float64", None, mean, scale, len(known) < len(array)), counts


def _warn_of_numbers(name: Name, keys: list[str]) -> None:
    keys = keys[:1000]
    others = [key for key in keys if not _LIKE_A_NUMBER.fullmatch(key)]
    if len(keys) >= 3 and len(others) <= len(keys) / 3:
        cause = f"it holds text, such as {(others or keys)[0]!r}"
        warnings.warn(
            f"The column {name!r} looks like numbers, but {cause}, so it is read as categories. "
            'Convert it with pandas.to_numeric, or say that it is meant with astype("category").',
            stacklevel=6,
        )


class Cells:
    """The cells [N, C] of a table's rows. Only those that are asked for are ever side by side."""

    def __init__(self, columns: Sequence[Column], frame: Frame) -> None:
        self._arrays = [column.read(frame[column.name]) for column in columns]

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.stack([each[rows] for each in self._arrays], 1, dtype=np.float64)


def width_of(columns: Sequence[Column]) -> int:
    return sum(1 + (each.has_gaps if each.vocabulary is None else len(each.vocabulary)) for each in columns)


def encode(columns: Sequence[Column], cells: tf.Tensor) -> tf.Tensor:
    """[B, C] -> [B, width]: standardised numbers, flags for those that are missing, and then categories one-hot."""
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
