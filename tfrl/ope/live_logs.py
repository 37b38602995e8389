"""Turns the table that `Live.log` gives into the batch that an estimate of single decisions takes."""

import os
from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.table_encoding import TableCodec
from tfrl.datasets.table_columns import gathered_nest
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy
from tfrl.spaces.named import columns_of
from tfrl.tables.decisions import ACTION, ACTION_PROB, ID, PENDING, REWARD, SLOT, name_in, settled
from tfrl.tables.table import Table


def as_batch(log: Nest, target: object) -> Nest:
    """The settled decisions of a live log, in the terms of `target`. Any other log is returned as it is."""
    is_table = (
        PENDING in log if isinstance(log, Mapping) else hasattr(log, "columns") or isinstance(log, str | os.PathLike)
    )
    if not is_table:
        return log
    if PENDING not in (table := Table(log, "The log")):
        return table if isinstance(log, str | os.PathLike) else log
    policy = getattr(target, "policy", target)
    policy = policy if isinstance(policy, Policy) else None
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
