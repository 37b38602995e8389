"""`DataSource`: gives a policy its batches from a data set, as runners would from environments."""

import functools
import warnings

import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.config import Config
from tfrl.datasets import preparing
from tfrl.datasets.dataset import Dataset
from tfrl.datasets.drawing import RowDraws, SequenceDraws
from tfrl.datasets.steps import Steps, take
from tfrl.datasets.window import Window
from tfrl.errors import ConfigError, warn_idle
from tfrl.graph import seeds
from tfrl.nests import Columns
from tfrl.policy.policy import Policy

_LONGEST_RUN, _MOST_BYTES_IN_A_RUN = 50, 64 * 2**20


class DataSource:
    """Making one fits the policy's normalisers. `config` has the fields of an `OfflineConfig`."""

    def __init__(self, policy: Policy, data: Dataset, config: Config) -> None:
        self._policy, self._config, self._size = policy, config, config["train_batch_size"]
        self._bootstraps = "n_step" in config
        preparing.fit_normalizers(policy.codec, data.pieces(), config.get("clip_rewards"))
        seed, capacity = seeds.derive(config.drawn_seed, 4), config["replay_capacity"]
        if capacity is not None and not data.is_streamed:
            warn_idle("replay_capacity", "the data is in memory, and all of it is drawn from")
        self._window = Window(data, self._prepared, self._held_out_fraction(data), self._bootstraps, capacity, seed)
        first = self._window.pieces[0].steps
        self.digest = None if data.is_streamed else next(data.pieces()).digest()
        if config.was_chosen("held_out_fraction") and config["held_out_fraction"] and not self._window.held_out:
            warn_idle(
                "held_out_fraction", "it takes ten episodes or more, each once and in the same order on each pass"
            )
        if policy.is_recurrent or config["n_step"] > 1:
            warn_of_breaks(first, "An LSTM" if policy.is_recurrent else "n_step")
        row_bytes = 2 * sum(leaf.nbytes for leaf in nests.flatten(spaces.zeros(policy.observation_space)))
        self._run = int(np.clip(_MOST_BYTES_IN_A_RUN // (row_bytes * self._size), 1, _LONGEST_RUN))
        self.draws: RowDraws | SequenceDraws = RowDraws(self._window, self._gather, self._size, seed)
        if policy.is_recurrent:
            if config.compile == "xla":
                raise ConfigError('compile="xla" would compile anew for each batch of sequences. Use "auto".')
            roll, length = functools.partial(preparing.states_before, policy), config.model["max_seq_len"]
            self.draws = SequenceDraws(self._window, self._gather, roll, self._size, length, self._run, seed)

    def _held_out_fraction(self, data: Dataset) -> float:
        if data.is_endless:  # Its episodes come again under other numbers.
            return 0.0
        if not data.is_reordered():
            return self._config["held_out_fraction"]
        warnings.warn(
            "The tf.data.Dataset gives its rows in another order on each pass, so no episodes can be held out. Each "
            "episode's rows must stay together and in time order. tfrl shuffles them itself.",
            stacklevel=2,
        )
        return 0.0

    def _prepared(self, steps: Steps) -> Steps:
        steps = preparing.postprocessed(self._policy, steps)
        if not self._bootstraps:
            return steps
        encoded = self._policy.codec.encode_actions(nests.map_leaves(tf.constant, steps.columns["actions"]))
        return steps.with_columns({"new_actions": nests.map_leaves(np.asarray, encoded)})  # `_gather` moves them up.

    def _gather(self, steps: Steps, index: np.ndarray) -> Columns:
        if not self._bootstraps:
            return steps.rows(index)
        rows, last = steps.transitions(index, self._config["n_step"], self._config.gamma)
        is_known = steps.leads_on[last]
        return rows | {"new_actions": take(steps.columns["new_actions"], last + is_known), "has_new_action": is_known}

    def __len__(self) -> int:
        return len(self._window)

    def next_run(self, done: int, most: int) -> tuple[Columns, int]:
        """(rows, the number of updates that they are for), after `done` updates. It is at most `most`."""
        if self._policy.is_recurrent:
            count = min(most, self._run - done % self._run)
            if len((rows := self.draws.draw(done, count))["rewards"]) <= self._size:  # They would be one batch.
                rows = self.draws.draw(done, count := 1)
        else:
            # Each length of run is compiled anew, so there are two. Short iterations have a shorter one.
            length = min(self._run, max(self._config["min_sample_timesteps_per_reporting"], 1))
            rows = self.draws.draw(done, count := length if most >= length else 1)
        self._window.move_on(count * self._size)
        return rows, count

    def held_out_losses(self) -> dict[str, float]:
        """Each objective's loss on the held-out episodes, in inference mode. Nothing moves."""
        parts, rows = self._policy.parts, self.draws.held_out()
        if rows is None or not parts.learner.descents:
            return {}
        layout, stream = parts.learner.layout, parts.variables.by_name["learning_seeds"]

        def losses(rows: Columns) -> dict[str, tf.Tensor]:
            whole, position = layout.minibatches(rows, None), stream.read_value()
            batch = parts.codec.encode(whole.gather(rows, whole.pick(whole.order(None), 0)))
            found = {f"{each.name or 'total'}_loss": each.loss(batch)[0].value for each in parts.learner.descents}
            stream.assign(position)
            return found

        found = parts.compiler.run("held_out", losses, layout.checked(rows), free_axes=1)
        return {name: float(value) for name, value in found.items()}


def warn_of_breaks(steps: Steps, what: str) -> None:
    if steps.num_breaks > len(steps) // 100:
        warnings.warn(
            f"{what} needs rows in time order, but in {steps.num_breaks:,} of {len(steps):,} rows new_obs is not the "
            "next row's obs, and no episode ends. Sort the rows, or mark the ends in truncateds.",
            stacklevel=3,
        )
