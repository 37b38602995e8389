"""Serves the SavedModels of test_export.py as a stranger would, with tfrl and TensorFlow Probability out of reach."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf


def play(call, signature, steps, is_recurrent):
    """The outputs of each step, with the state fed back."""
    size = len(next(iter(steps[0].values())))
    state, outputs = call("initial_state", {"batch_size": np.int32(size)}) if is_recurrent else {}, []
    for inputs in steps:
        outputs.append(call(signature, inputs | state))
        state = {name: outputs[-1][name.replace("_in_", "_out_")] for name in state}
    return outputs


def with_tf2(path):
    model = tf.saved_model.load(path)

    def call(signature, inputs):
        outputs = model.signatures[signature](**{name: tf.constant(value) for name, value in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}

    return call


def serve(path, runs):
    # The session loader is the one that TensorFlow Serving's is modelled on.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
        signatures = {name: each for name, each in meta_graph.signature_def.items() if not name.startswith("__")}
        is_recurrent = "initial_state" in signatures

        def call(name, inputs):
            signature = signatures[name]
            fetches = {key: info.name for key, info in signature.outputs.items()}
            return session.run(fetches, {signature.inputs[key].name: value for key, value in inputs.items()})

        result = {"tf1": [play(call, "serving_default", steps, is_recurrent) for steps in runs]}
    functions = meta_graph.graph_def.library.function
    nodes = [*meta_graph.graph_def.node, *(node for function in functions for node in function.node_def)]
    call = with_tf2(path)
    return result | {
        "tf2": [play(call, "serving_default", steps, is_recurrent) for steps in runs],
        "explored": play(call, "explore", runs[1], is_recurrent),
        "signatures": {name: (sorted(each.inputs), sorted(each.outputs)) for name, each in signatures.items()},
        "ops": {node.op for node in nodes},
        "attributes": {name for owner in (*nodes, *functions) for name in owner.attr},
    }


def draws(path, count):
    tf.random.set_seed(7)
    call = with_tf2(path)
    return [int(call("explore", {"obs": np.zeros((1, 1), np.float32)})["actions"][0]) for _ in range(count)]


if __name__ == "__main__":
    sys.modules["tfrl"] = sys.modules["tensorflow_probability"] = None
    folder = Path(sys.argv[1])
    inputs = pickle.loads((folder / "inputs.pickle").read_bytes())
    results = {name: serve(str(folder / name), runs) for name, runs in inputs.items()}
    results["uniform"]["draws"] = [draws(str(folder / "uniform"), count) for count in (10_000, 100)]
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
