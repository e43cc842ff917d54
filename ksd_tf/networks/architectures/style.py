"""Networks after StyleGAN2 (Karras et al., 2020), with no batch norm or spectral norm.

The generator has no noise inputs, so a latent determines its image. The discriminator has no
minibatch statistics: a kernel loss already compares the outputs within a batch.
"""

import math
from functools import partial

import keras
from keras import KerasTensor, layers, ops

from ksd_tf.networks.architectures import inputs
from ksd_tf.networks.architectures.builders import apply_attention, apply_output_layers
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.equalized import (
    BilinearUpsampling,
    EqualizedConv2D,
    EqualizedDense,
    LearnedConstant,
    ModulatedConv2D,
)

MAPPING_DEPTH, MAPPING_RATE_MULTIPLIER = 2, 0.01
MAX_FILTERS = 512
TO_IMAGE_GAIN = 0.1  # the sum over the stages starts within the range of images


def build_generator(blueprint: Blueprint) -> keras.Model:
    """Its nested models `mapping` and `synthesis` allow truncation and mixing in W."""
    synthesis = _build_synthesis(blueprint)
    return inputs.create_style_generator(_build_mapping(blueprint), synthesis, blueprint)


def build_discriminator(blueprint: Blueprint) -> keras.Model:
    image, label = inputs.create_image_input(blueprint), inputs.create_label_input(blueprint)

    def apply_conv(
        x: KerasTensor, filters: int, kernel_size: int, name: str, strides: int = 1
    ) -> KerasTensor:
        options = {"activate": not name.endswith("shortcut"), "dtype": blueprint.dtype}
        return EqualizedConv2D(filters, kernel_size, strides, **options, name=name)(x)

    def apply_dense(x: KerasTensor, units: int, name: str) -> KerasTensor:
        # The outputs start about one bandwidth apart, where the kernel has a gradient.
        gain = blueprint.gain / math.sqrt(blueprint.outputs)
        return EqualizedDense(units, gain=gain, dtype=blueprint.dtype, name=name)(x)

    first, *rest = _get_stage_filters(blueprint)
    x = apply_conv(inputs.pad_image(image, blueprint), first, 1, "from_image")
    for index, filters in enumerate(rest, 1):
        name = f"stage_{len(rest) - index}"
        branch = apply_conv(apply_conv(x, x.shape[-1], 3, name), filters, 3, f"{name}_down", 2)
        pooled = layers.AveragePooling2D(2, dtype=blueprint.dtype)(x)
        x = (apply_conv(pooled, filters, 1, f"{name}_shortcut") + branch) * math.sqrt(0.5)
        x = apply_attention(x, blueprint, "none")
    x = apply_conv(x, x.shape[-1], 3, "epilogue")
    outputs = apply_output_layers(x, label, blueprint, apply_dense)
    return inputs.create_model(image, label, outputs, "discriminator")


def _get_stage_filters(blueprint: Blueprint) -> list[int]:
    """Channels from the outermost stage inward."""
    stages = range(blueprint.upsample_count + 1)
    return [min(blueprint.width << stage, max(MAX_FILTERS, blueprint.width)) for stage in stages]


def _build_mapping(blueprint: Blueprint) -> keras.Model:
    """`latent`, or `[latent, label]`, to w (B, latent_size)."""
    latent, label = inputs.create_latent_input(blueprint), inputs.create_label_input(blueprint)
    size, dtype, w = blueprint.latent_size, blueprint.dtype, latent
    if label is not None:
        one_hot = ops.one_hot(label, blueprint.classes) * math.sqrt(blueprint.classes)
        embedding = EqualizedDense(size, dtype=dtype, name="class_embedding")(one_hot)
        w = layers.Concatenate(dtype=dtype)([w, embedding])
    for index in range(MAPPING_DEPTH):
        w = EqualizedDense(
            size,
            activate=True,
            rate_multiplier=MAPPING_RATE_MULTIPLIER,
            dtype=dtype,
            name=f"mapping_{index}",
        )(w)
    return inputs.create_model(latent, label, w, "mapping")


def _build_synthesis(blueprint: Blueprint) -> keras.Model:
    """A list with one w for each stage, innermost first, to the image."""
    dtype, stage_filters = blueprint.dtype, _get_stage_filters(blueprint)[::-1]
    ws = [
        keras.Input((blueprint.latent_size,), dtype=blueprint.compute_dtype, name=f"w_{stage}")
        for stage in range(len(stage_filters))
    ]
    shape = (*blueprint.base_shape, stage_filters[0])
    x, image = LearnedConstant(shape, dtype=dtype, name="constant")(ws[0]), None
    for stage, (filters, w) in enumerate(zip(stage_filters, ws, strict=True)):
        name = f"stage_{stage}"
        create_conv = partial(ModulatedConv2D, filters, 3, activate=True, dtype=dtype)
        if stage:
            x = create_conv(upsample=True, name=f"{name}_up")([x, w])
        x = create_conv(name=name)([x, w])
        x = apply_attention(x, blueprint, "none")
        residual = ModulatedConv2D(
            blueprint.channels,
            1,
            demodulate=False,
            gain=TO_IMAGE_GAIN,
            dtype=dtype,
            name=f"{name}_to_image",
        )([x, w])
        image = residual if image is None else BilinearUpsampling(dtype=dtype)(image) + residual
    return keras.Model(ws, inputs.apply_image_output(image, blueprint), name="synthesis")
