"""The policy that is judged, whatever form it comes in, with the logged rows in its terms."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium.spaces import Discrete

from tfrl import nests, spaces
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.encoding import (
    ITEM_KEY,
    as_columns,
    as_log,
    check_candidates,
    holds_slates,
    refuse_unknown_items,
    with_full_mask,
)
from tfrl.bandits.table_encoding import CELLS, TableCodec
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.ope import any_policy
from tfrl.policy.policy import Policy
from tfrl.spaces.checks import as_array, refuse

_MOST_CATEGORIES = 64


@dataclasses.dataclass
class Judged:
    """N logged rows, each one slot of a decision, and a target's view of them."""

    columns: Mapping[str, Nest]  # `rewards`, and `action_prob` and `weights` if there are any. Unchecked.
    actions: np.ndarray  # [N], from 0. They may go beyond `arms`, to ids that the target lacks.
    arms: int
    context: np.ndarray  # [N, u]
    # (some rows, the arms before them in their slates [n, j]) -> the target's probabilities [n, arms].
    probabilities: Callable[[np.ndarray, np.ndarray], np.ndarray]
    items: np.ndarray | None = None  # [N, K, d], or for a catalogue [K, d].
    mask: np.ndarray | None = None  # [N, K]
    is_filled: np.ndarray | None = None  # For whole slates, [decisions, k]: where the rows come from.
    draws_slates: bool = False
    was_learned: bool = False


def judge(target: Nest, batch: Nest, explore: bool, rng: np.random.Generator) -> Judged:
    target = getattr(target, "policy", target)
    if isinstance(batch, Mapping) and "loss_mask" in batch and not np.all(batch["loss_mask"]):
        raise DataError("An estimate counts every row, so the batch cannot have a loss_mask. Leave those rows out.")
    if isinstance(target, Bandit):
        return _of_bandit(target, target.codec.as_batch(batch), explore)
    batch = as_log(batch)
    if isinstance(target, Policy) and not hasattr(target, "action_probabilities"):
        return _of_policy(target, batch, explore, rng)
    if not explore:
        raise DataError("explore=False needs a policy. Probabilities are judged as they are given.")
    return _of_probabilities(target, batch)


def _of_bandit(policy: Bandit, batch: Mapping[str, Nest], explore: bool) -> Judged:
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
        items = codec.catalogue.numpy()
    is_overridden = explore and type(policy).action_probabilities is not Bandit.action_probabilities

    def probabilities(some: np.ndarray, before: np.ndarray) -> np.ndarray:
        part = nests.map_leaves(lambda leaf: leaf[some], obs)
        if is_overridden and not before.shape[1]:
            return policy.action_probabilities(part)
        return policy.slot_probabilities(part, before, explore)

    actions = rows["actions"].astype(np.int64) - codec.start
    was_learned = policy.has_learned_rows(rows)
    return Judged(rows, actions, arms, context, probabilities, items, _mask(obs), is_filled, True, was_learned)


def _of_policy(policy: Policy, batch: Mapping[str, Nest], explore: bool, rng: np.random.Generator) -> Judged:
    codec, joint = policy.codec, any_policy.JointActions(policy)
    rows = codec.check_batch({name: batch[name] for name in ("obs", "actions", "rewards")})
    obs, actions = rows["obs"], joint.numbers(codec.encode_actions(rows["actions"]))
    leaves = [np.reshape(leaf, (len(actions), -1)) for leaf in nests.flatten(codec.encode_obs(obs))]

    def probabilities(some: np.ndarray, _: np.ndarray) -> np.ndarray:
        return any_policy.probabilities(policy, nests.map_leaves(lambda leaf: leaf[some], obs), explore, rng)

    mask = None
    if isinstance(policy.action_space, Discrete) and (allowed := codec.encode_mask(obs)) is not None:
        refuse_unknown_items(rows["actions"], mask := allowed.numpy(), int(policy.action_space.start))
    return Judged(batch, actions, joint.count, np.concatenate(leaves, 1), probabilities, mask=mask)


def _of_probabilities(target: Nest, batch: Mapping[str, Nest]) -> Judged:
    obs, start = batch["obs"], 0
    count = len(one_each(batch["rewards"], "rewards", np.float64, None))
    actions = one_each(batch["actions"], "actions", np.int64, count)
    if hasattr(target, "action_probabilities"):
        if hasattr(target, "codec"):
            obs, start = target.codec.check_obs(obs), int(target.action_space.start)
        target, obs = (
            target.action_probabilities(obs),
            target.codec.encode_obs(obs) if hasattr(target, "codec") else obs,
        )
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
    refuse_unknown_items(actions, np.ones(probs.shape, bool) if mask is None else mask, start)
    return Judged(batch, actions - start, probs.shape[1], context, lambda some, _: probs[some], items, mask)


def _mask(obs: Nest) -> np.ndarray | None:
    if not (isinstance(obs, Mapping) and spaces.MASK_KEY in obs):
        return None
    return obs[spaces.MASK_KEY].reshape(len(obs[spaces.MASK_KEY]), -1) > 0


def one_each(column: Nest, name: str, dtype: type, count: int | None) -> np.ndarray:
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
        if part.ndim == 1 and part.dtype.kind in "iu" and len(kinds := np.unique(part)) <= _MOST_CATEGORIES:
            part = part[:, None] == kinds
        parts.append(part.reshape(count, -1))
    return np.concatenate(parts, 1, dtype=np.float64), items
