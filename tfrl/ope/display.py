"""How estimates print: numbers to the precision that their interval supports, and plain tables of them."""

import math
from collections.abc import Iterable, Sequence

from tfrl.errors import printable

_DIGITS_OF_WIDTH = 3
_MOST_DIGITS = 8


def rounded(value: float, low: float, high: float) -> list[str]:
    """A value and the ends of its interval as text, with the same decimals: enough for three digits of the width.

    A fixed number of digits would print all three alike where a large level is known well, as a year's costs are.
    """
    numbers, width = (value, low, high), high - low
    size = max((abs(each) for each in numbers if math.isfinite(each)), default=0.0)
    if not 1e-5 <= size < 1e12:
        return [f"{each:.6g}" for each in numbers]
    unit = width if 0 < width < math.inf else size / 10
    decimals = min(_DIGITS_OF_WIDTH - math.floor(math.log10(unit)), _MOST_DIGITS - math.floor(math.log10(size))) - 1
    return [f"{each:z,.{max(decimals, 0)}f}" for each in numbers]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row. The first and the last column are text, on the left; the others numbers, on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), note]).rstrip()
        for name, *numbers, note in cells
    ]


def with_warnings(lines: Iterable[str], warnings: Iterable[str]) -> str:
    """The text of `lines`, followed by a line for each of `warnings`."""
    return printable("\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)]))
