"""`ShardedReplay`: the learner's side of replay that lives in Ray actors."""

import functools
import itertools
import operator
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrl import nests
from tfrl.errors import CheckpointError
from tfrl.graph import seeds
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.replay.buffer import ReplayBuffer
from tfrl.replay.table import SavedReplay
from tfrl.runners.episodes import shares
from tfrl.runners.remote.cluster import Connection, ray
from tfrl.runners.remote.host import ReplayShard
from tfrl.runners.remote.pool import Member, Pool
from tfrl.runners.remote.shard import Priorities, Shard
from tfrl.storage.atomic import WriteError
from tfrl.storage.state import Arrays, Json, LazyArray, under

_RESTARTS = ("replay", "num_shard_restarts_lifetime")
_ROWS_LOST = ("replay", "num_rows_lost_lifetime")


class ShardMember(Member):
    """What the learner knows of one shard."""

    def __init__(self, index: int, serial: int) -> None:
        super().__init__(index)
        self.serial = serial
        self.size = 0
        self.num_draws = 0  # Asked for, and not yet here.
        self._unsent: Priorities = []

    def note_size(self, size: int) -> None:
        self.size = max(self.size, size)  # Runners' reports may arrive out of order.
        self.note_progress()

    def add_priorities(self, row_ids: np.ndarray, td_errors: np.ndarray) -> None:
        """Queues new priorities for this shard's next request. If it has been replaced, they go nowhere."""
        self._unsent.append((np.array(row_ids), td_errors))

    def take_priorities(self) -> Priorities:
        unsent, self._unsent = self._unsent, []
        return unsent


class ShardDraw(NamedTuple):
    rows: Columns
    shard: ShardMember


class ShardedReplay(Pool[ShardMember]):
    """Runners write to the shards. The learner draws from them ahead of its need, into `ready`."""

    noun, host = "replay shard", ReplayShard

    def __init__(
        self, connection: Connection, config: Any, metrics: Metrics, buffer_class: Callable[..., ReplayBuffer]
    ) -> None:
        super().__init__(connection, config.sample_timeout_s, config.max_num_env_runner_restarts)
        self._config, self._metrics, self._buffer_class = config, metrics, buffer_class
        self._next_serial = 0
        self._rng = np.random.default_rng(seeds.derive(config.seed, 4))
        self.ready: deque[ShardDraw] = deque()
        for key in (_RESTARTS, _ROWS_LOST):
            metrics.log_value(key, 0, reduce="sum")

    def __len__(self) -> int:
        return sum(member.size for member in self.members)

    def _new_member(self, index: int) -> ShardMember:
        self._next_serial += 1
        return ShardMember(index, self._next_serial - 1)

    def _strategy(self) -> Any:
        if not self._config.replay_buffer_shards_colocated_with_driver:
            return super()._strategy()
        node = ray.get_runtime_context().get_node_id()
        return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)

    def _set_up(self, member: ShardMember) -> None:
        config = self._config
        alpha = config.prioritized_replay_alpha if config.prioritized_replay else 0.0
        seed = seeds.derive(config.seed, 4, member.serial)
        settings = member.serial, self._capacity(member), alpha, config.prioritized_replay_eps, seed
        member.expect(member.actor.build.remote(Shard, *settings, self._buffer_class), None, may_fail=True)

    def _capacity(self, member: ShardMember) -> int:
        return int(shares(self._config.replay_capacity, self._config.num_replay_buffer_shards)[member.index])

    @property
    def num_draws(self) -> int:
        """How many draws wait for the learner or are on their way."""
        return len(self.ready) + sum(member.num_draws for member in self.members)

    def prefetch(self, num_draws: int, num_rows: int, beta: float) -> None:
        """Asks for draws of `num_rows` until `num_draws` wait or are on their way."""
        while self.num_draws < num_draws and len(self):
            # By size, so that the few rows of a new shard are not learned from again and again.
            sizes = np.cumsum([member.size for member in self.members])
            member = self.members[int(sizes.searchsorted(self._rng.integers(sizes[-1]), "right"))]
            if not self._has_room(member):
                return
            on_reply = functools.partial(self._arrived, member)
            member.send("sample", member.take_priorities(), num_rows, beta, on_reply=on_reply)
            member.num_draws += 1

    def _has_room(self, member: ShardMember) -> bool:
        limit = self._config.max_requests_in_flight_per_replay_worker
        return limit is None or len(member.requests) < limit

    def _arrived(self, member: ShardMember, rows: Columns) -> None:
        member.num_draws -= 1
        self.ready.append(ShardDraw(rows, member))

    def look_in_on(self, member: ShardMember) -> None:
        """Sends an idle shard its priorities. Its answer, or its silence, also shows whether it is alive."""
        if member is self.members[member.index] and not member.requests:
            member.send("update", member.take_priorities(), on_reply=member.note_size)

    def note_lost(self, num_rows: int) -> None:
        self._metrics.log_value(_ROWS_LOST, num_rows)

    def poll(self, timeout_s: float, for_all: bool = True) -> None:
        super().poll(timeout_s, for_all)
        for old, _, reason in self.take_replacements():
            self._metrics.log_value(_RESTARTS, 1)
            self.note_lost(old.size)
            message = f"The replay shard {old.index} {reason}, and was replaced. Its {old.size:,} rows are lost."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    # Saving and loading ask each shard directly. The pool would replace a slow one, and go on with an empty one.

    def _call(self, member: ShardMember, method: str, *args: object) -> Any:
        self.connection.check_open()
        timeout_s = self._timeout_s
        try:
            return ray.get(member.actor.call.remote(method, *args), timeout=timeout_s if member.is_ready else None)
        except ray.exceptions.GetTimeoutError:
            fault = f"was silent for over sample_timeout_s={timeout_s:g}"
        except ray.exceptions.RayActorError:
            fault = "died, and its rows are lost. Training replaces it, after which a save goes through"
        raise WriteError(f"The replay shard {member.index} {fault}")

    def get_state(self) -> tuple[Json, Arrays]:
        """Gives the shards' state. Large arrays stay in them until they are read, before replay next changes."""
        arrays: Arrays = {}
        for member in self.members:
            num_added, outline = self._call(member, "outline", member.take_priorities())
            for name, part in outline.items():
                read = functools.partial(self._piece, member, num_added, name)
                arrays[f"{member.index}/{name}"] = (
                    part if isinstance(part, np.ndarray) else LazyArray(part[0], part[1], read)
                )
        return {"serials": [member.serial for member in self.members], "next_serial": self._next_serial}, arrays

    def _piece(self, member: ShardMember, *where: object) -> np.ndarray:
        if (piece := self._call(member, "piece", *where)) is None:
            raise WriteError(f"The replay shard {member.index} took in late rows while it was being saved")
        return piece

    def set_state(self, counters: Json, arrays: Arrays) -> None:
        """Refills the shards. If their number has changed, the rows are dealt out afresh."""
        serials, count = counters["serials"], len(self.members)
        saved = [SavedReplay(under(str(index), arrays)) for index in range(len(serials))]
        self._next_serial = counters["next_serial"]
        if len(saved) != count:
            serials, self._next_serial = range(self._next_serial, self._next_serial + count), self._next_serial + count
        try:
            for member, serial in zip(self.members, serials, strict=True):
                member.serial, member.size = serial, 0
                self._call(member, "start_over", serial)
            (self._refill if len(saved) == count else self._deal_out)(saved)
        except WriteError as error:
            raise CheckpointError(f"{error} while it was being filled.") from None

    def add(self, rows: Columns, keeps_order: bool = False) -> None:
        """Deals rows that no runner sampled out to the shards, a run of them to each; if need be, whole episodes."""
        counts = shares(len(nests.flatten(rows)[0]), len(self.members))
        if keeps_order:
            ends = np.flatnonzero(rows["terminateds"] | rows["truncateds"]) + 1
            counts = np.diff(ends[ends.searchsorted(counts.cumsum())], prepend=0)
        for member, stop, count in zip(self.members, counts.cumsum(), counts, strict=True):
            part = operator.itemgetter(slice(stop - count, stop))
            member.size = self._call(member, "add", nests.map_leaves(part, rows), None)

    def _refill(self, saved: list[SavedReplay]) -> None:
        for member, buffer in zip(self.members, saved, strict=True):
            for rows, priorities in buffer.batches(self._capacity(member)):
                member.size = self._call(member, "add", rows, priorities)
            member.size = self._call(member, "count_on_from", buffer.header)

    def _deal_out(self, saved: list[SavedReplay]) -> None:
        """Spreads saved rows evenly over the shards, in runs, since neighbouring rows share image frames."""
        dealt = np.zeros(len(self.members), np.int64)
        batches = itertools.zip_longest(*(buffer.batches(None) for buffer in saved))
        for rows, priorities in filter(None, itertools.chain.from_iterable(batches)):
            counts = shares(int(dealt.sum()) + len(nests.flatten(rows)[0]), len(dealt)) - dealt
            dealt += counts
            for member, stop, count in zip(self.members, counts.cumsum(), counts, strict=True):
                part = operator.itemgetter(slice(stop - count, stop))
                own = None if priorities is None else part(priorities)
                member.size = self._call(member, "add", nests.map_leaves(part, rows), own)
