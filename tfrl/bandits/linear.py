"""Linear models of a bandit's rewards, and the distribution over arms that their scores give.

LinUCB: Li et al. 2010, arXiv:1003.0146. Linear Thompson sampling: Agrawal and Goyal 2013, arXiv:1209.3352.
"""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar, Self, TypeAlias

import keras
import tensorflow as tf
from gymnasium import spaces as gym_spaces
from numpy.typing import ArrayLike

from tfrl import nests, spaces
from tfrl.bandits.arm_set import capacity_of
from tfrl.bandits.encoding import ITEM_KEY
from tfrl.bandits.item_offsets import ItemOffsets
from tfrl.bandits.learned_prior import LearnedPrior
from tfrl.bandits.linear_features import (
    ArmFeaturizer,
    CatalogueSpace,
    Featurizer,
    ItemFeaturizer,
    float64,
    parse_features,
)
from tfrl.bandits.posterior import Prior
from tfrl.bandits.ridge import BayesianRidge, RewardLevel
from tfrl.bandits.thompson import item_points, mask_scores, normal_points, probability_of_largest
from tfrl.codec.features import without_mask
from tfrl.config.options import Option, check_keys
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.graph.compilation import in_chunks, size_of
from tfrl.models.distributions import ActionDistribution, Categorical
from tfrl.models.rl_module import SaveableModule
from tfrl.nests import Columns, Nest

Values: TypeAlias = tf.Tensor | ArrayLike

TIE = 1e-14  # Relative. A matrix product may round the scores of equal arms differently.

LINEAR_OPTIONS = {
    "lambda_": Option(
        None, "The ridge penalty. None: chosen by the evidence, or 1 with a fixed alpha.", float | None, above=0
    ),
    "intercept": Option(True, "Add a constant feature, to the context and to an item alike.", bool),
    "features": Option(
        None, 'What the regression is on: None for the observation, "kernel", or a Keras model.', parse=parse_features
    ),
    "refit_every": Option(
        None,
        "Rows between refits of a Keras model's trainable weights. None: 100, or a quarter of the kept rows if more.",
        int | None,
        low=1,
    ),
    "refit_rows": Option(
        50_000, "The latest rows that are kept to refit it on, in checkpoints and `get_weights` too.", int, low=1
    ),
}
ALPHA = Option(None, kind=float | None, low=0)
_MANY_ROWS = 256  # From here on, float32 is worth the check of its accuracy.


class ArmDistribution(Categorical):
    """`Categorical` over float64 inputs [B, K], for any K."""

    @classmethod
    def from_logits(cls, inputs: tf.Tensor) -> Self:
        dist = cls(mask_scores(inputs, cls.mask))
        dist.inputs = inputs
        return dist

    @property
    def logits(self) -> tf.Tensor:
        """The inputs, with -inf for each arm that is not allowed."""
        return self._logits

    def greedy(self) -> tf.Tensor:
        """Probabilities [B, K] that the best allowed arms share equally."""
        scores = self.logits
        best = tf.reduce_max(scores, 1, keepdims=True)
        is_best = tf.cast(scores >= best - TIE * tf.abs(best), tf.float64)
        return is_best / tf.reduce_sum(is_best, 1, keepdims=True)

    def allowed(self) -> tf.Tensor:
        """[B, K]: 1 for each arm that may be chosen, and 0 for the rest."""
        return tf.ones_like(self.inputs) if self.mask is None else tf.cast(self.mask, tf.float64)


class LinearModel(SaveableModule):
    """The base of the linear models, which take encoded observations and give float64 scores [B, K].

    `model(obs)` gives the scores whose largest is played: expected rewards, upper bounds, or one posterior draw.

    Args:
        observation_space: The space of the contexts, with the candidates' features if there are any.
        action_space: A `Discrete` space of the arms.
        model_config: The settings in `LINEAR_OPTIONS`, such as `lambda_` and `features`.
        alpha: Scales the uncertainty. None follows the scale of the rewards.
    """

    _alpha_factor: ClassVar[float] = 1.0
    _allows_float32: ClassVar[bool] = False  # Whether float32 will do for the uncertainty of a large batch.
    _featurizer_class: ClassVar[type[Featurizer]]
    reads_mask: ClassVar[bool] = False  # Whether what `forward_exploration` gives for one arm depends on the mask.

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        model_config: Mapping[str, Nest] | None = None,
        *,
        alpha: float | None = None,
    ) -> None:
        settings = check_keys(LINEAR_OPTIONS, model_config or {}, "model")
        super().__init__(observation_space, action_space, settings, arguments={"alpha": alpha}, dtype="float64")
        self._fixed_alpha = ALPHA.check(alpha, "exploration_config.alpha")
        self.featurizer = featurizer = self._featurizer_class(without_mask(observation_space), action_space, settings)
        shape, lambda_, intercept = (featurizer.count, featurizer.size), settings["lambda_"], settings["intercept"]
        # Checkpoints find variables by position, so these five must keep their order.
        self.ridge = BayesianRidge(*shape, lambda_ or 1.0)
        self.features = featurizer.features
        is_on = alpha is None and featurizer.has_level  # Otherwise the first choice of the penalties turns it on.
        self.level = RewardLevel(*shape, intercept, is_on) if featurizer.has_level or lambda_ is None else None
        self.learned_prior = LearnedPrior(featurizer.factors, intercept) if lambda_ is None else None
        has_offsets = lambda_ is None and isinstance(observation_space, CatalogueSpace)
        self.offsets = ItemOffsets(capacity_of(action_space), featurizer.size) if has_offsets else None
        self.on_trial: Callable[[], tf.Tensor | None] = lambda: None  # A policy sets it to `ArmSet.on_trial`.
        self.is_refitted = False  # Whether a policy refits `features`. A model alone cannot.
        self.built = True

    @property
    def has_fixed_alpha(self) -> bool:
        """Whether `alpha` was given as a number. Otherwise it follows the scale of the rewards."""
        return self._fixed_alpha is not None

    def expected_rewards(self, obs: Nest) -> tf.Tensor:
        """Gives theta . x for each arm, `[B, K]`.

        Args:
            obs: B encoded observations.
        """
        raise NotImplementedError

    def uncertainty(self, obs: Nest) -> tf.Tensor:
        """Gives alpha sqrt(x^T A^-1 x) for each arm, `[B, K]`.

        Args:
            obs: B encoded observations.
        """
        return self.alpha() * tf.sqrt(self._variances(obs))

    def alpha(self) -> tf.Tensor:
        """The present alpha of each regression."""
        if self._fixed_alpha is None:
            return self.featurizer.in_use(self.ridge.reward_scale(self._alpha_factor))
        return self.featurizer.in_use(tf.constant(self._fixed_alpha, tf.float64, [self.ridge.count]))

    def prior(self) -> Prior:
        """The prior that the regressions have now."""
        baseline = tf.zeros([self.ridge.size], tf.float64) if self.level is None else self.level.prior_mean()
        return self.learned_prior.around(baseline) if self.learned_prior else Prior(self.ridge.penalty**0.5, baseline)

    def partial_fit(self, obs: Nest, rewards: Values, arms: Values, weights: Values | None = None) -> tf.Tensor:
        """Adds B rows to the regressions. It checks nothing, and can run in a `tf.function`.

        Args:
            obs: Encoded observations.
            rewards: What each row earned, [B].
            arms: The zero-based arms that were played, [B].
            weights: How many rows each counts as, [B]. By default 1.

        Returns:
            Whether the result was finite. If not, nothing has changed.
        """
        if self.features is not None and self.features.can_learn() and not self.is_refitted:
            raise ConfigError("Only a BanditTFPolicy fits model.features. A model alone takes a frozen Keras model.")
        given, obs, rewards = obs, self._as_tensors(obs), float64(rewards)
        if isinstance(self.observation_space, CatalogueSpace) and ITEM_KEY in given:  # A refit's rows bring their own.
            obs[ITEM_KEY] = float64(given[ITEM_KEY])
        weights = None if weights is None else float64(weights)
        arms, learned = tf.cast(arms, tf.int32), self.learned_prior

        def features(rows: slice) -> tf.Tensor:
            x = self.featurizer.played(nests.map_leaves(lambda leaf: leaf[rows], obs), arms[rows])
            return x if learned is None else learned.measure(x)

        index = arms if self.ridge.count > 1 else tf.zeros_like(arms)
        level = None if self.has_fixed_alpha else self.level
        if learned is None:
            return self.ridge.fit(features, rewards, index, weights, self.prior(), level)
        ends = tf.identity(learned.ends.value)
        is_finite = self.ridge.fit(features, rewards, index, weights, self.prior(), level)
        learned.count(is_finite, tf.reduce_sum(tf.ones_like(rewards) if weights is None else weights), ends)
        if (offsets := self.offsets) is not None:
            batch = features, rewards, arms, weights, self.ridge.half_life
            return tf.cond(is_finite, lambda: offsets.add(*batch), lambda: is_finite)
        return is_finite

    def _bonus(self, obs: Nest) -> tf.Tensor:
        """The uncertainty that exploration uses. It is 0 for an arm on trial, which has a fixed share instead."""
        on_trial = self.on_trial()
        return self.uncertainty(obs) if on_trial is None else self.uncertainty(obs) * (1 - on_trial)

    def call(self, obs: Nest, training: bool = False) -> tf.Tensor:
        return self.expected_rewards(obs)

    def __call__(self, obs: Nest, **kwargs: object) -> tf.Tensor:
        return super().__call__(self._as_tensors(obs), **kwargs)

    def forward_inference(self, batch: Mapping[str, Nest]) -> Columns:
        return {"action_dist_inputs": self.expected_rewards(batch["obs"])}

    def forward_exploration(self, batch: Mapping[str, Nest]) -> Columns:
        return {"action_dist_inputs": self.call(batch["obs"])}

    def get_train_action_dist_cls(self) -> type[ActionDistribution]:
        return ArmDistribution.for_space(self.action_space)  # type: ignore[arg-type]

    def _as_tensors(self, obs: Nest) -> Nest:
        space = without_mask(self.observation_space)  # type: ignore[arg-type]
        leaves = (spaces.pick(obs, path) for path, _ in spaces.leaves(space))
        return spaces.pack(space, (leaf if tf.is_tensor(leaf) else float64(leaf) for leaf in leaves))

    def _variances(self, obs: Nest) -> tf.Tensor:
        """x^T A^-1 x for each arm."""
        raise NotImplementedError


@keras.saving.register_keras_serializable("tfrl")
class DiscreteLinearModel(LinearModel):
    """A bandit's ridge regression for each arm, on all of the observation's features, scored by theta . x.

    Like the other linear models, it also works without a policy, and then keeps the penalty 1 unless `lambda_` is
    given. `partial_fit` learns a batch, and `model(obs)` gives the scores `[B, K]` whose largest is played.

    Its statistics are float64 square roots of A^-1, which stay accurate with huge or collinear features. They take
    8 K D^2 bytes for K regressions on D features. A model that would not fit in memory is refused, with its size.

    Args:
        observation_space: The space of the contexts.
        action_space: A `Discrete` space of the arms.
        model_config: A bandit's `model` settings, such as `lambda_` and `intercept`.
        alpha: Scales the uncertainty. None follows the scale of the rewards.
    """

    _featurizer_class = ArmFeaturizer
    featurizer: ArmFeaturizer

    def expected_rewards(self, obs: Nest) -> tf.Tensor:
        return tf.matmul(self.featurizer.context(obs), self.featurizer.in_use(self.ridge.theta.value), transpose_b=True)

    def _variances(self, obs: Nest) -> tf.Tensor:
        root = self.featurizer.in_use(self.ridge.root.value)
        arms, size = size_of(root, 0), self.ridge.size

        def of_rows(x: tf.Tensor) -> tf.Tensor:
            rows = size_of(x, 0)
            if not self._allows_float32 or (isinstance(rows, int) and rows < _MANY_ROWS):
                return _squared_norms(root, x)
            if isinstance(rows, int):
                return _squared_norms_float32(root, x)
            return tf.cond(rows < _MANY_ROWS, lambda: _squared_norms(root, x), lambda: _squared_norms_float32(root, x))

        return tf.reshape(in_chunks(of_rows, arms * size, self.featurizer.context(obs)), [-1, arms])


@keras.saving.register_keras_serializable("tfrl")
class ParametricLinearModel(LinearModel):
    """One regression for all candidates, on the features of "item" [B, K, d]. K may differ between calls.

    The observation's other keys, such as "user" [B, u], are the context, and x holds the product of each of its
    features with each of the item's. The intercept is added to both, which brings in their own effects too.
    """

    _featurizer_class = ItemFeaturizer
    featurizer: ItemFeaturizer

    def expected_rewards(self, obs: Nest) -> tf.Tensor:
        theta = tf.reshape(self.ridge.theta.value, [self.featurizer.user_size, self.featurizer.item_size])

        def of_rows(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
            tastes = users @ theta  # [B, d]
            if self.featurizer.shares_items:
                return tf.matmul(tastes, items[0], transpose_b=True)
            return tf.linalg.matvec(items, tastes)

        return self.featurizer.over_rows(of_rows, None, obs) + self._offsets()[0]

    def _offsets(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The means and the variances [K] of a catalogue's `ItemOffsets`, or zeros [1] if there are none."""
        if self.offsets is None:
            return (tf.zeros([1], tf.float64),) * 2
        return self.featurizer.in_use(self.offsets.means(self.ridge)), self.featurizer.in_use(self.offsets.variances())

    def _by_user(self, vectors: tf.Tensor) -> tf.Tensor:
        """M vectors of coefficients [M, u x d] as [u, d x M], so that a product with users gives their tastes."""
        return tf.reshape(tf.transpose(vectors), [self.featurizer.user_size, -1])

    def _variances(self, obs: Nest) -> tf.Tensor:
        root, size = self.ridge.root.value[0], self.featurizer.item_size
        if not self.featurizer.has_users:

            def of_items(_: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
                return tf.reduce_sum(tf.square(tf.tensordot(items, root, [[2], [1]])), 2)

            return self.featurizer.over_rows(of_items, None, obs) + self._offsets()[1]
        by_user = self._by_user(root)

        def of_rows(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
            # Each user has a d x d covariance of tastes, so no item's u x d features are ever formed.
            spread = tf.reshape(users @ by_user, [-1, size, self.ridge.size])
            covariance = tf.matmul(spread, spread, transpose_b=True)
            return tf.maximum(tf.reduce_sum((items @ covariance) * items, 2), 0.0)

        cost = size * (self.ridge.size + self.featurizer.count_items(obs))
        return self.featurizer.over_rows(of_rows, cost, obs) + self._offsets()[1]


class _UCBScores(LinearModel):
    _allows_float32 = True

    def call(self, obs: Nest, training: bool = False) -> tf.Tensor:
        return self.expected_rewards(obs) + self._bonus(obs)


class _ThompsonScores(LinearModel):
    # Smaller than for UCB: random scores disturb the ranking of all arms, where bounds only lift uncertain ones.
    _alpha_factor = 0.55
    reads_mask = True

    def forward_exploration(self, batch: Mapping[str, Nest]) -> Columns:
        """The log-probabilities that each arm's draw is the largest of those allowed."""
        probs = self._win_probabilities(batch["obs"], batch.get("action_mask"))
        return {"action_dist_inputs": tf.where(probs == 0, tf.constant(-1e9, tf.float64), tf.math.log(probs))}

    def _win_probabilities(self, obs: Nest, mask: tf.Tensor | None) -> tf.Tensor:
        raise NotImplementedError


@keras.saving.register_keras_serializable("tfrl")
class DiscreteLinearModelUCB(_UCBScores, DiscreteLinearModel):
    """A regression for each arm, scored by theta . x + alpha sqrt(x^T A^-1 x) (Li et al. 2010, arXiv:1003.0146).

    It is used like `DiscreteLinearModel`. For 256 rows or more, it computes the second term in float32 where that is
    good to about five digits.

    Args:
        observation_space: The space of the contexts.
        action_space: A `Discrete` space of the arms.
        model_config: A bandit's `model` settings, such as `lambda_` and `intercept`.
        alpha: Scales the uncertainty. None follows the scale of the rewards.
    """


@keras.saving.register_keras_serializable("tfrl")
class ParametricLinearModelUCB(_UCBScores, ParametricLinearModel):
    """One regression over item features, scored by theta . x + alpha sqrt(x^T A^-1 x).

    It is used like `DiscreteLinearModel`. K may differ from call to call.

    Args:
        observation_space: A `Dict` with "item", a `Box` of shape `[K, d]`. Its other keys, such as "user", are the
            context, each of whose features is multiplied with each of the item's.
        action_space: A `Discrete` space of the candidates.
        model_config: A bandit's `model` settings, such as `lambda_` and `intercept`.
        alpha: Scales the uncertainty. None follows the scale of the rewards.
    """


@keras.saving.register_keras_serializable("tfrl")
class DiscreteLinearModelThompsonSampling(_ThompsonScores, DiscreteLinearModel):
    """A regression for each arm, scored by a draw from N(theta, alpha^2 A^-1) for each row.

    It is used like `DiscreteLinearModel`. A policy first computes each arm's probability of being the best, by
    numerical integration, and draws the arm from those. So the propensity is true whatever their error.

    Args:
        observation_space: The space of the contexts.
        action_space: A `Discrete` space of the arms.
        model_config: A bandit's `model` settings, such as `lambda_` and `intercept`.
        alpha: Scales the uncertainty. None follows the scale of the rewards.
    """

    def call(self, obs: Nest, training: bool = False) -> tf.Tensor:
        mean = self.expected_rewards(obs)
        return mean + self.uncertainty(obs) * _noise(tf.shape(mean))

    def _win_probabilities(self, obs: Nest, mask: tf.Tensor | None) -> tf.Tensor:
        mean = self.expected_rewards(obs)
        return tf.ensure_shape(probability_of_largest(mean, self._bonus(obs), mask), mean.shape)


@keras.saving.register_keras_serializable("tfrl")
class ParametricLinearModelThompsonSampling(_ThompsonScores, ParametricLinearModel):
    """One regression over item features, scored by a draw from N(theta, alpha^2 A^-1) for each row.

    It is used like `DiscreteLinearModel`. A policy draws each item with its share of the wins at 1,023 fixed points of
    the posterior, so the propensity is true, and an item that wins at none of them has probability 0. A catalogue with
    room for over 1,024 items uses 255 points, and for over 4,096 it uses 127.

    Args:
        observation_space: A `Dict` with "item", a `Box` of shape `[K, d]`. Its other keys, such as "user", are the
            context, each of whose features is multiplied with each of the item's.
        action_space: A `Discrete` space of the candidates.
        model_config: A bandit's `model` settings, such as `lambda_` and `intercept`.
        alpha: Scales the uncertainty. None follows the scale of the rewards.
    """

    def call(self, obs: Nest, training: bool = False) -> tf.Tensor:
        def of_rows(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
            draws = self._coefficients(_noise([size_of(users, 0), self.ridge.size]))
            draws = tf.reshape(draws, [-1, self.featurizer.user_size, self.featurizer.item_size])
            return tf.linalg.matvec(items, tf.einsum("bu,bud->bd", users, draws))

        scores, (means, variances) = self.featurizer.over_rows(of_rows, None, obs), self._offsets()
        return scores + means + self.alpha() * tf.sqrt(variances) * _noise(tf.shape(scores))

    def _coefficients(self, noise: tf.Tensor) -> tf.Tensor:
        return self.ridge.theta.value + self.alpha() * (noise @ self.ridge.root.value[0])

    def _win_probabilities(self, obs: Nest, mask: tf.Tensor | None) -> tf.Tensor:
        """Items share theta, so their scores are correlated and the odds have no closed form.

        They are the shares of wins among fixed points of the posterior: the same each time that they are asked for.
        """
        count, size = self.featurizer.count_items(obs), self.featurizer.item_size
        points = normal_points(self.ridge.size)
        if self.featurizer.catalogue is not None:  # The first 2^n - 1 points are as evenly spread as all of them.
            room = self.featurizer.catalogue.shape[0]
            points = points[: 1023 if room <= 1024 else 255 if room <= 4096 else 127]
        draws = self._by_user(self._coefficients(tf.constant(points)))
        means, variances = self._offsets()
        offsets = means + self.alpha() * tf.sqrt(variances) * item_points(len(points), size_of(means, 0))

        def of_rows(users: tf.Tensor, items: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
            tastes = tf.reshape(users @ draws, [-1, size, len(points)])
            scores = tf.matmul(tastes, items, transpose_a=True, transpose_b=True)  # [b, points, K]
            allowed = mask_scores(scores if self.offsets is None else scores + offsets, mask[:, None])
            # Equal items share their wins.
            wins = tf.cast(allowed == tf.reduce_max(allowed, 2, keepdims=True), tf.float64)
            probs = tf.reduce_mean(wins / tf.reduce_sum(wins, 2, keepdims=True), 1)
            return tf.where(tf.math.is_finite(scores[:, 0]), probs, math.nan)

        mask = tf.ones([size_of(nests.flatten(obs)[0], 0), count], tf.bool) if mask is None else mask
        return self.featurizer.over_rows(of_rows, len(points) * (count + size), obs, mask)


def _squared_norms(root: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """|root_k x_b|^2, from [K, D, D] and [B, D] to [B, K]."""
    arms, size = size_of(root, 0), root.shape[1]
    whitened = tf.square(tf.matmul(tf.reshape(root, [arms * size, size]), x, transpose_b=True))
    return tf.transpose(tf.reduce_sum(tf.reshape(whitened, [arms, size, -1]), 1))


def _squared_norms_float32(root: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`_squared_norms` in float32, at a third of the cost, unless cancellation would leave under five digits."""
    rough_root, rough_x = tf.cast(root, tf.float32), tf.cast(x, tf.float32)
    norms = _squared_norms(rough_root, rough_x)
    uncancelled = tf.matmul(tf.square(rough_x), tf.reduce_sum(tf.square(rough_root), 1), transpose_b=True)
    is_accurate = tf.reduce_all((norms > 1e-3 * uncancelled + 1e-20) & (norms < 1e20))
    return tf.cond(is_accurate, lambda: tf.cast(norms, tf.float64), lambda: _squared_norms(root, x))


def _noise(shape: tf.Tensor | list[int | tf.Tensor]) -> tf.Tensor:
    return tf.random.stateless_normal(shape, seeds.unseeded(), dtype=tf.float64)
