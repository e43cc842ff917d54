"""The `data` command."""

from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ksd_tf.config.options.data import DataOptions
from ksd_tf.data.arrays import save_npz
from ksd_tf.data.datasets import DatasetLike, locate_dataset
from ksd_tf.errors import OutputError, SettingsError
from ksd_tf.files import get_cache_directory
from ksd_tf.image_grid import make_grid, write_png
from ksd_tf.outputs import require_output_file

PREVIEW_COUNT, MAX_PREVIEW_PIXELS = 64, 2**24


class DataResult(TypedDict):
    """The result of `data`."""

    count: int
    """The number of images in the selected splits."""
    resolution: int | str
    """The size after resizing: N, or "WIDTHxHEIGHT"."""
    channels: int
    """1 (grayscale), 3 (RGB) or 4 (RGBA)."""
    source_size: list[int] | None
    """The [width, height] before resizing of the image with the median aspect ratio."""
    cropped_fraction: float
    """The mean fraction of an image's area that cropping removes."""
    pixel_art: bool
    """Whether the images are padded and repeated, not interpolated."""
    intensity_window: list[float] | None
    """The source values that become black and white, if the images are not 8-bit."""
    split: str | None
    """The dataset's splits that were read, separated by commas, if it has splits."""
    unused_splits: list[str]
    """The dataset's other splits."""
    held_out: int
    """The size of a run's validation split."""
    duplicates: int
    """The number of images that equal another after resizing, not counting the first of each."""
    near_duplicates: int
    """The number of further images that are altered copies of another."""
    classes: dict[str, int]
    """The number of images in each class, in the order of the labels."""
    label_origin: str | None
    """Where the labels came from."""
    why_unlabelled: str | None
    """Why there are no classes."""
    skipped: list[dict[str, str]]
    """The `file` and `reason` of each image that cannot be read."""
    notes: list[str]
    """The automatic choices, as `train` prints them."""
    preview: str
    """The PNG file of a sample of the images."""
    out: str | None
    """The .npz file of all the images."""


def inspect_data(source: DatasetLike, **options: Any) -> DataResult:
    """Load a dataset as training would, and write a preview.

    Args:
        source: A path, a dataset's name, an image array or `(images, labels)`.
        **options: The fields of `DataOptions`.

    Returns:
        The dataset's statistics and the automatic choices.
    """
    config, located = DataOptions.from_dict(options), locate_dataset(source)
    inputs = [located.path]
    output_path = _require_output(config.out, "out", ".npz", inputs)
    preview_path = _require_output(config.preview, "preview", ".png", inputs)
    dataset = located.load(config)
    names, labels, resolved = dataset.class_names, dataset.labels, dataset.preprocessing
    if output_path:
        chunks = dataset.chunks("Writing")
        save_npz(output_path, len(dataset), chunks, labels=labels, class_names=names or None)
    preview_path = preview_path or _select_preview_path(output_path, inputs, dataset.fingerprint())
    preview_count = min(PREVIEW_COUNT, MAX_PREVIEW_PIXELS // dataset.spec.pixel_count)
    write_png(preview_path, make_grid(dataset.sample(preview_count)[:]))

    counts = [] if labels is None else np.bincount(labels, minlength=len(names)).tolist()
    distinct_count = len(dataset.distinct())
    window = resolved.intensity_range if resolved.intensity_type else None
    return {
        "count": len(dataset),
        "resolution": dataset.resolution,
        "channels": dataset.channels,
        "source_size": list(dataset.source_size) if dataset.source_size else None,
        "cropped_fraction": dataset.cropped_fraction,
        "pixel_art": bool(resolved.pixel_art),
        "intensity_window": list(window) if window else None,
        "split": resolved.split,
        "unused_splits": list(dataset.unused_splits),
        "held_out": len(dataset.split()[1]),
        "duplicates": len(dataset) - distinct_count,
        "near_duplicates": distinct_count - len(np.unique(dataset.group_near_duplicates())),
        "classes": dict(zip(names, counts, strict=True)),
        "label_origin": dataset.label_origin,
        "why_unlabelled": None if names else dataset.label_error,
        "skipped": [{"file": name, "reason": reason} for name, reason in dataset.skipped.items()],
        "notes": dataset.describe(),
        "preview": str(preview_path),
        "out": str(output_path) if output_path else None,
    }


def _require_output(
    value: str | None, option: str, suffix: str, inputs: list[Path | None]
) -> Path | None:
    if value is None:
        return None
    path = require_output_file(value, inputs)
    if path.suffix.lower() != suffix:
        raise SettingsError(f"{option} must be a {suffix} file; got {value}.")
    return path


def _select_preview_path(
    output_path: Path | None, inputs: list[Path | None], fingerprint: str
) -> Path:
    """Return a file beside `output_path`, or in the cache if that one would join the dataset."""
    cache_path = get_cache_directory("previews") / f"{fingerprint}.png"
    if output_path is None:
        return cache_path
    try:
        return require_output_file(output_path.with_suffix(".preview.png"), inputs)
    except OutputError:
        return cache_path
