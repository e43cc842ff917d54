"""A table of named extensions, with lazy imports so that lookups do not load TensorFlow."""

import re
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from ksd_tf.config.names import require_known
from ksd_tf.errors import SettingsError, UnknownNameError

type LazyCallable = Callable[..., Any] | str  # a callable, or its "module:attribute" name
VALID_NAME = re.compile(r"\w[\w-]*")  # names become part of directory names


class Registry[T](dict[str, T]):
    """Maps names to specs. Looking up an unknown name raises `SettingsError`.

    Args:
        kind: What an entry is called in error messages, such as "loss".
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.builtin_names: set[str] = set()

    def register(self, name: str, spec: T) -> None:
        """Add `spec`. A user's entry may be registered again, as a notebook does."""
        if not VALID_NAME.fullmatch(name):
            raise SettingsError(
                f"A {self.kind} name may contain only letters, digits, _ and -; got {name!r}."
            )
        if name in self.builtin_names:
            raise SettingsError(f"{name!r} is a built-in {self.kind}. Choose another name.")
        self[name] = spec

    def mark_builtin(self) -> None:
        """Protect the current entries from replacement: stored runs depend on them."""
        self.builtin_names |= self.keys()

    def require_name(self, name: str) -> str:
        """Return `name` if it is registered, and raise `SettingsError` otherwise."""
        try:
            return require_known(self.kind, name, self)
        except SettingsError as error:
            raise UnknownNameError(f"{error} If a plugin registers it, add --plugin.") from None

    def __missing__(self, name: str) -> T:
        return self[self.require_name(name)]


def resolve_callable(target: LazyCallable) -> Callable[..., Any]:
    """Return `target`, after importing it if it is a "module:attribute" name."""
    return resolve_name(target) if isinstance(target, str) else target
