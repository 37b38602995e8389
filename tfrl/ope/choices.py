"""What a policy would do at each row of a log, beside what was done."""

import dataclasses

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec import leaf_codecs
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.datasets.preprocessing import rows_at_once, runs_of, states_before
from tfrl.nests import Nest
from tfrl.policy.policy import Policy

_DRAWS = 4  # Of an exploring policy's action, at each row.
_FIRST_DRAWS = 2000  # At first states, over all episodes: nothing else averages their noise away.


@dataclasses.dataclass(frozen=True)
class Choices:
    """Actions as a network's inputs, each followed by the policy's recurrent state, on which its future depends."""

    logged: np.ndarray  # [N, F]
    next: np.ndarray  # [draws, N, F]: the policy's, at each row's next observation.
    first: np.ndarray  # [draws, E, F]: and at each episode's first.


def choices_of(policy: Policy, steps: LoggedSteps, explore: bool) -> Choices:
    def act(obs: Nest, states: list[np.ndarray], explore: bool) -> tuple[Nest, list[np.ndarray]]:
        runs = runs_of(len(nests.flatten(obs)[0]), rows_at_once(steps))
        return joined([policy.compute_actions(take(obs, run), take(states, run), explore=explore)[:2] for run in runs])

    def drawn(obs: Nest, states: list[np.ndarray], draws: int) -> np.ndarray:
        return np.stack([_as_inputs(policy, *act(obs, states, explore)) for _ in range(draws if explore else 1)])

    index = np.arange(len(steps))
    obs, new_obs, before, after = take(steps.observations, index), steps.new_obs(index), [], []
    if policy.is_recurrent:
        before = states_before(policy, obs, steps.starts, steps.lengths)
        after = act(obs, before, False)[1]
    if (mask := policy.codec.mask) is not None:  # A final observation may allow nothing, and no policy acts on that.
        is_stuck = steps.columns["terminateds"] | ~mask.allowed(new_obs[spaces.MASK_KEY]).any(1)
        for theirs, own in zip(*(nests.flatten(each[spaces.MASK_KEY]) for each in (new_obs, obs)), strict=True):
            theirs[is_stuck] = own[is_stuck]
    draws = int(np.clip(_FIRST_DRAWS // len(steps.starts), _DRAWS, 64))
    first = drawn(take(obs, steps.starts), take(before, steps.starts), draws)
    return Choices(_as_inputs(policy, steps.columns["actions"], after), drawn(new_obs, after, _DRAWS), first)


def _as_inputs(policy: Policy, actions: Nest, states: list[np.ndarray]) -> np.ndarray:
    parts = []
    for path, leaf in policy.codec.action_leaves:
        encode = leaf_codecs.encode_action if isinstance(leaf, gym_spaces.Box) else leaf_codecs.encode_observation
        parts.append(encode(leaf, tf.constant(spaces.pick(actions, path), leaf.dtype)).numpy())
    return np.concatenate([part.reshape(len(part), -1) for part in (*parts, *states)], 1, dtype=np.float32)
