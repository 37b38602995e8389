"""Notices action values that no policy could have, given the rewards."""

import math
import warnings
from collections.abc import Mapping

import numpy as np

from tfrl.codec.codec import Codec
from tfrl.codec.normalizers import RewardCentering, RewardNormalizer
from tfrl.metrics import readable
from tfrl.nests import Columns

# Sound runs overshoot too, and a new network's values owe nothing to the rewards.
_MARGIN, _SLACK = 2.0, 5.0


def in_user_rewards(codec: Codec, stats: Mapping[str, float]) -> dict[str, float]:
    """A learner's statistics. Only under `legacy_normalizers` has it left them in the loss's units."""
    decoded = codec.decode_stats(stats) if codec.is_legacy else stats
    return {name: each if each is stats[name] else float(each) for name, each in decoded.items()}


class ValueWatch:
    """A value is a discounted sum, so it lies between those of the least and the greatest reward earned for ever."""

    def __init__(self, gamma: float, normalizer: RewardNormalizer | RewardCentering | None) -> None:
        self._gamma, self._normalizer = gamma, normalizer
        self._low = self._high = 0.0  # In the environment's terms.
        self._bonus, self._least_scale = 0.0, math.inf
        self._rows_seen = 0
        self._is_watching = gamma < 1

    def note(self, rows: Columns) -> None:
        """Takes in rows [B], or sequences [B, T], that are learned from."""
        if self._is_watching and "discounts" in rows:
            # A discount that float32 rounds to 1 must not give infinity.
            limits = rows["rewards"] / np.maximum(1 - rows["discounts"] * np.logical_not(rows["terminateds"]), 1e-8)
            self._low, self._high = min(self._low, limits.min()), max(self._high, limits.max())
            self._rows_seen += limits.size

    def check(self, stats: Mapping[str, float], replay_size: int) -> None:
        """Warns, once, if the learner's "q_mean" is far outside that range."""
        if not self._is_watching:
            return
        scale = 1.0 if self._normalizer is None else float(self._normalizer.scale())
        # RE3 and SAC add to each reward, in the loss's units.
        bonus = abs(stats.get("intrinsic_reward_mean", 0)) + abs(stats.get("alpha", 0) * stats.get("entropy", 0))
        self._bonus, self._least_scale = max(self._bonus, bonus / (1 - self._gamma)), min(self._least_scale, scale)
        low, high = self._low - self._bonus * scale, self._high + self._bonus * scale
        # Values that were learned under a smaller scale now read as larger.
        margin = (_MARGIN * scale / self._least_scale - 1) * (high - low) + _SLACK * scale
        value = stats.get("q_mean", 0)
        # Until as many rows were drawn as replay holds, a rare reward may have been missed.
        if self._rows_seen >= replay_size and (value > high + margin or value < low - margin):
            self._is_watching = False
            warnings.warn(
                f"The Q values are diverging: their mean is {readable(value)}, but with these rewards and "
                f"gamma={self._gamma:g} no true value lies outside the range {readable(low)} to {readable(high)}. Move "
                "the target network more slowly (target_network_update_freq, tau), lower lr or training_intensity, or "
                "scale large observations (normalize_observations).",
                RuntimeWarning,
                stacklevel=2,
            )
