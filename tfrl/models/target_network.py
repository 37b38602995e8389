"""Gives a target network its own weights for the layers that it shares with the online model."""

import keras
import numpy as np
import tensorflow as tf

from tfrl.nests import Nest


class TargetModel:
    """A proxy for a model, or for one of its layers or methods, that runs with copies of some variables.

    Layers that were made outside `make_model` are in both networks, and Keras cannot clone a layer of every kind.

    Args:
        original: What the proxy calls.
        copies: Pairs of (a shared variable, the target's copy of it).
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
    """`target`, or a proxy for it, that shares no trainable weight with `model`. Frozen layers may stay shared."""
    theirs = {id(each) for each in model.weights}
    shared = [each for each in target.weights if id(each) in theirs]
    if not any(each.trainable for each in shared):
        return target
    copies = [keras.Variable(tf.identity(each.value), dtype=each.dtype, trainable=each.trainable) for each in shared]
    return TargetModel(target, list(zip(shared, copies, strict=True)))
