"""Writing one file so that it is whole, or not there."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tfrl.errors import CheckpointError
from tfrl.storage.paths import Place
from tfrl.storage.state import PIECE_BYTES

_ABANDONED_AFTER_S = 24 * 3600


class WriteError(CheckpointError, OSError):
    """The file system refused a save."""


def new_token() -> str:
    """Sets one writer's drafts apart from all others'."""
    return secrets.token_hex(8)


@contextlib.contextmanager
def creating(file: Place) -> Iterator[IO[bytes]]:
    """A new file, which is on the disk once the block is over."""
    with file.open("xb") as stream:
        yield stream
        if isinstance(file, Path):
            stream.flush()
            os.fsync(stream.fileno())


def copy(source: Place, target: Place) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as given, creating(target) as stream:
        shutil.copyfileobj(given, stream, PIECE_BYTES)


def sync_folder(folder: Place) -> None:
    """Makes renames in a local folder durable. Not every system can open one."""
    if isinstance(folder, Path):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def replace_file(file: Place, content: bytes) -> None:
    """Writes `file` in one step, in place of what was there."""
    draft = file.parent / f".{file.name}-{new_token()}"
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


def is_abandoned(draft: Place) -> bool:
    """Whether a draft is so old that its writer must have been killed."""
    return time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_S


def prune(folder: Place) -> None:
    """Removes a folder and those in it, as far as they are empty."""
    with contextlib.suppress(OSError):
        if folder.is_dir() and not folder.is_symlink():
            for entry in folder.iterdir():
                prune(entry)
            folder.rmdir()
