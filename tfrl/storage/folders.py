"""Replacing several files that only make sense together, in a folder that may hold a user's files too."""

import contextlib
import ctypes
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from tfrl.storage import files
from tfrl.storage.files import WriteError
from tfrl.storage.paths import Place, files_in

# From a folder to the paths within it of the files that tfrl wrote.
OwnFiles: TypeAlias = Callable[[Place], set[str]]

_WORK = re.compile(r"\.tfrl-[0-9a-f]{16}")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's fcntl.h and fs.h. macOS's RENAME_SWAP is 2 as well.
_one_at_a_time = threading.Lock()


def publish(source: Path, folder: Place, last: str, own_files: OwnFiles) -> None:
    """Puts the files of `source` in `folder`, in place of its `own_files`. All others stay.

    A reader knows that the files are complete by the one named `last`.
    """
    try:
        folder = folder.resolve()
        if not (isinstance(folder, Path) and _swap_in(source, folder, own_files)):
            with _one_at_a_time:
                _move_in(source, folder, last, own_files)
    except OSError as error:
        raise WriteError(f"Could not write {folder}: {error}. An earlier version there is kept.") from error


def is_unfinished(folder: Place) -> bool:
    """Whether files are being moved into a folder, or were when their writer was killed."""
    return any(_WORK.fullmatch(entry.name) for entry in folder.iterdir())


def _swap_in(source: Path, folder: Path, own_files: OwnFiles) -> bool:
    """Builds the new folder beside the old, and changes them over in one step. False if that cannot be done here."""
    if Path.cwd().is_relative_to(folder) or os.path.ismount(folder):
        return False
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(folder.parent, os.W_OK):
        return False
    draft = folder.with_name(f".{folder.name}.tfrl-{files.new_token()}")
    new, made = set(files_in(source)), None
    try:
        draft.mkdir()
        for entry in sorted(source.rglob("*")):  # Not `copytree`, which would bring a temporary folder's permissions.
            twin = draft / entry.relative_to(source)
            twin.mkdir() if entry.is_dir() else files.copy(entry, twin)
        made = draft.stat().st_ino
        try:
            if folder.exists():
                shutil.copymode(folder, draft)
            draft.rename(folder)  # Only a folder that is missing or empty gives way.
        except OSError:
            if not folder.is_dir():
                raise
            try:
                with _locked(folder.parent):  # Or the files of another exporter could pass as a user's.
                    _link_all(folder, draft, new | own_files(folder))
                    if not _exchange(draft, folder):
                        return False
            except OSError:
                return False
        files.sync_folder(folder.parent)
    finally:
        with contextlib.suppress(OSError):
            if made in (None, draft.stat().st_ino):
                shutil.rmtree(draft)  # It holds only copies and links.
            else:
                _retire(draft, folder, new | own_files(draft))
    with contextlib.suppress(OSError):
        for other in folder.parent.iterdir():
            if _WORK.fullmatch(other.name.removeprefix(f".{folder.name}")) and files.is_abandoned(other):
                _retire(other, folder, new | own_files(other), rescue=False)
    return True


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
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


def _link_all(folder: Path, draft: Path, but: set[str], prefix: str = "") -> None:
    """Hard links cost no room, and a file that is being written stays the same file."""
    for entry in folder.iterdir():
        twin = draft / entry.name
        if entry.is_dir() and not entry.is_symlink():
            twin.mkdir(exist_ok=True)
            _link_all(entry, twin, but, f"{prefix}{entry.name}/")
            shutil.copymode(entry, twin)
        elif prefix + entry.name not in but:
            os.link(entry, twin, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, which Python has no call for. Network file systems cannot."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE) == 0


def _retire(old: Path, folder: Path, own: set[str], rescue: bool = True) -> None:
    """Empties a folder that was swapped out. A file that somebody put in it at the last moment moves on."""
    for name in list(files_in(old)):
        file, twin = old / name, folder / name
        has_twin = os.path.lexists(twin)
        if name in own or (has_twin and os.path.samestat(file.lstat(), twin.lstat())):
            file.unlink()
        elif rescue and not (has_twin and twin.lstat().st_mtime > file.lstat().st_mtime):
            twin.parent.mkdir(parents=True, exist_ok=True)
            file.replace(twin)
    files.prune(old)


def _move_in(source: Path, folder: Place, last: str, own_files: OwnFiles) -> None:
    """File by file, once all have arrived. `last` leaves first and comes last, so it never stands beside a mix."""
    work, is_new = folder / f".tfrl-{files.new_token()}", not folder.exists()
    new = sorted(files_in(source), key=lambda name: name == last)
    moves: list[tuple[Place, Place]] = []
    may_discard = True
    try:
        for name in new:
            files.copy(source / name, work / "new" / name)
        old = sorted(own_files(folder) | {name for name in new if (folder / name).exists()}, key=lambda n: n != last)
        plan = [(folder / name, work / "old" / name) for name in old]
        plan += [(work / "new" / name, folder / name) for name in new]
        may_discard = False
        try:
            for origin, target in plan:
                target.parent.mkdir(parents=True, exist_ok=True)
                moves.append((origin, target))
                origin.replace(target)
        except BaseException:
            for origin, target in reversed(moves):
                if target.exists() and not origin.exists():
                    target.replace(origin)
            may_discard = True  # Had that failed too, `work` would hold the only copy of the earlier version.
            raise
        may_discard = True
        files.sync_folder(folder)
        with contextlib.suppress(OSError):
            for other in folder.iterdir():
                if _WORK.fullmatch(other.name) and all(files.is_abandoned(other / each) for each in files_in(other)):
                    _discard(other)
    finally:
        if may_discard:
            _discard(work)
            if is_new:
                files.prune(folder)


def _discard(work: Place) -> None:
    with contextlib.suppress(OSError):
        for name in list(files_in(work)):
            (work / name).unlink()
    files.prune(work)
