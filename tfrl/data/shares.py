"""What a loss needs to know when it sees only one replica's share of a batch."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf

_total: contextvars.ContextVar[Callable[[tf.Tensor], tf.Tensor] | None] = contextvars.ContextVar("total", default=None)


@contextlib.contextmanager
def sharing(total: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    """Inside, `total` sums a tensor over the replicas. Gradients pass through it."""
    token = _total.set(total)
    try:
        yield
    finally:
        _total.reset(token)


def is_shared() -> bool:
    return _total.get() is not None


def over_replicas(values: tf.Tensor) -> tf.Tensor:
    """The sum of each replica's `values`."""
    total = _total.get()
    return values if total is None else total(values)
