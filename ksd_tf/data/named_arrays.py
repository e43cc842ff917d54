"""Selection of the images, labels and splits among the named arrays of a file."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import splits
from ksd_tf.data.array_images import Array, ImageArray, load_image_arrays
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.labels import (
    LABEL_NAMES,
    LabelError,
    LabelFields,
    encode_label_array,
    format_names,
    read_labels,
)
from ksd_tf.data.limits import MAX_TABLE_BYTES
from ksd_tf.errors import DataError

# Keys without their split, in order of preference.
IMAGE_KEYS = (
    "images",
    "image",
    "imgs",
    "img",
    "x",
    "arr0",
    "data",
    "samples",
    "inputs",
    "features",
)
LABEL_KEYS = (*LABEL_NAMES, "y", "arr1", "classes")
CLASS_NAME_KEYS = ("classnames", "labelnames", "listclasses", "targetnames", "classes")


def load_named_arrays(arrays: Mapping[str, Array], config: LoadConfig, name: str) -> ImageDataset:
    """Load the images and labels among `arrays`, which are the contents of the dataset `name`.

    Raises:
        DataError: If the choice of array, split, layout or range is ambiguous.
    """
    keys_by_split = _find_image_keys(arrays, config.image_key, name)
    counts = {split: arrays[key].shape[0] for split, key in keys_by_split.items()}
    selection = splits.select_splits(counts, config.split, name)
    keys = [keys_by_split[split] for split in selection.selected or keys_by_split]
    images = [
        ImageArray(arrays[key], config.array_layout, f"the array {key} of {name}") for key in keys
    ]
    counts_by_key = {key: array.count for key, array in zip(keys, images, strict=True)}
    labels = read_labels(config, partial(_read_labels, arrays, counts_by_key, config))
    config = config.update(split=selection.setting)
    return load_image_arrays(images, config, unused_splits=selection.unused, **labels)


def _parse_key(key: str) -> tuple[str, str]:
    """Return (split, stem): ("train", "x") for `x_train`, `trainX` or `train_set_x`."""
    words = splits.split_words(key)
    split = next((splits.SPLIT_BY_WORD[w] for w in words if w in splits.SPLIT_BY_WORD), None)
    stem = "".join(word for word in words if word not in splits.SPLIT_BY_WORD and word != "set")
    return split or splits.UNASSIGNED, stem


def _select_key(keys: Sequence[str], stems: Sequence[str]) -> list[str]:
    """Return the keys that have the first possible of `stems`, alone or within a group."""
    for parse in (_parse_key, lambda key: _parse_key(key.rpartition("/")[2])):
        parsed = {key: parse(key)[1] for key in keys}
        for stem in stems:
            if matches := [key for key in keys if parsed[key] == stem]:
                return matches
    return []


def _find_image_keys(
    arrays: Mapping[str, Array], requested: str | None, name: str
) -> dict[str, str]:
    """Return the key of the images of each split."""
    listing = format_names(f"{key} {array.shape}" for key, array in arrays.items())
    if requested and (key := requested.lstrip("/")) in arrays:
        return {_parse_key(key)[0]: key}
    candidates = [key for key, array in arrays.items() if len(array.shape) in (3, 4)]
    keys = _select_key(candidates, [_parse_key(requested)[1]] if requested else IMAGE_KEYS)
    if requested and not keys:
        raise DataError(f"{name} has no image array {requested!r}. It has: {listing}.")
    if not candidates:  # let a misshapen array of the usual name explain itself
        keys = [key for key in _select_key(list(arrays), IMAGE_KEYS) if arrays[key].shape]
        if not keys:
            raise DataError(f"{name} has no array of 3 or 4 dimensions. It has: {listing}.")
    is_one_stem = len({_parse_key(key)[1] for key in candidates}) == 1
    keys = keys or (candidates if is_one_stem else [])
    keys_by_split = {_parse_key(key)[0]: key for key in keys}
    if not keys or len(keys_by_split) < len(keys):
        raise DataError(
            f"{name} has several arrays that could be the images. Choose --image-key from "
            f"{format_names(keys or candidates)}."
        )
    return keys_by_split


def _read_labels(
    arrays: Mapping[str, Array], counts_by_key: Mapping[str, int], config: LoadConfig
) -> LabelFields:
    if config.label_source:
        raise LabelError("the labels are arrays: use --label-column, not --label-source")
    requested = config.label_column and config.label_column.lstrip("/")
    vectors = [key for key, array in arrays.items() if len(array.shape) < 3]
    keys = []
    for image_key, count in counts_by_key.items():
        split = _parse_key(image_key)[0]
        others = [key for key in vectors if _parse_key(key)[0] == split]
        group = image_key.rpartition("/")[0]
        others = [key for key in others if key.rpartition("/")[0] == group] or others
        matches = _select_key(others, [_parse_key(requested)[1]] if requested else LABEL_KEYS)
        if requested in arrays and len(counts_by_key) == 1:
            matches = [str(requested)]
        if not matches:
            choices = [key for key in vectors if arrays[key].shape[:1] == (count,)]
            advice = f". Choose --label-column from {format_names(choices)}" if choices else ""
            raise LabelError(f"there is no array {requested or 'of labels'}{advice}")
        keys.append(matches[0])
    parts = [_read_vector(arrays, key) for key in keys]
    if len({part.shape[1:] for part in parts}) > 1:
        raise LabelError(f"the arrays {format_names(keys)} differ in shape")
    class_names = None
    # Class names describe the usual label array, and not any other that the user picks.
    if _select_key(keys, LABEL_KEYS):
        name_keys = _select_key([key for key in vectors if key not in keys], CLASS_NAME_KEYS)
        if name_keys and (
            name_keys[0] == "class_names" or arrays[name_keys[0]].dtype.kind in "OSU"
        ):
            class_names = _read_vector(arrays, name_keys[0])
    values = parts[0] if len(parts) == 1 else np.concat(parts)
    description = f"the array {format_names(keys)}"
    return encode_label_array(values, sum(counts_by_key.values()), class_names, description)


def _read_vector(arrays: Mapping[str, Array], key: str) -> np.ndarray:
    array = arrays[key]
    if np.prod(array.shape, dtype=float) * array.dtype.itemsize > MAX_TABLE_BYTES:
        raise LabelError(f"the array {key} is over the limit of 1 GB for labels")
    try:
        values = np.asarray(array[()])
    except (DataError, OSError) as error:
        raise LabelError(str(error)) from None
    if values.dtype == object and all(isinstance(value, bytes | str) for value in values.flat):
        return np.array(values.tolist())  # HDF5's variable-length strings
    return values
