"""The four estimators, and intervals that stay wide where the logs say little."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.config import Option
from tfrl.ope.logs import read_logs
from tfrl.ope.reward_model import cross_fit

_FEW_ROWS = 100
_FEW_REWARDS = 10


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean reward for each decision, and its confidence interval."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True, repr=False)
class Estimates:
    """What `estimate` found. It prints as a table."""

    ips: Estimate
    snips: Estimate
    dm: Estimate
    dr: Estimate
    effective_sample_size: float
    warnings: list[str]
    count: int
    confidence: float

    def __repr__(self) -> str:
        lines = [f"{'estimator':<10}{'value':>12}{'low':>12}{'high':>12}"]
        for name in ("ips", "snips", "dm", "dr"):
            numbers = dataclasses.astuple(getattr(self, name))
            lines.append(f"{name.upper():<10}" + "".join(f"{number:>12.4g}" for number in numbers))
        lines.append(
            f"{100 * self.confidence:g}% intervals; effective sample size {self.effective_sample_size:,.0f} "
            f"of {self.count:,} rows"
        )
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def estimate(
    target: Any, batch: Mapping[str, Any], *, confidence: float = 0.95, folds: int = 5, seed: int = 0
) -> Estimates:
    """Estimates the mean reward that `target` would have earned on logged decisions.

    `ips` weights each reward by target probability / logged probability; `snips` divides by the weights' sum
    (Swaminathan and Joachims 2015); `dm` asks a ridge model of the rewards; and `dr` corrects that model by its
    weighted errors (Dudik et al. 2011, arXiv:1103.4601).

    Args:
        target: A bandit policy, judged as it explores, or each row's probabilities, [N, K]. It must not have been
            fitted on these rows.
        batch: `obs`, `actions`, `rewards`, and `action_prob`, with which the logging policy drew each action.
        confidence: The intervals' level.
        folds: Each row's reward is predicted by a model fitted on the other folds.
        seed: Deals the rows into folds.
    """
    confidence = Option(None, kind=float, above=0, high=1 - 1e-9).check(confidence, "confidence")
    logs = read_logs(target, batch)
    rewards, count = logs.rewards, len(logs.rewards)
    weights = logs.target_probs[np.arange(count), logs.actions] / logs.logged_probs
    logged, predicted = cross_fit(logs, Option(None, kind=int, low=2).check(folds, "folds"), seed)
    z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
    limits = _reward_limits(rewards)
    mass = weights.mean()
    # The root mean square weight, as the target meets rows. The largest weight would let one row decide.
    heavy = math.sqrt((weights**3).mean() / mass) if mass else 0.0
    # The weights average 1 if the logs cover all that the target does. What is clearly missing could pay anything.
    is_off = abs(mass - 1) > 3.5 * math.hypot(weights.std() / math.sqrt(count), heavy / count) + 1e-3
    unseen = 1 - mass if is_off and mass < 1 else 0.0

    def interval(value: float, terms: np.ndarray, baseline: float, scale: float = 1.0) -> Estimate:
        """`terms` [N] average to the value, and hold weight x (reward - `baseline`) / `scale`.

        The normal interval is too short where a few heavy rows decide. So each end is computed as if the logs had
        one more row, of a heavy weight and the most extreme reward (after Fay and Feuer 1997).
        """
        ends = []
        for sign, reach in zip((-1, 1), limits - baseline, strict=True):
            more = sign * max(sign * reach, 0.0) * heavy / scale / count
            margin = z * math.hypot(terms.std() / math.sqrt(count), more)
            ends.append(value + more + sign * (margin + unseen * max(sign * reach, 0.0)))
        low, high = (max(ends[0], 0.0) if limits[0] >= 0 else ends[0]), ends[1]
        if np.isin(rewards, (0, 1)).all():
            high = min(high, 1.0)
        return Estimate(float(value), float(min(low, value)), float(max(high, value)))

    ips = interval((weights * rewards).mean(), weights * rewards, 0.0)
    corrected = predicted + weights * (rewards - logged)
    dr = interval(corrected.mean(), corrected, float(np.clip(predicted.mean(), *limits)))
    ratio = ips.value / mass if mass else rewards.mean()
    snips = interval(ratio, weights * (rewards - ratio) / (mass or 1), ratio, mass or 1)
    # The model's bias cannot be seen from within, so its interval takes in that of the estimator which corrects it.
    direct = float(predicted.mean())
    dm = Estimate(direct, min(direct, dr.low), max(direct, dr.high))
    size = _effective_size(weights)
    found = _warnings(size, weights * rewards, mass if is_off else None)
    return Estimates(ips, snips, dm, dr, size, found, count, confidence)


def _reward_limits(rewards: np.ndarray) -> np.ndarray:
    """[least, greatest]. Rewards that never varied say nothing of their range: then it reaches from 0, to 1 for 0."""
    low, high = rewards.min(), rewards.max()
    return np.array([low, high] if low < high else sorted([0.0, high or 1.0]))


def _effective_size(weights: np.ndarray) -> float:
    """How many equally weighted rows would be as informative."""
    largest = abs(weights).max()
    return float(abs(weights / largest).sum() ** 2 / np.square(weights / largest).sum()) if largest else 0.0


def _warnings(size: float, earned: np.ndarray, odd_mass: float | None) -> list[str]:
    found = []
    if size < _FEW_ROWS:
        found.append(f"The effective sample size is only {size:.0f}. Log more rows, or explore more while logging.")
    if not earned.any():
        found.append("No rewarded row matches the target policy, so the logs give only a rough upper limit.")
    elif (rewarded := _effective_size(earned)) < _FEW_REWARDS:
        found.append(f"The estimates rest on the equivalent of {rewarded:.1f} rewarded rows.")
    if odd_mass is not None:
        cause = "the target takes actions that the logs lack, or " if odd_mass < 1 else ""
        found.append(f"The weights average {odd_mass:.3g}, not 1: {cause}action_prob is not the true probability.")
    return found
