"""The mixin that makes a policy a bandit: how it learns, on top of its answers and its changing arms."""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Self

import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.bandits.answering import OVERFLOW
from tfrl.bandits.batches import holds_slates, slots_as_rows, total_regret
from tfrl.bandits.changing import REGRET, Changing
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.frames import Frame, Name, Value
from tfrl.bandits.table import find_table
from tfrl.bandits.table_codec import TableCodec, TableSpace
from tfrl.config import Config, merge
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, NonFiniteError, warn_idle
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import ConfigT
from tfrl.policy.reports import SKIPPED, LearnResult, Stats, report

# A runner records these, but they say nothing about a one-step decision.
_UNREAD = {"new_obs", "terminateds", "truncateds", "action_logp", "action_dist_inputs", "infos"}


class Bandit(Changing[ConfigT]):
    """Learns by fitting a linear model exactly. Its public methods may be called from several threads."""

    def setup(self) -> None:
        Changing.setup(self)
        self._has_warned = isinstance(self.codec, TableCodec)  # A log has no regrets to miss.
        features = self.model.features
        if not (isinstance(features, NetworkFeatures) and features.can_learn()):
            for key in ("refit_every", "refit_rows"):
                if key in self.config.model and self.config.was_chosen("model", key):
                    warn_idle(f"model.{key}", "model.features is not a Keras model with trainable weights")

    @classmethod
    def from_logs(
        cls,
        frame: Nest,
        features: Sequence[Name],
        action: Name,
        reward: Name,
        propensity: Name | None = None,
        config: Config | Mapping[str, object] | None = None,
        *,
        catalogue: Nest = None,
    ) -> Self:
        """A bandit that is fitted on a table of logged decisions, and from then on takes such tables and gives ids.

        Args:
            frame: A DataFrame or a dict of columns, with one decision in each row.
            features: The columns of the context: numbers, flags, text or categories, any of them missing.
            action: The column of the ids that were chosen.
            reward: The column of what they earned.
            propensity: The column of the probabilities with which they were chosen, for `tfrl.ope.estimate`.
            config: As for the constructor. Unless it says otherwise, exploration is by Thompson sampling.
            catalogue: A table with a row for each item: its id, under the name `action`, and its features.
        """
        items = None if catalogue is None else Frame(catalogue, "The catalogue")
        found = find_table(Frame(frame, "The log"), features, action, reward, propensity, items)
        thompson = {"type": "ThompsonSampling"}
        if not isinstance(config, Config):
            own = cls.get_default_config()
            if "exploration_config" not in own.given_fields:
                own = merge(own, found={"exploration_config": thompson})
            config = own.set_fields(config or {})
        elif type(config) is type(cls.get_default_config()) and not config.was_chosen("exploration_config"):
            config = config.copy().set_fields({"exploration_config": thompson})
        policy = cls(TableSpace(found), gym_spaces.Discrete(len(found.ids)), config)
        policy._is_draft = True
        policy.learn_on_batch(frame)
        policy._is_draft = False
        return policy

    def update(self, batch: SampleBatch) -> Stats:
        is_finite = self.model.partial_fit(batch["obs"], batch["rewards"], batch["actions"], batch.get("weights"))
        self.parts.learner.num_updates.assign_add(tf.cast(is_finite, tf.int64))
        return {SKIPPED: ~is_finite}

    def learn_on_batch(
        self, batch: Mapping[str, Nest], *, num_epochs: int = 1, minibatch_size: int | None = None, shuffle: bool = True
    ) -> LearnResult:
        """Adds the rows' `obs`, `actions`, `rewards` and `weights`, if any, to the regression: all of them or none.

        `actions` and `rewards` may be those of slates, [B, k]. After `from_logs`, the batch may be a table like the
        first. The fit is exact, so the rows' division into batches does not matter, nor their order but to `half_life`.
        """
        start = time.perf_counter()
        if num_epochs != 1 or minibatch_size is not None:
            raise ConfigError("A bandit fits each row once, exactly, so it takes no num_epochs or minibatch_size.")
        with self._turn:
            rows, new_ids, regret = self._checked(batch)
            if new_ids or self._fitter.has_stages(len(rows["rewards"])):
                with self._all_or_nothing():
                    if new_ids and isinstance(self.codec, TableCodec):
                        self._add(len(new_ids), self.codec.table.with_ids(new_ids))
                    result = self._fitter.fit(rows, self._update)
            else:
                result = self._fitter.fit(rows, self._update)
            self._follow_roster()
            stats = result["learner_stats"]
            if regret is not None:
                stats[REGRET] = self._regret = self._regret + regret
        stats["update_latency"] = time.perf_counter() - start
        if regret is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"The batch's infos carry no 'regret', so {REGRET} is not reported.", stacklevel=2)
        return result

    def _checked(self, batch: Nest) -> tuple[Columns, list[Value], float | None]:
        """(a row for each decision, the ids that have no arm yet, the regret)."""
        codec = self.codec
        batch = codec.as_batch(batch)
        read, count = {name: column for name, column in batch.items() if name not in _UNREAD}, None
        new_ids: list[Value] = []
        if holds_slates(batch):
            read, is_filled = slots_as_rows(codec, read)
            count = len(is_filled)
        if isinstance(codec, TableCodec):
            rows, new_ids = codec.check_log(read)
        elif "loss_mask" in read:
            rows = self.parts.learner.layout.checked(read)
        else:
            rows = codec.check_batch(read)
        return rows, new_ids, total_regret(batch, count or len(rows["rewards"]))

    def _update(self, rows: Columns, is_last: bool) -> LearnResult:
        parts = self.parts
        outputs = self._calls.run(("learn", parts.clock.counts_updates), self._learn, rows, learns=True)
        try:
            result = report(outputs, len(rows["rewards"]))
        except NonFiniteError:
            raise NonFiniteError(f"The update overflowed, so it was not applied. {OVERFLOW}") from None
        if not is_last:
            parts.learner.num_updates.assign_sub(1)
            parts.clock.advance(-int(parts.clock.counts_updates))
        return result

    def _learn(self, rows: Columns) -> Columns:
        return self.parts.learner.run_updates(rows, 1, None, False)

    def has_learned_rows(self, rows: Columns) -> bool:
        """For `tfrl.ope`: whether checked rows seem to be ones that were learned."""
        with self._turn:
            return self._fitter.has_learned(rows)

    def observe(self, trajectory: Mapping[str, Nest]) -> SampleBatch:
        if isinstance(self.codec, TableCodec):
            raise ConfigError("A bandit from from_logs has no use for observe. Give its tables to learn_on_batch.")
        with self._turn:
            return super().observe(trajectory)
