"""`ApexCollector`: runners that sample into replay shards at their own pace."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator

from tfrl.config.sections import DEFAULT_ID
from tfrl.metrics import Metrics
from tfrl.policy.policy import Policy
from tfrl.replay.buffer import ReplayBuffer
from tfrl.runners.collector import Rollout
from tfrl.runners.episodes import Episode
from tfrl.runners.remote.collector import Held, OnFailures, RayCollector, Runner, Snapshot
from tfrl.runners.remote.pool import wait_for_any
from tfrl.runners.remote.sharded_replay import ShardedReplay, ShardMember
from tfrl.runners.remote.worker import EnvRecipe
from tfrl.runners.remote.writer import ReplayWriter, Report, write_once
from tfrl.storage.state import Json


class ApexCollector(RayCollector):
    """`request` keeps the runners busy, and `finished` gives what they have done. Neither waits for them."""

    rehearse = staticmethod(write_once)

    def __init__(
        self, policy: Policy, metrics: Metrics, on_failures: OnFailures, buffer_class: Callable[..., ReplayBuffer]
    ) -> None:
        self._buffer_class, self._is_recurrent = buffer_class, policy.is_recurrent
        self._reports: collections.deque[Report] = collections.deque()  # Here, but not yet counted.
        self._turns = itertools.count()
        self._synced_version = 0  # That of the last `sync`, which no runner may lag.
        self._steps_since_sync = [0] * policy.config.num_env_runners
        self._known_shards = weakref.WeakKeyDictionary[Runner, list[ShardMember]]()
        make_writer = functools.partial(ReplayWriter, EnvRecipe(policy.config))
        super().__init__({DEFAULT_ID: policy}, make_writer, policy.config, metrics, on_failures)

    def _start_others(self) -> None:
        self.replay = ShardedReplay(self.connection, self._config, self._metrics, self._buffer_class)
        self._resources.callback(self.replay.close)
        self.replay.start(self._config["num_replay_buffer_shards"])
        self.replay.wait_until_ready()

    def sync(self) -> None:
        super().sync()
        self._synced_version = self.runners.snapshots[DEFAULT_ID].version

    def _is_due(self, held: Held, snapshot: Snapshot, samples: bool) -> bool:
        # To fill in the unread variables for a user's function would refresh the rest before their time.
        return held.version < self._synced_version

    def request(self, env_steps: int, with_fragments: bool) -> None:
        """Tops up each runner's requests, with new weights for those that have sampled enough on their own."""
        config, shards = self._config, self.replay.members
        usable = [shard for shard in shards if shard.is_ready]
        take_snapshot = functools.cache(self.runners.snapshots[DEFAULT_ID].take)  # Once serves for all.
        for member in self.runners.members if usable else ():
            while member.is_ready and len(member.requests) < config["max_requests_in_flight_per_sampler_worker"]:
                if member.held and self._steps_since_sync[member.index] >= max(config["max_weight_sync_delay"], 1):
                    take_snapshot()
                    member.held = {DEFAULT_ID: Held(-1, False)}  # Older than any.
                # A sequence needs the steps around it, so those of one runner stay in one shard.
                shard = usable[(member.index if self._is_recurrent else next(self._turns)) % len(usable)]
                actors = None if self._known_shards.get(member) == shards else [each.actor for each in shards]
                arguments = actors, shard.index, env_steps, with_fragments
                has_synced = self._send(
                    member, "write", arguments, functools.partial(self._arrived, member, shard), True
                )
                self._known_shards[member] = list(shards)
                before = 0 if has_synced else self._steps_since_sync[member.index]
                self._steps_since_sync[member.index] = before + config.rollout_fragment_length * config.num_envs
                self._metrics.aggregate([{"num_weight_syncs": int(has_synced)}], key="env_runners")

    def _arrived(self, member: Runner, shard: ShardMember, report: Report) -> None:
        member.note_progress(bool(report.rollout.episodes))
        self._reports.append(report)
        if report.shard_size is not None and shard is self.replay.members[shard.index]:
            shard.note_size(report.shard_size)
        elif report.num_rows:
            self.replay.note_lost(report.num_rows)
            self.replay.look_in_on(shard)

    def finished(self, timeout_s: float) -> Iterator[Report]:
        """Gives each fragment's report once, after waiting up to `timeout_s` for those that are under way."""
        with self._reporting_faults():
            self.runners.poll(timeout_s)
        while self._reports:
            yield self._reports.popleft()

    def wait(self, for_runners: bool = True) -> None:
        """Sleeps until there is a reply to handle, or for a moment."""
        wait_for_any([self.runners, self.replay] if for_runners else [self.replay])

    def get_state(self) -> Json:
        # Replay must stand still. The fragments that are waited out go into it, so a resumed run counts them.
        if self.runners.can_answer:
            self.apply(bool)
        state, rollouts = super().get_state(), [report.rollout for report in self._reports]
        return state | {"uncounted": [(each.steps, [one[:4] for one in each.episodes]) for each in rollouts]}

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        for steps, episodes in state["uncounted"]:  # Without their infos, which JSON may not hold.
            self._reports.append(Report(Rollout({}, [Episode(*each) for each in episodes], True, steps)))
