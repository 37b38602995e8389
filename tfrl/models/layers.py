"""Finds layers, statistics and lookup tables inside a user's Keras model, and adapts its layers for export."""

import contextlib
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfrl import nests

_USUAL_OP = keras.layers.Conv2D.convolution_op


def layers_in(layer: keras.Layer, seen: set[int] | None = None) -> Iterator[keras.Layer]:
    """A layer and all those inside it, once each. Keras lists them only for a `Model`, and only one level deep."""
    seen = set() if seen is None else seen
    if id(layer) not in seen:
        seen.add(id(layer))
        yield layer
        for held in list(vars(layer).values()):
            for each in held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else [held]:
                for inner in nests.flatten(each) if isinstance(each, list | tuple) else [each]:
                    if isinstance(inner, keras.Layer):
                        yield from layers_in(inner, seen)


def channels_first_convolutions(model: keras.Layer) -> list[keras.Layer]:
    layers = keras.layers.Conv2D | keras.layers.DepthwiseConv2D | keras.layers.SeparableConv2D
    return [each for each in layers_in(model) if isinstance(each, layers) and each.data_format == "channels_first"]


def statistics_of(model: keras.Layer) -> list[keras.Variable]:
    """The non-trainable vectors that a training pass may update, such as BatchNorm's. Frozen kernels are left out."""
    return [each for each in model.non_trainable_weights if len(each.shape) < 2 or each.shape[0] == 1]


def cudnn_layers(model: keras.Layer) -> list[keras.Layer]:
    """The recurrent layers for which Keras takes an op of cuDNN's wherever it sees a GPU."""
    return [each for each in layers_in(model) if getattr(each, "use_cudnn", False)]


@contextlib.contextmanager
def portable_layers(model: keras.Layer) -> Iterator[None]:
    """Inside, the model's grouped and `channels_first` convolutions and its recurrent layers use plain ops.

    Keras runs the former under XLA and the latter on a GPU, and an export must need neither.
    """
    kinds = keras.layers.Conv1D | keras.layers.Conv2D | keras.layers.Conv3D
    own = [each for each in layers_in(model) if isinstance(each, kinds) and type(each).convolution_op is _USUAL_OP]
    changed = [each for each in own if each.data_format == "channels_first" or each.groups > 1]
    recurrent = [(each, each.use_cudnn) for each in cudnn_layers(model)]
    try:
        for layer, _ in recurrent:
            layer.use_cudnn = False
        for layer in changed:
            layer.convolution_op = functools.partial(_plain_convolution, layer)
        yield
    finally:
        for layer, setting in recurrent:
            layer.use_cudnn = setting
        for layer in changed:
            del layer.convolution_op


def _plain_convolution(layer: keras.layers.Conv2D, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    is_first, rank = layer.data_format == "channels_first", inputs.shape.rank
    inputs = tf.transpose(inputs, [0, *range(2, rank), 1]) if is_first else inputs
    groups = zip(tf.split(inputs, layer.groups, -1), tf.split(kernel, layer.groups, -1), strict=True)
    settings = layer.strides, layer.padding, "channels_last", layer.dilation_rate
    outputs = tf.concat([keras.ops.conv(*group, *settings) for group in groups], -1)
    return tf.transpose(outputs, [0, rank - 1, *range(1, rank - 1)]) if is_first else outputs


def tables_in(model: keras.Layer) -> list[tf.saved_model.experimental.TrackableResource]:
    """The lookup tables that a model's layers hold, such as the vocabulary of an `IntegerLookup`."""
    held = [each for layer in layers_in(model) for each in vars(layer).values()]
    return [each for each in held if isinstance(each, tf.saved_model.experimental.TrackableResource)]
