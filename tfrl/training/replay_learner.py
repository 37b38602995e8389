"""`ReplayLearner`: the one call into TensorFlow that an off-policy step makes."""

from collections.abc import Callable

import numpy as np

from tfrl import nests
from tfrl.errors import ConfigError
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.policy.policy import Policy, parts_of
from tfrl.policy.reports import quick_report, report
from tfrl.runners.group import EnvRunnerGroup


class ReplayLearner:
    """Has the effect of `policy.learn_on_batch`. The same call counts the sample before, and looks ahead to the next.

    A step goes `begin`, sampling, `learn` any number of times, and `end`.
    """

    def __init__(self, policy: Policy, metrics: Metrics, minibatch_size: int) -> None:
        self._policy, self._parts, self._metrics, self._size = policy, parts_of(policy), metrics, minibatch_size
        self._lookahead = self._parts.actor.lookahead
        self._is_back_to_back = False
        self._needs_casts: bool | None = None

    def go_back_to_back(self, is_on: bool) -> None:
        """While it is on, no code of a user's runs between one step and the next."""
        self._is_back_to_back = is_on
        self._lookahead.drop()

    def begin(self, group: EnvRunnerGroup) -> None:
        self._group, group.uncounted = group, 0

    def end(self) -> None:
        self._count()
        self._group.uncounted = None
        if not self._is_back_to_back:
            self._lookahead.drop()

    def learn(self, rows: Columns, is_sound: bool) -> np.ndarray | None:
        """One run of updates; gives the rows' TD errors, if any. `is_sound`: the rows were checked on their way in."""
        self._lookahead.drop()
        if getattr(self._policy.learn_on_batch, "__func__", None) is not Policy.learn_on_batch:
            self._count()
            return learn_through_policy(self._policy, self._metrics, rows, self._size)
        learner, group = self._parts.learner, self._group
        if not is_sound or self._needs_casts is not False:
            given, rows = rows, learner.layout.checked(rows)
            self._needs_casts = _dtypes(rows) != _dtypes(given)
        # A normaliser takes in the sample only after the updates, and acting must see that.
        look: Callable[[], Columns] = dict if self._parts.codec.obs_normalizer else self._lookahead.look
        result, found = learner.count_and_learn(group.uncounted or 0, rows, self._size, self._lookahead.trace_key, look)
        group.uncounted = 0
        self._lookahead.keep(found)
        if (stats := quick_report(result, num_rows := learner.layout.num_steps(rows))) is not None:
            self._metrics.gather("learners", *stats)
            return result.get("td_error")
        self._metrics.aggregate([report(result, num_rows)["learner_stats"]], key="learners")
        return result.get("td_error")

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
