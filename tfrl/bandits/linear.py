"""Linear models of a bandit's rewards.

LinUCB: Li et al. 2010, arXiv:1003.0146. Linear Thompson sampling: Agrawal and Goyal 2013, arXiv:1209.3352.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.bandits.arm_choice import ArmDistribution, normal_points, odds_of_largest, without_masked
from tfrl.bandits.candidates import ITEM_KEY, has_items
from tfrl.bandits.ridge import BayesianRidge
from tfrl.codec.features import without_mask
from tfrl.config.options import Option, check_keys
from tfrl.errors import UnsupportedSpaceError
from tfrl.graph import seeds
from tfrl.graph.chunks import in_chunks, size_of
from tfrl.models.distributions import ActionDistribution
from tfrl.models.rl_module import SaveableModule

LINEAR_OPTIONS = {
    "lambda_": Option(1.0, "The ridge penalty. Without one, the first matrices would be singular.", float, above=0),
    "intercept": Option(True, "Add a constant feature.", bool),
}
ALPHA = Option(None, kind=float | None, low=0)
_MANY_ROWS = 256


class LinearModel(SaveableModule):
    """What the linear models share. They take encoded observations and give float64 [B, K].

    `model(obs)` gives the scores whose largest is played: expected rewards, upper bounds, or one posterior draw.
    `alpha` scales the uncertainty; None follows the scale of the rewards.
    """

    _share_of_error: ClassVar[float] = 1.0
    _may_round: ClassVar[bool] = False  # Whether float32 will do for the uncertainty of a large batch.

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        model_config: Mapping[str, Any] | None = None,
        *,
        alpha: float | None = None,
    ) -> None:
        settings = check_keys(LINEAR_OPTIONS, model_config or {}, "model")
        super().__init__(observation_space, action_space, settings, arguments={"alpha": alpha}, dtype="float64")
        self._fixed_alpha, self._intercept = ALPHA.check(alpha, "exploration_config.alpha"), settings["intercept"]
        self.ridge = BayesianRidge(*self._lay_out(without_mask(observation_space), action_space), settings["lambda_"])
        self.built = True

    def expected_rewards(self, obs: Any) -> tf.Tensor:
        """theta . x for each arm."""
        raise NotImplementedError

    def uncertainty(self, obs: Any) -> tf.Tensor:
        """alpha sqrt(x^T A^-1 x) for each arm."""
        return self.alpha() * tf.sqrt(self._variances(obs))

    def alpha(self) -> tf.Tensor:
        """Its present value for each regression."""
        if self._fixed_alpha is None:
            return self.ridge.reward_scale(self._share_of_error)
        return tf.constant(self._fixed_alpha, tf.float64, [self.ridge.count])

    def partial_fit(self, obs: Any, rewards: Any, arms: Any, weights: Any = None) -> tf.Tensor:
        """Learns from B rows: `rewards`, zero-based `arms` and `weights` are [B]. It can run in a `tf.function`.

        Returns whether the result was finite. If not, nothing changes.
        """
        obs, rewards = self._as_tensors(obs), _float64(rewards)
        weights = None if weights is None else _float64(weights)
        arms = tf.cast(arms, tf.int32)

        def features(rows: slice) -> tf.Tensor:
            return self._played(nests.map_leaves(lambda leaf: leaf[rows], obs), arms[rows])

        return self.ridge.fit(features, rewards, arms if self.ridge.count > 1 else tf.zeros_like(arms), weights)

    def call(self, obs: Any, training: bool = False) -> tf.Tensor:
        return self.expected_rewards(obs)

    def __call__(self, obs: Any, **kwargs: Any) -> tf.Tensor:
        return super().__call__(self._as_tensors(obs), **kwargs)

    def forward_inference(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {"action_dist_inputs": self.expected_rewards(batch["obs"])}

    def forward_exploration(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {"action_dist_inputs": self.call(batch["obs"])}

    def get_train_action_dist_cls(self) -> type[ActionDistribution]:
        return ArmDistribution.for_space(self.action_space)  # type: ignore[arg-type]

    def _as_tensors(self, obs: Any) -> Any:
        space = without_mask(self.observation_space)  # type: ignore[arg-type]
        leaves = (spaces.pick(obs, path) for path, _ in spaces.leaves(space))
        return spaces.pack(space, (leaf if tf.is_tensor(leaf) else _float64(leaf) for leaf in leaves))

    def _joined(self, obs: Any, leaves: list[tuple[spaces.Path, int]]) -> tf.Tensor:
        """Some of an observation's leaves side by side, [B, their widths], and the intercept."""
        parts = [_float64(spaces.pick(obs, path)) for path, _ in leaves]
        rows = size_of(parts[0], 0)
        parts = [tf.reshape(part, [rows, width]) for part, (_, width) in zip(parts, leaves, strict=True)]
        return tf.concat([*parts, tf.ones([rows, 1], tf.float64)] if self._intercept else parts, 1)

    def _lay_out(self, space: Any, action_space: Any) -> tuple[int, int]:
        """(regressions, features in each)."""
        raise NotImplementedError

    def _played(self, obs: Any, arms: tf.Tensor) -> tf.Tensor:
        """The features [B, D] of the arms that were played."""
        raise NotImplementedError

    def _variances(self, obs: Any) -> tf.Tensor:
        """x^T A^-1 x for each arm."""
        raise NotImplementedError


@keras.saving.register_keras_serializable("tfrl")
class DiscreteLinearModel(LinearModel):
    """A regression for each arm, on all of the observation's features."""

    def _lay_out(self, space: Any, action_space: Any) -> tuple[int, int]:
        self._leaves = _widths(space)
        return int(action_space.n), sum(width for _, width in self._leaves) + self._intercept

    def _played(self, obs: Any, arms: tf.Tensor) -> tf.Tensor:
        return self._joined(obs, self._leaves)

    def expected_rewards(self, obs: Any) -> tf.Tensor:
        return tf.matmul(self._joined(obs, self._leaves), self.ridge.theta.value, transpose_b=True)

    def _variances(self, obs: Any) -> tf.Tensor:
        arms, size = self.ridge.count, self.ridge.size
        root = tf.convert_to_tensor(self.ridge.root.value)

        def of_rows(x: tf.Tensor) -> tf.Tensor:
            rows = size_of(x, 0)
            if not self._may_round or (isinstance(rows, int) and rows < _MANY_ROWS):
                return _squared_norms(root, x)
            if isinstance(rows, int):
                return _fast_norms(root, x)
            return tf.cond(rows < _MANY_ROWS, lambda: _squared_norms(root, x), lambda: _fast_norms(root, x))

        return tf.reshape(in_chunks(of_rows, arms * size, self._joined(obs, self._leaves)), [-1, arms])


@keras.saving.register_keras_serializable("tfrl")
class ParametricLinearModel(LinearModel):
    """One regression for all candidates, on the features of "item" [B, K, d]. K may differ between calls.

    The observation's other keys, such as "user" [B, u], are the context, and x holds the product of each of its
    features with each of the item's. The intercept is added to both, which brings in their own effects too.
    """

    def _lay_out(self, space: Any, action_space: Any) -> tuple[int, int]:
        if not has_items(space):
            raise UnsupportedSpaceError(f'{type(self).__name__} needs a Dict with "item", a Box [K, d], not {space}.')
        self._leaves = [(path, width) for path, width in _widths(space) if path != (ITEM_KEY,)]
        self._user_size = sum(width for _, width in self._leaves) + self._intercept if self._leaves else 1
        self._item_size = space[ITEM_KEY].shape[1] + self._intercept
        return 1, self._user_size * self._item_size

    def _factors(self, obs: Any, arms: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """(users [B, u], items [B, K, d]), or with `arms` only the items that were played, [B, d]."""
        items = _float64(obs[ITEM_KEY] if arms is None else tf.gather(obs[ITEM_KEY], arms, batch_dims=1))
        if self._intercept:
            items = tf.concat([items, tf.ones_like(items[..., :1])], -1)
        users = self._joined(obs, self._leaves) if self._leaves else tf.ones([size_of(items, 0), 1], tf.float64)
        return users, items

    def _played(self, obs: Any, arms: tf.Tensor) -> tf.Tensor:
        users, items = self._factors(obs, arms)
        return tf.reshape(users[:, :, None] * items[:, None], [size_of(users, 0), self.ridge.size])

    def expected_rewards(self, obs: Any) -> tf.Tensor:
        users, items = self._factors(obs)
        tastes = users @ tf.reshape(self.ridge.theta.value, [self._user_size, self._item_size])  # [B, d]
        return tf.linalg.matvec(items, tastes)

    def _by_user(self, vectors: tf.Tensor) -> tf.Tensor:
        """M vectors of coefficients [M, u x d] as [u, d x M], so that a product with users gives their tastes."""
        return tf.reshape(tf.transpose(vectors), [self._user_size, -1])

    def _variances(self, obs: Any) -> tf.Tensor:
        users, items = self._factors(obs)
        root, size = self.ridge.root.value[0], self._item_size
        if not self._leaves:
            return tf.reduce_sum(tf.square(tf.tensordot(items, root, [[2], [1]])), 2)
        root = self._by_user(root)

        def of_rows(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
            # Each user has a d x d covariance of tastes, so no item's u x d features are ever formed.
            spread = tf.reshape(users @ root, [-1, size, self.ridge.size])
            covariance = tf.matmul(spread, spread, transpose_b=True)
            return tf.maximum(tf.reduce_sum((items @ covariance) * items, 2), 0.0)

        return in_chunks(of_rows, size * (self.ridge.size + size_of(items, 1)), users, items)


class _UpperBounds(LinearModel):
    _may_round = True

    def call(self, obs: Any, training: bool = False) -> tf.Tensor:
        return self.expected_rewards(obs) + self.uncertainty(obs)


class _PosteriorDraws(LinearModel):
    # Random scores disturb the ranking of all arms at once, where bounds only lift the doubtful ones.
    _share_of_error = 0.55

    def forward_exploration(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The log-probabilities that each arm's draw is the largest of those allowed."""
        odds = self._odds(batch["obs"], batch.get("action_mask"))
        return {"action_dist_inputs": tf.where(odds == 0, tf.constant(-1e9, tf.float64), tf.math.log(odds))}

    def _odds(self, obs: Any, mask: tf.Tensor | None) -> tf.Tensor:
        raise NotImplementedError


@keras.saving.register_keras_serializable("tfrl")
class DiscreteLinearModelUCB(_UpperBounds, DiscreteLinearModel):
    """A regression for each arm, scored by theta . x + alpha sqrt(x^T A^-1 x)."""


@keras.saving.register_keras_serializable("tfrl")
class ParametricLinearModelUCB(_UpperBounds, ParametricLinearModel):
    """One regression over item features, scored by theta . x + alpha sqrt(x^T A^-1 x)."""


@keras.saving.register_keras_serializable("tfrl")
class DiscreteLinearModelThompsonSampling(_PosteriorDraws, DiscreteLinearModel):
    """A regression for each arm, scored by a draw from N(theta, alpha^2 A^-1) for each row."""

    def call(self, obs: Any, training: bool = False) -> tf.Tensor:
        mean = self.expected_rewards(obs)
        return mean + self.uncertainty(obs) * _noise(tf.shape(mean))

    def _odds(self, obs: Any, mask: tf.Tensor | None) -> tf.Tensor:
        mean = self.expected_rewards(obs)
        return tf.ensure_shape(odds_of_largest(mean, self.uncertainty(obs), mask), mean.shape)


@keras.saving.register_keras_serializable("tfrl")
class ParametricLinearModelThompsonSampling(_PosteriorDraws, ParametricLinearModel):
    """One regression over item features, scored by a draw from N(theta, alpha^2 A^-1) for each row."""

    def call(self, obs: Any, training: bool = False) -> tf.Tensor:
        users, items = self._factors(obs)
        draws = self._coefficients(_noise([size_of(users, 0), self.ridge.size]))
        tastes = tf.einsum("bu,bud->bd", users, tf.reshape(draws, [-1, self._user_size, self._item_size]))
        return tf.linalg.matvec(items, tastes)

    def _coefficients(self, noise: tf.Tensor) -> tf.Tensor:
        return self.ridge.theta.value + self.alpha() * (noise @ self.ridge.root.value[0])

    def _odds(self, obs: Any, mask: tf.Tensor | None) -> tf.Tensor:
        """Items share theta, so their scores are correlated and the odds have no closed form.

        They are the shares of wins among fixed points of the posterior: the same each time that they are asked for.
        """
        points = normal_points(self.ridge.size)
        draws = self._by_user(self._coefficients(tf.constant(points)))
        users, items = self._factors(obs)
        count, size = size_of(items, 1), self._item_size

        def of_rows(users: tf.Tensor, items: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
            tastes = tf.reshape(users @ draws, [-1, size, len(points)])
            scores = tf.matmul(tastes, items, transpose_a=True, transpose_b=True)  # [b, points, K]
            allowed = without_masked(scores, mask[:, None])
            # Equal items share their wins.
            wins = tf.cast(allowed == tf.reduce_max(allowed, 2, keepdims=True), tf.float64)
            odds = tf.reduce_mean(wins / tf.reduce_sum(wins, 2, keepdims=True), 1)
            return tf.where(tf.math.is_finite(scores[:, 0]), odds, math.nan)

        mask = tf.ones_like(items[..., 0], tf.bool) if mask is None else mask
        return in_chunks(of_rows, len(points) * (count + size), users, items, mask)


def _squared_norms(root: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """|root_k x_b|^2, from [K, D, D] and [B, D] to [B, K]."""
    arms, size, _ = root.shape
    whitened = tf.square(tf.matmul(tf.reshape(root, [arms * size, size]), x, transpose_b=True))
    return tf.transpose(tf.reduce_sum(tf.reshape(whitened, [arms, size, -1]), 1))


def _fast_norms(root: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`_squared_norms` in float32, at a third of the cost, unless cancellation would leave under five digits."""
    rough_root, rough_x = tf.cast(root, tf.float32), tf.cast(x, tf.float32)
    norms = _squared_norms(rough_root, rough_x)
    uncancelled = tf.matmul(tf.square(rough_x), tf.reduce_sum(tf.square(rough_root), 1), transpose_b=True)
    is_sound = tf.reduce_all((norms > 1e-3 * uncancelled + 1e-20) & (norms < 1e20))
    return tf.cond(is_sound, lambda: tf.cast(norms, tf.float64), lambda: _squared_norms(root, x))


def _widths(space: gym_spaces.Space) -> list[tuple[spaces.Path, int]]:
    """Each leaf's number of features, with categories one-hot."""

    def width(leaf: Any) -> int:
        if isinstance(leaf, gym_spaces.MultiDiscrete):
            return int(leaf.nvec.sum())
        return int(leaf.n) if isinstance(leaf, gym_spaces.Discrete) else math.prod(leaf.shape)

    return [(path, width(leaf)) for path, leaf in spaces.leaves(space, "observation space")]


def _float64(values: Any) -> tf.Tensor:
    # `tf.cast` would take a list of Python floats through float32.
    return tf.cast(values if tf.is_tensor(values) else np.asarray(values, np.float64), tf.float64)


def _noise(shape: Any) -> tf.Tensor:
    return tf.random.stateless_normal(shape, seeds.unseeded(), dtype=tf.float64)
