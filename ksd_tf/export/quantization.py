"""Store a graph's large constants in float16 or int8. The runtime expands them to float32."""

from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.config.options.export import WeightDtype
from ksd_tf.export.signatures import FrozenGenerator

if TYPE_CHECKING:
    import onnx

MIN_QUANTIZED_SIZE = 1024  # smaller constants save little
INT8_MAX = 127


def quantize_array(array: np.ndarray, weight_dtype: WeightDtype) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` of `weight_dtype` and float32 `scales`, whose product approximates `array`.

    For int8, each index of the longest axis (a channel axis in any layout) has its own scale.
    """
    channel_axis = int(np.argmax(array.shape))
    other_axes = tuple(axis for axis in range(array.ndim) if axis != channel_axis)
    peaks = np.abs(array).max(axis=other_axes, keepdims=True)
    if weight_dtype == "float16":
        scale = np.array(peaks.max() or 1, np.float32)  # keeps the values within float16's range
        return (array / scale).astype(np.float16), scale
    scales = np.where(peaks > 0, peaks / INT8_MAX, 1)
    return np.rint(array / scales).astype(np.int8), scales.astype(np.float32)


def is_quantizable(array: np.ndarray) -> bool:
    """Return whether `array` is a float32 matrix or kernel that is worth quantizing."""
    is_large = array.size >= max(MIN_QUANTIZED_SIZE, 8 * max(array.shape, default=0))
    return bool(array.dtype == np.float32 and is_large)


def quantize_function(generator: FrozenGenerator, weight_dtype: WeightDtype) -> FrozenGenerator:
    """Return a copy of `generator` with quantized constants."""
    graph_def, weights = generator.graph.as_graph_def(), {}
    for node in graph_def.node:
        if node.op == "Const" and node.attr["dtype"].type == tf.float32:
            array = tf.make_ndarray(node.attr["value"].tensor)
            if is_quantizable(array):
                weights[f"{node.name}:0"] = quantize_array(array, weight_dtype)
                node.op = "Placeholder"
                del node.attr["value"]

    def generate(*inputs: Tensor) -> list[Tensor]:
        input_map = {old.name: new for old, new in zip(generator.inputs, inputs, strict=True)}
        for name, (values, scales) in weights.items():
            input_map[name] = tf.cast(tf.constant(values), "float32") * scales
        return tf.graph_util.import_graph_def(graph_def, input_map, [generator.outputs[0].name])

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in generator.inputs]
    imported = tf.compat.v1.wrap_function(generate, specs)
    return imported.prune(imported.inputs, imported.outputs)  # drops the placeholders


def quantize_onnx(model: onnx.ModelProto, weight_dtype: WeightDtype) -> None:
    """Quantize the initializers of `model` in place."""
    from onnx import TensorProto, helper, numpy_helper

    for initializer in list(model.graph.initializer):
        if is_quantizable(array := numpy_helper.to_array(initializer)):
            name, (values, scales) = initializer.name, quantize_array(array, weight_dtype)
            stored, scale, cast = (f"{name}/{suffix}" for suffix in ("values", "scales", "cast"))
            initializer.CopyFrom(numpy_helper.from_array(values, stored))
            model.graph.initializer.append(numpy_helper.from_array(scales, scale))
            model.graph.node.insert(0, helper.make_node("Mul", [cast, scale], [name]))
            model.graph.node.insert(
                0, helper.make_node("Cast", [stored], [cast], to=TensorProto.FLOAT)
            )
