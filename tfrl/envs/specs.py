"""The array specs of dm_env and TF-Agents as Gymnasium spaces, and which part of an observation is its action mask."""

import re
from collections.abc import Callable, Mapping

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tfrl import spaces
from tfrl.errors import ConfigError, UnsupportedSpaceError, suggest
from tfrl.nests import Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.masks import has_mask

_MOST_CATEGORIES = 100  # An observed integer with more values is taken for a quantity.
_MOST_CHOICES = 10**6  # TF-Agents gives an integer without bounds those of its dtype.
_IS_MASK = re.compile(r"(legal|valid|allowed|available)_(actions|moves)(_mask)?")
_MAY_BE_MASK = re.compile(r"mask|legal|valid|allowed|avail|feasib", re.IGNORECASE)
# The keys of TF-Agents' bandits whose arms have features, and tfrl's name for those features.
CONTEXT, PER_ARM, NUM_ARMS, ITEM = "global", "per_arm", "num_actions", "item"
WRAPPER = "tfrl.envs.TimeStepEnv"


def with_dicts(nest: Nest) -> Nest:
    """`nest` with plain dicts in place of its mappings and named tuples."""
    if isinstance(nest, Mapping):
        return {key: with_dicts(part) for key, part in nest.items()}
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return dict(zip(nest._fields, map(with_dicts, nest), strict=True))
    return tuple(map(with_dicts, nest)) if isinstance(nest, tuple | list) else nest


def space_of(spec: Nest, leaf_space: Callable[[Nest, str], gymnasium.Space], name: str) -> gymnasium.Space:
    """The space of a nest of specs, which an error calls `name`."""
    spec = with_dicts(spec)
    if isinstance(spec, dict):
        return Dict({key: space_of(part, leaf_space, f"{name}[{key!r}]") for key, part in spec.items()})
    if isinstance(spec, tuple):
        return Tuple([space_of(part, leaf_space, f"{name}[{index}]") for index, part in enumerate(spec)])
    if not isinstance(getattr(spec, "dtype", None), np.dtype) or spec.dtype.kind not in "fiub":
        raise UnsupportedSpaceError(
            f"The spec of {name} is {spec!r}, but tfrl takes arrays of numbers or booleans. Drop that part in a "
            "wrapper, or turn it into numbers."
        )
    return leaf_space(spec, name)


def _bounds(spec: Nest) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each element of a spec of numbers."""
    limits: Nest = np.finfo(spec.dtype) if spec.dtype.kind == "f" else np.iinfo(spec.dtype)
    low = np.full(spec.shape, getattr(spec, "minimum", limits.min), spec.dtype)
    high = np.full(spec.shape, getattr(spec, "maximum", limits.max), spec.dtype)
    if spec.dtype.kind == "f":  # TF-Agents writes an infinite bound as the largest float.
        low[low == limits.min], high[high == limits.max] = -np.inf, np.inf
    return low, high


def observation_leaf(spec: Nest, name: str) -> gymnasium.Space:
    shape = tuple(spec.shape)
    if spec.dtype.kind == "b":
        return Box(0, 1, shape, np.uint8) if len(shape) == 3 else MultiBinary(_length(shape)) if shape else Discrete(2)
    low, high = _bounds(spec)
    if spec.dtype.kind != "f" and not shape:
        count = int(high) - int(low) + 1
        if count <= _MOST_CATEGORIES or type(spec).__name__ == "DiscreteArray":
            return Discrete(count, start=int(low))
    return Box(low, high, shape, spec.dtype)


def action_leaf(spec: Nest, name: str) -> gymnasium.Space:
    shape = tuple(spec.shape)
    if spec.dtype.kind == "b":
        return Discrete(2) if np.prod(shape) == 1 else MultiBinary(_length(shape))
    low, high = _bounds(spec)
    if spec.dtype.kind == "f":
        return Box(low, high, shape, spec.dtype)
    counts = high.astype(float) - low + 1
    if not hasattr(spec, "maximum") or (counts > _MOST_CHOICES).any():
        raise UnsupportedSpaceError(
            f"The spec of {name} is {spec!r}. Each value of an integer is a choice of its own, so give it a minimum "
            f"and a maximum with at most {_MOST_CHOICES:,} values. For a quantity, use floats and round them."
        )
    if counts.size == 1:
        return Discrete(int(counts.item()), start=low.item())
    return MultiDiscrete(counts.astype(np.int64), start=low.astype(np.int64))


def _length(shape: tuple[int, ...]) -> int | tuple[int, ...]:
    return shape[0] if len(shape) == 1 else shape


def parts_of(space: gymnasium.Space) -> dict[str | int, gymnasium.Space]:
    if isinstance(space, Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces.items()) if isinstance(space, Dict) else {}


def find_mask(space: gymnasium.Space, choices: int, given: str | int | None, name: str) -> str | int | None:
    """The part of the observation that has to become its "action_mask". None if none has to."""
    parts = parts_of(space)
    fitting = [key for key, part in parts.items() if part.shape and np.prod(part.shape) == choices and len(parts) > 1]
    if given is False or (has_mask(space) and given in (None, MASK_KEY)):
        return None
    if given is not None:
        if given is True or given not in parts:
            hint = suggest(given, map(str, parts)) if parts else "It must be a dict or a tuple."
            raise ConfigError(f"action_mask is {given!r}, but {name}'s observation has no such part. {hint}")
        if given not in fitting or has_mask(space):
            raise ConfigError(
                f"{name}'s observation[{given!r}] is {parts[given]}. An action mask must have an entry for each of the "
                f"{choices} discrete choices, and be the only mask beside the other parts of the observation."
            )
        return given
    if len(named := [key for key in fitting if _IS_MASK.fullmatch(str(key))]) == 1:
        return named[0]
    _refuse_unnamed_mask(space, choices, name)
    return None


def _refuse_unnamed_mask(space: gymnasium.Space, choices: int, name: str) -> None:
    """Raises if some part of the observation may be a mask, by its name or by its spec."""
    leaves = list(spaces.leaves(space, "observation"))
    features = [(CONTEXT,), (PER_ARM,)] if {CONTEXT, PER_ARM} <= parts_of(space).keys() else []
    for path, leaf in leaves if len(leaves) > 1 else ():
        fits = bool(leaf.shape) and np.prod(leaf.shape or ()) == choices and path not in features
        if fits and (_is_flags(leaf) or any(_MAY_BE_MASK.search(str(key)) for key in path)):
            advice = (
                f"pass {WRAPPER}(env, action_mask={path[0]!r})"
                if len(path) == 1
                else f"move it to the top of the observation, under the key {MASK_KEY!r}"
            )
            raise ConfigError(
                f"{name}'s {spaces.describe('observation', path)} looks like an action mask, but its name does not "
                f"make that certain. If it is 1 for each action that is allowed, {advice}. If it is no mask, pass "
                f"{WRAPPER}(env, action_mask=False)."
            )


def _is_flags(space: gymnasium.Space) -> bool:
    """Whether `space` may be meant for zeros and ones: it has those bounds, or is of integers without any."""
    if not isinstance(space, Box):
        return isinstance(space, MultiBinary)
    is_unbounded = space.dtype.kind in "iu" and (space.high == np.iinfo(space.dtype.name).max).all()
    return bool(is_unbounded or ((space.low == 0) & (space.high == 1)).all())
