"""The state of a Keras model that is in none of its variables, and the global settings that it was made under."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tfrl.models.layers import layers_in

PREFIX = "layers/"
_TRAINABLE = f"{PREFIX}trainable"
_Lookup = keras.layers.StringLookup | keras.layers.IntegerLookup  # A `TextVectorization` holds one.


class KerasSettings(NamedTuple):
    """The global settings that decide what a `make_model` makes."""

    floatx: str
    dtype_policy: str
    image_data_format: str

    @classmethod
    def current(cls) -> Self:
        return cls(keras.config.floatx(), keras.config.dtype_policy().name, keras.config.image_data_format())

    def apply(self) -> None:
        keras.config.set_floatx(self.floatx)
        keras.config.set_dtype_policy(self.dtype_policy)
        keras.config.set_image_data_format(self.image_data_format)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            if (before := self.current()) != self:
                restore.callback(before.apply)
                self.apply()
            yield


_flags_when_made = contextvars.ContextVar("flags_when_made", default="")


@contextlib.contextmanager
def made_as(flags: str) -> Iterator[None]:
    """Inside, `flags_of_new` thaws a model as it was when the saved policy was built."""
    token = _flags_when_made.set(flags)
    try:
        yield
    finally:
        _flags_when_made.reset(token)


def flags_of_new(model: keras.Layer) -> str:
    """A 1 for each trainable weight of what `make_model` gave, and otherwise a 0.

    A layer that was made outside `make_model` may have been frozen since, and would then get no optimizer.
    """
    saved = _flags_when_made.get()
    if len(saved) == len(model.weights):
        _set_flags(model, {id(each): flag == "1" for each, flag in zip(model.weights, saved, strict=True)})
    return "".join(str(int(each.trainable)) for each in model.weights)


def _set_flags(model: keras.Layer, flags: Mapping[int, bool]) -> None:
    # A layer's own flag counts too, as for BatchNorm's mode. Setting it sets those inside, which come later.
    for layer in layers_in(model):
        if any(each.trainable != flags.get(id(each), each.trainable) for each in layer.weights):
            layer.trainable = any(flags.get(id(each)) for each in layer.weights)
    for each in model.weights:
        each.trainable = flags[id(each)]


class _Entry(NamedTuple):
    read: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], object]
    is_constant: bool = True  # A trace holds its value.


class LayerState:
    """Vocabularies, bin boundaries, given means, bare `tf.Variable`s, and which layers are frozen.

    `make_model` runs anew in each process, and may make these otherwise: from today's data, or in the order of a set.

    Args:
        models: The policy's model, and then any others that it holds.
        known: The `id` of each variable that is saved already, and of any layer that must be left alone.
    """

    def __init__(self, models: Iterable[keras.Layer] = (), known: Iterable[int] = ()) -> None:
        self._models, known = list(models), set(known)
        seen = set(known)
        self._layers = [layer for model in self._models for layer in layers_in(model, seen)]
        self._weights = list({id(each): each for layer in self._layers for each in layer.weights}.values())
        self._first_flags = self._flags()
        bare = {id(each): each for layer in self._layers for each in _bare_variables(layer) if id(each) not in known}
        self.variables = list(bare.values())
        found = [each for layer in self._layers for each in _constants(layer)]
        found += [("variable", _Entry(each.numpy, each.assign, is_constant=False)) for each in self.variables]
        # By position, since Keras's names vary between runs.
        self._entries = {f"{PREFIX}{index}/{name}": entry for index, (name, entry) in enumerate(found)}

    def _flags(self) -> list[bool]:
        return [each.trainable for each in self._weights]

    def read(self, with_flags: bool) -> dict[str, np.ndarray]:
        """Gives the state. Which weights are trainable is in it only if that has changed since the policy was built."""
        state = {name: np.array(entry.read()) for name, entry in self._entries.items()}
        return state | (
            {_TRAINABLE: np.array(self._flags())} if with_flags and self._flags() != self._first_flags else {}
        )

    def write(self, state: Mapping[str, np.ndarray]) -> bool:
        """Takes what `read` gave, once the variables are set. Says whether earlier traces are now out of date."""
        is_stale = False
        for name, entry in self._entries.items():
            if name in state and not np.array_equal(entry.read(), state[name]):
                entry.write(state[name])
                is_stale |= entry.is_constant
        for layer in self._layers:
            if isinstance(layer, keras.layers.Normalization) and layer.weights:  # Adapted: it copies its variables.
                before = np.array([layer.mean, layer.variance])
                layer.finalize_state()
                is_stale |= not np.array_equal(before, [layer.mean, layer.variance])
        if len(state.get(_TRAINABLE, ())) == len(self._weights) > 0:
            for model in self._models:
                _set_flags(model, dict(zip(map(id, self._weights), state[_TRAINABLE].tolist(), strict=True)))
        return is_stale

    def misfit(self, state: Mapping[str, np.ndarray]) -> str:
        """A sentence on the first vocabulary or the like whose size has changed, which changes shapes after it."""
        for name, entry in self._entries.items():
            size = np.size(entry.read())
            if name in state and size != state[name].size:
                what = name.rpartition("/")[2].replace("_", " ")
                return f" A layer's {what} had {state[name].size:,} entries, and make_model now gives it {size:,}."
        return ""


def _bare_variables(layer: keras.Layer) -> Iterator[tf.Variable]:
    for held in () if isinstance(layer, _Lookup) else list(vars(layer).values()):
        for each in held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else [held]:
            if isinstance(each, tf.Variable):
                yield each
            elif isinstance(each, tf.random.Generator):
                yield each.state


def _constants(layer: keras.Layer) -> Iterator[tuple[str, _Entry]]:
    def attribute(name: str, convert: Callable[[np.ndarray], object]) -> tuple[str, _Entry]:
        return name, _Entry(lambda: np.asarray(getattr(layer, name)), lambda new: setattr(layer, name, convert(new)))

    if isinstance(layer, _Lookup):
        yield from _vocabulary(layer)
    elif isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
        yield attribute("bin_boundaries", np.ndarray.tolist)
    elif isinstance(layer, keras.layers.Normalization) and layer.built and not layer.weights:
        yield from (attribute(name, lambda new: tf.cast(new, layer.compute_dtype)) for name in ("mean", "variance"))


def _vocabulary(layer: keras.layers.StringLookup) -> Iterator[tuple[str, _Entry]]:
    last: list[tuple[object, np.ndarray]] = []  # Listing a large table is slow, and runners sync often.

    def tokens() -> np.ndarray:
        if not last or last[0][0] is not layer.lookup_table:
            last[:] = [(layer.lookup_table, np.array(layer.get_vocabulary(include_special_tokens=False)))]
        return last[0][1]

    def set_weights(weights: np.ndarray) -> None:
        layer.set_vocabulary(layer.get_vocabulary(), weights[: layer.vocabulary_size()])

    has_weights = layer.output_mode == "tf_idf"
    yield (
        "vocabulary",
        _Entry(tokens, lambda new: layer.set_vocabulary(new.tolist(), np.ones(len(new)) if has_weights else None)),
    )
    if has_weights:
        yield "idf_weights", _Entry(lambda: layer.idf_weights.numpy(), set_weights)
