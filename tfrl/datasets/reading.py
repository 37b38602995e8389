"""From what a user gives `Dataset` to checked rows, and from those to the same rows in other spaces."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.data.costs import COSTS
from tfrl.data.sample_batch import SampleBatch
from tfrl.datasets import episodes, trajectories
from tfrl.datasets.action_ranges import refitted, stray_rows
from tfrl.datasets.guessing import infer_spaces
from tfrl.datasets.logged_steps import LoggedSteps
from tfrl.datasets.stream import DatasetStream, extremes, known_columns
from tfrl.datasets.table_columns import gathered_columns
from tfrl.datasets.validation import EPISODE_ID, KNOWN_COLUMNS, ColumnValidator, Spaces, check_names, id_column
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.spaces.named import columns_of, table_space
from tfrl.tables.features import Cells
from tfrl.tables.observations import by_name, from_cells, holds_indices, with_ids
from tfrl.tables.table import Table


class ValidatedData(NamedTuple):
    """Rows that have been checked against their spaces."""

    rows: LoggedSteps | DatasetStream
    stated: Spaces
    guessed: list[str]  # The names of the spaces that nobody stated.


def read(rows: Nest, observation_space: Space | None, action_space: Space | None) -> ValidatedData:
    """Checks a user's `rows`, and guesses `observation_space` and `action_space` where they are None."""
    given = observation_space, action_space
    guessed = [name for name, space in zip(Spaces._fields, given, strict=True) if space is None]
    is_of_unknown_length = isinstance(rows, tf.data.Dataset) and bool(rows.cardinality() == tf.data.UNKNOWN_CARDINALITY)
    if trajectories.holds_episodes(rows):
        rows = trajectories.transitions_of(rows, drops_any_text=observation_space is not None)
    if isinstance(rows, tf.data.Dataset):
        source = known_columns(rows)
        stated = infer_spaces(extremes(source) if guessed else {}, *given)
        stream = DatasetStream(source, stated, is_of_unknown_length and not guessed)  # Guessing has reached its end.
        if stream.is_reordered and not {"new_obs", EPISODE_ID} & source.element_spec.keys():
            raise DataError(
                "The tf.data.Dataset gives other rows on each pass, so a row may not be followed by its next step. "
                "Leave out its shuffle(): tfrl shuffles the rows itself. Or give new_obs, or an episode_id."
            )
        return ValidatedData(stream, stated, guessed)
    is_nest = isinstance(rows, Mapping) and (
        "obs" in rows or not any(re.match(r"obs[\W_\d]", str(key)) for key in rows)
    )
    named = rows if is_nest else gathered_columns(Table(rows, "The data"), *given)
    known = (*KNOWN_COLUMNS, COSTS) if isinstance(named.get(COSTS), Mapping) else KNOWN_COLUMNS
    check_names([name for name in named if name not in known[len(KNOWN_COLUMNS) :]])
    columns = SampleBatch({name: named[name] for name in known if name in named})
    stated = infer_spaces(columns, *given)
    steps = ColumnValidator(stated).steps(columns)
    if "new_obs" not in columns and (spare := [name for name in named if name not in known]):
        _check_time(Table({name: named[name] for name in ("rewards", *spare)}, "The data"), spare, columns)
    if len(steps) < len(columns["rewards"]):  # The actions in padding were never taken.
        stated = infer_spaces(steps.columns, stated.observation_space, action_space)
    return ValidatedData(steps, stated, guessed)


def _check_time(table: Table, names: list[str], columns: SampleBatch) -> None:
    """Raises if the spare columns `names` of `table` show that the rows of `columns` are out of order."""
    follows = ~np.logical_or(columns["terminateds"], columns["truncateds"]).ravel()[:-1].astype(bool)
    if EPISODE_ID in columns:
        follows &= np.diff(id_column(columns[EPISODE_ID]).distinct()[0]) == 0
    table.given("rewards")  # A spare column of another length is then left alone.
    episodes.refuse_reversed_time(table, names, rows := np.flatnonzero(follows), rows + 1)


def without_strays(data: ValidatedData) -> ValidatedData:
    """`data` without its `stray_rows`, if they are in memory and their `Box` was guessed. That is then guessed anew."""
    steps, box = data.rows, data.stated.action_space
    if not ("action_space" in data.guessed and isinstance(box, gym_spaces.Box) and isinstance(steps, LoggedSteps)):
        return data
    if not (is_stray := stray_rows(steps.columns["actions"])).any():
        return data
    steps = steps.without(is_stray)
    return data._replace(rows=steps, stated=data.stated._replace(action_space=refitted(box, steps.columns["actions"])))


def with_spaces(old: ValidatedData, observation_space: Space | None, action_space: Space | None) -> ValidatedData:
    """The rows of `old` in another `observation_space` and `action_space`. None keeps a space."""
    given = _named_like(old.stated.observation_space, observation_space), action_space
    stated = Spaces(*(own if space is None else space for own, space in zip(old.stated, given, strict=True)))
    guessed = [name for name, space in zip(Spaces._fields, given, strict=True) if space is None and name in old.guessed]
    convert = functools.partial(_converted, old.stated, stated, ColumnValidator(stated))
    if all(map(spaces.same, old.stated, stated)):
        return ValidatedData(old.rows, stated, guessed)
    rows = convert(old.rows) if isinstance(old.rows, LoggedSteps) else old.rows.converted(convert)
    return ValidatedData(rows, stated, guessed)


def _named_like(own: Space, space: Space | None) -> Space | None:
    """`space`, which keeps the names of the table behind `own` if it is a vector that the features fill in order."""
    columns = columns_of(own)
    if not columns or not isinstance(space, gym_spaces.Box) or columns_of(space):
        return space
    if odd := [each.name for each in columns if each.vocabulary is not None or each.has_gaps]:
        raise DataError(f"the feature {odd[0]!r} has categories or missing values, so it cannot be a part of {space}.")
    if len(columns) != space.low.size:
        raise DataError(f"it has {len(columns)} features, but {space} holds {space.low.size} numbers.")
    return table_space(columns, space) if len(space.shape) == 1 and space.dtype.kind == "f" else space


def _converted(old: Spaces, new: Spaces, validator: ColumnValidator, steps: LoggedSteps) -> LoggedSteps:
    """Tables go by their names and ids, since two need not have the same categories."""
    obs, actions, space = (
        steps.observations,
        with_ids(old.action_space, steps.columns["actions"]),
        new.observation_space,
    )
    if not spaces.same(old.observation_space, space):
        obs = by_name(old.observation_space, obs)
        if columns_of(space) and isinstance(obs, dict):
            cells = Cells(columns_of(space), Table(obs, "The data"))
            cells.check_for_learning()
            obs = from_cells(space, cells.arrays)
        elif columns_of(old.observation_space) and not isinstance(space, gym_spaces.Dict):
            obs = np.stack(list(obs.values()), 1)
            obs = obs.reshape(len(obs), *space.shape) if isinstance(space, gym_spaces.Box) else obs
    if any(holds_indices(leaf) for _, leaf in spaces.leaves(new.action_space)):
        actions = nests.map_leaves(lambda leaf: leaf.astype(object), actions)  # Or integers would pass for indices.
    return validator.converted(LoggedSteps(obs, steps.next_index, steps.episodes, steps.columns | {"actions": actions}))
