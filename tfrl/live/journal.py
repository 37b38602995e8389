"""`Journal`: every decision, its reward and its place in the order of learning, in one SQLite file.

The file is in WAL mode, and each call is one transaction, which the operating system has before the call returns. So
a killed process loses nothing. All writes share one connection, and each reader has its own, so none holds up a write.

A decision is learned in two moves. `enqueue` gives it the next turn, which settles its reward. A checkpoint then holds
the last turn that its learner has had, and whoever resumes from it reads the queue on from there.
"""

import contextlib
import enum
import itertools
import json
import operator
import os
import secrets
import sqlite3
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tfrl.bandits.locking import Turns
from tfrl.errors import CheckpointError, TfrlError
from tfrl.live import layouts
from tfrl.nests import Nest
from tfrl.storage.atomic import WriteError
from tfrl.storage.state import Json

Id: TypeAlias = str | int
Reward: TypeAlias = float | list[float]  # A slate has one for each slot.

FILE, FORMAT_VERSION = "journal.sqlite", 1
_APPLICATION_ID = int.from_bytes(b"tfrl")
_ROWS_AT_ONCE = 128  # In one transaction of learning or pruning, which a decision may have to wait for.

_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE notes (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
INSERT INTO notes VALUES
    ('wait', NULL), ('default_reward', 0.0), ('pruned_to', 0), ('last_turn', 0), ('late_rewards', 0), ('dropped', 0);
CREATE TABLE layouts (number INTEGER PRIMARY KEY, layout TEXT NOT NULL UNIQUE);
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY,  -- Counts from 1, and is never used again.
    id NOT NULL UNIQUE,          -- Text or a whole number, as is episode_name.
    time REAL NOT NULL,
    episode_name,
    episode INTEGER,             -- The number of its first decision. NULL for a bandit.
    step INTEGER NOT NULL,
    previous INTEGER,
    successor INTEGER,
    ending INTEGER NOT NULL DEFAULT 0,  -- An Ending.
    followed REAL,               -- When it became known what came next.
    deadline REAL,               -- time + wait
    rewarded REAL,
    reward,                      -- A number, or for a slate the JSON of a list.
    late_reward,
    is_queued INTEGER NOT NULL DEFAULT 0,
    layout INTEGER NOT NULL,
    final_layout INTEGER,
    given TEXT,                  -- JSON: what arrays cannot hold, such as the names of categories.
    arrays BLOB NOT NULL,
    final BLOB,                  -- The last observation of an episode.
    due REAL AS (max(followed, coalesce(deadline, CASE ending WHEN 3 THEN followed ELSE rewarded END)))
);
CREATE INDEX last_steps ON decisions (episode_name, number) WHERE episode_name IS NOT NULL AND successor IS NULL;
CREATE INDEX open_steps ON decisions (time) WHERE followed IS NULL;
CREATE INDEX due_first ON decisions (due) WHERE is_queued = 0 AND due IS NOT NULL;
CREATE TABLE queue (turn INTEGER PRIMARY KEY, decision INTEGER NOT NULL);
-- Sums over an episode's queued decisions. It gets a turn once they are all there.
CREATE TABLE episodes (
    episode INTEGER PRIMARY KEY, total REAL, count INTEGER, length INTEGER, ending INTEGER, turn INTEGER
);
CREATE INDEX episodes_by_turn ON episodes (turn) WHERE turn IS NOT NULL;
"""
_LAST_NUMBER = (
    "max(coalesce((SELECT max(number) FROM decisions), 0), (SELECT value FROM notes WHERE name = 'pruned_to'))"
)
_ADD = f"""
INSERT INTO decisions (
    number, id, time, deadline, layout, arrays, given, followed, episode_name, episode, step, previous
) VALUES ({_LAST_NUMBER} + 1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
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


class Ending(enum.IntEnum):
    """How a decision's episode ended with it."""

    NONE = 0
    TERMINATED = 1
    TRUNCATED = 2
    CUT_OFF = 3  # Nobody ended it, so nothing is known of what came next.


class Packed(NamedTuple):
    """A nest of arrays, as the journal holds it."""

    layout: int
    content: bytes


class Entry(NamedTuple):
    """A decision, as the journal holds it."""

    number: int
    id: Id
    time: float
    episode_name: Id | None
    episode: int | None
    step: int
    ending: int
    deadline: float | None
    due: float | None
    reward: float | str | None
    late_reward: float | str | None
    is_queued: int
    given: str | None
    layout: int
    content: bytes

    @property
    def arrays(self) -> Packed:
        return Packed(self.layout, self.content)


_ENTRY = ", ".join(f"own.{name}" for name in (*Entry._fields[:-1], "arrays"))


class Journal:
    """Opens or makes the journal in `folder`, and keeps any other from being opened there.

    Args:
        folder: A local folder that exists.
        wait: The seconds after which a decision is due, those that are pending now too. None: as it was.
        default_reward: Goes with `wait`.
    """

    def __init__(self, folder: Path, wait: float | None, default_reward: float) -> None:
        self.path, self._turns = folder / FILE, Turns()
        self._numbers: dict[Hashable, int] = {}  # Of layouts.
        self._readers: dict[int, Callable[[Sequence[bytes]], Nest]] = {}
        with contextlib.ExitStack() as resources, self._explained():
            _lock(resources.enter_context(contextlib.closing(_connect(folder / "lock", timeout=0))), folder)
            self._writer = resources.enter_context(contextlib.closing(_connect(self.path)))
            self._prepare()
            self._reader = resources.enter_context(contextlib.closing(_connect(self.path)))  # The learner's.
            self.token = str(self.note("token"))  # Tells this journal's checkpoints from any other's.
            if wait is not None and (wait, default_reward) != (self.note("wait"), self.note("default_reward")):
                with self.transaction():
                    self._writer.execute("UPDATE decisions SET deadline = time + ? WHERE is_queued = 0", [wait])
                    self._set_note("wait", wait)
                    self._set_note("default_reward", default_reward)
            self.wait: float | None = self.note("wait")
            self.default_reward: float = self.note("default_reward")
            self._resources = resources.pop_all()

    def _prepare(self) -> None:
        def setting(name: str) -> int:
            return int(self._writer.execute(f"PRAGMA {name}").fetchone()[0])

        if (is_new := not setting("schema_version")) or setting("application_id") == _APPLICATION_ID:
            if (version := setting("user_version")) > FORMAT_VERSION:
                raise CheckpointError(
                    f"The journal {self.path} has format version {version}, which is newer than this tfrl reads "
                    f"({FORMAT_VERSION}). Upgrade tfrl."
                )
        else:
            raise CheckpointError(f"{self.path} is not a journal of tfrl's, so it is left alone.")
        # A transaction writes each page that it touches whole, and a decision's row is short.
        self._writer.executescript("PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        self._writer.execute("PRAGMA wal_autocheckpoint = 4000")
        if is_new:
            token = f"INSERT INTO notes VALUES ('token', 'j{secrets.token_hex(8)}')"
            self._writer.executescript(f"BEGIN; {_SCHEMA} {token}; COMMIT")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._explanation(error) from error

    def _explanation(self, error: sqlite3.DatabaseError) -> TfrlError:
        if isinstance(error, sqlite3.ProgrammingError):
            return TfrlError(f"The Live on {self.path.parent} is closed. Open the folder again.")
        if not isinstance(error, sqlite3.OperationalError):
            return CheckpointError(f"The journal {self.path} is damaged: {error}.")
        is_of_space = error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR"))
        return WriteError(
            f"Could not write to {self.path}: {error}. {'The disk may be full. ' * is_of_space}This write has had no "
            "effect, and all earlier ones are kept."
        )

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """A block that has the journal to itself, and whose writes take effect together or not at all."""
        with self._turns.wait():
            try:
                with self._writer:
                    yield
            except BaseException as error:
                self._numbers.clear()  # A layout may have gone with the rest.
                self._readers.clear()
                if isinstance(error, sqlite3.DatabaseError):
                    raise self._explanation(error) from error
                raise

    def sync(self) -> None:
        """Makes all that has been written survive a power cut."""
        with open(f"{self.path}-wal", "ab") as log:  # SQLite holds no lock on this file, so closing it drops none.
            os.fsync(log.fileno())

    def close(self) -> None:
        with self._turns.wait():
            self._resources.close()

    def note(self, name: str) -> Nest:
        """One of the journal's own values."""
        return self._reader.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchall()[0][0]

    def _set_note(self, name: str, value: float | None) -> None:
        self._writer.execute("UPDATE notes SET value = ? WHERE name = ?", [value, name])

    # Arrays.

    def _packed(self, nest: Nest) -> Packed:
        key, content = layouts.packed(nest)
        if key not in self._numbers:
            layout = [layouts.layout_of(nest)]
            self._writer.execute("INSERT OR IGNORE INTO layouts (layout) VALUES (?)", layout)
            (self._numbers[key],) = self._writer.execute(
                "SELECT number FROM layouts WHERE layout = ?", layout
            ).fetchone()
        return Packed(self._numbers[key], content)

    def unpacked(self, rows: Sequence[Packed]) -> Nest:
        """Nests of arrays as one, [B, ...]."""
        runs = itertools.groupby(rows, operator.itemgetter(0))
        return layouts.concatenated([self._reader_of(number)([each[1] for each in run]) for number, run in runs])

    def _reader_of(self, number: int) -> Callable[[Sequence[bytes]], Nest]:
        if (read := self._readers.get(number)) is None:
            with self._turns.wait():
                (layout,) = self._writer.execute("SELECT layout FROM layouts WHERE number = ?", [number]).fetchone()
                read = self._readers[number] = layouts.reader_of(layout)
        return read

    # Inside a `transaction`.

    def find(self, id: Id) -> Entry | None:
        """The decision with this id."""
        row = self._writer.execute(f"SELECT {_ENTRY} FROM decisions AS own WHERE id = ?", [id]).fetchone()
        return row and Entry(*row)

    def last_of(self, episode_name: Id) -> Entry | None:
        """The latest decision under an episode's name, whether or not that episode has ended."""
        row = self._writer.execute(
            f"SELECT {_ENTRY} FROM decisions AS own WHERE episode_name = ? AND successor IS NULL "
            "ORDER BY number DESC LIMIT 1",
            [episode_name],
        ).fetchone()
        return row and Entry(*row)

    def add(self, id: Id, now: float, name: Id | None, previous: Entry | None, arrays: Nest, given: Json) -> None:
        """Adds a decision to the episode `name`, after `previous` or as its first. One with no `name` stands alone."""
        deadline = None if self.wait is None else now + self.wait
        row = id, now, deadline, *self._packed(arrays), json.dumps(given) if given else None
        if name is None:
            self._writer.execute(_ADD, (*row, now, None, None, 0, None))
        elif previous is None:
            number = self._writer.execute(_ADD, (*row, None, name, None, 0, None)).lastrowid
            self._writer.execute("UPDATE decisions SET episode = number WHERE number = ?", [number])
        else:
            place = name, previous.episode, previous.step + 1, previous.number
            link = self._writer.execute(_ADD, (*row, None, *place)).lastrowid, now, previous.number
            self._writer.execute("UPDATE decisions SET successor = ?, followed = ? WHERE number = ?", link)

    def end(self, last: Entry, now: float, ending: Ending, final: Nest) -> None:
        """Ends an episode after its `last` decision, with the arrays of its `final` observation."""
        self._writer.execute(
            "UPDATE decisions SET ending = ?, followed = ?, final_layout = ?, final = ? WHERE number = ?",
            [int(ending), now, *self._packed(final), last.number],
        )

    def reward(self, entry: Entry, now: float, reward: Reward) -> None:
        """Gives a decision its reward. One that has been queued keeps what was learned, and this beside it."""
        row = {"number": entry.number, "now": now, "reward": json.dumps(reward) if isinstance(reward, list) else reward}
        if not entry.is_queued:
            self._writer.execute("UPDATE decisions SET reward = :reward, rewarded = :now WHERE number = :number", row)
            return
        self._writer.execute(
            "UPDATE decisions SET late_reward = :reward, reward = coalesce(reward, :reward) WHERE number = :number", row
        )
        self._writer.execute("UPDATE notes SET value = value + 1 WHERE name = 'late_rewards'")

    # For one thread at a time, the one that learns.

    @property
    def num_decisions(self) -> int:
        """How many there have ever been."""
        return int(self._reader.execute(f"SELECT {_LAST_NUMBER}").fetchall()[0][0])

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
            with self.transaction():
                count = self._writer.execute(_CUT_OFF, asked).rowcount

    def enqueue(self, to_turn: int, until: float) -> None:
        """Gives the turns up to `to_turn` to decisions that are due by `until`, as far as there are any."""
        while (last := self.note("last_turn")) < to_turn:
            count = min(to_turn - last, _ROWS_AT_ONCE)
            asked = {"last": last, "until": until, "count": count, "default": self.default_reward}
            with self.transaction():
                added, *_ = [self._writer.execute(statement, asked).rowcount for statement in _ENQUEUE]
            if added < count:
                return

    def queued(self, after: int, count: int) -> list[tuple[Entry, Packed]]:
        """The decisions of the next `count` turns, each with the arrays of what followed it, or else its own."""
        rows = self._reader.execute(
            f"""SELECT {_ENTRY}, coalesce(next.layout, own.final_layout, own.layout),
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
            with self.transaction():
                for table in ("queue", "episodes"):
                    last = min(start + 8 * _ROWS_AT_ONCE - 1, to_turn)
                    self._writer.execute(f"DELETE FROM {table} WHERE turn <= ?", [last])

    def prune(self, before: float, unrewarded: bool) -> int:
        """Deletes the decisions from `before` that nothing needs, and gives how many."""
        query = """SELECT number, is_queued, episode FROM decisions WHERE number > ? AND number < ? AND time < ?
            AND (is_queued OR ?) ORDER BY number LIMIT ?"""
        # What is in the queue is in no checkpoint yet. Only after a kill does a save leave any there.
        ((stop,),) = self._reader.execute("SELECT coalesce(min(decision), 9e18) FROM queue").fetchall()
        count = last = 0
        while rows := self._reader.execute(query, [last, stop, before, unrewarded, _ROWS_AT_ONCE]).fetchall():
            with self.transaction():
                for last, is_queued, episode in rows:  # In order, since one may free the next.
                    is_gone = self._writer.execute(_PRUNE, {"number": last, "is_queued": is_queued}).rowcount
                    count += is_gone
                    if is_gone and not is_queued:
                        self._writer.execute("UPDATE notes SET value = value + 1 WHERE name = 'dropped'")
                        self._writer.execute("DELETE FROM episodes WHERE episode = ?", [episode])
                self._writer.execute("UPDATE notes SET value = max(value, ?) WHERE name = 'pruned_to'", [last])
        return count

    # For any thread.

    def entries(self, since: float, size: int) -> Iterator[list[Entry]]:
        """All decisions from the time `since` on, as they stand now, in order and `size` at a time."""
        with self._explained(), contextlib.closing(_connect(self.path)) as reader:
            rows = reader.execute(f"SELECT {_ENTRY} FROM decisions AS own WHERE time >= ? ORDER BY number", [since])
            while some := rows.fetchmany(size):
                yield list(itertools.starmap(Entry, some))


def _connect(path: Path, timeout: float = 30.0) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=timeout, isolation_level="IMMEDIATE", check_same_thread=False)


def _lock(connection: sqlite3.Connection, folder: Path) -> None:
    """SQLite's own lock works on every system, also within a process, and ends when that is killed."""
    try:
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname != "SQLITE_BUSY":
            raise
        raise CheckpointError(
            f"Another Live has {folder} open. Close that one, or share it: any number of threads may call one Live."
        ) from None
