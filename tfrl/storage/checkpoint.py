"""Atomic folders of a JSON manifest and arrays.

`manifest.json` names one `arrays-<token>.npz` and holds its SHA-256, and its own. A save writes a new array
file, then swaps the manifest in with one rename, so at every moment the folder is one whole checkpoint.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tfrl.errors import CheckpointError

PathLike: TypeAlias = str | os.PathLike[str]
Json: TypeAlias = dict[str, Any]
Arrays: TypeAlias = dict[str, np.ndarray]
State: TypeAlias = tuple[Json, Arrays]  # What goes into the manifest, and into the file beside it.

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 16 * 2**20
MAX_MANIFEST_DEPTH = 64
_FORMAT = "tfrl checkpoint"
_OWN_FILE = re.compile(r"arrays-[0-9a-f]{16}\.npz|manifest-[0-9a-f]{16}\.tmp")


def write(path: PathLike, manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Saves a checkpoint, in place of an earlier one or of nothing."""
    folder = Path(path).expanduser()
    token = secrets.token_hex(8)
    arrays_file, draft = folder / f"arrays-{token}.npz", folder / f"manifest-{token}.tmp"
    check_replaceable(folder)
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _durable(arrays_file) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)
        content = {"format": _FORMAT, "format_version": FORMAT_VERSION, **json.loads(json.dumps(manifest))}
        content["arrays"] = {"file": arrays_file.name, "sha256": _file_digest(arrays_file)}
        text = json.dumps({**content, "sha256": _digest(content)}, indent=1).encode()
        _check_limits(text, folder)
        with _durable(draft) as file:
            file.write(text)
        os.replace(draft, folder / MANIFEST)
    except BaseException as error:
        # An interrupt can land just after the rename, and then the new arrays are the live ones.
        with contextlib.suppress(OSError):
            if not (folder / MANIFEST).exists() or token.encode() not in (folder / MANIFEST).read_bytes():
                arrays_file.unlink(missing_ok=True)
                draft.unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()
        if isinstance(error, OSError):
            raise WriteError(f"Could not save to {folder}: {error}. An earlier save there is whole.") from error
        raise
    _sync_folder(folder)
    for file in folder.iterdir():
        if _OWN_FILE.fullmatch(file.name) and file != arrays_file:
            file.unlink(missing_ok=True)


class WriteError(CheckpointError, OSError):
    """The file system refused a save."""


def check_replaceable(path: PathLike) -> None:
    """Raises unless `path` is free, empty, a checkpoint, or what an interrupted first save left."""
    folder = Path(path).expanduser()
    if not folder.exists():
        return
    if folder.is_dir():
        names = [file.name for file in folder.iterdir()]
        if all(_OWN_FILE.fullmatch(name) for name in names):
            return
        if MANIFEST in names and any(_OWN_FILE.fullmatch(name) for name in names):
            return
        with contextlib.suppress(OSError), (folder / MANIFEST).open("rb") as file:
            if f'"format": "{_FORMAT}"'.encode() in file.read(64):
                return
    raise CheckpointError(f"{folder} exists and is not a tfrl checkpoint, so it is left alone. Save elsewhere.")


def read_manifest(path: PathLike) -> dict[str, Any]:
    """A checkpoint's manifest, checked."""
    folder = Path(path).expanduser()
    file = folder / MANIFEST
    if not file.is_file():
        nearby = (folder / "checkpoint", folder.parent, folder.parent / "checkpoint") if folder.exists() else ()
        hint = next((f" Did you mean {each}?" for each in nearby if (each / MANIFEST).is_file()), "")
        state = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        raise CheckpointError(f"{folder} is not a checkpoint: {state}.{hint}")
    try:
        with file.open("rb") as stream:
            text = stream.read(MAX_MANIFEST_BYTES + 1)
        _check_limits(text, folder)
        manifest = json.loads(text)
    except CheckpointError:
        raise
    except (OSError, ValueError) as error:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {MANIFEST}: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise CheckpointError(f"{folder} is not a tfrl checkpoint, or its {MANIFEST} is damaged.")
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {version}, which is newer than this tfrl reads "
            f"({FORMAT_VERSION}). Upgrade tfrl."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise CheckpointError(
            f"The checkpoint {folder} is damaged: {MANIFEST} was altered and fails its checksum. "
            "To change settings, pass them to tfrl.load()."
        )
    return manifest


def read_arrays(path: PathLike, manifest: Mapping[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix`, checked against the manifest."""
    folder, name = Path(path).expanduser(), str(manifest["arrays"]["file"])
    try:
        if not _OWN_FILE.fullmatch(name):
            raise ValueError("that is no name for an array file")
        if _file_digest(folder / name) != manifest["arrays"]["sha256"]:
            raise ValueError("it is truncated or altered, and fails its checksum")
        with np.load(folder / name, allow_pickle=False) as archive:
            return {key: archive[key] for key in archive.files if key.startswith(prefix)}
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {name}: {error}.") from error


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undoes `prefixed`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft folder, which takes the place of `folder` only if the block succeeds."""
    folder = folder.resolve()
    draft, old = (folder.with_name(f".{folder.name}-{secrets.token_hex(4)}") for _ in range(2))
    try:
        draft.mkdir(parents=True)
        yield draft
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    except OSError as error:
        raise WriteError(f"Could not write {folder}: {error}") from error
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)


def _check_limits(text: bytes, folder: Path) -> None:
    if len(text) > MAX_MANIFEST_BYTES:
        raise CheckpointError(f"The manifest of {folder} is over the size limit of {MAX_MANIFEST_BYTES:,} bytes.")
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    steps = np.isin(outside_strings, list(b"[{")).astype(np.int8) - np.isin(outside_strings, list(b"]}"))
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_MANIFEST_DEPTH:
        raise CheckpointError(f"The manifest of {folder} is nested more than {MAX_MANIFEST_DEPTH} deep.")


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextlib.contextmanager
def _durable(file: Path) -> Iterator[Any]:
    with file.open("wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def _sync_folder(folder: Path) -> None:
    """Makes the rename durable before the old arrays go. Not every system can open a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
