"""3 x 3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), for inference on CPUs.

oneDNN has no such kernel for AVX2. It needs a third or a quarter of the multiplications, and its
transforms are cheap beside them when a feature map is small and has many channels.
"""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.pretrained.operations import apply_conv2d, capture_array

INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)
TILE_SIZES = (4, 3)  # larger tiles lose precision
MIN_CHANNELS, MAX_SIZE = 128, 16


def apply_fast_conv2d(
    x: Tensor, kernel: np.ndarray, bias: np.ndarray, stride: int = 1, pad: bool = True
) -> Tensor:
    """Return what `apply_conv2d` does, by Winograd's method where that is faster."""
    _, height, width, channels = x.shape
    size = width if pad else width - 2  # of the output
    tile_size = next((tile for tile in TILE_SIZES if size % tile == 0), 0)
    is_supported = tile_size and height == width and stride == 1 and kernel.shape[2:] == (3, 3)
    is_faster = channels >= MIN_CHANNELS and size <= MAX_SIZE
    if not (is_supported and is_faster) or tf.config.get_visible_devices("GPU"):
        return apply_conv2d(x, kernel, bias, stride, pad)
    input_transform, kernel_transform, output_transform = _create_transforms(size, tile_size)
    if pad:
        input_transform = input_transform[:, 1:-1]  # the other columns would multiply zeros
    point_count, tile_count = tile_size + 2, size // tile_size
    taps = kernel.transpose(2, 3, 1, 0).reshape(9, -1)
    kernels = np.kron(kernel_transform, kernel_transform).astype(np.float32) @ taps
    kernels = kernels.reshape(point_count, 1, point_count, channels, -1)

    x = _transform_both_axes(tf.transpose(x, (1, 2, 0, 3)), input_transform)
    x = tf.reshape(x, (point_count, tile_count, point_count, -1, channels))
    x = _transform_both_axes(x @ capture_array(kernels), output_transform)
    x = tf.transpose(tf.reshape(x, (size, size, -1, len(kernel))), (2, 0, 1, 3))
    return tf.nn.bias_add(x, bias)


def _transform_both_axes(x: Tensor, matrix: np.ndarray) -> Tensor:
    """Multiply the two leading axes of `x`, viewed as (n, n, ...), by `matrix` (m, n)."""
    (output_size, size), transform = matrix.shape, capture_array(matrix)
    return transform @ tf.reshape(transform @ tf.reshape(x, (size, -1)), (output_size, size, -1))


def _create_transforms(size: int, tile_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the paper's Bᵀ, G and Aᵀ. The first and last cover all tiles of `size` outputs."""
    point_count, tile_count = tile_size + 2, size // tile_size

    def create_vandermonde(degree: int) -> np.ndarray:  # its last row is the point at infinity
        finite = np.vander(INTERPOLATION_POINTS[: point_count - 1], degree, increasing=True)
        return np.vstack([finite, np.eye(degree)[-1]])

    interpolation = np.linalg.inv(create_vandermonde(point_count))
    inputs = np.zeros((point_count, tile_count, size + 2))
    outputs = np.zeros((size, point_count, tile_count))
    for tile, start in enumerate(range(0, size, tile_size)):
        inputs[:, tile, start : start + point_count] = interpolation.T
        outputs[start : start + tile_size, :, tile] = create_vandermonde(tile_size).T
    return inputs.reshape(-1, size + 2), create_vandermonde(3), outputs.reshape(size, -1)
