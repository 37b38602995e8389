"""The mixin that makes a policy a bandit: its update, and what a service asks of it."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests
from tfrl.bandits import arms, fingerprints, refitting, roster, table, watching
from tfrl.bandits.batches import holds_slates, slots_as_rows, total_regret
from tfrl.bandits.calls import Calls, FairLock
from tfrl.bandits.candidates import has_items, refuse_unknown_items
from tfrl.bandits.codec import BanditCodec, CandidateCodec
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.fitting import Fitter
from tfrl.bandits.frames import Frame, Name, Value
from tfrl.bandits.level import IS_ON
from tfrl.bandits.newcomers import start_from_peers
from tfrl.bandits.serving import SLATE, Guard
from tfrl.bandits.slates import Slates
from tfrl.bandits.table import Table, find_table
from tfrl.bandits.table_codec import TableCodec, TableSpace
from tfrl.bandits.table_serving import RawColumns
from tfrl.config import Config, Option
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import CheckpointError, ConfigError, DataError, NonFiniteError, warn_idle
from tfrl.export.signatures import Endpoint
from tfrl.graph.variables import as_tf
from tfrl.models.layers import portable_convolutions
from tfrl.nests import Columns, Nest
from tfrl.policy.mixins import Scores
from tfrl.policy.policy import ConfigT, parts_of
from tfrl.policy.reports import SKIPPED, LearnResult, report
from tfrl.storage.paths import PathLike

_POSITIVE = Option(None, kind=int, low=1)
_REGRET = "cumulative_regret"
# A runner records these, but they say nothing about a one-step decision.
_UNREAD = {"new_obs", "terminateds", "truncateds", "action_logp", "action_dist_inputs", "infos"}
# What a bandit's state holds beside variables.
_NOT_VARIABLES = (_REGRET, roster.KEY, table.KEY, watching.KEY, fingerprints.KEY)
_OVERFLOW = "Scale the features and rewards down: their squares must fit float64."
_USUAL_SLATE = 10


class Bandit(Scores[ConfigT]):
    """Learns by fitting a linear model exactly. Its public methods may be called from several threads."""

    codec: BanditCodec
    exploration: Any
    action_space: Any
    observation_space: Any

    def setup(self) -> None:
        self._turn = FairLock()
        self._calls = Calls(parts_of(self).compiler, self.codec)
        self._regret = 0.0
        self._has_warned = isinstance(self.codec, TableCodec)  # A log has no regrets to miss.
        self._tfrl_fitter = Fitter(self.codec, self.model, self.config)
        self._tfrl_slates = Slates(parts_of(self).actor, parts_of(self).network)
        self._tfrl_slate_size: int | None = None
        self._tfrl_traced_for = self.codec.roster.kind
        features = self.model.features
        for key in (
            () if isinstance(features, NetworkFeatures) and features.can_learn() else ("refit_every", "refit_rows")
        ):
            if key in self.config.model and self.config.was_chosen("model", key):
                warn_idle(f"model.{key}", "model.features is not a Keras model with trainable weights")

    def _make_codec(self) -> BanditCodec:
        if isinstance(self.observation_space, TableSpace):
            return TableCodec(self.observation_space, self.action_space)
        codec_class = CandidateCodec if has_items(self.observation_space) else BanditCodec
        return codec_class(self.observation_space, self.action_space)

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
                own.change_default("exploration_config", thompson)
            config = own.set_fields(config or {})
        elif type(config) is type(cls.get_default_config()) and not config.was_chosen("exploration_config"):
            config = config.copy().set_fields({"exploration_config": thompson})
        policy = cls(TableSpace(found), gym_spaces.Discrete(len(found.ids)), config)
        policy.learn_on_batch(frame)
        return policy

    # Serving.

    def _tfrl_acting_columns(self, obs: Nest, state: Sequence[Nest] | None, explore: bool) -> Columns:
        """`action_prob` is the probability with which each arm was drawn."""
        with self._turn:
            columns = self._serve(
                ("act", explore), lambda obs: parts_of(self).actor.act(obs, [], explore)[0], obs, state
            )
            _check_scores(columns["action_dist_inputs"])
            columns["actions"] = self.codec.names_of(columns["actions"])
            return columns

    def scores(self, obs: Any) -> np.ndarray:
        """Each arm's expected reward, [B, K]. Masks do not change it."""
        return _check_scores(self._serve("scores", lambda obs: self._scores(obs, []), obs))

    def action_probabilities(self, obs: Any) -> np.ndarray:
        """The probabilities [B, K] from which `compute_actions` draws."""

        def probabilities(obs: Any) -> tuple[tf.Tensor, tf.Tensor]:
            dist = parts_of(self).actor.distribution(obs, [], explore=True)
            return self.exploration.probabilities(dist), dist.inputs

        probs, scores = self._serve("probabilities", probabilities, obs)
        _check_scores(scores)
        return probs

    def compute_log_likelihoods(
        self, actions: Any, obs_batch: Any, state_batches: Sequence[Nest] | None = None
    ) -> np.ndarray:
        """The log [B] of the `action_probabilities` of `actions`."""
        probs, actions = self.action_probabilities(obs_batch), self.codec.actions_of(actions)
        if actions.shape != probs.shape[:1]:
            raise DataError(f"actions has shape {actions.shape}, but obs has {len(probs)} rows.")
        refuse_unknown_items(actions, np.ones(probs.shape, bool), self.action_space.start)
        with np.errstate(divide="ignore"):
            return np.log(probs[np.arange(len(probs)), actions - self.action_space.start])

    def top_k(self, obs: Any, k: int) -> np.ndarray:
        """The `k` allowed arms with the highest expected rewards, best first: [B, k]."""
        k = _POSITIVE.check(k, "k")

        def allowed_scores(obs: Any) -> tuple[tf.Tensor, tf.Tensor]:
            dist = parts_of(self).actor.distribution(obs, [], explore=False)
            return dist.inputs, dist.distribution.logits

        scores, allowed = self._serve("top_k", allowed_scores, obs)
        _check_scores(scores)
        counts = np.isfinite(allowed).sum(1)
        if (counts < k).any():
            row = int((counts < k).argmax())
            raise DataError(f"k is {k}, but obs has only {counts[row]} candidates in row {row}.")
        return self.codec.names_of(np.argsort(-allowed, 1, kind="stable")[:, :k] + self.action_space.start)

    def compute_slates(self, obs: Nest, k: int, *, explore: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """(`k` different arms for each row, the probability of each given those before it), both [B, k].

        A slot for which no arm is left has probability 0, and holds -1 or an empty id.
        """
        k, explore = _POSITIVE.check(k, "k"), bool(explore)
        with self._turn:
            obs = self.codec.check_obs(obs, final=np.True_)
            self.codec.warn_of_floor(obs, self.config.get("probability_floor"))
            drawn, scores = self._tfrl_run(
                (SLATE, k, explore), lambda obs: self._tfrl_slates.draw(obs, k, explore), obs
            )
            _check_scores(scores)
            return self.codec.names_of(drawn["actions"]), drawn["action_prob"]

    def slot_probabilities(self, obs: Nest, before: np.ndarray, explore: bool) -> np.ndarray:
        """For `tfrl.ope`: [B, K], for the slot that follows the zero-based arms `before` [B, j], on checked `obs`."""

        def probabilities(obs: Nest, before: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return self._tfrl_slates.probabilities(obs, before, explore)

        with self._turn:
            self.codec.warn_of_floor(obs, self.config.get("probability_floor"))
            probs, scores = self._tfrl_run(("slot", explore), probabilities, obs, before=before)
        _check_scores(scores)
        return probs

    def _serve(self, key: Any, function: Callable[[Any], Any], obs: Any, state: Any = None) -> Any:
        with self._turn:
            obs, _ = parts_of(self).actor.checked(obs, state)
            self.codec.warn_of_floor(obs, self.config.get("probability_floor"))
            return self._tfrl_run(key, function, obs)

    def _tfrl_run(self, key: object, function: Callable[..., Nest], obs: Nest, **more: np.ndarray) -> Nest:
        columns, step = {"obs": obs, **more}, self.codec.rows_at_once
        if step is None or (count := len(nests.flatten(obs)[0])) <= step:
            return self._calls.run(key, lambda columns: function(**columns), columns)
        pieces = (nests.map_leaves(lambda leaf, at=at: leaf[at : at + step], columns) for at in range(0, count, step))
        results = [self._tfrl_run(key, function, **piece) for piece in pieces]
        return nests.map_leaves(lambda *parts: np.concatenate(parts), *results)

    # Learning.

    def update(self, batch: SampleBatch) -> dict[str, Any]:
        is_finite = self.model.partial_fit(batch["obs"], batch["rewards"], batch["actions"], batch.get("weights"))
        parts_of(self).learner.num_updates.assign_add(tf.cast(is_finite, tf.int64))
        return {SKIPPED: ~is_finite}

    def learn_on_batch(
        self, batch: Mapping[str, Any], *, num_epochs: int = 1, minibatch_size: int | None = None, shuffle: bool = True
    ) -> LearnResult:
        """Adds the rows' `obs`, `actions`, `rewards` and `weights`, if any, to the regression: all of them or none.

        `actions` and `rewards` may be those of slates, [B, k]. After `from_logs`, the batch may be a table like the
        first. The fit is exact, so the rows' division into batches does not matter, nor their order but to `half_life`.
        """
        start = time.perf_counter()
        if num_epochs != 1 or minibatch_size is not None:
            raise ConfigError("A bandit fits each row once, exactly, so it takes no num_epochs or minibatch_size.")
        with self._turn:
            rows, new_ids, regret = self._tfrl_checked(batch)
            if new_ids or self._tfrl_fitter.has_stages(len(rows["rewards"])):
                with self._tfrl_all_or_nothing():
                    if new_ids:
                        self._tfrl_add(len(new_ids), self.observation_space.table.with_ids(new_ids))
                    result = self._tfrl_fitter.fit(rows, self._tfrl_update)
            else:
                result = self._tfrl_fitter.fit(rows, self._tfrl_update)
            self._tfrl_follow_roster()
            stats = result["learner_stats"]
            if regret is not None:
                stats[_REGRET] = self._regret = self._regret + regret
        stats["update_latency"] = time.perf_counter() - start
        if regret is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"The batch's infos carry no 'regret', so {_REGRET} is not reported.", stacklevel=2)
        return result

    def _tfrl_checked(self, batch: Nest) -> tuple[Columns, list[Value], float | None]:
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
            rows = parts_of(self).learner.layout.checked(read)
        else:
            rows = codec.check_batch(read)
        return rows, new_ids, total_regret(batch, count or len(rows["rewards"]))

    def _tfrl_update(self, rows: Columns, is_last: bool) -> LearnResult:
        parts = parts_of(self)
        outputs = self._calls.run(("learn", parts.clock.counts_updates), self._learn, rows, learns=True)
        try:
            result = report(outputs, len(rows["rewards"]))
        except NonFiniteError:
            raise NonFiniteError(f"The update overflowed, so it was not applied. {_OVERFLOW}") from None
        if not is_last:
            parts.learner.num_updates.assign_sub(1)
            parts.clock.advance(-int(parts.clock.counts_updates))
        return result

    def _learn(self, rows: dict[str, Any]) -> dict[str, Any]:
        return parts_of(self).learner.run_updates(rows, 1, None, False)

    def has_learned_rows(self, rows: Columns) -> bool:
        """For `tfrl.ope`: whether checked rows seem to be ones that were learned."""
        with self._turn:
            return self._tfrl_fitter.has_learned(rows)

    def observe(self, trajectory: Mapping[str, Nest]) -> SampleBatch:
        if isinstance(self.codec, TableCodec):
            raise ConfigError("A bandit from from_logs has no use for observe. Give its tables to learn_on_batch.")
        with self._turn:
            return super().observe(trajectory)

    @contextlib.contextmanager
    def _tfrl_all_or_nothing(self) -> Iterator[None]:
        state = Bandit.get_state(self)
        try:
            yield
        except BaseException:
            self._tfrl_write(state, is_state=True)
            raise

    # Arms.

    def arm_ids(self) -> np.ndarray:
        """Every arm's action or id, [K], in the order of the columns of `scores`. Those that were removed stay."""
        with self._turn:
            return self.codec.names_of(self.action_space.start + np.arange(self.action_space.n))

    def add_arm(self, item: str | float | None = None) -> Any:
        """Adds an arm and returns its action. The action space, and any `action_mask`, grow by one.

        After `from_logs` it needs the id of the new `item`. Given an arm that was removed, it offers that again.
        """
        codec = self.codec
        if isinstance(codec, CandidateCodec):
            raise ConfigError('This bandit scores whatever is in obs["item"], so a new item needs no add_arm.')
        with self._turn:
            if isinstance(codec, TableCodec) and item is None:
                raise ConfigError("The arms of a bandit from from_logs have ids. Give the new one's: add_arm(item).")
            if isinstance(codec, TableCodec) and (new := codec.table.arms_of([item], "item")[1]):
                self._tfrl_add(1, codec.table.with_ids(new))
            elif item is None:
                self._tfrl_add(1)
            else:
                if not codec.roster.is_removed[arm := self._tfrl_arm(item)]:
                    raise DataError(f"{item!r} is an arm already.")
                self._tfrl_resize(int(self.action_space.n), int(codec.roster.is_removed.sum()) - 1)
                codec.roster.set_removed(arm, False)
                self._tfrl_follow_roster()
                return item
            return Bandit.arm_ids(self)[-1:].tolist()[0]

    def add_items(self, catalogue: Nest) -> None:
        """Adds rows to the catalogue that `from_logs` was given. One with a known id replaces that item's features."""
        with self._turn:
            if not (isinstance(self.codec, TableCodec) and self.codec.table.item_columns):
                raise ConfigError("add_items is for a bandit that from_logs gave a catalogue. Use add_arm.")
            grown = self.codec.table.with_items(Frame(catalogue, "The catalogue"))
            self._tfrl_add(len(grown.ids) - int(self.action_space.n), grown)

    def remove_arm(self, item: str | float) -> None:
        """Never chooses this arm again. Nothing is renumbered, and its rows that come late are still learned."""
        if isinstance(self.codec, CandidateCodec):
            raise ConfigError('This bandit scores whatever is in obs["item"]. Leave the item out of that.')
        with self._turn:
            arm, is_removed = self._tfrl_arm(item), self.codec.roster.is_removed
            if np.delete(is_removed, arm).all():
                raise DataError(f"{item!r} is the last arm, and cannot be removed. Add another first.")
            self.codec.roster.set_removed(arm, True)
            self._tfrl_follow_roster()

    def _tfrl_arm(self, item: object) -> int:
        action = self.codec.actions_of([item], "item")
        if action.shape != (1,) or not 0 <= (arm := int(action[0]) - self.codec.start) < self.action_space.n:
            raise DataError(f"{item!r} is not one of the arms, {self.action_space}.")
        return arm

    def _tfrl_add(self, count: int, grown: Table | None = None) -> None:
        before, known = int(self.action_space.n), self.codec.roster
        self._tfrl_resize(before + count, int(known.is_removed.sum()), grown)
        ridge, level = self.model.ridge, self.model.level
        if ridge.count > 1 and not self.model.has_fixed_alpha and level is not None and level.summary.numpy()[IS_ON]:
            new = before + np.arange(count)
            known.start_trial(new, start_from_peers(ridge, level, new, ~(known.is_removed | known.is_on_trial)))
        self._tfrl_follow_roster()

    def grow_to(self, action_space: gym_spaces.Space) -> None:
        """Takes on the arms of a checkpoint."""
        if isinstance(self.codec, CandidateCodec) or not isinstance(action_space, gym_spaces.Discrete):
            return
        if action_space.n > self.action_space.n:
            self._tfrl_resize(int(action_space.n), getattr(action_space, "removed", 0))

    def _tfrl_resize(self, count: int, removed: int, other: Table | None = None) -> None:
        """Replaces the model by one with this many arms, of which the first keep what they have learned."""
        parts, before, old = parts_of(self), (self.observation_space, self.action_space), self.model
        seen = self.observation_space if other is None else TableSpace(other)
        self.observation_space, self.action_space = arms.with_arms(seen, self.action_space, count, removed)
        try:
            self._tfrl_run_hook(self._hooks.validate_spaces)
            self.codec.use_spaces(self.observation_space, self.action_space)
            made = self._tfrl_make_model()
        except BaseException:
            self.observation_space, self.action_space = before
            self.codec.use_spaces(*before)
            raise
        self.codec.roster.resize(count)
        self.model = parts.network.adopt(made)
        self.dist_class = parts.network.dist_class
        arms.carry_over(old, self.model)
        parts.variables.by_name.update({f"model/{n}": as_tf(each) for n, each in enumerate(self.model.variables)})
        self._tfrl_fitter.use(self.model)
        self._tfrl_retrace()

    def _tfrl_follow_roster(self) -> None:
        if self._tfrl_traced_for != self.codec.roster.kind:
            self._tfrl_retrace()

    def _tfrl_retrace(self) -> None:
        parts_of(self).compiler.clear()
        self._calls, self._tfrl_traced_for = Calls(parts_of(self).compiler, self.codec), self.codec.roster.kind

    # State.

    def get_weights(self) -> dict[str, np.ndarray]:
        with self._turn:
            return super().get_weights() | self._tfrl_more_weights()

    def _tfrl_more_weights(self) -> dict[str, np.ndarray]:
        more = self.codec.roster.get_state() | self._tfrl_fitter.get_weights()
        if isinstance(self.codec, TableCodec):
            more[table.KEY] = np.frombuffer(self.codec.table.saved, np.uint8)
        return more

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes another bandit's weights, and with them the arms that it has gained and lost."""
        self._restore(weights, is_state=False)

    def get_state(self) -> dict[str, np.ndarray]:
        with self._turn:
            own = self._tfrl_more_weights() | self._tfrl_fitter.get_state() | {_REGRET: np.array(self._regret)}
            return super().get_state() | own

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if not isinstance(state, Mapping) or _REGRET not in state:
            raise CheckpointError("That is not the state of a bandit: give what its get_state returned.")
        self._restore(state, is_state=True)

    def _restore(self, values: Mapping[str, np.ndarray], is_state: bool) -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"Expected a dict from get_weights or get_state, not {type(values).__name__}.")
        with self._turn:
            ridge = self.model.ridge
            lambda_ = values.get(self._tfrl_name_of(ridge.lambda_))
            if lambda_ is not None and np.ndim(lambda_) == 0 and not math.isclose(lambda_, ridge.penalty):
                raise CheckpointError(f"The saved model was fitted with lambda_={lambda_}, not {ridge.penalty}.")
            if (table.KEY in values) != isinstance(self.codec, TableCodec):
                raise CheckpointError("The weights of a bandit from from_logs fit only another from from_logs.")
            with self._tfrl_all_or_nothing():
                self._tfrl_write(values, is_state)

    def _tfrl_write(self, values: Mapping[str, np.ndarray], is_state: bool) -> None:
        codec, removed = self.codec, roster.count_removed(values)
        theta = np.shape(values.get(self._tfrl_name_of(self.model.ridge.theta), ()))
        shape = tuple(self.model.ridge.theta.shape)
        if isinstance(codec, TableCodec):
            if np.asarray(values[table.KEY]).tobytes() != codec.table.saved:
                other = Table.from_saved(values[table.KEY])
                self._tfrl_resize(len(other.ids), removed, other)
        elif not isinstance(codec, CandidateCodec) and theta[1:] == shape[1:] and theta != shape:
            self._tfrl_resize(theta[0], removed)
        level = self.model.level
        own = () if level is None else level.variables
        # Release 0.1.0 had no level. Its weights go on without one.
        variables = {self._tfrl_name_of(each): np.zeros(each.shape) for each in own}
        has_more = refitting.PREFIX if self.model.features is not None else ()
        variables |= {n: each for n, each in values.items() if n not in _NOT_VARIABLES and not n.startswith(has_more)}
        (super().set_state if is_state else super().set_weights)(variables)
        if level is not None and self.model.has_fixed_alpha:  # It will not keep the level up to date.
            level.summary.assign(np.zeros(level.summary.shape))
        if isinstance(self.model.features, NetworkFeatures):
            self.model.features.check_same()
        codec.roster.set_state(values)
        self._tfrl_fitter.set_weights(values)
        self._tfrl_follow_roster()
        if is_state:
            self._tfrl_fitter.set_state(values)
            self._regret = float(values[_REGRET])

    def _tfrl_name_of(self, variable: object) -> str:
        return next(name for name, each in parts_of(self).variables.by_name.items() if each is as_tf(variable))

    def save(self, path: PathLike) -> None:
        with self._turn:
            super().save(path)

    def export_model(self, path: PathLike, *, slate_size: int | None = None, **options: Any) -> None:
        """`slate_size` is the length of what the signature `slate` gives: by default 10, or all arms if fewer."""
        features = self.model.features
        with (
            self._turn,
            portable_convolutions(features.network() if isinstance(features, NetworkFeatures) else self.model),
        ):
            self._tfrl_slate_size = None if slate_size is None else _POSITIVE.check(slate_size, "slate_size")
            super().export_model(path, **options)

    def _endpoints(self) -> dict[str, Endpoint]:
        size = self._tfrl_slate_size or min(_USUAL_SLATE, int(self.action_space.n))
        slate: dict[str, Endpoint] = {SLATE: lambda obs, _: self._tfrl_slates.draw(obs, size, True)[0]}
        endpoints = Guard(self.codec, self._scores).around(super()._endpoints() | slate)
        if not isinstance(self.codec, TableCodec):
            return endpoints
        raw = RawColumns(self.codec.table)
        self.codec.tables = list(raw.lookups.values())
        return {name: raw.around(endpoint) for name, endpoint in endpoints.items()}


def _check_scores(scores: np.ndarray) -> np.ndarray:
    if np.count_nonzero(np.isfinite(scores)) != scores.size:
        row = np.argwhere(~np.isfinite(scores))[0, 0]
        raise NonFiniteError(f"obs gives a score that is not finite in row {row}. {_OVERFLOW}")
    return scores
