"""The journal as a table: a row for each decision, or for each filled slot of a slate."""

import collections
import json
import math
from collections.abc import Iterable
from typing import cast

import numpy as np

from tfrl import nests
from tfrl.bandits.table_encoding import CELLS, TableCodec
from tfrl.live import layouts
from tfrl.live.collectors import by_slot, reward_of
from tfrl.live.journal import Ending, Entry, Journal
from tfrl.live.serving import Server
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.named import ColumnName
from tfrl.tables.decisions import ACTION, ACTION_PROB, ID, LATE_REWARD, PENDING, REWARD, SLOT, TIME, own_name
from tfrl.tables.observations import by_name

_ENTRIES_AT_ONCE = 4096
_MOST_COLUMNS = 512  # A larger array lies whole in each cell.


def log_columns(journal: Journal, server: Server, since: float, now: float) -> dict[ColumnName, Nest]:
    """The columns of `Live.log`, for the decisions from `since` on, as they stand at `now`."""
    fields, parts = collections.defaultdict[str, list[Nest]](list), list[Columns]()
    costs = {f"cost_{name}": name for name in server.copy.config.get("constraints") or ()}
    for entries in journal.entries(since, _ENTRIES_AT_ONCE):
        arrays = journal.unpacked([entry.arrays for entry in entries])
        parts.append({name: arrays[name] for name in arrays.keys() & {"obs", "actions", "action_prob"}})
        for entry in entries:
            for name, value in _fields_of(entry, now, journal.default_reward).items():
                fields[name].append(value)
            for column, name in costs.items():
                fields[column].append(entry.cost(name, math.nan if fields[PENDING][-1] else 0.0))
    if not parts:
        of_episodes = ("episode", "step", "terminated") if server.has_episodes else ()
        names = ID, TIME, ACTION, ACTION_PROB, REWARD, LATE_REWARD, PENDING, *of_episodes, *costs
        return {name: [] for name in (*names, *(each.name for each in server.columns))}
    arrays = layouts.concatenated(parts)
    own, theirs = (_of_steps if server.has_episodes else _of_choices)(server, fields, arrays)
    own |= {column: fields[column] for column in costs}
    return {own_name(name, theirs): column for name, column in own.items()} | theirs


def _fields_of(entry: Entry, now: float, default_reward: float) -> Columns:
    is_waiting = not entry.is_queued and entry.deadline is not None and entry.deadline > now
    is_overdue = entry.reward is None and entry.deadline is not None and not is_waiting
    reward, given = reward_of(default_reward if is_overdue else entry.reward), json.loads(entry.given or "{}")
    found: Columns = {ID: entry.id, TIME: entry.time, REWARD: reward, LATE_REWARD: reward_of(entry.late_reward)}
    found |= {PENDING: is_waiting or (entry.reward is None and not is_overdue)}
    found |= {"name": entry.episode_name, "episode": entry.episode, "step": entry.step, "ending": entry.ending}
    return found | {"categories": given.get("categories"), ACTION: given.get("action")}


def _of_steps(server: Server, fields: Columns, arrays: Columns) -> tuple[Columns, dict[ColumnName, Nest]]:
    """(the log's own columns, those of the observations)."""
    codec = server.copy.codec
    own = {ID: _ids(fields[ID]), TIME: fields[TIME], "episode": _episodes(fields), "step": fields["step"]}
    actions = codec.ids_of(arrays["actions"])
    own |= {ACTION: actions[:, 0]} if codec.action_space.shape == (1,) else _spread(ACTION, actions)
    own |= {ACTION_PROB: arrays["action_prob"]} | {name: fields[name] for name in (REWARD, LATE_REWARD, PENDING)}
    own["terminated"] = np.array(fields["ending"]) == Ending.TERMINATED
    if not server.columns:
        return own, dict(_spread("obs", arrays["obs"]).items())
    return own, _with_categories(server, by_name(codec.observation_space, arrays["obs"]), fields["categories"])


def _of_choices(server: Server, fields: Columns, arrays: Columns) -> tuple[Columns, dict[ColumnName, Nest]]:
    decisions, slots = np.nonzero(arrays["action_prob"] != 0)
    own: Columns = {ID: _ids(fields[ID])[decisions], TIME: np.array(fields[TIME])[decisions]}
    own |= {SLOT: slots} if any(isinstance(each, list) for each in fields[ACTION]) else {}
    own |= {ACTION: by_slot(fields[ACTION], decisions, slots), ACTION_PROB: arrays["action_prob"][decisions, slots]}
    own |= {name: by_slot(fields[name], decisions, slots) for name in (REWARD, LATE_REWARD, PENDING)}
    obs, codec = nests.map_leaves(lambda leaf: leaf[decisions], arrays["obs"]), server.copy.codec
    if not isinstance(codec, TableCodec):
        return own, dict(_spread("obs", obs).items())
    schema, cells = codec.schema, zip(server.columns, obs[CELLS].T, strict=True)
    numbers = {
        spec.name: each > 0 if spec.dtype == "bool" and not np.isnan(each).any() else each for spec, each in cells
    }
    theirs = _with_categories(server, numbers, [fields["categories"][row] for row in decisions])
    if (given := obs[MASK_KEY]).size:  # A row that was given no mask allows all arms.
        mask = np.pad(given, [(0, 0), (0, len(schema.ids) - given.shape[1])])
        theirs[MASK_KEY] = list(mask | ~mask.any(1, keepdims=True))
    for ours, name in ((ACTION, schema.action), (REWARD, schema.reward), (ACTION_PROB, schema.propensity)):
        if name not in (None, ours):
            theirs[cast(ColumnName, name)] = own[ours]
    return own, theirs


def _with_categories(server: Server, columns: dict[ColumnName, Nest], given: list[Nest]) -> dict[ColumnName, Nest]:
    """`columns` with each category as it was given, since the policy takes all that it does not know for one."""
    for place, spec in enumerate(each for each in server.columns if each.vocabulary is not None):
        pairs = zip(columns[spec.name].tolist(), given, strict=True)
        columns[spec.name] = [known if row is None else row[place] for known, row in pairs]
    return columns


def _spread(name: str, nest: Nest) -> Columns:
    """Arrays [N, ...] under the names that `Dataset` knows: `obs_0`, `obs_speed`, `obs_place_1`."""
    columns: Columns = {}
    for path, leaf in nests.with_paths(nest):
        stem = "_".join(map(str, (name, *path)))
        if leaf.ndim == 2 and leaf.shape[1] <= _MOST_COLUMNS and MASK_KEY not in path:
            columns |= {f"{stem}_{index}": column for index, column in enumerate(leaf.T)}
        else:
            columns[stem] = leaf if leaf.ndim == 1 else list(leaf)
    return columns


def _ids(values: Iterable[object]) -> np.ndarray:
    ids = np.array(list(values), object)
    return ids.astype(np.int64) if all(type(each) is int for each in ids) else ids


def _episodes(fields: Columns) -> np.ndarray:
    """Each row's episode by its name. So that no two are joined, a name gets a number when it comes again.

    So it does after a gap, where steps have been pruned.
    """
    counts, latest, labels = collections.Counter[str](), dict[int, tuple[int, object]](), []
    for episode, step, name in zip(fields["episode"], fields["step"], fields["name"], strict=True):
        before, label = latest.get(episode, (step, None))
        if before != step - 1:
            label = name
            while counts[str(label)]:
                counts[str(name)] += 1
                label = f"{name} #{counts[str(name)]}"
            counts[str(label)] = 1
        latest[episode] = step, label
        labels.append(label)
    return _ids(labels if all(type(each) is int for each in labels) else map(str, labels))
