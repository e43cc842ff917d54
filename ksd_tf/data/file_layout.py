"""Selection of the files to decode: by the dataset's splits, and by `image_key`."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from ksd_tf.config.preprocessing import SelectionConfig
from ksd_tf.data import splits
from ksd_tf.data.labels import LabelError, find_column
from ksd_tf.data.listing import Entry, has_image_suffix
from ksd_tf.data.path_index import PathIndex
from ksd_tf.data.splits import UNASSIGNED, SplitName, SplitSelection
from ksd_tf.data.tables import CELEBA_SPLITS, Table, open_table
from ksd_tf.errors import DataError

log = logging.getLogger(__name__)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".json", ".txt")
# Not opened as images, because there can be one for each image.
NON_IMAGE_SUFFIXES = (*TABLE_SUFFIXES, ".cls", ".xml", ".npy", ".npz", ".mp4")
SPLIT_COLUMNS = ("split", "partition", "subset", "set", "dataset", "usage")


@dataclass(frozen=True)
class FileLayout:
    """What a dataset's file names and tables say about it.

    Attributes:
        entries: Every file.
        candidates: The files to decode.
        selection: The splits that those belong to.
        split_directories: The directories that are splits, by path.
        tables: The tables that may describe the selected splits.
        table_errors: Why each other file of that kind cannot be read, by name.
    """

    entries: Sequence[Entry]
    candidates: Sequence[Entry]
    selection: SplitSelection
    split_directories: dict[str, SplitName]
    tables: Sequence[Table]
    table_errors: dict[str, str]


def inspect_files(entries: Sequence[Entry], config: SelectionConfig, name: object) -> FileLayout:
    """Find the splits and tables among `entries`, and select files as `config` asks.

    Raises:
        DataError: If the selection is ambiguous or empty. `name` is the dataset's.
    """
    candidates = [entry for entry in entries if not entry.name.lower().endswith(NON_IMAGE_SUFFIXES)]
    if pattern := config.image_key:
        candidates = [e for e in candidates if match_path(e.name, pattern)]
        if not candidates:
            raise DataError(f"No file of {name} matches --image-key {pattern!r}.")
    names = [entry.name for entry in candidates if has_image_suffix(entry.name)]
    names = names or [entry.name for entry in candidates]
    tables, table_errors = _open_tables(entries, config)

    directories = [name.rpartition("/")[0] for name in names]
    split_directories = splits.find_split_directories(directories)
    by_directory = {d: splits.get_directory_split(d, split_directories) for d in set(directories)}
    image_splits = [by_directory[directory] for directory in directories]
    if len(set(image_splits) - {UNASSIGNED}) < 2:
        if UNASSIGNED in image_splits:  # a lone `train` directory is a class
            split_directories, image_splits = {}, [UNASSIGNED] * len(names)
        image_splits = (
            _read_table_splits(names, tables)
            or splits.get_file_name_splits(names)
            or splits.get_celeba_splits(names)
            or image_splits
        )
    selection = splits.select_splits(Counter(image_splits), config.split, name)

    def is_used(path: str) -> bool:
        split = splits.get_directory_split(posixpath.dirname(path), split_directories)
        return split == UNASSIGNED or split not in selection.unused

    def is_table_used(path: str) -> bool:
        split = splits.parse_split_name(posixpath.splitext(posixpath.basename(path))[0])
        return is_used(path) and not (split and split.split in selection.unused)

    if selection.unused:
        is_selected = {
            name: split in selection.selected
            for name, split in zip(names, image_splits, strict=True)
        }
        candidates = [
            entry
            for entry in candidates
            if (is_selected[entry.name] if entry.name in is_selected else is_used(entry.name))
        ]
        tables = [table for table in tables if is_table_used(table.name)]
        table_errors = {path: why for path, why in table_errors.items() if is_table_used(path)}
    return FileLayout(entries, candidates, selection, split_directories, tables, table_errors)


def match_path(path: str, pattern: str) -> bool:
    """Return whether the glob `pattern` matches `path`, or its end after a slash."""
    pattern = pattern.replace("\\", "/").removeprefix("./")
    is_literal_match = f"/{path}".endswith(f"/{pattern}")
    return is_literal_match or fnmatch(path, pattern) or fnmatch(path, f"*/{pattern}")


def _open_tables(
    entries: Sequence[Entry], config: SelectionConfig
) -> tuple[list[Table], dict[str, str]]:
    tables, errors = [], {}
    for entry in entries:
        if entry.name.lower().endswith(TABLE_SUFFIXES):
            is_requested = bool(config.label_source and match_path(entry.name, config.label_source))
            try:
                if table := open_table(entry, is_requested=is_requested):
                    tables.append(table)
            except LabelError as error:
                errors[entry.name] = str(error)
    return tables, errors


def _read_table_splits(names: Sequence[str], tables: Sequence[Table]) -> list[str] | None:
    """Return each image's split, from a split column or from files such as `train.csv`."""
    index, image_splits = PathIndex(names), [UNASSIGNED] * len(names)
    split_by_stem = splits.find_split_names(
        {table.stem for table in tables if splits.parse_split_name(table.stem)}
    )
    for table in tables:
        column = find_column(table.columns, SPLIT_COLUMNS)
        if not column and table.stem not in split_by_stem:
            continue
        standard_names = dict(CELEBA_SPLITS) if "partition" in table.stem.lower() else {}
        try:
            for _, path, value in table.iterate_column(column or table.file_column):
                value = value if column else table.stem
                if value not in standard_names:
                    parsed = splits.parse_split_name(value)
                    standard_names[value] = parsed.split if parsed else UNASSIGNED
                image = index.find_image(table, path)
                # An image that is listed twice, as in cross-validation, is not safe to train on.
                if image is not None and image_splits[image] in (UNASSIGNED, splits.TRAIN):
                    image_splits[image] = standard_names[value]
        except LabelError as error:
            log.warning(f"The splits of {table.name} are not used: {error}.")
            return None
    counts = Counter(image_splits)
    has_unlisted_test_images = counts[splits.TRAIN] >= counts[UNASSIGNED] > 0
    return (
        image_splits if len(counts.keys() - {UNASSIGNED}) > 1 or has_unlisted_test_images else None
    )
