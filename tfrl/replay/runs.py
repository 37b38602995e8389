"""`Runs`: from fragments, in which environments take turns, to runs of consecutive steps of one episode."""

from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.replay.n_step import read_steps

STEPS_LEFT = "steps_left"  # How many more rows of its run come straight after a row.
EPISODE, STEP = "episode_serial", "episode_step"


class Runs:
    """Holds each environment's steps until its episode ends, or they are `length` in number.

    It gives rows [B, ...] of whole runs, with the columns `STEPS_LEFT`, `EPISODE` and `STEP`. Episodes are numbered
    from `first_serial`. Padding is passed over, so fragments may have any length, and gaps.
    """

    def __init__(self, length: int, first_serial: int = 0) -> None:
        self._length, self._next_serial = length, first_serial
        self._held: list[Columns] = []
        self._serials = self._steps = np.zeros(0, np.int64)  # [N]: of each environment's next step.

    def push(self, fragment: Mapping[str, Nest]) -> Columns | None:
        """The runs that a fragment [T, N, ...] completes. It goes on from the last one, or follows a `flush`."""
        steps, live = read_steps(fragment)
        num_envs, has_past = live.shape[1], self._has_past(steps)
        if not len(self._steps):
            self._serials, self._steps = self._new_serials(num_envs), np.zeros(num_envs, np.int64)
        elif len(self._steps) != num_envs:
            raise DataError(f"A fragment must have the last one's {len(self._steps)} environments, not {num_envs}.")
        ends = live & np.logical_or(steps["terminateds"], steps["truncateds"])
        serials, places = np.empty((2, *live.shape), np.int64)
        for time, ended in enumerate(ends):
            if has_past is not None:
                self._steps[(self._steps == 0) & has_past[time] & live[time]] = self._length
            serials[time], places[time] = self._serials, self._steps
            self._steps += live[time]
            if count := int(np.count_nonzero(ended)):
                self._serials[ended], self._steps[ended] = self._new_serials(count), 0
        self._held.append(_pick(steps | {EPISODE: serials, STEP: places}, live))
        if not (ends | (live & ((places + 1) % self._length == 0))).any():
            return None
        rows = self._in_order()
        last = np.arange(len(rows[STEP])) + rows[STEPS_LEFT]
        is_whole = (rows["terminateds"] | rows["truncateds"] | ((rows[STEP] + 1) % self._length == 0))[last]
        self._held = [_pick({name: rows[name] for name in rows if name != STEPS_LEFT}, ~is_whole)]
        return self._finished(_pick(rows, is_whole))

    def waiting(self) -> Columns | None:
        """The steps that are held, as shorter runs. They go on waiting."""
        return self._finished(self._in_order()) if any(len(rows[STEP]) for rows in self._held) else None

    def flush(self) -> Columns | None:
        """Gives `waiting()` and forgets it, for when the environments are reset."""
        rows, self._held, self._steps = self.waiting(), [], self._steps[:0]
        return rows

    def _has_past(self, steps: Columns) -> np.ndarray | None:
        """For subclasses: which steps [T, N] start no episode. If one is the first seen, it counts as a later run's."""
        return None

    def _finished(self, rows: Columns) -> Columns:
        """For subclasses: runs in the form that their replay takes."""
        return rows

    def _new_serials(self, count: int) -> np.ndarray:
        self._next_serial += count
        return np.arange(self._next_serial - count, self._next_serial)

    def _in_order(self) -> Columns:
        rows = dict(SampleBatch.concat(self._held))
        rows = _pick(rows, np.argsort(rows[EPISODE], kind="stable"))
        starts = np.flatnonzero((np.diff(rows[EPISODE], prepend=-1) != 0) | (rows[STEP] % self._length == 0))
        lengths = np.diff(starts, append=len(rows[STEP]))
        left = np.repeat(starts + lengths - 1, lengths) - np.arange(len(rows[STEP]))
        return rows | {STEPS_LEFT: left.astype(np.min_scalar_type(self._length))}


def need_runs(rows: Mapping[str, Nest], setting: str) -> None:
    if STEPS_LEFT not in rows:
        raise DataError(
            f"With {setting}, replay holds runs of consecutive steps, and cannot tell where these rows belong. "
            "Let the algorithm's own training_step store them, or pass logged episodes as data=."
        )


def _pick(rows: Columns, index: np.ndarray) -> Columns:
    return nests.map_leaves(lambda leaf: leaf[index], rows)
