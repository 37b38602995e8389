"""`GrowingSource`: an offline algorithm's data, with the steps that a live system adds to it."""

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.datasets.source import DataSource, run_length
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.replay.buffer import ReplayBuffer
from tfrl.replay.late import LateAdder, LateNStepAdder, LateRunAdder
from tfrl.replay.sequences import SequenceAdder, SequenceReplay, Sequencing
from tfrl.runners.group import EnvRunnerGroup
from tfrl.runners.live_group import LiveCollector
from tfrl.storage.state import Large, State

_MOST_ROWS, _MOST_BYTES = 1_000_000, 2**30
_COLUMNS = ("obs", "actions", "rewards", "terminateds", "truncateds")
_TO_BOOTSTRAP = ("new_obs", "discounts", "new_actions", "has_new_action")


class GrowingSource:
    """Takes the place of a `DataSource`. Each live step earns one update, which draws from both kinds of row.

    Args:
        policy: The policy that learns.
        logged: Its data, if it has any.
        group: Counts and postprocesses what `collector` gives.
        collector: The live system's decisions.
    """

    def __init__(
        self, policy: Policy, logged: DataSource | None, group: EnvRunnerGroup, collector: LiveCollector
    ) -> None:
        if policy.parts.has_postprocess_fn:
            raise ConfigError("An offline postprocess_fn sees whole episodes, and a live system's come step by step.")
        self._policy, self._logged, self._group, self._collector = policy, logged, group, collector
        collector.is_offline = True
        config, seed = policy.config, seeds.derive(policy.config.drawn_seed, 5)
        self._batch_size, self._seed = config["train_batch_size"], seed
        self._columns = _COLUMNS + (_TO_BOOTSTRAP if "n_step" in config else ())
        capacity = min(_MOST_ROWS, _MOST_BYTES // (2 * spaces.nbytes(policy.observation_space)))
        self._adder: LateAdder = LateNStepAdder(config.get("n_step", 1), config.gamma, collector.patience)
        self.replay = ReplayBuffer(capacity, seed=seed)
        if policy.is_recurrent:
            sequencing = Sequencing(config.model["max_seq_len"], 0, 1, config.gamma, policy.get_initial_state())
            self._adder = LateRunAdder(SequenceAdder(sequencing), collector.patience)
            self.replay = SequenceReplay(sequencing, capacity, seed=seed)

    def __len__(self) -> int:
        return len(self.replay) + len(self._logged or ())

    def next_run(self, done: int, most: int) -> tuple[Columns, int]:
        """Stores the next few steps, and gives the batches of as many updates, and their number.

        Args:
            done: The number of updates so far.
            most: The most updates to draw for.
        """
        count = 1 if self._policy.is_recurrent else run_length(self._policy, self._collector.num_due(most))
        fragment = self._group.sample_fragment(num_steps=count)
        if rows := self._adder.push(fragment):
            self.replay.add(rows if self._policy.is_recurrent else self._as_logged(rows))
        self._group.sync_weights()
        if not self.replay.can_sample:
            return self._logged_rows(done, count) if self._logged else {}, count if self._logged else 0
        return self._mixed(done, count), count

    def _as_logged(self, rows: Columns) -> Columns:
        with self._policy.parts.device.scope():
            encoded = self._policy.codec.encode_actions(nests.map_leaves(tf.constant, rows["new_actions"]))
        rows["new_actions"] = nests.map_leaves(np.asarray, encoded)
        return {name: rows[name] for name in self._columns}

    def _logged_rows(self, done: int, count: int) -> Columns:
        assert self._logged is not None
        rows = self._logged.draws.draw(done, count)
        self._logged.buffer.advance(count * self._batch_size)
        return rows

    def _mixed(self, done: int, count: int) -> Columns:
        size = count * self._batch_size
        is_live = np.random.default_rng([self._seed, done]).random(size) < self._live_share()
        if self._policy.is_recurrent:  # The two cut their sequences differently, so a batch is all of one kind.
            return self.replay.sample(size) if is_live[0] else self._logged_rows(done, count)
        live = self.replay.sample(size)
        if is_live.all():
            return {name: live[name] for name in self._columns}

        def choose(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.where(is_live.reshape(-1, *[1] * (old.ndim - 1)), new.astype(old.dtype, copy=False), old)

        logged = self._logged_rows(done, count)
        return {name: nests.map_leaves(choose, logged[name], live[name]) for name in self._columns}

    def _live_share(self) -> float:
        return self.replay.num_added / (self.replay.num_added + len(self._logged or ()))

    def held_out_losses(self) -> dict[str, float]:
        """Those of the data's held-out episodes."""
        return self._logged.held_out_losses() if self._logged else {}

    def get_state(self) -> State:
        return {"live_rows": Large(self.replay.get_state()), "held": self._adder.get_state()}

    def set_state(self, state: State) -> None:
        self.replay.set_state(state["live_rows"])
        self._adder.set_state(state["held"])
