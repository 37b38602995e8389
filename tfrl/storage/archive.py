"""NumPy's .npz format, written and read in pieces, so that no large array is ever held twice."""

import copy
import functools
import hashlib
import io
import math
import operator
import struct
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

import numpy as np
from typing_extensions import Buffer

from tfrl.errors import CheckpointError
from tfrl.storage.state import PIECE_BYTES, Array, Json, Large, LazyArray, State, array_name, pieces, row_bytes

# What precedes an entry of a zip file. It ends with the lengths of two more fields.
_ENTRY_HEADER = struct.Struct("<26xHH")


class _HashingWriter(io.RawIOBase):
    """Hashes what it passes on. It cannot seek, so `zipfile` writes each byte once, as object stores need."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.digest = stream, hashlib.sha256()

    def write(self, data: Buffer) -> int:
        self.digest.update(data)
        return self._stream.write(data)


def write(stream: IO[bytes], arrays: Mapping[str, Array] | Iterable[tuple[str, Array]]) -> str:
    """Writes named `arrays` to `stream` as an .npz file, and returns the file's SHA-256."""
    hashing = _HashingWriter(stream)
    with zipfile.ZipFile(hashing, "w") as archive:
        for name, given in arrays.items() if isinstance(arrays, Mapping) else arrays:
            array = given if isinstance(given, LazyArray) else np.asarray(given)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                if not array.shape or array.dtype.hasobject:
                    np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)
                    continue
                kind = np.lib.format.dtype_to_descr(array.dtype)
                header = {"descr": kind, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(entry, header)
                for rows in pieces(range(len(array)), row_bytes(array)):
                    entry.write(array[rows].tobytes())
    return hashing.digest.hexdigest()


class _Entry(NamedTuple):
    """An array's header, and where in the file its data begins."""

    shape: tuple[int, ...]
    is_transposed: bool
    dtype: np.dtype
    offset: int


def _read_entries(stream: IO[bytes]) -> dict[str, _Entry]:
    """Reads every array's header, and raises unless the file really holds as many bytes as they declare."""
    size, entries = stream.seek(0, io.SEEK_END), {}
    with zipfile.ZipFile(stream) as archive:
        if sum(info.file_size for info in archive.infolist()) > size:
            raise ValueError("it declares more bytes than it has")
        for info in archive.infolist():
            if info.compress_type != zipfile.ZIP_STORED or info.compress_size != info.file_size:
                raise ValueError(f"{info.filename!r} is compressed")
            with archive.open(info) as entry:
                if np.lib.format.read_magic(entry) != (1, 0):
                    raise ValueError(f"{info.filename!r} has an unknown version")
                shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(entry)
                header_bytes = entry.tell()
            # Rows of no bytes take no room, but whoever reads them makes something for each.
            is_counted = min(shape, default=0) >= 0 and math.prod(shape[:1]) <= max(size, PIECE_BYTES)
            if dtype.hasobject or not is_counted or math.prod(shape) * dtype.itemsize != info.file_size - header_bytes:
                raise ValueError(f"{info.filename!r} declares {dtype} of shape {shape}, which it does not hold")
            stream.seek(info.header_offset)
            lengths = _ENTRY_HEADER.unpack(stream.read(_ENTRY_HEADER.size))
            offset = stream.tell() + sum(lengths) + header_bytes
            entries[info.filename.removesuffix(".npy")] = _Entry(shape, is_transposed, dtype, offset)
    return entries


class Archive:
    """The arrays in an open .npz file. A ValueError says that it is not one that `write` could have made."""

    def __init__(self, stream: IO[bytes]) -> None:
        try:
            self._stream, self._entries, self._prefix = stream, _read_entries(stream), ""
        except (OSError, ValueError):
            raise
        except Exception as error:  # NumPy parses a header as Python, and neither it nor `zipfile` lists its errors.
            raise ValueError(f"it is no archive of arrays ({type(error).__name__})") from error
        self.names = list(self._entries)

    def under(self, prefix: str) -> "Archive":
        """The arrays that were `prefixed` with this."""
        part = copy.copy(self)
        names = [name.removeprefix(f"{prefix}/") for name in self.names if name.startswith(f"{prefix}/")]
        vars(part).update(names=names, _prefix=f"{self._prefix}{prefix}/")
        return part

    def joined(self, values: Json, places: list[Json]) -> State:
        """Undoes `state.split`."""
        state = copy.deepcopy(values)
        try:
            for place in places:
                holder = functools.reduce(operator.getitem, place["path"][:-1], state)
                holder[place["path"][-1]] = self._part_of_state(array_name(place["path"]), place["kind"])
        except (LookupError, TypeError) as error:
            raise CheckpointError(
                f"The checkpoint is damaged: its manifest does not fit its arrays ({error!r})."
            ) from None
        return state

    def _part_of_state(self, name: str, kind: str) -> object:
        part = self.under(name)
        if kind == "large":
            return Large({each: part.lazy(each) for each in part.names})
        if kind == "dict":
            return {each: part.whole(each) for each in part.names}
        return self.whole(name)[()] if kind == "scalar" else self.whole(name)

    def whole(self, name: str) -> np.ndarray:
        """Reads the array `name` into memory."""
        shape, is_transposed, dtype, offset = self._entries[self._prefix + name]
        return self._read(offset, shape[::-1], dtype).T if is_transposed else self._read(offset, shape, dtype)

    def lazy(self, name: str) -> Array:
        """An array that is read as it is sliced, for as long as the file is open."""
        shape, is_transposed, dtype, offset = self._entries[self._prefix + name]
        if is_transposed or not shape:
            return self.whole(name)
        row = math.prod(shape[1:]) * dtype.itemsize
        return LazyArray(
            shape, dtype, lambda start, stop: self._read(offset + start * row, (stop - start, *shape[1:]), dtype)
        )

    def _read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        self._stream.seek(offset)
        if self._stream.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise CheckpointError("The file of arrays is damaged: it ends in the middle of one.")
        return np.ndarray(shape, dtype, data)
