"""A warm start in which the generator also reconstructs real images from their PCA codes.

Adversarial gradients alone take thousands of steps to teach colors and layouts, and can drop modes.
Regression from codes to images teaches both directly. That loss fades, or it would teach copies.
"""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from scipy import linalg
from tensorflow import Tensor

from ksd_tf.networks import Blueprint
from ksd_tf.networks.sampler import pack_inputs
from ksd_tf.training.rng import StatelessRNG

THUMBNAIL_SIZE = 16
MAX_CODE_FRACTION = 0.95  # of the latent's standard deviation
IMAGES_PER_COMPONENT = 4  # with more components, a code would identify its image
PIXEL_WEIGHT, FEATURE_WEIGHT = 3.0, 2.0
FEATURE_CODE_FRACTION = 0.5


class Reconstruction(keras.layers.Layer):
    """Encodes real images, and measures how well any generator reconstructs them.

    A whitened code has the latents' mean and covariance, so it can be mixed into a latent.

    Args:
        blueprint: The networks. Codes exclude the class means, which the label supplies.
        weight: The loss's initial weight, in units of the adversarial loss's `scale_fn`.
        horizon: Images seen after which the latents are pure noise and the loss is 0.
        feature_size: Channels of the backbone's last stage if codes use it too, and else 0.
    """

    def __init__(
        self, blueprint: Blueprint, weight: float, horizon: int, feature_size: int = 0
    ) -> None:
        super().__init__(name="reconstruction")
        image_spec, latent_size = blueprint.image_shape, blueprint.latent_size
        self.weight, self.horizon, self.output_dim = weight, horizon, blueprint.outputs
        self.pool_size = [max(length // THUMBNAIL_SIZE, 1) for length in image_spec[:2]]
        self.thumbnail_size = math.prod(image_spec) // math.prod(self.pool_size)
        self.feature_size, size = feature_size, self.thumbnail_size + feature_size
        options = {"initializer": "zeros", "trainable": False}
        self.means = self.add_weight((blueprint.classes or 1, size), **options, name="means")
        self.projection = self.add_weight((size, latent_size), **options, name="projection")
        self.built = True

    def create_descriptors(self, images: Tensor, features: Sequence[Tensor] = ()) -> Tensor:
        """Return a thumbnail of each of `images`, then the spatial mean of its last `features`."""
        parts = [self._create_thumbnails(images)]
        if self.feature_size:
            parts.append(ops.mean(tf.cast(features[-1], "float32"), axis=(1, 2)))
        return tf.concat(parts, axis=1)

    def adapt(
        self, descriptors: np.ndarray, labels: np.ndarray | None, generator: keras.Model
    ) -> None:
        """Fit the class means and the whitening projection to real images' `descriptors`."""
        labels = np.zeros(len(descriptors), int) if labels is None else labels
        means = np.tile(descriptors.mean(axis=0, dtype=np.float64), (self.means.shape[0], 1))
        for label in np.unique(labels):
            means[label] = descriptors[labels == label].mean(axis=0, dtype=np.float64)
        thumbnails, features = np.hsplit(descriptors - means[labels], [self.thumbnail_size])
        latent_size = self.projection.shape[1]
        count = max(min(latent_size, len(descriptors) // IMAGES_PER_COMPONENT), 1)
        feature_count = min(int(FEATURE_CODE_FRACTION * count), self.feature_size)
        projection = linalg.block_diag(
            _fit_whitening(thumbnails, min(count - feature_count, self.thumbnail_size)),
            _fit_whitening(features, feature_count),
        )
        self.means.assign(means)
        self.projection.assign(np.pad(projection, [(0, 0), (0, latent_size - projection.shape[1])]))

    def encode(self, real: Tensor, features: Sequence[Tensor], labels: Tensor | None) -> Tensor:
        """Return the codes (B, latent_size) of `real` (B, H, W, C) with backbone `features`."""
        return self._project(self.create_descriptors(real, features), labels)

    def get_strength(self, images_seen: Tensor) -> Tensor:
        """Return a factor that falls from 1 to 0 over the horizon."""
        return (1 + ops.cos(math.pi * ops.minimum(images_seen / self.horizon, 1.0))) / 2

    def generate(
        self,
        generator: keras.Model,
        codes: Tensor,
        noise: Tensor,
        labels: Tensor | None,
        rng: StatelessRNG,
        strength: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return images for `codes` and standard normal `noise`, and a mask of the paired ones."""
        fraction = MAX_CODE_FRACTION * ops.sqrt(strength) * self._get_component_mask()
        latents = fraction * codes + ops.sqrt(1 - fraction**2) * noise
        return generator(pack_inputs(latents, labels), training=True), tf.ones(())

    def compute_loss(
        self, real: Sequence[Tensor], fake: Sequence[Tensor], mask: Tensor, strength: Tensor
    ) -> Tensor:
        """Return the weighted batch mean of the distance between paired images.

        Args:
            real: Real images (B, H, W, C), followed by any of their backbone features.
            fake: The same for the images that were generated from their codes.
            mask: A scalar or (B,), from `generate`.
            strength: The result of `get_strength`.
        """
        losses = PIXEL_WEIGHT * ops.mean(ops.abs(self._create_thumbnails(fake[0] - real[0])), 1)
        for pair in zip(real[1:], fake[1:], strict=True):
            a, b = (tf.nn.l2_normalize(tf.cast(x, "float32"), axis=-1, epsilon=1e-6) for x in pair)
            distances = ops.mean(ops.sum(ops.square(a - b), axis=-1), axis=(1, 2))
            losses += FEATURE_WEIGHT / (len(real) - 1) * distances
        return self.weight * strength * ops.mean(mask * losses)

    def _create_thumbnails(self, images: Tensor) -> Tensor:
        """Map (B, H, W, C) to float32 (B, about 16 · 16 · C)."""
        pooled = tf.nn.avg_pool2d(
            tf.cast(images, "float32"), self.pool_size, self.pool_size, "VALID"
        )
        return tf.reshape(pooled, (-1, self.thumbnail_size))

    def _project(self, descriptors: Tensor, labels: Tensor | None) -> Tensor:
        means = self.means if labels is None else tf.gather(self.means, labels)
        codes = tf.matmul(descriptors - means, self.projection)
        # Codes have heavier tails than the latents, which have nearly equal norms.
        return tf.nn.l2_normalize(codes, axis=1) * ops.sqrt(ops.sum(self._get_component_mask()))

    def _get_component_mask(self) -> Tensor:
        return ops.cast(ops.any(ops.not_equal(self.projection, 0), axis=0), "float32")


def _fit_whitening(centered: np.ndarray, count: int) -> np.ndarray:
    """Return the matrix (D, count) from `centered` (N, D) to its whitened principal components."""
    size = centered.shape[1]
    if not count:
        return np.zeros((size, 0))
    variances, directions = linalg.eigh(
        centered.T @ centered / len(centered), subset_by_index=(size - count, size - 1)
    )
    return np.asarray(directions * (variances > 1e-6) / np.sqrt(variances.clip(0) + 1e-4))[:, ::-1]
