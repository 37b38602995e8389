"""Off-policy estimates for one-step decisions: IPS, SNIPS, the direct method and doubly robust, with intervals."""

import dataclasses
import math
import statistics
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from tfrl.config import Option
from tfrl.nests import Nest
from tfrl.ope import display
from tfrl.ope.live_logs import as_batch
from tfrl.ope.logs import WeightedLog, read_log
from tfrl.ope.regressors import predict_rewards
from tfrl.policy.policy import Policy

_FEW_ROWS = 100
_FEW_REWARDS = 10
_FITTED_MASS = 0.05  # How far from 1 the mean weight may be, for the error of fitted propensities.
_ESTIMATORS = {
    "ips": "inverse propensity scoring",
    "snips": "the same, self-normalised",
    "dm": "the direct method",
    "dr": "doubly robust: start with this one",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """An estimated mean reward, return or gain, with its confidence interval.

    The interval is for the true mean, at the `confidence` that was asked for. It is not the range of single rewards.

    Attributes:
        value: The best guess, in the units of the rewards.
        low: The lower end of the interval.
        high: The upper end of the interval.
    """

    value: float
    low: float
    high: float

    def __repr__(self) -> str:
        return "{} (confidence interval {} to {})".format(*display.rounded(self.value, self.low, self.high))


@dataclasses.dataclass(frozen=True, repr=False)
class Estimates:
    """What `estimate` found: four estimates of a decision's mean reward, each an `Estimate`. It prints as a table.

    A row's weight is the target's probability of the logged action, divided by the logged `action_prob`.

    Attributes:
        ips: Inverse propensity scoring, the mean of weight x reward. It is unbiased, and noisy.
        snips: Self-normalised `ips`, which is divided by the mean weight. It is steadier, and slightly biased.
        dm: The direct method, the reward that a ridge model predicts for each row when fitted on the other folds. Its
            bias cannot be seen from within, so its interval takes in that of `dr`.
        dr: Doubly robust: `dm`, corrected by the model's weighted errors. Start with this one.
        effective_sample_size: How many equally weighted rows would be as informative: the square of the weights' sum,
            divided by the sum of their squares.
        warnings: Reasons not to trust the estimates. There is one if the effective sample size is under 100, under 10
            rewarded rows count, the weights do not average 1, a cross-fit lacks much that the bandit knows, or the
            propensities were fitted.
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
        rows = [["estimator", "value", "low", "high", ""]]
        for name, meaning in _ESTIMATORS.items():
            numbers = dataclasses.astuple(getattr(self, name))  # All get the decimals that `dr` supports.
            cells = [display.rounded(each, self.dr.low, self.dr.high)[0] for each in numbers]
            rows.append([name.upper(), *cells, meaning])
        notes = [
            f"value is a decision's mean reward, and low to high its {100 * self.confidence:g}% confidence interval.",
            f"The effective sample size is {self.effective_sample_size:,.0f} of {self.count:,} decisions."
            + " The estimates are cross-fitted." * self.is_cross_fitted,
        ]
        return display.with_warnings([*display.table(rows), *notes], self.warnings)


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
    """Estimates the mean reward that a policy would have earned on logged decisions that each stand alone.

    It gives four estimates: by inverse propensity scoring, the same self-normalised (Swaminathan and Joachims 2015),
    by the direct method, and doubly robust (Dudik et al. 2011, arXiv:1103.4601). Rows are taken to be independent.
    Each end of an interval allows for one more row with a heavy weight and the most extreme reward, so a log without
    a click never gives an interval from 0 to 0. If the weights average clearly less than 1, the missing share may
    pay anything in the range of the rewards seen.

    **Rows that a bandit has learned.** A bandit keeps a sample of its rows' hashes. If it knows the log's rows again,
    each fold is judged by a stand-in that has not learned that fold, and so earns a little less than the bandit does.
    Rows of only a few categories also come again by chance, so they count as learned only if the log is all that the
    bandit has learned. The stand-in depends on how much it has learned:

    - Little more than the log, or only a part of it: a new bandit with the same settings, fitted on the other folds,
      or on a like part of them.
    - Much more: a copy from whose regressions the fold's rows are subtracted.
    - Much more, with `weights`, a `half_life` or a trainable Keras model: a new bandit as in the first case, with a
      warning, since it lacks the rest.

    **Slates.** The target must be a bandit, and is judged as `compute_slates` draws. The log has one of two forms:

    - A row for each slate, in which `action_prob` is each slot's, given those before it. The value is a whole slate's.
      A slot's reward may depend on the slots before it, so its weight is the product of theirs and its own (McInerney
      et al. 2020, arXiv:2007.12986), and late slots need many rows.
    - A row for each slot, with `position`, in which `action_prob` is that of the item in its position (Li et al. 2018,
      arXiv:1804.10488). The value is one slot's, and a reward must depend on the item and its position alone. The
      target's probability there is a mean over draws of the earlier slots: 8 with up to 8 arms, and down to one with
      over 32. The Open Bandit Dataset has this form.

    Args:
        target: A bandit, another policy with discrete actions, or each row's probabilities, `[N, K]`. Any but a bandit
            must not have been fitted on these rows, or the result flatters it. Another policy takes each row as the
            first step of an episode, and its several choices at once count as one, of at most 1,024 combinations. An
            exploration of your own is sampled 256 times for each row.
        batch: The log: `obs`, `actions`, `rewards`, and `action_prob`, the probability with which the logging policy
            drew each action. The last three are `[N, k]` for slates. It may also be a `Live.log()`, or for a bandit
            from `from_logs` a table like the first, whose `propensity` column is `action_prob`. If that is lacking,
            it comes from a cross-fitted logistic regression on the context, mixed with 1% of uniform choice, or with
            over 500 arms from the arms' frequencies.
        confidence: The intervals' level.
        folds: The number of parts that the log is dealt into. Each is judged by models that have not learned it.
        seed: Deals the rows into folds.
        explore: Whether a policy is judged as it explores. If False, it is judged by its greedy choice.
        position: For a log with a row for each slot, the column that says which slot.
        first_position: What that column calls the top slot. By default 0 if any row has that, and else 1.

    Returns:
        The estimates. Start with `dr`, and read the `warnings`.

    Example:
        ```python
        log = {"obs": [[0.0]] * 200, "actions": [0, 1] * 100, "rewards": [0, 1] * 100, "action_prob": [0.5] * 200}
        always_second = [[0.0, 1.0]] * 200
        print(tfrl.ope.estimate(always_second, log))
        ```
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
