"""The columns of a replay buffer, in memory and as a saved state that is read a piece at a time."""

import functools
import json
import operator
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from tfrl import nests
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import CheckpointError, DataError
from tfrl.nests import Columns, Nest, Path
from tfrl.replay.frames import FRAME_OVERHEAD, FrameLayout, FramePool
from tfrl.storage.state import Array, Arrays, Json, pieces, row_bytes

Leaves: TypeAlias = dict[Path, np.ndarray]  # By a column's name, and then the keys down to one array of its nest.


class Table:
    """An array [capacity, ...] for each leaf. That of an image holds its frames' slots in a pool."""

    def __init__(self, capacity: int, skeleton: Nest, leaves: Leaves) -> None:
        self._skeleton = skeleton  # The rows' structure, with the position in `leaves` of each leaf.
        self._as_columns = nests.picker(skeleton)
        self._specs = {path: (leaf.shape[1:], leaf.dtype) for path, leaf in leaves.items()}
        self._arrays: Leaves = {}
        self._images: dict[Path, tuple[FrameLayout, FramePool]] = {}
        self._pools: dict[int, FramePool] = {}
        for path, leaf in leaves.items():  # `empty` touches no page until a row is written to it.
            if layout := frame_layout(path, leaf):
                pool = self._pools.setdefault(layout.frame_bytes, FramePool(layout.frame_bytes))
                self._images[path] = layout, pool
                self._arrays[path] = np.empty((capacity, layout.count), np.int64)
            else:
                self._arrays[path] = np.empty((capacity, *leaf.shape[1:]), leaf.dtype)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values()) + sum(pool.nbytes for pool in self._pools.values())

    def write(self, slots: np.ndarray, leaves: Leaves, num_filled: int) -> None:
        """Writes to consecutive `slots`, which may wrap. All that can fail comes before any change."""
        leaves = self._conform(leaves)
        if self._images:
            leaves.update(self._acquire_frames(leaves))
            overwritten = slots[slots < num_filled]
            for path, (_, pool) in self._images.items():
                pool.release(self._arrays[path][overwritten].ravel().tolist())
        first, last = int(slots[0]), int(slots[-1])
        where = slice(first, last + 1) if first <= last else slots
        for path, array in self._arrays.items():
            array[where] = leaves[path]

    def read(self, slots: np.ndarray) -> Columns:
        leaves = {path: array.take(slots, axis=0) for path, array in self._arrays.items()}
        for path, (layout, pool) in self._images.items():
            leaves[path] = layout.join(pool.read(leaves[path]))
        return self._as_columns(list(leaves.values()))

    @property
    def names(self) -> list[str]:
        return list(self._skeleton)

    def read_part(self, slots: np.ndarray, keys: Path) -> Nest:
        """The nest under a column's name and any further keys, at `slots` of any shape."""
        paths = list(self._arrays)

        def read(place: int) -> np.ndarray:
            leaf = self._arrays[paths[place]].take(slots, axis=0)
            if paths[place] not in self._images:
                return leaf
            layout, pool = self._images[paths[place]]
            return layout.join(pool.read(leaf)).reshape(*slots.shape, *layout.shape)

        return nests.map_leaves(read, functools.reduce(operator.getitem, keys, self._skeleton))

    def get_state(self, num_filled: int) -> tuple[Json, dict[str, np.ndarray]]:
        """A description fit for JSON, and views of the filled part."""
        state = {f"leaf_{index}": array[:num_filled] for index, array in enumerate(self._arrays.values())}
        num_blocks = {}
        for size, pool in self._pools.items():
            blocks = pool.blocks()
            num_blocks[str(size)] = len(blocks)
            state.update({f"frames_{size}_{index}": block for index, block in enumerate(blocks)})
        specs = [(path, shape, dtype.str) for path, (shape, dtype) in self._specs.items()]
        return {"outline": _outline(self._skeleton), "specs": specs, "num_blocks": num_blocks}, state

    @staticmethod
    def saved_layout(description: Json) -> tuple[Nest, Leaves]:
        """The skeleton and example leaves of the table that gave `description`."""
        leaves = {tuple(path): np.empty((0, *shape), dtype) for path, shape, dtype in description["specs"]}
        return _skeleton(description["outline"], list(leaves)), leaves

    def load(self, description: Json, state: Mapping[str, Array], sources: list[range]) -> None:
        """Fills an empty table's first slots from the saved slots `sources`, a piece at a time."""
        blocks = {
            int(size): [state[f"frames_{size}_{index}"] for index in range(count)]
            for size, count in description["num_blocks"].items()
        }
        for index, (path, array) in enumerate(self._arrays.items()):
            saved, filled = state[f"leaf_{index}"], 0
            if saved.shape[1:] != array.shape[1:] or max(run.stop for run in sources) > len(saved):
                raise ValueError(f"{_name(path)} has the shape {saved.shape}")
            layout, pool = self._images.get(path, (None, None))
            # Each frame's slot passes through a few Python numbers.
            size = row_bytes(array) if layout is None else FRAME_OVERHEAD * layout.count
            for piece in (piece for run in sources for piece in pieces(run, size)):
                rows = saved[piece]
                if layout is not None and pool is not None:
                    rows = pool.adopt(blocks[layout.frame_bytes], rows)
                array[filled : (filled := filled + len(rows))] = rows

    def _conform(self, leaves: Leaves) -> Leaves:
        if leaves.keys() != self._specs.keys():
            missing = [_name(path) for path in self._specs if path not in leaves]
            extra = [_name(path) for path in leaves if path not in self._specs]
            raise DataError(f"Replay needs the same columns every time. Missing: {missing}; new: {extra}.")
        conformed = {}
        for path, (shape, dtype) in self._specs.items():
            leaf = leaves[path]
            if leaf.shape[1:] != shape:
                raise DataError(f"Replay holds {_name(path)} with shape {shape} a row, not {leaf.shape[1:]}.")
            if leaf.dtype != dtype:
                with np.errstate(invalid="ignore"):
                    cast = leaf.astype(dtype)
                # Rounding a float is harmless; wrapping or truncating to an integer is not.
                if dtype.kind != "f" and not np.array_equal(cast, leaf):
                    raise DataError(f"Replay holds {_name(path)} as {dtype}; these {leaf.dtype} do not fit.")
                leaf = cast
            conformed[path] = leaf
        return conformed

    def _acquire_frames(self, leaves: Leaves) -> Leaves:
        held: Leaves = {}
        try:
            for path, (layout, pool) in self._images.items():
                held[path] = np.array(pool.acquire(layout.split(leaves[path]))).reshape(-1, layout.count)
        except BaseException:
            for path, slots in held.items():
                self._images[path][1].release(slots.ravel().tolist())
            raise
        return held


def frame_layout(path: Path, leaf: np.ndarray) -> FrameLayout | None:
    return FrameLayout.guess(leaf.shape[1:], leaf.dtype) if path[0] in ("obs", "new_obs") else None


def stored_part(rows: Mapping[str, Nest]) -> Columns:
    return {name: column for name, column in SampleBatch(rows).items() if name != "infos"}


def leaves_of(columns: Columns) -> tuple[Leaves, int]:
    """The arrays to store, and how many rows they have."""
    leaves = {path: np.asarray(leaf) for path, leaf in nests.with_paths(columns)}
    for path, leaf in leaves.items():
        if not leaf.ndim or leaf.dtype.kind not in "biuf":
            raise DataError(f"Replay needs {_name(path)} as numbers [rows, ...], not {leaf.dtype} {leaf.shape}.")
    counts = {len(leaf) for leaf in leaves.values()}
    if len(counts) != 1:
        lengths = {_name(path): len(leaf) for path, leaf in leaves.items()}
        raise DataError(f"Replay needs columns of one length, but got {lengths}.")
    return leaves, counts.pop()


def _outline(nest: Nest) -> Nest:
    """A nest's structure as a checkpoint holds it: None for an array, or else (kind, [(key, outline), ...])."""
    if isinstance(nest, Mapping):
        return "dict", [(key, _outline(child)) for key, child in nest.items()]
    if isinstance(nest, tuple | list):
        return "list" if isinstance(nest, list) else "tuple", list(enumerate(map(_outline, nest)))
    return None


def _skeleton(outline: Nest, paths: list[Path], path: Path = ()) -> Nest:
    if outline is None:
        return paths.index(path)
    kind, children = outline
    parts = {key: _skeleton(child, paths, (*path, key)) for key, child in children}
    return parts if kind == "dict" else (list if kind == "list" else tuple)(parts.values())


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def encoded(header: Json) -> np.ndarray:
    return np.frombuffer(json.dumps(header).encode(), np.uint8)


class SavedReplay:
    """What `ReplayBuffer.get_state` gave. Its arrays may still lie in a file."""

    def __init__(self, state: Mapping[str, Array]) -> None:
        self.state: Arrays = dict(state)
        try:
            self.header: Json = json.loads(state["header"][:].tobytes())
            self._size = min(self.header["num_added"] - self.header["origin"], self.header["capacity"])
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise CheckpointError(f"The saved replay buffer is incomplete or damaged: {error!r}.") from error

    def __len__(self) -> int:
        return self._size

    def slots(self, capacity: int | None) -> list[range]:
        """The saved slots that fill a buffer of `capacity`, in the order of its own. None: all, oldest first."""
        if capacity == self.header["capacity"]:
            return [range(self._size)]  # Rows keep their slots, so the same draws give the same rows.
        size = min(self._size, capacity or self._size)
        first = (self.header["num_added"] - size - self.header["origin"]) % self.header["capacity"]
        wrapped = max(first + size - self.header["capacity"], 0)
        return [range(first, first + size - wrapped), range(wrapped)]

    def priorities(self, slots: slice) -> np.ndarray | None:
        return self.state["priorities"][slots] if "priorities" in self.state else None

    def batches(self, capacity: int | None) -> Iterator[tuple[Columns, np.ndarray | None]]:
        """(rows, their priorities) for all of `slots(capacity)`."""
        if not self._size:
            return
        skeleton, leaves = Table.saved_layout(self.header["table"])
        for run in self.slots(capacity):
            for piece in pieces(run, sum(map(row_bytes, leaves.values()))):
                table = Table(count := piece.stop - piece.start, skeleton, leaves)
                table.load(self.header["table"], self.state, [range(piece.start, piece.stop)])
                yield table.read(np.arange(count)), self.priorities(piece)

    def set_discounts(self, gamma: float) -> None:
        """For rows of single steps, whose rewards do not depend on it."""
        for index, (path, _, dtype) in enumerate(self.header["table"]["specs"] if self._size else ()):
            if path == ["discounts"]:
                # A view of one number, which takes no memory.
                self.state[f"leaf_{index}"] = np.broadcast_to(np.array(gamma, dtype), self._size)

    def forget_random_state(self) -> None:
        self.header.pop("rng", None)
        self.state["header"] = encoded(self.header)
