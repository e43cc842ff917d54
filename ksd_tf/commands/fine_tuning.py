"""The settings that a fine-tuned run inherits from its parent."""

from ksd_tf.config.defaults import Values
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.preprocessing import PreprocessingConfig
from ksd_tf.config.training import TrainingConfig
from ksd_tf.errors import RunError, SettingsError
from ksd_tf.runs import checkpoints
from ksd_tf.runs.run import Run

# These determine which weights exist, so they must equal the parent's.
NETWORK_SETTINGS = ("architecture", "attention", "latent_size", "spectral_norm")
NOT_INHERITED = {"seed", "hold_out", "mirror", "augment", "fine_tune", "reconstruction_images"}


def inherit_settings(overrides: Values) -> Values:
    """Return `overrides` over the training settings of the run `overrides["fine_tune"]`.

    The resolution may be higher than the parent's, and the channels and classes may differ.
    """
    parent = Run.open(overrides["fine_tune"])
    if not checkpoints.paths(parent.checkpoints):
        raise RunError(f"{parent.directory} has no checkpoint to fine-tune.")
    excluded = set(NOT_INHERITED)
    if overrides.get("dataset", parent.settings.dataset) != parent.settings.dataset:
        excluded |= PreprocessingConfig.model_fields.keys() - {"resolution"}
    inherited = parent.settings.model_dump(include=TrainingConfig.model_fields.keys() - excluded)

    if overrides.get("loss", inherited["loss"]) != inherited["loss"]:
        old_loss, new_loss = (LOSSES[values["loss"]] for values in (inherited, overrides))
        architecture = ARCHITECTURES[inherited["architecture"]]
        for name in (old_loss.defaults | new_loss.defaults).keys() - architecture.defaults.keys():
            if name not in NETWORK_SETTINGS:
                inherited.pop(name, None)  # so that the new loss's default applies

    doubling_count = _count_doublings(parent, overrides.get("resolution", inherited["resolution"]))
    if inherited["architecture"] in ARCHITECTURES.builtin_names:
        # `width` is the outermost stage's, and each doubling adds a stage of half as many channels.
        inherited["width"] = max(inherited["width"] >> doubling_count, 1)

    for name in NETWORK_SETTINGS if doubling_count else (*NETWORK_SETTINGS, "width"):
        if overrides.get(name, inherited[name]) != inherited[name]:
            raise SettingsError(
                f"Fine-tuning keeps the networks of {parent.directory}, whose {name} is "
                f"{inherited[name]}, not {overrides[name]}."
            )
    inherited["reconstruction"] = 0.0  # its codes would not match the parent's latent space
    return inherited | overrides


def _count_doublings(parent: Run, resolution: int | str) -> int:
    """Return how many more upsampling stages `resolution` needs than the parent has."""
    parent_size, size = min(parent.image_spec[:2]), min(ImageSpec.from_resolution(resolution)[:2])
    if size.bit_length() < parent_size.bit_length():
        raise SettingsError(
            f"Fine-tuning cannot lower the resolution: it is {parent.settings.resolution} in "
            f"{parent.directory}; got {resolution}."
        )
    return size.bit_length() - parent_size.bit_length()
