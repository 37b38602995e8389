"""The types of saved state, and its split into the JSON values and the arrays that a checkpoint holds."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast
from urllib.parse import quote

import numpy as np

from tfrl.errors import CheckpointError

T = TypeVar("T")

PIECE_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """An array that lies in a file or in another process. Only the rows that are sliced from it take memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # Rows [start, stop).

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        return self.read(start, max(start, stop))


Array: TypeAlias = np.ndarray | LazyArray
Json: TypeAlias = dict[str, Any]
Arrays: TypeAlias = dict[str, Array]
State: TypeAlias = dict[str, Any]  # Nests JSON values and arrays.


class Large(dict[str, Array]):
    """Arrays of a state that are never held twice: they may be views when saved, and stay in the file when loaded."""


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def pieces(rows: range, bytes_per_row: int) -> Iterator[slice]:
    """`rows` cut into slices of about `PIECE_BYTES`."""
    step = max(PIECE_BYTES // max(bytes_per_row, 1), 1)
    return (slice(start, min(start + step, rows.stop)) for start in rows[::step])


def prefixed(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Undoes `prefixed`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def split(state: State) -> tuple[Json, list[Json], Arrays]:
    """A state as (its JSON values, a table of the places where arrays were taken out, those arrays by name)."""
    places: list[Json] = []
    arrays: Arrays = {}

    def visit(value: object, path: list[str | int]) -> object:
        if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
            raise CheckpointError(f"The state at {path} has a key that is not text, so it cannot be saved.")
        if (
            isinstance(value, Mapping)
            and value
            and all(type(each) in (np.ndarray, LazyArray) for each in value.values())
        ):
            places.append({"path": path, "kind": "large" if isinstance(value, Large) else "dict"})
            arrays.update(prefixed(array_name(path), {key: _saveable(each, path) for key, each in value.items()}))
        elif isinstance(value, Mapping):
            return {key: visit(each, [*path, key]) for key, each in value.items()}
        elif isinstance(value, list | tuple):
            return [visit(each, [*path, index]) for index, each in enumerate(value)]
        elif isinstance(value, str | int | None) or (type(value) is float and math.isfinite(value)):
            return value
        else:
            places.append({"path": path, "kind": "scalar" if np.isscalar(value) else "array"})
            arrays[array_name(path)] = _saveable(value, path)
        return None

    return {key: visit(each, [key]) for key, each in state.items()}, places, arrays


def array_name(path: list[str | int]) -> str:
    return "/".join(quote(str(part), safe="") for part in path)


def _saveable(value: object, path: list[str | int]) -> Array:
    array = value if isinstance(value, LazyArray) else np.asarray(value)
    if array.dtype.hasobject:
        raise CheckpointError(f"The state at {path} holds a {type(value).__name__}, which is no JSON value or array.")
    return array


def copied(state: T) -> T:
    """A state that shares no large array with the run that it came from."""
    if isinstance(state, Large):
        return cast(T, Large({name: np.array(array[:] if array.shape else array) for name, array in state.items()}))
    if isinstance(state, dict):
        return cast(T, {key: copied(each) for key, each in state.items()})
    return cast(T, list(map(copied, state))) if isinstance(state, list) else state
