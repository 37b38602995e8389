"""Fills an off-policy algorithm's replay with logged rows."""

from collections.abc import Callable

import numpy as np

from tfrl import nests
from tfrl.config import Config
from tfrl.data.costs import COST_STEPS, COSTS, IS_GREEDY
from tfrl.datasets import preprocessing
from tfrl.datasets.dataset import Dataset, as_dataset
from tfrl.datasets.later_data import ACTIONS_KEY, check_actions
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.datasets.recording import acting_seeded
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.spaces.named import columns_of
from tfrl.storage.state import Json

_CERTAIN = {"action_logp": 0.0, "action_prob": 1.0}


def capacity_for(data: Dataset, config: Config) -> int:
    """The `replay_capacity` under which no row of `data` is dropped. One that `config` was given is never changed."""
    count, capacity = len(data), config["replay_capacity"]
    if count > capacity and "replay_capacity" in config.given_fields:
        raise ConfigError(
            f"The data has {count:,} transitions, but replay_capacity is set to {capacity:,}, so some would be "
            "dropped. Raise it, or give less data."
        )
    return capacity if count <= capacity else count + capacity  # Or the first new rows would push data out.


class Preload:
    """Puts the config's `data` into replay. A resumed run does not add the same data again.

    Args:
        policy: The policy, whose normalisers are fitted to the data.
        data: A `Dataset`, its path, or None.
        add: Stores rows in replay.
        in_order: Whether `add` takes whole episodes of single steps, as for sequences and hindsight, or n-step rows.
    """

    def __init__(self, policy: Policy, data: object, add: Callable[[Columns], None], in_order: bool = False) -> None:
        self._policy, self._add, self._in_order = policy, add, in_order
        self._added: list[str] = []  # The digests of the data sets that replay has had.
        self._actions: Json = {}  # Those of the latest.
        self._data = None
        if data is not None:
            whose = "the policy" if policy.config.env is None else "the environment"
            self._data = as_dataset(data).fitted_to(policy.observation_space, policy.action_space, whose)
            if columns := columns_of(self._data.observation_space):
                policy.codec.column_order.expect([str(each.name) for each in columns])
            self._fill()

    def _fill(self) -> None:
        if self._data is None or (digest := next(self._data.pieces()).digest()) in self._added:
            return
        check_actions(self._actions, self._data.logged_actions)
        self._actions = self._data.logged_actions
        policy, config, count = self._policy, self._policy.config, 0
        costs = config.constraints or ()
        with policy.parts.device.scope():
            preprocessing.fit_normalizers(policy.codec, self._data.pieces(costs=costs), config.clip_rewards)
        for steps in self._data.pieces(costs=costs):
            if self._in_order and not count:
                preprocessing.refuse_breaks(steps, "An LSTM" if policy.is_recurrent else "hindsight")
            steps = preprocessing.postprocessed(policy, self._with_acting_columns(steps))
            usable = np.flatnonzero(steps.is_usable)
            if self._in_order:
                self._add_episodes(steps, usable)
            else:
                for run in preprocessing.runs_of(len(usable), preprocessing.rows_at_once(steps)):
                    self._add(steps.transitions(usable[run], config["n_step"], config.gamma)[0])
            count += len(usable)
        if not count:
            raise DataError("The data has no transition for replay: no row terminates or has a next observation.")
        self._added.append(digest)

    def _add_episodes(self, steps: LoggedSteps, usable: np.ndarray) -> None:
        is_last = ~(steps.is_contiguous & np.append(steps.is_usable[1:], False))[usable]
        for run in preprocessing.runs_of_episodes(np.flatnonzero(is_last) + 1, preprocessing.rows_at_once(steps)):
            rows = steps.transitions(usable[run], 1, 1.0)[0]
            del rows["discounts"]
            self._add(rows | {"truncateds": rows["truncateds"] | (is_last[run] & ~rows["terminateds"])})

    def _with_acting_columns(self, steps: LoggedSteps) -> LoggedSteps:
        """Adds the columns that sampled rows have. A logged action gets probability 1, since its own is unknown."""
        extras = []
        with acting_seeded(self._policy, self._policy.config.drawn_seed):
            for run in preprocessing.runs_of(len(steps), preprocessing.rows_at_once(steps)):
                extras.append(Policy.compute_actions(self._policy, take(steps.observations, run))[2])
        extra = joined(extras)
        extra |= {name: np.full_like(extra[name], value) for name, value in _CERTAIN.items() if name in extra}
        extra.pop("sampled_actions", None)
        if COSTS in steps.columns:
            extra |= {COST_STEPS: np.ones(len(steps), np.float32), IS_GREEDY: np.zeros(len(steps), bool)}
        return steps.with_columns(extra)

    def get_state(self) -> Json:
        return {"data_digests": self._added, ACTIONS_KEY: self._actions} if self._added else {}

    def set_state(self, counters: Json) -> None:
        """Call it once replay holds the saved rows. Data that the saved run did not have is then added to them."""
        self._added, self._actions = list(counters.get("data_digests", ())), counters.get(ACTIONS_KEY, {})
        self._fill()


def as_fragment(policy: Policy, rows: Columns) -> Columns:
    """Whole episodes as one environment's steps [T, 1, ...], with the states that the policy would have had."""
    if policy.is_recurrent:
        ends = np.flatnonzero(rows["terminateds"] | rows["truncateds"]) + 1
        lengths = np.diff(ends, prepend=0)
        states = preprocessing.states_before(policy, rows["obs"], ends - lengths, lengths)
        rows = rows | {"state_out": [np.roll(part, -1, 0) for part in states]}  # Nothing reads an episode's last.
    return nests.map_leaves(lambda leaf: leaf[:, None], rows)
