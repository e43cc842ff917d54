"""A copy of the EMA generator, which callbacks can run without changing the training."""

import numpy as np

from ksd_tf import networks
from ksd_tf.inference.networks import get_network_config
from ksd_tf.inference.variables import get_named_variables, read_variables
from ksd_tf.networks.sampler import Sampler
from ksd_tf.runs.checkpoints import NamedArrays
from ksd_tf.runs.run import Run
from ksd_tf.training.ema import EMAGenerator
from ksd_tf.training.evaluation_schedule import MAX_SAMPLE_COUNT
from ksd_tf.training.gan import GAN

CALIBRATION_BATCH_COUNT = 8


class GeneratorSnapshot:
    """A float32 generator with the EMA weights of `gan`, as of the latest `update`."""

    def __init__(self, run: Run, gan: GAN) -> None:
        self._gan, self._model = gan, networks.generator(get_network_config(run))
        self._ema = EMAGenerator(self._model, run.data.sample_stratified_labels(MAX_SAMPLE_COUNT))
        self._sampler, self._version = Sampler(self._model), (-1, 0)

    def update(self, sample_count: int = MAX_SAMPLE_COUNT) -> None:
        """Copy the current step's weights, and measure batch norm statistics for them.

        Args:
            sample_count: The samples that will be drawn. The measurement costs in proportion.
        """
        batch_count = max(round(CALIBRATION_BATCH_COUNT * sample_count / MAX_SAMPLE_COUNT), 1)
        if (version := (int(self._gan.step.numpy()), batch_count)) == self._version:
            return
        sources = self._gan.generator.non_trainable_variables
        for variable, source in zip(self._model.non_trainable_variables, sources, strict=True):
            variable.assign(source.numpy())
        self._ema.update(self._gan.ema_weights, batch_count)
        self._version = version

    def generate_images(self, seeds: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        """Return uint8 images (N, H, W, C) for `seeds` (N,) and `labels` (N,)."""
        return self._sampler.from_seeds(seeds, labels)

    def read_weights(self) -> NamedArrays:
        """Return a copy of all variables, by name."""
        return read_variables(get_named_variables(self._model))
