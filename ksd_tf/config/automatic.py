"""The rules that choose a new run's defaults from its data, its devices and its time budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ksd_tf.config.defaults import Values
from ksd_tf.config.extensions import MIXTURE_ARCHITECTURES
from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.settings import Settings

SMALL_DATASET_SIZE = 10_000
# Above this, a discriminator with one head on pixels alone wins outright, or learns too slowly.
MAX_SMALL_IMAGE_PIXELS = 32**2
MIN_FLAT_FRACTION = 0.12  # between the values of photographs and of JPEG-compressed emoji
# Smallest `max_minutes` at which `cpu_long` matches the Fréchet distance of `cpu` on one core.
CPU_LONG_MIN_MINUTES = 60
# With `steps`, an extended run must equal an uninterrupted one. The others change a step's cost.
CPU_LONG_EXCLUSIONS = {"steps", "architecture", "width", "attention", "batch_size", "n_critic"}
RECONSTRUCTION_EPOCHS, MIN_RECONSTRUCTION_IMAGES, MAX_RECONSTRUCTION_IMAGES = 100, 10_000, 200_000
# In more dimensions, most of the mixture prior's samples are far from every code.
IMAGES_PER_CODE_DIMENSION, MIN_CODE_SIZE, MAX_CODE_SIZE = 8, 8, 24


@dataclass(frozen=True)
class RunContext:
    """What the automatic choices may depend on.

    Attributes:
        image_spec: The training images' shape.
        image_count: Images in the dataset.
        is_flip_invariant: Whether it is a known photo dataset, where a flipped image is as likely.
        gpu_count: GPUs that train.
        fetch_backbone: Downloads the pretrained backbone if needed, and says if it may be used.
        flat_fraction: The fraction of the images' foreground that is in regions of one color.
    """

    image_spec: ImageSpec
    image_count: int
    is_flip_invariant: bool
    gpu_count: int
    fetch_backbone: Callable[[], bool] = lambda: False
    flat_fraction: float = 0.0


def select_preset(overrides: Values, context: RunContext) -> str:
    """Return the preset of a new run that names none."""
    pixel_count = context.image_spec.pixel_count
    if pixel_count <= 16**2:
        return "tiny"
    if context.gpu_count:
        return "gpu"
    if pixel_count > MAX_SMALL_IMAGE_PIXELS:
        return "cpu_palette" if context.flat_fraction >= MIN_FLAT_FRACTION else "cpu_patch"
    is_long = (overrides.get("max_minutes") or 0) >= CPU_LONG_MIN_MINUTES
    is_eligible = context.image_count >= SMALL_DATASET_SIZE
    return (
        "cpu_long"
        if is_long and is_eligible and not overrides.keys() & CPU_LONG_EXCLUSIONS
        else "cpu"
    )


def select_automatic_settings(values: Values, context: RunContext) -> Values:
    """Return a value for each setting that `values`, the merged settings, leave automatic."""
    pixel_count = context.image_spec.pixel_count
    automatic: Values = {
        "mirror": context.is_flip_invariant,
        "augment": context.image_count < SMALL_DATASET_SIZE,
        "width": _select_width(values, math.sqrt(pixel_count)),
        "latent_size": 64,
    }
    if values.get("architecture") in MIXTURE_ARCHITECTURES:
        code_size = max(context.image_count // IMAGES_PER_CODE_DIMENSION, MIN_CODE_SIZE)
        automatic["latent_size"] = min(code_size, MAX_CODE_SIZE)
    if values.get("reconstruction"):
        image_count = max(RECONSTRUCTION_EPOCHS * context.image_count, MIN_RECONSTRUCTION_IMAGES)
        automatic["reconstruction_images"] = min(image_count, MAX_RECONSTRUCTION_IMAGES)
    if values.get("architecture") == "style":
        # The same function of an image has a squared gradient norm proportional to 1 / pixels.
        automatic["r1"] = automatic["r2"] = pixel_count / 64**2
    backbone = values.get("feature_discriminator", "none")
    if backbone == "auto":
        is_used = pixel_count > MAX_SMALL_IMAGE_PIXELS and context.fetch_backbone()
        backbone = "resnet18" if is_used else "none"
    # Without feature heads, the pixel discriminator must be sensitive enough to judge texture.
    automatic["gain"] = 32.0 if backbone == "none" else 8.0
    unset = {name: value for name, value in automatic.items() if values.get(name) is None}
    return unset | {"feature_discriminator": backbone}


def has_small_parallel_operations(settings: Settings) -> bool:
    """Return whether a CPU step is faster with whole operations side by side than with split ones.

    Before a TFDS dataset is read, `settings` may have no preset and no resolution.
    """
    if settings.preset and not settings.simultaneous:  # each automatic CPU preset is simultaneous
        return False
    if settings.deterministic:  # threads change rounding, so the answer must not wait for the data
        return True
    has_no_backbone = settings.preset and settings.feature_discriminator == "none"
    max_pixel_count = 64**2 if has_no_backbone else MAX_SMALL_IMAGE_PIXELS
    return ImageSpec.from_resolution(settings.resolution or 32).pixel_count <= max_pixel_count


def _select_width(values: Values, size: float) -> int:
    """Narrow the outermost stage as images grow, so that the inner stages keep their widths."""
    if values["preset"] == "gpu":
        limit = 128 if values["architecture"] == "style" else 64
        return min(2 ** round(math.log2(16_384 / size)), limit)
    return 32 if size <= 96 else 16
