"""Whether a policy can play an environment whose spaces are not quite its own, as when it learned from data."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from gymnasium import spaces

from tfrl.errors import UnsupportedSpaceError
from tfrl.spaces.structure import MASK_KEY, Leaf, leaves


class HasSpaces(Protocol):
    @property
    def observation_space(self) -> spaces.Space: ...

    @property
    def action_space(self) -> spaces.Space: ...


def misfit(policy: HasSpaces, env: HasSpaces) -> str | None:
    """The name of a space in the way. The policy must read all observations, and give only legal actions."""
    if not _pairwise(_is_readable, policy.observation_space, env.observation_space):
        return "observation_space"
    # A mask has an entry for each choice.
    is_masked = any(path[:1] == (MASK_KEY,) for path, _ in leaves(env.observation_space))
    fits = same_actions if is_masked else lambda own, other: _pairwise(_lies_in, own, other)
    return None if fits(policy.action_space, env.action_space) else "action_space"


def check_playable(policy: HasSpaces, env: HasSpaces) -> None:
    if name := misfit(policy, env):
        raise UnsupportedSpaceError(
            f"The environment's {name} is {getattr(env, name)}, but the policy's is {getattr(policy, name)}."
        )


def same_actions(first: spaces.Space, second: spaces.Space) -> bool:
    """Equality, but for dtypes."""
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
    (low, high), (least, most) = _bounds(inner), _bounds(outer)
    is_alike = isinstance(inner, spaces.Box) == isinstance(outer, spaces.Box)
    return is_alike and bool((low >= least).all() and (high <= most).all())


def _bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(leaf, spaces.Box):  # A bound such as 0.4 is another number in each precision.
        with np.errstate(over="ignore"):
            return leaf.low.astype(np.float32), leaf.high.astype(np.float32)
    if isinstance(leaf, spaces.MultiBinary):
        return np.zeros(()), np.ones(())
    return np.asarray(leaf.start), np.asarray(
        leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1
    )
