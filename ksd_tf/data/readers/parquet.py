"""Parquet files of encoded images, as Hugging Face datasets are published."""

import json
import posixpath
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import limits, splits
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.image_files import decode_entries
from ksd_tf.data.labels import (
    LABEL_NAMES,
    LabelError,
    LabelFields,
    encode_label_array,
    find_column,
    format_names,
    read_labels,
)
from ksd_tf.data.listing import Entry, Spool, create_file_entry, list_directory, open_spool
from ksd_tf.errors import DataError

IMAGE_COLUMNS = ("image", "img", "images", "jpg", "png", "bytes")
BYTES_PER_BATCH = 2**23


class Shard:
    """One Parquet file. Its images are copied to `spool` when the first of them is opened."""

    def __init__(self, entry: Entry, spool: Spool) -> None:
        self.entry, self._path, self._spool = entry, Path(entry.location), spool
        self._lock, self._error = threading.Lock(), ""
        self._locations: np.ndarray | None = None
        with self._open() as file:
            self.schema, metadata = file.schema_arrow, file.metadata
        self.row_count = metadata.num_rows
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._byte_count = sum(group.total_byte_size for group in groups)
        self._require_expansion(self._byte_count + self.row_count * limits.BYTES_PER_ENTRY)

    def list_images(self, column: str) -> Iterator[Entry]:
        def open_image(row: int) -> IO[bytes]:
            with self._lock:
                if self._locations is None and not self._error:
                    try:
                        self._locations = np.array(list(self._spool_column(column)))
                    except DataError as error:
                        self._error = str(error)
            if self._locations is None:
                raise DataError(self._error)
            offset, size = self._locations[row].tolist()
            if not size:
                raise DataError("it has no image bytes, and paths or URLs are not followed")
            return self._spool.open((offset, size))

        name, cache_key = self.entry.name, self.entry.cache_key
        # The suffix makes a row that fails to decode a reported error.
        rows = range(self.row_count)
        return (Entry(f"{name}/{row}.png", cache_key, open_image, row) for row in rows)

    def read_column(self, column: str) -> np.ndarray:
        with self._open() as file:
            values = file.read([column])[0] if column in self.schema.names else None
        if values is None or values.null_count:
            raise LabelError(f"the column {column} of {self.entry.name} has missing values")
        try:
            return np.array(values.to_pylist())
        except ValueError:
            raise LabelError(f"the column {column} does not give each image one label") from None

    def get_class_names(self) -> dict[str, list[str]]:
        """Return the class names of each of Hugging Face's `ClassLabel` columns."""
        try:
            features = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            return {
                column: list(map(str, feature["names"]))
                for column, feature in features.items()
                if isinstance(feature, dict) and "names" in feature
            }
        except TypeError, KeyError, ValueError, AttributeError:
            return {}

    def _spool_column(self, column: str) -> Iterator[tuple[int, int]]:
        batch_size = min(max(BYTES_PER_BATCH * self.row_count // (self._byte_count + 1), 1), 256)
        byte_count = 0  # dictionary encoding expands beyond what the metadata states
        with self._open() as file:
            for batch in file.iter_batches(batch_size, columns=[column], use_threads=False):
                values = batch[0]
                if pyarrow.types.is_struct(values.type):
                    values = values.field("bytes")
                self._require_expansion(byte_count := byte_count + values.nbytes)
                yield from (self._spool.append(content or b"") for content in values.to_pylist())

    def _require_expansion(self, byte_count: int) -> None:
        limits.require_bounded_expansion(self._path, byte_count, self._path.stat().st_size)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            # These options stream a row group, which can be the whole file.
            options = {"buffer_size": 2**20, "pre_buffer": False}
            with pyarrow.parquet.ParquetFile(self._path, **options) as file:
                yield file
        except (OSError, pyarrow.ArrowException) as error:
            raise DataError(f"Cannot read {self._path} as Parquet: {error}") from None


def read_parquet(path: Path, config: LoadConfig) -> ImageDataset:
    """Read a Parquet file, or a directory of them whose names give the splits."""
    files = list_directory(path) if path.is_dir() else [create_file_entry(path)]
    with open_spool() as spool:
        shards = [Shard(file, spool) for file in files if file.name.lower().endswith(".parquet")]
        shards, selection = _select_shards(path, shards, config.split)
        column = _find_image_column(shards, config.image_key, path)
        entries = [entry for shard in shards for entry in shard.list_images(column)]

        def read_decoded_labels(names: Sequence[str]) -> LabelFields:
            fields = read_labels(config, lambda: _read_labels(shards, column, config))
            if "labels" in fields and len(names) < len(entries):
                decoded = set(names)
                fields["labels"] = fields["labels"][[entry.name in decoded for entry in entries]]
            return fields

        return decode_entries(path, entries, config, read_decoded_labels, selection)


def _select_shards(
    path: Path, shards: list[Shard], requested: str | None
) -> tuple[list[Shard], splits.SplitSelection]:
    split_paths = splits.find_split_directories(shard.entry.name for shard in shards)
    shard_splits = [splits.get_directory_split(shard.entry.name, split_paths) for shard in shards]
    counts: Counter[str] = Counter()
    for shard, split in zip(shards, shard_splits, strict=True):
        counts[split] += shard.row_count
    selection = splits.select_splits(counts, requested, path)
    parents = {posixpath.dirname(name) for name, s in split_paths.items() if s.split == "train"}
    if len(parents - split_paths.keys()) > 1:
        raise DataError(
            f"{path} holds several configurations of a dataset. Give the path of one of "
            f"{format_names(sorted(parents))}."
        )
    pairs = zip(shards, shard_splits, strict=True)
    return [shard for shard, split in pairs if split not in selection.unused], selection


def _find_image_column(shards: Sequence[Shard], requested: str | None, path: Path) -> str:
    def holds_bytes(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
        return "binary" in str(kind).partition("<")[0]

    schemas = [{f.name for f in shard.schema if holds_bytes(f.type)} for shard in shards]
    columns = sorted(set.intersection(*schemas))
    if not columns:
        raise DataError(
            f"{path} has no column of image bytes in every file; the first has "
            f"{format_names(shards[0].schema.names)}. Paths and URLs are not followed."
        )
    column = find_column(columns, [requested] if requested else IMAGE_COLUMNS)
    if not column and (requested or len(columns) > 1):
        raise DataError(f"Choose the images of {path} with --image-key: {format_names(columns)}.")
    return column or columns[0]


def _read_labels(shards: Sequence[Shard], image_column: str, config: LoadConfig) -> LabelFields:
    if config.label_source:
        raise LabelError("the labels are columns: use --label-column, not --label-source")
    class_names = shards[0].get_class_names()
    columns = [name for name in shards[0].schema.names if name != image_column]
    only_class_label = list(class_names) if len(class_names) == 1 else []
    requested = config.label_column
    column = find_column(columns, [requested] if requested else [*LABEL_NAMES, *only_class_label])
    if not column:
        choices = format_names(columns if requested else class_names or columns)
        advice = f". Choose --label-column from {choices}" if columns else ""
        raise LabelError(f"there is no column {requested or 'label'!r}{advice}")
    try:
        values = np.concat([shard.read_column(column) for shard in shards if shard.row_count])
    except LabelError:
        raise
    except (ValueError, TypeError) as error:
        raise LabelError(f"the column {column} cannot be read: {error}") from None
    names = np.array(class_names[column]) if column in class_names else None
    count = sum(shard.row_count for shard in shards)
    return encode_label_array(values, count, names, f"the column {column}")
