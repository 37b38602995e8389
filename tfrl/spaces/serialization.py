"""Gymnasium spaces as JSON."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.spaces.lists import PaddedList
from tfrl.spaces.named import ColumnSpec, IdSpace, NamedBox, columns_of, table_space
from tfrl.spaces.structure import leaves

# Five 4K frames. A few bytes of JSON can declare any shape, and a Box holds several arrays of it.
_MOST_SAVED_VALUES = 2**27


def to_json(space: spaces.Space) -> dict[str, Any]:
    """`space` as JSON values, as checkpoints and saved data sets hold it."""
    if isinstance(space, NamedBox):
        return _plain_json(space) | {"names": space.names}
    columns = [each.to_json() for each in columns_of(space)]
    return {"type": "Table", "columns": columns, "space": _plain_json(space)} if columns else _plain_json(space)


def _plain_json(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, IdSpace):
        return {"type": "Ids", "ids": space.ids}
    if isinstance(space, PaddedList):
        return {
            "type": "Sequence",
            "item": to_json(space.item),
            "max_length": space.max_length,
            "stack": space.is_stacked,
        }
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
    """The space that `to_json` turned into `saved`."""
    kind = saved["type"]
    if kind == "Table":
        return table_space([ColumnSpec(**each) for each in saved["columns"]], from_json(saved["space"]))
    if kind == "Ids":
        return IdSpace(saved["ids"])
    if kind == "Sequence":
        return PaddedList(from_json(saved["item"]), saved["max_length"], saved["stack"])
    if kind == "Dict":
        return spaces.Dict([(key, from_json(part)) for key, part in saved["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple([from_json(part) for part in saved["spaces"]])
    dtype, shape = np.dtype(saved["dtype"]).type, tuple(saved["shape"])
    if math.prod(map(int, shape)) > _MOST_SAVED_VALUES:
        raise ValueError(f"a space of shape {shape} is too large to be real")
    if kind == "Box":
        low, high = (np.broadcast_to(np.array(saved[end], dtype), shape).copy() for end in ("low", "high"))
        box = spaces.Box(low, high, shape, dtype)
        return NamedBox(box, saved["names"]) if "names" in saved else box
    if kind == "Discrete":
        return discrete(saved["n"], saved["start"], dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(saved["nvec"], dtype, start=saved["start"])
    return spaces.MultiBinary(saved["n"])


def discrete(n: int, start: int, dtype: type[np.integer]) -> "spaces.Discrete[np.integer]":
    """A `Discrete` of any dtype. Gymnasium 1.1's constructor takes none, but a checkpoint may come from a later one."""
    space: spaces.Discrete[np.integer] = spaces.Discrete(n, start=start)
    space.dtype, space.n, space.start = np.dtype(dtype), dtype(n), dtype(start)
    return space


def same(first: spaces.Space, second: spaces.Space) -> bool:
    """Whether two spaces are equal, whatever the order of their `Dict` keys. One may lack the other's columns."""
    if (own := columns_of(first)) and (other := columns_of(second)) and own != other:
        return False
    mine, theirs = ([(path, _plain_json(leaf)) for path, leaf in leaves(each)] for each in (first, second))
    return mine == theirs


def _bound_to_json(bound: np.ndarray) -> object:
    """Drops repeats along the leading axes. Infinities go as text, since JSON has none."""
    while bound.ndim and (bound == bound[0]).all():
        bound = bound[0]
    if np.isfinite(bound).all():
        return bound.tolist()
    return np.where(np.isfinite(bound), np.array(bound, object), np.array(bound, str).astype(object)).tolist()
