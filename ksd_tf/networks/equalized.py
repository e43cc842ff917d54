"""Layers with an equalized learning rate, and modulated convolutions (Karras et al., 2020).

Weights start at unit variance and are scaled by 1 / √fan_in when used, so Adam changes every
layer at the same relative rate.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.networks.convolution import convolve, convolve_transposed
from ksd_tf.networks.layers import serializable
from ksd_tf.networks.spectral import Shape
from ksd_tf.networks.upsampling import to_transposed_kernel

LEAKY_SLOPE = 0.2
BILINEAR_TAPS = np.array([1, 3, 3, 1]) / 4


class EqualizedLayer(keras.layers.Layer):
    """A kernel and a bias, with an optional leaky ReLU that preserves the variance.

    Args:
        units: Output channels.
        activate: Whether to apply the leaky ReLU.
        gain: Multiplies the kernel.
        rate_multiplier: Scales this layer's effective learning rate.
    """

    def __init__(
        self,
        units: int,
        activate: bool = False,
        gain: float = 1.0,
        rate_multiplier: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units, self.activate = units, activate
        self.gain, self.rate_multiplier = gain, rate_multiplier

    def add_kernel_and_bias(self, kernel_shape: Shape) -> None:
        initializer = keras.initializers.RandomNormal(stddev=1 / self.rate_multiplier)
        self.kernel = self.add_weight(kernel_shape, initializer, name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def get_scaled_kernel(self) -> Tensor:
        fan_in = math.prod(self.kernel.shape) // self.units
        return self.kernel * (self.gain * self.rate_multiplier / math.sqrt(fan_in))

    def apply_bias_and_activation(self, x: Tensor) -> Tensor:
        x = tf.nn.bias_add(x, self.bias * self.rate_multiplier)
        return tf.nn.leaky_relu(x, LEAKY_SLOPE) * math.sqrt(2) if self.activate else x


@serializable()
class EqualizedDense(EqualizedLayer):
    """(B, in) to (B, units)."""

    def build(self, input_shape: Shape) -> None:
        self.add_kernel_and_bias((input_shape[-1], self.units))

    def call(self, x: Tensor) -> Tensor:
        return self.apply_bias_and_activation(tf.matmul(x, self.get_scaled_kernel()))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.units)


@serializable()
class EqualizedConv2D(EqualizedLayer):
    """(B, H, W, in) to (B, H / strides, W / strides, units), with 'same' padding."""

    def __init__(self, units: int, kernel_size: int, strides: int = 1, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.kernel_size, self.strides = kernel_size, strides

    def build(self, input_shape: Shape) -> None:
        self.add_kernel_and_bias((self.kernel_size, self.kernel_size, input_shape[-1], self.units))

    def call(self, x: Tensor) -> Tensor:
        return self.apply_bias_and_activation(convolve(x, self.get_scaled_kernel(), self.strides))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, _ = input_shape
        return (batch, height // self.strides, width // self.strides, self.units)


@serializable()
class ModulatedConv2D(EqualizedLayer):
    """Maps `[x, w]` to a convolution of `x` whose input channels are scaled by a style of `w`.

    The scales apply to the activations, not the kernel, so a batch shares one convolution.

    Args:
        units: Output channels.
        kernel_size: Height and width of the kernel; 3 with `upsample`.
        upsample: Whether to upsample by 2 before the convolution.
        demodulate: Whether to rescale each output channel to unit expected variance.
    """

    def __init__(
        self,
        units: int,
        kernel_size: int,
        upsample: bool = False,
        demodulate: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.kernel_size, self.upsample, self.demodulate = kernel_size, upsample, demodulate

    def build(self, input_shape: list[Shape]) -> None:
        (*_, channels), w_shape = input_shape
        self.affine = EqualizedDense(channels, dtype=self.dtype_policy, name="affine")
        self.affine.build(w_shape)
        ends = (self.units, channels) if self.upsample else (channels, self.units)
        self.add_kernel_and_bias((self.kernel_size, self.kernel_size, *ends))

    def call(self, inputs: list[Tensor]) -> Tensor:
        x, w = inputs
        style, kernel = 1 + self.affine(w), self.get_scaled_kernel()
        x *= _expand_spatially(style)
        if self.upsample:
            x = convolve_transposed(x, to_transposed_kernel(2 * kernel), 2)
        else:
            x = convolve(x, kernel, 1)
        if self.demodulate:
            squared_kernel = ops.sum(ops.square(ops.cast(kernel, "float32")), axis=(0, 1))
            squared_style = ops.square(ops.cast(style, "float32"))
            variance = tf.matmul(squared_style, squared_kernel, transpose_b=self.upsample)
            x *= _expand_spatially(ops.cast(ops.rsqrt(variance + 1e-8), x.dtype))
        return self.apply_bias_and_activation(x)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        batch, height, width, _ = input_shape[0]
        return (batch, height << self.upsample, width << self.upsample, self.units)


@serializable()
class LearnedConstant(keras.layers.Layer):
    """Returns one learned feature map of `shape` (H, W, C) for each row of its input."""

    def __init__(self, shape: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = tuple(shape)

    def build(self, input_shape: Shape) -> None:
        initializer = keras.initializers.RandomNormal(stddev=1.0)
        self.constant = self.add_weight((1, *self.shape), initializer, name="constant")

    def call(self, x: Tensor) -> Tensor:
        return tf.tile(self.constant, [x.shape[0] or tf.shape(x)[0], 1, 1, 1])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.shape)


@serializable()
class BilinearUpsampling(keras.layers.Layer):
    """Upsamples by 2 as a convolution, since XLA cannot compile the resize op's gradient."""

    def call(self, x: Tensor) -> Tensor:
        kernel = np.einsum("i,j,ab->ijab", BILINEAR_TAPS, BILINEAR_TAPS, np.eye(x.shape[-1]))
        return convolve_transposed(x, ops.cast(kernel.astype(np.float32), x.dtype), 2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, channels = input_shape
        return (batch, 2 * height, 2 * width, channels)


def _expand_spatially(x: Tensor) -> Tensor:
    """(B, C) to (B, 1, 1, C)."""
    return tf.reshape(x, (-1, 1, 1, x.shape[-1]))
