"""`Changes`: replaces a bandit's arms or its state, so that spaces, encoder and model always agree."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl.bandits.arm_set import CAPACITY_KEY, DiscreteSpace, count_removed, resized_spaces
from tfrl.bandits.encoding import BanditCodec, CandidateCodec
from tfrl.bandits.locking import Turns
from tfrl.bandits.log_schema import SCHEMA_KEY, LogSchema
from tfrl.bandits.regression import Regression
from tfrl.bandits.serving import CompiledCalls
from tfrl.bandits.table_encoding import TableCodec, TableSpace
from tfrl.errors import CheckpointError
from tfrl.policy.parts import Parts

T = TypeVar("T")
Saved = Mapping[str, np.ndarray]  # What a bandit's `get_weights` or `get_state` returned.


class Changes:
    """Makes the changes that touch several of a bandit's parts. Its caller holds the lock of `turns`.

    Args:
        parts: The policy's parts.
        codec: Its encoder.
        regression: Its regression.
        calls: Its traces.
        turns: Its lock.
        use_spaces: Gives the policy new spaces, and lets it refuse them.
        get_state: Gives its whole state.
        write_variables: Assigns its variables: all of them if the flag is true, and else those of its weights.
    """

    def __init__(
        self,
        parts: Parts,
        codec: BanditCodec,
        regression: Regression,
        calls: CompiledCalls,
        turns: Turns,
        use_spaces: Callable[[gym_spaces.Space, DiscreteSpace], None],
        get_state: Callable[[], Saved],
        write_variables: Callable[[Saved, bool], None],
    ) -> None:
        self._parts, self._codec, self._regression, self._calls, self._turns = parts, codec, regression, calls, turns
        self._use_spaces, self._get_state, self._write_variables = use_spaces, get_state, write_variables
        self.rolls_back, self._is_resizing = True, False

    def all_or_nothing(self, change: Callable[..., T], *args: object) -> T:
        """Returns `change(*args)`, or restores the present state if that raises."""
        if not self.rolls_back:
            return change(*args)
        codec, state = self._codec, self._get_state()
        schema = codec.schema if isinstance(codec, TableCodec) else None
        arms = int(codec.action_space.n), codec.arm_set.num_removed, codec.arm_set.capacity, schema

        def undo() -> None:
            if self._is_resizing:  # The parts may disagree.
                self.resize(*arms)
            self.write(state, is_state=True)

        return self._turns.run(functools.partial(change, *args), undo)

    def add_arms(self, schema: LogSchema | None = None) -> None:
        """Adds the new arms of `schema`, or without a schema one arm."""
        before, arm_set = int(self._codec.action_space.n), self._codec.arm_set
        count = before + 1 if schema is None else len(schema.ids)
        root_size = 1 if schema and schema.item_columns else self._parts.network.model.ridge.size**2
        self.resize(count, arm_set.num_removed, arm_set.capacity_for(count, root_size), schema)
        self._regression.start_arms(np.arange(before, count))

    def offer_again(self, arm: int) -> None:
        """Takes back the removal of a zero-based `arm`, unless `probability_floor` allows no more."""
        arm_set = self._codec.arm_set
        self.resize(int(self._codec.action_space.n), arm_set.num_removed - 1, arm_set.capacity)
        arm_set.set_removed(arm, False)

    def resize(self, num_arms: int, num_removed: int, capacity: int, schema: LogSchema | None = None) -> None:
        """Replaces the spaces, and the model if it no longer fits. The arms that stay keep what they have learned."""
        codec, arm_set = self._codec, self._codec.arm_set
        fits = not self._is_resizing and (capacity, capacity > num_arms) == (arm_set.capacity, arm_set.has_room)
        if isinstance(codec, TableCodec) and schema is not None:
            fits &= (schema.columns, schema.item_columns) == (codec.schema.columns, codec.schema.item_columns)
        self._is_resizing, seen = True, codec.observation_space if schema is None else TableSpace(schema)
        self._use_spaces(*(spaces := resized_spaces(seen, codec.action_space, num_arms, num_removed, capacity)))
        codec.use_spaces(*spaces)
        arm_set.resize(num_arms, capacity)
        if not fits:
            self._regression.replace_model(self._parts.make_model())
            self._calls.clear()
        elif arm_set.has_room:
            self._parts.compiler.clear()  # A runner's traces are for one number of arms.
        self._is_resizing = False

    def write(self, saved: Saved, is_state: bool) -> None:
        """Takes another bandit's weights or state, and with them its arms."""
        codec, regression = self._codec, self._regression
        schema, count = None, None if isinstance(codec, CandidateCodec) else regression.saved_arms(saved)
        if isinstance(codec, TableCodec):
            is_own = np.asarray(saved[SCHEMA_KEY]).tobytes() == codec.schema.saved
            schema = None if is_own else LogSchema.from_saved(saved[SCHEMA_KEY])
            count = len((schema or codec.schema).ids)
        if count is not None:
            capacity = int(saved.get(CAPACITY_KEY, count))
            if not count <= capacity <= 2 * count + 64:
                raise CheckpointError(f"The saved bandit is damaged: it has {count} arms, and room for {capacity}.")
            if schema or (count, capacity) != (codec.action_space.n, codec.arm_set.capacity):
                self.resize(count, count_removed(saved), capacity, schema)
        self._write_variables(regression.variables_in(saved), is_state)
        codec.arm_set.set_state(saved)
        regression.set_weights(saved)
        if is_state:
            regression.set_state(saved)
