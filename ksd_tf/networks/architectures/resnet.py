"""Residual networks, after Miyato et al. (2018)."""

import math

import keras

from ksd_tf.networks.architectures.builders import DiscriminatorBuilder, GeneratorBuilder
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.layers import SpaceToDepth


def build_generator(blueprint: Blueprint) -> keras.Model:
    builder, dtype = GeneratorBuilder(blueprint), blueprint.dtype
    first, *rest = reversed(blueprint.get_stage_filters(blueprint.upsample_count + 1))
    x = builder.project_latent(first)
    for stage, filters in enumerate(rest, 1):
        name = f"stage_{stage}"
        branch = builder.apply_norm(x, f"{name}_norm")
        branch = builder.apply_upsampling_conv(branch, filters, 3, f"{name}_up")
        branch = builder.apply_conv(branch, filters, 3, name)
        shortcut = builder.apply_conv(x, filters, 1, f"{name}_shortcut")
        # Nearest-neighbor upsampling, without the resize op whose gradient XLA cannot compile.
        repeated = keras.layers.Concatenate(dtype=dtype)([shortcut] * 4)
        x = builder.apply_attention(SpaceToDepth(undo=True, dtype=dtype)(repeated) + branch)
    x = builder.apply_norm(x, "output_norm")
    return builder.create_model(builder.apply_conv(x, blueprint.channels, 3, "to_image"))


def build_discriminator(blueprint: Blueprint) -> keras.Model:
    first, *rest = blueprint.get_stage_filters(blueprint.upsample_count + 1)
    builder = DiscriminatorBuilder(blueprint, depth=2 * len(rest) + 2)
    x = builder.apply_conv(builder.padded_image, first, 3, "from_image")
    for index, filters in enumerate(rest, 1):
        name = f"stage_{len(rest) - index}"
        branch = builder.apply_conv(builder.apply_activation(x), x.shape[-1], 3, name)
        branch = builder.apply_conv(builder.apply_activation(branch), filters, 4, f"{name}_down", 2)
        pooled = keras.layers.AveragePooling2D(2, dtype=blueprint.dtype)(x)
        shortcut = builder.apply_conv(pooled, filters, 1, f"{name}_shortcut")
        x = builder.apply_attention((shortcut + branch) * math.sqrt(0.5))
    return builder.create_model(builder.apply_activation(x))
