"""LPIPS (Zhang et al., 2018) on VGG-16, version 0.1."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.metrics.features.network import CompiledNetwork
from ksd_tf.pretrained.operations import apply_conv2d, standardize_images
from ksd_tf.pretrained.weights import LPIPS_HEADS, VGG16, Weights
from ksd_tf.runtime.batching import Rows

STAGE_LAYERS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
PIXELS_PER_BATCH = 2**16
# Larger images are reduced to this longer side. VGG-16 costs 16 times as much at 1024 px.
MAX_RESOLUTION = 256


class LPIPS:
    """The perceptual distance between images.

    Args:
        vgg_file: A file of VGG-16's weights, in place of the download.
        heads_file: A file of the linear heads, in place of the download.

    Attributes:
        protocol: The network's name and the SHA-256 of both files.
    """

    def __init__(
        self, vgg_file: str | Path | None = None, heads_file: str | Path | None = None
    ) -> None:
        heads, heads_digest = LPIPS_HEADS.load(heads_file)
        vgg, vgg_digest = VGG16.load(vgg_file)
        self.protocol = {"network": "vgg16", "weights": vgg_digest, "heads": heads_digest}
        weights = {name: array for name, array in vgg.items() if "features" in name}
        weights |= {name.partition(".")[0]: array for name, array in heads.items()}
        self._network = CompiledNetwork("LPIPS", _compute_distances, weights)

    def __call__(self, a: Rows, b: Rows) -> np.ndarray:
        """Return the distances (N,) between the uint8 images `a` and `b`, both (N, H, W, C)."""
        _, height, width, _ = a[:1].shape
        batch_size = max(PIXELS_PER_BATCH // (2 * height * width), 2)
        return self._network(a, b, batch_size=batch_size, task="LPIPS")["distances"]


def _compute_distances(a: Tensor, b: Tensor, weights: Weights) -> dict[str, Tensor]:
    x, (height, width) = ops.concatenate([a, b]), a.shape[1:3]
    if (scale := MAX_RESOLUTION / max(height, width)) < 1:
        size = [max(round(length * scale), 16) for length in (height, width)]
        x = tf.image.resize(x, size, antialias=True)
    x, total = standardize_images(x), 0.0
    for stage, layers in enumerate(STAGE_LAYERS):
        x = ops.max_pool(x, 2) if stage else x
        for layer in layers:
            name = f"features.{layer}"
            x = ops.relu(apply_conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"]))
        unit_a, unit_b = tf.split(x / (tf.norm(x, axis=-1, keepdims=True) + 1e-10), 2)
        weighted = ops.square(unit_a - unit_b) * weights[f"lin{stage}"].reshape(-1)
        total += ops.mean(ops.sum(weighted, axis=-1), axis=(1, 2))
    return {"distances": total}
