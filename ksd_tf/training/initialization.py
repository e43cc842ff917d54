"""Fit the parts of a new model that depend on its data, before the first step."""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.config.settings import Settings
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.networks.feature_heads import adapt_feature_scalers, get_backbone
from ksd_tf.networks.layers import ToImage
from ksd_tf.networks.sampler import from_uint8, get_batch_size
from ksd_tf.runtime.batching import run_in_batches
from ksd_tf.runtime.private_api import flatten_layers
from ksd_tf.training.gan import GAN
from ksd_tf.training.reconstruction import Reconstruction

MAX_PCA_IMAGES, MAX_PCA_PIXELS, MAX_SCALER_PIXELS = 4000, 2**28, 2**19
# Limits the backbone's passes to the cost of about 50 training steps.
MAX_BACKBONE_PIXELS, MIN_BACKBONE_IMAGES = 2**23, 512


def adapt_to_data(gan: GAN, train: ImageDataset, settings: Settings) -> None:
    """Set the feature statistics, the encoder, and the generator's prior and mean color."""
    if gan.reconstruction is None and settings.feature_discriminator == "none":
        return
    pixel_count = train.spec.pixel_count
    images = from_uint8(train.sample(max(MAX_SCALER_PIXELS // pixel_count, 2))[:]).numpy()
    adapt_feature_scalers(gan.discriminator, images)
    if (reconstruction := gan.reconstruction) is None:
        return
    for layer in flatten_layers(gan.generator):
        if isinstance(layer, ToImage) and layer.name == "to_image":  # not a palette's masks
            layer.bias.assign(np.arctanh(0.9 * images.mean(axis=(0, 1, 2))))
    directions = (1, -1) if settings.mirror else (1,)
    count = min(MAX_PCA_IMAGES, MAX_PCA_PIXELS // pixel_count)
    if reconstruction.feature_size:
        limit = max(MAX_BACKBONE_PIXELS // pixel_count, MIN_BACKBONE_IMAGES)
        count = min(count, limit // len(directions))
    sample = train.sample(count)
    descriptors = _compute_descriptors(gan, reconstruction, sample, directions)
    labels = sample.labels if settings.conditional else None
    all_labels = None if labels is None else np.tile(labels, len(directions))
    reconstruction.adapt(descriptors, all_labels, gan.generator)


def _compute_descriptors(
    gan: GAN, reconstruction: Reconstruction, sample: ImageDataset, directions: tuple[int, ...]
) -> np.ndarray:
    """Return the descriptors of all of `sample`, for one horizontal direction after another."""
    backbone = get_backbone(gan.discriminator) if reconstruction.feature_size else None

    @tf.function(input_signature=[tf.TensorSpec((None, *sample.spec), "uint8")], autograph=False)
    def create_descriptors(batch: Tensor) -> tuple[Tensor, ...]:
        variants = (from_uint8(batch)[:, :, ::direction] for direction in directions)
        return tuple(
            reconstruction.create_descriptors(images, backbone(images) if backbone else ())
            for images in variants
        )

    batch_size, task = get_batch_size(sample.spec), "Fitting the encoder"
    return np.concat(run_in_batches(create_descriptors, sample, batch_size=batch_size, task=task))
