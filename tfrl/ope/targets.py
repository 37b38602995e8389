"""Reads the target of an estimate, which may be a bandit, any discrete policy, or an array of probabilities."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.encoding import (
    ITEM_KEY,
    as_log,
    check_candidates,
    holds_slates,
    refuse_unknown_items,
    take_rows,
    with_full_mask,
)
from tfrl.bandits.table_encoding import CELLS, TableCodec
from tfrl.errors import DataError
from tfrl.exploration.base import Greedy, StochasticSampling
from tfrl.exploration.epsilon_greedy import EpsilonGreedy
from tfrl.models.distributions import ActionDistribution, uniform
from tfrl.nests import Nest
from tfrl.ope.cross_fitting import CrossFit
from tfrl.policy.policy import Policy
from tfrl.spaces.checks import as_array, refuse
from tfrl.spaces.masks import choices
from tfrl.tables.table import as_columns

_MAX_CATEGORIES = 64

_MAX_ACTIONS = 1024
_DRAWS = 256  # Samples for each row, of an exploration whose probabilities have no formula here.

# (some rows, the arms before them in their slates [n, j]) -> the target's probabilities [n, arms].
Probabilities = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass
class TargetView:
    """N logged rows, each one slot of a decision, with the target's probabilities for them."""

    columns: Mapping[str, Nest]  # `rewards`, and `action_prob` and `weights` if there are any. Unchecked.
    actions: np.ndarray  # [N], from 0. They may go beyond `arms`, to ids that the target lacks.
    arms: int
    context: np.ndarray  # [N, u]
    probabilities: Probabilities
    items: np.ndarray | None = None  # [N, K, d], or for a catalogue [K, d].
    mask: np.ndarray | None = None  # [N, K]
    is_filled: np.ndarray | None = None  # For whole slates, [decisions, k]: where the rows come from.
    draws_slates: bool = False
    # For a bandit that has learned the rows: `probabilities`, by a stand-in that lacks those which a bool [N] marks.
    without: Callable[[np.ndarray], Probabilities] | None = None
    knows_less: bool = False  # Whether the stand-ins also lack much else that the bandit has learned.


def view_of_target(target: Nest, batch: Nest, explore: bool, rng: np.random.Generator) -> TargetView:
    """Checks the log `batch` in the terms of `target`. `rng` samples an exploration that has no formula."""
    target = getattr(target, "policy", target)
    if isinstance(batch, Mapping) and "loss_mask" in batch and not np.all(batch["loss_mask"]):
        raise DataError("An estimate counts every row, so the batch cannot have a loss_mask. Leave those rows out.")
    if isinstance(target, Bandit):
        return _of_bandit(target, target.codec.as_batch(batch), explore, rng)
    batch = as_log(batch)
    if isinstance(target, Policy):
        return _of_policy(target, batch, explore, rng)
    if not explore:
        raise DataError("explore=False needs a policy. Probabilities are judged as they are given.")
    return _of_probabilities(target, batch)


def _of_bandit(policy: Bandit, batch: Mapping[str, Nest], explore: bool, rng: np.random.Generator) -> TargetView:
    codec, is_filled = policy.codec, None
    rows = {name: batch[name] for name in ("obs", "actions", "rewards", "action_prob", "weights") if name in batch}
    if holds_slates(rows):
        rows, is_filled = codec.slots_as_rows(rows)
    if isinstance(codec, TableCodec):
        obs = codec.check_logged_obs(rows["obs"])
        rows = codec.check_log(rows | {"obs": {CELLS: obs[CELLS]}})[0]
        if spaces.MASK_KEY in obs:
            known = rows["actions"] < codec.action_space.n
            refuse_unknown_items(rows["actions"][known], obs[spaces.MASK_KEY][known], 0)
    else:
        obs = (rows := codec.check_batch(rows))["obs"]
    context, items = _features(codec.encode_obs(obs), len(rows["rewards"]))
    arms = int(codec.action_space.n) if items is None else items.shape[1]
    if isinstance(codec, TableCodec) and codec.catalogue is not None:
        items = codec.catalogue.numpy()[:arms]

    def probabilities(bandit: Bandit) -> Probabilities:
        return lambda some, before: bandit.slot_probabilities(take_rows(obs, some), before, explore)

    actions = rows["actions"].astype(np.int64) - codec.start
    view = TargetView(rows, actions, arms, context, probabilities(policy), items, _mask(obs), is_filled, True)
    if share := policy.share_learned(rows):
        fit = CrossFit(policy, rows, share, rng)
        view.without, view.knows_less = lambda is_held: probabilities(fit.without(is_held)), fit.knows_less
    return view


def _of_policy(policy: Policy, batch: Mapping[str, Nest], explore: bool, rng: np.random.Generator) -> TargetView:
    """For a policy that is no bandit. Each row counts as the first step of an episode."""
    codec, joint = policy.codec, _JointActions(policy)
    rows = codec.check_batch({name: batch[name] for name in ("obs", "actions", "rewards")})
    obs, actions = rows["obs"], joint.numbers(codec.encode_actions(rows["actions"]))
    leaves = [np.reshape(leaf, (len(actions), -1)) for leaf in nests.flatten(codec.encode_obs(obs))]

    def probabilities(some: np.ndarray, _: np.ndarray) -> np.ndarray:
        return _policy_probabilities(policy, joint, take_rows(obs, some), explore, rng)

    mask = None
    if isinstance(policy.action_space, gym_spaces.Discrete) and (allowed := codec.encode_mask(obs)) is not None:
        refuse_unknown_items(rows["actions"], mask := allowed.numpy(), int(policy.action_space.start))
    return TargetView(batch, actions, joint.count, np.concatenate(leaves, 1), probabilities, mask=mask)


def _of_probabilities(target: Nest, batch: Mapping[str, Nest]) -> TargetView:
    obs = batch["obs"]
    count = len(check_column(batch["rewards"], "rewards", np.float64, None))
    actions = check_column(batch["actions"], "actions", np.int64, count)
    context, items = _features(obs, count)
    probs = as_array(target, "target", np.float64)
    if probs.ndim != 2 or len(probs) != count:
        raise DataError(f"target must be a policy or probabilities [{count}, K], but has shape {probs.shape}.")
    refuse(probs < 0, probs, "target", "a probability cannot be negative")
    totals = probs.sum(1)
    refuse(abs(totals - 1) > 1e-3, totals, "The sum of target", "each row's probabilities must add up to 1")
    if items is not None and items.shape[1] != probs.shape[1]:
        raise DataError(f"target has {probs.shape[1]} columns, but obs[{ITEM_KEY!r}] has {items.shape[1]} items.")
    mask = _mask(with_full_mask(obs, probs.shape[1]))
    mask = mask if mask is not None and mask.shape == probs.shape else None
    refuse_unknown_items(actions, np.ones(probs.shape, bool) if mask is None else mask, 0)
    return TargetView(batch, actions, probs.shape[1], context, lambda some, _: probs[some], items, mask)


def _mask(obs: Nest) -> np.ndarray | None:
    if not (isinstance(obs, Mapping) and spaces.MASK_KEY in obs):
        return None
    return obs[spaces.MASK_KEY].reshape(len(obs[spaces.MASK_KEY]), -1) > 0


def check_column(column: Nest, name: str, dtype: type, count: int | None) -> np.ndarray:
    """A column with one number for each of `count` rows, or of any number of rows if that is None."""
    array = as_array(column, name, dtype)
    if array.ndim != 1 or not len(array):
        raise DataError(f"{name} must hold one number for each row, but has shape {array.shape}.")
    return _with_rows(array, name, count or len(array))


def _with_rows(array: np.ndarray, name: str, count: int) -> np.ndarray:
    if array.shape[:1] != (count,):
        found = len(array) if array.ndim else "none"
        raise DataError(f"The batch's columns differ in their number of rows: rewards has {count}, {name} has {found}.")
    return array


def _features(obs: Nest, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the context [N, u], with small integer columns one-hot, and the items [N, K, d] if there are any."""
    obs, items = as_columns(obs, "obs"), None
    if isinstance(obs, Mapping):
        if ITEM_KEY in obs and len(obs[ITEM_KEY]) and np.ndim(np.array(next(iter(obs[ITEM_KEY])), object)) == 2:
            items = _with_rows(check_candidates(obs, "obs", 1, None)[0], f"obs[{ITEM_KEY!r}]", count)
        left_out = {spaces.MASK_KEY} if items is None else {spaces.MASK_KEY, ITEM_KEY}
        obs = {key: part for key, part in obs.items() if key not in left_out}
    parts = [np.zeros((count, 0))]
    # A list is a column of rows here, not a nest.
    layout = nests.traverse(lambda part: None if isinstance(part, Mapping | tuple) else 0, obs)
    for path, _ in nests.with_paths(layout):
        name = spaces.describe("obs", path)
        part = _with_rows(as_array(spaces.pick(obs, path), name), name, count)
        if part.ndim == 1 and part.dtype.kind in "iu" and len(kinds := np.unique(part)) <= _MAX_CATEGORIES:
            part = part[:, None] == kinds
        parts.append(part.reshape(count, -1))
    return np.concatenate(parts, 1, dtype=np.float64), items


class _JointActions:
    """Numbers all combinations of a policy's discrete choices, so that each counts as one arm."""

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
        if self.count > _MAX_ACTIONS and len(self._sizes) > 1:
            raise DataError(f"{self._space} has {self.count:,} combinations. An estimate takes {_MAX_ACTIONS:,}.")

    def numbers(self, actions: Nest) -> np.ndarray:
        """The numbers [B] of encoded actions."""
        parts = [np.reshape(leaf, (len(leaf), -1)) for leaf in nests.flatten(actions)]
        return np.ravel_multi_index(tuple(np.concatenate(parts, 1).T), self._sizes)

    def action(self, number: int, rows: int) -> Nest:
        """The encoded action that has this number, repeated for `rows` rows."""
        parts = np.split(
            np.tile(np.array(np.unravel_index(number, self._sizes), np.int32), (rows, 1)), self._ends[:-1], 1
        )
        pairs = zip(parts, self._leaves, strict=True)
        leaves = (part[:, 0] if isinstance(leaf, gym_spaces.Discrete) else part for part, leaf in pairs)
        return spaces.pack(self._space, map(tf.constant, leaves))


def _policy_probabilities(
    policy: Policy, joint: _JointActions, obs: Nest, explore: bool, rng: np.random.Generator
) -> np.ndarray:
    """The probabilities [B, joint actions] for checked `obs`. The policy's random state does not move."""
    actor = policy.parts.actor
    obs, state = nests.map_leaves(tf.constant, actor.checked(obs, None))
    dist, rows = actor.distribution(obs, state, explore), len(nests.flatten(obs)[0])

    def of(dist: ActionDistribution) -> np.ndarray:
        logps = [dist.logp(joint.action(number, rows)) for number in range(joint.count)]
        return np.exp(np.stack(logps, 1), dtype=np.float64)

    def one_hot(actions: Nest) -> np.ndarray:
        return (joint.numbers(actions)[:, None] == np.arange(joint.count)).astype(np.float64)

    exploration = getattr(policy.exploration, "sub_exploration", policy.exploration)
    method, random = type(exploration).explore, uniform(policy.action_space, rows, dist.mask)
    if explore and policy.timestep < policy.exploration.random_timesteps:
        return of(random)
    if not explore or method is Greedy.explore:
        return one_hot(dist.mode())
    if method is StochasticSampling.explore:
        return of(dist)
    if method is EpsilonGreedy.explore:
        epsilon = float(exploration.epsilon)  # type: ignore[union-attr]
        return (1 - epsilon) * one_hot(dist.mode()) + epsilon * of(random)
    # Frequencies are unbiased, and so is an estimate that is linear in them.
    noise = actor.initial_carry(rows)[1]
    draws = (
        exploration.explore(dist, noise, tf.constant(seed))
        for seed in rng.integers(2**31, size=(_DRAWS, 2), dtype=np.int32)
    )
    return np.divide(sum(one_hot(draw.actions) for draw in draws), _DRAWS)
