"""The names that settings choose between."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

from ksd_tf.errors import SettingsError

ExportFormat = Literal["savedmodel", "onnx", "litert"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
SpectralNorm = Literal["operator", "kernel", "none"]


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" if a known name is close to `name`, and otherwise nothing."""
    close = get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require_known(kind: str, name: str, known: Iterable[str]) -> str:
    """Return `name` if it is in `known`, and raise `SettingsError` with a suggestion otherwise."""
    names = list(known)
    if name not in names:
        hint = format_suggestion(name, names) or f" Choose from {', '.join(names)}."
        raise SettingsError(f"Unknown {kind} {name!r}.{hint}")
    return name
