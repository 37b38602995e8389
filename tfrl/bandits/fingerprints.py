"""A small sample of the hashes of the rows that a bandit has learned, to know them again in an estimate.

It keeps the least hashes (Cohen and Kaplan's bottom-k sketch, 2007), so it is the same in any order of the rows.
"""

import functools
from collections.abc import Mapping

import numpy as np

KEY = "fingerprints"
_KEPT = 1024
_HASHED_AT_ONCE = 256  # Fewer rows wait, since hashing one costs as much as hashing these.


def hashes(columns: list[np.ndarray]) -> np.ndarray:
    """uint64 [N], of columns [N, ...]."""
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
    def __init__(self) -> None:
        self._least = self._counts = np.zeros(0, np.uint64)
        self._waiting: list[list[np.ndarray]] = []  # Rows that are not yet hashed.
        self._found = np.zeros(0, np.uint64)  # Hashes that are not yet merged.

    def add(self, columns: list[np.ndarray]) -> None:
        if len(columns[0]) >= _HASHED_AT_ONCE:
            self._found = np.concatenate([self._found, self._sampled(hashes(columns))])
        else:
            self._waiting.append([column.copy() for column in columns])
        if len(self._found) >= _KEPT or len(self._waiting) * len(columns[0]) >= _HASHED_AT_ONCE:
            self._catch_up()

    def _catch_up(self) -> None:
        if self._waiting:
            self._merge(hashes([np.concatenate(parts) for parts in zip(*self._waiting, strict=True)]))
        self._merge(self._found)
        self._waiting, self._found = [], self._found[:0]

    def _merge(self, found: np.ndarray) -> None:
        if len(found := self._sampled(found)):
            merged, places = np.unique(np.concatenate([self._least, found]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([self._counts, np.ones(len(found))]))
            self._least, self._counts = merged[:_KEPT], counts[:_KEPT].astype(np.uint64)

    def _sampled(self, found: np.ndarray) -> np.ndarray:
        return found if len(self._least) < _KEPT else found[found <= self._least[-1]]

    def recognises(self, found: np.ndarray) -> bool:
        """Whether clearly more of these hashes are of rows that were learned than new rows would be by chance."""
        self._catch_up()
        distinct, counts = np.unique(found := self._sampled(found), return_counts=True)
        if len(distinct) >= 8 and np.array_equal(distinct, self._least) and np.array_equal(counts, self._counts):
            return True
        # Rows of a few categories do come again. How often is told by Good and Turing's estimate (Good 1953).
        chance = 2 * (np.count_nonzero(self._counts == 2) + 0.5) / max(self._counts.sum(), 1) * len(found)
        matches = np.isin(distinct[counts == 1], self._least[self._counts == 1]).sum()
        return bool(matches >= 2 and matches > 2 * chance + 4 * chance**0.5)

    def get_state(self) -> dict[str, np.ndarray]:
        self._catch_up()
        return {KEY: np.array([self._least, self._counts], np.uint64)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._least, self._counts = np.array(state.get(KEY, np.zeros((2, 0))), np.uint64)
        self._waiting, self._found = [], self._found[:0]
