"""`compact` with a self-modulated generator, and a half-width discriminator with patch heads."""

import dataclasses

import keras

from ksd_tf.networks.architectures import compact, inputs
from ksd_tf.networks.architectures.builders import GeneratorBuilder, modulate_channels
from ksd_tf.networks.blueprint import Blueprint


def build_generator(blueprint: Blueprint) -> keras.Model:
    builder = GeneratorBuilder(blueprint)
    styles = [builder.latent] * blueprint.upsample_count
    features = compact.apply_generator_stages(builder, styles)
    return builder.create_model(compact.apply_to_image(features, blueprint))


def build_discriminator(blueprint: Blueprint) -> keras.Model:
    blueprint = dataclasses.replace(blueprint, width=max(blueprint.width // 2, 1))
    builder, x = compact.build_discriminator_stages(blueprint)
    x = modulate_channels(
        x, inputs.encode_label(builder.label, blueprint), blueprint, "output_modulation"
    )
    x = builder.apply_dense(x, blueprint.outputs, "patch_output")
    outputs = keras.layers.Flatten(dtype=blueprint.dtype)(x)
    return inputs.create_model(builder.image, builder.label, outputs, "discriminator")
