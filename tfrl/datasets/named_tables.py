"""Makes a data set's rows of a table with names of its own, in any order: the work of `Dataset.from_table`."""

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import Space, spaces as gym_spaces

from tfrl.data.costs import COSTS
from tfrl.datasets import episodes
from tfrl.datasets.action_ranges import refitted, stray_rows
from tfrl.datasets.guessing import MOST_IDS, are_whole
from tfrl.datasets.logged_steps import LoggedSteps, take
from tfrl.datasets.validation import ActionChecker, Spaces, as_column
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Nest
from tfrl.spaces.named import ColumnName, NamedBox, id_space, table_space
from tfrl.tables.column import Column
from tfrl.tables.decisions import pending_rows, refuse_late_rewards
from tfrl.tables.features import MAX_FEATURES, Cells, check_is_no_quantity, feature_names, infer_columns
from tfrl.tables.observations import from_cells, holds_indices
from tfrl.tables.table import Table, column_name
from tfrl.tables.times import read_times
from tfrl.tables.totals import refuse_totals

Names = ColumnName | Sequence[ColumnName] | None


def read_table(
    source: Nest,
    features: Sequence[ColumnName],
    roles: dict[str, Names],
    time_format: str | None,
    action_space: Space | None,
    costs: Mapping[str, ColumnName],
) -> tuple[LoggedSteps, Spaces]:
    """The rows in time order, and their spaces.

    Args:
        source: The table.
        features: The columns of the observations.
        roles: The columns for `action`, `reward`, `episode`, `time` and `terminated`, as `from_table` takes them.
        time_format: The format of a `time` that is text.
        action_space: None to guess it.
        costs: The column of each cost, by its name.
    """
    named = {role: _listed(given, role) for role, given in roles.items()}
    if time_format is not None and not named["time"]:
        raise ConfigError("time_format needs time, the column that it describes.")
    if not isinstance(costs, Mapping):
        raise ConfigError(f'costs must give each cost its column, as in {{"lost": "lost_kg"}}, not {costs!r}.')
    costs = {str(name): column_name(column) for name, column in costs.items()}
    used = [*_listed(features, "features"), *(name for names in named.values() for name in names), *costs.values()]
    table = Table(source, "The table", used if named["time"] else None)
    # An episode's id or its time may be a feature too.
    names = feature_names(
        table, features, action=named["action"], reward=named["reward"], terminated=named["terminated"]
    )
    table.drop_blank_rows(used)
    order, is_last, terminateds = _in_order(
        table, named, time_format, [each for each in table.names if each not in used]
    )
    observation_space = table_space(columns := infer_columns(table, names, MAX_FEATURES))
    cells = Cells(columns, table).arrays
    for spec, each in zip(columns, cells, strict=True):
        as_column(np.nan_to_num(each), f"The column {spec.name!r}", ())
    is_guessed = action_space is None
    actions, action_space = _actions(table, named["action"], action_space)
    is_pending = pending_rows(table)
    refuse_late_rewards(table, named["reward"][0])
    scalars = {"actions": actions, "rewards": _outcomes(table, named["reward"][0], is_pending)}
    refuse_totals(table, named["reward"][0], scalars["rewards"], named["action"], names)
    if costs:
        scalars[COSTS] = {name: _outcomes(table, column, is_pending) for name, column in costs.items()}
    is_left_out = np.zeros(len(order), bool) if is_pending is None else is_pending
    if is_guessed and isinstance(action_space, gym_spaces.Box):
        is_stray = stray_rows(actions, [f"The column {name!r}" for name in named["action"]])
        action_space = refitted(action_space, actions[~is_stray])
        is_left_out = is_left_out | is_stray
    flags = {"terminateds": terminateds, "truncateds": is_last & ~terminateds}
    obs = from_cells(observation_space, cells, order)
    steps = LoggedSteps.of(obs, None, is_last.cumsum() - is_last, take(scalars, order) | flags)
    steps = steps.without(is_left_out[order]) if is_left_out.any() else steps
    return steps, Spaces(observation_space, action_space)


def _outcomes(table: Table, name: ColumnName, is_pending: np.ndarray | None) -> np.ndarray:
    """A column of rewards or costs, which may be missing only where a row is pending."""
    column = table[name]
    numbers = column.numbers(may_be_missing=is_pending is not None)
    if is_pending is not None:
        column.refuse(np.isnan(numbers := np.where(is_pending, 0, numbers)), "it cannot be missing")
    return as_column(numbers, f"The column {name!r}", (), np.float32)


def _listed(given: Names, role: str) -> list[ColumnName]:
    if given is None and role in ("episode", "time", "terminated"):
        return []
    is_list = role in ("features", "action", "episode") and hasattr(given, "__len__") and not isinstance(given, str)
    if is_list and role == "action" and not len(given):  # type: ignore[arg-type]
        raise ConfigError("action must name at least one column.")
    return list(map(column_name, given)) if is_list else [column_name(given)]  # type: ignore[arg-type]


def _in_order(
    table: Table, named: dict[str, list[ColumnName]], time_format: str | None, spare: list[ColumnName]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Drops the table's padding. Gives the order of its rows, and in that order which end an episode, and terminate."""
    count = len(table.given(named["reward"][0]))
    codes = [episodes.episode_codes(table[name]) for name in named["episode"]]
    times = [read_times(table[name], time_format) for name in named["time"]]
    order = np.lexsort([*times, *codes[::-1]]) if times or codes else np.arange(count)
    closes, ends = np.arange(count) == count - 1, np.zeros(count, bool)
    for each in codes:
        closes[:-1] |= np.diff(each[order]) != 0
    for name in named["terminated"]:
        ends = table[name].flags()[order]
    padding = episodes.is_padding(ends, closes & bool(codes))
    inner = np.flatnonzero(~closes & ~ends)  # The rows that have a next step.
    if times and (is_tied := np.diff(times[0][order])[inner] == 0).any():
        first, second = order[inner[is_tied.argmax()] + np.arange(2)]
        raise DataError(
            f"Rows {first} and {second} are in one episode and have the same {named['time'][0]!r}, so their order is "
            "unknown. Drop repeated rows, or give as episode all the columns that tell episodes apart."
        )
    if not times:
        if codes and not ends.all():
            is_late = np.append(False, (ends & ~closes)[:-1]) & ~padding
            problem = "that episode has terminated in an earlier row. Give time, the column that puts rows in order"
            table[named["episode"][0]].refuse(is_late[np.argsort(order)], problem)
        episodes.refuse_reversed_time(table, spare, order[inner], order[inner + 1])
    if padding.any():
        is_kept = ~padding[np.argsort(order)]
        table.keep_rows(is_kept)
        order = (is_kept.cumsum() - 1)[order]
    return order[~padding], (closes | ends)[~padding], ends[~padding]


def _actions(table: Table, names: list[ColumnName], space: Space | None) -> tuple[Nest, Space]:
    """The checked actions, and their space, which is guessed if `space` is None."""
    if space is None:
        guesses = {str(name): _guess(table[name].typed()) for name in names}
        found = {name: actions for name, (actions, _) in guesses.items()}
        space = _joined({name: leaf for name, (_, leaf) in guesses.items()})
    elif not isinstance(space, Space):
        raise DataError(f"action_space must be a Gymnasium space, not {space!r}.")
    elif holds_indices(space) and len(names) == 1:  # That of an earlier table.
        places, ids = table[names[0]].ids()
        found = {str(names[0]): np.array(ids, object)[places]}
    else:
        found = {str(name): table[name].numbers(may_be_missing=False) for name in names}
    if isinstance(space, gym_spaces.Box) and len(names) > 1:
        space = NamedBox(space, map(str, names))
    parts = tuple(found.values())
    is_nested = isinstance(space, gym_spaces.Dict | gym_spaces.Tuple)
    actions = found if isinstance(space, gym_spaces.Dict) else parts if is_nested else np.stack(parts, 1)
    return ActionChecker(space, "action space")(actions, f"The column {', '.join(map(repr, names))}"), space


def _joined(leaves: dict[str, Space]) -> Space:
    """Quantities make one `Box`. Several columns of which any holds ids make a `Dict`."""
    boxes = [leaf for leaf in leaves.values() if isinstance(leaf, gym_spaces.Box)]
    if len(boxes) == len(leaves):
        return gym_spaces.Box(np.array([box.low for box in boxes]), np.array([box.high for box in boxes]))
    return gym_spaces.Dict(leaves) if len(leaves) > 1 else next(iter(leaves.values()))


def _guess(column: Column) -> tuple[np.ndarray, Space]:
    """A column's actions and their space: ids, or a quantity that stays between the least and the greatest."""
    if not (column.is_text or column.is_categorical):
        numbers = column.numbers(may_be_missing=False)
        if (numbers.dtype.kind == "f" and not are_whole(numbers)) or len(np.unique(numbers)) > MOST_IDS:
            return numbers, gym_spaces.Box(np.float32(numbers.min()), np.float32(numbers.max()), ())
    places, ids = column.sorted_ids()
    if column.is_text:
        check_is_no_quantity(column, places, ids)
    return (np.array(ids)[places] if all(isinstance(each, int) for each in ids) else places), id_space(ids)
