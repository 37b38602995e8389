"""Warnings of rows that a bandit learns without error, and the worse for them."""

import warnings
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec.features import Feature
from tfrl.nests import Nest

KEY = "reward_extremes"
_ENOUGH_ROWS = 100
_EXTREMES = 8  # As many like it, and a reward is no outlier.
_FAR = 20  # Times the range of the rest.
_TINY = 0.02  # A row's squared length, over the penalty.


class OutlierWatch:
    """Keeps the least and the greatest few rewards. A rare click is no outlier: all zeros have no range to leave."""

    def __init__(self) -> None:
        self._count, self._ends = 0, np.zeros(0)

    def after(self, rewards: np.ndarray) -> tuple[int, np.ndarray]:
        """Warns, and gives what `accept` must be told once these rewards are learned."""
        count, ends = self._count + len(rewards), self._ends
        is_first_look = self._count < _ENOUGH_ROWS
        if not is_first_look:
            low, high = (rewards[0], rewards[0]) if len(rewards) == 1 else (rewards.min(), rewards.max())
            if ends[_EXTREMES - 1] <= low and high <= ends[_EXTREMES]:
                return count, ends
        ends = np.sort(np.concatenate([ends, rewards]))
        ends = np.delete(ends, np.s_[_EXTREMES:-_EXTREMES])
        for side in (ends, -ends[::-1]) if count >= _ENOUGH_ROWS else ():
            sign, top, floor = 1 if side is ends else -1, side[_EXTREMES:], side[_EXTREMES - 1]
            ranges = np.where(top[:-1] > floor, top[:-1] - floor, abs(floor))
            gaps = np.flatnonzero((np.diff(top) > _FAR * ranges) & (ranges > 0))
            if len(gaps) and (is_first_look or (sign * rewards).max() > top[gaps[0]]):
                rest = sorted([sign * floor, sign * top[gaps[0]]])
                warnings.warn(
                    f"A reward of {sign * top[-1]:g} is an outlier: nearly all others lie between {rest[0]:g} and "
                    f"{rest[1]:g}. One such row can decide every choice. Set reward_range=(low, high) to bound it.",
                    stacklevel=4,
                )
        return count, ends

    def accept(self, count: int, ends: np.ndarray) -> None:
        self._count, self._ends = count, ends

    def get_state(self) -> dict[str, np.ndarray]:
        return {KEY: np.concatenate([[self._count], self._ends])}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        saved = np.array(state.get(KEY, [0.0]))
        self.accept(int(saved[0]), saved[1:])


class ScaleWatch:
    """Looks at the first rows for features so small that the penalty keeps their coefficients near 0."""

    def __init__(self, features: list[Feature], lambda_: float) -> None:
        boxes = [each for each in features if isinstance(each.leaf, gym_spaces.Box) and each.leaf.dtype.kind == "f"]
        self._sums, self._rows, self._lambda = {each.path: np.zeros(2) for each in boxes}, 0, lambda_

    def look(self, obs: Nest, count: int) -> None:
        if self._rows >= _ENOUGH_ROWS:
            return
        self._rows += count
        for path, sums in self._sums.items():
            values = spaces.pick(obs, path)[:: max(count // 1000, 1)]
            with np.errstate(over="ignore"):
                lengths = np.square(values.reshape(len(values), -1), dtype=np.float64).sum(1)
            sums += lengths.sum(), np.count_nonzero(lengths)
            if self._rows >= _ENOUGH_ROWS and sums[0] < _TINY * self._lambda * sums[1]:
                warnings.warn(
                    f"The features in {spaces.describe('obs', path)} are on a small scale: a row's length is about "
                    f"{(sums[0] / sums[1]) ** 0.5:.2g}, so the penalty lambda_={self._lambda:g} slows learning. "
                    'Standardise them, lower model["lambda_"], or use BanditTFPolicy.from_logs, which scales them.',
                    stacklevel=4,
                )
