"""Seeds for stateless random ops, which are the only ones that XLA keeps reproducible.

A stream of seeds is an int64 variable [key, counter], so a checkpoint holds its position.
"""

import contextlib
import contextvars
import itertools
import random
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

_python_random_lock = threading.RLock()
_exporting = contextvars.ContextVar("exporting", default=False)
_acting = contextvars.ContextVar[tf.Variable | None]("acting", default=None)


def derive(seed: int, *path: int) -> int:
    """An independent 31-bit seed for each path."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0] >> 1)


def fold(seed: tf.Tensor, branch: tf.Tensor | int) -> tf.Tensor:
    """Another int32[2] seed for each branch. The random op hashes it, so it need only be distinct."""
    return seed * tf.constant([1_000_003, 1]) + tf.convert_to_tensor([branch + 1, 0])


def new_stream(seed: int, *path: int) -> np.ndarray:
    """The initial value of a stream's variable."""
    return np.array([derive(seed, *path), 0], np.int64)


def advance(stream: tf.Variable) -> tf.Tensor:
    """The next int32[2] seed of a stream, as a tensor function."""
    if _exporting.get():
        return unseeded()
    return tf.cast(stream.assign_add([0, 1]), tf.int32)


@contextlib.contextmanager
def acting_from(stream: tf.Variable) -> Iterator[None]:
    """Inside, `current` gives this stream, so that noise which a model draws while it acts differs between copies."""
    token = _acting.set(stream)
    try:
        yield
    finally:
        _acting.reset(token)


def current(default: tf.Variable) -> tf.Variable:
    stream = _acting.get()
    return default if stream is None else stream


def taken(stream: tf.Variable, count: int) -> Iterator[tuple[int, int]]:
    """Yields the seeds that `advance` would give, outside any trace. The first `count` are reserved in one step."""
    while True:
        with tf.device(stream.device):
            stream.assign_add(np.array([0, count], np.int64), read_value=False)  # Its result is costly to make.
            key, last = stream.value().numpy().tolist()
        yield from zip(itertools.repeat(key), range(last - count + 1, last + 1))
        count = 1


def uniform(shape: tf.Tensor | Sequence[tf.Tensor | int], seed: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Draws from [0, 1). Under XLA, Philox needs no loop."""
    return tf.random.stateless_uniform(shape, seed, dtype=dtype, alg="philox")


def normal(shape: tf.Tensor | Sequence[tf.Tensor | int], seed: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    return tf.random.stateless_normal(shape, seed, dtype=dtype, alg="philox")


def unseeded() -> tf.Tensor:
    """A seed that differs on each call and each load of a SavedModel, even under a global seed."""
    # Every other unseeded op refuses to run after `enable_op_determinism()`, which the serving process may call.
    return tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int32)


@contextlib.contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Seeds the Keras layers made inside, which draw their seeds from `random`, and then restores `random`."""
    with _python_random_lock:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


@contextlib.contextmanager
def without_streams() -> Iterator[None]:
    """What is traced inside draws `unseeded` seeds, so that no random state reaches an export."""
    token = _exporting.set(True)
    try:
        yield
    finally:
        _exporting.reset(token)
