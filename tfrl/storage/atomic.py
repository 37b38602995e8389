"""Atomic writes: a file, or a set of files in a folder, is replaced whole or not at all.

New content is first written under a temporary name, as a draft, and then renamed.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import re
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TypeAlias

from tfrl.errors import CheckpointError
from tfrl.storage.paths import AnyPath, files_in
from tfrl.storage.state import PIECE_BYTES

# Given a folder, the relative paths of the files in it that tfrl wrote.
OwnFiles: TypeAlias = Callable[[AnyPath], set[str]]

_ABANDONED_AFTER_S = 24 * 3600
_MOST_TRIES = 3
_DRAFT_FOLDER = re.compile(r"\.tfrl-[0-9a-f]{16}")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's fcntl.h and fs.h. macOS's RENAME_SWAP is 2 as well.
_move_lock = threading.Lock()


class WriteError(CheckpointError, OSError):
    """The file system refused a save."""


def new_token() -> str:
    """A random part for a draft's name, so that no two writers share a draft."""
    return secrets.token_hex(8)


@contextlib.contextmanager
def creating(file: AnyPath) -> Iterator[IO[bytes]]:
    """Opens a new `file` for writing, and syncs it to the disk when the block ends."""
    with file.open("xb") as stream:
        yield stream
        if isinstance(file, Path):
            stream.flush()
            os.fsync(stream.fileno())


def copy(source: AnyPath, target: AnyPath) -> None:
    """Copies the file `source` to the new file `target`. Either may be remote."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, creating(target) as stream:
        shutil.copyfileobj(original, stream, PIECE_BYTES)


def sync_folder(folder: AnyPath) -> None:
    """Makes renames in a local folder durable. Not every system can open one."""
    if isinstance(folder, Path):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def replace_file(file: AnyPath, content: bytes) -> None:
    """Replaces `file` by one that holds `content`, in one step."""
    draft = file.parent / f".tfrl-{new_token()}.tmp"  # With the file's name in it, TensorBoard might read it.
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with creating(draft) as stream:
            stream.write(content)
        draft.replace(file)
        sync_folder(file.parent)
    except OSError as error:
        raise WriteError(f"Could not write {file}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def is_abandoned(draft: AnyPath) -> bool:
    """Whether a draft is so old that its writer must have been killed."""
    return time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_S


def prune(folder: AnyPath) -> None:
    """Removes a folder and those in it, as far as they are empty."""
    with contextlib.suppress(OSError):
        if folder.is_dir() and not folder.is_symlink():
            for entry in folder.iterdir():
                prune(entry)
            folder.rmdir()


def replace_files(source: Path, folder: AnyPath, last: str, own_files: OwnFiles) -> None:
    """Replaces a set of files that only make sense together. A user's files in the same folder stay.

    Args:
        source: A local folder with the new files.
        folder: Where they go.
        last: The file by which a reader knows that the set is complete. It is removed first and added last.
        own_files: Lists the files of an earlier set, which are removed.
    """
    try:
        folder = folder.resolve()
        if isinstance(folder, Path) and _swap_in(source, folder, own_files):
            return
        with _move_lock:
            # Other processes cannot be locked out. Whoever moves a file last sees whether the result is a mix.
            for _ in range(_MOST_TRIES):
                _move_in(source, folder, last, own_files)
                if not _differs(source, folder):
                    return
    except OSError as error:
        raise WriteError(f"Could not write {folder}: {error}. An earlier version there is kept.") from error
    raise WriteError(f"Another process keeps writing to {folder}, which may now hold files of both. Write it again.")


def is_unfinished(folder: AnyPath) -> bool:
    """Whether files are being moved into a folder, or were when their writer was killed."""
    return bool(_drafts_of(folder))


def _draft_place(folder: AnyPath) -> tuple[AnyPath, str]:
    """Where files wait to be moved into `folder`: a folder, and the start of a name in it.

    On an object store that is beside it, since a server would take any file in it for the start of a new version.
    Locally, files are only moved one by one where there may be no room beside it, as at a mount point.
    """
    return (folder, "") if isinstance(folder, Path) else (folder.parent, f".{folder.name}")


def _drafts_of(folder: AnyPath) -> list[AnyPath]:
    place, start = _draft_place(folder)
    return [each for each in place.iterdir() if re.fullmatch(re.escape(start) + _DRAFT_FOLDER.pattern, each.name)]


def _swap_in(source: Path, folder: Path, own_files: OwnFiles) -> bool:
    """Builds the new folder beside the old, and changes them over in one step. False if that cannot be done here."""
    if Path.cwd().is_relative_to(folder) or os.path.ismount(folder):
        return False
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(folder.parent, os.W_OK):
        return False
    draft = folder.with_name(f".{folder.name}.tfrl-{new_token()}")
    new, draft_inode = set(files_in(source)), None
    try:
        draft.mkdir()
        for entry in sorted(source.rglob("*")):  # Not `copytree`, which would bring a temporary folder's permissions.
            target = draft / entry.relative_to(source)
            target.mkdir() if entry.is_dir() else copy(entry, target)
        draft_inode = draft.stat().st_ino
        try:
            if folder.exists():
                shutil.copymode(folder, draft)
            draft.rename(folder)  # Succeeds only if `folder` is missing or empty.
        except OSError:
            if not folder.is_dir():
                raise
            try:
                with locked(folder.parent):  # Or the files of another exporter could pass as a user's.
                    _link_all(folder, draft, new | own_files(folder))
                    if not _exchange(draft, folder):
                        return False
            except OSError:
                return False
        sync_folder(folder.parent)
    finally:
        with contextlib.suppress(OSError):
            if draft_inode in (None, draft.stat().st_ino):
                shutil.rmtree(draft)  # It holds only copies and links.
            else:
                _remove_old(draft, folder, new | own_files(draft))
    with contextlib.suppress(OSError):
        for other in folder.parent.iterdir():
            if _DRAFT_FOLDER.fullmatch(other.name.removeprefix(f".{folder.name}")) and is_abandoned(other):
                _remove_old(other, folder, new | own_files(other), rescue=False)
    return True


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, so that no lock file is left in it. The lock ends with its process."""
    if sys.platform == "win32":
        raise OSError("Windows cannot lock a folder.")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _link_all(folder: Path, draft: Path, skip: set[str], prefix: str = "") -> None:
    """Hard-links all files but `skip` into `draft`. Links cost no room, and an open file stays the same file."""
    for entry in folder.iterdir():
        target = draft / entry.name
        if entry.is_dir() and not entry.is_symlink():
            target.mkdir(exist_ok=True)
            _link_all(entry, target, skip, f"{prefix}{entry.name}/")
            shutil.copymode(entry, target)
        elif prefix + entry.name not in skip:
            os.link(entry, target, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, which Python has no call for. Network file systems cannot."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE) == 0


def _remove_old(old: Path, folder: Path, own: set[str], rescue: bool = True) -> None:
    """Removes a folder that was swapped out. With `rescue`, a user's file that arrived late moves to `folder`."""
    for name in list(files_in(old)):
        file, target = old / name, folder / name
        has_target = os.path.lexists(target)
        if name in own or (has_target and os.path.samestat(file.lstat(), target.lstat())):
            file.unlink()
        elif rescue and not (has_target and target.lstat().st_mtime > file.lstat().st_mtime):
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    prune(old)


def _move_in(source: Path, folder: AnyPath, last: str, own_files: OwnFiles) -> None:
    """Stages the new files and copies of the old, and then changes them over. If that fails, the old come back."""
    place, start = _draft_place(folder)
    draft, is_new = place / f"{start}.tfrl-{new_token()}", not folder.exists()
    new, may_discard = set(files_in(source)), True

    def put(staged: AnyPath, names: Iterable[str]) -> None:
        for name in sorted(old | new, key=lambda name: name != last):
            (folder / name).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name == last):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(folder / name)

    try:
        for name in new:
            copy(source / name, draft / "new" / name)
        old = set()
        for name in own_files(folder) | {name for name in new if (folder / name).exists()}:
            with contextlib.suppress(FileNotFoundError):  # GCS remembers for a while what another process removed.
                copy(folder / name, draft / "old" / name)  # On S3 a rename would take a user's "name.bak" along.
                old.add(name)
        may_discard = False
        try:
            put(draft / "new", new)
        except BaseException:
            put(draft / "old", old)
            may_discard = True  # Had that failed too, `draft` would hold the only copy of the earlier version.
            raise
        may_discard = True
        sync_folder(folder)
        with contextlib.suppress(OSError):
            for other in _drafts_of(folder):
                if all(is_abandoned(other / each) for each in files_in(other)):
                    _discard(other)
    finally:
        if may_discard:
            _discard(draft)
            if is_new:
                prune(folder)


def _differs(source: Path, folder: AnyPath) -> bool:
    """Whether a file in `folder` is known not to be its namesake in `source`."""

    def digest(file: AnyPath) -> bytes:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]

    try:
        return any(digest(source / name) != digest(folder / name) for name in files_in(source))
    except OSError as error:
        return error.errno == errno.ESTALE  # It has shrunk. One that is missing is being replaced by another writer.


def _discard(draft: AnyPath) -> None:
    with contextlib.suppress(OSError):
        for name in list(files_in(draft)):
            (draft / name).unlink()
    prune(draft)
