"""A nest of arrays as bytes. Its layout, which says how to read them, is JSON and is stored once for all like it."""

import itertools
import json
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tfrl import nests
from tfrl.nests import Nest


def packed(nest: Nest) -> tuple[Hashable, bytes]:
    """(a key that tells apart the layouts of nests with one structure, the bytes of the leaves in order)."""
    leaves = nests.flatten(nest)
    return tuple([(leaf.dtype, leaf.shape) for leaf in leaves]), b"".join([leaf.tobytes() for leaf in leaves])


def layout_of(nest: Nest) -> str:
    """The JSON of a nest's structure, with each leaf's dtype and shape."""

    def describe(part: Nest) -> object:
        if isinstance(part, dict):
            return {"dict": [[key, describe(part[key])] for key in sorted(part)]}
        if isinstance(part, list | tuple):
            return {type(part).__name__: list(map(describe, part))}
        return {"array": [part.dtype.str, part.shape]}

    return json.dumps(describe(nest))


def reader_of(layout: str) -> Callable[[Sequence[bytes]], Nest]:
    """A function from the bytes of B nests that have this `layout` to one nest of arrays [B, ...]."""
    fields: list[tuple[np.dtype, list[int]]] = []

    def skeleton(part: dict[str, Nest]) -> Nest:
        ((kind, content),) = part.items()
        if kind == "dict":
            return {key: skeleton(each) for key, each in content}
        if kind != "array":
            return (tuple if kind == "tuple" else list)(map(skeleton, content))
        fields.append((np.dtype(content[0]), content[1]))
        return len(fields) - 1

    as_nest = nests.picker(skeleton(json.loads(layout)))
    edges = [0, *itertools.accumulate(dtype.itemsize * math.prod(shape) for dtype, shape in fields)]

    def read(rows: Sequence[bytes]) -> Nest:
        table = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), edges[-1])
        spans = zip(fields, itertools.pairwise(edges), strict=True)
        return as_nest(
            [table[:, a:b].copy().view(dtype).reshape(len(rows), *shape) for (dtype, shape), (a, b) in spans]
        )

    return read


def concatenated(parts: Sequence[Nest]) -> Nest:
    """Nests of arrays [B, ...] as one. A second axis that differs, as that of candidates may, is padded with zeros."""

    def join(*leaves: np.ndarray) -> np.ndarray:
        width = max(leaf.shape[1:2] for leaf in leaves)
        gaps = ([(0, 0), (0, width[0] - leaf.shape[1]), *[(0, 0)] * (leaf.ndim - 2)] if width else 0 for leaf in leaves)
        return np.concatenate([np.pad(leaf, gap) for leaf, gap in zip(leaves, gaps, strict=True)])

    return parts[0] if len(parts) == 1 else nests.map_leaves(join, *parts)
