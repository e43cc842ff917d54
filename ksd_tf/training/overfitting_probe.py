"""Measure the discriminator's overfitting during training."""

import numpy as np
import tensorflow as tf

from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.metrics.overfitting import compute_overfitting_score
from ksd_tf.networks.sampler import DiscriminatorPredictor, pack_inputs
from ksd_tf.training.gan import GAN

MAX_REAL_COUNT, MIN_REAL_COUNT, MAX_REAL_PIXELS = 256, 32, 2**24
MAX_FAKE_COUNT, MAX_FAKE_PIXELS = 32, 2**21


class OverfittingProbe:
    """Compares the discriminator's outputs for fixed training and validation images."""

    def __init__(
        self, gan: GAN, train: ImageDataset, validation: ImageDataset, conditional: bool
    ) -> None:
        pixel_count = train.spec.pixel_count
        real_count = min(max(MAX_REAL_PIXELS // pixel_count, MIN_REAL_COUNT), MAX_REAL_COUNT)
        fake_count = min(MAX_FAKE_PIXELS // pixel_count, MAX_FAKE_COUNT)
        self._predict = DiscriminatorPredictor(gan.discriminator)
        self._subsets = [dataset.sample(real_count) for dataset in (train, validation)]
        self._conditional = conditional
        latents = np.random.RandomState(0).randn(fake_count, gan.generator.inputs[0].shape[-1])
        labels = self._get_labels(self._subsets[0])
        labels = None if labels is None else np.resize(labels, fake_count)
        inputs = pack_inputs(latents.astype(np.float32), labels)

        def predict_fakes() -> tf.Tensor:
            return tf.cast(gan.discriminator(pack_inputs(gan.generator(inputs), labels)), "float32")

        self._predict_fakes = tf.function(predict_fakes, autograph=False)

    def measure_overfitting(self, count: int = MAX_REAL_COUNT) -> float:
        """Return `compute_overfitting_score`, from at most `count` images of each split."""
        subsets = (subset.select(slice(max(count, MIN_REAL_COUNT))) for subset in self._subsets)
        train, validation = (self._predict(part[:], self._get_labels(part)) for part in subsets)
        return compute_overfitting_score(train, validation, self._predict_fakes().numpy())

    def _get_labels(self, dataset: ImageDataset) -> np.ndarray | None:
        return dataset.labels if self._conditional else None
