"""`Journal`: every decision, its reward and its place in the order of learning, in one SQLite file.

The file is in WAL mode, and each call is one transaction, which the operating system has before the call returns. So
a killed process loses nothing. All writes share one connection, and each reader has its own, so none holds up a write.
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

FILE, FORMAT_VERSION = "journal.sqlite", 2
_APPLICATION_ID = int.from_bytes(b"tfrl")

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
    due REAL AS (max(followed, coalesce(deadline, CASE ending WHEN 3 THEN followed ELSE rewarded END))),
    costs TEXT                   -- JSON: those that came with the reward, by name.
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
# What brings a journal of each earlier format to the next.
_MIGRATIONS = {1: "ALTER TABLE decisions ADD COLUMN costs TEXT"}
LAST_NUMBER = (
    "max(coalesce((SELECT max(number) FROM decisions), 0), (SELECT value FROM notes WHERE name = 'pruned_to'))"
)
_ADD = f"""
INSERT INTO decisions (
    number, id, time, deadline, layout, arrays, given, followed, episode_name, episode, step, previous
) VALUES ({LAST_NUMBER} + 1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""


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
    costs: str | None
    is_queued: int
    given: str | None
    layout: int
    content: bytes

    @property
    def arrays(self) -> Packed:
        return Packed(self.layout, self.content)

    def cost(self, name: str, if_missing: float) -> float:
        return json.loads(self.costs or "{}").get(name, if_missing)


ENTRY = ", ".join(f"own.{name}" for name in (*Entry._fields[:-1], "arrays"))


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
            _lock(resources.enter_context(contextlib.closing(connect(folder / "lock", timeout=0))), folder)
            self._writer = resources.enter_context(contextlib.closing(connect(self.path)))
            self._prepare()
            notes = dict(self._writer.execute("SELECT name, value FROM notes"))
            if wait is not None and (wait, default_reward) != (notes["wait"], notes["default_reward"]):
                notes |= (changed := {"wait": wait, "default_reward": default_reward})
                with self.transaction():
                    self._writer.execute("UPDATE decisions SET deadline = time + ? WHERE is_queued = 0", [wait])
                    self._writer.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", changed.items())
            self.token: str = notes["token"]  # Tells this journal's checkpoints from any other's.
            self.wait: float | None = notes["wait"]
            self.default_reward: float = notes["default_reward"]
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
        for old in range(version or FORMAT_VERSION, FORMAT_VERSION):
            self._writer.executescript(f"BEGIN; {_MIGRATIONS[old]}; PRAGMA user_version = {old + 1}; COMMIT")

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
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """A block that has the journal to itself, and whose writes take effect together or not at all."""
        with self._turns.wait():
            try:
                with self._writer:
                    yield self._writer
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
        row = self._writer.execute(f"SELECT {ENTRY} FROM decisions AS own WHERE id = ?", [id]).fetchone()
        return row and Entry(*row)

    def last_of(self, episode_name: Id) -> Entry | None:
        """The latest decision under an episode's name, whether or not that episode has ended."""
        row = self._writer.execute(
            f"SELECT {ENTRY} FROM decisions AS own WHERE episode_name = ? AND successor IS NULL "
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

    def reward(self, entry: Entry, now: float, reward: Reward, costs: dict[str, float]) -> None:
        """Gives a decision its reward and costs. One that has been queued keeps those, and this reward too."""
        row = {"number": entry.number, "now": now, "reward": json.dumps(reward) if isinstance(reward, list) else reward}
        if not entry.is_queued:
            update = "UPDATE decisions SET reward = :reward, costs = :costs, rewarded = :now WHERE number = :number"
            self._writer.execute(update, row | {"costs": json.dumps(costs) if costs else None})
            return
        self._writer.execute(
            "UPDATE decisions SET late_reward = :reward, reward = coalesce(reward, :reward) WHERE number = :number", row
        )
        self._writer.execute("UPDATE notes SET value = value + 1 WHERE name = 'late_rewards'")

    # For any thread.

    def entries(self, since: float, size: int) -> Iterator[list[Entry]]:
        """All decisions from the time `since` on, as they stand now, in order and `size` at a time."""
        with self._explained(), contextlib.closing(connect(self.path)) as reader:
            rows = reader.execute(f"SELECT {ENTRY} FROM decisions AS own WHERE time >= ? ORDER BY number", [since])
            while some := rows.fetchmany(size):
                yield list(itertools.starmap(Entry, some))


def connect(path: Path, timeout: float = 30.0) -> sqlite3.Connection:
    """A connection that any thread may use, one at a time."""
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
