"""Bootstrap intervals for a mean over seeds, and for the difference of two, that hold their level at few seeds.

A percentile bootstrap never leaves the range of its data, so at three seeds its "95%" interval holds the true mean
three times in four at best. This is a bootstrap-t (Efron and Tibshirani 1993, An Introduction to the Bootstrap): it
resamples the error of the mean in units of its standard error, which allows for a spread that is itself uncertain.

A few seeds have only a few distinct resamples, some with no spread at all, so each draw is smoothed with normal noise.
They also show their skew badly. So it is done a second time from the noise alone, which gives Student's interval, and
each end is the further of the two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEVEL = 0.95
LEAST_SEEDS = 3  # Two would give an interval thirteen times as wide as the gap between them.
_RESAMPLES = 20_000


class Interval(NamedTuple):
    """An estimate, and the range in which the truth is likely to lie."""

    value: float
    low: float
    high: float


def interval(scores: Sequence[float], baseline: Sequence[float] | None = None, resamples: int = _RESAMPLES) -> Interval:
    """The mean of `scores`, less that of `baseline`. The same numbers, in any order, give the same interval.

    Args:
        scores: One for each of at least `LEAST_SEEDS` independent runs.
        baseline: Those of other runs, which may differ in number and in spread.
        resamples: How many bootstrap samples to draw.
    """
    groups = [np.sort(scores)] + ([] if baseline is None else [np.sort(np.negative(baseline))])
    value = float(sum(group.mean() for group in groups))
    groups = [group for group in groups if group[0] < group[-1]]
    if not groups:
        return Interval(value, value, value)
    error, rng = np.sqrt(sum(group.var(ddof=1) / len(group) for group in groups)), np.random.default_rng(0)
    ends = []
    for is_normal in (False, True):
        draws = [_resampled(group, 1 if is_normal else 1 / len(group), resamples, rng) for group in groups]
        errors = np.sqrt(sum(each.var(1, ddof=1) / each.shape[1] for each in draws))
        ends += np.quantile(sum(each.mean(1) for each in draws) / errors, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
    return Interval(value, float(value - max(ends) * error), float(value - min(ends) * error))


def _resampled(group: np.ndarray, noise_share: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """[count, n] draws with a mean of 0 and the variance of `group`, of which `noise_share` is normal noise."""
    shape = (count, len(group))
    picked = rng.choice((group - group.mean()) / group.std(), shape)
    return group.std(ddof=1) * (np.sqrt(1 - noise_share) * picked + np.sqrt(noise_share) * rng.standard_normal(shape))
