"""Check the batches that a user passes to `GAN.fit`, before they reach the compiled step."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor

RANGE_TOLERANCE = 1e-3  # for rounding in the user's normalization

type Logs = dict[str, Tensor]


class BatchFilter:
    """Wraps Keras's train function: rejects floats outside [-1, 1], and skips unusable batches.

    It runs on the host because XLA drops assertions, and optimizers cannot run inside a
    conditional under a strategy.

    Args:
        train_function: Maps an iterator of batches to the last one's logs.
        strategy: The model's strategy.
        steps_per_execution: Batches to take in one call.
        min_local_size: The fewest images that each replica can train on.

    Attributes:
        skip_reason: Why the latest skipped batch was unusable, or None.
    """

    def __init__(
        self,
        train_function: Callable[[Iterator[Any]], Logs],
        strategy: tf.distribute.Strategy,
        steps_per_execution: int,
        min_local_size: int,
    ) -> None:
        self._train_function, self._strategy = train_function, strategy
        self._steps_per_execution, self._min_local_size = steps_per_execution, min_local_size
        self._logs: Logs = {}
        self.skip_reason: str | None = None
        self._summarize = tf.function(
            lambda images: strategy.gather(strategy.run(_summarize_images, (images,)), axis=0),
            autograph=False,
            reduce_retracing=True,
        )

    def __call__(self, iterator: Iterator[Any]) -> Logs:
        batches = list(islice(iterator, self._steps_per_execution))
        if not batches:
            raise StopIteration
        if usable := [batch for batch in batches if self._check_batch(batch)]:
            self._logs = self._train_function(iter(usable))
        return self._logs

    def _check_batch(self, batch: Any) -> bool:
        images = keras.utils.unpack_x_y_sample_weight(batch)[0]
        sizes, magnitudes = self._summarize(images).numpy().T
        if not magnitudes.max() <= 1 + RANGE_TOLERANCE:
            raise ValueError(
                "Images must be uint8, or floats in [-1, 1]; got a value of magnitude "
                f"{magnitudes.max():g}. Scale values in [0, 255] with `images / 127.5 - 1`."
            )
        if sizes.min() == sizes.max() >= self._min_local_size:
            return True
        replica_count = len(sizes)
        multiple = f", and a multiple of the {replica_count} replicas" * (replica_count > 1)
        self.skip_reason = (
            f"The batch size must be at least {self._min_local_size * replica_count}{multiple}, "
            f"as each of the n_critic updates needs 2 or more images; got {sizes.sum():.0f}."
        )
        return False


def _summarize_images(images: Tensor) -> Tensor:
    """Return [[batch size, largest magnitude]]. The magnitude is 0 for uint8, and inf for NaN."""
    magnitude = 0.0
    if images.dtype != tf.uint8:
        values = tf.abs(tf.cast(images, "float32"))
        magnitude = tf.reduce_max(tf.where(tf.math.is_nan(values), float("inf"), values))
    return tf.stack([tf.cast(tf.shape(images)[0], "float32"), magnitude])[None]
