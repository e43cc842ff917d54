"""`patch`, with a mapping network from latents to a mixture that is fitted to the data's codes."""

import dataclasses
import math
from collections.abc import Callable

import keras
from keras import KerasTensor, ops

from ksd_tf.networks.architectures import compact, inputs, patch
from ksd_tf.networks.architectures.builders import GeneratorBuilder
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.layers import composite_over
from ksd_tf.networks.mixture_prior import MixturePrior

type ApplyOutput = Callable[[KerasTensor, KerasTensor, Blueprint], KerasTensor]


def _apply_pixels(features: KerasTensor, _: KerasTensor, blueprint: Blueprint) -> KerasTensor:
    return inputs.apply_image_output(compact.apply_to_image(features, blueprint), blueprint)


def build_generator(blueprint: Blueprint, apply_output: ApplyOutput = _apply_pixels) -> keras.Model:
    """Its nested models `mapping` and `synthesis` allow truncation and mixing in W.

    Args:
        blueprint: The networks' settings.
        apply_output: Maps the outermost stage's features and its w to the image.
    """
    return inputs.create_style_generator(
        _build_mapping(blueprint), _build_synthesis(blueprint, apply_output), blueprint
    )


def build_discriminator(blueprint: Blueprint) -> keras.Model:
    """That of `patch`, but the colors of transparent pixels are hidden from it."""
    discriminator = patch.build_discriminator(blueprint)
    if blueprint.channels != 4:
        return discriminator
    image, label = inputs.create_image_input(blueprint), inputs.create_label_input(blueprint)
    visible = ops.concatenate([composite_over(image), image[..., 3:]], axis=-1)
    outputs = discriminator(visible if label is None else [visible, label])
    return inputs.create_model(image, label, outputs, "visible_discriminator")


def _build_mapping(blueprint: Blueprint) -> keras.Model:
    """`latent`, or `[latent, label]`, to w: a sample of the mixture, then the one-hot label."""
    latent, label = inputs.create_latent_input(blueprint), inputs.create_label_input(blueprint)
    w = MixturePrior(blueprint.classes, name="prior")(latent, label)
    if label is not None:
        embedding = ops.one_hot(label, blueprint.classes) * math.sqrt(blueprint.latent_size)
        w = ops.concatenate([w, embedding], axis=1)
    return inputs.create_model(latent, label, w, "mapping")


def _build_synthesis(blueprint: Blueprint, apply_output: ApplyOutput) -> keras.Model:
    """A list with one w for each stage, innermost first, to the image."""
    size = blueprint.latent_size + blueprint.classes
    builder = GeneratorBuilder(dataclasses.replace(blueprint, latent_size=size, classes=0))
    ws = [builder.latent]
    ws += [keras.Input((size,), name=f"w_{stage}") for stage in range(1, blueprint.upsample_count)]
    features = compact.apply_generator_stages(builder, ws)
    return keras.Model(ws, apply_output(features, ws[-1], blueprint), name="synthesis")
