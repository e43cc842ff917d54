"""Labels of image files: from tables, from sidecar files, or from directory names."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from ksd_tf.config.preprocessing import SelectionConfig
from ksd_tf.data import splits
from ksd_tf.data.file_layout import SPLIT_COLUMNS, FileLayout, match_path
from ksd_tf.data.labels import (
    LABEL_NAMES,
    LabelError,
    LabelFields,
    encode_text_labels,
    find_column,
    format_names,
    normalize_column_name,
    normalize_integers,
    require_one_spelling,
)
from ksd_tf.data.listing import Entry, has_image_suffix
from ksd_tf.data.path_index import PathIndex
from ksd_tf.data.tables import FILE_COLUMNS, Table, format_cell

DIRECTORIES = re.compile(r"directories(?::([1-9][0-9]?))?")
SHARD_NAME = re.compile(
    r"(part|shard|batch|chunk|fold|images)[-_ ]?\d+|(.*[-_])?\d+\.t(ar(\.\w+)?|[gbx]z2?)", re.I
)
STYLEGAN_NAME = re.compile(r"(.*/)?\d{5}/img\d{8}\.\w+")
CONTAINER_NAMES = {"images", "imgs", "masks", "annotations", "labels", "thumbnails"}
# Columns that describe an image without being its class.
DESCRIPTIVE_COLUMNS = {
    *FILE_COLUMNS, *SPLIT_COLUMNS, "", "text", "caption", "prompt", "description", "title", "url",
    "license", "author", "source", "date", "width", "height", "size", "md5", "sha256", "index",
}  # fmt: skip
MAX_SIDECAR_BYTES = 2**20


def find_file_labels(
    names: Sequence[str], layout: FileLayout, config: SelectionConfig
) -> LabelFields:
    """Return the labels of the image files `names`.

    Raises:
        LabelError: If there are none, or they are ambiguous or inconsistent.
    """
    source, column = config.label_source, config.label_column
    if source and (match := DIRECTORIES.fullmatch(source)):
        return _read_directory_labels(names, layout, int(match[1] or 0), is_requested=True)
    tables = [
        table
        for table in layout.tables
        if (match_path(table.name, source) if source else "submission" not in table.stem.lower())
    ]
    for name, error in layout.table_errors.items():
        if not source or match_path(name, source):
            raise LabelError(error if source else f"{error}. Or choose with --label-source")
    if source and not tables:
        raise LabelError(
            f"no label file matches --label-source {source!r}. The choices are "
            f"{format_names(['directories', 'none', *(table.name for table in layout.tables)])}"
        )
    if unlabeled := next((table for table in tables if table.declares_no_labels), None):
        raise LabelError(f"{unlabeled.name} states that there are no labels")

    index = PathIndex(names)
    tables = [table for table in tables if source or _lists_images(table, index)]
    columns = [find_column(table.columns, [column] if column else LABEL_NAMES) for table in tables]
    labeled = [(table, name) for table, name in zip(tables, columns, strict=True) if name]
    if labeled:
        return _read_table_labels(names, index, labeled)
    if not source and (fields := _read_sidecar_labels(names, layout.entries, column)):
        return fields
    for table in tables:
        choices = [c for c in table.columns if normalize_column_name(c) not in DESCRIPTIVE_COLUMNS]
        choices = [name for name in choices if name != table.file_column]
        if choices or column or source:
            raise LabelError(
                f"{table.name} has no column {column or 'label'!r}. Choose --label-column from "
                f"{format_names(choices or table.columns)}, or use --label-source directories"
            )
    if column:
        raise LabelError(f"no label file has the column {column!r}")
    return _read_directory_labels(names, layout, 0, is_requested=False)


def _lists_images(table: Table, index: PathIndex) -> bool:
    """Return False for a table of something else, such as `id,name` for each class."""
    paths = (path for _, path, _ in table.iterate_column(table.file_column))
    return any(has_image_suffix(p) or index.find_image(table, p) is not None for p in paths)


def _read_table_labels(
    names: Sequence[str], index: PathIndex, tables: Sequence[tuple[Table, str]]
) -> LabelFields:
    labels = [""] * len(names)
    used_names: list[str] = []
    for table, column in tables:
        for line, path, label in table.iterate_column(column):
            if (image := index.find_image(table, path)) is None:
                continue
            if not label or "\n" in label:
                raise LabelError(f"{table.name}, row {line}, does not give {path} one label")
            if not label.isascii() and re.search("[\udc80-\udcff]", label):
                raise LabelError(f"{table.name} is not UTF-8 text. Save it as UTF-8")
            if labels[image] not in ("", label):
                raise LabelError(
                    f"{table.name} gives {path} two labels, {labels[image]} and {label}. "
                    "A conditional run needs one class for each image"
                )
            labels[image] = label
            if table.name not in used_names[-1:]:
                used_names.append(table.name)
    table_names = format_names(used_names or (table.name for table, _ in tables))
    if missing_count := labels.count(""):
        raise LabelError(
            f"{table_names} has no row for {missing_count:,} images, such as "
            f"{names[labels.index('')]}. Add them, or choose with --label-source"
        )
    labels = normalize_integers(labels)
    require_one_spelling(labels, table_names)
    table, column = tables[0]
    fields = encode_text_labels(labels)
    attribute_names = {"-1": f"not_{column}", "1": column}
    if "attr" in table.stem.lower() and set(fields["class_names"]) <= attribute_names.keys():
        fields["class_names"] = tuple(attribute_names[name] for name in fields["class_names"])
    return fields | {"label_origin": f"the column {column} of {table_names}"}


def _read_sidecar_labels(
    names: Sequence[str], entries: Sequence[Entry], column: str | None
) -> LabelFields | None:
    """Read WebDataset's labels: `KEY.cls`, or a field of `KEY.json`, beside `KEY.jpg`."""
    suffixes = (".json", f".{column}") if column else (".cls", ".json")
    sidecars = {entry.name: entry for entry in entries if entry.name.endswith(suffixes)}

    def find_sidecar(name: str, suffix: str) -> Entry | None:
        directory, separator, file_name = name.rpartition("/")
        keys = (posixpath.splitext(name)[0], directory + separator + file_name.partition(".")[0])
        return sidecars.get(keys[0] + suffix) or sidecars.get(keys[1] + suffix)

    def read_label(name: str, suffix: str) -> str:
        if not (entry := find_sidecar(name, suffix)):
            return ""
        try:
            with entry.open() as file:
                text = file.read(MAX_SIDECAR_BYTES).decode("utf-8-sig")
            if suffix != ".json":
                return format_cell(text.strip())
            record = json.loads(text)
        except (OSError, ValueError, RecursionError) as error:
            raise LabelError(f"{entry.name} cannot be read: {error}") from None
        keys = list(record) if isinstance(record, dict) else []
        key = find_column(keys, [column] if column else LABEL_NAMES)
        return format_cell(record[key]) if key else ""

    for suffix in suffixes:
        if read_label(names[0], suffix):
            labels = [read_label(name, suffix) for name in names]
            for name, label in zip(names, labels, strict=True):
                if not label or "\n" in label:
                    raise LabelError(f"{name} has no {suffix} file with one label")
            return encode_text_labels(labels) | {"label_origin": f"each image's {suffix} file"}
    return None


def _read_directory_labels(
    names: Sequence[str], layout: FileLayout, level: int, *, is_requested: bool
) -> LabelFields:
    """Use the directories at `level` (from 1), or if 0 the first level that looks like classes."""
    directories = [name.rpartition("/")[0] for name in names]
    paths = {path: _remove_split_directories(path, layout) for path in set(directories)}
    depth = min(map(len, paths.values()))
    levels = [sorted({parts[index] for parts in paths.values()}) for index in range(depth)]
    if not level:
        varying = [number for number, classes in enumerate(levels, 1) if len(classes) > 1]
        plausible = [n for n in varying if not all(map(SHARD_NAME.fullmatch, levels[n - 1]))]
        if not varying:
            raise LabelError(
                "the images are not all in class directories, and no file lists labels"
            )
        level = (plausible or varying)[0]
        if not is_requested:
            _require_classes(names, list(paths.values()), levels, level, plausible)
    if level > depth:
        raise LabelError(f"not every image has a directory at level {level}")
    classes = {path: splits.SHARD_SUFFIX.sub("", parts[level - 1]) for path, parts in paths.items()}
    origin = "directory names" + (f" at level {level}" if depth > 1 else "")
    return encode_text_labels([classes[path] for path in directories]) | {"label_origin": origin}


def _remove_split_directories(directory: str, layout: FileLayout) -> list[str]:
    """Return the names in `directory`. Of a split such as `trainA`, only the qualifier stays."""
    parts, path = [], ""
    for name in directory.split("/") if directory else []:
        path = f"{path}/{name}".lstrip("/")
        split = layout.split_directories.get(path)
        if not split or split.qualifier:
            parts.append(split.qualifier if split else name)
    return parts


def _require_classes(
    names: Sequence[str],
    paths: Sequence[list[str]],
    levels: Sequence[list[str]],
    level: int,
    plausible_levels: Sequence[int],
) -> None:
    """Raise `LabelError` unless the directories at `level` are unambiguously classes."""
    classes = levels[level - 1]
    if all(map(STYLEGAN_NAME.fullmatch, names)):
        raise LabelError("the directories are StyleGAN's shards, and no dataset.json lists labels")
    is_numbered = all(re.fullmatch(r"\d{5,}", name) for name in classes) and classes[0][0] == "0"
    has_split = any(
        splits.SPLIT_BY_WORD.get(name.lower()) in ("test", "validation") for name in classes
    )
    has_container = any(name.lower() in CONTAINER_NAMES for name in classes)
    if not plausible_levels or is_numbered or has_split or has_container:
        raise LabelError(
            f"the directories {format_names(classes)} may be shards or parts, not classes. If they "
            "are classes, use --label-source directories"
        )
    for inner_level in plausible_levels[1:]:
        parents = defaultdict(set)
        for parts in paths:
            parents[parts[inner_level - 1]].add(parts[level - 1])
        shared = [name for name, outer in parents.items() if len(outer) > 1]
        if len(set(shared) - CONTAINER_NAMES) > 1:
            raise LabelError(
                f"the classes are ambiguous. Use --label-source directories:{level} for "
                f"{format_names(classes)}, or --label-source directories:{inner_level} for "
                f"{format_names(levels[inner_level - 1])}"
            )
