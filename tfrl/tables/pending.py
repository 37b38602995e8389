"""Tells rewards that will never come from those that are only slow."""

import numpy as np

_DAY = 86_400.0
_FEW, _FEW_SHARE = 10, 0.2

NEVER_COMING = (
    "Many old decisions have no reward, while new ones get theirs and none has earned 0. If only successes are "
    "reported, the decisions with a reward mislead. Open the Live with wait=, so that the others earn default_reward."
)


def will_never_come(times: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether the `rewards` [N] that are NaN, of decisions at `times` [N] in seconds, seem to be unreported zeros.

    Were they only slow, the oldest decisions would have theirs far more often than the newest. After an outage, or once
    the rewarded ones have been pruned, they would be missing from only a part of the log.
    """
    if len(times) < 4 or np.ptp(times) < _DAY or (rewards == 0).any():
        return False
    quarters = np.array_split(np.isnan(rewards[np.argsort(times, kind="stable")]), 4)
    are_missing_throughout = all(each.sum() > max(_FEW, _FEW_SHARE * len(each)) for each in quarters)
    return bool(are_missing_throughout and (~quarters[-1]).mean() > (~quarters[0]).mean() / 2)
