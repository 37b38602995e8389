"""The maps that make a bandit's features non-linear: a kernel, or a user's Keras model."""

from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.bandits.encoding import ITEM_KEY
from tfrl.errors import CheckpointError
from tfrl.models.layers import tables_in
from tfrl.nests import Nest

LANDMARKS = 256
_JITTER = 1e-6
# Kernel features have unit length, where D standardised ones have sqrt(D). This acts as a ridge penalty of 0.6.
_GAIN = 0.6**-0.5
# A feature whose spread differs from the typical one by more than this factor is rescaled to that factor.
_MAX_RATIO = 3.0
# The same limit for small spreads among standardised features: there the cause is more likely an unseen long tail.
_MAX_RATIO_BELOW_1 = 10.0


class KernelFeatures(keras.Layer):
    """Nystroem features of a Gaussian kernel (Williams and Seeger 2001), beside the `width` inputs themselves.

    The kernel is exp(-|x - z|^2 / v), where v is the sum of the inputs' variances. Until `fit` it has no landmarks.
    """

    def __init__(self, width: int) -> None:
        super().__init__(dtype="float64")
        self.size = LANDMARKS + width
        self.frame = self.add_weight((2, width), "zeros", name="frame", trainable=False)  # A shift, then a factor.
        self.landmarks = self.add_weight((LANDMARKS, width), "zeros", name="landmarks", trainable=False)
        self.whitener = self.add_weight((LANDMARKS, LANDMARKS), "zeros", name="whitener", trainable=False)
        self.frame.assign([np.zeros(width), np.full(width, width**-0.5)])
        self.built = True

    def can_learn(self) -> bool:
        return True

    def of(self, x: tf.Tensor) -> tf.Tensor:
        """The features [B, size] of inputs `x` [B, width]."""
        (shift, factor), landmarks = tf.unstack(self.frame.value), self.landmarks.value
        x = (x - shift) * factor
        closeness = 2 * tf.matmul(x, landmarks, transpose_b=True) - tf.reduce_sum(tf.square(landmarks), 1)
        kernel = tf.exp(tf.minimum(closeness - tf.reduce_sum(x * x, 1, keepdims=True), 0.0))
        return _GAIN * tf.concat([kernel @ self.whitener.value, x], 1)

    def fit(self, x: np.ndarray) -> None:
        """Fits the inputs' scale to rows `x` [N, width], and takes the first distinct ones as landmarks."""
        mean, spread, factor = x.mean(0), x.std(0), np.ones(x.shape[1])
        has_units = (spread > 1e-12 * abs(mean)) & ~np.isin(x, (0, 1)).all(0)  # Flags have no units.
        if has_units.any():
            own, has_flags = spread[has_units], (~has_units & (spread > 0)).any()
            typical, is_standardised = 1.0 if has_flags else np.median(own), 0.5 < np.median(own) < 2
            least = typical / (_MAX_RATIO_BELOW_1 if is_standardised else _MAX_RATIO)
            factor[has_units] = np.clip(own, least, typical * _MAX_RATIO) / own
        factor /= np.linalg.norm(spread * factor) or np.linalg.norm(mean) or 1.0
        first = np.sort(np.unique(x, axis=0, return_index=True)[1])[:LANDMARKS]
        chosen, count = (x[first] - mean) * factor, len(first)
        squares = np.square(chosen).sum(1)
        kernel = np.exp(np.minimum(2 * chosen @ chosen.T - squares - squares[:, None], 0))
        whitener = np.linalg.inv(np.linalg.cholesky(kernel + _JITTER * np.eye(count))).T
        self.frame.assign([mean, factor])
        self.landmarks.assign(np.pad(chosen, [(0, LANDMARKS - count), (0, 0)]))
        self.whitener.assign(np.pad(whitener, (0, LANDMARKS - count)))


class NetworkFeatures(keras.Layer):
    """The outputs of a user's Keras model as features.

    The model runs on this layer's copy of its weights, so that two policies can be given the same model.

    Args:
        network: The user's model.
        example: An input for it, of one row or more.
    """

    def __init__(self, network: keras.Layer, example: Nest) -> None:
        super().__init__(dtype="float64")
        # Behind functions, or Keras would count the user's variables among this layer's.
        self.network: Callable[[], keras.Layer] = lambda: network
        self.example: Callable[[], Nest] = lambda: example
        self.shapes = [tuple(each.shape) for each in _in_order(network(example, training=False))]
        self._copies = [self._copy_of(variable) for variable in network.variables]
        for number, table in enumerate(tables_in(network)):  # An export looks for them among a layer's attributes.
            setattr(self, f"table_{number}", table)
        self._probe = self.add_weight(self._probed().shape, "zeros", name="probe", trainable=False)
        self.record_outputs()
        self.built = True

    def _copy_of(self, variable: keras.Variable) -> keras.Variable:
        value = tf.identity(variable.value)
        return self.add_weight(
            variable.shape, lambda *_, **__: value, variable.dtype, trainable=False, constraint=variable.constraint
        )

    def _own(self, variables: list[keras.Variable]) -> list[keras.Variable]:
        """This layer's copies of some of the user's variables."""
        copies = {id(given): own for given, own in zip(self.network().variables, self._copies, strict=True)}
        return [copies[id(each)] for each in variables]

    def can_learn(self) -> bool:
        return bool(self.network().trainable_variables)

    def learned(self) -> list[keras.Variable]:
        """The weights that a refit trains."""
        return self._own(self.network().trainable_variables)

    def of(self, inputs: Nest, losses: list[tf.Tensor] | None = None) -> list[tf.Tensor]:
        """The model's outputs, in float64. Given a list `losses`, it is a training pass that adds its own."""
        network, is_training = self.network(), losses is not None
        fixed = self._own(network.non_trainable_variables)
        values = ([tf.convert_to_tensor(each.value) for each in group] for group in (self.learned(), fixed))
        outputs, moved, *added = network.stateless_call(
            *values, inputs, training=is_training, return_losses=is_training
        )
        if losses is not None:
            losses += added[0]
            for variable, value in zip(fixed, moved, strict=True):
                variable.assign(value)
        return [tf.cast(each, tf.float64) for each in _in_order(outputs)]

    def _probed(self) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in self.of(self.example())])

    def record_outputs(self) -> None:
        """Stores the model's outputs for the example, so that `check_outputs` can compare after a restore."""
        self._probe.assign(self._probed())

    def check_outputs(self) -> None:
        """Raises if the restored weights gave other outputs in the model that was saved."""
        saved = self._probe.numpy()
        if not np.allclose(self._probed(), saved, rtol=0, atol=0.02 * abs(saved).max() + 1e-9):
            raise CheckpointError(
                "The model given as features gives other outputs than the one that was saved, with the same weights. "
                "It needs the same layers and activations, and its preprocessing layers must be adapted alike."
            )


def _in_order(outputs: Nest) -> list[tf.Tensor]:
    """A model's outputs as a list. Of two towers, the user's comes first."""
    if isinstance(outputs, Mapping):
        return [outputs[key] for key in sorted(outputs, key=lambda key: key == ITEM_KEY)]
    return nests.flatten(outputs)
