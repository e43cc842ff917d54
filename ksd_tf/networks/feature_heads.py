"""Discriminator heads on the frozen features of a pretrained network (Sauer et al., 2021)."""

import math
from functools import cache, partial
from itertools import islice

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers, ops
from tensorflow import Tensor

from ksd_tf.networks.architectures import inputs
from ksd_tf.networks.architectures.builders import modulate_channels
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.equalized import BilinearUpsampling
from ksd_tf.networks.layers import composite_over, serializable
from ksd_tf.networks.spectral import Shape, SpectralConv2D
from ksd_tf.pretrained import weights
from ksd_tf.pretrained.operations import standardize_images
from ksd_tf.pretrained.resnet18 import iterate_resnet18_stages

STAGE_CHANNELS, STAGE_STRIDES, PATCH_SIZE = (64, 128, 256), (4, 8, 16), 16
MIN_BACKBONE_SIZE, MAX_BACKBONE_SIZE = 48, 256  # of the geometric mean of height and width
HEAD_FILTERS, HEAD_GAIN, FEATURE_STD = 64, 1.3, 0.25
BACKBONE_NAME = "backbone"


@serializable()
class Backbone(keras.layers.Layer):
    """Maps images (B, H, W, C) in [-1, 1] to the outputs of ResNet-18's first three stages.

    Its weights are constants, so they are in no checkpoint. RGBA is composited over white.
    """

    def call(self, images: Tensor) -> list[Tensor]:
        if images.shape[-1] == 4:
            images = composite_over(images)
        x = standardize_images(tf.tile(images + 1, (1, 1, 1, 3 // images.shape[-1])) * 127.5)
        return list(islice(iterate_resnet18_stages(x, _load_weights()), len(STAGE_CHANNELS)))

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        batch, height, width, _ = input_shape
        stages = zip(STAGE_STRIDES, STAGE_CHANNELS, strict=True)
        return [(batch, height // stride, width // stride, size) for stride, size in stages]


@serializable()
class FeatureScaler(keras.layers.Layer):
    """Standardizes each channel of (B, H, W, C) by the statistics that `adapt` has measured."""

    def build(self, input_shape: Shape) -> None:
        self.mean = self.add_weight(input_shape[-1:], "zeros", trainable=False, name="mean")
        self.scale = self.add_weight(input_shape[-1:], "ones", trainable=False, name="scale")

    def adapt(self, features: np.ndarray) -> None:
        """Measure the statistics of real images' `features` (N, H, W, C)."""
        variance = features.var(axis=(0, 1, 2))
        self.mean.assign(features.mean(axis=(0, 1, 2)))
        # The floor keeps channels that real images never activate from dominating.
        self.scale.assign(FEATURE_STD / np.sqrt(variance + 0.1 * variance.mean() + 1e-8))

    def call(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.scale

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def add_feature_heads(discriminator: keras.Model, blueprint: Blueprint) -> keras.Model:
    """Return a discriminator with the heads of `discriminator`, and one for each patch and stage.

    Raises:
        DownloadError: The backbone's weights are not cached and cannot be downloaded.
    """
    _load_weights()
    image, label = inputs.create_image_input(blueprint), inputs.create_label_input(blueprint)
    dtype = blueprint.dtype
    features = Backbone(dtype=dtype, name=BACKBONE_NAME)(_resize_for_backbone(image, blueprint))
    outputs = [
        _apply_head(x, label, blueprint, stride, f"feature_head_{index}")
        for index, (x, stride) in enumerate(zip(features, STAGE_STRIDES, strict=True))
    ]
    # The loss averages over heads, so repeating these gives them the weight of one stage.
    pixel_outputs = discriminator(image if label is None else [image, label])
    repeats = max(outputs[0].shape[-1] // pixel_outputs.shape[-1], 1)
    all_outputs = layers.Concatenate(dtype=dtype)([pixel_outputs] * repeats + outputs)
    return inputs.create_model(image, label, all_outputs, "feature_discriminator")


def expose_features(discriminator: keras.Model) -> keras.Model:
    """Return `discriminator` with the list `[outputs, *features]` as its output.

    The list holds no features unless it has a backbone.
    """
    features = discriminator.get_layer(BACKBONE_NAME).output if _has_backbone(discriminator) else []
    return keras.Model(discriminator.input, [*discriminator.outputs, *features])


def get_backbone(discriminator: keras.Model) -> keras.Model:
    """Return the part of a feature discriminator from images to the backbone's features."""
    return keras.Model(discriminator.inputs[0], discriminator.get_layer(BACKBONE_NAME).output)


def get_pixel_discriminator(discriminator: keras.Model) -> keras.Model:
    """Return the part of `discriminator` that does not use a backbone."""
    if not _has_backbone(discriminator):
        return discriminator
    return next(layer for layer in discriminator.layers if isinstance(layer, keras.Model))


def adapt_feature_scalers(discriminator: keras.Model, images: np.ndarray) -> None:
    """Fit the discriminator's feature statistics, if any, to `images` (N, H, W, C) in [-1, 1]."""
    if scalers := [layer for layer in discriminator.layers if isinstance(layer, FeatureScaler)]:
        for scaler, features in zip(scalers, get_backbone(discriminator)(images), strict=True):
            scaler.adapt(np.asarray(features, np.float32))


def _has_backbone(discriminator: keras.Model) -> bool:
    return any(isinstance(layer, Backbone) for layer in discriminator.layers)


@cache
def _load_weights() -> weights.Weights:
    return weights.load_weights(weights.RESNET18)[0]


def _resize_for_backbone(image: KerasTensor, blueprint: Blueprint) -> KerasTensor:
    size = math.sqrt(blueprint.image_shape.pixel_count)
    while size < MIN_BACKBONE_SIZE:
        image, size = BilinearUpsampling(dtype=blueprint.dtype)(image), 2 * size
    if (factor := 2 ** math.ceil(math.log2(size / MAX_BACKBONE_SIZE))) > 1:
        image = layers.AveragePooling2D(factor, dtype=blueprint.dtype)(image)
    margins = [(0, -length % PATCH_SIZE) for length in image.shape[1:3]]
    return ops.pad(image, [(0, 0), *margins, (0, 0)]) if np.any(margins) else image


def _apply_head(
    x: KerasTensor, label: KerasTensor | None, blueprint: Blueprint, stride: int, name: str
) -> KerasTensor:
    """Map one stage's features to (B, patches · outputs)."""
    create_conv = partial(SpectralConv2D, form="kernel", gain=HEAD_GAIN, dtype=blueprint.dtype)
    x = FeatureScaler(dtype=blueprint.dtype, name=f"{name}_scaler")(x)
    downsampling = [(4, 2)] * int(math.log2(PATCH_SIZE // stride))
    for index, (kernel_size, strides) in enumerate([(1, 1), *(downsampling or [(3, 1)])]):
        x = create_conv(HEAD_FILTERS, kernel_size, strides, name=f"{name}_{index}")(x)
        x = layers.LeakyReLU(0.2, dtype=blueprint.dtype)(x)
    x = modulate_channels(x, inputs.encode_label(label, blueprint), blueprint, f"{name}_modulation")
    x = create_conv(blueprint.outputs, 1, name=f"{name}_output")(x)
    return layers.Flatten(dtype=blueprint.dtype)(x)
