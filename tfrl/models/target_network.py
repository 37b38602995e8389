"""A target network with weights of its own for the layers that it shares with the model."""

import keras
import numpy as np
import tensorflow as tf

from tfrl.nests import Nest


class TargetModel:
    """Stands for a layer, or for one of its methods, with `copies` in place of some of its variables.

    Layers that were made outside `make_model` are in both networks, and Keras cannot clone a layer of every kind.
    """

    def __init__(self, original: Nest, copies: list[tuple[keras.Variable, keras.Variable]]) -> None:
        self._original, self._copies = original, copies

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        with keras.StatelessScope([(shared, own.value) for shared, own in self._copies]):
            return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> Nest:
        return self._redirected(getattr(self._original, name))

    def set_weights(self, weights: list[np.ndarray]) -> None:
        for variable, value in zip(self.weights, weights, strict=True):
            variable.assign(value)

    def _redirected(self, value: Nest) -> Nest:
        if isinstance(value, keras.Variable):
            return next((own for shared, own in self._copies if shared is value), value)
        if isinstance(value, list):
            return [self._redirected(each) for each in value]
        return TargetModel(value, self._copies) if callable(value) else value


def with_own_weights(model: keras.Model, target: keras.Model) -> keras.Model:
    """`target`, with no weight that learning could move in `model`. What is frozen may stay shared."""
    theirs = {id(each) for each in model.weights}
    shared = [each for each in target.weights if id(each) in theirs]
    if not any(each.trainable for each in shared):
        return target
    copies = [keras.Variable(tf.identity(each.value), dtype=each.dtype, trainable=each.trainable) for each in shared]
    return TargetModel(target, list(zip(shared, copies, strict=True)))
