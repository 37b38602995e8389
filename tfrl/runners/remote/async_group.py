"""`AsyncGroup`: runners that sample into replay shards at their own pace."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from tfrl.data.sample_batch import SampleBatch
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.replay.buffer import ReplayBuffer
from tfrl.runners.episodes import Episode, renumbered
from tfrl.runners.group import EnvRunnerGroup
from tfrl.runners.remote.group import OnFailures, RemoteGroup, RunnerMember
from tfrl.runners.remote.pool import wait_for_any
from tfrl.runners.remote.sharded_replay import ShardedReplay, ShardMember
from tfrl.runners.remote.writer import ReplayWriter, Report


class AsyncGroup(RemoteGroup):
    """`request` keeps the runners busy, and `collect` counts what they have done. Neither waits for them."""

    def __init__(
        self,
        policy: Policy,
        metrics: Metrics,
        on_worker_failures: OnFailures,
        stored_columns: Callable[[Columns], Columns],
        buffer_class: Callable[..., ReplayBuffer],
    ) -> None:
        self._buffer_class = buffer_class
        self._reports: deque[tuple[RunnerMember, Report]] = deque()  # Here, but not yet counted.
        self._turns = itertools.count()
        self._synced_version = 0  # That of the last `sync_weights`, which no runner may lag.
        super().__init__(policy, metrics, on_worker_failures, functools.partial(ReplayWriter, stored_columns))

    def _start_others(self) -> None:
        self.replay = ShardedReplay(self.connection, self.policy.config, self._metrics, self._buffer_class)
        self._resources.callback(self.replay.close)
        self.replay.start(self.policy.config["num_replay_buffer_shards"])
        self.replay.wait_until_ready()

    def sync_weights(self) -> None:
        super().sync_weights()
        self._synced_version = self._version

    def commit_statistics(self) -> None:
        """The part of `sync_weights` that stays on the learner. Runners refresh when they are due."""
        EnvRunnerGroup.sync_weights(self)

    def _is_behind(self, member: RunnerMember) -> bool:
        return member.version is None or member.version < self._synced_version

    def request(self) -> None:
        """Tops up each runner's requests, with new weights for those that have sampled enough on their own."""
        config, shards = self.policy.config, self.replay.members
        limit, is_fresh = config["max_requests_in_flight_per_sampler_worker"], False
        usable = [shard for shard in shards if shard.is_ready]
        for member in self.runners.members if usable else ():
            while member.is_ready and len(member.requests) < limit:
                if member.steps_since_sync >= max(config["max_weight_sync_delay"], 1):
                    if not is_fresh:
                        self._snapshot()
                    member.version, is_fresh = -1, True  # Older than any.
                # A sequence needs the steps around it, so those of one runner stay in one shard.
                turn = member.index if self.policy.is_recurrent else next(self._turns)
                shard, weights = usable[turn % len(usable)], self._shipment(member)
                handles = None if member.shards == shards else [each.actor for each in shards]
                arguments = weights, handles, shard.index, self.env_steps, bool(self.listeners)
                on_reply = functools.partial(self._arrived, member, shard)
                member.send("write", *arguments, on_reply=on_reply, may_fail=True)
                member.shards = list(shards)
                member.steps_since_sync += config.rollout_fragment_length * config.num_envs
                self._metrics.aggregate([{"num_weight_syncs": int(weights is not None)}], key="env_runners")

    def _shipment(self, member: RunnerMember, with_all: bool = False) -> Any:
        # Filling in the unread variables alone would refresh the rest before they are due.
        return super()._shipment(member, with_all and self._is_behind(member))

    def _arrived(self, member: RunnerMember, shard: ShardMember, report: Report) -> None:
        member.note_progress(bool(report.episodes))
        self._reports.append((member, report))
        if report.shard_size is not None and shard is self.replay.members[shard.index]:
            shard.note_size(report.shard_size)
        elif report.num_rows:
            self.replay.note_lost(report.num_rows)
            self.replay.look_in_on(shard)

    def collect(self, timeout_s: float) -> None:
        """Counts each finished fragment, once, in the metrics, schedules and normalisers."""
        with self._reporting_faults():
            self.runners.poll(timeout_s)
        while self._reports:
            member, report = self._reports.popleft()
            returns = None if report.restarted else member.returns
            member.returns = self._parts.ingestor.ingest_counts(report.counted or {}, returns, report.steps)
            self._log(report.steps, renumbered(report.episodes, member.index * self.policy.config.num_envs))
            for listener in self.listeners if report.fragment is not None else ():
                listener(SampleBatch(report.fragment))

    def wait(self, for_runners: bool = True) -> None:
        """Sleeps until there is a reply to handle, or for a moment."""
        wait_for_any([self.runners, self.replay] if for_runners else [self.replay])

    def get_state(self) -> dict[str, Any]:
        # Replay must stand still. The fragments that are waited out go into it, so a resumed run counts them.
        if self.runners.can_answer:
            self._ask("apply", lambda index: (bool,))
        state = super().get_state()
        return state | {"uncounted": [(each.steps, [one[:4] for one in each.episodes]) for _, each in self._reports]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for steps, episodes in state["uncounted"]:  # Without their infos, which JSON may not hold.
            self._reports.append((RunnerMember(0), Report(steps, [Episode(*each) for each in episodes])))
