"""Encodes and decodes one leaf of an observation or action space. Any leading axes are allowed."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.spaces.named import whole_ids


def reshape_tail(values: tf.Tensor, rank: int, tail: tuple[int, ...]) -> tf.Tensor:
    """Gives the last `rank` axes the shape `tail`, whatever the leading axes are."""
    lead = values.shape[: values.shape.rank - rank]
    if tuple(values.shape[lead.rank :]) == tuple(tail):
        return values
    sizes = [tf.shape(values)[axis] if size is None else size for axis, size in enumerate(lead)]
    return tf.reshape(values, [*sizes, *tail])


def flatten_tail(values: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """[..., *shape] -> [..., prod(shape)]."""
    return reshape_tail(values, len(shape), (int(np.prod(shape)),))


def move_axis(values: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    """`np.moveaxis` for negative axes, so that the leading ones do not matter."""
    order = list(range(values.shape.rank))
    order.insert(values.shape.rank + destination, order.pop(source))
    return tf.transpose(values, order)


def encode_observation(leaf: spaces.Leaf, values: tf.Tensor, channels: str | None = None) -> tf.Tensor:
    """float32 features: categories one-hot, bytes scaled to [0, 1], images channels-last."""
    if isinstance(leaf, gym_spaces.Discrete):
        return tf.one_hot(_zero_based(leaf, values), int(leaf.n))
    if isinstance(leaf, gym_spaces.MultiDiscrete):
        parts = tf.unstack(flatten_tail(_zero_based(leaf, values), leaf.shape), leaf.nvec.size, axis=-1)
        return tf.concat([tf.one_hot(part, int(n)) for part, n in zip(parts, leaf.nvec.flat, strict=True)], -1)
    if isinstance(leaf, gym_spaces.MultiBinary):
        return flatten_tail(tf.cast(values, tf.float32), leaf.shape)
    features, high = tf.cast(arranged(leaf, values, channels), tf.float32), leaf.high
    if leaf.dtype == np.uint8 or (spaces.is_image(leaf, channels) and (high == 255).all()):
        scale = 1 / np.maximum(high, 1).astype(np.float32)
        features *= scale.flat[0] if (scale == scale.flat[0]).all() else arranged(leaf, tf.constant(scale), channels)
    return features


def arranged(leaf: spaces.Leaf, values: tf.Tensor, channels: str | None = None) -> tf.Tensor:
    """A `Box` observation with the axes that layers expect: channels last, and at least one."""
    assert isinstance(leaf, gym_spaces.Box)
    if spaces.is_image(leaf, channels) and spaces.is_channels_first(leaf, channels):
        return move_axis(values, -3, -1)
    needs_axis = leaf.shape == () or (len(leaf.shape) == 2 and spaces.is_image(leaf))
    return values[..., None] if needs_axis else values


def encode_action(leaf: spaces.Leaf, values: tf.Tensor) -> tf.Tensor:
    """`Discrete` as int32 [...]; the others flat, [..., d], with a bounded `Box` mapped onto [-1, 1]."""
    if isinstance(leaf, gym_spaces.Box):
        centre, radius = _affine(leaf)
        scaled = (tf.cast(values, centre.dtype) - centre) / radius
        return flatten_tail(tf.cast(scaled, tf.float32), leaf.shape)
    indices = _zero_based(leaf, values)
    return indices if isinstance(leaf, gym_spaces.Discrete) else flatten_tail(indices, leaf.shape)


def decode_action(leaf: spaces.Leaf, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """(an action that lies in `leaf`, the same before clipping and rounding), in the environment's terms."""
    if not isinstance(leaf, gym_spaces.Discrete):
        values = reshape_tail(values, 1, leaf.shape)
    if not isinstance(leaf, gym_spaces.Box):
        start = np.asarray(getattr(leaf, "start", 0), np.int64)
        ids = whole_ids(leaf)
        if ids is not None:
            values = tf.gather(ids - start, values)
        action = tf.cast(tf.cast(values, tf.int64) + start if start.any() else values, leaf.dtype)
        return action, action
    centre, radius = _affine(leaf)
    draw = centre + radius * tf.cast(values, centre.dtype)
    low, high = (bound.astype(centre.dtype) for bound in (leaf.low, leaf.high))
    action = tf.minimum(tf.maximum(draw if leaf.dtype.kind == "f" else tf.round(draw), low), high)
    return tf.cast(action, leaf.dtype), draw


def draw_space(space: gym_spaces.Space) -> gym_spaces.Space:
    """The space of an action space's `sampled_actions`."""
    if isinstance(space, gym_spaces.Dict):
        return gym_spaces.Dict({key: draw_space(part) for key, part in space.spaces.items()})
    if isinstance(space, gym_spaces.Tuple):
        return gym_spaces.Tuple(map(draw_space, space.spaces))
    if isinstance(space, gym_spaces.Box):
        return gym_spaces.Box(-np.inf, np.inf, space.shape, _draw_dtype(space))
    return space


def _draw_dtype(leaf: gym_spaces.Box) -> type[np.float32 | np.float64]:
    return np.float32 if leaf.dtype in (np.float16, np.float32) else np.float64


def _affine(leaf: gym_spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """(centre, radius) that map [-1, 1] onto a `Box`. Unbounded elements stay as they are."""
    bounded = spaces.is_bounded(leaf)
    low, high = np.where(bounded, leaf.low.astype(float), -1), np.where(bounded, leaf.high.astype(float), 1)
    radius = np.where(high > low, (high - low) / 2, 1)
    return np.asarray((high + low) / 2, _draw_dtype(leaf)), np.asarray(radius, _draw_dtype(leaf))


def _zero_based(leaf: spaces.Leaf, values: tf.Tensor) -> tf.Tensor:
    ids = whole_ids(leaf)
    if ids is not None:
        places = tf.searchsorted(ids, tf.reshape(tf.cast(values, tf.int64), [-1]))
        return tf.ensure_shape(tf.reshape(places, tf.shape(values)), values.shape)
    start = np.asarray(getattr(leaf, "start", 0), np.int64)
    return tf.cast(tf.cast(values, tf.int64) - start if start.any() else values, tf.int32)
