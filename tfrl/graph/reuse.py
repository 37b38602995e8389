"""Shares one registered function among all traces that are the same program.

TensorFlow keeps a function's kernels and its XLA executable until the process ends, some 20 to 40 MB for an algorithm,
and has no public way to drop them. A trace takes its variables as arguments, so an identical trace of another policy
can run in its place.
"""

import collections
import functools
import hashlib
import re
import threading

import tensorflow as tf

_MAX_FUNCTIONS = 32
# A function that is kept also keeps the variables that it was traced with. Beyond this they cost more than it saves.
_MAX_BYTES = 16 * 2**20
# These ops keep state in their kernel, which two policies must not share.
_HAS_OWN_STATE = re.compile(r"(?!Stateless).*(Random|Multinomial|TruncatedNormal|Sample|PyFunc)")
_ONLY_NAMES = {"_class", "_user_specified_name", "_original_func_name", "_gradient_op_type"}

_known: collections.OrderedDict[bytes, tf.types.experimental.ConcreteFunction] = collections.OrderedDict()
_lock = threading.Lock()


def registered(function: tf.types.experimental.ConcreteFunction) -> tf.types.experimental.ConcreteFunction:
    """This function or an identical earlier one, ready to be called by name on its arguments and then its captures."""
    size = sum((each.shape.num_elements() or 0) * each.dtype.size for each in function.variables)
    key = _fingerprint(function) if size <= _MAX_BYTES else None
    with _lock:
        if key is not None:
            function = _known[key] = _known.pop(key, function)
            while len(_known) > _MAX_FUNCTIONS:
                _known.popitem(last=False)
        function.add_to_graph()
    return function


def _fingerprint(function: tf.types.experimental.ConcreteFunction) -> bytes | None:
    """A hash of the graph without the names of nodes and functions, which vary. None if it must not be shared."""
    library = {each.signature.name: each for each in function.graph.as_graph_def().library.function}
    library[function.function_def.signature.name] = function.function_def
    if any(_HAS_OWN_STATE.match(node.op) for each in library.values() for node in each.node_def):
        return None

    def of_attrs(attrs: dict[str, tf.compat.v1.AttrValue]) -> list[object]:
        found: list[object] = []
        for name in sorted(attrs.keys() - _ONLY_NAMES):
            value = attrs[name]
            called = [value.func] if value.HasField("func") else value.list.func
            plain = None if called else value.SerializeToString(deterministic=True)
            found.append((name, plain, [(of_function(each.name), of_attrs(each.attr)) for each in called]))
        return found

    @functools.cache
    def of_function(name: str) -> bytes:
        body = library[name]
        signature, nodes = body.signature, body.node_def
        places = {each.name: index for index, each in enumerate((*signature.input_arg, *nodes))}

        def of_input(text: str) -> tuple[bool, int, str]:  # "^node", "argument" or "node:output:index".
            source, _, output = text.lstrip("^").partition(":")
            return text.startswith("^"), places[source], output

        parts = [
            [(each.type, str(each.handle_data)) for each in signature.input_arg],  # A variable's type and shape.
            [of_attrs(body.arg_attr[index].attr) for index in range(len(signature.input_arg))],
            [(node.op, node.device, of_attrs(node.attr), _in_order(list(map(of_input, node.input)))) for node in nodes],
            [of_input(body.ret[each.name]) for each in signature.output_arg],
            sorted(places[each] for each in body.control_ret.values()),
            of_attrs(body.attr),
        ]
        return hashlib.sha256(repr(parts).encode()).digest()

    return of_function(function.function_def.signature.name)


def _in_order(inputs: list[tuple[bool, int, str]]) -> list[tuple[bool, int, str]]:
    """Sorts the control inputs, which TensorFlow lists in any order."""
    return [each for each in inputs if not each[0]] + sorted(each for each in inputs if each[0])
