"""Losses, the optimizers that lower them, and one guarded gradient step."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import keras
import tensorflow as tf

from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.graph.variables import as_tf
from tfrl.policy.reports import SKIPPED, Stats

T = TypeVar("T")


class Loss(NamedTuple):
    """What a `loss_fn` may return in place of a bare scalar."""

    value: tf.Tensor
    stats: Mapping[str, tf.Tensor | float] | None = None  # Scalars to report.
    td_error: tf.Tensor | None = None  # [B], for priorities.


@dataclasses.dataclass(frozen=True)
class Objective:
    """An optimizer, the variables that it moves (None: the model's), and how many updates lie between steps."""

    optimizer: keras.Optimizer
    variables: Sequence[keras.Variable | tf.Variable] | None = None
    period: int = 1


class Descent:
    """One loss together with its objective. `name` is empty where a policy has only one."""

    def __init__(
        self,
        name: str,
        loss_fn: Callable[[SampleBatch], Loss | tf.Tensor],
        objective: object,
        model_variables: Sequence[keras.Variable],
        grad_clip: float | None,
    ) -> None:
        if isinstance(objective, keras.Optimizer):
            objective = Objective(objective)
        if not isinstance(objective, Objective) or not isinstance(objective.optimizer, keras.Optimizer):
            raise ConfigError(f"optimizer_fn must give a Keras 3 optimizer or a tfrl.Objective, not {objective!r}.")
        if not isinstance(objective.period, int) or objective.period < 1:
            raise ConfigError(f"An Objective's period must be 1 or more, not {objective.period!r}.")
        self.name, self.optimizer, self.period = name, objective.optimizer, objective.period
        self._loss_fn, self._grad_clip = loss_fn, grad_clip
        self._title = f"The {name} loss" if name else "The loss"
        variables = model_variables if objective.variables is None else objective.variables
        self.variables = list(variables)
        if not self.variables:
            raise ConfigError(f"{self._title} has no trainable variables. Build the model's layers in make_model.")
        if not self.optimizer.built:
            self.optimizer.build(self.variables)

    def loss(self, batch: SampleBatch) -> Loss:
        result = self._loss_fn(batch)
        loss = result if isinstance(result, Loss) else Loss(result)
        if not tf.is_tensor(loss.value) or loss.value.shape.rank != 0:
            found = f"shape {loss.value.shape}" if tf.is_tensor(loss.value) else repr(loss.value)
            raise ConfigError(f"{self._title} must be a scalar tensor or a tfrl.Loss, but is {found}.")
        return loss

    def gradients(self, batch: SampleBatch) -> tuple[list[tf.Tensor | None], Stats]:
        """(a gradient for each variable, None where the loss does not reach it; stats)."""
        sources = [as_tf(variable) for variable in self.variables]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            loss = self.loss(batch)
        gradients = [
            each if each is None else tf.convert_to_tensor(each) for each in tape.gradient(loss.value, sources)
        ]
        if all(gradient is None for gradient in gradients):
            raise ConfigError(
                f"{self._title} reaches none of its variables, so nothing would be learned. "
                "Compute it from the model's outputs, with differentiable TensorFlow ops."
            )
        stats = {f"{self.name or 'total'}_loss": loss.value, **(loss.stats or {})}
        return gradients, stats if loss.td_error is None else stats | {"td_error": loss.td_error}

    def apply(self, gradients: Sequence[tf.Tensor | None]) -> Stats:
        """Clips the gradients and takes a step, unless one of them is not finite."""
        pairs = [(each, own) for each, own in zip(gradients, self.variables, strict=True) if each is not None]
        norm = tf.sqrt(tf.add_n([tf.cast(tf.reduce_sum(tf.square(each)), tf.float32) for each, _ in pairs]))
        limit = self._grad_clip

        def step() -> None:
            scale = None if limit is None else limit / tf.maximum(norm, limit)
            clipped = [each if scale is None else each * tf.cast(scale, each.dtype) for each, _ in pairs]
            self.optimizer.apply(clipped, [variable for _, variable in pairs])

        is_finite = tf.math.is_finite(norm)
        tf.cond(is_finite, step, lambda: None)
        return {f"{self.name}_grad_norm".lstrip("_"): norm, SKIPPED: 1.0 - tf.cast(is_finite, tf.float32)}

    def step(self, batch: SampleBatch, update_number: tf.Tensor) -> Stats:
        """Takes a step if one is due. Otherwise its stats are NaN, which stands for absent."""
        found: Stats = {}

        def descend() -> Stats:
            gradients, stats = self.gradients(batch)
            found.update({name: tf.cast(each, tf.float32) for name, each in (stats | self.apply(gradients)).items()})
            return dict(found)

        def rest() -> Stats:
            # `tf.cond` traces `descend` first. Run eagerly, it has not, and there is nothing to fill in.
            return {
                name: tf.fill(
                    tf.shape(batch["rewards"]) if name == "td_error" else [],
                    0.0 if name == SKIPPED else math.nan,
                )
                for name in found
            }

        return self._if_due(update_number, descend, rest)

    def apply_if_due(self, gradients: Sequence[tf.Tensor], update_number: tf.Tensor) -> None:
        self._if_due(update_number, lambda: self.apply(gradients)[SKIPPED], lambda: tf.constant(0.0))

    def _if_due(self, update_number: tf.Tensor, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if self.period == 1 else tf.cond(update_number % self.period == 0, then, otherwise)
