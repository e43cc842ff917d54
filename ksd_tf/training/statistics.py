"""Cheap statistics of one training step, from which the trainer detects a failure."""

import tensorflow as tf
from tensorflow import Tensor

LOSS_NAMES = ("discriminator_loss", "generator_loss")
DISCRIMINATOR_STATISTICS = (
    "discriminator_loss",
    "discriminator_accuracy",
    "real_spread",
    "fake_spread",
    "separation",
)
# Averaged over the shards, and then passed to `finalize_statistics`.
GENERATOR_MOMENTS = ("generator_loss", "squared_gradient_norm", "real_variance", "fake_variance")
STATISTICS = (*DISCRIMINATOR_STATISTICS, "generator_loss", "variance_ratio", "fake_gradient_norm")
VARIANCE_GRID_SIZE = 16


def compute_output_statistics(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """Summarize the discriminator's outputs `real` and `fake`, both (B, d).

    Returns:
        `real_spread` and `fake_spread`: the root mean squared distance between two outputs.
        `separation`: the distance between the two means, in pooled standard deviations.
        `discriminator_accuracy`: the fraction of (real, fake) pairs in which the real output is
        the farther from the mean fake output. It is 0.5 if the two distributions are equal.
    """
    real_mean, fake_mean = tf.reduce_mean(real, axis=0), tf.reduce_mean(fake, axis=0)
    real_distances, fake_distances = (_sum_squares(x - fake_mean) for x in (real, fake))
    real_variance = tf.reduce_mean(_sum_squares(real - real_mean))
    fake_variance = tf.reduce_mean(fake_distances)
    is_farther = real_distances[:, None] > fake_distances[None]
    return {
        "discriminator_accuracy": tf.reduce_mean(tf.cast(is_farther, "float32")),
        "real_spread": tf.sqrt(2 * real_variance),
        "fake_spread": tf.sqrt(2 * fake_variance),
        "separation": tf.sqrt(
            _sum_squares(real_mean - fake_mean) / (real_variance + fake_variance + 1e-12)
        ),
    }


def compute_pixel_variance(images: Tensor) -> Tensor:
    """Return the variance across the batch, averaged over a grid of pixels of (B, H, W, C)."""
    if images.shape.rank == 4:
        rows, columns = (max(size // VARIANCE_GRID_SIZE, 1) for size in images.shape[1:3])
        images = images[:, ::rows, ::columns]
    images = tf.cast(images, "float32")
    return tf.reduce_mean(tf.math.squared_difference(images, tf.reduce_mean(images, axis=0)))


def finalize_statistics(means: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `STATISTICS`, given `DISCRIMINATOR_STATISTICS` and `GENERATOR_MOMENTS`.

    `variance_ratio` is the pixel variance of generated over that of real images, and
    `fake_gradient_norm` is the norm of the generator loss's gradient at the generated images.
    """
    offset = 1e-12  # the ratio is 1 if neither varies, as in shards of one image
    derived = {
        "variance_ratio": (means["fake_variance"] + offset) / (means["real_variance"] + offset),
        "fake_gradient_norm": tf.sqrt(means["squared_gradient_norm"]),
    }
    return {name: (means | derived)[name] for name in STATISTICS}


def _sum_squares(values: Tensor) -> Tensor:
    return tf.reduce_sum(tf.square(values), axis=-1)
