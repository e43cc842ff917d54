"""How each format is written, and how it is run in its own runtime."""

import contextlib
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ksd_tf.config.defaults import Values
from ksd_tf.config.names import ExportFormat
from ksd_tf.export.quantization import quantize_function, quantize_onnx
from ksd_tf.export.signatures import FrozenGenerator, create_signatures
from ksd_tf.runtime.process import suppress_native_stderr

type Runner = Callable[..., np.ndarray]  # named inputs to images
ONNX_OPSET = 18
ONNX_METADATA_KEYS = ("class_names", "shape", "truncation", "weight_dtype")
# ONNX and LiteRT get one file for each signature that they can express.
FILE_STEMS = {"serving_default": "model", "from_latent": "from_latent", "web": "web"}
COMMON_SIGNATURES = ("serving_default", "from_latent")
LITERT_SIGNATURES = (*COMMON_SIGNATURES, "web")


def write_savedmodel(generator: FrozenGenerator, metadata: Values, directory: Path) -> None:
    if metadata["weight_dtype"] != "float32":
        generator = quantize_function(generator, metadata["weight_dtype"])
    signatures = create_signatures(generator, len(metadata["class_names"]), has_assertions=True)
    served = {name: signatures[name] for name in (*COMMON_SIGNATURES, "png")}
    tf.saved_model.save(tf.Module(), str(directory), signatures=served)


def load_savedmodel(directory: Path, signature: str) -> Runner:
    model = tf.saved_model.load(str(directory))
    return lambda **inputs: model.signatures[signature](**inputs)["image"].numpy()


def write_onnx(generator: FrozenGenerator, metadata: Values, directory: Path) -> None:
    import onnx
    import tf2onnx

    signatures = create_signatures(generator, len(metadata["class_names"]), has_assertions=False)
    properties = {key: json.dumps(metadata[key], ensure_ascii=False) for key in ONNX_METADATA_KEYS}
    for name in COMMON_SIGNATURES:
        function = signatures[name]
        model, _ = tf2onnx.convert.from_function(function, function.input_signature, ONNX_OPSET)
        if metadata["weight_dtype"] != "float32":  # afterward, because tf2onnx folds constants
            quantize_onnx(model, metadata["weight_dtype"])
        onnx.helper.set_model_props(model, properties)
        (directory / f"{FILE_STEMS[name]}.onnx").write_bytes(model.SerializeToString())


def load_onnx(directory: Path, signature: str) -> Runner:
    import onnxruntime

    path = directory / f"{FILE_STEMS[signature]}.onnx"
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda **inputs: session.run(["image"], inputs)[0]


def write_litert(generator: FrozenGenerator, metadata: Values, directory: Path) -> None:
    signatures = create_signatures(generator, len(metadata["class_names"]), has_assertions=False)
    for name in LITERT_SIGNATURES:
        function = signatures[name].get_concrete_function()
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
        if metadata["weight_dtype"] != "float32":  # int8 is the converter's default for weights
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if metadata["weight_dtype"] == "float16":
            converter.target_spec.supported_types = [tf.float16]
        with contextlib.redirect_stdout(io.StringIO()):
            (directory / f"{FILE_STEMS[name]}.tflite").write_bytes(converter.convert())


def load_litert(directory: Path, signature: str) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    path = directory / f"{FILE_STEMS[signature]}.tflite"
    with suppress_native_stderr():  # it logs its buffer alignment and its delegate
        interpreter = Interpreter(str(path))
        interpreter.allocate_tensors()
    runner = interpreter.get_signature_runner()
    return lambda **inputs: runner(**inputs)["image"]


class Format(NamedTuple):
    """An export format.

    Attributes:
        write: Writes a frozen generator with the export's metadata into a directory.
        load: Returns a function that runs one signature of a version directory.
        subdirectory: Holds the versions. TensorFlow Serving must find only SavedModels under
            integer names, so the other formats have their own.
        image_signatures: The signatures that return `image`, which are verified.
    """

    write: Callable[[FrozenGenerator, Values, Path], None]
    load: Callable[[Path, str], Runner]
    subdirectory: str
    image_signatures: tuple[str, ...] = COMMON_SIGNATURES


FORMATS: dict[ExportFormat, Format] = {
    "savedmodel": Format(write_savedmodel, load_savedmodel, ""),
    "onnx": Format(write_onnx, load_onnx, "onnx"),
    "litert": Format(write_litert, load_litert, "litert", LITERT_SIGNATURES),
}
