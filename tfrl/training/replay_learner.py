"""`ReplayLearner`: the call into TensorFlow that an off-policy step makes, or that several steps share."""

import collections
import contextlib
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrl import nests
from tfrl.errors import ConfigError
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.policy.policy import Policy, parts_of
from tfrl.policy.reports import quick_report, report
from tfrl.runners.group import EnvRunnerGroup
from tfrl.training.pacer import Pacer

# A shared call has room for so many steps, or for as many as have their rows and acting variables within these bytes.
_MOST_STEPS, _MOST_BYTES = 16, 2**21


class Routine(NamedTuple):
    """What each training step does, where that is known beforehand."""

    env_steps: int  # Each adds one row to replay.
    updates: int
    nbytes: int  # Of the rows that it learns from.


class ReplayLearner:
    """Has the effect of `policy.learn_on_batch`. The same call counts the sample before, and looks ahead to the next.

    A step goes `begin`, sampling, `learn` any number of times, and `end`. Under a `routine`, `learn` may be given the
    rows of the next steps too. It makes their updates early, and keeps the variables that each step is to act with.
    """

    def __init__(
        self, policy: Policy, metrics: Metrics, minibatch_size: int, pacer: Pacer, routine: Routine | None
    ) -> None:
        self._policy, self._parts, self._metrics, self._size = policy, parts_of(policy), metrics, minibatch_size
        self._lookahead, self._pacer, self._routine = self._parts.actor.lookahead, pacer, routine
        self._is_back_to_back = self._may_go_ahead = False
        self._needs_casts: bool | None = None
        self._early = collections.deque[Columns]()  # The results for the steps to come.

    @contextlib.contextmanager
    def back_to_back(self, group: EnvRunnerGroup) -> Iterator[None]:
        """Until `settle`, no code of a user's runs between one step and the next."""
        self._lookahead.drop()
        # No listener may see updates before their time.
        self._may_go_ahead = self._routine is not None and not (group.listeners or group.episode_listeners)
        before, self._is_back_to_back = self._leads(group) if self._may_go_ahead else None, True
        try:
            yield
        finally:
            was_cut_short = self._is_back_to_back
            self.settle()
            if was_cut_short and before is not None:
                # Ctrl-C may have come at any point, so only the variables tell how far the calls got.
                steps, updates = (self._leads(group) - before).tolist()
                self._pacer.lend(max(updates, 0))
                self._parts.ingestor.ingest_counts({}, None, -steps)

    def _leads(self, group: EnvRunnerGroup) -> np.ndarray:
        """How far the clock is ahead of sampling, and the updates ahead of the pacer."""
        made = int(self._policy.timestep), int(self._parts.learner.num_updates)
        return np.subtract(made, (group.env_steps, self._pacer.paid))

    def settle(self) -> None:
        self._is_back_to_back = self._may_go_ahead = False
        self._lookahead.drop()
        self._early.clear()

    @property
    def is_ahead(self) -> bool:
        return bool(self._early)

    def begin(self, group: EnvRunnerGroup) -> int | None:
        """Gives the number of steps to sample, if it is not the usual one."""
        self._group, group.uncounted = group, 0
        return (1 + len(self._early)) * self._routine.env_steps if self._early and self._routine is not None else None

    def end(self) -> None:
        self._count()
        self._group.uncounted = None
        if not self._is_back_to_back:
            self._lookahead.drop()

    def steps_ahead(self, env_steps_left: float) -> int:
        """For how many more steps `learn` may be given rows."""
        if self._routine is None or not self._may_go_ahead:
            return 0
        # The next sample is of those steps and one more.
        return max(min(self._room(self._routine), int(env_steps_left) // self._routine.env_steps) - 1, 0)

    def _room(self, routine: Routine) -> int:
        if self._lookahead.trace_key is None or not self._parts.ingests_by_counting or self._learns_by_itself:
            return 1
        return min(_MOST_BYTES // (routine.nbytes + self._lookahead.trace_key[0].nbytes), _MOST_STEPS)

    @property
    def _learns_by_itself(self) -> bool:
        return getattr(self._policy.learn_on_batch, "__func__", None) is not Policy.learn_on_batch

    def has_learned_early(self) -> bool:
        """Whether this step's updates were made already. If so, they are reported now."""
        if not self._early or self._routine is None:
            return False
        self._group.uncounted = (self._group.uncounted or 0) - self._routine.env_steps
        self._report(self._early.popleft(), self._routine.updates * self._size)
        return True

    def learn(self, rows: Columns, updates: int, is_sound: bool, steps_ahead: int) -> np.ndarray | None:
        """A run of updates, and one for each step ahead; gives the rows' TD errors, if any.

        `is_sound`: the rows were checked on their way in.
        """
        self._lookahead.drop()
        if self._learns_by_itself:
            self._count()
            return learn_through_policy(self._policy, self._metrics, rows, self._size)
        learner, lookahead, routine = self._parts.learner, self._lookahead, self._routine
        if not is_sound or self._needs_casts is not False:
            given, rows = rows, learner.layout.checked(rows)
            self._needs_casts = _dtypes(rows) != _dtypes(given)
        # A normaliser takes in the sample only after the updates, and acting must see that.
        then = lookahead.trace_key, dict if self._parts.codec.obs_normalizer else lookahead.look
        steps, num_rows = [self._group.uncounted or 0], learner.layout.num_steps(rows)
        if routine is not None and updates == routine.updates and (room := self._room(routine)) > 1:
            steps += [routine.env_steps] * steps_ahead
            results, found = learner.count_and_learn_in_turns(steps, rows, self._size, room, *then)
            result, *early = (nests.map_leaves(operator.itemgetter(index), results) for index in range(len(steps)))
            self._early.extend(early)
        else:
            result, found = learner.count_and_learn(steps[0], rows, self._size, *then)
            found = nests.map_leaves(operator.itemgetter(None), found)
        self._group.uncounted = 0
        lookahead.keep(found, len(steps))
        self._report(result, num_rows // len(steps))
        return result.get("td_error")

    def _report(self, result: Columns, num_rows: int) -> None:
        if (stats := quick_report(result, num_rows)) is not None:
            self._metrics.gather("learners", *stats)
        else:
            self._metrics.aggregate([report(result, num_rows)["learner_stats"]], key="learners")

    def _count(self) -> None:
        if self._group.uncounted:
            self._parts.ingestor.ingest_counts({}, None, self._group.uncounted)
            self._group.uncounted = 0


def learn_through_policy(policy: Policy, metrics: Metrics, rows: Columns, minibatch_size: int) -> np.ndarray | None:
    result = policy.learn_on_batch(rows, minibatch_size=minibatch_size, shuffle=False)
    metrics.aggregate([result["learner_stats"]], key="learners")
    return result.get("td_error")


def as_priorities(td_errors: np.ndarray | None) -> np.ndarray:
    if td_errors is None:
        raise ConfigError("prioritized_replay needs a loss that returns tfrl.Loss(..., td_error=...).")
    return td_errors


def _dtypes(rows: Columns) -> list[tuple[nests.Path, np.dtype]]:
    return [(path, np.asarray(leaf).dtype) for path, leaf in nests.with_paths(dict(rows))]
