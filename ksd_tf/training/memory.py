"""Estimate the memory that training needs."""

import psutil

from ksd_tf import networks
from ksd_tf.errors import SettingsError
from ksd_tf.networks.feature_heads import MAX_BACKBONE_SIZE

BACKBONE_ACTIVATIONS_PER_PIXEL = 48  # the outputs of its convolutions, up to the third stage
ADVICE = "Lower --batch-size, --width or --resolution, or raise --accumulation-steps."


def estimate_training_bytes(blueprint: networks.Blueprint, batch_size: int) -> int:
    """Return a rough estimate of the memory for a step, without TensorFlow itself.

    Args:
        blueprint: The networks. An architecture from a plugin is taken to resemble `dcgan`.
        batch_size: Images in one forward pass.
    """
    spec, is_compact = blueprint.image_shape, blueprint.architecture in ("compact", "patch")
    filters = blueprint.get_stage_filters(blueprint.upsample_count + 1 - is_compact)
    base_pixels = blueprint.base_shape[0] * blueprint.base_shape[1]
    weight_count = 25 * sum(count**2 for count in filters)
    weight_count += base_pixels * filters[-1] * blueprint.latent_size
    activation_count = spec.pixel_count * spec.channels + sum(
        count * base_pixels * 4**stage for stage, count in enumerate(reversed(filters))
    )
    if blueprint.feature_discriminator != "none":
        activation_count += BACKBONE_ACTIVATIONS_PER_PIXEL * min(
            spec.pixel_count, MAX_BACKBONE_SIZE**2
        )
    copy_count = 30 if blueprint.architecture in ("resnet", "style") else 12
    item_size = 4 if blueprint.dtype == "float32" else 2
    activation_bytes = copy_count * item_size * batch_size * activation_count
    return 40 * weight_count + activation_bytes + 40 * batch_size**2


def require_host_memory(blueprint: networks.Blueprint, batch_size: int) -> None:
    """Raise `SettingsError` if training cannot fit, before Linux kills it without a message."""
    required = estimate_training_bytes(blueprint, batch_size)
    if required > (total := psutil.virtual_memory().total):
        raise SettingsError(
            f"Training would need about {required / 1e9:.0f} GB of memory, and this machine has "
            f"{total / 1e9:.0f} GB. {ADVICE}"
        )
