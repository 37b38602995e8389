"""Reads a column of times as numbers that sort in time order. A date is never guessed."""

import contextlib
import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrl.errors import DataError
from tfrl.tables.column import Column

# With a space for any separator.
_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%Y %m", "%m %Y", "%b %Y")
_SHORT_YEARS = ("%y %m %d", "%d %m %y", "%m %d %y", "%d %b %y", "%b %d %y")
_DATES = (*_ORDERS, *_SHORT_YEARS, *(each.replace("%b", "%B") for each in _ORDERS if "%b" in each), "%Y%m%d", "")
_CLOCKS = [
    clock + zone
    for clock in ("", "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
    for zone in ("", "%z", "UTC", "GMT")
]
_PARTS = r"(?s)^(?P<date>.*?)[T, ]*(?P<clock>\d{1,2}:\d\d.*|)$"
_SEPARATORS = r"[-/.,\s]+"
_FEW_NAMES = 20
# Dates that also read as numbers, which sort in another order: (what every row is like, what some rows must be like).
_LIKE_NUMBERS = (
    (r"(0?[1-9]|1[0-2])\.(19|20)\d\d", ()),  # 11.2025
    (r"[0-3]?\d[0-3]\d(19|20)\d\d", ()),  # 31122025
    (r"[0-3]\d\.[0-3]\d", (r"^0",)),  # 01.12
    (r"(19|20)\d\d\.\d\d?", (r"\.\d$", r"\.\d0$")),  # 2026.9 and 2026.10
)
_UNKNOWN = "that is no time in a known form. Give its time_format, as for strptime"
_START = datetime.datetime(1900, 1, 1, tzinfo=datetime.UTC)  # The date that `strptime` gives a clock's time.


def read_times(column: Column, time_format: str | None = None) -> np.ndarray:
    """[N]: numbers that rise with the times in `column`, which may be numbers, dates, times or text.

    Args:
        column: The times.
        time_format: For text, the format of `datetime.strptime`. By default any spelling that has only one reading.
    """
    readings = possible_times(column, time_format)
    if len(readings) > 1:
        raise DataError(
            f"The dates in the column {column.name!r}, such as {column.values[0].as_py()!r}, are ambiguous: they may "
            f'be in the order {" or ".join(readings)}. Say which with time_format, as in "%d/%m/%Y".'
        )
    return next(iter(readings.values()))


def possible_times(column: Column, time_format: str | None = None) -> dict[str, np.ndarray]:
    """What `read_times` may give. Dates in text have a reading for each order of day, month and year that fits."""
    column.refuse(column.is_blank(), "every row needs a time")
    values = (column if time_format else column.typed()).plain()
    if pa.types.is_temporal(values.type):
        return {"": values.cast(pa.int32() if values.type.bit_width == 32 else pa.int64()).to_numpy()}
    if time_format is not None:
        return {"": _read_each(column, values.cast(pa.string()), [time_format], f"that does not fit {time_format!r}")}
    given, column = column, Column(column.name, values, is_untyped=Column(column.name, values).is_text).typed()
    if pa.types.is_temporal(column.values.type):
        return possible_times(column)
    if not column.is_text:
        _refuse_dates_as_numbers(given)
        return {"": column.numbers(may_be_missing=False)}
    parts = pc.extract_regex(pc.utf8_trim_whitespace(values), _PARTS)
    clocks = pc.replace_substring_regex(pc.struct_field(parts, "clock"), r"\s", "")
    dates, times = _read_dates(column, pc.struct_field(parts, "date")), _read_each(column, clocks, _CLOCKS, _UNKNOWN)
    return {order: each + times for order, each in dates.items()}


def are_dates(texts: list[str]) -> bool:
    """Whether these distinct texts are all dates. A few with short years may be names, such as the grade 10-10-20."""
    parts = [re.match(_PARTS, each.strip()) for each in texts]
    dates = {re.sub(_SEPARATORS, " ", each["date"]).strip() for each in parts if each}
    orders = [each for each in _DATES if " " in each and "%d" in each and ("%Y" in each or len(dates) > _FEW_NAMES)]
    return bool(dates) and any(all(_parse(date, [each]) is not None for date in dates) for each in orders)


def _refuse_dates_as_numbers(column: Column) -> None:
    def matches(pattern: str, rows: int | None = None) -> np.ndarray:
        return pc.match_substring_regex(column.plain().slice(0, rows).cast(pa.string()), pattern).to_numpy()

    for every, some in _LIKE_NUMBERS:
        is_date = all(matches(f"^{every}$", rows).all() for rows in (100, None))  # Most columns end at the first rows.
        if is_date and all(matches(each).any() for each in some):
            column.refuse(np.ones(1, bool), 'it seems to be a date. Give its time_format, as in "%m.%Y"')


def _parse(text: str, formats: list[str]) -> int | None:
    """Microseconds, by the first of `formats` that fits."""
    for each in formats:
        with contextlib.suppress(ValueError):
            time = datetime.datetime.strptime(text, each)
            return (time.replace(tzinfo=time.tzinfo or datetime.UTC) - _START) // datetime.timedelta(microseconds=1)
    return None


def _read_each(column: Column, texts: pa.ChunkedArray, formats: list[str], problem: str) -> np.ndarray:
    places, distinct = Column(column.name, texts).distinct()
    times = [_parse(text.strip(), formats) for text in distinct.to_pylist()]
    column.refuse(np.array([each is None for each in times])[places], problem)
    return np.array(times, np.int64)[places]


def _read_dates(column: Column, texts: pa.ChunkedArray) -> dict[str, np.ndarray]:
    """The dates [N] under each order of day, month and year that fits all rows, and makes other dates of them."""
    places, distinct = Column(column.name, texts).distinct()
    dates = pc.utf8_trim_whitespace(pc.replace_substring_regex(distinct, _SEPARATORS, " ")).to_pylist()
    readings = {
        each: [_parse(date, [each]) for date in dates] for each in _DATES if _parse(dates[0], [each]) is not None
    }
    whole = {tuple(times): each for each, times in readings.items() if None not in times}
    if not whole:
        best = min(readings.values(), key=lambda times: times.count(None), default=[None] * len(dates))
        column.refuse(np.array([each is None for each in best])[places], _UNKNOWN)
    return {order: np.array(times, np.int64)[places] for times, order in whole.items()}
