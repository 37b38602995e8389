"""A bandit's encoders: they check requests and logs, and turn observations into float64 features.

`BanditCodec` is for a fixed set of arms, and `CandidateCodec` for requests that list their own items. The one for
tables is in `table_encoding`.
"""

from collections.abc import Mapping
from typing import TypeGuard, cast

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces
from numpy.typing import DTypeLike

from tfrl import nests, spaces
from tfrl.bandits.arm_set import ArmSet, DiscreteSpace, capacity_of
from tfrl.codec.codec import Codec
from tfrl.codec.features import Feature, without_mask
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker, as_array, refuse
from tfrl.spaces.named import RawValue
from tfrl.tables.table import as_columns

ITEM_KEY = "item"


class BanditCodec(Codec):
    """The encoder for a fixed set of arms, which also holds the `ArmSet` and masks its removed arms.

    Real-valued features keep their dtype, and the model casts them to float64 chunk by chunk. An arm has three names:
    its zero-based index, its action (the index plus `start`), and the id that callers use, which is the action unless
    the bandit is from `from_logs`.
    """

    float_dtype = np.float64
    largest_input = 1e150  # The squares of features must fit float64.
    action_space: DiscreteSpace

    def __init__(self, observation_space: gym_spaces.Space, action_space: DiscreteSpace) -> None:
        super().__init__(observation_space, action_space)
        self.arm_set = ArmSet(int(action_space.n), capacity_of(action_space))
        self.start = int(action_space.start)
        self.no_arm = min(-1, self.start - 1)

    @property
    def model_space(self) -> gym_spaces.Space:
        """The observation space that the model is built for."""
        return self.observation_space

    @property
    def rows_at_once(self) -> int | None:
        """The most rows to encode together, if encoding makes them much larger. Otherwise None."""
        return None

    @property
    def empty_slot(self) -> RawValue:
        """The id in a slot of a slate that holds no arm."""
        return cast(RawValue, self.ids_of(np.array([self.no_arm])).tolist()[0])

    def is_filled(self, names: Nest) -> np.ndarray:
        """Which slots of the slates `names` [B, k] hold an arm."""
        return as_array(names, "actions", np.int64) != self.no_arm

    def actions_of(self, names: Nest, name: str = "actions") -> np.ndarray:
        """The inverse of `ids_of`, without a check of the range. `name` is for error messages."""
        return as_array(names, name, np.int64)

    def arm_of(self, item: object) -> int:
        """The zero-based arm that has this action or id."""
        action = self.actions_of([item], "item")
        if action.shape != (1,) or not 0 <= (arm := int(action[0]) - self.start) < self.action_space.n:
            raise DataError(f"{item!r} is not one of the arms, {self.action_space}.")
        return arm

    def check_obs(
        self, obs: Nest, name: str = "obs", lead: int = 1, final: np.ndarray | np.bool_ | None = None
    ) -> Nest:
        return self._check_has_arm(super().check_obs(obs, name, lead, final), name, final)

    def _check_has_arm(self, obs: Nest, name: str, final: np.ndarray | np.bool_ | None) -> Nest:
        """Returns `obs`, unless a row that is not `final` allows only removed arms."""
        if self.arm_set.num_removed and isinstance(obs, dict) and MASK_KEY in obs:
            mask = obs[MASK_KEY]
            is_empty = ~((mask > 0) & ~self.arm_set.is_removed).any(-1)
            is_empty = is_empty if final is None else is_empty & ~final
            refuse(is_empty, mask, f"{name}[{MASK_KEY!r}]", "it allows only arms that have been removed")
        return obs

    def check_floor(self, obs: Nest, floor: float | None) -> None:
        """Raises if checked requests have too many candidates for each to get the probability `floor`."""

    def as_batch(self, batch: Nest) -> Mapping[str, Nest]:
        """A caller's log as a dict with `obs`, `actions` and `rewards`."""
        return as_log(batch)

    def check_logged_obs(self, obs: Nest) -> Nest:
        """`check_obs` for logged rows, whose masks may predate some arms, or allow none."""
        obs = obs if self.mask is None else with_full_mask(obs, int(self.action_space.n))
        return self.check_obs(obs, final=np.True_)

    def slots_as_rows(self, batch: Mapping[str, Nest]) -> tuple[Columns, np.ndarray]:
        """Unrolls a log of slates. Its `weights` may be for whole slates or for slots.

        Returns:
            A row for each filled slot, and which slots those are, [B, k].
        """
        obs, names = self.check_logged_obs(batch["obs"]), np.array(batch["actions"], object)
        count = len(nests.flatten(obs)[0])
        if names.ndim != 2 or len(names) != count:
            raise DataError(f"actions has shape {names.shape}, but slates for {count} rows of obs need ({count}, k).")
        is_filled = self.is_filled(names)
        rows = {"obs": take_rows(obs, np.nonzero(is_filled)[0]), "actions": names[is_filled]}
        for name in batch.keys() & {"rewards", "action_prob", "weights"}:
            column = np.asarray(batch[name])
            if column.shape != names.shape and not (name == "weights" and column.shape == (count,)):
                raise DataError(f"{name} has shape {column.shape}, but needs one number for each slot: {names.shape}.")
            column = np.where(is_filled, column.reshape(count, -1), 0)
            rows[name] = as_array(column, name, np.float64)[is_filled]
        return rows, is_filled

    def played_only(self, obs: Nest, actions: np.ndarray) -> tuple[Nest, np.ndarray]:
        """Reduces checked rows to what the model learns from: (observations without a mask, zero-based arms)."""
        if isinstance(obs, dict):
            obs = {key: part for key, part in obs.items() if key != MASK_KEY}
        return obs, actions.astype(np.int64) - self.start

    def rows_for_refit(self, obs: Nest, actions: np.ndarray) -> tuple[Nest, np.ndarray]:
        """`played_only`, with anything else that a later refit needs of these rows."""
        return self.played_only(obs, actions)

    def obs_from_leaves(self, leaves: list[np.ndarray]) -> Nest:
        """Rebuilds the observations that `rows_for_refit` gave from their flat leaves."""
        return spaces.pack(without_mask(self.observation_space), iter(leaves))

    def encode_mask(self, obs: Nest) -> tf.Tensor | None:
        mask, available = self._own_mask(obs), self.arm_set.available()
        if available is None or mask is not None:
            return mask if available is None else mask & available
        first = self.features[0]
        values = spaces.pick(obs, first.path)
        lead = tf.shape(values)[: len(values.shape) - len(first.leaf.shape or ())]
        return tf.broadcast_to(available, tf.concat([lead, tf.shape(available)], 0))

    def _own_mask(self, obs: Nest) -> tf.Tensor | None:
        if self.mask is not None and self.arm_set.has_room:  # The layout of `mask` is for the present number of arms.
            return tf.cast(obs[MASK_KEY], tf.float32) > 0
        return super().encode_mask(obs)

    def _encode(self, feature: Feature, values: tf.Tensor) -> tf.Tensor:
        if not isinstance(feature.leaf, gym_spaces.Box) or feature.leaf.dtype == np.uint8:
            return feature.encode(values)
        values = tf.convert_to_tensor(values)
        return values if values.dtype.is_floating else tf.cast(values, tf.float64)

    def check_batch(self, batch: Mapping[str, Nest], lead: int = 1) -> Columns:
        if self.mask is not None and lead == 1 and "obs" in batch:
            batch = {**batch, "obs": with_full_mask(batch["obs"], int(self.action_space.n))}
        columns = super().check_batch(batch, lead)
        if "action_prob" in columns:
            check_propensities(columns["action_prob"])
        has_mask = "obs" in columns and isinstance(columns["obs"], dict) and MASK_KEY in columns["obs"]
        if has_mask and "actions" in columns and "loss_mask" not in columns:
            mask = nests.flatten(columns["obs"][MASK_KEY])[0]
            refuse_unknown_items(columns["actions"], mask.reshape(*mask.shape[:lead], -1) > 0, self.start)
        return columns

    def free_axes(self, path: spaces.Path) -> int:
        """How many leading axes of an observation's leaf may change their size from call to call."""
        return 2 if path == (MASK_KEY,) and self.arm_set.has_room else 1


class CandidateCodec(BanditCodec):
    """The encoder for observations with "item" [K, d]. K may vary, and checked observations always have a mask."""

    def __init__(self, observation_space: gym_spaces.Dict, action_space: DiscreteSpace) -> None:
        super().__init__(observation_space, action_space)
        self.mask = None  # Its layout is for a fixed number of actions.
        self._obs_checker = _CandidateChecker(observation_space)

    def check_obs(
        self, obs: Nest, name: str = "obs", lead: int = 1, final: np.ndarray | np.bool_ | None = None
    ) -> Nest:
        obs = self._obs_checker(self.column_order.arranged(obs, self.observation_space, lead), name, lead)
        empty = ~obs[MASK_KEY].any(-1)
        if (empty if final is None else empty & ~final).any():
            row = f" in row {np.argwhere(empty)[0][0]}" if lead else ""
            raise DataError(f"{name}[{MASK_KEY!r}] is all zero{row}, which leaves no candidates.")
        return obs

    def check_actions(self, actions: Nest, name: str = "actions", lead: int = 1) -> np.ndarray:
        """Only `check_batch`, which sees the candidates, can tell whether they are in range."""
        actions = as_array(actions, name, np.int64)
        if actions.ndim != lead:
            raise DataError(f"{name} must hold one number for each row, but has shape {actions.shape}.")
        return actions

    def check_floor(self, obs: Nest, floor: float | None) -> None:
        if floor and (counts := obs[MASK_KEY].sum(-1)).max(initial=0) * floor > 1 + 1e-9:
            raise DataError(
                f"probability_floor is {floor}, which allows {int(1 / floor + 1e-9)} candidates, but obs has "
                f"{counts.max()} in row {counts.argmax()}. Lower the floor, or offer fewer."
            )

    def played_only(self, obs: Nest, actions: np.ndarray) -> tuple[Nest, np.ndarray]:
        obs, arms = super().played_only(obs, actions)
        return obs | {ITEM_KEY: obs[ITEM_KEY][np.arange(len(arms)), arms, None]}, np.zeros_like(arms)

    def _own_mask(self, obs: Nest) -> tf.Tensor | None:
        return tf.cast(obs[MASK_KEY], tf.float32) > 0 if MASK_KEY in obs else None

    def obs_specs(self) -> Nest:
        specs = super().obs_specs()
        for key in specs.keys() & {ITEM_KEY, MASK_KEY}:
            specs[key] = tf.TensorSpec([None, None, *specs[key].shape[2:]], specs[key].dtype)
        return specs

    def free_axes(self, path: spaces.Path) -> int:
        return 2 if path in ((ITEM_KEY,), (MASK_KEY,)) else 1


class _CandidateChecker(SpaceChecker):
    """Checks observations that list their own items, and pads the shorter lists."""

    def __init__(self, space: gym_spaces.Dict) -> None:
        super().__init__(space, "observation space")
        self._item = cast(gym_spaces.Box, space[ITEM_KEY])
        rest = {key: part for key, part in space.spaces.items() if key not in (ITEM_KEY, MASK_KEY)}
        self._check_context = SpaceChecker(gym_spaces.Dict(rest), "observation space") if rest else None

    def __call__(self, value: Nest, name: str, lead: int = 1) -> Nest:
        value = as_columns(value, name) if lead == 1 else value
        self._pick(value, (ITEM_KEY,), name)
        items, mask = check_candidates(value, name, lead, self._item.dtype)
        if items.shape[-1] != self._item.shape[1]:
            raise DataError(
                f"{name}[{ITEM_KEY!r}] has shape {items.shape}, but each item needs {self._item.shape[1]} features."
            )
        context = {} if self._check_context is None else self._check_context(value, name, lead)
        for path, _ in self._check_context.leaves[:1] if self._check_context else ():
            if (rows := spaces.pick(context, path).shape[:lead]) != items.shape[:lead]:
                raise DataError(
                    f"{spaces.describe(name, path)} has {rows} rows, but {name}[{ITEM_KEY!r}] has {items.shape[:lead]}."
                )
        return context | {ITEM_KEY: items, MASK_KEY: mask}


def take_rows(columns: Nest, index: slice | np.ndarray) -> Nest:
    """The rows `index` of every leaf."""
    return nests.map_leaves(lambda leaf: leaf[index], columns)


def has_items(space: gym_spaces.Space) -> TypeGuard[gym_spaces.Dict]:
    """Whether observations of this space list their candidates, as "item" [K, d]."""
    item = space.spaces.get(ITEM_KEY) if isinstance(space, gym_spaces.Dict) else None
    return isinstance(item, gym_spaces.Box) and len(item.shape) == 2


def as_log(batch: Nest) -> Mapping[str, Nest]:
    """Returns a caller's batch, after checking that it has the columns that every log needs."""
    if not isinstance(batch, Mapping):
        hint = " A table needs a bandit from BanditTFPolicy.from_logs." if hasattr(batch, "columns") else ""
        raise DataError(f"A batch is a tfrl.SampleBatch or a dict of columns, not {type(batch).__name__}.{hint}")
    for name in ("obs", "actions", "rewards"):
        if name not in batch:
            raise DataError(f"The batch has no column {name!r}; a log needs obs, actions and rewards.")
    return batch


def check_candidates(
    obs: Mapping[str, Nest], name: str, lead: int, dtype: DTypeLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Checks the items of observations, and pads and masks rows that have fewer than the longest.

    Args:
        obs: A dict with "item", and perhaps "action_mask".
        name: What error messages call it.
        lead: The number of batch axes.
        dtype: The items' dtype, or None to keep theirs.

    Returns:
        The items [..., K, d], and a bool mask [..., K].
    """
    item_name, mask_name = f"{name}[{ITEM_KEY!r}]", f"{name}[{MASK_KEY!r}]"
    items, lengths = _padded(obs[ITEM_KEY], item_name) if lead == 1 else (obs[ITEM_KEY], None)
    items = as_array(items, item_name, dtype)
    if items.ndim > lead and items.shape[lead] == 0:
        raise DataError(f"{item_name} has no candidates{' in row 0' if lead else ''}: give at least one item.")
    if items.ndim != lead + 2:
        axes = ", ".join(["batch"] * lead + ["items", "features"])
        raise DataError(f"{item_name} has shape {items.shape}, but needs shape ({axes}).")
    present = np.ones(items.shape[:-1], bool) if lengths is None else np.arange(items.shape[1]) < lengths[:, None]
    if MASK_KEY not in obs:
        return items, present
    mask, mask_lengths = _padded(obs[MASK_KEY], mask_name) if lead == 1 else (obs[MASK_KEY], None)
    mask = as_array(mask, mask_name)
    if mask.shape != present.shape:
        raise DataError(f"{mask_name} has shape {mask.shape}, but needs one entry for each item: {present.shape}.")
    if mask_lengths is not None:
        refuse(mask_lengths != present.sum(1), mask_lengths, f"The length of {mask_name}", "give one for each item")
    return items, present & (mask > 0)


def _padded(rows: Nest, name: str) -> tuple[Nest, np.ndarray | None]:
    """Pads ragged rows with zeros. Returns them and their former lengths, or `rows` and None if none differ."""
    if hasattr(rows, "to_numpy"):
        rows = rows.to_numpy()
    if not (isinstance(rows, list | tuple) or (isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim)):
        return rows, None
    if not all(hasattr(row, "__len__") for row in rows) or len({len(row) for row in rows}) < 2:
        return rows, None
    lengths = np.array([len(row) for row in rows])
    if not lengths.all():
        raise DataError(f"{name} has no candidates in row {lengths.argmin()}: give at least one item.")
    tail = np.shape(rows[0][0])
    padded = np.zeros((len(rows), lengths.max(), *tail))
    for index, row in enumerate(rows):
        try:
            padded[index, : len(row)] = np.asarray(row, float).reshape(len(row), *tail)
        except (TypeError, ValueError):
            raise DataError(f"{name} is ragged: row {index} does not hold numbers of shape (items, *{tail}).") from None
    return padded, lengths


def with_full_mask(obs: Nest, arms: int) -> Nest:
    """Widens the masks of logged observations to `arms`. Arms that were added since count as forbidden."""
    obs = as_columns(obs, "obs")
    if not (isinstance(obs, Mapping) and MASK_KEY in obs):
        return obs
    mask = as_array(_padded(obs[MASK_KEY], f"obs[{MASK_KEY!r}]")[0], f"obs[{MASK_KEY!r}]")
    if mask.ndim == 2 and 0 < mask.shape[1] < arms:
        mask = np.pad(mask, [(0, 0), (0, arms - mask.shape[1])])
    return {**obs, MASK_KEY: mask}


def refuse_unknown_items(actions: np.ndarray, mask: np.ndarray, start: int) -> None:
    """Raises unless each action [...] points at one of its row's candidates, which `mask` [..., K] marks."""
    index, count = actions - start, mask.shape[-1]
    refuse((index < 0) | (index >= count), actions, "actions", f"that is outside the {count} items, from {start}")
    offered = np.take_along_axis(mask, index[..., None], -1)[..., 0]
    refuse(~offered, actions, "actions", "the row's own action_mask forbids that, or it is padding")


def check_propensities(probs: np.ndarray) -> None:
    refuse((probs <= 0) | (probs > 1), probs, "action_prob", "a probability must be in (0, 1]")


def holds_slates(batch: Mapping[str, Nest]) -> bool:
    """Whether `actions` is [B, k]. With a `loss_mask`, two axes are a runner's time and environments instead."""
    actions = batch["actions"]
    if isinstance(actions, list):
        return bool(actions) and isinstance(actions[0], list | tuple | np.ndarray) and "loss_mask" not in batch
    return getattr(actions, "ndim", 1) == 2 and "loss_mask" not in batch


def total_regret(batch: Mapping[str, Nest], count: int) -> float | None:
    """Sums the `regret` in the `infos` of `count` rows: a dict for each row, or of columns. None if absent."""
    infos = batch.get("infos")
    if infos is None or (isinstance(infos, Mapping) and "regret" not in infos):
        return None
    if isinstance(infos, Mapping):
        regrets = np.asarray(infos["regret"])
    else:
        infos = np.asarray(infos, object)
        found = [info.get("regret") if isinstance(info, Mapping) else None for info in infos.flat]
        if all(each is None for each in found):
            return None
        regrets = np.array([0.0 if each is None else each for each in found], object).reshape(infos.shape)
    if "loss_mask" in batch:
        regrets = regrets[np.asarray(batch["loss_mask"], bool)]
    if regrets.size != count:
        raise DataError(f"infos has {regrets.size} rows, but the batch's other columns have {count}.")
    return float(as_array(regrets, "infos['regret']", np.float64).sum())
