"""Limits on costs, kept by Lagrange multipliers that a PID rule moves (Stooke et al. 2020, arXiv:2007.03964)."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.codec.normalizers import RewardCentering, RewardNormalizer, RunningMoments
from tfrl.data.costs import COST_STEPS, COSTS, IS_GREEDY, LARGEST_COST
from tfrl.errors import DataError
from tfrl.graph.variables import AddVariable
from tfrl.nests import Nest

# The rule's unit of time is about as long as a policy takes to follow a new multiplier.
_UPDATES_IN_A_LAG, _MOST_STEPS_IN_A_LAG = 2000, 20_000
_QUICK, _SLOW, _SLOWEST = 0.25, 1.0, 4.0  # Lags, over which the means of the cost and of its swings are taken.
_LARGEST_ERROR, _LARGEST_HASTE = 2.0, 5.0
_MARGIN = 1.5  # Swings.
# A weight is a multiplier in units of the rewards' spread over the cost's. The right one may be 0.02 or 2, so the rule
# moves its logarithm: a weight is _SMALL_WEIGHT x (exp(output) - 1).
_SMALL_WEIGHT, _LARGEST_WEIGHT = 0.02, 20.0
_LAGS_TO_MEET_A_LIMIT = 4.0
_IDLE_SHARE = 1 / 16  # Of the steps, which stay greedy while every limit is slack.
_LARGEST_OUTPUT = math.log1p(_LARGEST_WEIGHT / _SMALL_WEIGHT)


class Gains(NamedTuple):
    """Those of the rule, how far below a limit it may aim, and the share of the steps that are greedy if one binds."""

    proportional: float
    integral: float  # For each lag.
    derivative: float
    largest_margin: float
    greedy_share: float


# With replay a policy follows its multiplier at once, noise and all. Without it a policy only drifts that way, which
# calls for a rule that is mostly proportional; it wavers more; and it learns nothing from a greedy step.
_WITH_REPLAY, _ON_POLICY = Gains(0.3, 0.6, 0.3, 0.15, 0.5), Gains(2.0, 0.35, 0.3, 0.25, 0.25)


class Pace(NamedTuple):
    """What the rule must know of the algorithm."""

    updates_per_step: float
    first_step: int  # Before it nothing is learned, so the greedy policy is not worth measuring.
    replays: bool


class PidRule:
    """Moves the weight of each of K costs, so that the greedy policy's mean stays within its limit.

    Learning makes that mean swing, and a run may stop at any time. So the rule aims below the limit by the size of
    those swings, as far as it can measure them.
    """

    def __init__(self, limits: np.ndarray, pace: Pace, add_variable: AddVariable) -> None:
        self._limits, self._pace, zeros = limits, pace, np.zeros(len(limits))
        self._lags_per_step = max(pace.updates_per_step / _UPDATES_IN_A_LAG, 1 / _MOST_STEPS_IN_A_LAG)
        self._gains = _WITH_REPLAY if pace.replays else _ON_POLICY
        self.weights = add_variable("weights", zeros, "shared")
        self.greedy_share = add_variable(
            "greedy_share", np.float32(self._gains.greedy_share * (not pace.first_step)), "shared"
        )
        self.means = add_variable("means", np.stack([zeros, zeros]), "learner")  # Of the greedy costs: quick, and slow.
        self.counts = add_variable(
            "counts", np.zeros((2, 1)), "learner"
        )  # The greedy steps behind those, as they fade.
        self._lags_over = add_variable("lags_over", zeros, "learner")  # For how long each limit has been broken.
        self._lags_astray = add_variable("lags_astray", zeros, "learner")  # Signed: on one side of the aim.
        self._integral = add_variable("integral", zeros, "learner")
        self._swing = add_variable("swing", zeros, "learner")  # A mean square.
        self._lowest = add_variable("lowest", zeros + LARGEST_COST, "learner")
        self._moments = RunningMoments(add_variable, "moments", (len(limits),), "learner")

    def are_out_of_reach(self) -> tf.Tensor:
        """[K]: whether a limit has long been broken, and still is though its cost far outweighs the reward."""
        return (self._lags_over >= _LAGS_TO_MEET_A_LIMIT) & (self.weights > _LARGEST_WEIGHT / 2)

    def observe(self, costs: tf.Tensor, is_real: tf.Tensor, is_greedy: tf.Tensor, timestep: tf.Tensor) -> None:
        """Takes steps [B] and their costs [B, K], in float64."""
        gains = self._gains
        self._moments.update(costs, is_real)
        self._lowest.assign(tf.minimum(self._lowest, tf.reduce_min(tf.where(is_real[:, None], costs, self._lowest), 0)))
        # A large sample is still only one look at one policy.
        lags = tf.minimum(tf.reduce_sum(tf.cast(is_real, tf.float64)) * self._lags_per_step, _QUICK)
        greedy = tf.cast(is_real & is_greedy, tf.float64)[:, None]
        counts = self.counts.assign(self.counts * tf.exp(-lags / np.array([[_QUICK], [_SLOW]])) + tf.reduce_sum(greedy))
        change = tf.reduce_sum(greedy * costs, 0) - tf.reduce_sum(greedy) * self.means
        means = self.means.assign_add(tf.math.divide_no_nan(change, counts))
        quick, slow = tf.unstack((means - self._limits) * tf.sign(counts))

        # A cost may never fall far below its limit, as one that is mostly 0 cannot. Errors are in units of that room.
        spread = tf.sqrt(self._moments.variance)
        unit = tf.maximum(tf.clip_by_value(self._limits - self._lowest, spread / 20, spread), np.finfo(np.float32).tiny)
        quick, slow = (tf.clip_by_value(each / unit, -_LARGEST_ERROR, _LARGEST_ERROR) for each in (quick, slow))
        swing = self._swing.assign_add((tf.square(quick - slow) - self._swing) * (lags / _SLOWEST))
        margin = tf.minimum(_MARGIN * tf.sqrt(swing), gains.largest_margin)
        # The longer an error keeps its sign, the faster it is integrated, as in Rprop: a weight may have far to go.
        side = tf.sign(slow + margin)
        astray = (
            side
            * (tf.nn.relu(side * self._lags_astray) + lags)
            * tf.cast((side > 0) | (self._integral > 0), tf.float64)
        )
        haste = tf.minimum(1 + tf.abs(self._lags_astray.assign(astray)), _LARGEST_HASTE)
        error = tf.minimum(quick, 1) + margin  # It cannot be below -1, so it would take long to undo a larger one.
        integral = self._integral + gains.integral * haste * lags * error
        integral = self._integral.assign(tf.clip_by_value(integral, 0, _LARGEST_OUTPUT))
        output = integral + gains.proportional * error
        output += gains.derivative * tf.nn.relu(quick - slow) * tf.sign(integral)
        weights = self.weights.assign(_SMALL_WEIGHT * tf.math.expm1(tf.clip_by_value(output, 0, _LARGEST_OUTPUT)))

        self._lags_over.assign(tf.where(slow > 0, self._lags_over + lags, np.float64(0)))
        is_slack = tf.reduce_all(tf.equal(weights, 0)) & (counts[1, 0] > 0)
        share = tf.where(is_slack, _IDLE_SHARE, gains.greedy_share)
        self.greedy_share.assign(tf.where(timestep < self._pace.first_step, 0.0, share))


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
        self._is_centred = isinstance(normalizer, RewardCentering)
        own = functools.partial(under, "rewards/")
        self._rewards = normalizer if isinstance(normalizer, RewardCentering) else RewardCentering(gamma, own)

    def multipliers(self) -> tf.Tensor:
        """[K]: the reward that is given up for one unit of each cost, in the environment's terms."""
        return self._weights() * self._rewards.scale() / tf.stack([each.scale() for each in self._costs])

    def count(self, fragment: Mapping[str, Nest]) -> None:
        """Measures the units of the costs and the rewards in a raw fragment [T, N]."""
        if not self._is_centred:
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
