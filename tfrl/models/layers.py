"""Looking inside a user's model."""

from collections.abc import Iterator

import keras

from tfrl import nests


def layers_in(layer: keras.Layer, seen: set[int] | None = None) -> Iterator[keras.Layer]:
    """A layer and all those inside it, once each. Keras lists them only for a `Model`, and only one deep."""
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
    """What a training pass may move, such as BatchNorm's vectors. A frozen kernel is too large to watch for nothing."""
    return [each for each in model.non_trainable_weights if len(each.shape) < 2 or each.shape[0] == 1]
