"""A generator that holds the EMA weights, with batch-norm statistics measured for them."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from ksd_tf.networks.sampler import pack_inputs
from ksd_tf.runtime.private_api import flatten_layers

BATCH_COUNT, MAX_BATCH_SIZE = 8, 64
MAX_BATCH_PIXELS = MAX_BATCH_SIZE * 256**2


class EMAGenerator:
    """Fills a copy of the generator with EMA weights.

    Args:
        model: The copy. Its batch-norm layers are modified.
        labels: Typical labels (N,), if the generator is conditional.
    """

    def __init__(self, model: keras.Model, labels: np.ndarray | None = None) -> None:
        self.model = model
        rng = np.random.RandomState(0)
        pixel_count = int(np.prod(model.outputs[0].shape[1:-1]))
        shape = (BATCH_COUNT, min(max(MAX_BATCH_PIXELS // pixel_count, 2), MAX_BATCH_SIZE))
        latents = rng.randn(*shape, model.inputs[0].shape[-1]).astype(np.float32)
        batch_labels = [None] * BATCH_COUNT if labels is None else rng.choice(labels, shape)
        self._batches = [pack_inputs(*pair) for pair in zip(latents, batch_labels, strict=True)]
        norms = [
            layer
            for layer in flatten_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization)
        ]
        for norm in norms:
            norm.momentum = 0.0  # so that each pass leaves its own statistics
        self._statistics = [v for norm in norms for v in (norm.moving_mean, norm.moving_variance)]
        self._forward = tf.function(lambda batch: model(batch, training=True), autograph=False)

    def update(
        self, weights: Sequence[keras.Variable], batch_count: int = BATCH_COUNT
    ) -> keras.Model:
        """Fill the model and return it.

        Args:
            weights: The EMA weights, in the order of the model's trainable weights.
            batch_count: Batches to measure the batch-norm statistics on, at most `BATCH_COUNT`.
        """
        for variable, weight in zip(self.model.trainable_weights, weights, strict=True):
            variable.assign(weight.numpy())
        if not self._statistics:
            return self.model
        measured = []
        for batch in self._batches[:batch_count]:
            self._forward(batch)
            measured.append([variable.numpy() for variable in self._statistics])
        for variable, values in zip(self._statistics, zip(*measured, strict=True), strict=True):
            variable.assign(np.mean(values, axis=0))
        return self.model
