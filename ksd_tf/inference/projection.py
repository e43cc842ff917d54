"""Find the latents whose images are closest to target images, by mean squared pixel error."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.inference.directions import compute_principal_axes
from ksd_tf.inference.optimizers import BFGS, Adam
from ksd_tf.networks.sampler import Sampler, pack_inputs
from ksd_tf.progress import ProgressBar
from ksd_tf.runtime.batching import run_in_batches

STYLE_SAMPLE_COUNT = 4096
MAX_CANDIDATE_COUNT, MIN_CANDIDATE_COUNT, CANDIDATE_PIXEL_BUDGET = 512, 32, 2**23
THUMBNAIL_SIZE = 16
ADAM_FRACTION = 0.4
PRIOR_WEIGHT = 0.25
CONVERGED_ERROR = 0.75  # gray levels, root mean square
RELABEL_FRACTIONS = (0.25, 0.5, 0.75)  # of the Adam steps


class Projection(NamedTuple):
    """The result for N images.

    Attributes:
        latents: float32 (N, Z), or styles (N, stage_count, style_size) if style-based.
        labels: int32 (N,), or None for an unconditional generator.
        images: The uint8 reconstructions (N, H, W, C).
        errors: The mean absolute error (N,) of each reconstruction, in gray levels.
    """

    latents: np.ndarray
    labels: np.ndarray | None
    images: np.ndarray
    errors: np.ndarray


class Projector:
    """Optimizes latents with Adam and then BFGS, from the closest of a fixed set of samples.

    The variables are whitened coordinates: the latent itself in Z, and principal components in W.

    Args:
        sampler: The generator.
        num_classes: Its number of classes, or 0.
    """

    def __init__(self, sampler: Sampler, num_classes: int) -> None:
        self._sampler, self._num_classes = sampler, num_classes
        self._mean = np.zeros(sampler.latent_size, np.float32)
        self._axes = np.eye(sampler.latent_size, dtype=np.float32)
        if sampler.stage_count:
            styles = self._sample_latents(STYLE_SAMPLE_COUNT, None)[0][:, 0]
            self._mean, self._axes = styles.mean(axis=0), compute_principal_axes(styles)
        self._candidates: dict[int | None, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def project_images(self, images: np.ndarray, label: int | None, steps: int) -> Projection:
        """Project uint8 `images` (N, H, W, C).

        Args:
            images: Targets of the generator's shape.
            label: The class of all images, or None to search for the class of each.
            steps: The largest number of steps for each image.
        """
        sampler, progress_bar = self._sampler, ProgressBar("Projecting")
        latents, labels, reconstructions, errors = [], [], [], []
        try:
            for start in range(0, len(images), sampler.batch_size):
                targets = images[start : start + sampler.batch_size]
                for step, state in enumerate(self._optimize(targets, label, steps), 1):
                    progress_bar.show((start + len(targets) * step / steps) / len(images))
                    coordinates, batch_labels = state
                latents.append(np.asarray(self._to_latents(coordinates)))
                labels.append(batch_labels)
                generator_labels = batch_labels if self._num_classes else None
                reconstructions.append(sampler.from_latents(latents[-1], generator_labels))
                differences = _hide_colors(
                    reconstructions[-1].astype(np.float32) - targets, targets
                )
                errors.append(np.abs(differences).mean((1, 2, 3)))
        finally:
            progress_bar.close()
        all_labels = np.concat(labels) if self._num_classes else None
        return Projection(
            np.concat(latents), all_labels, *map(np.concat, (reconstructions, errors))
        )

    def _optimize(
        self, targets: np.ndarray, label: int | None, steps: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the best coordinates (B, D) and their labels (B,) after each step."""
        coordinates, labels = self._initialize(targets, label)
        best, best_labels = coordinates.copy(), labels.copy()
        best_losses, adam_steps = np.full(len(targets), np.inf), math.ceil(ADAM_FRACTION * steps)
        optimizer: Adam | BFGS = Adam(coordinates.shape, adam_steps)
        searches_labels = self._num_classes > 1 and label is None and not self._sampler.stage_count
        relabel_steps = {int(fraction * adam_steps) for fraction in RELABEL_FRACTIONS}
        for step in range(steps):
            rows = np.flatnonzero(best_losses > CONVERGED_ERROR**2)
            if not len(rows):
                return
            if step == adam_steps:
                optimizer, coordinates, labels = BFGS(best.shape), best.copy(), best_labels.copy()
            elif searches_labels and step in relabel_steps:
                labels[rows] = self._select_labels(coordinates[rows], labels[rows], targets[rows])
            losses, gradients = run_in_batches(
                self._compute_gradients,
                *(values[rows] for values in (coordinates, labels, targets)),
                batch_size=len(rows),
                task="Projecting",
            )
            improved = rows[losses < best_losses[rows]]
            best[improved], best_labels[improved] = coordinates[improved], labels[improved]
            best_losses[rows] = np.fmin(best_losses[rows], losses)
            coordinates[rows] = optimizer.update(rows, coordinates[rows], losses, gradients)
            yield best, best_labels

    def _initialize(self, targets: np.ndarray, label: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates and label of the candidate closest to each target."""
        if label not in self._candidates:
            height, width, _ = self._sampler.shape
            count = CANDIDATE_PIXEL_BUDGET // (height * width)
            count = min(max(count, MIN_CANDIDATE_COUNT), MAX_CANDIDATE_COUNT)
            latents, labels = self._sample_latents(count, label)
            latents = self._sampler.truncate_latents(latents, labels, 0.7)
            thumbnails = _compute_thumbnails(self._sampler.from_latents(latents, labels))
            vectors = latents[:, 0] if self._sampler.stage_count else latents
            coordinates = (vectors - self._mean) @ np.linalg.pinv(self._axes)
            labels = np.zeros(count, np.int32) if labels is None else labels
            self._candidates[label] = coordinates, labels, thumbnails
        coordinates, labels, thumbnails = self._candidates[label]
        products = _compute_thumbnails(targets) @ thumbnails.T
        nearest = (np.square(thumbnails).sum(axis=1) - 2 * products).argmin(axis=1)
        return coordinates[nearest], labels[nearest]

    def _select_labels(
        self, coordinates: np.ndarray, labels: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Return the class in which each latent is closest to its target."""
        classes = np.arange(self._num_classes, dtype=np.int32)
        losses = [
            run_in_batches(
                self._compute_losses,
                np.broadcast_to(row, (len(classes), *row.shape)),
                classes,
                np.broadcast_to(target, (len(classes), *target.shape)),
                batch_size=self._sampler.batch_size,
                task="Comparing classes",
            )
            for row, target in zip(coordinates, targets, strict=True)
        ]
        return classes[np.argmin(losses, axis=1)]

    def _sample_latents(
        self, count: int, label: int | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        seeds, labels = -1 - np.arange(count), None  # negative, so unlikely to be a user's targets
        if self._num_classes:
            classes = seeds % self._num_classes if label is None else np.full(count, label)
            labels = classes.astype(np.int32)
        return self._sampler.map_latents(self._sampler.latents(seeds), labels), labels

    def _to_latents(self, coordinates: Tensor) -> Tensor:
        if not (stage_count := self._sampler.stage_count):
            return coordinates
        styles = tf.matmul(coordinates, self._axes) + self._mean
        return tf.repeat(styles[:, None], stage_count, axis=1)

    def _get_losses(self, coordinates: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        """Return the mean squared error (B,) in squared gray levels, times a prior."""
        sampler, latents = self._sampler, self._to_latents(coordinates)
        if sampler.stage_count:
            images = sampler.apply_synthesis(latents)
        else:
            inputs = pack_inputs(latents, labels if self._num_classes else None)
            images = sampler.generator(inputs, training=False)
        levels = (tf.cast(images, "float32") + 1) * 127.5
        # A saturated target is met by any level beyond it, since `to_uint8` clips.
        errors = _hide_colors(levels - tf.cast(targets, "float32"), targets)
        is_met = ((targets == 255) & (errors > 0)) | ((targets == 0) & (errors < 0))
        losses = tf.reduce_mean(tf.square(tf.where(is_met, 0.0, errors)), axis=(1, 2, 3))
        # The prior keeps latents where edits work. As a factor, it does not move an exact solution.
        excess_variance = tf.nn.relu(tf.reduce_mean(tf.square(coordinates), axis=1) - 1)
        return losses * (1 + PRIOR_WEIGHT * tf.square(excess_variance))

    @cached_property
    def _input_specs(self) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec((None, len(self._axes))),
            tf.TensorSpec((None,), "int32"),
            tf.TensorSpec((None, *self._sampler.shape), "uint8"),
        ]

    @cached_property
    def _compute_losses(self) -> tf.types.experimental.PolymorphicFunction:
        return tf.function(self._get_losses, input_signature=self._input_specs, autograph=False)

    @cached_property
    def _compute_gradients(self) -> tf.types.experimental.PolymorphicFunction:
        def compute(coordinates: Tensor, labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(coordinates)
                losses = self._get_losses(coordinates, labels, targets)
            return losses, tape.gradient(losses, coordinates)

        return tf.function(compute, input_signature=self._input_specs, autograph=False)


def _hide_colors(values: Tensor, images: Tensor) -> Tensor:
    """Scale the colors of float32 `values` by the opacity of uint8 `images`, if they are RGBA."""
    if images.shape[-1] != 4:
        return values
    opacity = tf.cast(images[..., 3:], "float32") / 255
    return tf.concat([values[..., :3] * opacity, values[..., 3:]], axis=-1)


def _compute_thumbnails(images: np.ndarray) -> np.ndarray:
    """Average uint8 (N, H, W, C) images down to 16 x 16, flattened to float32 (N, D)."""
    count, height, width, channels = images.shape
    size = THUMBNAIL_SIZE
    visible = np.asarray(_hide_colors(images.astype(np.float32), images))
    blocks = visible.reshape(count, size, height // size, size, width // size, channels)
    return np.asarray(blocks.mean(axis=(2, 4), dtype=np.float32).reshape(count, -1) - 128)
