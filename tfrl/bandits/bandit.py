"""`Bandit`: the mixin that makes a policy a contextual bandit."""

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Self, cast

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.bandits.arm_set import ArmSpace, DiscreteSpace, count_removed
from tfrl.bandits.changes import Changes
from tfrl.bandits.encoding import (
    BanditCodec,
    CandidateCodec,
    has_items,
    holds_slates,
    refuse_unknown_items,
    total_regret,
)
from tfrl.bandits.exploration import ArmExploration
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.linear import ArmDistribution, LinearModel
from tfrl.bandits.locking import Turns
from tfrl.bandits.log_schema import SCHEMA_KEY, LogSchema, infer_schema
from tfrl.bandits.regression import OVERFLOW_ADVICE, REGRET, Regression
from tfrl.bandits.serving import (
    SCORES,
    CompiledCalls,
    draw_slates,
    next_slot_probabilities,
    within_floor,
)
from tfrl.bandits.table_encoding import TableCodec, TableSpace
from tfrl.config import Config, Option, merge
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import CheckpointError, ConfigError, DataError, NonFiniteError
from tfrl.export.guard import SLATE
from tfrl.export.signatures import Endpoint
from tfrl.models.layers import portable_layers
from tfrl.nests import Columns, Nest
from tfrl.policy.mixins import Scores
from tfrl.policy.policy import ConfigT, run_hook
from tfrl.policy.reports import SKIPPED, LearnResult, Stats
from tfrl.spaces.named import ColumnName, RawValue
from tfrl.storage.paths import PathLike
from tfrl.tables.decisions import settled
from tfrl.tables.table import Table

_POSITIVE = Option(None, kind=int, low=1)
_DEFAULT_SLATE_SIZE = 10
# A runner records these columns, but they say nothing about a one-step decision.
_UNUSED_COLUMNS = {"new_obs", "terminateds", "truncateds", "action_logp", "action_dist_inputs", "infos"}


class Bandit(Scores[ConfigT]):
    """A contextual bandit that fits a linear model of the rewards exactly, without gradients.

    It delegates to three parts. The encoder, `codec`, checks requests and logs and turns them into features. Its
    `ArmSet` knows which arms are removed or new. The `Regression` adds checked rows to `model`.

    The public methods hold one lock, so threads may share a bandit and never see half of an update, also after
    Ctrl-C. In the shapes below, B counts requests and K arms.
    """

    codec: BanditCodec
    exploration: ArmExploration
    model: LinearModel
    action_space: DiscreteSpace

    def setup(self) -> None:
        self.__turns = Turns()
        self.__calls = CompiledCalls(self.parts, self.codec)
        self.__regression = Regression(self.parts, self.codec, self.__calls)
        self.__slate_size: int | None = None
        self.num_arm_edits = 0  # Calls that have added, changed or removed arms.
        # Not an override's state, whose further entries a rollback would not know.
        own = self.__use_spaces, functools.partial(Bandit.get_state, self), self.__write_variables
        self.__changes = Changes(self.parts, self.codec, self.__regression, self.__calls, self.__turns, *own)
        self.codec.arm_set.on_masks_changed = self.__calls.clear

    def _make_codec(self) -> BanditCodec:
        if isinstance(self.observation_space, TableSpace):
            return TableCodec(self.observation_space, self.action_space)
        if has_items(self.observation_space):
            return CandidateCodec(self.observation_space, self.action_space)
        return BanditCodec(self.observation_space, self.action_space)

    @classmethod
    def from_logs(
        cls,
        frame: Nest,
        features: Sequence[ColumnName],
        action: ColumnName,
        reward: ColumnName,
        propensity: ColumnName | None = None,
        config: Config | Mapping[str, object] | None = None,
        *,
        catalogue: Nest = None,
    ) -> Self:
        """Fits a new bandit on a table of logged decisions. From then on it takes such tables, and gives item ids.

        It finds each column's kind, vocabulary and scale, and keeps them in checkpoints and exports. Numbers are
        standardised as in this log. To tell apart categories that it lacks, call `from_logs` again. With over 128
        items, categories may make fewer than the usual 512 features. In a later table, a column `action_mask`, with an
        entry for each of `arm_ids()`, rules arms out; an export does not take it.

        Args:
            frame: A table, or the path of CSV or Parquet files, with one decision in each row.
            features: The columns of the context: numbers, flags, text or categories, any of them missing.
            action: The column of the ids that were chosen, which are all text or all numbers. In a later table, an id
                that has not been seen before is a new arm.
            reward: The column of what they earned.
            propensity: The column of the probabilities with which they were chosen, for `tfrl.ope.estimate`.
            config: As for the constructor. Unless it says otherwise, exploration is by Thompson sampling.
            catalogue: A table with a row for each item: its id, under the name `action`, and its features. Each logged
                id must be in it. Each of the context's features is multiplied with each of the item's, so each side
                may have at most 48.

        Example:
            ```python
            log = {"country": ["de", "fr"] * 10, "item": ["hat"] * 10 + ["bag"] * 10, "click": [1, 0, 0, 0] * 5}
            bandit = tfrl.BanditTFPolicy.from_logs(log, ["country"], "item", "click")
            items, _, extra = bandit.compute_actions({"country": ["de"]})
            print(items, extra["action_prob"])
            ```
        """
        items = None if catalogue is None else Table(catalogue, "The catalogue")
        schema = infer_schema(frame := settled(Table(frame, "The log")), features, action, reward, propensity, items)
        thompson = {"type": "ThompsonSampling"}
        if not isinstance(config, Config):
            defaults = cls.get_default_config()
            if "exploration_config" not in defaults.given_fields:
                defaults = merge(defaults, found={"exploration_config": thompson})
            config = defaults.set_fields(config or {})
        elif type(config) is type(cls.get_default_config()) and not config.was_chosen("exploration_config"):
            config = config.copy().set_fields({"exploration_config": thompson})
        policy = cls(TableSpace(schema), gym_spaces.Discrete(len(schema.ids)), config)
        policy.__changes.rolls_back = False  # A failure discards the policy, so a copy would only cost memory.
        policy.learn_on_batch(frame)
        policy.__changes.rolls_back = True
        return policy

    # Choosing.

    def _acting_columns(self, obs: Nest, state: Sequence[Nest] | None, explore: bool) -> Columns:
        with self.__turns.wait():
            return self.choose(self.parts.actor.checked(obs, state)[0], explore)

    def choose(self, obs: Nest, explore: bool) -> Columns:
        """For `tfrl.Live`, whose copy has a lock already: the columns of `compute_actions`, for checked `obs`."""
        columns = self.__answer(("act", explore), lambda obs: self.parts.actor.act(obs, [], explore)[0], obs, explore)
        return columns | {"actions": self.codec.ids_of(columns["actions"])}

    def scores(self, obs: Nest) -> np.ndarray:  # type: ignore[override]  # It has no recurrent state to take.
        """Gives each arm's expected reward, `[B, K]`, in the order of `arm_ids()`. Masks do not change it.

        Args:
            obs: A batch or a table of B requests.
        """
        with self.__turns.wait():
            obs = self.codec.check_obs(obs)
            return self.__answer("scores", lambda obs: {SCORES: self._scores(obs, [])}, obs)[SCORES]

    def action_probabilities(self, obs: Nest) -> np.ndarray:
        """Gives the probabilities `[B, K]` from which `compute_actions` draws, in the order of `arm_ids()`.

        Args:
            obs: A batch or a table of B requests.
        """

        def probabilities(obs: Nest) -> Columns:
            dist = cast(ArmDistribution, self.parts.actor.distribution(obs, [], explore=True))
            return {"probs": self.exploration.probabilities(dist), SCORES: dist.inputs}

        with self.__turns.wait():
            return self.__answer("probabilities", probabilities, self.codec.check_obs(obs), explores=True)["probs"]

    def compute_log_likelihoods(
        self, actions: Nest, obs_batch: Nest, state_batches: Sequence[Nest] | None = None
    ) -> np.ndarray:
        """Gives the log-probability `[B]` with which `compute_actions` would choose each of some actions.

        Args:
            actions: An arm or id for each request.
            obs_batch: A batch or a table of B requests.
            state_batches: Unused, since a bandit has no recurrent state.
        """
        probs, actions = self.action_probabilities(obs_batch), self.codec.actions_of(actions)
        if actions.shape != probs.shape[:1]:
            raise DataError(f"actions has shape {actions.shape}, but obs has {len(probs)} rows.")
        refuse_unknown_items(actions, np.ones(probs.shape, bool), self.codec.start)
        with np.errstate(divide="ignore"):
            return np.log(probs[np.arange(len(probs)), actions - self.action_space.start])

    def top_k(self, obs: Nest, k: int) -> np.ndarray:
        """Gives the allowed arms with the highest expected rewards, best first: `[B, k]`. It never explores.

        Args:
            obs: A batch or a table of B requests.
            k: The number of arms for each. Of arms that tie, the first comes first.

        Raises:
            DataError: If a request has fewer than `k` candidates.
        """
        k = _POSITIVE.check(k, "k")

        def masked_scores(obs: Nest) -> Columns:
            dist = cast(ArmDistribution, self.parts.actor.distribution(obs, [], explore=False))
            return {"masked": dist.logits, SCORES: dist.inputs}

        with self.__turns.wait():
            masked = self.__answer("top_k", masked_scores, self.codec.check_obs(obs))["masked"]
        counts = np.isfinite(masked).sum(1)
        if (counts < k).any():
            row = int((counts < k).argmax())
            raise DataError(f"k is {k}, but obs has only {counts[row]} candidates in row {row}.")
        return self.codec.ids_of(np.argsort(-masked, 1, kind="stable")[:, :k] + self.action_space.start)

    def compute_slates(self, obs: Nest, k: int, *, explore: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Draws a slate, an ordered list of different arms, for each request.

        Args:
            obs: A batch or a table of B requests.
            k: The number of slots. One for which no arm is left has probability 0, and holds -1 or an empty id.
            explore: Whether to draw each slot as `compute_actions` would, or to take the best arm that is left.

        Returns:
            The arms, and the probability of each given those before it. Both are `[B, k]`.
        """
        k, explore = _POSITIVE.check(k, "k"), bool(explore)
        with self.__turns.wait():
            obs = self.codec.check_obs(obs, final=np.True_)
            draw = functools.partial(draw_slates, self.parts, slots=k, explore=explore)
            drawn = self.__answer((SLATE, k, explore), draw, obs, explore)
            return self.codec.ids_of(drawn["actions"]), drawn["action_prob"]

    def slot_probabilities(self, obs: Nest, before: np.ndarray, explore: bool) -> np.ndarray:
        """For `tfrl.ope`: [B, K], for the slot that follows the zero-based arms `before` [B, j], on checked `obs`."""
        function = functools.partial(next_slot_probabilities, self.parts, explore=explore)
        with self.__turns.wait():
            return self.__answer(("slot", explore), function, obs, explore, before=before)["probs"]

    def __answer(
        self, key: Hashable, function: Callable[..., Columns], obs: Nest, explores: bool = False, **more: np.ndarray
    ) -> Columns:
        """Runs a tensor function on checked requests, and refuses `SCORES` that overflowed: their argmax is arm 0."""
        if explores:
            self.codec.check_floor(obs, self.config.get("probability_floor"))
        columns = self.__calls.answer(key, function, {"obs": obs, **more})
        if not (is_finite := np.isfinite(columns[SCORES])).all():
            row = np.argwhere(~is_finite)[0, 0]
            raise NonFiniteError(f"obs gives a score that is not finite in row {row}. {OVERFLOW_ADVICE}")
        return columns

    # Learning.

    def learn_on_batch(
        self, batch: Mapping[str, Nest], *, num_epochs: int = 1, minibatch_size: int | None = None, shuffle: bool = True
    ) -> LearnResult:
        """Adds logged decisions to the regression: all of them, or after an error none.

        The fit is exact, so rows may come late and in any order, also those of a removed arm, and those whose mask is
        from before an arm was added. How rows are split into batches only decides when the penalties are chosen anew.

        Args:
            batch: `obs`, `actions`, `rewards` and optional `weights`. After `from_logs`, it may be a table like the
                first. For slates, `actions` and `rewards` are `[B, k]`, or there is a row for each filled slot. A
                reward is learned as the item's, whatever its position.
            num_epochs: Must be 1.
            minibatch_size: Must be None.
            shuffle: Has no effect on an exact fit.

        Returns:
            A dict whose `learner_stats` has `update_latency` in seconds, and the exploration's `alpha` or `epsilon`. It
            has `cumulative_regret` if the batch's `infos` carry `regret`, which is what the best arm would have earned
            beyond the chosen one. If they do not, a bandit that is not from `from_logs` warns once.

        Raises:
            DataError: For infinity; NaN anywhere but in a table's features; a logged arm that is unknown, or that its
                own mask forbids; a probability outside (0, 1]; a row with no candidates; or ragged columns. The message
                names the column and the row.
        """
        start, regression = time.perf_counter(), self.__regression
        if num_epochs != 1 or minibatch_size is not None:
            raise ConfigError("A bandit fits each row once, exactly, so it takes no num_epochs or minibatch_size.")
        with self.__turns.wait(), self.parts.device.scope():
            rows, grown, regret = self.__check_log(batch)

            def learn() -> LearnResult:
                if grown is not None:
                    self.__changes.add_arms(grown)
                return regression.fit(rows, regret)

            if grown is None and regression.is_atomic(rows):
                result = self.__turns.run(learn, regression.repair_for(rows, regret))
            else:
                result = self.__changes.all_or_nothing(learn)
        result["learner_stats"]["update_latency"] = time.perf_counter() - start
        return result

    def __check_log(self, batch: Nest) -> tuple[Columns, LogSchema | None, float | None]:
        """Returns a checked row for each decision, a larger schema if the log has new ids, and the total regret."""
        codec, batch = self.codec, self.codec.as_batch(batch)
        used, count, grown = {name: batch[name] for name in batch if name not in _UNUSED_COLUMNS}, None, None
        if holds_slates(batch):
            used, is_filled = codec.slots_as_rows(used)
            count = len(is_filled)
        if isinstance(codec, TableCodec):
            rows, new_ids = codec.check_log(used)
            grown = codec.schema.with_ids(new_ids) if new_ids else None
        else:
            rows = self.parts.learner.layout.checked(used) if "loss_mask" in used else codec.check_batch(used)
        return rows, grown, total_regret(batch, count or len(rows["rewards"]))

    def update(self, batch: SampleBatch) -> Stats:
        is_finite = self.model.partial_fit(batch["obs"], batch["rewards"], batch["actions"], batch.get("weights"))
        self.parts.learner.num_updates.assign_add(tf.cast(is_finite, tf.int64))
        return {SKIPPED: ~is_finite}

    def expect_no_regret(self) -> None:
        """For `tfrl.Live`: a real system does not know its regret, so batches without any get no warning."""
        self.__regression.expects_regret = False

    def share_learned(self, rows: Columns) -> float:
        """For `tfrl.ope`: the share of these checked rows that the bandit seems to have been fitted on."""
        with self.__turns.wait():
            return self.__regression.share_learned(rows)

    def observe(self, trajectory: Mapping[str, Nest]) -> SampleBatch:
        if isinstance(self.codec, TableCodec):
            raise ConfigError("A bandit from from_logs has no use for observe. Give its tables to learn_on_batch.")
        with self.__turns.wait():
            return super().observe(trajectory)

    # Arms.

    def arm_ids(self) -> np.ndarray:
        """Gives every arm's action or id, `[K]`, in the order of `scores`. Removed arms keep their places."""
        with self.__turns.wait():
            return self.codec.ids_of(self.action_space.start + np.arange(self.action_space.n))

    def add_arm(self, item: str | float | None = None) -> RawValue:
        """Adds an arm. The action space, and any `action_mask`, grow by one.

        A new arm starts from the coefficients that arms share. With a given `lambda_` it starts from the mean
        coefficients of the others, and with a fixed `alpha` from 0, as in the textbook. Under UCB or Thompson sampling
        it is sure of an even share of the traffic until its own rows outweigh that start, or it clearly earns less than
        usual.

        A bandit that grows makes room for further arms, a quarter more or about 32, so most new arms and items cost no
        new trace. An environment must accept a new arm before an algorithm can go on training.

        Args:
            item: The new arm's id, which a bandit from `from_logs` needs. Or a removed arm, to offer it again.

        Returns:
            The arm's action or id.
        """
        codec = self.codec
        if isinstance(codec, CandidateCodec):
            raise ConfigError('This bandit scores whatever is in obs["item"], so a new item needs no add_arm.')
        if isinstance(codec, TableCodec) and item is None:
            raise ConfigError("The arms of a bandit from from_logs have ids. Give the new one's: add_arm(item).")
        with self.__turns.wait():
            if item is None:
                self.__edit_arms(self.__changes.add_arms)
            elif isinstance(codec, TableCodec) and (new := codec.schema.arms_of([item], "item")[1]):
                self.__edit_arms(self.__changes.add_arms, codec.schema.with_ids(new))
            else:
                if not codec.arm_set.is_removed[arm := codec.arm_of(item)]:
                    raise DataError(f"{item!r} is an arm already.")
                self.__edit_arms(self.__changes.offer_again, arm)
                return item
            return self.arm_ids()[-1:].tolist()[0]

    def add_items(self, catalogue: Nest) -> None:
        """Adds items to the catalogue that `from_logs` was given, or gives known ones new features.

        A row is learned with its item's features as they are then, so learn the old rows before you change a price. A
        removed item stays removed until `add_arm`.

        Args:
            catalogue: A table with the first catalogue's columns, and a row for each item.
        """
        with self.__turns.wait():
            if not (isinstance(self.codec, TableCodec) and self.codec.schema.item_columns):
                raise ConfigError("add_items is for a bandit that from_logs gave a catalogue. Use add_arm.")
            schema = self.codec.schema.with_items(Table(catalogue, "The catalogue"))
            self.__edit_arms(self.__changes.add_arms, schema)

    def remove_arm(self, item: str | float) -> None:
        """Stops choosing an arm, until `add_arm(item)`. Nothing is renumbered, and its late rows are still learned.

        Args:
            item: The arm's action or id. The last arm cannot be removed.
        """
        if isinstance(self.codec, CandidateCodec):
            raise ConfigError('This bandit scores whatever is in obs["item"]. Leave the item out of that.')
        with self.__turns.wait():
            if np.delete(self.codec.arm_set.is_removed, arm := self.codec.arm_of(item)).all():
                raise DataError(f"{item!r} is the last arm, and cannot be removed. Add another first.")
            self.__edit_arms(self.codec.arm_set.set_removed, arm, True)

    def __edit_arms(self, change: Callable[..., None], *args: object) -> None:
        with self.parts.device.scope():
            self.__changes.all_or_nothing(change, *args)
        self.num_arm_edits += 1

    def __use_spaces(self, observation_space: gym_spaces.Space, action_space: DiscreteSpace) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        run_hook(self, self._hooks.validate_spaces)

    # State.

    def get_weights(self) -> dict[str, np.ndarray]:
        with self.__turns.wait():
            return super().get_weights() | self.__weights_of_parts()

    def get_state(self) -> dict[str, np.ndarray]:
        with self.__turns.wait():
            return super().get_state() | self.__weights_of_parts() | self.__regression.get_state()

    def __weights_of_parts(self) -> dict[str, np.ndarray]:
        weights = self.codec.arm_set.get_state() | self.__regression.get_weights()
        if isinstance(self.codec, TableCodec):
            weights[SCHEMA_KEY] = np.frombuffer(self.codec.schema.saved, np.uint8)
        return weights

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes the weights of another bandit, and with them the arms that it has gained and lost.

        Args:
            weights: What its `get_weights` gave. Both must have the same `lambda_`, except that a bandit with the
                default penalty also takes the weights of one with `lambda_=1`, and learns its penalties from there.
        """
        self.__restore(weights, is_state=False)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if not isinstance(state, Mapping) or REGRET not in state:
            raise CheckpointError("That is not the state of a bandit: give what its get_state returned.")
        self.__restore(state, is_state=True)

    def __restore(self, saved: Mapping[str, np.ndarray], is_state: bool) -> None:
        if not isinstance(saved, Mapping):
            raise CheckpointError(f"Expected a dict from get_weights or get_state, not {type(saved).__name__}.")
        with self.__turns.wait(), self.parts.device.scope():
            self.__regression.check_penalty(saved)
            if (SCHEMA_KEY in saved) != isinstance(self.codec, TableCodec):
                raise CheckpointError("The weights of a bandit from from_logs fit only another from from_logs.")
            self.__changes.all_or_nothing(self.__changes.write, saved, is_state)

    def __write_variables(self, values: Mapping[str, np.ndarray], is_state: bool) -> None:
        (super().set_state if is_state else super().set_weights)(values)

    # Checkpoints and exports.

    @classmethod
    def saved_spaces(
        cls, observation_space: gym_spaces.Space, action_space: gym_spaces.Space, state: Mapping[str, np.ndarray]
    ) -> tuple[gym_spaces.Space, gym_spaces.Space]:
        if SCHEMA_KEY in state:
            observation_space = TableSpace(LogSchema.from_saved(state[SCHEMA_KEY]))
        if (num_removed := count_removed(state)) and isinstance(action_space, gym_spaces.Discrete):
            action_space = ArmSpace(action_space, num_removed)
        return observation_space, action_space

    def grow_to(self, action_space: gym_spaces.Space, state: Mapping[str, np.ndarray]) -> None:
        has_more = isinstance(action_space, gym_spaces.Discrete) and action_space.n > self.action_space.n
        if has_more and not isinstance(self.codec, CandidateCodec):
            with self.parts.device.scope():
                self.__changes.resize(count := int(cast(DiscreteSpace, action_space).n), count_removed(state), count)

    def save(self, path: PathLike) -> None:
        with self.__turns.wait():
            super().save(path)

    def export_model(self, path: PathLike, *, format: str | None = None, slate_size: int | None = None) -> None:
        """Writes a model for serving, as `Policy.export_model` does.

        A SavedModel also has the signatures `scores` and `slate`, and holds any catalogue. ONNX and LiteRT take no
        categories from a table, and give only the greedy arm, without a probability.

        Args:
            path: Where to write it.
            format: "saved_model", "onnx" or "litert". By default the path's suffix decides.
            slate_size: The number of slots of the signature `slate`: by default 10, or all arms if they are fewer. The
                first slots of a slate are a shorter slate, with the same probabilities.
        """
        features = self.model.features
        network = features.network() if isinstance(features, NetworkFeatures) else self.model
        with self.__turns.wait(), portable_layers(network):
            self.__slate_size = None if slate_size is None else _POSITIVE.check(slate_size, "slate_size")
            super().export_model(path, format=format)

    def _endpoints(self) -> dict[str, Endpoint]:
        def slate(obs: Nest, state: list[tf.Tensor]) -> Columns:
            return draw_slates(self.parts, obs, size, explore=True)

        size = self.__slate_size or min(_DEFAULT_SLATE_SIZE, int(self.action_space.n))
        endpoints = super()._endpoints() | {SLATE: slate}
        if isinstance(self.codec, CandidateCodec) and (floor := self.config.get("probability_floor")):
            return {name: within_floor(each, self.codec, floor) for name, each in endpoints.items()}
        return endpoints
