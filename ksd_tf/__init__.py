"""Image GANs with indirect adversarial losses. Names load on first use, TensorFlow with them."""

from importlib import import_module
from typing import Any

from ksd_tf.runtime.plugins import add_plugin_argument
from ksd_tf.runtime.process import enable_onednn

__version__ = "0.1.0"

enable_onednn()

_PACKAGES = ("errors", "losses", "networks")
_LAZY_IMPORTS = {
    "Explorer": "commands.explorer",
    "GAN": "training.gan",
    "audit": "commands.audit",
    "check_devices": "commands.check_devices",
    "compare": "commands.compare",
    "evaluate": "commands.evaluate",
    "explore_run": "explore.command",
    "export_run": "commands.export_run",
    "inspect_data": "commands.inspect_data",
    "load_plugin": "runtime.plugins",
    "load_run": "inference.trained_model",
    "project": "commands.project",
    "register_architecture": "config.extensions",
    "register_features": "config.features",
    "register_loss": "config.extensions",
    "register_reader": "data.readers",
    "sample": "commands.sample",
    "train": "commands.train",
    "tune": "commands.tune",
}
__all__ = [*_PACKAGES, *_LAZY_IMPORTS]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)
    if _LAZY_IMPORTS[name].startswith(("commands.", "explore.")) and not isinstance(value, type):
        value = add_plugin_argument(value)
        value.__module__ = __name__  # where pickle finds it, for a process pool
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
