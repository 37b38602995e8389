"""Writes a policy for serving. Nothing reaches its path until its own runtime has matched the live policy."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import tensorflow as tf

from tfrl.errors import CheckpointError, ConfigError, TfrlError, suggest
from tfrl.export import edge, place, signatures, warmup
from tfrl.export.checking import check_against
from tfrl.export.signatures import Servable
from tfrl.storage import atomic
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import AnyPath, PathLike, locate, read_bytes


def write(servable: Servable, path: PathLike, format: str | None) -> None:
    """Exports in place of an earlier export or of nothing."""
    if tf.distribute.has_strategy():  # A scope holds for its thread alone, and an export must owe nothing to it.
        with ThreadPoolExecutor(1) as outside:
            return outside.submit(write, servable, path, format).result()
    target, edge_format = destination(path, format)
    try:
        if edge_format is None:
            _write_saved_model(servable, target)
        else:
            _write_edge_model(servable, target, edge_format)
    except OSError as error:
        if isinstance(error, TfrlError):
            raise
        raise WriteError(f"Could not write {target}: {error}. An earlier version there is kept.") from error


def destination(path: PathLike, format: str | None) -> tuple[AnyPath, edge.Format | None]:
    """Where an export goes, and its format unless that is a SavedModel."""
    target = locate(path)
    if format is None:
        by_suffix = {each.suffix: name for name, each in edge.FORMATS.items()}
        format = by_suffix.get(target.suffix.lower(), "saved_model")
    if format == "saved_model":
        return target, None
    if format not in edge.FORMATS:
        raise ConfigError(f"Unknown export format {format!r}. {suggest(format, ['saved_model', *edge.FORMATS])}")
    return target / f"model{edge.FORMATS[format].suffix}" if target.is_dir() else target, edge.FORMATS[format]


def write_each(exports: Mapping[str, Callable[..., None]], path: PathLike, **options: object) -> None:
    """Several policies' exports in one folder, each under its id; a lone one at `path`. They are `export_model`s."""
    if len(exports) == 1:
        next(iter(exports.values()))(path, **options)
        return
    format = cast(str | None, options.get("format"))
    folder, file_format = locate(path), destination(path, format)[1]
    if file_format is not None and (format is None or folder.suffix.lower() == file_format.suffix):
        raise ConfigError(f"Several policies need a folder, not {folder.name}. Name one, and the format.")
    if place.holds_export(folder):
        raise CheckpointError(
            f"{folder} holds one policy's export, which a server would go on using. Export elsewhere."
        )
    for name, export in exports.items():
        export(folder / (name + ("" if file_format is None else file_format.suffix)), **options)


def _write_saved_model(servable: Servable, folder: AnyPath) -> None:
    place.check_replaceable(folder)
    functions = signatures.all_signatures(servable)
    with tempfile.TemporaryDirectory(prefix="tfrl-export-", ignore_cleanup_errors=True) as draft:
        try:
            signatures.save(functions, draft, [*servable.tables, *servable.codec.tables])
            if not warmup.is_users(str(folder)):
                warmup.write(servable, draft)
        except tf.errors.OpError as error:  # TensorFlow's word for a full disk, among other things.
            raise WriteError(f"Could not write {folder}: {error.message}") from error
        loaded = tf.saved_model.load(draft)
        serve = loaded.signatures["serving_default"]
        check_against(
            servable,
            lambda inputs: serve(**{name: tf.constant(value) for name, value in inputs.items()}),
            "TensorFlow",
        )
        atomic.replace_files(Path(draft), folder, place.GRAPH, place.own_files)


def _write_edge_model(servable: Servable, file: AnyPath, format: edge.Format) -> None:
    if file.exists() and not (file.is_file() and _is_empty_or_of(format, file)):
        raise CheckpointError(f"{file} exists and is no {format.name} model, so it is left alone. Export elsewhere.")
    function = signatures.signature(servable, servable.endpoints["serving_default"])
    with _explained(f"This policy could not be converted to {format.name}"):
        content = format.convert(function)
        run = format.load(content)
    check_against(servable, run, format.name)
    atomic.replace_file(file, content)


def _is_empty_or_of(format: edge.Format, file: AnyPath) -> bool:
    start = read_bytes(file, 8)
    return not start or format.magic.match(start) is not None


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Converters and runtimes share no error class, and their messages run to pages."""
    try:
        yield
    except TfrlError:
        raise
    except Exception as error:
        reason = edge.cause_of(error)
        raise CheckpointError(f"{failure}, so nothing was written: {reason} A SavedModel can hold any op.") from error
