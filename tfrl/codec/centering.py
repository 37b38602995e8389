"""`RewardCentering`: rewards, and so values, in units that do not depend on the user's."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfrl.codec.moments import Moments
from tfrl.graph.variables import AddVariable

_LONGEST_HORIZON = 1000.0  # Steps. Without discounting, a sum of rewards has no spread to measure.
_RESOLUTION = 1e-6  # Of a float32 reward, with a margin. A spread below this share of its size is rounding.
_LARGEST_REWARD = 10.0  # A rare reward adds little to the spread, and would otherwise swamp a network.


class RewardCentering:
    """Changes rewards so that each value V becomes (V - offset) / scale, whatever the policy.

    The offset is what the mean step is worth, for as long as episodes go on. Where nothing terminates, this is reward
    centring (Naik et al. 2024, arXiv:2405.09999). A step that terminates gives up the whole offset, which makes it
    shaping by a constant potential (Ng, Harada and Russell 1999), so the best policy stays the same there too.

    The scale is the spread that a return would have if its rewards were independent. No reward is clipped.

    Args:
        gamma: The discount per step.
        add_variable: Registers the statistics.
    """

    def __init__(self, gamma: float, add_variable: AddVariable) -> None:
        self._gamma = float(np.float32(gamma))  # As losses have it.
        # Of the steps that go on, and of those that terminate.
        self._moments = [Moments(add_variable, f"reward_{kind}", (), "shared") for kind in ("ongoing", "final")]
        self._lowest = add_variable("reward_lowest", np.zeros(2), "shared")
        self._highest = add_variable("reward_highest", np.zeros(2), "shared")
        self._offset = add_variable("reward_offset", np.float64(0), "shared")
        self._scale = add_variable("reward_scale", np.float64(1), "shared")
        self._is_flat = add_variable("reward_is_flat", False, "shared")

    def scale(self) -> tf.Tensor:
        return tf.cast(self._scale, tf.float32)

    def offset(self) -> tf.Tensor:
        return tf.cast(self._offset, tf.float32)

    def is_flat(self) -> tf.Tensor:
        """Whether steps were counted, and centring leaves nothing of their rewards."""
        return self._is_flat.read_value()

    def __call__(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.cast((tf.cast(rewards, tf.float64) - self._offset * self._share(batch)) / self._scale, tf.float32)

    def restored(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.cast(tf.cast(rewards, tf.float64) * self._scale + self._offset * self._share(batch), tf.float32)

    def _share(self, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """How much of the offset each row uses up: what its target does not get back from the next value."""
        discounts = tf.cast(batch["discounts"], tf.float64) if "discounts" in batch else np.float64(self._gamma)
        return 1 - discounts * (1 - tf.cast(batch.get("terminateds", False), tf.float64))

    def observe(self, batch: Mapping[str, tf.Tensor], running: tf.Tensor) -> tf.Tensor:
        """Counts steps, in any order and shape. `running` is handed back, for no return need be carried."""
        rewards = tf.cast(batch["rewards"], tf.float64)
        is_real = batch["loss_mask"] & tf.math.is_finite(rewards)
        kinds = [is_real & ~batch["terminateds"], is_real & batch["terminateds"]]
        if "discounts" in batch and self._gamma < 1:  # A sum of several steps counts as their mean.
            rewards = tf.where(kinds[0], rewards * (1 - self._gamma) / self._share(batch), rewards)
        had_any, endless = tf.stack([each.count > 0 for each in self._moments]), np.float64(np.inf)
        for moments, is_kind in zip(self._moments, kinds, strict=True):
            moments.update(rewards, is_kind)
        for bound, sign in ((self._lowest, -1), (self._highest, 1)):
            new = tf.stack([tf.reduce_max(tf.where(is_kind, sign * rewards, -endless)) for is_kind in kinds])
            furthest = tf.maximum(new, tf.where(had_any, sign * bound, -endless))
            bound.assign(tf.where(tf.math.is_finite(furthest), sign * furthest, bound))
        self._update_units()
        return running

    def _update_units(self) -> None:
        counts, means, variances = (tf.stack(each) for each in zip(*(m.variables for m in self._moments), strict=True))
        odds = tf.math.divide_no_nan(counts, tf.reduce_sum(counts))  # [2], as are the others.
        discounts = np.array([self._gamma, 0.0])
        offset = tf.math.divide_no_nan(tf.reduce_sum(odds * means), tf.reduce_sum(odds * (1 - discounts)))
        centres = offset * (1 - discounts)
        spread = tf.sqrt(tf.reduce_sum(odds * (variances + tf.square(means - centres))))
        reach = tf.reduce_max(tf.sign(counts) * tf.maximum(self._highest - centres, centres - self._lowest))
        horizon = 1 / tf.maximum(1 - tf.reduce_sum(odds * discounts**2), 1 / _LONGEST_HORIZON)
        # While all rewards are alike, their size is the only unit there is.
        size = tf.reduce_sum(odds * tf.abs(means))
        has_spread = spread > _RESOLUTION * size
        self._is_flat.assign(~has_spread & (tf.reduce_sum(counts) > 0))
        spread = tf.where(has_spread, spread, size)
        scale = tf.maximum(spread * tf.sqrt(horizon), reach / _LARGEST_REWARD)
        self._offset.assign(offset)
        self._scale.assign(tf.where(scale > 0, scale, np.float64(1)))
