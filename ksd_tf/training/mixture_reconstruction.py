"""The warm start of the `mixture` architecture, whose prior is fitted to the codes."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.networks import Blueprint
from ksd_tf.networks.feature_heads import STAGE_CHANNELS
from ksd_tf.networks.sampler import pack_inputs
from ksd_tf.training.reconstruction import Reconstruction
from ksd_tf.training.rng import StatelessRNG

CODE_NOISE_STD, MIN_PAIRED_FRACTION = 0.2, 0.5


class MixtureReconstruction(Reconstruction):
    """Passes codes to the synthesis network, in place of samples of the generator's prior.

    Real codes form clusters, between which a normal latent would fall on inputs that the generator
    never trained on. The prior has the same clusters. Codes include the backbone's features, if
    there is one, because thumbnails alone do not determine an image's textures.
    """

    def __init__(self, blueprint: Blueprint, weight: float, horizon: int) -> None:
        has_backbone = blueprint.feature_discriminator != "none"
        super().__init__(blueprint, weight, horizon, STAGE_CHANNELS[-1] if has_backbone else 0)

    def adapt(
        self, descriptors: np.ndarray, labels: np.ndarray | None, generator: keras.Model
    ) -> None:
        """Fit the encoder, and then the prior of `generator`."""
        super().adapt(descriptors, labels, generator)
        codes = self._project(tf.constant(descriptors), labels).numpy()
        generator.get_layer("mapping").get_layer("prior").adapt(codes, labels, CODE_NOISE_STD)

    def generate(
        self,
        generator: keras.Model,
        codes: Tensor,
        noise: Tensor,
        labels: Tensor | None,
        rng: StatelessRNG,
        strength: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Use a fraction of the codes that falls with `strength`, and else sample the prior."""
        mapping, synthesis = (generator.get_layer(name) for name in ("mapping", "synthesis"))
        w, size = mapping(pack_inputs(noise, labels)), codes.shape[-1]
        is_paired = rng.fold_in("pairing").uniform(1) < ops.maximum(strength, MIN_PAIRED_FRACTION)
        samples = tf.where(is_paired, codes + CODE_NOISE_STD * noise, w[:, :size])
        w = tf.concat([samples, w[:, size:]], axis=1)
        images = synthesis([w] * len(synthesis.inputs), training=True)
        return images, ops.cast(is_paired[:, 0], "float32")

    def compute_loss(
        self, real: Sequence[Tensor], fake: Sequence[Tensor], mask: Tensor, strength: Tensor
    ) -> Tensor:
        """As the distance between paired images fades, add the distance between their codes.

        Without it, patch heads let modes merge and colors drift.
        """
        real_descriptors, fake_descriptors = (
            self.create_descriptors(images, features) for images, *features in (real, fake)
        )
        errors = tf.matmul(fake_descriptors - real_descriptors, self.projection)
        code_loss = self.weight * (1 - strength) * ops.mean(mask * ops.mean(ops.square(errors), 1))
        return super().compute_loss(real, fake, mask, strength) + code_loss
