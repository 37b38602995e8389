"""Writes a SavedModel's folder, with the warm-up requests for TensorFlow Serving.

The folder may hold a user's files too. Only the files that tfrl wrote are ever replaced or removed.
"""

import contextlib
import hashlib
import re
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrl.errors import CheckpointError
from tfrl.export import signatures
from tfrl.export.checking import answered_observations, check_against, first_inputs, in_tensorflow
from tfrl.export.signatures import Servable
from tfrl.storage import atomic
from tfrl.storage.paths import AnyPath, read_bytes

GRAPH = "saved_model.pb"
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
# Every export has these two signatures, and this output. A protocol buffer puts a tag and the length before a key.
_MARKS = [b"\n" + bytes([len(key)]) + key for key in (b"serving_default", b"explore", b"actions")]
_PLACEHOLDER = ".tfrl-export"  # Where an export was removed and other files stay, it lets the next one in.
_VARIABLES = re.compile(r"variables\.(index|data-\d{5}-of-\d{5})")

# Field numbers in the server's messages. Its Python package pins a TensorFlow of its own, so it is no dependency.
_LOG_METADATA, _LOG_PREDICT = 1, 6  # PredictionLog
_METADATA_SPEC = 1  # LogMetadata
_PREDICT_REQUEST = 1  # PredictLog
_REQUEST_SPEC, _REQUEST_INPUTS = 1, 2  # PredictRequest
_SPEC_NAME, _SPEC_SIGNATURE = 1, 3  # ModelSpec
_ENTRY_KEY, _ENTRY_VALUE = 1, 2  # An entry of any map


def write(servable: Servable, folder: AnyPath) -> None:
    """Writes `servable` to `folder`, once a draft has been loaded and has matched the live policy."""
    check_replaceable(folder)
    functions = signatures.all_signatures(servable)
    with tempfile.TemporaryDirectory(prefix="tfrl-export-", ignore_cleanup_errors=True) as draft:
        try:
            signatures.save(functions, draft, [*servable.tables, *servable.codec.tables])
            loaded = tf.saved_model.load(draft)
            by_row = in_tensorflow(loaded.signatures[signatures.DEFAULT + signatures.BY_ROW])
            examples = answered_observations(servable, by_row)
            check_against(servable, examples, in_tensorflow(loaded.signatures[signatures.DEFAULT]), "TensorFlow")
            if not (folder / WARMUP_FILE).exists() or _is_own_warmup(folder / WARMUP_FILE):
                _write_warmup(servable, first_inputs(servable, examples, 1), Path(draft, WARMUP_FILE))
        except tf.errors.OpError as error:  # TensorFlow's word for a full disk, among other things.
            raise atomic.WriteError(f"Could not write {folder}: {error.message}") from error
        atomic.replace_files(Path(draft), folder, GRAPH, _own_files)


def holds_export(folder: AnyPath) -> bool:
    """Whether `folder` holds a SavedModel that tfrl wrote."""
    if not (folder / GRAPH).is_file():
        return False
    graph = read_bytes(folder / GRAPH)
    return all(mark in graph for mark in _MARKS)


def check_replaceable(folder: AnyPath) -> None:
    """Raises unless `folder` is free, empty, or holds an earlier export."""
    if not folder.exists():
        return
    is_free = folder.is_dir() and (not any(folder.iterdir()) or (folder / _PLACEHOLDER).exists())
    # What a killed export left beside the folder says nothing of a whole model that is in it now.
    is_own = holds_export if (folder / GRAPH).exists() else atomic.is_unfinished
    if is_free or (folder.is_dir() and is_own(folder)):
        return
    raise CheckpointError(f"{folder} exists and is not a SavedModel from tfrl, so it is left alone. Export elsewhere.")


def _own_files(folder: AnyPath) -> set[str]:
    names = {name for name in (GRAPH, "fingerprint.pb", _PLACEHOLDER) if (folder / name).exists()}
    if (folder / "variables").is_dir():
        names |= {f"variables/{f.name}" for f in (folder / "variables").iterdir() if _VARIABLES.fullmatch(f.name)}
    if (folder / WARMUP_FILE).exists() and _is_own_warmup(folder / WARMUP_FILE):
        names.add(WARMUP_FILE)
    return names


def remove(folder: AnyPath) -> None:
    """Removes an export's own files, and the folders that this leaves empty."""
    names = _own_files(folder)
    for name in sorted(names, key=lambda name: name != GRAPH):
        (folder / name).unlink(missing_ok=True)
    for each in (folder / "variables", folder / "assets", (folder / WARMUP_FILE).parent, folder):
        with contextlib.suppress(OSError):
            each.rmdir()
    if folder.exists():
        atomic.replace_file(folder / _PLACEHOLDER, b"")


def _write_warmup(servable: Servable, inputs: dict[str, np.ndarray], file: Path) -> None:
    """Writes a request with these `inputs` for each signature that takes observations.

    `initial_state` gets none. A server that batches refuses its scalar, and a failed warm-up fails the load.
    """
    names = [name + ending for ending in ("", signatures.BY_ROW) for name in signatures.served_names(servable)]
    file.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(file)) as writer:
        for record in _with_checksum([_prediction_log(name, inputs) for name in names]):
            writer.write(record)


def _is_own_warmup(file: AnyPath) -> bool:
    """Whether a file of warm-up requests is exactly as tfrl wrote it."""
    with tempfile.TemporaryDirectory(prefix="tfrl-export-") as scratch:
        # From a copy, so that a store's passing error is an error, and does not make the file seem a user's.
        atomic.copy(file, copy := Path(scratch, file.name))
        try:
            records = list(tf.data.TFRecordDataset(str(copy)).as_numpy_iterator())
        except tf.errors.OpError:
            return False
    return bool(records) and records == _with_checksum([record[: -len(_checksum([]))] for record in records])


def _prediction_log(signature: str, inputs: dict[str, np.ndarray]) -> bytes:
    request = _field(_REQUEST_SPEC, _field(_SPEC_SIGNATURE, signature.encode()))
    for name, value in inputs.items():
        tensor = tf.make_tensor_proto(value).SerializeToString()
        request += _field(_REQUEST_INPUTS, _field(_ENTRY_KEY, name.encode()) + _field(_ENTRY_VALUE, tensor))
    return _field(_LOG_PREDICT, _field(_PREDICT_REQUEST, request))


def _with_checksum(logs: list[bytes]) -> list[bytes]:
    checksum = _checksum(logs)
    return [log + checksum for log in logs]


def _checksum(logs: list[bytes]) -> bytes:
    """A digest of all the requests, as metadata that the server ignores. It tells whether a user has edited them."""
    name = f"tfrl-warmup-{hashlib.sha256(b''.join(logs)).hexdigest()}"
    return _field(_LOG_METADATA, _field(_METADATA_SPEC, _field(_SPEC_NAME, name.encode())))


def _field(number: int, content: bytes) -> bytes:
    """A string or a message as a field of a protocol buffer: its tag, its length in base 128, and itself."""
    head, rest = [number << 3 | 2], len(content)
    while rest >= 128:
        head.append(128 | rest % 128)
        rest //= 128
    return bytes([*head, rest]) + content
