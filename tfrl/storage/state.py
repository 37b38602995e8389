"""What a part hands to a checkpoint, and gets back."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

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
State: TypeAlias = tuple[Json, Arrays]  # What goes into the manifest, and into the file beside it.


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
