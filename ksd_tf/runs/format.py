"""The version of everything that ksd-tf writes: runs, checkpoints, searches and exports."""

import json
from pathlib import Path
from typing import Any

from ksd_tf.errors import RunError

FORMAT_VERSION = 2


def require_readable(record: dict[str, Any], path: Path) -> None:
    """Raise `RunError` if `record`, read from `path`, has a newer format than this version."""
    if (version := record["format_version"]) > FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {version}, and this ksd-tf reads up to version "
            f"{FORMAT_VERSION}. Upgrade ksd-tf."
        )


def read_record(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file that has a readable `format_version`."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        require_readable(record, path)
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is corrupt: {error!r}") from None
    return record
