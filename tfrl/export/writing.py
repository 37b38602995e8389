"""Writes a policy for serving. Nothing reaches its path until its own runtime has matched the live policy."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tfrl.errors import CheckpointError, ConfigError, TfrlError, suggest
from tfrl.export import edge, signatures, warmup
from tfrl.export.checking import check_against
from tfrl.export.signatures import Servable
from tfrl.storage.checkpoint import PathLike, WriteError, replacing_folder


def write(servable: Servable, path: PathLike, format: str | None) -> None:
    """Exports in place of an earlier export or of nothing."""
    target, edge_format = destination(path, format)
    if edge_format is None:
        _write_saved_model(servable, target)
    else:
        _write_edge_model(servable, target, edge_format)


def destination(path: PathLike, format: str | None) -> tuple[Path, edge.Format | None]:
    """Where an export goes, and its format unless that is a SavedModel."""
    target = Path(path).expanduser()
    if format is None:
        by_suffix = {each.suffix: name for name, each in edge.FORMATS.items()}
        format = by_suffix.get(target.suffix.lower(), "saved_model")
    if format == "saved_model":
        return target, None
    if format not in edge.FORMATS:
        raise ConfigError(f"Unknown export format {format!r}. {suggest(format, ['saved_model', *edge.FORMATS])}")
    return target / f"model{edge.FORMATS[format].suffix}" if target.is_dir() else target, edge.FORMATS[format]


def check_replaceable(folder: Path) -> None:
    """Raises unless `folder` is free, empty or a SavedModel."""
    if folder.exists() and not (folder / "saved_model.pb").exists() and (folder.is_file() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} exists and is not a SavedModel, so it is left alone. Export elsewhere.")


def _write_saved_model(servable: Servable, folder: Path) -> None:
    check_replaceable(folder)
    functions = signatures.all_signatures(servable)
    with replacing_folder(folder) as draft:
        try:
            signatures.save(functions, str(draft))
            warmup.write(servable, str(draft))
            if warmup.is_users(str(folder)):
                tf.io.gfile.copy(str(folder / warmup.FILE), str(draft / warmup.FILE), overwrite=True)
        except tf.errors.OpError as error:  # TensorFlow's word for a full disk, among other things.
            raise WriteError(error.message) from error
        loaded = tf.saved_model.load(str(draft))
        serve = loaded.signatures["serving_default"]
        check_against(
            servable,
            lambda inputs: serve(**{name: tf.constant(value) for name, value in inputs.items()}),
            "TensorFlow",
        )


def _write_edge_model(servable: Servable, file: Path, format: edge.Format) -> None:
    if file.exists() and not (file.is_file() and _is_empty_or_of(format, file)):
        raise CheckpointError(f"{file} exists and is no {format.name} model, so it is left alone. Export elsewhere.")
    function = signatures.signature(servable, servable.endpoints["serving_default"])
    with _explained(f"This policy could not be converted to {format.name}"):
        content = format.convert(function)
        run = format.load(content)
    check_against(servable, run, format.name)
    draft = file.with_name(f".{file.name}-{secrets.token_hex(4)}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        os.replace(draft, file)
    except OSError as error:
        raise WriteError(f"Could not write {file}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _is_empty_or_of(format: edge.Format, file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(8)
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
