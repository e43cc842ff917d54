"""Import the user's code that registers losses, architectures, readers or feature extractors."""

import os
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from ksd_tf.errors import PluginError, UserError
from ksd_tf.files import compute_short_hash
from ksd_tf.runtime.process import load_tensorflow

_loaded_plugins: list[str] = []


def load_plugin(plugin: str | Path) -> None:
    """Import a plugin, once in a process, as `--plugin` does.

    Args:
        plugin: A `.py` file, or the name of a module that is installed or in the working directory.

    Raises:
        PluginError: If it does not exist, or raises an exception.
    """
    name, path = str(plugin), Path(plugin).expanduser()
    is_file = path.suffix == ".py"
    if not (path.is_file() if is_file else all(map(str.isidentifier, name.split(".")))):
        raise PluginError(f"The plugin {name} is not an existing .py file or a module's name.")
    load_tensorflow()  # a plugin usually imports Keras, which must see the process's set-up
    try:
        if is_file:
            _import_file(path.resolve())
        else:
            _extend_import_path(Path.cwd())
            import_module(name)
    except Exception as error:
        raise PluginError(f"Cannot import the plugin {name}: {_format_error(error)}") from error
    if name not in _loaded_plugins:
        _loaded_plugins.append(name)


def get_loaded_plugins() -> list[str]:
    """Return the plugins that this process has loaded, in order, as they were named."""
    return list(_loaded_plugins)


def add_plugin_argument[T](command: Callable[..., T]) -> Callable[..., T]:
    """Return `command` with the keyword `plugin`: one plugin, or a list, to load first."""

    @wraps(command)
    def run_command(*args: Any, plugin: Any = None, **kwargs: Any) -> T:
        for item in [plugin] if isinstance(plugin, str | os.PathLike) else plugin or ():
            load_plugin(os.fspath(item))
        return command(*args, **kwargs)

    return run_command


def _import_file(path: Path) -> None:
    module_name = f"ksd_tf_plugin_{compute_short_hash(str(path))}"  # its stem may be in use
    if module_name in sys.modules:
        return
    spec = spec_from_file_location(module_name, path)
    assert spec and spec.loader  # a .py file always has them
    _extend_import_path(path.parent)  # for its sibling modules, as for a script
    sys.modules[module_name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise


def _extend_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))  # last, so that it hides no installed package


def _format_error(error: Exception) -> str:
    """Return `error` in one line, with the top-level statement of the plugin that raised it."""
    message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    location = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return " ".join(message.split()) + location
