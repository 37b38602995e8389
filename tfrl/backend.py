"""Loading Keras and TensorFlow. tfrl traces Keras models with TensorFlow, so Keras must be on that backend."""

import contextlib
import gc
import importlib
import logging
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator

from tfrl.errors import ConfigError

# A line of the native log at the level of an error. TensorFlow 2.19 starts some with a date.
_NATIVE_ERROR = re.compile(r"^(?:[EF]\d{4}|[\d :.-]+ [EF]) .*", re.MULTILINE)
# TensorFlow 2.19 links its CUDA libraries twice; and to have no NVIDIA driver, or no device, is no fault.
_HARMLESS = re.compile(r"Unable to register cu\w+ factory|cuInit.*(\(303\)|CUDA_ERROR_NO_DEVICE)")
_MANY_OBJECTS = 100_000


def require_tensorflow() -> None:
    """Raises ConfigError if Keras is on another backend."""
    import keras  # Importing tfrl must not load it.

    if keras.backend.backend() != "tensorflow":
        raise _wrong_backend(keras.backend.backend())


def load_tensorflow() -> None:
    """Imports TensorFlow for the command line: quietly, and with settings that hold for the whole process."""
    if "tensorflow" in sys.modules:  # Then the process belongs to another program, and so do those settings.
        return
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if platform.machine() in ("x86_64", "AMD64"):  # TensorFlow itself turns it on only for some of Intel's CPUs.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    is_quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2") != "0" and sys.stderr is not None
    if is_quiet:
        for name in ("tensorflow", "absl"):  # A filter, since these set their own levels.
            logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # Its errors end in one of tfrl's.
    with _showing_only_errors() if is_quiet else contextlib.nullcontext(), pausing_collection():
        importlib.import_module("tensorflow").config.list_physical_devices()  # The search for GPUs logs too.
        gc.freeze()


def device_scope(name: str | None) -> contextlib.AbstractContextManager[object]:
    """The scope for the command line's `--device`. `tf.device` itself would take the CPU for a GPU that is missing."""
    if name is None:
        return contextlib.nullcontext()
    load_tensorflow()
    import tensorflow as tf

    known = [each.name.removeprefix("/device:") for each in tf.config.list_logical_devices()]
    if (wanted := name.upper() if ":" in name else f"{name.upper()}:0") not in known:
        raise ConfigError(f"--device is {name}, but TensorFlow sees only {', '.join(known)}.")
    return tf.device(wanted)


@contextlib.contextmanager
def _showing_only_errors() -> Iterator[None]:
    """Redirects file descriptor 2, to which native code writes before it reads TF_CPP_MIN_LOG_LEVEL."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            for line in _NATIVE_ERROR.findall(log.read()):
                if not _HARMLESS.search(line):
                    print(line, file=sys.stderr)


@contextlib.contextmanager
def pausing_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would take a tenth of the time of TensorFlow's import."""
    if was_on := gc.isenabled():  # Otherwise another thread may be about to turn it on, and must have the last word.
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            # This makes an import's objects old at once. As young ones, the collector would search them all twice.
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextlib.contextmanager
def explaining_imports() -> Iterator[None]:
    """Names the Keras backend as the cause where an import fails because that backend is not installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        chosen = os.environ.get("KERAS_BACKEND") or "tensorflow"
        if chosen == "tensorflow":
            raise
        raise _wrong_backend(chosen) from error


def _wrong_backend(chosen: str) -> ConfigError:
    return ConfigError(
        f"Keras's backend is {chosen!r}, and tfrl needs 'tensorflow'. Set the environment variable "
        "KERAS_BACKEND=tensorflow before Keras is first imported; it overrides ~/.keras/keras.json."
    )
