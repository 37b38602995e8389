"""The probabilities of a policy that is no bandit, and so does not state them. Each row is an episode's first step."""

import itertools
import math

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.errors import DataError
from tfrl.exploration.base import Greedy, StochasticSampling
from tfrl.exploration.epsilon_greedy import EpsilonGreedy
from tfrl.models.distributions import ActionDistribution, uniform
from tfrl.nests import Nest
from tfrl.policy.policy import Policy
from tfrl.spaces.masks import choices

_MOST_ACTIONS = 1024
_DRAWS = 256  # For each row, of an exploration whose probabilities have no formula here.


class JointActions:
    """Numbers all the actions of a space of discrete choices."""

    def __init__(self, policy: Policy) -> None:
        self._space, self._leaves = policy.action_space, [leaf for _, leaf in policy.codec.action_leaves]
        if not policy.codec.is_discrete:
            raise DataError(f"An estimate needs discrete actions, and {type(policy).__name__} has {self._space}.")
        by_leaf = [
            [2] * len(n) if isinstance(leaf, gym_spaces.MultiBinary) else n
            for leaf in self._leaves
            for n in [choices(leaf)]
        ]
        self._sizes, self._ends = list(itertools.chain(*by_leaf)), np.cumsum(list(map(len, by_leaf)))
        self.count = math.prod(self._sizes)
        if self.count > _MOST_ACTIONS and len(self._sizes) > 1:
            raise DataError(f"{self._space} has {self.count:,} combinations. An estimate takes {_MOST_ACTIONS:,}.")

    def numbers(self, actions: Nest) -> np.ndarray:
        """[B], of actions in a network's terms."""
        parts = [np.reshape(leaf, (len(leaf), -1)) for leaf in nests.flatten(actions)]
        return np.ravel_multi_index(tuple(np.concatenate(parts, 1).T), self._sizes)

    def action(self, number: int, rows: int) -> Nest:
        parts = np.split(
            np.tile(np.array(np.unravel_index(number, self._sizes), np.int32), (rows, 1)), self._ends[:-1], 1
        )
        pairs = zip(parts, self._leaves, strict=True)
        leaves = (part[:, 0] if isinstance(leaf, gym_spaces.Discrete) else part for part, leaf in pairs)
        return spaces.pack(self._space, map(tf.constant, leaves))


def probabilities(policy: Policy, obs: Nest, explore: bool, rng: np.random.Generator) -> np.ndarray:
    """[B, joint actions], for checked observations. The policy's own random state does not move."""
    actor, joint = policy.parts.actor, JointActions(policy)
    obs, state = nests.map_leaves(tf.constant, actor.checked(obs, None))
    dist, rows = actor.distribution(obs, state, explore), len(nests.flatten(obs)[0])

    def of(dist: ActionDistribution) -> np.ndarray:
        logps = [dist.logp(joint.action(number, rows)) for number in range(joint.count)]
        return np.exp(np.stack(logps, 1), dtype=np.float64)

    def one_hot(actions: Nest) -> np.ndarray:
        return (joint.numbers(actions)[:, None] == np.arange(joint.count)).astype(np.float64)

    exploration = getattr(policy.exploration, "sub_exploration", policy.exploration)
    way, random = type(exploration).explore, uniform(policy.action_space, rows, dist.mask)
    if explore and policy.timestep < policy.exploration.random_timesteps:
        return of(random)
    if not explore or way is Greedy.explore:
        return one_hot(dist.mode())
    if way is StochasticSampling.explore:
        return of(dist)
    if way is EpsilonGreedy.explore:
        epsilon = float(exploration.epsilon)  # type: ignore[union-attr]
        return (1 - epsilon) * one_hot(dist.mode()) + epsilon * of(random)
    # Frequencies are unbiased, and so is an estimate that is linear in them.
    noise = actor.initial_carry(rows)[1]
    draws = (
        exploration.explore(dist, noise, tf.constant(seed))
        for seed in rng.integers(2**31, size=(_DRAWS, 2), dtype=np.int32)
    )
    return np.divide(sum(one_hot(draw.actions) for draw in draws), _DRAWS)
