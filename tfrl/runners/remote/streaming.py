"""`StreamingCollector`: runners that sample at their own pace, for a learner that corrects for their old weights."""

import dataclasses
import functools
import statistics

from tfrl.runners.collector import Rollout
from tfrl.runners.episodes import renumbered
from tfrl.runners.remote.collector import RayCollector, Runner
from tfrl.runners.remote.pool import wait_for_any


@dataclasses.dataclass(eq=False)
class _Order:
    """A fragment that has been asked for, and is not yet in a batch."""

    member: Runner
    born: int  # The batches that its weights had learned from.
    rollout: Rollout | None = None


class StreamingCollector(RayCollector):
    """A batch is the first fragments to arrive, as many as there are runners, whoever sampled them.

    A runner whose fragments are not taken gets no more orders. A batch waits for any fragment that would be older
    than `max_policy_lag` in the next one, so none is dropped and no runner is left behind.
    """

    _orders: list[_Order] = []  # Oldest first. The list is replaced, and never changed.
    _num_batches = 0  # Those that were learned from, as `sync` tells.
    _has_sampled = False

    def sync(self) -> None:
        super().sync()
        self._num_batches, self._has_sampled = self._num_batches + self._has_sampled, False

    def collect_apart(self, num_steps: int) -> list[Rollout]:
        if num_steps != self._config.rollout_fragment_length:  # No such fragment is on its way.
            return [self.collect(num_steps)]
        taken = self._next_batch()
        lags = [self._num_batches - order.born for order in taken]
        lag = {"policy_lag_mean": statistics.fmean(lags), "policy_lag_max": max(lags)}
        self._metrics.aggregate([lag], key="env_runners")
        self._has_sampled = True
        self._order_more()  # The runners work on these while the learner does.
        return [order.rollout for order in taken if order.rollout]

    def _next_batch(self) -> list[_Order]:
        size, overdue = len(self.runners.members), self._num_batches - self._config["max_policy_lag"]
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
            self._order_more()
            wait_for_any([self.runners])

    def _order_more(self) -> None:
        limit, steps = self._config.get("max_requests_in_flight_per_sampler_worker", 2), self._config.fragment_shape[0]
        for member in self.runners.members:
            for _ in range(limit - sum(each.member is member for each in self._orders) if member.is_ready else 0):
                order = _Order(member, self._num_batches)
                self._send(member, "collect", (steps,), functools.partial(self._arrived, order), samples=True)
                self._orders = [*self._orders, order]

    def _arrived(self, order: _Order, rollout: Rollout) -> None:
        order.member.note_progress(bool(rollout.episodes))
        episodes = renumbered(rollout.episodes, order.member.index * self._config.num_envs)
        order.rollout = rollout._replace(episodes=episodes, source=order.member.index)
