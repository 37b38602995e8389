"""`Queue`: the order in which a journal's decisions are learned, and what becomes of them afterwards.

A decision is learned in two moves. `enqueue` gives it the next turn, which settles its reward. A checkpoint then holds
the last turn that its learner has had, and whoever resumes from it reads the queue on from there.
"""

import numpy as np

from tfrl.live.journal import ENTRY, LAST_NUMBER, Ending, Entry, Journal, Packed, connect
from tfrl.nests import Nest

_ROWS_AT_ONCE = 128  # In one transaction of learning or pruning, which a decision may have to wait for.

_ENQUEUE = (
    """INSERT INTO queue SELECT :last + row_number() OVER (), number FROM (
        SELECT number FROM decisions WHERE is_queued = 0 AND due <= :until ORDER BY due LIMIT :count
    )""",
    """UPDATE decisions SET is_queued = 1, reward = coalesce(reward, CASE WHEN deadline IS NOT NULL THEN :default END)
    WHERE number IN (SELECT decision FROM queue WHERE turn > :last)""",
    """INSERT INTO episodes
    SELECT episode, total(reward), count(*), max((ending > 0) * (step + 1)), max(ending),
        CASE count(*) WHEN max((ending > 0) * (step + 1)) THEN max(turn) END
    FROM queue JOIN decisions ON number = decision WHERE turn > :last AND episode IS NOT NULL GROUP BY episode
    ON CONFLICT (episode) DO UPDATE SET
        total = total + excluded.total, count = count + excluded.count, length = max(length, excluded.length),
        ending = max(ending, excluded.ending),
        turn = CASE count + excluded.count WHEN max(length, excluded.length) THEN (SELECT max(turn) FROM queue) END""",
    "UPDATE notes SET value = coalesce((SELECT max(turn) FROM queue), :last) WHERE name = 'last_turn'",
)
_CUT_OFF = """UPDATE decisions SET ending = :ending, followed = time + :timeout
WHERE number IN (SELECT number FROM decisions WHERE followed IS NULL AND time < :before LIMIT :count)"""
# A decision's observation is also the outcome of the one before it, which must not be waiting to be learned.
_PRUNE = """DELETE FROM decisions AS own WHERE number = :number AND is_queued = :is_queued
AND (is_queued OR (due IS NULL AND followed IS NOT NULL))
AND NOT EXISTS (SELECT 1 FROM decisions AS last WHERE last.number = own.previous AND NOT last.is_queued)"""


class Queue:
    """The learner's side of a `journal`, for one thread at a time."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._reader = journal, connect(journal.path)

    def close(self) -> None:
        self._reader.close()

    def note(self, name: str) -> Nest:
        """One of the journal's own values."""
        return self._reader.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchall()[0][0]

    @property
    def num_decisions(self) -> int:
        """How many there have ever been."""
        return int(self._reader.execute(f"SELECT {LAST_NUMBER}").fetchall()[0][0])

    def some_rewards(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The times [N] and rewards [N] of about `count` of all decisions so far. NaN where none has come.

        One that has been pruned counts as having earned 1, and a slate as having earned 0.
        """
        stride = max(self.num_decisions // count, 1)
        query = "SELECT number, time, CAST(reward AS REAL) FROM decisions WHERE number % ? = 0 ORDER BY number"
        numbers, times, found = np.array(self._reader.execute(query, [stride]).fetchall(), float).reshape(-1, 3).T
        if not len(numbers):
            return times, found
        every = np.arange(stride, self.num_decisions + 1, stride)
        rewards = np.ones(len(every))
        rewards[every.searchsorted(numbers)] = found
        return np.interp(every, numbers, times), rewards

    def latest_due(self) -> float | None:
        """When the last of the decisions that could be queued becomes due."""
        query = "SELECT max(due) FROM decisions WHERE is_queued = 0 AND due IS NOT NULL"
        return self._reader.execute(query).fetchall()[0][0]

    def num_due(self, turn: int, until: float, most: int) -> int:
        """How many are queued after `turn`, or are due by `until`. It counts no further than `most`."""
        ((count,),) = self._reader.execute(
            "SELECT count(*) FROM (SELECT 1 FROM queue WHERE turn > ? "
            "UNION ALL SELECT 1 FROM decisions WHERE is_queued = 0 AND due <= ? LIMIT ?)",
            [turn, until, most],
        ).fetchall()
        return int(count)

    def cut_off(self, before: float, timeout: float) -> None:
        """Ends the episodes whose last decision was made `before`, as of `timeout` after it."""
        asked = {"ending": int(Ending.CUT_OFF), "timeout": timeout, "before": before, "count": _ROWS_AT_ONCE}
        count = _ROWS_AT_ONCE
        while count == _ROWS_AT_ONCE:
            with self._journal.transaction() as writer:
                count = writer.execute(_CUT_OFF, asked).rowcount

    def enqueue(self, to_turn: int, until: float) -> None:
        """Gives the turns up to `to_turn` to decisions that are due by `until`, as far as there are any."""
        while (last := self.note("last_turn")) < to_turn:
            count = min(to_turn - last, _ROWS_AT_ONCE)
            asked = {"last": last, "until": until, "count": count, "default": self._journal.default_reward}
            with self._journal.transaction() as writer:
                added, *_ = [writer.execute(statement, asked).rowcount for statement in _ENQUEUE]
            if added < count:
                return

    def queued(self, after: int, count: int) -> list[tuple[Entry, Packed]]:
        """The decisions of the next `count` turns, each with the arrays of what followed it, or else its own."""
        rows = self._reader.execute(
            f"""SELECT {ENTRY}, coalesce(next.layout, own.final_layout, own.layout),
                coalesce(next.arrays, own.final, own.arrays)
            FROM queue JOIN decisions AS own ON own.number = decision
            LEFT JOIN decisions AS next ON next.number = own.successor
            WHERE turn > ? ORDER BY turn LIMIT ?""",
            [after, count],
        )
        return [(Entry(*row[:-2]), Packed(*row[-2:])) for row in rows]

    def episodes(self, after: int, to_turn: int) -> list[tuple[float, int, bool]]:
        """The return and the length of each episode that those turns complete, and whether it terminated."""
        query = "SELECT total, length, ending FROM episodes WHERE turn > ? AND turn <= ? ORDER BY turn, episode"
        rows = self._reader.execute(query, [after, to_turn])
        return [(total, length, ending == Ending.TERMINATED) for total, length, ending in rows]

    def can_resume_at(self, turn: int) -> bool:
        """Whether the queue holds every turn after this one."""
        ((count,),) = self._reader.execute("SELECT count(*) FROM queue WHERE turn > ?", [turn]).fetchall()
        return bool(turn + count == self.note("last_turn"))

    def forget_turns(self, to_turn: int) -> None:
        """Drops the part of the queue that a checkpoint has made needless."""
        ((first,),) = self._reader.execute("SELECT min(turn) FROM queue").fetchall()
        for start in range(first or to_turn + 1, to_turn + 1, 8 * _ROWS_AT_ONCE):
            with self._journal.transaction() as writer:
                for table in ("queue", "episodes"):
                    last = min(start + 8 * _ROWS_AT_ONCE - 1, to_turn)
                    writer.execute(f"DELETE FROM {table} WHERE turn <= ?", [last])

    def prune(self, before: float, unrewarded: bool) -> int:
        """Deletes the decisions from `before` that nothing needs, and gives how many."""
        query = """SELECT number, is_queued, episode FROM decisions WHERE number > ? AND number < ? AND time < ?
            AND (is_queued OR ?) ORDER BY number LIMIT ?"""
        # What is in the queue is in no checkpoint yet. Only after a kill does a save leave any there.
        ((stop,),) = self._reader.execute("SELECT coalesce(min(decision), 9e18) FROM queue").fetchall()
        count = last = 0
        while rows := self._reader.execute(query, [last, stop, before, unrewarded, _ROWS_AT_ONCE]).fetchall():
            with self._journal.transaction() as writer:
                for last, is_queued, episode in rows:  # In order, since one may free the next.
                    is_gone = writer.execute(_PRUNE, {"number": last, "is_queued": is_queued}).rowcount
                    count += is_gone
                    if is_gone and not is_queued:
                        writer.execute("UPDATE notes SET value = value + 1 WHERE name = 'dropped'")
                        writer.execute("DELETE FROM episodes WHERE episode = ?", [episode])
                writer.execute("UPDATE notes SET value = max(value, ?) WHERE name = 'pruned_to'", [last])
        return count
