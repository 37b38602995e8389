"""Decides which forward passes of a loss are in training mode, and collects what their `add_loss` gives.

Keras hands `training` down from an outer layer's call to every layer inside it, and clears the added losses when the
next outer call begins. An `RLModule`'s `forward_` methods are not such calls, so this module runs them inside one.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from tfrl import nests
from tfrl.graph.compilation import call_traced
from tfrl.nests import Nest

T = TypeVar("T")


@dataclasses.dataclass
class LossContext:
    """The state of one evaluation of a loss function."""

    variables: Sequence[keras.Variable]  # Those that the loss trains.
    is_training: bool  # False if no update follows, as in `compute_td_error`.
    added: list[tf.Tensor] | None = None  # From `add_loss` in training passes. None: there has been no such pass.

    def moves(self, model: keras.Layer) -> bool:
        """Whether the loss trains any of the model's weights."""
        return not {id(each) for each in model.weights}.isdisjoint(map(id, self.variables))

    def note_training_pass(self, model: keras.Layer) -> None:
        if self.moves(model):
            self.added = [*(self.added or ()), *added_losses(model)]


_loss_context: contextvars.ContextVar[LossContext | None] = contextvars.ContextVar("fitting", default=None)
current_loss = _loss_context.get


@contextlib.contextmanager
def within(context: LossContext | None) -> Iterator[None]:
    """Makes `context` the current loss. Under None, a nested pass inherits the mode of the pass around it."""
    token = _loss_context.set(context)
    try:
        yield
    finally:
        _loss_context.reset(token)


def training_pass(model: keras.Layer, function: Callable[..., T], *args: Nest) -> T:
    """Runs any method of a model in training mode, as `model(x, training=True)` would run.

    What its layers give to `add_loss` joins the loss, and 16-bit floats come back as float32.

    Args:
        model: The model that the loss trains.
        function: What to run, such as `model.q_values`.
        *args: Its arguments.
    """
    context = current_loss()
    with within(None):
        out = call_as(model, context is None or context.is_training, function, *args)
    if context is not None:
        context.note_training_pass(model)
    return in_float32(out)


def call_as(model: keras.Layer, training: bool, function: Callable[..., T], *args: Nest) -> T:
    """Runs `function(*args)` inside an outer Keras call of `model`, with that value of `training`."""
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(call_traced(function, *args))
        except Exception as error:  # Keras would reword it as an error of `_Outer`.
            errors.append(error)

    _Outer(model, run)(tf.zeros(()), training=training)
    if errors:
        raise errors[0]
    return results[0]


class _Outer(keras.Layer):
    def __init__(self, model: keras.Layer, run: Callable[[], None]) -> None:
        super().__init__(name="pass", dtype="float32", autocast=False)
        self.model, self.run, self.built = model, run, True

    def call(self, nothing: tf.Tensor, training: bool = False) -> tf.Tensor:
        self.run()
        return nothing


def added_losses(model: keras.Layer) -> list[tf.Tensor]:
    """The last pass's `add_loss` and activity regularisers. `model.losses` ends with those of the weights."""
    losses = model.losses
    return losses[: len(losses) - sum(each.regularizer is not None for each in model.trainable_weights)]


def in_float32(out: T) -> T:
    """Casts 16-bit outputs to float32, since distributions and losses must not use mixed precision."""

    def is_half(leaf: object) -> bool:
        return isinstance(leaf, tf.Tensor) and leaf.dtype in (tf.float16, tf.bfloat16)

    if not any(map(is_half, nests.flatten(out))):
        return out
    return nests.map_leaves(lambda leaf: tf.cast(leaf, tf.float32) if is_half(leaf) else leaf, out)


class InferenceOnly:
    """Wraps a plain Keras model and ignores `training=True`, for a loss that is evaluated but not trained on."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        return self._model(*args, **(kwargs | {"training": False} if "training" in kwargs else kwargs))

    def __getattr__(self, name: str) -> Nest:
        return getattr(self._model, name)
