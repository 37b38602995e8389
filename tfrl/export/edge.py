"""ONNX and LiteRT: from one signature to a file's bytes, and from those to something that runs."""

import dataclasses
import re
import tempfile
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.errors import import_extra
from tfrl.export import signatures

# Named arrays in, named arrays out.
Runtime: TypeAlias = Callable[[dict[str, np.ndarray]], dict[str, Any]]

ONNX_OPSET = 17
_DOUBLE = tf.float64.as_datatype_enum


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    suffix: str
    magic: re.Pattern[bytes]  # How such a file starts.
    convert: Callable[[Any], bytes]
    load: Callable[[bytes], Runtime]


def _to_onnx(function: Any) -> bytes:
    import_extra("onnxruntime", "onnx", "Export to ONNX")
    converter = import_extra("tf2onnx.convert", "onnx", "Export to ONNX")
    wrapper = tf.function(lambda *tensors: function(*tensors), autograph=False)
    model, _ = converter.from_function(wrapper, _input_specs(function), opset=ONNX_OPSET)
    return model.SerializeToString()


def _load_onnx(content: bytes) -> Runtime:
    onnxruntime = import_extra("onnxruntime", "onnx", "Export to ONNX")
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def _to_litert(function: Any) -> bytes:
    import_extra("ai_edge_litert.interpreter", "litert", "Export to LiteRT")
    if _computes_in_double(function):
        function = _in_single_precision(function)
    # By way of a SavedModel, which is what gives the file a signature with named inputs and outputs.
    with tempfile.TemporaryDirectory() as folder:
        signatures.save({"serving_default": function}, folder)
        return bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())


def _load_litert(content: bytes) -> Runtime:
    litert = import_extra("ai_edge_litert.interpreter", "litert", "Export to LiteRT")
    runner = litert.Interpreter(model_content=content).get_signature_runner("serving_default")
    return lambda inputs: runner(**inputs)


def _computes_in_double(function: Any) -> bool:
    """Whether float64 values depend on the inputs. The converter folds away those that do not."""
    varying = {tensor.name for tensor in function.inputs[: len(_input_specs(function))]}
    for op in function.graph.get_operations():  # In the order of their making, so inputs come first.
        if any(tensor.name in varying for tensor in op.inputs):
            if any(tensor.dtype == tf.float64 for tensor in (*op.inputs, *op.outputs)):
                return True
            varying.update(tensor.name for tensor in op.outputs)
    return False


def _in_single_precision(function: Any) -> Any:
    """The same signature, computing in float32 between its inputs and outputs. LiteRT has no float64 arithmetic."""
    graph = _frozen(function)
    limit = np.finfo(np.float32).max
    for attr in (attr for node in graph.node for attr in node.attr.values()):
        if attr.type == _DOUBLE:
            attr.type = tf.float32.as_datatype_enum
        elif attr.HasField("tensor") and attr.tensor.dtype == _DOUBLE:
            values = np.clip(tf.make_ndarray(attr.tensor), -limit, limit)
            attr.tensor.CopyFrom(tf.make_tensor_proto(values, tf.float32))

    def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = {
            inner.name: tf.cast(tensor, tf.float32) if tensor.dtype == tf.float64 else tensor
            for inner, tensor in zip(function.inputs, tensors, strict=False)
        }
        results = tf.graph_util.import_graph_def(graph, given, [output.name for output in function.outputs])
        widened = [tf.cast(each, output.dtype) for each, output in zip(results, function.outputs, strict=True)]
        return nests.unflatten_as(function.structured_outputs, widened)

    return tf.function(serve, autograph=False).get_concrete_function(*_input_specs(function))


def _frozen(function: Any) -> Any:
    """A concrete function's `GraphDef`, with constants in place of the variables and tensors that it captured."""
    graph = function.graph.as_graph_def()
    variables = {id(variable.handle): variable for variable in function.variables}
    placeholders = function.inputs[len(_input_specs(function)) :]
    values = {
        placeholder.op.name: variables.get(id(captured), captured)
        for placeholder, captured in zip(placeholders, function.captured_inputs, strict=True)
    }
    for node in graph.node:
        if node.name in values:
            value = tf.make_tensor_proto(values[node.name].numpy())
            node.op = "Const"
            node.attr.clear()
            node.attr["dtype"].type = value.dtype
            node.attr["value"].tensor.CopyFrom(value)
        elif node.op == "ReadVariableOp":
            node.op, dtype = "Identity", node.attr["dtype"].type
            node.attr.clear()
            node.attr["T"].type = dtype
        elif node.op == "ResourceGather":
            node.op, dtype, indices = "Gather", node.attr["dtype"].type, node.attr["Tindices"].type
            node.attr.clear()
            node.attr["Tparams"].type, node.attr["Tindices"].type = dtype, indices
    return graph


def _input_specs(function: Any) -> list[tf.TensorSpec]:
    return nests.flatten(function.structured_input_signature)


def cause_of(error: Exception) -> str:
    """The ops that a converter or runtime lacks, if its message names any, and otherwise the message's start."""
    lacking = re.findall(r"'tf\.(\w+)' op is neither|No Op registered for (\w+)", str(error))
    if lacking:
        return f"it lacks the ops {', '.join(sorted({first or second for first, second in lacking}))}."
    return f"{' '.join(str(error).split())[:300].rstrip('.')}."


FORMATS = {
    "onnx": Format("ONNX", ".onnx", re.compile(rb"\x08"), _to_onnx, _load_onnx),
    "litert": Format("LiteRT", ".tflite", re.compile(rb"(?s)....TFL3"), _to_litert, _load_litert),
}
