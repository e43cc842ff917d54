"""Settings that define a run.

Runs store their settings, so a new default must keep the behavior of runs without the setting.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ksd_tf.config.base import BaseConfig, Text
from ksd_tf.config.defaults import PRESETS
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.config.names import SpectralNorm, require_known
from ksd_tf.config.optimization import OptimizationConfig
from ksd_tf.config.preprocessing import PreprocessingConfig
from ksd_tf.errors import SettingsError

LossName = Annotated[str, AfterValidator(LOSSES.require_name)]
ArchitectureName = Annotated[str, AfterValidator(ARCHITECTURES.require_name)]
PresetName = Annotated[str, AfterValidator(lambda name: require_known("preset", name, PRESETS))]
AugmentPolicy = Literal["shift", "lossless", "full"]
FeatureDiscriminator = Literal["auto", "none", "resnet18"]


class KernelLossConfig(BaseConfig):
    """The settings of the kernel losses."""

    sigma: float = Field(1.0, ge=1e-6, le=1e6)
    """Bandwidth of the Gaussian kernel."""
    b_l: float = Field(0.5, ge=0, le=1e30)
    """Lower bound on squared distances between fake outputs."""
    b_u: float = Field(2.0, gt=0, le=1e30)
    """Upper bound on squared distances between real outputs."""
    anchor: float = Field(1.0, ge=0)
    """Weight that keeps ksd_normal's mean real output near 0."""

    def check_bounds(self) -> None:
        if self.b_l >= self.b_u:
            raise SettingsError(f"b_l must be less than b_u; got b_l {self.b_l}, b_u {self.b_u}.")


class TrainingConfig(OptimizationConfig, KernelLossConfig, PreprocessingConfig):
    """What defines a run. None of it may change on resuming."""

    dataset: Text = "digits"
    """A TFDS name, 'digits', an .npz file, or a directory or zip of images."""
    loss: LossName = "ksd_uniform"
    """The adversarial loss."""
    preset: PresetName | None = None
    """Defaults for the other settings. Default: chosen from the data, device and budget."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seed of the initial weights, the data order and every random draw."""
    conditional: bool = False
    """Train on the source's labels, so that samples can be drawn by class."""
    hold_out: bool = True
    """Keep 5% of the images, at most 1,000, for the overfitting and copy checks."""
    mirror: bool | None = None
    """Train on mirrored images too. Default: only for known photo sets."""
    augment: bool | None = None
    """Augment the discriminator's inputs. Default: only for small sets."""
    augment_policy: AugmentPolicy = "shift"
    """shift only translates; lossless adds flips, channel swaps and backgrounds; full adds
    flips, rotation, scaling, color changes and cutout."""
    architecture: ArchitectureName = "dcgan"
    """Shape of both networks."""
    width: int = Field(64, ge=1, le=1024)
    """Channels of the outermost layer."""
    attention: bool = False
    """Add self-attention to both networks."""
    latent_size: int = Field(128, ge=1, le=8192)
    """Length of the generator's input."""
    outputs: int = Field(16, ge=1, le=4096)
    """Length d of the discriminator's output."""
    spectral_norm: SpectralNorm = "operator"
    """Normalize by the convolution as an operator, by its reshaped kernel, or not at all."""
    gain: float = Field(1.0, gt=0)
    """Total gain that the discriminator's layers share."""
    feature_discriminator: FeatureDiscriminator = "none"
    """Add discriminator heads on this frozen pretrained network, which is downloaded once. auto
    uses resnet18 for images larger than 32 px, unless it cannot be downloaded."""
    barrier: float = Field(0.0, ge=0)
    """Weight of the term that keeps fake outputs within the kernel's range."""
    logit: float = Field(0.0, ge=0)
    """Weight of a relativistic logistic loss on the first output, beside a kernel loss."""
    reconstruction: float = Field(0.0, ge=0)
    """Initial weight of a warm start in which the generator also reconstructs real images."""
    reconstruction_images: int | None = Field(None, ge=1, le=10**15)
    """Images seen after which that warm start has faded out. Default: from the dataset's size."""
    fine_tune: Text | None = None
    """A run whose networks and recipe this run starts from."""

    @property
    def has_adaptive_augmentation(self) -> bool:
        """Whether overfitting sets the probability. A warm start holds `lossless` at its limit."""
        is_constant = self.augment_policy == "lossless" and self.reconstruction > 0
        return bool(self.augment) and not is_constant
