"""What a policy would do at each row of a log, beside what was done, as the inputs of a network."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec import leaf_codecs
from tfrl.codec.codec import Codec
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.datasets.preprocessing import rows_at_once, runs_of, states_before
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.policy.policy import Policy
from tfrl.spaces.named import NamedBox
from tfrl.tables.observations import by_name

Rule: TypeAlias = Callable[[Nest], Nest]  # From a batch of observations to actions.
# (observations, recurrent states) -> (checked actions, the next states)
_Act: TypeAlias = Callable[[Nest, list[np.ndarray]], tuple[Nest, list[np.ndarray]]]

_DRAWS = 4  # Of a random policy's action, at each row.
_FIRST_DRAWS = 2000  # At first states, over all episodes: nothing else averages their noise away.


@dataclasses.dataclass(frozen=True)
class Choices:
    """Encoded actions. Each ends with the policy's recurrent state, if it has one."""

    logged: np.ndarray  # [N, F]
    next: np.ndarray  # [draws, N, F]: the policy's, at each row's next observation.
    first: np.ndarray  # [draws, E, F]: the policy's, at each episode's first.
    is_usable: np.ndarray  # [N]: whether a row terminates, or what follows it is known.


def of_logging_policy(codec: Codec, steps: LoggedSteps) -> Choices:
    """For whatever made the log: its next action is that of the next row."""
    logged = _as_inputs(codec, steps, steps.columns["actions"], [])
    is_usable = steps.columns["terminateds"] | steps.is_contiguous
    return Choices(logged, np.roll(logged, -1, 0)[None], logged[None, steps.starts], is_usable)


def of_policy(policy: Policy, steps: LoggedSteps, explore: bool) -> Choices:
    def act(obs: Nest, states: list[np.ndarray]) -> tuple[Nest, list[np.ndarray]]:
        actions, after, _ = policy.compute_actions(obs, states, explore=explore)
        return policy.codec.check_actions(actions), after  # They may be a table's ids.

    obs = take(steps.observations, np.arange(len(steps)))
    before = states_before(policy, obs, steps.starts, steps.lengths) if policy.is_recurrent else []
    return _choices(act, policy.codec, steps, before, explore)


def called(rule: Rule, obs: Nest) -> Nest:
    """What a user's function gives for a batch. One that was written for a single row fails in NumPy's words."""
    try:
        return rule(obs)
    except (TypeError, ValueError) as error:
        error.add_note("A function gets many observations at once, as arrays. For an if, use np.where.")
        raise


def of_rule(rule: Rule, codec: Codec, steps: LoggedSteps) -> Choices:
    """A function is taken to draw random numbers if two calls differ."""

    def act(obs: Nest, states: list[np.ndarray]) -> tuple[Nest, list[np.ndarray]]:
        actions, count = called(rule, by_name(codec.observation_space, obs)), len(nests.flatten(obs)[0])
        if isinstance(codec.action_space, NamedBox):
            actions = _in_order(actions, codec.action_space.names)
        if codec.action_space.shape == (1,) and np.shape(actions) == (count,):
            actions = np.asarray(actions)[:, None]
        actions = codec.check_draws(actions, "The function's actions", 1)
        if (found := len(nests.flatten(actions)[0])) != count:
            raise DataError(f"The function must give an action for each of {count:,} observations, not {found:,}.")
        return actions, []

    some = next(runs_of(len(steps), rows_at_once(steps)))
    first, second = (_as_inputs(codec, steps, *act(take(steps.observations, some), [])) for _ in range(2))
    return _choices(act, codec, steps, [], not np.array_equal(first, second))


def _in_order(actions: Nest, names: list[str]) -> Nest:
    """A table or a dict that has the columns `names` as an array [B, K]. Anything else goes by position."""
    labels = actions if isinstance(actions, Mapping) else getattr(actions, "columns", ())
    by_text = {str(label): label for label in labels}
    return np.stack([actions[by_text[name]] for name in names], 1) if by_text.keys() >= set(names) else actions


def _choices(act: _Act, codec: Codec, steps: LoggedSteps, before: list[np.ndarray], is_random: bool) -> Choices:
    def acted(obs: Nest, states: list[np.ndarray]) -> tuple[Nest, list[np.ndarray]]:
        runs = runs_of(len(nests.flatten(obs)[0]), rows_at_once(steps))
        return joined([act(take(obs, run), take(states, run)) for run in runs])

    def drawn(obs: Nest, states: list[np.ndarray], draws: int) -> np.ndarray:
        return np.stack([_as_inputs(codec, steps, *acted(obs, states)) for _ in range(draws if is_random else 1)])

    index = np.arange(len(steps))
    obs, new_obs = take(steps.observations, index), steps.new_obs(index)
    after = acted(obs, before)[1] if before else []
    if codec.mask is not None:  # A final observation may allow nothing, and no policy acts on that.
        is_stuck = steps.columns["terminateds"] | ~codec.mask.allowed(new_obs[spaces.MASK_KEY]).any(1)
        for theirs, own in zip(*(nests.flatten(each[spaces.MASK_KEY]) for each in (new_obs, obs)), strict=True):
            theirs[is_stuck] = own[is_stuck]
    draws = int(np.clip(_FIRST_DRAWS // len(steps.starts), _DRAWS, 64))
    first = drawn(take(obs, steps.starts), take(before, steps.starts), draws)
    logged = _as_inputs(codec, steps, steps.columns["actions"], after)
    return Choices(logged, drawn(new_obs, after, _DRAWS), first, steps.is_usable)


def _as_inputs(codec: Codec, steps: LoggedSteps, actions: Nest, states: list[np.ndarray]) -> np.ndarray:
    """[B, F]: discrete actions one-hot, and amounts in the standard deviations of the logged ones."""
    parts = []
    for path, leaf in codec.action_leaves:
        own, logged = spaces.pick(actions, path), spaces.pick(steps.columns["actions"], path)
        if isinstance(leaf, gym_spaces.Box):
            mean, spread = logged.mean(0, float), logged.std(0, float)
            parts.append((own - mean) / np.where(spread > 0, spread, np.where(mean != 0, abs(mean), 1)))
        else:
            parts.append(leaf_codecs.encode_observation(leaf, tf.constant(own, leaf.dtype)).numpy())
    return np.concatenate([part.reshape(len(part), -1) for part in (*parts, *states)], 1, dtype=np.float32)
