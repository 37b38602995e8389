"""The `info` that an environment's `compute_reward` reads: how replay keeps it, and hands it back."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tfrl.errors import DataError
from tfrl.nests import Columns, Nest

# A value is kept as float64 beside its place in this list, since one key may hold 0 now and 0.5 later. 0: absent.
_TYPES = (None, np.bool_, np.int64, np.float64)
_KINDS = {"b": 1, "i": 2, "u": 2, "f": 3}


class Info(dict[str, Nest]):
    """One step's. It tells `on_read` of each key that is looked up."""

    def __init__(self, items: Mapping[str, Nest], on_read: Callable[[str], None]) -> None:
        super().__init__(items)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Nest:
        self._on_read(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._on_read(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Nest = None) -> Nest:
        self._on_read(key)
        return super().get(key, default)


class Infos(Sequence[Info]):
    """Those of B steps, made only if they are read. `infos[3]` is a step's dict, and `infos["key"]` an array [B]."""

    def __init__(self, count: int, info_at: Callable[[int], Info]) -> None:
        self._places, self._info_at = range(count), info_at

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, key: int | slice | str) -> Nest:
        if isinstance(key, str):
            return np.array([info[key] for info in self])
        places = self._places[key]
        return list(map(self._info_at, places)) if isinstance(places, range) else self._info_at(places)

    def __contains__(self, key: object) -> bool:
        raise TypeError("A batch has no one answer. The function is now called row by row.")

    def get(self, key: str, default: Nest = None) -> np.ndarray:
        return np.array([info.get(key, default) for info in self])


def as_columns(infos: np.ndarray, shapes: Mapping[str, tuple[int, ...]]) -> Columns:
    """From an array of dicts, the keys of `shapes` as nests of numbers with the same leading axes."""
    columns = {}
    for key, shape in shapes.items():
        values, kinds = np.zeros((*infos.shape, *shape)), np.zeros(infos.shape, np.int8)
        for place, info in np.ndenumerate(infos):
            if key in (info or ()):
                value = np.asarray(info[key])
                if value.dtype.kind not in _KINDS or value.shape != shape:
                    raise DataError(
                        f"compute_reward or compute_terminated reads info[{key!r}], so hindsight must store it. "
                        f"That takes numbers of one shape, {shape}, not {info[key]!r}."
                    )
                values[place], kinds[place] = value, _KINDS[value.dtype.kind]
        columns[key] = {"values": values, "kinds": kinds}
    return columns


def from_columns(columns: Columns, count: int) -> Infos:
    """The way back, for columns [count, ...]."""

    def check(key: str) -> None:
        if key not in columns:
            raise DataError(
                f"compute_reward or compute_terminated reads info[{key!r}], which it did not for the first steps, so "
                "hindsight has not stored it. Read that key in every call."
            )

    def info_at(row: int) -> Info:
        kept = ((key, each["values"][row], _TYPES[each["kinds"][row]]) for key, each in columns.items())
        return Info({key: value.astype(dtype) for key, value, dtype in kept if dtype is not None}, check)

    blank = Info({}, check)
    return Infos(count, info_at if columns else lambda row: blank)
