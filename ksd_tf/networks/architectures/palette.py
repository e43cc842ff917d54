"""`mixture`, with a generator that draws each image from a few colors of its own.

Flat regions and sharp edges then cost nothing to learn, and no pixel can overshoot the palette.
"""

import keras
from keras import KerasTensor, layers, ops

from ksd_tf.networks.architectures import inputs, mixture
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.layers import ToImage

COLOR_COUNT, HIDDEN_SIZE = 8, 128
MASK_GAIN = 2.0  # stored generators depend on it
INITIAL_COLOR_STD = 0.8  # equal colors would give the masks no gradient

build_discriminator = mixture.build_discriminator


def build_generator(blueprint: Blueprint) -> keras.Model:
    return mixture.build_generator(blueprint, _apply_palette)


def _apply_palette(features: KerasTensor, w: KerasTensor, blueprint: Blueprint) -> KerasTensor:
    """Blend the colors that `w` selects, by the masks that `features` select."""
    dtype, (height, width, channels) = blueprint.dtype, blueprint.image_shape
    logits = inputs.crop_image(ToImage(COLOR_COUNT, dtype=dtype, name="masks")(features), blueprint)
    masks = ops.softmax(MASK_GAIN * ops.reshape(logits, (-1, height * width, COLOR_COUNT)))
    hidden = layers.Dense(HIDDEN_SIZE, "leaky_relu", dtype=dtype, name="palette_latent_affine")(w)
    colors = layers.EinsumDense(
        "bi,ikc->bkc",
        (COLOR_COUNT, channels),
        "tanh",
        bias_axes="kc",
        kernel_initializer=keras.initializers.RandomNormal(stddev=(0.1 / HIDDEN_SIZE) ** 0.5),
        bias_initializer=keras.initializers.RandomNormal(stddev=INITIAL_COLOR_STD),
        dtype=dtype,
        name="palette_to_image",
    )(hidden)
    return ops.reshape(ops.matmul(masks, colors), (-1, height, width, channels))
