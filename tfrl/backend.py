"""Loading Keras and TensorFlow. tfrl traces Keras models with TensorFlow, so Keras must be on that backend."""

import contextlib
import gc
import os
from collections.abc import Iterator

from tfrl.errors import ConfigError


def require_tensorflow() -> None:
    import keras  # Importing tfrl must not load it.

    if keras.backend.backend() != "tensorflow":
        raise _refusal(keras.backend.backend())


@contextlib.contextmanager
def pausing_collection() -> Iterator[None]:
    """A tenth of TensorFlow's import goes to searching its objects for garbage, again and again."""
    if was_on := gc.isenabled():  # Otherwise another thread may be about to turn it on, and must have the last word.
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def explaining_imports() -> Iterator[None]:
    """Keras cannot even be imported on a backend that is not installed, and then blames only the missing module."""
    try:
        yield
    except ModuleNotFoundError as error:
        chosen = os.environ.get("KERAS_BACKEND") or "tensorflow"
        if chosen == "tensorflow":
            raise
        raise _refusal(chosen) from error


def _refusal(chosen: str) -> ConfigError:
    return ConfigError(
        f"Keras's backend is {chosen!r}, and tfrl needs 'tensorflow'. Set the environment variable "
        "KERAS_BACKEND=tensorflow before Keras is first imported; it overrides ~/.keras/keras.json."
    )
