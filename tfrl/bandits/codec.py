"""The codec of bandits: float64 all the way, and as many candidates as a request brings."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.bandits.candidates import (
    ITEM_KEY,
    as_columns,
    as_log,
    check_candidates,
    check_propensities,
    refuse_unknown_items,
    with_whole_mask,
)
from tfrl.bandits.roster import Roster
from tfrl.codec.codec import Codec
from tfrl.codec.features import Feature, without_mask
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker, as_array, refuse


class BanditCodec(Codec):
    """For a fixed set of arms. Real-valued features keep their dtype, and the model widens them as it goes."""

    float_dtype = np.float64
    action_space: "gym_spaces.Discrete[np.integer]"

    def __init__(self, observation_space: gym_spaces.Space, action_space: "gym_spaces.Discrete[np.integer]") -> None:
        super().__init__(observation_space, action_space)
        self.roster = Roster(int(action_space.n))
        self.start = int(action_space.start)
        self.no_arm = min(-1, self.start - 1)
        self._column_order: list[object] | None = None

    @property
    def model_space(self) -> gym_spaces.Space:
        """The observation space as the model must know it."""
        return self.observation_space

    @property
    def rows_at_once(self) -> int | None:
        """The most rows that may be encoded together, if encoding makes them much larger."""
        return None

    def is_filled(self, names: Nest) -> np.ndarray:
        """Which slots of some slates hold an arm."""
        return as_array(names, "actions", np.int64) != self.no_arm

    def names_of(self, actions: np.ndarray) -> np.ndarray:
        """What callers know these actions as. They may hold `no_arm`."""
        return actions

    def actions_of(self, names: Nest, name: str = "actions") -> np.ndarray:
        """The reverse of `names_of`. Their range is not checked."""
        return as_array(names, name, np.int64)

    def check_obs(self, obs: Nest, name: str = "obs", lead: int = 1, final: Nest = None) -> Nest:
        self._warn_of_table(obs)
        return self._with_a_choice(super().check_obs(obs, name, lead, final), name, final)

    def _with_a_choice(self, obs: Nest, name: str, final: Nest) -> Nest:
        if self.roster.kind[0] and isinstance(obs, dict) and MASK_KEY in obs:
            mask = obs[MASK_KEY]
            is_empty = ~((mask > 0) & ~self.roster.is_removed).any(-1)
            is_empty = is_empty if final is None else is_empty & ~final
            refuse(is_empty, mask, f"{name}[{MASK_KEY!r}]", "it allows only arms that have been removed")
        return obs

    def warn_of_floor(self, obs: Nest, floor: float | None) -> None:
        """If checked observations have more candidates than can each have that probability."""

    def as_batch(self, batch: Nest) -> Mapping[str, Nest]:
        """A caller's log as columns."""
        return as_log(batch)

    def check_logged_obs(self, obs: Nest) -> Nest:
        """`check_obs` for rows that were served earlier, when there may have been other arms, or none to offer."""
        obs = obs if self.mask is None else with_whole_mask(obs, int(self.action_space.n))
        return self.check_obs(obs, final=np.True_)

    def _warn_of_table(self, obs: Nest) -> None:
        is_table = hasattr(obs, "columns") and isinstance(self.observation_space, gym_spaces.Box)
        if is_table and (order := list(obs.columns)) != self._column_order:
            before, self._column_order = self._column_order, order
            change = "" if before is None else f", and the last table had {before!r:.200}"
            warnings.warn(
                f"A table fills a Box by position, whatever its columns are called. This one has {order!r:.200}"
                f"{change}. To go by name, use BanditTFPolicy.from_logs. If position is meant, pass frame.to_numpy().",
                stacklevel=2,
            )

    def played_only(self, obs: Nest, actions: np.ndarray) -> tuple[Nest, np.ndarray]:
        """(as little of checked rows as a model learns from, the zero-based arms in that)."""
        if isinstance(obs, dict):
            obs = {key: part for key, part in obs.items() if key != MASK_KEY}
        return obs, actions.astype(np.int64) - self.start

    def to_keep(self, obs: Nest, actions: np.ndarray) -> tuple[Nest, np.ndarray]:
        """`played_only`, with all that a refit will need of these rows."""
        return self.played_only(obs, actions)

    def packed(self, leaves: list[np.ndarray]) -> Nest:
        """The observations of `to_keep`, from their leaves."""
        return spaces.pack(without_mask(self.observation_space), iter(leaves))

    def encode_mask(self, obs: Nest) -> tf.Tensor | None:
        mask, available = self._own_mask(obs), self.roster.available()
        if available is None or mask is not None:
            return mask if available is None else mask & available
        first = self.features[0]
        values = spaces.pick(obs, first.path)
        lead = tf.shape(values)[: len(values.shape) - len(first.leaf.shape or ())]
        return tf.broadcast_to(available, tf.concat([lead, available.shape], 0))

    def _own_mask(self, obs: Nest) -> tf.Tensor | None:
        return super().encode_mask(obs)

    def _encode(self, feature: Feature, values: tf.Tensor) -> tf.Tensor:
        if not isinstance(feature.leaf, gym_spaces.Box) or feature.leaf.dtype == np.uint8:
            return feature.encode(values)
        values = tf.convert_to_tensor(values)
        return values if values.dtype.is_floating else tf.cast(values, tf.float64)

    def check_batch(self, batch: Mapping[str, Any], lead: int = 1) -> dict[str, Any]:
        self._warn_of_table(batch.get("obs"))
        if self.mask is not None and lead == 1 and "obs" in batch:
            batch = {**batch, "obs": with_whole_mask(batch["obs"], int(self.action_space.n))}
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
        return 1


class CandidateCodec(BanditCodec):
    """For observations with "item" [K, d]. K is free, and a checked observation always has a mask."""

    def __init__(self, observation_space: gym_spaces.Dict, action_space: "gym_spaces.Discrete[np.integer]") -> None:
        super().__init__(observation_space, action_space)
        self.mask = None  # Its layout is for a fixed number of actions.
        self._obs_checker = _CandidateChecker(observation_space)

    def check_obs(self, obs: Any, name: str = "obs", lead: int = 1, final: Any = None) -> Any:
        obs = self._obs_checker(obs, name, lead)
        empty = ~obs[MASK_KEY].any(-1)
        if (empty if final is None else empty & ~final).any():
            row = f" in row {np.argwhere(empty)[0][0]}" if lead else ""
            raise DataError(f"{name}[{MASK_KEY!r}] is all zero{row}, which leaves no candidates.")
        return obs

    def check_actions(self, actions: Any, name: str = "actions", lead: int = 1) -> Any:
        """Only `check_batch`, which sees the candidates, can tell whether they are in range."""
        actions = as_array(actions, name, np.int64)
        if actions.ndim != lead:
            raise DataError(f"{name} must hold one number for each row, but has shape {actions.shape}.")
        return actions

    def warn_of_floor(self, obs: Nest, floor: float | None) -> None:
        if floor and obs[MASK_KEY].sum(-1).max(initial=0) * floor > 1 + 1e-9:
            warnings.warn(
                f"probability_floor is {floor}, which allows {int(1 / floor + 1e-9)} candidates. A row with more is "
                "chosen for uniformly, whatever has been learned. Lower the floor, or offer fewer.",
                stacklevel=2,
            )

    def played_only(self, obs: Nest, actions: np.ndarray) -> tuple[Nest, np.ndarray]:
        obs, arms = super().played_only(obs, actions)
        return obs | {ITEM_KEY: obs[ITEM_KEY][np.arange(len(arms)), arms, None]}, np.zeros_like(arms)

    def _own_mask(self, obs: Any) -> tf.Tensor | None:
        return tf.cast(obs[MASK_KEY], tf.float32) > 0 if MASK_KEY in obs else None

    def obs_specs(self) -> Any:
        specs = super().obs_specs()
        for key in specs.keys() & {ITEM_KEY, MASK_KEY}:
            specs[key] = tf.TensorSpec([None, None, *specs[key].shape[2:]], specs[key].dtype)
        return specs

    def free_axes(self, path: spaces.Path) -> int:
        return 2 if path in ((ITEM_KEY,), (MASK_KEY,)) else 1


class _CandidateChecker(SpaceChecker):
    def __init__(self, space: gym_spaces.Dict) -> None:
        super().__init__(space, "observation space")
        self._item: Any = space[ITEM_KEY]
        rest = {key: part for key, part in space.spaces.items() if key not in (ITEM_KEY, MASK_KEY)}
        self._check_context = SpaceChecker(gym_spaces.Dict(rest), "observation space") if rest else None

    def __call__(self, value: Any, name: str, lead: int = 1) -> Any:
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
