"""RE3's `beta="auto"`: a weight in the units of the rewards."""

from collections.abc import Callable

import tensorflow as tf

from tfrl.codec.moments import Moments
from tfrl.graph.variables import AddVariable

# A bonus at every step pays for not finishing. Some hundreds of steps must together stay below a rare prize.
SHARE_OF_PRIZE = 0.005
_ROUNDING = 1e-6  # What centring leaves of rewards that are all alike, as a share of its offset.


class AutoWeight:
    """The larger of the rewards' steady part, |mean| - std, and a small share of the largest reward.

    A reward that comes at every step, such as a cost of 1, teaches nothing until the goal is found, and a bonus must be
    as large to show beside it. A rare reward has no steady part. Nor has a centred one.

    Args:
        add_variable: Registers the statistics.
        name: Their prefix.
        units: Gives the (scale, offset) of the rewards at present.
    """

    def __init__(self, add_variable: AddVariable, name: str, units: Callable[[], tuple[tf.Tensor, tf.Tensor]]) -> None:
        self._moments = Moments(add_variable, name, (), "learner")
        self._largest, self._units = add_variable(f"{name}/largest", 0.0, "learner"), units
        self.variables = [*self._moments.variables, self._largest]

    def observe(self, rewards: tf.Tensor, is_real: tf.Tensor) -> None:
        """Both are [rows]."""
        rewards = tf.cast(rewards, tf.float32) * self._units()[0]
        is_real &= tf.math.is_finite(rewards)
        self._moments.update(rewards, is_real)
        self._largest.assign(tf.maximum(self._largest, tf.reduce_max(tf.where(is_real, tf.abs(rewards), 0.0))))

    def value(self) -> tf.Tensor:
        steady = tf.cast(tf.abs(self._moments.mean) - tf.sqrt(self._moments.variance), tf.float32)
        scale, offset = self._units()
        weight = tf.maximum(steady, SHARE_OF_PRIZE * self._largest) / scale
        # Before any reward, the prize counts as 1.
        return tf.where(self._largest > _ROUNDING * tf.abs(offset), weight, SHARE_OF_PRIZE)
