"""Lets a user's traced function use Python's `if` and `for` on tensors, through AutoGraph."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

# AutoGraph slows tracing and rewords errors, so it is on only for a second try at a trace that needs it.
converting = contextvars.ContextVar("converting", default=False)


def call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for a function that a user may have written."""
    if not converting.get():
        return function(*args)
    return _converted()(function, args)


def _apply(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return function(*args)


@functools.cache
def _converted() -> Callable[..., Any]:
    return tf.autograph.to_graph(_apply, recursive=True)
