"""Principal latent directions (GANSpace; Härkönen et al., 2020)."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor
from tensorflow import Tensor

from ksd_tf.config.options.sample import MAX_DIRECTION_COUNT
from ksd_tf.networks.sampler import Sampler, pack_inputs
from ksd_tf.runtime.batching import run_in_batches

SAMPLE_COUNT, BATCH_SIZE = 4096, 256
MAX_FEATURE_MAP_SIZE = 8
MIN_RELATIVE_STD = 1e-4


def compute_directions(sampler: Sampler, num_classes: int) -> np.ndarray:
    """Compute the directions of largest variation within a class, from fixed seeds.

    In W they are the principal components of the styles. In Z, where the distribution is
    isotropic, they are the regression of the latents on the principal components of an early
    feature map.

    Args:
        sampler: The generator.
        num_classes: Its number of classes, or 0.

    Returns:
        float32 (K, style_size) or (K, latent_size), by decreasing variance. Each row is a move of
        one standard deviation. K is at most `MAX_DIRECTION_COUNT`.
    """
    seeds = np.arange(max(SAMPLE_COUNT, 2 * num_classes))
    latents = sampler.latents(seeds)
    labels = (seeds % num_classes).astype(np.int32) if num_classes else None
    if sampler.stage_count:
        directions = compute_principal_axes(sampler.map_latents(latents, labels)[:, 0], labels)
    else:
        from sklearn.utils.extmath import randomized_svd

        features = _center_by_class(_compute_early_features(sampler, latents, labels), labels)
        count = min(MAX_DIRECTION_COUNT, sampler.latent_size, features.shape[1])
        coordinates = randomized_svd(features, count, n_iter=4, random_state=0)[0]
        directions = coordinates.T @ latents  # least squares, as the columns are orthonormal
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    directions = directions[:MAX_DIRECTION_COUNT]
    # An SVD's signs are arbitrary. Fix them, so that a `sample` command repeats on any machine.
    largest = np.take_along_axis(directions, np.abs(directions).argmax(1, keepdims=True), axis=1)
    return np.asarray(directions * np.sign(largest), np.float32)


def compute_principal_axes(values: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """Return the principal axes (K, D) of `values` (N, D), each scaled by its standard deviation.

    With `labels` (N,), each class is centered on its own mean. Axes of no variance are left out.
    """
    centered = _center_by_class(values.astype(np.float64), labels)
    variances, axes = np.linalg.eigh(centered.T @ centered / len(centered))
    stds = np.sqrt(variances.clip(0))
    return np.asarray((axes * stds).T[stds >= MIN_RELATIVE_STD * stds[-1]][::-1], np.float32)


def _center_by_class(values: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Subtract each class's mean from its rows, in place."""
    groups = [slice(None)] if labels is None else (labels == label for label in np.unique(labels))
    for rows in groups:
        values[rows] -= values[rows].mean(axis=0)
    return values


def _compute_early_features(
    sampler: Sampler, latents: np.ndarray, labels: np.ndarray | None
) -> np.ndarray:
    """Return the first feature map that depends on the latent, flattened to (N, D)."""
    for model in _iterate_feature_models(sampler.generator):

        @tf.function(input_signature=sampler.input_specs, autograph=False)
        def extract_features(*inputs: Tensor, model: keras.Model = model) -> Tensor:
            latent, label = (*inputs, None)[:2]
            features = tf.cast(model(pack_inputs(latent, label), training=False), "float32")
            stride = math.ceil(min(features.shape[1:3]) / MAX_FEATURE_MAP_SIZE)
            pooled = tf.nn.avg_pool2d(features, stride, stride, "VALID")
            return tf.reshape(pooled, (-1, math.prod(pooled.shape[1:])))

        same_label = [] if labels is None else [np.zeros(2, np.int32)]
        if not np.allclose(*extract_features(latents[:2], *same_label)):
            break
    batch_size = min(BATCH_SIZE, 16 * sampler.batch_size)
    return run_in_batches(
        extract_features, latents, labels, batch_size=batch_size, task="Finding directions"
    )


def _iterate_feature_models(generator: keras.Model) -> Iterator[keras.Model]:
    """Yield a model for each of the generator's feature maps, in order, and last the generator."""
    feature_maps: list[KerasTensor] = []

    def record_output(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        output = layer(*args, **kwargs)
        feature_maps.extend(x for x in keras.tree.flatten(output) if len(x.shape) == 4)
        return output

    # `layer.output` is ambiguous for a shared or nested layer, so replay the graph instead.
    functional = keras.Model(keras.tree.flatten(generator.inputs), generator.outputs[0])
    replay = keras.models.clone_model(
        functional, clone_function=lambda layer: layer, call_function=record_output
    )
    inputs = replay.inputs if len(replay.inputs) > 1 else replay.inputs[0]
    for feature_map in feature_maps:
        try:
            yield keras.Model(inputs, feature_map)
        except ValueError:  # it is not connected to every input
            continue
    yield generator
