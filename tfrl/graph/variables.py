"""The registry of a policy's variables, which is what checkpoints save and runners sync."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfrl.errors import CheckpointError, ConfigError, suggest
from tfrl.graph.devices import Device, short_names

# `Variables.add`: (name, value, scope) -> variable.
AddVariable: TypeAlias = Callable[[str, object, str], tf.Variable]

SCOPES = ("shared", "runner", "learner")
LOSS_SCALE = "loss_scale/"


def as_tf(variable: object) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def first_copy(variable: tf.Variable) -> tf.Variable:
    """A mirrored variable's component on the first device; any other variable itself."""
    return _copies(variable)[0]


def _copies(variable: tf.Variable) -> Sequence[tf.Variable]:
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


class VariableSlice:
    """A slice of a vector variable, which is saved as if it were a variable of this `shape`."""

    def __init__(self, vector: tf.Variable, start: int, shape: tf.TensorShape) -> None:
        self.vector, self.shape, self._place = vector, shape, slice(start, start + shape.num_elements())

    @property
    def handle(self) -> tf.Tensor:
        return self.vector.handle

    def read_value(self) -> tf.Tensor:
        return tf.reshape(self.vector[self._place], self.shape)

    def numpy(self) -> np.ndarray:
        return np.asarray(self.read_value())

    def assign(self, value: np.ndarray) -> None:
        self.vector[self._place].assign(np.asarray(value, self.vector.dtype.as_numpy_dtype).ravel())


class Variables:
    """Named variables. The scope of each is "shared" (synced to runners), "runner" (each has its own) or "learner"."""

    def __init__(self, device: Device | None = None) -> None:
        self.device = device or Device.by_default()
        self.by_name: dict[str, tf.Variable | VariableSlice] = {}
        self._scopes: dict[str, str] = {}

    def add(self, name: str, value: object, scope: str, may_be_trained: bool = False) -> tf.Variable:
        """Registers `value`, which is a variable or the initial value of a new one.

        Under a strategy a new variable lives on the first device alone, unless it `may_be_trained`.
        """
        if scope not in SCOPES:
            raise ConfigError(f"The variable {name!r} cannot have the scope {scope!r}. {suggest(scope, SCOPES)}")
        if name in self.by_name:
            raise ConfigError(f"The policy already has a variable named {name!r}.")
        variable = as_tf(value)
        if not isinstance(variable, tf.Variable | VariableSlice):
            variable = self._new(value)
            if not (may_be_trained and variable.dtype.is_floating):
                variable = first_copy(variable)
        self.by_name[name], self._scopes[name] = variable, scope
        return variable

    def _new(self, value: object) -> tf.Variable:
        with tf.init_scope(), self.device.scope():
            # A GPU holds no int32 variable. So a Python int becomes int64, and one that is asked for stays on the host.
            first = value() if callable(value) else value
            first = tf.convert_to_tensor(first, tf.int64 if type(first) is int else None)
            with tf.device("CPU:0") if first.dtype == tf.int32 and not self.device.is_cpu else contextlib.nullcontext():
                return tf.Variable(first)

    def add_all(self, prefix: str, variables: Iterable[keras.Variable | VariableSlice], scope: str) -> None:
        """Registers a model's or an optimizer's variables by position, since Keras's names vary between runs."""
        for index, variable in enumerate(variables):
            self.add(f"{prefix}/{index}", variable, scope)

    def identities(self) -> set[int]:
        return {id(each.vector if isinstance(each, VariableSlice) else each) for each in self.by_name.values()}

    def devices(self) -> list[str]:
        """The short names of all devices that hold any, the policy's own first."""
        whole = [each.vector if isinstance(each, VariableSlice) else each for each in self.by_name.values()]
        return short_names([self.device.name, *(copy.device for each in whole for copy in _copies(each))])

    def names(self, *scopes: str) -> list[str]:
        return [name for name, scope in self._scopes.items() if scope in scopes]

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        with self.device.scope():
            return {name: np.array(self.by_name[name].numpy()) for name in names}

    def write(self, values: Mapping[str, np.ndarray], names: Iterable[str]) -> None:
        """Assigns `values`, which must be exactly `names`, or assigns nothing."""
        expected = set(names)
        # A loss scale may be missing on either side: it follows Keras's dtype policy, and a new one soon adapts.
        unmatched = {name for name in expected ^ values.keys() if name.startswith(LOSS_SCALE)}
        expected, values = expected - unmatched, {name: each for name, each in values.items() if name not in unmatched}
        problems = [f"{name} is missing" for name in sorted(expected - set(values))]
        problems += [f"{name} has no place" for name in sorted(set(values) - expected)]
        problems += [
            f"{name} has shape {np.shape(values[name])}, not {self.by_name[name].shape}"
            for name in sorted(expected & set(values))
            if not self.by_name[name].shape.is_compatible_with(np.shape(values[name]))
        ]
        if problems:
            raise CheckpointError(
                f"The saved variables do not fit this policy: {'; '.join(problems[:3])}. It needs the spaces, "
                "policy class, model and kinds of normalisation and exploration that they were saved with."
            )
        with self.device.scope():
            for name, value in values.items():
                self.by_name[name].assign(value)
