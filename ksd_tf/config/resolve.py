"""Merge flags, a config file and the defaults into settings.

Precedence, highest first: flags, the config file, the architecture's defaults, the loss's
defaults, the preset, and the rules of `automatic.py`.
"""

import re
from pathlib import Path

from ruamel.yaml.error import YAMLError

from ksd_tf.config.automatic import RunContext, select_automatic_settings, select_preset
from ksd_tf.config.defaults import PRESETS, Values, parse_yaml
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.config.settings import Settings
from ksd_tf.config.training import TrainingConfig
from ksd_tf.errors import SettingsError
from ksd_tf.files import compute_short_hash

BUDGET = ("steps", "max_minutes")
MAX_CONFIG_BYTES = 100_000


def read_config(path: Path) -> Values:
    """Return the values of a YAML config file, with normalized keys, not yet validated."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise SettingsError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes: too large for a config.")
    try:
        content = parse_yaml(path.read_bytes())
    except (YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).split("To suppress")[0].split())
        raise SettingsError(f"{path} is not valid YAML: {reason}") from None
    if not isinstance(content, dict):
        raise SettingsError(f"{path} must hold `setting: value` lines.")
    values: Values = {}
    for key, value in content.items():
        name = str(key).strip().lower().replace("-", "_")
        if name in values:
            raise SettingsError(f"{path} sets {name} twice.")
        if value is None:
            raise SettingsError(f"{path}: {key} has no value. Add one, or remove the line.")
        if name in ("plugin", "plugins"):
            raise SettingsError(f"{path}: a config file cannot import code. Pass --plugin instead.")
        values[name] = value
    return values


def merge_overrides(flags: Values, config: str | Path | None = None) -> Values:
    """Return `flags` over the config file's values, not yet validated. None means unset."""
    config_values = read_config(Path(config).expanduser()) if config else {}
    return overlay(config_values, {name: v for name, v in flags.items() if v is not None})


def validate_overrides(values: Values) -> Values:
    """Return the same settings, each validated on its own and converted to its type."""
    return Settings.from_dict(values).model_dump(exclude_unset=True)


def overlay(lower: Values, upper: Values) -> Values:
    """Return `upper` over `lower`. Either budget replaces both, so `steps` ignores the clock."""
    if upper.keys() & BUDGET:
        lower = {name: value for name, value in lower.items() if name not in BUDGET}
    return lower | upper


def merge_defaults(overrides: Values, context: RunContext | None = None) -> Values:
    """Return `overrides` over every layer of defaults, not yet validated.

    Args:
        overrides: The result of `validate_overrides`.
        context: The data and the devices. Without it, the automatic choices are left out.
    """
    preset = overrides.get("preset") or (context and select_preset(overrides, context))
    values = PRESETS[preset] | {"preset": preset} if preset else {}
    for name, registry in (("loss", LOSSES), ("architecture", ARCHITECTURES)):
        selected = (values | overrides).get(name, Settings.model_fields[name].default)
        values = overlay(values, registry[selected].defaults)
    values = overlay(values, overrides)
    return values | select_automatic_settings(values, context) if context else values


def validate_settings(values: Values) -> Settings:
    """Return `values` as settings, after checking each one and the constraints between them."""
    settings = Settings.from_dict(values)
    settings.check_bounds()
    return settings


def resolve_static_settings(overrides: Values) -> Settings:
    """Return what is known without the data or the devices, to locate both and to fail early."""
    settings = validate_settings(merge_defaults(overrides))
    if "batch_size" in overrides:
        check_batch_divisibility(settings.batch_size, settings.replicas or 1)
    return settings


def check_batch_divisibility(batch_size: int, replicas: int) -> None:
    """Raise `SettingsError` unless the global batch splits into equal shards."""
    if batch_size % replicas:
        raise SettingsError(
            f"batch_size must be a multiple of the {replicas} replicas; got {batch_size}."
        )


def select_training_settings(values: Values) -> Values:
    """Return the entries of `values` that define a run, and so cannot change when it resumes."""
    return {name: value for name, value in values.items() if name in TrainingConfig.model_fields}


def require_same(stored: Values, requested: Values, description: str) -> None:
    """Raise `SettingsError`, naming each difference, unless `stored` includes `requested`."""
    differences = [
        f"{name} is {stored.get(name)!r} there and {value!r} here"
        for name, value in requested.items()
        if stored.get(name) != value
    ]
    if differences:
        raise SettingsError(
            f"Cannot resume {description} with other settings: {'; '.join(differences)}. "
            "Use the same settings, or another --out."
        )


def get_default_directory(overrides: Values, dataset_name: str, kind: str | None = None) -> Path:
    """Return the directory of a command without `out`, which the same command finds again.

    Every name and value that is hashed here, and the fallback label, is part of the stored format.

    Args:
        overrides: The user's settings. Runtime settings are ignored; other keys are hashed too.
        dataset_name: `DatasetSource.name`.
        kind: "tune" or "compare" for a study. Default: the loss's name.
    """
    training = select_training_settings(overrides)
    loss = training.get("loss", Settings.model_fields["loss"].default)
    label = re.sub(r"[^\w.-]+", "_", Path(dataset_name).stem)[:48].strip("._-") or "pictures"
    options = {name: v for name, v in overrides.items() if name not in Settings.model_fields}
    identity = training | {"dataset": dataset_name, "loss": loss} | options
    return Path("runs") / f"{label}-{kind or loss}-{compute_short_hash(identity, 8)}"
