"""`Table`: all that `from_logs` finds out about a log. It never changes, and goes with the weights."""

import collections
import dataclasses
import functools
import json
import warnings
from collections.abc import Sequence

import numpy as np

from tfrl.bandits.columns import Cells, Column, find_columns, loose_key
from tfrl.bandits.frames import Frame, Name, Value, distinct, key_of
from tfrl.errors import CheckpointError, ConfigError, DataError
from tfrl.export.signatures import plain_name
from tfrl.nests import Nest

KEY = "table"  # Among a policy's weights.
_MOST_FEATURES = 512
_MOST_NUMBERS = 2**25  # In the roots of all arms together.
_MOST_OF_A_FACTOR = 48  # With a catalogue, the user's features are multiplied with the item's.


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    columns: list[Column]
    action: Name
    reward: Name
    propensity: Name | None
    ids: list[Value]  # Of the arms, in their order: all text, or all numbers.
    item_columns: list[Column] = dataclasses.field(default_factory=list)  # Those of a catalogue.
    item_cells: list[list[float]] = dataclasses.field(default_factory=list)  # [K, C]

    @functools.cached_property
    def names(self) -> np.ndarray:
        """[K + 1]: the ids, and last what an empty slot holds."""
        if isinstance(self.ids[0], str):
            return np.array([*self.ids, ""], object)
        return np.array([*self.ids, -1], np.int64 if all(isinstance(each, int) for each in self.ids) else np.float64)

    @functools.cached_property
    def inputs(self) -> dict[str, Column]:
        """The columns by their keys in an export. Those whose names would be alike there get their place as well."""
        keys = [plain_name(str(each.name)) for each in self.columns]
        while (counts := collections.Counter(map(str.lower, keys))).total() > len(counts):
            keys = [f"{key}_{place}" if counts[key.lower()] > 1 else key for place, key in enumerate(keys)]
        return dict(zip(keys, self.columns, strict=True))

    @functools.cached_property
    def _arms(self) -> dict[str, int]:
        return {key_of(each): arm for arm, each in enumerate(self.ids)}

    def arms_of(self, ids: Nest, name: Name) -> tuple[np.ndarray, list[Value]]:
        """(each row's arm, the ids that are new). Those have the arms that follow the known ones."""
        places, values = _read_ids(ids, name)
        values = [each if key_of(each) in self._arms else self._as_id(each, name) for each in values]
        new = sorted({each for each in values if key_of(each) not in self._arms})  # type: ignore[type-var]
        more = {key_of(each): arm for arm, each in enumerate(new, len(self.ids))}
        arms = [self._arms[key] if key in self._arms else more[key] for key in map(key_of, values)]
        return np.array(arms, np.int64)[places], new

    @functools.cached_property
    def _by_loose_key(self) -> dict[str, Value]:
        return {loose_key(key_of(each)): each for each in self.ids}

    def is_empty(self, key: str) -> bool:
        """Whether this is what an empty slot holds, also after a way through a file."""
        return key in ("", "-1", "-1.0") and key not in self._arms and key.removesuffix(".0") not in self._arms

    def _as_id(self, value: Value, name: Name) -> Value:
        if self.is_empty(key_of(value)):
            raise DataError(f"{name!r} has the id {value!r}, which marks an empty slot. Leave out such rows.")
        if self.names.dtype == object:
            if (known := self._by_loose_key.get(loose_key(key_of(value)))) is not None:
                doubt = f"{name!r} has the id {value!r}, which may be {known!r}."
                if not isinstance(value, str) or value != value.strip():
                    raise DataError(f"{doubt} Read ids as text, unspaced.")
                warnings.warn(f"{doubt} It counts as another item. If they are one, spell them alike.", stacklevel=2)
            return key_of(value)
        try:
            number = value if not isinstance(value, str) else int(value) if value.isdecimal() else float(value)
            if (same := self.names.dtype.type(number).item()) == number:
                return int(same) if same == int(same) else same
        except (ValueError, OverflowError):
            pass
        raise DataError(f"{name!r} has the id {value!r}, but the ids of this bandit are {self.names.dtype} numbers.")

    def with_ids(self, new: list[Value]) -> "Table":
        if self.item_columns:
            raise DataError(f"The item {new[0]!r} is not in the catalogue. Give its row to policy.add_items first.")
        return dataclasses.replace(self, ids=[*self.ids, *new])

    def with_items(self, catalogue: Frame) -> "Table":
        """With these rows in place of those of the same ids, or after the rest."""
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
            {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}, default=dataclasses.asdict
        ).encode()

    @classmethod
    def from_saved(cls, array: np.ndarray) -> "Table":
        try:
            fields = json.loads(np.asarray(array).tobytes())
            columns = {key: [Column(**each) for each in fields[key]] for key in ("columns", "item_columns")}
            return cls(**fields | columns)
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"The saved description of the bandit's table is damaged: {error!r}.") from None


def find_table(
    frame: Frame, features: Sequence[Name], action: Name, reward: Name, propensity: Name | None, catalogue: Frame | None
) -> Table:
    names = [] if isinstance(features, str | int) else list(map(_as_name, features))
    if not names:
        raise ConfigError(f"features must list at least one column, not {features!r}. With no context, add a constant.")
    action, reward = _as_name(action), _as_name(reward)
    propensity = None if propensity is None else _as_name(propensity)
    for name in (used := [*names, action, reward, *([] if propensity is None else [propensity])]):
        if used.count(name) > 1:
            raise ConfigError(f"The column {name!r} is named twice among features, action, reward and propensity.")
        frame[name]
    _, ids = _read_ids((frame if catalogue is None else catalogue)[action], action)
    ids = sorted(set(map(key_of, ids) if any(isinstance(each, str) for each in ids) else ids))  # type: ignore[type-var]
    if catalogue is None:
        most = min(_MOST_FEATURES, int((_MOST_NUMBERS / len(ids)) ** 0.5))
        return Table(find_columns(frame, names, most), action, reward, propensity, ids)
    described = [_as_name(name) for name in catalogue.names if name != action]
    if not described:
        raise DataError(f"The catalogue needs columns that describe its items, beside {action!r}.")
    users, items = find_columns(frame, names, _MOST_OF_A_FACTOR), find_columns(catalogue, described, _MOST_OF_A_FACTOR)
    return Table(users, action, reward, propensity, ids, items).with_items(catalogue)


def _as_name(name: object) -> Name:
    if not isinstance(name, str | int | np.integer):
        raise ConfigError(f"A column is named by text or a whole number, not by {name!r:.60}.")
    return str(name) if isinstance(name, str) else int(name)


def _read_ids(column: Nest, name: Name) -> tuple[np.ndarray, list[Value]]:
    places, values = distinct(column, name)
    for place, value in enumerate(values):
        if value is None:
            raise DataError(f"{name!r} has no id in row {(places == place).argmax()}.")
        if not isinstance(value, str) and abs(value) >= (2**53 if isinstance(value, float) else 2**63):
            raise DataError(f"{name!r} has the id {value}, which is too large to be exact. Read the ids as text.")
    return places, [int(each) if isinstance(each, bool) else each for each in values]
