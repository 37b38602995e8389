"""`Codec`: checks raw data, encodes it for a network, and decodes the network's actions and values."""

from collections.abc import Callable, Mapping

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec import leaf_codecs
from tfrl.codec.action_range import ActionRange
from tfrl.codec.constraints import Constraints
from tfrl.codec.features import Feature, features_of, state_settings, without_mask
from tfrl.codec.normalizers import ObservationNormalizer, RewardCentering, RewardNormalizer
from tfrl.codec.table_inputs import TableInputs
from tfrl.data.costs import COSTS, cost_columns
from tfrl.data.sample_batch import GLOBAL_STATES, STATE_COLUMNS, SampleBatch
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY
from tfrl.spaces.checks import SpaceChecker, as_array, refuse
from tfrl.spaces.masks import MaskLayout
from tfrl.tables.column_order import ColumnOrder

_FLAGS = ("terminateds", "truncateds", "loss_mask", "sequence_starts")
_SCALARS = {"rewards", "discounts", "weights", "action_logp", "action_prob"}
_SCALARS |= {"vf_preds", "advantages", "value_targets", "intrinsic_rewards"}
_VALUES = ("q_mean", "v_mean")


class Codec:
    """Checks raw data in NumPy, and encodes and decodes it in TensorFlow, for acting, learning and export.

    Args:
        observation_space: The environment's observations, with lists padded.
        action_space: The environment's actions.
        settings: A config's `model`.
    """

    float_dtype: type = np.float32  # Of rewards and other real-valued columns.
    largest_input = float(np.finfo(np.float32).max)  # An export refuses an observation beyond it.
    takes_missing = False  # Whether NaN in an observation stands for a missing value.
    checker_class = SpaceChecker
    inputs: TableInputs | None = None  # Those of an export, if observations come as a table.

    def __init__(
        self, observation_space: gym_spaces.Space, action_space: gym_spaces.Space, settings: Mapping[str, Nest] = {}
    ) -> None:
        self._settings = settings
        self.gives_channels_first = False  # For a model whose convolutions want that.
        self.obs_normalizer: ObservationNormalizer | None = None
        self.reward_normalizer: RewardNormalizer | RewardCentering | None = None
        self.constraints: Constraints | None = None
        self.is_legacy = False  # Whether they work as in release 0.2.0, which reported values in the loss's units.
        self.statistics: list[tf.Variable] = []  # All that the normalisers hold.
        self.has_experience: tf.Variable | None = None  # Whether they have counted a sample or a data set.
        self.tables: list[tf.lookup.StaticHashTable] = []  # Those that an export's signatures use before the model.
        self.column_order = ColumnOrder()
        self.action_range = ActionRange(action_space)
        self.use_spaces(observation_space, action_space)
        self.state_codec: Codec | None = None  # For what a centralised critic sees.
        if (state_space := settings.get("state_space")) is not None:
            self.state_codec = Codec(spaces.from_json(state_space), action_space, state_settings(settings))

    def use_spaces(self, observation_space: gym_spaces.Space, action_space: gym_spaces.Space) -> None:
        """Sets the spaces. A bandit calls it again when its arms change."""
        self.observation_space, self.action_space = observation_space, action_space
        self._obs_checker = self.checker_class(observation_space, "observation space")
        self._action_checker = self.checker_class(action_space, "action space")
        self._model_space = without_mask(observation_space)
        self.features = features_of(self._model_space, self._settings)
        self._obs_checker.ids = {feature.path for feature in self.features if feature.embedding is not None}
        self.action_leaves = self._action_checker.leaves
        self.is_discrete = not any(isinstance(leaf, gym_spaces.Box) for _, leaf in self.action_leaves)
        # Like `check_actions`, for Box actions that were neither clipped nor rounded.
        self.check_draws = self.checker_class(leaf_codecs.draw_space(action_space), "action space")
        self.mask: MaskLayout | None = None
        if self._model_space is not observation_space:
            self.mask = MaskLayout(observation_space[MASK_KEY], action_space)  # type: ignore[index]

    @property
    def centers_rewards(self) -> bool:
        return isinstance(self.reward_normalizer, RewardCentering)

    # Checks, in NumPy.

    def check_obs(
        self, obs: Nest, name: str = "obs", lead: int = 1, final: np.ndarray | np.bool_ | None = None
    ) -> Nest:
        """Raw observations as checked arrays.

        Args:
            obs: The observations.
            name: What an error calls them.
            lead: How many leading axes they have.
            final: Marks the rows that end an episode, whose action mask may be empty.
        """
        obs = self._obs_checker(self.column_order.arranged(obs, self.observation_space, lead), name, lead)
        if self.mask is not None:
            self.mask.check(obs[MASK_KEY], name, final)
        return obs

    def check_actions(self, actions: Nest, name: str = "actions", lead: int = 1) -> Nest:
        return self._action_checker(actions, name, lead)

    def check_batch(self, batch: Mapping[str, Nest], lead: int = 1) -> Columns:
        """The columns that can be traced, as checked arrays that agree in their `lead` leading axes."""
        columns = {name: self._check_column(name, batch[name], lead) for name in batch if name != "infos"}
        columns = {name: column for name, column in columns.items() if column is not None}
        shapes: dict[tuple[int, ...], str] = {}
        for name, column in columns.items():
            nests.map_leaves(lambda leaf, name=name: shapes.setdefault(leaf.shape[:lead], name), column)
        if len(shapes) > 1:
            found = ", ".join(f"{name} has {shape[0] if len(shape) == 1 else shape}" for shape, name in shapes.items())
            raise DataError(f"The batch's columns differ in their number of rows: {found}.")
        if not shapes or 0 in next(iter(shapes)):
            raise DataError("The batch is empty.")
        if self.mask is not None and "obs" in columns:
            padding = ~columns["loss_mask"] if "loss_mask" in columns else None
            self.mask.check(columns["obs"][MASK_KEY], "obs", padding)
        return columns

    def _check_column(self, name: str, column: Nest, lead: int) -> Nest:
        if name in ("obs", "new_obs"):
            return self._obs_checker(self.column_order.arranged(column, self.observation_space, lead), name, lead)
        if self.state_codec is not None and name in GLOBAL_STATES.values():
            return self.state_codec.check_obs(column, name, lead)
        if name == "actions":
            return self.check_actions(column, name, lead)
        if name == "sampled_actions":
            return self.check_draws(column, name, lead)
        if name == COSTS and self.constraints is not None:
            return nests.map_leaves(lambda leaf: as_array(leaf, name, np.float32), column)
        if name in STATE_COLUMNS:
            return [as_array(part, name, np.float32) for part in column]
        if name in _FLAGS or name in _SCALARS:
            array = as_array(column, name, bool if name in _FLAGS else self.float_dtype)
            if array.ndim != lead:
                raise DataError(f"{name} must hold one number for each row, but has shape {array.shape}.")
            if name == "weights":
                refuse(array < 0, array, name, "a weight cannot be negative")
            return array
        if not isinstance(column, dict | tuple):
            column = np.asarray(column)
            if column.dtype.kind not in "fiub":
                return None  # Labels and the like ride along outside the trace.
        return nests.map_leaves(lambda leaf: self._check_other(leaf, name), column)

    def _check_other(self, leaf: npt.ArrayLike, name: str) -> np.ndarray:
        array = np.asarray(leaf)
        return as_array(array, name, self.float_dtype if array.dtype.kind == "f" else None)

    def obs_specs(self) -> Nest:
        """The `TensorSpec`s of a batch of raw observations."""
        if self.inputs is not None:
            return self.inputs.specs()
        leaves = self._obs_checker.leaves
        specs = (tf.TensorSpec([None, *(leaf.shape or ())], leaf.dtype) for _, leaf in leaves)
        return spaces.pack(self.observation_space, specs)

    def made_up_requests(self, size: int, rng: np.random.Generator) -> Nest:
        """Observations to test an export on, if they come as a table. Otherwise None."""
        return None if self.inputs is None else self.inputs.made_up(size, rng)

    def as_inputs(self, obs: Nest) -> Nest:
        """Raw observations in the layout of `obs_specs`."""
        return obs if self.inputs is None else self.inputs.of(obs)

    def ids_of(self, actions: Nest) -> Nest:
        """Actions as callers know them. Those of a policy that learned from a table may be its ids."""
        return actions

    def on_raw_columns(self, endpoints: Mapping[str, Callable[..., Columns]]) -> dict[str, Callable[..., Columns]]:
        """An export's `endpoints`, made to take the inputs of `obs_specs` and to give `ids_of` their actions."""
        return dict(endpoints)

    # Conversions, in TensorFlow. They take any leading axes.

    def encode_obs(self, obs: Nest) -> Nest:
        """What a model sees of raw observations: float32 leaves and int64 ids, without the action mask."""
        return spaces.pack(
            self._model_space, (self._encode(each, spaces.pick(obs, each.path)) for each in self.features)
        )

    def _encode(self, feature: Feature, values: tf.Tensor) -> tf.Tensor:
        if self.obs_normalizer is not None and feature.path in self.obs_normalizer.moments:
            values = leaf_codecs.arranged(feature.leaf, self.obs_normalizer(feature.path, values), feature.channels)
        else:
            values = feature.encode(values)
        return leaf_codecs.move_axis(values, -1, -3) if self.gives_channels_first and feature.is_image else values

    def encode_mask(self, obs: Nest) -> tf.Tensor | None:
        """The mask of raw observations as one bool vector [..., choices], if they have one."""
        if self.mask is None:
            return None
        given = {
            path: leaf_codecs.reshape_tail(
                tf.cast(spaces.pick(obs[MASK_KEY], path), tf.float32), self.mask.rank(path), (size,)
            )
            for path, size in self.mask.pieces
            if path is not None
        }
        one = tf.ones_like(next(iter(given.values()))[..., :1])
        pieces = [given[path] if path is not None else one * tf.ones(size) for path, size in self.mask.pieces]
        return tf.concat(pieces, -1) > 0

    def encode_actions(self, actions: Nest) -> Nest:
        """The environment's actions as a distribution gives them: from 0, flat, and bounded ones in [-1, 1]."""
        if self.action_range.box is not None:
            return leaf_codecs.encode_action(self.action_range.box, actions)
        leaves = (leaf_codecs.encode_action(leaf, spaces.pick(actions, path)) for path, leaf in self.action_leaves)
        return spaces.pack(self.action_space, leaves)

    def decode_actions(self, actions: Nest) -> tuple[Nest, Nest]:
        """(actions that `env.step` accepts, the same before clipping)."""
        if self.action_range.box is not None:
            return leaf_codecs.decode_action(self.action_range.box, actions)
        pairs = [leaf_codecs.decode_action(leaf, spaces.pick(actions, path)) for path, leaf in self.action_leaves]
        legal, draws = (spaces.pack(self.action_space, iter(part)) for part in zip(*pairs, strict=True))
        return legal, draws

    def decode_values(self, values: tf.Tensor) -> tf.Tensor:
        """Converts values from the loss's units to those of the environment's rewards."""
        return values if self.reward_normalizer is None else values * self.reward_scale() + self.reward_offset()

    def reward_scale(self) -> tf.Tensor:
        """What one unit of a loss's rewards is worth in the environment's."""
        scale = tf.constant(1.0) if self.reward_normalizer is None else self.reward_normalizer.scale()
        return scale if self.constraints is None else scale * self.constraints.dilution()

    def reward_offset(self) -> tf.Tensor:
        """What a loss's value of 0 is worth in the environment's rewards."""
        offset = tf.constant(0.0) if self.reward_normalizer is None else self.reward_normalizer.offset()
        return offset if self.constraints is None else offset + self.constraints.offset()

    def value_range(self) -> tf.Tensor:
        """How far from 0 a loss's values may lie."""
        if self.reward_normalizer is None:
            raise ConfigError("value_range needs the statistics of normalize_rewards, which is off for this policy.")
        furthest = self.reward_normalizer.value_range()
        return furthest if self.constraints is None else self.constraints.value_range(furthest)

    def encode_rewards(self, raw: Mapping[str, Nest]) -> tf.Tensor:
        """The rewards of a raw batch as a loss sees them: normalised, and less the price of its costs."""
        rewards = raw["rewards"] if self.reward_normalizer is None else self.reward_normalizer(raw["rewards"], raw)
        return rewards if self.constraints is None else self.constraints.penalized(rewards, raw)

    def decode_rewards(self, rewards: tf.Tensor, raw: Mapping[str, Nest]) -> tf.Tensor:
        """Undoes `encode_rewards`, for `rewards` that a hook has changed since."""
        rewards = rewards if self.constraints is None else self.constraints.restored(rewards, raw)
        return rewards if self.reward_normalizer is None else self.reward_normalizer.restored(rewards, raw)

    def cost_columns(self, batch: Columns) -> Columns:
        """With constraints, the columns that they need, which come from the `infos` of a batch that lacks them."""
        return (
            {} if self.constraints is None or "rewards" not in batch else cost_columns(batch, self.constraints.limits)
        )

    def decode_stats(self, stats: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """A loss's statistics, with values and TD errors in the units of the environment's rewards."""
        decoded = {name: self.decode_values(each) if name in _VALUES else each for name, each in stats.items()}
        if self.reward_normalizer is not None and "td_error_mean" in stats:
            decoded["td_error_mean"] *= self.reward_scale()
        return decoded

    def note_experience(self) -> None:
        """Records that the normalisers see sampled data, so that they stop measuring training batches."""
        if self.has_experience is not None:
            self.has_experience.assign(True)

    def encode_step(self, obs: Nest, state: list[tf.Tensor]) -> SampleBatch:
        """What a model sees while acting."""
        return self.encode({"obs": obs, "state_in": list(state)} if state else {"obs": obs})

    def encode(self, raw: Mapping[str, Nest]) -> SampleBatch:
        """A batch of raw tensors made ready for a network. Masks move to `action_mask` and `new_action_mask`."""
        batch = SampleBatch(raw)
        batch.raw = raw
        for name, mask_name in (("obs", MASK_KEY), ("new_obs", "new_action_mask")):
            if name in raw:
                batch[name], mask = self.encode_obs(raw[name]), self.encode_mask(raw[name])
                if mask is not None:
                    batch[mask_name] = mask
            if self.state_codec is not None and GLOBAL_STATES[name] in raw:
                batch[GLOBAL_STATES[name]] = self.state_codec.encode_obs(raw[GLOBAL_STATES[name]])
        if "sampled_actions" in raw:
            batch["actions"] = batch["sampled_actions"] = self.encode_actions(raw["sampled_actions"])
        elif "actions" in raw:
            batch["actions"] = self.encode_actions(raw["actions"])
        if "rewards" in raw:
            batch["rewards"] = self.encode_rewards(raw)
        return batch
