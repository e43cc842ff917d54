"""The networks of Wang, Sun and Halgamuge (2019), which the paper uses."""

import keras

from ksd_tf.networks.architectures.builders import DiscriminatorBuilder, GeneratorBuilder
from ksd_tf.networks.blueprint import Blueprint


def build_generator(blueprint: Blueprint) -> keras.Model:
    builder = GeneratorBuilder(blueprint)
    first, *rest = reversed(blueprint.get_stage_filters(blueprint.upsample_count + 1))
    x = builder.project_latent(first)
    for stage, filters in enumerate(rest, 1):
        x = builder.apply_attention(builder.apply_upsampling_conv(x, filters, 4, f"stage_{stage}"))
    return builder.create_model(builder.apply_conv(x, blueprint.channels, 3, "to_image"))


def build_discriminator(blueprint: Blueprint) -> keras.Model:
    first, *rest = blueprint.get_stage_filters(blueprint.upsample_count + 1)
    builder = DiscriminatorBuilder(blueprint, depth=2 * len(rest) + 2)
    x = builder.apply_activation(builder.apply_conv(builder.padded_image, first, 3, "from_image"))
    for index, filters in enumerate(rest, 1):
        name = f"stage_{len(rest) - index}"
        x = builder.apply_activation(builder.apply_conv(x, filters, 4, f"{name}_down", stride=2))
        x = builder.apply_activation(builder.apply_conv(x, filters, 3, name))
        x = builder.apply_attention(x)
    return builder.create_model(x)
