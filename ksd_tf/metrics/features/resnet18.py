"""Pooled ResNet-18 features at 96 px."""

from keras import ops
from tensorflow import Tensor

from ksd_tf.pretrained.operations import apply_linear, resize_images, standardize_images
from ksd_tf.pretrained.resnet18 import iterate_resnet18_stages
from ksd_tf.pretrained.weights import Weights
from ksd_tf.pretrained.winograd import apply_fast_conv2d

RESOLUTION = 96


def extract_features(images: Tensor, weights: Weights) -> dict[str, Tensor]:
    """Return `features` (B, 512) and `logits` for RGB images (B, H, W, 3) from 0 to 255."""
    x = standardize_images(resize_images(images, RESOLUTION, "bilinear"))
    *_, x = iterate_resnet18_stages(x, weights, convolve=apply_fast_conv2d)
    features = ops.mean(x, axis=(1, 2))
    return {"features": features, "logits": apply_linear(features, weights, "fc")}
