"""Which files in a SavedModel's folder are tfrl's. It replaces and removes those, and no others."""

import contextlib
import re

from tfrl.errors import CheckpointError
from tfrl.export import warmup
from tfrl.storage import atomic
from tfrl.storage.paths import AnyPath, read_bytes

GRAPH = "saved_model.pb"
# Every export has these two signatures, and this output. A protocol buffer puts a tag and the length before a key.
_MARKS = [b"\n" + bytes([len(key)]) + key for key in (b"serving_default", b"explore", b"actions")]
_PLACEHOLDER = ".tfrl-export"  # Where an export was removed and other files stay, it lets the next one in.
_VARIABLES = re.compile(r"variables\.(index|data-\d{5}-of-\d{5})")


def holds_export(folder: AnyPath) -> bool:
    if not (folder / GRAPH).is_file():
        return False
    graph = read_bytes(folder / GRAPH)
    return all(mark in graph for mark in _MARKS)


def check_replaceable(folder: AnyPath) -> None:
    """Raises unless `folder` is free, empty, or holds an earlier export."""
    if not folder.exists():
        return
    is_free = folder.is_dir() and (not any(folder.iterdir()) or (folder / _PLACEHOLDER).exists())
    if is_free or (folder.is_dir() and (atomic.is_unfinished(folder) or holds_export(folder))):
        return
    raise CheckpointError(f"{folder} exists and is not a SavedModel from tfrl, so it is left alone. Export elsewhere.")


def own_files(folder: AnyPath) -> set[str]:
    names = {name for name in (GRAPH, "fingerprint.pb", _PLACEHOLDER) if (folder / name).exists()}
    if (folder / "variables").is_dir():
        names |= {f"variables/{f.name}" for f in (folder / "variables").iterdir() if _VARIABLES.fullmatch(f.name)}
    if (folder / warmup.FILE).exists() and not warmup.is_users(str(folder)):
        names.add(warmup.FILE)
    return names


def remove(folder: AnyPath) -> None:
    """Removes an export's own files, and the folders that this leaves empty."""
    names = own_files(folder)
    for name in sorted(names, key=lambda name: name != GRAPH):
        (folder / name).unlink()
    for each in (folder / "variables", folder / "assets", (folder / warmup.FILE).parent, folder):
        with contextlib.suppress(OSError):
            each.rmdir()
    if folder.exists():
        atomic.replace_file(folder / _PLACEHOLDER, b"")
