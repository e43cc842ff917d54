"""All settings of `train`: the one source of its flags, config keys and `run.json`."""

from ksd_tf.config.runtime import RuntimeConfig
from ksd_tf.config.training import TrainingConfig


class Settings(RuntimeConfig, TrainingConfig):
    """All the settings of `train`."""
