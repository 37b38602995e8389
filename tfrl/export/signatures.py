"""The signatures of an export: the whole way from a raw observation to an action, in plain TensorFlow ops."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.errors import ConfigError
from tfrl.graph import devices, seeds
from tfrl.graph.compilation import Compiler, Concrete, nodes_of
from tfrl.nests import Columns, Nest
from tfrl.spaces.named import plain_names

# (raw observations, recurrent state) -> a dict of nests.
Endpoint: TypeAlias = Callable[[Nest, list[tf.Tensor]], Columns]

DEFAULT = "serving_default"
EDGE = "edge"  # The endpoint that ONNX and LiteRT get in place of the default one.
BY_ROW = "_by_row"  # The suffix of a signature's variant for servers that batch requests.

# Columns of an endpoint's result.
LOGITS = "action_dist_inputs"  # What the actions were chosen from. It is only checked, and not served.
VALID = "valid"  # [B]: whether a row got a real answer.
CHECKS = "checks"  # What each row must meet for a request not to be refused, [B] each, by the error's message.

_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


@dataclasses.dataclass(frozen=True)
class Servable:
    """What an export is made from, and what it is checked against.

    Attributes:
        codec: Describes and encodes the policy's observations and actions.
        initial_state: The recurrent state at the start of an episode, without a batch axis. Empty if there is none.
        endpoints: The function behind each signature that takes observations, by name, from `Guard.around`.
        compiler: Traces those functions.
        greedy: The live policy without exploration: (observations, state) -> (actions, state, extra outputs).
        log_likelihoods: The live policy's log-probabilities of (actions, observations, state).
        tables: Lookup tables that the endpoints read, beside the codec's.
    """

    codec: Codec
    initial_state: list[np.ndarray]
    endpoints: dict[str, Endpoint]
    compiler: Compiler
    greedy: Callable[[Nest, list[np.ndarray] | None], tuple[Nest, list[np.ndarray], Columns]]
    log_likelihoods: Callable[[Nest, Nest, list[np.ndarray] | None], np.ndarray]
    tables: list[tf.saved_model.experimental.TrackableResource]


def action_endpoints(act: Callable[[Nest, list[tf.Tensor], bool], tuple[Columns, object]]) -> dict[str, Endpoint]:
    """The two endpoints that every policy has, from its `act(obs, state, explore)`."""

    def only(names: set[str], explore: bool) -> Endpoint:
        return lambda obs, state: {name: each for name, each in act(obs, state, explore)[0].items() if name in names}

    return {
        DEFAULT: only({"actions", "state_out", LOGITS}, explore=False),
        "explore": only({"actions", "state_out", LOGITS, "action_logp", "action_prob"}, explore=True),
    }


def named_leaves(columns: Columns) -> Columns:
    """The leaves of nests under their names in a signature: `obs`, `obs_<key>`, `state_in_<index>`."""
    named: Columns = {}
    for column, nest in sorted(columns.items()):
        names = ["_".join(map(str, path)) for path, _ in nests.with_paths(nest, (column,))]
        named |= zip(plain_names(names, are_inputs=column == "obs"), nests.flatten(nest), strict=True)
    return named


def edge_signature(servable: Servable) -> Concrete:
    """The function for ONNX and LiteRT. It asserts nothing, since they have no op for that."""
    return _trace(servable, lambda *tensors: _answer(servable, EDGE, list(tensors))[0])


def _layout(servable: Servable) -> Columns:
    state = [tf.TensorSpec([None, *part.shape]) for part in servable.initial_state]
    return {"obs": servable.codec.obs_specs(), "state_in": state}


def _specs(servable: Servable) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in named_leaves(_layout(servable)).items()]


def _trace(servable: Servable, function: Callable[..., Nest]) -> Concrete:
    """Traces a function of a signature's inputs, for any batch size."""

    @functools.wraps(function)
    def for_any_device(*tensors: tf.Tensor) -> Nest:
        with devices.unplaced():
            return function(*tensors)

    with seeds.without_streams():
        traced = servable.compiler.trace(for_any_device, *_specs(servable))
    _check_portable(traced)
    return traced


def _answer(servable: Servable, name: str, tensors: list[tf.Tensor]) -> tuple[Columns, dict[str, tf.Tensor]]:
    """(the named outputs, the checks) of an endpoint for a signature's inputs."""
    given = nests.unflatten_as(_layout(servable), tensors)
    outputs = servable.endpoints[name](given["obs"], given["state_in"])
    checks = outputs.pop(CHECKS)
    return named_leaves(outputs), checks


def _both_signatures(servable: Servable, name: str) -> dict[str, Concrete]:
    """An endpoint's signature that refuses a request with a bad row, and the one that answers its other rows."""
    specs = _specs(servable)
    shared = _trace(servable, lambda *tensors: _answer(servable, name, _with_shape_checks(list(tensors), specs)))

    def refusing(*tensors: tf.Tensor) -> Columns:
        outputs, checks = shared(*tensors)
        del outputs[VALID]
        found = [(tf.reduce_all(holds), [text, "Rows:", tf.where(~holds)[:, 0]]) for text, holds in checks.items()]
        return _asserted(found, outputs)

    return {name: _trace(servable, refusing), name + BY_ROW: _trace(servable, lambda *tensors: shared(*tensors)[0])}


def _with_shape_checks(tensors: list[tf.Tensor], specs: list[tf.TensorSpec]) -> list[tf.Tensor]:
    """The same tensors, which fail when run unless they have the shapes of `specs`, and agree where those are free.

    The C++ loader checks no shapes, and most ops would broadcast.
    """
    pairs = zip(tensors, specs, strict=True)
    checked = {spec.name: tf.ensure_shape(tensor, spec.shape, name=f"shape_of_{spec.name}") for tensor, spec in pairs}
    conditions = []
    for axis, noun in enumerate(("rows", "candidates")):
        free = [spec.name for spec in specs if spec.shape.as_list()[axis : axis + 1] == [None]]
        sizes = [tf.shape(checked[name])[axis] for name in free]
        for name, size in zip(free[1:], sizes[1:], strict=True):
            text = f"{free[0]} and {name} differ in their number of {noun}:"
            conditions.append((tf.equal(size, sizes[0]), [text, sizes[0], size]))
        if axis and free:
            conditions.append((sizes[0] > 0, [f"{free[-1]} has no candidates."]))
    return _asserted(conditions, list(checked.values()))


def _asserted(conditions: list[tuple[tf.Tensor, list[str | tf.Tensor]]], nest: Nest) -> Nest:
    """`nest`, made to fail when run with the message of the first (condition, message) that is false."""
    last: list[tf.Operation] = []
    for holds, message in conditions:
        with tf.control_dependencies(last):
            last = [tf.raw_ops.Assert(condition=holds, data=message)]
    with tf.control_dependencies(last):
        return nests.map_leaves(tf.identity, nest)


def _check_portable(function: Concrete) -> None:
    for node in nodes_of(function):
        if node.op in _PYTHON_OPS:
            raise ConfigError("The policy acts through tf.py_function or tf.numpy_function, which cannot be exported.")
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            raise ConfigError("The policy acts through a function with jit_compile=True. Remove that to export it.")


def served_names(servable: Servable) -> list[str]:
    """The SavedModel's signatures that take observations, without their `BY_ROW` variants."""
    return [name for name in servable.endpoints if name != EDGE]


def all_signatures(servable: Servable) -> dict[str, Concrete]:
    """The SavedModel's concrete functions, by name."""
    functions: dict[str, Concrete] = {}
    for name in served_names(servable):
        functions |= _both_signatures(servable, name)
    if servable.initial_state:

        def initial_state(batch_size: tf.Tensor) -> dict[str, tf.Tensor]:
            parts = [tf.repeat(part[None], batch_size, 0) for part in servable.initial_state]
            return named_leaves({"state_in": parts})

        def by_row(rows: tf.Tensor) -> dict[str, tf.Tensor]:
            """A server that batches joins requests along their first axis, and so refuses a scalar."""
            return initial_state(tf.shape(tf.ensure_shape(rows, [None]))[0])

        trace = servable.compiler.trace
        functions["initial_state"] = trace(initial_state, tf.TensorSpec([], tf.int32, "batch_size"))
        functions["initial_state" + BY_ROW] = trace(by_row, tf.TensorSpec([None], tf.int32, "rows"))
    return functions


def save(
    functions: dict[str, Concrete], folder: str, tables: Iterable[tf.saved_model.experimental.TrackableResource] = ()
) -> None:
    """Writes a SavedModel that holds these lookup tables, and only the variables which these functions read."""
    # Bare variables: with Keras objects inside, the model saves but the session loader cannot find them.
    # The functions are traced without XLA, since ONNX and LiteRT could not convert them otherwise.
    module = tf.Module()
    module.weights = list({id(each): each for fn in functions.values() for each in fn.variables}.values())
    module.tables = list(tables)
    tf.saved_model.save(module, folder, functions, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
