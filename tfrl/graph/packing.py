"""Packs many small tensors into one: the outputs of a call, gradients, and Adam's moments.

Each op, output and variable of a compiled call has a fixed cost, far above that of a small tensor's arithmetic.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tfrl.graph.variables import VariableSlice, as_tf
from tfrl.nests import Columns, Nest

SMALL = 2**14  # Numbers. To copy a larger gradient into a vector costs more than it saves.


def side_by_side(tensors: Sequence[Nest]) -> tuple[list[Nest], Callable[[Sequence[Nest]], list[Nest]]]:
    """Concatenates the tensors that are small, dense and float32.

    Gives ([that vector, *the other tensors], a function that splits such a list into the original shapes and order).
    """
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


class JoinedAdam(keras.optimizers.Adam):
    """Keras's Adam (Kingma and Ba 2015, arXiv:1412.6980), with the moments of small variables in two vectors.

    It takes all of Keras's settings. Unless `join` builds it, it is the plain optimizer. A checkpoint holds the
    moments apart, in the order of Keras's Adam.
    """

    _joint: "_Joint | None" = None

    def join(self, variables: Sequence[keras.Variable]) -> list[keras.Variable | VariableSlice]:
        """Builds the optimizer. Gives its state in the layout of a plain Adam's `variables`, for checkpoints."""
        if self.amsgrad or any(getattr(each, "overwrite_with_gradient", False) for each in variables):
            self.build(variables)
            return self.variables
        keras.optimizers.Optimizer.build(self, variables)
        others = self.variables
        self._joint = _Joint(list(map(as_tf, variables)), self.add_variable)
        return [*others, *(part for each in variables for part in self._joint.parts[id(as_tf(each))])]

    def apply(self, grads: Sequence[tf.Tensor | None], trainable_variables: object = None) -> None:
        if self._joint is None:
            return super().apply(grads, trainable_variables)
        self._joint.expected = sum(each is not None for each in grads)
        try:
            return super().apply(grads, trainable_variables)
        finally:
            self._joint.expected, self._joint.waiting = 1, {}

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        """Collects the gradients, and steps on the last. Keras clips and decays before, and constrains after."""
        if (joint := self._joint) is None:
            return super().update_step(gradient, variable, learning_rate)
        joint.waiting[id(as_tf(variable))] = gradient
        if len(joint.waiting) < joint.expected:
            return None
        gradients, joint.waiting = joint.waiting, {}
        sizes = {}
        for group in joint.groups:
            if (dtype := group.first.dtype) not in sizes:
                number = tf.cast(self.iterations + 1, dtype)
                first, second = (1 - tf.pow(tf.cast(beta, dtype), number) for beta in (self.beta_1, self.beta_2))
                sizes[dtype] = tf.cast(learning_rate, dtype) * tf.sqrt(second) / first
            group.step(gradients, sizes[dtype], self.beta_1, self.beta_2, self.epsilon)
        return None


class _Joint:
    """The groups of a `JoinedAdam`, in a plain object so that Keras does not track them."""

    def __init__(self, variables: list[tf.Variable], add_variable: Callable[..., keras.Variable]) -> None:
        together: dict[object, list[tf.Variable]] = {}
        for each in variables:
            together.setdefault(each.dtype if each.shape.num_elements() <= SMALL else id(each), []).append(each)
        self.groups = [_Group(members, add_variable) for members in together.values()]
        self.parts = {id(each): parts for group in self.groups for each, parts in group.parts()}
        self.expected, self.waiting = 1, dict[int, tf.Tensor]()


class _Group:
    """Variables of one dtype, and their moments as two vectors. A lone variable has moments of its own shape."""

    def __init__(self, members: list[tf.Variable], add_variable: Callable[..., keras.Variable]) -> None:
        self._members, self._sizes = members, [math.prod(each.shape) for each in members]
        shape = tuple(members[0].shape) if len(members) == 1 else (sum(self._sizes),)
        self.first, self.second = (
            as_tf(add_variable(shape, dtype=members[0].dtype.name, name=name)) for name in ("momentum", "velocity")
        )

    def parts(self) -> list[tuple[tf.Variable, list[VariableSlice | tf.Variable]]]:
        if len(self._members) == 1:
            return [(self._members[0], [self.first, self.second])]
        starts = itertools.accumulate([0, *self._sizes])
        return [
            (each, [VariableSlice(moment, start, each.shape) for moment in (self.first, self.second)])
            for each, start in zip(self._members, starts, strict=False)
        ]

    def step(self, gradients: dict[int, tf.Tensor], size: tf.Tensor, beta_1: float, beta_2: float, eps: float) -> None:
        moves = [id(each) in gradients for each in self._members]
        if not any(moves):
            return
        found = [
            tf.cast(tf.convert_to_tensor(gradients[id(each)]), each.dtype) if is_given else tf.zeros_like(each)
            for each, is_given in zip(self._members, moves, strict=True)
        ]
        is_lone = len(found) == 1
        gradient = found[0] if is_lone else tf.concat([tf.reshape(each, [-1]) for each in found], 0)
        # The moments of a variable that has no gradient, as when it is frozen, stay as they are.
        live = 1 if all(moves) else tf.cast(tf.repeat(moves, self._sizes), gradient.dtype)
        first = self.first.assign_add((gradient - self.first) * ((1 - beta_1) * live))
        second = self.second.assign_add((tf.square(gradient) - self.second) * ((1 - beta_2) * live))
        change = first * size / (tf.sqrt(second) + eps)
        changes = [change] if is_lone else tf.split(change, self._sizes)
        for variable, each in itertools.compress(zip(self._members, changes, strict=True), moves):
            variable.assign_sub(tf.reshape(each, variable.shape), read_value=False)
