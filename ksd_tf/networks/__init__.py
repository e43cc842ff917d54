"""Generators, discriminators and the layers that they are made of."""

from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.factory import discriminator, generator
from ksd_tf.networks.sampler import Sampler, latents_from_seeds
from ksd_tf.networks.spectral import SpectralConv2D, SpectralDense

__all__ = [
    "Blueprint",
    "Sampler",
    "SpectralConv2D",
    "SpectralDense",
    "discriminator",
    "generator",
    "latents_from_seeds",
]
