"""What makes a linear bandit non-linear: a kernel's features, or a Keras model's."""

from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.bandits.candidates import ITEM_KEY
from tfrl.errors import CheckpointError, ConfigError
from tfrl.models.layers import tables_in
from tfrl.nests import Nest

LANDMARKS = 256
_JITTER = 1e-6
# Unit features under a penalty of 0.6. Each row has unit length, where a standardised one has sqrt(D).
_GAIN = 0.6**-0.5
# A feature whose spread is further than this from the typical one is in other units, and is brought this near.
_MOST_RATIO = 3.0
# Among standardised features, one that looks small more likely has a long tail, which few rows do not show.
_MOST_RATIO_BELOW_1 = 10.0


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
        """[B, width] -> [B, size]."""
        (shift, factor), landmarks = tf.unstack(self.frame.value), self.landmarks.value
        x = (x - shift) * factor
        closeness = 2 * tf.matmul(x, landmarks, transpose_b=True) - tf.reduce_sum(tf.square(landmarks), 1)
        kernel = tf.exp(tf.minimum(closeness - tf.reduce_sum(x * x, 1, keepdims=True), 0.0))
        return _GAIN * tf.concat([kernel @ self.whitener.value, x], 1)

    def fit(self, x: np.ndarray) -> None:
        """Takes its scale from rows [N, width], and the first distinct ones as landmarks."""
        mean, spread, factor = x.mean(0), x.std(0), np.ones(x.shape[1])
        is_measure = (spread > 1e-12 * abs(mean)) & ~np.isin(x, (0, 1)).all(0)  # Flags have no units.
        if is_measure.any():
            own, has_flags = spread[is_measure], (~is_measure & (spread > 0)).any()
            typical, is_standardised = 1.0 if has_flags else np.median(own), 0.5 < np.median(own) < 2
            least = typical / (_MOST_RATIO_BELOW_1 if is_standardised else _MOST_RATIO)
            factor[is_measure] = np.clip(own, least, typical * _MOST_RATIO) / own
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
    """A user's model, run on weights of this layer's own, so that two policies that were given it stay apart.

    `example` is an input for it, of one row or more.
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
        self.note_weights()
        self.built = True

    def _copy_of(self, variable: keras.Variable) -> keras.Variable:
        value = tf.identity(variable.value)
        return self.add_weight(
            variable.shape, lambda *_, **__: value, variable.dtype, trainable=False, constraint=variable.constraint
        )

    def _own(self, variables: list[keras.Variable]) -> list[keras.Variable]:
        copies = {id(given): own for given, own in zip(self.network().variables, self._copies, strict=True)}
        return [copies[id(each)] for each in variables]

    def can_learn(self) -> bool:
        return bool(self.network().trainable_variables)

    def learned(self) -> list[keras.Variable]:
        """The weights that a refit moves."""
        return self._own(self.network().trainable_variables)

    def of(self, inputs: Nest, losses: list[tf.Tensor] | None = None) -> list[tf.Tensor]:
        """Its outputs, in float64. Given `losses`, this is a training pass, which adds the model's own to them."""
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

    def note_weights(self) -> None:
        """Keeps what the model gives under its present weights, for `check_same`."""
        self._probe.assign(self._probed())

    def check_same(self) -> None:
        """Raises if weights that were just restored belong to a model which computes something else with them."""
        saved = self._probe.numpy()
        if not np.allclose(self._probed(), saved, rtol=0, atol=0.02 * abs(saved).max() + 1e-9):
            raise CheckpointError(
                "The model given as features gives other outputs than the one that was saved, with the same weights. "
                "It needs the same layers and activations, and its preprocessing layers must be adapted alike."
            )


def _in_order(outputs: Nest) -> list[tf.Tensor]:
    """Of two towers, the user's comes first."""
    if isinstance(outputs, Mapping):
        return [outputs[key] for key in sorted(outputs, key=lambda key: key == ITEM_KEY)]
    return nests.flatten(outputs)


def parse_features(given: object, current: object, name: str) -> object:
    if given is None or isinstance(given, keras.Layer) or (isinstance(given, str) and given == "kernel"):
        return given
    raise ConfigError(f'{name} must be "kernel", a Keras 3 model or None, not {given!r}.')
