"""The settings from which an architecture builds its networks."""

import math
from dataclasses import dataclass

import keras

from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.names import SpectralNorm

BASE_SIZE = 4


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """What the networks' shapes depend on. The defaults are the paper's.

    Attributes:
        resolution: An integer for square images, and otherwise the string "WIDTHxHEIGHT".
        channels: 1 (grayscale), 3 (RGB) or 4 (RGBA).
        classes: Number of classes, or 0 for unconditional networks.
        architecture: A built-in architecture, or one added with `register_architecture`.
        width: Channels of the outermost layer.
        latent_size: Length of the generator's input.
        outputs: Length d of the output of each of the discriminator's heads.
        attention: Whether both networks have self-attention.
        spectral_norm: "operator", "kernel" or "none", for the discriminator.
        gain: Total gain that the discriminator's layers share.
        feature_discriminator: "resnet18" to add heads on that frozen network, or "none".
        dtype: A Keras dtype policy name, such as "float32" or "mixed_bfloat16".
    """

    resolution: int | str = 32
    channels: int = 3
    classes: int = 0
    architecture: str = "dcgan"
    width: int = 64
    latent_size: int = 128
    outputs: int = 16
    attention: bool = False
    spectral_norm: SpectralNorm = "operator"
    gain: float = 64.0
    feature_discriminator: str = "none"
    dtype: str = "float32"

    @property
    def image_shape(self) -> ImageSpec:
        """(H, W, C)."""
        return ImageSpec.from_resolution(self.resolution, self.channels)

    @property
    def compute_dtype(self) -> str:
        return str(keras.dtype_policies.get(self.dtype).compute_dtype)

    @property
    def upsample_count(self) -> int:
        """How many times the built-in generators double `base_shape`."""
        return int(math.log2(min(self.image_shape[:2]) / BASE_SIZE))

    @property
    def base_shape(self) -> tuple[int, int]:
        """(height, width) of the innermost feature map, rounded up: the excess is cropped."""
        height, width = (-(-size >> self.upsample_count) for size in self.image_shape[:2])
        return height, width

    def get_stage_filters(self, stage_count: int) -> list[int]:
        """Channels from the outermost stage inward: doubling, up to 16 times `width`."""
        return [self.width * min(2**stage, 16) for stage in range(stage_count)]
