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

    Were they only slow, the oldest decisions would have theirs far more often than the newest.
    """
    if len(times) < 4 or np.ptp(times) < _DAY or (rewards == 0).any():
        return False
    oldest, *_, newest = np.array_split(np.isnan(rewards[np.argsort(times)]), 4)
    return bool(oldest.sum() > max(_FEW, _FEW_SHARE * len(oldest)) and (~newest).mean() > (~oldest).mean() / 2)
