"""A continuous map from standard normal latents to a Gaussian mixture."""

from itertools import pairwise
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.networks.layers import serializable
from ksd_tf.networks.spectral import Shape

MAX_COMPONENT_COUNT, CODES_PER_COMPONENT = 256, 10
MIN_COMPONENT_SIZE = 4  # a smaller component would store the code of one training image
FLOW_STEP_COUNT = 16  # stored generators depend on it


@serializable()
class MixturePrior(keras.layers.Layer):
    """Maps latents (B, Z), and labels (B,) if there are classes, to samples (B, Z) of a mixture.

    The map integrates the probability flow (Song et al., 2021), which a mixture has in closed form.
    Unlike a random choice of component, it is continuous. It is the identity until `adapt` runs.

    Args:
        num_classes: Number of classes, each with its own component weights, or 0.
    """

    def __init__(self, num_classes: int = 0, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.num_classes = num_classes

    def build(self, latent_shape: Shape) -> None:
        count, size = MAX_COMPONENT_COUNT, latent_shape[-1]
        self.means = self.add_weight((count, size), "zeros", trainable=False, name="means")
        self.variances = self.add_weight((count,), "ones", trainable=False, name="variances")
        self.scale = self.add_weight((size,), "ones", trainable=False, name="scale")
        self.frequencies = self.add_weight(
            (self.num_classes or 1, count), "ones", trainable=False, name="frequencies"
        )

    def call(self, latent: Tensor, label: Tensor | None = None) -> Tensor:
        x, means = latent, ops.convert_to_tensor(self.means)
        frequencies = self.frequencies if label is None else tf.gather(self.frequencies, label)
        log_weights, squared_means = ops.log(frequencies + 1e-12), ops.sum(means * means, axis=1)
        # At the signal level a, component k is N(a · mean, 1 - a² · (1 - variance)).
        for level, next_level in pairwise(np.linspace(0, 1, FLOW_STEP_COUNT + 1).tolist()):
            variances, next_variances = (
                1 - a**2 * (1 - self.variances) for a in (level, next_level)
            )
            # LiteRT's converter folds a product with 0 into a tensor of the wrong batch size.
            products = 2 * level * tf.matmul(x, means, transpose_b=True) if level else 0.0
            distances = ops.sum(x * x, axis=1, keepdims=True) - products + level**2 * squared_means
            offsets = log_weights - x.shape[-1] / 2 * ops.log(variances)
            posterior = tf.nn.softmax(offsets - distances / (2 * variances))
            # Each component's own flow is affine, and the step is their posterior mean.
            slopes = ops.sqrt(next_variances / variances)
            x = x * ops.sum(posterior * slopes, axis=1, keepdims=True) + tf.matmul(
                posterior * (next_level - level * slopes), means
            )
        return x * self.scale

    def compute_output_shape(self, latent_shape: Shape) -> Shape:
        return latent_shape

    def adapt(self, codes: np.ndarray, labels: np.ndarray | None, noise_std: float) -> None:
        """Fit the mixture to `codes` (N, Z) plus normal noise. `labels` (N,) are their classes."""
        clusters = _cluster_codes(codes)
        count, sizes = clusters.max() + 1, np.bincount(clusters)
        means = np.array([codes[clusters == k].mean(0, np.float64) for k in range(count)])
        squared_errors = np.square(codes - means[clusters]) + noise_std**2
        # The components share the ratios between the axes' variances.
        axis_variances = squared_errors.mean(axis=0) / squared_errors.mean()
        variances = np.bincount(clusters, (squared_errors / axis_variances).mean(axis=1)) / sizes
        # One shared pseudo-count gives weights to a class that has no code.
        frequencies = np.tile(sizes / sizes.sum(), (self.frequencies.shape[0], 1))
        if labels is not None:
            np.add.at(frequencies, (labels, clusters), 1)
        frequencies /= frequencies.sum(axis=1, keepdims=True)

        unused = (0, MAX_COMPONENT_COUNT - count)
        self.scale.assign(np.sqrt(axis_variances))
        self.means.assign(np.pad(means / np.sqrt(axis_variances), [unused, (0, 0)]))
        self.variances.assign(np.pad(variances, unused, "edge"))
        self.frequencies.assign(np.pad(frequencies, [(0, 0), unused]))


def _cluster_codes(codes: np.ndarray) -> np.ndarray:
    """Return a k-means cluster index (N,) for each code, without gaps or very small clusters."""
    from sklearn.cluster import KMeans

    distinct_count = len(np.unique(codes.round(3), axis=0))
    count = min(len(codes) // CODES_PER_COMPONENT, distinct_count, MAX_COMPONENT_COUNT)
    distances = KMeans(max(count, 1), n_init=1, random_state=0).fit_transform(codes)
    sizes = np.bincount(distances.argmin(axis=1))
    kept = np.flatnonzero(sizes >= min(MIN_COMPONENT_SIZE, int(sizes.max())))
    return np.asarray(distances[:, kept].argmin(axis=1))
