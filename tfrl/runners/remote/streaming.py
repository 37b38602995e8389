"""`StreamingGroup`: runners that sample at their own pace, for a learner that corrects for their old weights."""

import dataclasses
import functools
import statistics

from tfrl.data.sample_batch import SampleBatch
from tfrl.metrics import Metrics
from tfrl.policy.policy import Policy
from tfrl.runners.episodes import Rollout, join, renumbered
from tfrl.runners.remote.group import OnFailures, RemoteGroup, RunnerMember
from tfrl.runners.remote.pool import wait_for_any


@dataclasses.dataclass(eq=False)
class _Order:
    """A fragment that has been asked for, and is not yet in a batch."""

    member: RunnerMember
    born: int  # The batches that its weights had learned from.
    rollout: Rollout | None = None


class StreamingGroup(RemoteGroup):
    """A batch is the first fragments to arrive, as many as there are runners, whoever sampled them.

    A runner whose fragments are not taken gets no more orders. A batch waits for any fragment that would be older
    than `max_policy_lag` in the next one, so none is dropped and no runner is left behind.
    """

    def __init__(self, policy: Policy, metrics: Metrics, on_worker_failures: OnFailures) -> None:
        self._orders: list[_Order] = []  # Oldest first.
        self._num_batches = 0  # Those that were learned from, as `sync_weights` tells.
        self._has_sampled = False
        super().__init__(policy, metrics, on_worker_failures)
        self._usual_shape = policy.config.fragment_shape[0], policy.config.num_envs

    def sync_weights(self) -> None:
        super().sync_weights()
        self._num_batches, self._has_sampled = self._num_batches + self._has_sampled, False

    def sample_fragment(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        steps_per_env = self._steps_per_env(num_steps)
        if num_episodes is not None or steps_per_env != self._steps_per_env(None):  # No such fragment is on its way.
            return super().sample_fragment(num_steps=num_steps, num_episodes=num_episodes)
        taken = self._next_batch(steps_per_env)
        lags = [self._num_batches - order.born for order in taken]
        lag = {"policy_lag_mean": statistics.fmean(lags), "policy_lag_max": max(lags)}
        self._metrics.aggregate([lag], key="env_runners")
        self._has_sampled = True
        self._order_more(steps_per_env)  # The runners work on these while the learner does.
        fragment = SampleBatch(join([self._ingested(order) for order in taken]))
        self.restarted = True  # A lane is another environment's in each batch.
        return fragment

    def _ingested(self, order: _Order) -> SampleBatch:
        member, rollout = order.member, order.rollout
        assert rollout is not None
        episodes = renumbered(rollout.episodes, member.index * self.policy.config.num_envs)
        self._returns = member.returns
        fragment = self._ingest(rollout._replace(episodes=episodes), True)
        member.returns = self._returns
        return fragment

    def _next_batch(self, steps_per_env: int) -> list[_Order]:
        size, overdue = len(self.runners.members), self._num_batches - self.policy.config["max_policy_lag"]
        taken: list[_Order] = []
        while True:
            with self._reporting_faults():
                self.runners.poll(0)
            # What a replaced runner had not delivered will never come.
            self._orders = [each for each in self._orders if each.rollout or each.member in self.runners.members]
            due = [each for each in self._orders if each.born <= overdue]
            others = [each for each in self._orders if each.rollout and each.born > overdue]
            ready = [each for each in due if each.rollout] + others[: max(size - len(taken) - len(due), 0)]
            taken, self._orders = taken + ready, [each for each in self._orders if each not in ready]
            if len(taken) >= size and all(each.rollout for each in due):
                return taken
            self._order_more(steps_per_env)
            wait_for_any([self.runners])

    def _order_more(self, steps_per_env: int) -> None:
        limit = self.policy.config.get("max_requests_in_flight_per_sampler_worker", 2)
        for member in self.runners.members:
            for _ in range(limit - sum(each.member is member for each in self._orders) if member.is_ready else 0):
                weights = self._shipment(member)
                order = _Order(member, self._num_batches)
                on_reply = functools.partial(self._arrived, order)
                member.send("sample_steps", weights, steps_per_env, on_reply=on_reply, may_fail=True)
                self._orders.append(order)

    def _arrived(self, order: _Order, rollout: Rollout) -> None:
        order.member.note_progress(bool(rollout.episodes))
        order.rollout = rollout
