"""Action distributions for every action space, with masks.

Actions here are encoded: `Discrete` is int32 [...] from 0, and the other leaves are flat, [..., d]. The formulas that
built-in algorithms need at each step are written out, because TensorFlow Probability (TFP) is slow to import.
"""

import functools
import importlib
import math
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import ConfigError, UnsupportedSpaceError
from tfrl.graph import seeds
from tfrl.nests import Nest
from tfrl.spaces import masks

TfpDistribution: TypeAlias = Any  # TFP has no type stubs.
Seed: TypeAlias = tf.Tensor | int | None

# Not -inf, which makes p log p NaN, nor the smallest float, whose gradients overflow.
MASKED_LOGIT = -1e9
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@functools.cache
def tfd() -> ModuleType:
    """`tfp.distributions`, imported on first use."""
    with tf.init_scope():  # The first use may be in a trace.
        return importlib.import_module("tensorflow_probability").distributions


def masked_logits(logits: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return logits if mask is None else tf.where(mask, logits, tf.constant(MASKED_LOGIT, logits.dtype))


class ActionDistribution:
    """A distribution over actions for each row of a batch. `logp`, `entropy` and `kl` give one number for each row.

    A loss gets the class that suits the action space as `dist_class`, already bound to the batch's action mask. Actions
    are encoded here: discrete ones are int32 from 0, and a `Box` is flat.

    Args:
        distribution: A TensorFlow Probability distribution whose batch shape is that of the rows.

    Example:
        ```python
        def loss_fn(policy, model, dist_class, batch):
            dist = dist_class.from_logits(model(batch["obs"], training=True))
            return -tf.reduce_mean(dist.logp(batch["actions"]) + 0.01 * dist.entropy())
        ```
    """

    # Set by `for_space` and `bind`.
    space: ClassVar[Any] = None
    mask: ClassVar[tf.Tensor | None] = None
    _next_seed = staticmethod(seeds.unseeded)
    inputs: tf.Tensor = None  # The model's outputs, if `from_logits` made it.

    def __init__(self, distribution: TfpDistribution) -> None:
        self._tfp = distribution

    @classmethod
    def from_logits(cls, inputs: tf.Tensor | np.ndarray) -> Self:
        """Makes the distribution that a model's outputs describe.

        Args:
            inputs: `[..., input_size()]`. That is a logit for each discrete choice, and for a `Box` all the means and
                then all the log standard deviations.
        """
        tensor = tf.convert_to_tensor(inputs)
        if tensor.shape.rank == 0 or tensor.shape[-1] not in (None, cls.input_size()):
            raise ConfigError(
                f"The model gives outputs of shape {tensor.shape}, but the distribution over {cls.space} needs "
                f"{cls.input_size()} for each row: a logit for each discrete choice, and a mean and a log "
                "standard deviation for each element of a Box."
            )
        tensor = tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
        dist = cls._build(tensor)
        dist.inputs = tensor
        return dist

    @classmethod
    def bind(
        cls, mask: tf.Tensor | np.ndarray | None = None, next_seed: Callable[[], tf.Tensor] | None = None
    ) -> type[Self]:
        """Gives this class with an action mask and a source of seeds.

        Args:
            mask: Which choices are allowed, `[..., choices]`. None allows all.
            next_seed: Gives a seed whenever `sample` has none. By default the class keeps its source.
        """
        if mask is not None:
            mask = tf.convert_to_tensor(mask)
            mask = mask if mask.dtype == tf.bool else tf.cast(mask, tf.float32) > 0
        return type(cls.__name__, (cls,), {"mask": mask, "_next_seed": staticmethod(next_seed or cls._next_seed)})

    @classmethod
    def for_space(cls, space: gym_spaces.Space) -> type[Self]:
        """Gives this class for another action space.

        Args:
            space: The actions that the distribution is over.
        """
        return type(cls.__name__, (cls,), {"space": space})

    @classmethod
    def input_size(cls) -> int:
        """How many outputs a model must give for each row."""
        return sum(masks.choices(cls.space))

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Self:
        raise NotImplementedError(f"{cls.__name__} is not made from a model's outputs.")

    def as_tfp(self) -> TfpDistribution:
        """Gives the equivalent in TensorFlow Probability, which serves each method that a subclass does not define."""
        return self._tfp

    def _seed(self, seed: Seed) -> tf.Tensor:
        seed = self._next_seed() if seed is None else seed
        return tf.constant([seed, 0]) if isinstance(seed, int) else tf.cast(seed, tf.int32)

    def sample(self, seed: Seed = None) -> Nest:
        """Draws one action for each row.

        Args:
            seed: A number or int32[2]. By default the policy's next.
        """
        return self.as_tfp().sample(seed=self._seed(seed))

    def mode(self) -> Nest:
        """The most likely action of each row."""
        return self.as_tfp().mode()

    def logp(self, actions: Nest) -> tf.Tensor:
        """Gives the log-probability, or the log-density, of each row's action.

        Args:
            actions: Encoded actions, as in `batch["actions"]`.
        """
        distribution = self.as_tfp()
        return distribution.log_prob(tf.cast(actions, distribution.dtype))

    def entropy(self) -> tf.Tensor:
        """Gives each row's entropy, which is higher the more random its action is."""
        return self.as_tfp().entropy()

    def kl(self, other: "ActionDistribution") -> tf.Tensor:
        """Gives each row's Kullback-Leibler divergence, KL(self || other).

        Args:
            other: A distribution of the same kind, for the same rows.
        """
        return self.as_tfp().kl_divergence(other.as_tfp())

    def sample_and_logp(self, seed: Seed = None) -> tuple[Nest, tf.Tensor | None]:
        """Draws actions and gives their log-probability, which is None where there is no density.

        Args:
            seed: As in `sample`.
        """
        actions = self.sample(seed)
        return actions, self.logp(actions)


class Categorical(ActionDistribution):
    """One of K choices, from `logits` [..., K] that are already masked."""

    def __init__(self, logits: tf.Tensor) -> None:
        self._logits = logits

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Self:
        return cls(masked_logits(inputs, cls.mask))

    def as_tfp(self) -> TfpDistribution:
        return tfd().Categorical(self._logits)

    def sample(self, seed: Seed = None) -> tf.Tensor:
        # The Gumbel-max trick. It compiles to fewer steps than TFP's sampler.
        noise = tf.maximum(seeds.uniform(tf.shape(self._logits), self._seed(seed), self._logits.dtype), 1e-30)
        return tf.argmax(self._logits - tf.math.log(-tf.math.log(noise)), -1, tf.int32)

    def mode(self) -> tf.Tensor:
        return tf.argmax(self._logits, -1, tf.int32)

    def logp(self, actions: tf.Tensor) -> tf.Tensor:
        # TFP's fused op has a slow gradient under XLA, and no second derivative.
        log_probs = tf.nn.log_softmax(self._logits)
        chosen = tf.one_hot(tf.cast(actions, tf.int32), tf.shape(log_probs)[-1], True, False)
        return tf.reduce_sum(tf.where(chosen, log_probs, tf.zeros((), log_probs.dtype)), -1)

    def entropy(self) -> tf.Tensor:
        log_probs = self.finite_log_probs()
        return -tf.reduce_sum(tf.exp(log_probs) * log_probs, -1)

    def kl(self, other: ActionDistribution) -> tf.Tensor:
        if not isinstance(other, Categorical):
            return super().kl(other)
        log_probs = self.finite_log_probs()
        return tf.reduce_sum(tf.exp(log_probs) * (log_probs - other.finite_log_probs()), -1)

    def finite_log_probs(self) -> tf.Tensor:
        """Finite even if a model masks with -inf. NaN stays NaN."""
        log_probs = tf.nn.log_softmax(self._logits)
        return tf.where(log_probs < MASKED_LOGIT, tf.constant(MASKED_LOGIT, log_probs.dtype), log_probs)


class Bernoulli(ActionDistribution):
    """Independent bits, for `MultiBinary`. A masked bit is always 0."""

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Self:
        return cls(tfd().Independent(tfd().Bernoulli(masked_logits(inputs, cls.mask)), 1))


class Gaussian(ActionDistribution):
    """Independent normals. A model's outputs are all the means, then all the log standard deviations."""

    log_std_range = (-20.0, 20.0)

    def __init__(self, mean: tf.Tensor, log_std: tf.Tensor) -> None:
        self.mean, self.log_std, self.std = mean, log_std, tf.exp(log_std)

    @classmethod
    def input_size(cls) -> int:
        return 2 * math.prod(cls.space.shape)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Self:
        mean, log_std = tf.split(inputs, 2, -1)
        return cls(mean, tf.clip_by_value(log_std, *cls.log_std_range))

    def as_tfp(self) -> TfpDistribution:
        return tfd().Independent(tfd().Normal(self.mean, self.std), 1)

    def sample(self, seed: Seed = None) -> tf.Tensor:
        return self.mean + self.std * seeds.normal(tf.shape(self.mean), self._seed(seed), self.mean.dtype)

    def at_noise(self, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The actions that standard normal `noise` [..., d] stands for, and their log-density."""
        actions = self.mean + self.std * tf.cast(noise, self.mean.dtype)
        return actions, self.logp(actions)

    def mode(self) -> tf.Tensor:
        return self.mean

    def logp(self, actions: tf.Tensor) -> tf.Tensor:
        z = (tf.cast(actions, self.mean.dtype) - self.mean) / self.std
        return -tf.reduce_sum(0.5 * tf.square(z) + self.log_std + _HALF_LOG_TWO_PI, -1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.log_std + (0.5 + _HALF_LOG_TWO_PI), -1)

    def kl(self, other: ActionDistribution) -> tf.Tensor:
        if not isinstance(other, Gaussian):
            return super().kl(other)
        log_ratio, gap = self.log_std - other.log_std, (self.mean - other.mean) / other.std
        return tf.reduce_sum(0.5 * (tf.square(gap) + tf.math.expm1(2 * log_ratio)) - log_ratio, -1)


class SquashedGaussian(Gaussian):
    """tanh of a Gaussian (Haarnoja et al. 2018, arXiv:1801.01290, appendix C)."""

    log_std_range = (-20.0, 2.0)

    def sample(self, seed: Seed = None) -> tf.Tensor:
        return tf.tanh(super().sample(seed))

    def mode(self) -> tf.Tensor:
        return tf.tanh(super().mode())

    def sample_and_logp(self, seed: Seed = None) -> tuple[tf.Tensor, tf.Tensor]:
        # The density comes from the value before tanh, which cannot be recovered from a saturated action.
        unsquashed = super().sample(seed)
        return tf.tanh(unsquashed), self._logp_of_unsquashed(unsquashed)

    def at_noise(self, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        unsquashed = self.mean + self.std * tf.cast(noise, self.mean.dtype)
        return tf.tanh(unsquashed), self._logp_of_unsquashed(unsquashed)

    def logp(self, actions: tf.Tensor) -> tf.Tensor:
        return self._logp_of_unsquashed(tf.atanh(tf.clip_by_value(actions, -1 + 1e-7, 1 - 1e-7)))

    def entropy(self) -> tf.Tensor:
        """An estimate from one sample; there is no closed form."""
        return -self.sample_and_logp()[1]

    def _logp_of_unsquashed(self, unsquashed: tf.Tensor) -> tf.Tensor:
        log_slope = 2 * (math.log(2) - unsquashed - tf.nn.softplus(-2 * unsquashed))
        return super().logp(unsquashed) - tf.reduce_sum(log_slope, -1)


class Deterministic(ActionDistribution):
    """A model's outputs are the actions."""

    @classmethod
    def input_size(cls) -> int:
        return math.prod(cls.space.shape)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Self:
        return cls(None)

    def as_tfp(self) -> TfpDistribution:
        return tfd().Independent(tfd().Deterministic(self.inputs), 1)

    def sample(self, seed: Seed = None) -> tf.Tensor:
        return self.inputs

    def mode(self) -> tf.Tensor:
        return self.inputs

    def sample_and_logp(self, seed: Seed = None) -> tuple[tf.Tensor, None]:
        return self.inputs, None


class Product(ActionDistribution):
    """Independent parts: the components of a `MultiDiscrete`, or the leaves of a `Dict` or `Tuple`."""

    parts: ClassVar[list[type[ActionDistribution]]]

    def __init__(self, factors: list[ActionDistribution]) -> None:
        self.factors = factors

    @classmethod
    def input_size(cls) -> int:
        return sum(part.input_size() for part in cls.parts)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Self:
        # Sliced, since LiteRT cannot split booleans.
        edges = np.cumsum([0, *(sum(masks.choices(part.space)) for part in cls.parts)]).tolist()
        part_masks = [None if cls.mask is None or a == b else cls.mask[..., a:b] for a, b in pairwise(edges)]
        part_inputs = tf.split(inputs, [part.input_size() for part in cls.parts], -1)
        factors = [
            part.bind(mask, cls._next_seed).from_logits(each)
            for part, mask, each in zip(cls.parts, part_masks, part_inputs, strict=True)
        ]
        return cls(factors)

    def _join(self, actions: list[Nest]) -> Nest:
        if isinstance(self.space, gym_spaces.MultiDiscrete):
            return tf.stack(actions, -1)
        return spaces.pack(self.space, iter(actions))

    def _split(self, actions: Nest) -> list[Nest]:
        if isinstance(self.space, gym_spaces.MultiDiscrete):
            return tf.unstack(actions, len(self.parts), axis=-1)
        return [spaces.pick(actions, path) for path, _ in spaces.leaves(self.space)]

    def sample(self, seed: Seed = None) -> Nest:
        seed = self._seed(seed)
        return self._join([part.sample(seeds.fold(seed, index)) for index, part in enumerate(self.factors)])

    def mode(self) -> Nest:
        return self._join([part.mode() for part in self.factors])

    def logp(self, actions: Nest) -> tf.Tensor:
        return sum(part.logp(each) for part, each in zip(self.factors, self._split(actions), strict=True))

    def entropy(self) -> tf.Tensor:
        return sum(part.entropy() for part in self.factors)

    def kl(self, other: ActionDistribution) -> tf.Tensor:
        assert isinstance(other, Product)
        return sum(mine.kl(theirs) for mine, theirs in zip(self.factors, other.factors, strict=True))


class UniformBox(ActionDistribution):
    """Uniform on [-1, 1], for random warm-up steps. The inputs only give the shape."""

    @classmethod
    def input_size(cls) -> int:
        return math.prod(cls.space.shape)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Self:
        return cls(None)

    def sample(self, seed: Seed = None) -> tf.Tensor:
        return 2 * seeds.uniform(tf.shape(self.inputs), self._seed(seed), self.inputs.dtype) - 1

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(tf.ones_like(self.inputs) * math.log(2), -1)

    def logp(self, actions: Nest) -> tf.Tensor:
        return -self.entropy()


def distribution_class(space: gym_spaces.Space, box: type[ActionDistribution] = Gaussian) -> type[ActionDistribution]:
    """The distribution class for an action space, with `box` for its `Box` leaves."""
    if isinstance(space, gym_spaces.Box):
        if space.dtype == np.bool_:
            raise UnsupportedSpaceError("A Box of booleans is no action space here. Use MultiBinary.")
        return box.for_space(space)
    if isinstance(space, gym_spaces.Discrete):
        return Categorical.for_space(space)
    if isinstance(space, gym_spaces.MultiBinary):
        return Bernoulli.for_space(space)
    leaves: list[gym_spaces.Space] = [leaf for _, leaf in spaces.leaves(space, "action space")]
    if isinstance(space, gym_spaces.MultiDiscrete):
        leaves = [gym_spaces.Discrete(n) for n in space.nvec.flat]
    return type("Product", (Product,), {"space": space, "parts": [distribution_class(leaf, box) for leaf in leaves]})


def uniform(space: gym_spaces.Space, rows: tf.Tensor, mask: tf.Tensor | None) -> ActionDistribution:
    """The uniform distribution over the actions that `mask` allows, for each of `rows` rows."""
    dist_class = distribution_class(space, UniformBox).bind(mask)
    return dist_class.from_logits(tf.zeros([rows, dist_class.input_size()]))
