"""From encoded observations to the features that a linear model regresses on.

A `Featurizer` arranges them, for separate arms or for items. `feature_maps` has those that make them non-linear.
"""

import math
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.bandits.arm_set import ArmSpace, capacity_of
from tfrl.bandits.encoding import ITEM_KEY, has_items
from tfrl.bandits.feature_maps import KernelFeatures, NetworkFeatures
from tfrl.codec.leaf_codecs import encode_observation
from tfrl.errors import ConfigError, UnsupportedSpaceError
from tfrl.graph.compilation import in_chunks, size_of
from tfrl.nests import Nest

USER_KEY = "user"
# A training pass is given a list, to which a Keras model adds its own losses.
Losses = list[tf.Tensor] | None


def parse_features(given: object, current: object, name: str) -> object:
    if given is None or isinstance(given, keras.Layer) or (isinstance(given, str) and given == "kernel"):
        return given
    raise ConfigError(f'{name} must be "kernel", a Keras 3 model or None, not {given!r}.')


class CatalogueSpace(gym_spaces.Dict):
    """Observations that hold only a "user". The candidates are always the first K rows of `items`."""

    def __init__(self, user: gym_spaces.Box, items: tf.Variable) -> None:
        super().__init__({USER_KEY: user})
        self.catalogue = items


class Featurizer:
    """Makes the features of `count` regressions, `size` for each. The last is the intercept, if there is one."""

    count: int
    size: int
    factors: tuple[int, ...]  # Its features are all products of one from each of these many.
    has_level: bool
    features: KernelFeatures | NetworkFeatures | None = None

    def __init__(self, space: gym_spaces.Space, action_space: gym_spaces.Space, settings: Mapping[str, Nest]) -> None:
        self._intercept, self._leaves = settings["intercept"], _widths(space)
        # The rows of a variable that belong to arms. A policy sets it to `ArmSet.in_use`, which follows their number.
        self.in_use: Callable[[tf.Variable], tf.Tensor] = tf.convert_to_tensor
        if isinstance(action_space, ArmSpace):
            self.in_use = lambda rows: rows[: int(action_space.n)]

    def played(self, obs: Nest, arms: tf.Tensor, losses: Losses = None) -> tf.Tensor:
        """The features [B, D] of the zero-based `arms` [B] that were played."""
        raise NotImplementedError

    def kernel_inputs(self, obs: Nest, arms: tf.Tensor) -> tf.Tensor:
        """The inputs [B, width] that a kernel gets for the `arms` that were played."""
        raise NotImplementedError

    def _joined(self, obs: Nest) -> tf.Tensor:
        """The context's leaves side by side, [B, their widths]."""
        parts = [float64(spaces.pick(obs, path)) for path, _ in self._leaves]
        rows = size_of(parts[0], 0)
        parts = [tf.reshape(part, [rows, width]) for part, (_, width) in zip(parts, self._leaves, strict=True)]
        return tf.concat(parts, 1) if len(parts) > 1 else parts[0]

    def _with_intercept(self, x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, tf.ones_like(x[..., :1])], -1) if self._intercept else x


class ArmFeaturizer(Featurizer):
    """Features for a regression for each arm. All arms get the same: those of the whole observation."""

    has_level = True

    def __init__(self, space: gym_spaces.Space, action_space: gym_spaces.Space, settings: Mapping[str, Nest]) -> None:
        super().__init__(space, action_space, settings)
        self.count, width = capacity_of(action_space), sum(width for _, width in self._leaves)
        if isinstance(given := settings["features"], str):
            self.features = KernelFeatures(width)
            width = self.features.size
        elif given is not None:
            self.features = _network(given, [_example(space)])
            if not (len(self.features.shapes) == 1 and self.features.shapes[0][:1] == (1,)):
                raise ConfigError(f"model.features must give one tensor [batch, F], not {self.features.shapes}.")
            width = math.prod(self.features.shapes[0])
        self.size = width + self._intercept
        self.factors = (self.size,)

    def context(self, obs: Nest, losses: Losses = None) -> tf.Tensor:
        """The features [B, D] that all arms share."""
        if isinstance(self.features, NetworkFeatures):
            return self._with_intercept(tf.reshape(self.features.of(obs, losses)[0], [-1, self.size - self._intercept]))
        x = self._joined(obs)
        return self._with_intercept(x if self.features is None else self.features.of(x))

    def played(self, obs: Nest, arms: tf.Tensor, losses: Losses = None) -> tf.Tensor:
        return self.context(obs, losses)

    def kernel_inputs(self, obs: Nest, arms: tf.Tensor) -> tf.Tensor:
        return self._joined(obs)


class ItemFeaturizer(Featurizer):
    """Features for one regression over all items: the outer product of the user's and the item's.

    Those have `user_size` and `item_size` numbers. A kernel, or a Keras model with one output, gives the features of a
    user and an item together. They count as the item's, and the user's are then a constant.
    """

    count = 1

    def __init__(self, space: gym_spaces.Space, action_space: gym_spaces.Space, settings: Mapping[str, Nest]) -> None:
        self.catalogue: tf.Variable | None = space.catalogue if isinstance(space, CatalogueSpace) else None
        if self.catalogue is None and not has_items(space):
            raise UnsupportedSpaceError(f'A model of items needs a Dict with "item", a Box [K, d], not {space}.')
        super().__init__(space, action_space, settings)
        self._leaves = [(path, width) for path, width in self._leaves if path != (ITEM_KEY,)]
        self.has_level = self.catalogue is not None
        user = sum(width for _, width in self._leaves)
        item = (spaces.pick(space, (ITEM_KEY,)) if self.catalogue is None else self.catalogue).shape[1]
        self._takes_pairs = False
        if isinstance(given := settings["features"], str):
            self.features = KernelFeatures(user + item)
            user, item, self._takes_pairs = 0, self.features.size, True
        elif given is not None:
            user, item = self._adopt(given, _example(space) | {ITEM_KEY: tf.fill([1, 3, item], np.float64(0.5))})
        self.has_users = user > 0
        self.shares_items = self.catalogue is not None and self.has_users
        self.user_size, self.item_size = user + self._intercept if user else 1, item + self._intercept
        self.size, self.factors = self.user_size * self.item_size, (self.user_size, self.item_size)

    def _adopt(self, network: keras.Layer, lists: Nest) -> tuple[int, int]:
        """Wraps a Keras model, which takes lists [B, K, d] or a row for each item. Returns (user, item) widths."""
        pairs = _as_pairs(lists)
        self.features = features = _network(network, [pairs, lists])
        self._takes_pairs, shapes = features.example() is pairs, features.shapes
        leads = ((3,), (3,)) if self._takes_pairs else ((1,), (1, 3))
        if len(shapes) == 2 and all(shape[:-1] == lead for shape, lead in zip(shapes, leads, strict=True)):
            return shapes[0][-1], shapes[1][-1]
        if len(shapes) == 1 and shapes[0][: len(leads[1])] == leads[1]:
            return 0, math.prod(shapes[0]) // 3
        raise ConfigError(
            "With items, model.features must give features for each candidate, or two towers: "
            f'{{"user": ..., "item": ...}}. For one user and 3 items it gave the shapes {shapes}.'
        )

    def count_items(self, obs: Nest) -> int | tf.Tensor:
        return size_of(obs[ITEM_KEY], 1) if self.catalogue is None else size_of(self.in_use(self.catalogue), 0)

    def over_rows(
        self, function: Callable[..., tf.Tensor], cost: int | tf.Tensor | None, obs: Nest, *more: tf.Tensor
    ) -> tf.Tensor:
        """Computes `function(users [b, u], items [b, K, d], *more)` -> [b, K], in chunks of b rows.

        `cost` is the size of its temporaries for one row, or None if they are small. If `shares_items`, items are [1,
        K, d].
        """
        if self.features is not None:
            cost = self.count_items(obs) * self.item_size + (0 if cost is None else cost)
        leaves = nests.flatten(obs)

        def of_rows(*parts: tf.Tensor) -> tf.Tensor:
            own = nests.unflatten_as(obs, list(parts[: len(leaves)]))
            items = own[ITEM_KEY] if self.catalogue is None else self.in_use(self.catalogue)[None]
            return function(*self._factors(own, float64(items), self.shares_items), *parts[len(leaves) :])

        return of_rows(*leaves, *more) if cost is None else in_chunks(of_rows, cost, *leaves, *more)

    def played(self, obs: Nest, arms: tf.Tensor, losses: Losses = None) -> tf.Tensor:
        users, items = self._factors(obs, self._items_played(obs, arms)[:, None], False, losses)
        return tf.reshape(users[:, :, None] * items, [size_of(users, 0), self.size])

    def kernel_inputs(self, obs: Nest, arms: tf.Tensor) -> tf.Tensor:
        return self._with_context(obs, self._items_played(obs, arms))

    def _with_context(self, obs: Nest, items: tf.Tensor) -> tf.Tensor:
        return tf.concat([self._joined(obs), items], 1) if self._leaves else items

    def _items_played(self, obs: Nest, arms: tf.Tensor) -> tf.Tensor:
        if self.catalogue is None:
            return float64(tf.gather(obs[ITEM_KEY], arms, batch_dims=1))
        # Rows that were kept for a refit bring their items' features [B, d], as those were at the time.
        return float64(obs[ITEM_KEY]) if ITEM_KEY in obs else tf.gather(tf.identity(self.catalogue), arms)

    def _factors(
        self, obs: Nest, items: tf.Tensor, are_shared: bool, losses: Losses = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The users' features [B, u] and the items' [B, K, d], which are [1, K, d] if they `are_shared`."""
        rows, count = size_of(nests.flatten(obs)[0], 0), size_of(items, 1)
        users = None
        if self.features is None:
            users = self._joined(obs) if self._leaves else None
        elif isinstance(self.features, NetworkFeatures) and self.has_users:
            # Towers are independent, so each is run on its own rows, beside a stand-in for the other's.
            lists = obs | {ITEM_KEY: items}
            if are_shared or self._takes_pairs:
                users = self._outputs(obs | {ITEM_KEY: _for_rows(items[:, :1], rows)}, losses)[0]
                lists = nests.map_leaves(lambda leaf: leaf[:1], lists) if are_shared else lists
                items = self._outputs(lists, None if losses is None else [])[1]
            else:
                users, items = self._outputs(lists, losses)
            items = tf.reshape(items, [1 if are_shared else rows, count, self.item_size - self._intercept])
        else:
            items = self._outputs(obs | {ITEM_KEY: _for_rows(items, rows)}, losses)[0]
            items = tf.reshape(items, [rows, count, self.item_size - self._intercept])
        users = tf.ones([rows, 1], tf.float64) if users is None else self._with_intercept(users)
        return users, self._with_intercept(items)

    def _outputs(self, lists: Nest, losses: Losses) -> list[tf.Tensor]:
        assert self.features is not None
        inputs = _as_pairs(lists) if self._takes_pairs else lists
        if isinstance(self.features, KernelFeatures):
            return [self.features.of(self._with_context(inputs, inputs[ITEM_KEY]))]
        return self.features.of(inputs, losses)


def _for_rows(items: tf.Tensor, rows: int | tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(items, [rows, size_of(items, 1), items.shape[2]])


def _as_pairs(lists: Nest) -> Nest:
    """Turns observations with lists of items into a row for each candidate, [B x K, ...]."""
    items, context = lists[ITEM_KEY], {key: part for key, part in lists.items() if key != ITEM_KEY}
    context = nests.map_leaves(lambda leaf: tf.repeat(leaf, size_of(items, 1), 0), context)
    return context | {ITEM_KEY: tf.reshape(items, [-1, items.shape[2]])}


def _network(network: keras.Layer, examples: list[Nest]) -> NetworkFeatures:
    """Wraps a Keras model, with the first of the `examples` that it accepts as its form of input."""
    for example in examples:
        try:
            return NetworkFeatures(network, example)
        except (AssertionError, LookupError, TypeError, ValueError, tf.errors.OpError) as error:
            cause = error
    shapes = nests.map_leaves(lambda leaf: str(leaf.shape), example)
    raise ConfigError(
        f"model.features cannot take an observation of the shape {shapes}, in which categories are one-hot: {cause}"
    ) from cause


def _example(space: gym_spaces.Space) -> Nest:
    """One encoded observation."""

    def value(leaf: Nest) -> tf.Tensor:
        blank = spaces.zeros(leaf, 1)
        if isinstance(leaf, gym_spaces.Box) and leaf.dtype != np.uint8:
            return float64(blank + 0.5 * (blank.dtype.kind == "f"))
        return encode_observation(leaf, tf.constant(blank))

    return spaces.pack(space, (value(leaf) for _, leaf in spaces.leaves(space)))


def _widths(space: gym_spaces.Space) -> list[tuple[spaces.Path, int]]:
    """Each leaf's number of features, with categories one-hot."""

    def width(leaf: Nest) -> int:
        if isinstance(leaf, gym_spaces.MultiDiscrete):
            return int(leaf.nvec.sum())
        return int(leaf.n) if isinstance(leaf, gym_spaces.Discrete) else math.prod(leaf.shape)

    return [(path, width(leaf)) for path, leaf in spaces.leaves(space, "observation space")]


def float64(values: Nest) -> tf.Tensor:
    # `tf.cast` would take a list of Python floats through float32.
    return tf.cast(values if tf.is_tensor(values) else np.asarray(values, np.float64), tf.float64)
