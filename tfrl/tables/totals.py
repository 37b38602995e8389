"""Finds a spreadsheet's row of totals, which would be learned as one decision with a huge reward."""

import numpy as np

from tfrl.spaces.named import ColumnName
from tfrl.tables.table import Table

_FEW_TERMS = 10  # Among fewer, a number may be the sum of the others by chance.
_MANY_VALUES = 100
_LONGEST_SHEET = 2**20  # Rows, in Excel and in LibreOffice.


def refuse_totals(
    table: Table, reward: ColumnName, rewards: np.ndarray, actions: list[ColumnName], features: list[ColumnName]
) -> None:
    """Raises if one of the `rewards` [N] is the sum of those above it, or the first one is that of the rest.

    Of several files, that finds the total at the end of the first. A bonus may be such a sum too, so it takes a second
    sign: another column has a sum there, or the reward is like no other and a column has a gap or a new label. In the
    first or the last row it is enough that the rewards are too varied for chance.
    """
    if len(rewards) <= _FEW_TERMS:
        return
    is_sum, is_large = _sums(rewards)
    if not is_sum.any():
        return
    _, places, counts = np.unique(rewards[:_LONGEST_SHEET], return_inverse=True, return_counts=True)
    is_odd, is_at_an_end = is_large & (counts[places] == 1), np.isin(np.arange(len(places)), [0, len(rewards) - 1])
    signs = [is_odd & is_at_an_end & (len(counts) > _MANY_VALUES)]
    for name in [*actions, *features]:
        column = table[name].typed()
        if column.is_text or column.is_categorical:
            is_new = _is_new(column.categories()[0])
        else:
            is_new = _is_new(np.isnan(numbers := column.numbers()))
            signs.append(np.logical_and(*_sums(numbers)))
        signs.append(is_odd & is_new & (is_at_an_end | (name in actions)))  # Features often bring a new label.
    table[reward].refuse(is_sum & np.any(signs, 0), "that is the sum of other rows. Remove the row of totals")


def _sums(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[N] each: where a number is the sum of its terms, and where it is over twice as large as any of them."""
    numbers = np.nan_to_num(numbers[:_LONGEST_SHEET].astype(np.float64), copy=False)

    def over_terms(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        return np.append(combine.reduce(values[1:]), combine.accumulate(values[:-1]))

    sizes = abs(numbers)
    is_sum = (abs(numbers - over_terms(np.add, numbers)) < 1e-3 * sizes) & (over_terms(np.add, sizes > 0) >= _FEW_TERMS)
    return is_sum, sizes > 2 * over_terms(np.maximum, sizes)


def _is_new(values: np.ndarray) -> np.ndarray:
    """[N]: where a value is in none of the rows that would be the terms of that row's sum."""
    values = values[:_LONGEST_SHEET]
    is_new = np.zeros(len(values), bool)
    is_new[np.unique(values, return_index=True)[1]] = True
    is_new[0] = values[0] not in values[1:]
    return is_new
