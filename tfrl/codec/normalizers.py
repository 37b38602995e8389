"""Running normalisation of observations and rewards."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tfrl import spaces
from tfrl.codec.features import Feature
from tfrl.codec.moments import Moments
from tfrl.data.returns import discounted_sums
from tfrl.graph.variables import AddVariable
from tfrl.spaces.lists import PRESENT

# A value far outside all that was seen must not swamp a network.
CLIP = 10.0
_RESOLUTION = 1e-13  # Of the float64 statistics, whose sums round a constant into a little spread.
_LEGACY_FLOOR = 1e-8  # On a variance. It flattens whatever comes in small units.


class ObservationNormalizer:
    """Standardises each element of some `Box` leaves. An element that has never varied becomes 0.

    What is observed waits until `commit`, so that a fragment is learned under the statistics that it was
    sampled with.

    Args:
        features: All leaves of the observation.
        is_wanted: Picks those to standardise.
        add_variable: Registers the statistics.
        column: Where a fragment holds the observations.
        is_legacy: Whether the variance has a fixed floor, as in the checkpoints of release 0.2.0.
    """

    def __init__(
        self,
        features: list[Feature],
        is_wanted: Callable[[Feature], bool],
        add_variable: AddVariable,
        column: str = "obs",
        is_legacy: bool = False,
    ) -> None:
        self._column, prefix = column, "obs" if column == "obs" else f"obs_{column}"
        self._is_legacy = is_legacy
        self.followers: list[ObservationNormalizer] = []  # Of other columns, which move when this does.
        self.moments: dict[spaces.Path, Moments] = {}
        self._waiting: dict[spaces.Path, Moments] = {}
        self._features = {feature.path: feature for feature in features}
        self._twins: dict[spaces.Path, spaces.Path] = {}
        for index, feature in enumerate(features):
            if is_wanted(feature):
                path, shape = feature.path, feature.leaf.shape or ()
                self.moments[path] = Moments(add_variable, f"{prefix}_moments/{index}", shape, "shared")
                self._waiting[path] = Moments(add_variable, f"{prefix}_waiting/{index}", shape, "learner")

    @property
    def columns(self) -> list[str]:
        return [self._column, *(name for each in self.followers for name in each.columns)]

    def __call__(self, path: spaces.Path, values: tf.Tensor) -> tf.Tensor:
        moments = self.moments[path]
        # A float64 leaf may have an offset that float32 would round its signal into.
        dtype = tf.float64 if values.dtype in (tf.float64, tf.int64) else tf.float32
        if self._is_legacy:
            std = tf.sqrt(moments.variance + _LEGACY_FLOOR)
        else:
            std, resolution = tf.sqrt(moments.variance), max(np.finfo(dtype.as_numpy_dtype).eps, _RESOLUTION)
            std = tf.where(std > np.float64(resolution) * tf.abs(moments.mean), std, np.float64(np.inf))
        scaled = (tf.cast(values, dtype) - tf.cast(moments.mean, dtype)) / tf.cast(std, dtype)
        return tf.clip_by_value(tf.cast(scaled, tf.float32), -CLIP, CLIP)

    def pool(self, first: str, second: str) -> None:
        """Makes two keys of the observation count each other's values too, for one may come to stand for the other."""
        for path in self.moments:
            twin = (second if path[:1] == (first,) else first, *path[1:])
            if path[:1] in ((first,), (second,)) and twin in self.moments:
                self._twins[path] = twin

    def observe(self, fragment: Mapping[str, tf.Tensor]) -> None:
        for path, waiting in self._waiting.items():
            seen, is_real = fragment[self._column], fragment["loss_mask"]
            if (home := self._features[path].list_path) is not None:  # The items of a list share their statistics.
                is_real = is_real[..., None] & (tf.cast(spaces.pick(seen, home)[PRESENT], tf.int32) > 0)
            waiting.update(spaces.pick(seen, path), is_real)
            if path in self._twins:
                self._waiting[self._twins[path]].update(spaces.pick(seen, path), is_real)
        for each in self.followers:
            each.observe(fragment)

    def commit(self) -> None:
        for path, waiting in self._waiting.items():
            self.moments[path].absorb(waiting)
        for each in self.followers:
            each.commit()


class RewardNormalizer:
    """Divides rewards by the standard deviation of the running discounted return (Engstrom et al. 2020,
    arXiv:2005.12729).

    Acting does not depend on it, so a fragment counts at once: the first is then scaled as well as the rest.
    """

    def __init__(self, gamma: float, add_variable: AddVariable, is_legacy: bool = False) -> None:
        self._gamma, self._floor = gamma, _LEGACY_FLOOR if is_legacy else 0.0
        self.moments = Moments(add_variable, "return_moments", (), "shared")

    def scale(self) -> tf.Tensor:
        # Returns that never vary, as in one-step episodes with one reward, have no spread to divide by.
        scale = tf.maximum(tf.sqrt(self.moments.variance + self._floor), 0.01 * tf.abs(self.moments.mean))
        return tf.cast(tf.where(scale > 0, scale, np.float64(1)), tf.float32)

    def offset(self) -> tf.Tensor:
        return tf.constant(0.0)

    def is_flat(self) -> tf.Tensor:
        return tf.constant(False)

    def __call__(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.clip_by_value(rewards / self.scale(), -CLIP, CLIP)

    def restored(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return rewards * self.scale()

    def observe(self, fragment: Mapping[str, tf.Tensor], running: tf.Tensor) -> tf.Tensor:
        """Counts a fragment [T, N]. `running` [N] carries each environment's return between fragments."""
        valid = fragment["loss_mask"]
        # A return waits through padding, as an agent's does between its turns.
        going_on = tf.cast(~valid | ~(fragment["terminateds"] | fragment["truncateds"]), tf.float32)
        rewards = tf.concat([running[None], tf.where(valid, fragment["rewards"], 0.0)], 0)
        carried = tf.concat([tf.ones_like(rewards[:1]), tf.where(valid, np.float32(self._gamma), 1.0)], 0)
        carried *= tf.concat([tf.ones_like(rewards[:2]), going_on[:-1]], 0)
        returns = discounted_sums(rewards[::-1], carried[::-1])[::-1][1:]
        self.moments.update(returns, valid)
        return returns[-1] * going_on[-1]
