"""A run's trained networks and its dataset."""

import math
import reprlib
import unicodedata
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import keras
import numpy as np
from numpy.typing import ArrayLike

from ksd_tf import networks
from ksd_tf.config.names import require_known
from ksd_tf.config.preprocessing import SelectionConfig
from ksd_tf.data.arrays import write_temporary_memmap
from ksd_tf.data.datasets import DatasetLike, locate_dataset
from ksd_tf.data.image_dataset import ImageDataset, get_chunk_size
from ksd_tf.errors import DataError, SettingsError
from ksd_tf.inference.networks import get_network_config
from ksd_tf.inference.variables import assign_variables, get_named_variables
from ksd_tf.networks.sampler import DiscriminatorPredictor, Sampler
from ksd_tf.progress import iterate_slices
from ksd_tf.runs.run import Run


def load_run(path: str | Path) -> TrainedModel:
    """Load the networks of a run, which may still be training.

    Args:
        path: The run directory.

    Returns:
        The model as of the run's latest checkpoint. Nothing in the directory is written or locked.
    """
    return TrainedModel(Run.open(path))


class TrainedModel:
    """The networks in a run's latest checkpoint.

    Attributes:
        run: The run's directory, settings and data record.
        progress: The step, losses and scores at the checkpoint.
        kind: "last", or "best" if an earlier generator scored clearly better.
        step: The step of `generator`.
        generator: A float32 Keras model with the EMA weights, from latents (B, latent_size), or
            `[latents, labels]` if the run is conditional, to images (B, H, W, C) in [-1, 1].
        sampler: Runs `generator` on arrays, in batches.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        checkpoint = run.load_checkpoint(("last", "best", "discriminator"))
        self.progress = checkpoint.progress
        self.kind, self.step = self.progress.select_generator()
        self._discriminator_weights = checkpoint.arrays.get("discriminator", {})
        self.generator = networks.generator(get_network_config(run))
        variables = get_named_variables(self.generator)
        assign_variables(variables, checkpoint.arrays.get(self.kind, {}), self.kind)
        self.sampler = Sampler(self.generator)

    @cached_property
    def weights_hash(self) -> str:
        """SHA-256 of the selected generator's weights, which keys its results and exports."""
        weights = self.generator.get_weights()
        return sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()

    @cached_property
    def discriminator(self) -> keras.Model:
        """The last step's discriminator, from images (B, H, W, C) in [-1, 1] to (B, outputs).

        It is built on first use, because a feature discriminator downloads its backbone.
        """
        discriminator = networks.discriminator(get_network_config(self.run))
        variables = get_named_variables(discriminator)
        assign_variables(variables, self._discriminator_weights, "discriminator")
        return discriminator

    @cached_property
    def predict_discriminator(self) -> DiscriminatorPredictor:
        """Maps uint8 images (N, H, W, C) and labels (N,) or None to outputs (N, outputs)."""
        return DiscriminatorPredictor(self.discriminator)

    def generate_images(
        self, seeds: ArrayLike, labels: ArrayLike | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """Generate the images that `sample` writes for `seeds`.

        Args:
            seeds: Integers (N,), each within int64.
            labels: For a conditional run, class indices or class names: (N,), or one for all
                seeds. Default: `seed % num_classes`.
            truncation: Below 1, trades variety for fidelity.

        Returns:
            uint8 images (N, H, W, C).
        """
        seeds = _validate_seeds(seeds)
        if not math.isfinite(truncation) or truncation < 0:
            raise SettingsError(f"truncation must be finite and at least 0; got {truncation}.")
        if not len(seeds):
            return np.empty((0, *self.run.image_spec), np.uint8)
        return self.sampler.from_seeds(seeds, self._encode_labels(labels, seeds), truncation)

    def _encode_labels(self, labels: ArrayLike | None, seeds: np.ndarray) -> np.ndarray | None:
        if labels is None:
            return self.run.data.get_round_robin_labels(seeds)
        if not (names := self.run.data.class_names):
            raise SettingsError(f"labels must be None: {self.run.directory} is unconditional.")
        values = np.asarray(labels)
        if values.shape not in ((), seeds.shape):
            raise SettingsError(f"labels has shape {values.shape}; expected () or {seeds.shape}.")
        if values.dtype.kind in "UO":
            indices = {name: index for index, name in enumerate(names)}
            requested = (unicodedata.normalize("NFC", str(name)) for name in values.flat)
            values = np.array([indices[require_known("class", n, names)] for n in requested])
        elif values.dtype.kind not in "iu" or values.min() < 0 or values.max() >= len(names):
            raise SettingsError(
                f"labels must be class names or integers from 0 to {len(names) - 1}; "
                f"got {reprlib.repr(labels)}."
            )
        return np.broadcast_to(values, seeds.shape).astype(np.int32)

    def describe(self) -> str:
        """Return a phrase that says which generator this is."""
        if self.kind == "last":
            return f"the last generator (step {self.step:,})"
        return (
            f"the generator of step {self.step:,}, which scored clearly better than the last "
            f"(step {self.progress.step:,})"
        )

    def samples(self, count: int) -> ImageDataset:
        """Generate seeds 0 to `count` - 1, with classes in the training set's proportions."""
        seeds, labels = np.arange(count), self.run.data.sample_stratified_labels(count)
        chunks = (
            self.sampler.from_seeds(seeds[part], None if labels is None else labels[part])
            for part in iterate_slices(count, get_chunk_size(self.sampler.shape), "Sampling")
        )
        store = write_temporary_memmap(chunks, (count, *self.sampler.shape))
        return ImageDataset.from_array(
            store, labels=labels, class_names=tuple(self.run.data.class_names)
        )


def _validate_seeds(seeds: ArrayLike) -> np.ndarray:
    values = np.atleast_1d(seeds)
    is_int64 = not values.size or (values.dtype.kind in "iu" and int(values.max()) < 2**63)
    if values.ndim != 1 or not is_int64:
        raise SettingsError(f"seeds must be a list of 64-bit integers; got {reprlib.repr(seeds)}.")
    return values.astype(np.int64)


def load_run_dataset(
    run: Run, source: DatasetLike | None, flag: str, selection: SelectionConfig | None = None
) -> tuple[ImageDataset, bool]:
    """Load the run's dataset, or `source` preprocessed to match it.

    Args:
        run: The run.
        source: Another dataset, or None for the run's.
        flag: The flag that sets `source`, for error messages.
        selection: The split and labels to read from `source`.

    Returns:
        The images, and whether they are the run's dataset.
    """
    advice = f"Name the images to use with {flag}."
    try:
        dataset = locate_dataset(run.settings.dataset if source is None else source)
        images, is_run_dataset = dataset.load_for_run(
            run.preprocessing, run.data.fingerprint, run.settings.conditional, selection
        )
    except DataError as error:
        raise DataError(f"{error}\n{advice}") if source is None else error from None
    if source is None and not is_run_dataset:
        raise DataError(
            f"{run.settings.dataset} has changed since {run.directory} trained. {advice}"
        )
    return images, is_run_dataset
