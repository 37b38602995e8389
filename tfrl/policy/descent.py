"""Objectives: what `loss_fn` and `optimizer_fn` give, and one guarded step of an optimizer down its loss."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import keras
import tensorflow as tf

from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.graph.packing import JoinedAdam, side_by_side
from tfrl.graph.replicas import Replicas, Share, check_placement, own_draws
from tfrl.graph.variables import as_tf
from tfrl.models.layers import statistics_of
from tfrl.models.passes import LossContext
from tfrl.policy.penalties import Penalties, missing_from, with_own_added_losses
from tfrl.policy.reports import SKIPPED, Stats

T = TypeVar("T")
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None  # None where the loss does not reach a variable.

# A smaller table is updated whole: that is as quick, and suits XLA.
_SPARSE_FROM_ROWS = 1_000


class Loss(NamedTuple):
    """What a `loss_fn` may return in place of a bare scalar, to report more than its value.

    Attributes:
        value: The scalar to minimise.
        stats: Scalars to report, by name. They are averaged over updates, or summed if the name starts with `num_`.
        td_error: Each row's error `[B]`, which prioritised replay and `compute_td_error` need.

    Example:
        ```python
        def loss_fn(policy, model, dist_class, batch):
            errors = model(batch["obs"], training=True)[:, 0] - batch["rewards"]
            return tfrl.Loss(tf.reduce_mean(errors**2), {"bias": tf.reduce_mean(errors)}, td_error=errors)
        ```
    """

    value: tf.Tensor
    stats: Mapping[str, tf.Tensor | float] | None = None  # Scalars to report.
    td_error: tf.Tensor | None = None  # [B], for priorities.


@dataclasses.dataclass(frozen=True)
class Objective:
    """An optimizer and the variables that it moves. For several losses, `optimizer_fn` gives one under each name.

    A loss that reaches none of its variables is an error. A step whose gradient is not finite is skipped with a
    warning, and leaves BatchNorm's statistics as they were. If every step of a call is skipped, it raises
    `NonFiniteError`, which says whether another objective did move.

    Args:
        optimizer: Any Keras 3 optimizer, such as `policy.adam()`.
        variables: The variables that it moves. None: the model's trainable ones.
        period: It takes one update in so many. On the others, its weights and its optimizer do not move.

    Example:
        ```python
        def optimizer_fn(policy, config):
            return {
                "critic": tfrl.Objective(policy.adam(), policy.model.critic_variables),
                "actor": tfrl.Objective(policy.adam(), policy.model.actor_variables, period=3),
            }

        SlowActor = tfrl.DDPGPolicy.with_updates(optimizer_fn=optimizer_fn)
        ```
    """

    optimizer: keras.Optimizer
    variables: Sequence[keras.Variable | tf.Variable] | None = None
    period: int = 1


LossFn: TypeAlias = Callable[[SampleBatch, LossContext], tuple[Loss | tf.Tensor, list[tf.Tensor]]]


class Descent:
    """`name` is empty where a policy has only one. An objective with no variables of its own moves the `model`'s."""

    def __init__(
        self,
        name: str,
        loss_fn: LossFn,
        objective: object,
        model: keras.Model,
        grad_clip: float | None,
        replicas: Replicas | None = None,
    ) -> None:
        if isinstance(objective, keras.Optimizer):
            objective = Objective(objective)
        if not isinstance(objective, Objective) or not isinstance(objective.optimizer, keras.Optimizer):
            raise ConfigError(f"optimizer_fn must give a Keras 3 optimizer or a tfrl.Objective, not {objective!r}.")
        if not isinstance(objective.period, int) or objective.period < 1:
            raise ConfigError(f"An Objective's period must be 1 or more, not {objective.period!r}.")
        self.name, self.given_optimizer, self.period = name, objective.optimizer, objective.period
        self._loss_fn, self._grad_clip, self._replicas, self._model = loss_fn, grad_clip, replicas, model
        self._title = f"The {name} loss" if name else "The loss"
        self.variables = list(model.trainable_variables if objective.variables is None else objective.variables)
        if not self.variables:
            raise ConfigError(f"{self._title} has no trainable variables. Build the model's layers in make_model.")
        check_placement(replicas, self.variables, objective.optimizer)
        self._clip_groups: list[Hashable] = [None] * len(self.variables)
        self._were_trainable = [each.trainable for each in self.variables]
        self._statistics = [as_tf(each) for each in statistics_of(model)]
        self.optimizer = objective.optimizer
        if model.dtype_policy.name == "mixed_float16" and not self._scales_dynamically:  # As in `Model.compile`.
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        given = self.given_optimizer
        can_join = isinstance(given, JoinedAdam) and not given.built and replicas is None
        joined = given.join(self.variables) if can_join else None
        if not self.optimizer.built:
            self.optimizer.build(self.variables)
        self.saved_variables = joined or given.variables

    def clip_apart(self, groups: Mapping[int, Hashable]) -> None:
        """Gives each group of variables a norm of its own to clip. `groups` has a name for each variable's `id`."""
        self._clip_groups = [groups.get(id(each)) for each in self.variables]

    @property
    def _scales_dynamically(self) -> bool:
        return isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer)

    def _loss_scale(self) -> tf.Tensor | None:
        is_scaled = self._scales_dynamically or self.optimizer.loss_scale_factor is not None
        return self.optimizer.scale_loss(tf.constant(1.0)) if is_scaled else None

    def _unfrozen(self) -> list[bool]:
        """Which variables have not been frozen since they were given."""
        return [each.trainable or not was for each, was in zip(self.variables, self._were_trainable, strict=True)]

    def loss(self, batch: SampleBatch, fitting: LossContext | None = None) -> tuple[Loss, list[tf.Tensor]]:
        """(the loss, what the model's last pass would add). By default no pass is in training mode."""
        result, added = self._loss_fn(batch, fitting or LossContext(self.variables, is_training=False))
        loss = result if isinstance(result, Loss) else Loss(result)
        if not tf.is_tensor(loss.value) or loss.value.shape.rank != 0:
            found = f"shape {loss.value.shape}" if tf.is_tensor(loss.value) else repr(loss.value)
            raise ConfigError(f"{self._title} must be a scalar tensor or a tfrl.Loss, but is {found}.")
        return loss, added

    def gradients(self, batch: SampleBatch) -> tuple[list[Gradient], Stats]:
        """(the true gradient for each variable, whatever scale the loss has on the way; stats)."""
        moving = [each for each, is_free in zip(self.variables, self._unfrozen(), strict=True) if is_free]
        if not moving and not self.name:
            raise ConfigError("Every variable of the model is frozen, so nothing would be learned.")
        penalties = Penalties(moving)
        with penalties.watching():
            if self._replicas is None:
                found, stats = self._of_batch(batch, moving, penalties)
            else:
                found, stats = self._replicas.sum_over_shares(
                    lambda share: self._of_share(share, moving, penalties), batch
                )
        if moving and all(gradient is None for gradient in found):
            raise ConfigError(
                f"{self._title} reaches none of its variables, so nothing would be learned. "
                "Compute it from the model's outputs, with differentiable TensorFlow ops."
            )
        by_variable, scale = dict(zip(map(id, moving), found, strict=True)), self._loss_scale()
        gradients = [_tidied(by_variable.get(id(variable)), variable) for variable in self.variables]
        return gradients if scale is None else _times(gradients, 1 / scale), stats

    def _of_batch(
        self, batch: SampleBatch, moving: list[keras.Variable], penalties: Penalties, share: Share | None = None
    ) -> tuple[list[Gradient], Stats]:
        """The gradients are of the scaled loss; and of a share's, by its part of all rows."""
        sources, fitting = list(map(as_tf, moving)), LossContext(moving, is_training=True)
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            if share is None:
                loss, added = self.loss(batch, fitting)
            else:
                loss, added = with_own_added_losses(self._model, share.summed, lambda: self.loss(batch, fitting))
            candidates = penalties.candidates(fitting.added, added)
        terms = [loss.value, *missing_from(loss.value, candidates, tape, sources if self.name else None)]
        scale = self._loss_scale()
        if share is not None:
            scale = share.weight if scale is None else share.weight * scale
        weights = None if scale is None else [tf.cast(scale, term.dtype) for term in terms]
        gradients = tape.gradient(terms, sources, weights)
        stats = {f"{self.name or 'total'}_loss": tf.add_n([tf.cast(term, tf.float32) for term in terms])}
        if len(terms) > 1:
            stats[f"{self.name}_regularization_loss".lstrip("_")] = tf.add_n(terms[1:])
        return gradients, stats | dict(loss.stats or {}) | (
            {} if loss.td_error is None else {"td_error": loss.td_error}
        )

    def _of_share(
        self, share: Share, moving: list[keras.Variable], penalties: Penalties
    ) -> tuple[list[Gradient], Stats]:
        """What sums over the replicas to `_of_batch` of the whole, for a loss and stats that are means."""
        with own_draws(self._model):
            gradients, stats = self._of_batch(share.batch, moving, penalties, share)
        errors = {"td_error": share.in_place(stats.pop("td_error"))} if "td_error" in stats else {}
        is_real = tf.cast(share.size > 0, tf.float32)
        return gradients, errors | {
            name: tf.cast(value, tf.float32) * (is_real if name.startswith("num_") else share.weight)
            for name, value in stats.items()
        }

    def apply(self, gradients: Sequence[Gradient], loss: tf.Tensor | float = 0.0) -> Stats:
        """Clips the gradients and takes a step, unless one of them is not finite."""
        if self._replicas is None and tf.distribute.has_strategy():
            raise ConfigError("This policy was made outside the strategy's scope. Make it inside, or train it outside.")
        chosen = [i for i, is_free in enumerate(self._unfrozen()) if is_free and gradients[i] is not None]
        if not chosen:
            return {SKIPPED: tf.constant(0.0)}
        names = dict.fromkeys(self._clip_groups[i] for i in chosen)
        groups = [[i for i in chosen if self._clip_groups[i] == name] for name in names]
        joined = [side_by_side([gradients[i] for i in group]) for group in groups]
        variables = [self.variables[i] for group in groups for i in group]
        values = [_numbers(each) for part, _ in joined for each in part]
        squares = [_sum_of_squares(part) for part, _ in joined]
        norm = tf.sqrt(tf.add_n(squares))
        is_sound, scale, limit = tf.math.is_finite(norm), self._loss_scale(), self._grad_clip
        if scale is not None and self._scales_dynamically:
            # A scaled gradient overflows now and then. The optimizer skips that step itself, and lowers its scale.
            has_overflowed = ~tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in values])
            is_sound |= has_overflowed & tf.math.is_finite(loss) & (scale > 1)

        def step() -> None:
            scaled: list[Gradient] = []
            for (part, apart), square in zip(joined, squares, strict=True):
                clipped = part if limit is None else _times(part, limit / tf.maximum(tf.sqrt(square), limit))
                scaled += apart(clipped if scale is None else _times(clipped, scale))
            if self._replicas is None:
                self.optimizer.apply(scaled, variables)
            else:  # Keras clips on each replica and then sums, so one replica has the whole gradient.
                self._replicas.on_each(
                    lambda is_first: self.optimizer.apply(_times(scaled, tf.constant(float(is_first))), variables)
                )

        tf.cond(is_sound, step, lambda: None)
        # An infinite norm would spoil the mean of the others, and NaN stands for absent.
        shown = tf.where(tf.math.is_finite(norm), norm, math.nan) if self._scales_dynamically else norm
        return {f"{self.name}_grad_norm".lstrip("_"): shown, SKIPPED: 1.0 - tf.cast(is_sound, tf.float32)}

    def step(self, batch: SampleBatch, update_number: tf.Tensor) -> Stats:
        """Takes a step if one is due. Otherwise its stats are NaN, which stands for absent."""
        found: Stats = {}

        def descend() -> Stats:
            before = [each.read_value() for each in self._statistics]
            gradients, stats = self.gradients(batch)
            stats |= self.apply(gradients, stats[f"{self.name or 'total'}_loss"])

            def put_back() -> None:  # The pass that failed may have left NaN in them.
                for variable, value in zip(self._statistics, before, strict=True):
                    variable.assign(value)

            if before:
                tf.cond(stats[SKIPPED] > 0, put_back, lambda: None)
            found.update({name: tf.cast(each, tf.float32) for name, each in stats.items()})
            return dict(found)

        def rest() -> Stats:
            # `tf.cond` traces `descend` first. Run eagerly, it has not, and there is nothing to fill in.
            return {
                name: tf.fill(
                    tf.shape(batch["rewards"]) if name == "td_error" else [], 0.0 if name == SKIPPED else math.nan
                )
                for name in found
            }

        return self._if_due(update_number, descend, rest)

    def apply_if_due(self, gradients: Sequence[tf.Tensor], update_number: tf.Tensor) -> None:
        self._if_due(update_number, lambda: self.apply(gradients)[SKIPPED], lambda: tf.constant(0.0))

    def _if_due(self, update_number: tf.Tensor, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if self.period == 1 else tf.cond(update_number % self.period == 0, then, otherwise)

    def use_averages(self) -> bool:
        inner = self.optimizer.inner_optimizer if self._scales_dynamically else self.optimizer
        if has_averages := inner.use_ema and bool(inner.iterations.numpy()):  # Before the first step they are all 0.
            inner.finalize_variable_values(self.variables)
        return has_averages


def _tidied(gradient: Gradient, variable: keras.Variable) -> Gradient:
    """Dense; or, for a large table, its rows that were read, each once, so that their squares are right."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    if variable.shape[0] < _SPARSE_FROM_ROWS:
        return tf.convert_to_tensor(gradient)
    rows, places = tf.unique(gradient.indices)
    sums = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.IndexedSlices(
        tf.ensure_shape(sums, [None, *variable.shape[1:]]), rows, tf.constant(list(variable.shape), rows.dtype)
    )


def _numbers(gradient: Gradient) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _sum_of_squares(gradients: Sequence[Gradient]) -> tf.Tensor:
    return tf.add_n([tf.cast(tf.reduce_sum(tf.square(_numbers(each))), tf.float32) for each in gradients])


def _times(gradients: Sequence[Gradient], factor: tf.Tensor) -> list[Gradient]:
    return [None if each is None else tf.scalar_mul(tf.cast(factor, each.dtype), each) for each in gradients]
