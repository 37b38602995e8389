"""Replay for recurrent models: sequences with a stored state and burn-in (Kapturowski et al. 2019, "R2D2").

An episode is cut into blocks of `length` steps, each of which is a sequence to learn from. Every step is stored once.
A full block also holds the one state from which a later block's burn-in starts, a share of it in each of its rows,
so a state costs 1 / `length` of its size for each step, and is saved, moved and overwritten as rows are.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.data.costs import summed_in
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns
from tfrl.replay.adders import EPISODE, STEP, STEPS_LEFT, RunAdder, need_runs, window_sums
from tfrl.replay.buffer import ReplayBuffer, Rows
from tfrl.storage.state import Array, Json

# What a draw has beside the columns of its steps [S, length, ...] and `state_in` [S, ...], which precedes burn-in.
BURN_IN_OBS = "burn_in_obs"  # [S, burn_in, ...]
BURN_IN_STEPS = "burn_in_steps"  # [S]: how many of those, from the end, are real.
STEPS_SUMMED = "steps_summed"  # [S, length]: how far ahead each `new_obs` lies.
BRIDGE_OBS = "bridge_obs"  # [S, n_step - 1, ...]: those between the first `obs` and the first `new_obs`.

_SHARE = "state_share"
_BEHIND = "rows_behind"  # In a block's first row, how far back the block before it starts. 0: it starts an episode.
_INSIDE, _LOST = -1, np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True, eq=False)
class Sequencing:
    length: int
    burn_in: int
    n_step: int
    gamma: float
    initial_state: list[np.ndarray]

    @property
    def blocks_back(self) -> int:
        """How many blocks before a sequence its state lies."""
        return self.burn_in // self.length + 1

    @property
    def share_size(self) -> int:
        return math.ceil(sum(part.size for part in self.initial_state) / self.length)

    def bookkeeping(self) -> Columns:
        """One blank row of what is stored beside a step's own columns."""
        return {_SHARE: np.zeros((1, self.share_size), np.float32), _BEHIND: np.zeros(1, np.int32)}


class SequenceAdder(RunAdder):
    """Blocks of single steps, from fragments with a `state_out`."""

    def __init__(self, sequencing: Sequencing, first_serial: int = 0) -> None:
        super().__init__(sequencing.length, first_serial)
        self._sequencing = sequencing

    def _has_past(self, steps: Columns) -> np.ndarray | None:
        """After a gap an episode may go on, and its next steps must not be learned from the initial state."""
        if "state_in" not in steps:
            return None
        pairs = zip(steps.pop("state_in"), self._sequencing.initial_state, strict=True)
        return np.any([(part != first).reshape(*part.shape[:2], -1).any(-1) for part, first in pairs], 0)

    def _finished(self, rows: Columns) -> Columns:
        length, size = self.length, self._sequencing.share_size
        full = np.flatnonzero(rows[STEPS_LEFT] == length - 1)
        before_burn_in = full + length - 1 - self._sequencing.burn_in % length
        parts = [part[before_burn_in].reshape(len(full), part[0].size) for part in rows.pop("state_out")]
        states = np.zeros((len(full), length * size), np.float32)
        states[:, : sum(part.shape[1] for part in parts)] = np.concatenate(parts, 1)
        shares = np.zeros((len(rows[STEP]), size), np.float32)
        shares[full[:, None] + np.arange(length)] = states.reshape(len(full), length, size)
        return rows | {_SHARE: shares}


class SequenceReplay(ReplayBuffer):
    """Draws blocks, each by the id and the priority of its first row. One whose burn-in is overwritten is left out."""

    def __init__(
        self,
        sequencing: Sequencing,
        capacity: int,
        *,
        alpha: float = 0.0,
        epsilon: float = 1e-6,
        seed: int | None = None,
    ) -> None:
        super().__init__(capacity, alpha=alpha, epsilon=epsilon, seed=seed)
        self._sequencing = sequencing
        self._open: dict[int, tuple[int, int]] = {}  # By episode: (the id, the step) at which its last block starts.
        # By slot. These follow from the rows.
        self._ahead = np.zeros(capacity, np.int32)  # How far on the next block starts. 0: there is none.
        self._is_drawn = np.zeros(capacity, bool)
        self._num_drawn, self._is_indexed = 0, True

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._ahead.nbytes + self._is_drawn.nbytes

    @property
    def can_sample(self) -> bool:
        if self._is_indexed and not self._num_drawn and len(self) == self.capacity:
            raise ConfigError(
                f"Replay's {self.capacity:,} rows hold no whole sequence with the steps before it. Raise "
                f"replay_capacity well above {(self._sequencing.blocks_back + 1) * self._sequencing.length} for each "
                "environment, or lower model.max_seq_len or burn_in."
            )
        return self._num_drawn > 0

    def add(self, rows: Rows, priorities: np.ndarray | None = None) -> None:
        """Takes what `SequenceAdder` gives; or saved rows, which `count_on_from` must follow."""
        need_runs(rows, "a recurrent model")
        if _BEHIND in rows:
            self._is_indexed = False
            super().add(rows, priorities)
            return
        first, count = self.num_added, len(rows[STEP])
        if not count:
            return
        orphans = self._later_blocks(np.arange(self._oldest, min(first + count - self.capacity, first)))
        behind, still_open = self._links(rows)
        super().add({name: rows[name] for name in rows if name not in (EPISODE, STEP)} | {_BEHIND: behind}, priorities)
        self._open = {episode: last for episode, last in still_open.items() if last[0] >= self._oldest}
        self._mark(self._slots(orphans[orphans >= self._oldest]), False)
        self._index(np.arange(max(first, self._oldest), self.num_added))

    def _links(self, rows: Rows) -> tuple[np.ndarray, dict[int, tuple[int, int]]]:
        length, still_open = self._sequencing.length, dict(self._open)
        behind = np.full(len(rows[STEP]), _INSIDE, np.int32)
        for row in np.flatnonzero(rows[STEP] % length == 0).tolist():
            episode, step, last = int(rows[EPISODE][row]), int(rows[STEP][row]), row + int(rows[STEPS_LEFT][row])
            start, its_step = still_open.pop(episode, (0, step))
            behind[row] = 0 if not step else self.num_added + row - start if its_step + length == step else _LOST
            if last - row + 1 == length and not (rows["terminateds"][last] or rows["truncateds"][last]):
                still_open[episode] = self.num_added + row, step
        return behind, still_open

    def _index(self, ids: np.ndarray) -> None:
        """Links rows that are new to those before them, and notes which start a sequence."""
        behind, slots = self._read(ids, _BEHIND), self._slots(ids)
        self._ahead[slots] = 0
        is_linked = (behind > 0) & (ids - behind >= self._oldest) & (behind != _LOST)
        self._ahead[self._slots((ids - behind)[is_linked])] = behind[is_linked]
        is_drawn = behind != _INSIDE
        is_drawn[is_drawn] = self._earlier_blocks(ids[is_drawn])[2]
        self._mark(slots[is_drawn], True)
        self._mark(slots[~is_drawn], False)

    def _mark(self, slots: np.ndarray, is_drawn: bool) -> None:
        self._num_drawn += len(slots) * is_drawn - int(np.count_nonzero(self._is_drawn[slots]))
        self._is_drawn[slots] = is_drawn
        if self._tree is not None and not is_drawn:
            self._tree.clear(slots)

    def _later_blocks(self, ids: np.ndarray) -> np.ndarray:
        """The starts of those whose state or burn-in lies in a block that starts at one of `ids`."""
        found = [ids]
        for _ in range(self._sequencing.blocks_back):
            ahead = self._ahead[self._slots(found[-1])]
            found.append((found[-1] + ahead)[ahead > 0])
        return np.unique(np.concatenate(found[1:]))

    def _earlier_blocks(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(where they start, the nearest first [S, blocks_back]; how many the episode has; whether all are here)."""
        found, depths, is_whole = [starts], np.zeros(len(starts), np.int64), np.ones(len(starts), bool)
        for _ in range(self._sequencing.blocks_back):
            behind = self._read(found[-1], _BEHIND)
            is_whole &= (found[-1] - behind >= self._oldest) & (behind != _LOST)
            depths += behind > 0
            found.append(found[-1] - behind * is_whole)
        return np.stack(found[1:], 1), depths, is_whole

    def sample(self, num_rows: int, beta: float = 0.0) -> SampleBatch:
        """`num_rows // length` sequences, at least one. Past an episode's end, one repeats its last step as padding."""
        length = self._sequencing.length
        slots = self._draw_slots(max(num_rows // length, 1))
        starts = self._ids(slots)
        batch = SampleBatch(self._steps(starts) | self._memory(starts))
        if self._tree is not None:
            batch["weights"] = self._tree.weights(slots, beta)[:, None].repeat(length, 1)
        return batch

    def _draw_slots(self, count: int) -> np.ndarray:
        if not self.can_sample:
            raise DataError("Replay holds no whole sequence yet, so there is nothing to sample.")
        if self._tree is not None:
            return super()._draw_slots(count)
        found = np.zeros(0, np.int64)
        while len(found) < count:
            slots = super()._draw_slots(math.ceil(1.5 * count * len(self) / self._num_drawn))
            found = np.concatenate([found, slots[self._is_drawn[slots]]])
        return found[:count]

    def _steps(self, starts: np.ndarray) -> Columns:
        length, n_step, each = self._sequencing.length, self._sequencing.n_step, np.arange(len(starts))[:, None]
        blocks, own = [starts], self._read(starts, STEPS_LEFT).astype(np.int64)[:, None] + 1
        known = own.copy()  # [S, 1]: the steps from the start on, in the later blocks that sums reach too.
        for _ in range(math.ceil((n_step - 1) / length)):
            ahead = self._ahead[self._slots(blocks[-1])]
            blocks.append(blocks[-1] + ahead)
            known[:, 0] += (ahead > 0) * (self._read(blocks[-1], STEPS_LEFT).astype(np.int64) + 1)
        places = np.minimum(np.arange(length + n_step - 1), known - 1)
        ids = np.stack(blocks, 1)[each, places // length] + places % length  # [S, length + n_step - 1]
        first = np.minimum(np.arange(length), own - 1)  # [S, length]
        window = first[..., None] + np.arange(n_step)
        assert self._table is not None
        summed = {name: self._read(ids, name) for name in summed_in(self._table.names)}
        windows, is_summed = (
            nests.map_leaves(lambda leaf: leaf[each[..., None], window], summed),
            window < known[..., None],
        )
        sums, counts = window_sums(windows, is_summed, self._sequencing.gamma), is_summed.sum(-1)
        ends = {
            name: self._read(ids[each, first + counts - 1], name) for name in ("new_obs", "terminateds", "truncateds")
        }
        others = [name for name in self._table.names if name not in (*ends, *sums, _SHARE, _BEHIND, STEPS_LEFT)]
        columns = ends | {name: self._read(ids[each, first], name) for name in others}
        columns |= sums | {STEPS_SUMMED: counts.astype(np.int32)}
        columns |= {BRIDGE_OBS: self._read(ids[:, : n_step - 1], "new_obs")} if n_step > 1 else {}
        return columns | {"row_ids": ids[each, first], "loss_mask": np.arange(length) < own}

    def _memory(self, starts: np.ndarray) -> Columns:
        length, burn_in, initial = self._sequencing.length, self._sequencing.burn_in, self._sequencing.initial_state
        blocks, depths, _ = self._earlier_blocks(starts)
        has_state = depths == self._sequencing.blocks_back
        states = np.tile(np.concatenate([part.ravel() for part in initial]), (len(starts), 1))
        shares = self._read(blocks[has_state, -1:] + np.arange(length), _SHARE)
        states[has_state] = shares.reshape(len(shares), length * shares.shape[2])[:, : states.shape[1]]
        parts = np.split(states, np.cumsum([part.size for part in initial])[:-1], 1)
        columns: Columns = {
            "state_in": [part.reshape(-1, *like.shape) for part, like in zip(parts, initial, strict=True)]
        }
        if burn_in:
            back, real = np.arange(burn_in)[::-1], np.minimum(depths * length, burn_in)
            ids = np.where(
                back < real[:, None], blocks[:, back // length] + length - 1 - back % length, starts[:, None]
            )
            columns |= {BURN_IN_OBS: self._read(ids, "obs"), BURN_IN_STEPS: real.astype(np.int32)}
        return columns

    def update_priorities(self, row_ids: np.ndarray, td_errors: np.ndarray) -> None:
        """Takes a draw's `row_ids`, and one error for each of its sequences."""
        starts = np.asarray(row_ids).reshape(len(td_errors), -1)[:, 0]
        is_drawn = self._is_drawn[self._slots(starts)]
        super().update_priorities(starts[is_drawn], np.asarray(td_errors)[is_drawn])

    def probabilities(self) -> np.ndarray:
        """The chance that one draw gives the sequence that starts at each row, oldest first."""
        if self._tree is not None:
            return super().probabilities()
        return self._is_drawn[self._slots(np.arange(self._oldest, self.num_added))] / max(self._num_drawn, 1)

    def get_state(self) -> dict[str, np.ndarray]:
        still_open = [(episode, *last) for episode, last in self._open.items()]
        return super().get_state() | {"open": np.array(still_open, np.int64).reshape(-1, 3)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        super().set_state(state)
        self._open = {episode: (start, step) for episode, start, step in state["open"][:].tolist()}
        self._index_anew()

    def count_on_from(self, header: Json) -> None:
        super().count_on_from(header)
        self._index_anew()

    def _index_anew(self) -> None:
        self._is_drawn[:], self._num_drawn, self._is_indexed = False, 0, True
        if len(self):
            self._index(np.arange(self._oldest, self.num_added))
