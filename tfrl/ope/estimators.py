"""Off-policy estimates for one-step decisions: IPS, SNIPS, the direct method and doubly robust, with intervals."""

import dataclasses
import math
import statistics
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from tfrl.config import Option
from tfrl.nests import Nest
from tfrl.ope.live_logs import as_batch
from tfrl.ope.logs import WeightedLog, read_log
from tfrl.ope.regressors import predict_rewards
from tfrl.policy.policy import Policy

_FEW_ROWS = 100
_FEW_REWARDS = 10
_FITTED_MASS = 0.05  # How far from 1 the mean weight may be, for the error of fitted propensities.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean reward for each decision, and its confidence interval."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True, repr=False)
class Estimates:
    """What `estimate` found. It prints as a table.

    Attributes:
        ips: By inverse propensity scoring.
        snips: The same, self-normalised.
        dm: By the direct method.
        dr: The doubly robust estimate. Start with this one.
        effective_sample_size: How many equally weighted rows would be as informative.
        warnings: Reasons not to trust the estimates.
        count: The number of decisions.
        confidence: The intervals' level.
        is_cross_fitted: Whether the target had learned the rows, so that each was judged by a bandit that had not.
    """

    ips: Estimate
    snips: Estimate
    dm: Estimate
    dr: Estimate
    effective_sample_size: float
    warnings: list[str] = dataclasses.field(compare=False)
    count: int
    confidence: float
    is_cross_fitted: bool = False

    def __repr__(self) -> str:
        lines = [f"{'estimator':<10}{'value':>12}{'low':>12}{'high':>12}"]
        for name in ("ips", "snips", "dm", "dr"):
            numbers = dataclasses.astuple(getattr(self, name))
            lines.append(f"{name.upper():<10}" + "".join(f"{number:>12.4g}" for number in numbers))
        lines.append(
            f"{100 * self.confidence:g}% intervals; effective sample size {self.effective_sample_size:,.0f} "
            f"of {self.count:,} rows{'; cross-fitted' * self.is_cross_fitted}"
        )
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


@dataclasses.dataclass(frozen=True)
class DecisionTerms:
    """What a value, or the difference of two values on the same log, is the mean of."""

    terms: np.ndarray  # [decisions]
    weights: np.ndarray  # [N]: of the rows' rewards.
    reach: float  # The range of a decision's rewards.
    unknown: np.ndarray  # [2]: how much less and how much more the actions may pay that the log lacks.

    @classmethod
    def as_logged(cls, logs: WeightedLog) -> Self:
        """For the policy that made the log, which earned what it earned."""
        reach = np.ptp(_reward_limits(logs.rewards)) * len(logs.rewards) / logs.num_decisions
        terms = np.bincount(logs.decisions, logs.rewards, logs.num_decisions)
        return cls(terms, np.ones(len(logs.rewards)), reach, np.zeros(2))

    def __sub__(self, other: Self) -> Self:
        unknown = self.unknown + other.unknown[::-1]
        return type(self)(self.terms - other.terms, abs(self.weights - other.weights), self.reach, unknown)

    def estimate(self, confidence: float) -> Estimate:
        """Each end allows for one more decision, of a heavy weight and an extreme reward, as those of `estimate` do."""
        value, more = float(self.terms.mean()), self.reach * _heavy(self.weights) / len(self.terms)
        z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
        below, above = (more + z * math.hypot(self.terms.std() / len(self.terms) ** 0.5, more) + self.unknown).tolist()
        return Estimate(value, value - below, value + above)


def estimate(
    target: Policy | ArrayLike,
    batch: Nest,
    *,
    confidence: float = 0.95,
    folds: int = 5,
    seed: int = 0,
    explore: bool = True,
    position: str | None = None,
    first_position: Literal[0, 1] | None = None,
) -> Estimates:
    """Estimates the mean reward that `target` would have earned on logged decisions.

    `ips` weights each reward by target probability / logged probability; `snips` divides by the weights' sum
    (Swaminathan and Joachims 2015); `dm` asks a ridge model of the rewards; and `dr` corrects that model by its
    weighted errors (Dudik et al. 2011, arXiv:1103.4601). In a slate, a slot's weight is that of it and the slots
    before it (McInerney et al. 2020, arXiv:2007.12986), and the value is that of the whole slate.

    Args:
        target: A policy with discrete actions, or each row's probabilities, [N, K]. A bandit that has learned these
            rows is cross-fitted. Any other target must not have been fitted on them.
        batch: `obs`, `actions`, `rewards`, and `action_prob`, with which the logging policy drew each action. The
            last three are [N, k] for slates. Without `action_prob`, it is fitted. For a bandit from `from_logs`, a
            table like the one that it was fitted on.
        confidence: The intervals' level.
        folds: Each row's reward is predicted, and a bandit that has learned it is judged, without the row's fold.
        seed: Deals the rows into folds.
        explore: Whether a policy is judged as it explores, or as it acts without.
        position: For a log with a row for each slot, the column that says which. A row's `action_prob` is then that
            of its item in its slot, and so is its weight (Li et al. 2018, arXiv:1804.10488). The value is a slot's.
        first_position: What that column calls the top slot. By default 0 if any row has that, and else 1.
    """
    confidence = Option(None, kind=float, above=0, high=1 - 1e-9).check(confidence, "confidence")
    folds = Option(None, kind=int, low=2).check(folds, "folds")
    if first_position is not None:
        Option(None, kind=int, low=0, high=1).check(first_position, "first_position")
    return from_log(
        read_log(target, as_batch(batch, target), explore, position, first_position, folds, seed), confidence
    )[0]


def from_log(logs: WeightedLog, confidence: float) -> tuple[Estimates, DecisionTerms]:
    """The estimates, and what the doubly robust one is made of."""
    rewards, weights, count = logs.rewards, logs.weights, logs.num_decisions
    logged, predicted = predict_rewards(logs.context, logs.choices, rewards, logs.fold)
    z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
    limits, length = _reward_limits(rewards), len(rewards) / count

    def by_decision(terms: np.ndarray) -> np.ndarray:
        return np.bincount(logs.decisions, terms, count)

    def by_slot(terms: np.ndarray) -> np.ndarray:
        """[N]: the mean over the rows in the same slot as each."""
        return (np.bincount(logs.slots, terms) / np.bincount(logs.slots))[logs.slots]

    mass = weights.mean()
    heavy_weight = _heavy(weights)
    # The weights average 1 if the logs cover all that the target does. What is clearly missing could pay anything.
    mass_error = math.hypot(by_decision(weights - mass).std() / length / math.sqrt(count), heavy_weight / count)
    is_off = abs(mass - 1) > 3.5 * mass_error + (_FITTED_MASS if logs.has_fitted_propensities else 1e-3)
    unseen = 1 - mass if is_off and mass < 1 else 0.0

    def interval(value: float, terms: np.ndarray, baseline: float, scale: float = 1.0) -> Estimate:
        """`terms` [N] hold weight x (reward - `baseline`) / `scale`, and their sums for each decision vary as it does.

        The normal interval is too short where a few heavy rows decide. So each end is computed as if the logs had
        one more decision, of a heavy weight and the most extreme reward (after Fay and Feuer 1997).
        """
        ends = []
        for sign, reach in zip((-1, 1), length * (limits - baseline), strict=True):
            more = sign * max(sign * reach, 0.0) * heavy_weight / scale / count
            margin = z * math.hypot(by_decision(terms).std() / math.sqrt(count), more)
            ends.append(value + more + sign * (margin + unseen * max(sign * reach, 0.0)))
        low, high = (max(ends[0], 0.0) if limits[0] >= 0 else ends[0]), ends[1]
        if np.isin(rewards, (0, 1)).all():
            high = min(high, length)
        return Estimate(float(value), float(min(low, value)), float(max(high, value)))

    ips = interval((weights * rewards).sum() / count, weights * rewards, 0.0)
    corrected = predicted + weights * (rewards - logged)
    dr = interval(corrected.sum() / count, corrected, float(np.clip(predicted.mean(), *limits)))
    masses = np.where((masses := by_slot(weights)) > 0, masses, np.nan)
    ratios = np.where(np.isnan(masses), by_slot(rewards), by_slot(weights * rewards) / masses)
    snips = interval(
        ratios.sum() / count, np.nan_to_num(weights * (rewards - ratios) / masses), ratios.mean(), mass or 1
    )
    # The model's bias cannot be seen from within, so its interval takes in that of the estimator which corrects it.
    direct = float(predicted.sum() / count)
    dm = Estimate(direct, min(direct, dr.low), max(direct, dr.high))
    size = min(_effective_size(weights[logs.slots == slot]) for slot in range(logs.slots.max() + 1))
    warnings = _warnings(logs, size, mass if is_off else None)
    found = Estimates(ips, snips, dm, dr, size, warnings, count, confidence, logs.is_cross_fitted)
    unknown = unseen * length * abs(limits - np.clip(predicted.mean(), *limits))
    return found, DecisionTerms(by_decision(corrected), weights, length * np.ptp(limits), unknown)


def _heavy(weights: np.ndarray) -> float:
    """The root mean square weight, as the target meets rows. The largest weight would let one row decide."""
    return math.sqrt((weights**3).sum() / weights.sum()) if weights.any() else 0.0


def _reward_limits(rewards: np.ndarray) -> np.ndarray:
    """The least and the greatest reward. If all are equal, the range is from 0 to that, or to 1 if they are 0."""
    low, high = rewards.min(), rewards.max()
    return np.array([low, high] if low < high else sorted([0.0, high or 1.0]))


def _effective_size(weights: np.ndarray) -> float:
    """How many equally weighted rows would be as informative."""
    largest = abs(weights).max()
    return float(abs(weights / largest).sum() ** 2 / np.square(weights / largest).sum()) if largest else 0.0


def _warnings(logs: WeightedLog, size: float, odd_mass: float | None) -> list[str]:
    found, earned = [], logs.weights * logs.rewards
    if logs.knows_less:
        found.append(
            "The policy has learned these rows and many more, and they cannot be taken out of it. The estimates are "
            "those of a bandit like it that has learned this log alone, which may earn less."
        )
    if logs.has_fitted_propensities:
        found.append(
            "The log has no propensities (action_prob), so they were fitted to its features. The estimates are biased "
            "if the logging policy knew more than those, and the intervals do not allow for that."
        )
    if size < _FEW_ROWS:
        found.append(f"The effective sample size is only {size:.0f}. Log more rows, or explore more while logging.")
    if not earned.any():
        found.append("No rewarded row matches the target policy, so the logs give only a rough upper limit.")
    elif (rewarded := _effective_size(earned)) < _FEW_REWARDS:
        found.append(f"The estimates rest on the equivalent of {rewarded:.1f} rewarded rows.")
    if odd_mass is not None:
        cause = "takes actions that the logs lack" if odd_mass < 1 else "was fitted on these rows"
        found.append(
            f"The weights average {odd_mass:.3g}, not 1: the target {cause}, "
            "or action_prob is not the true probability."
        )
    return found
