"""`LogSchema`: what `from_logs` infers from a log, which is its features, its arms' ids and its catalogue."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Sequence

import numpy as np

from tfrl.errors import CheckpointError, DataError
from tfrl.nests import Nest
from tfrl.spaces.named import ColumnName, ColumnSpec, RawValue, id_array, key_of, kind_of
from tfrl.tables.column import Column
from tfrl.tables.features import MAX_FEATURES, Cells, feature_names, infer_columns, is_of_another_type
from tfrl.tables.table import Table, column_name

SCHEMA_KEY = "table"  # In a bandit's weights.
_MAX_ROOT_ENTRIES = 2**25  # In the roots of all arms together.
_MAX_FACTOR_FEATURES = 48  # Features of the user, and of the item: a catalogue multiplies the two.


@dataclasses.dataclass(frozen=True, eq=False)
class LogSchema:
    """All that `from_logs` infers from a log. It is immutable, and is saved with the weights as JSON."""

    columns: list[ColumnSpec]
    action: ColumnName
    reward: ColumnName
    propensity: ColumnName | None
    ids: list[RawValue]  # Of the arms, in their order: all text, or all numbers.
    item_columns: list[ColumnSpec] = dataclasses.field(default_factory=list)  # Those of a catalogue.
    item_cells: list[list[float]] = dataclasses.field(default_factory=list)  # [K, C]

    @functools.cached_property
    def names(self) -> np.ndarray:
        """The ids, followed by the id of an empty slot: [K + 1]."""
        return id_array(self.ids)

    @functools.cached_property
    def _arms(self) -> dict[str, int]:
        return {key_of(each): arm for arm, each in enumerate(self.ids)}

    def arms_of(self, ids: Nest, name: ColumnName) -> tuple[np.ndarray, list[RawValue]]:
        """Returns each row's arm, and the `ids` that are new. Those are numbered after the known arms."""
        column = Column.of(ids, name)
        places, values = column.ids()
        values = [each if key_of(each) in self._arms else self._as_id(each, column) for each in values]
        new = sorted({each for each in values if key_of(each) not in self._arms})  # type: ignore[type-var]
        if new and self.names.dtype == object:
            column.refuse_respelled(new, self.ids)
        more = {key_of(each): arm for arm, each in enumerate(new, len(self.ids))}
        arms = [self._arms[key] if key in self._arms else more[key] for key in map(key_of, values)]
        return np.array(arms, np.int64)[places], new

    @functools.cached_property
    def _kinds(self) -> set[str]:
        return {"text", *map(kind_of, self._arms)}  # It is asked only of ids that are text.

    def is_empty(self, key: str) -> bool:
        """Whether `key` marks an empty slot, also after a round trip through a file."""
        return key in ("", "-1", "-1.0") and key not in self._arms and key.removesuffix(".0") not in self._arms

    def _as_id(self, value: RawValue, column: Column) -> RawValue:
        """A `value` that is no known id, in the type of those."""
        if self.is_empty(key_of(value)):
            raise DataError(f"{column.name!r} has the id {value!r}, which marks an empty slot. Leave out such rows.")
        if self.names.dtype == object:
            if not is_of_another_type(value, self._kinds, column):
                return key_of(value)
        else:
            with contextlib.suppress(ValueError, OverflowError):
                number = value if not isinstance(value, str) else int(value) if value.isdecimal() else float(value)
                if (same := self.names.dtype.type(number).item()) == number:
                    return int(same) if same == int(same) else self._before_float32(same)
        raise DataError(f"{column.name!r} has the id {value!r}, but this bandit's are of the type of {self.ids[0]!r}.")

    def _before_float32(self, number: float) -> RawValue:
        """The known id that `number` is, if one of the two has been through float32. Otherwise `number`."""
        rounded, known = float(np.float32(number)), self.names[:-1]
        same = np.flatnonzero((known == rounded) | (known.astype(np.float32).astype(float) == number))
        return self.ids[same[0]] if len(same) == 1 else number

    def with_ids(self, new: list[RawValue]) -> "LogSchema":
        """A copy with the arms `new`."""
        if self.item_columns:
            raise DataError(f"The item {new[0]!r} is not in the catalogue. Give its row to policy.add_items first.")
        return dataclasses.replace(self, ids=[*self.ids, *new])

    def with_items(self, catalogue: Table) -> "LogSchema":
        """A copy with the rows of `catalogue`, which replace items of the same id or come after the rest."""
        arms, new = self.arms_of(catalogue[self.action], self.action)
        ids = [*self.ids, *new]
        if (counts := np.bincount(arms)).max() > 1:
            raise DataError(f"The catalogue has {counts.max()} rows for the item {ids[counts.argmax()]!r}. Keep one.")
        cells = np.zeros((len(ids), len(self.item_columns)))
        cells[: len(self.item_cells)] = np.reshape(self.item_cells, (-1, cells.shape[1]))
        cells[arms] = Cells(self.item_columns, catalogue)[:]
        return dataclasses.replace(self, ids=ids, item_cells=cells.tolist())

    @functools.cached_property
    def saved(self) -> bytes:
        return json.dumps(
            {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}, default=ColumnSpec.to_json
        ).encode()

    @classmethod
    def from_saved(cls, array: np.ndarray) -> "LogSchema":
        try:
            fields = json.loads(np.asarray(array).tobytes())
            columns = {key: [ColumnSpec(**each) for each in fields[key]] for key in ("columns", "item_columns")}
            return cls(**fields | columns)
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise CheckpointError(f"The saved description of the bandit's table is damaged: {error!r}.") from None


def infer_schema(
    table: Table,
    features: Sequence[ColumnName],
    action: ColumnName,
    reward: ColumnName,
    propensity: ColumnName | None,
    catalogue: Table | None,
) -> LogSchema:
    """Infers the schema of the log `table`. The arguments are those of `from_logs`."""
    named = {"action": [action], "reward": [reward], "propensity": [] if propensity is None else [propensity]}
    names, action, reward = feature_names(table, features, **named), column_name(action), column_name(reward)
    propensity = None if propensity is None else column_name(propensity)
    ids = (table if catalogue is None else catalogue)[action].typed_as_ids().sorted_ids()[1]
    if catalogue is None:
        most = min(MAX_FEATURES, int((_MAX_ROOT_ENTRIES / len(ids)) ** 0.5))
        return LogSchema(infer_columns(table, names, most), action, reward, propensity, ids)
    described = [column_name(name) for name in catalogue.names if name != action]
    if not described:
        raise DataError(f"The catalogue needs columns that describe its items, beside {action!r}.")
    users, items = (
        infer_columns(table, names, _MAX_FACTOR_FEATURES),
        infer_columns(catalogue, described, _MAX_FACTOR_FEATURES),
    )
    return LogSchema(users, action, reward, propensity, ids, items).with_items(catalogue)
