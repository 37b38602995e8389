"""Adders: they turn fragments into n-step rows, or into runs of consecutive steps of one episode."""

from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.data.costs import summed_in
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns, Nest

_FROM_LAST_STEP = ("new_obs", "terminateds", "truncateds")
_REQUIRED = frozenset({"rewards", *_FROM_LAST_STEP})
STEPS_LEFT = "steps_left"  # How many more rows of its run come straight after a row.
EPISODE, STEP = "episode_serial", "episode_step"


class NStepAdder:
    """Sums rewards over up to `n` steps of one episode (Sutton and Barto 2018, section 7.1).

    In each row, `rewards` and any costs are discounted sums, `new_obs`, `terminateds` and `truncateds` are those
    of the last step summed, and every other column is the first step's; `infos` is dropped. `discounts` is
    `gamma ** steps`, also at a termination, so a target is
    `rewards + discounts * (1 - terminateds) * value(new_obs)`.

    Padding cuts a sum short, unless it stands for `pauses`, as between an agent's turns.
    """

    def __init__(self, n: int, gamma: float, pauses: bool = False) -> None:
        if n < 1:
            raise ConfigError(f"n_step must be at least 1, not {n}.")
        self.n = n
        self.gamma, self._pauses = gamma, pauses
        # The last steps [< n, N, ...], and which of them have yet to start a row.
        self._tail: tuple[Columns, np.ndarray] | None = None

    def push(self, fragment: Mapping[str, Nest]) -> Columns | None:
        """Gives the rows [B, ...] that a fragment [T, N, ...] completes, or None if there are none.

        Steps that lack their `n` successors wait for the next push, which must continue the same
        environments.
        """
        steps, live = read_steps(fragment)
        if self._tail is not None:
            steps, live = _join(*self._tail, steps, live)
        if self._pauses:  # With all padding at the start, each lane's steps are adjacent, and its last ones wait.
            order = np.argsort(live, 0, kind="stable"), np.arange(live.shape[1])
            steps, live = nests.map_leaves(lambda leaf: leaf[order], (steps, live))
        lengths, unfinished = self._lengths(steps, live)
        self._tail = None
        if np.count_nonzero(unfinished):
            last = slice(1 - self.n, None)
            tail = {name: nests.map_leaves(lambda leaf: leaf[last].copy(), column) for name, column in steps.items()}
            self._tail = tail, unfinished[last]
        return self._rows(steps, lengths, live ^ unfinished)

    def waiting(self) -> Columns | None:
        """The waiting steps as rows with shorter horizons. They go on waiting."""
        if self._tail is None:
            return None
        steps, live = self._tail
        return self._rows(steps, self._lengths(steps, live)[0], live)

    def flush(self) -> Columns | None:
        """Gives `waiting()` and forgets it, for when the environments are reset."""
        rows, self._tail = self.waiting(), None
        return rows

    @property
    def num_waiting(self) -> int:
        """The most steps that wait in one environment."""
        return 0 if self._tail is None else int(self._tail[1].sum(0).max())

    def padded_tail(self, blank: Columns) -> tuple[Columns, np.ndarray]:
        """The last steps [n - 1, N, ...] and which of them wait, for a compiled loop. `blank` is one step of zeros."""
        steps, waits = self._tail or (blank, np.zeros(blank["rewards"].shape, bool))

        def padded(leaf: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros((self.n - 1, *leaf.shape[1:]), leaf.dtype), leaf])[len(leaf) :]

        return nests.map_leaves(padded, (steps, waits))

    def go_on_from(self, steps: Columns, waits: np.ndarray) -> None:
        """Takes back a `padded_tail`, once that loop has moved it on."""
        self._tail = (steps, waits) if waits.any() else None

    def _lengths(self, steps: Columns, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each step [T, N]: the steps to sum, and whether the data ran out first."""
        continues = live & ~np.logical_or(steps["terminateds"], steps["truncateds"])
        continues[:-1] &= live[1:]
        lengths, growing = np.ones(live.shape, np.intp), continues.copy()
        for ahead in range(1, min(self.n, len(live))):
            extends = growing[:-ahead]
            lengths[:-ahead] += extends
            extends &= continues[ahead:]
        return lengths, growing & (lengths < self.n)

    def _rows(self, steps: Columns, lengths: np.ndarray, chosen: np.ndarray) -> Columns | None:
        first = chosen.ravel().nonzero()[0]  # [B], indices into T * N
        if not len(first):
            return None
        lengths = lengths.take(first)
        last = first + (lengths - 1) * chosen.shape[1]

        def pick(column: Nest, indices: np.ndarray) -> Nest:
            return nests.map_leaves(lambda leaf: leaf.reshape(chosen.size, *leaf.shape[2:]).take(indices, 0), column)

        rows = {name: pick(nest, last if name in _FROM_LAST_STEP else first) for name, nest in steps.items()}
        ahead = np.arange(lengths.max())
        window = np.minimum(first[:, None] + ahead * chosen.shape[1], last[:, None])  # [B, n]
        windows = {name: pick(steps[name], window) for name in summed_in(steps)}
        return rows | window_sums(windows, ahead < lengths[:, None], self.gamma)


def window_sums(windows: Columns, is_summed: np.ndarray, gamma: float) -> Columns:
    """The discounted sums [...] of columns [..., n] of which the first few are summed, and their `discounts`."""
    powers = float(gamma) ** np.arange(is_summed.shape[-1] + 1)

    def total(leaf: np.ndarray) -> np.ndarray:
        # `where`, not a product with the mask: one episode's NaN must not reach another's return.
        return (np.where(is_summed, leaf, 0) * powers[:-1]).sum(-1).astype(np.result_type(leaf, np.float32))

    return nests.map_leaves(total, windows) | {"discounts": powers.astype(np.float32)[is_summed.sum(-1)]}


def read_steps(fragment: Mapping[str, Nest]) -> tuple[Columns, np.ndarray]:
    """A fragment's columns as checked arrays, and its mask [T, N] of real steps."""
    if missing := _REQUIRED.difference(fragment):
        raise DataError(f"n-step returns need the columns {sorted(missing)}.")
    shape = np.shape(fragment["rewards"])
    if len(shape) != 2:
        raise DataError(f"n-step returns need rewards of shape [time, environments], not {shape}.")

    def check(leaf: Nest) -> np.ndarray:
        array = np.asarray(leaf)
        if array.shape[:2] != shape:
            raise DataError(f"Column {name!r} has shape {array.shape}, but rewards have {shape}.")
        return array

    steps = {}
    for name, column in fragment.items():
        if name != "infos":
            steps[name] = nests.map_leaves(check, column)
    if steps["rewards"].dtype.kind != "f":
        steps["rewards"] = steps["rewards"].astype(np.float32)
    mask = steps.pop("loss_mask", None)
    return steps, np.ones(shape, bool) if mask is None else mask.astype(bool, copy=False)


def _join(tail: Columns, waiting: np.ndarray, steps: Columns, live: np.ndarray) -> tuple[Columns, np.ndarray]:
    if tail.keys() != steps.keys():
        raise DataError(f"Columns {sorted(tail.keys() ^ steps.keys())} are in only one of two fragments.")
    try:
        joined = {
            name: nests.map_leaves(lambda *parts: np.concatenate(parts), tail[name], steps[name]) for name in steps
        }
    except (TypeError, ValueError) as error:
        raise DataError(f"A fragment must have the last one's environments and shapes: {error}") from error
    return joined, np.concatenate([waiting, live])


class RunAdder:
    """Holds each environment's steps until its episode ends, or they are `length` in number.

    It gives rows [B, ...] of whole runs, with the columns `STEPS_LEFT`, `EPISODE` and `STEP`. Episodes are numbered
    from `first_serial`. Padding is passed over, so fragments may have any length, and gaps.
    """

    def __init__(self, length: int, first_serial: int = 0) -> None:
        self.length, self.next_serial = length, first_serial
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
                self._steps[(self._steps == 0) & has_past[time] & live[time]] = self.length
            serials[time], places[time] = self._serials, self._steps
            self._steps += live[time]
            if count := int(np.count_nonzero(ended)):
                self._serials[ended], self._steps[ended] = self._new_serials(count), 0
        self._held.append(_pick(steps | {EPISODE: serials, STEP: places}, live))
        if not (ends | (live & ((places + 1) % self.length == 0))).any():
            return None
        rows = self._in_order()
        last = np.arange(len(rows[STEP])) + rows[STEPS_LEFT]
        is_whole = (rows["terminateds"] | rows["truncateds"] | ((rows[STEP] + 1) % self.length == 0))[last]
        self._held = [_pick({name: rows[name] for name in rows if name != STEPS_LEFT}, ~is_whole)]
        return self._finished(_pick(rows, is_whole))

    def whole_run(self, fragment: Mapping[str, Nest], serial: int, first_step: int) -> Columns | None:
        """`push` for a fragment [T, 1, ...] that is exactly one run, from `first_step` of the episode `serial`."""
        self._serials, self._steps = np.array([serial]), np.array([first_step])
        return self.push(fragment)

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
        self.next_serial += count
        return np.arange(self.next_serial - count, self.next_serial)

    def _in_order(self) -> Columns:
        rows = dict(SampleBatch.concat(self._held))
        rows = _pick(rows, np.argsort(rows[EPISODE], kind="stable"))
        starts = np.flatnonzero((np.diff(rows[EPISODE], prepend=-1) != 0) | (rows[STEP] % self.length == 0))
        lengths = np.diff(starts, append=len(rows[STEP]))
        left = np.repeat(starts + lengths - 1, lengths) - np.arange(len(rows[STEP]))
        return rows | {STEPS_LEFT: left.astype(np.min_scalar_type(self.length))}


def need_runs(rows: Mapping[str, Nest], setting: str) -> None:
    if STEPS_LEFT not in rows:
        raise DataError(
            f"With {setting}, replay holds runs of consecutive steps, and cannot tell where these rows belong. "
            "Let the algorithm's own training_step store them, or pass logged episodes as data=."
        )


def _pick(rows: Columns, index: np.ndarray) -> Columns:
    return nests.map_leaves(lambda leaf: leaf[index], rows)
