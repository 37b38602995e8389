"""The columns that `constraints` adds to a fragment, and how costs are read from an environment's `info`."""

import collections
import numbers
from collections.abc import Container, Iterable, Mapping

import numpy as np

from tfrl.errors import LARGEST, DataError, suggest
from tfrl.nests import Columns

COSTS = "costs"  # A dict with a column for each limit, in the environment's terms.
COST_STEPS = "cost_steps"  # How many steps those are of: 1, or in an n-step row the sum of the steps' discounts.
IS_GREEDY = "is_greedy"  # Whether the action was the one that an export would have taken.


def summed_in(names: Container[str]) -> tuple[str, ...]:
    """The columns of which an n-step row has a discounted sum. Without `COST_STEPS`, any `COSTS` are a user's own."""
    return ("rewards", COSTS, COST_STEPS) if COST_STEPS in names else ("rewards",)


def as_number(value: object) -> float | None:
    """A number, a flag or an array of one of those as a float. Otherwise None."""
    try:
        if isinstance(value, numbers.Real):
            return float(value)
        array = np.asarray(value if hasattr(value, "__array__") else ())
    except (OverflowError, RuntimeError, TypeError):  # A long hash, a duration, or another library's tensor.
        return None
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


def read_costs(info: object, names: Iterable[str], title: str = "The environment's info") -> dict[str, float]:
    """The costs of these `names` in one step's `info`, which an error calls `title`."""
    if not isinstance(info, Mapping):
        raise DataError(f"{title} must be a dict with a number for each of the constraints, not {info!r:.60}.")
    costs = {}
    for name in names:
        if name not in info:
            advice = suggest(name, map(str, info), "It has") if info else "It is empty."
            raise DataError(f"{title} has no {name!r}, which constraints needs at every step. {advice}")
        if (cost := as_number(info[name])) is None or not abs(cost) <= LARGEST:
            raise DataError(f"{title} has {info[name]!r:.60} for {name!r}, but a cost must be one finite number.")
        costs[name] = cost
    return costs


def cost_columns(batch: Columns, names: Iterable[str]) -> Columns:
    """`COSTS` and `COST_STEPS` for a batch of any shape: its own, or else from its `infos`. Padding gets zeros."""
    shape = np.shape(batch["rewards"])
    steps = {COST_STEPS: batch.get(COST_STEPS, np.ones(shape, np.float32))}
    if COSTS in batch:
        return steps | {COSTS: batch[COSTS]}
    costs = {name: np.zeros(shape, np.float32) for name in names}
    infos = np.asarray(batch["infos"]) if "infos" in batch else np.full(shape, {})
    for place in map(tuple, np.argwhere(batch.get("loss_mask", np.ones(shape, bool))).tolist()):
        for name, cost in read_costs(infos[place], costs).items():
            costs[name][place] = cost
    return steps | {COSTS: costs}


class InfoMeans:
    """The mean of each number in some `info` dicts, over the steps that have it."""

    def __init__(self) -> None:
        self._totals, self._counts = collections.defaultdict[str, float](float), collections.Counter[str]()

    def add(self, info: Columns) -> None:
        for name, value in info.items():
            if (number := as_number(value)) is not None:
                self._totals[name] += number
                self._counts[name] += 1

    def means(self) -> dict[str, float]:
        return {name: total / self._counts[name] for name, total in self._totals.items()}
