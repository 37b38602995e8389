"""What `loss_fn` and `optimizer_fn` may return."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf


class Loss(NamedTuple):
    """What a `loss_fn` may return in place of a bare scalar."""

    value: tf.Tensor
    stats: Mapping[str, tf.Tensor | float] | None = None  # Scalars to report.
    td_error: tf.Tensor | None = None  # [B], for priorities.


@dataclasses.dataclass(frozen=True)
class Objective:
    """An optimizer, the variables that it moves (None: the model's), and how many updates lie between steps."""

    optimizer: keras.Optimizer
    variables: Sequence[keras.Variable | tf.Variable] | None = None
    period: int = 1
