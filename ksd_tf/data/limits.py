"""Limits on input size, which every reader checks before it decodes."""

import shutil
from pathlib import Path

from ksd_tf.errors import DataError

MAX_PIXELS = 300_000_000
MAX_MEMBER_BYTES = 2 * 10**9
MAX_TABLE_BYTES = 10**9
MAX_EXPANSION, FREE_EXPANSION_BYTES = 200, 4 * 10**9
BYTES_PER_ENTRY = 1000  # memory for one listed image, counted so that empty entries have a limit


def require_pixel_count(width: int, height: int) -> None:
    """Raise `DataError` if an image of this size is over the limit."""
    if width * height > MAX_PIXELS:
        raise DataError(describe_pixel_limit())


def describe_pixel_limit() -> str:
    return f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"


def require_bounded_expansion(name: object, expanded_bytes: int, stored_bytes: int) -> None:
    """Raise `DataError` if the file `name` decompresses to more than the limit."""
    if expanded_bytes > max(MAX_EXPANSION * stored_bytes, FREE_EXPANSION_BYTES):
        raise DataError(
            f"{name} expands to {expanded_bytes / 1e9:,.0f} GB or more. Past "
            f"{FREE_EXPANSION_BYTES / 1e9:.0f} GB, the limit is {MAX_EXPANSION} times its size."
        )


def require_member_size(archive: Path, name: str, byte_count: int) -> None:
    """Raise `DataError` if the member `name` of `archive` is over the limit."""
    if byte_count > MAX_MEMBER_BYTES:
        raise DataError(
            f"{archive}: {name} expands past the limit of {MAX_MEMBER_BYTES / 1e9:.0f} GB a file."
        )


def require_disk_space(directory: Path, byte_count: int) -> None:
    """Raise `DataError` if the cache directory `directory` cannot hold `byte_count` more bytes."""
    if byte_count > (free := shutil.disk_usage(directory).free):
        raise DataError(
            f"The decoded images need {byte_count / 1e9:,.1f} GB, and {directory} has "
            f"{free / 1e9:,.1f} GB free. Lower --resolution, or set KSD_TF_CACHE to a larger disk."
        )
