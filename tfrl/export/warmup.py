"""The requests that TensorFlow Serving runs before it takes traffic, so that no caller waits for a first run."""

import hashlib
import os

import numpy as np
import tensorflow as tf

from tfrl.export import signatures
from tfrl.export.checking import made_up_observations
from tfrl.export.signatures import Servable

# Where the server looks, inside a SavedModel's folder.
FILE = "assets.extra/tf_serving_warmup_requests"

# Field numbers in the server's messages. Its Python package pins a TensorFlow of its own, so it is no dependency.
_LOG_METADATA, _LOG_PREDICT = 1, 6  # PredictionLog
_METADATA_SPEC = 1  # LogMetadata
_PREDICT_REQUEST = 1  # PredictLog
_REQUEST_SPEC, _REQUEST_INPUTS = 1, 2  # PredictRequest
_SPEC_NAME, _SPEC_SIGNATURE = 1, 3  # ModelSpec
_ENTRY_KEY, _ENTRY_VALUE = 1, 2  # An entry of any map


def write(servable: Servable, folder: str) -> None:
    """Writes `FILE` in `folder`: a request of one row for each signature that takes observations.

    `initial_state` gets none. A server that batches refuses its scalar, and a failed warm-up fails the load.
    """
    obs = servable.codec.as_inputs(made_up_observations(servable, 1, np.random.default_rng(0)))
    inputs = signatures.named_leaves({"obs": obs, "state_in": [part[None] for part in servable.initial_state]})
    file = f"{folder}/{FILE}"
    tf.io.gfile.makedirs(os.path.dirname(file))
    with tf.io.TFRecordWriter(file) as writer:
        for record in _sealed([_prediction_log(name, inputs) for name in servable.endpoints]):
            writer.write(record)


def is_users(folder: str) -> bool:
    """Whether `folder` has a `FILE` that is not exactly as `write` left it. Such a one must be kept."""
    file = f"{folder}/{FILE}"
    if not tf.io.gfile.exists(file):
        return False
    try:
        records = list(tf.data.TFRecordDataset(file).as_numpy_iterator())
    except tf.errors.OpError:
        return True
    return not records or records != _sealed([record[: -len(_seal([]))] for record in records])


def _prediction_log(signature: str, inputs: dict[str, np.ndarray]) -> bytes:
    request = _field(_REQUEST_SPEC, _field(_SPEC_SIGNATURE, signature.encode()))
    for name, value in inputs.items():
        tensor = tf.make_tensor_proto(value).SerializeToString()
        request += _field(_REQUEST_INPUTS, _field(_ENTRY_KEY, name.encode()) + _field(_ENTRY_VALUE, tensor))
    return _field(_LOG_PREDICT, _field(_PREDICT_REQUEST, request))


def _sealed(logs: list[bytes]) -> list[bytes]:
    seal = _seal(logs)
    return [log + seal for log in logs]


def _seal(logs: list[bytes]) -> bytes:
    """Metadata, which the server ignores. It holds a digest of all the requests, so any edit makes them the user's."""
    name = f"tfrl-warmup-{hashlib.sha256(b''.join(logs)).hexdigest()}"
    return _field(_LOG_METADATA, _field(_METADATA_SPEC, _field(_SPEC_NAME, name.encode())))


def _field(number: int, content: bytes) -> bytes:
    """A string or a message as a field of a protocol buffer: its tag, its length in base 128, and itself."""
    head, rest = [number << 3 | 2], len(content)
    while rest >= 128:
        head.append(128 | rest % 128)
        rest //= 128
    return bytes([*head, rest]) + content
