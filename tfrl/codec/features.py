"""How each leaf of an observation is read: as numbers, categories, an image, ids, or the items of a list."""

import dataclasses
import warnings
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.codec import leaf_codecs
from tfrl.errors import ConfigError, UnsupportedSpaceError, printable, refuse_new, suggest, warn_idle
from tfrl.nests import Nest
from tfrl.spaces import MASK_KEY, lists

_MANY_CATEGORIES = 5_000
_EXACT_IN_FLOAT32 = 2**24


@dataclasses.dataclass(frozen=True)
class Feature:
    """One leaf of an observation, and how a model is to read it."""

    path: spaces.Path
    key: str  # Its name in the model's settings.
    leaf: spaces.Leaf  # In a list, that of one item: values then have a further leading axis.
    channels: str | None  # The setting: "first", "last", or None to guess.
    embedding: int | None = None  # The width, if it holds ids.
    list_path: spaces.Path | None = None  # The path of its list, if it is an item or the mask of one.
    may_be_frames: bool = False

    @property
    def is_item(self) -> bool:
        return self.list_path is not None and self.path[len(self.list_path)] == lists.ITEMS

    @property
    def is_image(self) -> bool:
        return self.embedding is None and spaces.is_image(self.leaf, self.channels)

    @property
    def frame(self) -> gym_spaces.Box | None:
        """For a stack of colour frames, [T, H, W, C] or [T, C, H, W], the space of one."""
        if not (self.may_be_frames and isinstance(self.leaf, gym_spaces.Box) and len(self.leaf.shape) == 4):
            return None
        one = gym_spaces.Box(0, 1, self.leaf.shape[1:])
        depth = one.shape[0 if spaces.is_channels_first(one, self.channels) else 2]
        is_frame = self.embedding is None and spaces.is_image(one, self.channels) and (self.channels or depth <= 4)
        return one if is_frame else None

    @property
    def is_normalizable(self) -> bool:
        is_bytes_of_image = self.is_image and self.leaf.dtype == np.uint8
        return isinstance(self.leaf, gym_spaces.Box) and self.embedding is None and not is_bytes_of_image

    @property
    def is_scaled_image(self) -> bool:
        """Whether it is an image, or a stack of them, whose bounds already bring it to unit scale."""
        if not (isinstance(self.leaf, gym_spaces.Box) and (self.is_image or self.frame)):
            return False
        is_divided = self.leaf.dtype == np.uint8 or (self.is_image and (self.leaf.high == 255).all())
        return bool(is_divided or ((self.leaf.low >= -1).all() and (self.leaf.high == 1).all()))

    def encode(self, values: tf.Tensor) -> tf.Tensor:
        """What a model sees of raw values, unless they are normalised."""
        if self.embedding is not None:
            return tf.cast(values, tf.int64)
        return leaf_codecs.encode_observation(self.leaf, tf.convert_to_tensor(values), self.channels)


def without_mask(space: gym_spaces.Space) -> gym_spaces.Space:
    """The part of an observation space that a model sees."""
    if not (isinstance(space, gym_spaces.Dict) and MASK_KEY in space.spaces):
        return space
    if len(space) == 1:
        raise UnsupportedSpaceError("The observation has only an action_mask. Add a key for what is observed.")
    return gym_spaces.Dict({key: part for key, part in space.spaces.items() if key != MASK_KEY})


def seen_space(space: gym_spaces.Space, settings: Mapping[str, Nest]) -> gym_spaces.Space:
    """The observation space as a model sees it: lists padded, and without the action mask."""
    return without_mask(lists.with_padding(space, settings.get("max_lengths", {})))


def state_settings(settings: Mapping[str, Nest]) -> dict[str, Nest]:
    """Those of a config's `model` that also hold for the state of the whole environment."""
    return {"channels": settings.get("channels")}


def features_of(space: gym_spaces.Space, settings: Mapping[str, Nest]) -> list[Feature]:
    """The `Feature` of each leaf of a `seen_space`, in order. `settings` are a config's `model`."""
    widths, padded, features = settings.get("embeddings", {}), dict(lists.lists_in(space)), []
    for path, leaf in spaces.leaves(space, "observation space"):
        key, list_path = lists.key_of(path), next((each for each in padded if path[: len(each)] == each), None)
        if list_path is not None and path[len(list_path)] == lists.ITEMS:
            inner = path[len(list_path) + 1 :]
            key, leaf = lists.key_of(list_path + inner), spaces.pick(padded[list_path].item, inner)
        if key in widths and (
            leaf.dtype is None or leaf.dtype.kind not in "iu" or isinstance(leaf, gym_spaces.MultiBinary)
        ):
            raise ConfigError(f"model.embeddings names {key!r}, but {leaf} holds no ids. Give it an integer dtype.")
        may_be_frames = not settings.get("legacy_images")
        features.append(Feature(path, key, leaf, settings.get("channels"), widths.get(key), list_path, may_be_frames))
    for key in widths.keys() - (known := {feature.key for feature in features}):
        raise ConfigError(f"model.embeddings names {key!r}, which the observation lacks. {suggest(key, known)}")
    return features


def check_doubts(features: list[Feature], normalizes: bool, has_embedding_layer: bool) -> None:
    """Refuses ids that would reach an `Embedding` changed, and warns of leaves that may be read otherwise than meant.

    Args:
        features: The observation's leaves.
        normalizes: Whether observations are normalised.
        has_embedding_layer: Whether the model has a Keras `Embedding`.
    """
    if features[0].channels is not None and not any(each.is_image or each.frame for each in features):
        warn_idle("model.channels", "the observation has no image, which is at least 5 x 5")
    # A model with an embedding layer expects ids. Once any key is embedded, the others are taken to be as meant.
    wants_ids = has_embedding_layer and all(each.embedding is None for each in features)
    for feature in features:
        if doubt := _doubt_about_channels(feature) or _doubt_about_ids(feature, normalizes, wants_ids):
            message = f"{spaces.describe('The observation', feature.path)}, {feature.leaf}, {doubt}"
            holds_ids = isinstance(feature.leaf, gym_spaces.Box) and feature.leaf.dtype.kind in "iu"
            if wants_ids and holds_ids and not feature.is_image:
                refuse_new(f"{message} Otherwise make it a Box of floats.")
            else:
                warnings.warn(message, stacklevel=2)


def _doubt_about_channels(feature: Feature) -> str | None:
    leaf = feature.leaf
    if (
        feature.channels is not None
        or not feature.is_image
        or not isinstance(leaf, gym_spaces.Box)
        or len(leaf.shape) != 3
    ):
        return None
    is_first = spaces.is_channels_first(leaf)
    depth, height, width = leaf.shape if is_first else leaf.shape[::-1]
    if depth <= 4 or height == width != depth:
        return None
    where = "first" if is_first else "last"
    return f'is read as {depth} channels, {where}. Say where they are: model={{"channels": "first"}} or "last".'


def _doubt_about_ids(feature: Feature, normalizes: bool, wants_ids: bool) -> str | None:
    leaf, advice = feature.leaf, f'If it holds ids, set model={{"embeddings": {{"{printable(feature.key)}": 16}}}}.'
    if feature.embedding is not None or feature.is_image or feature.frame or isinstance(leaf, gym_spaces.MultiBinary):
        return None
    if not isinstance(leaf, gym_spaces.Box):
        count = int(leaf.n if isinstance(leaf, gym_spaces.Discrete) else leaf.nvec.sum())
        return f"becomes {count:,} one-hot features. {advice}" if count >= _MANY_CATEGORIES or wants_ids else None
    is_integer, largest = leaf.dtype.kind in "iu", np.abs([leaf.low.astype(float), leaf.high.astype(float)]).max()
    if normalizes and (wants_ids or (is_integer and largest > 255)):
        return f"is normalised. {advice}"
    if wants_ids and leaf.dtype == np.uint8:
        return f"is scaled to [0, 1]. {advice}"
    return f"is rounded to float32. {advice}" if is_integer and largest > _EXACT_IN_FLOAT32 else None
