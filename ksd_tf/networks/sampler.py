"""Run networks on arrays: from seeds to uint8 images, and from images to outputs."""

import math
from collections.abc import Callable
from functools import cache

import keras
import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.runtime.batching import run_in_batches

PRIME, SECOND_PRIME, OFFSET = 2**31 - 1, 2**31 - 19, 1_013_904_223
PIXELS_PER_BATCH = 2**17
MAPPING_BATCH_SIZE = 4096
MEAN_STYLE_SEED_COUNT = 4096


def latents_from_seeds(seeds: Tensor, size: int) -> Tensor:
    """Compute the latent of each seed, with the formula in docs/serving.md.

    Args:
        seeds: int64 (N,).
        size: Length of a latent.

    Returns:
        Standard normal float32 (N, size).
    """
    # Only +, * and mod are used, because ONNX and LiteRT lack 64-bit shifts.
    column, position = tf.cast(seeds, "int64")[:, None], tf.range(2 * size, dtype="int64")[None]
    # Reducing twice gives the same residue in runtimes whose remainder can be negative.
    first, second = ((column % p + p) % p for p in (PRIME, SECOND_PRIME))
    x = 0
    for key in (first, position, second, position):
        x = (x + key + OFFSET) % PRIME
        square = x * x % PRIME
        x = square * square % PRIME * x % PRIME  # a fifth power permutes the residues
    u = (tf.cast(x % 2**23, "float32") + 0.5) / 2**23
    return tf.sqrt(-2 * tf.math.log(u[:, :size])) * tf.cos(2 * math.pi * u[:, size:])


def pack_inputs(x: Tensor, label: Tensor | None) -> Tensor | list[Tensor]:
    """Return a network's input: `x`, or `[x, label]` for a conditional network."""
    return x if label is None else [tf.convert_to_tensor(x), tf.cast(label, "int32")]


def to_uint8(images: Tensor) -> Tensor:
    """Round images in [-1, 1] to gray levels from 0 to 255."""
    return tf.cast(tf.clip_by_value(tf.cast(images, "float32") * 127.5 + 128, 0, 255), "uint8")


def from_uint8(images: Tensor) -> Tensor:
    """Scale gray levels from 0 to 255 to float32 in [-1, 1]."""
    return tf.cast(images, "float32") / 127.5 - 1


class Sampler:
    """Generates uint8 images, in batches of bounded memory.

    A generator is style-based if it has nested models named "mapping" (latent to w) and
    "synthesis" (a list with one w for each stage, innermost first, to the image). Its methods
    then also take styles in W, of shape (N, stage_count, style_size), in place of latents.

    Args:
        generator: A model from latents, or `[latents, labels]`, to images in [-1, 1].

    Attributes:
        latent_size: Length Z of a latent.
        shape: (H, W, C) of an image.
        stage_count: Number of style inputs, or 0 if the generator is not style-based.
        style_size: Length of a style, or 0 if the generator is not style-based.
    """

    def __init__(self, generator: keras.Model) -> None:
        self.generator = generator
        self.latent_size: int = generator.inputs[0].shape[-1]
        self.shape: tuple[int, ...] = tuple(generator.outputs[0].shape[1:])
        self.batch_size = get_batch_size(self.shape)
        self.input_specs = _get_input_specs(generator)
        self.compiled = _compile(self.render, self.input_specs)
        self.stage_count = self.style_size = 0
        self._mean_styles: dict[int | None, np.ndarray] = {}
        if {"mapping", "synthesis"} <= {layer.name for layer in generator.layers}:
            style_inputs = generator.get_layer("synthesis").inputs
            self.stage_count, self.style_size = len(style_inputs), style_inputs[0].shape[-1]
            styles_spec = tf.TensorSpec((None, self.stage_count, self.style_size))
            self._map = _compile(self.apply_mapping, self.input_specs)
            self._synthesize = _compile(lambda w: to_uint8(self.apply_synthesis(w)), [styles_spec])

    def render(self, latent: Tensor, label: Tensor | None = None) -> Tensor:
        """Graph form of `from_latents`, for latents in Z and no truncation."""
        return to_uint8(self.generator(pack_inputs(latent, label), training=False))

    def apply_mapping(self, latent: Tensor, label: Tensor | None = None) -> Tensor:
        """Graph form of the mapping network: (B, Z) to float32 (B, style_size)."""
        mapping = self.generator.get_layer("mapping")
        return tf.cast(mapping(pack_inputs(latent, label), training=False), "float32")

    def apply_synthesis(self, styles: Tensor) -> Tensor:
        """Graph form of the synthesis network: (B, stage_count, style_size) to float images."""
        return self.generator.get_layer("synthesis")(tf.unstack(styles, axis=1), training=False)

    def latents(self, seeds: np.ndarray) -> np.ndarray:
        """Return the latents (N, Z) of int64 `seeds` (N,)."""
        return np.asarray(latents_from_seeds(seeds, self.latent_size))

    def from_seeds(
        self, seeds: np.ndarray, labels: np.ndarray | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """Return the images of int64 `seeds` (N,). The other arguments are as in `from_latents`."""
        return self.from_latents(self.latents(seeds), labels, truncation)

    def from_latents(
        self, latents: np.ndarray, labels: np.ndarray | None = None, truncation: float = 1.0
    ) -> np.ndarray:
        """Generate images.

        Args:
            latents: (N, Z), or styles (N, stage_count, style_size).
            labels: Class indices (N,) for a conditional generator.
            truncation: See `truncate_latents`.

        Returns:
            uint8 (N, H, W, C).
        """
        latents = np.asarray(latents, np.float32)
        if truncation != 1:
            latents = self.truncate_latents(latents, labels, truncation)
        if latents.ndim == 3:
            function, labels = self._synthesize, None
        else:
            function, labels = self.compiled, _cast_labels(labels)
        return run_in_batches(
            function, latents, labels, batch_size=self.batch_size, task="Sampling"
        )

    def map_latents(self, latents: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
        """Return `latents` in the space where they are edited: W if style-based, and else Z.

        Args:
            latents: (N, Z), or styles, which are returned as they are.
            labels: Class indices (N,) for a conditional generator.

        Returns:
            float32 (N, stage_count, style_size) if style-based, and else (N, Z).
        """
        latents = np.asarray(latents, np.float32)
        if not self.stage_count or latents.ndim == 3:
            return latents
        styles = run_in_batches(
            self._map, latents, _cast_labels(labels), batch_size=MAPPING_BATCH_SIZE, task="Mapping"
        )
        return np.repeat(styles[:, None], self.stage_count, axis=1)

    def truncate_latents(
        self, latents: np.ndarray, labels: np.ndarray | None, truncation: float
    ) -> np.ndarray:
        """Apply `map_latents`, then multiply the distance from the mean by `truncation`.

        The mean is 0 in Z. In W it is that of each row's class (Karras et al., 2019).
        """
        latents = self.map_latents(latents, labels)
        if truncation == 1 or not self.stage_count:
            return latents * np.float32(truncation)
        row_labels = [None] if labels is None else np.asarray(labels).tolist()
        means = np.array([self.get_mean_style(label) for label in row_labels])[:, None]
        return np.asarray(means + np.float32(truncation) * (latents - means))

    def get_mean_style(self, label: int | None = None) -> np.ndarray:
        """Return the mean w (style_size,) of a class over fixed seeds, cached on first use."""
        if label not in self._mean_styles:
            labels = None if label is None else np.full(MEAN_STYLE_SEED_COUNT, label)
            styles = self.map_latents(_get_fixed_latents(self.latent_size), labels)[:, 0]
            self._mean_styles[label] = styles.mean(axis=0, dtype=np.float64).astype(np.float32)
        return self._mean_styles[label]


class DiscriminatorPredictor:
    """Computes a discriminator's float32 outputs (N, d) for uint8 images (N, H, W, C)."""

    def __init__(self, discriminator: keras.Model) -> None:
        def predict(images: Tensor, label: Tensor | None = None) -> Tensor:
            return tf.cast(discriminator(pack_inputs(from_uint8(images), label)), "float32")

        image_spec, *label_spec = _get_input_specs(discriminator)
        self._compiled = _compile(predict, [tf.TensorSpec(image_spec.shape, "uint8"), *label_spec])

    def __call__(self, images: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
        batch_size, task = get_batch_size(images.shape[1:]), "Running the discriminator"
        return run_in_batches(
            self._compiled, images, _cast_labels(labels), batch_size=batch_size, task=task
        )


def get_batch_size(image_shape: tuple[int, ...]) -> int:
    """Return how many images of shape (H, W, C) a network processes in one call."""
    return max(PIXELS_PER_BATCH // (image_shape[0] * image_shape[1]), 2)


@cache
def _get_fixed_latents(latent_size: int) -> np.ndarray:
    return np.asarray(latents_from_seeds(np.arange(MEAN_STYLE_SEED_COUNT), latent_size))


def _cast_labels(labels: np.ndarray | None) -> np.ndarray | None:
    return None if labels is None else np.asarray(labels, np.int32)


def _get_input_specs(network: keras.Model) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in network.inputs]


def _compile(
    function: Callable[..., Tensor], specs: list[tf.TensorSpec]
) -> tf.types.experimental.PolymorphicFunction:
    return tf.function(lambda *inputs: function(*inputs), input_signature=specs, autograph=False)
