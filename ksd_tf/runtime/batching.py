"""Run a TensorFlow function over many rows, in batches of bounded memory."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from ksd_tf.progress import iterate_slices


class Rows(Protocol):
    """An array or an `ImageDataset`: slicing it gives an array."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: slice, /) -> np.ndarray: ...


def run_in_batches(
    function: Callable[..., Any], *inputs: Rows | None, batch_size: int, task: str
) -> Any:
    """Apply `function` to consecutive batches of `inputs`, showing progress.

    Args:
        function: Takes one array for each input that is not None. Returns a tensor, or a dict or
            tuple of tensors, with one row for each input row.
        *inputs: Inputs of one length N, which is at least 1. Those that are None are left out.
        batch_size: The largest number of rows in a call.
        task: The label of the progress bar.

    Returns:
        The structure that `function` returns, as NumPy arrays of N rows.
    """
    sources = [source for source in inputs if source is not None]
    row_count = len(sources[0])
    outputs = None
    for part in iterate_slices(row_count, batch_size, task):
        result = function(*(pad_single_row(source[part]) for source in sources))
        if outputs is None:
            outputs = tf.nest.map_structure(lambda x: _allocate_rows(x, row_count), result)
        for output, tensor in zip(tf.nest.flatten(outputs), tf.nest.flatten(result), strict=True):
            output[part] = np.asarray(tensor)[: part.stop - part.start]
    return outputs


def pad_single_row(batch: np.ndarray) -> np.ndarray:
    """Repeat a batch of one on CPUs, where oneDNN's AVX2 convolution is far slower for it."""
    if len(batch) == 1 and not tf.config.get_visible_devices("GPU"):
        return np.repeat(batch, 2, axis=0)
    return batch


def _allocate_rows(tensor: tf.Tensor, row_count: int) -> np.ndarray:
    return np.empty((row_count, *tensor.shape[1:]), tensor.dtype.as_numpy_dtype)
