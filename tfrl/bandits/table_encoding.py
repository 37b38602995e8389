"""The encoder of a bandit from `from_logs`, which takes columns by name and gives item ids."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests
from tfrl.bandits.arm_set import capacity_of
from tfrl.bandits.encoding import ITEM_KEY, BanditCodec, with_full_mask
from tfrl.bandits.linear_features import USER_KEY, CatalogueSpace
from tfrl.bandits.log_schema import LogSchema
from tfrl.bandits.ridge import rows_at_once
from tfrl.codec.table_inputs import TableInputs, gather_ids
from tfrl.errors import DataError
from tfrl.export.signatures import Endpoint
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import as_array, refuse
from tfrl.spaces.named import ColumnName, ColumnSpec, RawValue, key_of
from tfrl.tables.column import Column
from tfrl.tables.decisions import refuse_late_rewards, settled
from tfrl.tables.features import Cells
from tfrl.tables.table import Table
from tfrl.tables.totals import refuse_totals

# A checked observation is {CELLS: float64 [B, C]}, with an action mask if the table has one.
CELLS = "tfrl cells"


class TableSpace(gym_spaces.Dict):
    """The observation space of tables that follow `schema`."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__({CELLS: _vector(len(schema.columns))})
        self.schema = schema


class TableCodec(BanditCodec):
    """Reads tables into cells, encodes those as features, and converts between item ids and arms."""

    takes_missing = True
    catalogue: tf.Variable | None = None  # [capacity, d]
    inputs: TableInputs

    def use_spaces(self, observation_space: gym_spaces.Space, action_space: gym_spaces.Space) -> None:
        assert isinstance(observation_space, TableSpace)
        super().use_spaces(observation_space, action_space)
        self.schema = schema = observation_space.schema
        self.inputs = TableInputs(schema.columns)
        self.width = encoded_width(schema.columns)
        if not schema.item_columns:
            self.catalogue = None
            return
        items = encode_cells(schema.item_columns, tf.constant(np.array(schema.item_cells)))
        items = tf.pad(items, [(0, capacity_of(action_space) - len(items)), (0, 0)])
        if self.catalogue is not None and self.catalogue.shape == items.shape:
            self.catalogue.assign(items)  # Traces go on reading it.
        else:
            self.catalogue = tf.Variable(items, trainable=False)

    @property
    def model_space(self) -> gym_spaces.Space:
        return _vector(self.width) if self.catalogue is None else CatalogueSpace(_vector(self.width), self.catalogue)

    @property
    def rows_at_once(self) -> int | None:
        return rows_at_once(self.width + 1)

    # Ids.

    def ids_of(self, actions: np.ndarray) -> np.ndarray:
        return self.schema.names[actions]

    def actions_of(self, names: Nest, name: str = "actions") -> np.ndarray:
        arms, new = self.schema.arms_of(names, name)
        if new:
            raise DataError(f"{name} has the id {new[0]!r}, which is none of this bandit's.")
        return arms

    def is_filled(self, names: Nest) -> np.ndarray:
        places, values = Column("actions", np.array(names, object).ravel()).categories()
        return ~np.array([self.schema.is_empty(key_of(each)) for each in values])[places].reshape(np.shape(names))

    # Checks.

    def check_obs(
        self, obs: Nest, name: str = "obs", lead: int = 1, final: np.ndarray | np.bool_ | None = None
    ) -> Nest:
        if isinstance(obs, dict) and CELLS in obs:
            return obs
        if not lead:
            if not hasattr(obs, "items"):
                raise DataError(f"{name} must be a dict of one row's values, by column, not {type(obs).__name__}.")
            row = self.check_obs({key: [value] for key, value in obs.items()}, name)
            return nests.map_leaves(lambda leaf: leaf[0], row)
        obs = self._read(obs, name, int(self.action_space.n), is_logged=False)
        return self._check_has_arm(obs | {CELLS: obs[CELLS][:]}, name, final)

    def check_logged_obs(self, obs: Nest) -> Nest:
        obs = self._read(obs, "obs", int(self.action_space.n), is_logged=True)
        return obs | {CELLS: obs[CELLS][:]}

    def read_recorded(self, table: Table) -> Nest:
        """The observations of decisions that have been made. Their masks may be from before some arms were added."""
        obs = {CELLS: Cells(self.schema.columns, table)[:]}
        return obs | self._mask_in(table, len(obs[CELLS]), int(self.action_space.n), is_logged=True)

    def _read(self, source: Nest, name: str, arms: int, is_logged: bool) -> Columns:
        """A table's cells, and its mask for `arms` arms if it has one. A logged mask may predate some arms."""
        if isinstance(source, dict) and CELLS in source:
            return source
        table = Table.of(source, name)
        obs: Columns = {CELLS: Cells(self.schema.columns, table)}
        if is_logged:
            obs[CELLS].check_for_learning()
        return obs | self._mask_in(table, len(obs[CELLS]), arms, is_logged)

    def _mask_in(self, table: Table, rows: int, arms: int, is_logged: bool) -> Columns:
        if MASK_KEY not in table or any(each.name == MASK_KEY for each in self.schema.columns):
            return {}
        given, title = {MASK_KEY: table.arrays(MASK_KEY)}, f"The column {MASK_KEY!r}"
        mask = as_array((with_full_mask(given, arms) if is_logged else given)[MASK_KEY], title) > 0
        if mask.shape != (rows, arms):
            raise DataError(f"{title} has shape {mask.shape}, but needs {rows, arms}: an entry for each of arm_ids().")
        return {MASK_KEY: mask}

    def _check_has_arm(self, obs: Nest, name: str, final: np.ndarray | np.bool_ | None) -> Nest:
        if MASK_KEY in obs and final is None:
            refuse(~obs[MASK_KEY].any(1), obs[MASK_KEY], f"The column {MASK_KEY!r}", "it must allow an arm")
        return super()._check_has_arm(obs, name, final)

    def as_batch(self, batch: Nest) -> Mapping[str, Nest]:
        """A log as obs, actions, rewards and action_prob. It may be a table like the one given to `from_logs`."""
        schema = self.schema
        if isinstance(batch, Mapping) and "obs" in batch and all(each.name != "obs" for each in schema.columns):
            return super().as_batch(batch)
        table = settled(Table.of(batch, "The log"))
        batch = {"obs": table, "actions": table[schema.action]}
        batch["rewards"] = table[schema.reward].numbers(may_be_missing=False)
        refuse_totals(table, schema.reward, batch["rewards"], [schema.action], [each.name for each in schema.columns])
        refuse_late_rewards(table, schema.reward)
        if (name := "action_prob" if schema.propensity is None else schema.propensity) in table:
            probs = table[name].numbers(may_be_missing=False)
            refuse((probs <= 0) | (probs > 1), probs, f"The column {name!r}", "it must be in (0, 1]")
            batch["action_prob"] = probs
        return batch

    def by_name(self, obs: Nest) -> dict[ColumnName, np.ndarray]:
        """The features of the table `obs`, as a user's function takes them."""
        table = Table.of(obs, "obs")
        return {each.name: np.asarray(table[each.name].typed().plain()) for each in self.schema.columns}

    def check_log(self, batch: Mapping[str, Nest]) -> tuple[Columns, list[RawValue]]:
        """Returns checked rows, whose cells are stacked only on demand, and the ids that need new arms."""
        if getattr(batch["actions"], "ndim", 1) != 1 or not hasattr(batch["actions"], "__len__"):
            raise DataError("actions must hold one id for each row.")
        if "loss_mask" in batch and not np.all(batch["loss_mask"]):
            raise DataError("A bandit from from_logs takes no loss_mask. Leave those rows out, or give weights of 0.")
        actions, new = self.schema.arms_of(batch["actions"], self.schema.action)
        obs = self._read(batch["obs"], "obs", len(self.schema.ids) + len(new), is_logged=True)
        rows = super().check_batch({key: batch[key] for key in ("rewards", "weights", "action_prob") if key in batch})
        if len(counts := {len(obs[CELLS]), len(actions), len(rows["rewards"])}) > 1:
            raise DataError(f"obs, actions and rewards differ in their number of rows: {sorted(counts)}.")
        if MASK_KEY in obs:
            is_forbidden, ids = ~obs[MASK_KEY][np.arange(len(actions)), actions], np.array([*self.schema.ids, *new])
            hint = f". It has no entry for the new {new[0]!r}: call add_arm first" if new else ""
            refuse(is_forbidden, ids[actions], "actions", f"the row's own action_mask forbids that{hint}")
        return rows | {"obs": {CELLS: obs[CELLS]}, "actions": actions}, new

    # Conversions.

    def encode_obs(self, obs: Nest) -> Nest:
        features = encode_cells(self.schema.columns, tf.convert_to_tensor(obs[CELLS]))
        if self.catalogue is None:
            return features
        return {USER_KEY: features} | ({ITEM_KEY: obs[ITEM_KEY]} if ITEM_KEY in obs else {})

    def rows_for_refit(self, obs: Nest, actions: np.ndarray) -> tuple[Nest, np.ndarray]:
        """With a catalogue, rows keep their item's present features, which `add_items` may change later."""
        obs, arms = super().rows_for_refit(obs, actions)
        return obs if self.catalogue is None else obs | {ITEM_KEY: self.catalogue.numpy()[arms]}, arms

    def obs_from_leaves(self, leaves: list[np.ndarray]) -> Nest:
        return nests.unflatten_as({CELLS: 0} if self.catalogue is None else {CELLS: 0, ITEM_KEY: 0}, leaves)

    def _own_mask(self, obs: Nest) -> tf.Tensor | None:
        return tf.convert_to_tensor(obs[MASK_KEY]) if MASK_KEY in obs else None

    # Exports.

    def on_raw_columns(self, endpoints: Mapping[str, Endpoint]) -> dict[str, Endpoint]:
        def serve(endpoint: Endpoint, obs: Nest, state: list[tf.Tensor]) -> Columns:
            outputs = endpoint({CELLS: tf.stack(self.inputs.cells(obs), 1)}, state)
            return outputs | {key: gather_ids(self.schema.names, outputs[key]) for key in outputs.keys() & {"actions"}}

        self.tables = self.inputs.make_lookups()
        return {name: functools.partial(serve, endpoint) for name, endpoint in endpoints.items()}


def _vector(width: int) -> gym_spaces.Box:
    return gym_spaces.Box(-np.inf, np.inf, (width,), np.float64)


def encoded_width(columns: Sequence[ColumnSpec]) -> int:
    """The number of features that `encode_cells` gives."""
    return sum(1 + (each.has_gaps if each.vocabulary is None else len(each.vocabulary)) for each in columns)


def encode_cells(columns: Sequence[ColumnSpec], cells: tf.Tensor) -> tf.Tensor:
    """Features [B, width] of `cells` [B, C]: standardised numbers, missing flags, and then one-hot categories."""
    numbers = [(place, each.mean, each.scale) for place, each in enumerate(columns) if each.vocabulary is None]
    gaps = [place for place, each in enumerate(columns) if each.has_gaps]
    slots = [
        (place, float(code))
        for place, each in enumerate(columns)
        if each.vocabulary is not None
        for code in range(len(each.vocabulary) + 1)
    ]
    parts = []
    if numbers:
        places, mean, scale = map(np.array, zip(*numbers, strict=True))
        values = tf.gather(cells, places, axis=1)
        parts.append(tf.where(tf.math.is_nan(values), np.float64(0), (values - mean) / scale))
    if gaps:
        parts.append(tf.cast(tf.math.is_nan(tf.gather(cells, gaps, axis=1)), tf.float64))
    if slots:
        places, codes = map(np.array, zip(*slots, strict=True))
        parts.append(tf.cast(tf.gather(cells, places, axis=1) == codes, tf.float64))
    return tf.concat(parts, 1)
