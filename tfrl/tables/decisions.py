"""The columns of a log of decisions, as `Live.log` writes one and as those who learn from it or judge by it read it."""

from collections.abc import Container

import numpy as np

from tfrl.errors import DataError
from tfrl.spaces.named import ColumnName
from tfrl.tables.files import PENDING
from tfrl.tables.table import Table

__all__ = ["ACTION", "ACTION_PROB", "ID", "PENDING", "REWARD", "SLOT"]

ID, SLOT, ACTION, ACTION_PROB, REWARD = "id", "slot", "action", "action_prob", "reward"
_PREFIX = "live_"


def own_name(name: str, features: Container[ColumnName]) -> str:
    """The name of one of the log's own columns, which gives way to a feature's."""
    return _PREFIX + name if name in features else name


def name_in(table: Table, name: str) -> str:
    """The name that `own_name` gave such a column of `table`."""
    return _PREFIX + name if _PREFIX + name in table else name


def pending_rows(table: Table) -> np.ndarray | None:
    """[N]: the rows whose reward is not settled yet. None if the table marks none."""
    if PENDING not in table or not (is_pending := table[PENDING].numbers(may_be_missing=False) != 0).any():
        return None
    if is_pending.all():
        raise DataError(f"{table.title} has no settled reward yet: {PENDING!r} is true in every row.")
    return is_pending


def settled(table: Table) -> Table:
    """`table`, from which the pending rows have been dropped."""
    if (is_pending := pending_rows(table)) is not None:
        table.keep_rows(~is_pending)
    return table
