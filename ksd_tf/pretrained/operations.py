"""Operations that the pretrained networks share. Weights are in PyTorch's layout."""

import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.pretrained.weights import Weights

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def standardize_images(images: Tensor) -> Tensor:
    """Map float RGB values in [0, 255] to the scale that ImageNet networks were trained on."""
    return (images / 255 - IMAGENET_MEAN) / IMAGENET_STD


def resize_images(images: Tensor, resolution: int, method: str) -> Tensor:
    """Resize (B, H, W, C) to a square without cropping, antialiased if either axis shrinks."""
    if images.shape[1:3] == (resolution, resolution):
        return images
    is_shrinking = max(images.shape[1:3]) > resolution
    return tf.image.resize(images, (resolution, resolution), method, antialias=is_shrinking)


def apply_conv2d(
    x: Tensor, kernel: np.ndarray, bias: np.ndarray, stride: int = 1, pad: bool = True
) -> Tensor:
    """Convolve (B, H, W, C) with a kernel of shape (filters, C, height, width)."""
    # PyTorch pads symmetrically, which "SAME" does only at stride 1.
    padding = "SAME" if pad and stride == 1 else "VALID"
    if pad and stride > 1 and (border := kernel.shape[2] // 2):
        x = ops.pad(x, [[0, 0], [border, border], [border, border], [0, 0]])
    return tf.nn.bias_add(tf.nn.conv2d(x, kernel.transpose(2, 3, 1, 0), stride, padding), bias)


def fold_batch_norm(
    weights: Weights, conv_name: str, norm_name: str, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel and bias of a convolution with its batch norm folded in."""
    scale = weights[f"{norm_name}.weight"] / np.sqrt(weights[f"{norm_name}.running_var"] + epsilon)
    kernel = weights[f"{conv_name}.weight"] * scale[:, None, None, None]
    return kernel, weights[f"{norm_name}.bias"] - scale * weights[f"{norm_name}.running_mean"]


def apply_linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    """Apply the `torch.nn.Linear` layer called `name` to the last axis."""
    return tf.nn.bias_add(ops.matmul(x, weights[f"{name}.weight"].T), weights[f"{name}.bias"])


def capture_array(array: np.ndarray) -> Tensor:
    """Return a float32 tensor that a traced function refers to, and does not embed.

    TensorFlow copies embedded constants at each optimization pass, which takes seconds.
    """
    with tf.init_scope():
        return tf.constant(np.ascontiguousarray(array, np.float32))
