"""DINOv2 ViT-S/14 (Oquab et al., 2024) at 224 px: its final class token."""

import sys

import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.pretrained.operations import (
    apply_conv2d,
    capture_array,
    resize_images,
    standardize_images,
)
from ksd_tf.pretrained.weights import Weights

type Layer = tuple[Tensor, Tensor]  # a kernel (inputs, outputs) and a bias
RESOLUTION, PATCH_SIZE, HEAD_SIZE = 224, 14, 64
GRID_SIZE = RESOLUTION // PATCH_SIZE
TOKEN_COUNT = GRID_SIZE**2 + 1


def extract_features(images: Tensor, weights: Weights) -> dict[str, Tensor]:
    """Return `features` (B, 384) for RGB images (B, H, W, 3) from 0 to 255."""
    x = standardize_images(ops.clip(resize_images(images, RESOLUTION, "bicubic"), 0, 255))
    kernel, bias = _get_parameters(weights, "embeddings.patch_embeddings.projection")
    x = apply_conv2d(x, kernel, bias, PATCH_SIZE, pad=False)
    x = ops.pad(ops.reshape(x, (-1, GRID_SIZE**2, len(bias))), [[0, 0], [1, 0], [0, 0]])
    x = ops.reshape(x + _get_token_offsets(weights), (-1, len(bias)))
    layer_count = sum(name.endswith("norm1.weight") for name in weights)
    for layer in range(layer_count):
        # Only the last layer's class token is read, so the other tokens need no update there.
        query_stride = TOKEN_COUNT if layer == layer_count - 1 else 1
        x = _apply_block(x, _get_block_layers(weights, f"encoder.layer.{layer}"), query_stride)
    scale, offset = _get_parameters(weights, "layernorm")
    return {"features": _normalize_tokens(x) * scale + offset}


def _get_block_layers(weights: Weights, block: str) -> list[Layer]:
    """Return the query, key, value, output and two MLP layers, with every scale folded in."""

    def fold_norm(name: str, norm_name: str, gain: float = 1.0) -> Layer:
        kernel, bias = _get_parameters(weights, f"{block}.{name}")
        scale, offset = _get_parameters(weights, f"{block}.{norm_name}")
        kernel, bias = kernel * (gain * scale), gain * (bias + kernel @ offset)
        return capture_array(kernel.T), capture_array(bias)

    def fold_layer_scale(name: str, scale_name: str) -> Layer:
        kernel, bias = _get_parameters(weights, f"{block}.{name}")
        scale = weights[f"{block}.{scale_name}.lambda1"]
        return capture_array(kernel.T * scale), capture_array(bias * scale)

    return [
        fold_norm("attention.attention.query", "norm1", HEAD_SIZE**-0.5),
        fold_norm("attention.attention.key", "norm1"),
        fold_norm("attention.attention.value", "norm1"),
        fold_layer_scale("attention.output.dense", "layer_scale1"),
        fold_norm("mlp.fc1", "norm2"),
        fold_layer_scale("mlp.fc2", "layer_scale2"),
    ]


# XLA fuses the softmax, the GELU and the norms, and all blocks share its one compilation.
@tf.function(autograph=False, jit_compile=sys.platform == "linux")
def _apply_block(x: Tensor, layers: list[Layer], query_stride: int) -> Tensor:
    """Return every `query_stride`-th row of a transformer block's output for (tokens, width)."""
    query_layer, key_layer, value_layer, output_layer, hidden_layer, final_layer = layers
    width = x.shape[-1]

    def project_to_heads(x: Tensor, layer: Layer, token_count: int = TOKEN_COUNT) -> Tensor:
        heads = tf.reshape(_apply_dense(x, layer), (-1, token_count, width // HEAD_SIZE, HEAD_SIZE))
        return tf.transpose(heads, (0, 2, 1, 3))

    normalized = _normalize_tokens(x)
    query = project_to_heads(normalized[::query_stride], query_layer, TOKEN_COUNT // query_stride)
    key, value = (project_to_heads(normalized, layer) for layer in (key_layer, value_layer))
    attended = tf.nn.softmax(tf.matmul(query, key, transpose_b=True)) @ value
    attended = tf.reshape(tf.transpose(attended, (0, 2, 1, 3)), (-1, width))
    x = x[::query_stride] + _apply_dense(attended, output_layer)
    hidden = tf.nn.gelu(_apply_dense(_normalize_tokens(x), hidden_layer))
    return x + _apply_dense(hidden, final_layer)


def _get_parameters(weights: Weights, name: str) -> tuple[np.ndarray, np.ndarray]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _apply_dense(x: Tensor, layer: Layer) -> Tensor:
    kernel, bias = layer
    return tf.nn.bias_add(x @ kernel, bias)


def _normalize_tokens(x: Tensor) -> Tensor:
    """Apply layer normalization, with no scale or offset, to (tokens, width)."""
    centered = x - tf.reduce_mean(x, axis=1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), axis=1, keepdims=True)
    return centered * tf.math.rsqrt(variance + 1e-6)


def _get_token_offsets(weights: Weights) -> np.ndarray:
    """Return (TOKEN_COUNT, width): the class token, plus position embeddings for this grid."""
    class_position, positions = np.split(weights["embeddings.position_embeddings"][0], [1])
    trained_size = round(len(positions) ** 0.5)
    matrix = _create_bicubic_matrix(trained_size)
    grid = positions.reshape(trained_size, trained_size, -1)
    resampled = np.einsum("ia,jb,abc->ijc", matrix, matrix, grid, optimize=True)
    class_token = class_position + weights["embeddings.cls_token"][0]
    return np.concat([class_token, resampled.reshape(GRID_SIZE**2, -1)]).astype(np.float32)


def _create_bicubic_matrix(size: int, a: float = -0.75) -> np.ndarray:
    """Return (GRID_SIZE, size) for PyTorch's bicubic kernel, which differs from TensorFlow's."""
    centers = (np.arange(GRID_SIZE) + 0.5) * size / GRID_SIZE - 0.5
    t = np.abs(centers[:, None] - np.arange(-2, size + 2))
    near, far = ((a + 2) * t - (a + 3)) * t * t + 1, ((t - 5) * t + 8) * t * a - 4 * a
    taps = np.where(t <= 1, near, np.where(t < 2, far, 0))
    return np.asarray(taps @ np.eye(size)[np.arange(-2, size + 2).clip(0, size - 1)])
