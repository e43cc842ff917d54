"""Nearest-neighbor upsampling by 2 and a convolution, as one cheaper convolution.

Unlike a free transposed convolution, this cannot draw checkerboards on flat areas, which a short
run otherwise spends its time unlearning (Odena et al., 2016). Both forms halve the kernel, to keep
the scale of its initial values.
"""

import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor


def to_transposed_kernel(kernel: Tensor) -> Tensor:
    """From a (3, 3, out, in) kernel after upsampling, to a stride-2 transposed convolution's."""
    taps = np.eye(4, 3) + np.eye(4, 3, -1)
    return ops.reshape(_combine_taps(np.kron(taps, taps), kernel), (4, 4, *kernel.shape[2:]))


def to_subpixel_kernel(kernel: Tensor) -> Tensor:
    """From a (5, 5, in, out) kernel after upsampling, to a (3, 3, in, 4 out) subpixel kernel."""
    source, phase, tap = np.indices((3, 2, 5))
    taps = (phase + tap) // 2 == source
    mixed = _combine_taps(np.einsum("apt,bqu->abpqtu", taps, taps).reshape(36, 25), kernel)
    inputs, outputs = kernel.shape[2:]
    by_phase = ops.transpose(ops.reshape(mixed, (9, 4, inputs, outputs)), (0, 2, 1, 3))
    return ops.reshape(by_phase, (3, 3, inputs, 4 * outputs))


def _combine_taps(taps: np.ndarray, kernel: Tensor) -> Tensor:
    return tf.matmul(ops.cast(taps / 2, kernel.dtype), ops.reshape(kernel, (taps.shape[1], -1)))
