"""The probabilities with which Thompson sampling plays each arm, computed without random draws."""

import functools
import math

import numpy as np
import tensorflow as tf

from tfrl.graph.compilation import in_chunks, size_of

NODES = 64  # Of the numerical integration.
_REACH = 5.5  # Standard deviations beyond which a normal density counts as 0.


def mask_scores(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Sets forbidden arms to -inf. Scores are in the rewards' units, so no finite number is surely low enough."""
    return scores if mask is None else tf.where(mask, scores, tf.constant(-math.inf, scores.dtype))


def probability_of_largest(mean: tf.Tensor, std: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """The probability that each allowed one of K independent normal scores is the largest. All are [B, K]."""
    mask = tf.ones_like(mean, tf.bool) if mask is None else mask
    return in_chunks(_integrate, size_of(mean, 1) * NODES, mean, std, mask)


def _integrate(mean: tf.Tensor, std: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """The integral over t of density_k(t) x product over the other arms of P(score < t), by the midpoint rule.

    The largest score is above the largest lower limit, `low`, so each arm matters only from there to at most
    2 `_REACH` of its own deviations further. Nodes whose spacing grows with their distance from `low` therefore
    resolve a well-known arm and an untried one at once.
    """
    mean -= tf.reduce_max(mask_scores(mean, mask), 1, keepdims=True)
    unit = tf.reduce_max(tf.where(mask, std, 0.0), 1, keepdims=True) + 1e-150
    mean, std = mean / unit, tf.maximum(std / unit, 1e-6)  # A score that is certain has no density.
    mean = mask_scores(mean, mask)
    low = tf.reduce_max(mean - _REACH * std, 1, keepdims=True)
    span = mean + _REACH * std - low
    matters = span > 0
    finest = _REACH * tf.reduce_min(tf.where(matters, std, 1.0), 1, keepdims=True)
    stretch = tf.math.log1p(tf.reduce_max(span, 1, keepdims=True) / finest) * ((np.arange(NODES) + 0.5) / NODES)
    # From here on all numbers are moderate, and float32 is several times as fast.
    start, slope = (tf.cast(tf.where(matters, part / std, 40.0), tf.float32) for part in (low - mean, finest))
    growth = tf.exp(tf.cast(stretch, tf.float32))[:, None]  # [B, 1, nodes]
    z = tf.minimum(start[..., None] + slope[..., None] * (growth - 1), 10.0) * 0.5**0.5  # [B, K, nodes]
    below = tf.maximum(tf.math.erfc(-z), 1e-9)
    all_below = tf.reduce_prod(0.5 * below, 1, keepdims=True)
    probs = slope * tf.reduce_sum(tf.exp(-z * z) / below * (all_below * growth), 2)
    probs = tf.where(matters, tf.cast(probs, tf.float64), 0.0)
    return probs / tf.reduce_sum(probs, 1, keepdims=True)


def item_points(points: int, items: int | tf.Tensor) -> tf.Tensor:
    """Fixed standard normal numbers [points, items]. Each item's are a window of one table, to keep exports small."""
    table = np.random.default_rng(0).standard_normal(8191)
    return tf.gather(table, (tf.range(points)[:, None] + 1023 * (tf.range(items) % len(table))) % len(table))


@functools.lru_cache(maxsize=4)
def normal_points(size: int) -> np.ndarray:
    """1,023 fixed points [1023, size] that cover a standard normal more evenly than random ones would."""
    # Short Sobol sequences repeat themselves in their later dimensions, so those come from a Latin hypercube.
    with tf.init_scope():
        even = tf.math.ndtri(tf.math.sobol_sample(min(size, 32), 1023, dtype=tf.float64)).numpy()
    rest = np.random.default_rng(0).permuted(np.repeat(even[:, :1], size - even.shape[1], 1), axis=0)
    return np.concatenate([even, rest], 1) / even[:, 0].std()
