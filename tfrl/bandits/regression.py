"""`Regression`: the part of a bandit that learns checked rows, and keeps what it knows about them."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import keras
import numpy as np

from tfrl import nests
from tfrl.bandits.arm_set import ARM_SET_KEY, CAPACITY_KEY, cold_start
from tfrl.bandits.diagnostics import (
    EXTREMES_KEY,
    FINGERPRINTS_KEY,
    NUM_LEARNED_KEY,
    Fingerprints,
    OutlierDetector,
    ScaleChecker,
    hash_rows,
)
from tfrl.bandits.encoding import BanditCodec, take_rows
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.learned_prior import SMALLEST_SCALE, LearnedPrior
from tfrl.bandits.linear import LinearModel
from tfrl.bandits.log_schema import SCHEMA_KEY
from tfrl.bandits.refitting import REFIT_PREFIX, Refitter
from tfrl.bandits.ridge import IS_ON, MEAN
from tfrl.bandits.serving import CompiledCalls
from tfrl.bandits.table_encoding import TableCodec
from tfrl.errors import CheckpointError, NonFiniteError, warn_idle
from tfrl.graph.variables import as_tf
from tfrl.nests import Columns
from tfrl.policy.parts import Parts
from tfrl.policy.reports import LearnResult, report

REGRET = "cumulative_regret"
OVERFLOW_ADVICE = "Scale the features and rewards down: their squares must fit float64."
# In a bandit's state.
_NOT_VARIABLES = (
    REGRET,
    ARM_SET_KEY,
    CAPACITY_KEY,
    SCHEMA_KEY,
    EXTREMES_KEY,
    FINGERPRINTS_KEY,
    NUM_LEARNED_KEY,
)
_HASHED_AT_ONCE = 2**15  # Rows.
_LONGEST_TRIAL = 0.25  # As a share of the rows of a typical arm.


class Regression:
    """Runs the compiled update of a policy's `LinearModel`, and all that goes with it in Python.

    That is: clipping rewards, warning of suspect rows, refitting non-linear features, choosing the penalties,
    and starting new arms.
    """

    def __init__(self, parts: Parts, codec: BanditCodec, calls: CompiledCalls) -> None:
        self._parts, self._codec, self._calls = parts, codec, calls
        config, model = parts.config, self._model
        self._reward_range, self._half_life = config.get("reward_range"), config.get("half_life")
        self._outliers, self._fingerprints = OutlierDetector(), Fingerprints()
        self._has_units = not isinstance(codec, TableCodec) and model.features is None
        self._chooses = model.learned_prior is not None and not model.has_fixed_alpha
        least_penalty = SMALLEST_SCALE**2 if self._chooses else model.ridge.penalty
        self._scales = ScaleChecker(codec.features if self._has_units else [], least_penalty)
        self._refitter = None if model.features is None else Refitter(codec, model.model_config, config.drawn_seed)
        self._regret, self.expects_regret = 0.0, not isinstance(codec, TableCodec)
        self._attach(model)
        if not (isinstance(model.features, NetworkFeatures) and model.features.can_learn()):
            for key in ("refit_every", "refit_rows"):
                if key in config.model and config.was_chosen("model", key):
                    warn_idle(f"model.{key}", "model.features is not a Keras model with trainable weights")

    @property
    def _model(self) -> LinearModel:
        return cast(LinearModel, self._parts.network.model)

    def _attach(self, model: LinearModel) -> None:
        model.ridge.half_life, model.on_trial, model.is_refitted = self._half_life, self._codec.arm_set.on_trial, True
        model.featurizer.in_use = self._codec.arm_set.in_use
        if model.learned_prior is not None:
            model.learned_prior.rescales = self._has_units
        if self._refitter is not None:
            self._refitter.use(model)

    # Learning.

    def is_atomic(self, rows: Columns) -> bool:
        """Whether `rows` are learned in one compiled call, which changes all of the model or none of it."""
        count = len(rows["rewards"])
        if self._parts.compiler.is_eager or count > (self._codec.rows_at_once or count):
            return False
        if self._chooses and (arm_set := self._codec.arm_set).has_trials:
            arms = rows["actions"].astype(np.int64) - self._codec.start
            if arm_set.is_on_trial[arms].any():
                return False  # The end of a trial may bring a choice of the penalties.
        return not (self._is_choice_due(rows) or (self._refitter is not None and self._refitter.is_due(count)))

    def _is_choice_due(self, rows: Columns) -> bool:
        weight = rows["weights"].sum() if "weights" in rows else len(rows["rewards"])
        return self._chooses and cast(LearnedPrior, self._model.learned_prior).is_due(weight)

    def fit(self, logged: Columns, regret: float | None) -> LearnResult:
        """Learns checked rows, whose total `regret` may be known."""
        rows, count = self._clipped(logged), len(logged["rewards"])
        if regret is None and self.expects_regret:
            self.expects_regret = False
            warnings.warn(f"The batch's infos carry no 'regret', so {REGRET} is not reported.", stacklevel=6)
        self._scales.check(rows["obs"], count)
        if self._reward_range is None:
            self._outliers.check(rows["rewards"][_counted(rows)])
        if self._refitter is not None and self._refitter.is_due(count):
            self._refitter.refit(rows)
        is_choice_due, model = self._is_choice_due(rows), self._model
        result = self._update(rows) if self._codec.rows_at_once is None else self._update_in_chunks(rows)
        # Penalties that were chosen without a new arm would go on holding it near the others, however it does.
        has_arm_stood_out = self._record(logged, regret)
        if is_choice_due or (has_arm_stood_out and self._chooses):
            assert model.learned_prior is not None and model.level is not None
            model.learned_prior.choose(model.ridge, model.level)
            if model.offsets is not None:
                model.offsets.choose(model.ridge)
        if regret is not None:
            result["learner_stats"][REGRET] = self._regret
        return result

    def repair_for(self, logged: Columns, regret: float | None) -> Callable[[], None]:
        """A function that makes the records agree with the model, wherever an atomic `fit` of these rows stops.

        That spares each small update a copy of the model.
        """
        updates, arm_set = self._parts.learner.num_updates, self._codec.arm_set
        before, arms, total = updates.value(), arm_set.get_state(), self._regret
        outliers, fingerprints, refitter = (
            copy.copy(self._outliers),
            copy.copy(self._fingerprints),
            copy.copy(self._refitter),
        )

        def repair() -> None:
            self._fingerprints, self._refitter, self._regret = copy.copy(fingerprints), copy.copy(refitter), total
            arm_set.set_state(arms)
            if updates == before:
                self._outliers = copy.copy(outliers)
            else:
                self._record(logged, regret)

        return repair

    def _clipped(self, rows: Columns) -> Columns:
        return rows if self._reward_range is None else rows | {"rewards": np.clip(rows["rewards"], *self._reward_range)}

    def _record(self, logged: Columns, regret: float | None) -> bool:
        """Notes rows that the model has just learned. Returns whether they end the trial of an arm that stands out."""
        rows, counted = self._clipped(logged), _counted(logged)
        if self._refitter is not None:
            self._refitter.keep(rows)
        for hashes in self._hashes(logged):
            self._fingerprints.add(hashes)
        self._regret += regret or 0.0
        return self._codec.arm_set.has_trials and self._count_trials(rows["actions"][counted], rows["rewards"][counted])

    def _update(self, rows: Columns) -> LearnResult:
        learner, key = self._parts.learner, ("learn", self._parts.clock.counts_updates)
        outputs = self._calls.run(key, lambda rows: learner.run_updates(rows, 1, None, False), rows, learns=True)
        try:
            return report(outputs, len(rows["rewards"]))
        except NonFiniteError:
            raise NonFiniteError(f"The update overflowed, so it was not applied. {OVERFLOW_ADVICE}") from None

    def _update_in_chunks(self, rows: Columns) -> LearnResult:
        count, step, clock = len(rows["rewards"]), cast(int, self._codec.rows_at_once), self._parts.clock
        # An update costs D^3 for each arm in it, so each chunk should have few. Forgetting needs the given order.
        may_sort = count > step and self._half_life is None and self._model.ridge.count > 1
        order = np.argsort(rows["actions"], kind="stable") if may_sort else np.arange(count)
        for start in range(0, count, step):
            if start:  # All chunks together count as one update.
                self._parts.learner.num_updates.assign_sub(1)
                clock.advance(-int(clock.counts_updates))
            result = self._update(take_rows(rows, order[start : start + step]))
        result["learner_stats"]["count"] = count
        return result

    def _hashes(self, rows: Columns) -> Iterator[np.ndarray]:
        """The rows' hashes, a chunk at a time, so that a long table is never encoded all at once."""
        for start in range(0, len(rows["rewards"]), _HASHED_AT_ONCE):
            chunk = take_rows(rows, slice(start, start + _HASHED_AT_ONCE))
            obs, arms = self._codec.played_only(chunk["obs"], chunk["actions"])
            yield hash_rows([arms, chunk["rewards"], *nests.flatten(obs)])

    def share_learned(self, rows: Columns) -> float:
        """The share of these checked rows that seem to have been learned."""
        return self._fingerprints.share_learned(np.concatenate(list(self._hashes(rows))))

    # Arms.

    def replace_model(self, made: object) -> None:
        """Installs a model of another capacity, with what the present one has learned of the arms in both."""
        old, network = self._model, self._parts.network
        network.model = network.adopt(made)
        for index, (target, source) in enumerate(zip(self._model.variables, old.variables, strict=True)):
            self._parts.variables.by_name[f"model/{index}"] = as_tf(target)
            value = source.numpy()
            if value.shape[1:] != tuple(target.shape)[1:]:
                continue  # The features differ too, which happens only just before weights are restored.
            if value.shape != tuple(target.shape):
                value = np.concatenate([value[: target.shape[0]], target.numpy()[len(value) :]])
            target.assign(value)
        self._attach(self._model)

    def start_arms(self, new: np.ndarray) -> None:
        """Starts the zero-based arms `new`, which are the last. With a reward level they also get a trial."""
        model, level, arm_set = self._model, self._model.level, self._codec.arm_set
        if model.ridge.count == 1 or level is None or not len(new):
            return
        model.ridge.restart(new[0], prior := model.prior())
        if model.has_fixed_alpha or not level.summary.numpy()[IS_ON]:
            return
        weights = model.ridge.tallies.numpy()[np.flatnonzero(arm_set.is_established), 0]
        if model.learned_prior is None:
            arm_set.start_trial(new, cold_start(model.ridge, level, new, arm_set.is_established))
        elif len(peers := weights[weights >= 1]):
            # The intercept's penalty is the number of rows that outweigh the start.
            rows = min(np.square(np.asarray(prior.root)[-1]).sum(), _LONGEST_TRIAL * np.median(peers))
            arm_set.start_trial(new, max(rows, model.ridge.size))

    def _count_trials(self, actions: np.ndarray, rewards: np.ndarray) -> bool:
        assert self._model.level is not None
        weight, errors = self._model.ridge.tallies.numpy().sum(0)
        shortfalls = (self._model.level.summary.numpy()[MEAN] - rewards) / (np.sqrt(errors / weight) or 1)
        return self._codec.arm_set.count_trials(actions.astype(np.int64) - self._codec.start, shortfalls)

    # State. `saved` is all that a bandit's `get_weights` or `get_state` returned.

    def check_penalty(self, saved: Mapping[str, np.ndarray]) -> None:
        """Raises if the saved regressions were fitted under another ridge penalty."""
        ridge = self._model.ridge
        lambda_ = saved.get(self._name_of(ridge.lambda_))
        own = self._model.model_config["lambda_"]
        if lambda_ is not None and np.ndim(lambda_) == 0 and not math.isclose(lambda_, ridge.penalty):
            raise CheckpointError(f"The saved model was fitted with lambda_={lambda_}, not {own}.")

    def saved_arms(self, saved: Mapping[str, np.ndarray]) -> int | None:
        """The saved bandit's number of arms, if it has a regression for each, on features like the present ones."""
        theta = self._model.ridge.theta
        own, other = tuple(theta.shape), np.shape(saved.get(self._name_of(theta), ()))
        return len(saved.get(ARM_SET_KEY, ())) or other[0] if other[1:] == own[1:] else None

    def variables_in(self, saved: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The entries that belong to the policy's variables."""
        model, prefix = self._model, () if self._refitter is None else REFIT_PREFIX
        # Release 0.1.0 saved no reward level, and a given lambda_ has no offsets. Zeros turn either off.
        optional = [each for part in (model.level, model.offsets) if part is not None for each in part.variables]
        zeros = {self._name_of(each): np.zeros(each.shape) for each in optional}
        if (learned := model.learned_prior) is not None:  # Weights under lambda_=1 are where it starts.
            zeros |= dict(zip(map(self._name_of, learned.variables), learned.initial_values(), strict=True))
        return zeros | {key: saved[key] for key in saved if key not in _NOT_VARIABLES and not key.startswith(prefix)}

    def _name_of(self, variable: keras.Variable) -> str:
        return next(name for name, each in self._parts.variables.by_name.items() if each is as_tf(variable))

    def get_weights(self) -> dict[str, np.ndarray]:
        """The rows kept for refits. They go with the weights, or a replica would forget them at its next refit."""
        return {} if self._refitter is None else self._refitter.get_state()

    def set_weights(self, saved: Mapping[str, np.ndarray]) -> None:
        """Completes a restore, once the policy's variables are written."""
        model = self._model
        if model.level is not None and model.has_fixed_alpha:  # This model would not keep a level up to date.
            model.level.summary.assign(np.zeros(model.level.summary.shape))
        if isinstance(model.features, NetworkFeatures):
            model.features.check_outputs()
        if self._refitter is not None:
            self._refitter.set_state(saved)

    def get_state(self) -> dict[str, np.ndarray]:
        """What a checkpoint holds beyond the weights."""
        return self._outliers.get_state() | self._fingerprints.get_state() | {REGRET: np.array(self._regret)}

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        self._outliers.set_state(saved)
        self._fingerprints.set_state(saved)
        self._regret = float(saved[REGRET])


def _counted(rows: Columns) -> np.ndarray | slice:
    """Picks the rows whose weight is above 0."""
    return rows["weights"] > 0 if "weights" in rows else slice(None)
