"""Checks on what a live system passes: ids and rewards."""

import uuid
from collections.abc import Mapping

import numpy as np

from tfrl.errors import DataError
from tfrl.live.journal import Id, Reward
from tfrl.nests import Nest
from tfrl.runners.value_checks import LARGEST
from tfrl.spaces.checks import as_array, refuse
from tfrl.tables.column import python_value


def unwrapped(value: object) -> object:
    """A tensor or an array with no axis as the scalar that it holds."""
    value = value.numpy() if hasattr(value, "numpy") else value
    return value[()] if isinstance(value, np.ndarray) else value


def checked_id(given: object, name: str) -> Id:
    """The id of a decision or of an episode, as the text or the whole number that SQLite keeps exactly."""
    given = unwrapped(given)
    is_plain = isinstance(given, str | bytes | int | float | np.generic | uuid.UUID)
    value = python_value(given) if is_plain and not isinstance(given, bool | np.bool_) else None
    if isinstance(value, str) and (value.isascii() or value == value.encode(errors="replace").decode()):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value
    raise DataError(f"{name} must be text or a whole number of up to 64 bits, not {given!r:.80}.")


def checked_reward(given: Nest, name: str = "reward") -> Reward:
    """A number, or a list of them for a slate."""
    reward = as_array(given, name, np.float64)
    refuse(abs(reward) > LARGEST, reward, name, "that is too large to learn from")
    if reward.ndim > 1:
        raise DataError(f"{name} must be a number, or one for each slot of a slate, not shape {reward.shape}.")
    return reward.tolist()


def is_several(given: object) -> bool:
    """Whether an argument has a value for each of several decisions."""
    return (
        hasattr(given, "__len__")
        and not isinstance(given, str | bytes | Mapping)
        and len(getattr(given, "shape", [0])) > 0
    )
