"""Local and remote paths: a `pathlib.Path`, or a `RemotePath` with the same methods for a scheme of `tf.io.gfile`."""

import contextlib
import dataclasses
import errno
import io
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import IO, NamedTuple, TypeAlias

from typing_extensions import Buffer

from tfrl.errors import CheckpointError, ConfigError
from tfrl.storage.state import PIECE_BYTES

PathLike: TypeAlias = str | os.PathLike[str]

# One slash is enough, since `Path("gs://bucket")` drops the other. One letter is a Windows drive.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://?(.*)", re.DOTALL)
_SIZE_CACHED_S = 5  # For this long, TensorFlow takes a file on GCS that has shrunk for one that was cut off.


class SchemeError(CheckpointError, ConfigError):
    """A path whose scheme TensorFlow has no file system for."""


@contextlib.contextmanager
def _gfile() -> Iterator[ModuleType]:
    """`tf.io.gfile`, with the errors that a local file would give."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        code = {tf.errors.NOT_FOUND: errno.ENOENT, tf.errors.INTERNAL: errno.ESTALE}.get(error.error_code, errno.EIO)
        raise OSError(code, error.message or os.strerror(code)) from error


class _RemoteFile(io.RawIOBase):
    """A remote file, to be read or written from start to end."""

    def __init__(self, url: str, mode: str) -> None:
        with _gfile() as gfile:
            self._file, self._mode = gfile.GFile(url, mode), mode
            if mode != "rb":
                self._file.write(b"")  # Nothing is opened, or made, until the first write.

    def readable(self) -> bool:
        return self._mode == "rb"

    def writable(self) -> bool:
        return self._mode != "rb"

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        with _gfile():
            data = self._file.read(len(view))
        view[: len(data)] = data
        return len(data)

    def write(self, data: Buffer) -> int:
        with _gfile():
            self._file.write(content := bytes(data))
        return len(content)

    def close(self) -> None:
        super().close()
        if hasattr(self, "_file"):  # Python also closes one that could not be opened.
            with _gfile():
                self._file.close()


class RemoteStat(NamedTuple):
    st_size: int
    st_mtime: float
    is_dir: bool


@dataclasses.dataclass(frozen=True, order=True)
class RemotePath:
    """The part of `pathlib.Path` that object stores can offer. Folders cannot be renamed."""

    scheme: str
    key: PurePosixPath

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key if self.key.name else ''}"

    __fspath__ = __str__

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "RemotePath":
        is_bucket = len(self.key.parts) == 1 and self.scheme != "ram"  # What lies beside it is somebody else's.
        return self if is_bucket else RemotePath(self.scheme, self.key.parent)

    def resolve(self) -> "RemotePath":
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._find() is not None

    def is_dir(self) -> bool:
        return (found := self._find()) is not None and found.is_dir

    def is_file(self) -> bool:
        return (found := self._find()) is not None and not found.is_dir

    def _find(self) -> RemoteStat | None:
        """Not gfile's `isdir`, which answers False to any error. A miss is asked twice, since S3 hides errors so."""
        for _ in range(2):
            with contextlib.suppress(FileNotFoundError):
                found = self.stat()
                if self.scheme != "ram" or not found.is_dir or not self.name:
                    return found
                # ram:// goes by prefixes: beside a "run2", there seems to be a folder "run" that holds a "2".
                is_real = self.name in _names(self.parent) or any((self / name).exists() for name in _names(self))
                return found if is_real else None
        return None

    def stat(self) -> RemoteStat:
        with _gfile() as gfile:
            found = gfile.stat(str(self))
        return RemoteStat(found.length, found.mtime_nsec / 1e9, found.is_directory)

    def iterdir(self) -> Iterator["RemotePath"]:
        """What is in this folder. One that is missing is empty: on an object store, it goes with its last file."""
        names = _names(self) if self.is_dir() else []
        return (self / name for name in names if self.scheme != "ram" or (self / name).exists())

    def open(self, mode: str) -> IO[bytes]:
        """For "rb", or for "xb" with a name that nothing else has."""
        stream = _RemoteFile(str(self), mode.replace("x", "w"))
        return io.BufferedReader(stream) if mode == "rb" else io.BufferedWriter(stream)

    def mkdir(self, *, parents: bool, exist_ok: bool) -> None:
        if self.key.name:
            with _gfile() as gfile:
                gfile.makedirs(str(self))

    def replace(self, target: PathLike) -> None:
        """Renames this file. On S3, so does every file whose name begins with its name: use it on unique names."""
        if self.stat().st_size:  # S3 would pass over a missing file in silence.
            with _gfile() as gfile:
                gfile.rename(str(self), str(target), overwrite=True)
        else:  # And it cannot rename an empty one.
            locate(target).unlink(missing_ok=True)
            locate(target).open("xb").close()
            self.unlink()

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok), _gfile() as gfile:
            gfile.remove(str(self))

    def rmdir(self) -> None:
        # Not gfile's `rmtree`, which would also remove a file that another writer has just put there.
        if any(self.iterdir()):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(self))
        with _gfile() as gfile:
            gfile.remove(str(self) if self.scheme == "ram" else f"{self}/")  # The entry that stands for the folder.


def _names(folder: RemotePath) -> list[str]:
    try:
        with _gfile() as gfile:
            return sorted({name.rstrip("/") for name in gfile.listdir(str(folder))} - {"", "."})
    except FileNotFoundError as error:  # `listdir` says so for any error, and the caller has just seen the folder.
        raise OSError(errno.EIO, f"{folder} could not be listed") from error


AnyPath: TypeAlias = Path | RemotePath


def locate(path: PathLike) -> AnyPath:
    """`path` as a local or a remote path object. Only one with a scheme loads TensorFlow."""
    text = os.fspath(path)
    if (match := _SCHEME.fullmatch(text)) is None:
        return Path(text).expanduser()
    scheme, key = match[1].lower(), match[2].lstrip("/")
    if scheme == "file":
        return Path("/", key.removeprefix("localhost/"))
    with _gfile() as gfile:
        known = sorted(set(gfile.get_registered_schemes()) - {""})
    if scheme not in known:
        raise SchemeError(
            f"{text}: TensorFlow has no file system for the scheme {scheme}://, only for {', '.join(known)}. "
            "Import the package that registers it first, or give a local path."
        )
    return RemotePath(scheme, PurePosixPath(key))


def files_in(folder: AnyPath, prefix: str = "") -> Iterator[str]:
    """The relative path, after `prefix`, of every file in `folder` at any depth. Links are not followed."""
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            yield from files_in(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def read_bytes(file: AnyPath, limit: int = sys.maxsize) -> bytes:
    """The content of `file`, up to `limit` bytes. If what is cached of it is out of date, this waits that out."""
    for _ in range(2 * _SIZE_CACHED_S):
        try:
            return _read_once(file, limit)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(1)
    return _read_once(file, limit)


def _read_once(file: AnyPath, limit: int) -> bytes:
    content = bytearray()  # In pieces, because `read(limit)` would allocate all of `limit` first.
    with file.open("rb") as stream:
        while piece := stream.read(min(limit - len(content), PIECE_BYTES)):
            content += piece
    return bytes(content)
