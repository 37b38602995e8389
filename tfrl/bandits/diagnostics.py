"""Checks on the rows that a bandit learns: outlying rewards, tiny features, and rows that it has seen before."""

import functools
import warnings
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec.features import Feature
from tfrl.nests import Nest

EXTREMES_KEY = "reward_extremes"
_ENOUGH_ROWS = 100
_EXTREMES = 8  # Kept at each end. A reward that has this many like it is no outlier.
_OUTLIER_GAP = 20  # In multiples of the range of the other rewards.
_SMALL_SCALE = 0.02  # A row's squared length, as a share of the ridge penalty.

FINGERPRINTS_KEY, NUM_LEARNED_KEY = "fingerprints", "num_learned_rows"
_SKETCH_SIZE = 1024


class OutlierDetector:
    """Warns of a reward that is far beyond nearly all others, by keeping the few smallest and largest.

    A rare click is no outlier: where all other rewards are 0, they have no range to leave.
    """

    def __init__(self) -> None:
        self._count, self._extremes = 0, np.zeros(0)

    def check(self, rewards: np.ndarray) -> None:
        """Warns of outliers among `rewards` [B], and notes them."""
        count, ends = self._count + len(rewards), self._extremes
        is_first_check = self._count < _ENOUGH_ROWS
        if not len(rewards) or (
            not is_first_check and ends[_EXTREMES - 1] <= rewards.min() and rewards.max() <= ends[_EXTREMES]
        ):
            self._count = count
            return
        ends = np.sort(np.concatenate([ends, rewards]))
        ends = np.delete(ends, np.s_[_EXTREMES:-_EXTREMES])
        for side in (ends, -ends[::-1]) if count >= _ENOUGH_ROWS else ():
            sign, top, floor = 1 if side is ends else -1, side[_EXTREMES:], side[_EXTREMES - 1]
            ranges = np.where(top[:-1] > floor, top[:-1] - floor, abs(floor))
            gaps = np.flatnonzero((np.diff(top) > _OUTLIER_GAP * ranges) & (ranges > 0))
            if len(gaps) and (is_first_check or (sign * rewards).max() > top[gaps[0]]):
                rest = sorted([sign * floor, sign * top[gaps[0]]])
                warnings.warn(
                    f"A reward of {sign * top[-1]:g} is an outlier: nearly all others lie between {rest[0]:g} and "
                    f"{rest[1]:g}. It is learned as it is. If it is an error, set reward_range=(low, high).",
                    stacklevel=6,
                )
        self._count, self._extremes = count, ends

    def get_state(self) -> dict[str, np.ndarray]:
        return {EXTREMES_KEY: np.concatenate([[self._count], self._extremes])}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        saved = np.array(state.get(EXTREMES_KEY, [0.0]))
        self._count, self._extremes = int(saved[0]), saved[1:]


class ScaleChecker:
    """Warns of `features` so small that the ridge penalty `lambda_` keeps their coefficients near 0."""

    def __init__(self, features: list[Feature], lambda_: float) -> None:
        boxes = [each for each in features if isinstance(each.leaf, gym_spaces.Box) and each.leaf.dtype.kind == "f"]
        self._sums, self._rows, self._lambda = {each.path: np.zeros(2) for each in boxes}, 0, lambda_

    def check(self, obs: Nest, count: int) -> None:
        """Measures `count` more observations, until it has seen enough to judge."""
        if self._rows >= _ENOUGH_ROWS:
            return
        self._rows += count
        for path, sums in self._sums.items():
            values = spaces.pick(obs, path)[:: max(count // 1000, 1)]
            with np.errstate(over="ignore"):
                lengths = np.square(values.reshape(len(values), -1), dtype=np.float64).sum(1)
            sums += lengths.sum(), np.count_nonzero(lengths)
            if self._rows >= _ENOUGH_ROWS and sums[0] < _SMALL_SCALE * self._lambda * sums[1]:
                warnings.warn(
                    f"The features in {spaces.describe('obs', path)} are on a small scale: a row's length is about "
                    f"{(sums[0] / sums[1]) ** 0.5:.2g}, so the penalty of {self._lambda:g} slows learning. "
                    "Standardise them, or use BanditTFPolicy.from_logs, which does.",
                    stacklevel=6,
                )


def hash_rows(columns: list[np.ndarray]) -> np.ndarray:
    """A uint64 hash [N] for each row of `columns`, which are [N, ...]."""
    total, rows = np.zeros(len(columns[0]), np.uint64), len(columns[0])
    for number, column in enumerate(columns):
        bits = np.ascontiguousarray(column, np.float64).reshape(rows, -1).view(np.uint64)
        # A product carries only upwards, and a round number has nothing in its low bytes.
        total += np.einsum("nd,d->n", bits.byteswap(), _multipliers(number, bits.shape[1]))
    return (total ^ (total >> np.uint64(29))) * _multipliers(0, 1)


@functools.lru_cache(maxsize=64)
def _multipliers(number: int, width: int) -> np.ndarray:
    return np.random.SeedSequence(number).generate_state(width, np.uint64) | np.uint64(1)


class Fingerprints:
    """A sample of the hashes of learned rows, so that an off-policy estimate can tell training data.

    It keeps the smallest hashes and their counts (Cohen and Kaplan's bottom-k sketch, 2007), so it is the same in any
    order of the rows.
    """

    def __init__(self) -> None:
        self._smallest = self._counts = np.zeros(0, np.uint64)
        self._pending = np.zeros(0, np.uint64)  # Hashes that are not yet merged.
        self.num_rows = 0

    def add(self, hashes: np.ndarray) -> None:
        """Adds what `hash_rows` gave for rows that were learned."""
        self.num_rows += len(hashes)
        self._pending = np.concatenate([self._pending, self._sampled(hashes)])
        if (
            len(self._pending) >= _SKETCH_SIZE
        ):  # Merging sorts the whole sketch, so it waits until there is enough to merge.
            self._merge()

    def _merge(self) -> None:
        merged, places = np.unique(np.concatenate([self._smallest, self._pending]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self._counts, np.ones(len(self._pending))]))
        self._smallest, self._counts, self._pending = (
            merged[:_SKETCH_SIZE],
            counts[:_SKETCH_SIZE].astype(np.uint64),
            self._pending[:0],
        )

    def _sampled(self, found: np.ndarray) -> np.ndarray:
        """Those of the hashes that are small enough to be in the sketch."""
        return found if len(self._smallest) < _SKETCH_SIZE else found[found <= self._smallest[-1]]

    def recognises(self, found: np.ndarray) -> bool:
        """Whether clearly more of the hashes `found` are in the sketch than new rows would be by chance."""
        self._merge()
        distinct, counts = np.unique(found := self._sampled(found), return_counts=True)
        if len(distinct) >= 8 and np.array_equal(distinct, self._smallest) and np.array_equal(counts, self._counts):
            return True
        # Rows of a few categories do come again. How often is told by Good and Turing's estimate (Good 1953).
        chance = 2 * (np.count_nonzero(self._counts == 2) + 0.5) / max(self._counts.sum(), 1) * len(found)
        matches = np.isin(distinct[counts == 1], self._smallest[self._counts == 1]).sum()
        return bool(matches >= 2 and matches > 2 * chance + 4 * chance**0.5)

    def share_learned(self, found: np.ndarray) -> float:
        """The share of the hashes `found` that were learned, or 0 unless it `recognises` them."""
        if not self.recognises(found):
            return 0.0
        distinct, counts = np.unique(self._sampled(found), return_counts=True)
        _, places, own = np.intersect1d(distinct, self._smallest, return_indices=True)
        return float(np.minimum(counts[places], self._counts[own]).sum() / counts.sum())

    def get_state(self) -> dict[str, np.ndarray]:
        self._merge()
        sketch = np.array([self._smallest, self._counts], np.uint64)
        return {FINGERPRINTS_KEY: sketch, NUM_LEARNED_KEY: np.array(self.num_rows)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._smallest, self._counts = np.array(state.get(FINGERPRINTS_KEY, np.zeros((2, 0))), np.uint64)
        self._pending, self.num_rows = self._pending[:0], int(state.get(NUM_LEARNED_KEY, 0))


def has_learned_all(state: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> bool:
    """Whether the bandit with `state` has learned every row that the `other` has, as far as their sketches tell."""
    own, theirs = (each[FINGERPRINTS_KEY][0] for each in (state, other))
    return bool(np.isin(theirs if len(own) < _SKETCH_SIZE else theirs[theirs <= own[-1]], own).all())
