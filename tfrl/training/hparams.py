"""A run's settings, as the event that TensorBoard's HParams dashboard reads."""

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from tfrl.config import Config
from tfrl.errors import printable

_MOST_ITEMS = 50  # A longer list or dict is data, not a setting.
_LARGEST_EXACT = 2**53  # TensorBoard holds every number as a float.


def hparams_event(algorithm: str, config: Config) -> bytes:
    """A serialised `Event` with the name of the `algorithm` and the fields of its `config`.

    Logs are shared widely, so it has no address, and no text from `env_config`, which may be a password.
    """
    from tensorboard.plugins.hparams import api as hp  # Only a run with a `log_dir` waits for it.

    names = [name for name in config.options if name != "ray_address"]
    fields = [pair for name in names for pair in _scalars(name, config[name], takes_text=name != "env_config")]
    # With no trial id, the dashboard names a run after its folder.
    summary = hp.hparams_pb(dict(fields) | {"algorithm": algorithm}, trial_id="")
    event = tf.compat.v1.Event(wall_time=time.time())
    event.summary.ParseFromString(summary.SerializeToString())  # TensorBoard has a class of its own for it.
    return event.SerializeToString()


def _scalars(name: str, value: object, takes_text: bool) -> Iterator[tuple[str, bool | float | str]]:
    """The dashboard takes flags, finite numbers and text. A dict's keys join its name, and all else becomes text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
        for key, each in value.items():
            yield from _scalars(f"{name}.{key}", each, takes_text)
    elif isinstance(value, int | float) and abs(value) <= _LARGEST_EXACT and math.isfinite(value):
        yield printable(name), value
    elif (takes_text or isinstance(value, int | float)) and "://" not in (text := _text(value)):
        yield printable(name), printable(text)


def _text(value: object) -> str:
    """Never an object's `repr`, which may be huge, or hold an address that differs in each run."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MOST_ITEMS:
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
        return "{" + ", ".join(f"{key}: {_text(each)}" for key, each in value.items()) + "}"
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__
