"""Turns the table that `Live.log` gives into what estimates take: a batch of single decisions, or episodes."""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from tfrl import nests
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.table_encoding import TableCodec
from tfrl.datasets.dataset import Dataset
from tfrl.datasets.table_columns import gathered_nest
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy
from tfrl.spaces.named import columns_of
from tfrl.storage.paths import locate
from tfrl.tables.decisions import (
    ACTION,
    ACTION_PROB,
    ID,
    LATE_REWARD,
    PENDING,
    REWARD,
    SLOT,
    TIME,
    name_in,
    refuse_late_rewards,
    settled,
)
from tfrl.tables.files import holds_tables
from tfrl.tables.table import Table

_OF_STEPS = ID, TIME, "episode", "step", ACTION_PROB, REWARD, LATE_REWARD, PENDING, "terminated"


def _is_live(log: Nest) -> bool:
    if isinstance(log, str | os.PathLike):
        is_file = bool(os.fspath(log)) and (place := locate(log)).is_file()  # A folder may be a data set's.
        return is_file and holds_tables(place) and PENDING in Table(log, "The log", [PENDING])
    return PENDING in (log if isinstance(log, Mapping) else getattr(log, "column_names", getattr(log, "columns", ())))


def _policy_of(target: object) -> Policy | None:
    policy = getattr(target, "policy", target)
    return policy if isinstance(policy, Policy) else None


def as_episodes(log: Nest, targets: Iterable[object]) -> Nest:
    """A live log of episodes as a `Dataset`, for the first policy among `targets`. Any other log stays as it is."""
    if not _is_live(log) or name_in(table := Table(log, "The log"), "terminated") not in table:
        return log
    policy = next(filter(None, map(_policy_of, targets)), None)
    own = {name: name_in(table, name) for name in (*_OF_STEPS, ACTION)}
    rest = [name for name in table.names if name not in own.values()]
    actions = [own[ACTION]] if own[ACTION] in table else [name for name in rest if str(name).startswith("action_")]
    named = [each.name for each in columns_of(policy.observation_space)] if policy else []
    features = (
        named
        or [name for name in rest if str(name).startswith("obs")]
        or [name for name in rest if name not in actions]
    )
    roles: Columns = {"episode": own["episode"], "time": own["step"], "terminated": own["terminated"]}
    return Dataset.from_table(
        log, features, actions, own[REWARD], action_space=policy.action_space if policy else None, **roles
    )


def as_batch(log: Nest, target: object) -> Nest:
    """The settled decisions of a live log, in the terms of `target`. Any other log is returned as it is."""
    if not _is_live(log):
        return log
    table, policy = Table(log, "The log"), _policy_of(target)
    refuse_late_rewards(table, name_in(table, REWARD))
    batch = _rows(settled(table), policy)
    features = policy.codec.schema.columns if policy and isinstance(policy.codec, TableCodec) else []
    if (slot := name_in(table, SLOT)) not in table or any(each.name == slot for each in features):
        return batch
    if not isinstance(policy, Bandit):
        raise DataError("The log holds slates, so the target must be a bandit.")
    return _as_slates(batch, table, policy)


def _rows(table: Table, policy: Policy | None) -> Columns:
    batch: Columns = {"rewards": table[name_in(table, REWARD)].numbers(may_be_missing=False)}
    if not np.isnan(probs := table[name_in(table, ACTION_PROB)].numbers()).all():
        batch["action_prob"] = probs
    if policy is not None and isinstance(policy.codec, TableCodec):
        arms, new = (schema := policy.codec.schema).arms_of(table[name_in(table, ACTION)], ACTION)
        return batch | {"obs": table, "actions": np.array([*schema.ids, *new], object)[arms]}
    if policy is not None and columns_of(policy.observation_space):
        batch["obs"] = policy.codec.check_obs(table)
    else:
        batch["obs"] = gathered_nest(table, "obs", policy.observation_space if policy else None)
    if (name := name_in(table, ACTION)) in table:
        return batch | {"actions": np.asarray(table[name].typed().plain())}
    return batch | {"actions": gathered_nest(table, ACTION, policy.action_space if policy else None)}


def _as_slates(batch: Columns, table: Table, bandit: Bandit) -> Columns:
    """Rows for slots as a row for each slate, since each slot's probability is given those before it."""
    slots = table[name_in(table, SLOT)].numbers(may_be_missing=False).astype(np.int64)
    _, firsts, slates = np.unique(table[name_in(table, ID)].categories()[0], return_index=True, return_inverse=True)
    codec, shape = bandit.codec, (len(firsts), slots.max() + 1)
    if slots.min() < 0 or slots.max() >= len(slots):
        raise DataError(f"{SLOT!r} must count each slate's slots from 0, but goes from {slots.min()} to {slots.max()}.")
    found = {"obs": nests.map_leaves(lambda leaf: leaf[firsts], codec.check_logged_obs(batch.pop("obs")))}
    for name, column in batch.items():
        found[name] = np.full(
            shape, codec.empty_slot if name == "actions" else 0, object if name == "actions" else float
        )
        found[name][slates, slots] = column
    return found
