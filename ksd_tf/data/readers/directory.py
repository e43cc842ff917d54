"""A directory of image files, or of shards in a format that has its own reader."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.config.registry import resolve_callable
from ksd_tf.data.image_files import load_image_files
from ksd_tf.data.labels import format_names
from ksd_tf.data.listing import Entry, has_image_suffix, list_directory
from ksd_tf.data.readers import ReaderSpec, find_reader
from ksd_tf.errors import DataError

MAX_ILLUSTRATIONS = 3  # a dataset repository may hold a few images for its README


def read_directory(path: Path, config: LoadConfig) -> Any:
    """Read the directory `path`. The result is as for `register_reader`."""
    entries = list_directory(path)
    images = [entry for entry in entries if has_image_suffix(entry.name)]
    if config.data_version == 1 or len(images) > MAX_ILLUSTRATIONS:
        return load_image_files(path, entries, config)
    files_by_reader: dict[ReaderSpec, list[Entry]] = {}
    for entry in entries:
        if not has_image_suffix(entry.name) and (reader := find_reader(entry.name)):
            files_by_reader.setdefault(reader, []).append(entry)
    sizes = {r: _sum_sizes(files) for r, files in files_by_reader.items() if r.reads_shards}
    if sizes and max(sizes.values()) > 2 * _sum_sizes(images):
        return resolve_callable(max(sizes, key=sizes.__getitem__).read)(path, config)
    names = [entry.name for files in files_by_reader.values() for entry in files]
    if names and not images and len(entries) <= len(names) + MAX_ILLUSTRATIONS:
        raise DataError(
            f"{path} holds no image files. To read one of {format_names(names)}, give its path."
        )
    return load_image_files(path, entries, config)


def _sum_sizes(entries: Sequence[Entry]) -> int:
    return sum(os.path.getsize(entry.location) for entry in entries if entry.cache_key)
