"""Writes a policy for serving. Nothing reaches its path until its own runtime has matched the live policy."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import tensorflow as tf

from tfrl.checkpoint import PathLike, WriteError, replacing_folder
from tfrl.errors import CheckpointError, ConfigError, TfrlError, suggest
from tfrl.policy import edge, signatures
from tfrl.policy.export_check import check_against

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy


def write(policy: "Policy", path: PathLike, format: str | None) -> Path:
    """Exports in place of an earlier export or of nothing, and returns where."""
    target = Path(path).expanduser()
    if format is None:
        by_suffix = {each.suffix: name for name, each in edge.FORMATS.items()}
        format = by_suffix.get(target.suffix.lower(), "saved_model")
    if format == "saved_model":
        return _write_saved_model(policy, target)
    if format not in edge.FORMATS:
        raise ConfigError(f"Unknown export format {format!r}. {suggest(format, ['saved_model', *edge.FORMATS])}")
    return _write_edge_model(policy, target, edge.FORMATS[format])


def check_replaceable(folder: Path) -> None:
    """Raises unless `folder` is free, empty or a SavedModel."""
    if folder.exists() and not (folder / "saved_model.pb").exists() and (folder.is_file() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} exists and is not a SavedModel, so it is left alone. Export elsewhere.")


def _write_saved_model(policy: "Policy", folder: Path) -> Path:
    check_replaceable(folder)
    functions = signatures.all_signatures(policy)
    with replacing_folder(folder) as draft:
        try:
            signatures.save(functions, str(draft))
        except tf.errors.OpError as error:  # TensorFlow's word for a full disk, among other things.
            raise WriteError(error.message) from error
        loaded = tf.saved_model.load(str(draft))
        serve = loaded.signatures["serving_default"]
        check_against(
            policy,
            lambda inputs: serve(**{name: tf.constant(value) for name, value in inputs.items()}),
            "TensorFlow",
        )
    return folder


def _write_edge_model(policy: "Policy", path: Path, format: edge.Format) -> Path:
    file = path / f"model{format.suffix}" if path.is_dir() else path
    if file.exists() and not (file.is_file() and _is_empty_or_of(format, file)):
        raise CheckpointError(f"{file} exists and is no {format.name} model, so it is left alone. Export elsewhere.")
    function = signatures.signature(policy, policy._endpoints()["serving_default"])
    with _explained(f"This policy could not be converted to {format.name}"):
        content = format.convert(function)
        run = format.load(content)
    check_against(policy, run, format.name)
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
    return file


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
