"""`ShardedReplay`: the learner's side of replay that lives in Ray actors."""

import functools
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrl.graph import seeds
from tfrl.metrics import Metrics
from tfrl.runners.episodes import shares
from tfrl.runners.remote.cluster import Connection, ray
from tfrl.runners.remote.host import ReplayShard
from tfrl.runners.remote.pool import Member, Pool
from tfrl.runners.remote.shard import Priorities, Shard
from tfrl.storage import checkpoint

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
        """They go with this shard's next request. If it has been replaced, they go nowhere."""
        self._unsent.append((np.array(row_ids), td_errors))

    def take_priorities(self) -> Priorities:
        unsent, self._unsent = self._unsent, []
        return unsent


class Draw(NamedTuple):
    rows: dict[str, Any]
    shard: ShardMember


class ShardedReplay(Pool[ShardMember]):
    """Runners write to the shards. The learner draws from them ahead of its need, into `ready`."""

    noun, host = "replay shard", ReplayShard

    def __init__(self, connection: Connection, config: Any, metrics: Metrics) -> None:
        super().__init__(connection, config.sample_timeout_s, config.max_num_env_runner_restarts)
        self._config, self._metrics = config, metrics
        self._next_serial = 0
        self._rng = np.random.default_rng(seeds.derive(config.seed, 4))
        self.ready: deque[Draw] = deque()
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
        capacity = int(shares(config.replay_capacity, config.num_replay_buffer_shards)[member.index])
        alpha = config.prioritized_replay_alpha if config.prioritized_replay else 0.0
        seed = seeds.derive(config.seed, 4, member.serial)
        settings = member.serial, capacity, alpha, config.prioritized_replay_eps, seed
        member.expect(member.actor.build.remote(Shard, *settings), None, may_fail=True)

    @property
    def num_draws(self) -> int:
        """Those that wait for the learner, and those on their way."""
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

    def _arrived(self, member: ShardMember, rows: dict[str, Any]) -> None:
        member.num_draws -= 1
        self.ready.append(Draw(rows, member))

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

    def get_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        def send(member: ShardMember, on_reply: Callable[[Any], None]) -> None:
            priorities = member.take_priorities()
            member.send("get_state", priorities, on_reply=lambda state: on_reply((member.serial, state)))

        serials, states = zip(*self.gather(send), strict=True)
        arrays: dict[str, np.ndarray] = {}
        for index, state in enumerate(states):
            arrays |= checkpoint.prefixed(str(index), state)
        return {"serials": serials, "next_serial": self._next_serial}, arrays

    def set_state(self, counters: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Fills new shards. If their number has changed, the rows are dealt out afresh."""
        serials, count = counters["serials"], len(self.members)
        states = [checkpoint.under(str(index), arrays) for index in range(len(serials))]
        self._next_serial = counters["next_serial"]

        def restore(member: ShardMember, on_reply: Callable[[Any], None]) -> None:
            if len(states) == count:
                member.serial = serials[member.index]
                member.send("renumber", member.serial)
                member.send("set_state", states[member.index], on_reply=on_reply)
                return
            member.serial, self._next_serial = self._next_serial, self._next_serial + 1
            member.send("renumber", member.serial)
            for turn, state in enumerate(states):
                is_last = turn == len(states) - 1
                first = (member.index + turn) % count
                member.send("take_share", state, first, count, on_reply=on_reply if is_last else None)

        for index, size in enumerate(self.gather(restore)):
            self.members[index].size = size
