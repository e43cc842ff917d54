"""A convolution with 'same' padding and its adjoint, with a faster gradient on CPUs."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.runtime.private_api import call_with_custom_gradient

type Gradient = Callable[[Tensor], tuple[Tensor, Tensor]]


def convolve(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """(B, H, W, in) to (B, H / stride, W / stride, out), for a kernel (k, k, in, out)."""
    # With AVX2, oneDNN takes 300 times as long for one image as for two.
    if x.shape[0] == 1 and _is_on_cpu():
        return convolve(tf.concat([x, x], 0), kernel, stride)[:1]

    def forward(x: Tensor, kernel: Tensor) -> tuple[Tensor, Gradient]:
        return tf.nn.conv2d(x, kernel, stride, "SAME"), lambda dy: (
            tf.nn.conv2d_transpose(dy, kernel, tf.shape(x), stride),
            _kernel_gradient(x, dy, stride),
        )

    if _has_fast_gradient(x.shape[1:3], kernel, stride):
        return call_with_custom_gradient(forward, x, kernel)
    return forward(x, kernel)[0]


def convolve_transposed(y: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """The adjoint of `convolve`: (B, H, W, out) to (B, H * stride, W * stride, in)."""
    size = [length * stride for length in y.shape[1:3]]
    shape = [y.shape[0] or tf.shape(y)[0], *size, kernel.shape[2]]

    def forward(y: Tensor, kernel: Tensor) -> tuple[Tensor, Gradient]:
        return tf.nn.conv2d_transpose(y, kernel, shape, stride), lambda dx: (
            tf.nn.conv2d(dx, kernel, stride, "SAME"),
            _kernel_gradient(dx, y, stride),
        )

    if _has_fast_gradient(size, kernel, stride):
        return call_with_custom_gradient(forward, y, kernel)
    return forward(y, kernel)[0]


def _is_on_cpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


def _has_fast_gradient(size: list[int], kernel: Tensor, stride: int) -> bool:
    # On small outputs, oneDNN's kernel gradient is slower than its convolution: up to 3.5x in
    # bfloat16, and 2x for wide layers in float32.
    is_wide = min(kernel.shape[2:]) >= 128
    return (
        (kernel.dtype == tf.bfloat16 or (kernel.dtype == tf.float32 and is_wide))
        and kernel.shape[0] == stride + 2  # one pixel of padding on each side
        and all(length % stride == 0 and length <= 4 * stride**2 for length in size)
        and _is_on_cpu()
    )


def _kernel_gradient(x: Tensor, dy: Tensor, stride: int) -> Tensor:
    """The same gradient as a dilated convolution, with batch and channels exchanged."""
    padding = [[0, 0], [1, 1], [1, 1], [0, 0]]
    x, dy = tf.transpose(x, (3, 1, 2, 0)), tf.transpose(dy, (1, 2, 0, 3))
    return tf.transpose(tf.nn.conv2d(x, dy, 1, padding, dilations=stride), (1, 2, 0, 3))
