"""Encoding of class labels. A label problem becomes `label_error`, and does not stop loading."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ksd_tf.config.preprocessing import SelectionConfig
from ksd_tf.errors import DataError

type LabelFields = dict[str, Any]  # keyword arguments of `ImageDataset`

NO_LABELS = "none"
# Normalized names of columns and arrays that hold classes, in order of preference.
LABEL_NAMES = (
    "label", "labels", "class", "classname", "classlabel", "labelname", "category", "target",
    "targets", "classid", "labelid", "cls",
)  # fmt: skip
MAX_NAMES_SHOWN = 8


class LabelError(DataError):
    """The labels cannot be used. The message is a clause that follows "in DATASET"."""


def read_labels(config: SelectionConfig, read: Callable[[], LabelFields]) -> LabelFields:
    """Return the result of `read`, or the `label_error` that it raises."""
    if config.label_source == NO_LABELS:
        return {"label_error": f"labels are not read, because label_source is {NO_LABELS}"}
    try:
        return read()
    except LabelError as error:
        return {"label_error": str(error).rstrip(".")}


def encode_labels(values: np.ndarray) -> LabelFields:
    """Return `labels` and `class_names` for (N,) class values, numbered in sorted order."""
    names, labels = np.unique(values, return_inverse=True)
    return {"labels": labels.astype(np.int32), "class_names": tuple(map(str, names))}


def encode_text_labels(values: Sequence[str]) -> LabelFields:
    """Like `encode_labels`, but names that are all plain integers are sorted numerically."""
    names = sorted(set(values))
    if all(re.fullmatch("0|[1-9][0-9]{0,16}", name) for name in names):
        names.sort(key=int)
    indices = {name: index for index, name in enumerate(names)}
    labels = np.array([indices[value] for value in values], np.int32)
    return {"labels": labels, "class_names": tuple(names)}


def normalize_integers(values: list[str]) -> list[str]:
    """Return `values` as plain integers if all are integers and some are written as 1.0 or 1e0."""
    try:
        numbers = {value: float(value) for value in set(values)}
    except ValueError:
        return values
    is_integral = all(number.is_integer() and abs(number) < 2**53 for number in numbers.values())
    if not is_integral or all(re.fullmatch("-?[0-9_]+", value) for value in numbers):
        return values  # such as zero-padded codes
    return [str(int(numbers[value])) for value in values]


def encode_label_array(
    values: np.ndarray, image_count: int, class_names: np.ndarray | None, description: str
) -> LabelFields:
    """Encode integers, strings or one-hot rows.

    Args:
        values: (N,), (N, 1) or one-hot (N, classes).
        image_count: The expected N.
        class_names: The names that integer values index, or None.
        description: Where `values` came from, such as "the array y_train".

    Raises:
        LabelError: If `values` does not give each image one class.
    """
    if values.shape == (1, image_count):
        values = values[0]
    if values.ndim not in (1, 2) or len(values) != image_count or values.dtype.kind not in "biufUS":
        raise LabelError(
            f"{description} is {values.dtype} of shape {values.shape}; expected {image_count} "
            "integers, strings or one-hot rows, one for each image"
        )
    if values.ndim == 2 and values.shape[1] != 1:
        is_numeric = values.dtype.kind in "biuf"
        if not (is_numeric and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise LabelError(f"{description} has rows of {values.shape[1]} that are not one-hot")
        values = values.argmax(axis=1)
    values = _decode_strings(values.reshape(-1))
    if values.dtype.kind == "f":
        if not (np.abs(values) < 2**53).all() or (values % 1).any():
            raise LabelError(f"{description} has missing or fractional values; expected classes")
        values = values.astype(np.int64)
    if class_names is None or values.dtype.kind == "U":
        return encode_labels(values) | {"label_origin": description}
    if class_names.ndim != 1 or values.min() < 0 or values.max() >= len(class_names):
        raise LabelError(
            f"{description} runs from {values.min()} to {values.max()}; expected it to index the "
            f"{class_names.size} class names"
        )
    names = tuple(_decode_strings(class_names).astype(str).tolist())
    return {"labels": values.astype(np.int32), "class_names": names, "label_origin": description}


def require_one_spelling(labels: Iterable[str], description: str) -> None:
    """Reject 'Dog' beside 'dog.', which is probably a typo. Single letters may differ in case."""
    spellings: dict[str, str] = {}
    for label in sorted({label for label in labels if len(label) > 1}):
        normalized = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (other := spellings.setdefault(normalized, label)) != label:
            raise LabelError(
                f"{description} has {other!r} and {label!r}, which look like one class. "
                "Spell it one way"
            )


def normalize_column_name(name: str) -> str:
    """Return `name` without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_column(columns: Sequence[str], names: Iterable[str]) -> str | None:
    """Return the column that has the first possible of `names`, exactly or once normalized."""
    by_name = {normalize_column_name(column): column for column in reversed(columns)}
    for name in names:
        if column := name if name in columns else by_name.get(normalize_column_name(name)):
            return column
    return None


def format_names(names: Iterable[str]) -> str:
    """Return a short, comma-separated list for a message."""
    distinct = list(dict.fromkeys(names))
    omitted = len(distinct) - MAX_NAMES_SHOWN
    shown = ", ".join(name[:60] for name in distinct[:MAX_NAMES_SHOWN])
    return shown + (f" and {omitted:,} more" if omitted > 0 else "") or "none"


def _decode_strings(values: np.ndarray) -> np.ndarray:
    return np.strings.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
