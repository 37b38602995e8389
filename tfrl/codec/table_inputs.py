"""`TableInputs`: a table's columns as the inputs of an export, which reads them in TensorFlow's own ops."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfrl.spaces.named import NEEDLESS_ZERO, ColumnName, ColumnSpec

_UNSEEN = "-987654321"


class TableInputs:
    """Does for an export what `tables.features.Cells` does in Python.

    Args:
        columns: The features.
    """

    def __init__(self, columns: Sequence[ColumnSpec]) -> None:
        self._columns = columns
        self.lookups = {each.name: _lookup_table(each) for each in columns if each.vocabulary}

    def cells(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The float64 cells [B] of each column, from its input [B]."""
        return [self._as_cells(column, values) for column, values in zip(self._columns, inputs, strict=True)]

    def _as_cells(self, column: ColumnSpec, values: tf.Tensor) -> tf.Tensor:
        if column.vocabulary is None:
            return tf.cast(values, tf.float64)
        if not column.vocabulary:
            return tf.zeros(tf.shape(values), tf.float64)
        if column.dtype != "string":
            values = tf.where(values, "True", "False") if column.dtype == "bool" else tf.strings.as_string(values)
        folded = tf.strings.regex_replace(tf.strings.lower(tf.strings.strip(values)), NEEDLESS_ZERO, r"\1")
        exact, loose = map(self.lookups[column.name].lookup, (values, folded))
        return tf.cast(tf.where(exact < len(column.vocabulary), exact, loose), tf.float64)


def made_up_table(columns: Sequence[ColumnSpec], size: int, rng: np.random.Generator) -> dict[ColumnName, np.ndarray]:
    """`size` rows to test an export on, with missing numbers and unseen categories."""

    def values(column: ColumnSpec) -> np.ndarray:
        if column.dtype == "bool":
            return rng.random(size) < 0.5
        if column.vocabulary is None:
            return np.where(rng.random(size) < 0.1, np.nan, rng.normal(column.mean, column.scale, size))
        unseen = [] if column.kinds == {"flag"} else [_UNSEEN]
        keys = rng.choice(np.array([*column.vocabulary, *unseen], object), size)
        return keys if column.dtype == "string" else keys.astype(np.int64)

    return {each.name: values(each) for each in columns}


def _lookup_table(column: ColumnSpec) -> tf.lookup.StaticHashTable:
    places = tf.lookup.KeyValueTensorInitializer(list(column.places), np.array(list(column.places.values()), np.int64))
    return tf.lookup.StaticHashTable(places, len(column.vocabulary or ()))
