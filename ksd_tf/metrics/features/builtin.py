"""Features that need no download: pooled responses of a fixed, random convolutional network.

Raw responses mostly measure brightness and contrast. Filters with little response to flat color,
and unit length for each layer's means, make them measure texture and shape as trained networks do.
"""

from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.errors import SettingsError
from ksd_tf.pretrained.operations import resize_images
from ksd_tf.pretrained.weights import Weights
from ksd_tf.pretrained.winograd import apply_fast_conv2d

RESOLUTION, FILTER_COUNTS, STRIDES = 32, (32, 64, 128, 128), (1, 2, 2, 1)
TEXTURE_WEIGHT, NORM_EPSILON = 20, 0.02


def create_weights(file: str | Path | None = None) -> tuple[Weights, str]:
    """Return the fixed random kernels and their SHA-256. `file` must be None."""
    if file:
        raise SettingsError("The builtin features take no weights file. Select other --features.")
    random, kernels = np.random.RandomState(0), {}  # NumPy keeps this generator's stream fixed
    for layer, (channels, filters) in enumerate(pairwise((3, *FILTER_COUNTS))):
        kernel = random.randn(filters, channels, 3, 3)
        if layer:
            kernel -= kernel.mean(axis=(1, 2, 3), keepdims=True)
        else:
            kernel += 2 * random.randn(filters, 1, 3, 3)  # brightness counts more than hue
            kernel -= 0.9 * kernel.mean(axis=(2, 3), keepdims=True)
        kernel *= 1.5 / np.sqrt(np.square(kernel).sum(axis=(1, 2, 3), keepdims=True))
        kernels[str(layer)] = kernel.astype(np.float32)
    return kernels, sha256(b"".join(kernel.tobytes() for kernel in kernels.values())).hexdigest()


def extract_features(images: Tensor, weights: Weights) -> dict[str, Tensor]:
    """Return `features` (B, 358) for RGB images (B, H, W, 3) from 0 to 255."""
    x = resize_images(images, RESOLUTION, "bilinear") / 127.5 - 1
    # The color statistics that unit length removes. Reductions are slow on 3 channels last.
    planes = ops.transpose(ops.reshape(x, (-1, RESOLUTION**2, 3)), (0, 2, 1))
    features = [ops.mean(planes, axis=2), 2 * ops.std(planes, axis=2)]
    for kernel, stride in zip(weights.values(), STRIDES, strict=True):
        x = ops.relu(
            apply_fast_conv2d(x, kernel, np.zeros(len(kernel), np.float32), stride, pad=False)
        )
        means = ops.mean(x, axis=(1, 2))
        norms = tf.norm(means, axis=1, keepdims=True)
        features.append(TEXTURE_WEIGHT * means / (norms + NORM_EPSILON))
    return {"features": ops.concatenate(features, axis=-1)}
