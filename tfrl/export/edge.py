"""Writes the `serving_default` signature as an ONNX or a LiteRT file."""

import dataclasses
import re
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.errors import CheckpointError, TfrlError, import_extra
from tfrl.export import signatures
from tfrl.export.checking import Runtime, answered_observations, cause_of, check_against, in_tensorflow
from tfrl.export.signatures import Servable
from tfrl.graph.compilation import Concrete
from tfrl.storage import atomic
from tfrl.storage.paths import AnyPath, read_bytes

if TYPE_CHECKING:
    import tf2onnx

ONNX_OPSET = 17
_ONNX_FLOATS = (1, 11)  # Its numbers for float32 and float64.
_DOUBLE = tf.float64.as_datatype_enum


@dataclasses.dataclass(frozen=True)
class Format:
    """A single-file model format, with its converter and its runtime."""

    name: str
    suffix: str
    magic: re.Pattern[bytes]  # How such a file starts.
    convert: Callable[[Concrete], bytes]
    load: Callable[[bytes], Runtime]


def _to_onnx(function: Concrete) -> bytes:
    import_extra("onnxruntime", "onnx", "Export to ONNX")
    converter = import_extra("tf2onnx.convert", "onnx", "Export to ONNX")
    wrapper = tf.function(lambda *tensors: function(*tensors), autograph=False)
    model, _ = converter.from_function(wrapper, _input_specs(function), ONNX_OPSET, custom_rewriter=[_keep_selects])
    return model.SerializeToString()


def _keep_selects(graph: "tf2onnx.graph.Graph", nodes: list["tf2onnx.graph.Node"]) -> list["tf2onnx.graph.Node"]:
    """Keeps tf2onnx from turning `tf.where` into a sum of products, which lets NaN in from the side not taken."""
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) in _ONNX_FLOATS:
            node.set_attr("handles_nan", True)
    return nodes


def _load_onnx(content: bytes) -> Runtime:
    onnxruntime = import_extra("onnxruntime", "onnx", "Export to ONNX")
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def _to_litert(function: Concrete) -> bytes:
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


def _computes_in_double(function: Concrete) -> bool:
    """Whether float64 values depend on the inputs. The converter folds away those that do not."""
    varying = {tensor.name for tensor in function.inputs[: len(_input_specs(function))]}
    for op in function.graph.get_operations():  # In the order of their making, so inputs come first.
        if any(tensor.name in varying for tensor in op.inputs):
            if any(tensor.dtype == tf.float64 for tensor in (*op.inputs, *op.outputs)):
                return True
            varying.update(tensor.name for tensor in op.outputs)
    return False


def _in_single_precision(function: Concrete) -> Concrete:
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


def _frozen(function: Concrete) -> tf.compat.v1.GraphDef:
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


def _input_specs(function: Concrete) -> list[tf.TensorSpec]:
    return nests.flatten(function.structured_input_signature)


def write(servable: Servable, file: AnyPath, format: Format) -> None:
    """Converts `servable` to `format` and writes it to `file`, once its runtime has matched the live policy."""
    if file.exists() and not (file.is_file() and _is_empty_or_of(format, file)):
        raise CheckpointError(f"{file} exists and is no {format.name} model, so it is left alone. Export elsewhere.")
    function = signatures.edge_signature(servable)
    try:
        content = format.convert(function)
        run = format.load(content)
    except TfrlError:
        raise
    except Exception as error:  # Converters and runtimes share no error class.
        raise CheckpointError(
            f"This policy could not be converted to {format.name}, so nothing was written: {cause_of(error)} "
            "A SavedModel can hold any op."
        ) from error
    check_against(servable, answered_observations(servable, in_tensorflow(function)), run, format.name)
    atomic.replace_file(file, content)


def _is_empty_or_of(format: Format, file: AnyPath) -> bool:
    start = read_bytes(file, 8)
    return not start or format.magic.match(start) is not None


FORMATS = {
    "onnx": Format("ONNX", ".onnx", re.compile(rb"\x08"), _to_onnx, _load_onnx),
    "litert": Format("LiteRT", ".tflite", re.compile(rb"(?s)....TFL3"), _to_litert, _load_litert),
}
