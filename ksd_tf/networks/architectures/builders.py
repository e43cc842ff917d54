"""Blocks for architectures with batch norm in G and spectral norm in D."""

import math
from collections.abc import Callable

import keras
from keras import KerasTensor, layers, ops

from ksd_tf.config.names import SpectralNorm
from ksd_tf.networks.architectures import inputs
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.layers import BatchNorm, ConvBatchNorm, SelfAttention
from ksd_tf.networks.spectral import SpectralConv2D, SpectralDense

ATTENTION_STAGE = 2  # 16 px for square images


class GeneratorBuilder:
    """Creates a generator's layers. A conditional one modulates each stage by the label.

    A `style` (B, n) modulates a stage too (Chen et al., 2019).
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.dtype = blueprint, blueprint.dtype
        self.latent = inputs.create_latent_input(blueprint)
        self.label = inputs.create_label_input(blueprint)
        self.one_hot = inputs.encode_label(self.label, blueprint)

    def project_latent(self, filters: int) -> KerasTensor:
        x, shape = self.latent, (*self.blueprint.base_shape, filters)
        if self.one_hot is not None:
            embedding = self.one_hot * math.sqrt(self.blueprint.latent_size)  # the latent's norm
            x = layers.Concatenate(dtype=self.dtype)([x, embedding])
        x = layers.Dense(math.prod(shape), dtype=self.dtype, name="projection")(x)
        return layers.Reshape(shape, dtype=self.dtype)(x)

    def apply_activation(
        self, x: KerasTensor, name: str, style: KerasTensor | None = None
    ) -> KerasTensor:
        x = modulate_channels(x, self.one_hot, self.blueprint, f"{name}_modulation")
        x = modulate_channels(x, style, self.blueprint, f"{name}_latent_affine")
        return layers.ReLU(dtype=self.dtype)(x)

    def apply_norm(
        self, x: KerasTensor, name: str, style: KerasTensor | None = None
    ) -> KerasTensor:
        return self.apply_activation(BatchNorm(dtype=self.dtype, name=name)(x), name, style)

    def apply_upsampling_conv(
        self,
        x: KerasTensor,
        filters: int,
        kernel_size: int,
        name: str,
        style: KerasTensor | None = None,
    ) -> KerasTensor:
        layer = ConvBatchNorm(filters, kernel_size, 2, dtype=self.dtype, name=name)
        return self.apply_activation(layer(x), name, style)

    def apply_conv(self, x: KerasTensor, filters: int, kernel_size: int, name: str) -> KerasTensor:
        return layers.Conv2D(filters, kernel_size, padding="same", dtype=self.dtype, name=name)(x)

    def apply_attention(self, x: KerasTensor) -> KerasTensor:
        return apply_attention(x, self.blueprint, "none")

    def create_model(self, x: KerasTensor) -> keras.Model:
        image = inputs.apply_image_output(x, self.blueprint)
        return inputs.create_model(self.latent, self.label, image, "generator")


class DiscriminatorBuilder:
    """Creates a discriminator's layers. The `depth` on its longest path share the total gain."""

    def __init__(self, blueprint: Blueprint, depth: int) -> None:
        self.blueprint, self.dtype = blueprint, blueprint.dtype
        self.image = inputs.create_image_input(blueprint)
        self.label = inputs.create_label_input(blueprint)
        self.padded_image = inputs.pad_image(self.image, blueprint)
        # Under the loose kernel norm, outputs grow with the size until the loss has no gradient.
        size = math.sqrt(blueprint.image_shape.pixel_count)
        damping = min(32 / size, 1) if blueprint.spectral_norm == "kernel" else 1
        self.gain = (blueprint.gain * damping) ** (1 / depth)

    def apply_conv(
        self, x: KerasTensor, filters: int, kernel_size: int, name: str, stride: int = 1
    ) -> KerasTensor:
        options = {"form": self.blueprint.spectral_norm, "gain": self.gain, "dtype": self.dtype}
        return SpectralConv2D(filters, kernel_size, stride, **options, name=name)(x)

    def apply_dense(self, x: KerasTensor, units: int, name: str) -> KerasTensor:
        form = self.blueprint.spectral_norm
        return SpectralDense(units, form, self.gain, dtype=self.dtype, name=name)(x)

    def apply_activation(self, x: KerasTensor) -> KerasTensor:
        return layers.LeakyReLU(0.1, dtype=self.dtype)(x)

    def apply_attention(self, x: KerasTensor) -> KerasTensor:
        return apply_attention(x, self.blueprint, self.blueprint.spectral_norm)

    def create_model(self, features: KerasTensor) -> keras.Model:
        outputs = apply_output_layers(features, self.label, self.blueprint, self.apply_dense)
        return inputs.create_model(self.image, self.label, outputs, "discriminator")


def modulate_channels(
    x: KerasTensor, condition: KerasTensor | None, blueprint: Blueprint, name: str
) -> KerasTensor:
    """Scale and shift `x` (B, H, W, C) by `condition` (B, n). It starts as the identity."""
    if condition is None:
        return x
    table = layers.Dense(2 * x.shape[-1], None, False, "zeros", dtype=blueprint.dtype, name=name)
    scale, shift = ops.split(table(condition)[:, None, None], 2, axis=-1)
    return x * (1 + scale) + shift


def apply_output_layers(
    features: KerasTensor,
    label: KerasTensor | None,
    blueprint: Blueprint,
    apply_dense: Callable[[KerasTensor, int, str], KerasTensor],
) -> KerasTensor:
    """Map a discriminator's last feature map (B, H, W, C) and the label to (B, outputs)."""
    num_classes, output_dim = blueprint.classes, blueprint.outputs
    outputs = apply_dense(layers.Flatten(dtype=blueprint.dtype)(features), output_dim, "output")
    if label is None:
        return outputs
    # A projection (Miyato and Koyama, 2018) with a matrix, not a vector, for each class.
    pooled = ops.sum(features, axis=(1, 2)) / features.shape[1]
    by_class = apply_dense(pooled, num_classes * output_dim, "class_projection")
    mask = ops.one_hot(label, num_classes, dtype=by_class.dtype)[:, :, None]
    return outputs + ops.sum(ops.reshape(by_class, (-1, num_classes, output_dim)) * mask, axis=1)


def apply_attention(x: KerasTensor, blueprint: Blueprint, form: SpectralNorm) -> KerasTensor:
    stage = min(ATTENTION_STAGE, blueprint.upsample_count - 1)
    if blueprint.attention and x.shape[1] == blueprint.base_shape[0] << stage:
        return SelfAttention(form, dtype=blueprint.dtype, name="attention")(x)
    return x
