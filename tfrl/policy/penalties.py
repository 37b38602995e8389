"""Regularisers and `add_loss`: each joins a loss once, whether or not the `loss_fn` adds `model.losses` itself."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf


class _Noting(keras.Regularizer):
    """A regulariser that keeps what it has given."""

    def __init__(self, inner: keras.Regularizer) -> None:
        self.inner = inner
        self.given: list[tf.Tensor] = []

    def __call__(self, weights: tf.Tensor) -> tf.Tensor:
        self.given.append(tf.convert_to_tensor(self.inner(weights)))
        return self.given[-1]


class Penalties:
    """Those of one computing of a loss. Each comes with the tensors that would show it to be in the loss already."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._regularized = [each for each in variables if getattr(each, "regularizer", None) is not None]
        self._found: list[tuple[tf.Tensor, list[tf.Tensor]]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the `loss_fn` to run in, under the tape."""
        noting = [_Noting(variable.regularizer) for variable in self._regularized]
        try:
            for variable, each in zip(self._regularized, noting, strict=True):
                variable.regularizer = each
            yield
        finally:
            for variable, each in zip(self._regularized, noting, strict=True):
                variable.regularizer = each.inner
        for variable, each in zip(self._regularized, noting, strict=True):
            self._found.append((tf.cast(each.inner(variable), tf.float32), each.given))

    def add(self, of_training: list[tf.Tensor] | None, of_last_pass: list[tf.Tensor]) -> None:
        """What layers have added. The last pass stands in where no pass is known to have been in training mode."""
        signs = [each for each in (*(of_training or ()), *of_last_pass) if tf.is_tensor(each)]
        for each in of_last_pass if of_training is None else of_training:
            self._found.append((tf.reduce_sum(tf.cast(each, tf.float32)), signs))

    def missing_from(
        self, loss: tf.Tensor, tape: tf.GradientTape, sources: list[tf.Variable] | None
    ) -> list[tf.Tensor]:
        """Those that the loss does not depend on. With `sources`, less those that are another objective's concern."""

        def depends(value: tf.Tensor, tensors: list[tf.Tensor]) -> bool:
            return bool(tensors) and any(each is not None for each in tape.gradient(value, tensors))

        return [
            penalty
            for penalty, signs in self._found
            if not depends(loss, signs) and (sources is None or depends(penalty, sources))
        ]
