"""`PidRule`: moves the Lagrange multipliers of `constraints` (Stooke et al. 2020, arXiv:2007.03964)."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.codec.normalizers import RunningMoments
from tfrl.errors import LARGEST
from tfrl.graph.variables import AddVariable

# The rule's unit of time is about as long as a policy takes to follow a new multiplier.
_UPDATES_IN_A_LAG, _MOST_STEPS_IN_A_LAG = 2000, 20_000
_QUICK, _SLOW, _SLOWEST = 0.25, 1.0, 4.0  # Lags, over which the means of the cost and of its swings are taken.
_LARGEST_ERROR, _LARGEST_HASTE = 2.0, 5.0
_MARGIN = 1.5  # Swings.
# A weight is a multiplier in units of the rewards' spread over the cost's. The right one may be 0.02 or 2, so the rule
# moves its logarithm: a weight is _SMALL_WEIGHT x (exp(output) - 1).
_SMALL_WEIGHT, _LARGEST_WEIGHT = 0.02, 20.0
_LAGS_TO_MEET_A_LIMIT, _NEGLIGIBLE_ERROR = 4.0, 0.01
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
        self._limits, self._first_step, zeros = limits, pace.first_step, np.zeros(len(limits))
        self._lags_per_step = max(pace.updates_per_step / _UPDATES_IN_A_LAG, 1 / _MOST_STEPS_IN_A_LAG)
        self._gains = _WITH_REPLAY if pace.replays else _ON_POLICY
        share = 0 if pace.first_step else self._gains.greedy_share
        self.weights = add_variable("weights", zeros, "shared")
        self.greedy_share = add_variable("greedy_share", np.float32(share), "shared")
        # The quick and the slow mean of the greedy costs, and the steps behind each, which fade.
        self.means = add_variable("means", np.stack([zeros, zeros]), "learner")
        self.counts = add_variable("counts", np.zeros((2, 1)), "learner")
        self._lags_over = add_variable("lags_over", zeros, "learner")  # For how long each limit has been broken.
        self._lags_astray = add_variable("lags_astray", zeros, "learner")  # Signed: on one side of the aim.
        self._integral = add_variable("integral", zeros, "learner")
        self._swing = add_variable("swing", zeros, "learner")  # A mean square.
        self._lowest = add_variable("lowest", zeros + LARGEST, "learner")
        self._moments = RunningMoments(add_variable, "moments", (len(limits),), "learner")

    def are_out_of_reach(self) -> tf.Tensor:
        """[K]: whether a limit has long been broken, and still is though its cost far outweighs the reward."""
        return (self._lags_over >= _LAGS_TO_MEET_A_LIMIT) & (self.weights > _LARGEST_WEIGHT / 2)

    def observe(self, costs: tf.Tensor, is_real: tf.Tensor, is_greedy: tf.Tensor, timestep: tf.Tensor) -> None:
        """Takes steps [B] and their costs [B, K], in float64. `timestep` is the count after them."""
        # A large sample is still only one look at one policy.
        lags = tf.minimum(tf.reduce_sum(tf.cast(is_real, tf.float64)) * self._lags_per_step, _QUICK)
        excess = self._greedy_excess(costs, tf.cast(is_real & is_greedy, tf.float64)[:, None], lags)
        unit, room = self._unit_and_room(costs, is_real)
        quick, slow = tf.unstack(tf.clip_by_value(excess / unit, -_LARGEST_ERROR, _LARGEST_ERROR))
        swing = self._swing.assign_add((tf.square(quick - slow) - self._swing) * (lags / _SLOWEST))
        margin = tf.minimum(_MARGIN * tf.sqrt(swing), self._gains.largest_margin * room)
        output = tf.clip_by_value(self._output(quick, slow, margin, lags), 0, _LARGEST_OUTPUT)
        weights = self.weights.assign(_SMALL_WEIGHT * tf.math.expm1(output))

        self._lags_over.assign(tf.where(slow > _NEGLIGIBLE_ERROR, self._lags_over + lags, np.float64(0)))
        is_slack = tf.reduce_all(tf.equal(weights, 0)) & tf.reduce_all(self.counts > 0)
        share = tf.where(is_slack, _IDLE_SHARE, self._gains.greedy_share)
        self.greedy_share.assign(tf.where(timestep < self._first_step, 0.0, share))

    def _greedy_excess(self, costs: tf.Tensor, greedy: tf.Tensor, lags: tf.Tensor) -> tf.Tensor:
        """[2, K]: the two means less the limits, once the rows that `greedy` [B, 1] marks are in them."""
        count = tf.reduce_sum(greedy)
        counts = self.counts.assign(self.counts * tf.exp(-lags / np.array([[_QUICK], [_SLOW]])) + count)
        change = tf.math.divide_no_nan(tf.reduce_sum(greedy * costs, 0) - count * self.means, counts)
        return (self.means.assign_add(change) - self._limits) * tf.sign(counts)

    def _unit_and_room(self, costs: tf.Tensor, is_real: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The unit of each error, and how far below its limit a cost can go in that unit, up to 1.

        The unit is the cost's spread. One that is mostly 0 can never fall so far, and then it is what room there is.
        """
        self._moments.update(costs, is_real)
        lowest = tf.minimum(self._lowest, tf.reduce_min(tf.where(is_real[:, None], costs, self._lowest), 0))
        room, spread = self._limits - self._lowest.assign(lowest), tf.sqrt(self._moments.variance)
        unit = tf.maximum(tf.clip_by_value(room, spread / 20, spread), np.finfo(np.float32).tiny)
        return unit, tf.clip_by_value(room / unit, 0, 1)

    def _output(self, quick: tf.Tensor, slow: tf.Tensor, margin: tf.Tensor, lags: tf.Tensor) -> tf.Tensor:
        """The sum of the three terms.

        The longer an error keeps its sign, the faster it is integrated, as in Rprop: a weight may have far to go.
        """
        side = tf.sign(slow + margin) * tf.cast((slow + margin > 0) | (self._integral > 0), tf.float64)
        astray = self._lags_astray.assign(side * (tf.nn.relu(side * self._lags_astray) + lags))
        rate = self._gains.integral * tf.minimum(1 + tf.abs(astray), _LARGEST_HASTE)
        error = tf.minimum(quick, 1) + margin  # It is seldom below -1, so a larger one would take long to undo.
        integral = self._integral.assign(tf.clip_by_value(self._integral + rate * lags * error, 0, _LARGEST_OUTPUT))
        rise = tf.nn.relu(quick - slow) * tf.sign(integral)
        return integral + self._gains.proportional * error + self._gains.derivative * rise
