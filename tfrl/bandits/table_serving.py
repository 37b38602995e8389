"""The two ends of an export from `from_logs`: raw columns to cells, and arms to ids, in TensorFlow's own ops."""

import numpy as np
import tensorflow as tf

from tfrl.bandits.columns import Column
from tfrl.bandits.table import Table
from tfrl.bandits.table_codec import CELLS
from tfrl.export.signatures import Endpoint
from tfrl.nests import Columns, Nest


class RawColumns:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.lookups = {each.name: _lookup(each.vocabulary) for each in table.columns if each.vocabulary}

    def around(self, endpoint: Endpoint) -> Endpoint:
        def serve(obs: Nest, state: list[tf.Tensor]) -> Columns:
            cells = [self._cells(column, obs[key]) for key, column in self._table.inputs.items()]
            outputs = endpoint({CELLS: tf.stack(cells, 1)}, state)
            if "actions" not in outputs:
                return outputs
            names, arms = self._table.names, outputs["actions"]
            return outputs | {
                "actions": tf.gather(tf.constant(names), tf.where(arms < 0, len(names) - 1 + 0 * arms, arms))
            }

        return serve

    def _cells(self, column: Column, values: tf.Tensor) -> tf.Tensor:
        if column.vocabulary is None:
            return tf.cast(values, tf.float64)
        if not column.vocabulary:
            return tf.zeros(tf.shape(values), tf.float64)
        if column.dtype != "string":
            values = tf.where(values, "True", "False") if column.dtype == "bool" else tf.strings.as_string(values)
        return tf.cast(self.lookups[column.name].lookup(values), tf.float64)


def _lookup(vocabulary: list[str]) -> tf.lookup.StaticHashTable:
    places = tf.lookup.KeyValueTensorInitializer(vocabulary, np.arange(len(vocabulary), dtype=np.int64))
    return tf.lookup.StaticHashTable(places, len(vocabulary))
