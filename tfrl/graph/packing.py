"""Many small tensors as one, since each output of a compiled call costs time, and so does each op."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tfrl.nests import Columns, Nest

SMALL = 2**14  # Numbers. To copy a larger gradient into a vector costs more than it saves.


def side_by_side(tensors: Sequence[Nest]) -> tuple[list[Nest], Callable[[Sequence[Nest]], list[Nest]]]:
    """(one vector of those that are small, dense and float32, and then the others; what undoes that)."""
    sizes = {
        index: each.shape.num_elements()
        for index, each in enumerate(tensors)
        if isinstance(each, tf.Tensor) and each.dtype == tf.float32 and 0 < (each.shape.num_elements() or 0) <= SMALL
    }
    if len(sizes) < 2:
        return list(tensors), list

    def apart(joined: Sequence[Nest]) -> list[Nest]:
        # Keras refuses gradients of which some belong to a branch's graph, and some to the one around it.
        small, others = iter(tf.split(joined[0], list(sizes.values()))), map(tf.identity, joined[1:])
        return [tf.reshape(next(small), each.shape) if i in sizes else next(others) for i, each in enumerate(tensors)]

    vector = tf.concat([tf.reshape(tensors[index], [-1]) for index in sizes], 0)
    return [vector, *(each for index, each in enumerate(tensors) if index not in sizes)], apart


def pack(columns: Mapping[str, Nest], lead: int) -> Columns:
    """Joins the float32 tensors of fixed shape along one last axis, after their `lead` leading ones.

    Names and shapes travel as JSON, in the key of the joined tensor.
    """
    plain = {
        name: column
        for name, column in columns.items()
        if tf.is_tensor(column) and column.dtype == tf.float32 and column.shape.is_fully_defined()
    }
    key = json.dumps([(name, column.shape[lead:].as_list()) for name, column in plain.items()])
    parts = [tf.reshape(column, [*column.shape[:lead], -1]) for column in plain.values()]
    rest = {name: column for name, column in columns.items() if name not in plain}
    return {"joined": {key: tf.concat(parts, -1)} if plain else {}, "rest": rest}


def unpack(packed: Columns) -> Columns:
    """Undoes `pack` on arrays, which may have gained leading axes since."""
    columns = {}
    for key, values in packed["joined"].items():
        for name, place, shape in _places(key):
            part = values[..., place]
            columns[name] = part.reshape(*values.shape[:-1], *shape) if len(shape) > 1 else part
    return columns | packed["rest"]


@functools.lru_cache(maxsize=256)
def _places(key: str) -> list[tuple[str, int | slice, list[int]]]:
    places, start = [], 0
    for name, shape in json.loads(key):
        end = start + math.prod(shape)
        places.append((name, slice(start, end) if shape else start, shape))
        start = end
    return places
