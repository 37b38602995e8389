"""Gymnasium spaces as nests of leaves: walking them, describing them, and comparing two of them."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias

import numpy as np
from gymnasium import spaces

from tfrl.errors import UnsupportedSpaceError
from tfrl.nests import Nest, Path
from tfrl.spaces.named import IdSpace, whole_ids

Leaf: TypeAlias = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
Leaves: TypeAlias = tuple[np.ndarray, ...]  # The arrays of one value, in the order of `leaves`.

MASK_KEY = "action_mask"
# Some environments write "no bound" as the largest float.
_LARGEST_REAL_BOUND = 1e30
_ADVICE = {
    spaces.Text: "Drop it with gymnasium.wrappers.FilterObservation, or turn it into numbers in a wrapper.",
    spaces.Sequence: "Only an observation may hold one, outside any other list. Pad it in a wrapper.",
    spaces.Graph: "Pad its nodes and edges to fixed sizes, as a Dict of Boxes, in a wrapper.",
    dict: "Make it a gymnasium.spaces.Dict.",
}


def leaves(space: spaces.Space, name: str = "space", path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """Yields (path, leaf) for each leaf of `space`, in the order of `nests.flatten`: `Dict` keys are sorted.

    An unsupported space is an error, which calls it `name`. `path` is put before each path.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if not space.spaces:
            raise UnsupportedSpaceError(f"The {describe(name, path)} is empty. Remove it in a wrapper.")
        if isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space.spaces):
            raise UnsupportedSpaceError(f"The keys of the {describe(name, path)} must be strings. Rename them.")
        keys: Nest = sorted(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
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


def pack(space: spaces.Space, values: Iterator[Nest]) -> Nest:
    """The nest that has the shape of `space` and takes its leaves from `values`."""
    if isinstance(space, spaces.Dict):
        return {key: pack(space[key], values) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(pack(part, values) for part in space.spaces)
    return next(values)


def pick(nest: Nest, path: Path) -> Nest:
    """The part of `nest` that the keys in `path` lead to."""
    for key in path:
        nest = nest[key]
    return nest


def describe(name: str, path: Path) -> str:
    """How an error names the part of `name` at `path`, as in `obs['image']`."""
    return name + "".join(f"[{key!r}]" for key in path)


def zeros(space: spaces.Space, *lead: int) -> Nest:
    """A legal-looking value with leading axes `lead`, for tracing and for sizes. Masks allow everything."""
    arrays = []
    for path, leaf in leaves(space):
        fill = 1 if path[:1] == (MASK_KEY,) else getattr(leaf, "start", 0)
        if isinstance(leaf, spaces.Box) and leaf.dtype.kind in "iu":  # It may hold ids.
            fill = np.clip(fill, leaf.low, leaf.high)
        arrays.append(np.full((*lead, *(leaf.shape or ())), fill, leaf.dtype))
    return pack(space, iter(arrays))


def nbytes(space: spaces.Space) -> int:
    """The size in bytes of one value of `space`."""
    return sum(zeros(leaf).nbytes for _, leaf in leaves(space))


def is_image(leaf: spaces.Space, channels: str | None = None) -> bool:
    """Whether a leaf is a picture: [H, W, C] or [C, H, W] from 5x5 up, or uint8 [H, W] from 16x16 up."""
    if not isinstance(leaf, spaces.Box):
        return False
    if len(leaf.shape) == 3:
        return min(leaf.shape[1:] if is_channels_first(leaf, channels) else leaf.shape[:2]) >= 5
    return len(leaf.shape) == 2 and leaf.dtype == np.uint8 and min(leaf.shape) >= 16


def is_channels_first(leaf: spaces.Box, channels: str | None = None) -> bool:
    """Whether the first of three axes holds the channels: as `channels` says, or else if it is the smallest."""
    if channels is not None:
        return len(leaf.shape) == 3 and channels == "first"
    return len(leaf.shape) == 3 and leaf.shape[0] < min(leaf.shape[1:]) and leaf.shape[2] > 4


def is_bounded(leaf: spaces.Box) -> np.ndarray:
    """For each element, whether it has two real bounds."""
    return np.maximum(abs(leaf.low.astype(float)), abs(leaf.high.astype(float))) < _LARGEST_REAL_BOUND


class HasSpaces(Protocol):
    """Anything with an observation space and an action space, such as a policy, an environment or a data set."""

    @property
    def observation_space(self) -> spaces.Space: ...

    @property
    def action_space(self) -> spaces.Space: ...


def misfit(policy: HasSpaces, env: HasSpaces) -> str | None:
    """The name of the space that keeps `policy` from playing `env`, or None.

    The spaces may differ, as after learning from data, if the policy can read every observation and all its actions
    are legal.
    """
    if not _pairwise(_is_readable, policy.observation_space, env.observation_space):
        return "observation_space"
    # A mask has an entry for each choice.
    is_masked = any(path[:1] == (MASK_KEY,) for path, _ in leaves(env.observation_space))
    fits = same_actions if is_masked else lambda own, other: _pairwise(_lies_in, own, other)
    return None if fits(policy.action_space, env.action_space) else "action_space"


def check_playable(policy: HasSpaces, env: HasSpaces) -> None:
    """Raises if `policy` cannot play `env`. See `misfit`."""
    if name := misfit(policy, env):
        raise UnsupportedSpaceError(
            f"The environment's {name} is {getattr(env, name)}, but the policy's is {getattr(policy, name)}."
        )


def same_actions(first: spaces.Space, second: spaces.Space) -> bool:
    """Whether two action spaces allow the same values, whatever their dtypes."""
    return _pairwise(_lies_in, first, second) and _pairwise(_lies_in, second, first)


def _pairwise(holds: Callable[[Leaf, Leaf], bool], first: spaces.Space, second: spaces.Space) -> bool:
    mine, theirs = dict(leaves(first)), dict(leaves(second))
    return mine.keys() == theirs.keys() and all(
        leaf.shape == theirs[path].shape and holds(leaf, theirs[path]) for path, leaf in mine.items()
    )


def _is_readable(own: Leaf, given: Leaf) -> bool:
    is_float = isinstance(own, spaces.Box) and own.dtype is not None and own.dtype.kind == "f"
    return is_float or _lies_in(given, own)


def _lies_in(inner: Leaf, outer: Leaf) -> bool:
    if isinstance(outer, IdSpace):
        return isinstance(inner, IdSpace) and set(inner.ids) <= set(outer.ids)
    if isinstance(inner, IdSpace) and not inner.are_whole:
        return False
    (low, high), (least, most) = _bounds(inner), _bounds(outer)
    is_alike = isinstance(inner, spaces.Box) == isinstance(outer, spaces.Box)
    return is_alike and bool((low >= least).all() and (high <= most).all())


def _bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each element of `leaf`."""
    if isinstance(leaf, spaces.Box):  # In float32, so that a bound such as 0.4 compares equal across precisions.
        with np.errstate(over="ignore"):
            return leaf.low.astype(np.float32), leaf.high.astype(np.float32)
    if isinstance(leaf, spaces.MultiBinary):
        return np.zeros(()), np.ones(())
    if (ids := whole_ids(leaf)) is not None:
        return ids[0], ids[-1]
    count = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.asarray(leaf.start), np.asarray(leaf.start + count - 1)
