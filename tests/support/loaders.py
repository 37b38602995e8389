"""Ways to call SavedModels. Each takes {path: [(signature, inputs)]}, and gives outputs or an error's text for each."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf


def by_tensor_names(meta_graph, name, inputs):
    signature = meta_graph.signature_def[name]
    feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
    return feeds, {key: output.name for key, output in signature.outputs.items()}


def in_cpp_loader(calls):
    library = os.environ.get("TFRL_LIBTENSORFLOW")
    if library is None:
        pytest.skip("needs TFRL_LIBTENSORFLOW, the path of a libtensorflow.so; .ci/run installs one")
    named = {}
    for path, requests in calls.items():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(path))
        named[str(path)] = [by_tensor_names(meta_graph, *request) for request in requests]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "calls.pickle").write_bytes(pickle.dumps(named))
        command = [sys.executable, Path(__file__).with_name("c_loader.py"), library, folder]
        # Otherwise Python may load the system's OpenSSL first, which can be too old for the library's neighbours.
        environment = os.environ | {"LD_LIBRARY_PATH": os.path.dirname(library)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        replies = pickle.loads(Path(folder, "replies.pickle").read_bytes())
    return {path: replies[str(path)] for path in calls}


def in_session(calls):
    """Python's session. `Session.run` checks the shapes of placeholders, which a server does not, so they are freed."""
    replies = {}
    for path, requests in calls.items():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(path))
        inputs = {each.name: each.dtype for one in meta_graph.signature_def.values() for each in one.inputs.values()}
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            free = {name: tf.compat.v1.placeholder(dtype) for name, dtype in inputs.items()}
            tf.compat.v1.saved_model.load(session, ["serve"], str(path), input_map=free)
            named = (by_tensor_names(meta_graph, *request) for request in requests)
            replies[path] = [
                attempt(session.run, fetches, {free[name]: value for name, value in feeds.items()})
                for feeds, fetches in named
            ]
    return replies


def in_tf2(calls):
    def call(model, name, inputs):
        outputs = model.signatures[name](**{key: tf.constant(value) for key, value in inputs.items()})
        return {key: value.numpy() for key, value in outputs.items()}

    models = {path: tf.saved_model.load(path) for path in calls}
    return {path: [attempt(call, models[path], *each) for each in requests] for path, requests in calls.items()}


def load_edge(file):
    """An ONNX or LiteRT file, as a function from named inputs to named outputs."""
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    if file.suffix == ".tflite":
        runner = Interpreter(model_path=str(file)).get_signature_runner()
        return lambda inputs: runner(**inputs)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except tf.errors.InvalidArgumentError as error:
        return error.message
