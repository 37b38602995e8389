"""A checkpoint: a folder with a JSON manifest and one file of arrays.

`manifest.json` names one `arrays-<token>.npz` and holds its SHA-256, and its own. A save writes both as drafts, and
renames the arrays and then the manifest, so at every moment the folder is one whole checkpoint.

Savers take no lock, which network file systems and object stores could not give. Instead, a save whose drafts are
gone can never take effect. So arrays may be deleted if they have no draft, and the manifest, read after that was
seen, does not name them.
"""

import contextlib
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from tfrl.errors import CheckpointError
from tfrl.storage import archive, atomic
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import AnyPath, PathLike, locate, read_bytes
from tfrl.storage.state import PIECE_BYTES, Array, Json

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 16 * 2**20
MAX_MANIFEST_DEPTH = 64
START_BYTES = 64  # A manifest names its format within these.
_ONE_REQUEST_BYTES = 2**19  # What TensorFlow fetches from S3 at a time.
_ARRAYS = re.compile(r"arrays-([0-9a-f]{16})\.npz")
_ANY_FORMAT = re.compile(rb'"format": "tfrl [a-z ]+"')
_DRAFT = re.compile(r"(?:arrays|manifest)-([0-9a-f]{16})\.tmp")


class Kind(NamedTuple):
    """What a folder of this layout holds, a checkpoint or a data set. One kind never replaces another."""

    noun: str
    version: int

    @property
    def format(self) -> str:
        return f"tfrl {self.noun}"

    def is_named_in(self, start: bytes) -> bool:
        """Whether `start`, the first `START_BYTES` of a manifest, says that it is of this kind."""
        return f'"format": "{self.format}"'.encode() in start


CHECKPOINT, DATA_SET = Kind("checkpoint", 1), Kind("data set", 1)


def write(
    path: PathLike,
    manifest: Mapping[str, object],
    arrays: Mapping[str, Array] | Iterable[tuple[str, Array]],
    kind: Kind = CHECKPOINT,
) -> None:
    """Saves a checkpoint atomically. Of saves that overlap, one stays.

    Args:
        path: A folder that is new, is empty, or holds an earlier checkpoint.
        manifest: The JSON values.
        arrays: The arrays by name. Pairs are written as they come, so a generator need not hold them all.
        kind: Whether this is a checkpoint or a data set.
    """
    folder, token = locate(path), atomic.new_token()
    arrays_draft, manifest_draft = _drafts(folder, token)
    is_new, earlier = False, b""
    try:
        check_replaceable(folder, kind)
        is_new, earlier = not folder.exists(), _manifest_text(folder)
        if "algorithm" not in manifest and b'\n "algorithm": {' in earlier:
            raise CheckpointError(
                f"{folder} holds an algorithm's checkpoint, which could not be resumed if a policy alone replaced "
                "it. Use algorithm.save, or save the policy elsewhere."
            )
        folder.mkdir(parents=True, exist_ok=True)
        with atomic.creating(arrays_draft) as stream:
            digest = archive.write(stream, arrays)
        content = {"format": kind.format, "format_version": kind.version, **json.loads(json.dumps(manifest))}
        content["arrays"] = {"file": f"arrays-{token}.npz", "sha256": digest}
        text = json.dumps({**content, "sha256": _digest(content)}, indent=1).encode()
        _check_limits(text, folder)
        with atomic.creating(manifest_draft) as stream:
            stream.write(text)
        arrays_draft.replace(folder / content["arrays"]["file"])
        atomic.sync_folder(folder)
        overtaken = _tokens(folder, _DRAFT) - {token}
        manifest_draft.replace(folder / MANIFEST)
    except BaseException as error:
        was_overtaken = False
        with contextlib.suppress(OSError):
            _remove_drafts(folder, token)
            now = _manifest_text(folder)
            was_overtaken = isinstance(error, FileNotFoundError) and now not in (earlier, b"")
            if token.encode() not in now:  # An interrupt can land just after the rename.
                (folder / f"arrays-{token}.npz").unlink(missing_ok=True)
            if is_new:
                folder.rmdir()
        if was_overtaken:
            return
        if isinstance(error, OSError):
            raise WriteError(f"Could not save to {folder}: {error}. An earlier save there is whole.") from error
        raise
    atomic.sync_folder(folder)
    with contextlib.suppress(OSError):  # What stays is harmless, and the next save tries again.
        _remove_stale(folder, overtaken)


def _drafts(folder: AnyPath, token: str) -> tuple[AnyPath, AnyPath]:
    """One save's drafts of the arrays and of the manifest, in the order in which they are renamed."""
    return folder / f"arrays-{token}.tmp", folder / f"manifest-{token}.tmp"


def _remove_drafts(folder: AnyPath, token: str) -> None:
    for draft in _drafts(folder, token):
        draft.unlink(missing_ok=True)


def _tokens(folder: AnyPath, pattern: re.Pattern[str]) -> set[str]:
    """The saves that have a file in `folder` whose name matches `pattern`."""
    return {match[1] for entry in folder.iterdir() if (match := pattern.fullmatch(entry.name))}


def _manifest_text(folder: AnyPath) -> bytes:
    """The manifest's bytes, if there is one. To ask first whether there is would make GCS remember its size."""
    try:
        earlier, text = b"", read_bytes(folder / MANIFEST, MAX_MANIFEST_BYTES + 1)
        while not isinstance(folder, Path) and len(text) >= _ONE_REQUEST_BYTES and text != earlier:
            earlier, text = text, read_bytes(folder / MANIFEST, MAX_MANIFEST_BYTES + 1)  # It may be of two saves.
        return text
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _remove_stale(folder: AnyPath, overtaken: set[str], keep_live: bool = True) -> None:
    """Removes the drafts of the `overtaken` saves, and then the arrays that no manifest names or can come to name."""
    for token in overtaken:
        with contextlib.suppress(OSError):
            # An object store renames by copying, and a copy that has begun outlives its source.
            if isinstance(folder, Path) or all(atomic.is_abandoned(f) for f in _drafts(folder, token) if f.exists()):
                _remove_drafts(folder, token)
    # A listing is no snapshot, so the drafts must come from a later one than the arrays.
    arrays, names = _tokens(folder, _ARRAYS), {entry.name for entry in folder.iterdir()}
    settled = [token for token in arrays if f"arrays-{token}.npz" in names and f"manifest-{token}.tmp" not in names]
    live = read_bytes(folder / MANIFEST) if keep_live else b""
    for token in settled:
        if f"arrays-{token}.npz".encode() not in live:
            (folder / f"arrays-{token}.npz").unlink(missing_ok=True)


def remove(path: PathLike) -> None:
    """Removes a checkpoint's own files, and its folder if nothing else is in it."""
    folder = locate(path)
    check_replaceable(folder)
    (folder / MANIFEST).unlink(missing_ok=True)
    _remove_stale(folder, _tokens(folder, _DRAFT), keep_live=False)
    if any(folder.iterdir()):  # A draft tells the next save that the folder is a checkpoint's.
        atomic.replace_file(_drafts(folder, atomic.new_token())[1], b"")
    else:
        with contextlib.suppress(OSError):
            folder.rmdir()


def move(folder: AnyPath, target: AnyPath) -> None:
    """Moves a checkpoint's own files to the folder `target`. If that fails halfway, calling it again finishes it."""
    atomic.replace_file(target / MANIFEST, read_bytes(folder / MANIFEST))
    for token in _tokens(folder, _ARRAYS):
        (folder / f"arrays-{token}.npz").replace(target / f"arrays-{token}.npz")
    remove(folder)


def check_replaceable(path: PathLike, kind: Kind = CHECKPOINT) -> None:
    """Raises unless `path` is free, empty, a checkpoint, or holds what is left of one."""
    folder = locate(path)
    if not folder.exists():
        return
    if folder.is_dir():
        names = [entry.name for entry in folder.iterdir()]
        is_own = [bool(_ARRAYS.fullmatch(name) or _DRAFT.fullmatch(name)) for name in names]
        start = _manifest_text(folder)[:START_BYTES] if MANIFEST in names else b""
        if kind.is_named_in(start):
            return
        if not names or (any(is_own) and not _ANY_FORMAT.search(start)):
            return
    raise CheckpointError(f"{folder} exists and is not a {kind.format}, so it is left alone. Save elsewhere.")


def read_manifest(path: PathLike, kind: Kind = CHECKPOINT) -> Json:
    """The manifest in the folder `path`, once its `kind`, version and checksum have been checked."""
    folder = locate(path)
    try:
        if not (text := _manifest_text(folder)) and not (folder / MANIFEST).is_file():
            nearby = (folder / "checkpoint", folder.parent, folder.parent / "checkpoint") if folder.exists() else ()
            hint = next((f" Did you mean {each}?" for each in nearby if (each / MANIFEST).is_file()), "")
            state = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
            if (folder / "saved_model.pb").is_file():
                state = "it is an export, which tf.saved_model.load opens"
            raise CheckpointError(f"{folder} is not a {kind.noun}: {state}.{hint}")
        _check_limits(text, folder)
        manifest = json.loads(text.decode("utf-8-sig"))  # In another encoding, its depth would not have been counted.
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not read {folder / MANIFEST}: {error}") from error
    except ValueError as error:
        raise CheckpointError(f"The {kind.noun} {folder} is damaged: {MANIFEST}: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != kind.format:
        raise CheckpointError(f"{folder} is not a {kind.format}, or its {MANIFEST} is damaged.")
    version = manifest.get("format_version")
    if isinstance(version, int) and version > kind.version:
        raise CheckpointError(
            f"The {kind.noun} {folder} has format version {version}, which is newer than this tfrl reads "
            f"({kind.version}). Upgrade tfrl."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        hint = " To change settings, pass them to tfrl.load()." if kind == CHECKPOINT else ""
        raise CheckpointError(
            f"The {kind.noun} {folder} is damaged: {MANIFEST} was altered and fails its checksum.{hint}"
        )
    return manifest


@contextlib.contextmanager
def opened(path: PathLike, kind: Kind = CHECKPOINT) -> Iterator[tuple[Json, archive.Archive]]:
    """Opens the manifest and arrays in the folder `path`. They stay readable whatever is saved there meanwhile."""
    folder = locate(path)
    manifest = read_manifest(folder, kind)
    with contextlib.ExitStack() as resources:
        while True:
            try:
                arrays = _open_arrays(folder, manifest, resources)
                break
            except CheckpointError:
                resources.close()
                earlier, manifest = manifest, read_manifest(folder, kind)
                if manifest == earlier:  # Otherwise a save came between the two files.
                    raise
        yield manifest, arrays


def read_arrays(path: PathLike, manifest: Json) -> dict[str, np.ndarray]:
    """Reads all the arrays of `manifest` from the folder `path` into memory."""
    with contextlib.ExitStack() as resources:
        arrays = _open_arrays(locate(path), manifest, resources)
        return {name: arrays.whole(name) for name in arrays.names}


def _open_arrays(folder: AnyPath, manifest: Json, resources: contextlib.ExitStack) -> archive.Archive:
    name = MANIFEST
    try:
        name = manifest["arrays"]["file"]
        if not _ARRAYS.fullmatch(name):
            raise ValueError("that is no name for an array file")
        stream: IO[bytes] = resources.enter_context((folder / name).open("rb"))
        if not isinstance(folder, Path):  # An open object does not outlive its deletion, as an open file does.
            remote, stream = stream, resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(remote, stream, PIECE_BYTES)
            stream.seek(0)
        digest = hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
        if digest.hexdigest() != manifest["arrays"]["sha256"]:
            raise ValueError("it is truncated or altered, and fails its checksum")
        return archive.Archive(stream)
    except (FileNotFoundError, LookupError, TypeError, ValueError) as error:
        noun = manifest["format"].removeprefix("tfrl ")
        raise CheckpointError(f"The {noun} {folder} is damaged: {name}: {error}.") from error
    except OSError as error:
        raise CheckpointError(f"Could not read {folder / name}: {error}") from error


def _check_limits(text: bytes, folder: AnyPath) -> None:
    if len(text) > MAX_MANIFEST_BYTES:
        raise CheckpointError(f"The manifest of {folder} is over the size limit of {MAX_MANIFEST_BYTES:,} bytes.")
    # The depth is counted before parsing, because `json` recurses.
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    steps = np.isin(outside_strings, list(b"[{")).astype(np.int8) - np.isin(outside_strings, list(b"]}"))
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_MANIFEST_DEPTH:
        raise CheckpointError(f"The manifest of {folder} is nested more than {MAX_MANIFEST_DEPTH} deep.")


def _digest(content: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
