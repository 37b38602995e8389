"""Where logged quantities lie. A network's -1 to 1 must not be so much wider that it cannot tell them apart."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from gymnasium.spaces import Box

from tfrl.errors import ConfigError, DataError
from tfrl.nests import Nest
from tfrl.spaces.named import NamedBox

_FEW_VALUES, _ENDS = 20, 0.01  # The bulk of the distinct values lacks that share at each end.
_ROWS_MEASURED = 100_000
_STRAY_GAP = 10  # In multiples of the bulk's range.
_MOST_STRAYS, _STRAY_SHARE = 3, 0.001  # Of the rows. More are a pattern, such as a rare bulk order.
_TOO_WIDE, _WIDENED = 10, 5  # In multiples of the logged range.
_MOST_OUTSIDE = 0.05


def are_stray(actions: np.ndarray) -> np.ndarray:
    """[N, K]: the few `actions` [N, K] that are far beyond all others, as one in grams is among kilograms."""
    is_far = np.stack([_are_far(values) for values in actions.T], 1)
    return is_far & (np.count_nonzero(is_far.any(1)) <= max(_MOST_STRAYS, _STRAY_SHARE * len(actions)))


def stray_rows(actions: np.ndarray, titles: Sequence[str] = ()) -> np.ndarray:
    """[N]: the rows of `actions` [N, ...] to leave out, with a warning. `titles` say where each number comes from."""
    if (found := are_stray(flat := _flat(actions))).any():
        row, place = np.argwhere(found)[0]
        warnings.warn(
            f"{titles[place] if titles else 'actions'} has {flat[row, place]:g} in row {row}, which is far beyond the "
            f"other actions. Such rows are left out, {np.count_nonzero(found.any(1)):,} in all. If they are right, "
            "give an action_space.",
            stacklevel=4,
        )
    return np.asarray(found.any(1))


def refitted(guess: Box, actions: np.ndarray) -> Box:
    """A guessed `Box` around the `actions` [N, ...] that remain. It keeps the names of its columns."""
    box = Box(actions.min(0), actions.max(0))
    return NamedBox(box, guess.names) if isinstance(guess, NamedBox) else box


def _are_far(values: np.ndarray) -> np.ndarray:
    some = values[:: max(len(values) // _ROWS_MEASURED, 1)]
    distinct = np.unique(some).astype(float)  # Rare orders among many zeros are not far.
    if len(distinct) < _FEW_VALUES:
        return np.zeros(len(values), bool)
    few = int(np.ceil(_ENDS * len(distinct)))
    low, high = distinct[few], distinct[-1 - few]
    return (values < low - _STRAY_GAP * (high - low)) | (values > high + _STRAY_GAP * (high - low))


def narrowed(bounds: Box, pieces: Iterable[np.ndarray]) -> list[list[float]] | None:
    """An `action_range` for logged actions, in `pieces` [N, ...]. None once they fill enough of their `bounds`."""
    pairs = np.stack([bounds.low.ravel(), bounds.high.ravel()], 1).astype(float)  # [K, 2]
    least, most = np.inf, -np.inf
    for flat in map(_flat, pieces):
        least, most = np.minimum(least, flat.min(0)), np.maximum(most, flat.max(0))
        logged = np.stack([least, most], 1).astype(float)
        if (_TOO_WIDE * np.diff(logged) >= np.diff(pairs)).all():
            return None
    found = [_around(*own, *pair) for own, pair in zip(logged, pairs, strict=True)]
    return None if np.array_equal(found, pairs) else found


def check_within(pairs: Sequence[Sequence[float]], pieces: Iterable[np.ndarray]) -> None:
    """Raises if many logged actions, in `pieces` [N, ...], lie outside an `action_range`, where no policy follows."""
    outside = rows = 0
    for actions in pieces:
        outside += int(are_outside(actions, *np.array(pairs, actions.dtype).T).sum())
        rows += len(actions)
    if (share := outside / rows) > _MOST_OUTSIDE:
        raise DataError(
            f"{share:.0%} of the logged actions lie outside the policy's action_range, {pairs}. Check their unit, or "
            "train anew with a wider one, or with action_range=None."
        )


def are_outside(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """[N]: which `actions` [N, ...] have a number below its `low` or above its `high`."""
    return np.asarray(((_flat(actions) < low.ravel()) | (_flat(actions) > high.ravel())).any(1))


def parse_pairs(given: Nest, name: str, size: int | None = None) -> np.ndarray:
    """[K, 2]: the setting `name`, which is a low and a high for all `size` actions, or a pair for each."""
    try:
        pairs = np.reshape(np.array(given, float), (-1, 2))
        return pairs if size is None else np.broadcast_to(pairs, (size, 2))
    except (TypeError, ValueError):
        raise ConfigError(f"{name} must be a low and a high, or a pair for each action, not {given!r}.") from None


def _flat(actions: np.ndarray) -> np.ndarray:
    return actions.reshape(len(actions), -1)


def _around(least: float, most: float, low: float, high: float) -> list[float]:
    if not 0 < _TOO_WIDE * (width := most - least) < high - low:
        return [float(low), float(high)]
    start = np.clip(least - (_WIDENED - 1) / 2 * width, low, high - _WIDENED * width)
    digits = 1 - int(np.floor(np.log10(width)))  # Rounded outwards, to be read and typed.
    ends = np.array([np.floor(start * 10.0**digits), np.ceil((start + _WIDENED * width) * 10.0**digits)])
    return [float(each) for each in (ends / 10.0**digits).round(digits).clip(low, high)]
