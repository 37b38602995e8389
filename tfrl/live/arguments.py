"""Checks on what a live system passes: ids, rewards and costs."""

import uuid
from collections.abc import Collection, Mapping

import numpy as np

from tfrl.data.costs import read_costs
from tfrl.errors import LARGEST, ConfigError, DataError
from tfrl.live.journal import Id, Reward
from tfrl.nests import Nest
from tfrl.spaces.checks import as_array, refuse
from tfrl.tables.column import python_value
from tfrl.tables.table import Table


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


def checked_costs(given: Nest, names: Collection[str], count: int | None) -> list[dict[str, float]]:
    """The costs of these `names` for each of `count` decisions. With no `count`, those of one decision."""
    if not names:
        if given is not None:
            raise ConfigError("costs are for a learner with constraints, and this one has none.")
        return [{}] * (1 if count is None else count)
    if given is None:
        raise DataError(f"The learner has constraints, so a reward must come with costs, a dict of {list(names)}.")
    if count is None:
        return [read_costs(dict(given.items()) if hasattr(given, "items") else given, names, "costs")]
    table = Table.of(given, "costs")
    columns = {name: table[name].numbers(may_be_missing=False) for name in names}
    if any(len(column) != count for column in columns.values()):
        raise DataError(f"There are {count} ids, so each of the costs needs as many values.")
    return [read_costs({name: columns[name][row] for name in names}, names, "costs") for row in range(count)]


def is_several(given: object) -> bool:
    """Whether an argument has a value for each of several decisions."""
    return (
        hasattr(given, "__len__")
        and not isinstance(given, str | bytes | Mapping)
        and len(getattr(given, "shape", [0])) > 0
    )
