"""A run's files in its `log_dir`: they hold one run, whose steps only rise.

Each stretch of training, from a start or a resume, is a session with the id `RUN-SESSION`. A checkpoint holds the id
of its session, and `tfrl-run.txt` lists those that wrote the logs beside it. Only the last of them may add to these.

A session that cannot go on at the end of the logs moves them into a folder inside `log_dir`: `earlier-N` if they are
another run's, and `superseded-N` if they are its own but reach beyond its checkpoint. It then copies back what led up
to that checkpoint. A session that is still running follows its files.

TensorBoard keeps the first hyperparameters that it reads for a run. So they have an event file of their own, which each
session replaces with its first metrics. A run that fails before those leaves no logs.

An object store cannot append. There new lines are uploaded as parts, each named after its offset in `metrics.jsonl`,
which takes them in ever more rarely.
"""

import contextlib
import errno
import json
import logging
import re
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import CheckpointError
from tfrl.storage import atomic, checkpoint
from tfrl.storage.paths import AnyPath, read_bytes
from tfrl.storage.state import PIECE_BYTES, Json

METRICS = "metrics.jsonl"
SET_ASIDE = re.compile(r"(earlier|superseded)-(\d+)")
_SESSIONS = "tfrl-run.txt"
_PART = re.compile(r"metrics-(\d{12})\.part")
_EVENTS = "events.out.tfevents."
_HPARAMS = "config.tfevents.tfrl"  # It must sort first: TensorBoard follows only the last file as it grows.
_IN_EVERY_RESULT = b"num_env_steps_sampled_lifetime"
_UNNAMED = "unnamed"  # The run of early logs and checkpoints, which name none.
_RECORD_HEADER, _RECORD_FOOTER_BYTES = struct.Struct("<Q4x"), 4  # Of a TFRecord: its length, and two checksums.


class Position(NamedTuple):
    """How far a run has come."""

    iteration: int = 0
    step: int = 0


def is_own_log(file: AnyPath) -> bool:
    """Whether tfrl wrote a log. Keras, for one, writes event files too."""
    return file.suffix == ".tfrl" or (file.is_file() and _IN_EVERY_RESULT in read_bytes(file, PIECE_BYTES))


def log_files(folder: AnyPath) -> list[AnyPath]:
    """`metrics.jsonl`, its parts and tfrl's event files, as far as `folder` has them."""
    return [
        file
        for file in _by_name(folder)
        if file.name in (METRICS, _HPARAMS)
        or _PART.fullmatch(file.name)
        or (file.name.startswith(_EVENTS) and is_own_log(file))
    ]


def read_metrics(folder: AnyPath) -> tuple[bytes, list[AnyPath]]:
    """All the lines of `metrics.jsonl` in `folder`, and the parts that they include."""
    # The parts come first: one that is gone by then is in the main file.
    parts = {file: _read_if_there(file) for file in _by_name(folder) if _PART.fullmatch(file.name)}
    content, included = bytearray(_read_if_there(folder / METRICS)), []
    for file, part in parts.items():
        if (overlap := len(content) - int(re.sub(r"\D", "", file.name))) >= 0:
            content += part[overlap:]
            included.append(file)
    return bytes(content), included


def marks_a_run(name: str) -> bool:
    """Whether a file of this name shows that a run has begun in its folder."""
    return name in (METRICS, _SESSIONS)


def run_ids(folder: AnyPath) -> set[str]:
    """The `run_id` of the run that logs to `folder`. Empty if that is not known."""
    return {session.rpartition("-")[0] for session in _sessions(folder)} - {_UNNAMED}


class RunLog:
    """The lines and events of a run that wait to be written, and the folder where they belong.

    Args:
        root: The `log_dir`.
        saves_checkpoints: Whether the run will save to `checkpoint` in it unasked.
        state: The algorithm's, for its `run_id` and any `log_session` that it goes on from.
        position: Where it goes on from.
        hparams: The serialised `Event` with the run's settings, if there is one.
    """

    def __init__(
        self, root: AnyPath, saves_checkpoints: bool, state: Json, position: Position, hparams: bytes = b""
    ) -> None:
        self._hparams, self._has_hparams = hparams, False
        self._root, self._saves_checkpoints, self._written = root, saves_checkpoints, position
        self._run, self._signature = state.get("run_id") or _UNNAMED, atomic.new_token()
        self.session = str(state.get("log_session") or f"{self._run}-0").partition("/")[0]
        self.folder: AnyPath | None = None  # Known once a delivery has found it, or taken it over.
        # One thread may add to the end of these while another delivers their start.
        self.lines: list[tuple[bytes, Position]] = []
        self.events: list[bytes] = []
        self._has_begun, self._event_file = False, ""
        self._size = self._merged_size = self._merge_uploads = 0  # Bytes of `metrics.jsonl`, on an object store.

    def saved_session(self) -> str:
        """What a checkpoint holds: the session, and a signature, by which it knows its own saves."""
        return f"{self.session}/{self._signature}"

    def deliver(self, upload_budget: float, claim: bool = False) -> None:
        """Writes what waits. After an OSError, another call goes on where this one stopped.

        Args:
            upload_budget: On an object store `metrics.jsonl` is brought up to date if all its uploads then come to at
                most so many times its size.
            claim: Whether to take over `log_dir`, where that is needed, even if nothing waits.
        """
        claim = claim or bool(self.lines or self.events)
        if not claim and self._merged_size == self._size:
            return
        self.folder = None
        with contextlib.ExitStack() as lock:
            if isinstance(self._root, Path):
                self._root.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(OSError):  # Not every file system has locks.
                    lock.enter_context(atomic.locked(self._root))
            self.folder = folder = self._find_folder() or (self._begin() if claim else None)
            if folder is None:
                return
            self._write_lines(folder)
            self._write_events(folder)
            if self._merged_size < self._size and self._merge_uploads + self._size <= upload_budget * self._size:
                _merge(folder)
                self._merged_size, self._merge_uploads = self._size, self._merge_uploads + self._size

    # Whose folder it is.

    def _holds(self, folder: AnyPath) -> bool:
        return _sessions(folder)[-1:] == [self.session]

    def _find_folder(self) -> AnyPath | None:
        if not self._has_begun:
            return None
        return self._root if self._holds(self._root) else next(filter(self._holds, _set_aside(self._root)), None)

    def _begin(self) -> AnyPath:
        """Starts a session in `log_dir` itself."""
        root, lines, events = self._root, b"", []
        sessions = _sessions(root) or [f"{_UNNAMED}-0"] * bool(log_files(root))
        # While files are being moved, the list ends with where to.
        target = root / sessions.pop() if sessions and SET_ASIDE.fullmatch(sessions[-1]) else None
        is_same_run = any(each.startswith(f"{self._run}-") for each in sessions)
        saved = [name for name in ("checkpoint", "best") if self._displaces(name, is_same_run)]
        content = read_metrics(root)[0] if self.session in sessions else b""
        if target is None and not saved and self.session in sessions and _up_to(content, self._written) == content:
            lines = b"\n" * (content[-1:] not in b"\n")  # A kill may have left half a line, which would spoil the next.
        else:
            if target is None and (saved or log_files(root)):
                number = 1 + max(map(_number, _set_aside(root)), default=0)
                target = root / f"{'superseded' if is_same_run else 'earlier'}-{number}"
                _write_sessions(target, sessions)
                _write_sessions(root, [*sessions, target.name])
            if target is not None:
                _move_run(root, target, saved)
            history = next((each for each in _set_aside(root) if self.session in _sessions(each)), None)
            if history is not None:
                lines, events = _up_to(read_metrics(history)[0], self._written), list(_events(history, self._written))
            # Without one its id stays, since a checkpoint may have got it while the store was away.
            sessions, content = [self.session] * (history is None), b""
        _write_sessions(root, [*sessions, session := f"{self._run}-{atomic.new_token()}"])
        self.lines[:0], self.events[:0] = [(lines, self._written)] * bool(lines), events
        self.session, self._has_begun, self._event_file, self._has_hparams = session, True, "", False
        self._size = self._merged_size = len(content)
        return root

    def _displaces(self, name: str, is_same_run: bool) -> bool:
        """Whether the folder `name` in `log_dir` holds another run's checkpoint, or a later one that would be lost."""
        try:
            state = checkpoint.read_manifest(self._root / name).get("counters", {})
        except CheckpointError as error:
            if isinstance(error.__cause__, OSError) and (self._root / name / checkpoint.MANIFEST).is_file():
                raise error.__cause__ from None
            return False
        if str(state.get("log_session")).endswith(self._signature):
            return False
        is_later = state.get("iteration", 0) > self._written.iteration
        is_lost = is_later and name == "checkpoint" and self._saves_checkpoints
        return is_lost or not (is_same_run or (state.get("run_id") or _UNNAMED) == self._run)

    # Writing.

    def _write_lines(self, folder: AnyPath) -> None:
        if batch := self.lines[:]:
            content = b"".join(line for line, _ in batch)
            if isinstance(folder, Path):
                _append(folder / METRICS, content)
            else:
                self._upload(folder / f"metrics-{self._size:012d}.part", content)
                self._size += len(content)
            del self.lines[: len(batch)]
            self._written = batch[-1][1]

    def _write_events(self, folder: AnyPath) -> None:
        if batch := self.events[:]:
            if self._hparams and not self._has_hparams:
                self._upload(folder / _HPARAMS, _as_records([self._hparams], with_header=True))
                self._has_hparams = True
            # TensorBoard reads files in the order of their names. A second try keeps the name, so no event is doubled.
            self._event_file = self._event_file or "{}{}.{:09d}.tfrl".format(_EVENTS, *divmod(time.time_ns(), 10**9))
            file = folder / self._event_file
            if isinstance(file, Path):
                _append(file, _as_records(batch, with_header=not (file.exists() and file.stat().st_size)))
            else:
                self._upload(file, _as_records(batch, with_header=True))
                self._event_file = ""
            del self.events[: len(batch)]

    def _upload(self, file: AnyPath, content: bytes) -> None:
        atomic.replace_file(file, content)
        if not self._holds(file.parent):
            file.unlink(missing_ok=True)
            raise OSError(errno.EAGAIN, "another run has just taken its place")


def _by_name(folder: AnyPath) -> list[AnyPath]:
    return [folder / name for name in sorted(each.name for each in folder.iterdir())]


def _read_if_there(file: AnyPath) -> bytes:
    try:
        return read_bytes(file)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _sessions(folder: AnyPath) -> list[str]:
    return _read_if_there(folder / _SESSIONS).decode(errors="replace").split()


def _write_sessions(folder: AnyPath, sessions: list[str]) -> None:
    atomic.replace_file(folder / _SESSIONS, "\n".join([*sessions, ""]).encode())


def _number(folder: AnyPath) -> int:
    return int(folder.name.rpartition("-")[2])


def _set_aside(root: AnyPath) -> list[AnyPath]:
    """The folders that logs were moved to, the latest first."""
    return sorted((each for each in root.iterdir() if SET_ASIDE.fullmatch(each.name)), key=_number, reverse=True)


def _move_run(root: AnyPath, target: AnyPath, checkpoints: list[str]) -> None:
    """Moves the logs and the named `checkpoints`. If that fails halfway, calling it again finishes it."""
    for name in checkpoints:
        checkpoint.move(root / name, target / name)
    _merge(root)
    for file in log_files(root):
        if file.name == METRICS and not isinstance(file, Path):  # On S3 a rename would take "metrics.jsonl.gz" along.
            atomic.replace_file(target / METRICS, read_bytes(file))
            file.unlink()
        else:
            file.replace(target / file.name)
    moved = " and ".join(["logs", *(f"{name}/" for name in checkpoints)])
    logging.getLogger("tfrl").warning("Moved the %s that were in %s to %s.", moved, root, target.name)


def _merge(folder: AnyPath) -> None:
    content, parts = read_metrics(folder)
    if parts:
        atomic.replace_file(folder / METRICS, content)
    for part in parts:
        part.unlink(missing_ok=True)


def _append(file: Path, content: bytes) -> None:
    """Adds all of `content` or none of it: readers stop at half a record."""
    with file.open("ab", buffering=0) as stream:
        size = stream.tell()
        if stream.write(content) < len(content):
            stream.truncate(size)
            raise OSError(errno.ENOSPC, "there is no room for more")


def _up_to(content: bytes, position: Position) -> bytes:
    """A log without its last lines, as far as those are of iterations after `position`."""
    end = kept = len(content)
    for line in reversed(content.splitlines(keepends=True)):
        end -= len(line)
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            if json.loads(line)["training_iteration"] <= position.iteration:
                break
            kept = end
    return content[:kept]


def _as_records(events: list[bytes], with_header: bool) -> bytes:
    """Serialised `Event`s as the content of an event file."""
    import tensorflow as tf

    header = tf.compat.v1.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
    with tempfile.TemporaryDirectory(prefix="tfrl-events-") as scratch:
        try:
            with tf.io.TFRecordWriter(str(file := Path(scratch, "records"))) as writer:
                for event in [header] * with_header + events:
                    writer.write(event)
        except tf.errors.OpError as error:
            raise OSError(errno.EIO, error.message) from error
        return file.read_bytes()


def _events(folder: AnyPath, position: Position) -> Iterator[bytes]:
    """The serialised `Event`s of tfrl's in `folder`, up to `position`."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    for file in log_files(folder):
        content, start = read_bytes(file) if file.name.startswith(_EVENTS) else b"", 0
        with contextlib.suppress(struct.error, DecodeError):  # The end of the file, which a kill may have torn.
            while (end := start + _RECORD_HEADER.size + _RECORD_HEADER.unpack_from(content, start)[0]) < len(content):
                event = tf.compat.v1.Event.FromString(record := content[start + _RECORD_HEADER.size : end])
                if event.HasField("summary") and event.step <= position.step:
                    yield record
                start = end + _RECORD_FOOTER_BYTES
