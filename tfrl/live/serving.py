"""The copy of a policy that makes a live system's decisions, so that they never wait for an update.

A server turns what a caller gives into the arrays that the journal holds. It checks them here, since a decision that
could not be learned would hold up all later ones.
"""

import itertools
import json
import operator
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from tfrl import nests, spaces
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.encoding import check_propensities, refuse_unknown_items
from tfrl.bandits.table_encoding import CELLS, TableCodec
from tfrl.datasets.validation import ColumnValidator, Spaces
from tfrl.errors import ConfigError, DataError
from tfrl.graph import seeds
from tfrl.graph.numpy_function import SplitFunction
from tfrl.live.arguments import unwrapped
from tfrl.live.journal import Reward
from tfrl.nests import Columns, Nest
from tfrl.policy import probes
from tfrl.policy.policy import Policy
from tfrl.runners.replay_kinds import stored_columns
from tfrl.runners.value_checks import LARGEST_IN_ANY_UNIT, ValueChecks
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import as_array, refuse
from tfrl.spaces.named import ColumnSpec, RawValue, columns_of, key_of
from tfrl.storage.state import Json
from tfrl.tables.column import python_value
from tfrl.tables.observations import is_table
from tfrl.tables.table import Table

_STREAM, _SEEDS_AT_ONCE = "acting_seeds", 2**30
_NO_MASK, _NO_START = np.zeros(0, bool), np.zeros(1, bool)


class Request(NamedTuple):
    """One checked observation."""

    obs: Nest  # Arrays with no leading axis.
    given: Json  # For a row of a table, the names of its "categories", known to the policy or not.


class Choice(NamedTuple):
    """One decision, as the caller gets it and as the journal does."""

    action: Nest
    action_prob: Nest
    arrays: Columns
    given: Json


class Weights(NamedTuple):
    """What a policy acts with."""

    version: tuple[int, int, int]  # Its counts of edits to arms, of steps and of updates.
    shared: Columns
    of_exploration: Columns  # The variables that each runner has of its own, but for its seeds.


class Server:
    """Holds a `copy` of `policy` for one thread at a time to act with, and a spare that takes new weights.

    Args:
        policy: The policy that learns.
        num_decisions: How many the journal has had, so that no two openings explore alike.
    """

    copy: Policy
    has_episodes: bool
    has_carry = False  # Whether a decision depends on the one before it in its episode.
    columns: list[ColumnSpec]  # Those of the table that the policy takes, if it takes one.

    def __init__(self, policy: Policy, num_decisions: int) -> None:
        self._learner = policy
        self._streams = (seeds.new_stream(policy.config.drawn_seed, 6, num_decisions, n) for n in itertools.count())
        self.copy, self._spare = self._new_copy(), self._new_copy()
        self.prepare(self.weights())()
        difference = probes.mismatch(self.copy.parts, probes.record(policy.parts))
        if difference or type(self.copy.exploration) is not type(policy.exploration):
            raise ConfigError(
                f"Decisions are made by a copy of the policy, which differs. {difference or 'It explores otherwise'}. "
                "Let its hooks make it the same way each time, and keep what changes in a weight (add_weight)."
            )

    def _new_copy(self) -> Policy:
        policy = self._learner
        with policy.parts.as_when_made():
            copy = type(policy)(policy.observation_space, policy.action_space, policy.config, runner_index=0)
        copy.exploration.random_timesteps = policy.exploration.random_timesteps
        copy.codec.column_order = policy.codec.column_order  # The first request with names settles it for all.
        return copy

    def weights(self) -> Weights:
        """What the copy needs of the learner."""
        own, version = self._learner.parts.variables, self._version_of_learner()
        return Weights(version, self._learner.get_weights(), own.read(set(own.names("runner")) - {_STREAM}))

    def prepare(self, weights: Weights) -> Callable[[], None]:
        """Gives the spare these `weights`. Returns a quick function that makes it the copy, between two decisions."""
        spare = self._spare
        spare.set_weights(weights.shared)
        spare.parts.variables.write(weights.of_exploration, weights.of_exploration)
        spare.parts.variables.write({_STREAM: next(self._streams)}, [_STREAM])
        steppers = self._ready_steppers(spare)

        def swap() -> None:
            self.copy, self._spare, self._steppers, self._version = spare, self.copy, steppers, weights.version

        return swap

    def _ready_steppers(self, policy: Policy) -> dict[bool, SplitFunction]:
        return {}

    def _version_of_learner(self) -> tuple[int, int, int]:
        return self._arm_edits(), self._learner.parts.clock.now(), self._learner.parts.learner.count_updates()

    def _arm_edits(self) -> int:
        return self._learner.num_arm_edits if isinstance(self._learner, Bandit) else 0

    @property
    def is_behind(self) -> bool:
        """Whether the learner has changed since the copy last heard."""
        return self._version != self._version_of_learner()

    @property
    def has_other_arms(self) -> bool:
        """Whether somebody has added, changed or removed an arm since then."""
        return self._version[0] != self._arm_edits()

    def request(self, obs: Nest, name: str = "obs", is_final: bool = False) -> Request:
        """One observation. If it `is_final`, its mask may allow nothing."""
        if hasattr(obs, "columns"):
            raise DataError(f"{name} must be one observation, not a table. Give a row of it, such as table.iloc[0].")
        if self.columns and hasattr(obs, "items") and is_table(obs):
            obs = {key: unwrapped(value) for key, value in obs.items()}
        checked = self.copy.codec.check_obs(obs, name, 0, np.True_ if is_final else None)
        self._check_sizes(checked)
        names = [each for each in self.columns if each.vocabulary is not None and is_table(obs)]
        return Request(checked, {"categories": [_category(each, obs[each.name]) for each in names]} if names else {})

    def requests(self, obs: Nest) -> list[Request]:
        """Those of a batch of observations, or of a table."""
        obs = Table.of(obs, "The table") if self.columns and is_table(obs) else obs
        checked = self._checked_batch(obs)
        self._check_sizes(checked)
        specs = [each for each in self.columns if each.vocabulary is not None and isinstance(obs, Table)]
        columns = [[_category(each, value) for value in _values(each, obs)] for each in specs]
        return [
            Request(_row(checked, row), {"categories": [each[row] for each in columns]} if specs else {})
            for row in range(len(nests.flatten(checked)[0]))
        ]

    def _checked_batch(self, obs: Nest) -> Nest:
        return self.copy.codec.check_obs(obs)

    def _check_sizes(self, obs: Nest) -> None:
        raise NotImplementedError

    def decide(self, request: Request, before: Columns | None, explore: bool, slate_size: int | None) -> Choice:
        """Chooses an action. `before` are the arrays [1, ...] of the episode's last decision, if it has one."""
        raise NotImplementedError

    def recorded(self, request: Request, before: Columns | None, action: Nest, action_prob: Nest) -> Choice:
        """The same for an `action` that was chosen elsewhere."""
        raise NotImplementedError

    def add_new_arms(self, choices: list[Choice]) -> None:
        """Gives a bandit the new ids among recorded `choices`. If it refuses one, it must do so before it is kept."""

    def fitted_reward(self, reward: Reward, given: str | None) -> Reward:
        """`reward`, if it suits the decision with the JSON `given`. A slate's may leave out its empty slots."""
        action = None if self.has_episodes else json.loads(given or "")["action"]
        if not isinstance(action, list):
            if isinstance(reward, list):
                raise DataError(f"That decision's reward must be one number, not {reward!r:.60}.")
            return reward
        empty = action.count(cast(Bandit, self.copy).codec.empty_slot)
        if not isinstance(reward, list) or len(reward) not in (len(action), len(action) - empty):
            raise DataError(f"That slate needs a reward for each of its {len(action)} slots, not {reward!r:.60}.")
        return reward + [0.0] * (len(action) - len(reward))

    def is_same(self, choice: Choice, given: str | None, arrays: Columns) -> bool:
        """Whether a choice has the observation and the action of an earlier decision, with these `arrays` [1, ...]."""
        pairs = (
            nests.flatten([each[name] for name in ("obs", "actions") if name in each])
            for each in (choice.arrays, arrays)
        )
        is_equal = all(np.array_equal(own, other[0], own.dtype.kind == "f") for own, other in zip(*pairs, strict=True))
        return is_equal and choice.given == json.loads(given or "{}")


class PolicyServer(Server):
    """Acts as a runner does. The journal carries each episode's recurrent state and noise from step to step."""

    has_episodes = True

    def __init__(self, policy: Policy, num_decisions: int) -> None:
        self.columns = columns_of(policy.observation_space)
        self._first_carry = policy.parts.actor.first_carry(1)
        self._example, self.has_carry = _example(policy), bool(nests.flatten(self._first_carry))
        super().__init__(policy, num_decisions)
        self._sizes = ValueChecks(policy.observation_space, self.copy)
        self._validator = ColumnValidator(Spaces(policy.observation_space, policy.action_space))
        # Replay needs the same columns of every step, and a greedy one may have fewer.
        self._blank = nests.map_leaves(np.zeros_like, self._step(_row(self._example, 0), None, True)[1])

    def _ready_steppers(self, policy: Policy) -> dict[bool, SplitFunction]:
        stepper = self._stepper(policy, True)
        stepper.call(self._example, self._first_carry, _NO_START)  # The first call is slow.
        return {True: stepper}

    def _stepper(self, policy: Policy, explore: bool) -> SplitFunction:
        return policy.parts.actor.stepper(explore, self._example, self._first_carry, _SEEDS_AT_ONCE)

    def _check_sizes(self, obs: Nest) -> None:
        self._sizes.check({"obs": obs, "new_obs": obs, "rewards": np.zeros(1)})

    def _step(self, obs: Nest, before: Columns | None, explore: bool) -> tuple[Columns, Columns]:
        """(the observation, the action and the next carry; the further columns), with no leading axis."""
        batch, carry = nests.map_leaves(lambda leaf: leaf[None], obs), before["carry"] if before else self._first_carry
        if (stepper := self._steppers.get(explore)) is None:
            stepper = self._steppers[explore] = self._stepper(self.copy, explore)
        (actions, carry), note = stepper.call(batch, carry, _NO_START)
        extra = _row(stored_columns(stepper.finish([note])), (0, 0))
        return {"obs": obs, "actions": _row(actions, 0), "carry": _row(carry, 0)}, extra

    def decide(self, request: Request, before: Columns | None, explore: bool, slate_size: int | None) -> Choice:
        if slate_size is not None:
            raise ConfigError("slate_size is for a bandit.")
        step, extra = self._step(request.obs, before, explore)
        return self._choice(request, step, extra, float(extra["action_prob"]) if "action_prob" in extra else None)

    def recorded(self, request: Request, before: Columns | None, action: Nest, action_prob: Nest) -> Choice:
        codec = self.copy.codec
        if codec.action_space.shape == (1,) and not np.ndim(action):
            action = [action]
        actions = nests.map_leaves(lambda leaf: np.asarray(leaf)[None], codec.check_actions(action, "action", 0))
        actions = self._validator.allowed_actions(nests.map_leaves(lambda leaf: leaf[None], request.obs), actions)
        prob = None if action_prob is None else float(_probabilities(action_prob, ()))
        step, extra = self._step(request.obs, before, False)
        certain = {"action_prob": np.float32(prob or 1), "action_logp": np.log(np.float32(prob or 1))}
        return self._choice(request, step | {"actions": _row(actions, 0)}, extra | certain, prob)

    def _choice(self, request: Request, step: Columns, extra: Columns, prob: float | None) -> Choice:
        arrays = step | {"extra": {name: extra.get(name, blank) for name, blank in self._blank.items()}}
        arrays["action_prob"] = np.array(np.nan if prob is None else prob)
        action = nests.map_leaves(
            lambda leaf: np.array(leaf) if np.ndim(leaf) else np.asarray(leaf).item(),
            self.copy.codec.ids_of(step["actions"]),
        )
        return Choice(action, prob, arrays, request.given)


class BanditServer(Server):
    """A decision's ids are in its `given`, as the log shows them. Its arrays have a probability for each."""

    has_episodes = False
    copy: Bandit

    def __init__(self, policy: Bandit, num_decisions: int) -> None:
        self._is_table = isinstance(policy.codec, TableCodec)
        self.columns = cast(TableCodec, policy.codec).schema.columns if self._is_table else []
        super().__init__(policy, num_decisions)

    def _checked_batch(self, obs: Nest) -> Nest:
        codec = self.copy.codec
        return codec.read_recorded(obs) if isinstance(codec, TableCodec) else codec.check_logged_obs(obs)

    def _check_sizes(self, obs: Nest) -> None:
        for leaf in nests.flatten(obs):
            if leaf.dtype.kind == "f" and not float(np.vdot(leaf, leaf)) < LARGEST_IN_ANY_UNIT:  # One quick call first.
                refuse(abs(leaf) > LARGEST_IN_ANY_UNIT, leaf, "obs", "that is too large to learn from")

    def decide(self, request: Request, before: Columns | None, explore: bool, slate_size: int | None) -> Choice:
        batch = nests.map_leaves(lambda leaf: leaf[None], request.obs)
        if slate_size is not None:
            slates, probs = self.copy.compute_slates(batch, slate_size, explore=explore)
            return self._choice(request, slates[0].tolist(), probs[0])
        chosen = self.copy.choose(batch, explore)
        return self._choice(request, chosen["actions"].tolist()[0], chosen["action_prob"][0])

    def recorded(self, request: Request, before: Columns | None, action: Nest, action_prob: Nest) -> Choice:
        codec, names = self.copy.codec, np.array(action.numpy() if hasattr(action, "numpy") else action, object)
        if names.ndim > 1 or not names.size:
            raise DataError(f"action must be one id, or a slate of them, not {action!r:.80}.")
        is_filled = codec.is_filled(names.ravel()) if names.ndim else np.ones(1, bool)
        if (is_filled[1:] > is_filled[:-1]).any() or not is_filled[0]:
            raise DataError(f"A slate starts with an arm, and its empty slots come last, unlike {action!r:.80}.")
        probs, ids = np.full(names.shape, np.nan), np.full(len(is_filled), codec.empty_slot, object)
        if action_prob is not None:
            probs = _probabilities(action_prob, names.shape, is_filled)
        ids[is_filled] = self._known(request.obs, names.ravel()[is_filled])
        probs = np.where(is_filled.reshape(names.shape), probs, 0)
        return self._choice(request, ids.reshape(names.shape).tolist(), probs)

    def add_new_arms(self, choices: list[Choice]) -> None:
        bandit = cast(Bandit, self._learner)
        if isinstance(codec := bandit.codec, TableCodec):
            ids = {id for each in choices for id in (each.action if isinstance(each.action, list) else [each.action])}
            for id in codec.schema.arms_of([*ids - {codec.empty_slot}], "action")[1]:
                bandit.add_arm(id)

    def _known(self, obs: Nest, names: np.ndarray) -> list[RawValue]:
        """Recorded ids in the bandit's own spelling. It must be able to learn each."""
        codec, count = self.copy.codec, int(self.copy.action_space.n)
        if isinstance(codec, TableCodec):
            arms, new = codec.schema.arms_of(names, "action")
            known = codec.schema.with_ids(new).ids if new else codec.schema.ids
            ids, count = [known[arm] for arm in arms], len(known)
        else:
            ids = (arms := codec.actions_of(names.tolist(), "action")).tolist()
        mask = np.ravel(obs[MASK_KEY]) > 0 if isinstance(obs, dict) and MASK_KEY in obs else np.ones(count, bool)
        refuse_unknown_items(arms, np.tile(mask, (len(arms), 1)), codec.start)
        if len(set(ids)) < len(ids):
            raise DataError(f"A slate holds different arms, not {ids!r:.80}.")
        return ids

    def _choice(self, request: Request, action: Nest, probs: np.ndarray) -> Choice:
        obs = request.obs
        if self._is_table:
            obs = {CELLS: obs[CELLS], MASK_KEY: obs.get(MASK_KEY, _NO_MASK)}
        arrays = {"obs": obs, "action_prob": np.asarray(probs, np.float64).reshape(-1)}
        return Choice(action, probs.tolist(), arrays, request.given | {"action": action})


def _row(batch: Nest, row: int | tuple[int, int]) -> Nest:
    return nests.map_leaves(operator.itemgetter(row), batch)


def _example(policy: Policy) -> Nest:
    """An observation [1, ...] to trace with."""
    obs = spaces.zeros(policy.observation_space, 1)
    return obs | {MASK_KEY: nests.map_leaves(np.ones_like, obs[MASK_KEY])} if policy.codec.mask else obs


def _values(spec: ColumnSpec, table: Table) -> list[RawValue]:
    column = table[spec.name]
    places, values = (column if spec.dtype == "string" else column.typed()).categories()
    return [values[place] for place in places]


def _category(spec: ColumnSpec, given: object) -> RawValue:
    value = python_value(given)
    return key_of(value) if spec.dtype == "string" and value is not None else value


def _probabilities(given: Nest, shape: tuple[int, ...], counted: np.ndarray | slice = slice(None)) -> np.ndarray:
    probs = as_array(given, "action_prob", np.float64)
    if probs.shape != shape:
        raise DataError(f"action_prob must have one number for each action, shape {shape}, not {probs.shape}.")
    check_propensities(probs.ravel()[counted])
    return probs
