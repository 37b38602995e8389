"""Running normalisation of observations and rewards."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tfrl import spaces
from tfrl.codec.features import Feature
from tfrl.data.returns import discounted_sums
from tfrl.graph.variables import AddVariable
from tfrl.spaces.lists import PRESENT

# A value far outside all that was seen must not swamp a network.
CLIP = 10.0
_RESOLUTION = 1e-13  # Of the float64 statistics, whose sums round a constant into a little spread.
_LEGACY_FLOOR = 1e-8  # On a variance. It flattens whatever comes in small units.
_LONGEST_HORIZON = 1000.0  # Steps. Without discounting, a sum of rewards has no spread to measure.
_REWARD_RESOLUTION = 1e-6  # Of a float32 reward, with a margin. A spread below this share of its size is rounding.
_LARGEST_REWARD = 10.0  # A rare reward adds little to the spread, and would otherwise swamp a network.
_DEVIATIONS = 2.5  # Rewards can stay further than this from their mean for no more than a seventh of all steps.


class RunningMoments:
    """The mean and variance of all values seen, in float64, merged as by Chan, Golub and LeVeque (1979).

    Before any value they are 0 and 1.
    """

    def __init__(self, add_variable: AddVariable, name: str, shape: tuple[int, ...], scope: str) -> None:
        self.count = add_variable(f"{name}/count", np.float64(0), scope)
        self.mean = add_variable(f"{name}/mean", np.zeros(shape), scope)
        self.variance = add_variable(f"{name}/variance", np.ones(shape), scope)
        self.variables = [self.count, self.mean, self.variance]

    def update(self, values: tf.Tensor, mask: tf.Tensor | None = None) -> None:
        """Adds `values` [..., *shape], where `mask` [...] is true."""
        shape = self.mean.shape
        values = tf.reshape(tf.cast(values, tf.float64), [-1, *shape])
        mask = tf.ones(tf.shape(values)[:1], tf.bool) if mask is None else mask
        # A compiled loop reports a NaN only afterwards, and it must not have stuck here.
        is_finite = tf.reduce_all(tf.math.is_finite(values), list(range(1, len(shape) + 1)))
        mask = tf.reshape(tf.reshape(mask, [-1]) & is_finite, [-1] + [1] * len(shape))
        count = tf.reduce_sum(tf.cast(mask, tf.float64))
        zero = tf.zeros((), tf.float64)
        mean = tf.math.divide_no_nan(tf.reduce_sum(tf.where(mask, values, zero), 0), count)
        squares = tf.reduce_sum(tf.where(mask, tf.square(values - mean), zero), 0)
        self._merge(count, mean, tf.math.divide_no_nan(squares, count))

    def absorb(self, other: "RunningMoments") -> None:
        """Moves all that `other` has seen into these."""
        self._merge(other.count, other.mean, other.variance)
        other.clear()

    def clear(self) -> None:
        self.count.assign(0.0)
        self.mean.assign(tf.zeros_like(self.mean))
        self.variance.assign(tf.ones_like(self.variance))

    def _merge(self, count: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> None:
        share = tf.math.divide_no_nan(count, self.count + count)
        gap = mean - self.mean
        self.variance.assign((1 - share) * self.variance + share * variance + share * (1 - share) * gap**2)
        self.mean.assign_add(share * gap)
        self.count.assign_add(count)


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
        self.followers: list[ObservationNormalizer] = []  # Those of other columns, which are updated with this one.
        self.moments: dict[spaces.Path, RunningMoments] = {}
        self._pending: dict[spaces.Path, RunningMoments] = {}
        self._features = {feature.path: feature for feature in features}
        self._pooled_with: dict[spaces.Path, spaces.Path] = {}
        for index, feature in enumerate(features):
            if is_wanted(feature):
                path, shape = feature.path, feature.leaf.shape or ()
                self.moments[path] = RunningMoments(add_variable, f"{prefix}_moments/{index}", shape, "shared")
                self._pending[path] = RunningMoments(add_variable, f"{prefix}_waiting/{index}", shape, "learner")

    @property
    def columns(self) -> list[str]:
        """The columns of a fragment that `observe` reads."""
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
        """Makes two keys of the observation share their statistics, as hindsight swaps one goal for the other."""
        for path in self.moments:
            partner = (second if path[:1] == (first,) else first, *path[1:])
            if path[:1] in ((first,), (second,)) and partner in self.moments:
                self._pooled_with[path] = partner

    def observe(self, fragment: Mapping[str, tf.Tensor]) -> None:
        """Counts the real steps of a raw fragment. They take effect at `commit`."""
        for path, pending in self._pending.items():
            seen, is_real = fragment[self._column], fragment["loss_mask"]
            if (list_path := self._features[path].list_path) is not None:  # The items of a list share their statistics.
                is_real = is_real[..., None] & (tf.cast(spaces.pick(seen, list_path)[PRESENT], tf.int32) > 0)
            pending.update(spaces.pick(seen, path), is_real)
            if path in self._pooled_with:
                self._pending[self._pooled_with[path]].update(spaces.pick(seen, path), is_real)
        for each in self.followers:
            each.observe(fragment)

    def commit(self) -> None:
        for path, pending in self._pending.items():
            self.moments[path].absorb(pending)
        for each in self.followers:
            each.commit()


class RewardNormalizer:
    """Divides rewards by the standard deviation of the discounted return (Engstrom et al. 2020, arXiv:2005.12729).

    Acting does not depend on it, so a fragment counts at once, and the first is scaled as well as the rest.

    Args:
        gamma: The discount per step.
        add_variable: Registers the statistics.
        is_legacy: Whether the variance has a fixed floor, as in the checkpoints of release 0.2.0.
    """

    def __init__(self, gamma: float, add_variable: AddVariable, is_legacy: bool = False) -> None:
        self._gamma, self._floor = gamma, _LEGACY_FLOOR if is_legacy else 0.0
        self.moments = RunningMoments(add_variable, "return_moments", (), "shared")

    def scale(self) -> tf.Tensor:
        # Returns that never vary, as in one-step episodes with one reward, have no spread to divide by.
        scale = tf.maximum(tf.sqrt(self.moments.variance + self._floor), 0.01 * tf.abs(self.moments.mean))
        return tf.cast(tf.where(scale > 0, scale, np.float64(1)), tf.float32)

    def offset(self) -> tf.Tensor:
        return tf.constant(0.0)

    def is_flat(self) -> tf.Tensor:
        return tf.constant(False)

    def value_range(self) -> tf.Tensor:
        """How far from 0 a scaled return may lie."""
        return tf.cast(tf.abs(self.moments.mean), tf.float32) / self.scale() + 2 * _DEVIATIONS

    def __call__(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.clip_by_value(rewards / self.scale(), -CLIP, CLIP)

    def restored(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Undoes the scaling, but not the clipping."""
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
        self._moments = [RunningMoments(add_variable, f"reward_{kind}", (), "shared") for kind in ("ongoing", "final")]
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
        """Whether all rewards so far were alike, so that centring leaves nothing of them."""
        return self._is_flat.read_value()

    def value_range(self) -> tf.Tensor:
        """How far from 0 a centred and scaled return may lie: that of unusual rewards which last a whole episode.

        It needs no order among the steps, which relabelled or shuffled rows do not have.
        """
        ongoing, final = self._moments
        goes_on = tf.math.divide_no_nan(ongoing.count, ongoing.count + final.count)
        horizon = 1 / tf.maximum(1 - self._gamma * goes_on, 1 / _LONGEST_HORIZON)
        usual = tf.abs(ongoing.mean - self._offset * (1 - self._gamma)) + tf.sqrt(ongoing.variance)
        furthest = _DEVIATIONS * usual * goes_on * horizon + self._reach(self._offset)
        return tf.cast(tf.maximum(furthest / self._scale, 1), tf.float32)

    def _reach(self, offset: tf.Tensor) -> tf.Tensor:
        """The size of the largest centred reward."""
        centres, counts = offset * np.array([1 - self._gamma, 1]), tf.stack([each.count for each in self._moments])
        return tf.reduce_max(tf.sign(counts) * tf.maximum(self._highest - centres, centres - self._lowest))

    def __call__(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.cast((tf.cast(rewards, tf.float64) - self._offset * self._share(batch)) / self._scale, tf.float32)

    def restored(self, rewards: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Undoes the centring and scaling."""
        return tf.cast(tf.cast(rewards, tf.float64) * self._scale + self._offset * self._share(batch), tf.float32)

    def _share(self, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Each row's share of the offset: 1 - its discount, or all of it if the episode terminates."""
        discounts = tf.cast(batch["discounts"], tf.float64) if "discounts" in batch else np.float64(self._gamma)
        return 1 - discounts * (1 - tf.cast(batch.get("terminateds", False), tf.float64))

    def observe(self, batch: Mapping[str, tf.Tensor], running: tf.Tensor) -> tf.Tensor:
        """Counts steps, in any order and shape. It needs no `running` return, and hands that back unchanged."""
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
        horizon = 1 / tf.maximum(1 - tf.reduce_sum(odds * discounts**2), 1 / _LONGEST_HORIZON)
        # While all rewards are alike, their size is the only unit there is.
        size = tf.reduce_sum(odds * tf.abs(means))
        has_spread = spread > _REWARD_RESOLUTION * size
        self._is_flat.assign(~has_spread & (tf.reduce_sum(counts) > 0))
        spread = tf.where(has_spread, spread, size)
        scale = tf.maximum(spread * tf.sqrt(horizon), self._reach(offset) / _LARGEST_REWARD)
        self._offset.assign(offset)
        self._scale.assign(tf.where(scale > 0, scale, np.float64(1)))
