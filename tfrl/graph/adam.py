"""Adam (Kingma and Ba 2015, arXiv:1412.6980) with the moments of all small variables in two vectors.

A compiled call pays for each variable that it takes, and a step for each op, far more than for a small one's numbers.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfrl.graph.packing import SMALL
from tfrl.graph.variables import Part, as_tf


class JoinedAdam(keras.optimizers.Adam):
    """Keras's Adam, with all its settings. It keeps its moments otherwise only if `join` builds it."""

    _joint: "_Joint | None" = None

    def join(self, variables: Sequence[keras.Variable]) -> list[keras.Variable | Part]:
        """Builds it. Gives what `variables` would be for a plain Adam, which is how checkpoints hold them."""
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
        """Keras clips and decays before its calls of this, and constrains and averages after. The last one steps."""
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
    """A plain object, so that Keras tracks nothing of it."""

    def __init__(self, variables: list[tf.Variable], add_variable: Callable[..., keras.Variable]) -> None:
        together: dict[object, list[tf.Variable]] = {}
        for each in variables:
            together.setdefault(each.dtype if each.shape.num_elements() <= SMALL else id(each), []).append(each)
        self.groups = [_Group(members, add_variable) for members in together.values()]
        self.parts = {id(each): parts for group in self.groups for each, parts in group.parts()}
        self.expected, self.waiting = 1, dict[int, tf.Tensor]()


class _Group:
    """Variables of one dtype, and their moments: [all their numbers], or in its own shape for a lone one."""

    def __init__(self, members: list[tf.Variable], add_variable: Callable[..., keras.Variable]) -> None:
        self._members, self._sizes = members, [math.prod(each.shape) for each in members]
        shape = tuple(members[0].shape) if len(members) == 1 else (sum(self._sizes),)
        self.first, self.second = (
            as_tf(add_variable(shape, dtype=members[0].dtype.name, name=name)) for name in ("momentum", "velocity")
        )

    def parts(self) -> list[tuple[tf.Variable, list[Part | tf.Variable]]]:
        if len(self._members) == 1:
            return [(self._members[0], [self.first, self.second])]
        starts = itertools.accumulate([0, *self._sizes])
        return [
            (each, [Part(moment, start, each.shape) for moment in (self.first, self.second)])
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
