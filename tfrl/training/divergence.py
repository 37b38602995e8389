"""Notices action values that no policy could have, given the rewards."""

import math
import warnings
from collections.abc import Mapping

import numpy as np

from tfrl.codec.normalizers import CLIP, RewardNormalizer
from tfrl.nests import Columns

# Sound runs overshoot too, and a new network's values owe nothing to the rewards.
_MARGIN, _SLACK = 2.0, 5.0
_DRAWS_AT_ONCE = 64  # On one small draw, NumPy's calls would cost more than their arithmetic.


class ValueWatch:
    """A value is a discounted sum, so it lies between those of the least and the greatest reward earned for ever."""

    def __init__(self, gamma: float, normalizer: RewardNormalizer | None) -> None:
        self._gamma, self._normalizer = gamma, normalizer
        self._low = self._high = 0.0  # In the environment's terms.
        self._bonus, self._least_scale = 0.0, math.inf
        self._rows_seen = 0
        self._unread: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._is_watching = gamma < 1

    def note(self, rows: Columns) -> None:
        """Takes in rows [B], or sequences [B, T], that are learned from."""
        if self._is_watching and "discounts" in rows:
            self._unread.append((rows["rewards"], rows["discounts"], rows["terminateds"]))
            if len(self._unread) >= _DRAWS_AT_ONCE:
                self._read()

    def _read(self) -> None:
        if self._unread:
            rewards, discounts, terminateds = (np.concatenate(each, None) for each in zip(*self._unread, strict=True))
            # A discount that float32 rounds to 1 must not give infinity.
            limits = rewards / np.maximum(1 - discounts * np.logical_not(terminateds), 1e-8)
            self._low, self._high = min(self._low, limits.min()), max(self._high, limits.max())
            self._rows_seen, self._unread = self._rows_seen + len(limits), []

    def check(self, stats: Mapping[str, float], replay_size: int) -> None:
        """Warns, once, if the learner's "q_mean" is far outside that range."""
        if not self._is_watching:
            return
        self._read()
        # RE3 and SAC add to each reward.
        bonus = abs(stats.get("intrinsic_reward_mean", 0)) + abs(stats.get("alpha", 0) * stats.get("entropy", 0))
        self._bonus = max(self._bonus, bonus / (1 - self._gamma))
        low, high = self._low, self._high
        if self._normalizer is not None:
            self._least_scale = min(self._least_scale, float(self._normalizer.scale()))
            most = CLIP / (1 - self._gamma) ** 2  # Each of the rewards in a sum may reach the bound.
            low, high = max(low / self._least_scale, -most), min(high / self._least_scale, most)
        low, high = low - self._bonus, high + self._bonus
        margin, value = (_MARGIN - 1) * (high - low) + _SLACK, stats.get("q_mean", 0)
        # Until as many rows were drawn as replay holds, a rare reward may have been missed.
        if self._rows_seen >= replay_size and (value > high + margin or value < low - margin):
            self._is_watching = False
            warnings.warn(
                f"The Q values are diverging: their mean is {value:,.1f}, but with these rewards and "
                f"gamma={self._gamma:g} no true value lies outside the range {low:,.1f} to {high:,.1f}. Move the "
                "target network more slowly (target_network_update_freq, tau), lower lr or training_intensity, or "
                "scale large observations (normalize_observations).",
                RuntimeWarning,
                stacklevel=2,
            )
