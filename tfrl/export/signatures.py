"""The signatures of an export: the whole way from a raw observation to an action, in plain TensorFlow ops."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.graph.compilation import Compiler, Concrete, nodes_of
from tfrl.nests import Columns, Nest

# (raw observations, recurrent state) -> a dict of nests.
Endpoint: TypeAlias = Callable[[Nest, list[tf.Tensor]], Columns]

# The suffix of a signature's variant for servers that batch requests.
BY_ROW = "_by_row"

_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


@dataclasses.dataclass(frozen=True)
class Servable:
    """What an export is made from, and what it is checked against.

    Attributes:
        codec: Describes and encodes the policy's observations and actions.
        initial_state: The recurrent state at the start of an episode, without a batch axis. Empty if there is none.
        endpoints: The function behind each signature that takes observations, by the signature's name.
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
        "serving_default": only({"actions", "state_out"}, explore=False),
        "explore": only({"actions", "state_out", "action_logp", "action_prob"}, explore=True),
    }


def named_leaves(columns: Columns) -> Columns:
    """The leaves of nests under their names in a signature: `obs`, `obs_<key>`, `state_in_<index>`."""
    named = {}
    for path, leaf in nests.with_paths(columns):
        name = plain_name("_".join(map(str, path)))
        if name in named:
            raise ConfigError(f"Two parts of a space would both be exported as {name!r}. Rename the key {path[-1]!r}.")
        named[name] = leaf
    return named


def plain_name(name: str) -> str:
    """`name` with `_` for each character that a tensor's name cannot hold."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def signature(servable: Servable, endpoint: Endpoint, checks_shapes: bool = False) -> Concrete:
    """Traces an endpoint as a function from named tensors, with any batch size, to named tensors.

    Args:
        servable: Gives the inputs' names, shapes and dtypes.
        endpoint: What the function computes.
        checks_shapes: Whether the graph asserts its inputs' shapes, which ONNX and LiteRT have no ops for.
    """
    state = [tf.TensorSpec([None, *part.shape]) for part in servable.initial_state]
    layout = {"obs": servable.codec.obs_specs(), "state_in": state}
    specs = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in named_leaves(layout).items()]

    def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = nests.unflatten_as(layout, _with_shape_checks(list(tensors), specs) if checks_shapes else list(tensors))
        return named_leaves(endpoint(given["obs"], given["state_in"]))

    with seeds.without_streams():
        function = servable.compiler.trace(serve, *specs)
    _check_portable(function)
    return function


def _with_shape_checks(tensors: list[tf.Tensor], specs: list[tf.TensorSpec]) -> list[tf.Tensor]:
    """The same tensors, which fail when run unless they have the shapes of `specs` and equally many rows.

    The C++ loader checks no shapes, and most ops would broadcast.
    """
    pairs = zip(tensors, specs, strict=True)
    tensors = [tf.ensure_shape(tensor, spec.shape, name=f"shape_of_{spec.name}") for tensor, spec in pairs]
    rows = [tf.shape(tensor)[0] for tensor in tensors]
    checks = [
        tf.raw_ops.Assert(
            condition=tf.equal(count, rows[0]),
            data=[f"{specs[0].name} and {spec.name} differ in their number of rows:", rows[0], count],
        )
        for spec, count in zip(specs[1:], rows[1:], strict=True)
    ]
    with tf.control_dependencies(checks):
        return [tf.identity(tensor) for tensor in tensors]


def _check_portable(function: Concrete) -> None:
    for node in nodes_of(function):
        if node.op in _PYTHON_OPS:
            raise ConfigError("The policy acts through tf.py_function or tf.numpy_function, which cannot be exported.")
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            raise ConfigError("The policy acts through a function with jit_compile=True. Remove that to export it.")


def all_signatures(servable: Servable) -> dict[str, Concrete]:
    """The SavedModel's concrete functions, by name."""
    functions = {name: signature(servable, each, checks_shapes=True) for name, each in servable.endpoints.items()}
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
    module = tf.Module()
    module.weights = list({id(each): each for fn in functions.values() for each in fn.variables}.values())
    module.tables = list(tables)
    tf.saved_model.save(module, folder, functions, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
