"""Resolve the options of `sample` to seeds, latents and labels, before TensorFlow loads."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ksd_tf.config.names import format_suggestion
from ksd_tf.config.options import MAX_COUNT
from ksd_tf.config.options.sample import SampleOptions, parse_integer_list
from ksd_tf.errors import DataError, SettingsError
from ksd_tf.inference.array_files import read_array_file
from ksd_tf.runs.run import Run

DEFAULT_IMAGE_COUNT, DEFAULT_KEYFRAME_COUNT = 64, 8
LISTED_CLASS_COUNT = 20


@dataclass(frozen=True)
class Selection:
    """The N images, or keyframes, to generate.

    Attributes:
        seeds: int64 (N,), or None if `latents` is set.
        latents: N latents or styles from a file, or None.
        labels: int32 (N,), or None for an unconditional run.
    """

    seeds: np.ndarray | None
    latents: np.ndarray | None
    labels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.latents if self.seeds is None else self.seeds)  # type: ignore[arg-type]

    def get_labels(self, index: slice | np.ndarray) -> np.ndarray | None:
        return None if self.labels is None else self.labels[index]


def select_inputs(run: Run, options: SampleOptions, is_video: bool = False) -> Selection:
    """Return the seeds or latents that `options` name, with their labels."""
    count = options.count or (DEFAULT_KEYFRAME_COUNT if is_video else DEFAULT_IMAGE_COUNT)
    seeds = latents = labels = None
    if options.latents:
        latents, labels = read_latents(Path(options.latents).expanduser(), run)
        label_keys = np.arange(len(latents))
    elif options.seeds:
        label_keys = seeds = np.array(parse_integer_list("seeds", options.seeds), np.int64)
    else:
        seed_count = 1 if options.variation else count
        if options.seed + seed_count > 2**63:
            raise SettingsError("seed + count must be at most 2^63: seeds are 64-bit integers.")
        label_keys = seeds = options.seed + np.arange(seed_count)

    if options.label is not None:
        labels = np.full(len(label_keys), get_class_index(options.label, run), np.int32)
    elif labels is None:  # a video stays in the class of its first keyframe
        keys = np.full_like(label_keys, label_keys[0]) if is_video else label_keys
        labels = run.data.get_round_robin_labels(keys)
    if not options.variation:
        return Selection(seeds, latents, labels)
    if len(label_keys) > 1:
        raise SettingsError(f"variation requires one seed or latent; got {len(label_keys):,}.")
    arrays = (seeds, latents, labels)
    return Selection(
        *(x if x is None else np.broadcast_to(x, (count, *x.shape[1:])) for x in arrays)
    )


def get_class_index(label: str, run: Run) -> int:
    """Return the index of the class that `label` names, or whose index it spells."""
    names, label = run.data.class_names, unicodedata.normalize("NFC", label)
    if not names:
        raise SettingsError(
            f"{run.directory} has no classes: it was trained without --conditional."
        )
    if label in names:
        return names.index(label)
    # If class names are numbers, an unknown number is a typo and not an index.
    if label.isdecimal() and int(label) < len(names) and not any(map(str.isdecimal, names)):
        return int(label)
    listed = ", ".join(names[:LISTED_CLASS_COUNT])
    listed += ", …" if len(names) > LISTED_CLASS_COUNT else "."
    raise SettingsError(
        f"Unknown class {label!r}.{format_suggestion(label, names) or f' Choose from {listed}'}"
    )


def read_latents(path: Path, run: Run) -> tuple[np.ndarray, np.ndarray | None]:
    """Read an .npy of latents, or an .npz with `latents` and optionally `labels`.

    Returns:
        float32 latents (N, Z) or styles (N, stages, style_size), and int32 labels (N,) or None.
    """
    arrays = read_array_file(path, "latents", "labels")
    latents, labels = np.atleast_2d(arrays["latents"]), arrays.get("labels")
    if latents.dtype.kind not in "fiu" or latents.ndim > 3 or not 0 < len(latents) <= MAX_COUNT:
        raise DataError(
            f"{path}: expected 1 to {MAX_COUNT:,} latents as numbers, of shape (count, "
            f"{run.settings.latent_size}); got {latents.dtype} of shape {latents.shape}."
        )
    with np.errstate(over="ignore"):
        latents = latents.astype(np.float32)
    if not np.isfinite(latents).all():
        raise DataError(f"{path}: the latents contain NaN or infinity.")
    num_classes = len(run.data.class_names)
    if labels is None or not num_classes:
        return latents, None
    is_valid = labels.shape == latents.shape[:1] and labels.dtype.kind in "iu"
    if not (is_valid and 0 <= labels.min() <= labels.max() < num_classes):
        raise DataError(
            f"{path}: expected `labels` as {len(latents):,} integers from 0 to {num_classes - 1}."
        )
    return latents, labels.astype(np.int32)
