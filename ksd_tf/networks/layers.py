"""Layers that Keras lacks, or has in a slower form."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.config.names import SpectralNorm
from ksd_tf.networks.convolution import convolve, convolve_transposed
from ksd_tf.networks.spectral import Shape, SpectralConv2D
from ksd_tf.networks.upsampling import to_subpixel_kernel, to_transposed_kernel
from ksd_tf.runtime.collectives import all_reduce_sum


def serializable[T: type](name: str | None = None) -> Callable[[T], T]:
    """Register a layer with Keras, under the `name` that users' .keras files store."""

    def register(cls: T) -> T:
        cls.__name__ = name or cls.__name__  # those files also key the weights by `__name__`
        return keras.saving.register_keras_serializable("ksd_tf")(cls)

    return register


def composite_over(images: Tensor, background: Tensor | int = 1) -> Tensor:
    """Map RGBA (..., 4) with straight alpha to RGB (..., 3), all in [-1, 1]. 1 is white."""
    return background + (images[..., :3] - background) * (1 + images[..., 3:]) / 2


@serializable()
class BatchNorm(keras.layers.BatchNormalization):
    """Batch norm of feature maps: one fused operation, or synchronized over replicas."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"momentum": 0.9, "synchronized": True} | kwargs)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if not training:
            return super().call(x, training=False)
        replica_count = tf.distribute.get_strategy().num_replicas_in_sync
        if self.synchronized and replica_count > 1:
            # One collective for both moments of the equal shards, where Keras uses three.
            values = tf.cast(x, "float32")
            moments = tf.stack([tf.reduce_mean(v, (0, 1, 2)) for v in (values, tf.square(values))])
            moments = all_reduce_sum(moments) / replica_count
            mean, variance = moments[0], tf.maximum(moments[1] - tf.square(moments[0]), 0.0)
            y = tf.nn.batch_normalization(
                values, mean, variance, self.beta, self.gamma, self.epsilon
            )
            y = tf.cast(y, x.dtype)
        else:
            y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
                x=x, scale=self.gamma, offset=self.beta, mean=[], variance=[], epsilon=self.epsilon
            )
            # It reports the unbiased variance, though it divides by the biased one.
            variance *= 1 - x.shape[-1] / ops.cast(ops.size(x), "float32")
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(self.momentum * moving + (1 - self.momentum) * value)
        return y


@serializable(name="NormalisedConv")
class ConvBatchNorm(keras.layers.Layer):
    """A convolution with batch norm, which is folded into it for inference.

    Args:
        units: Output channels. Saved .keras files fix the names of these arguments.
        size: Kernel size.
        enlarge: Upsampling factor, 1 or 2. With 2, a kernel size of 4 is a transposed
            convolution, and 3 follows nearest-neighbor upsampling.
    """

    def __init__(self, units: int, size: int, enlarge: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.size, self.enlarge = units, size, enlarge
        self.norm = BatchNorm(dtype=self.dtype_policy, name="norm")

    def build(self, input_shape: Shape) -> None:
        ends = (self.units, input_shape[-1]) if self.enlarge > 1 else (input_shape[-1], self.units)
        self.kernel = self.add_weight(
            (self.size, self.size, *ends), "glorot_uniform", name="kernel"
        )
        self.norm.build(self.compute_output_shape(input_shape))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        operator = convolve_transposed if self.enlarge > 1 else convolve
        kernel, norm = ops.convert_to_tensor(self.kernel), self.norm
        if (self.size, self.enlarge) == (3, 2):
            kernel = to_transposed_kernel(kernel)
        if training:
            return norm(operator(x, kernel, self.enlarge), training=True)
        scale = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
        shift = ops.cast(norm.beta - norm.moving_mean * scale, x.dtype)
        kernel *= ops.cast(scale[:, None] if self.enlarge > 1 else scale, x.dtype)
        return tf.nn.bias_add(operator(x, kernel, self.enlarge), shift)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, _ = input_shape
        return (batch, height * self.enlarge, width * self.enlarge, self.units)


@serializable(name="ToPixels")
class ToImage(keras.layers.Layer):
    """Upsamples by 2, then applies a 5 x 5 convolution with small initial weights."""

    def __init__(self, channels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channels = channels

    def build(self, input_shape: Shape) -> None:
        initializer = keras.initializers.VarianceScaling(0.1, "fan_avg", "uniform")
        self.kernel = self.add_weight(
            (5, 5, input_shape[-1], self.channels), initializer, name="kernel"
        )
        self.bias = self.add_weight((self.channels,), "zeros", name="bias")

    def call(self, x: Tensor) -> Tensor:
        subpixels = convolve(x, to_subpixel_kernel(ops.convert_to_tensor(self.kernel)), 1)
        return tf.nn.depth_to_space(tf.nn.bias_add(subpixels, ops.tile(self.bias, [4])), 2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, _ = input_shape
        return (batch, height * 2, width * 2, self.channels)


@serializable(name="Fold")
class SpaceToDepth(keras.layers.Layer):
    """Move each 2 x 2 block of pixels into the channels, or back out with `undo`."""

    def __init__(self, undo: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.undo = undo

    def call(self, x: Tensor) -> Tensor:
        return tf.nn.depth_to_space(x, 2) if self.undo else tf.nn.space_to_depth(x, 2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, channels = input_shape
        if self.undo:
            return (batch, height * 2, width * 2, channels // 4)
        return (batch, height // 2, width // 2, channels * 4)


@serializable()
class SelfAttention(keras.layers.Layer):
    """The attention block of Zhang et al. (2019). It starts as the identity."""

    def __init__(self, form: SpectralNorm = "none", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.form = form

    def build(self, input_shape: Shape) -> None:
        channels = input_shape[-1]
        key_dim = max(channels // 8, 1)
        self.query, self.key, self.value = (
            SpectralConv2D(units, 1, form=self.form, dtype=self.dtype_policy, name=name)
            for name, units in (("query", key_dim), ("key", key_dim), ("value", channels))
        )
        for layer in (self.query, self.key, self.value):
            layer.build(input_shape)
        self.gamma = self.add_weight((), "zeros", name="gamma")

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        query, key, value = (
            ops.reshape(layer(x, training=training), (-1, x.shape[1] * x.shape[2], layer.units))
            for layer in (self.query, self.key, self.value)
        )
        mixed = tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True)), value)
        return x + self.gamma * ops.reshape(mixed, (-1, *x.shape[1:]))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
