"""`TableInputs`: a table's columns as the inputs of an export, which reads them in TensorFlow's own ops."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfrl.spaces.named import NEEDLESS_ZERO, UNSEEN, ColumnName, ColumnSpec, plain_names


class TableInputs:
    """Describes an export's inputs, and does for them what `tables.features.Cells` does in Python.

    Args:
        columns: The features.
    """

    def __init__(self, columns: Sequence[ColumnSpec]) -> None:
        self._columns = dict(zip(plain_names(str(each.name) for each in columns), columns, strict=True))
        self._lookups: dict[ColumnName, tf.lookup.StaticHashTable] = {}

    def specs(self) -> dict[str, tf.TensorSpec]:
        """The inputs, by the part of their names that follows `obs_`."""
        return {key: tf.TensorSpec([None], each.dtype) for key, each in self._columns.items()}

    def of(self, table: Mapping[ColumnName, np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs that hold the columns of `table`."""
        return {key: table[each.name] for key, each in self._columns.items()}

    def made_up(self, size: int, rng: np.random.Generator) -> dict[ColumnName, np.ndarray]:
        """A table of `size` rows to test an export on, with missing numbers and unseen categories."""
        return {each.name: _made_up(each, size, rng) for each in self._columns.values()}

    def make_lookups(self) -> list[tf.lookup.StaticHashTable]:
        """Makes the lookup tables that `cells` reads. An export must hold them."""
        self._lookups = {each.name: _lookup_table(each) for each in self._columns.values() if each.vocabulary}
        return list(self._lookups.values())

    def cells(self, inputs: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """The float64 cells [B] of each column."""
        return [self._as_cells(column, inputs[key]) for key, column in self._columns.items()]

    def _as_cells(self, column: ColumnSpec, values: tf.Tensor) -> tf.Tensor:
        if column.vocabulary is None:
            return tf.cast(values, tf.float64)
        if not column.vocabulary:
            return tf.zeros(tf.shape(values), tf.float64)
        if column.dtype != "string":
            values = tf.where(values, "True", "False") if column.dtype == "bool" else tf.strings.as_string(values)
        folded = tf.strings.regex_replace(tf.strings.lower(tf.strings.strip(values)), NEEDLESS_ZERO, r"\1")
        exact, loose = map(self._lookups[column.name].lookup, (values, folded))
        return tf.cast(tf.where(exact < len(column.vocabulary), exact, loose), tf.float64)


def gather_ids(names: np.ndarray, indices: tf.Tensor) -> tf.Tensor:
    """The ids at `indices` of `names`, which are from `id_array`. A negative index is no choice."""
    return tf.gather(tf.constant(names), tf.where(indices < 0, tf.cast(len(names) - 1, indices.dtype), indices))


def _made_up(column: ColumnSpec, size: int, rng: np.random.Generator) -> np.ndarray:
    if column.dtype == "bool":
        return rng.random(size) < 0.5
    if column.vocabulary is None:
        return np.where(rng.random(size) < 0.1, np.nan, rng.normal(column.mean, column.scale, size))
    unseen = [] if column.kinds == {"flag"} else [UNSEEN]
    keys = rng.choice(np.array([*column.vocabulary, *unseen], object), size)
    return keys if column.dtype == "string" else keys.astype(np.int64)


def _lookup_table(column: ColumnSpec) -> tf.lookup.StaticHashTable:
    # Python refuses a code that has lost its zeros. An export must answer, and takes it for that code.
    places = {short: column.places[code] for short, code in column.without_zeros.items()} | column.places
    entries = tf.lookup.KeyValueTensorInitializer(list(places), np.array(list(places.values()), np.int64))
    return tf.lookup.StaticHashTable(entries, len(column.vocabulary or ()))
