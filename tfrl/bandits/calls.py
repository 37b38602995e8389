"""Running a bandit's tensor functions: one thread at a time, and one trace for any number of candidates."""

import threading
from collections.abc import Callable, Hashable

import tensorflow as tf

from tfrl import nests
from tfrl.bandits.codec import BanditCodec, CandidateCodec
from tfrl.graph.chunks import BUDGET
from tfrl.graph.compilation import Compiled, Compiler
from tfrl.nests import Columns, Nest

_USUAL_ROWS = {1, 256, 512, 1024, 2048}


class FairLock:
    """A re-entrant lock that a thread in a tight loop cannot take again ahead of one that is waiting."""

    def __init__(self) -> None:
        self._gate, self._lock = threading.Lock(), threading.Lock()
        self._owner: int | None = None
        self._depth = 0

    def __enter__(self) -> None:
        if self._owner != threading.get_ident():
            with self._gate:
                self._lock.acquire()
            self._owner = threading.get_ident()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()


class Calls:
    """The usual batch sizes have traces of their own, free of loops and shape arithmetic. The rest share one."""

    def __init__(self, compiler: Compiler, codec: BanditCodec, numbers_in_a_row: int) -> None:
        """`numbers_in_a_row` is about how many it takes to score one."""
        self._compiler, self._codec, self._most_for_xla = compiler, codec, max(BUDGET // numbers_in_a_row, 1)
        # For many rows: XLA is slow to compile scoring in chunks, and fitting has shapes that depend on the data.
        self._graph = Compiler("graph")
        self._functions: dict[Hashable, Compiled] = {}

    def run(self, key: Hashable, function: Callable[[Columns], Nest], columns: Columns, learns: bool = False) -> Nest:
        """`function(columns)`, from checked arrays to arrays."""
        compiler, flat, key = self._compiler, nests.flatten(columns), (key, *columns)
        rows = len(flat[0])
        if compiler.is_eager:
            return compiler.run(key, function, columns)
        is_usual = rows in _USUAL_ROWS or (compiler.mode == "xla" and not learns)
        if is_usual and not isinstance(self._codec, CandidateCodec):
            may_use_xla = rows == 1 if learns else (rows <= self._most_for_xla or compiler.mode != "auto")
            return (compiler if may_use_xla else self._graph).run(key, function, columns)
        layouts = []
        for (name, *path), leaf in nests.with_paths(columns):
            free = self._codec.free_axes(tuple(path)) if name == "obs" else 1
            layouts.append(((1 if rows == 1 else None, *[None] * (free - 1), *leaf.shape[free:]), leaf.dtype))
        if (key := (key, *layouts)) not in self._functions:
            specs = [tf.TensorSpec(*each) for each in layouts]
            self._functions[key] = self._graph.compile(
                lambda *leaves: function(nests.unflatten_as(columns, list(leaves))), specs
            )
        return self._functions[key].call(flat)
