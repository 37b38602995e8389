"""Action distributions for every action space, with masks.

Actions here are a network's: `Discrete` is int32 [...] from 0; the other leaves are flat, [..., d].
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import ConfigError, UnsupportedSpaceError
from tfrl.graph import seeds
from tfrl.models.laws import MASKED_LOGIT, CategoricalLaw, Law, NormalLaw, PointLaw, TfpDistribution, UniformLaw, tfd
from tfrl.spaces import masks


def masked_logits(logits: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return logits if mask is None else tf.where(mask, logits, tf.constant(MASKED_LOGIT, logits.dtype))


class ActionDistribution:
    """A distribution over actions for each row of a batch.

    `logp`, `entropy` and `kl` give one number for each row. `ActionDistribution(d)` wraps any TFP
    distribution whose batch shape is the rows'.
    """

    # Set by `for_space` and `bind`.
    space: ClassVar[Any] = None
    mask: ClassVar[Any] = None
    _next_seed = staticmethod(seeds.unseeded)
    inputs: Any = None

    def __init__(self, distribution: Any) -> None:
        self._law = distribution

    @property
    def distribution(self) -> TfpDistribution:
        """The same in TensorFlow Probability's terms; for a product, a list of its parts."""
        return self._law.as_tfp() if isinstance(self._law, Law) else self._law

    @distribution.setter
    def distribution(self, distribution: TfpDistribution) -> None:
        self._law = distribution

    @classmethod
    def from_logits(cls, inputs: Any) -> Self:
        """The distribution that a model's outputs [..., input_size()] describe."""
        inputs = tf.convert_to_tensor(inputs)
        if inputs.shape.rank == 0 or inputs.shape[-1] not in (None, cls.input_size()):
            raise ConfigError(
                f"The model gives outputs of shape {inputs.shape}, but the distribution over {cls.space} needs "
                f"{cls.input_size()} for each row: a logit for each discrete choice, and a mean and a log "
                "standard deviation for each element of a Box."
            )
        inputs = inputs if inputs.dtype == tf.float64 else tf.cast(inputs, tf.float32)
        dist = cls(cls._build(inputs))
        dist.inputs = inputs
        return dist

    @classmethod
    def bind(cls, mask: Any = None, next_seed: Callable[[], tf.Tensor] | None = None) -> type[Self]:
        """This class with an action mask [..., choices], and a source of seeds for `sample()`."""
        if mask is not None:
            mask = tf.convert_to_tensor(mask)
            mask = mask if mask.dtype == tf.bool else tf.cast(mask, tf.float32) > 0
        return type(cls.__name__, (cls,), {"mask": mask, "_next_seed": staticmethod(next_seed or cls._next_seed)})

    @classmethod
    def for_space(cls, space: gym_spaces.Space) -> type[Self]:
        return type(cls.__name__, (cls,), {"space": space})

    @classmethod
    def input_size(cls) -> int:
        return sum(masks.choices(cls.space))

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Any:
        raise NotImplementedError(f"{cls.__name__} is not made from a model's outputs.")

    def sample(self, seed: Any = None) -> Any:
        """One action for each row. `seed` is a number or int32[2]; by default the policy's next."""
        if seed is None:
            seed = self._next_seed()
        return self._sample(tf.constant([seed, 0]) if isinstance(seed, int) else tf.cast(seed, tf.int32))

    def _sample(self, seed: tf.Tensor) -> Any:
        return self._law.sample(seed=seed)

    def mode(self) -> Any:
        return self._law.mode()

    def logp(self, actions: Any) -> tf.Tensor:
        return self._law.log_prob(tf.cast(actions, self._law.dtype))

    def entropy(self) -> tf.Tensor:
        return self._law.entropy()

    def kl(self, other: Self) -> tf.Tensor:
        """KL(self || other)."""
        if type(self._law) in {CategoricalLaw, NormalLaw} & {type(other._law)}:
            return self._law.kl_divergence(other._law)
        return self.distribution.kl_divergence(other.distribution)

    def sample_and_logp(self, seed: Any = None) -> tuple[Any, tf.Tensor | None]:
        """A sample and its log-probability, or None for that where there is no density."""
        actions = self.sample(seed)
        return actions, self.logp(actions)


class Categorical(ActionDistribution):
    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Any:
        return CategoricalLaw(masked_logits(inputs, cls.mask))

    def _sample(self, seed: tf.Tensor) -> tf.Tensor:
        # The Gumbel-max trick. It compiles to fewer steps than TFP's sampler.
        logits = self._law.logits
        noise = tf.maximum(seeds.uniform(tf.shape(logits), seed, logits.dtype), 1e-30)
        return tf.argmax(logits - tf.math.log(-tf.math.log(noise)), -1, tf.int32)

    def logp(self, actions: Any) -> tf.Tensor:
        # TFP's fused op has a slow gradient under XLA, and no second derivative.
        log_probs = tf.nn.log_softmax(self._law.logits)
        chosen = tf.one_hot(tf.cast(actions, tf.int32), tf.shape(log_probs)[-1], True, False)
        return tf.reduce_sum(tf.where(chosen, log_probs, tf.zeros((), log_probs.dtype)), -1)


class Bernoulli(ActionDistribution):
    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Any:
        return tfd.Independent(tfd.Bernoulli(masked_logits(inputs, cls.mask)), 1)


class Gaussian(ActionDistribution):
    """Independent normals. The inputs are all the means, then all the log standard deviations."""

    log_std_range = (-20.0, 20.0)

    @classmethod
    def input_size(cls) -> int:
        return 2 * math.prod(cls.space.shape)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Any:
        mean, log_std = tf.split(inputs, 2, -1)
        return NormalLaw(mean, tf.clip_by_value(log_std, *cls.log_std_range))

    def _sample(self, seed: tf.Tensor) -> tf.Tensor:
        normal = self._normal
        return normal.loc + normal.scale * seeds.normal(tf.shape(normal.loc), seed, normal.dtype)

    def mode(self) -> tf.Tensor:
        return self._normal.loc

    @property
    def _normal(self) -> NormalLaw:
        return self._law if isinstance(self._law, NormalLaw) else self._law.distribution


class SquashedGaussian(Gaussian):
    """tanh of a Gaussian (Haarnoja et al. 2018, arXiv:1801.01290, appendix C)."""

    log_std_range = (-20.0, 2.0)

    def _sample(self, seed: tf.Tensor) -> tf.Tensor:
        return tf.tanh(super()._sample(seed))

    def mode(self) -> tf.Tensor:
        return tf.tanh(super().mode())

    def sample_and_logp(self, seed: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        # From the draw before tanh, which a saturated action no longer tells.
        draw = Gaussian(self._law).sample(self._next_seed() if seed is None else seed)
        return tf.tanh(draw), self._logp_of_draw(draw)

    def logp(self, actions: Any) -> tf.Tensor:
        return self._logp_of_draw(tf.atanh(tf.clip_by_value(actions, -1 + 1e-7, 1 - 1e-7)))

    def entropy(self) -> tf.Tensor:
        """An estimate from one sample; there is no closed form."""
        return -self.sample_and_logp()[1]

    def _logp_of_draw(self, draw: tf.Tensor) -> tf.Tensor:
        log_slope = 2 * (math.log(2) - draw - tf.nn.softplus(-2 * draw))
        return self._law.log_prob(draw) - tf.reduce_sum(log_slope, -1)


class Deterministic(ActionDistribution):
    """The inputs are the actions."""

    @classmethod
    def input_size(cls) -> int:
        return math.prod(cls.space.shape)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Any:
        return PointLaw(inputs)

    def _sample(self, seed: tf.Tensor) -> tf.Tensor:
        return self.inputs

    def mode(self) -> tf.Tensor:
        return self.inputs

    def sample_and_logp(self, seed: Any = None) -> tuple[tf.Tensor, None]:
        return self.inputs, None


class Product(ActionDistribution):
    """Independent parts: the components of a `MultiDiscrete`, or the leaves of a `Dict` or `Tuple`."""

    parts: ClassVar[list[type[ActionDistribution]]]

    @classmethod
    def input_size(cls) -> int:
        return sum(part.input_size() for part in cls.parts)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> list[ActionDistribution]:
        # Sliced, since LiteRT cannot split booleans.
        edges = np.cumsum([0, *(sum(masks.choices(part.space)) for part in cls.parts)]).tolist()
        part_masks = [None if cls.mask is None or a == b else cls.mask[..., a:b] for a, b in pairwise(edges)]
        part_inputs = tf.split(inputs, [part.input_size() for part in cls.parts], -1)
        return [
            part.bind(mask, cls._next_seed).from_logits(each)
            for part, mask, each in zip(cls.parts, part_masks, part_inputs, strict=True)
        ]

    def _join(self, actions: list[Any]) -> Any:
        if isinstance(self.space, gym_spaces.MultiDiscrete):
            return tf.stack(actions, -1)
        return spaces.pack(self.space, iter(actions))

    def _split(self, actions: Any) -> list[Any]:
        if isinstance(self.space, gym_spaces.MultiDiscrete):
            return tf.unstack(actions, len(self.parts), axis=-1)
        return [spaces.pick(actions, path) for path, _ in spaces.leaves(self.space)]

    def _sample(self, seed: tf.Tensor) -> Any:
        return self._join([part.sample(seeds.fold(seed, index)) for index, part in enumerate(self._law)])

    def mode(self) -> Any:
        return self._join([part.mode() for part in self._law])

    def logp(self, actions: Any) -> tf.Tensor:
        return sum(part.logp(each) for part, each in zip(self._law, self._split(actions), strict=True))

    def entropy(self) -> tf.Tensor:
        return sum(part.entropy() for part in self._law)

    def kl(self, other: Self) -> tf.Tensor:
        return sum(mine.kl(theirs) for mine, theirs in zip(self._law, other.distribution, strict=True))


class UniformBox(ActionDistribution):
    """Uniform on [-1, 1]. The inputs only give the shape."""

    @classmethod
    def input_size(cls) -> int:
        return math.prod(cls.space.shape)

    @classmethod
    def _build(cls, inputs: tf.Tensor) -> Any:
        return UniformLaw(inputs)

    def _sample(self, seed: tf.Tensor) -> tf.Tensor:
        return 2 * seeds.uniform(tf.shape(self.inputs), seed, self.inputs.dtype) - 1

    def logp(self, actions: Any) -> tf.Tensor:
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
    leaves: list[Any] = [leaf for _, leaf in spaces.leaves(space, "action space")]
    if isinstance(space, gym_spaces.MultiDiscrete):
        leaves = [gym_spaces.Discrete(n) for n in space.nvec.flat]
    return type("Product", (Product,), {"space": space, "parts": [distribution_class(leaf, box) for leaf in leaves]})


def uniform(space: gym_spaces.Space, rows: tf.Tensor, mask: tf.Tensor | None) -> ActionDistribution:
    """Equal odds for all allowed actions, for each of `rows` rows."""
    dist_class = distribution_class(space, UniformBox).bind(mask)
    return dist_class.from_logits(tf.zeros([rows, dist_class.input_size()]))
