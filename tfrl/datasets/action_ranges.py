"""Where logged quantities lie. A network's -1 to 1 must not be so much wider that it cannot tell them apart."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from tfrl.errors import DataError

_FEW_VALUES, _ENDS = 20, 0.01  # The bulk of the distinct values lacks that share at each end.
_STRAY_GAP = 10  # In multiples of the bulk's range.
_MOST_STRAYS, _STRAY_SHARE = 3, 0.001  # Of the rows. More are a pattern, such as a rare bulk order.
_TOO_WIDE, _WIDENED = 10, 5  # In multiples of the logged range.
_MOST_OUTSIDE = 0.05


def are_stray(actions: np.ndarray) -> np.ndarray:
    """[N, K]: the few `actions` [N, K] that are far beyond all others, as one in grams is among kilograms."""
    is_far = np.stack([_are_far(values) for values in actions.T], 1)
    return is_far & (np.count_nonzero(is_far.any(1)) <= max(_MOST_STRAYS, _STRAY_SHARE * len(actions)))


def _are_far(values: np.ndarray) -> np.ndarray:
    distinct = np.unique(values).astype(float)  # Rare orders among many zeros are not far.
    if len(distinct) < _FEW_VALUES:
        return np.zeros(len(values), bool)
    few = int(np.ceil(_ENDS * len(distinct)))
    low, high = distinct[few], distinct[-1 - few]
    return (values < low - _STRAY_GAP * (high - low)) | (values > high + _STRAY_GAP * (high - low))


def narrowed(bounds: Box, actions: np.ndarray) -> list[list[float]] | None:
    """An `action_range` for logged `actions` [N, ...]. None if they fill enough of their `bounds`."""
    pairs = np.stack([bounds.low.ravel(), bounds.high.ravel()], 1).astype(float)  # [K, 2]
    found = [_around(values, *pair) for values, pair in zip(actions.reshape(len(actions), -1).T, pairs, strict=True)]
    return None if np.array_equal(found, pairs) else found


def check_within(pairs: Sequence[Sequence[float]], actions: np.ndarray) -> None:
    """Raises if many logged `actions` [N, ...] lie outside an `action_range`, where the policy cannot follow them."""
    (low, high), flat = np.array(pairs, actions.dtype).T, actions.reshape(len(actions), -1)
    if (share := ((flat < low) | (flat > high)).any(1).mean()) > _MOST_OUTSIDE:
        raise DataError(
            f"{share:.0%} of the logged actions lie outside the policy's action_range, {pairs}. Check their unit, or "
            "train anew with a wider one."
        )


def _around(values: np.ndarray, low: float, high: float) -> list[float]:
    least, width = float(values.min()), float(values.max()) - float(values.min())
    if not 0 < _TOO_WIDE * width < high - low:
        return [float(low), float(high)]
    start = np.clip(least - (_WIDENED - 1) / 2 * width, low, high - _WIDENED * width)
    digits = 1 - int(np.floor(np.log10(width)))  # Rounded outwards, to be read and typed.
    ends = np.array([np.floor(start * 10.0**digits), np.ceil((start + _WIDENED * width) * 10.0**digits)])
    return [float(each) for each in (ends / 10.0**digits).round(digits).clip(low, high)]
