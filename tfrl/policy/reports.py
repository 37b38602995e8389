"""The statistics of a run of updates, from what hooks return to what `learn_on_batch` does."""

import math
import warnings
from collections.abc import Mapping
from typing import NotRequired, TypeAlias, TypedDict

import numpy as np
import tensorflow as tf

from tfrl.errors import ConfigError, NonFiniteError
from tfrl.graph import packing
from tfrl.nests import Columns

Stats: TypeAlias = dict[str, tf.Tensor]  # Scalars, in a trace. NaN stands for absent, and "num_..." are summed.

UPDATES, SKIPPED = "num_updates", "num_skipped_updates"
# Followed by the name of one of several objectives. They only serve to say what happened, and are not reported.
TAKEN_BY, SKIPPED_BY = "num_taken_by:", "num_skipped_by:"
_ADVICE = "Look for a division by zero, a log of zero or a huge value in the loss, or lower lr."


class LearnResult(TypedDict):
    learner_stats: dict[str, float]
    td_error: NotRequired[np.ndarray]


def as_stats(given: object) -> Stats:
    if not isinstance(given, Mapping):
        raise ConfigError(f"update and stats_fn must return a dict of scalars, not {given!r}.")
    stats = {name: tf.cast(value, tf.float32) for name, value in given.items()}
    for name, value in stats.items():
        if name != "td_error" and value.shape.rank != 0:
            raise ConfigError(f"The statistic {name!r} must be a scalar, but has shape {value.shape}.")
    return stats


def report(result: Columns, num_rows: int) -> LearnResult:
    """From the arrays of `Learner.run_updates`. It raises if no update was whole, and warns if some were not."""
    values = {name: value.item() for name, value in packing.unpack(result["stats"]).items()}
    stats = {
        name: int(value) if name.startswith("num_") else value
        for name, value in values.items()
        if math.isfinite(value) and not name.startswith((TAKEN_BY, SKIPPED_BY))
    }
    if stats.get(SKIPPED, 0) >= stats[UPDATES]:
        raise NonFiniteError(f"{_what_failed(values)} {_ADVICE}")
    if stats.get(SKIPPED):
        warnings.warn(f"Updates with a non-finite gradient were skipped. {_ADVICE}", RuntimeWarning, stacklevel=2)
    stats.setdefault("count", num_rows)
    if "td_error" in result:
        return {"learner_stats": stats, "td_error": result["td_error"]}
    return {"learner_stats": stats}


def _what_failed(values: Mapping[str, float]) -> str:
    skipped, taken = (
        " and ".join(name.removeprefix(kind) for name, count in values.items() if name.startswith(kind) and count > 0)
        for kind in (SKIPPED_BY, TAKEN_BY)
    )
    if not skipped:
        return "A gradient was not finite (NaN or infinite), so it was not applied."
    moved = f" The {taken} loss did take a step, so those weights have moved." if taken else ""
    return f"The gradient of the {skipped} loss was not finite (NaN or infinite), so that step was skipped.{moved}"
