"""`Constraints`: limits on costs, kept by a price on each that is taken from the rewards."""

import functools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfrl.codec.normalizers import RewardCentering, RewardNormalizer
from tfrl.codec.pid_rule import Pace, PidRule
from tfrl.data.costs import COST_STEPS, COSTS, IS_GREEDY
from tfrl.errors import DataError
from tfrl.graph.variables import AddVariable
from tfrl.nests import Nest


class Constraints:
    """Takes multiplier x (cost - limit) from each reward that is learned from, for each limit.

    A normalised reward stays near unit size however large the multipliers grow: it becomes a weighted mean of itself
    and of the costs, which are centred as it is.

    Args:
        limits: The largest mean of each cost.
        normalizer: That of the rewards, if they have one.
        gamma: The discount per step.
        pace: For the rule.
        add_variable: Registers the state.
    """

    def __init__(
        self,
        limits: Mapping[str, float],
        normalizer: RewardNormalizer | RewardCentering | None,
        gamma: float,
        pace: Pace,
        add_variable: AddVariable,
    ) -> None:
        def under(prefix: str, name: str, value: object, scope: str) -> tf.Variable:
            return add_variable(f"constraints/{prefix}{name}", value, scope)

        self.limits, self._normalizer = dict(sorted(limits.items())), normalizer
        self.rule = PidRule(
            np.array(list(self.limits.values()), np.float32).astype(float), pace, functools.partial(under, "")
        )
        self._costs = [RewardCentering(gamma, functools.partial(under, f"{index}/")) for index in range(len(limits))]
        own = functools.partial(under, "rewards/")
        self._rewards = normalizer if isinstance(normalizer, RewardCentering) else RewardCentering(gamma, own)

    def multipliers(self) -> tf.Tensor:
        """[K]: the reward that is given up for one unit of each cost, in the environment's terms."""
        return self._weights() * self._rewards.scale() / tf.stack([each.scale() for each in self._costs])

    def count(self, fragment: Mapping[str, Nest]) -> None:
        """Measures the units of the costs and the rewards in a raw fragment [T, N]."""
        if self._rewards is not self._normalizer:
            self._rewards.observe(fragment, tf.zeros(()))
        for centering, excess in zip(self._costs, self._excess(fragment), strict=True):
            centering.observe({**fragment, "rewards": excess}, tf.zeros(()))

    def observe(self, fragment: Mapping[str, Nest], timestep: tf.Tensor) -> None:
        """Counts a fragment that was sampled, and moves the multipliers. Without `is_greedy`, all its steps are."""
        self.count(fragment)
        costs, valid = [fragment[COSTS][name] for name in self.limits], fragment["loss_mask"]
        rows = tf.cast(tf.reshape(tf.stack(costs, -1), [-1, len(costs)]), tf.float64)
        self.rule.observe(rows, tf.reshape(valid, [-1]), tf.reshape(fragment.get(IS_GREEDY, valid), [-1]), timestep)

    def penalized(self, rewards: tf.Tensor, raw: Mapping[str, Nest]) -> tf.Tensor:
        """From `rewards` in the loss's units, and the `raw` batch that they are of, to those that the loss sees."""
        return (rewards - self._penalty(raw)) / self.dilution()

    def restored(self, rewards: tf.Tensor, raw: Mapping[str, Nest]) -> tf.Tensor:
        """Undoes `penalized`."""
        return rewards * self.dilution() + self._penalty(raw)

    def dilution(self) -> tf.Tensor:
        """What the penalised rewards are divided by."""
        return tf.constant(1.0) if self._normalizer is None else 1 + tf.reduce_sum(self._weights())

    def offset(self) -> tf.Tensor:
        """What centring the costs takes from the penalised values, in the environment's rewards."""
        offsets = tf.stack([each.offset() for each in self._costs])
        return -tf.reduce_sum(self.multipliers() * offsets) if self._normalizer is not None else tf.constant(0.0)

    def value_range(self, of_rewards: tf.Tensor) -> tf.Tensor:
        """How far from 0 the penalised values may lie, given how far those of the rewards alone may."""
        ranges = tf.stack([each.value_range() for each in self._costs])
        return (of_rewards + tf.reduce_sum(self._loss_weights() * ranges)) / self.dilution()

    def _weights(self) -> tf.Tensor:
        return tf.cast(self.rule.weights, tf.float32)

    def _loss_weights(self) -> tf.Tensor:
        """[K]: what a scaled cost is worth in the loss's units."""
        return self._weights() * self._rewards.scale() / (1.0 if self._normalizer is None else self._normalizer.scale())

    def _penalty(self, raw: Mapping[str, Nest]) -> tf.Tensor:
        pairs = zip(self._costs, self._excess(raw), strict=True)
        scaled = [
            tf.cast(excess, tf.float32) / centering.scale() if self._normalizer is None else centering(excess, raw)
            for centering, excess in pairs
        ]
        return tf.reduce_sum(self._loss_weights() * tf.stack(scaled, -1), -1)

    def _excess(self, raw: Mapping[str, Nest]) -> list[tf.Tensor]:
        """Each cost less its limit. An episode that ends early then gains nothing by that alone."""
        costs = raw.get(COSTS)
        if not isinstance(costs, Mapping) or not costs.keys() >= self.limits.keys():
            raise DataError(
                f"With constraints, each step needs the costs {list(self.limits)}: in the environment's info, which a "
                f"tensor environment does not have, or in a batch's {COSTS!r}, a dict with a column for each."
            )
        steps = tf.cast(raw.get(COST_STEPS, 1.0), tf.float64)
        return [
            tf.cast(costs[name], tf.float64) - float(np.float32(limit)) * steps for name, limit in self.limits.items()
        ]
