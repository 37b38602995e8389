"""Reads a table of decisions that were made elsewhere, as by an export."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfrl import nests, spaces
from tfrl.bandits.table_encoding import TableCodec
from tfrl.datasets.episodes import refuse_reversed_time
from tfrl.datasets.table_columns import gathered_nest
from tfrl.errors import DataError
from tfrl.live.arguments import checked_id, is_several
from tfrl.live.journal import Id
from tfrl.live.serving import Request, Server
from tfrl.nests import Nest
from tfrl.spaces.named import ColumnName, plain_names
from tfrl.tables.column import Column
from tfrl.tables.decisions import ACTION, ACTION_PROB, ID, SLOT, own_name
from tfrl.tables.table import Table
from tfrl.tables.times import read_times


class Made(NamedTuple):
    """A decision that was made elsewhere. Its action, its probability and its episode have yet to be checked."""

    request: Request
    action: Nest
    action_prob: Nest
    episode: Nest
    id: Id | None


def is_batch(server: Server, obs: Nest, action: Nest) -> bool:
    """Whether these arguments of `Live.record` are those of several decisions."""
    if action is None or isinstance(obs, str | os.PathLike) or hasattr(obs, "columns"):
        return True
    if isinstance(obs, list) and obs and isinstance(obs[0], Mapping | os.PathLike | str):
        return True
    if server.columns and isinstance(obs, Mapping):
        return all(map(is_several, obs.values()))
    path, leaf = next(spaces.leaves(server.copy.observation_space))
    try:
        return np.array(spaces.pick(obs, path), object).ndim > len(leaf.shape or ())
    except (LookupError, TypeError):
        return isinstance(obs, Mapping) and isinstance(action, str)


class RecordedTable:
    """Several decisions. Each of their parts is a column of a table, or is given apart with a value for each row.

    Args:
        server: Checks the observations.
        obs: A table, or a batch of observations.
        action: The argument of `Live.record`.
    """

    def __init__(self, server: Server, obs: Nest, action: Nest) -> None:
        self._server, self._features = server, {each.name for each in server.columns}
        schema = codec.schema if isinstance(codec := server.copy.codec, TableCodec) else None
        self._action, self._propensity = schema.action if schema else None, schema.propensity if schema else None
        has_actions = action is None or isinstance(action, str)
        self._table = table = (
            Table(obs, "The table") if has_actions or server.columns or hasattr(obs, "columns") else None
        )
        if table is not None and server.columns:
            for key, spec in zip(plain_names(str(each.name) for each in server.columns), server.columns, strict=True):
                if spec.name not in table and f"obs_{key}" in table:  # As the export's input is called.
                    table.add_alias(spec.name, f"obs_{key}")
            obs = table
        elif table is not None and (has_actions or self._has_any("obs")):
            obs = gathered_nest(table, "obs", server.copy.observation_space)
        self._requests = server.requests(obs)
        self._actions = self._rows(ACTION, self._logged_actions(action) if has_actions else action)

    def read(self, action_prob: Nest, episode: Nest, id: Nest, time: Nest) -> tuple[list[Made], np.ndarray]:
        """Gives the decisions, and the order in which they were made. The arguments are those of `Live.record`."""
        probs = self._rows(ACTION_PROB, self._found(action_prob, self._propensity, ACTION_PROB))
        probs = [None if isinstance(each, float) and np.isnan(each) else each for each in probs]
        given_ids = self._found(id, ID)
        ids = [None if given_ids is None else checked_id(each, "id") for each in self._rows(ID, given_ids)]
        episodes = self._rows("episode", self._found(episode, "episode"))
        made = list(map(Made, self._requests, self._actions, probs, episodes, ids))
        if not self._server.has_episodes:
            return made, np.arange(len(made))
        return made, self._order(made, self._found(time, "step", "time"))

    def _has_any(self, stem: str) -> bool:
        names = self._table.names if self._table else []
        return any(str(name).startswith(stem) for name in names if name != ACTION_PROB)

    def _found(self, given: Nest, *usual: ColumnName | None) -> Nest:
        """An argument's values or its column. If it is None, the first of the `usual` columns that there is."""
        if self._table is None or not (given is None or isinstance(given, str)):
            return given
        names = [own_name(name, self._features) if isinstance(name, str) else name for name in usual]
        name = next((each for each in names if each in self._table), None) if given is None else given
        if name is None:
            return None
        return self._table.arrays(name) if self._table.holds_arrays(name) else self._table[name]

    def _logged_actions(self, name: str | None) -> Nest:
        assert self._table is not None
        if not self._server.has_episodes and own_name(SLOT, self._features) in self._table:
            raise DataError("record takes a slate as a list in one row, not as a row for each slot.")
        if (found := self._found(name, self._action, ACTION, "actions")) is not None:
            return found
        for stem in filter(self._has_any, ("actions_", "action_")):
            return gathered_nest(self._table, stem[:-1], self._server.copy.action_space)
        raise DataError(f"The table has no column {ACTION!r}. Name the one that has the actions, as action=.")

    def _rows(self, name: str, values: Nest) -> list[Nest]:
        count = len(self._requests)
        if values is None:
            return [None] * count
        if isinstance(values, Column):
            names_things = name in (ID, "episode") or (name == ACTION and not self._server.has_episodes)
            values = (values.typed_as_ids() if names_things else values.typed()).plain().to_pylist()
        elif name == ACTION and isinstance(values, Mapping | tuple) and self._server.has_episodes:
            parts = self._server.copy.codec.check_actions(values, name)
            rows = range(len(nests.flatten(parts)[0]))
            values = [nests.map_leaves(lambda leaf, row=row: leaf[row], parts) for row in rows]
        if not is_several(values) or len(values) != count:
            raise DataError(f"{name} must name a column, or have a value for each of {count} rows, not {values!r:.60}.")
        return list(values.numpy() if hasattr(values, "numpy") else values)

    def _order(self, made: list[Made], time: Nest) -> np.ndarray:
        """Without a `time`, each episode's rows must be in order already."""
        codes = np.unique([repr(checked_id(each.episode, "episode")) for each in made], return_inverse=True)[1]
        times = np.arange(len(made)) if time is None else read_times(Column.of(time, "time"))
        if len(times) != len(made):
            raise DataError(f"time has {len(times)} values, but there are {len(made)} decisions.")
        order = np.lexsort([times, codes])
        inner = np.flatnonzero(np.diff(codes[order]) == 0)
        for first, second in zip(order[inner].tolist(), order[inner + 1].tolist(), strict=True):
            if times[first] == times[second] and (made[first].id is None or made[first].id != made[second].id):
                raise DataError(f"Rows {first} and {second} have the same episode and time, so their order is unknown.")
        if time is None and self._table is not None:
            refuse_reversed_time(self._table, self._table.names, order[inner], order[inner + 1])
        return order
