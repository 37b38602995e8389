"""Writes a policy for serving. Nothing reaches its path until its own runtime has matched the live policy."""

import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import tensorflow as tf

from tfrl.errors import CheckpointError, ConfigError, TfrlError, suggest
from tfrl.export import edge, saved_model
from tfrl.export.signatures import Servable
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import AnyPath, PathLike, locate


def write(servable: Servable, path: PathLike, format: str | None) -> None:
    """Exports a policy.

    Args:
        servable: The policy.
        path: A path that is free, or that holds an earlier export of this format.
        format: "saved_model", "onnx" or "litert". None: the suffix of `path` decides.
    """
    if tf.distribute.has_strategy():  # A scope holds for its thread alone, and an export must owe nothing to it.
        with ThreadPoolExecutor(1) as outside:
            return outside.submit(write, servable, path, format).result()
    target, edge_format = destination(path, format)
    if edge_format is not None and servable.codec.tables:
        raise ConfigError("A table's categories need lookup tables, which only a SavedModel holds. Export that.")
    try:
        with servable.compiler.device.scope():
            if edge_format is None:
                saved_model.write(servable, target)
            else:
                edge.write(servable, target, edge_format)
    except OSError as error:
        if isinstance(error, TfrlError):
            raise
        raise WriteError(f"Could not write {target}: {error}. An earlier version there is kept.") from error


def destination(path: PathLike, format: str | None) -> tuple[AnyPath, edge.Format | None]:
    """The path and the format that `write` uses for these arguments. The format is None for a SavedModel."""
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
    """Exports an algorithm's policies.

    Args:
        exports: Each policy's `export_model` method, by the policy's id.
        path: Where a lone policy goes. Several go to their `destinations`.
        **options: Keyword arguments for `export_model`.
    """
    if len(exports) == 1:
        next(iter(exports.values()))(path, **options)
        return
    format = cast(str | None, options.get("format"))
    targets = destinations(exports, path, format)
    if saved_model.holds_export(locate(path)):
        raise CheckpointError(f"{path} holds one policy's export, which a server would go on using. Export elsewhere.")
    for name, export in exports.items():  # The format is named, since an id may end in a suffix such as ".onnx".
        export(targets[name], **options | {"format": format or "saved_model"})


def destinations(ids: Iterable[str], path: PathLike, format: str | None) -> dict[str, AnyPath]:
    """Where each of several policies goes: to `path/<id>`, or from a version `models/1` to `models/<id>/1`.

    TensorFlow Serving needs a SavedModel directly in the numbered folder.
    """
    folder, file_format = locate(path), destination(path, format)[1]
    if file_format is None:
        is_version = re.fullmatch("[0-9]+", folder.name)
        return {name: folder.parent / name / folder.name if is_version else folder / name for name in ids}
    if format is None or folder.suffix.lower() == file_format.suffix:
        raise ConfigError(f"Several policies need a folder, not {folder.name}. Name one, and the format.")
    return {name: folder / (name + file_format.suffix) for name in ids}
