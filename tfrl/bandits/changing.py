"""The second layer of the `Bandit` mixin: arms that come and go, by a call or with another bandit's weights."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl.bandits import arms, fingerprints, refitting, roster, table, watching
from tfrl.bandits.answering import Answering
from tfrl.bandits.codec import CandidateCodec
from tfrl.bandits.feature_maps import NetworkFeatures
from tfrl.bandits.fitting import Fitter
from tfrl.bandits.frames import Frame, Value
from tfrl.bandits.level import IS_ON
from tfrl.bandits.newcomers import start_from_peers
from tfrl.bandits.table import Table
from tfrl.bandits.table_codec import TableCodec, TableSpace
from tfrl.errors import CheckpointError, ConfigError, DataError
from tfrl.graph.variables import as_tf
from tfrl.nests import Nest
from tfrl.policy.policy import ConfigT, run_hook
from tfrl.storage.paths import PathLike

REGRET = "cumulative_regret"
# What a bandit's state holds beside variables.
_NOT_VARIABLES = (REGRET, roster.KEY, table.KEY, watching.KEY, fingerprints.KEY)


class Changing(Answering[ConfigT]):
    def setup(self) -> None:
        Answering.setup(self)
        self._regret = 0.0
        self._is_draft = False  # Nobody holds it yet, so a failure need not be undone.
        self._fitter = Fitter(self.codec, self.model, self.config)

    # Arms.

    def arm_ids(self) -> np.ndarray:
        """Every arm's action or id, [K], in the order of the columns of `scores`. Those that were removed stay."""
        with self._turn:
            return self.codec.names_of(self.action_space.start + np.arange(self.action_space.n))

    def add_arm(self, item: str | float | None = None) -> Value:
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
                self._add(1, codec.table.with_ids(new))
            elif item is None:
                self._add(1)
            else:
                if not codec.roster.is_removed[arm := self._arm(item)]:
                    raise DataError(f"{item!r} is an arm already.")
                self._resize(int(self.action_space.n), int(codec.roster.is_removed.sum()) - 1)
                codec.roster.set_removed(arm, False)
                self._follow_roster()
                return item
            return Changing.arm_ids(self)[-1:].tolist()[0]

    def add_items(self, catalogue: Nest) -> None:
        """Adds rows to the catalogue that `from_logs` was given. One with a known id replaces that item's features."""
        with self._turn:
            if not (isinstance(self.codec, TableCodec) and self.codec.table.item_columns):
                raise ConfigError("add_items is for a bandit that from_logs gave a catalogue. Use add_arm.")
            grown = self.codec.table.with_items(Frame(catalogue, "The catalogue"))
            self._add(len(grown.ids) - int(self.action_space.n), grown)

    def remove_arm(self, item: str | float) -> None:
        """Never chooses this arm again. Nothing is renumbered, and its rows that come late are still learned."""
        if isinstance(self.codec, CandidateCodec):
            raise ConfigError('This bandit scores whatever is in obs["item"]. Leave the item out of that.')
        with self._turn:
            arm, is_removed = self._arm(item), self.codec.roster.is_removed
            if np.delete(is_removed, arm).all():
                raise DataError(f"{item!r} is the last arm, and cannot be removed. Add another first.")
            self.codec.roster.set_removed(arm, True)
            self._follow_roster()

    def _arm(self, item: object) -> int:
        action = self.codec.actions_of([item], "item")
        if action.shape != (1,) or not 0 <= (arm := int(action[0]) - self.codec.start) < self.action_space.n:
            raise DataError(f"{item!r} is not one of the arms, {self.action_space}.")
        return arm

    def _add(self, count: int, grown: Table | None = None) -> None:
        before, known = int(self.action_space.n), self.codec.roster
        self._resize(before + count, int(known.is_removed.sum()), grown)
        ridge, level = self.model.ridge, self.model.level
        if ridge.count > 1 and not self.model.has_fixed_alpha and level is not None and level.summary.numpy()[IS_ON]:
            new = before + np.arange(count)
            known.start_trial(new, start_from_peers(ridge, level, new, ~(known.is_removed | known.is_on_trial)))
        self._follow_roster()

    def grow_to(self, action_space: gym_spaces.Space) -> None:
        """Takes on the arms of a checkpoint."""
        if isinstance(self.codec, CandidateCodec) or not isinstance(action_space, gym_spaces.Discrete):
            return
        if action_space.n > self.action_space.n:
            self._resize(int(action_space.n), getattr(action_space, "removed", 0))

    def _resize(self, count: int, removed: int, other: Table | None = None) -> None:
        """Replaces the model by one with this many arms, of which the first keep what they have learned."""
        parts, before, old = self.parts, (self.observation_space, self.action_space), self.model
        seen = self.observation_space if other is None else TableSpace(other)
        self.observation_space, self.action_space = arms.with_arms(seen, self.action_space, count, removed)
        try:
            run_hook(self, self._hooks.validate_spaces)
            self.codec.use_spaces(self.observation_space, self.action_space)
            made = parts.make_model()
        except BaseException:
            self.observation_space, self.action_space = before
            self.codec.use_spaces(*before)
            raise
        self.codec.roster.resize(count)
        self.model = parts.network.adopt(made)
        arms.carry_over(old, self.model)
        parts.variables.by_name.update({f"model/{n}": as_tf(each) for n, each in enumerate(self.model.variables)})
        self._fitter.use(self.model)
        self._retrace()

    # State.

    def get_weights(self) -> dict[str, np.ndarray]:
        with self._turn:
            return super().get_weights() | self._more_weights()

    def _more_weights(self) -> dict[str, np.ndarray]:
        more = self.codec.roster.get_state() | self._fitter.get_weights()
        if isinstance(self.codec, TableCodec):
            more[table.KEY] = np.frombuffer(self.codec.table.saved, np.uint8)
        return more

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes another bandit's weights, and with them the arms that it has gained and lost."""
        self._restore(weights, is_state=False)

    def get_state(self) -> dict[str, np.ndarray]:
        with self._turn:
            own = self._more_weights() | self._fitter.get_state() | {REGRET: np.array(self._regret)}
            return super().get_state() | own

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if not isinstance(state, Mapping) or REGRET not in state:
            raise CheckpointError("That is not the state of a bandit: give what its get_state returned.")
        self._restore(state, is_state=True)

    def _restore(self, values: Mapping[str, np.ndarray], is_state: bool) -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"Expected a dict from get_weights or get_state, not {type(values).__name__}.")
        with self._turn:
            ridge = self.model.ridge
            lambda_ = values.get(self._name_of(ridge.lambda_))
            if lambda_ is not None and np.ndim(lambda_) == 0 and not math.isclose(lambda_, ridge.penalty):
                raise CheckpointError(f"The saved model was fitted with lambda_={lambda_}, not {ridge.penalty}.")
            if (table.KEY in values) != isinstance(self.codec, TableCodec):
                raise CheckpointError("The weights of a bandit from from_logs fit only another from from_logs.")
            with self._all_or_nothing():
                self._write(values, is_state)

    def _write(self, values: Mapping[str, np.ndarray], is_state: bool) -> None:
        codec, removed = self.codec, roster.count_removed(values)
        theta = np.shape(values.get(self._name_of(self.model.ridge.theta), ()))
        shape = tuple(self.model.ridge.theta.shape)
        if isinstance(codec, TableCodec):
            if np.asarray(values[table.KEY]).tobytes() != codec.table.saved:
                other = Table.from_saved(values[table.KEY])
                self._resize(len(other.ids), removed, other)
        elif not isinstance(codec, CandidateCodec) and theta[1:] == shape[1:] and theta != shape:
            self._resize(theta[0], removed)
        level = self.model.level
        own = () if level is None else level.variables
        # Release 0.1.0 had no level. Its weights go on without one.
        variables = {self._name_of(each): np.zeros(each.shape) for each in own}
        has_more = refitting.PREFIX if self.model.features is not None else ()
        variables |= {n: each for n, each in values.items() if n not in _NOT_VARIABLES and not n.startswith(has_more)}
        (super().set_state if is_state else super().set_weights)(variables)
        if level is not None and self.model.has_fixed_alpha:  # It will not keep the level up to date.
            level.summary.assign(np.zeros(level.summary.shape))
        if isinstance(self.model.features, NetworkFeatures):
            self.model.features.check_same()
        codec.roster.set_state(values)
        self._fitter.set_weights(values)
        self._follow_roster()
        if is_state:
            self._fitter.set_state(values)
            self._regret = float(values[REGRET])

    def _name_of(self, variable: object) -> str:
        return next(name for name, each in self.parts.variables.by_name.items() if each is as_tf(variable))

    def save(self, path: PathLike) -> None:
        with self._turn:
            super().save(path)

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        state = None if self._is_draft else Changing.get_state(self)
        try:
            yield
        except BaseException:
            if state is not None:
                self._write(state, is_state=True)
            raise
