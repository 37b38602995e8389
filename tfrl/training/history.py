"""`History`: the metrics of a run's iterations, in bounded memory."""

from typing import TYPE_CHECKING, NamedTuple

from tfrl.errors import import_extra
from tfrl.metrics import Results, flatten

if TYPE_CHECKING:
    import pandas

MOST_ROWS = 10_000


class _Row(NamedTuple):
    step: int
    paths: tuple[tuple[str, ...], ...]  # One object for all the neighbouring rows that have the same metrics.
    values: tuple[float, ...]


class History:
    """Keeps a row for each iteration. When it is full it drops every second one, so that it always spans the run."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._latest: _Row | None = None
        self._count, self._stride = 0, 1

    def add(self, result: Results, step: int) -> None:
        """Takes the metrics of the iteration that has ended at `step`."""
        paths, values = zip(*flatten(result), strict=True)
        if self._latest is not None and self._latest.paths == paths:
            paths = self._latest.paths
        self._latest = _Row(step, paths, values)
        if self._count % self._stride == 0:
            self._rows.append(self._latest)
        self._count += 1
        if len(self._rows) > MOST_ROWS:
            self._rows, self._stride = self._rows[::2], 2 * self._stride

    def table(self) -> "pandas.DataFrame":
        """Gives the rows that were kept and the latest, indexed by their steps."""
        pandas = import_extra("pandas", "data", "Algorithm.history")
        rows, latest = self._rows[:], self._latest  # Another thread may be training.
        if latest is not None and not (rows and rows[-1] is latest):
            rows.append(latest)
        records = [dict(zip(map("/".join, row.paths), row.values, strict=True)) for row in rows]
        return pandas.DataFrame(records, pandas.Index([row.step for row in rows], dtype="int64", name="env_steps"))
