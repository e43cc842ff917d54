"""A loss and an architecture that work in every command.

ksd-tf compare --plugin examples/plugin.py --architecture mlp --losses ksd_logistic ksd_normal
"""

import functools
import math

import keras
from keras import layers

import ksd_tf
from ksd_tf.networks import Blueprint, SpectralDense


def compute_logistic_score(outputs):
    """Return ∇ log q (B, d) of the standard logistic distribution, at `outputs` (B, d)."""
    return -keras.ops.tanh(outputs / 2)


def build_generator(blueprint: Blueprint) -> keras.Model:
    """Map latents (B, latent_size) to images (B, H, W, C) in [-1, 1]."""
    dtype, hidden_size = blueprint.dtype, 8 * blueprint.width
    latent = keras.Input((blueprint.latent_size,))
    inputs, x = append_label(blueprint, latent, latent)
    # A checkpoint keys each weight by its layer's name.
    for index in range(2):
        x = layers.Dense(hidden_size, "leaky_relu", dtype=dtype, name=f"hidden_{index}")(x)
    x = layers.Dense(math.prod(blueprint.image_shape), "tanh", dtype=dtype, name="to_image")(x)
    return keras.Model(inputs, layers.Reshape(blueprint.image_shape, dtype=dtype)(x))


def build_discriminator(blueprint: Blueprint) -> keras.Model:
    """Map images (B, H, W, C) to outputs (B, outputs)."""
    dtype, hidden_size = blueprint.dtype, 8 * blueprint.width
    layer_gain = blueprint.gain ** (1 / 3)
    image = keras.Input(blueprint.image_shape)
    inputs, x = append_label(blueprint, image, layers.Flatten(dtype=dtype)(image))
    for index in range(2):
        x = SpectralDense(hidden_size, gain=layer_gain, dtype=dtype, name=f"hidden_{index}")(x)
        x = layers.LeakyReLU(0.1, dtype=dtype)(x)
    output_layer = SpectralDense(blueprint.outputs, gain=layer_gain, dtype=dtype, name="output")
    return keras.Model(inputs, output_layer(x))


def append_label(blueprint: Blueprint, first_input, features):
    """Return the model's inputs and `features` (B, F), with the label's embedding if it has one."""
    if not blueprint.classes:
        return first_input, features
    label = keras.Input((), dtype="int32")
    embedding = layers.Embedding(blueprint.classes, 16, dtype=blueprint.dtype, name="label_table")
    return [first_input, label], layers.Concatenate(dtype=blueprint.dtype)(
        [features, embedding(label)]
    )


ksd_tf.register_loss(
    "ksd_logistic",
    functools.partial(ksd_tf.losses.stein, compute_logistic_score),
    defaults={"b_l": 0.5, "b_u": 2.0},
)
ksd_tf.register_architecture(
    "mlp",
    build_generator,
    build_discriminator,
    defaults={"latent_size": 32, "feature_discriminator": "none"},
    search_space={"latent_size": [16, 32, 64]},
)
