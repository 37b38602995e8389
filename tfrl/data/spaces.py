"""Gymnasium spaces as nests of leaves, and as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from tfrl.errors import UnsupportedSpaceError

Path: TypeAlias = tuple[str | int, ...]
Leaf: TypeAlias = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

MASK_KEY = "action_mask"
_ADVICE = {
    spaces.Text: "Drop it with gymnasium.wrappers.FilterObservation, or turn it into numbers in a wrapper.",
    spaces.Sequence: "Pad it to a fixed length, as a Box, in a wrapper.",
    spaces.Graph: "Pad its nodes and edges to fixed sizes, as a Dict of Boxes, in a wrapper.",
}


def leaves(space: spaces.Space, name: str = "space", path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """A space's leaves, in the order of `tree.flatten`: Dict keys are sorted."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if not space.spaces:
            raise UnsupportedSpaceError(f"The {describe(name, path)} is empty. Remove it in a wrapper.")
        if isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space.spaces):
            raise UnsupportedSpaceError(f"The keys of the {describe(name, path)} must be strings. Rename them.")
        keys: Any = sorted(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
        for key in keys:
            yield from leaves(space[key], name, (*path, key))
    elif isinstance(space, Leaf):
        if 0 in (space.shape or ()):
            raise UnsupportedSpaceError(f"The {describe(name, path)} has no elements. Remove it in a wrapper.")
        yield path, space
    else:
        raise UnsupportedSpaceError(
            f"The {describe(name, path)} is a {type(space).__name__}. tfrl takes Box, Discrete, MultiDiscrete "
            "and MultiBinary, and Dict and Tuple of them. "
            + _ADVICE.get(type(space), "Convert it to one of those in a Gymnasium wrapper.")
        )


def pack(space: spaces.Space, values: Iterator[Any]) -> Any:
    """The nest that has the shape of `space` and takes its leaves from `values`."""
    if isinstance(space, spaces.Dict):
        return {key: pack(space[key], values) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(pack(part, values) for part in space.spaces)
    return next(values)


def pick(nest: Any, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def describe(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)


def zeros(space: spaces.Space, *lead: int) -> Any:
    """A legal-looking value with leading axes `lead`, for tracing and for sizes. Masks allow everything."""
    arrays = []
    for path, leaf in leaves(space):
        fill = 1 if path[:1] == (MASK_KEY,) else getattr(leaf, "start", 0)
        arrays.append(np.full((*lead, *(leaf.shape or ())), fill, leaf.dtype))
    return pack(space, iter(arrays))


def is_image(leaf: spaces.Space) -> bool:
    """Whether a leaf is a picture: [H, W, C] or [C, H, W] from 5x5 up, or uint8 [H, W] from 16x16 up."""
    if not isinstance(leaf, spaces.Box):
        return False
    if len(leaf.shape) == 3:
        return min(leaf.shape[1:] if is_channels_first(leaf) else leaf.shape[:2]) >= 5
    return len(leaf.shape) == 2 and leaf.dtype == np.uint8 and min(leaf.shape) >= 16


def is_channels_first(leaf: spaces.Box) -> bool:
    """Whether the first of three axes is the smallest, and so holds the channels."""
    return len(leaf.shape) == 3 and leaf.shape[0] < min(leaf.shape[1:]) and leaf.shape[2] > 4


def to_json(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
    common = {"dtype": str(space.dtype), "shape": list(space.shape or ())}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **common, "low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **common, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **common, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", **common, "n": np.asarray(space.n).tolist()}


def from_json(saved: Mapping[str, Any]) -> spaces.Space:
    kind = saved["type"]
    if kind == "Dict":
        return spaces.Dict([(key, from_json(part)) for key, part in saved["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple([from_json(part) for part in saved["spaces"]])
    dtype, shape = np.dtype(saved["dtype"]).type, tuple(saved["shape"])
    if kind == "Box":
        low, high = (np.broadcast_to(np.array(saved[end], dtype), shape).copy() for end in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        return spaces.Discrete(saved["n"], start=saved["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(saved["nvec"], dtype, start=saved["start"])
    return spaces.MultiBinary(saved["n"])


def same(first: spaces.Space, second: spaces.Space) -> bool:
    """Equality, with Dict keys matched by name."""
    return [(path, to_json(leaf)) for path, leaf in leaves(first)] == [
        (path, to_json(leaf)) for path, leaf in leaves(second)
    ]


def _bound_to_json(bound: np.ndarray) -> Any:
    """Drops repeats along the leading axes. Infinities go as text, since JSON has none."""
    while bound.ndim and (bound == bound[0]).all():
        bound = bound[0]
    if np.isfinite(bound).all():
        return bound.tolist()
    return np.where(np.isfinite(bound), np.array(bound, object), np.array(bound, str).astype(object)).tolist()
