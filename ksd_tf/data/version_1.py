"""How data version 1 decoded and labeled image files. Stored runs depend on it, so it is frozen.

It reads the first page of a TIFF, composites alpha over white, maps 0 to 65535 to 8 bits, and takes
classes from any directories. It rejected inconsistent label files, so no stored run has one.
"""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from ksd_tf.data.color import convert_to_srgb
from ksd_tf.data.decode import EmptyFileError, open_image
from ksd_tf.data.labels import encode_text_labels
from ksd_tf.data.limits import MAX_TABLE_BYTES
from ksd_tf.data.listing import Entry
from ksd_tf.data.source_image import SourceImage

FILE_COLUMNS = ("filename", "file_name", "file name", "file", "image", "path")
LABEL_COLUMNS = ("label", "class")
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
HEADER_BYTES = 2**16


def decode_images(file: IO[bytes], draft_size: int | None = None) -> Iterator[SourceImage]:
    """Yield the file's first image. The arguments are those of `decode.decode_images`."""
    if not file.read(1):
        raise EmptyFileError
    file.seek(0)
    image = open_image(file)
    size = image.size
    if draft_size:
        image.draft(None, (draft_size, draft_size))
    ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        white, values = 1 if image.mode == "F" else 65535, np.asarray(image, np.float32)
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its gray levels are outside 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = convert_to_srgb(image, profile)
    if alpha is not None:
        image = Image.composite(image, Image.new(image.mode, image.size, "white"), alpha)
    yield SourceImage(image, size)


def find_labels(names: Sequence[str], entries: Sequence[Entry]) -> dict[str, Any]:
    """Return `ImageDataset` fields for the images `names`, among a dataset's `entries`."""
    labels_by_path = {
        os.path.normpath(name.replace("\\", "/")).casefold(): label
        for entry in entries
        if entry.name.lower().endswith((".csv", ".tsv"))
        for name, label in _read_table(entry)
    }
    if labels_by_path:
        labels = [_look_up_label(name, labels_by_path) for name in names]
        if all(labels):
            return encode_text_labels(labels) | {"label_origin": "its CSV files"}
        return {"label_error": "its CSV files do not list every image"}
    directories = [name.split("/")[:-1] for name in names]
    for depth in range(min(map(len, directories))):
        level = [parts[depth] for parts in directories]
        if len(set(level)) > 1 and not {name.lower() for name in level} <= SPLITS:
            return encode_text_labels(level) | {"label_origin": "directory names"}
    return {"label_error": "its images are not all in class directories"}


def _look_up_label(name: str, labels_by_path: dict[str, str]) -> str:
    parts = name.casefold().split("/")
    suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((labels_by_path[path] for path in suffixes if path in labels_by_path), "")


def _read_table(entry: Entry) -> Iterator[tuple[str, str]]:
    with entry.open() as file:
        start = file.read(HEADER_BYTES)
        for separator in ",;\t|":
            header = next(_iterate_rows(start, separator), [])
            columns = [cell.lower() for cell in header]
            name_index, label_index = (
                next((columns.index(name) for name in known if name in columns), None)
                for known in (FILE_COLUMNS, LABEL_COLUMNS)
            )
            if name_index is not None and label_index is not None:
                for cells in _iterate_rows(start + file.read(MAX_TABLE_BYTES), separator):
                    if cells != header and len(cells) > max(name_index, label_index):
                        yield cells[name_index], cells[label_index]
                return


def _iterate_rows(content: bytes, separator: str) -> Iterator[list[str]]:
    lines = io.StringIO(content.decode("utf-8-sig", "replace"), newline="")
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        cells = [unicodedata.normalize("NFC", cell.strip()) for cell in row]
        if any(cells) and not cells[0].lower().startswith("sep="):
            yield cells
