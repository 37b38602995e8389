"""Running a bandit's tensor functions: one thread at a time, and one trace for any number of candidates."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tfrl import nests
from tfrl.bandits.codec import BanditCodec, CandidateCodec
from tfrl.graph.compilation import Compiled, Compiler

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

    def __init__(self, compiler: Compiler, codec: BanditCodec) -> None:
        self._compiler, self._codec = compiler, codec
        # For many rows: scoring is faster outside XLA, and fitting has shapes that depend on the data.
        self._graph = Compiler("graph")
        self._functions: dict[Hashable, Compiled] = {}

    def run(self, key: Hashable, function: Callable[..., Any], columns: dict[str, Any], *, learns: bool = False) -> Any:
        """`function(columns)`, from checked arrays to arrays."""
        compiler = self._compiler
        if compiler.is_eager:
            return compiler.run(key, function, columns)
        flat = nests.flatten(columns)
        rows = len(flat[0])
        has_fixed_arms = not isinstance(self._codec, CandidateCodec)
        if has_fixed_arms and (rows in _USUAL_ROWS or (compiler.mode == "xla" and not learns)):
            compiler = self._graph if rows > 1 and (learns or compiler.mode == "auto") else compiler
            key = (key, *columns, *[(leaf.shape, leaf.dtype) for leaf in flat])
            shapes = None if key in self._functions else [leaf.shape for leaf in flat]
        else:
            compiler, shapes = self._graph, []
            for (name, *path), leaf in nests.with_paths(columns):
                free = self._codec.free_axes(tuple(path)) if name == "obs" else 1
                shapes.append((1 if rows == 1 else None, *[None] * (free - 1), *leaf.shape[free:]))
            key = (key, *columns, *zip(shapes, [leaf.dtype for leaf in flat], strict=True))
        if key not in self._functions:
            specs = [tf.TensorSpec(shape, leaf.dtype) for shape, leaf in zip(shapes or (), flat, strict=True)]
            self._functions[key] = compiler.compile(
                lambda *leaves: function(nests.unflatten_as(columns, list(leaves))), specs
            )
        return self._functions[key].call(flat)
