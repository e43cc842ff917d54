"""Spectrally normalized layers, with gradients through the norm and float32 master weights."""

from collections.abc import Callable
from typing import Any, get_args

import keras
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.config.names import SpectralNorm, require_known
from ksd_tf.networks.convolution import convolve, convolve_transposed

type Shape = tuple[int, ...]


@keras.saving.register_keras_serializable("ksd_tf")
class SpectralDense(keras.layers.Layer):
    """A dense layer whose kernel is scaled to the spectral norm `gain`.

    Each training call takes one step of power iteration. With `form="none"` the kernel is only
    multiplied by `gain`. It maps (..., in) to (..., units).

    Args:
        units: Output channels.
        form: "kernel" or "operator", which are equal for a dense layer, or "none".
        gain: The kernel's spectral norm.
    """

    def __init__(
        self, units: int, form: SpectralNorm = "kernel", gain: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_known("spectral norm", form, get_args(SpectralNorm))
        self.units, self.form, self.gain = units, form, gain

    def build(self, input_shape: Shape) -> None:
        self._add_weights((input_shape[-1], self.units), (1, self.units))

    def _add_weights(self, kernel_shape: Shape, vector_shape: Shape) -> None:
        self.kernel = self.add_weight(kernel_shape, "glorot_uniform", autocast=False, name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")
        if self.form != "none":
            self.vector = self.add_weight(
                vector_shape, "random_normal", trainable=False, autocast=False, name="vector"
            )

    def _get_linear_map(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """The map whose norm is measured, and its adjoint."""
        matrix = ops.reshape(self.kernel, (-1, self.units))
        return lambda v: tf.matmul(v, matrix), lambda u: tf.matmul(u, matrix, transpose_b=True)

    def get_normalized_kernel(self, training: bool = False) -> Tensor:
        if self.form == "none":
            return ops.cast(self.kernel * self.gain, self.compute_dtype)
        forward, adjoint = self._get_linear_map()
        unnormalized_u = forward(ops.stop_gradient(tf.nn.l2_normalize(adjoint(self.vector.value))))
        inverse_norm = ops.rsqrt(ops.sum(ops.square(unnormalized_u)) + 1e-24)
        if training:
            self.vector.assign(unnormalized_u * inverse_norm)
        return ops.cast(self.kernel * (self.gain * inverse_norm), self.compute_dtype)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return tf.nn.bias_add(ops.matmul(x, self.get_normalized_kernel(training)), self.bias)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "form": self.form, "gain": self.gain}


@keras.saving.register_keras_serializable("ksd_tf")
class SpectralConv2D(SpectralDense):
    """A convolution with 'same' padding, scaled to the spectral norm `gain`.

    `form="operator"` measures the convolution as a map between whole feature maps;
    `form="kernel"` measures the kernel reshaped to a matrix, which is cheaper and looser.
    It maps (B, H, W, in) to (B, H / stride, W / stride, units).

    Args:
        units: Output channels.
        size: Kernel size.
        stride: Stride along both axes, which must divide H and W.
        **kwargs: `form` and `gain`, as for `SpectralDense`.
    """

    def __init__(self, units: int, size: int, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.size, self.stride = size, stride

    def build(self, input_shape: Shape) -> None:
        if any(size is None or size % self.stride for size in input_shape[1:3]):
            raise ValueError(
                f"Expected a height and width that are multiples of the stride, {self.stride}; "
                f"got the shape {input_shape}."
            )
        spatial = self.compute_output_shape(input_shape)[1:3] if self.form == "operator" else ()
        kernel_shape = (self.size, self.size, input_shape[-1], self.units)
        self._add_weights(kernel_shape, (1, *spatial, self.units))

    def _get_linear_map(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        if self.form != "operator":
            return super()._get_linear_map()
        kernel = ops.convert_to_tensor(self.kernel)
        return (
            lambda v: convolve(v, kernel, self.stride),
            lambda u: convolve_transposed(u, kernel, self.stride),
        )

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return tf.nn.bias_add(
            convolve(x, self.get_normalized_kernel(training), self.stride), self.bias
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, _ = input_shape
        return (batch, height // self.stride, width // self.stride, self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size, "stride": self.stride}
