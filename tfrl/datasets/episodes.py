"""Finds where episodes end, and refuses rows whose order would join steps that did not follow each other."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tfrl.errors import DataError
from tfrl.spaces.named import ColumnName
from tfrl.tables.column import Column
from tfrl.tables.table import Table
from tfrl.tables.times import possible_times

_SORT = "Dataset.from_table sorts rows, given their episode= and time=."
_COUNTER = re.compile(r"t|ts|time|timestamp|time.?step|step|period|date|(day|week|month|hour)", re.IGNORECASE)
_FEWEST_BLOCKS = 5  # That have one length, before that is no coincidence.


def episode_codes(column: Column) -> np.ndarray:
    """[N]: each row's episode as a number, in the order of the ids in `column`."""
    column.refuse(column.is_blank(), "every row needs one")
    column = column.typed_as_ids()
    if pa.types.is_integer(kind := column.plain().type) or pa.types.is_temporal(kind):
        return np.unique(column.plain().to_numpy(), return_inverse=True)[1]
    return column.sorted_ids()[0]


def is_padding(ends: np.ndarray, closes: np.ndarray) -> np.ndarray:
    """[N]: the rows that follow an episode's end and keep its flag, up to the last row of their block.

    Args:
        ends: [N], whether a row is flagged. If all are, each is an episode of one step.
        closes: [N], whether it is the last of a block, such as the rows of one id.
    """

    def next_row(marked: np.ndarray) -> np.ndarray:
        return np.minimum.accumulate(np.where(marked, np.arange(len(marked)), len(marked))[::-1])[::-1]

    follows_end = np.append(False, (ends & ~closes)[:-1])
    if ends.all() or not follows_end.any():
        return np.zeros(len(ends), bool)
    return follows_end & (next_row(closes) < next_row(~ends))


def ends_by_flags(terminateds: np.ndarray, truncateds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(whether each row is its episode's last, whether it is padding), both [N], for rows that have no ids."""
    ends, padding = terminateds | truncateds, is_padding(terminateds, truncateds)
    starts = np.flatnonzero(ends[:-1] & ~ends[1:]) + 1
    is_periodic = len(starts) >= _FEWEST_BLOCKS and not np.ptp(np.diff(starts, prepend=0))
    if is_periodic and np.count_nonzero(ends & ~padding) > 2 * (len(starts) + 1):
        raise DataError(
            f"The rows come in blocks of {starts[0]}, in which an end flag stays set. Give an episode_id, which tells "
            "whether those rows are padding or episodes of one step."
        )
    return ends, padding


def ends_by_ids(ends: np.ndarray, ids: Column, unended: set[object]) -> tuple[np.ndarray, np.ndarray]:
    """`ends_by_flags` for rows that have ids.

    Args:
        ends: [N], whether a row has an end flag.
        ids: Each row's episode.
        unended: The ids that broke off with no flag, in earlier pieces of a stream. It gains those of these rows.
    """
    codes = episode_codes(ids)
    closes = np.append(codes[1:] != codes[:-1], True)
    padding = is_padding(ends, closes)
    problem = f"that episode has ended in an earlier row, so the rows are out of order, or share an id. {_SORT}"
    ids.refuse(np.append(False, (ends & ~closes)[:-1]) & ~padding & ~ends.all(), problem)
    lasts, seen = np.flatnonzero(closes), set()
    for row, name, has_ended in zip(
        lasts.tolist(), ids.values.take(lasts).to_pylist(), ends[lasts].tolist(), strict=True
    ):
        # Joined logs may each count from 0, so an id may serve several episodes if they all end.
        if name in unended or (name in seen and not has_ended and row < len(ends) - 1):
            raise DataError(f"{ids.name} {name!r} breaks off, and comes back up to row {row}. {_SORT}")
        seen.add(name)
        if not has_ended and row < len(ends) - 1:
            unended.add(name)
    return ends | closes, padding


def refuse_reversed_time(table: Table, names: Iterable[ColumnName], rows: np.ndarray, following: np.ndarray) -> None:
    """Raises if `table` has columns that look like times, and all of them run backwards within an episode.

    Args:
        table: The table.
        names: The columns to look at.
        rows: [M], the rows that have a next step.
        following: [M], the row that is taken for that step.
    """
    backwards = []
    for name in names:
        with contextlib.suppress(DataError):  # A spare column may hold anything.
            values, counter = table.given(name), _COUNTER.fullmatch(str(name))
            is_date = re.search(
                "date|time|datum|_at ", f"{name} {getattr(values, 'dtype', getattr(values, 'type', ''))}", re.IGNORECASE
            )
            if counter or (is_date and _holds_dates(table[name].typed())):
                # Of ambiguous dates, the reading that agrees best with the rows.
                readings = possible_times(table[name]).values()
                times = min(readings, key=lambda each: np.count_nonzero(each[following] < each[rows]))
                is_back = times[following] < times[rows]
                if np.count_nonzero(is_back) > len(rows) * (0.25 if counter and counter[1] else 0):  # Days start anew.
                    backwards.append((name, is_back.argmax()))
                elif (times[following] > times[rows]).any():
                    return
    for name, place in backwards:
        raise DataError(
            f"The column {name!r} runs backwards from row {rows[place]} to row {following[place]}, within an episode. "
            f"{_SORT} If it is no time and the rows are in order, leave it out."
        )


def _holds_dates(column: Column) -> bool:
    return column.is_text or pa.types.is_timestamp(column.values.type) or pa.types.is_date(column.values.type)
