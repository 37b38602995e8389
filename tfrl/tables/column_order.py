"""`ColumnOrder`: fills a `Box` from a table by the names of its columns."""

import json
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.spaces.named import columns_of

COLUMN_ORDER_KEY = "column_order"  # In a policy's weights.


class ColumnOrder:
    """The column names of the first table that filled each vector of the observations. Later ones are read by those."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}  # By the vector's place in the observation.

    def expect(self, names: list[str]) -> None:
        """Counts a table with these column `names` as the first, if there has been none."""
        self._names.setdefault("obs", names)

    def arranged(self, obs: Nest, space: gym_spaces.Space | None, lead: int, path: spaces.Path = ()) -> Nest:
        """`obs`, in which each table, or without a `lead` axis each row of one, is an array in the first's order."""
        if isinstance(space, gym_spaces.Dict) and isinstance(obs, Mapping):
            return {key: self.arranged(part, space.spaces.get(key), lead, (*path, key)) for key, part in obs.items()}
        if isinstance(space, gym_spaces.Tuple) and isinstance(obs, tuple) and len(obs) == len(space):
            return tuple(self.arranged(part, space[index], lead, (*path, index)) for index, part in enumerate(obs))
        if isinstance(obs, np.ndarray) or not (isinstance(space, gym_spaces.Box) and len(space.shape) == 1):
            return obs
        if columns_of(space):  # It knows its names already.
            return obs
        given = getattr(obs, "column_names", getattr(obs, "columns", ())) if lead else getattr(obs, "keys", tuple)()
        # No table, one whose columns are only numbered, or a series over such things as dates.
        if list(given) == list(range(len(given))) or not (lead or all(isinstance(name, str) for name in given)):
            return obs
        place, by_text = spaces.describe("obs", path), {str(name): name for name in given}
        if len(by_text) < len(given):
            raise DataError(f"{place} has several columns of one name: {list(given)!r:.200}.")
        if place not in self._names and len(by_text) != space.shape[0]:
            raise DataError(f"{place} has {len(by_text)} columns, but needs {space.shape[0]}: {list(by_text)!r:.200}.")
        names = self._names.setdefault(place, list(by_text))
        if missing := [name for name in names if name not in by_text]:
            raise DataError(
                f"{place} has no column {missing[0]!r}. The first table had {names!r:.200}, and later ones are read by "
                "those names. To go by position, pass frame.to_numpy()."
            )
        return np.stack([np.asarray(obs[by_text[name]]) for name in names], -1)

    def get_state(self) -> dict[str, np.ndarray]:
        return {COLUMN_ORDER_KEY: np.frombuffer(json.dumps(self._names).encode(), np.uint8)} if self._names else {}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._names = json.loads(np.asarray(state[COLUMN_ORDER_KEY]).tobytes()) if COLUMN_ORDER_KEY in state else {}
