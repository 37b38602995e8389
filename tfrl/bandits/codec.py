"""The codec of bandits: float64 all the way, and as many candidates as a request brings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.bandits.candidates import ITEM_KEY, as_columns, check_candidates, check_propensities, refuse_unknown_items
from tfrl.codec.codec import Codec
from tfrl.codec.features import Feature
from tfrl.errors import DataError
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker, as_array


class BanditCodec(Codec):
    """For a fixed set of arms. Real-valued features keep their dtype, and the model widens them as it goes."""

    float_dtype = np.float64

    def _encode(self, feature: Feature, values: tf.Tensor) -> tf.Tensor:
        if not isinstance(feature.leaf, gym_spaces.Box) or feature.leaf.dtype == np.uint8:
            return feature.encode(values)
        values = tf.convert_to_tensor(values)
        return values if values.dtype.is_floating else tf.cast(values, tf.float64)

    def check_batch(self, batch: Mapping[str, Any], lead: int = 1) -> dict[str, Any]:
        columns = super().check_batch(batch, lead)
        if "action_prob" in columns:
            check_propensities(columns["action_prob"])
        return columns

    def free_axes(self, path: spaces.Path) -> int:
        """How many leading axes of an observation's leaf may change their size from call to call."""
        return 1


class CandidateCodec(BanditCodec):
    """For observations with "item" [K, d]. K is free, and a checked observation always has a mask."""

    def __init__(self, observation_space: gym_spaces.Dict, action_space: gym_spaces.Discrete) -> None:
        super().__init__(observation_space, action_space)
        self.mask = None  # Its layout is for a fixed number of actions.
        self._start = int(action_space.start)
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

    def check_batch(self, batch: Mapping[str, Any], lead: int = 1) -> dict[str, Any]:
        columns = super().check_batch(batch, lead)
        if "obs" in columns and "actions" in columns and "loss_mask" not in columns:
            refuse_unknown_items(columns["actions"], columns["obs"][MASK_KEY], self._start)
        return columns

    def encode_mask(self, obs: Any) -> tf.Tensor | None:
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
