"""The cache directory, hashing and atomic writes."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from ksd_tf.errors import OutputError

TEMPORARY_SUFFIX = ".partial"
REPLACE_TIMEOUT_SECONDS = 1


def get_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of `KSD_TF_CACHE` or the user's cache."""
    directory = Path(os.environ.get("KSD_TF_CACHE") or user_cache_path("ksd-tf")) / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds users' images
    return directory


def compute_short_hash(value: object, length: int = 16) -> str:
    """Return `length` hexadecimal digits of the SHA-256 of `value` as canonical JSON."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_file(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_file(source: Path, destination: Path) -> None:
    """Rename `source`. Windows denies that while a reader has `destination` open, so retry."""
    deadline = time.monotonic() + REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            source.replace(destination)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically."""
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def require_writable(directory: Path) -> None:
    """Raise `OutputError` if `directory` cannot be created or written. Nothing is written."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise OutputError(f"Cannot write to {directory}: {existing} is not a directory.")
    if not os.access(existing, os.W_OK):
        raise OutputError(f"Cannot write to {directory}: {existing} is read-only.")
