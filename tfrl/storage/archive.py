"""NumPy's .npz format, written and read in pieces, so that no large array is ever held twice."""

import copy
import functools
import hashlib
import io
import operator
import struct
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO

import numpy as np
from typing_extensions import Buffer

from tfrl.storage.state import Array, Json, Large, LazyArray, State, array_name, pieces, row_bytes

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


class Archive:
    """The arrays in an open .npz file."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._zip, self._prefix = stream, zipfile.ZipFile(stream), ""
        self.names = [name.removesuffix(".npy") for name in self._zip.namelist()]

    def under(self, prefix: str) -> "Archive":
        """The arrays that were `prefixed` with this."""
        part = copy.copy(self)
        names = [name.removeprefix(f"{prefix}/") for name in self.names if name.startswith(f"{prefix}/")]
        vars(part).update(names=names, _prefix=f"{self._prefix}{prefix}/")
        return part

    def joined(self, values: Json, places: list[Json]) -> State:
        """Undoes `state.split`."""
        state = copy.deepcopy(values)
        for place in places:
            (*parents, key), name, kind = place["path"], array_name(place["path"]), place["kind"]
            holder, part = functools.reduce(operator.getitem, parents, state), self.under(name)
            if kind == "large":
                holder[key] = Large({each: part.lazy(each) for each in part.names})
            elif kind == "dict":
                holder[key] = {each: part.whole(each) for each in part.names}
            else:
                holder[key] = self.whole(name)[()] if kind == "scalar" else self.whole(name)
        return state

    def whole(self, name: str) -> np.ndarray:
        """Reads the array `name` into memory."""
        with self._zip.open(f"{self._prefix}{name}.npy") as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)

    def lazy(self, name: str) -> Array:
        """An array that is read as it is sliced, for as long as the file is open."""
        info = self._zip.getinfo(f"{self._prefix}{name}.npy")
        with self._zip.open(info) as entry:
            if info.compress_type != zipfile.ZIP_STORED or np.lib.format.read_magic(entry) != (1, 0):
                return self.whole(name)
            shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(entry)
            header_bytes = entry.tell()
        if is_transposed or dtype.hasobject or not shape:
            return self.whole(name)
        self._stream.seek(info.header_offset)
        lengths = _ENTRY_HEADER.unpack(self._stream.read(_ENTRY_HEADER.size))
        offset = self._stream.tell() + sum(lengths) + header_bytes
        return LazyArray(shape, dtype, functools.partial(self._read, offset, np.empty((0, *shape[1:]), dtype)))

    def _read(self, offset: int, like: np.ndarray, start: int, stop: int) -> np.ndarray:
        self._stream.seek(offset + start * row_bytes(like))
        data = self._stream.read((stop - start) * row_bytes(like))
        return np.frombuffer(data, like.dtype).reshape(stop - start, *like.shape[1:])
