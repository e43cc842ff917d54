"""DCGAN at half the resolution, with 2 x 2 pixels in the channels: wide layers suit CPUs."""

from collections.abc import Sequence

import keras

from ksd_tf.networks.architectures.builders import DiscriminatorBuilder, GeneratorBuilder
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.layers import SpaceToDepth, ToImage


def build_generator(blueprint: Blueprint) -> keras.Model:
    builder = GeneratorBuilder(blueprint)
    features = apply_generator_stages(builder, [None] * blueprint.upsample_count)
    return builder.create_model(apply_to_image(features, blueprint))


def apply_generator_stages(
    builder: GeneratorBuilder, styles: Sequence[keras.KerasTensor | None]
) -> keras.KerasTensor:
    """Map the builder's latent to half-resolution features, with one style for each stage."""
    blueprint = builder.blueprint
    first, *rest = reversed(blueprint.get_stage_filters(blueprint.upsample_count))
    x = builder.apply_norm(builder.project_latent(first), "stage_0", styles[0])
    for stage, filters in enumerate(rest, 1):
        x = builder.apply_upsampling_conv(x, filters, 3, f"stage_{stage}", styles[stage])
        x = builder.apply_attention(x)
    return x


def apply_to_image(features: keras.KerasTensor, blueprint: Blueprint) -> keras.KerasTensor:
    """Map the result of `apply_generator_stages` to an image before its activation."""
    return ToImage(blueprint.channels, dtype=blueprint.dtype, name="to_image")(features)


def build_discriminator(blueprint: Blueprint) -> keras.Model:
    builder, features = build_discriminator_stages(blueprint)
    return builder.create_model(features)


def build_discriminator_stages(
    blueprint: Blueprint,
) -> tuple[DiscriminatorBuilder, keras.KerasTensor]:
    """Return the builder and the innermost feature map."""
    first, *rest = blueprint.get_stage_filters(blueprint.upsample_count)
    builder = DiscriminatorBuilder(blueprint, depth=len(rest) + 2)
    x = SpaceToDepth(dtype=blueprint.dtype)(builder.padded_image)
    x = builder.apply_activation(builder.apply_conv(x, first, 3, "from_image"))
    for index, filters in enumerate(rest, 1):
        name = f"stage_{len(rest) - index}"
        x = builder.apply_conv(builder.apply_attention(x), filters, 4, name, stride=2)
        x = builder.apply_activation(x)
    return builder, builder.apply_attention(x)
