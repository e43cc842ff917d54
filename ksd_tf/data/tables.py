"""Files that list a dataset's images: CSV, JSON Lines, Parquet, StyleGAN's and CelebA's lists."""

import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from ksd_tf.data import limits
from ksd_tf.data.labels import LABEL_NAMES, LabelError, find_column, normalize_column_name
from ksd_tf.data.listing import Entry, has_image_suffix
from ksd_tf.data.splits import parse_split_name

type Row = tuple[int, Sequence[str]]  # the line or record number, and one cell for each column

FILE_COLUMNS = (
    "filename", "file", "image", "path", "filepath", "imagepath", "imagename", "imagefile",
    "imageid", "img", "imgname", "imgpath", "fname", "id", "name",
)  # fmt: skip
SEPARATORS = ",;\t|"
HEADER_BYTES, MAX_TITLE_ROWS = 2**16, 20
CELEBA_SPLITS = {"0": "train", "1": "validation", "2": "test"}
TEXT_LIST_WORDS = ("label", "annotation", "identity", "list_attr", "list_eval")


@dataclass(frozen=True)
class Table:
    """A file with a row for each image. Rows are read on demand.

    Attributes:
        name: The file's path in the dataset.
        columns: Column names. Without a header, "filename" and then "label", or "2", "3" and so on.
        file_column: The column of image paths.
        iterate_rows: Raises `LabelError` at a malformed row.
        declares_no_labels: Whether the file states that the images have no classes.
    """

    name: str
    columns: Sequence[str]
    file_column: str
    iterate_rows: Callable[[], Iterator[Row]]
    declares_no_labels: bool = False

    @property
    def directory(self) -> str:
        return posixpath.dirname(self.name)

    @property
    def stem(self) -> str:
        return posixpath.splitext(posixpath.basename(self.name))[0]

    def iterate_column(self, column: str) -> Iterator[tuple[int, str, str]]:
        """Yield (line number, image path, cell of `column`)."""
        file_index, index = self.columns.index(self.file_column), self.columns.index(column)
        return ((line, cells[file_index], cells[index]) for line, cells in self.iterate_rows())


def open_table(entry: Entry, *, is_requested: bool = False) -> Table | None:
    """Read the header of `entry`. Return None if it does not list images.

    Args:
        entry: Any file of the dataset.
        is_requested: Whether the user named it, so that its name need not suggest a list.

    Raises:
        LabelError: If it seems to be a table, and cannot be read.
    """
    stem, suffix = posixpath.splitext(posixpath.basename(entry.name).lower())
    try:
        if suffix in (".csv", ".tsv"):
            return _open_csv(entry)
        if suffix == ".jsonl":
            return _open_json_lines(entry)
        if suffix == ".parquet":
            return _open_parquet(entry)
        if suffix == ".json" and (stem == "dataset" or is_requested):
            return _open_stylegan_json(entry)
        if suffix == ".txt" and (is_requested or _is_list_name(stem)):
            return _open_text_list(entry)
    except LabelError:
        raise
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise LabelError(f"{entry.name} cannot be read: {error}") from None
    return None


def format_cell(value: Any) -> str:
    """Return a JSON or Parquet value as a label or path."""
    if isinstance(value, dict) and "path" in value:  # a Hugging Face image
        value = value["path"]
    if isinstance(value, list):
        is_one_hot = len(value) > 1 and value.count(1) == 1 and value.count(0) == len(value) - 1
        value = value.index(1) if is_one_hot else value[0] if len(value) == 1 else "\n"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else _normalize_cell(str(value))


def _is_list_name(stem: str) -> bool:
    split = parse_split_name(stem)
    is_split_list = split is not None and split.qualifier in ("", "list", "files")
    return is_split_list or any(word in stem for word in TEXT_LIST_WORDS)


def _read_text(entry: Entry, *, is_header: bool = False) -> str:
    """Decode a file or its start. Invalid bytes stay as surrogates, to spoil only their cell."""
    with entry.open() as file:
        content = file.read(HEADER_BYTES if is_header else limits.MAX_TABLE_BYTES + 1)
    if len(content) > limits.MAX_TABLE_BYTES:
        raise LabelError(f"{entry.name} is over the limit of 1 GB for a label file")
    if b"\0" in content:
        raise LabelError(f"{entry.name} is not UTF-8 text. Save it as UTF-8")
    return content.decode("utf-8-sig", "surrogateescape")


def _normalize_cell(cell: str) -> str:
    if cell.isascii():
        return cell.strip() if cell != "\n" else cell
    return unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b")


def _create_default_columns(count: int) -> list[str]:
    """Name the columns of a file without a header. Of more than two, none is surely the label."""
    return ["filename", *(["label"] if count == 2 else map(str, range(2, count + 1)))]


def _open_csv(entry: Entry) -> Table | None:
    text, tables = _read_text(entry, is_header=True), []
    for separator in SEPARATORS:
        rows = list(islice(_parse_csv(text, separator), MAX_TITLE_ROWS + 1))
        if header := _find_csv_header([cells for _, cells in rows]):
            skipped_count, columns, file_column = header
            iterate_rows = partial(_iterate_csv_rows, entry, separator, skipped_count, columns)
            tables.append(Table(entry.name, columns, file_column, iterate_rows))
    return max(tables, key=lambda table: len(table.columns), default=None)


def _find_csv_header(rows: list[list[str]]) -> tuple[int, list[str], str] | None:
    """Return the number of rows before the data, the columns, and the column of paths."""
    header = None
    for index, cells in enumerate(rows):
        path_index = next((i for i, cell in enumerate(cells) if has_image_suffix(cell)), None)
        if path_index is not None and (len(cells) > 1 or len(rows[-1]) == 1):
            columns = header[1] if header else rows[index - 1] if index else []
            if path_index < len(columns) and (header or sum(map(bool, columns)) > 1):
                return header[0] if header else index, columns, columns[path_index]
            return (
                (index, _create_default_columns(len(cells)), "filename") if not path_index else None
            )
        if file_column := find_column(cells, FILE_COLUMNS):
            has_labels = header and find_column(header[1], LABEL_NAMES)
            header = header if has_labels else (index + 1, cells, file_column)
    return header  # its paths have no suffix


def _parse_csv(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield line numbers and trimmed cells, without empty rows and Excel's `sep=` line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = list(map(_normalize_cell, row))
        if any(cells) and not cells[0].lower().startswith("sep="):
            yield reader.line_num, cells


def _iterate_csv_rows(
    entry: Entry, separator: str, skipped_count: int, columns: list[str]
) -> Iterator[Row]:
    try:
        for line, cells in islice(_parse_csv(_read_text(entry), separator), skipped_count, None):
            if any(cells[len(columns) :]):
                raise LabelError(f"{entry.name}, line {line}, has more cells than the header")
            if cells != columns:  # concatenated files repeat the header
                yield line, cells + [""] * (len(columns) - len(cells))
    except csv.Error as error:
        raise LabelError(f"{entry.name} is not valid CSV: {error}") from None


def _open_json_lines(entry: Entry) -> Table | None:
    def iterate_records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(io.StringIO(_read_text(entry), newline=None), 1):
            try:
                record = json.loads(text) if text.strip() else {}
            except ValueError, RecursionError:
                record = None
            if not isinstance(record, dict):
                raise LabelError(f"{entry.name}, line {line}, is not a JSON object")
            if record:
                yield line, {key.strip(): value for key, value in record.items()}

    first_records = islice(iterate_records(), MAX_TITLE_ROWS)
    columns = list(dict.fromkeys(key for _, record in first_records for key in record))

    def iterate_rows() -> Iterator[Row]:
        for line, record in iterate_records():
            yield line, [format_cell(record.get(column)) for column in columns]

    file_column = find_column(columns, FILE_COLUMNS)
    return Table(entry.name, columns, file_column, iterate_rows) if file_column else None


def _open_parquet(entry: Entry) -> Table | None:
    import pyarrow
    import pyarrow.parquet

    with entry.open() as file:
        metadata = pyarrow.parquet.read_metadata(file)
    columns = metadata.schema.to_arrow_schema().names
    byte_count = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    if max(byte_count, metadata.num_rows * len(columns)) > limits.MAX_TABLE_BYTES:
        raise LabelError(f"{entry.name} is over the limit of 1 GB for a label file")

    def iterate_rows() -> Iterator[Row]:
        try:
            with entry.open() as file:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
                records = (record for batch in batches for record in batch.to_pylist())
                for number, record in enumerate(records, 1):
                    yield number, list(map(format_cell, record.values()))
        except (OSError, pyarrow.ArrowException) as error:
            raise LabelError(f"{entry.name} is corrupt: {error}") from None

    file_column = find_column(columns, FILE_COLUMNS)
    return Table(entry.name, columns, file_column, iterate_rows) if file_column else None


def _open_stylegan_json(entry: Entry) -> Table | None:
    content = json.loads(_read_text(entry))
    if not isinstance(content, dict) or "labels" not in content:
        return None
    labels = content["labels"] or []
    pairs = list(map(list, labels.items())) if isinstance(labels, dict) else labels
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise LabelError(f'{entry.name} has "labels" that are not [file name, class] pairs')

    def iterate_rows() -> Iterator[Row]:
        return ((number, list(map(format_cell, pair))) for number, pair in enumerate(pairs, 1))

    columns = _create_default_columns(2)
    return Table(entry.name, columns, columns[0], iterate_rows, declares_no_labels=not pairs)


def _open_text_list(entry: Entry) -> Table | None:
    """Open whitespace-separated rows, which in CelebA's lists follow a count and a header."""

    def split_lines(text: str) -> Iterator[tuple[int, list[str]]]:
        for line, row in enumerate(io.StringIO(text, newline=None), 1):
            if cells := row.strip().split("\t") if "\t" in row else row.split():
                yield line, list(map(_normalize_cell, cells))

    rows = [cells for _, cells in islice(split_lines(_read_text(entry, is_header=True)), 3)]
    if not rows:
        return None
    has_header = (
        len(rows) == 3 and len(rows[0]) == 1 and rows[0][0].isdecimal() and len(rows[2]) > 1
    )
    first_row = rows[2 if has_header else 0]
    is_partition = "partition" in normalize_column_name(posixpath.basename(entry.name))
    if len(first_row) > 1 and not has_image_suffix(first_row[0]):
        return None
    columns = ["filename", "split"] if is_partition else _create_default_columns(len(first_row))
    if has_header:
        columns = ["filename", *rows[1][1 - len(first_row) :]]

    def iterate_rows() -> Iterator[Row]:
        for line, cells in islice(split_lines(_read_text(entry)), 2 if has_header else 0, None):
            if len(cells) != len(columns):
                raise LabelError(
                    f"{entry.name}, line {line}, has {len(cells)} values; expected {len(columns)}"
                )
            yield line, cells

    return Table(entry.name, columns, columns[0], iterate_rows)
