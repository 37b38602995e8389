"""The columns of a log of decisions, as `Live.log` writes one and as those who learn from it or judge by it read it."""

from collections.abc import Container

import numpy as np

from tfrl.errors import DataError
from tfrl.spaces.named import ColumnName
from tfrl.tables.files import PENDING
from tfrl.tables.pending import NEVER_COMING, will_never_come
from tfrl.tables.table import Table

__all__ = ["ACTION", "ACTION_PROB", "ID", "LATE_REWARD", "PENDING", "REWARD", "SLOT", "TIME"]

ID, SLOT, ACTION, ACTION_PROB, REWARD = "id", "slot", "action", "action_prob", "reward"
TIME, LATE_REWARD = "time", "late_reward"
_PREFIX = "live_"
_FEW_LATE, _FEW_LATE_SHARE = 10, 0.01


def own_name(name: str, features: Container[ColumnName]) -> str:
    """The name of one of the log's own columns, which gives way to a feature's."""
    return _PREFIX + name if name in features else name


def name_in(table: Table, name: str) -> str:
    """The name that `own_name` gave such a column of `table`."""
    return _PREFIX + name if _PREFIX + name in table else name


def pending_rows(table: Table) -> np.ndarray | None:
    """[N]: the rows whose reward is not settled yet. None if the table marks none. Raises if the rest would mislead."""
    if PENDING not in table or not (is_pending := table[PENDING].numbers(may_be_missing=False) != 0).any():
        return None
    if is_pending.all():
        raise DataError(f"{table.title} has no settled reward yet: {PENDING!r} is true in every row.")
    time, reward = name_in(table, TIME), name_in(table, REWARD)
    is_live = time in table and reward in table and table[time].typed().is_numeric
    if is_live and will_never_come(table[time].numbers(), np.where(is_pending, np.nan, table[reward].numbers())):
        raise DataError(f"{NEVER_COMING} If the missing rewards are as good as the rest, drop the pending rows.")
    return is_pending


def are_many_late(late: int, decisions: int) -> bool:
    """Whether so many rewards came after their decisions were learned that it may matter."""
    return late > max(_FEW_LATE, _FEW_LATE_SHARE * decisions)


def refuse_late_rewards(table: Table, reward: ColumnName) -> None:
    """Raises if `reward` is a live log's own column, and many rows have a `late_reward` that differs from it."""
    if PENDING not in table or reward != name_in(table, REWARD) or (name := name_in(table, LATE_REWARD)) not in table:
        return
    late = table[name].numbers()
    count = int(np.count_nonzero(~np.isnan(late) & ~np.isclose(late, table[reward].numbers(), atol=0)))
    if are_many_late(count, len(late)):
        raise DataError(
            f"{count:,} of {len(late):,} decisions got their reward only after they had been learned, so {reward!r} is "
            f"not what they earned. Fill it from {name!r}, or drop that column if late rewards are not to count."
        )


def settled(table: Table) -> Table:
    """`table`, from which the pending rows have been dropped."""
    if (is_pending := pending_rows(table)) is not None:
        table.keep_rows(~is_pending)
    return table
