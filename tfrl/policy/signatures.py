"""The signatures of an export: the whole way from a raw observation to an action, in plain TensorFlow ops."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import tensorflow as tf
import tree

from tfrl.data import seeds
from tfrl.errors import ConfigError
from tfrl.policy import acting

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy

# (raw observations, recurrent state) -> a dict of nests.
Endpoint: TypeAlias = Callable[[Any, list[tf.Tensor]], dict[str, Any]]

_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


def action_endpoints(policy: "Policy") -> dict[str, Endpoint]:
    def only(names: set[str], explore: bool) -> Endpoint:
        def endpoint(obs: Any, state: list[tf.Tensor]) -> dict[str, Any]:
            columns, _ = acting.act(policy, obs, state, [], seeds.unseeded() if explore else None)
            return {name: column for name, column in columns.items() if name in names}

        return endpoint

    return {
        "serving_default": only({"actions", "state_out"}, explore=False),
        "explore": only({"actions", "state_out", "action_logp", "action_prob"}, explore=True),
    }


def named_leaves(columns: dict[str, Any]) -> dict[str, Any]:
    """The leaves of nests under their names in a signature: `obs`, `obs_<key>`, `state_in_<index>`."""
    named = {}
    for path, leaf in tree.flatten_with_path(columns):
        name = re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII)
        if name in named:
            raise ConfigError(f"Two parts of a space would both be exported as {name!r}. Rename one of the keys.")
        named[name] = leaf
    return named


def signature(policy: "Policy", endpoint: Endpoint) -> Any:
    """An endpoint as a concrete function from named tensors, with any batch size, to named tensors."""
    state = [tf.TensorSpec([None, *part.shape]) for part in policy.get_initial_state()]
    layout = {"obs": policy.codec.obs_specs(), "state_in": state}
    specs = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in named_leaves(layout).items()]

    def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = tree.unflatten_as(layout, list(tensors))
        return named_leaves(endpoint(given["obs"], given["state_in"]))

    with seeds.without_streams():
        function = policy._compiler.trace(serve, *specs)
    _check_portable(function)
    return function


def _check_portable(function: Any) -> None:
    graph = function.graph.as_graph_def()
    for node in [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]:
        if node.op in _PYTHON_OPS:
            raise ConfigError("The policy acts through tf.py_function or tf.numpy_function, which cannot be exported.")
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            raise ConfigError("The policy acts through a function with jit_compile=True. Remove that to export it.")


def all_signatures(policy: "Policy") -> dict[str, Any]:
    """The SavedModel's concrete functions, by name."""
    functions = {name: signature(policy, endpoint) for name, endpoint in policy._endpoints().items()}
    if policy.is_recurrent:

        def initial_state(batch_size: tf.Tensor) -> dict[str, tf.Tensor]:
            parts = [tf.repeat(part[None], batch_size, 0) for part in policy.get_initial_state()]
            return named_leaves({"state_in": parts})

        functions["initial_state"] = policy._compiler.trace(initial_state, tf.TensorSpec([], tf.int32, "batch_size"))
    return functions


def save(functions: dict[str, Any], folder: str) -> None:
    """Writes a SavedModel that holds only the variables which these functions read."""
    # Bare variables: with Keras objects inside, the model saves but the session loader cannot find them.
    module = tf.Module()
    module.weights = list({id(each): each for fn in functions.values() for each in fn.variables}.values())
    tf.saved_model.save(module, folder, functions, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
