"""`NamedCodec`: the codec of a policy that learned from a table."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec.codec import Codec
from tfrl.codec.table_inputs import TableInputs, gather_ids
from tfrl.nests import Columns, Nest
from tfrl.spaces.named import CATEGORIES, NUMBERS, columns_of
from tfrl.tables.observations import NamedChecker, holds_indices, with_ids


def is_named(observation_space: gym_spaces.Space, action_space: gym_spaces.Space) -> bool:
    """Whether a policy with these spaces takes columns by name, or gives ids that are no whole numbers."""
    return bool(columns_of(observation_space)) or any(holds_indices(leaf) for _, leaf in spaces.leaves(action_space))


class NamedCodec(Codec):
    """Takes observations as a table, and gives actions as ids. So does its export."""

    checker_class = NamedChecker

    def use_spaces(self, observation_space: gym_spaces.Space, action_space: gym_spaces.Space) -> None:
        super().use_spaces(observation_space, action_space)
        self.inputs = TableInputs(columns) if (columns := columns_of(observation_space)) else None

    def ids_of(self, actions: Nest) -> Nest:
        return with_ids(self.action_space, actions)

    def on_raw_columns(self, endpoints: Mapping[str, Callable[..., Columns]]) -> dict[str, Callable[..., Columns]]:
        def serve(endpoint: Callable[..., Columns], obs: Nest, state: list[tf.Tensor]) -> Columns:
            outputs = endpoint(obs if self.inputs is None else self._from_cells(self.inputs.cells(obs)), state)
            if "actions" not in outputs:
                return outputs
            chosen = ((leaf, spaces.pick(outputs["actions"], path)) for path, leaf in self.action_leaves)
            named = (gather_ids(leaf.names, each) if holds_indices(leaf) else each for leaf, each in chosen)
            return outputs | {"actions": spaces.pack(self.action_space, named)}

        self.tables = [] if self.inputs is None else self.inputs.make_lookups()
        return {name: functools.partial(serve, endpoint) for name, endpoint in endpoints.items()}

    def _from_cells(self, cells: list[tf.Tensor]) -> Nest:
        """`observations.from_cells`, in ops that ONNX and LiteRT have. Only NaN differs from itself."""
        space = self.observation_space
        pairs = list(zip(columns_of(space), cells, strict=True))
        numbers = [(spec, each, tf.not_equal(each, each)) for spec, each in pairs if spec.vocabulary is None]
        filled = [tf.where(is_missing, np.float64(spec.mean), each) for spec, each, is_missing in numbers]
        filled += [tf.cast(is_missing, tf.float64) for spec, _, is_missing in numbers if spec.has_gaps]
        if isinstance(space, gym_spaces.Box):
            return tf.cast(tf.stack(filled, 1), space.dtype)
        codes = tf.cast(tf.stack([each for spec, each in pairs if spec.vocabulary is not None], 1), tf.int32)
        return {CATEGORIES: codes} | ({NUMBERS: tf.stack(filled, 1)} if filled else {})
