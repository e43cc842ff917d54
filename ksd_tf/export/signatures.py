"""The functions that exports serve, over constant weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.networks.sampler import Sampler, latents_from_seeds, to_uint8
from ksd_tf.runtime.private_api import freeze_variables

type Signatures = dict[str, tf.types.experimental.PolymorphicFunction]
type FrozenGenerator = Any  # a concrete function from (latent[, label]) to [uint8 images]


def freeze_generator(sampler: Sampler, num_classes: int, truncation: float) -> FrozenGenerator:
    """Replace the variables by constants, so that each runtime can fold the batch norms."""
    truncates_styles = truncation != 1 and sampler.stage_count
    if truncates_styles:
        labels: list[int | None] = [*range(num_classes)] or [None]
        mean_styles = np.array([sampler.get_mean_style(label) for label in labels])

    def generate(latent: Tensor, label: Tensor | None = None) -> Tensor:
        if not truncates_styles:
            return sampler.render(latent if truncation == 1 else latent * truncation, label)
        mean = mean_styles if label is None else tf.gather(mean_styles, label)
        style = (sampler.apply_mapping(latent, label) - mean) * truncation + mean
        return to_uint8(sampler.apply_synthesis(tf.stack([style] * sampler.stage_count, axis=1)))

    function = tf.function(lambda *inputs: generate(*inputs), autograph=False)
    return freeze_variables(function.get_concrete_function(*sampler.input_specs))


def create_signatures(
    generator: FrozenGenerator, num_classes: int, has_assertions: bool
) -> Signatures:
    """Wrap `generator` in every signature that some format serves.

    Args:
        generator: The result of `freeze_generator`.
        num_classes: Number of classes, or 0.
        has_assertions: Whether the runtime supports the Assert operation.
    """
    latent_size = generator.inputs[0].shape[-1]

    def from_latent(latent: Tensor, *label: Tensor) -> dict[str, Tensor]:
        checked = (_check_label(x, num_classes, has_assertions) for x in label)
        return {"image": generator(latent, *checked)[0]}

    def from_seed(seed: Tensor, *label: Tensor) -> dict[str, Tensor]:
        return from_latent(latents_from_seeds(seed, latent_size), *label)

    def encode_png(seed: Tensor, *label: Tensor) -> dict[str, Tensor]:
        return {"image_bytes": tf.raw_ops.EncodePng(image=from_seed(seed, *label)["image"])}

    def create_signature(
        function: Callable[..., dict[str, Tensor]], spec: tf.TensorSpec, label_dtype: str = "int64"
    ) -> tf.types.experimental.PolymorphicFunction:
        label = [tf.TensorSpec(spec.shape[:1], label_dtype, "label")] if num_classes else []
        return tf.function(function, input_signature=[spec, *label], autograph=False)

    seed = tf.TensorSpec([None], "int64", "seed")
    latents, latent = (tf.TensorSpec([n, latent_size], "float32", "latent") for n in (None, 1))
    return {
        "serving_default": create_signature(from_seed, seed),
        "from_latent": create_signature(from_latent, latents),
        "png": create_signature(encode_png, seed),
        # LiteRT.js supports neither int64 inputs nor a dynamic batch size.
        "web": create_signature(from_latent, latent, "int32"),
    }


def _check_label(label: Tensor, num_classes: int, has_assertions: bool) -> Tensor:
    """Return `label` as int32. A value that is out of range raises an error at run time."""
    is_valid = (label >= 0) & (label < num_classes)
    checks = []
    if has_assertions:
        message = f"label must be from 0 to {num_classes - 1}"
        checks.append(tf.raw_ops.Assert(condition=tf.reduce_all(is_valid), data=[message]))
    with tf.control_dependencies(checks):
        # ONNX and LiteRT have no assertions, but both reject an index past the end.
        index = tf.where(is_valid, tf.cast(label, "int32"), num_classes)
        return tf.gather(tf.range(num_classes), index)
