"""The journal as a trainer's source of experience."""

import itertools
import json
import math
from collections.abc import Sequence

import numpy as np

from tfrl import nests
from tfrl.bandits.table_encoding import CELLS
from tfrl.data.costs import COSTS
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import CheckpointError, ConfigError
from tfrl.live.journal import Ending, Entry, Journal, Packed
from tfrl.live.queue import Queue
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.policy.reports import LearnResult
from tfrl.replay.adders import EPISODE, STEP
from tfrl.replay.late import DUE, IS_CUT
from tfrl.runners.collector import Rollout
from tfrl.runners.episodes import Episode, SamplingLog
from tfrl.runners.group import EnvRunnerGroup
from tfrl.runners.live_group import LiveCollector
from tfrl.storage.state import Json

_FIRST_SERIAL = 2**61  # Of episodes: clear of those that were sampled before, and of a data set's.
_DECISIONS_AT_ONCE = 256  # A bandit's. Its decisions share TensorFlow's threads with the update, and may wait for it.


class JournalCollector(LiveCollector):
    """Reads the journal's queue. Its state is the last turn that it has given.

    Args:
        journal: The journal.
        queue: Its queue.
        metrics: The run's.
        patience: As in `LiveCollector`.
        cost_names: Those of the learner's `constraints`.
    """

    def __init__(
        self, journal: Journal, queue: Queue, metrics: Metrics, patience: float, cost_names: Sequence[str]
    ) -> None:
        self._cost_names = cost_names
        self._journal, self._queue, self._metrics, self.patience = journal, queue, metrics, patience
        self.turn = self._num_cut_off = 0
        self.until: float | None = None  # While `Live.learn` runs, decisions that are due by then are given.
        self.is_in_iteration = False  # Whether it has given decisions that may not have been stored yet.

    def num_due(self, most: int) -> int:
        if self.until is None:
            raise ConfigError("A Live feeds this algorithm. Call live.learn(), or close the Live first.")
        return self._queue.num_due(self.turn, self.until, most)

    def _next(self, count: int) -> list[tuple[Entry, Packed]]:
        if not self.num_due(1):
            raise ConfigError("No decision is due. Under a Live, a training step may sample only once.")
        self._queue.enqueue(self.turn + count, self.until or 0.0)
        found = self._queue.queued(self.turn, count)
        self.is_in_iteration, self.turn = True, self.turn + len(found)
        return found

    def collect_apart(self, num_steps: int) -> list[Rollout]:
        before, found = self.turn, sorted(self._next(num_steps), key=lambda pair: (pair[0].episode, pair[0].step))
        entries = [entry for entry, _ in found]
        steps = nests.map_leaves(lambda leaf: leaf[:, None], self._steps(entries, [after for _, after in found]))
        episodes, places, is_cut = (steps[name][:, 0] for name in (EPISODE, STEP, IS_CUT))
        starts = np.flatnonzero((np.diff(episodes, prepend=0) != 0) | (np.diff(places, prepend=-2) != 1) | is_cut)
        rollouts = [
            Rollout(
                nests.map_leaves(lambda leaf, run=slice(start, stop): leaf[run], steps),
                steps=0 if self.is_offline else None,
                source=int(episodes[start]),
            )
            for start, stop in itertools.pairwise([*starts, len(entries)])
        ]
        self._num_cut_off += int(is_cut.sum())
        self._log_rewards(steps["rewards"][~is_cut])
        ended = list(itertools.starmap(Episode, self._queue.episodes(before, self.turn)))
        return [*rollouts[:-1], rollouts[-1]._replace(episodes=ended)]

    def _steps(self, entries: list[Entry], outcomes: list[Packed]) -> Columns:
        """[B, ...]. The last decision of an episode that was cut off is padding."""
        own, after = self._journal.unpacked([entry.arrays for entry in entries]), self._journal.unpacked(outcomes)
        endings = np.array([entry.ending for entry in entries])
        is_cut = endings == Ending.CUT_OFF
        steps = own["extra"] | {"obs": own["obs"], "actions": own["actions"], "new_obs": after["obs"]}
        steps["rewards"] = np.array([entry.reward or 0.0 for entry in entries], np.float32) * ~is_cut
        steps |= {"terminateds": endings == Ending.TERMINATED, "truncateds": endings == Ending.TRUNCATED}
        steps |= {"loss_mask": ~is_cut, IS_CUT: is_cut, DUE: np.array([entry.due for entry in entries])}
        steps[EPISODE] = np.array([entry.episode for entry in entries]) + _FIRST_SERIAL
        steps[STEP] = np.array([entry.step for entry in entries])
        if names := self._cost_names:
            steps[COSTS] = {name: np.array([entry.cost(name, 0.0) for entry in entries], np.float32) for name in names}
        if self.is_offline:
            steps |= {"new_actions": after["actions"], "has_new_action": endings == Ending.NONE}
        return steps

    def _log_rewards(self, rewards: np.ndarray) -> None:
        if len(rewards):
            self._metrics.aggregate([{"reward_mean": rewards.mean(dtype=float)}], key="live", counts=[len(rewards)])

    def log_counts(self) -> None:
        """Puts the journal's totals in the metrics."""
        queue, count = self._queue, self._queue.num_decisions
        totals = {"num_decisions_lifetime": count, "num_cut_off_lifetime": self._num_cut_off}
        totals["num_late_rewards_lifetime"] = queue.note("late_rewards")
        self._metrics.aggregate([{"num_learned_lifetime": self.turn - self._num_cut_off, "live": totals}])
        self._metrics.log_value(
            ("live", "num_pending"), count - self.turn - queue.note("dropped"), window=1, reduce="max"
        )

    def end_iteration(self, policy: Policy) -> None:
        self.is_in_iteration = False
        self.log_counts()

    def get_state(self) -> Json:
        self._journal.sync()  # Or after a power cut, a checkpoint could be ahead of the journal.
        return {"journal": self._journal.token, "turn": self.turn, "num_cut_off": self._num_cut_off}

    def set_state(self, state: Json) -> None:
        if state.get("journal") != self._journal.token or not self._queue.can_resume_at(state["turn"]):
            raise CheckpointError(
                f"The checkpoint beside {self._journal.path} is not that journal's latest, so decisions would be "
                "learned twice or never. Restore the two together, or start a Live in a new folder."
            )
        self.turn, self._num_cut_off = state["turn"], state["num_cut_off"]


class BanditCollector(JournalCollector):
    """Gives a bandit's decisions as rows, one for each filled slot."""

    def rows(self) -> tuple[Columns, int]:
        """The next rows [B, ...], and the number of decisions that they are."""
        entries = [entry for entry, _ in self._next(_DECISIONS_AT_ONCE)]
        arrays = self._journal.unpacked([entry.arrays for entry in entries])
        decisions, slots = np.nonzero(arrays["action_prob"] != 0)
        obs = arrays["obs"]
        if isinstance(obs, dict) and CELLS in obs:  # A table's masks have been checked, and not every row has one.
            obs = {CELLS: obs[CELLS]}
        rows = {"obs": nests.map_leaves(lambda leaf: leaf[decisions], obs)}
        actions = by_slot([json.loads(entry.given or "")["action"] for entry in entries], decisions, slots)
        rewards = by_slot([reward_of(entry.reward) for entry in entries], decisions, slots)
        rows |= {"actions": np.array(actions, object), "rewards": np.array(rewards, np.float64)}
        self._log_rewards(np.bincount(decisions, rows["rewards"], len(entries)))
        return rows, len(entries)

    def group(self, policy: Policy, metrics: Metrics, log: SamplingLog) -> EnvRunnerGroup:
        return _BanditGroup(policy, self, metrics, log)


class _BanditGroup(EnvRunnerGroup):
    """A bandit's rows hold ids and lists of any length, so they are counted and are not postprocessed."""

    collector: BanditCollector

    def sample_and_learn(self, *, num_epochs: int = 1, minibatch_size: int | None = None) -> LearnResult:
        """A bandit learns all of a batch or none, so a failure needs no checkpoint, which might lack edits to arms."""
        collector, updates = self.collector, self.policy.parts.learner.num_updates
        turn, steps, before = collector.turn, self.log.env_steps, int(updates)
        try:
            return super().sample_and_learn(num_epochs=num_epochs, minibatch_size=minibatch_size)
        except BaseException:
            if int(updates) == before:
                self.policy.parts.clock.advance(steps - self.log.env_steps)
                collector.turn, self.log.env_steps = turn, steps
            raise
        finally:
            collector.is_in_iteration = False

    def sample(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        rows, count = self.collector.rows()
        self.count(Rollout({}, steps=count))
        if self.listeners:
            flags = {"terminateds": True, "truncateds": False, "loss_mask": True}
            columns = rows | {name: np.full(len(rows["rewards"]), flag) for name, flag in flags.items()}
            for listener in self.listeners:
                listener(SampleBatch(nests.map_leaves(lambda leaf: leaf[None], columns)))
        return SampleBatch(rows)


def reward_of(stored: float | str | None) -> float | list[float]:
    """A reward from the journal. NaN if there is none."""
    return math.nan if stored is None else json.loads(stored) if isinstance(stored, str) else stored


def by_slot(values: list[object], decisions: np.ndarray, slots: np.ndarray) -> list[object]:
    """For each (decision, slot), that decision's value. Only a slate's is a list."""
    found = (values[decision] for decision in decisions.tolist())
    return [each[slot] if isinstance(each, list) else each for each, slot in zip(found, slots.tolist(), strict=True)]
