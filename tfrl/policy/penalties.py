"""Regularisers and `add_loss`: each joins a loss once, whether or not the `loss_fn` adds `model.losses` itself."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import keras
import tensorflow as tf

from tfrl.data.returns import replicated
from tfrl.models.passes import added_losses

T = TypeVar("T")
Candidate: TypeAlias = tuple[tf.Tensor, list[tf.Tensor]]  # With the tensors that would show it to be in a loss already.


class _Noting(keras.Regularizer):
    """A regulariser that keeps what it has given."""

    def __init__(self, inner: keras.Regularizer) -> None:
        self.inner = inner
        self.given: list[tf.Tensor] = []

    def __call__(self, weights: tf.Tensor) -> tf.Tensor:
        self.given.append(tf.convert_to_tensor(self.inner(weights)))
        return self.given[-1]


class Penalties:
    """Those of one computing of a loss, on all replicas."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        regularized = [each for each in variables if getattr(each, "regularizer", None) is not None]
        self._noting = [(variable, _Noting(variable.regularizer)) for variable in regularized]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the `loss_fn` to run in."""
        try:
            for variable, each in self._noting:
                variable.regularizer = each
            yield
        finally:
            for variable, each in self._noting:
                variable.regularizer = each.inner

    def candidates(self, of_training: list[tf.Tensor] | None, of_last_pass: list[tf.Tensor]) -> list[Candidate]:
        """The regularisers' and what layers have added, under the tape.

        The last pass stands in where no pass is known to have been in training mode.
        """
        found = [(tf.cast(each.inner(variable), tf.float32), list(each.given)) for variable, each in self._noting]
        signs = [each for each in (*(of_training or ()), *of_last_pass) if tf.is_tensor(each)]
        added = of_last_pass if of_training is None else of_training
        return found + [(tf.reduce_sum(tf.cast(each, tf.float32)), signs) for each in added]


def missing_from(
    loss: tf.Tensor, candidates: list[Candidate], tape: tf.GradientTape, sources: list[tf.Variable] | None
) -> list[tf.Tensor]:
    """Those that the loss does not depend on. With `sources`, less those that are another objective's concern."""

    def depends(value: tf.Tensor, tensors: list[tf.Tensor]) -> bool:
        return bool(tensors) and any(each is not None for each in tape.gradient(value, tensors))

    return [
        penalty
        for penalty, signs in candidates
        if not depends(loss, signs) and (sources is None or depends(penalty, sources))
    ]


def with_own_added_losses(
    model: keras.Model, summed: Callable[[tf.Tensor], tf.Tensor], compute: Callable[[], tuple[T, list[tf.Tensor]]]
) -> tuple[T, list[tf.Tensor]]:
    """Runs a replica's loss. At each sum the other replicas run, and their passes replace what the model has added."""
    own, foreign = list[tf.Tensor](), list[tf.Tensor]()

    def latest(found: list[tf.Tensor]) -> list[tf.Tensor]:
        return list(own) if list(map(id, found)) == list(map(id, foreign)) else found

    def total(values: tf.Tensor) -> tf.Tensor:
        own[:] = latest(added_losses(model))
        result = summed(values)
        foreign[:] = added_losses(model)
        return result

    with replicated(total):
        result, added = compute()
    return result, latest(added)
