"""Run a metric's network on uint8 images of any shape, in full float32 precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.errors import DataError
from ksd_tf.image_grid import convert_channels
from ksd_tf.pretrained.weights import Weights
from ksd_tf.runtime.batching import Rows, run_in_batches

type Network = Callable[..., Tensor | dict[str, Tensor]]
type Outputs = dict[str, np.ndarray]  # "features" (N, d), and "logits" from a classifier


class CompiledNetwork:
    """A network with its weights, traced once for each image shape.

    Args:
        name: What error messages call the network.
        network: Takes float32 RGB images (B, H, W, 3) from 0 to 255 for each input, and `weights`.
            Grayscale images are repeated to 3 channels, and RGBA ones composited over white.
        weights: Its arrays by name.
    """

    def __init__(self, name: str, network: Network, weights: Weights) -> None:
        self._name, self._network = name, network
        self._weights = {
            key: value.astype(np.float32, copy=False) for key, value in weights.items()
        }
        self._function = tf.function(self._forward, autograph=False)
        self._traces: dict[tuple[int, ...], Callable[..., dict[str, Tensor]]] = {}

    def __call__(self, *inputs: Rows, batch_size: int, task: str) -> Outputs:
        """Return the outputs for `inputs`, uint8 (N, H, W, C), with a progress bar named `task`."""
        with disable_tf32():
            return run_in_batches(self._run_batch, *inputs, batch_size=batch_size, task=task)

    def _run_batch(self, *inputs: np.ndarray) -> dict[str, Tensor]:
        if (size := inputs[0].shape[1:3]) not in self._traces:
            signature = [tf.TensorSpec((None, *size, 3), "uint8")] * len(inputs)
            self._traces[size] = self._function.get_concrete_function(*signature)
        return self._traces[size](*(tf.constant(convert_channels(x, 3)) for x in inputs))

    def _forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        try:
            outputs = self._network(*(tf.cast(x, "float32") for x in inputs), self._weights)
        except (KeyError, ValueError) as error:
            if not self._weights:
                raise
            reason = " ".join(str(error).split())[:200]
            raise DataError(
                f"These are not weights for {self._name}: {type(error).__name__}: {reason}"
            ) from None
        return outputs if isinstance(outputs, dict) else {"features": outputs}


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Turn off TensorFloat-32, which rounds a GPU's products to 10 bits, and then restore it."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
