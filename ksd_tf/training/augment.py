"""Differentiable augmentation (Zhao et al., 2020) with adaptive probability (Karras et al., 2020).

Each transformation is skipped with probability 1 - p. That keeps the augmentation invertible as a
map of distributions, so the generator does not learn to imitate it.
"""

import math
from collections.abc import Callable
from itertools import permutations

import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.config.training import AugmentPolicy
from ksd_tf.networks.layers import composite_over
from ksd_tf.training.rng import StatelessRNG

type Transformation = Callable[[Tensor, Tensor, StatelessRNG], Tensor]

MAX_AUGMENT_PROBABILITY = 0.8
TARGET_OVERFITTING_SCORE = 0.5
CHANGE_PER_IMAGE = 1 / 50_000
LUMA_PROJECTION = np.full((3, 3), 1 / 3, np.float32)
# The cross product with the unit luma axis, as a matrix.
LUMA_CROSS_PRODUCT = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]], np.float32) / 3**0.5
PERMUTATION_MATRICES = np.eye(3, dtype=np.float32)[list(permutations(range(3)))]  # identity first


def augment(
    images: Tensor, probability: Tensor, rng: StatelessRNG, policy: AugmentPolicy = "shift"
) -> Tensor:
    """Transform each image independently.

    Args:
        images: Floats (B, H, W, C) in [-1, 1].
        probability: The chance p with which each transformation applies to an image.
        rng: The source of random numbers.
        policy: A key of `POLICIES`.

    Returns:
        Images of the same shape and type.
    """
    for transform in POLICIES[policy]:
        images = transform(images, probability, rng)
    return images


def update_augment_probability(
    probability: float, overfitting_score: float, image_count: int
) -> float:
    """Return the probability after `image_count` more images at this `overfitting_score`."""
    direction = 1 if overfitting_score > TARGET_OVERFITTING_SCORE else -1
    updated = probability + direction * image_count * CHANGE_PER_IMAGE
    return min(max(updated, 0.0), MAX_AUGMENT_PROBABILITY)


def shift_images(images: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Translate by whole pixels, up to an eighth of each axis, reflecting at the edges."""
    chance, *amounts = ops.unstack(rng.uniform(3), axis=1)
    mask = ops.cast(chance < probability, "float32")
    # Products with one matrix for each axis have fast, deterministic gradients on any device.
    rows, columns = (
        ops.cast(_create_shift_matrices(size, (amount - 0.5) * mask), images.dtype)
        for size, amount in zip(images.shape[1:3], amounts, strict=True)
    )
    return tf.einsum("bjw,biwc->bijc", columns, tf.einsum("bih,bhwc->biwc", rows, images))


def flip_images(images: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Apply a random symmetry of the image's rectangle: flips, and transposition if square."""
    is_applied = _sample_uniform(probability, rng.fold_in("flip"), 3)[..., None] >= 0.5
    for axis in (1, 2):
        images = tf.where(is_applied[axis], tf.reverse(images, [axis]), images)
    if images.shape[1] != images.shape[2]:
        return images
    return tf.where(is_applied[0], tf.transpose(images, (0, 2, 1, 3)), images)


def permute_colors(images: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Reorder the color channels, and negate them. Alpha is unchanged."""
    uniform = _sample_uniform(probability, rng.fold_in("permutation"), 2)
    index = ops.cast(len(PERMUTATION_MATRICES) * uniform[1, :, 0, 0], "int32")
    return _multiply_colors(images, _to_sign(uniform[0]) * tf.gather(PERMUTATION_MATRICES, index))


def fill_background(images: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Composite RGBA over a random opaque color. Other images are unchanged."""
    if images.shape[-1] != 4:
        return images
    chance, color = tf.split(rng.fold_in("background").uniform(1, 1, 4), [1, 3], axis=-1)
    colors = composite_over(images, ops.cast(2 * color - 1, images.dtype))
    opaque = tf.pad(colors, [(0, 0)] * 3 + [(0, 1)], constant_values=1)
    return tf.where(chance < probability, opaque, images)


def warp_images(images: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Flip, rotate, scale and translate, in one bilinear resampling."""
    uniform, normal = _sample_parameters(probability, rng.fold_in("geometry"), 6)
    flip = _to_sign(uniform[0])
    angle = math.pi / 2 * ops.floor(4 * uniform[1]) + 2 * math.pi * uniform[2]
    scale, aspect = 2 ** (0.2 * normal[3]), 2 ** (0.2 * normal[4])
    # Both axes share a mask: the uniform sample, as an angle, gives the direction.
    offset, direction = normal[5] / 8, 2 * math.pi * uniform[5]

    height, width = images.shape[1:3]
    center_y, center_x = (height - 1) / 2, (width - 1) / 2
    y = (tf.range(height, dtype="float32")[:, None] - center_y) * scale / aspect
    x = (tf.range(width, dtype="float32")[None] - center_x) * scale * aspect * flip
    cos, sin = ops.cos(angle), ops.sin(angle)
    return _sample_bilinear(
        images,
        center_y + cos * y + sin * x + height * offset * ops.sin(direction),
        center_x + cos * x - sin * y + width * offset * ops.cos(direction),
    )


def transform_colors(images: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Change brightness, contrast, hue and saturation, and invert luma. Alpha is unchanged."""
    uniform, normal = _sample_parameters(probability, rng.fold_in("color"), 5)
    contrast, luma_sign = 2 ** (0.5 * normal[1]), _to_sign(uniform[2])
    brightness = ops.cast((0.2 * normal[0] * contrast * luma_sign)[..., None], images.dtype)
    angle, saturation = 2 * math.pi * uniform[3], 2 ** normal[4]
    hue = ops.cos(angle) * (tf.eye(3) - LUMA_PROJECTION) + ops.sin(angle) * LUMA_CROSS_PRODUCT
    matrices = contrast * (luma_sign * LUMA_PROJECTION + saturation * hue)
    return _multiply_colors(images, matrices, brightness)


def cut_out(images: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Set a rectangle of half the height and half the width to 0."""
    chance, *centers = ops.unstack(rng.fold_in("cutout").uniform(3, 1), axis=1)
    rows, columns = (
        ops.abs((tf.range(size, dtype="float32") + 0.5) / size - center) < 0.25
        for size, center in zip(images.shape[1:3], centers, strict=True)
    )
    is_inside = (rows & (chance < probability))[:, :, None] & columns[:, None]
    return images * ops.cast(~is_inside, images.dtype)[..., None]


POLICIES: dict[AugmentPolicy, tuple[Transformation, ...]] = {
    "shift": (shift_images,),
    "lossless": (fill_background, shift_images, flip_images, permute_colors),
    "full": (shift_images, warp_images, transform_colors, cut_out),
}


def _sample_parameters(probability: Tensor, rng: StatelessRNG, count: int) -> tuple[Tensor, Tensor]:
    """Uniform and normal samples (count, B, 1, 1). Each pair is 0 with probability 1 - p."""
    normal = _mask_samples(rng.fold_in("normal").normal(count), probability, rng)
    return _sample_uniform(probability, rng, count), normal


def _sample_uniform(probability: Tensor, rng: StatelessRNG, count: int) -> Tensor:
    return _mask_samples(rng.fold_in("uniform").uniform(count), probability, rng)


def _mask_samples(samples: Tensor, probability: Tensor, rng: StatelessRNG) -> Tensor:
    """Map (B, count) to (count, B, 1, 1). The same `rng` sets the same elements to 0."""
    mask = ops.cast(rng.fold_in("mask").uniform(samples.shape[1]) < probability, "float32")
    return ops.transpose(samples * mask)[:, :, None, None]


def _to_sign(uniform: Tensor) -> Tensor:
    """Map [0, 0.5) to 1, and [0.5, 1) to -1."""
    return 1 - 2 * ops.floor(2 * uniform)


def _multiply_colors(images: Tensor, matrices: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """Apply `matrices` (B, 3, 3) and then `offset` to the colors of `images`."""
    if images.shape[-1] == 1:  # every matrix here maps gray to gray, so any row's sum is its factor
        factors = ops.sum(matrices[:, 0], axis=1)[:, None, None, None]
        return images * ops.cast(factors, images.dtype) + offset
    colors = tf.einsum("bhwc,bdc->bhwd", images[..., :3], ops.cast(matrices, images.dtype)) + offset
    return colors if images.shape[-1] == 3 else ops.concatenate([colors, images[..., 3:]], -1)


def _create_shift_matrices(size: int, amount: Tensor) -> Tensor:
    """(B, size, size) matrices for `amount` in [-0.5, 0.5], which reflect at the edges."""
    offset = ops.cast(ops.round(amount * (size // 4 + 1)), "int32")
    source, last = tf.range(size)[None] + offset[:, None], size - 1
    return tf.one_hot(last - ops.abs(last - ops.abs(source)), size)


def _sample_bilinear(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Interpolate `images` at the coordinates (B, H, W), which reflect at the edges."""
    height, width, channels = images.shape[1:]

    def find_neighbors(position: Tensor, last: int) -> tuple[Tensor, Tensor]:
        reflected = last - ops.abs(position % (2 * last) - last)
        lower = ops.minimum(ops.floor(reflected), last - 1)
        return ops.cast(lower, "int32"), ops.cast(reflected - lower, images.dtype)[..., None]

    (row, down), (column, right) = find_neighbors(y, height - 1), find_neighbors(x, width - 1)
    index = (tf.range(tf.shape(images)[0])[:, None, None] * height + row) * width + column
    pixels = tf.reshape(images, (-1, channels))
    corners = tf.gather(pixels, tf.stack([index, index + 1, index + width, index + width + 1]))
    top, bottom = (corners[i] + right * (corners[i + 1] - corners[i]) for i in (0, 2))
    return tf.ensure_shape(top + down * (bottom - top), images.shape)
